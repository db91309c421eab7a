"""Reduces a LightningModule's metrics over all ranks: what it logs, and the outputs that it collects.

Logged values are reduced even if only some ranks logged them. Few metrics are a mean over ranks, so a hook
that computes one at the end of validation gets the outputs of all ranks.
"""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torchmetrics import Metric, MetricCollection

from horovod_spark_ext.lightning.packages import CallbackBase
from horovod_spark_ext.torch.inspection import counters_in, names_in, set_from, texts_in, uses_rank
from horovod_spark_ext.torch.resume import to_bytes
from horovod_spark_ext.training.torch_worker import Worker

_END_HOOKS = ("on_validation_epoch_end", "validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_STEPS = ("on_validation_batch_start", "validation_step", "on_validation_batch_end")
_COLLECTIVES = re.compile(r"all_?gather|gather_(all|object)|all_?reduce")
_BATCH_COUNTS = {"num_val_batches", "val_dataloaders", "num_training_batches", "train_dataloader"}

_Key = tuple[Any, ...]


@dataclass(frozen=True)
class _Entry:
    """One logged value, with what is needed to merge it with others. Checkpoints hold its fields by name."""

    names: tuple[str, ...]  # The names under which Lightning shows the value.
    how: str  # The reduction: "mean", "sum", "min" or "max".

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


class MetricReducer:
    """Accumulates this rank's logged values in three scopes: "step", "train" and "validation".

    Attributes:
        reduced: The values over all ranks, by the names that callbacks read.
    """

    def __init__(self, device: torch.device) -> None:
        self.reduced: dict[str, torch.Tensor] = {}
        self._device = device
        self._scopes: dict[str, Entries] = {"step": {}, "train": {}, "validation": {}}

    def record(self, scope: str, name: str, value: Any, rows: float, reduce_fx: Any, *, forked: bool) -> None:
        """Record one ``self.log`` value. Step values overwrite; epoch values accumulate.

        A ``forked`` value is logged for both the step and the epoch, so Lightning also shows it with a
        suffix.
        """
        how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        value = torch.as_tensor(value).detach()
        dtype = torch.float64 if value.dtype == torch.float64 else torch.get_default_dtype()
        total = value.double().reshape(()) * (rows if how == "mean" else 1)
        suffix = "_step" if scope == "step" else "_epoch"
        entry = _Entry((name, name + suffix) if forked else (name,), how, total, rows, dtype)
        entries = self._scopes[scope]
        entries[name] = entry if scope == "step" or name not in entries else entries[name].merged(entry)

    def forget(self, *names: str) -> None:
        """Drop reduced values, so that this rank's newer ones show until the next reduction."""
        for name in names:
            self.reduced.pop(name, None)

    def state_dict(self) -> dict[str, dict[str, dict[str, Any]]]:
        """Return the values that are not reduced yet, as plain data."""
        return {
            scope: {name: vars(each) for name, each in entries.items()}
            for scope, entries in self._scopes.items()
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> None:
        for scope, entries in state.items():
            self._scopes[scope] = {name: _Entry(**each) for name, each in entries.items()}

    def take(self, scopes: Iterable[str]) -> list[Entries]:
        """Remove and return this rank's entries in ``scopes``, to be sent to the other ranks."""
        taken = []
        for scope in scopes:
            entries, self._scopes[scope] = self._scopes[scope], {}
            taken.append({name: replace(each, total=float(each.total)) for name, each in entries.items()})
        return taken

    def reduce(self, shares: Sequence[Sequence[Entries]]) -> None:
        """Merge what each rank's ``take`` returned. All add in rank order, and get the same bits."""
        for scope in zip(*shares, strict=True):
            merged: Entries = {}
            for name, entry in (item for entries in scope for item in entries.items()):
                merged[name] = merged[name].merged(entry) if name in merged else entry
            for entry in merged.values():
                value = torch.tensor(entry.value, dtype=entry.dtype, device=self._device)
                self.reduced.update(dict.fromkeys(entry.names, value))


def rows_in(batch: Any) -> int:
    """Count the rows of a dict of columns, or of a tuple that starts with such a dict or with a tensor."""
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


class _Snapshot(NamedTuple):
    """The lengths of the lists and the values of the counters, at one point of a validation."""

    lengths: dict[_Key, int]
    counts: dict[_Key, Any]


def from_all_ranks(worker: Worker, value: Any) -> list[Any]:
    """Gather each rank's ``value`` in rank order, with device tensors moved to this rank's device."""
    if worker.collectives.size == 1:
        return [value]
    shares = worker.collectives.allgather_object((str(worker.device), to_bytes({"value": value})))
    here = str(worker.device)
    return [
        torch.load(io.BytesIO(data), map_location={there: here}, weights_only=False)["value"]
        for there, data in shares
    ]


def combines_ranks(owner: Any, hooks: Sequence[str], steps: Sequence[str]) -> bool:
    """Tell whether the user's code adds up the ranks' values itself, and so must get this rank's alone.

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
    """Tell whether the hook uses one rank's number of batches, from the Trainer or from a batch's index."""
    return bool(names_in(owner, hook) & (_BATCH_COUNTS | set_from("batch_idx", owner, *_STEPS)))


class ValidationOutputs(CallbackBase):
    """Merges the lists and counters that validation steps fill, before a hook logs from them.

    Such a hook is Lightning 2's form of ``validation_epoch_end``. Code that handles ranks itself keeps its
    own rank's values. In both cases the items of stand-in batches are removed, unless the hook would get no
    others.
    """

    is_internal = True

    def __init__(self, worker: Worker, on_filler: Callable[[], bool]) -> None:
        self._worker, self._on_filler = worker, on_filler
        self._owners: list[Any] = []
        self._names: set[str] = set()  # Every name that the hooks use.
        self._joined: set[str] = set()  # The names in the hooks that log and do not handle ranks.
        self._counters: set[str] = set()
        self._start: _Snapshot | None = None
        self._end: _Snapshot | None = None  # Taken at the first stand-in batch. Only stand-ins follow it.

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._start = self._end = None
        if not self._owners:
            self._owners = [module, *trainer.callbacks]
            self._names = {name for owner in self._owners for name in names_in(owner, *_END_HOOKS)}
            self._joined = self._logged_from()
            self._counters = {name for owner in self._owners for name in counters_in(owner, *_STEPS)}
            self._counters &= self._joined

    def on_validation_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._start = self._start or self._snapshot()
        if self._end is None and self._on_filler():
            self._end = self._snapshot()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        start = self._start or self._snapshot()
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
        counts = (self._end or self._snapshot()).counts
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
        """Find the named attributes, and the items of those that are dicts, by keys that all ranks share."""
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

    def _snapshot(self) -> _Snapshot:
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
        return _Snapshot(lengths, counts)
