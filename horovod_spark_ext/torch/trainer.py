"""The training loop for a plain module, and its steps: what each worker runs in ``fit`` and ``evaluate``."""

from __future__ import annotations

import copy
import statistics
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch import resume
from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Batch, Inputs, evaluating
from horovod_spark_ext.torch.metrics import (
    VALIDATION_PREFIX,
    EpochMetrics,
    SampleWeightMonitor,
    TrainingMonitor,
    history_of,
    with_own_names,
)
from horovod_spark_ext.torch.objective import Evaluation, Objective, Targets
from horovod_spark_ext.torch.optimizers import needs_closure, parameters_of, scale_learning_rates
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors, sent_ahead, start_worker
from horovod_spark_ext.training.weighting import Term, Weighting


@dataclass(frozen=True)
class TorchTask:
    """What the driver sends to each worker. ``parts`` has the module, optimizer, losses and metrics."""

    parts: Bundle
    inputs: Inputs
    targets: Targets

    def fit(self, job: Job) -> Outcome | None:
        with start_worker(job) as worker:
            return _Fit(worker, self).run()

    def evaluate(self, job: Job) -> Outcome:
        with start_worker(job) as worker:
            return Outcome(None, _Replica(worker, self).evaluate())


class _Replica:
    """One rank's copy of the task, on its device. It can validate, and ``_Fit`` adds training."""

    def __init__(self, worker: Worker, task: TorchTask) -> None:
        self._worker, self._parts, device = worker, task.parts.open(), worker.device
        self._module = self._parts["model"].to(device)  # A loss constructor may read the module's device.
        self._objective = Objective.of(self._parts, task.inputs, task.targets, device)
        self._objective.move_to(device)
        self._val_metrics = EpochMetrics(self._parts["metrics"], self._objective, device, worker.context.size)

    def evaluate(self) -> dict[str, float]:
        worker = self._worker
        options = FitState(worker.job, worker.collectives).reader_options
        with open_feeds(worker.job, options, PetastormDataModule) as (_, val):
            assert val is not None
            self._objective.settle(self._objective.columns(val.peek(), worker.device))
            return self._validate(val, None)

    def _validate(self, val: Feed, autocast: torch.dtype | None) -> dict[str, float]:
        """Compute the loss and the metrics over all ranks."""
        objective, weights = self._objective, SampleWeightMonitor(self._worker)
        with evaluating(self._module), torch.no_grad():
            for item in val:
                batch = objective.columns(item, self._worker.device)
                result = objective.evaluate(batch, autocast)
                rows = 0 if val.on_filler else objective.rows_in(batch)
                self._val_metrics.add(result, rows)
                weights.add(result.weights if rows else None)
            weights.check()
            return self._val_metrics.finish(self._worker.collectives)


