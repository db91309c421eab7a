"""Keeps a dataset's decoded rows in local files, which all of a host's readers fill and map.

The file `rows` is sparse, and has a place for every row of the dataset: a byte that marks it as present, and
its part of each block. Columns that stay in Arrow are appended to the file `cells`, and a row points to its
chunk there. A mark is written after what it stands for, so a killed writer leaves nothing torn. Writers use
`pwrite`, which reports a full disk as an error, and only marked rows are read through the mapping. So no
access can end in SIGBUS.
"""

import contextlib
import errno
import hashlib
import itertools
import logging
import math
import mmap
import os
import threading
import time
import uuid
import weakref
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows
from data_loaders.decode.selection import Block
from data_loaders.parquet.dataset import Dataset
from data_loaders.reading.cache_folders import CacheFolder, locked

logger = logging.getLogger(__name__)

DISK_CACHE_SHARE = 0.25

_VERSION = 1  # Raise it when the layout changes, or what a value decodes to.
_MOST_CHECKED_FILES = 1024
_PAUSE_SECONDS = 30.0
_ALIGNMENT = 64
_POINTERS = Block((), np.dtype(np.int64), (2,), False)  # A row's chunk in `cells`, and its place in that.
_FAULT_BYTES = 24


def cache_key(dataset: Dataset, deferred: Collection[str], encoding: object) -> str:
    """Name all that decides the decoded rows. The columns' `encode` functions follow from `encoding`."""
    groups = dataset.groups
    if None in groups.versions:  # Nothing would show a rewrite, so no other reader may use these rows.
        return uuid.uuid4().hex
    # The dataset may have been opened long ago, and a tool may restore the time of a file that it rewrites.
    checked = groups.paths if groups.storage.is_local and len(groups.paths) <= _MOST_CHECKED_FILES else ()
    now = [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(os.stat, checked)]
    columns = [
        (name, str(column.stored_type))
        if name in deferred
        else vars(column) | {"encode": bool(column.encode)}
        for name, column in dataset.columns.items()
    ]
    constants = {name: values.to_pylist() for name, values in groups.constants.items()}
    files = (dataset.url, groups.paths, groups.versions, groups.file_sizes.tolist(), now, constants)
    rows = (dataset.row_group_rows, dataset.filters, dict(dataset.stored_names), columns, encoding)
    return hashlib.sha256(repr((_VERSION, pa.__version__, files, rows)).encode()).hexdigest()


class MappedRows(NamedTuple):
    """A read-only view of the files. Its pages count as the process's until its arrays are let go."""

    arrays: list[Array]
    pointers: Array
    cells: pa.Buffer

    def touch(self, spans: Sequence[range]) -> None:
        """Bring the rows in from the disk in one sweep, since a batch would fetch them at random."""
        for array in self.arrays if spans else ():
            width = array[:1].nbytes
            pages = [np.arange(rows.start * width, rows.stop * width, mmap.PAGESIZE) for rows in spans]
            # Unlike a small reduction, `take` lets go of the GIL, so no page fault holds up a training step.
            array.reshape(-1).view(np.uint8).take(np.concatenate(pages))

    def chunks(self, rows: range) -> Iterator[Rows]:
        """The Arrow columns of these rows, uncopied."""
        offsets, places = self.pointers[rows.start : rows.stop].T
        breaks = np.flatnonzero((np.diff(offsets) != 0) | (np.diff(places) != 1)) + 1
        for start, stop in itertools.pairwise([0, *breaks.tolist(), len(rows)]):
            chunk = pa.ipc.open_stream(self.cells.slice(int(offsets[start]))).read_next_batch()
            chunk = chunk.slice(int(places[start]), stop - start)
            yield dict(zip(chunk.schema.names, chunk.columns, strict=True))


