"""Makes one rank's copy of a network train in step with the other ranks' copies."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer

from horovod_spark_ext.torch.parallel.replication import Replication
from horovod_spark_ext.training.torch_worker import Worker


def prepare(
    worker: Worker,
    module: nn.Module,
    optimizers: Sequence[Optimizer] = (),
    *,
    is_regular: bool = False,
    others: Sequence[Parallel] = (),
) -> Parallel:
    """Put a network on the worker's device, and give it rank 0's weights. All ranks must call it.

    Args:
        worker: This rank.
        module: The network, which is changed in place.
        optimizers: Those of the built-in loop. They may hold other tensors too, such as a loss's own.
        is_regular: Whether the loop is the built-in one that has one backward pass a batch.
        others: The networks that the loop has prepared before. A backward pass may reach them all, so their
            gradients are averaged together.
    """
    replication = others[0].replication if others else Replication(worker, optimizers, is_regular=is_regular)
    replication.add(module.to(worker.device))
    return Parallel(module, replication)


@dataclass(frozen=True)
class Parallel:
    """A network whose gradients are averaged over ranks by the time ``backward`` returns.

    Attributes:
        module: What the user calls, tracks and returns. No wrapper shows in it.
        replication: What all of the loop's networks share.
    """

    module: nn.Module
    replication: Replication

    def accumulating(self) -> AbstractContextManager[None]:
        """Run backward passes that no update follows. Each ``.grad`` adds up. Blocks may nest."""
        return self.replication.accumulating()

    def average(self) -> None:
        """Average now what ``accumulating`` has added up, however many passes each rank ran."""
        self.replication.average()

    def close(self) -> None:
        """Take our hooks off."""
        self.replication.close()
