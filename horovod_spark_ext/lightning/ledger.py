"""What a module logs, kept so that it can be reduced over all ranks, whichever of them logged it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch


@dataclass(frozen=True)
class _Entry:
    names: tuple[str, ...]  # Under which Lightning shows the value.
    how: str
    total: Any
    rows: float
    dtype: torch.dtype

    def merged(self, other: _Entry) -> _Entry:
        pair = self.total, other.total
        total = {"min": min, "max": max}.get(self.how, sum)(pair)
        return replace(self, total=total, rows=self.rows + other.rows)

    @property
    def value(self) -> float:
        return float(self.total / self.rows if self.how == "mean" else self.total)


Entries = dict[str, _Entry]


class Ledger:
    """``reduced`` holds the values over all ranks, by the names that callbacks read."""

    def __init__(self, device: torch.device) -> None:
        self.reduced: dict[str, torch.Tensor] = {}
        self._device = device
        self._books: dict[str, Entries] = {"step": {}, "train": {}, "validation": {}}

    def add(self, book: str, name: str, value: Any, rows: float, reduce_fx: Any, *, forked: bool) -> None:
        """Enter a value. A step's replaces the one before it, and an epoch's adds to it."""
        how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        value = torch.as_tensor(value).detach()
        dtype = torch.float64 if value.dtype == torch.float64 else torch.get_default_dtype()
        total = value.double().reshape(()) * (rows if how == "mean" else 1)
        suffix = "_step" if book == "step" else "_epoch"
        entry = _Entry((name, name + suffix) if forked else (name,), how, total, rows, dtype)
        entries = self._books[book]
        entries[name] = entry if book == "step" or name not in entries else entries[name].merged(entry)

    def forget(self, *names: str) -> None:
        """Let this rank's newer value show, until the next reduction."""
        for name in names:
            self.reduced.pop(name, None)

    def books(self) -> dict[str, dict[str, dict[str, Any]]]:
        """What is not reduced yet, as plain data."""
        return {
            book: {name: vars(each) for name, each in entries.items()}
            for book, entries in self._books.items()
        }

    def load_books(self, books: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> None:
        for book, entries in books.items():
            self._books[book] = {name: _Entry(**each) for name, each in entries.items()}

    def take(self, books: Iterable[str]) -> list[Entries]:
        """This rank's share of the books, which start afresh."""
        taken = []
        for book in books:
            entries, self._books[book] = self._books[book], {}
            taken.append({name: replace(each, total=float(each.total)) for name, each in entries.items()})
        return taken

    def settle(self, shares: Sequence[Sequence[Entries]]) -> None:
        """Reduce what each rank took. Every rank adds in the same order, and so gets the same bits."""
        for book in zip(*shares, strict=True):
            merged: Entries = {}
            for name, entry in (item for entries in book for item in entries.items()):
                merged[name] = merged[name].merged(entry) if name in merged else entry
            for entry in merged.values():
                value = torch.tensor(entry.value, dtype=entry.dtype, device=self._device)
                self.reduced.update(dict.fromkeys(entry.names, value))


def rows_in(batch: Any) -> int:
    """The rows of a dict of columns, or of a tuple that starts with one or with a tensor."""
    while isinstance(batch, list | tuple) and batch:
        batch = batch[0]
    if isinstance(batch, Mapping) and batch:
        batch = next(iter(batch.values()))
        return rows_in(batch) if isinstance(batch, Mapping | tuple) else _length(batch)
    return _length(batch)


def _length(column: Any) -> int:
    try:
        return len(column)
    except TypeError:
        return 1


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
