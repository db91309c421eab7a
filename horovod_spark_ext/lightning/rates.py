"""Scales a Lightning fit's learning rates with the workers, and carries schedules from fit to fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.torch.resume import apply_new_settings, settings_of

CYCLE_LENGTHS = ("total_steps", internals.CYCLE_PHASES)
_STEPPING = ("step", "step_update")


def schedulers_of(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _held_schedulers(trainer: Any) -> list[Any]:
    """List the schedulers that the module steps itself, and has not given to Lightning."""
    held = [each for each in vars(trainer.lightning_module).values() if isinstance(each, LRScheduler)]
    known = {id(part) for each in schedulers_of(trainer) for part in _parts(each)}
    known |= {id(part) for each in held for part in _parts(each)[1:]}
    return list({id(each): each for each in held if id(each) not in known}.values())


def all_schedulers(trainer: Any) -> list[Any]:
    return [*schedulers_of(trainer), *_held_schedulers(trainer)]


@contextmanager
def stepping_unscaled(factor: float, schedulers: Iterable[Any]) -> Iterator[None]:
    """Unscale the rates while a scheduler from outside torch steps, and scale what it has set.

    Such a scheduler may hold absolute rates under any name, so they cannot all be found and scaled.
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


class LearningRates:
    """Merges what ``configure_optimizers`` has just made with the state in a run's checkpoint.

    With the same settings, training goes on from that state. A changed rate restarts its optimizer's
    schedule. After other changes to a scheduler, the schedule keeps its step and follows the new settings
    from there.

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
        scale_learning_rates(self._lr_scale, self._trainer.optimizers, all_schedulers(self._trainer))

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
        scale_learning_rates(self._lr_scale, [], _held_schedulers(self._trainer))
        if earlier is None:
            earlier = list(map(self._inferred, optimizers, self.settings)) if is_new_fit else self.settings
        restarts = [
            self._resume_one(optimizer, old, new, states, factor, is_resized)
            for optimizer, old, new in zip(optimizers, earlier, self.settings, strict=True)
        ]
        return any(restarts)

    def _inferred(self, optimizer: Any, new: Mapping[str, Any]) -> dict[str, Any]:
        """Infer the earlier fit's settings from the loaded groups. A scheduler has changed ``lr``."""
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


def stretch_cycles(trainer: Any, step: int) -> None:
    """Spread the rest of each OneCycleLR over the updates that are left, from ``step`` of this epoch.

    Another number of workers changes that count, and the scheduler refuses to step past its end.
    """
    batches, passes = trainer.num_training_batches, trainer.accumulate_grad_batches
    epochs = trainer.max_epochs - trainer.current_epoch
    left = epochs * -(-batches // passes) - min(step, batches - 1) // passes
    if trainer.max_steps > 0:
        left = min(left, trainer.max_steps - trainer.global_step)
    for config in trainer.lr_scheduler_configs:
        if not isinstance(config.scheduler, OneCycleLR):
            continue
        state = config.scheduler.state_dict()
        done, total = state["last_epoch"], state["total_steps"]
        is_automatic = trainer.lightning_module.automatic_optimization
        is_per_update = config.interval == "step" if is_automatic else total > trainer.max_epochs
        if is_per_update and done < total and left > 0:
            length = -(-left * total // (total - done))
            phases = [
                phase | {"end_step": (phase["end_step"] + 1) * length / total - 1}
                for phase in state[internals.CYCLE_PHASES]
            ]
            config.scheduler.load_state_dict(
                state | {"last_epoch": length - left, "total_steps": length, internals.CYCLE_PHASES: phases}
            )


def _load(scheduler: Any, saved: dict[str, Any], factor: float, changes: Mapping[str, Any]) -> None:
    scheduler.load_state_dict(saved)
    scale_learning_rates(factor, [], [scheduler])
    if changes:
        scheduler.load_state_dict({**scheduler.state_dict(), **changes})


def _replay(scheduler: Any, saved: Mapping[str, Any]) -> None:
    """Step a new torch scheduler as often as the saved one. Other libraries' are told their step anyway."""
    if not isinstance(scheduler, LRScheduler):
        return
    if lengths := {name: saved[name] for name in CYCLE_LENGTHS if name in saved}:
        scheduler.load_state_dict(scheduler.state_dict() | lengths)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a scheduler steps before its optimizer.
        for _ in range(_steps_in(saved) - _steps_in(scheduler.state_dict())):
            scheduler.step()


def _steps_in(state: Mapping[str, Any]) -> int:
    if "last_epoch" not in state and (inner := state.get(internals.INNER_SCHEDULERS)):
        return _steps_in(inner[0])
    return int(state.get("last_epoch", 0))


def _schedule(settings: Mapping[str, Any], without_counts: bool) -> list[Any]:
    """Extract what decides the rate at each step, without a OneCycleLR's length, which each fit sets."""

    def kept(value: Any) -> Any:
        if isinstance(value, dict):
            names = (name for name in value if not (without_counts and type(name) is int))
            return {name: kept(value[name]) for name in names if name not in CYCLE_LENGTHS}
        if isinstance(value, list):
            return [kept(each) for each in value]
        return None if without_counts and type(value) is int else value

    return [(each["kind"], kept(each["state"])) for each in settings["schedulers"] if not each["is_plateau"]]


def _plain(value: Any) -> Any:
    """Copy a value so that it can be compared across processes. Functions and other objects become None."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if isinstance(value, str | int | float) else None


def _parts(scheduler: Any) -> list[Any]:
    """List the scheduler, and then all those nested in it."""
    return [scheduler, *(part for each in internals.inner_schedulers(scheduler) for part in _parts(each))]
