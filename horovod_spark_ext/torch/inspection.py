"""Reads the bytecode of the user's modules, losses and steps, to learn what they do before they run.

It also describes a network's layers and losses as text. A run stores that text, and so detects when a later
fit has another model. Stored runs hold it, so its wording must not change.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from torch import jit, nn
from torch.nn import functional
from torch.nn.utils.parametrize import type_before_parametrizations

from horovod_spark_ext.runtime.edited_code import nested_code
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.objective import is_sum

_LIBRARIES = ("torch", "torchmetrics", "pytorch_lightning", "lightning", "horovod_spark_ext")
_RANKS = {"global_rank", "local_rank", "rank", "get_rank"}
_OPERATORS = ("BINARY_", "INPLACE_")
_BETWEEN_STATEMENTS = ("STORE_", "POP_", "JUMP_", "RETURN_", "RESUME", "NOT_TAKEN")
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_LOSSES = {name for name in dir(functional) if name.endswith(("_loss", "cross_entropy", "_logits", "kl_div"))}
_LOSSES |= {name for name in dir(nn) if name.endswith("Loss")}
_ACTIVATIONS = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "glu", "softplus"),
    *("tanh", "hardtanh", "sigmoid", "hardsigmoid", "logsigmoid", "hardswish", "softmax", "log_softmax"),
}
# The positions of the arguments that a train_minibatch_fn must read for a setting to take effect.
_STEP_ARGUMENTS = {"sample_weights": 6, "backward_passes_per_step": 7, "batch_idx": 8}


def names_in(owner: Any, *methods: str) -> set[str]:
    """Collect the attribute and global names that the methods use, following calls into user code.

    With no ``methods``, the owner is itself the function.
    """
    return {name for code, held in _reached(owner, methods) for name in (*code.co_names, *held)}


def texts_in(owner: Any, *methods: str) -> set[str]:
    """Collect the string constants of the same code, which include the keywords of its calls."""
    constants = (each for code, _ in _reached(owner, methods) for each in code.co_consts)
    flat = (each for constant in constants for each in (constant if type(constant) is tuple else [constant]))
    return {each for each in flat if isinstance(each, str)}


def mentions(module: Any, text: str) -> bool:
    """Whether ``text`` is a constant in any of the module's methods, an attribute or a hyperparameter."""
    names = [name for base in type(module).__mro__ for name in vars(base)]
    attributes = [getattr(type(module), name, None) for name in names]
    values = [*texts_in(module, *names), *attributes, *vars(module).values()]
    return any(type(each) is str and each == text for each in (*values, *module.hparams.values()))


def counters_in(owner: Any, *methods: str) -> set[str]:
    """Find attributes that the methods add to: ``a.n += x``, ``a.n[key] += x`` or ``a.n = a.n + x``."""
    found = set()
    for name, statement in _assignments(owner, methods):
        # Python 3.10 has an instruction for each operator, and later ones an argument.
        signs = [each.argrepr or each.opname for each in statement if each.opname.startswith(_OPERATORS)]
        first = next((each.argval for each in statement[:3] if each.opname == "LOAD_ATTR"), None)
        if {"+=", "INPLACE_ADD"} & set(signs) or (name == first and {"+", "BINARY_ADD"} & set(signs[-1:])):
            found.add(name or first)
    return set(filter(None, found))


def set_from(variable: str, owner: Any, *methods: str) -> set[str]:
    """Find the attributes that the methods set to something computed from the local ``variable``."""
    return {
        name
        for name, statement in _assignments(owner, methods)
        if name and any("LOAD_FAST" in each.opname and variable in each.argrepr for each in statement)
    }


def uses_rank(owner: Any, *methods: str) -> bool:
    """Whether these methods do more with the rank than ask whether it is 0, as code that prints does."""
    for code, _ in _reached(owner, methods):
        steps = [each for each in dis.get_instructions(code) if "CALL" not in each.opname]
        for each, after in itertools.pairwise(steps):
            if each.opcode in dis.hasname and each.argval in _RANKS and after.argval != 0:
                return True
    return False


