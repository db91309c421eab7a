"""What each worker runs in a fit with a ``train_fn``."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.weights import write_weights
from horovod_spark_ext.torch.training.context import run_function
from horovod_spark_ext.torch.training.fit import open_fit
from horovod_spark_ext.torch.training.logs import history_of
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import start_worker


@dataclass(frozen=True)
class FunctionTask:
    """What the driver sends to each worker. ``parts`` has the function under the name "train_fn"."""

    parts: Bundle

    def fit(self, job: Job) -> Outcome | None:
        with start_worker(job) as worker:
            with open_fit(worker) as fit, sharding.building(worker) as building:
                module = run_function(fit, self.parts.open()["train_fn"], building.close)
            if (trained := write_weights(worker, module)) is None:
                return None
            epochs = fit.state.epoch_metrics
            return Outcome(trained, history_of(epochs), epochs, best=fit.state.best)


def check_train_fn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function. Raises ``ValueError`` unless it can be called with a context alone."""
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise ValueError(
            f"train_fn is called with one argument, a TrainContext, which {function!r} does not take: "
            f"{error}. Bind any other arguments with functools.partial."
        ) from None
    return function
