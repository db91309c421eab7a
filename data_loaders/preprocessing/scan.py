"""Summarises a dataset's rows, in pieces that threads or Spark's tasks can take."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, as_arrow
from data_loaders.decode.columns import Column, writable
from data_loaders.decode.rows import row_count
from data_loaders.parquet.dataset import Dataset, decode, read_chunks
from data_loaders.parquet.row_groups import Footers
from data_loaders.preprocessing.statistics import Summary, merged

Transform = Callable[[dict[str, Any]], Mapping[str, Any]]

_THREADS = 2
_CHUNK_ROWS = 1 << 16


@dataclass(frozen=True)
class Scan:
    """One reading of the datasets, by "train" and "val", in `pieces` parts.

    Attributes:
        empty: The summary that each piece starts from.
        transform: Makes the wanted columns out of a decoded batch. Without it only they are read.
    """

    datasets: Mapping[str, Dataset]
    empty: Summary
    transform: Transform | None = None
    pieces: int = _THREADS

    @property
    def values(self) -> int:
        """About how many values are read."""
        return sum(
            each.num_rows * (each.row_bytes // 4 if self.transform else len(self.empty.wanted.columns(split)))
            for split, each in self.datasets.items()
        )

    def summarise(self, piece: int) -> Summary:
        summary = copy.deepcopy(self.empty)
        for split, dataset in self.datasets.items():
            if names := summary.wanted.columns(split):
                groups = np.array_split(np.flatnonzero(dataset.group_rows), self.pieces)[piece]
                for columns in self._read(dataset, names, groups.tolist()):
                    summary.add(split, columns)
        return summary

    def _read(self, dataset: Dataset, names: list[str], groups: Iterable[int]) -> Iterator[dict[str, Any]]:
        footers: Footers = {}
        columns = dataset.columns
        is_narrow = self.transform is None and not any(columns[name].shape for name in names)
        read, rows = None if self.transform else names, _CHUNK_ROWS if is_narrow else None
        for group in groups:
            for chunk in read_chunks(dataset, group, read, footers, rows):
                if self.transform is None:
                    yield {name: _as_read(columns[name], chunk[name]) for name in names}
                    continue
                batch = {name: writable(decode(columns[name], chunk[name], True)) for name in columns}
                if row_count(made := dict(self.transform(batch))):
                    yield {name: _made(name, made) for name in names}


def in_this_process(scan: Scan) -> Summary:
    """Summarise every piece on threads, and merge the results."""
    with ThreadPoolExecutor(_THREADS) as pool:
        return merged(scan.empty.wanted, pool.map(replace(scan, pieces=_THREADS).summarise, range(_THREADS)))


def _as_read(column: Column, cells: pa.Array) -> pa.Array:
    """The stored cells, unless a fill, padding, a hash or a codec gives a batch other values."""
    if column.encoded or column.shape or column.hash_size:
        return _flat(decode(column, cells, lenient=True))
    # A fill must not change the type, since other chunks keep the stored one.
    return cells if isinstance(column.on_null, str) else decode(replace(column, undecoded=True), cells)


def _made(name: str, batch: Mapping[str, Any]) -> pa.Array:
    if name not in batch:
        raise ValueError(f"The transformed rows have no column {name!r}, only {list(batch)}. Return it too.")
    return _flat(batch[name])


def _flat(values: Any) -> pa.Array:
    items: Array = values if isinstance(values, np.ndarray) else values.values
    if items.dtype.kind == "O" and items.size and isinstance(items.flat[0], np.ndarray):
        return _flat(np.concatenate([row.reshape(-1) for row in items.flat]))
    if items.dtype.kind == "O":
        return pa.array(items.reshape(-1).tolist())
    return as_arrow(items.reshape(-1))
