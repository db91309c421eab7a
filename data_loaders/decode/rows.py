"""Rows between the file and the batch: by column, in NumPy if decoded and else in Arrow."""

# MERGED The tuple that a reader yields.

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, as_arrow, objects

Rows = dict[str, Any]


def row_count(rows: Mapping[str, Any]) -> int:
    return len(next(iter(rows.values()), ()))


def take(rows: Rows, indices: Array) -> Rows:
    """A copy of the rows at `indices`."""
    return {
        name: values.take(indices, axis=0)
        if isinstance(values, np.ndarray)
        else values.take(as_arrow(indices))
        for name, values in rows.items()
    }


def between(rows: Rows, start: int, stop: int) -> Rows:
    return {name: values[start:stop] for name, values in rows.items()}


def join(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    for part in parts:
        if part.keys() != parts[0].keys():
            raise ValueError(
                f"The transformation returned the columns {list(parts[0])} for one batch and {list(part)} "
                "for another. Return the same columns every time."
            )
    return {name: _join_column([part[name] for part in parts]) for name in parts[0]}


def recut(blocks: Iterable[Rows], sizes: Iterable[int]) -> Iterator[Rows]:
    """The same rows in batches of the given sizes. A batch inside one block is a view of it."""
    source = iter(blocks)
    block: Rows = {}
    position = length = 0
    for size in sizes:
        parts = []
        while size:
            if position == length:
                block = next(source)
                position, length = 0, row_count(block)
                continue
            stop = min(position + size, length)
            parts.append(between(block, position, stop))
            size -= stop - position
            position = stop
        yield join(parts) if parts else {}


def _join_column(parts: list[Any]) -> Any:
    if not isinstance(parts[0], np.ndarray):
        return pa.concat_arrays(parts)
    if len({part.shape[1:] for part in parts}) > 1:
        return objects([row for part in parts for row in part])
    return np.concatenate(parts)


class Batch(tuple[Array, ...]):
    """Like a namedtuple of arrays, except that any text is a valid column name."""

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
