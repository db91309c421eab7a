"""A network's layers and its losses as text, by which a run tells that a later fit is of another model."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

from torch import jit, nn
from torch.nn import functional
from torch.nn.utils.parametrize import type_before_parametrizations

from horovod_spark_ext.torch_shared.inspection import names_in
from horovod_spark_ext.torch_shared.losses import is_sum

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LOSSES = {name for name in dir(functional) if name.endswith(("_loss", "cross_entropy", "_logits", "kl_div"))}
_LOSSES |= {name for name in dir(nn) if name.endswith("Loss")}
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "logsigmoid", "hardswish", "softmax", "log_softmax"),
}


def layer_signature(module: nn.Module, *, is_whole: bool = True) -> dict[str, str]:
    """The kind of each innermost layer, and the activations that ``forward`` calls as functions.

    Settings such as a dropout rate may change, and so may metrics. A module that is not whole gets more
    layers on a worker, so a fitted one has more than a new one.
    """
    kinds = {
        f"layer {name.replace('_orig_mod.', '')!r}": _layer_kind(layer)
        for name, layer in module.named_modules()
        if name not in ("", "_orig_mod") and _is_innermost(layer) and not hasattr(type(layer), "metric_state")
    }
    if not is_whole:
        return kinds
    kinds["number of layers"] = str(len(kinds))
    layers = {type(layer): layer for layer in module.modules()}.values()
    if not any(isinstance(layer, jit.ScriptModule) for layer in layers):  # Those have no Python code.
        names = {name for layer in layers for name in names_in(layer, "forward")} & _ACTIVATIONS
        kinds["the activation functions"] = ", ".join(sorted(names)) or "none"
    return kinds


def losses_in(owner: Any, *methods: str) -> list[str]:
    """The losses of torch that the user's code names."""
    return sorted(names_in(owner, *methods) & _LOSSES)


def loss_kind(loss: Any) -> str:
    """The name of a loss, without settings that may follow the data, such as class weights."""
    function = loss.func if isinstance(loss, partial) else loss
    if isinstance(function, nn.Module):
        layers = {_layer_kind(each) for each in function.modules() if each is not function}
        name, used = _layer_kind(function), (layers & _LOSSES).union(losses_in(function, "forward"))
    elif not inspect.isfunction(function):
        name, used = getattr(function, "__name__", type(function).__name__), set()
    elif function.__name__ == "<lambda>":  # It has no name of its own, so it is known by all that it calls.
        name, used = "a lambda", _layers_in(function).union(function.__code__.co_names)
    else:
        name, used = function.__name__, (_layers_in(function) & _LOSSES).union(losses_in(function))
    name += f" that uses {sorted(used)}" if used else ""
    return f"{name}, summed" if is_sum(loss) else name


def _layers_in(function: Any) -> set[str]:
    """The kinds of the modules that a function finds in its globals and its closure."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return {_layer_kind(each) for each in values if isinstance(each, nn.Module)}


def _is_innermost(layer: nn.Module) -> bool:
    return next(layer.children(), None) is None and not isinstance(layer, _CONTAINERS)


def _layer_kind(layer: nn.Module) -> str:
    """The same for a layer that is scripted, lazy or parametrized as for the plain one."""
    kind = getattr(layer, "cls_to_become", None) or type_before_parametrizations(layer)
    return str(getattr(layer, "original_name", kind.__name__))
