"""Learning rates in schedulers: scaled with the workers, and changed between a run's fits."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from horovod_spark_ext.torch_shared.optimizers import scale_learning_rates

# The absolute rates that torch's schedulers hold. `eps` is the least change of rate that a plateau makes.
_RATES = ("base_lrs", "max_lrs", "min_lrs", "default_min_lr", "eta_min", "eps", "_last_lr")
_STEPPING = ("step", "step_update")
CYCLE_LENGTHS = ("total_steps", "_schedule_phases")

Settings = list[dict[str, Any]]


def schedulers_of(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def held_schedulers(trainer: Any) -> list[Any]:
    """Those that the module steps by itself, and has not given to Lightning."""
    held = [each for each in vars(trainer.lightning_module).values() if _is_scheduler(each)]
    known = {id(part) for each in schedulers_of(trainer) for part in _parts(each)}
    known |= {id(part) for each in held for part in _parts(each)[1:]}
    return list({id(each): each for each in held if id(each) not in known}.values())


def scale(factor: float, optimizers: Iterable[Optimizer], schedulers: Iterable[Any]) -> None:
    """Multiply the rates of the optimizers' groups, and every one that the schedulers are known to hold."""
    if factor == 1:
        return
    scale_learning_rates(factor, optimizers)
    for part in {id(part): part for each in schedulers for part in _parts(each)}.values():
        state = vars(part)
        state.update({name: _times(state[name], factor) for name in _RATES if name in state})


def scale_weight_averaging(factor: float, callbacks: Iterable[Any]) -> None:
    """``StochasticWeightAveraging`` makes its scheduler in a later epoch, and has no public way to its rate."""
    for callback in callbacks:
        if factor != 1 and hasattr(callback, "_swa_lrs"):
            callback._swa_lrs = _times(callback._swa_lrs, factor)


@contextmanager
def stepping_unscaled(factor: float, schedulers: Iterable[Any]) -> Iterator[None]:
    """Let a scheduler that is not torch's step among the user's own rates, and scale what it sets.

    It may hold absolute rates under any name, so ``scale`` cannot find them all.
    """
    foreign = [
        (each, type(each))
        for each in schedulers
        if factor != 1 and any(not type(part).__module__.startswith("torch.optim.") for part in _parts(each))
    ]
    # A method set on the instance would become a part of the scheduler's state_dict.
    for scheduler, kind in foreign:
        scheduler.__class__ = _unscaling(kind, factor)
    try:
        yield
    finally:
        for scheduler, kind in foreign:
            scheduler.__class__ = kind


def _unscaling(kind: type[Any], factor: float) -> type[Any]:
    def wrapped(name: str) -> Callable[..., Any]:
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            subclass, self.__class__ = type(self), kind  # One stepping method may call the other.
            scale(1 / factor, [self.optimizer], [self])
            try:
                return getattr(self, name)(*args, **kwargs)
            finally:
                scale(factor, [self.optimizer], [self])
                self.__class__ = subclass

        return step

    return type(kind.__name__, (kind,), {name: wrapped(name) for name in _STEPPING if hasattr(kind, name)})


def settings_of(trainer: Any) -> Settings:
    """For each optimizer, what ``configure_optimizers`` has just made, as plain data."""
    return [
        {
            "groups": [_plain(_options(group)) for group in getattr(optimizer, "param_groups", ())],
            "schedulers": [
                {"kind": type(each).__name__, "state": _plain(each.state_dict()), "index": index}
                | {"is_plateau": isinstance(each, lr_scheduler.ReduceLROnPlateau)}
                for index, each in enumerate(schedulers_of(trainer))
                if each.optimizer is optimizer
            ],
        }
        for optimizer in trainer.optimizers
    ]


def inferred_settings(checkpoint: Mapping[str, Any], now: Settings, saved_scale: float) -> Settings:
    """The settings of a checkpoint that does not hold them: these, apart from rates that surely differ."""
    settings = []
    for own, saved in zip(now, checkpoint["optimizer_states"], strict=False):
        key = "initial_lr" if own["schedulers"] else "lr"
        groups = [
            group | {"lr": old[key] / saved_scale}
            if key in group and key in old and not math.isclose(old[key] / saved_scale, group[key])
            else group
            for group, old in zip(own["groups"], saved["param_groups"], strict=False)
        ]
        settings.append(own | {"groups": groups})
    return settings


