"""Groups ids, and moves rows, in the ways that are fastest on a CPU, where that is much of a step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional


def distinct_ids(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct ids in ascending order, and each id's place among them."""
    if not ids.is_cpu or torch.compiler.is_compiling():
        return ids.unique(return_inverse=True)  # type: ignore[no-any-return]
    distinct, places = np.unique(ids.numpy(), return_inverse=True)  # It takes half of torch's time.
    # A sparse gradient grows its ids in place, which NumPy's memory does not allow.
    return torch.from_numpy(distinct).clone(), torch.from_numpy(places).view(ids.shape)


def added_up(ids: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct ids in ascending order, and for each the sum of its rows of ``values``."""
    if not ids.is_cpu or not len(ids):
        ids, places = distinct_ids(ids)
        return ids, values.new_zeros(len(ids), values.shape[1]).index_add_(0, places, values)
    order = torch.from_numpy(np.argsort(ids.numpy(), kind="stable"))  # It merges runs that are sorted.
    starts = torch.from_numpy(np.flatnonzero(np.diff((ids := ids[order]).numpy(), prepend=-1)))
    return ids[starts], functional.embedding_bag(order, values.contiguous(), starts, mode="sum")


def take_rows(matrix: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Do what ``index_select`` does, which takes twice as long over rows that are in no cache."""
    if not _is_plain(matrix):
        return matrix.index_select(0, ids)
    rows = matrix.new_empty(len(ids), matrix.shape[1])
    # The layers have checked the ids. In any other mode NumPy would write through a buffer.
    _records(matrix).take(ids.numpy(), out=_records(rows), mode="clip")
    return rows


def put_rows(matrix: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """Do what ``index_copy_`` does, which copies value by value."""
    if not _is_plain(matrix):
        matrix.index_copy_(0, ids, rows)
        return
    _records(matrix)[ids.numpy()] = _records(rows.contiguous())
    torch.autograd.graph.increment_version(matrix)


def _is_plain(matrix: torch.Tensor) -> bool:
    return matrix.is_cpu and matrix.is_contiguous() and len(matrix) > 0


def _records(matrix: torch.Tensor) -> Any:
    """View each row as one item of an array."""
    return matrix.detach().view(-1).view(torch.uint8).numpy().view(f"V{matrix.shape[1] * matrix.itemsize}")


class Pooled(torch.autograd.Function):
    """Gives a sum or a mean of bags its backward pass, at a fifth of the cost of torch's on a CPU.

    A row's gradient is the sum over the bags that it is in, so that is an ``embedding_bag`` too. The padding
    row gets one as well, which its table drops.
    """

    @staticmethod
    def forward(
        context: Any,
        rows: torch.Tensor,
        pooled: torch.Tensor,
        places: torch.Tensor,
        offsets: torch.Tensor | None,
        is_mean: bool,
        padding: int | None,
    ) -> torch.Tensor:
        context.save_for_backward(places, offsets)
        context.settings = len(rows), rows.dtype, is_mean, padding
        return pooled.clone()  # An input that was returned could not be changed in place.

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (places, offsets), (count, dtype, is_mean, padding) = context.saved_tensors, context.settings
        gradient, items = gradients[0].to(dtype), places.numpy().ravel()
        if offsets is None:
            lengths = np.full(len(gradient), places.shape[1])
        else:
            lengths = np.diff(offsets.numpy()[: len(gradient)], append=len(items))
        bags = np.repeat(np.arange(len(gradient)), lengths)
        if is_mean:
            sizes = np.bincount(bags if padding is None else bags[items != padding], minlength=len(gradient))
            gradient = gradient / torch.from_numpy(sizes).clamp(min=1)[:, None]
        # Sorting pairs as single numbers is faster than a stable argsort.
        by_row = np.sort(items.astype(np.int64) << 32 | bags) & 0xFFFFFFFF
        uses = np.bincount(items, minlength=count)
        ids, starts = torch.from_numpy(by_row), torch.from_numpy(uses.cumsum() - uses)
        return functional.embedding_bag(ids, gradient.contiguous(), starts, mode="sum"), *(None,) * 5
