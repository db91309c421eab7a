"""The built-in training loop, for a module with an optimizer and a loss, and its kinds of step."""

from __future__ import annotations

import copy
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.inputs import Batch
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX, EpochMetrics, SampleWeightMonitor
from horovod_spark_ext.torch.objective import Evaluation, Objective
from horovod_spark_ext.torch.optimizers import OtherParameters, needs_closure
from horovod_spark_ext.torch.sharding import Sharded
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.optimization import Optimization
from horovod_spark_ext.torch.training.precision import autocast_type
from horovod_spark_ext.training.torch_worker import Worker, to_device
from horovod_spark_ext.training.weighting import Term, Weighting


def train(fit: Fit, objective: Objective, parts: Mapping[str, Any]) -> nn.Module:
    """Train the objective's module. ``parts`` has the optimizers, the metrics and the other options."""
    worker, module = fit.worker, objective.module
    # The layers that the user put in eval mode stay in it. A module that is in eval mode as a whole, as a
    # trained or a loaded one is, has none: all of it trains.
    frozen = [each for each in module.modules() if not each.training] if module.training else []
    optimization = Optimization(fit, parts)
    steps = _prepare(fit, objective, parts, optimization)
    metrics = EpochMetrics(parts["metrics"], objective, worker.device)
    fit.own.update(tally=metrics, steps=steps)
    validation = Validation(worker, objective, parts, autocast_type(worker.job))
    for _ in fit.epochs():
        module.train()
        for layer in frozen:
            layer.training = False
        for item in fit.train_batches():
            batch = objective.columns(item, worker.device)
            rows = objective.rows_in(batch)
            is_short = rows == 1 < fit.state.reader_options.batch_size
            with tolerating_one_row(module) if is_short else nullcontext():
                result = steps.train(batch, fit.step)
            fit.add_loss(result.loss, result.weights)
            metrics.add(result, rows)
        steps.end_epoch()
        fit.end_training()
        fit.epoch_values |= metrics.finish(worker.collectives)
        if fit.val_feed is not None:
            with closing(fit.val_batches()) as items:
                validated = validation.run(items)
            fit.epoch_values |= {VALIDATION_PREFIX + name: each for name, each in validated.items()}
        optimization.schedules.after_epoch(fit.epoch_values)
    return module


class Validation:
    """Computes the loss and the metrics over all ranks."""

    def __init__(
        self, worker: Worker, objective: Objective, parts: Mapping[str, Any], autocast: torch.dtype | None
    ) -> None:
        self._worker, self._objective, self._autocast = worker, objective, autocast
        self._metrics = EpochMetrics(parts["metrics"], objective, worker.device, worker.context.size)

    def run(self, items: Iterable[tuple[Any, bool]]) -> dict[str, float]:
        """Go through a loader's items, each with whether it is only a filler."""
        objective, weights = self._objective, SampleWeightMonitor(self._worker)
        for item, is_filler in items:
            batch = objective.columns(item, self._worker.device)
            result = objective.evaluate(batch, self._autocast)
            rows = 0 if is_filler else objective.rows_in(batch)
            self._metrics.add(result, rows)
            weights.add(result.weights if rows else None)
        weights.check()
        return self._metrics.finish(self._worker.collectives)


def settle(worker: Worker, objective: Objective, batch: Batch, sharded: Sharded | None) -> None:
    """Find out from a first batch how the module and the losses take the columns."""
    if sharded is None:
        return objective.settle(batch)
    # Each trial of a sharded module needs every rank, so all of them must make the same trials.
    batch = worker.collectives.broadcast_object(to_device(batch, torch.device("cpu")))
    with sharded.probing():
        return objective.settle(to_device(batch, worker.device))


def _prepare(fit: Fit, objective: Objective, parts: Mapping[str, Any], optimization: Optimization) -> _Steps:
    """Get the module and the optimizers ready for the first step, and choose the kind of step."""
    is_custom = parts["train_minibatch_fn"] is not None
    batch = objective.columns(fit.train_feed.peek(), fit.worker.device)
    try:
        settle(fit.worker, objective, batch, parts["sharded"])
    except ValueError:
        if not is_custom:  # The user's step may call the module in a way of its own. It then gets floats.
            raise
    is_regular = not is_custom and not needs_closure(optimization.optimizers[0])
    fit.prepare(objective.module, optimization.optimizers, is_regular=is_regular, sharded=parts["sharded"])
    _track(fit, objective.module, optimization)
    if is_custom:
        return _CustomSteps(fit, objective, optimization, parts)
    return (_Steps if is_regular else _ClosureSteps)(fit, objective, optimization)


