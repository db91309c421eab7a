"""Tensors by name in safetensors files, which are written and read one at a time.

The format holds only contiguous tensors of the usual types that share no memory. A layout says how to get any
other back: its strides, or its place in the memory of a stored one. Saved models hold layouts, as plain data.
"""

from __future__ import annotations

import itertools
import math
import mmap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch
from safetensors import safe_open
from safetensors import torch as safetensors

from horovod_spark_ext.runs.blobs import Blob, MemoryBlob

# "copied" gives ordinary tensors. "mapped" ones share the memory of local files with other processes.
# "hollow" reads only small files, and gives zeros that take no memory for the tensors of the others.
Mode = Literal["copied", "mapped", "hollow"]

# The first file has the smallest tensors, such as biases and indices, up to this size.
SMALL_BYTES = 8 << 20
_FILE_BYTES = 32 << 20
_ALIGNMENT = 16  # Of the widest type.
_METADATA = {"format": "pt"}
_TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class Entry(TypedDict, total=False):
    """One tensor of a layout. It has either a ``file`` or a ``base``."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]  # Absent for a contiguous tensor in a file.
    file: str
    base: str  # The stored tensor in whose memory it lies.
    offset: int  # In bytes.


def is_sharded(tensor: Any) -> bool:
    """Tell whether this is a DTensor, without importing that class."""
    return isinstance(tensor, torch.Tensor) and hasattr(type(tensor), "full_tensor")


def is_storable(tensor: Any) -> bool:
    """Tell whether this is a plain, dense tensor. Others pickle themselves, most by way of plain ones."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return is_sharded(tensor)
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def lay_out(
    groups: Mapping[str, Mapping[str, torch.Tensor]],
) -> tuple[dict[str, Entry], dict[str, dict[str, torch.Tensor]]]:
    """Return the layout, and each file's tensors. A group's files are ``group``, ``group-1`` and so on."""
    tensors = {name: tensor for group in groups.values() for name, tensor in group.items()}
    group_of = {name: group for group, members in groups.items() for name in members}
    order = {name: number for number, name in enumerate(tensors)}
    layout: dict[str, Entry] = {}
    stored: dict[str, dict[str, torch.Tensor]] = {group: {} for group in groups}
    for names in _overlapping(tensors):
        members = {name: tensors[name] for name in sorted(names, key=order.__getitem__)}
        base, values = _base(members)
        stored[group_of[next(iter(members))]][base] = values
        layout[base] = {"dtype": values.dtype, "shape": tuple(values.shape)}
        if not (is_sharded(values) or values.is_contiguous()) and has_no_gaps(values):
            layout[base]["stride"] = values.stride()
        for name in (name for name in members if name != base):
            view, offset = members[name], members[name].data_ptr() - values.data_ptr()
            layout[name] = Entry(
                dtype=view.dtype, shape=tuple(view.shape), stride=view.stride(), base=base, offset=offset
            )
    contents: dict[str, dict[str, torch.Tensor]] = {}
    for group, members in stored.items():
        for number, piece in enumerate(_pieces(members)):
            contents[file := f"{group}-{number}" if number else group] = piece
            for name in piece:
                layout[name]["file"] = file
    # The order of memory addresses differs between processes, and the same network must give the same bytes.
    return dict(sorted(layout.items())), contents


def _overlapping(tensors: Mapping[str, torch.Tensor]) -> Iterator[list[str]]:
    """Split the names into sets whose tensors share memory."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if is_sharded(tensor) or not tensor.numel():
            yield [name]
        else:
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append((*_span(tensor), name))
    for spans in by_storage.values():
        names: list[str] = []
        end = 0
        for start, stop, name in sorted(spans):
            if names and start >= end:
                yield names
                names = []
            names.append(name)
            end = max(end, stop)
        yield names


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the range of bytes that a tensor covers in its storage."""
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    return start, start + (last + 1 if tensor.numel() else 0) * tensor.itemsize


