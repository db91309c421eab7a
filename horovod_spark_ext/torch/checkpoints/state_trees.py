"""Turns a nested state into plain data with tensors as its leaves, and walks and copies such data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.runs.plain_data import Fallback, Path, map_leaves
from horovod_spark_ext.torch.checkpoints import stored_tensors
from horovod_spark_ext.torch.checkpoints.stored_tensors import (
    StoredTensor,
)
from horovod_spark_ext.torch.saving.tensor_files import is_sharded


def as_plain_data(value: Any, path: Path, *, fallback: Fallback = "compare", local: bool = False) -> Any:
    """Turn a state into plain data and tensors. With ``local``, a DTensor becomes this rank's shard."""

    def is_leaf(each: Any) -> bool:
        if isinstance(each, nn.UninitializedParameter | nn.UninitializedBuffer):
            return False
        return isinstance(each, torch.Tensor | torch.dtype | torch.device | torch.Size)

    def plain(inner: Path, each: Any) -> Any:
        if not isinstance(each, torch.Tensor):
            return each
        if is_sharded(each):
            return stored_tensors.local_values(each) if local else each.detach()
        if type(each) in torch.serialization.get_safe_globals() and type(each) is not nn.Parameter:
            return each.detach()
        if type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise plain_data.UnstorableError(
                f"The state {plain_data.describe(inner)} is a {type(each).__name__}, which a checkpoint "
                "could load only by running code. In a module that the workers import, pass its class to "
                "torch.serialization.add_safe_globals."
            )
        values = each.detach()  # This also drops its attributes, which may be any objects.
        return values if type(values) is torch.Tensor else values.as_subclass(torch.Tensor)

    return map_leaves(plain_data.encode(value, path, is_leaf=is_leaf, fallback=fallback), plain, path)


def leaves(data: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_leaves(data, lambda path, each: found.append((path, each)))
    return found


def stems_of(tensor: StoredTensor) -> set[str]:
    return {chunk.stem for chunk in tensor.chunks}


def copied(data: Any) -> Any:
    return map_leaves(data, lambda _, each: copied_leaf(each))


def copied_leaf(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def with_values(data: Any, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Put values into plain data at their paths, where it has None."""
    if type(data) in (list, tuple):
        return type(data)(with_values(each, values, (*path, index)) for index, each in enumerate(data))
    if isinstance(data, dict):
        data.update({key: with_values(each, values, (*path, key)) for key, each in data.items()})
    return values.get(path) if data is None else data
