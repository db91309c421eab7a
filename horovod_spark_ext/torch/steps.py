"""One training step of a plain module: ours, or the user's ``train_minibatch_fn``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from horovod_spark_ext.torch_shared.inputs import Batch
from horovod_spark_ext.torch_shared.objective import Objective
from horovod_spark_ext.torch_shared.optimizers import parameters_of
from horovod_spark_ext.torch_shared.precision import Precision
from horovod_spark_ext.torch_shared.worker import Worker

Result = tuple[list[torch.Tensor], list[torch.Tensor], Any]


class Steps:
    """Updates the weights after every ``backward_passes_per_step`` batches, and after an epoch's last."""

    _is_regular = True  # Whether each batch has exactly one backward pass.

    def __init__(self, worker: Worker, objective: Objective, optimizer: Optimizer) -> None:
        self._worker, self._objective, self._optimizer = worker, objective, optimizer
        self._averager = worker.averager(objective.module, self._trained() if self._is_regular else ())
        self._passes = worker.job.backward_passes_per_step
        self._is_pending = False
        self.precision = Precision(worker.job.mixed_precision, worker.device)
        self.undo = ExitStack()

    def train(self, batch: Batch, index: int) -> Result:
        """Returns the outputs, the labels and the loss."""
        outputs, labels, loss = self._objective.evaluate(batch, self.precision.forward)
        self.precision.backward(loss if self._passes == 1 else loss / self._passes)
        self._is_pending = True
        if (index + 1) % self._passes == 0:
            self._update()
        return outputs, labels, loss

    def end_epoch(self) -> None:
        if self._is_pending:
            self._update()

    def unapplied(self) -> list[torch.Tensor | None] | None:
        """This rank's gradients that wait for an update. Between updates, only a user's step leaves any."""
        return [each.grad for each in self._trained()] if self._is_pending else None

    def take_up(self, unapplied: list[torch.Tensor | None] | None) -> None:
        if unapplied is not None:
            self._is_pending = True
            for parameter, gradient in zip(self._trained(), unapplied, strict=True):
                parameter.grad = gradient

    def _average(self) -> None:
        self._averager.average(self._trained())

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in parameters_of(self._optimizer) if each.requires_grad]

    def _update(self) -> None:
        self._average()
        self.precision.step(self._optimizer)
        self._optimizer.zero_grad()
        self._is_pending = False


class CustomSteps(Steps):
    """The function calls ``optimizer.step()``, which first averages the gradients.

    To clip the averages, it calls ``optimizer.synchronize()`` earlier, as with Horovod's optimizer.
    """

    _is_regular = False

    def __init__(
        self, worker: Worker, objective: Objective, optimizer: Optimizer, function: Callable[..., Any]
    ) -> None:
        super().__init__(worker, objective, optimizer)
        self._function = function
        self._is_averaged = False
        self.undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        self.undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        for parameter in self._trained():
            self.undo.callback(parameter.register_post_accumulate_grad_hook(self._after_backward).remove)
        for name, method in (("synchronize", self._average), ("skip_synchronize", self._skipping)):
            setattr(optimizer, name, method)
            self.undo.callback(delattr, optimizer, name)

    def train(self, batch: Batch, index: int) -> Result:
        objective = self._objective
        inputs, labels, weights = objective.prepare(batch)
        result = self._function(
            objective.module,
            self._optimizer,
            objective.align,
            objective.loss,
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
        return (*objective.align(result[0], labels), result[1])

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

    def _after_backward(self, parameter: torch.Tensor) -> None:
        self._is_pending, self._is_averaged = True, False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            return self._average()

        def averaged() -> torch.Tensor:
            # A line search reads the loss too, and must take the same path on every rank.
            loss = torch.as_tensor(closure()).detach().clone()
            self._average()
            return self._worker.collectives.allreduce(loss) / self._worker.context.size  # type: ignore[no-any-return]

        return args[:1], kwargs | {"closure": averaged}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_pending = self._is_averaged = False
