"""What a module's own code names. That is all that can be known of a step before it has run."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn
from torch.nn import functional

_LIBRARIES = ("torch", "torchmetrics", "pytorch_lightning", "lightning", "horovod_spark_ext")
_LOSSES = {name for name in dir(functional) if name.endswith(("_loss", "cross_entropy", "_logits", "kl_div"))}
_LOSSES |= {name for name in dir(nn) if name.endswith("Loss")}
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "logsigmoid", "hardswish", "softmax", "log_softmax"),
}


def names_in(owner: Any, *methods: str) -> set[str]:
    """The attributes and globals in these methods, and in the methods and nearby functions that they use."""
    return {name for code, held in _reached(owner, methods) for name in (*code.co_names, *held)}


def texts_in(owner: Any, *methods: str) -> set[str]:
    """The string constants there, which include the names of keywords in calls."""
    constants = (each for code, _ in _reached(owner, methods) for each in code.co_consts)
    flat = (each for constant in constants for each in (constant if type(constant) is tuple else [constant]))
    return {each for each in flat if isinstance(each, str)}


def methods_of(owner: Any) -> list[str]:
    return [name for base in type(owner).__mro__ for name in vars(base)]


def mentions(module: Any, text: str) -> bool:
    """Whether ``text`` is a constant in any of the module's methods, an attribute or a hyperparameter."""
    attributes = [getattr(type(module), name, None) for name in methods_of(module)]
    values = [*texts_in(module, *methods_of(module)), *attributes, *vars(module).values()]
    return any(type(each) is str and each == text for each in (*values, *module.hparams.values()))


def losses_in(module: Any) -> list[str]:
    """The losses of torch that ``training_step`` names."""
    return sorted(names_in(module, "training_step") & _LOSSES)


def activations_in(module: nn.Module) -> list[str]:
    """The activation functions that the user's ``forward`` methods name, which no list of layers shows."""
    one_of_each = {type(layer): layer for layer in module.modules()}.values()
    return sorted({name for layer in one_of_each for name in names_in(layer, "forward")} & _ACTIVATIONS)


def _reached(owner: Any, methods: Iterable[str]) -> Iterator[tuple[CodeType, list[str]]]:
    """Each piece of code, with the names of the functions that it finds in the owner's attributes."""
    waiting, seen = [getattr(type(owner), name, None) for name in methods], set()
    while waiting:
        function = waiting.pop()
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen or _is_a_librarys(function):
            continue
        seen.add(function)
        for code in _nested(function.__code__):
            held = [each for name in code.co_names if inspect.isroutine(each := vars(owner).get(name))]
            yield code, [getattr(each, "__name__", "") for each in held]
            waiting += held
            for name in code.co_names:
                # Every class's version, since a method may call the one that it overrides.
                waiting += [vars(base).get(name) for base in type(owner).__mro__]
                if getattr(used := function.__globals__.get(name), "__module__", "") == function.__module__:
                    waiting.append(used)


def _nested(code: CodeType) -> list[CodeType]:
    return [code, *(part for each in code.co_consts if isinstance(each, CodeType) for part in _nested(each))]


def _is_a_librarys(function: FunctionType) -> bool:
    return (function.__module__ or "").partition(".")[0] in _LIBRARIES