class DiskCache:
    """The files of one `cache_key`. Rows go by their numbers in the dataset. It is safe for threads.

    Raises:
        OSError: The host has no place for the files.
    """

    def __init__(self, key: str, dataset: Dataset, blocks: Sequence[Block], share: float) -> None:
        self._rows, self._names, self._blocks = dataset.num_rows, list(dataset.columns), [*blocks, _POINTERS]
        self._widths = [math.prod(block.shape) * block.dtype.itemsize for block in self._blocks]
        sizes = [_FAULT_BYTES * len(self._names), self._rows, *(self._rows * n for n in self._widths)]
        # The counts of NaNs come first, then the marks, and then each block.
        self._marks, *self._offsets, size = itertools.accumulate(n + -n % _ALIGNMENT for n in sizes)

        def prepare(folder: Path) -> None:
            for name, length in (("rows", size), ("cells", _ALIGNMENT)):
                (folder / name).touch(0o600)
                os.truncate(folder / name, length)

        self._folder = CacheFolder(key, share, prepare)
        self._file, self._cells = self._open("rows"), self._open("cells")
        self._appending = threading.Lock()
        self._paused_until = 0.0

    def release(self) -> None:
        """Let the files be removed. What is being read or written meanwhile comes to no harm."""
        self._paused_until = math.inf
        self._folder.release()

    def has(self, rows: range) -> bool:
        return os.pread(self._file, len(rows), self._marks + rows.start) == b"\1" * len(rows)

    def has_room(self, size: float) -> bool:
        """Whether `size` more bytes may be written. After a refusal, none may be for a while."""
        if time.monotonic() >= self._paused_until:
            with self._pausing():
                if self._folder.has_room(size):
                    return True
                raise OSError(errno.ENOSPC, "they have reached disk_cache_share")
        return False

    def write(self, rows: range, arrays: Sequence[Array], cells: Rows) -> bool:
        """Keep the rows, if there is room, and tell whether they are now present."""
        if self.has(rows):
            return True
        if self.has_room(len(rows) + sum(each.nbytes for each in (*arrays, *cells.values()))):
            with self._pausing():
                # Writers that overlap write the same bytes, so these need no lock.
                for offset, width, array in zip(self._offsets, self._widths, arrays, strict=False):
                    _write(self._file, array, offset + rows.start * width)
                if cells:
                    self._append(rows, cells)
                else:
                    self._mark(rows)
                return True
        return False

    def mapped(self) -> MappedRows | None:
        """A view of the rows that are present now. None if the process can map no more."""
        with self._pausing():
            file, cells = (mmap.mmap(each, 0, access=mmap.ACCESS_READ) for each in (self._file, self._cells))
            *arrays, pointers = (
                np.frombuffer(file, dtype, self._rows * math.prod(shape), offset).reshape(self._rows, *shape)
                for (_, dtype, shape, _), offset in zip(self._blocks, self._offsets, strict=True)
            )
            return MappedRows(arrays, pointers, pa.py_buffer(cells))
        return None

    def note_faults(self, name: str, counts: tuple[int, int], rows: int) -> None:
        """Record a column's NaNs and infinities, for the readers that will never decode these rows."""
        with self._pausing():
            _write(self._file, np.array([*counts, rows], np.int64), _FAULT_BYTES * self._names.index(name))

    def faults(self) -> Iterator[tuple[str, tuple[int, int], int]]:
        noted = np.frombuffer(os.pread(self._file, _FAULT_BYTES * len(self._names), 0), np.int64)
        for name, (nans, infinities, rows) in zip(self._names, noted.reshape(-1, 3).tolist(), strict=True):
            yield name, (nans, infinities), rows

    def _open(self, name: str) -> int:
        descriptor = os.open(self._folder.path / name, os.O_RDWR)
        # It is closed only when no thread can use it, or a late write could reach another file.
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor

    def _append(self, rows: range, cells: Rows) -> None:
        chunk, sink = pa.RecordBatch.from_pydict(cells), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, chunk.schema) as stream:
            stream.write_batch(chunk)
        with self._appending, locked(self._cells):
            end = os.fstat(self._cells).st_size
            end += -end % _ALIGNMENT
            _write(self._cells, np.frombuffer(sink.getvalue(), np.uint8), end)
            # A row that is present keeps its pointer, which a reader may be following. So the others are
            # marked before the next writer can look.
            marks = np.frombuffer(os.pread(self._file, len(rows), self._marks + rows.start), np.uint8)
            edges = np.flatnonzero(np.diff(marks == 0, prepend=False, append=False)).tolist()
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                pointers = np.stack([np.full(stop - start, end), np.arange(start, stop)], 1)
                _write(self._file, pointers, self._offsets[-1] + (rows.start + start) * self._widths[-1])
            self._mark(rows)

    def _mark(self, rows: range) -> None:
        _write(self._file, np.ones(len(rows), np.uint8), self._marks + rows.start)

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[None]:
        """Turn a failure of the disk into a pause, during which absent rows are streamed."""
        try:
            yield
        except OSError as error:
            if not self._paused_until:
                logger.info("Some decoded rows are not kept in %s: %s", self._folder.path, error)
            self._paused_until = max(self._paused_until, time.monotonic() + _PAUSE_SECONDS)


def _write(descriptor: int, array: Array, offset: int) -> None:
    data: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    while len(data):
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
