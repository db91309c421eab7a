"""Finds a module's last activation by following its tensors through one forward pass.

A list of layers would miss a call of ``torch.sigmoid`` in ``forward``, and all of TorchScript.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from horovod_spark_ext.scoring.logits import LOG_PROBABILITIES, LOGITS, PROBABILITIES
from horovod_spark_ext.torch import internals

_UNCLEAR = "unclear"
# The names are those of ATen's operators.
_MAKES = {
    **dict.fromkeys(("addmm", "addmv", "mm", "mv", "bmm", "convolution", "embedding"), LOGITS),
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax", "safe_softmax"), PROBABILITIES),
    **dict.fromkeys(("log_softmax", "log_sigmoid_forward"), LOG_PROBABILITIES),
}
_INVERSES = {("exp", LOG_PROBABILITIES): PROBABILITIES, ("log", PROBABILITIES): LOG_PROBABILITIES}
# A hand-written activation is made of these.
_SQUASHING = {"exp", "expm1", "log", "log1p", "logsumexp", "tanh", "erf", "erfc", "atan", "reciprocal"}
_CLIPPING = {"clamp", "clamp_max", "hardtanh"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "sum", "pow"}


class Activations(internals.DispatchMode):
    """Notes of each tensor that is computed whether it holds logits, probabilities or their logarithms."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kinds: Any = WeakTensorKeyDictionary()

    def kind_of(self, output: Any) -> str | None:
        """Name what a tensor of the pass holds, or return None if that is not clear."""
        kind = self._kinds.get(output) if torch.is_tensor(output) else None
        return None if kind == _UNCLEAR else kind

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [
            LOGITS if isinstance(each, nn.Parameter) else self._kinds.get(each) for each in _tensors(args)
        ]
        kind = _result_kind(func.overloadpacket.__name__.strip("_"), list(filter(None, given)))
        for tensor in _tensors([result]):
            self._kinds[tensor] = kind
        return result


@contextmanager
def tracing() -> Iterator[Activations]:
    """Follow the operators that run in the block. A compiled module runs eagerly, and stays compiled."""
    may_compile = internals.COMPILER_MODULE in sys.modules and hasattr(torch.compiler, "set_stance")
    with torch.compiler.set_stance("force_eager") if may_compile else nullcontext(), Activations() as trace:
        yield trace


def _result_kind(operator: str, given: list[str]) -> str | None:
    if operator in _MAKES or not given:
        return _MAKES.get(operator)
    if operator in _SQUASHING or (operator == "div" and len(given) > 1):
        return _INVERSES.get((operator, given[0]), _UNCLEAR)
    if LOGITS in given:
        return _UNCLEAR if operator in _CLIPPING else LOGITS
    return given[0] if len(set(given)) == 1 and operator not in _ARITHMETIC else _UNCLEAR


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from _tensors(each)
        elif torch.is_tensor(each):
            yield each
