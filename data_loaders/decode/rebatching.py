"""Turns what a Petastorm-style reader yields into batches of one size, a column at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]]


def read_batches(reader: Any, batch_size: int, capacity: int, seed: Sequence[int]) -> Iterator[Batch]:
    """Yield the rest of `reader`'s rows, through a shuffling queue of `capacity` rows unless that is 0.

    Only the last batch may be short. A reader that already cuts batches of `batch_size` is the exception:
    without a queue, its batches are handed on one for one, uncopied.
    """
    batched = getattr(reader, "batched_output", True)
    if batched and capacity == 0 and getattr(reader, "batch_size", None) == batch_size:
        return map(as_columns, reader)
    chunks = _array_chunks(reader) if batched else _row_chunks(reader, batch_size)
    if capacity:
        chunks = shuffled(chunks, capacity, np.random.default_rng(seed))
    return _cut(chunks, batch_size)


def as_columns(item: Any) -> dict[str, Any]:
    return dict(item) if isinstance(item, Mapping) else item._asdict()


def row_count(batch: Mapping[str, Any]) -> int:
    return len(next(iter(batch.values()), ()))


def take(batch: Batch, rows: slice | NDArray[Any]) -> Batch:
    return {name: column[rows] for name, column in batch.items()}


def object_array(cells: Sequence[Any]) -> NDArray[Any]:
    """One element for each cell. `np.array` would look inside cells that are sequences."""
    return np.fromiter(cells, dtype=object, count=len(cells))


def stack_cells(cells: Sequence[Any]) -> NDArray[Any]:
    """A dense array if the cells are numbers or arrays of one shape, else an object array of them."""
    if all(isinstance(cell, (int, float, np.number, np.bool_, np.datetime64)) for cell in cells):
        return np.array(cells)
    if all(isinstance(cell, np.ndarray) for cell in cells) and len({cell.shape for cell in cells}) == 1:
        return np.stack(cells)
    return object_array(cells)


def concatenate(chunks: Sequence[Batch]) -> Batch:
    """Join batches. A column whose rows differ in shape becomes an object array of rows."""
    if len(chunks) == 1:
        return chunks[0]
    for chunk in chunks:
        if chunk.keys() != chunks[0].keys():
            raise ValueError(
                f"The reader gave the columns {list(chunks[0])} and then {list(chunk)}. "
                "A transformation must return the same columns every time."
            )
    joined = {}
    for name in chunks[0]:
        parts = [chunk[name] for chunk in chunks]
        if len({np.shape(part)[1:] for part in parts}) == 1:
            joined[name] = np.concatenate(parts)
        else:
            joined[name] = object_array([row for part in parts for row in part])
    return joined


def shuffled(chunks: Iterable[Batch], capacity: int, rng: np.random.Generator) -> Iterator[Batch]:
    """Mix rows across chunks, holding `capacity` rows and one chunk at most."""
    held: list[Batch] = []
    rows = 0
    for chunk in chunks:
        held.append(chunk)
        rows += row_count(chunk)
        if rows >= capacity:
            # Half stays behind to mix with later rows, so a row is copied only a few times.
            pool, order = concatenate(held), rng.permutation(rows)
            rows = capacity // 2
            held = [take(pool, order[:rows])] if rows else []
            chunk = take(pool, order[rows:])
            del pool
            yield chunk
    if rows:
        yield take(concatenate(held), rng.permutation(rows))


def _array_chunks(reader: Iterable[Any]) -> Iterator[Batch]:
    for item in reader:
        chunk = {name: np.asarray(column) for name, column in as_columns(item).items()}
        if row_count(chunk):
            yield chunk


def _row_chunks(reader: Iterable[Any], size: int) -> Iterator[Batch]:
    remaining = map(as_columns, reader)
    while rows := list(islice(remaining, size)):
        yield {name: stack_cells([_cell(row[name]) for row in rows]) for name in rows[0]}
        if len(rows) < size:
            return


def _cell(value: Any) -> Any:
    """Row transformations also return lists and tensors."""
    if isinstance(value, (np.ndarray, np.generic)):
        return value
    return np.asarray(value) if isinstance(value, (list, tuple)) or hasattr(value, "__array__") else value


def _cut(chunks: Iterable[Batch], size: int) -> Iterator[Batch]:
    parts: list[Batch] = []
    missing = size
    for chunk in chunks:
        start, rows = 0, row_count(chunk)
        while start < rows:
            stop = min(rows, start + missing)
            parts.append(take(chunk, slice(start, stop)))
            missing -= stop - start
            start = stop
            if not missing:
                yield restacked(concatenate(parts))
                parts, missing = [], size
    if parts:
        yield restacked(concatenate(parts))


def restacked(batch: Batch) -> Batch:
    """Rows of a ragged column may agree in shape within one batch, and always do in a batch of one."""
    return {
        name: stack_cells(list(column)) if column.dtype == object and column.ndim == 1 else column
        for name, column in batch.items()
    }
