"""Groups a step's ids by row, in the ways that are fastest on a CPU, where they are much of the step."""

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
