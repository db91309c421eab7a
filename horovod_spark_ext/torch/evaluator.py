"""One validation of a plain module: after an epoch, or as the whole job of ``TorchModel.evaluate``."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Inputs, evaluating
from horovod_spark_ext.torch.monitors import SampleWeightMonitor
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.tally import Tally
from horovod_spark_ext.torch.worker import Worker, start_worker
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome


@dataclass(frozen=True)
class TorchEvaluator:
    parts: Bundle
    inputs: Inputs
    targets: Targets

    def __call__(self, job: Job) -> Outcome:
        with start_worker(job) as worker:
            parts, device = self.parts.open(), worker.device
            parts["model"].to(device)
            objective = Objective.of(parts, self.inputs, self.targets, device)
            objective.move_to(device)
            reader_options = FitState(job, worker.context, None).reader_options
            with open_feeds(job, reader_options, PetastormDataModule) as (_, val):
                assert val is not None
                objective.settle(objective.columns(val.peek(), device))
                tally = Tally(parts["metrics"], self.targets.columns, device, worker.context.size)
                return Outcome(None, validate(worker, objective, tally, val))


def validate(
    worker: Worker,
    objective: Objective,
    tally: Tally,
    val: Feed,
    forward: Callable[[Callable[[], Any]], Any] = lambda call: call(),
) -> dict[str, float]:
    """The loss and the metrics over all ranks. ``forward`` makes the call of the module."""
    weights = SampleWeightMonitor(objective.targets.weight_column)
    with evaluating(objective.module), torch.no_grad():
        for item in val:
            batch = objective.columns(item, worker.device)
            result = objective.evaluate(batch, forward)
            tally.add(
                result.terms, result.outputs, result.labels, 0 if val.on_filler else objective.rows_in(batch)
            )
            weights.add(None if val.on_filler else result.weights)
        weights.check(worker.collectives)
        return tally.finish(worker.collectives)
