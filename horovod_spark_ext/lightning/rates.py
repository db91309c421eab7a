"""The learning rates of a Lightning fit: scaled with the workers, and changed between a run's fits."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.torch.resume import apply_new_settings, settings_of

CYCLE_LENGTHS = ("total_steps", "_schedule_phases")
_STEPPING = ("step", "step_update")


def schedulers_of(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def held_schedulers(trainer: Any) -> list[Any]:
    """Those that the module steps by itself, and has not given to Lightning."""
    held = [each for each in vars(trainer.lightning_module).values() if isinstance(each, LRScheduler)]
    known = {id(part) for each in schedulers_of(trainer) for part in _parts(each)}
    known |= {id(part) for each in held for part in _parts(each)[1:]}
    return list({id(each): each for each in held if id(each) not in known}.values())


def scale_weight_averaging(factor: float, callbacks: Iterable[Any]) -> None:
    """``StochasticWeightAveraging`` makes its scheduler in a later epoch, from a private rate."""
    for callback in callbacks:
        if (rates := getattr(callback, "_swa_lrs", None)) is not None and factor != 1:
            callback._swa_lrs = (
                rates * factor if isinstance(rates, float) else [each * factor for each in rates]
            )


@contextmanager
def stepping_unscaled(factor: float, schedulers: Iterable[Any]) -> Iterator[None]:
    """Let a scheduler that is not torch's step among the user's own rates, and scale what it sets.

    It may hold absolute rates under any name, so they cannot all be found and scaled.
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
            scale_learning_rates(1 / factor, [self.optimizer], [self])
            try:
                return getattr(self, name)(*args, **kwargs)
            finally:
                scale_learning_rates(factor, [self.optimizer], [self])
                self.__class__ = subclass

        return step

    return type(kind.__name__, (kind,), {name: wrapped(name) for name in _STEPPING if hasattr(kind, name)})


