"""Finds the tensors through which a backward pass may enter a unit.

FSDP sees only those that the unit returns in plain containers. Layers also return distributions and other
objects, and keep a second loss on an attribute.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.torch.sharding import internals

# An attribute may lead to a vocabulary or a whole Trainer, which must not be searched at every call.
_OUTPUT_DEPTH, _ATTRIBUTE_DEPTH, _MAX_ENTRIES = 6, 2, 1000
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def other_results(unit: nn.Module, output: Any, began: int) -> list[torch.Tensor]:
    """List what a call has computed and handed out, apart from the leaves of its output.

    ``began`` is the call's ``internals.next_node_number()``. A view stands for its base, whose hooks survive
    a change in place.
    """
    found = [
        tensor
        for leaf in internals.leaves(output)
        if not isinstance(leaf, torch.Tensor)
        for tensor in _tensors_in(leaf, _OUTPUT_DEPTH)
    ]
    for layer in unit.modules():
        for name, value in vars(layer).items():
            if name not in _OF_EVERY_MODULE:
                found += _tensors_in(value, _ATTRIBUTE_DEPTH)
    results = []
    for tensor in found:
        new = [each for each in (internals.base_of(tensor), tensor) if internals.node_number(each) >= began]
        results += new[:1]
    return results


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | type):
        entries = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
        if len(entries) <= _MAX_ENTRIES:
            for each in list(entries.values() if isinstance(entries, dict) else entries):
                yield from _tensors_in(each, depth - 1)
