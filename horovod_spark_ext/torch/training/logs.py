"""Adds up what a loop logs in an epoch: means of numbers, and the states of torchmetrics objects.

Ranks may log different names, so nothing is sent until all of them reduce together.
"""

from __future__ import annotations

import copy
import numbers
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX
from horovod_spark_ext.training.torch_worker import to_device

_CPU = torch.device("cpu")

_State = list[dict[str, Any]]  # The state of each of `metrics_in` an object.


def metrics_in(value: Any) -> list[Any]:
    """List the torchmetrics objects in a module, itself included. A collection counts as its members."""
    layers = value.modules() if isinstance(value, nn.Module) else ()
    return [each for each in layers if hasattr(type(each), "update_called")]


@torch.no_grad()
def _copied_state(metric: Any) -> dict[str, Any]:
    """Copy a metric's state. A list that would be joined anyway is joined now.

    It has a tensor for each batch, and copying and sending those one by one can take as long as the epoch.
    """
    reductions = internals.state_reductions(metric)

    def copied(value: Any, reduction: Any) -> Any:
        is_joined = getattr(reduction, "__name__", None) == "dim_zero_cat" and isinstance(value, list)
        return [reduction(value)] if is_joined and value else copy.deepcopy(value)

    return {name: copied(value, reductions[name]) for name, value in metric.metric_state.items()}


def add_metric_state(metric: Any, state: Mapping[str, Any]) -> None:
    """Merge another rank's state into a torchmetrics object, as its own reduction over ranks would."""
    for name, reduction in internals.state_reductions(metric).items():
        own, other = getattr(metric, name), state[name]
        if isinstance(own, list):
            setattr(metric, name, [*own, *other])
        elif reduction is not None and own.shape == other.shape:
            setattr(metric, name, reduction(torch.stack([own, other])))


def one_number(name: str, value: Any) -> Any:
    """Return a float, or a float64 tensor on its device. Raises ``TypeError`` for anything else."""
    if hasattr(value, "full_tensor"):  # A DTensor. Gathering it would need all ranks, and one may log alone.
        if not all(each.is_replicate() for each in value.placements):
            raise TypeError(f"{name} is only this rank's part of a value. Call full_tensor() on every rank.")
        value = value.to_local()
    if torch.is_tensor(value) and value.numel() == 1:
        return value.detach().double().reshape(())
    if isinstance(value, numbers.Real) or (isinstance(value, np.ndarray | np.bool_) and value.size == 1):
        return float(np.asarray(value).item())
    got = f"the shape {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
    raise TypeError(f"{name} must be one number, but got {got}. Take the mean over the batch first.")


class Tally(ABC):
    """Values that add themselves up, such as a loss of several terms. All ranks log it before its batches."""

    @abstractmethod
    def finish(self, collectives: Collectives) -> dict[str, float]:
        """Return the values over all ranks, by name, and start afresh."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count what another rank's ``state_dict`` has too."""

    @abstractmethod
    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Put a checkpoint's values of the metrics that go with this tally under their present names."""


@dataclass
class _Metric:
    """A logged torchmetrics object.

    Attributes:
        live: The user's object. None after a restart, until it is logged again.
        last_seen: Its state when a loop over batches last ended, in case the user has reset it since.
        restored: Its states from before restarts in this epoch.
    """

    live: Any = None
    last_seen: _State | None = None
    restored: list[_State] = field(default_factory=list)

    def note_state(self) -> None:
        parts = metrics_in(self.live)
        if any(map(internals.is_updated, parts)):
            self.last_seen = [_copied_state(each) for each in parts]

    def states(self) -> list[_State]:
        self.note_state()
        return [*self.restored, *filter(None, [self.last_seen])]

    def restore(self, states: Sequence[_State]) -> None:
        """Take a checkpoint's states. A known object goes on from the last, so its sums round as before."""
        self.restored = list(states)
        if self.restored and (parts := metrics_in(self.live)):
            for part, state in zip(parts, self.restored.pop(), strict=False):
                for name, value in to_device(state, part.device).items():
                    setattr(part, name, value)
            self.last_seen = [_copied_state(each) for each in parts]


