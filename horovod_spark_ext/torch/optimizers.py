"""Builds and checks optimizers, finds their schedulers, and scales their rates."""

from __future__ import annotations

import gc
import inspect
import io
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from data_loaders.user_warnings import warn
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.saving import bundle

# Schedulers keep their own rates beside the current one, in the groups and in their state.
GROUP_RATES = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = (
    "base_lrs",
    "max_lrs",
    "min_lrs",
    internals.LAST_RATES,
    "eta_min",
    "default_min_lr",
    "eps",
)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def listed(optimizers: Any) -> list[Optimizer]:
    """Return one optimizer, several or None as a list."""
    return (
        []
        if optimizers is None
        else list(optimizers)
        if isinstance(optimizers, list | tuple)
        else [optimizers]
    )


def move_to_parameters(optimizer: Optimizer) -> None:
    """Put the optimizer's state on its parameters' device, which only loading does."""
    optimizer.load_state_dict(optimizer.state_dict())


def trained_by(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """List each trainable parameter once, including those outside the module, such as a loss's own."""
    parameters = (each for optimizer in optimizers for each in parameters_of(optimizer))
    return list({id(each): each for each in parameters if each.requires_grad}.values())


def trained_outside(module: nn.Module, optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """List the trainable parameters that are not the module's, such as a loss's own."""
    own = set(map(id, module.parameters()))
    return [each for each in trained_by(optimizers) if id(each) not in own]


def trained_loss(parts: Mapping[str, Any], losses: Sequence[Any]) -> Any:
    """Return a fit's loss if its optimizers may have changed it, and otherwise None.

    Args:
        parts: The user's objects.
        losses: Each label's loss, which stand for the loss if ``loss_constructors`` made them.
    """
    if not trained_outside(parts["model"], listed(parts["optimizer"])):
        return None
    return parts["loss"] if parts["loss"] is not None else list(losses) if len(losses) > 1 else losses[0]


class OtherParameters:
    """Gives the parameters of ``trained_outside`` a state, which is loaded in place."""

    KEY = "other_parameters"  # Checkpoints up to format version 4 do not have it.

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> None:
        self.tensors = trained_outside(module, optimizers)

    def state_dict(self) -> list[torch.Tensor]:
        return [each.detach() for each in self.tensors]

    def load_state_dict(self, saved: list[torch.Tensor]) -> None:
        for own, values in zip(self.state_dict(), saved, strict=True):
            own.copy_(values)


def check_optimizer(optimizer: Any, module: nn.Module) -> None:
    """Refuse anything but an optimizer instance that holds some of the module's parameters."""
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(
            "A plain module needs an optimizer, which must be an instance such as "
            f"torch.optim.Adam(model.parameters()), but got {optimizer!r}. Or pass optimizer_fn or "
            "learning_rate."
        )
    own = {id(parameter) for parameter in module.parameters()}
    if own.isdisjoint(map(id, parameters_of(optimizer))):
        raise ValueError(
            f"The {type(optimizer).__name__} optimizer holds none of the parameters of the "
            f"{type(module).__name__} that is trained, so nothing would be learnt. Build it from that "
            "model's parameters()."
        )


def build_optimizers(optimizer_fn: Callable[[nn.Module], Any], module: nn.Module) -> Any:
    """Call the user's ``optimizer_fn``, and return its optimizer, or a list of several.

    Raises:
        ValueError: If that is not one or more optimizers that can share the module's updates.
    """
    made = optimizer_fn(module)
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ValueError(
            "optimizer_fn must return an optimizer or a list of them, but returned "
            f"{[type(each).__name__ for each in optimizers]}. A scheduler belongs in scheduler_fn."
        )
    names = {id(each): name for name, each in module.named_parameters()}
    held = Counter(key for each in optimizers for key in {*map(id, parameters_of(each))})
    if names.keys().isdisjoint(held):
        raise ValueError(
            "The optimizers of optimizer_fn hold none of the parameters of the network that it is given, so "
            "nothing would be learnt. Build them from the function's argument."
        )
    if twice := [names.get(key, "one outside the network") for key, count in held.items() if count > 1]:
        raise ValueError(
            f"The parameters {reprlib.repr(twice)} are in more than one optimizer of optimizer_fn, so each "
            "update would move them twice. Give each parameter to one, or alternate the steps in a train_fn."
        )
    for optimizer in optimizers:
        check_unscheduled(optimizer, "Build the scheduler in scheduler_fn.")
        if len(optimizers) > 1 and needs_closure(optimizer):
            raise ValueError(
                f"{type(optimizer).__name__} runs the batches itself, so it must be the only optimizer that "
                "optimizer_fn returns. To use it beside another, write the loop as a train_fn."
            )
    left = [name for name, each in module.named_parameters() if each.requires_grad and id(each) not in held]
    if left and worker_context.rank() == 0:
        warn(
            f"No optimizer of optimizer_fn holds the parameters {reprlib.repr(left)}, so they stay as they "
            "are. If that is meant, call requires_grad_(False) on them, which also saves their gradients."
        )
    return optimizers if len(optimizers) > 1 else optimizers[0]


def needs_closure(optimizer: Any) -> bool:
    """Tell whether the optimizer computes the loss itself, as L-BFGS does for its search."""
    if not isinstance(optimizer, Optimizer):
        return False
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return isinstance(optimizer, torch.optim.LBFGS) or (
        closure is not None and closure.default is closure.empty
    )


def check_unscaled_loss(optimizer: Any) -> None:
    """Refuse an optimizer that needs a closure. The driver calls this if the fit computes in float16."""
    if needs_closure(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} needs a closure, which the loss scaling of float16 does not allow. "
            "Pass mixed_precision='bfloat16', or train in full precision."
        )


def schedulers_in(holder: Any, optimizer: Optimizer, module: nn.Module) -> list[LRScheduler]:
    """Find the optimizer's outermost schedulers in the pickle of ``holder``, such as a function."""
    finder = _SchedulerFinder(module)
    finder.dump(holder)
    found = [each for each in finder.found if getattr(each, "optimizer", None) is optimizer]
    inner = {id(each) for outer in found for each in internals.inner_schedulers(outer)}
    return [each for each in found if id(each) not in inner]


def is_scheduled(optimizer: Optimizer) -> bool:
    """Tell whether a scheduler is attached to the optimizer. That may take a search of all objects."""
    # ReduceLROnPlateau leaves no trace on the optimizer, so it is found among the objects that refer to that.
    return internals.has_scheduler(optimizer) or any(
        "num_bad_epochs" in attributes and attributes.get("optimizer") is optimizer
        for referrer in gc.get_referrers(optimizer)
        for attributes in [vars(referrer) if issubclass(type(referrer), LRScheduler) else referrer]
        if type(attributes) is dict
    )


def check_unscheduled(optimizer: Optimizer, remedy: str) -> None:
    """Refuse an optimizer that has a scheduler. The driver calls this if nothing would step one."""
    # A saved or copied optimizer has lost its scheduler, and only keeps the key that this added. One that
    # has trained may have the key from a checkpoint, and can go on at any rate but 0.
    has_trained = any(state and state.get("step", 1) for state in optimizer.state.values())
    is_lost = any("initial_lr" in group for group in optimizer.param_groups) and not (
        has_trained and any(group["lr"] for group in optimizer.param_groups)
    )
    if is_lost or is_scheduled(optimizer):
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


def learning_rate(optimizer: Any, keys: Iterable[str] = ("lr",)) -> float | None:
    """Return the first group's rate, under the first of ``keys`` that it has, or None if it has none."""
    groups = getattr(optimizer, "param_groups", None) or [{}]
    rate = next((groups[0][key] for key in keys if key in groups[0]), None)
    return None if rate is None else float(rate)


def scale_learning_rates(
    factor: float, optimizers: Iterable[Optimizer], schedulers: Iterable[Any] = ()
) -> None:
    """Multiply every rate that the optimizers and the schedulers hold, floors included."""
    if factor == 1:
        return
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group.update({name: group[name] * factor for name in GROUP_RATES if group.get(name) is not None})
    for scheduler in schedulers:
        scheduler.load_state_dict(_scaled(scheduler.state_dict(), factor))


def _scaled(state: dict[str, Any], factor: float) -> dict[str, Any]:
    scaled: dict[str, Any] = {
        name: [each * factor for each in rates] if isinstance(rates, list | tuple) else rates * factor
        for name in _SCHEDULER_RATES
        if (rates := state.get(name)) is not None
    }
    if (key := internals.INNER_SCHEDULERS) in state:
        scaled[key] = [_scaled(inner, factor) for inner in state[key]]
    return state | scaled
