"""Packs one rank's bytes into a checkpoint's parts, which wait on the local disk while they are written.

Training may then change the tensors at once, and no second copy of them is in memory.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial

from horovod_spark_ext.runs import parts, uploads
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.progress import beat

# What is left for other programs, and for the other workers on this host.
_SPARE_DISK_BYTES = 1 << 30


class Spool:
    """One rank's new parts of checkpoint ``number``. ``indices`` yields a new number for each part.

    Attributes:
        sizes: Those of the parts that have been ended, by stem.
    """

    def __init__(self, run: Run, number: int, rank: int, indices: Iterator[int]) -> None:
        self._run, self._indices = run, indices
        self._name = partial(parts.stem_of, run.attempt, number, rank)
        # It has no name, so a killed worker leaves nothing behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[str, int] = {}
        self._group: tuple[object, bool] | None = None
        self._stem, self._size = "", 0
        self._pieces: list[memoryview] = []
        self.sizes: dict[str, int] = {}

    def add(self, data: memoryview, group: object, *, is_frozen: bool = False) -> tuple[str, int]:
        """Append bytes, which must not change before ``send``, and return their part's stem and offset.

        A part holds only one ``group``, so that each can be read, and kept, without the others.
        """
        if self._group != (group, is_frozen) or self._size + data.nbytes > parts.PART_BYTES:
            self._end_part()
            self._group, self._stem = (group, is_frozen), self._name(next(self._indices), is_frozen=is_frozen)
        offset, self._size = self._size, self._size + data.nbytes
        self._pieces.append(data)
        return self._stem, offset

    def send(self) -> None:
        """End the last part, and write all of them beside training."""
        self._end_part()
        self._file.flush()
        uploads.submit(self._write_all, is_long=True)

    def _end_part(self) -> None:
        if not self._pieces:
            return
        if shutil.disk_usage(tempfile.gettempdir()).free > self._size + _SPARE_DISK_BYTES:
            self._offsets[self._stem] = self._file.tell()
            self._file.writelines(self._pieces)
        else:  # With no room to wait in, training waits for the store.
            self._run.write_parts([(self._stem, b"".join(self._pieces))])
        self.sizes[self._stem] = self._size
        self._pieces, self._size, self._group = [], 0, None
        beat()

    def _write_all(self) -> None:
        with self._file:
            if self._offsets:
                self._run.write_parts(
                    (stem, os.pread(self._file.fileno(), self.sizes[stem], offset))
                    for stem, offset in self._offsets.items()
                )
