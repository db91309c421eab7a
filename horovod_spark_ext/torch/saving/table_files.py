"""Reads rows of an embedding table from its files, without ever holding or mapping the table.

A mapping of the whole table would count against ``spark.executor.pyspark.memory``, which limits address
space, and each page that was read would count as resident, for which YARN kills a container. So one file is
mapped at a time. The kernel's cache still keeps the pages, and gives them up when memory is short.
"""

from __future__ import annotations

import contextlib
import hashlib
import mmap
import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from horovod_spark_ext.runs.blobs import Blob, LocalFolder, MemoryBlob, StoredBlob
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.progress import beat
from horovod_spark_ext.scoring.host_copies import on_this_host

# A table of up to this size stays mapped, which saves the page faults of each lookup.
_MAPPED_BYTES = 64 << 20
_ATTRIBUTE = "stored_rows"


class TableLayout(TypedDict):
    """Where a table's rows lie. Saved models hold this, as plain data."""

    dtype: torch.dtype
    shape: tuple[int, int]
    files: dict[str, tuple[int, int]]  # The start and the stop of each file's rows, in ascending order.


class StoredRows:
    """A table in safetensors files of one tensor each. Without ``files`` every row is zero."""

    def __init__(self, layout: TableLayout, files: Mapping[str, Blob] | None) -> None:
        self.layout, self.dtype, self.shape = layout, layout["dtype"], layout["shape"]
        self._row_bytes = self.shape[1] * self.dtype.itemsize
        self.ranges = {name: range(*ends) for name, ends in layout["files"].items()}
        self.files = None if files is None else {name: files[name] for name in self.ranges}
        self._kept: dict[str, NDArray[np.uint8]] = {}

    def take(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the rows with these numbers, on the CPU. Raises ``IndexError`` for one out of range."""
        wanted = ids.cpu().numpy().astype(np.int64, copy=False)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < self.shape[0]:
            raise IndexError(f"The table has {self.shape[0]:,} rows, and an id is outside that range.")
        result, target = self._zeros(len(wanted))
        if self.files is None or not target.size:
            return result
        order, firsts = np.argsort(wanted), [rows.start for rows in self.ranges.values()]
        runs = np.split(order, np.searchsorted(wanted[order], firsts[1:]))
        for name, first, run in zip(self.ranges, firsts, runs, strict=True):
            if len(run):
                target[run] = self._lookup(name)[wanted[run] - first]
        return result

    def read(self, rows: range) -> torch.Tensor:
        """Return consecutive rows. Only the files that have some are fetched, and none is kept."""
        result, target = self._zeros(len(rows))
        for name, blob in (self.files or {}).items():
            own = self.ranges[name]
            if (start := max(own.start, rows.start)) < (stop := min(own.stop, rows.stop)):
                source = self._mapped(name, blob)[start - own.start : stop - own.start]
                target[start - rows.start : stop - rows.start] = source
                beat()
        return result

    def _zeros(self, count: int) -> tuple[torch.Tensor, NDArray[np.uint8]]:
        """Make rows, and a view of their bytes. NumPy lacks some of torch's types."""
        rows = torch.zeros(count, self.shape[1], dtype=self.dtype, device="cpu")
        return rows, rows.view(torch.uint8).numpy()

    def _lookup(self, name: str) -> NDArray[np.uint8]:
        if (rows := self._kept.get(name)) is None:
            is_small = self.shape[0] * self._row_bytes <= _MAPPED_BYTES
            rows = self._mapped(name, self._local[name], is_random=not is_small)
            if is_small:
                self._kept[name] = rows
        return rows

    def _mapped(self, name: str, blob: Blob, *, is_random: bool = False) -> NDArray[np.uint8]:
        """Map a file's rows, which follow its header, for as long as the array lives."""
        if isinstance(blob, MemoryBlob):
            content: Any = blob.data
        else:
            with blob.as_file() as path, path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if is_random:
                with contextlib.suppress(OSError):  # A row that is not cached then costs one page.
                    content.madvise(mmap.MADV_RANDOM)
        shape = len(self.ranges[name]), self._row_bytes
        return np.frombuffer(content, np.uint8, offset=blob.size - shape[0] * shape[1]).reshape(shape)

    @cached_property
    def _local(self) -> Mapping[str, Blob]:
        """The files on this host. One in a store would be fetched and checked again for each lookup."""
        files = self.files or {}
        if not any(isinstance(each, StoredBlob) for each in files.values()):
            return files
        if "SPARK_LOCAL_DIRS" in os.environ and not worker_context.current().in_driver:
            listing = [(name, each.sha256) for name, each in files.items()]
            return on_this_host(files, hashlib.sha256(repr(listing).encode()).hexdigest())
        folder = LocalFolder()
        return {name: folder.copy(each) for name, each in files.items()}


def stored_rows(weight: torch.Tensor) -> StoredRows | None:
    """Return the rows that an empty weight stands for, or None if it holds its own."""
    return vars(weight).get(_ATTRIBUTE)


def forget_stored(weight: torch.Tensor) -> None:
    """Say that the weight now holds its own rows."""
    vars(weight).pop(_ATTRIBUTE, None)


# Saved models name this function, so it must keep its name and its module.
def rebuild_table(rows: StoredRows, requires_grad: bool) -> torch.nn.Parameter:
    """Make the empty weight that stands for a stored table. It has the table's type, and takes a device."""
    weight = torch.nn.Parameter(torch.empty(0, rows.shape[1], dtype=rows.dtype, device="cpu"), requires_grad)
    vars(weight)[_ATTRIBUTE] = rows
    return weight