class _Fit(_Replica):
    """One rank's part in a fit, from the run's last checkpoint to the last epoch."""

    def __init__(self, worker: Worker, task: TorchTask) -> None:
        super().__init__(worker, task)
        self._optimizer, self._function = self._parts["optimizer"], self._parts["train_minibatch_fn"]
        self._optimizer_state = resume.OptimizerState(worker.job, self._optimizer, self._parts["schedulers"])
        self._train_metrics = EpochMetrics(self._parts["metrics"], self._objective, worker.device)
        # The layers that the user put in eval mode stay in it. A module that is in eval mode as a whole, as a
        # trained or a loaded one is, has none: all of it trains.
        layers = self._module.modules() if self._module.training else ()
        self._frozen = [each for each in layers if not each.training]
        self._fit_state, self._saved = resume.resume_fit(worker)
        self._rank_states = self._saved.get(resume.RANKS_KEY, ()) if self._fit_state.step else ()
        self._monitor = TrainingMonitor(worker, self._fit_state)

    def run(self) -> Outcome | None:
        worker, fit_state = self._worker, self._fit_state
        with (
            open_feeds(worker.job, fit_state.reader_options, PetastormDataModule) as (train, val),
            ExitStack() as undo,
        ):
            for feed in (train,) if val is None else (train, val):
                feed.deliver = partial(sent_ahead, device=worker.device)
            self._settle(train)
            self._restore()
            if self._function is None:
                kind = _ClosureSteps if needs_closure(self._optimizer) else _Steps
                self._steps = kind(worker, self._objective, self._optimizer)
            else:
                self._steps = _CustomSteps(worker, self._objective, self._parts, undo)
            if scaler := self._saved.get("scaler"):  # A run that was trained in another precision has none.
                self._steps.scaler.load_state_dict(scaler)
            self._saved.clear()  # This frees the copy of the weights.
            with self._monitor.watching(self._module, [self._optimizer]):
                while not fit_state.is_done:
                    self._epoch(train, val)
        return self._outcome() if worker.context.rank == 0 else None

    def _settle(self, train: Feed) -> None:
        batch = self._objective.columns(train.peek(), self._worker.device)
        try:
            self._objective.settle(batch)
        except ValueError:
            # The user's step may call the module in a way of its own. It then gets floats.
            if self._function is None:
                raise

    def _restore(self) -> None:
        job, fit_state, saved = self._worker.job, self._fit_state, self._saved
        if saved:
            resume.check_resumable(self._module, saved["model"], job.run.run_id)
            self._module.load_state_dict(saved["model"])
            # The user's step may have changed the rate, so an interrupted fit keeps the checkpoint's.
            may_differ = self._function is not None and not fit_state.is_new_fit
            self._optimizer_state.load_state_dict(saved, fit_state.lr_factor, keeps_unknown=may_differ)
        else:
            _move_to_parameters(self._optimizer)
            scale_learning_rates(job.lr_scale, [self._optimizer], self._parts["schedulers"])
        self._optimizer.zero_grad()
        broadcast_tensors(self._worker.collectives, [*self._module.parameters(), *self._module.buffers()])

    def _epoch(self, train: Feed, val: Feed | None) -> None:
        worker, fit_state = self._worker, self._fit_state
        torch.manual_seed(fit_state.begin_epoch())
        if own := resume.load_rank_state(worker, self._module, self._rank_states):
            self._train_metrics.load_state_dict(own["tally"])
            self._steps.load_state_dict(own["steps"])
        self._rank_states = ()
        self._module.train()
        for layer in self._frozen:
            layer.training = False
        self._monitor.begin_epoch()
        own_steps = range(fit_state.step, fit_state.epoch_steps)
        train.steps = len(own_steps)
        for index, item in enumerate(train, fit_state.step):
            self._step(self._objective.columns(item, worker.device), index, own_steps)
            if fit_state.is_checkpoint_due(index + 1):
                self._monitor.check()
                fit_state.advance_to(index + 1)
                own = {"tally": self._train_metrics.state_dict(), "steps": self._steps.state_dict()}
                self._save({resume.RANKS_KEY: resume.gather_rank_states(worker, self._module, own)})
        self._steps.end_epoch()
        self._monitor.check()
        metrics = self._train_metrics.finish(worker.collectives)
        broadcast_tensors(worker.collectives, self._module.buffers())
        if val is not None:
            validated = self._validate(val, self._steps.autocast)
            metrics |= {VALIDATION_PREFIX + name: each for name, each in validated.items()}
        fit_state.end_epoch(own_steps.stop, metrics)
        self._save({})

    def _step(self, batch: Batch, index: int, own_steps: range) -> None:
        rows = self._objective.rows_in(batch)
        is_short = rows == 1 < self._fit_state.reader_options.batch_size
        with tolerating_one_row(self._module) if is_short else nullcontext():
            result = self._steps.train(batch, index, own_steps)
        self._monitor.add(index + 1, result.loss, result.weights)
        self._train_metrics.add(result, rows)
        self._fit_state.report_step(index + 1, own_steps.stop, self._monitor.mean)

    @spending("checkpoints")
    def _save(self, extras: dict[str, Any]) -> None:
        run = self._worker.job.run
        if self._worker.context.rank == 0 and run.store.saving_runs():
            state = {
                "model": self._module.state_dict(),
                **self._optimizer_state.state_dict(),
                "scaler": self._steps.scaler.state_dict(),
                STATE_KEY: self._fit_state.state_dict(),
            }
            run.write_checkpoint(resume.to_bytes(state | extras), ends_epoch=not self._fit_state.step)

    def _outcome(self) -> Outcome:
        """Hand out the module on the CPU, and the optimizer with the user's scale of rates."""
        scale_learning_rates(1 / self._worker.job.lr_scale, [self._optimizer])
        self._module.cpu().eval()
        _move_to_parameters(self._optimizer)
        groups, labels = self._parts["metrics"], self._objective.targets.columns
        epochs = with_own_names(self._fit_state.epoch_metrics, groups, labels)
        history = history_of(epochs, groups, labels)
        return Outcome(Bundle.of({"model": self._module, "optimizer": self._optimizer}), history, epochs)


