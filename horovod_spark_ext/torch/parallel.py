"""Makes one rank's copy of a network train in step with the other ranks' copies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors


def prepare(
    worker: Worker,
    module: nn.Module,
    trained: Sequence[torch.Tensor] | None = None,
    *,
    is_regular: bool = False,
) -> Parallel:
    """Put a network on the worker's device, and give it rank 0's weights. All ranks must call it.

    Args:
        worker: This rank.
        module: The network, which is changed in place.
        trained: The tensors whose gradients are averaged, by default the module's parameters. An optimizer
            may hold others too, such as a loss's own.
        is_regular: Whether each batch is known to have exactly one backward pass.
    """
    module.to(worker.device)
    broadcast_tensors(worker.collectives, [*module.parameters(), *module.buffers()])
    return Parallel(worker, module, list(module.parameters() if trained is None else trained), is_regular)


class Parallel:
    """Averages a network's gradients over ranks by the time ``backward`` returns.

    Attributes:
        module: What the user calls, tracks and returns. No wrapper shows in it.
    """

    def __init__(
        self, worker: Worker, module: nn.Module, parameters: Sequence[torch.Tensor], is_regular: bool
    ) -> None:
        self.module, self._parameters = module, parameters
        self._averager = worker.averager(module, self._trained() if is_regular else ())
        self._is_accumulating = self._is_due = False
        self._hooks = ExitStack()
        for parameter in self._trained() if worker.context.size > 1 else ():
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._after_gradient))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Run forward and backward passes that no update follows. Each ``.grad`` adds up. Blocks may nest."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def average(self) -> None:
        """Average now what ``accumulating`` has added up, however many passes each rank ran."""
        self._averager.average(self._trained())

    def close(self) -> None:
        """Take our hooks off the network."""
        self._hooks.close()

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._parameters if each.requires_grad]

    def _after_gradient(self, parameter: torch.Tensor) -> None:
        if not self._is_accumulating and not self._is_due:
            self._is_due = True
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)  # noqa: SLF001

    def _after_backward(self) -> None:
        self._is_due = False
        self.average()
