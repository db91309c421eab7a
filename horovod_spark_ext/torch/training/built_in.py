"""The built-in training loop: a ``train_fn`` for a module with an optimizer and a loss."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.collectives.roll_call import RollCall
from horovod_spark_ext.torch.checkpoints import Stateful
from horovod_spark_ext.torch.inputs import Batch
from horovod_spark_ext.torch.metrics import (
    VALIDATION_PREFIX,
    SampleWeightMonitor,
    history_of,
    with_own_names,
)
from horovod_spark_ext.torch.objective import Evaluation, Objective
from horovod_spark_ext.torch.optimizers import (
    OtherParameters,
    needs_closure,
    scale_learning_rates,
    trained_loss,
)
from horovod_spark_ext.torch.saving.weights import write_weights
from horovod_spark_ext.torch.sharding import Sharded
from horovod_spark_ext.torch.training.context import TrainContext
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.loop import Loop
from horovod_spark_ext.torch.training.measures import Measures
from horovod_spark_ext.torch.training.optimization import Optimization
from horovod_spark_ext.torch.training.steps import ClosureSteps, CustomSteps, Steps
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.job import Outcome
from horovod_spark_ext.training.torch_worker import Worker, to_device


def train(ctx: TrainContext, loop: BuiltInLoop) -> nn.Module:
    """Train the estimator's module. ``loop`` has the objects that a user's function would build itself."""
    fit, objective, optimization = loop.fit, loop.objective, loop.optimization
    module = ctx.prepare(objective.module)
    others = OtherParameters(module, optimization.optimizers)
    ctx.track(model=module, **optimization.by_name, **({others.KEY: others} if others.tensors else {}))
    # The layers that the user put in eval mode stay in it. A module that is in eval mode as a whole, as a
    # trained or a loaded one is, has none: all of it trains.
    frozen = [each for each in module.modules() if not each.training] if module.training else []
    steps = loop.steps()
    for _ in ctx.epochs():
        module.train()
        for layer in frozen:
            layer.training = False
        ctx.log(**loop.training.objects)
        for batch in ctx.train_batches():
            for result, rows in steps.train(batch, ctx.backward):
                fit.add_loss(result.loss, result.weights if rows else None)
                if values := loop.training.add(result, rows):
                    ctx.log(count=rows, **values)
        steps.end_epoch()
        if fit.val_feed is not None:
            ctx.log(**loop.validation.objects)
            validate(fit.worker, objective, fit.val_feed, ctx.val_batches(), loop.validation.add)
        optimization.schedules.after_epoch(ctx.metrics)
    return module


def validate(
    worker: Worker,
    objective: Objective,
    feed: Feed,
    batches: Iterable[Batch],
    measure: Callable[[Evaluation, int], Any],
) -> None:
    """Run the feed's batches, and give ``measure`` each one's result and rows. A filler has none."""
    weights = SampleWeightMonitor(worker)
    for batch in batches:
        result, rows = objective.evaluate(batch), 0 if feed.on_filler else objective.rows_in(batch)
        measure(result, rows)
        weights.add(result.weights if rows else None)
    weights.check()


def settle(worker: Worker, objective: Objective, batch: Batch, sharded: Sharded | None) -> None:
    """Find out from a first batch how the module and the losses take the columns."""
    if sharded is None:
        return objective.settle(batch)
    # Each trial of a sharded module needs every rank, so all of them must make the same trials.
    batch = worker.collectives.broadcast_object(to_device(batch, torch.device("cpu")))
    with sharded.probing():
        return objective.settle(to_device(batch, worker.device))


class BuiltInLoop(Loop):
    """Runs ``train`` with the estimator's objects. ``parts`` has the optimizers and the other options."""

    is_in_step = True

    def __init__(self, fit: Fit, objective: Objective, parts: Mapping[str, Any]) -> None:
        super().__init__(fit)
        worker, groups = fit.worker, parts["metrics"]
        self._parts, self.objective, self.optimization = parts, objective, Optimization(fit, parts)
        fit.may_resume_empty = True
        self._is_custom = parts["train_minibatch_fn"] is not None
        self._is_regular = not self._is_custom and not needs_closure(self.optimization.optimizers[0])
        if self._is_custom:
            fit.shares.keep_whole("train_minibatch_fn")
        batch = fit.shares.sample(fit.train_feed, lambda item: self.batch_of(item)[0])
        try:
            with fit.tables.probing():
                settle(worker, objective, batch, parts["sharded"])
        except ValueError:
            if not self._is_custom:  # The user's step may call the module in its own way. It gets floats.
                raise
        self.training = Measures(worker, objective, groups)
        self.validation = Measures(worker, objective, groups, validates=True, prefix=VALIDATION_PREFIX)
        fit.upgrade_own = lambda own: (
            own | {"logs": self.training.upgraded(own["tally"])} if "tally" in own else own
        )

    def steps(self) -> Steps:
        """Choose the kind of step, once the module has been prepared."""
        if self._is_custom:
            return CustomSteps(self.fit, self.objective, self.optimization, self._parts)
        return (Steps if self._is_regular else ClosureSteps)(self.fit, self.objective, self.optimization)

    def run(self, ctx: TrainContext, roll_call: RollCall) -> nn.Module:
        return train(ctx, self)

    def batch_of(self, item: Any) -> tuple[dict[str, Any], int]:
        batch = self.objective.columns(item, self.fit.worker.device)
        return batch, self.objective.rows_in(batch)

    def prepare(self, network: nn.Module) -> nn.Module:
        optimizers, sharded = self.optimization.optimizers, self._parts["sharded"]
        precision = self.fit.worker.job.mixed_precision
        if precision is not None and type(network).__call__ is not nn.Module.__call__:
            self.objective.autocast = getattr(torch, precision)  # Such a module may never call `forward`.
        is_regular = self._is_regular and self.fit.shares.has_one_pass
        return self.fit.prepare(network, optimizers, is_regular=is_regular, sharded=sharded)

    def track(self, objects: Mapping[str, Stateful]) -> None:
        self.fit.tracked.update(objects)
        for name, each in objects.items():
            if name in self.saved and name not in self.optimization.by_name:
                self.fit.checkpoints.restore(name, each)
        self.optimization.start()  # It restores the optimizers, whose rates follow the number of workers.

    def shared(self, common: Mapping[str, Any]) -> dict[str, Any]:
        return {**self.optimization.settings(), **common}

    @property
    def saved(self) -> Mapping[str, Any]:
        return self.fit.checkpoints.saved

    def outcome(self, network: nn.Module) -> Outcome | None:
        worker, state, parts = self.fit.worker, self.fit.state, self._parts
        # The optimizer goes out with the user's scale of rates.
        scale_learning_rates(1 / worker.job.lr_scale, self.optimization.optimizers)
        loss = trained_loss(parts, self.objective.losses)
        if (trained := write_weights(worker, network, parts["optimizer"], loss)) is None:
            return None
        groups, labels = parts["metrics"], self.objective.targets.columns
        epochs = with_own_names(state.epoch_metrics, groups, labels)
        return Outcome(trained, history_of(epochs, groups, labels), epochs, state.best)