def _move_to_parameters(optimizer: Optimizer) -> None:
    """Put the optimizer's state on its parameters' device, which only loading does."""
    optimizer.load_state_dict(optimizer.state_dict())


class _Steps:
    """Updates the weights after every ``backward_passes_per_step`` batches, and after an epoch's last.

    With mixed precision only ``forward`` runs in 16 bits. The weights, the loss and the updates keep 32.
    """

    _is_regular = True  # Whether each batch has exactly one backward pass.

    def __init__(self, worker: Worker, objective: Objective, optimizer: Optimizer) -> None:
        self._worker, self._objective, self._optimizer = worker, objective, optimizer
        self._averager = worker.averager(objective.module, self._trained() if self._is_regular else ())
        self._passes, precision = worker.job.backward_passes_per_step, worker.job.mixed_precision
        self._weighting = Weighting(worker.job, worker.collectives)
        self._is_pending = False
        self.autocast: torch.dtype | None = None if precision is None else getattr(torch, precision)
        # Small gradients underflow in float16. bfloat16 has the range of float32.
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=precision == "float16")

    def train(self, batch: Batch, index: int, steps: range) -> Evaluation:
        """Train on the batch at ``index``, one of the ``steps`` that this worker runs in the epoch."""
        result = self._objective.evaluate(batch, self.autocast, self._weighting)
        start = index - index % self._passes
        group = range(max(start, steps.start), min(start + self._passes, steps.stop))
        self.scaler.scale(result.loss if len(group) == 1 else result.loss / len(group)).backward()
        if index == group[-1]:
            self._average()  # This comes first, so that all ranks skip the update after an overflow.
            self.scaler.step(self._optimizer)
            self.scaler.update()
            self._optimizer.zero_grad()
        return result

    def end_epoch(self) -> None:
        """Apply gradients that still wait for an update. Only a user's step leaves any."""

    def state_dict(self) -> list[torch.Tensor | None] | None:
        """Return this rank's gradients that still wait for an update. Only a user's step leaves any."""
        return [each.grad for each in self._trained()] if self._is_pending else None

    def load_state_dict(self, unapplied: list[torch.Tensor | None] | None) -> None:
        if unapplied is not None:
            self._is_pending = True
            for parameter, gradient in zip(self._trained(), unapplied, strict=True):
                parameter.grad = gradient

    def _average(self) -> None:
        self._averager.average(self._trained())

    def _agree(self, loss: torch.Tensor) -> torch.Tensor:
        """End a closure. A line search reads the loss too, and must take the same path on every rank."""
        self._average()
        total: torch.Tensor = self._worker.collectives.allreduce(loss)
        return total / self._worker.context.size

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in parameters_of(self._optimizer) if each.requires_grad]


class _ClosureSteps(_Steps):
    """Steps an optimizer such as L-BFGS, which runs an update's batches as often as it needs."""

    _is_regular = False
    _earlier: tuple[Batch, ...] = ()  # The update's batches so far. No checkpoint is taken among them.

    def train(self, batch: Batch, index: int, steps: range) -> Evaluation:
        if (index + 1) % self._passes and index + 1 < steps.stop:
            self._earlier += (copy.deepcopy(batch),)  # A loader may reuse the batch's memory.
            return self._objective.evaluate(batch, self.autocast, self._weighting)
        batches, self._earlier = (*self._earlier, batch), ()
        first: list[Evaluation] = []  # As with any optimizer, metrics are those from before the update.

        @torch.enable_grad()
        def closure() -> Any:
            self._optimizer.zero_grad()
            losses = []
            for each in batches:
                result = self._objective.evaluate(each, self.autocast, self._weighting)
                (result.loss / len(batches)).backward()
                losses.append(result.loss.detach())
            first[:] = first or [result]
            return self._agree(torch.stack(losses).mean())

        self._optimizer.step(closure)
        self._optimizer.zero_grad()
        return first[0]