def has_no_gaps(tensor: torch.Tensor) -> bool:
    """Tell whether some order of its axes is contiguous, as with ``channels_last``."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _base(members: Mapping[str, torch.Tensor]) -> tuple[str, torch.Tensor]:
    """Choose what to store for tensors that share memory: one that has all their values, or the bytes."""
    name, first = next(iter(members.items()))
    if is_sharded(first):
        return name, first
    spans = [_span(each) for each in members.values()]
    start, stop = min(each[0] for each in spans), max(each[1] for each in spans)
    if {each.dtype for each in members.values()} == {first.dtype} and first.dtype in _TYPES:
        # An expanded tensor has more values than memory.
        if len(members) == 1 and first.nbytes <= stop - start:
            return name, first
        for (each, tensor), span in zip(members.items(), spans, strict=True):
            if span == (start, stop) and tensor.is_contiguous():
                return each, tensor
    start -= start % _ALIGNMENT
    raw = torch.empty(0, dtype=torch.uint8, device=first.device)
    return f"{name}#bytes", raw.set_(first.untyped_storage(), start, (stop - start,), (1,))


def _pieces(tensors: Mapping[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    """Fill files with the tensors, the smallest first. A tensor that is larger than a file gets its own."""
    piece: dict[str, torch.Tensor] = {}
    room = SMALL_BYTES
    for name in sorted(tensors, key=lambda name: (size_of(tensors[name]), name)):
        if size_of(tensors[name]) > room:
            if piece:
                yield piece
            piece, room = {}, _FILE_BYTES
        piece[name] = tensors[name]
        room -= size_of(tensors[name])
    if piece:
        yield piece


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def to_bytes(tensors: Mapping[str, torch.Tensor]) -> bytes:
    return safetensors.save(_on_host(tensors), _METADATA)


def write(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    safetensors.save_file(_on_host(tensors), path, _METADATA)


def _on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    plain = {name: each.detach().cpu().contiguous() for name, each in tensors.items()}
    # Older versions of safetensors take parts of one storage for tensors that share memory.
    is_shared = len({each.untyped_storage().data_ptr() for each in plain.values()}) < len(plain)
    return {name: each.clone() for name, each in plain.items()} if is_shared else plain


def is_small(blob: Blob) -> bool:
    """Tell whether a hollow network has this file's values. The margin is for the file's header."""
    return blob.size <= SMALL_BYTES + (1 << 20)


class Reader:
    """Gives the tensors of a layout, on the CPU. A file is read when one of its tensors is first wanted."""

    def __init__(self, layout: Mapping[str, Entry], files: Mapping[str, Blob], mode: Mode) -> None:
        self._layout, self._files, self._mode = layout, files, mode
        self._bases = {entry["base"] for entry in layout.values() if "base" in entry}
        self._loaded: dict[str, torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        entry = self._layout[name]
        if "base" in entry:
            memory, dtype = self[entry["base"]].untyped_storage(), entry["dtype"]
            view = torch.empty(0, dtype=dtype, device="cpu")
            return view.set_(memory, entry["offset"] // dtype.itemsize, entry["shape"], entry["stride"])
        if name not in self._loaded:
            self._loaded |= self._read(entry["file"])
        return self._loaded[name]

    def _read(self, file: str) -> dict[str, torch.Tensor]:
        blob = self._files[file]
        entries = {name: entry for name, entry in self._layout.items() if entry.get("file") == file}
        if self._mode == "hollow" and not is_small(blob):
            return {name: _zeros(entry["dtype"], entry["shape"]) for name, entry in entries.items()}
        if isinstance(blob, MemoryBlob) and all(math.prod(entry["shape"]) for entry in entries.values()):
            stored = safetensors.load(blob.data)  # Older versions fail here for a tensor of no values.
            return {name: _empty(entry).copy_(stored[name]) for name, entry in entries.items()}
        with blob.as_file() as path:
            if len(entries) == 1 and blob.size > 2 * _FILE_BYTES and self._mode != "mapped":
                return {name: _read_in_parts(path, name, entry) for name, entry in entries.items()}
            with safe_open(path, "pt") as opened:
                return {name: self._placed(name, opened.get_tensor(name)) for name in entries}

    def _placed(self, name: str, mapped: torch.Tensor) -> torch.Tensor:
        entry = self._layout[name]
        # A file aligns a tensor only for its own type, and so not for every view of it.
        may_stay = self._mode == "mapped" and "stride" not in entry and name not in self._bases
        return mapped if may_stay else _empty(entry).copy_(mapped)


def _empty(entry: Entry) -> torch.Tensor:
    if "stride" in entry:
        return torch.empty_strided(entry["shape"], entry["stride"], dtype=entry["dtype"], device="cpu")
    return torch.empty(entry["shape"], dtype=entry["dtype"], device="cpu")


def _read_in_parts(path: Path, name: str, entry: Entry) -> torch.Tensor:
    """Copy a large tensor. The file is mapped anew for each part, since what was read counts as memory."""
    tensor = _empty(entry)
    rows = max(1, len(tensor) * _FILE_BYTES // tensor.nbytes)
    for start, stop in itertools.pairwise([*range(0, len(tensor), rows), len(tensor)]):
        with safe_open(path, "pt") as opened:
            tensor[start:stop] = opened.get_slice(name)[start:stop]
    return tensor


def _zeros(dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Make zeros that take no memory until they are written: the kernel backs them all with one page."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=dtype).view(tuple(shape))