def _track(fit: Fit, module: nn.Module, optimization: Optimization) -> None:
    """Have checkpoints keep the module and the optimizers, and restore them from the run's last one."""
    saved, scaler = fit.checkpoints.saved, fit.gradients.scaler
    fit.tracked.update(model=module)
    fit.shared = lambda: optimization.settings() | {"scaler": scaler.state_dict()}
    if saved:
        fit.checkpoints.restore("model", module)
    if (others := OtherParameters(module, optimization.optimizers)).tensors:
        fit.tracked[others.KEY] = others
        if others.KEY in saved:
            fit.checkpoints.restore(others.KEY, others)
    optimization.start()
    if saved.get("scaler"):  # A run that was trained in another precision has none.
        scaler.load_state_dict(saved["scaler"])


class _Steps:
    """Updates the weights after every ``backward_passes_per_step`` batches, and after an epoch's last.

    With mixed precision only ``forward`` runs in 16 bits. The weights, the loss and the updates keep 32.
    """

    def __init__(self, fit: Fit, objective: Objective, optimization: Optimization) -> None:
        self._worker, self._gradients = fit.worker, fit.gradients
        self._objective, self._optimization = objective, optimization
        self._weighting = Weighting(fit.worker.job, fit.worker.collectives)
        self._autocast = autocast_type(fit.worker.job)
        self._is_pending = False

    def train(self, batch: Batch, index: int) -> Evaluation:
        """Train on the batch at ``index`` of the epoch."""
        with self._gradients.accumulating():  # The module may run backward passes of its own, on some ranks.
            result = self._objective.evaluate(batch, self._autocast, self._weighting)
        self._gradients.backward(result.loss)
        if self._gradients.is_update_due and not self._gradients.has_overflowed:
            self._optimization.step()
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

    def _agree(self, loss: torch.Tensor) -> torch.Tensor:
        """End a closure. A line search reads the loss too, and must take the same path on every rank."""
        total: torch.Tensor = self._worker.collectives.allreduce(loss)
        return total / self._worker.context.size

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._optimization.parameters() if each.requires_grad]


class _ClosureSteps(_Steps):
    """Steps an optimizer such as L-BFGS, which runs an update's batches as often as it needs."""

    _earlier: tuple[Batch, ...] = ()  # The update's batches so far. No checkpoint is taken among them.

    def train(self, batch: Batch, index: int) -> Evaluation:
        if not self._gradients.is_update_due:
            self._earlier += (copy.deepcopy(batch),)  # A loader may reuse the batch's memory.
            return self._objective.evaluate(batch, self._autocast, self._weighting)
        batches, self._earlier = (*self._earlier, batch), ()
        first: list[Evaluation] = []  # As with any optimizer, metrics are those from before the update.

        @torch.enable_grad()
        def closure() -> Any:
            self._optimization.zero_grad()
            losses = []
            for each in batches:
                with self._gradients.accumulating(each is not batch):
                    result = self._objective.evaluate(each, self._autocast, self._weighting)
                    (result.loss / len(batches)).backward()
                losses.append(result.loss.detach())
            first[:] = first or [result]
            self._optimization.clip()
            return self._agree(torch.stack(losses).mean())

        self._optimization.optimizers[0].step(closure)
        self._optimization.zero_grad()
        self._optimization.schedules.after_update()
        return first[0]


class _CustomSteps(_Steps):
    """Runs a ``train_minibatch_fn``, whose call of ``optimizer.step()`` first averages the gradients.

    To clip the averages, the function calls ``optimizer.synchronize()`` earlier, as with Horovod's optimizer.
    The optimizer and its schedulers have our hooks until the fit ends.
    """

    def __init__(
        self, fit: Fit, objective: Objective, optimization: Optimization, parts: Mapping[str, Any]
    ) -> None:
        super().__init__(fit, objective, optimization)
        [optimizer], self._function, undo = optimization.optimizers, parts["train_minibatch_fn"], fit.undo
        self._optimizer = optimizer
        # Ranks may run different numbers of backward passes, so none of them may start an exchange.
        undo.enter_context(fit.gradients.accumulating())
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

    def train(self, batch: Batch, index: int) -> Evaluation:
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
            self._worker.job.backward_passes_per_step,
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
        for network in () if self._is_averaged else self._gradients.networks:
            network.average()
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
            self._average()
            return self._optimization.clip()

        def averaged() -> torch.Tensor:
            loss = torch.as_tensor(closure()).detach()
            self._average()
            self._optimization.clip()
            return self._agree(loss * self._row_factor)

        return args[:1], kwargs | {"closure": averaged}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_pending = self._is_averaged = False
        self._optimization.schedules.after_update()

    def _step_on_mean(self, scheduler: ReduceLROnPlateau, metrics: Any) -> None:
        """Step on the mean over ranks, or else they would lower their rates at different steps."""
        shares = self._worker.collectives.allgather_object(float(metrics))
        type(scheduler).step(scheduler, statistics.fmean(shares))
