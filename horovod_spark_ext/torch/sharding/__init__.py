"""``sharding="full"``: each rank holds a share of the weights, their gradients and the optimizer's state.

The user's code builds the network under ``building``, and ``shard`` then hands it to FSDP2. Importing this
package is cheap and works with any torch, because FSDP is imported only by a fit that shards.
"""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from data_loaders.user_warnings import warn
from horovod_spark_ext.runtime.placement import ALLOCATOR
from horovod_spark_ext.torch.sharding import checks, internals, spilling
from horovod_spark_ext.training.torch_worker import Worker

# What a worker of a sharded fit imports, for a warm start.
WORKER_MODULES = (f"{__name__}.calls", f"{__name__}.cutting")

_THRESHOLD_VARIABLE = "MALLOC_MMAP_THRESHOLD_"
_M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
_THRESHOLD_BYTES = 256 << 10
# Weights that the build held in memory are worth a warning from this size on.
_NOTABLE_BYTES = 256 << 20


def is_sharded(worker: Worker) -> bool:
    """Tell whether the worker shards. One that runs alone in the driver has no process group, and no need."""
    return worker.job.sharding is not None and not (worker.context.in_driver and worker.context.size == 1)


@contextmanager
def building(worker: Worker) -> Iterator[ExitStack]:
    """Keep the weights that the user's code makes or loads out of memory, if the worker shards.

    Closing the yielded stack ends that early, as it must end before training starts.
    """
    with ExitStack() as block, ExitStack() as early:
        if is_sharded(worker):
            checks.check_torch()
            _return_freed_memory()
            early.callback(block.enter_context(spilling.spilling()))
        yield early


class Sharded:
    """A network that is sharded in place. Every rank must make it, and then call it alike.

    The network keeps its attributes and its ``state_dict`` keys. Its parameters are replaced by DTensors, so
    an optimizer that was made earlier needs ``shard_optimizer``. Gradients are averaged over the ranks by the
    time ``backward`` returns.

    Args:
        worker: A worker for which ``is_sharded`` holds.
        module: The network. Layers on which the user has called ``fully_shard`` stay as they are.
        methods: The network's methods that read its own weights directly, and run no backward pass. Any
            method may call its layers.

    Raises:
        ValueError: If the network cannot be sharded, or differs between ranks.
    """

    def __init__(self, worker: Worker, module: nn.Module, methods: Sequence[str] = ()) -> None:
        checks.check_torch()
        from horovod_spark_ext.torch.sharding import calls, cutting, units

        checks.check_network(module)
        if worker.context.rank == 0:
            _warn_if_held(module)
        self.module = module
        chosen = units.choose_units(module)
        self._calls = calls.Calls(worker, module, chosen)
        with spilling.in_memory():
            cutting.cut(worker, module, chosen)
            self._calls.start(methods)

    def announce(self, on_call: Callable[[], None], on_backward: Callable[[], None]) -> None:
        """Have these run before this rank waits for the others, in each call and in each backward pass."""
        self._calls.on_call, self._calls.on_backward = on_call, on_backward

    def probing(self) -> AbstractContextManager[None]:
        """Cover calls that only try inputs, and that no backward pass follows."""
        return self._calls.probing()

    def accumulating(self) -> AbstractContextManager[None]:
        """Change nothing: a gradient that was not averaged at once would stay whole on every rank."""
        return nullcontext()

    def average(self) -> None:
        """Do nothing, since every backward pass has averaged its gradients."""

    def close(self) -> None:
        """Take our hooks off. The weights stay sharded."""
        self._calls.close()


def shard_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Make ready an optimizer whose weights are sharded. Every rank must call it.

    Raises:
        ValueError: If it cannot work on shards.
    """
    from horovod_spark_ext.torch.sharding import cutting

    checks.check_optimizer(optimizer)
    with spilling.in_memory():
        cutting.follow(optimizer)


def _warn_if_held(module: nn.Module) -> None:
    whole = [each for each in module.parameters() if not internals.is_wrapper(each)]
    held = sum(each.nbytes for each in whole if each.is_cuda or spilling.is_in_memory(each))
    if held >= _NOTABLE_BYTES:
        warn(
            f"Each worker held {held >> 20:,} MiB of the network's weights before they were sharded. To "
            "avoid that, build the network in model_fn or train_fn, with torch and on the CPU."
        )
    elif sum(each.nbytes for each in whole) >= _NOTABLE_BYTES and spilling.is_folder_in_memory():
        warn(
            f"Each worker built the whole network in {tempfile.gettempdir()}, which is a tmpfs and so takes "
            "the host's memory. Set TMPDIR on the workers to a folder on a disk."
        )


def _return_freed_memory() -> None:
    """Have glibc give each gathered unit back to the kernel. Its heap would grow to hold many of them."""
    is_users = os.environ.get(_THRESHOLD_VARIABLE) not in (None, ALLOCATOR[_THRESHOLD_VARIABLE])
    if not is_users and (set_option := getattr(ctypes.CDLL(None), "mallopt", None)):
        set_option(_M_MMAP_THRESHOLD, _THRESHOLD_BYTES)
