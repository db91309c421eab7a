"""Makes what a loop does by hand to sharded weights and gradients give what it gives on whole ones.

A DTensor alone gets these wrong in silence. Its ``item()`` is one rank's part of a norm. Assigning to its
``data`` or to an index changes nothing. Equally seeded ranks fill their shards with the same random values.
And a value that is gathered for the loss sends each shard the gradient of only its own rank's loss.
It also raises for a maximum, or an infinity norm, on a rank whose shard is empty.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch.sharding import internals

_READS = ("item", "tolist", "__float__", "__int__", "__bool__", "__format__")
_WRITES = ("__setitem__", "normal_", "uniform_", "bernoulli_")
_SUMS = ("__add__", "__iadd__", "__sub__", "__isub__")
_EXTREMES = ("max", "min", "amax", "amin")
_NORMS = ((torch.linalg, "vector_norm"), (torch, internals.LIST_NORM))  # The other norms call the first.
_full_tensor = DTensor.full_tensor

# What indexing has gathered since the last call of a network, each with the values that it had.
_picked: list[tuple[torch.Tensor, torch.Tensor]] = []


@contextmanager
def as_on_whole_tensors(collectives: Collectives, meet: Callable[[str], None]) -> Iterator[None]:
    """Replace those operations. ``meet`` checks that every rank is about to do what it is told."""

    def average(gradient: torch.Tensor) -> Any:
        meet("runs backward through a value that was gathered from the weights")
        return collectives.allreduce(gradient.contiguous() / collectives.size)

    def full_tensor(value: DTensor, **options: Any) -> torch.Tensor:
        whole = _full_tensor(value, **options)
        if whole.requires_grad and not options:
            whole.register_hook(average)
        return whole

    def gathered(value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        if not all(each.is_replicate() for each in value.placements):
            meet("gathers a value from the weights or gradients of all ranks")
        return value.full_tensor()

    def read(name: str, value: DTensor, *args: Any) -> Any:
        return getattr(gathered(value.detach()), name)(*args)

    def write(name: str, value: DTensor, *args: Any, **kwargs: Any) -> DTensor:
        whole = gathered(value.detach())
        getattr(whole, name)(*map(gathered, args), **kwargs)
        return _fill(value, whole)

    def add(original: Callable[..., Any], first: Any, second: Any) -> Any:
        """Let a penalty on the weights join the loss."""
        sharded, plain = (first, second) if isinstance(first, DTensor) else (second, first)
        is_mixed = isinstance(sharded, DTensor) and not isinstance(plain, DTensor)
        if is_mixed and isinstance(plain, torch.Tensor) and not sharded.ndim:
            first, second = gathered(first), gathered(second)
        return original(first, second)

    def without_empty_shards(value: Any) -> Any:
        if not (isinstance(value, DTensor) and _has_empty_shard(value)):
            return value
        meet("takes an extreme of the weights or gradients of all ranks")
        return value.redistribute(placements=[Replicate()] * len(value.placements))

    def extreme(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # With a second tensor, max and min go element by element.
        if args and not any(map(torch.is_tensor, args[1:])):
            is_list = isinstance(args[0], list | tuple)
            first = list(map(without_empty_shards, args[0])) if is_list else without_empty_shards(args[0])
            args = first, *args[1:]
        return original(*args, **kwargs)

    def norm(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        order = args[1] if len(args) > 1 else kwargs.get("ord")
        is_extreme = isinstance(order, float) and math.isinf(order)
        return extreme(original, *args, **kwargs) if is_extreme else original(*args, **kwargs)

    with ExitStack() as undo:

        def replace(kind: Any, name: str, function: Callable[..., Any], first: Any) -> None:
            method = functools.partial(function, first)
            undo.enter_context(mock.patch.object(kind, name, lambda *args, **kw: method(*args, **kw)))

        if DTensor.full_tensor is _full_tensor:  # Otherwise an earlier network has done this.
            undo.callback(_picked.clear)
            data = property(vars(torch.Tensor.__base__)["data"].__get__, _set_data)
            for name, value in {"full_tensor": full_tensor, "data": data, "__getitem__": _pick}.items():
                undo.enter_context(mock.patch.object(DTensor, name, value))
            for name in _READS:
                replace(DTensor, name, read, name)
            for name in _WRITES:
                replace(DTensor, name, write, name)
            for name in _SUMS:
                replace(torch.Tensor, name, add, getattr(torch.Tensor, name))
            for name in _EXTREMES:
                replace(DTensor, name, extreme, getattr(DTensor, name))
            for module, name in _NORMS:
                replace(module, name, norm, getattr(module, name))
        yield


def check_no_write_is_lost() -> None:
    """Refuse a change to rows that were picked from a sharded tensor, and so are a copy and not a view."""
    picked = _picked.copy()
    _picked.clear()
    if not all(torch.allclose(now, before, 0, 0, equal_nan=True) for now, before in picked):
        raise RuntimeError(
            "Rows of a sharded tensor were changed in place, as by weight[0].zero_(), but they are a copy "
            "that was gathered from all ranks. Assign to them, as in weight[0] = 0."
        )


def _has_empty_shard(value: DTensor) -> bool:
    """Tell from the whole shape, so that all ranks agree. The first ranks get the share rounded up."""
    for ranks, placement in zip(value.device_mesh.shape, value.placements, strict=True):
        if isinstance(placement, Shard):
            rows = value.shape[placement.dim]
            if math.ceil(rows / ranks) * (ranks - 1) >= rows:
                return True
    return False


def _pick(value: DTensor, index: Any) -> Any:
    rows: Any = torch.Tensor.__getitem__(value, index)
    is_gathered = all(each.is_replicate() for each in rows.placements) and rows.placements != value.placements
    if is_gathered and internals.is_view(rows):
        local = rows.detach().to_local()
        _picked.append((local, local.clone()))
    return rows


def _set_data(value: Any, new: torch.Tensor) -> None:
    if (new.shape, new.dtype) != (value.shape, value.dtype):
        raise RuntimeError(
            "A sharded weight cannot change its shape or type. Change it before the network is sharded."
        )
    _fill(value.detach(), new.detach())


def _fill(value: DTensor, new: torch.Tensor) -> DTensor:
    """Copy ``new`` into the shards. Of a whole tensor, rank 0's counts."""
    if not isinstance(new, DTensor):
        new = distribute_tensor(new.contiguous(), value.device_mesh, value.placements)
    value.copy_(new)
    return value
