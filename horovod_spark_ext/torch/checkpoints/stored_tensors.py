"""Tensors in the parts of a checkpoint: cutting them into chunks, and reading them at any sharding.

``torch.distributed.checkpoint`` plans both: it says where a rank's shard lies in its tensor, and which stored
chunks overlap it. The bytes go through the run's own parts, since its writers have no checksums, keep their
metadata in a pickle and reach few stores. It is imported only when it is needed, because that is slow.
"""

from __future__ import annotations

import hashlib
import importlib
import io
import itertools
import math
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import torch

from horovod_spark_ext.runs.parts import PartReader
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.saving.tensor_files import is_sharded

# At most this much of a tensor is copied at once, from a GPU or from a file.
_CHUNK_BYTES = 8 << 20
# torch.load(mmap=True) expects each tensor of a file to begin at a multiple of this.
_ALIGNMENT = 64

Index = tuple[int, ...]
Gather = Callable[[torch.Tensor], Iterable[torch.Tensor]]


class Chunk(NamedTuple):
    """A box of a tensor's values, and where its bytes are."""

    offsets: Index
    sizes: Index
    stem: str
    start: int


@dataclass(frozen=True)
class StoredTensor:
    """Stands for a tensor that is in a checkpoint's parts and has not been read."""

    shape: Index
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]
    sharded_dim: int | None = None  # Of a DTensor on a mesh of one dimension. It is -1 for a replicated one.


def is_dense(value: Any) -> bool:
    """Whether this is a tensor whose values are simply its bytes."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) and not is_sharded(value):
        return False
    return value.layout == torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)


def sharded_dim(tensor: Any) -> int | None:
    """Return what ``StoredTensor`` notes under this name."""
    if not is_sharded(tensor) or len(tensor.placements) != 1:
        return None
    return int(getattr(tensor.placements[0], "dim", -1))


def mesh_of(tensors: Iterable[Any]) -> Any:
    """Return the mesh of one dimension on which these tensors are sharded, or None."""
    return next((each.device_mesh for each in tensors if sharded_dim(each) is not None), None)


def empty_on(mesh: Any, stored: StoredTensor) -> torch.Tensor:
    """Make a DTensor that is sharded along the dimension that the stored one was."""
    from torch.distributed.tensor import Replicate, Shard, empty

    placement = Replicate() if stored.sharded_dim in (None, -1) else Shard(stored.sharded_dim or 0)
    return empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=[placement])


def local_values(tensor: Any) -> torch.Tensor:
    """Return what this rank holds of a tensor, in the same memory."""
    values: torch.Tensor = tensor.detach()
    return values.to_local() if is_sharded(tensor) else values  # type: ignore[attr-defined]


def own_boxes(tensor: Any, *, with_replicas: bool = False) -> Iterator[tuple[Index, torch.Tensor]]:
    """Cut what this rank holds of a tensor into small boxes, and yield each with its offsets in the whole.

    Of the ranks that hold the same values of a DTensor, only the first yields them unless ``with_replicas``.
    """
    origin: Sequence[int] = (0,) * tensor.ndim
    if is_sharded(tensor):
        from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

        if any(each.is_partial() for each in tensor.placements):
            raise ValueError("A checkpoint cannot hold a DTensor that is a partial sum. Redistribute it.")
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
        if not with_replicas and any(placement.is_replicate() and place for placement, place in places):
            return
        items = create_default_local_save_plan({"": tensor.detach()}, True).items
        if not items or items[0].tensor_data is None:
            return
        origin = items[0].tensor_data.chunk.offsets
    values = local_values(tensor)
    for offsets, sizes in _boxes(tuple(values.shape), values.element_size()):
        yield tuple(map(sum, zip(origin, offsets, strict=True))), _box(values, offsets, sizes)


def _boxes(shape: Index, item_bytes: int) -> Iterator[tuple[Index, Index]]:
    """Yield the offsets and sizes of boxes that cover a shape, in the order of a contiguous tensor."""
    if not shape:
        yield (), ()
    elif math.prod(shape):
        # The first dimension whose slices are small enough is cut into runs, and those before it into ones.
        axis = next(at for at in range(len(shape)) if math.prod(shape[at + 1 :]) * item_bytes <= _CHUNK_BYTES)
        rest = shape[axis + 1 :]
        step = _CHUNK_BYTES // (math.prod(rest) * item_bytes)
        for outer in itertools.product(*map(range, shape[:axis])):
            for start in range(0, shape[axis], step):
                yield (
                    (*outer, start, *(0,) * len(rest)),
                    (*(1,) * axis, min(step, shape[axis] - start), *rest),
                )


def _box(tensor: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Return a tensor's bytes in row order. They are its own memory if it is contiguous and on the CPU."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data


def digest_of(boxes: Iterator[tuple[Index, torch.Tensor]]) -> bytes:
    """Hash the values themselves, since torch's version counter misses a write through ``data``."""
    digest = hashlib.sha256()
    for offsets, values in boxes:
        digest.update(repr((offsets, values.shape, values.dtype)).encode())
        digest.update(bytes_of(values))
    return digest.digest()


