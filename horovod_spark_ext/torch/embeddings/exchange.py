"""The messages of sharded tables: ids to the ranks that hold them, their rows back, and their gradients.

A table's gradient is a sparse tensor of the whole shape. A backward pass leaves this rank's share of the mean
in it, and ``send_gradients`` moves each entry to the rank that holds its row and adds them up there. That
changes nothing the second time, so a loop may accumulate, scale and send gradients in any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist

from horovod_spark_ext.torch.embeddings import internals
from horovod_spark_ext.torch.embeddings.first_values import rows_of
from horovod_spark_ext.torch.embeddings.grouping import added_up, take_rows
from horovod_spark_ext.torch.embeddings.layers import held_by, rows_in
from horovod_spark_ext.torch.saving.tensor_files import is_sharded

_NONE = -1
READ_DIRECTLY = (
    "The weight of a sharded table cannot be used directly, as for a penalty or for scores of all its rows, "
    "since each worker holds only some of them. Call the layer with the ids, and use its output."
)


class Lookups:
    """Fetches rows in rounds. In each, every rank asks one table for some rows, or asks for nothing.

    So ranks may call different tables, and unequally often, as long as each goes on to ``serve``.

    Attributes:
        weights: The tables, in the same order on all ranks.
    """

    def __init__(self, group: Any) -> None:
        self._group, self._size = group, group.size()
        self.weights: list[torch.Tensor] = []

    def fetch(self, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Return the rows of distinct ids in ascending order."""
        number = next(at for at, each in enumerate(self.weights) if each is weight)
        return self._round(number, ids, _counts(ids, len(weight), self._size))[number]

    def serve(self) -> None:
        """Answer the other ranks until none of them asks for more."""
        while self._round(_NONE, None, [0] * self._size):
            pass

    def _round(self, number: int, ids: torch.Tensor | None, counts: list[int]) -> dict[int, torch.Tensor]:
        requests = _headers([[number, count] for count in counts], self._group)
        fetched = {}
        for table in sorted({each for each, _ in requests} - {_NONE}):
            weight = self.weights[table]
            rows, asked = rows_in(weight), [count if each == table else 0 for each, count in requests]
            if ids is None or table != number:
                own, own_counts = rows.new_empty(0, dtype=torch.int64), [0] * self._size
            else:
                own, own_counts = ids, counts
            wanted = _all_to_all(own, own_counts, asked, self._group) - held_by(weight).start
            fetched[table] = _all_to_all(take_rows(rows, wanted), asked, own_counts, self._group)
        return fetched


class Fetched(torch.autograd.Function):
    """Makes fetched rows depend on their table. Its backward pass sends nothing, so no rank waits in it."""

    @staticmethod
    def forward(
        context: Any,
        weight: torch.Tensor,
        rows: torch.Tensor,
        ids: torch.Tensor,
        padding: int | None,
        share: Callable[[], Any],
    ) -> torch.Tensor:
        context.save_for_backward(ids)
        context.settings = weight.shape, padding, share
        return rows

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (values,), (ids,), (shape, padding, share) = gradients, context.saved_tensors, context.settings
        if padding is not None:
            is_real = ids != padding
            ids, values = ids[is_real], values[is_real]
        return sparse_rows(ids.clone(), values.mul_(share()), shape), None, None, None, None


