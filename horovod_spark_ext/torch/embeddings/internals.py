"""The private names of torch that sharded tables need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def wrapper_tensor(kind: type[Any], shape: Sequence[int], like: torch.Tensor) -> Any:
    """Make a tensor of a subclass that has a shape and no memory, as torch makes a DTensor."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def sparse_entries(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows and the values of a sparse matrix as they are, where a row may come more than once."""
    return tensor._indices()[0], tensor._values()
