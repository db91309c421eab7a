"""Runs the code that builds a network, without ever holding the network in memory.

The code runs as it would in one process, on real values, so every way to initialise, tie or load weights
gives the same result. Only the memory differs: each large tensor lives in a mapped temporary file, and its
pages leave the process as soon as an operation has used them.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil
import torch

from horovod_spark_ext.runtime.progress import beat
from horovod_spark_ext.torch.sharding import internals

# Each mapping costs a file and a few system calls, and a process may have only 65,530 of them.
MIN_BYTES = 256 << 10
_PIECE_BYTES = 32 << 20

# The bits of an entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))
# transformers otherwise reads and casts weights on other threads, which a dispatch mode does not reach.
_LOAD_IN_ORDER = "HF_DEACTIVATE_ASYNC_LOAD"
# torch.load asks its deserializers in order of priority, and the CPU's own has 10.
_PRIORITY = 9
_UNINITIALISED = (torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.empty_strided)
# The first takes memory that exists. With the second, a fully_shard of the user's makes the shards to train.
_NOT_MOVED = (torch.ops.aten.set_, torch.ops.aten.new_zeros)

_modes: list[_Spilling] = []


@contextmanager
def spilling() -> Iterator[Callable[[], None]]:
    """Keep the large CPU tensors that this thread makes or loads in files. They stay valid afterwards.

    The yielded function ends that early.
    """
    _register_deserializer()
    with ExitStack() as undo:
        if _LOAD_IN_ORDER not in os.environ:
            os.environ[_LOAD_IN_ORDER] = "1"
            undo.callback(os.environ.pop, _LOAD_IN_ORDER, None)
        mode = undo.enter_context(_Spilling())  # type: ignore[no-untyped-call]
        _modes.append(mode)
        undo.callback(_modes.remove, mode)

        def stop() -> None:
            mode.is_on = False
            if internals.innermost_mode() is mode:  # Otherwise the user's own would be ended in its place.
                undo.close()

        yield stop


@contextmanager
def in_memory() -> Iterator[None]:
    """Make tensors in memory as usual, also inside ``spilling``."""
    paused = [mode for mode in _modes if mode.is_on]
    for mode in paused:
        mode.is_on = False
    try:
        yield
    finally:
        for mode in paused:
            mode.is_on = True


def is_in_memory(tensor: torch.Tensor) -> bool:
    """Tell whether a large tensor's values are known to be held by this process, and not by a file."""
    return _is_large(tensor) and bool(_has_own_pages(*_pages_of(tensor.untyped_storage())))


def is_folder_in_memory() -> bool:
    """Tell whether temporary files are themselves held in memory."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda each: len(each.mountpoint)).fstype == "tmpfs"


def loaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a contiguous copy in the device's memory."""
    if not (_is_large(tensor) and tensor.ndim and tensor.numel()):
        form = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
        return tensor.to(device, copy=True, memory_format=form)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
    _copy(copy, tensor)
    return copy


class _Spilling(internals.DispatchMode):
    """Moves each new tensor before the caller sees it, so that all its later views share the file."""

    is_on = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # A collective, as in a DTensor's full_tensor, returns its result before it has filled it.
        if not self.is_on or "c10d" in func.namespace:
            return result
        operands = [each for each in internals.leaves((args, kwargs)) if _is_large(each)]
        known = {each.untyped_storage().data_ptr() for each in operands}
        is_new = _is_large(result) and result.untyped_storage().data_ptr() not in known
        if is_new and func.overloadpacket not in _NOT_MOVED:
            storage = _in_file(result.untyped_storage(), copies=func.overloadpacket not in _UNINITIALISED)
            result = result.new_empty(0).set_(storage, result.storage_offset(), result.shape, result.stride())
        if not func.is_view:
            for each in operands:
                _drop_pages(each)
        return result


def _is_large(value: Any) -> bool:
    if (
        not isinstance(value, torch.Tensor)
        or internals.is_wrapper(value)
        or torch.nn.parameter.is_lazy(value)
    ):
        return False
    is_plain = value.is_cpu and value.layout == torch.strided and not (value.is_quantized or value.is_nested)
    return is_plain and value.untyped_storage().nbytes() >= MIN_BYTES


@functools.cache
def _register_deserializer() -> None:
    """``torch.load`` allocates without any operation, and keeps all that it has read until it returns."""

    def deserialize(storage: Any, location: str) -> Any:
        if location != "cpu" or storage.nbytes() < MIN_BYTES or not any(mode.is_on for mode in _modes):
            return None
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)  # glibc's heap may not reuse the block that the last storage was read into.
        with in_memory():
            return _in_file(storage, copies=True)

    torch.serialization.register_package(_PRIORITY, lambda storage: None, deserialize)


def _in_file(storage: torch.UntypedStorage, *, copies: bool) -> torch.UntypedStorage:
    """Map a file of the storage's size. It has no name, so it ends with its last tensor or the process."""
    beat()  # A large build may outlast stall_timeout.
    size = storage.nbytes()
    with tempfile.NamedTemporaryFile(prefix="horovod-spark-ext-weights-") as file:
        try:
            if hasattr(os, "posix_fallocate"):  # A write to a mapping on a full disk kills the process.
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: a sharded fit builds its network in {tempfile.gettempdir()}, which needs "
                "room for the whole network for each worker on the host. Set TMPDIR to a larger disk.",
            ) from None
        mapped = cast(
            torch.UntypedStorage, torch.UntypedStorage.from_file(file.name, shared=True, nbytes=size)
        )
    if copies:
        _copy(*(torch.empty(0, dtype=torch.uint8, device="cpu").set_(each) for each in (mapped, storage)))
    return mapped


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copy in pieces, so that a file's pages do not double the memory of the largest tensor."""
    rows = max(1, len(source) * _PIECE_BYTES // source.nbytes)
    for own, other in zip(target.split(rows), source.split(rows), strict=True):
        own.copy_(other)
        _drop_pages(own)
        _drop_pages(other)


def _drop_pages(tensor: torch.Tensor) -> None:
    """Take a tensor out of this process's memory, if a file has all of its values."""
    if not tensor.is_cpu:
        return
    # This also serves the files that safetensors maps. Their mapping is private, so a page that was written
    # to exists only in this process, and must stay.
    first, count = _pages_of(tensor.untyped_storage())
    if _has_own_pages(first, count) is False:
        start, length = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(count * mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_DONTNEED)


def _pages_of(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Return the first and the count of the pages that hold nothing but the storage."""
    first = -(-storage.data_ptr() // mmap.PAGESIZE)
    return first, (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE - first


def _has_own_pages(first: int, count: int) -> bool | None:
    """Tell whether any of the pages holds values that no file has. None if the system does not say."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = np.frombuffer(os.pread(file.fileno(), count * 8, first * 8), np.uint64)
    except OSError:
        return None
    if len(entries) != count:
        return None
    return bool(np.any(((entries & (_PRESENT | _SWAPPED)) != 0) & ((entries & _OF_A_FILE) == 0)))
