"""Runs the training steps of a plain module: the built-in step or the user's, and mixed precision."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from horovod_spark_ext.torch.inputs import Batch
from horovod_spark_ext.torch.objective import Evaluation, Objective
from horovod_spark_ext.torch.optimizers import parameters_of
from horovod_spark_ext.training.torch_worker import Worker
from horovod_spark_ext.training.weighting import Term, Weighting


class Steps:
    """Updates the weights after every ``backward_passes_per_step`` batches, and after an epoch's last."""

    _is_regular = True  # Whether each batch has exactly one backward pass.

    def __init__(self, worker: Worker, objective: Objective, optimizer: Optimizer) -> None:
        self._worker, self._objective, self._optimizer = worker, objective, optimizer
        self._averager = worker.averager(objective.module, self._trained() if self._is_regular else ())
        self._passes = worker.job.backward_passes_per_step
        self._weighting = Weighting.of(worker.job, worker.collectives)
        self._is_pending = False
        self.precision = Precision(worker.job.mixed_precision, worker.device)
        self.undo = ExitStack()

    def train(self, batch: Batch, index: int, steps: range) -> Evaluation:
        """Train on the batch at ``index``, one of the ``steps`` that this worker runs in the epoch."""
        result = self._objective.evaluate(batch, self.precision.forward, self._weighting)
        start = index - index % self._passes
        group = range(max(start, steps.start), min(start + self._passes, steps.stop))
        self.precision.backward(result.loss if len(group) == 1 else result.loss / len(group))
        if index == group[-1]:
            self._average()
            self.precision.step(self._optimizer)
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

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in parameters_of(self._optimizer) if each.requires_grad]


class CustomSteps(Steps):
    """Runs a ``train_minibatch_fn``, whose call of ``optimizer.step()`` first averages the gradients.

    To clip the averages, the function calls ``optimizer.synchronize()`` earlier, as with Horovod's optimizer.
    """

    _is_regular = False

    def __init__(
        self, worker: Worker, objective: Objective, optimizer: Optimizer, function: Callable[..., Any]
    ) -> None:
        super().__init__(worker, objective, optimizer)
        self._function = function
        self._is_averaged = False
        self._row_factor = 1.0
        self.undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        self.undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        for parameter in self._trained():
            self.undo.callback(parameter.register_post_accumulate_grad_hook(self._after_backward).remove)
            if self._weighting.rows_may_differ:
                self.undo.callback(parameter.register_hook(self._weighted).remove)
        for name, method in (("synchronize", self._average), ("skip_synchronize", self._skipping)):
            setattr(optimizer, name, method)
            self.undo.callback(delattr, optimizer, name)

    def train(self, batch: Batch, index: int, steps: range) -> Evaluation:
        objective, rows = self._objective, self._objective.rows_in(batch)
        inputs, labels, weights = objective.prepare(batch)
        # The function may add to the loss, or compute its own. So every gradient is weighted as that of a
        # mean over rows, and loss_fn applies only what its terms need beyond that.
        factors = objective.factors(labels, rows, self._weighting, self._worker.device)
        self._row_factor = float(factors.rows) if self._weighting.rows_may_differ else 1.0
        divisor = self._row_factor or 1.0
        result = self._function(
            objective.module,
            self._optimizer,
            objective.align,
            partial(objective.loss, factors=[each / divisor for each in factors.terms]),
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
            # A line search reads the loss too, and must take the same path on every rank.
            loss = torch.as_tensor(closure()).detach() * self._row_factor
            self._average()
            return self._worker.collectives.allreduce(loss) / self._worker.context.size  # type: ignore[no-any-return]

        return args[:1], kwargs | {"closure": averaged}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_pending = self._is_averaged = False


class Precision:
    """Runs ``forward`` in 16 bits, and keeps the weights, the loss and the updates in 32.

    ``name`` is "bfloat16", "float16", or None to change nothing.
    """

    def __init__(self, name: str | None, device: torch.device) -> None:
        self._device = device
        self._dtype: torch.dtype | None = None if name is None else getattr(torch, name)
        # Small gradients underflow in float16. bfloat16 has the range of float32.
        self._scaler = torch.amp.GradScaler(device.type, enabled=name == "float16")

    def forward(self, function: Callable[[], Any]) -> Any:
        """Call ``function`` under autocast and widen its outputs, as ``BCELoss`` refuses 16 bits."""
        return _autocast(self._device, self._dtype, function)

    def backward(self, loss: torch.Tensor) -> None:
        self._scaler.scale(loss).backward()

    def step(self, optimizer: Optimizer) -> None:
        """Update the weights. Average the gradients first, so that all ranks skip after an overflow."""
        self._scaler.step(optimizer)
        self._scaler.update()

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """A run that was trained in another precision has no state, and starts from the default scale."""
        if state:
            self._scaler.load_state_dict(state)


@contextmanager
def autocast_for_forward_only(device: torch.device) -> Iterator[Callable[[Callable[[], Any]], Any]]:
    """Suspend the caller's autocast, and yield a function that restores it for one call."""
    kind = device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    forward = partial(_autocast, device, torch.get_autocast_dtype(kind) if is_on else None)
    with torch.autocast(kind, enabled=False) if is_on else nullcontext():
        yield forward


def _autocast(device: torch.device, dtype: torch.dtype | None, function: Callable[[], Any]) -> Any:
    if dtype is None:
        return function()
    with torch.autocast(device.type, dtype):
        return _widened(function(), dtype)


def _widened(outputs: Any, narrow: torch.dtype) -> Any:
    if isinstance(outputs, Mapping):
        return {name: _widened(each, narrow) for name, each in outputs.items()}
    if isinstance(outputs, list | tuple):
        return [_widened(each, narrow) for each in outputs]
    return outputs.float() if isinstance(outputs, torch.Tensor) and outputs.dtype == narrow else outputs
