"""What a ``TrainContext`` must know of the training function that it serves."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import nn

from horovod_spark_ext.collectives.roll_call import RollCall
from horovod_spark_ext.torch.checkpoints import Stateful
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.training.job import Outcome


class Loop(ABC):
    """A training function on one rank: the built-in one, or a user's.

    The two differ in their batches, their checkpoints' layout and their result. The methods that are not
    abstract are where a user's function is checked.

    Attributes:
        is_in_step: Whether all ranks are known to make the same calls, so that they need no roll calls.
        total_steps: The steps of the run by the end of this fit.
    """

    is_in_step: ClassVar[bool]

    def __init__(self, fit: Fit) -> None:
        self.fit, self.total_steps = fit, max(1, fit.total_steps)

    @abstractmethod
    def run(self, ctx: Any, roll_call: RollCall) -> Any:
        """Call the function with its ``TrainContext``, and return its result."""

    @abstractmethod
    def batch_of(self, item: Any) -> tuple[dict[str, Any], int]:
        """Turn a loader's item into a batch on the device, and count its rows."""

    def train_batch_of(self, item: Any) -> tuple[dict[str, Any], int]:
        """The same for a training step. A batch that counts as 0 rows may be a filler."""
        return self.batch_of(item)

    @abstractmethod
    def prepare(self, network: nn.Module) -> nn.Module:
        """Hand a network to ``Fit.prepare``."""

    @abstractmethod
    def track(self, objects: Mapping[str, Stateful]) -> None:
        """Add objects to ``Fit.tracked``, and restore them from the run's last checkpoint."""

    @abstractmethod
    def shared(self, common: Mapping[str, Any]) -> dict[str, Any]:
        """Return a checkpoint's plain data, with ``common`` in it. All ranks must call this."""

    @property
    @abstractmethod
    def saved(self) -> Mapping[str, Any]:
        """The part of the run's last checkpoint that has the keys of ``common``."""

    @abstractmethod
    def outcome(self, network: nn.Module) -> Outcome | None:
        """Write the trained network, and return the fit's result on rank 0. All ranks must call this."""

    def begin(self) -> None:  # noqa: B027
        """Note that the function has asked for its first epoch."""

    def resume(self) -> None:  # noqa: B027
        """Note that the function has reached the place of the run's last checkpoint."""

    def begin_epoch(self) -> None:  # noqa: B027
        """Note that an epoch begins."""

    def step(self, batch: Mapping[str, Any], rows: int) -> AbstractContextManager[None]:
        """Cover the function's work on a training batch."""
        return nullcontext()

    def backward(self, loss: torch.Tensor, count: Any) -> None:
        self.fit.gradients.backward(loss, count)

    def end(self, network: nn.Module) -> None:  # noqa: B027
        """Note that the function has returned this network, and that its last epoch has ended."""
