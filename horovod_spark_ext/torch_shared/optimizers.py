"""Checks optimizers, and scales their learning rates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

# Schedulers keep their own rates beside the current one, in the groups and in their state.
_GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "_last_lr")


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
    scaled = {name: [rate * factor for rate in state[name]] for name in _SCHEDULER_RATES if name in state}
    if "_schedulers" in state:
        scaled["_schedulers"] = [_scaled(inner, factor) for inner in state["_schedulers"]]
    return state | scaled
