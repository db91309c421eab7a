"""A table's values before training, which are the same however many workers share its rows."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from horovod_spark_ext.runtime.progress import beat
from horovod_spark_ext.torch.embeddings import internals

# Rows are drawn in blocks of about this many values, each from a generator of its own.
_BLOCK_VALUES = 1 << 16
_aten = torch.ops.aten
_ROW_BY_ROW = (
    *(_aten.detach, _aten.alias, _aten.clone, _aten._to_copy),  # noqa: SLF001
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like, _aten.fill_, _aten.zero_),
)
UNPREPARED = (
    "Until its network is prepared, a sharded table can only be initialised: with nn.init.normal_, uniform_, "
    "xavier_uniform_ and the like, by arithmetic in place with numbers, or by copying values into its rows. "
    "To compute with it, pass the network to ctx.prepare, and call the layer."
)

_builder: ContextVar[tuple[int, int] | None] = ContextVar("builder", default=None)


def rows_of(count: int, rank: int, size: int) -> range:
    """Return the rows that a rank holds, which are those of ``torch.chunk`` and so of a DTensor."""
    each = -(-count // size)
    return range(min(rank * each, count), min((rank + 1) * each, count))


@contextmanager
def building(rank: int, size: int) -> Iterator[None]:
    """Have the tables that this thread builds hold only the rows of this rank."""
    token = _builder.set((rank, size))
    try:
        yield
    finally:
        _builder.reset(token)


def empty_table(count: int, width: int, device: Any = None, dtype: Any = None) -> torch.Tensor:
    """Allocate a table: all of it, or while a worker is ``building``, that worker's rows."""
    if (builder := _builder.get()) is None:
        return torch.empty(count, width, device=device, dtype=dtype)
    held = rows_of(count, *builder)
    return PartialTable(torch.empty(len(held), width, device=device, dtype=dtype), held, (count, width))


@torch.no_grad()
def fill_random(rows: torch.Tensor, held: range, *, is_normal: bool) -> torch.Tensor:
    """Fill the ``held`` rows with standard normal or uniform values that follow from the seed and the row.

    It takes one number from torch's generator, so the layers that are built next are alike on any workers.
    """
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    step = max(1, _BLOCK_VALUES // max(1, rows.shape[1]))
    for start in range(held.start - held.start % step, held.stop, step) if not rows.is_meta else ():
        generator = np.random.default_rng([seed, start])
        draw = generator.standard_normal if is_normal else generator.random
        first, stop = max(start, held.start), min(start + step, held.stop)
        block = torch.from_numpy(draw((stop - start, rows.shape[1]), np.float32))
        rows[first - held.start : stop - held.start] = block[first - start :]
        beat()
    return rows


class PartialTable(torch.Tensor):
    """A table's weight while a worker builds its network. It has the whole shape, and the ``held`` ``rows``.

    So the usual ways to initialise an embedding work, and each worker gets its rows of the same table. On a
    plain shard, or on a DTensor on a CPU, ``normal_`` would give every worker the same values.
    """

    rows: torch.Tensor
    held: range
    successor: torch.Tensor | None = None  # The weight that took the rows when the table was sharded.

    @staticmethod
    def __new__(cls: type[Any], rows: torch.Tensor, held: range, shape: Sequence[int]) -> PartialTable:
        table: PartialTable = internals.wrapper_tensor(cls, shape, rows)
        table.rows, table.held = rows, held
        return table

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PartialTable(shape={tuple(self.shape)}, held={self.held})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.successor is None:
            raise RuntimeError(UNPREPARED)
        return operator.getitem, ([self.successor], 0)  # A network may still list this weight.

    @property
    def data(self) -> Any:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # torch would take the values into the wrapper, where nothing reads them.
        if values.shape != self.shape or getattr(values, "held", self.held) != self.held:
            raise ValueError(f"A table of {list(self.shape)} cannot take data of {list(values.shape)}.")
        if isinstance(values, PartialTable):
            rows = values.rows
        else:
            rows = values.detach()[self.held.start : self.held.stop].clone()
        descriptor: Any = torch.Tensor.data
        descriptor.__set__(self, PartialTable(rows, self.held, self.shape))
        self.rows = rows.contiguous()

    # With these two, `Module.to` replaces the rows too.
    def __tensor_flatten__(self) -> tuple[list[str], range]:
        return ["rows"], self.held

    @staticmethod
    def __tensor_unflatten__(inner: Any, held: range, shape: Sequence[int], stride: Any) -> PartialTable:
        return PartialTable(inner["rows"], held, shape)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (table, *others), kwargs, kind = args, kwargs or {}, func.overloadpacket
        if not isinstance(table, cls) or kwargs.get("generator") is not None:
            raise RuntimeError(f"A table got {func}, or a generator in place of the seed. {UNPREPARED}")
        rows, held = table.rows, table.held
        if kind in (_aten.normal_, _aten.uniform_):
            first, second = others + [0.0, 1.0][len(others) :]
            scale = second if kind is _aten.normal_ else second - first
            fill_random(rows, held, is_normal=kind is _aten.normal_).mul_(scale).add_(first)
        elif kind is _aten.copy_ and isinstance(others[0], cls):
            if (others[0].held, others[0].shape) != (held, table.shape):
                raise RuntimeError(f"A table cannot take rows that other workers hold. {UNPREPARED}")
            rows.copy_(others[0].rows)
        elif kind is _aten.copy_:
            whole = others[0].expand(table.shape)
            rows.copy_((whole if table.ndim == 2 else whole[None])[held.start : held.stop])
        elif kind in (_aten.select, _aten.slice) and table.ndim == 2 and others[:1] == [0]:
            return table.picked(others[1] if kind is _aten.select else slice(*others[1:]))
        elif (kind in _ROW_BY_ROW or torch.Tag.pointwise in func.tags) and not any(map(_has_axes, others)):
            if (result := func(rows, *others, **kwargs)) is not rows:
                return cls(result, held, table.shape)
        else:
            raise RuntimeError(f"A table got {func}. {UNPREPARED}")
        return table

    def picked(self, index: int | slice) -> PartialTable:
        """Return a view of one row, or of a run of rows."""
        picked = range(len(self))[index]
        run = picked if isinstance(picked, range) else range(picked, picked + 1)
        if run.step != 1:
            raise RuntimeError(f"A table got a slice with a step. {UNPREPARED}")
        first, stop = max(run.start, self.held.start), min(run.stop, self.held.stop)
        if first >= stop:
            rows, held = self.rows[:0], range(0)
        else:
            rows = self.rows[first - self.held.start : stop - self.held.start]
            held = range(first - run.start, stop - run.start)
        return PartialTable(rows, held, (len(run), self.shape[1]) if run is picked else self.shape[1:])


def _has_axes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and bool(value.ndim)
