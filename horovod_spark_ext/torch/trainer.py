"""The training loop for a plain module: what each worker runs in ``fit`` and in ``evaluate``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Batch, Inputs, evaluating
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX, EpochMetrics, history_of
from horovod_spark_ext.torch.monitors import LossMonitor, SampleWeightMonitor
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.resume import (
    RANKS_KEY,
    LearningRates,
    check_resumable,
    check_same_kind,
    gather_rank_states,
    load_rank_state,
    own_rank_state,
    resume_fit,
    to_bytes,
)
from horovod_spark_ext.torch.steps import CustomSteps, Steps
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors, sent_ahead, start_worker


@dataclass(frozen=True)
class _Task:
    """What the driver sends to each worker. ``parts`` has the module, optimizer, losses and metrics."""

    parts: Bundle
    inputs: Inputs
    targets: Targets

    @contextmanager
    def _start(self, job: Job) -> Iterator[tuple[Worker, dict[str, Any], Objective]]:
        with start_worker(job) as worker:
            parts = self.parts.open()
            parts["model"].to(worker.device)  # A loss constructor may read the module's device.
            objective = Objective.of(parts, self.inputs, self.targets, worker.device)
            objective.move_to(worker.device)
            yield worker, parts, objective


class TorchTrainer(_Task):
    def __call__(self, job: Job) -> Outcome | None:
        with self._start(job) as (worker, parts, objective):
            return _Fit(worker, parts, objective).run()


class TorchEvaluator(_Task):
    def __call__(self, job: Job) -> Outcome:
        with self._start(job) as (worker, parts, objective):
            reader_options = FitState(job, worker.collectives).reader_options
            with open_feeds(job, reader_options, PetastormDataModule) as (_, val):
                assert val is not None
                objective.settle(objective.columns(val.peek(), worker.device))
                metrics = EpochMetrics(
                    parts["metrics"], self.targets.columns, worker.device, worker.context.size
                )
                return Outcome(None, _validate(worker, objective, metrics, val))


class _Fit:
    """One rank's part in a fit, from the run's last checkpoint to the last epoch."""

    def __init__(self, worker: Worker, parts: dict[str, Any], objective: Objective) -> None:
        self._worker, self._parts, self._objective = worker, parts, objective
        self._module, self._optimizer = objective.module, parts["optimizer"]
        labels = objective.targets.columns
        self._train_metrics = EpochMetrics(parts["metrics"], labels, worker.device)
        self._val_metrics = EpochMetrics(parts["metrics"], labels, worker.device, worker.context.size)
        self._frozen = _frozen_layers(self._module)
        self._rates = LearningRates(self._optimizer, parts["schedulers"], worker.job.lr_scale)
        self._fit_state, self._saved = resume_fit(worker)
        self._sample_weights = SampleWeightMonitor(objective.targets.weight_column, self._fit_state)
        self._rank_state: bytes | None = own_rank_state(self._fit_state, (self._saved or {}).get(RANKS_KEY))

    def run(self) -> Outcome | None:
        worker, fit_state = self._worker, self._fit_state
        with open_feeds(worker.job, fit_state.reader_options, PetastormDataModule) as (train, val):
            for feed in (train,) if val is None else (train, val):
                feed.deliver = partial(sent_ahead, device=worker.device)
            self._settle(train)
            scaler = (self._saved or {}).get("scaler")
            self._restore()
            steps = self._steps()
            steps.precision.load_state_dict(scaler)
            self._losses = LossMonitor(self._module, [self._optimizer])
            with steps.undo, self._losses.explaining_errors(fit_state):
                while not fit_state.is_done:
                    self._epoch(steps, train, val)
        return self._outcome() if worker.context.rank == 0 else None

    def _settle(self, train: Feed) -> None:
        batch = self._objective.columns(train.peek(), self._worker.device)
        try:
            self._objective.settle(batch)
        except ValueError:
            # The user's step may call the module in a way of its own. It then gets floats.
            if self._parts["train_minibatch_fn"] is None:
                raise

    def _restore(self) -> None:
        if self._saved:
            check_resumable(self._module, self._saved["model"], self._worker.job.run.run_id)
            check_same_kind(self._optimizer, self._saved, self._worker.job.run.run_id)
            self._module.load_state_dict(self._saved["model"])
        # Loading puts the optimizer's state on its parameters' device.
        self._optimizer.load_state_dict(
            self._saved["optimizer"] if self._saved else self._optimizer.state_dict()
        )
        if self._saved:
            # A checkpoint of format version 2 does not say which rate its fit was given. The user's step may
            # have changed the rate since, so an interrupted fit goes on with the checkpoint's.
            is_same_fit = self._saved[STATE_KEY]["fit_number"] == self._worker.job.run.fit_number
            may_differ = is_same_fit and self._parts["train_minibatch_fn"] is not None
            self._rates.resume(self._saved.get("rates"), self._fit_state.lr_factor, keeps_unknown=may_differ)
        else:
            self._rates.start()
        self._saved = None
        self._optimizer.zero_grad()
        broadcast_tensors(self._worker.collectives, [*self._module.parameters(), *self._module.buffers()])

    def _steps(self) -> Steps:
        arguments = self._worker, self._objective, self._optimizer
        function = self._parts["train_minibatch_fn"]
        steps = Steps(*arguments) if function is None else CustomSteps(*arguments, function)
        steps.undo.enter_context(self._rates.scheduling(self._worker.collectives))
        return steps

    def _epoch(self, steps: Steps, train: Feed, val: Feed | None) -> None:
        worker, fit_state = self._worker, self._fit_state
        torch.manual_seed(fit_state.begin_epoch())
        if self._rank_state is not None:
            own = load_rank_state(worker, self._module, self._rank_state)
            self._train_metrics.load_state_dict(own["tally"])
            steps.load_state_dict(own["steps"])
            self._rank_state = None
        self._module.train()
        for layer in self._frozen:
            layer.training = False
        self._losses.begin_epoch()
        last_step = fit_state.epoch_steps
        own_steps = range(fit_state.step, last_step)
        train.steps = len(own_steps)
        for index, item in enumerate(train, fit_state.step):
            self._step(steps, self._objective.columns(item, worker.device), index, own_steps)
            fit_state.report_step(index + 1, last_step, self._losses.mean)
            if fit_state.is_checkpoint_due(index + 1):
                self._check(index + 1)
                fit_state.advance_to(index + 1)
                own = {"tally": self._train_metrics.state_dict(), "steps": steps.state_dict()}
                self._save(steps, {RANKS_KEY: gather_rank_states(worker, self._module, own)})
        steps.end_epoch()
        self._check(last_step)
        metrics = self._train_metrics.finish(worker.collectives)
        broadcast_tensors(worker.collectives, self._module.buffers())
        if val is not None:
            validated = _validate(worker, self._objective, self._val_metrics, val, steps.precision.forward)
            metrics |= {VALIDATION_PREFIX + name: each for name, each in validated.items()}
        fit_state.end_epoch(last_step, metrics)
        self._save(steps, {})

    def _step(self, steps: Steps, batch: Batch, index: int, own_steps: range) -> None:
        rows = self._objective.rows_in(batch)
        is_short = rows == 1 < self._fit_state.reader_options.batch_size
        with tolerating_one_row(self._module) if is_short else nullcontext():
            result = steps.train(batch, index, own_steps)
        self._losses.add(result.loss, index + 1)
        self._sample_weights.add(result.weights)
        self._train_metrics.add(result.terms, result.outputs, result.labels, rows)

    def _check(self, step: int) -> None:
        """Check the fit before every checkpoint, so that a bad one never replaces a good one."""
        self._sample_weights.check(self._worker.collectives, step)
        self._losses.check(self._fit_state, self._worker.collectives, step)

    @spending("checkpoints")
    def _save(self, steps: Steps, extras: dict[str, Any]) -> None:
        run = self._worker.job.run
        if self._worker.context.rank == 0 and run.store.saving_runs():
            state = {
                "model": self._module.state_dict(),
                "optimizer": self._optimizer.state_dict(),
                "optimizer_class": type(self._optimizer).__name__,
                "rates": self._rates.state_dict(),
                "scaler": steps.precision.state_dict(),
                STATE_KEY: self._fit_state.state_dict(),
            }
            run.write_checkpoint(to_bytes(state | extras), ends_epoch=not self._fit_state.step)

    def _outcome(self) -> Outcome:
        self._rates.unscale()
        self._module.cpu().eval()
        self._optimizer.load_state_dict(self._optimizer.state_dict())
        epochs = self._fit_state.epoch_metrics
        history = history_of(epochs, len(self._parts["metrics"]), self._objective.targets.columns)
        return Outcome(Bundle.of({"model": self._module, "optimizer": self._optimizer}), history, epochs)


def _validate(
    worker: Worker,
    objective: Objective,
    metrics: EpochMetrics,
    val: Feed,
    forward: Callable[[Callable[[], Any]], Any] = lambda call: call(),
) -> dict[str, float]:
    """Compute the loss and the metrics over all ranks. ``forward`` wraps the call of the module."""
    weights = SampleWeightMonitor(objective.targets.weight_column)
    with evaluating(objective.module), torch.no_grad():
        for item in val:
            batch = objective.columns(item, worker.device)
            result = objective.evaluate(batch, forward)
            metrics.add(
                result.terms, result.outputs, result.labels, 0 if val.on_filler else objective.rows_in(batch)
            )
            weights.add(None if val.on_filler else result.weights)
        weights.check(worker.collectives)
        return metrics.finish(worker.collectives)


def _frozen_layers(module: nn.Module) -> list[nn.Module]:
    """List the layers that the user put in eval mode, in a module that is otherwise training.

    A module that is in eval mode as a whole, as a trained or a loaded one is, has none: all of it trains.
    """
    return [layer for layer in module.modules() if not layer.training] if module.training else []