class Rates:
    """Joins what ``configure_optimizers`` has just made with the state in a run's checkpoint.

    The same settings go on from that state. A changed rate starts its optimizer's schedule afresh. With other
    changes to a scheduler the schedule keeps its place, and gives what the new settings give there.

    Attributes:
        settings: For each optimizer, its groups and schedulers as they were made. A checkpoint holds them.
    """

    def __init__(self, trainer: Any, lr_scale: float) -> None:
        self._trainer, self._lr_scale = trainer, lr_scale
        self.settings = [
            {
                "groups": settings_of(optimizer) if hasattr(optimizer, "param_groups") else [],
                "schedulers": [
                    {"index": index, "kind": type(each).__name__, "state": _plain(each.state_dict())}
                    | {"is_plateau": isinstance(each, ReduceLROnPlateau)}
                    for index, each in enumerate(schedulers_of(trainer))
                    if each.optimizer is optimizer
                ],
            }
            for optimizer in trainer.optimizers
        ]

    def start(self) -> None:
        """Scale the rates of a fit that has no checkpoint."""
        schedulers = [*schedulers_of(self._trainer), *held_schedulers(self._trainer)]
        scale_learning_rates(self._lr_scale, self._trainer.optimizers, schedulers)

    def resume(
        self,
        earlier: list[dict[str, Any]] | None,
        states: list[dict[str, Any]],
        factor: float,
        *,
        is_new_fit: bool,
        is_resized: bool,
    ) -> bool:
        """Go on from a checkpoint that the optimizers have loaded, and the schedulers have not.

        Args:
            earlier: The checkpoint's ``settings``. Those of format versions 1 and 2 have none.
            states: Its schedulers' states.
            factor: What its rates must be multiplied by, for this fit's workers.
            is_new_fit: Whether the fit that wrote it has finished.
            is_resized: Whether an interrupted fit goes on with epochs of another length. Counts of steps may
                follow from that length, and are then no change by the user.

        Returns:
            Whether a schedule starts afresh.
        """
        optimizers = self._trainer.optimizers
        scale_learning_rates(factor, optimizers)
        scale_learning_rates(self._lr_scale, [], held_schedulers(self._trainer))
        if earlier is None:
            earlier = list(map(self._inferred, optimizers, self.settings)) if is_new_fit else self.settings
        restarts = [
            self._resume_one(optimizer, old, new, states, factor, is_resized)
            for optimizer, old, new in zip(optimizers, earlier, self.settings, strict=True)
        ]
        return any(restarts)

    def _inferred(self, optimizer: Any, new: Mapping[str, Any]) -> dict[str, Any]:
        """The earlier fit's settings, as far as its groups show them. A scheduler has moved ``lr`` on."""
        key = "initial_lr" if new["schedulers"] else "lr"
        loaded = settings_of(optimizer, self._lr_scale)
        groups = [
            given | ({key: saved[key]} if key in saved and "swa_lr" not in saved else {})
            for given, saved in zip(new["groups"], loaded, strict=False)
        ]
        return {**new, "groups": groups}

    def _resume_one(
        self,
        optimizer: Any,
        old: Mapping[str, Any],
        new: Mapping[str, Any],
        states: list[dict[str, Any]],
        factor: float,
        is_resized: bool,
    ) -> bool:
        live, groups = schedulers_of(self._trainer), optimizer.param_groups
        # Fine-tuning adds groups during training. They have no settings to compare, and follow the first.
        added = settings_of(optimizer, self._lr_scale)[len(new["groups"]) :]
        shares = [each["lr"] * self._lr_scale / (groups[0]["lr"] or 1) for each in added]
        has_new_rate = apply_new_settings(
            optimizer, new["groups"] + added, old["groups"] + added, self._lr_scale
        )
        # StochasticWeightAveraging takes the schedulers away once it has begun.
        entries = [each for each in new["schedulers"] if each["index"] < len(live)]
        kept = {
            entry["index"]: (before["state"], states[before["index"]])
            for entry, before in zip(entries, old["schedulers"], strict=False)
            if entry["kind"] == before["kind"] and before["index"] < len(states) and not has_new_rate
        }
        is_replayed = not has_new_rate and _schedule(old, is_resized) != _schedule(new, is_resized)
        if is_replayed:
            for group, given in zip(groups, new["groups"] + added, strict=True):
                group.update({name: each for name, each in given.items() if name.endswith("lr")})
        for entry in entries:
            scheduler = live[entry["index"]]
            before, saved = kept.get(entry["index"], (None, None))
            if saved is not None and is_replayed and not entry["is_plateau"]:
                _replay(scheduler, saved)
            scale_learning_rates(self._lr_scale, [], [scheduler])
            if saved is not None and before is not None and (entry["is_plateau"] or not is_replayed):
                names = [name for name, each in entry["state"].items() if before.get(name, each) != each]
                changes = {name: scheduler.state_dict()[name] for name in names if entry["is_plateau"]}
                _load(scheduler, saved, factor, changes)
        if is_replayed:
            scale_learning_rates(self._lr_scale, [optimizer])
        if is_replayed or has_new_rate:
            for group, share in zip(groups[len(new["groups"]) :], shares, strict=True):
                group["lr"] = share * groups[0]["lr"]
        return len(kept) < len(entries)


def _load(scheduler: Any, saved: dict[str, Any], factor: float, changes: Mapping[str, Any]) -> None:
    scheduler.load_state_dict(saved)
    scale_learning_rates(factor, [], [scheduler])
    if changes:
        scheduler.load_state_dict({**scheduler.state_dict(), **changes})


def _replay(scheduler: Any, saved: Mapping[str, Any]) -> None:
    """Step a new scheduler as often as the saved one was. One of another family is told its step."""
    if not isinstance(scheduler, LRScheduler):
        return
    if lengths := {name: saved[name] for name in CYCLE_LENGTHS if name in saved}:
        scheduler.load_state_dict(scheduler.state_dict() | lengths)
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
            names = (name for name in value if not (without_counts and type(name) is int))
            return {name: kept(value[name]) for name in names if name not in CYCLE_LENGTHS}
        if isinstance(value, list):
            return [kept(each) for each in value]
        return None if without_counts and type(value) is int else value

    return [(each["kind"], kept(each["state"])) for each in settings["schedulers"] if not each["is_plateau"]]


def _plain(value: Any) -> Any:
    """A copy that can be compared with one from another process. Functions and other objects become None."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float) else None


def _parts(scheduler: Any) -> list[Any]:
    """The scheduler, then those inside it. torch has no public way to the parts of a sequence or a chain."""
    return [scheduler, *(part for each in getattr(scheduler, "_schedulers", ()) for part in _parts(each))]
