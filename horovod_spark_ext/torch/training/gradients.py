"""Weights, scales and accumulates the gradients of a loop that steps its own optimizers.

The optimizers are not wrapped, and a loop steps them after every batch. They pass over a parameter that has
no gradient, so gradients are taken off the parameters until an update is due, and after an overflow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from horovod_spark_ext.torch.objective import scaled
from horovod_spark_ext.torch.parallel import Parallel
from horovod_spark_ext.torch.sharding import Sharded
from horovod_spark_ext.training.torch_worker import Worker

_Taken = list[tuple[torch.Tensor, torch.Tensor]]  # Parameters, each with its gradient.


@dataclass
class _Sum:
    """What one of a batch's backward passes has added up over the batches of an update."""

    gradients: _Taken = field(default_factory=list)
    count: Any = 0  # Over all ranks.
    batches: int = 0


class Gradients:
    """Runs one rank's backward passes.

    A batch may have several, as a GAN's has. Each is accumulated with the same pass of the update's other
    batches, so the last batch finds after every pass the gradients that one large batch would have given.

    Attributes:
        networks: The prepared networks.
        parameters: Everything whose gradient is averaged.
        scaler: Scales the loss in float16, where small gradients underflow. bfloat16 has float32's range.
        group: The steps of the epoch, from 0, that make up the current update.
        is_update_due: Whether the current batch is the last of its update.
        has_more_pieces: Whether the next backward pass is on a piece of the batch that is not its last.
        has_overflowed: Whether the latest update's gradients were dropped, because they were not finite.
    """

    def __init__(self, worker: Worker) -> None:
        self._collectives, self._device = worker.collectives, worker.device
        self._batches_per_update = worker.job.backward_passes_per_step
        self.networks: list[Parallel | Sharded] = []
        self.parameters: list[torch.Tensor] = []
        is_scaled = worker.job.mixed_precision == "float16"
        self.scaler = torch.amp.GradScaler(worker.device.type, enabled=is_scaled)
        self.group, self.is_update_due, self.has_overflowed = range(1), True, False
        self.has_more_pieces = False
        self._sums: list[_Sum] = []
        self._passes = 0
        self._unscaled: list[_Unscaled] = []  # The scaler knows them by their ids, until its update.

    def add(self, network: Parallel | Sharded, parameters: Sequence[torch.Tensor]) -> None:
        self.networks.append(network)
        self.parameters = list({id(each): each for each in (*self.parameters, *parameters)}.values())

    @contextmanager
    def batch(self, index: int, steps: range) -> Iterator[None]:
        """Train on the batch at ``index``, one of the ``steps`` that this worker runs in the epoch."""
        start = index - index % self._batches_per_update
        self.group = range(max(start, steps.start), min(start + self._batches_per_update, steps.stop))
        self.is_update_due, self._passes = index == self.group[-1], 0
        if index == self.group[0]:
            self._sums, self.has_overflowed = [], False
        try:
            with self.accumulating(not self.is_update_due):
                yield
        finally:
            if self._unscaled:
                self.scaler.update()
                self._unscaled = []
        if self._sums and any(each.batches != index + 1 - self.group[0] for each in self._sums):
            raise RuntimeError(
                f"With backward_passes_per_step={self._batches_per_update}, each batch of an update must "
                f"call ctx.backward equally often, and step {index + 1} of the epoch did not. To leave a "
                "batch out, pass count=0."
            )

    def accumulating(self, is_on: bool = True) -> AbstractContextManager[None]:
        """Keep the networks from averaging their gradients. They all share that setting."""
        return self.networks[0].accumulating() if is_on and self.networks else nullcontext()

    def backward(self, loss: torch.Tensor, count: Any = None) -> None:
        """Run a pass for a mean over ``count``. With None, every rank and batch has the same weight."""
        if self._passes == len(self._sums):
            self._sums.append(_Sum())
        own, is_due = self._sums[self._passes], self.is_update_due and not self.has_more_pieces
        if not self.has_more_pieces:
            self._passes, own.batches = self._passes + 1, own.batches + 1
        if count is None:
            loss = loss if len(self.group) == 1 else loss / len(self.group)
        else:
            loss = self._weighted(loss, count, own)
        # Gradients that an earlier pass has left are final, and must be neither scaled nor hidden.
        earlier = self._take() if self.scaler.is_enabled() and is_due else []
        _give(own.gradients)
        own.gradients = []
        with self.accumulating(self.has_more_pieces):
            self.scaler.scale(loss).backward()
        if not is_due:
            own.gradients = self._take()
        elif self.scaler.is_enabled():
            self._unscale()
            _give([] if self.has_overflowed else earlier)

    def _weighted(self, loss: torch.Tensor, count: Any, own: _Sum) -> torch.Tensor:
        """Weight a loss, and the gradients so far, by their shares of the update's count so far."""
        if not count:
            _silence(loss)
        count = torch.as_tensor(count, dtype=torch.float64, device=self._device)
        before, own.count = own.count, own.count + self._collectives.allreduce(count.clone())
        divisor = own.count.masked_fill(own.count == 0, 1)
        for _, gradient in own.gradients:
            gradient.mul_((before / divisor).to(gradient.dtype))
        return scaled(loss, count * self._collectives.size / divisor)

    def _unscale(self) -> None:
        """Undo the scaling of the averaged gradients, so all ranks find an overflow or none does."""
        if reached := [each for each in self.parameters if each.grad is not None]:
            self._unscaled.append(unscaled := _Unscaled([{"params": reached}]))
            self.scaler.step(unscaled)  # type: ignore[arg-type]
            if not unscaled.is_finite:
                self.has_overflowed = True
                self._take()

    def _take(self) -> _Taken:
        taken = [(each, each.grad) for each in self.parameters if each.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return taken


def _silence(loss: torch.Tensor) -> None:
    """Make the pass of a mean over nothing give zeros. It must still run, since the other ranks wait for it.

    Such a mean divides by 0, so a factor of 0 on the loss would turn into NaN on its way to the weights.
    """

    def without_nan(gradients: Any, _: Any) -> Any:
        return tuple(
            each if each is None or each.is_sparse else each.nan_to_num(0, 0, 0) for each in gradients
        )

    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(without_nan)
            waiting += [each for each, _ in node.next_functions]


def _give(taken: _Taken) -> None:
    for parameter, gradient in taken:
        parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


@dataclass(eq=False)
class _Unscaled:
    """Stands in for an optimizer, which a ``GradScaler`` steps only if the gradients are finite."""

    param_groups: list[dict[str, Any]]
    is_finite: bool = False

    def step(self) -> None:
        self.is_finite = True
