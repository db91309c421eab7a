"""Tells logits from probabilities, by one rule for ``transform`` and for the metrics."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from data_loaders.decode.arrow import Array
from horovod_spark_ext.training.classes import Classes, listed

LOGITS, PROBABILITIES, LOG_PROBABILITIES = "logits", "probabilities", "log_probabilities"
# Probabilities that were computed in bfloat16 add up to 1 only this closely.
SUM_TOLERANCE = 0.02


def takes_logits(loss_at: Callable[[float, int], float]) -> bool:
    """Tell whether a loss, as a function of one output and its 0/1 label, separates the classes at 0.

    A loss on probabilities or on values is least at the label itself, and one on logits falls beyond it.
    """
    try:
        return loss_at(-3.0, 0) < loss_at(0.0, 0) and loss_at(3.0, 1) <= loss_at(1.0, 1) < loss_at(0.0, 1)
    except Exception:  # A loss on probabilities may refuse other numbers.
        return False


def kind_by_loss(loss_at: Callable[[float, int], float]) -> str | None:
    """Name what a loss takes a single output for, or return None if trying it does not show that."""

    def falls(start: float, end: float, label: int) -> bool:
        try:
            return loss_at(end, label) < loss_at(start, label)
        except Exception:
            return False

    if takes_logits(loss_at):
        return LOGITS
    is_least_at_label = not falls(0.0, -0.5, 0) and not falls(1.0, 1.5, 1)
    return PROBABILITIES if is_least_at_label and falls(0.25, 0.75, 1) and falls(0.75, 0.25, 0) else None


def output_kind(scores: Array, by_network: str | None, by_loss: str | None) -> str:
    """Decide what a classifier's ``scores``, of the shape [rows, outputs], are.

    ``by_network`` is what its last activation makes, and ``by_loss`` what its loss takes, where those are
    known. The values decide only what they prove: small logits look like probabilities.

    Raises:
        ValueError: If nothing tells.
    """
    is_outside = bool(((scores < 0) | (scores > 1)).any())
    if scores.shape[1] > 1:
        adds_up = not is_outside and not (abs(scores.sum(1) - 1) > SUM_TOLERANCE).any()
        return by_network or (PROBABILITIES if adds_up else LOGITS)
    if by_network in (PROBABILITIES, LOG_PROBABILITIES):
        return str(by_network)
    if kind := by_loss or by_network or (LOGITS if is_outside else None):
        return kind
    raise ValueError(
        "Neither the network's last activation nor its loss shows whether its output is a logit or a "
        'probability. Pass output_kind="logits" or "probabilities", or call the model\'s setOutputKind.'
    )


def check_kind(kind: str, width: int, wanted: str | None, loss: object) -> None:
    """Refuse outputs that cannot be trained as they are. ``wanted`` is what the loss takes, if known."""
    if (kind, width) == (LOG_PROBABILITIES, 1):
        raise ValueError("The network's only output is a log-probability. Return the logit in its place.")
    # Log-probabilities are logits too.
    if wanted not in (None, kind) and (wanted, kind) != (LOGITS, LOG_PROBABILITIES):
        raise ValueError(
            f"The network gives {kind.replace('_', '-')}, but the loss {loss} takes "
            f"{str(wanted).replace('_', '-')}. Change the network's last activation, or leave loss out. If "
            "the network does give what the loss takes, say so with output_kind."
        )


def check_width(width: int, classes: Classes) -> None:
    """Refuse a network that gives neither one value for each class, nor one for two classes."""
    if width != (count := len(classes)) and (width, count) != (1, 2):
        raise ValueError(
            f"The label {classes.column!r} has the {count:,} classes {listed(classes.labels)}, so the "
            f"network must give {'1 or 2' if count == 2 else f'{count:,}'} values a row, but it gives "
            f"{width:,}. A model_fn or a train_fn finds them in columns[{classes.column!r}].classes."
        )


def class_scores(output: Array, classes: Classes) -> Array:
    """Return a batch's output as [rows, outputs], and raise ``ValueError`` unless it suits the classes."""
    scores = output.reshape(len(output), -1)
    check_width(scores.shape[1], classes)
    if scores.dtype.kind != "f":
        raise ValueError(
            f'task="classification" needs a score for each class, but the network gives {scores.dtype}. '
            "Return its logits, and not the class that it has chosen."
        )
    return scores.astype(np.float64)