def sparse_rows(ids: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Make a sparse gradient from distinct ids in ascending order."""
    return torch.sparse_coo_tensor(ids[None], values, shape, check_invariants=False, is_coalesced=True)


def entries_of(gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distinct ids of a table's gradient in ascending order, and the row of each."""
    if not gradient.is_sparse:
        raise RuntimeError(READ_DIRECTLY)
    ids, values = internals.sparse_entries(gradient)
    # autograd forgets that a gradient was coalesced.
    return (ids, values) if gradient.is_coalesced() or (ids[1:] > ids[:-1]).all() else added_up(ids, values)


@torch.no_grad()
def send_gradients(tables: Iterable[Any]) -> None:
    """Leave each rank the mean gradient of its own rows. All ranks must call it, with the same tables.

    A table that no rank has used keeps no gradient. If any rank's is not finite then nobody's is, so that all
    ranks skip a step whose scaled loss has overflowed.
    """
    if not (weights := list(filter(is_sharded, tables))):
        return
    group = weights[0].device_mesh.get_group()
    entries, own = [], []
    for weight in weights:
        if weight.grad is None:
            values = rows_in(weight)[:0]
            ids = values.new_empty(0, dtype=torch.int64)
        else:
            ids, values = entries_of(weight.grad)
        entries.append((ids, values))
        marks = [weight.grad is not None, not values.sum(dtype=torch.float32).isfinite()]
        own.append([[count, *marks] for count in _counts(ids, len(weight), group.size())])
    theirs = _headers(list(zip(*own, strict=True)), group)
    for at, (weight, (ids, values)) in enumerate(zip(weights, entries, strict=True)):
        counts, is_used, has_overflowed = zip(*(each[at] for each in theirs), strict=True)
        if any(has_overflowed):
            first = ids.new_tensor([min(held_by(weight).start, len(weight) - 1)])
            weight.grad = sparse_rows(first, values.new_full((1, weight.shape[1]), math.nan), weight.shape)
        elif any(is_used):
            ids, values = _send_entries(ids, values, [each[0] for each in own[at]], counts, group)
            weight.grad = sparse_rows(*added_up(ids, values), weight.shape)


def whole_gradients(parameters: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
    """Give every rank all entries of the tables' sent gradients, for a checkpoint that loads at any size."""

    def joined(weight: Any, gradient: torch.Tensor) -> torch.Tensor:
        group, (ids, values) = weight.device_mesh.get_group(), entries_of(gradient)
        counts = [len(ids)] * (size := group.size())
        entries = _send_entries(
            ids.repeat(size), values.repeat(size, 1), counts, _headers(counts, group), group
        )
        return sparse_rows(*entries, weight.shape)

    pairs = zip(parameters, gradients, strict=True)
    return [joined(weight, each) if _is_of_table(weight, each) else each for weight, each in pairs]


def own_gradient(parameter: torch.Tensor, gradient: Any) -> Any:
    """Return this rank's part of one of the ``whole_gradients``."""
    if not _is_of_table(parameter, gradient):
        return gradient
    held, (ids, values) = held_by(parameter), entries_of(gradient)
    is_held = (ids >= held.start) & (ids < held.stop)
    return sparse_rows(ids[is_held], values[is_held], parameter.shape)


def _is_of_table(parameter: torch.Tensor, gradient: torch.Tensor | None) -> bool:
    return is_sharded(parameter) and gradient is not None and gradient.is_sparse


def _counts(ids: torch.Tensor, rows: int, size: int) -> list[int]:
    """Count the ascending ids that each rank holds."""
    stops = torch.searchsorted(ids, ids.new_tensor([rows_of(rows, rank, size).stop for rank in range(size)]))
    return [stop - start for start, stop in pairwise([0, *stops.tolist()])]


def _headers(own: Sequence[Any], group: Any) -> list[Any]:
    """Send each rank its few numbers. They go through the host, where the next message is sized."""
    with torch.inference_mode(False):
        sent = torch.tensor(own, dtype=torch.int64, device="cpu")
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return received.tolist()


def _send_entries(
    ids: torch.Tensor, values: torch.Tensor, counts: Sequence[int], expected: Sequence[int], group: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Send ids and their rows. Packing both into one message would cost two more copies of the rows."""
    return _all_to_all(ids, counts, expected, group), _all_to_all(
        values.contiguous(), counts, expected, group
    )


def _all_to_all(
    sent: torch.Tensor, counts: Sequence[int], expected: Sequence[int], group: Any
) -> torch.Tensor:
    # Gloo writes from a thread of its own, which may not touch tensors made in inference mode.
    with torch.inference_mode(False):
        received = torch.empty((sum(expected), *sent.shape[1:]), dtype=sent.dtype, device=sent.device)
        sent = sent.clone() if sent.is_inference() else sent
        dist.all_to_all_single(received, sent, list(expected), list(counts), group=group)
    return received
