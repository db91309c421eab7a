"""Scales a Lightning fit's learning rates with the workers, and carries schedules from fit to fit."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, OneCycleLR, ReduceLROnPlateau

from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.checkpoints.resume import apply_new_settings, settings_of
from horovod_spark_ext.torch.learning_rate import is_foreign, scheduler_parts, set_learning_rate, unscaled
from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.training.fit_state import FitState

CYCLE_LENGTHS = ("total_steps", internals.CYCLE_PHASES)
_STEPPING = ("step", "step_update")
# The names under which a module keeps its rate, by the convention of Lightning's Tuner.
_RATE_ATTRIBUTES = ("lr", "learning_rate")


def schedulers_of(trainer: Any) -> list[Any]:
    return [config.scheduler for config in trainer.lr_scheduler_configs]


def _held_schedulers(trainer: Any) -> list[Any]:
    """List the schedulers that the module steps itself, and has not given to Lightning."""
    held = [each for each in vars(trainer.lightning_module).values() if isinstance(each, LRScheduler)]
    known = {id(part) for each in schedulers_of(trainer) for part in scheduler_parts(each)}
    known |= {id(part) for each in held for part in scheduler_parts(each)[1:]}
    return list({id(each): each for each in held if id(each) not in known}.values())


def _all_schedulers(trainer: Any) -> list[Any]:
    return [*schedulers_of(trainer), *_held_schedulers(trainer)]


def scale(factor: float, trainer: Any) -> None:
    """Scale the rates that ``configure_optimizers`` has just made."""
    scale_learning_rates(factor, trainer.optimizers, _all_schedulers(trainer))


def replace_rate(rate: float, trainer: Any, other: Sequence[Any], undo: ExitStack) -> None:
    """Apply ``learning_rate`` to what ``configure_optimizers`` has made, and to ``other`` schedulers."""
    factor = set_learning_rate(rate, trainer.optimizers, [*_all_schedulers(trainer), *other])
    step_unscaled(factor, trainer, undo)
    # A hook may compute each step's rate from the module's own, as a warm-up in optimizer_step does.
    for values in (vars(trainer.lightning_module), trainer.lightning_module.hparams):
        for name in _RATE_ATTRIBUTES:
            if isinstance(own := values.get(name), int | float):
                values[name] = rate if math.isclose(own * factor, rate) else own * factor


def step_unscaled(factor: float, trainer: Any, undo: ExitStack) -> None:
    """Until ``undo`` closes, unscale the rates while a scheduler from outside torch steps."""
    for scheduler in _all_schedulers(trainer) if factor != 1 else ():
        if is_foreign(scheduler):
            # A method set on the instance would become a part of the scheduler's state_dict.
            undo.callback(setattr, scheduler, "__class__", type(scheduler))
            scheduler.__class__ = _unscaling(type(scheduler), factor)


def _unscaling(kind: type[Any], factor: float) -> type[Any]:
    def wrapped(name: str) -> Callable[..., Any]:
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            subclass, self.__class__ = type(self), kind  # One stepping method may call the other.
            try:
                with unscaled(factor, self):
                    return getattr(self, name)(*args, **kwargs)
            finally:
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

    def __init__(self, trainer: Any, fit_state: FitState, lr_scale: float) -> None:
        self._trainer, self._fit_state, self._lr_scale = trainer, fit_state, lr_scale
        # An interrupted fit may go on with epochs of another length. Counts of steps may follow from that
        # length, and are then no change by the user.
        self._is_resized = fit_state.epoch_length_changed and not fit_state.is_new_fit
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

    def load_state_dict(self, earlier: list[dict[str, Any]] | None, states: list[dict[str, Any]]) -> None:
        """Go on from a checkpoint that the optimizers have loaded, and the schedulers have not.

        Args:
            earlier: The checkpoint's ``settings``. Those of format versions 1 and 2 have none.
            states: Its schedulers' states.
        """
        optimizers, fit_state = self._trainer.optimizers, self._fit_state
        scale_learning_rates(fit_state.lr_factor, optimizers)
        scale_learning_rates(self._lr_scale, [], _held_schedulers(self._trainer))
        if earlier is None and fit_state.is_new_fit:
            earlier = list(map(self._inferred, optimizers, self.settings))
        restarts = [
            self._resume_one(optimizer, old, new, states)
            for optimizer, old, new in zip(optimizers, earlier or self.settings, self.settings, strict=True)
        ]
        if any(restarts) or self._is_resized:
            _stretch_cycles(self._trainer, fit_state.step)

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
        self, optimizer: Any, old: Mapping[str, Any], new: Mapping[str, Any], states: list[dict[str, Any]]
    ) -> bool:
        """Resume one optimizer and its schedulers, and tell whether one of those starts afresh."""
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
        is_replayed = not has_new_rate and _schedule(old, self._is_resized) != _schedule(
            new, self._is_resized
        )
        if is_replayed:
            for group, given in zip(groups, new["groups"] + added, strict=True):
                group.update({name: each for name, each in given.items() if name.endswith("lr")})
        for entry in entries:
            scheduler = live[entry["index"]]
            before, saved = kept.get(entry["index"], ({}, None))
            is_loaded = entry["is_plateau"] or not is_replayed
            if saved is not None and not is_loaded:
                _replay(scheduler, saved)
            scale_learning_rates(self._lr_scale, [], [scheduler])
            if saved is not None and is_loaded:
                # A plateau scheduler keeps its counts, and takes the settings that the user has changed.
                names = [name for name, each in entry["state"].items() if before.get(name, each) != each]
                changes = {name: scheduler.state_dict()[name] for name in names if entry["is_plateau"]}
                scheduler.load_state_dict(saved)
                scale_learning_rates(self._fit_state.lr_factor, [], [scheduler])
                if changes:
                    scheduler.load_state_dict(scheduler.state_dict() | changes)
        if is_replayed:
            scale_learning_rates(self._lr_scale, [optimizer])
        if is_replayed or has_new_rate:
            for group, share in zip(groups[len(new["groups"]) :], shares, strict=True):
                group["lr"] = share * groups[0]["lr"]
        return len(kept) < len(entries)


def _stretch_cycles(trainer: Any, step: int) -> None:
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