def unread_arguments(step: Callable[..., Any]) -> set[str]:
    """Find those of ``_STEP_ARGUMENTS`` that a ``train_minibatch_fn`` never reads."""
    function: Any = step
    bound = 0
    while not inspect.isfunction(function):
        if isinstance(function, partial):
            function, bound = function.func, bound + len(function.args)
        elif inspect.ismethod(function):
            function, bound = function.__func__, bound + 1
        elif inspect.isfunction(call := inspect.getattr_static(type(function), "__call__", None)):
            function, bound = call, bound + 1
        else:
            return set()
    code = function.__code__
    if {"locals", "vars", "eval"} & set(code.co_names):
        return set()
    # An argument that an inner function uses is a cell. From Python 3.13, one instruction may name two.
    read = set(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            read.update(instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval])
    arguments = inspect.getargs(code)
    names = dict(enumerate(arguments.args[bound : code.co_argcount]))
    theirs = {ours: names.get(position, arguments.varargs) for ours, position in _STEP_ARGUMENTS.items()}
    return {ours for ours, name in theirs.items() if name and name not in read}


def _assignments(owner: Any, methods: Sequence[str]) -> Iterator[tuple[str | None, list[dis.Instruction]]]:
    """Yield each assigned attribute's name (None for an item) with its statement's instructions."""
    for code, _ in _reached(owner, methods):
        statement: list[dis.Instruction] = []
        for each in dis.get_instructions(code):
            if each.opname in ("STORE_ATTR", "STORE_SUBSCR"):
                yield each.argval, statement
            statement = [] if each.opname.startswith(_BETWEEN_STATEMENTS) else [*statement, each]


def _reached(owner: Any, methods: Sequence[str]) -> Iterator[tuple[CodeType, list[str]]]:
    """Yield each code object that the methods reach, with the names of owner-held functions it uses."""
    waiting, seen = [getattr(type(owner), name, None) for name in methods] or [owner], set()
    while waiting:
        function = waiting.pop()
        function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
        function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        if not isinstance(function, FunctionType) or function in seen:
            continue
        if (function.__module__ or "").partition(".")[0] in _LIBRARIES:
            continue
        seen.add(function)
        for code in nested_code(function.__code__):
            held = [each for name in code.co_names if inspect.isroutine(each := vars(owner).get(name))]
            yield code, [getattr(each, "__name__", "") for each in held]
            waiting += held
            for name in code.co_names:
                # Every class's version, since a method may call the one that it overrides.
                waiting += [vars(base).get(name) for base in type(owner).__mro__]
                if getattr(used := function.__globals__.get(name), "__module__", "") == function.__module__:
                    waiting.append(used)


def layer_signature(module: nn.Module, *, is_whole: bool = True) -> dict[str, str]:
    """Describe the kind of each innermost layer, and the activation functions in ``forward``.

    Settings such as a dropout rate are left out, and so are metrics, because they may change between fits.
    ``is_whole`` is false for a module that builds more layers on a worker: the fitted module then has more
    than a new one, so nothing that depends on their number is included.
    """
    wrapped = internals.WRAPPED_MODULE
    kinds = {
        f"layer {name.replace(f'{wrapped}.', '')!r}": _layer_kind(layer)
        for name, layer in module.named_modules()
        if name not in ("", wrapped) and _is_innermost(layer) and not hasattr(type(layer), "metric_state")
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
    """List the torch losses that the methods name."""
    return sorted(names_in(owner, *methods) & _LOSSES)


def loss_kind(loss: Any) -> str:
    """Describe a loss by its name, without settings that may follow the data, such as class weights."""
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
    """Collect the kinds of the modules in a function's globals and closure."""
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return {_layer_kind(each) for each in values if isinstance(each, nn.Module)}


def _is_innermost(layer: nn.Module) -> bool:
    return next(layer.children(), None) is None and not isinstance(layer, _CONTAINERS)


def _layer_kind(layer: nn.Module) -> str:
    """Name a layer's class, with one name for its plain, scripted, lazy and parametrized forms."""
    kind = getattr(layer, "cls_to_become", None) or type_before_parametrizations(layer)
    return str(getattr(layer, "original_name", kind.__name__))
