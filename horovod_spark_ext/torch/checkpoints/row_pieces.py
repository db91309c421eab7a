"""Moves a matrix that is sharded by rows to or from rank 0 in pieces, since no rank may have room for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runtime.progress import beat
from horovod_spark_ext.torch.checkpoints.stored_tensors import local_values, sharded_dim
from horovod_spark_ext.torch.embeddings.first_values import rows_of
from horovod_spark_ext.torch.sharding import spilling

_PIECE_BYTES = 8 << 20


def gathered(tensor: Any, collectives: Collectives) -> Iterator[torch.Tensor]:
    """Yield the whole of a DTensor in runs of rows. All ranks must go through them together."""
    if not _is_large_matrix(tensor, collectives):
        yield tensor.detach().full_tensor()
        return
    own = local_values(tensor)
    for rank, within, _ in _pieces(tensor, collectives.size):
        piece = own[within] if rank == collectives.rank else own.new_empty(_shape(tensor, within))
        yield collectives.broadcast(piece, rank)
        beat()


@torch.no_grad()
def deal(tensor: Any, whole: Any, collectives: Collectives) -> None:
    """Fill a DTensor from rank 0's ``whole``, which may be mapped from a file. All ranks must call it."""
    from torch.distributed.tensor import distribute_tensor

    own = local_values(tensor)

    def sent(rows: slice) -> torch.Tensor:
        if collectives.rank == 0:
            return spilling.loaded(whole[rows], own.device).to(own.dtype)
        return own.new_empty(_shape(tensor, rows))

    if not _is_large_matrix(tensor, collectives):
        tensor.copy_(distribute_tensor(sent(slice(0, len(tensor))), tensor.device_mesh, tensor.placements))
        return
    for rank, within, rows in _pieces(tensor, collectives.size):
        piece = collectives.broadcast(sent(rows))
        if rank == collectives.rank:
            own[within] = piece
        beat()


def _is_large_matrix(tensor: Any, collectives: Collectives) -> bool:
    is_by_rows = sharded_dim(tensor) == 0 and tensor.device_mesh.size() == collectives.size
    return is_by_rows and tensor.ndim == 2 and tensor.nbytes > _PIECE_BYTES


def _pieces(tensor: Any, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Yield each piece's rank, its rows among that rank's, and its rows in the whole."""
    step = max(1, _PIECE_BYTES // (tensor.shape[1] * tensor.itemsize))
    for rank in range(size):
        held = rows_of(len(tensor), rank, size)
        for start in range(0, len(held), step):
            rows = held[start : start + step]
            yield rank, slice(start, start + len(rows)), slice(rows.start, rows.stop)


def _shape(tensor: Any, rows: slice) -> tuple[int, ...]:
    return (rows.stop - rows.start, *tensor.shape[1:])
