"""Checks optimizers, and decides their learning rates and other settings."""

# MERGED A plain module's learning rates through the fits of a run.

from __future__ import annotations

import copy
import gc
import io
import math
import statistics
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch import bundle

# Schedulers keep their own rates beside the current one, in the groups and in their state.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr", "eta_min", "default_min_lr", "eps")
# An optimizer lays out its state by these, and cannot go on with a state that was made without them.
_STATE_LAYOUT = ("amsgrad", "centered", "momentum", "fused", "capturable")

Settings = list[dict[str, Any]]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_by(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """Each parameter once. Some may not be the module's, such as a loss's own."""
    parameters = (each for optimizer in optimizers for each in parameters_of(optimizer))
    return list({id(each): each for each in parameters if each.requires_grad}.values())


def check_optimizer(optimizer: Any, module: nn.Module) -> None:
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(
            f"optimizer must be an instance such as torch.optim.Adam(model.parameters()), but got "
            f"{optimizer!r}."
        )
    own = {id(parameter) for parameter in module.parameters()}
    if own.isdisjoint(map(id, parameters_of(optimizer))):
        raise ValueError(
            f"The {type(optimizer).__name__} optimizer holds none of the parameters of the "
            f"{type(module).__name__} that is trained, so nothing would be learnt. Build it from that "
            "model's parameters()."
        )


def schedulers_in(holder: Any, optimizer: Optimizer, module: nn.Module) -> list[LRScheduler]:
    """The optimizer's outermost schedulers that travel to a worker with ``holder``, such as a function."""
    finder = _SchedulerFinder(module)
    finder.dump(holder)
    found = [each for each in finder.found if getattr(each, "optimizer", None) is optimizer]
    inner = {id(each) for outer in found for each in getattr(outer, "_schedulers", ())}
    return [each for each in found if id(each) not in inner]


def check_unscheduled(optimizer: Optimizer, remedy: str) -> None:
    """Refuse an optimizer that has a scheduler. Call it on the driver, where nothing would step that."""
    # A scheduler replaces the optimizer's step. Only ReduceLROnPlateau leaves no trace on the optimizer.
    is_attached = hasattr(optimizer.step, "_wrapped_by_lr_sched") or any(
        "patience" in attributes and attributes.get("optimizer") is optimizer
        for referrer in gc.get_referrers(optimizer)
        for attributes in [vars(referrer) if issubclass(type(referrer), LRScheduler) else referrer]
        if type(attributes) is dict
    )
    # A saved or copied optimizer has lost its scheduler, and only keeps the key that this added. One that
    # has trained may have the key from a checkpoint, and can go on at any rate but 0.
    has_trained = any(state and state.get("step", 1) for state in optimizer.state.values())
    is_lost = any("initial_lr" in group for group in optimizer.param_groups) and not (
        has_trained and any(group["lr"] for group in optimizer.param_groups)
    )
    if is_attached or is_lost:
        raise ValueError(
            f"A learning rate scheduler is attached to the {type(optimizer).__name__} optimizer, and nothing "
            f"would step it, so the rate would stay at {learning_rate(optimizer)}. {remedy} For a constant "
            "rate, build a new optimizer and no scheduler."
        )


class _SchedulerFinder(bundle.Pickler):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(io.BytesIO(), module)
        self.found: list[LRScheduler] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, LRScheduler):
            self.found.append(obj)
        # An optimizer's state may be large, and holds no scheduler.
        return (tuple, ()) if isinstance(obj, Optimizer) else super().reducer_override(obj)


def learning_rate(optimizer: Any) -> float | None:
    """The first group's rate, or None if the optimizer has none."""
    groups = getattr(optimizer, "param_groups", None)
    rate = groups[0].get("lr") if groups else None
    return None if rate is None else float(rate)