class _CustomSteps(_Steps):
    """Runs a ``train_minibatch_fn``, whose call of ``optimizer.step()`` first averages the gradients.

    To clip the averages, the function calls ``optimizer.synchronize()`` earlier, as with Horovod's optimizer.
    The optimizer and its schedulers have our hooks until ``undo`` closes.
    """

    _is_regular = False

    def __init__(
        self, worker: Worker, objective: Objective, parts: Mapping[str, Any], undo: ExitStack
    ) -> None:
        optimizer, self._function = parts["optimizer"], parts["train_minibatch_fn"]
        super().__init__(worker, objective, optimizer)
        self._is_averaged = False
        self._row_factor = 1.0
        undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
        undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        for parameter in self._trained():
            undo.enter_context(parameter.register_post_accumulate_grad_hook(self._after_backward))
            if self._weighting.rows_may_differ:
                undo.enter_context(parameter.register_hook(self._weighted))
        for name, method in (("synchronize", self._average), ("skip_synchronize", self._skipping)):
            setattr(optimizer, name, method)
            undo.callback(delattr, optimizer, name)
        if parts["schedulers"]:
            # A scheduler looks for its wrapper around the optimizer's step, which a pickle does not keep.
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
        for scheduler in parts["schedulers"]:
            if isinstance(scheduler, ReduceLROnPlateau):
                vars(scheduler)["step"] = partial(self._step_on_mean, scheduler)
                undo.callback(delattr, scheduler, "step")

    def train(self, batch: Batch, index: int, steps: range) -> Evaluation:
        objective, rows = self._objective, self._objective.rows_in(batch)
        inputs, labels, weights = objective.prepare(batch)
        # The function may add to the loss, or compute its own. So every gradient is weighted as that of a
        # mean over rows, and loss_fn applies only what its terms need beyond that.
        *factors, row_factor = objective.factors(batch, labels, self._weighting)
        self._row_factor = float(row_factor) if self._weighting.rows_may_differ else 1.0
        divisor = self._row_factor or 1.0
        result = self._function(
            objective.module,
            self._optimizer,
            objective.align,
            partial(objective.loss, factors=[each / divisor for each in factors]),
            inputs,
            labels,
            weights,
            self._passes,
            index,
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"train_minibatch_fn must return (outputs, loss), but gave {type(result).__name__}."
            )
        loss = torch.as_tensor(result[1]).detach().double().mean()
        outputs, labels = objective.align(result[0], labels)
        return Evaluation(outputs, labels, loss * self._row_factor, [Term(loss, rows)], weights)

    def end_epoch(self) -> None:
        # A function may leave each update to the next batch, and so the last one to us.
        if any(self._worker.collectives.allgather_object(self._is_pending)):
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _average(self) -> None:
        if not self._is_averaged:
            super()._average()
        self._is_averaged = True

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        self._is_averaged = True
        yield

    def _weighted(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient if gradient is None or self._row_factor == 1 else gradient * self._row_factor

    def _after_backward(self, parameter: torch.Tensor) -> None:
        self._is_pending, self._is_averaged = True, False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            return self._average()

        def averaged() -> torch.Tensor:
            return self._agree(torch.as_tensor(closure()).detach() * self._row_factor)

        return args[:1], kwargs | {"closure": averaged}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_pending = self._is_averaged = False

    def _step_on_mean(self, scheduler: ReduceLROnPlateau, metrics: Any) -> None:
        """Step on the mean over ranks, or else they would lower their rates at different steps."""
        shares = self._worker.collectives.allgather_object(float(metrics))
        type(scheduler).step(scheduler, statistics.fmean(shares))
