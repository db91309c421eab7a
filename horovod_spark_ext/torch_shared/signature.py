"""A network's layers and its losses as text, by which a run tells that a later fit is of another model."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from horovod_spark_ext.torch_shared.losses import is_sum

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def layer_signature(module: nn.Module) -> dict[str, str]:
    """The kind of each innermost layer. Settings such as a dropout rate may change, and so may metrics."""
    kinds = {
        f"layer {name.replace('_orig_mod.', '')!r}": _layer_kind(layer)
        for name, layer in module.named_modules()
        if name not in ("", "_orig_mod") and _is_innermost(layer) and not hasattr(type(layer), "metric_state")
    }
    return kinds | {"number of layers": str(len(kinds))}


def loss_kind(loss: Any) -> str:
    """The name of a loss, without settings that may follow the data, such as class weights."""
    function = loss.func if isinstance(loss, partial) else loss
    if isinstance(function, nn.Module):
        name = _layer_kind(function)
    elif inspect.isfunction(function) and function.__name__ == "<lambda>":
        name = f"a lambda that uses {sorted(_names_in(function))}"
    else:
        name = getattr(function, "__name__", type(function).__name__)
    return f"{name}, summed" if is_sum(loss) else name


def _names_in(function: Any) -> set[str]:
    """A lambda has no name of its own, so it is known by what it calls."""
    names = set(function.__code__.co_names)
    values = [function.__globals__.get(name) for name in names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return names | {_layer_kind(each) for each in values if isinstance(each, nn.Module)}


def _is_innermost(layer: nn.Module) -> bool:
    return next(layer.children(), None) is None and not isinstance(layer, _CONTAINERS)


def _layer_kind(layer: nn.Module) -> str:
    """The same for a layer that is scripted, lazy or parametrized as for the plain one."""
    kind = getattr(layer, "cls_to_become", None) or type_before_parametrizations(layer)
    return str(getattr(layer, "original_name", kind.__name__))
