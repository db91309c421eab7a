"""Divides a state's tensors among the parts of a checkpoint folder, and describes them in its index."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.runs.plain_data import Path, map_leaves
from horovod_spark_ext.runs.spool import Spool
from horovod_spark_ext.torch.checkpoints import stored_tensors
from horovod_spark_ext.torch.checkpoints.state_trees import (
    copied_leaf,
    leaves,
    with_values,
)
from horovod_spark_ext.torch.checkpoints.stored_tensors import (
    Chunk,
    Index,
    StoredTensor,
    is_dense,
)
from horovod_spark_ext.torch.saving.tensor_files import is_sharded

# Fewer frozen bytes than this cost less to write again than a folder's requests do.
FROZEN_BYTES = 128 << 10
# A smaller tensor, such as an optimizer's count of steps, stays in a folder's index.
PART_TENSOR_BYTES = 1 << 10


def frozen_keys(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> set[str]:
    """Name the untrained parameters and the large buffers in a module's ``state_dict``."""
    trained = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}

    def is_frozen(tensor: Any) -> bool:
        if isinstance(tensor, nn.Parameter):
            return not tensor.requires_grad or (bool(trained) and id(tensor) not in trained)
        return is_dense(tensor) and tensor.nbytes >= FROZEN_BYTES

    return {key for key, each in module.state_dict(keep_vars=True).items() if is_frozen(each)}


class Entry(NamedTuple):
    """A tensor that goes into parts, as rank 0 sees it."""

    path: Path
    shape: Index
    dtype: torch.dtype
    sharded_dim: int | None
    is_frozen: bool
    is_shared: bool  # Whether every rank has values of it to write.
    same_as: Path | None  # An earlier tensor with the same memory, as tied weights have.


@dataclass(frozen=True)
class _Frozen:
    """A frozen tensor that is in the store, and the hash of this rank's share of its values there."""

    stored: StoredTensor
    digest: bytes


class PartWriter:
    """Spools one rank's share of a state's tensors, but for frozen ones that the run holds already."""

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self._frozen: dict[Path, _Frozen] = {}

    def note_frozen(self, path: Path, stored: StoredTensor, tensor: Any) -> None:
        """Record that the run holds the values of ``tensor``, which has just been read from ``stored``."""
        self._frozen[path] = _Frozen(stored, stored_tensors.digest_of(self._share(path, tensor, True)))

    def _share(self, path: Path, tensor: Any, is_shared: bool) -> Iterator[tuple[Index, torch.Tensor]]:
        """Yield the boxes of a tensor that are this rank's to write."""
        rank, size = self._collectives.rank, self._collectives.size
        first = zlib.crc32(repr(path).encode())
        for index, box in enumerate(stored_tensors.own_boxes(tensor), first):
            if is_sharded(tensor) or rank == (index % size if is_shared else 0):
                yield box

    def store(
        self, data: dict[str, Any], entries: Sequence[Entry], spool: Spool, *, replaces_frozen: bool
    ) -> dict[str, Any]:
        """Spool this rank's share of the tensors, and return rank 0's state with stand-ins for them."""
        gather, tensors = self._collectives.allgather_object, dict(leaves(data))
        distinct = [each for each in entries if each.same_as is None]

        def share(entry: Entry) -> Iterator[tuple[Index, torch.Tensor]]:
            if self._collectives.rank != 0 and not entry.is_shared:
                return iter(())
            if tuple(getattr(tensors.get(entry.path), "shape", [None])) != entry.shape:
                raise ValueError(
                    f"The state {plain_data.describe(entry.path)} has the shape {entry.shape} on rank 0, and "
                    f"another or none on rank {self._collectives.rank}. It must be the same on all ranks."
                )
            return self._share(entry.path, tensors[entry.path], entry.is_shared)

        digests = {each.path: stored_tensors.digest_of(share(each)) for each in distinct if each.is_frozen}
        known = {path: self._frozen[path] for path in digests if path in self._frozen}
        own_matches = {path for path, each in known.items() if each.digest == digests[path]}
        unchanged = set.intersection(*gather(own_matches))
        stored = {
            each.path: known[each.path].stored
            for each in distinct
            if each.path in unchanged and known[each.path].stored.shape == each.shape
        }
        new = [each for each in distinct if each.path not in stored]
        chunks: dict[Path, list[Chunk]] = {}
        # A tensor that has changed is likely to change again, and should not keep a frozen part alive.
        for entry in sorted(new, key=lambda each: (each.is_frozen, each.path in known)):
            group = entry.path[0], entry.path in known
            for offsets, values in share(entry):
                place = spool.add(stored_tensors.bytes_of(values), group, is_frozen=entry.is_frozen)
                chunks.setdefault(entry.path, []).append(Chunk(offsets, tuple(values.shape), *place))
        planned = {each.path for each in entries}
        skeleton = None
        if self._collectives.rank == 0:
            skeleton = map_leaves(data, lambda path, each: None if path in planned else copied_leaf(each))
        shares = gather((chunks, skeleton))
        for path, shape, dtype, sharded_dim, *_ in new:
            found = tuple(each for theirs, _ in shares for each in theirs.get(path, ()))
            if sum(math.prod(each.sizes) for each in found) != math.prod(shape):
                raise ValueError(f"The ranks' shards of {plain_data.describe(path)} do not make up a tensor.")
            stored[path] = StoredTensor(shape, dtype, found, sharded_dim)
        frozen = {path: _Frozen(stored[path], digest) for path, digest in digests.items()}
        self._frozen = frozen if replaces_frozen else self._frozen | frozen
        return dict(
            with_values(shares[0][1], {each.path: stored[each.same_as or each.path] for each in entries})
        )


