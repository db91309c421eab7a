"""The rule by which a fit has diverged, which is the same in every framework."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from data_loaders.stored_paths import public

# An epoch's mean loss may be this many times the larger of 1 and the first step's.
MAX_GROWTH = 1e6


@public("horovod_spark_ext")
class DivergedError(RuntimeError):
    """A loss or a weight is not finite, or the loss has grown a millionfold."""


@dataclass(frozen=True)
class LossRecord:
    """What one rank has seen. It is kept on the device, and read only before a checkpoint or an epoch's end.

    Attributes:
        first: The loss of the first step since the worker started. None if no step has given a loss.
        mean: The mean loss of the epoch so far, or None likewise.
        bad_step: The epoch's first step, counted from 1, whose loss was not finite.
        weights_are_finite: Whether every weight is finite now, apart from those that never were.
    """

    first: float | None = None
    mean: float | None = None
    bad_step: int | None = None
    weights_are_finite: bool = True


def first_loss_of(records: Sequence[LossRecord]) -> float | None:
    """The first step's loss over all ranks, or None if there is no finite one yet."""
    first = _mean(each.first for each in records)
    return first if first is not None and math.isfinite(first) else None


def check(records: Sequence[LossRecord], *, first_loss: float | None, epoch: int, step: int) -> None:
    """Raise if the fit has diverged. Every rank passes all ranks' records, so all of them raise together.

    Args:
        records: One for each rank.
        first_loss: The loss of the fit's first step, which a resumed fit has from its checkpoint.
        epoch: The epoch under way, counted from 0.
        step: The steps of that epoch that are done.

    Raises:
        DivergedError: If a loss or a weight is not finite, or the mean loss has grown past ``MAX_GROWTH``.
    """
    if bad_steps := [each.bad_step for each in records if each.bad_step is not None]:
        raise DivergedError(f"The loss is not finite at step {min(bad_steps)} of epoch {epoch + 1}.")
    where = f"by step {step} of epoch {epoch + 1}"
    if not all(each.weights_are_finite for each in records):
        raise DivergedError(f"A weight is no longer finite {where}.")
    if (mean := _mean(each.mean for each in records)) is None:
        return
    if not math.isfinite(mean):
        raise DivergedError(f"The mean loss is not finite {where}.")
    if first_loss is not None and mean > MAX_GROWTH * max(1.0, first_loss):
        raise DivergedError(
            f"The loss has grown from {first_loss:.3g} at the first step to a mean of {mean:.3g} {where}."
        )


def check_validation(metrics: Mapping[str, float], *, epoch: int, step: int) -> None:
    """Raise if an epoch's ``val_loss`` is not finite, since early stopping and tuners would misread it."""
    if not math.isfinite(metrics.get("val_loss", 0.0)):
        raise DivergedError(f"The validation loss is not finite after step {step} of epoch {epoch + 1}.")


def _mean(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return sum(known) / len(known) if known else None
