"""Rank 0's reports on a fit's steps and epochs: how fast they go, and how long the rest will take."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from horovod_spark_ext.runtime.progress import Report, send
from horovod_spark_ext.screen import duration

_BAR_SECONDS = 0.25

# Gives this rank's loss, or None. It is called only for a report, since it may have to wait for a GPU.
LossReader = Callable[[], Any]


class ThroughputMeter:
    """Times steps and epochs, and sends the driver its progress bar and lines.

    Args:
        verbose: 1 sends the bar, and 2 also sends ten lines an epoch.
        step_rows: The rows of one step, over all ranks.
        steps: The steps of a whole epoch.
        last_epoch: The number of epochs after which the fit ends.
    """

    def __init__(self, verbose: int, step_rows: int, steps: int, last_epoch: int) -> None:
        self._verbose, self._step_rows = verbose, step_rows
        self._steps, self._last_epoch = steps, last_epoch
        # When the first step ended and how many were left. That step may compile, so it is not timed.
        self._origin: tuple[float, int] | None = None
        self._bar_at = 0.0
        self._loss: LossReader | None = None
        self.begin_epoch(0, 0)

    def begin_epoch(self, epoch: int, step: int) -> None:
        """Start timing ``epoch``, counted from 0, of which ``step`` steps are already done."""
        self._began, self._epoch, self._first_step = time.perf_counter(), epoch, step

    def step(self, step: int, steps: int, loss: LossReader | None) -> None:
        """Note that ``step`` of ``steps`` is done, and send a report if one is due."""
        now, self._loss = time.perf_counter(), loss
        self._origin = self._origin or (now, self._steps_left(step))
        has_line = self._verbose > 1 and step % max(1, steps // 10) == 0
        if has_line or (self._verbose and now - self._bar_at >= _BAR_SECONDS):
            self._bar_at = now
            rows = (step - self._first_step) * self._step_rows
            details = self._details(now, rows, self._own_loss(), step)
            line = f"{self._title}  step {step}/{steps}  {details}" if has_line else ""
            send(Report(line, title=self._title, details=f"steps  {details}", step=step, steps=steps))

    def end_epoch(self, steps: int, rows: int, metrics: Mapping[str, float], *, is_last: bool) -> None:
        """Report the epoch's metrics. ``rows`` counts those trained on since ``begin_epoch``."""
        now = time.perf_counter()
        # A LightningModule need not log its loss.
        has_loss = any("loss" in name and not name.startswith("val") for name in metrics)
        values = metrics if has_loss else {**self._own_loss(), **metrics}
        details = self._details(now, rows, values, None if is_last else self._steps)
        line = f"{self._title}  {steps} steps  {now - self._began:.1f}s  {details}"
        send(Report(line, [{"epoch": self._epoch, **metrics}]))

    @property
    def _title(self) -> str:
        return f"Epoch {self._epoch + 1}/{self._last_epoch}"

    def _own_loss(self) -> dict[str, float]:
        loss = self._loss and self._loss()
        return {} if loss is None else {"loss": float(loss)}

    def _steps_left(self, step: int) -> int:
        return (self._last_epoch - self._epoch) * self._steps - step

    def _details(self, now: float, rows: int, values: Mapping[str, float], step: int | None) -> str:
        parts = [f"{rows / max(now - self._began, 1e-9):,.0f} rows/s"]
        parts += [f"{name}={value:.4g}" for name, value in values.items()]
        if step is not None and self._origin is not None:
            (then, left_then), left = self._origin, self._steps_left(step)
            if left_then > left:
                parts.append(f"{duration((now - then) * left / (left_then - left))} left")
        return "  ".join(parts)
