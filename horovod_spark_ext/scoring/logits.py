"""Tells logits from probabilities, by one rule for ``transform`` and for the metrics."""

from __future__ import annotations

from collections.abc import Callable


def takes_logits(loss_at: Callable[[float, int], float]) -> bool:
    """Tell whether a loss, as a function of one output and its 0/1 label, separates the classes at 0.

    A loss on probabilities or on values is least at the label itself, and one on logits falls beyond it.
    """
    try:
        return loss_at(-3.0, 0) < loss_at(0.0, 0) and loss_at(3.0, 1) <= loss_at(1.0, 1) < loss_at(0.0, 1)
    except Exception:  # A loss on probabilities may refuse other numbers.
        return False