def apply_changes(
    trainer: Any,
    checkpoint: Mapping[str, Any],
    then: Settings,
    now: Settings,
    saved_scale: float,
    *,
    is_resized: bool,
) -> None:
    """Write the settings that the user has changed into the checkpoint that is about to be restored.

    A schedule keeps its place, and gives the rate that the new settings give there.

    Args:
        trainer: Its optimizers and schedulers are still as ``configure_optimizers`` made them.
        checkpoint: Lightning's. Its optimizers' groups and its schedulers' states are changed in place.
        then: The settings of the fit that wrote the checkpoint.
        now: Those of this fit.
        saved_scale: What the checkpoint's rates were multiplied by.
        is_resized: Whether an interrupted fit goes on with epochs of another length. Counts of steps that
            follow from that length are then no change by the user.
    """
    live, saved_states, states = schedulers_of(trainer), checkpoint["lr_schedulers"], {}
    for optimizer, saved, old, new in zip(
        trainer.optimizers, checkpoint["optimizer_states"], then, now, strict=False
    ):
        # StochasticWeightAveraging takes the schedulers away once it has begun.
        entries = [each for each in new["schedulers"] if each["index"] < len(live)]
        earlier = {
            entry["index"]: (before["state"], saved_states[before["index"]])
            for entry, before in zip(entries, old["schedulers"], strict=False)
            if entry["kind"] == before["kind"] and before["index"] < len(saved_states)
        }
        states |= {index: state for index, (_, state) in earlier.items()}
        if old == new:
            continue
        pairs = list(zip(old["groups"], new["groups"], strict=False))
        has_new_rate = any(before.get("lr") != group.get("lr") for before, group in pairs)
        timed = [each["index"] for each in entries if not each["is_plateau"]]
        is_replayed = _schedule(old, is_resized) != _schedule(new, is_resized) or bool(timed and has_new_rate)
        # A fine-tuning callback has already put the checkpoint's groups in place of the new ones.
        for group, settings in zip(optimizer.param_groups, new["groups"], strict=False):
            group.update({name: each for name, each in settings.items() if _plain(group.get(name)) != each})
        for index in timed if is_replayed else ():
            _replay(live[index], earlier[index][1] if index in earlier else {})
        scale(saved_scale, [optimizer], [live[each["index"]] for each in entries])
        _change_groups(saved["param_groups"], optimizer.param_groups, pairs, takes_all=is_replayed)
        for entry in entries:
            index, fresh = entry["index"], live[entry["index"]].state_dict()
            if index not in earlier or (is_replayed and index in timed):
                states[index] = fresh
            elif entry["is_plateau"]:
                changed = _changed(earlier[index][0], entry["state"])
                states[index] = states[index] | {name: fresh[name] for name in changed}
    saved_states[:] = [states.get(index, each.state_dict()) for index, each in enumerate(live)]


def _change_groups(
    saved: list[dict[str, Any]],
    live: Sequence[Mapping[str, Any]],
    pairs: Sequence[tuple[dict[str, Any], dict[str, Any]]],
    *,
    takes_all: bool,
) -> None:
    first_rate = saved[0].get("lr")
    for group, fresh, (before, after) in zip(saved, live, pairs, strict=False):
        names = _options(fresh) if takes_all else _changed(before, after)
        group.update({name: fresh[name] for name in names})
    # Groups that were added during training have no settings to compare, and follow the first group.
    for group in saved[len(pairs) :] if first_rate else ():
        group["lr"] = group["lr"] * saved[0]["lr"] / first_rate


def _replay(scheduler: Any, saved: Mapping[str, Any]) -> None:
    """Step a new scheduler as often as the saved one was."""
    if not _is_scheduler(scheduler) or not saved:
        return
    vars(scheduler).update({name: saved[name] for name in CYCLE_LENGTHS if name in saved})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of stepping before the optimizer has.
        for _ in range(_steps_in(saved) - _steps_in(scheduler.state_dict())):
            scheduler.step()


def _steps_in(state: Mapping[str, Any]) -> int:
    if "last_epoch" not in state and state.get("_schedulers"):
        return _steps_in(state["_schedulers"][0])
    return int(state.get("last_epoch", 0))


def _schedule(settings: Mapping[str, Any], without_counts: bool) -> list[Any]:
    """What decides the rate at a given step. A OneCycleLR's length is fitted to each fit apart."""

    def kept(value: Any) -> Any:
        if isinstance(value, dict):
            if without_counts and value and all(type(key) is int for key in value):
                return None
            return {key: kept(each) for key, each in value.items() if key not in CYCLE_LENGTHS}
        if isinstance(value, list | tuple):
            return [kept(each) for each in value]
        return None if without_counts and type(value) is int else value

    return [(each["kind"], kept(each["state"])) for each in settings["schedulers"] if not each["is_plateau"]]


def _changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [name for name, value in after.items() if name in before and before[name] != value]


def _options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _plain(value: Any) -> Any:
    """A copy that can be compared with one from another process. Functions and other objects become None."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float) else None


def _times(value: Any, factor: float) -> Any:
    if isinstance(value, list):
        return [_times(each, factor) for each in value]
    return value * factor if isinstance(value, int | float | torch.Tensor) else value


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, lr_scheduler.LRScheduler)


def _parts(scheduler: Any) -> list[Any]:
    """The scheduler, then those inside it. torch has no public way to the parts of a sequence or a chain."""
    return [scheduler, *(part for each in getattr(scheduler, "_schedulers", ()) for part in _parts(each))]
