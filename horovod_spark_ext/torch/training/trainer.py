"""What each worker runs in a PyTorch ``fit`` or ``evaluate``: the built-in loop, or the user's function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.building import builder, check_built, check_feature_order
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Inputs, evaluating
from horovod_spark_ext.torch.inspection import layer_signature
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import build_optimizers, listed
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.tables import load_on_demand
from horovod_spark_ext.torch.training.built_in import BuiltInLoop, settle, validate
from horovod_spark_ext.torch.training.context import run_loop
from horovod_spark_ext.torch.training.fit import Fit, open_fit
from horovod_spark_ext.torch.training.loop import Loop
from horovod_spark_ext.torch.training.measures import EpochMetrics, Measures
from horovod_spark_ext.torch.training.user_loop import UserLoop
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import Worker, start_worker

_NO_INPUTS, _NO_TARGETS = Inputs(()), Targets(())


@dataclass(frozen=True)
class TorchTask:
    """What the driver sends to each worker.

    Attributes:
        parts: The "train_fn", or else the module, the optimizer, the losses and the metrics.
        inputs: How the built-in loop calls the module.
        targets: How it computes the loss.
        arguments: What a "train_fn" gets after its context. They are pickled with the launch, and not
            before, so their blobs go through the store.
        cuts_batches: Whether a "train_fn" runs its batches through ``pieces_of``.
    """

    parts: Bundle
    inputs: Inputs = _NO_INPUTS
    targets: Targets = _NO_TARGETS
    arguments: tuple[Any, ...] = ()
    cuts_batches: bool = False

    def fit(self, job: Job) -> Outcome | None:
        with start_worker(job) as worker:
            with open_fit(worker) as fit, sharding.building(worker) as building:
                loop = self._loop(fit, building.close)
                network = run_loop(loop)
            return loop.outcome(network)

    def evaluate(self, job: Job) -> Outcome:
        with start_worker(job) as worker:
            with sharding.building(worker):
                parts = self.parts.open()
            objective = self._objective(parts, worker)
            load_on_demand(parts["model"], is_on=parts["sharded"] is None)
            options = FitState(job, worker.collectives).reader_options
            with open_feeds(job, options, PetastormDataModule) as (_, val):
                assert val is not None
                settle(worker, objective, objective.columns(val.peek(), worker.device), parts["sharded"])
                measures = Measures(worker, objective, parts["metrics"], validates=True)
                metrics = EpochMetrics(measures, worker.collectives)
                with evaluating(objective.module), torch.no_grad():
                    batches = (objective.columns(item, worker.device) for item in val)
                    validate(worker, objective, val, batches, metrics.add)
                    return Outcome(None, metrics.finish())

    def measure(self, job: Job) -> Outcome:
        """Evaluate with a "train_fn" that only validates. The result is what its one epoch logs."""
        with start_worker(job) as worker, open_fit(worker) as fit, sharding.building(worker) as building:
            run_loop(self._loop(fit, building.close))
            [values] = fit.state.epoch_metrics
        return Outcome(None, {name: value for name, value in values.items() if name != "epoch"})

    def _loop(self, fit: Fit, end_building: Callable[[], None]) -> Loop:
        parts = self.parts.open()
        if "train_fn" in parts:
            if not self.cuts_batches:
                fit.shares.keep_whole("train_fn")
            needs_rows = fit.worker.job.fills_empty_shares and not self.cuts_batches
            return UserLoop(
                fit, lambda ctx: parts["train_fn"](ctx, *self.arguments), end_building, needs_rows=needs_rows
            )
        if fit.worker.job.builds_network:
            parts["model"] = self._build(fit.worker, parts)
        fit.tables.add(parts["model"])
        fit.tables.follow(listed(parts["optimizer"]))
        end_building()
        return BuiltInLoop(fit, self._objective(parts, fit.worker), parts)

    def _build(self, worker: Worker, parts: dict[str, Any]) -> torch.nn.Module:
        module = builder(parts["model_fn"], worker.job)()
        check_built(worker, module, self.inputs, layer_signature(module))
        if parts["train_minibatch_fn"] is not None:
            check_feature_order(module, self.inputs)
        return module

    def _objective(self, parts: dict[str, Any], worker: Worker) -> Objective:
        device, is_sharded = worker.device, sharding.is_sharded(worker)
        parts["sharded"] = sharding.Sharded(worker, parts["model"]) if is_sharded else None
        parts["model"].to(device)  # A loss constructor may read the module's device.
        if parts.get("optimizer_fn") is not None:  # It may read the optimizer too.
            parts["optimizer"] = build_optimizers(parts["optimizer_fn"], parts["model"])
        for optimizer in listed(parts["optimizer"]) if is_sharded else ():
            sharding.shard_optimizer(optimizer)
        objective = Objective.of(parts, self.inputs, self.targets, device)
        objective.move_to(device)
        return objective
