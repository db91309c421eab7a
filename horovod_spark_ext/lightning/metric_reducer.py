"""What a module logs, kept so that it can be reduced over all ranks, whichever of them logged it."""

# MERGED Gives a hook at an epoch's end what all ranks collected, since few metrics are a mean over ranks.

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection

from horovod_spark_ext.torch.inspection import counters_in, names_in, set_from, texts_in, uses_rank
from horovod_spark_ext.torch.resume import to_bytes
from horovod_spark_ext.torch.worker import Worker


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


if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object

_END_HOOKS = ("on_validation_epoch_end", "validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_STEPS = ("on_validation_batch_start", "validation_step", "on_validation_batch_end")
_COLLECTIVES = re.compile(r"all_?gather|gather_(all|object)|all_?reduce")
_BATCH_COUNTS = {"num_val_batches", "val_dataloaders", "num_training_batches", "train_dataloader"}

_Key = tuple[Any, ...]


class _Mark(NamedTuple):
    """The lengths of the lists and the values of the counters, at one point of a validation."""

    lengths: dict[_Key, int]
    counts: dict[_Key, Any]


def from_all_ranks(worker: Worker, value: Any) -> list[Any]:
    """Each rank's ``value``, in rank order. What was on a rank's device is on this rank's."""
    if worker.collectives.size == 1:
        return [value]
    shares = worker.collectives.allgather_object((str(worker.device), to_bytes({"value": value})))
    here = str(worker.device)
    return [
        torch.load(io.BytesIO(data), map_location={there: here}, weights_only=False)["value"]
        for there, data in shares
    ]


def combines_ranks(owner: Any, hooks: Sequence[str], steps: Sequence[str]) -> bool:
    """Whether the user's code adds up the ranks' values itself, and so must get this rank's alone.

    That is a collective call in the ``hooks`` or the ``steps``, or in the ``hooks`` a ``reduce_fx`` or an
    update of a torchmetrics object that no step feeds.
    """
    names, in_steps = names_in(owner, *hooks), names_in(owner, *steps)
    both = names | in_steps
    # On their own, the short names are more often functools.reduce and torch.gather.
    is_qualified = both & {"reduce", "gather"} and both & {"strategy", "distributed", "dist"}
    if is_qualified or any(map(_COLLECTIVES.search, both)):
        return True
    held = {**vars(owner), **dict(owner.named_children() if isinstance(owner, torch.nn.Module) else ())}
    unfed = names - in_steps - names_in(owner, "training_step")
    has_metric = any(isinstance(held.get(name), Metric | MetricCollection) for name in unfed)
    return "reduce_fx" in texts_in(owner, *hooks) or (has_metric and "update" in names)


def counts_own_batches(owner: Any, hook: str) -> bool:
    """Whether the hook has one rank's number of batches, from the Trainer or from a batch's index."""
    return bool(names_in(owner, hook) & (_BATCH_COUNTS | set_from("batch_idx", owner, *_STEPS)))


class ValidationOutputs(_Callback):
    """Joins the lists and adds up the counters that validation fills, where a hook at its end logs from them.

    That is Lightning 2's form of ``validation_epoch_end``. Code that knows of ranks keeps its own values.
    Either way, what a stand-in batch added to a list is taken out, unless it is all that the hook would get.
    """

    is_internal = True

    def __init__(self, worker: Worker, on_filler: Callable[[], bool]) -> None:
        self._worker, self._on_filler = worker, on_filler
        self._owners: list[Any] = []
        self._names: set[str] = set()  # All that the hooks use.
        self._joined: set[str] = set()
        self._counters: set[str] = set()
        self._start: _Mark | None = None
        self._end: _Mark | None = None  # Before the first stand-in batch. All after it are stand-ins too.

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._start = self._end = None
        if not self._owners:
            self._owners = [module, *trainer.callbacks]
            self._names = {name for owner in self._owners for name in names_in(owner, *_END_HOOKS)}
            self._joined = self._logged_from()
            self._counters = {name for owner in self._owners for name in counters_in(owner, *_STEPS)}
            self._counters &= self._joined

    def on_validation_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._start = self._start or self._mark()
        if self._end is None and self._on_filler():
            self._end = self._mark()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        start = self._start or self._mark()
        self._join_lists(start.lengths)
        if self._counters:
            self._add_counters(start.counts)

    def _join_lists(self, starts: dict[_Key, int]) -> None:
        lists = self._lists()
        if self._end is not None:
            for key, each in lists.items():
                end = self._end.lengths.get(key, 0)
                if key[1] in self._joined or end > starts.get(key, 0):
                    del each[end:]
        if not self._joined:
            return
        own = {key: each[starts.get(key, 0) :] for key, each in lists.items() if key[1] in self._joined}
        shares = from_all_ranks(self._worker, own)
        for key in dict.fromkeys(key for share in shares for key in share):
            items = [item for share in shares for item in share.get(key, ())]
            if key in lists:
                lists[key][starts.get(key, 0) :] = items
            else:
                self._put(key, items)

    def _add_counters(self, starts: dict[_Key, Any]) -> None:
        counts = (self._end or self._mark()).counts
        shares = from_all_ranks(self._worker, {key: counts[key] - starts.get(key, 0) for key in counts})
        for key in dict.fromkeys(key for share in shares for key in share):
            self._put(key, sum((share[key] for share in shares if key in share), starts.get(key, 0)))

    def _logged_from(self) -> set[str]:
        names: set[str] = set()
        for owner in self._owners:
            if combines_ranks(owner, _END_HOOKS, _STEPS):
                return set()
            for hook in _END_HOOKS:
                used = names_in(owner, hook)
                if used & {"log", "log_dict"} and not (
                    uses_rank(owner, hook) or counts_own_batches(owner, hook)
                ):
                    names |= used
        return names

    def _values(self, names: set[str]) -> dict[_Key, Any]:
        """Each such attribute, and each item of one that is a dict. Its key is the same on every rank."""
        found: dict[_Key, Any] = {}
        for number, owner in enumerate(self._owners):
            buffers = owner.named_buffers(recurse=False) if isinstance(owner, torch.nn.Module) else ()
            attributes = vars(owner) | dict(buffers)
            for name in sorted(names & attributes.keys()):
                found[number, name] = value = attributes[name]
                if isinstance(value, dict):
                    found |= {(number, name, key): each for key, each in value.items()}
        return found

    def _put(self, key: _Key, value: Any) -> None:
        owner, name = self._owners[key[0]], key[1]
        if len(key) == 2:
            setattr(owner, name, value)
        elif isinstance(holder := getattr(owner, name, None), dict | list):
            holder[key[2]] = value

    def _lists(self) -> dict[_Key, list[Any]]:
        return {key: each for key, each in self._values(self._names).items() if isinstance(each, list)}

    def _mark(self) -> _Mark:
        lengths = {key: len(each) for key, each in self._lists().items()}
        values = self._values(self._counters)
        # A list may hold a counter for each class. Items past its first length have been appended.
        for key, length in (self._start.lengths if self._start else lengths).items():
            if len(key) == 2 and isinstance(items := values.get(key), list):
                values |= {(*key, index): each for index, each in enumerate(items[:length])}
        counts = {
            key: each + 0  # A tensor is added to in place, so this takes a copy.
            for key, each in values.items()
            if isinstance(each, int | float | np.number | np.ndarray | torch.Tensor)
        }
        return _Mark(lengths, counts)
