"""Writes one task's rows of one split as Parquet, holding about one row group in memory."""

from __future__ import annotations

import contextlib
import uuid
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from data_loaders.compat import WRITE_CHECKSUMS
from data_loaders.storage import files, urls
from horovod_spark_ext.staging.manifest import StagedFile
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

# Small, so that a reader's shuffle window draws on many row groups.
ROW_GROUP_BYTES = 4 << 20
ROW_GROUP_ROWS = 1 << 15


def parquet_writer(stream: IO[bytes], schema: pa.Schema) -> pq.ParquetWriter:
    """A writer with the settings of every file in the cache."""
    # Dictionaries and statistics cost more time than the rest of the write, and only help text.
    text = [field.name for field in schema if pa.types.is_string(field.type)]
    return pq.ParquetWriter(
        stream,
        schema,
        compression="snappy",
        use_dictionary=text,
        write_statistics=False,
        **WRITE_CHECKSUMS,
    )


class PartWriter:
    """One file. Its name is unique to this attempt, so retried and speculative tasks never collide."""

    def __init__(self, store: Store, folder: str, split: str, stem: str, schema: pa.Schema) -> None:
        self.schema = schema
        self._split = split
        self._name = f"{stem}-{uuid.uuid4().hex[:12]}.parquet"
        self.url = urls.join(folder, split, self._name)
        self._pending = schema.empty_table()
        self._pending_bytes = 0
        self._rows: list[int] = []
        self._bytes: list[int] = []
        self._stream: IO[bytes] = files.create(*access.locate(store, self.url))
        self._writer = parquet_writer(self._stream, schema)

    def write(self, table: pa.Table) -> None:
        self._pending = pa.concat_tables([self._pending, table])
        self._pending_bytes += table.nbytes
        row_bytes = max(self._pending_bytes / self._pending.num_rows, 1)
        rows = min(max(int(ROW_GROUP_BYTES / row_bytes), 1), ROW_GROUP_ROWS)
        while self._pending.num_rows >= rows:
            self._write_row_group(rows)

    def close(self) -> StagedFile:
        if self._pending.num_rows:
            self._write_row_group(self._pending.num_rows)
        self._writer.close()
        size = self._stream.tell()
        self._stream.close()
        return StagedFile(self._split, self._name, size, self._rows, self._bytes)

    def abandon(self) -> None:
        """Lets go of the file without raising. The caller deletes it."""
        for resource in (self._writer, self._stream):
            with contextlib.suppress(Exception):
                resource.close()

    def _write_row_group(self, rows: int) -> None:
        group, self._pending = self._pending.slice(0, rows), self._pending.slice(rows)
        self._writer.write_table(group, row_group_size=rows)
        self._rows.append(rows)
        self._bytes.append(group.nbytes)
        self._pending_bytes = max(self._pending_bytes - self._bytes[-1], 0)