def entries_of(
    tensors: Mapping[Path, Any], frozen: Collection[Path], replicated: Collection[str]
) -> Iterator[Entry]:
    first: dict[tuple[Any, ...], Path] = {}
    for path, tensor in tensors.items():
        is_frozen, values = path in frozen, stored_tensors.local_values(tensor)
        if is_frozen or is_sharded(tensor) or tensor.nbytes >= PART_TENSOR_BYTES:
            memory = values.device, values.data_ptr(), tensor.shape, values.stride(), values.dtype
            original = first.setdefault(memory, path) if values.numel() else path
            is_shared = is_frozen or is_sharded(tensor) or path[0] in replicated
            same_as = None if original == path else original
            dim = stored_tensors.sharded_dim(tensor)
            yield Entry(path, tuple(tensor.shape), tensor.dtype, dim, is_frozen, is_shared, same_as)


def written_whole(data: Any, write: Callable[[memoryview], tuple[str, int]]) -> Any:
    """Replace the large tensors in this rank's ``data``. ``write`` returns where it has put some bytes."""

    def store(path: Path, value: Any) -> Any:
        if not is_dense(value) or (value.nbytes < PART_TENSOR_BYTES and not is_sharded(value)):
            return copied_leaf(value)
        chunks = tuple(
            Chunk(offsets, tuple(box.shape), *write(stored_tensors.bytes_of(box)))
            for offsets, box in stored_tensors.own_boxes(value, with_replicas=True)
        )
        return StoredTensor(tuple(value.shape), value.dtype, chunks, stored_tensors.sharded_dim(value))

    return map_leaves(data, store)


def to_index(state: dict[str, Any]) -> dict[str, Any]:
    """Describe a folder as plain data: its state, and for each stored tensor the paths that it has there."""
    tensors: dict[StoredTensor, list[Path]] = {}

    def note(path: Path, value: Any) -> Any:
        if type(value) is not StoredTensor:
            return value
        tensors.setdefault(value, []).append(path)
        return None

    skeleton = map_leaves(state, note)
    described = [
        (paths, each.shape, each.dtype, list(map(tuple, each.chunks)), each.sharded_dim)
        for each, paths in tensors.items()
    ]
    return {"state": skeleton, "tensors": described}


def from_index(state: dict[str, Any], tensors: Iterable[Any]) -> dict[str, Any]:
    stored: dict[Path, StoredTensor] = {}
    for paths, shape, dtype, chunks, sharded_dim in tensors:
        stored |= dict.fromkeys(
            paths, StoredTensor(shape, dtype, tuple(map(Chunk._make, chunks)), sharded_dim)
        )
    return dict(with_values(state, stored))
