"""What each worker runs in a PyTorch ``fit`` or ``evaluate``: the built-in loop, or the user's function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.building import builder, check_built, check_feature_order
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Inputs, evaluating
from horovod_spark_ext.torch.inspection import layer_signature
from horovod_spark_ext.torch.metrics import history_of, with_own_names
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import (
    build_optimizers,
    listed,
    scale_learning_rates,
    trained_loss,
)
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.weights import write_weights
from horovod_spark_ext.torch.training import loop
from horovod_spark_ext.torch.training.fit import open_fit
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import Worker, start_worker


@dataclass(frozen=True)
class TorchTask:
    """What the driver sends to each worker. ``parts`` has the module, optimizer, losses and metrics."""

    parts: Bundle
    inputs: Inputs
    targets: Targets

    def fit(self, job: Job) -> Outcome | None:
        with start_worker(job) as worker:
            with sharding.building(worker):
                parts = self.parts.open()
                if job.builds_network:
                    parts["model"] = self._build(worker, parts)
            objective = self._objective(parts, worker)
            with open_fit(worker) as fit:
                module = loop.train(fit, objective, parts)
            # The optimizer goes out with the user's scale of rates.
            scale_learning_rates(1 / job.lr_scale, listed(parts["optimizer"]))
            if (trained := write_weights(worker, module, parts["optimizer"], trained_loss(parts))) is None:
                return None
            groups, labels = parts["metrics"], self.targets.columns
            epochs = with_own_names(fit.state.epoch_metrics, groups, labels)
            return Outcome(trained, history_of(epochs, groups, labels), epochs, fit.state.best)

    def evaluate(self, job: Job) -> Outcome:
        with start_worker(job) as worker:
            with sharding.building(worker):
                parts = self.parts.open()
            objective = self._objective(parts, worker)
            options = FitState(job, worker.collectives).reader_options
            with open_feeds(job, options, PetastormDataModule) as (_, val):
                assert val is not None
                loop.settle(worker, objective, objective.columns(val.peek(), worker.device), parts["sharded"])
                validation = loop.Validation(worker, objective, parts, None)
                with evaluating(objective.module), torch.no_grad():
                    return Outcome(None, validation.run((item, val.on_filler) for item in val))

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