def settings_of(optimizer: Optimizer, lr_scale: float = 1) -> Settings:
    """Each group's rate, momentum and so on, with the rates as they were before ``lr_scale``."""
    return [
        {
            name: value / lr_scale if name in _GROUP_RATES and value is not None else copy.deepcopy(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]


def apply_new_settings(
    optimizer: Optimizer, given: Settings, earlier: Settings, lr_scale: float, *, resets_rates: bool = False
) -> bool:
    """Let what the user has changed since the run's last fit win over a checkpoint that has been loaded.

    The rest keeps the checkpoint's values, which a scheduler or the optimizer itself may have moved on.

    Args:
        optimizer: It has the checkpoint's state, with the rates scaled for this fit.
        given: The ``settings_of`` the optimizer as this fit got it.
        earlier: The same of the fit that wrote the checkpoint.
        lr_scale: What this fit multiplies the user's rates by.
        resets_rates: Whether the rates count as changed in any case.

    Returns:
        Whether a rate has changed. Every group then has its given rate, and schedulers must start afresh.
    """
    changes = [
        [name for name in new if not is_same_setting(new[name], old.get(name, new[name]))]
        for new, old in zip(given, earlier, strict=True)
    ]
    has_new_rate = resets_rates or any(name in _GROUP_RATES for names in changes for name in names)
    for group, new, names in zip(optimizer.param_groups, given, changes, strict=True):
        if any(name in _STATE_LAYOUT and new[name] and not group.get(name) for name in names):
            for parameter in group["params"]:
                optimizer.state.pop(parameter, None)
        group.update({name: copy.deepcopy(new[name]) for name in names})
        for name in _GROUP_RATES if has_new_rate else ():
            if name in new:
                group[name] = new[name] and new[name] * lr_scale
            else:
                group.pop(name, None)
    return has_new_rate


def is_same_setting(one: Any, other: Any) -> bool:
    """Whether two settings of an optimizer or a scheduler are equal, one of them from a checkpoint."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same_setting(one[key], other[key]) for key in one)
    one, other = (each.tolist() if hasattr(each, "tolist") else each for each in (one, other))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same_setting, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)  # A rate may have been scaled and unscaled.
    # Objects of other types are copies, which need not equal their originals.
    return type(one) is type(other) and (not isinstance(one, str) or one == other)


def check_same_kind(optimizer: Optimizer, checkpoint: Mapping[str, Any], run_id: str) -> None:
    """Refuse the state of another class of optimizer, or of other groups of parameters."""
    name = type(optimizer).__name__
    own, theirs = (
        f"{kind} with groups of {[len(group['params']) for group in groups]} parameters"
        for kind, groups in (
            (name, optimizer.param_groups),
            (checkpoint.get("optimizer_class", name), checkpoint["optimizer"]["param_groups"]),
        )
    )
    if own != theirs:
        raise ValueError(
            f"run_id {run_id!r} holds the state of another optimizer: {theirs} there, and {own} here. To go "
            "on with a new optimizer, fit the earlier model's getModel() under another run_id."
        )


def scale_learning_rates(
    factor: float, optimizers: Iterable[Optimizer], schedulers: Iterable[Any] = ()
) -> None:
    if factor == 1:
        return
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group.update({name: group[name] * factor for name in _GROUP_RATES if group.get(name) is not None})
    for scheduler in schedulers:
        scheduler.load_state_dict(_scaled(scheduler.state_dict(), factor))


def _scaled(state: dict[str, Any], factor: float) -> dict[str, Any]:
    scaled: dict[str, Any] = {
        name: [each * factor for each in rates] if isinstance(rates, list | tuple) else rates * factor
        for name in _SCHEDULER_RATES
        if (rates := state.get(name)) is not None
    }
    if "_schedulers" in state:
        scaled["_schedulers"] = [_scaled(inner, factor) for inner in state["_schedulers"]]
    return state | scaled


class Rates:
    """Scales the rates for the workers, and lets a setting that the user has changed win over a checkpoint.

    Args:
        optimizer: As the user gave it, before it takes a checkpoint's state.
        schedulers: Those that a ``train_minibatch_fn`` steps.
        lr_scale: What this fit multiplies the user's rates by.
    """

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], lr_scale: int) -> None:
        self._optimizer, self._schedulers, self._lr_scale = optimizer, schedulers, lr_scale
        self._given = settings_of(optimizer)
        self._schedules = [(type(each).__name__, copy.deepcopy(each.state_dict())) for each in schedulers]

    def start(self) -> None:
        scale_learning_rates(self._lr_scale, [self._optimizer], self._schedulers)

    def resume(self, state: Mapping[str, Any] | None, lr_factor: float, *, keeps_unknown: bool) -> None:
        """Call it in place of ``start``, once the optimizer has loaded the checkpoint.

        Args:
            state: The checkpoint's ``state_dict``, if it has one.
            lr_factor: What the checkpoint's rates must be multiplied by for this fit.
            keeps_unknown: Whether, without a ``state``, the checkpoint's settings win over the given ones.
        """
        optimizer = self._optimizer
        scale_learning_rates(lr_factor, [optimizer])
        if state is None:
            earlier = self._given if keeps_unknown else settings_of(optimizer, self._lr_scale)
            is_rescheduled = False
        else:
            # Under another schedule, the rate that the old one had reached means nothing.
            earlier, is_rescheduled = state["given"], not is_same_setting(state["schedules"], self._schedules)
        has_new_rate = apply_new_settings(
            optimizer, self._given, earlier, self._lr_scale, resets_rates=is_rescheduled
        )
        if has_new_rate or state is None:
            scale_learning_rates(self._lr_scale, [], self._schedulers)
        else:
            for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
                scheduler.load_state_dict(saved)
            scale_learning_rates(lr_factor, [], self._schedulers)

    @contextmanager
    def scheduling(self, collectives: Collectives) -> Iterator[None]:
        """The block in which the user's step runs the schedulers."""
        with ExitStack() as undo:
            if self._schedulers:
                # A scheduler looks for its wrapper around the optimizer's step, which a pickle does not keep.
                undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
            for scheduler in self._schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    vars(scheduler)["step"] = partial(_step_on_mean, scheduler, collectives)
                    undo.callback(delattr, scheduler, "step")
            yield

    def unscale(self) -> None:
        """Bring the optimizer back to the user's scale, in which a fitted model hands it out."""
        scale_learning_rates(1 / self._lr_scale, [self._optimizer])

    def state_dict(self) -> dict[str, Any]:
        schedulers = [
            {name: value for name, value in each.state_dict().items() if name != "step"}
            for each in self._schedulers
        ]
        return {"given": self._given, "schedules": self._schedules, "schedulers": schedulers}


def _step_on_mean(scheduler: ReduceLROnPlateau, collectives: Collectives, metrics: Any) -> None:
    """Ranks that judged their own losses would lower their rates at different steps, and drift apart."""
    type(scheduler).step(scheduler, statistics.fmean(collectives.allgather_object(float(metrics))))
