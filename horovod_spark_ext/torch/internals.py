"""Every private name of torch that this package uses. None of them has a public equivalent.

tests/torch_api/test_internals.py checks each against the installed torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

# An optimizer imports this slow module on first use, so workers import it ahead of time.
COMPILER_MODULE = "torch._dynamo"
# The attribute in which torch.compile's wrapper holds the module. It also prefixes the layers' names.
WRAPPED_MODULE = "_orig_mod"
# The function that a tensor's pickle calls. It takes no map_location, so it fails for a GPU that is absent.
STORAGE_LOADER = ("torch.storage", "_load_from_bytes")
# The function that a file of torch.save names for a tensor of any type. Only this lets one be streamed.
TENSOR_BUILDER = ("torch._utils", "_rebuild_tensor_v3")
# The ending of the attributes in which an optimizer keeps its hooks, which must not be pickled with it.
# A layer's tables of hooks, and of their options, have it in their names too.
HOOKS_SUFFIX = "_hooks"
# The attributes that fully_shard sets on every layer below the sharded one. It has no way to undo its work.
FSDP_MARKS = ("_is_fsdp_managed_module", "_fsdp_use_orig_params")
# The CPU builds of torch 2.4 cannot count a storage's tensors.
HAS_USE_COUNT = hasattr(torch._C, "_storage_Use_Count")
# torch documents this class under its private path. Only it sees the operators that TorchScript runs.
DispatchMode = TorchDispatchMode

# Keys of a scheduler's state_dict, which is the only way to rescale or stretch a schedule.
INNER_SCHEDULERS = "_schedulers"
LAST_RATES = "_last_lr"
CYCLE_PHASES = "_schedule_phases"


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the module inside a ``torch.compile`` wrapper, and any other module as it is."""
    return getattr(module, WRAPPED_MODULE, module)


def compile_like(wrapper: Any, function: Callable[..., Any]) -> Any:
    """Compile a function with the options of a ``torch.compile`` wrapper, which only its context knows."""
    return wrapper.dynamo_ctx(function)


@contextmanager
def without_hooks(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Suspend the hooks of ``register_hook`` and ``register_post_accumulate_grad_hook`` within the block."""
    tables = (table for each in tensors for table in (each._backward_hooks, each._post_accumulate_grad_hooks))
    suspended = [(table, dict(table)) for table in tables if table]
    for table, _ in suspended:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in suspended:
            table.update(hooks)


def use_count(storage: Any) -> int:
    """Return a number that rises by one for each tensor that uses the storage."""
    return int(torch._C._storage_Use_Count(storage._cdata))


def inner_schedulers(scheduler: Any) -> list[Any]:
    """Return the schedulers inside a ``SequentialLR`` or a ``ChainedScheduler``. Others have none."""
    return list(getattr(scheduler, INNER_SCHEDULERS, ()))


def has_scheduler(optimizer: Optimizer) -> bool:
    """Tell whether a scheduler has wrapped the optimizer's ``step``, as all but ``ReduceLROnPlateau`` do."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def is_updated(metric: Any) -> bool:
    """Tell whether a torchmetrics object has had a batch since its reset. ``Running`` does not count them."""

    def differs(value: Any, default: Any) -> bool:
        if not torch.is_tensor(value):
            return bool(value)
        return value.shape != default.shape or not value.allclose(default.to(value), 0, 0, equal_nan=True)

    states = metric.metric_state.items()
    return metric.update_called or any(differs(value, metric._defaults[name]) for name, value in states)


def state_reductions(metric: Any) -> dict[str, Any]:
    """Return the function that merges each state of a torchmetrics object, or None if it is only joined.

    The object itself merges states only over a process group, in which every rank must have updated it.
    """
    return dict(metric._reductions)
