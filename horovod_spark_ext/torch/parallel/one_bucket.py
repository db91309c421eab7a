"""Averages the gradients of a small network in one message, without DDP.

DDP sends a bucket once it has all its gradients, so with one bucket it overlaps nothing. Driving it would
still add a fifth to such a network's step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

FIRST_BUCKET_BYTES = 1 << 20  # DDP's default.


def fit_one_bucket(parameters: Sequence[torch.Tensor]) -> bool:
    """Tell whether DDP would put the gradients, and the float32 marks that go with them, in one bucket."""
    size = 0
    for each in parameters:
        size += 4 * (each.numel() + 1)
        if size >= FIRST_BUCKET_BYTES or each.dtype is not torch.float32:
            return False
    return len({each.device for each in parameters}) == 1


class OneBucket:
    """The gradients of a fixed list of parameters, then a mark for each that this rank has used, and a flag.

    The rounding of a sum over three ranks depends on a value's place. The layout is DDP's, so the bits are.
    """

    def __init__(self, parameters: list[torch.Tensor], group: Any) -> None:
        self.parameters, self._group, self.last_pass = parameters, group, 0
        lengths = [*(each.numel() for each in reversed(parameters)), len(parameters) + 1]
        self._buffer = torch.zeros(sum(lengths), dtype=torch.float32, device=parameters[0].device)
        *places, self._marks = self._buffer.split(lengths)
        self._places = [
            place.as_strided(each.shape, torch.empty_like(each).stride())
            for each, place in zip(parameters, reversed(places), strict=True)
        ]
        self._full_marks = [self._marks.new_tensor([1] * len(parameters) + [flag]) for flag in (0, 1)]
        self._ranks = torch.tensor(group.size(), dtype=torch.float32, device="cpu")
        self._means: list[torch.Tensor | None] = [None] * len(parameters)

    def finish(self, flag: bool) -> bool:
        """Replace each gradient by its mean, under ``no_grad``. Returns whether any rank set ``flag``."""
        is_known = flag
        self._marks.copy_(self._full_marks[flag])
        for index, (parameter, place) in enumerate(zip(self.parameters, self._places, strict=True)):
            if (gradient := parameter.grad) is None:
                place.zero_()
                self._marks[index], is_known = 0, False
                continue
            if gradient.is_sparse:
                parameter.grad = gradient = gradient.to_dense()
            torch.div(gradient, self._ranks, out=place)
        self._group.allreduce([self._buffer]).wait()
        # Reading the marks waits for a GPU.
        *used, flagged = [True] * (len(self._places) + 1) if is_known else self._marks.tolist()
        for index, (parameter, place) in enumerate(zip(self.parameters, self._places, strict=True)):
            gradient = parameter.grad
            if not used[index]:
                continue
            if gradient is not None and (gradient is self._means[index] or gradient.requires_grad):
                gradient.data.copy_(place)  # A loop may hold the tensor that it zeroes, or need its graph.
            else:
                parameter.grad = self._means[index] = place.clone()
        return bool(flagged)
