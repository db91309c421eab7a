"""Completes the arguments of ``compile`` for a fit with a ``task``, on the driver."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import class_metrics, classification
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.inputs import Inputs, as_tensors
from horovod_spark_ext.scoring.logits import class_scores
from horovod_spark_ext.spark_ml import planning
from horovod_spark_ext.training.classes import Classes
from horovod_spark_ext.training.job import Job

logger = logging.getLogger(__name__)


def for_regression(given: Mapping[str, Any], *, needs_loss: bool) -> dict[str, Any]:
    def metric(each: Any) -> Any:
        return (
            keras.metrics.RootMeanSquaredError("rmse") if isinstance(each, str) and each == "rmse" else each
        )

    arguments = {**given, "loss": "mean_squared_error"} if needs_loss else dict(given)
    if "metrics" in given:
        arguments["metrics"] = keras.tree.map_structure(metric, given["metrics"])
    return arguments


def for_classification(
    given: Mapping[str, Any],
    saved: Archive,
    job: Job,
    classes: Classes,
    *,
    loss: Any,
    needs_loss: bool,
    given_kind: str | None,
    may_be_soft: bool,
) -> dict[str, Any]:
    """Try a copy of the network, and add the loss and the metrics that suit its outputs.

    ``loss`` is the estimator's or the compiled model's, if either has one.

    Raises:
        ValueError: If the network's output does not suit the classes or the loss.
    """
    with saved.scope():
        copy = saved.load(compile=False)
        x, output = _trial(copy, job)
        width = class_scores(output, classes).shape[1]
        kind = classification.settled_kind(given_kind or classification.kind_by_network(copy, x), width, loss)
    arguments, kind = dict(given), given_kind or kind
    if needs_loss:
        arguments["loss"] = classification.default_loss(width, kind, may_be_soft=may_be_soft)
    if "metrics" in given:
        arguments["metrics"] = class_metrics.for_classes(given["metrics"], len(classes), kind)
    return arguments


def _trial(model: Any, job: Job) -> tuple[Any, Any]:
    """Find an argument that the network takes, and its output: a few rows, or else made-up ones."""
    try:
        if (sample := planning.sample_of(job)) is None:
            raise ValueError("the transformation gives the driver no rows")
        batch_size = job.reader_options.batch_size
        inputs = Inputs(model, job.feature_cols, job.input_shapes, batch_size, by_position=job.by_position)
        return (x := as_tensors(inputs(sample))), classification.only_output(model, x)
    except Exception as error:  # Only a worker may be able to make the batches. If not, it explains more.
        if not getattr(model, "inputs", None):
            raise ValueError(
                f'task="classification" tries the network before it trains, which failed: {error}. Check '
                "the features, or build the network on keras.Input."
            ) from error
        logger.debug("The network does not take the driver's rows.", exc_info=True)

    def blank(each: Any) -> Any:
        shape = (2, *(length or 1 for length in each.shape[1:]))
        return np.full(shape, "a", object) if each.dtype == "string" else np.ones(shape, each.dtype)

    structure = model.input if isinstance(model, keras.Function) else model.inputs[0]
    return (x := as_tensors(keras.tree.map_structure(blank, structure))), classification.only_output(model, x)