@torch.no_grad()
def read_into(target: Any, source: StoredTensor | torch.Tensor, reader: PartReader) -> None:
    """Fill what this rank holds of ``target``, whichever way it and the stored tensor are sharded."""
    if isinstance(source, torch.Tensor) and not is_sharded(target):
        target.copy_(source)
        return
    from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
    from torch.distributed.checkpoint.metadata import Metadata

    if not (values := local_values(target)).numel():
        return
    metadata = Metadata({"": _described(source)})
    _copy(create_default_local_load_plan({"": target.detach()}, metadata).items, values, source, reader)


def _described(source: StoredTensor | torch.Tensor) -> Any:
    from torch.distributed.checkpoint import metadata

    whole = [((0,) * len(source.shape), source.shape)]
    boxes = whole if isinstance(source, torch.Tensor) else [each[:2] for each in source.chunks]
    chunks = [metadata.ChunkStorageMetadata(torch.Size(start), torch.Size(sizes)) for start, sizes in boxes]
    properties = metadata.TensorProperties(source.dtype)
    return metadata.TensorStorageMetadata(properties, torch.Size(source.shape), chunks)


def _copy(
    items: Sequence[Any], values: torch.Tensor, source: StoredTensor | torch.Tensor, reader: PartReader
) -> None:
    """Carry out a plan's reads."""
    if sum(math.prod(item.lengths) for item in items) != values.numel():
        raise ValueError(f"The checkpoint lacks some values of a tensor of shape {tuple(source.shape)}.")
    for item in items:
        if isinstance(source, torch.Tensor):
            stored = source
        else:
            chunk = source.chunks[item.storage_index.index]
            data = reader.read(chunk.stem, chunk.start, math.prod(chunk.sizes) * source.dtype.itemsize)
            stored = torch.frombuffer(data, dtype=source.dtype).view(chunk.sizes)
        _box(values, item.dest_offsets, item.lengths).copy_(_box(stored, item.storage_offsets, item.lengths))


def _pieces_of(source: StoredTensor | torch.Tensor, reader: PartReader | Gather) -> Iterator[memoryview]:
    """Yield a tensor's bytes in row order, a box at a time."""
    if isinstance(source, torch.Tensor):
        for rows in reader(source) if callable(reader) else [source]:
            yield from (bytes_of(values) for _, values in own_boxes(rows))
        return
    assert isinstance(reader, PartReader)
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    described = _described(source)
    for offsets, sizes in _boxes(source.shape, source.dtype.itemsize):
        values = torch.empty(sizes, dtype=source.dtype)
        wanted = [ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))]
        _copy(create_read_items_for_chunk_list("", described, wanted), values, source, reader)
        yield bytes_of(values)


class _Storage(NamedTuple):
    key: str
    size: int


class _StreamingPickler(pickling.Pickler):
    """Pickles a state as ``torch.save`` does, and only notes the tensors, whose bytes follow later."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, protocol=2)
        self.tensors: list[StoredTensor | torch.Tensor] = []

    def persistent_id(self, obj: Any) -> Any:
        return ("storage", torch.UntypedStorage, obj.key, "cpu", obj.size) if type(obj) is _Storage else None

    def reducer_override(self, obj: Any) -> Any:
        if not (isinstance(obj, StoredTensor) or is_dense(obj)):
            return super().reducer_override(obj)
        shape = tuple(obj.shape)
        storage = _Storage(str(len(self.tensors)), math.prod(shape) * obj.dtype.itemsize)
        self.tensors.append(obj)
        strides = torch.empty(shape, device="meta").stride()
        module, name = internals.TENSOR_BUILDER
        build = getattr(importlib.import_module(module), name)
        return build, (storage, 0, shape, strides, False, OrderedDict(), obj.dtype)


class _Forward(io.RawIOBase):
    """A file that cannot seek, so that zipfile never goes back, as an object store's upload cannot."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.position = file, 0

    def write(self, data: Any) -> int:
        self._file.write(data)
        self.position += len(data)
        return len(data)


def save_streaming(state: Any, reader: PartReader | Gather, file: IO[bytes]) -> None:
    """Write what ``torch.save`` would for a state with stored tensors, with one box in memory at a time.

    For a state with DTensors, ``reader`` is a function that gives each tensor, in runs of rows, in its turn.
    """
    pickled, sink = io.BytesIO(), _Forward(file)
    pickler = _StreamingPickler(pickled)
    pickler.dump(state)
    with zipfile.ZipFile(sink, "w") as archive:

        def add(name: str, size: int, pieces: Any) -> None:
            entry, is_large = zipfile.ZipInfo(f"archive/{name}"), size >= 1 << 30
            # The header has 30 bytes, the name, this field's own 4, and 20 for sizes of 64 bits.
            padding = -(sink.position + 30 + len(entry.filename) + 4 + 20 * is_large) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=is_large) as member:
                for piece in pieces:
                    member.write(piece)

        add("data.pkl", pickled.tell(), [pickled.getvalue()])
        add("byteorder", 0, [sys.byteorder.encode()])
        for key, tensor in enumerate(pickler.tensors):
            add(f"data/{key}", math.prod(tensor.shape) * tensor.dtype.itemsize, _pieces_of(tensor, reader))
        add("version", 0, [b"3\n"])
