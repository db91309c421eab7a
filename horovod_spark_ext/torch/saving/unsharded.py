"""What a layer was before ``fully_shard`` changed it, for its pickle. Nothing here imports FSDP."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from horovod_spark_ext.torch.internals import FSDP_MARKS, HOOKS_SUFFIX

_PACKAGE = "torch.distributed."


def is_managed(layer: nn.Module) -> bool:
    return FSDP_MARKS[0] in vars(layer) or own_class(layer) is not type(layer)


def own_class(layer: nn.Module) -> type[nn.Module]:
    """Return the layer's class. FSDP swaps it for one that derives from ``FSDPModule`` and from it."""
    bases = type(layer).__bases__
    is_swapped = len(bases) == 2 and bases[0].__name__ == "FSDPModule" and _is_fsdps(bases[0])
    return bases[1] if is_swapped else type(layer)


def own_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a layer's attributes without FSDP's state, marks, hooks and wrapped methods."""
    tables = {
        name: table for name, table in state.items() if HOOKS_SUFFIX in name and isinstance(table, dict)
    }
    hooks = {key for table in tables.values() for key, hook in table.items() if _is_fsdps(hook)}
    own = {}
    for name, value in state.items():
        if name in tables:
            own[name] = copy.copy(value)
            for key in hooks.intersection(value):
                del own[name][key]
        elif name not in FSDP_MARKS and not _holds_fsdps(value):
            own[name] = value
    return own


def _holds_fsdps(value: Any) -> bool:
    if isinstance(value, dict):  # Its state and its registry.
        return bool(value) and all(
            _is_fsdps(each) and not hasattr(each, "full_tensor") for each in value.values()
        )
    return hasattr(value, "__globals__") and _is_fsdps(value)


def _is_fsdps(value: Any) -> bool:
    value = vars(value).get("hook", value) if type(value).__module__ == nn.Module.__module__ else value
    # A wrapper has the module of what it wraps, and its globals are those of its maker.
    modules = getattr(value, "__module__", None), getattr(value, "__globals__", {}).get("__name__")
    return not isinstance(value, nn.Module) and any(str(each).startswith(_PACKAGE) for each in modules)
