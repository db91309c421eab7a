"""Every private name of Lightning that this package uses. None of them has a public equivalent.

That includes the Trainer's loops, whose classes are private although their attributes have no underscore.
tests/lightning_api/test_internals.py checks each against both Lightning packages.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# Lightning installs its SIGTERM handler just before the barrier of this name, and calls no hook there.
BARRIER_AFTER_SIGNALS = "run-stage"


def scale_weight_averaging(factor: float, callbacks: Iterable[Any]) -> None:
    """Scale the rates from which ``StochasticWeightAveraging`` builds its scheduler in a later epoch."""
    for callback in callbacks:
        if (rates := getattr(callback, "_swa_lrs", None)) is not None and factor != 1:
            callback._swa_lrs = (
                rates * factor if isinstance(rates, float) else [each * factor for each in rates]
            )


def set_limits(trainer: Any, max_epochs: int, max_steps: int) -> None:
    """Change the limits of a running fit. The Trainer's own properties are read-only."""
    trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = max_epochs, max_steps


def end_restart(trainer: Any) -> None:
    """Clear the loop's "restarting" flag, with which it would skip parts of the next epoch."""
    # While max_steps is set, Lightning treats any value that is assigned to the flag as True.
    epoch_loop = trainer.fit_loop.epoch_loop
    max_steps, epoch_loop.max_steps = epoch_loop.max_steps, -1
    trainer.fit_loop.restarting = False
    epoch_loop.max_steps = max_steps


def rewind_to_epoch_start(checkpoint: dict[str, Any]) -> None:
    """Change a checkpoint from inside an epoch so that Lightning starts that epoch anew."""
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts["started"] = counts["processed"]


def skip_batches(trainer: Any, count: int) -> None:
    """Advance the epoch's ``batch_idx`` without drawing batches."""
    trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(count)


def replace_advance(trainer: Any, advance: Callable[[Callable[[], bool]], None]) -> None:
    """Have ``advance`` take each step. No hook lies between a step's last and the start of its validation.

    It gets a function that takes the step, and returns whether a validation follows on every rank.
    """
    loop = trainer.fit_loop.epoch_loop

    def step(fetcher: Any) -> bool:
        type(loop).advance(loop, fetcher)
        is_timed = getattr(trainer, "_val_check_time_interval", None) is not None
        return not (is_timed or trainer.should_stop) and bool(loop._should_check_val_fx(fetcher))

    loop.advance = lambda fetcher: advance(lambda: step(fetcher))


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Keep Lightning from asking rank 0 about SIGTERM before each step, which also waits for a GPU."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def mark_last_batch(trainer: Any) -> None:
    """Set ``is_last_batch``. Lightning derives it from the batches it fetched, which omits skipped ones."""
    trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True


def set_device_mesh(module: Any, mesh: Any) -> None:
    """Set what ``module.device_mesh`` gives, as ``ModelParallelStrategy`` does."""
    module._device_mesh = mesh


def set_device(module: Any, device: Any) -> None:
    """Set what ``device`` gives on a module and those inside it, without moving any weights."""
    for each in module.modules():
        if "_device" in vars(each):
            each._device = device
