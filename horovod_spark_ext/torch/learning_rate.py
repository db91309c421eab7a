"""Applies an estimator's ``learning_rate``, or a factor, to a worker's own optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR

from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.optimizers import GROUP_RATES, scale_learning_rates

# A scheduler has already moved "lr" to the start of its warm-up, and keeps the full rate under another key.
_FULL_RATES = ("max_lr", "initial_lr", "lr")


def default_optimizer(module: nn.Module) -> Optimizer:
    """Make the optimizer of a fit that has a ``learning_rate`` and no optimizer of the user's."""
    return torch.optim.Adam(module.parameters())


def scheduler_parts(scheduler: Any) -> list[Any]:
    """List the scheduler, and then all those nested in it."""
    inner = internals.inner_schedulers(scheduler)
    return [scheduler, *(part for each in inner for part in scheduler_parts(each))]


def is_foreign(scheduler: Any) -> bool:
    """Tell whether a scheduler is from outside torch. It may then hold absolute rates under any name."""
    return any(not type(each).__module__.startswith("torch.optim.") for each in scheduler_parts(scheduler))


@contextmanager
def unscaled(factor: float, scheduler: Any) -> Iterator[None]:
    """Take ``factor`` out of the rates while a foreign scheduler steps, since its own cannot be scaled."""
    scale_learning_rates(1 / factor, [scheduler.optimizer], [scheduler])
    try:
        yield
    finally:
        scale_learning_rates(factor, [scheduler.optimizer], [scheduler])


def forget_schedule(group: dict[str, Any]) -> None:
    """Give a group its full rate back, and drop the rates that an earlier fit's scheduler has left in it."""
    if "initial_lr" in group:
        full = next(group[key] for key in _FULL_RATES if key in group)
        for key in GROUP_RATES:
            group.pop(key, None)
        group["lr"] = full


def set_learning_rate(rate: float, optimizers: Sequence[Any], schedulers: Sequence[Any] = ()) -> float:
    """Make ``rate`` the highest of the optimizers' rates. All others, a schedule's too, keep their ratio.

    A second call with the same ``rate`` changes nothing.

    Returns:
        The factor by which the rates were multiplied.

    Raises:
        ValueError: If there is no rate to replace, or a scheduler that is not given would put its own back.
    """
    full = []
    for optimizer in optimizers:
        is_scheduled = any(getattr(each, "optimizer", None) is optimizer for each in schedulers)
        if not is_scheduled and isinstance(optimizer, Optimizer) and internals.has_scheduler(optimizer):
            raise ValueError(
                f"learning_rate cannot reach the scheduler of the {type(optimizer).__name__} optimizer, "
                "which holds rates of its own. Return it from scheduler_fn or configure_optimizers."
            )
        for group in getattr(optimizer, "param_groups", ()):
            if not is_scheduled:
                forget_schedule(group)
            rates = (group.get(key) for key in (_FULL_RATES if is_scheduled else ("lr",)))
            full += [float(each) for each in rates if each is not None][:1]
    parts = [part for each in schedulers for part in scheduler_parts(each)]
    # Its groups show only the bottom of its cycle.
    full += [float(peak) for each in parts if isinstance(each, CyclicLR) for peak in each.max_lrs]
    if not full or (schedulers and not any(full)):
        names = " and ".join(type(each).__name__ for each in optimizers) or "no optimizer"
        raise ValueError(f"learning_rate would have no effect: the fit has {names}, with no rate to replace.")
    highest = max(full)
    groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
    # Multiplying may miss the rate by its last bit, and cannot lift a rate of 0.
    exact = [(group, key) for group in groups for key in GROUP_RATES if _is_number(group.get(key), highest)]
    factor = rate / highest if highest else 1.0
    scale_learning_rates(factor, optimizers, schedulers)
    for group, key in exact:
        group[key] = rate
    for each in parts:
        # A decay towards a higher floor would rise.
        if isinstance(floor := getattr(each, "eta_min", None), int | float) and floor > rate:
            each.eta_min = rate
    for defaults in (getattr(each, "defaults", {}) for each in optimizers):
        if defaults.get("lr") is not None:  # A group that is added during the fit gets this one.
            defaults["lr"] = defaults["lr"] * factor if highest else rate
    return factor


def _is_number(value: Any, number: float) -> bool:
    return isinstance(value, int | float) and value == number