class Logs:
    """One rank's logged values of the current epoch.

    Attributes:
        tracked: The ids of the torchmetrics objects whose state a checkpoint keeps elsewhere.
    """

    def __init__(self, collectives: Collectives) -> None:
        self._collectives = collectives
        self.tracked: Collection[int] = ()
        self._sums: dict[str, tuple[Any, Any]] = {}  # The total and the count.
        self._metrics: dict[str, _Metric] = {}
        self._tallies: dict[str, Tally] = {}
        self._phases: dict[str, str] = {}
        self._final: dict[str, float] = {}  # Over all ranks, from tallies and from earlier validations.

    def add(self, name: str, value: Any, count: Any, phase: str | None) -> None:
        """Record a mean over ``count``, a torchmetrics object or a tally. Outside a batch no ``phase``."""
        if isinstance(value, Tally):
            self._tallies[name] = value
            return
        if name == "epoch":
            raise ValueError("ctx.log cannot take the name 'epoch', which each epoch's metrics have already.")
        if phase is not None and self._phases.setdefault(name, phase) != phase:
            raise ValueError(
                f"{name!r} is logged both in training and in validation, which would give one mean of both. "
                f"Log the validation value as {VALIDATION_PREFIX + name!r}."
            )
        is_metric = bool(metrics_in(value))
        if name in (self._sums if is_metric else self._metrics):
            raise ValueError(f"{name!r} is logged both as a number and as a torchmetrics object.")
        if is_metric:
            self._add_metric(name, value, is_final=phase is None)
            return
        weighted = one_number(f"The value {name!r} of ctx.log", value) * count
        # A mean over nothing is NaN, and must add nothing.
        if torch.is_tensor(count):
            weighted = weighted.masked_fill(count.to(weighted.device) == 0, 0)
        elif not count:
            return
        total, counted = self._sums.get(name, (0, 0))
        self._sums[name] = total + weighted, counted + count

    def _add_metric(self, name: str, metric: Any, *, is_final: bool) -> None:
        entry = self._metrics.setdefault(name, _Metric())
        if entry.live is not metric:
            if entry.live is not None and entry.states():
                raise ValueError(
                    f"{name!r} is logged with two torchmetrics objects. Build one before the loop over the "
                    "batches, and update that one."
                )
            for other in (other for other, each in self._metrics.items() if each.live is metric):
                raise ValueError(
                    f"One torchmetrics object is logged as {other!r} and as {name!r}, so both would have the "
                    "rows of both. Give each name an object of its own."
                )
            entry.live = metric
        if is_final:
            entry.note_state()

    def has(self, name: str) -> bool:
        return name in self._metrics or name in self._sums

    def is_tracked(self, metric: Any) -> bool:
        return any(id(each) in self.tracked for each in metrics_in(metric))

    def end_loop(self) -> None:
        """Note that a loop over batches has ended."""
        for entry in self._metrics.values():
            entry.note_state()

    def end_validation(self, phase: str) -> None:
        """Fix a validation's values, so that the next one replaces them. All ranks must call this.

        A mean over several validations would describe none of the weights that the epoch has had.
        """
        names = {
            name
            for name in (*self._sums, *self._metrics)
            if name.startswith(VALIDATION_PREFIX) or self._phases.get(name) == phase
        }
        self._final = self.reduce(names)
        self._sums = {name: each for name, each in self._sums.items() if name not in names}
        for name in names & self._metrics.keys():
            if (live := self._metrics[name].live) is not None:
                live.reset()
            self._metrics[name] = _Metric(live)

    def reduce(self, names: Collection[str] | None = None) -> dict[str, float]:
        """Return the values so far over all ranks, all of which must call this. It may add up fewer names."""
        for name in list(self._tallies):
            self._final |= self._tallies.pop(name).finish(self._collectives)
        names = {*self._sums, *self._metrics} if names is None else names
        own = (
            {name: tuple(map(float, each)) for name, each in self._sums.items() if name in names},
            {name: to_device(each.states(), _CPU) for name, each in self._metrics.items() if name in names},
            [name for name, each in self._metrics.items() if each.live is not None],
        )
        sums, states, held = zip(*self._collectives.allgather_object(own), strict=True)
        values = dict(self._final)
        for name in dict.fromkeys(name for each in sums for name in each):
            totals, counts = zip(*(each[name] for each in sums if name in each), strict=True)
            if sum(counts):
                values[name] = sum(totals) / sum(counts)
        if any(held):
            # The first rank that has an object computes it, so the object itself need not travel.
            rank = self._collectives.rank
            computed: dict[str, float] = {}
            for name in (name for name in held[rank] if not any(name in each for each in held[:rank])):
                if shares := [state for each in states for state in each.get(name, ())]:
                    computed.update(_flattened(name, self._computed(self._metrics[name].live, shares)))
            for each in self._collectives.allgather_object(computed):
                values |= each
        return dict(sorted(values.items(), key=lambda item: item[0].startswith(VALIDATION_PREFIX)))

    def reset(self) -> None:
        """Begin a new epoch, also in the logged torchmetrics objects."""
        for entry in self._metrics.values():
            if entry.live is not None:
                entry.live.reset()
        self._sums, self._metrics, self._final = {}, {}, {}

    def state_dict(self) -> dict[str, Any]:
        states = {name: [] if self.is_tracked(e.live) else e.states() for name, e in self._metrics.items()}
        tallies = {name: each.state_dict() for name, each in self._tallies.items()}
        totals = {"sums": dict(self._sums), "validated": dict(self._final)}
        return totals | {"metrics": states, "tallies": tallies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace what the epoch's first lines have logged again since the restart."""
        objects = {name: each.live for name, each in self._metrics.items()}
        self._metrics = {name: each for name, each in self._metrics.items() if not self.is_tracked(each.live)}
        self.reset()
        self._metrics = {name: _Metric(each) for name, each in objects.items()}
        self._sums, metrics = dict(state["sums"]), state["metrics"]
        self._final = dict(state.get("validated", ()))
        for each in self._tallies.values():
            self._sums, metrics = each.renamed(self._sums), each.renamed(metrics)
        for name, states in metrics.items():
            self._metrics.setdefault(name, _Metric()).restore(states)
        for name, tally in state.get("tallies", {}).items():
            self._tallies[name].load_state_dict(tally)

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count what another rank's ``state_dict`` has too."""
        for name, (total, count) in state["sums"].items():
            own_total, own_count = self._sums.get(name, (0, 0))
            self._sums[name] = own_total + total, own_count + count
        for name, states in state["metrics"].items():
            self._metrics.setdefault(name, _Metric()).restored += states
        for name, tally in state.get("tallies", {}).items():
            self._tallies[name].add_state(tally)

    def _computed(self, metric: Any, shares: Sequence[_State]) -> Any:
        held = (value for part in metrics_in(metric) for value in part.metric_state.values())
        # The twin gets empty lists, since it would only discard their copies.
        twin = copy.deepcopy(metric, {id(each): [] for each in held if isinstance(each, list)})
        twin.reset()
        # With no process group torchmetrics merges nothing, so `compute` may expect its lists as they are.
        is_alone = len(shares) == 1 and not torch.distributed.is_initialized()
        for part, *states in zip(metrics_in(twin), *shares, strict=True):
            part.distributed_available_fn = lambda: False
            for name, reduction in internals.state_reductions(part).items():
                values = to_device([each[name] for each in states], part.device)
                if is_alone:
                    setattr(part, name, copy.deepcopy(values[0]))
                    continue
                joined: Any = torch.stack(values) if torch.is_tensor(values[0]) else list(chain(*values))
                setattr(part, name, reduction(joined) if reduction and len(joined) else joined)
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "The ``compute`` method of metric")
            return twin.compute()


def _flattened(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Give each number of a metric's result a name, such as f1_0 for the first class."""
    value = value.squeeze().tolist() if torch.is_tensor(value) else value
    if isinstance(value, Mapping | list | tuple):
        for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(f"{name}_{key}", each)
    else:
        yield name, float(value)


def history_of(epochs: Sequence[Mapping[str, float]]) -> list[dict[str, Any]]:
    """Arrange logged epoch metrics in the shape of ``horovod.spark``'s history."""
    history = []
    for epoch in epochs:
        phases: dict[str, dict[str, float]] = {"train": {}}
        for name, value in epoch.items():
            if name.startswith(VALIDATION_PREFIX):
                phases.setdefault("validation", {})[name.removeprefix(VALIDATION_PREFIX)] = value
            elif name != "epoch":
                phases["train"][name] = value
        entry: dict[str, Any] = {"epoch": epoch["epoch"]}
        for phase, values in phases.items():
            loss = {"loss": values.pop("loss")} if "loss" in values else {}
            entry[phase] = loss | {"all_metrics": [values] if values else []}
        history.append(entry)
    return history
