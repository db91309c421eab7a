"""The one rule by which every framework chooses a fit's best epoch, and stops when none follows it."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

DEFAULT_MONITOR = "val_loss"
MODES = {
    "min": {
        *("loss", "err", "error", "crossentropy", "perplexity"),
        *("mae", "mape", "smape", "mse", "msle", "rmse", "rmsle", "rmspe"),
    },
    "max": {"acc", "accuracy", "auc", "auroc", "f1", "iou", "precision", "r2", "recall"},
}


def mode_of(monitor: str) -> str | None:
    """Tell from a metric's name whether its "min" or its "max" is best, if the name shows that."""
    words = set(re.findall(r"[a-z\d]+", monitor.lower()))
    modes = [mode for mode, names in MODES.items() if words & names]
    return modes[0] if len(modes) == 1 else None


def check_monitor(monitor: str, names: Collection[str]) -> None:
    """Raise ``ValueError`` unless ``monitor`` is among the ``names`` of an epoch's metrics."""
    if monitor not in names:
        similar = difflib.get_close_matches(monitor, names, n=1)
        remedy = f"Did you mean {similar[0]!r}?" if similar else "Monitor one of those, or log it."
        raise ValueError(f"monitor is {monitor!r}, but an epoch's metrics are {sorted(names)}. {remedy}")


@dataclass(frozen=True)
class EarlyStopping:
    """What the user asked for.

    Attributes:
        monitor: A name among an epoch's metrics.
        mode: Whether its "min" or its "max" is best.
        patience: The fit stops after this many measurements in a row that do not beat the best, and with 0
            after the first. With None it runs all its epochs.
        objective: The other settings that the values depend on, as text that is the same in any process.
    """

    monitor: str
    mode: str
    patience: int | None = None
    objective: str = ""


@dataclass(frozen=True)
class BestEpoch:
    """The epoch, counted from 0 over the run's fits, whose weights a fit returns. Models save the fields."""

    epoch: int
    monitor: str
    mode: str
    value: float


class EarlyStoppingState:
    """Follows the monitored metric from epoch to epoch. A tie keeps the earlier epoch, and NaN never wins.

    Args:
        rule: The user's settings.
        rows: Plain data that identifies the training and the validation rows.

    Attributes:
        best: The best epoch so far. None until the metric has been a number.
        is_measured: Whether any epoch of this fit has had the metric.
    """

    def __init__(self, rule: EarlyStopping, rows: list[Any]) -> None:
        self.rule = rule
        self.best: BestEpoch | None = None
        self.is_measured = False
        self._waited = 0
        # Two values can be compared only if all of this is the same.
        self._basis = [rule.monitor, rule.mode, rule.objective, *rows]

    @property
    def is_out_of_patience(self) -> bool:
        return self.rule.patience is not None and self._waited >= max(self.rule.patience, 1)

    def record(self, epoch: int, value: float) -> None:
        """Compare an epoch's value with the best."""
        self.is_measured, rule, best = True, self.rule, self.best
        is_better = best is None or (value < best.value if rule.mode == "min" else value > best.value)
        if is_better and not math.isnan(value):
            self.best, self._waited = BestEpoch(epoch, rule.monitor, rule.mode, value), 0
        else:
            self._waited += 1

    def state_dict(self) -> dict[str, Any]:
        """Return the state as plain data that JSON can hold."""
        best = None if self.best is None else [self.best.epoch, self.best.value]
        return {"basis": self._basis, "best": best, "waited": self._waited, "is_measured": self.is_measured}

    def load_state_dict(self, saved: Mapping[str, Any] | None) -> bool:
        """Go on from ``saved`` if its values can be compared with this fit's, and tell whether they can."""
        if saved is None or list(saved["basis"]) != self._basis:
            return False
        if saved["best"] is not None:
            epoch, value = saved["best"]
            self.best = BestEpoch(epoch, self.rule.monitor, self.rule.mode, value)
        self._waited, self.is_measured = saved["waited"], saved["is_measured"]
        return True

    def begin_fit(self, *, has_stopped: bool) -> None:
        """Start a later fit of the run. Patience that has ended one fit must not end the next one too."""
        self.is_measured = False
        if has_stopped or self.is_out_of_patience:
            self._waited = 0
