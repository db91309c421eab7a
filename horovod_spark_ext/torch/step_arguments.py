"""Finds the arguments that a ``train_minibatch_fn`` never reads."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

_ARGUMENTS = (
    "model",
    "optimizer",
    "transform_outputs",
    "loss_fn",
    "inputs",
    "labels",
    "sample_weights",
    "backward_passes_per_step",
    "batch_idx",
)


def unread_arguments(step: Callable[..., Any]) -> set[str]:
    """Those of the step's arguments, by our names for them, that its code surely does not use."""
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
    names = arguments.args[bound : code.co_argcount] + [arguments.varargs or ""] * len(_ARGUMENTS)
    return {ours for ours, theirs in zip(_ARGUMENTS, names, strict=False) if theirs and theirs not in read}
