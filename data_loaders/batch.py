"""The tuple that a reader yields."""

from functools import lru_cache
from operator import itemgetter
from typing import Any, ClassVar

from data_loaders.arrow_buffers import Array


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
