"""What a resumed fit needs and Lightning's checkpoint does not hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import OneCycleLR

# Fine-tuning sets these once, in some epoch, and a new process would have them as they were at first.
_LAYER_FLAGS = ("training", "track_running_stats")


def flags_of(module: Any) -> dict[str, Any]:
    return {
        "parameters": {name: each.requires_grad for name, each in module.named_parameters()},
        "layers": {
            name: {flag: vars(layer)[flag] for flag in _LAYER_FLAGS if flag in vars(layer)}
            for name, layer in module.named_modules()
        },
    }


def set_flags(module: Any, flags: Mapping[str, Any]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(flags["parameters"].get(name, parameter.requires_grad))
    for name, layer in module.named_modules():
        vars(layer).update(flags["layers"].get(name, {}))


def optimizer_names(trainer: Any) -> list[str]:
    return [type(each).__name__ for each in trainer.optimizers]


def fit_cycles(trainer: Any, step: int) -> None:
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
                for phase in state["_schedule_phases"]
            ]
            config.scheduler.load_state_dict(
                state | {"last_epoch": length - left, "total_steps": length, "_schedule_phases": phases}
            )
