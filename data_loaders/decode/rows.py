"""Rows held by column, and the ways to cut, join and shuffle them.

A column is a NumPy array, a `Ragged` or a `Struct` once it is decoded, and an Arrow array before that. Inside
a reader, one `Selection` stands for all columns of fixed width. Our readers and the loaders, which take any
Petastorm-style reader, share these functions.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, as_arrow, objects
from data_loaders.decode.ragged import MASK, Ragged, is_mask
from data_loaders.decode.selection import Selection
from data_loaders.decode.sequences import narrowed, widened
from data_loaders.decode.structs import Struct, length_of

Rows = dict[str, Any]


def row_count(rows: Mapping[str, Any]) -> int:
    return length_of(next(iter(rows.values()), ()))


def take(rows: Rows, indices: Array) -> Rows:
    """A copy of the rows at `indices`."""
    return {name: _take_column(values, indices) for name, values in rows.items()}


def _take_column(values: Any, indices: Array) -> Any:
    if isinstance(values, pa.Array):
        return values.take(as_arrow(indices))
    return values[indices] if isinstance(values, Ragged | Struct | Selection) else np.take(values, indices, 0)


def between(rows: Rows, start: int, stop: int) -> Rows:
    """A view of the rows from `start` to `stop`."""
    return {name: values[start:stop] for name, values in rows.items()}


def join(parts: Sequence[Rows]) -> Rows:
    """The parts end to end. A column with a mask is padded; another uneven one becomes an object array."""
    if len(parts) <= 1:
        return parts[0] if parts else {}
    for part in parts:
        if part.keys() != parts[0].keys():
            raise ValueError(
                f"The reader got the columns {list(parts[0])} for one batch and {list(part)} for another. "
                "A transformation must return the same columns every time."
            )
    parts = widened(parts)
    return {name: _join_column([part[name] for part in parts]) for name in parts[0]}


def _join_column(parts: list[Any]) -> Any:
    if isinstance(parts[0], pa.Array):
        return pa.concat_arrays(parts)
    if isinstance(parts[0], Selection):
        return Selection.concatenate(parts)
    if isinstance(parts[0], Struct):
        return Struct(join(parts))
    if any(isinstance(part, Ragged) for part in parts):
        return Ragged.concatenate(
            [each if isinstance(each, Ragged) else Ragged.from_rows(each) for each in parts]
        )
    if len({np.shape(part)[1:] for part in parts}) > 1:
        return objects([row for part in parts for row in part])
    return np.concatenate(parts).view(MASK) if all(map(is_mask, parts)) else np.concatenate(parts)


def recut(blocks: Iterable[Rows], sizes: Iterable[int]) -> Iterator[Rows]:
    """The same rows in batches of the given sizes, until either runs out. The last batch may be short.

    A batch that lies inside one block is a view of it.
    """
    source = iter(blocks)
    block: Rows | None = {}
    position = length = 0
    for size in sizes:
        parts = []
        while size and block is not None:
            if position == length:
                block = next(source, None)
                position, length = 0, row_count(block or {})
                continue
            stop = min(position + size, length)
            parts.append(between(block, position, stop))
            size -= stop - position
            position = stop
        if block is None and not parts:
            return
        yield join(parts)


def _shuffled(chunks: Iterable[Rows], capacity: int, rng: np.random.Generator) -> Iterator[Rows]:
    """Mix rows across chunks, holding `capacity` rows and one chunk at most."""
    held: list[Rows] = []
    rows = 0
    for chunk in chunks:
        held.append(chunk)
        rows += row_count(chunk)
        if rows >= capacity:
            # Half stays behind to mix with later rows, so a row is copied only a few times.
            pool, order = join(held), rng.permutation(rows)
            rows = capacity // 2
            held = [take(pool, order[:rows])] if rows else []
            chunk = take(pool, order[rows:])
            del pool
            yield chunk
    if rows:
        yield take(join(held), rng.permutation(rows))


def stack_cells(cells: Sequence[Any]) -> Array:
    """A dense array if the cells are numbers or arrays of one shape, else an object array of them."""
    if all(isinstance(cell, (int, float, np.number, np.bool_, np.datetime64)) for cell in cells):
        return np.array(cells)
    if all(isinstance(cell, np.ndarray) for cell in cells) and len({cell.shape for cell in cells}) == 1:
        return np.stack(cells)
    return objects(cells)


def restacked(batch: Rows) -> Rows:
    """Make each ragged column dense if its rows have one shape within this batch, as a single row does."""
    return {
        name: stack_cells(list(column)) if column.dtype == object and column.ndim == 1 else column
        for name, column in batch.items()
    }


def read_batches(reader: Any, batch_size: int, capacity: int, seed: Sequence[int]) -> Iterator[Rows]:
    """Yield the rest of `reader`'s rows, through a shuffling queue of `capacity` rows unless that is 0.

    Only the last batch may be short. A reader that already cuts batches of `batch_size` is the exception:
    without a queue, its batches are handed on one for one, uncopied. So are the empty shares of a global
    batch, which could never fill one.
    """
    share = getattr(reader, "share_rows", None)
    batched = getattr(reader, "batched_output", True)
    if share == 0 or (
        batched and capacity == 0 and batch_size in (getattr(reader, "batch_size", None), share)
    ):
        return map(as_columns, reader)
    chunks = _array_chunks(reader) if batched else _row_chunks(reader, batch_size)
    if capacity:
        chunks = _shuffled(chunks, capacity, np.random.default_rng(seed))
    longest = longest_columns(reader)
    return (narrowed(restacked(batch), longest) for batch in recut(chunks, repeat(batch_size)))


def longest_columns(reader: Any) -> Sequence[str]:
    """The columns that a reader pads to each batch's longest row. Only our own readers have any."""
    return getattr(reader, "longest_columns", ())


def as_columns(item: Any) -> Rows:
    """What a reader yields, a namedtuple or a mapping, as a dict."""
    return dict(item) if isinstance(item, Mapping) else item._asdict()


def _array_chunks(reader: Iterable[Any]) -> Iterator[Rows]:
    for item in reader:
        chunk = {
            name: column if isinstance(column, Ragged | Struct) else np.asarray(column)
            for name, column in as_columns(item).items()
        }
        if row_count(chunk):
            yield chunk


def _row_chunks(reader: Iterable[Any], size: int) -> Iterator[Rows]:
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


class Batch(tuple[Array, ...]):
    """What our readers yield: a namedtuple of arrays, except that any text is a valid column name."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *arrays: Array) -> "Batch":
        return super().__new__(cls, arrays)

    def _asdict(self) -> dict[str, Array]:
        return dict(zip(self._fields, self, strict=True))

    def __getattr__(self, name: str) -> Array:
        if name not in self._fields:
            raise AttributeError(f"The batch has no column {name!r}. Its columns are {list(self._fields)}.")
        return self[self._fields.index(name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return make_batch, (self._asdict(),)

    def __repr__(self) -> str:
        return f"Batch({self._asdict()})"


def make_batch(arrays: dict[str, Array]) -> Batch:
    return _batch_type(tuple(arrays))(*arrays.values())


@lru_cache(maxsize=128)
def _batch_type(names: tuple[str, ...]) -> type[Batch]:
    # Columns win over the methods of tuple, as in a namedtuple.
    getters: dict[str, Any] = {
        name: property(itemgetter(i)) for i, name in enumerate(names) if name in {"count", "index"}
    }
    return type("Batch", (Batch,), {"__slots__": (), "_fields": names, **getters})
