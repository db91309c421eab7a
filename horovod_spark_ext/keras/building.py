"""Builds a network from ``model_fn``. The driver does that, since it gets the trained network in any case."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.training.columns import columns_of, seeded, wants_columns
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.weight_digests import check_not_foreign


def check_model_fn(name: str, value: Any) -> Any:
    if isinstance(value, keras.Layer):
        raise ValueError(
            f"{name} must be a function that builds the network, but got a {type(value).__name__} that is "
            "already built. Pass it as model, or pass its class."
        )
    wants_columns(checks.function(name, value))
    return value


def build(model_fn: Callable[..., Any], job: Job) -> Any:
    """Call the function with the run's seed, from which Keras draws those of the first weights."""
    keywords = {"columns": columns_of(job, _input_type)} if wants_columns(model_fn) else {}
    with seeded(job.run.seed):
        model = model_fn(**keywords)
    if not isinstance(model, keras.Model):
        raise ValueError(f"model_fn must return a Keras 3 model, but gave {type(model).__name__}.")
    check_not_foreign(model, job.foreign_weights)
    return model


def _input_type(name: str, values: Any) -> str:
    return "string" if values.dtype.kind in "OSU" else str(values.dtype.name)
