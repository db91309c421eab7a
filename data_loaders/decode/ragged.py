"""A column whose rows differ in length, held as one array of items and the place where each row starts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from data_loaders.decode.arrow import Array
from data_loaders.stored_paths import public

# A boolean type that marks a padding mask. The loaders give other boolean columns to torch as uint8.
MASK = np.dtype(bool, metadata={"mask": True})


def is_mask(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.metadata == MASK.metadata


@public("data_loaders")
class Ragged(NDArrayOperatorsMixin):
    """Rows of different lengths, as NumPy arrays in a reader and as tensors in a PyTorch batch.

    `len` counts the rows. A number indexes one row, and a slice, a mask or an array of numbers several.
    NumPy's element-wise functions apply to the items. `nn.EmbeddingBag` takes it whole, as `bag(history)`,
    or in parts, as `bag(history.values, history.offsets)`.

    Attributes:
        values: The items of all rows, end to end. Its first axis counts items.
        offsets: Where each row starts in `values`, as int64. There is one for each row, and the first is 0.
    """

    def __init__(self, values: Any, offsets: Any) -> None:
        self.values, self.offsets = values, offsets

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> "Ragged":
        """Cut `values` into rows of these lengths."""
        return cls(values, lengths.cumsum(0) - lengths)

    @classmethod
    def from_rows(cls, rows: Sequence[Any] | Array) -> "Ragged":
        """Join arrays or lists, one for each row."""
        if isinstance(rows, np.ndarray) and rows.ndim > 1:
            values = rows.reshape(rows.shape[0] * rows.shape[1], *rows.shape[2:])
            return cls.from_lengths(values, np.full(len(rows), rows.shape[1], np.int64))
        # An empty list has no type, and would turn integers into floats.
        filled = list(filter(len, rows))
        typed = [row for row in rows[:1] if isinstance(row, np.ndarray)] or [np.empty(0, np.int64)]
        values = np.concatenate(filled or typed)
        values = values.astype(object) if values.dtype.kind in "SU" else values
        return cls.from_lengths(values, np.fromiter(map(len, rows), np.int64, len(rows)))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Join the rows of columns of NumPy arrays."""
        # A part without items may not know their type or shape.
        values = [part.values for part in parts if len(part.values)] or [parts[0].values]
        return cls.from_lengths(np.concatenate(values), np.concatenate([part.lengths for part in parts]))

    @property
    def lengths(self) -> Any:
        """The number of items in each row."""
        lengths = -self.offsets
        lengths[:-1] += self.offsets[1:]
        lengths[-1:] += len(self.values)
        return lengths

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The number of rows, None for their length, and then an item's shape."""
        return (len(self), None, *self.values.shape[1:])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + self.offsets.nbytes)

    def with_values(self, values: Any) -> "Ragged":
        """The same rows with other items, one in the place of each.

        Raises:
            ValueError: `values` has another number of items.
        """
        if len(values) != len(self.values):
            raise ValueError(f"The rows have {len(self.values):,} items, but got {len(values):,} values.")
        return Ragged(values, self.offsets)

    def padded(self, length: int | None = None) -> tuple[Any, Any]:
        """Return the rows padded with zeros, or empty text, and a mask that is true at each real item.

        Args:
            length: The padded length. By default it is that of the longest row, and at least 1.

        Raises:
            ValueError: A row is longer than `length`.
        """
        values, lengths = self.values, self.lengths
        longest = int(lengths.max()) if len(self) else 0
        # Few layers take an axis of length 0.
        length = max(longest, 1) if length is None else length
        if longest > length:
            raise ValueError(f"A row has {longest:,} items, and cannot be padded to {length:,}.")
        shape = (len(self), length, *values.shape[1:])
        if not isinstance(values, np.ndarray):
            rows = values.new_zeros(shape)
        elif values.dtype.kind == "O":
            rows = np.full(shape, b"" if values.size and isinstance(values.flat[0], bytes) else "", object)
        else:
            rows = np.zeros(shape, values.dtype)
        mask = self._like_offsets(np.arange(length)) < lengths[:, None]
        rows[mask] = values
        return rows, mask.view(MASK) if isinstance(mask, np.ndarray) else mask

    def tolist(self) -> list[Any]:
        """Return a list of items for each row."""
        return [row.tolist() for row in self]

    def copy(self) -> "Ragged":
        """Return the same rows in memory of their own."""
        return self.map_arrays(lambda each: each.copy() if isinstance(each, np.ndarray) else each.clone())

    def astype(self, dtype: Any, copy: bool = True) -> "Ragged":
        """Return NumPy rows with their items as `dtype`. `copy` is as in `ndarray.astype`."""
        return Ragged(self.values.astype(dtype, copy=copy), self.offsets)

    def to(self, *args: Any, **kwargs: Any) -> "Ragged":
        """Move or cast tensors, as `Tensor.to` does. The offsets keep their type."""
        values = self.values.to(*args, **kwargs)
        return Ragged(values, self.offsets.to(values.device, non_blocking=kwargs.get("non_blocking", False)))

    def pin_memory(self) -> "Ragged":
        """Return the tensors in pinned memory, as `Tensor.pin_memory` does."""
        return self.map_arrays(lambda each: each.pin_memory())

    def map_arrays(self, change: Callable[[Any], Any]) -> "Ragged":
        """Apply a function that keeps an array's shape to both `values` and `offsets`."""
        return Ragged(change(self.values), change(self.offsets))

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Any]:
        starts = self.offsets.tolist()
        return map(self.values.__getitem__, map(slice, starts, [*starts[1:], None]))

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, tuple):
            raise TypeError(
                "The rows of a Ragged differ in length, so it has only one axis to index. Use its values "
                "and offsets, or padded()."
            )
        if isinstance(rows, int | np.integer):
            row = range(len(self))[rows]
            return self[row : row + 1].values
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(len(self))
            first, last = (
                int(self.offsets[at]) if at < len(self) else len(self.values) for at in (start, stop)
            )
            return Ragged(self.values[first:last], self.offsets[start:stop] - first)
        return self.spans(self.offsets[rows], self.lengths[rows])

    def spans(self, starts: Any, lengths: Any) -> "Ragged":
        """Copy a row out of `values` for each start and length."""
        offsets = lengths.cumsum(0) - lengths
        shifts = starts - offsets
        shifts = (
            shifts.repeat(lengths) if isinstance(shifts, np.ndarray) else shifts.repeat_interleave(lengths)
        )
        return Ragged(self.values[shifts + self._like_offsets(np.arange(len(shifts)))], offsets)

    def _like_offsets(self, numbers: Array) -> Any:
        return numbers if isinstance(self.offsets, np.ndarray) else self.offsets.new_tensor(numbers)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """An object array of the rows, as a column of uneven arrays otherwise is."""
        return np.fromiter(self, object, len(self))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1:
            return NotImplemented
        if "out" in kwargs:
            kwargs["out"] = tuple(map(self._items_of, kwargs["out"]))
        return self.with_values(ufunc(*map(self._items_of, operands), **kwargs))

    def _items_of(self, operand: Any) -> Any:
        if isinstance(operand, Ragged) and np.array_equal(operand.lengths, self.lengths):
            return operand.values
        # An array with a value for each row would be paired with the items whenever their numbers agree.
        if isinstance(operand, Ragged) or np.ndim(operand) >= self.values.ndim:
            raise ValueError(
                "A Ragged can be combined with a number, or with a Ragged whose rows have the same lengths. "
                "For anything else, compute with its values and call with_values."
            )
        return operand

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", function)
        if name not in ("embedding", "embedding_bag") or not isinstance(ids := args[0], Ragged):
            raise TypeError(
                f"{name} takes tensors, and got a Ragged, whose rows differ in length. Use its values and "
                "offsets, or padded(), or name the column in pad_to."
            )
        if name == "embedding":
            return ids.with_values(function(ids.values, *args[1:], **kwargs))
        if isinstance(weights := kwargs.get("per_sample_weights"), Ragged):
            kwargs["per_sample_weights"] = weights.values
        return function(
            ids.values, *args[1:], **kwargs | {"offsets": ids.offsets, "include_last_offset": False}
        )

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, offsets={self.offsets!r})"
