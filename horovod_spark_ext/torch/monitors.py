"""Checks a fit's losses and sample weights. Both accumulate on the device, so no step waits for the host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.training.fit_state import DivergedError, FitState, LossRecord
from horovod_spark_ext.training.weighting import check_sample_weights

# Losses are added up this many at a time, which costs far less than a few small kernels in every step.
_CHUNK = 256
_NEVER = 2**62


class LossMonitor:
    """Tracks one rank's losses to detect divergence. Build it once the module has its first weights."""

    def __init__(self, module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> None:
        self._module, self._optimizers = module, list(optimizers)
        # Weights that start out non-finite are exempt, since a mask may hold -inf by design.
        self._never_finite = {id(each) for each in self._weights() if not torch.isfinite(each).all()}
        self._first: torch.Tensor | None = None
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._pending: list[tuple[torch.Tensor, int]] = []
        self._total: Any = 0.0
        self._bad_step: Any = _NEVER
        self._count = self._step = 0

    def add(self, loss: Any, step: int) -> None:
        """Record the loss of the epoch's ``step``, counted from 1. Its mean over ranks is the step's loss."""
        value = torch.as_tensor(loss).detach().double()
        self._pending.append((value.mean() if value.ndim else value, step))
        self._first = self._pending[0][0] if self._first is None else self._first
        self._step = step
        if len(self._pending) >= _CHUNK:
            self._add_up()

    def mean(self) -> torch.Tensor | None:
        """Return this rank's mean loss in the epoch so far."""
        self._add_up()
        return self._total / self._count if self._count else None

    def record(self) -> LossRecord:
        """Copy the results to the host, which waits for the device."""
        mean, bad_step = self.mean(), int(self._bad_step)
        weights = (each for each in self._weights() if id(each) not in self._never_finite)
        return LossRecord(
            first=None if self._first is None else float(self._first),
            mean=None if mean is None else float(mean),
            bad_step=None if bad_step == _NEVER else bad_step,
            weights_are_finite=all(torch.isfinite(each).all() for each in weights),
        )

    def check(self, fit_state: FitState, collectives: Collectives, step: int) -> None:
        """Raise ``DivergedError`` on every rank, or on none. All call it before each checkpoint."""
        fit_state.check_divergence(collectives.allgather_object(self.record()), step)

    @contextmanager
    def explaining_errors(self, fit_state: FitState) -> Iterator[None]:
        """Report divergence in place of an error that came after it, such as a metric's refusal of NaN."""
        try:
            yield
        except DivergedError:
            raise
        except Exception as error:
            try:
                record = self.record()
            except RuntimeError:  # The device itself has failed.
                raise error from None
            if record.bad_step is not None or not record.weights_are_finite:
                fit_state.check_divergence([record], self._step)
            raise

    def _add_up(self) -> None:
        if not self._pending:
            return
        device = self._pending[-1][0].device
        values = torch.stack([value.to(device) for value, _ in self._pending])
        steps = torch.tensor([step for _, step in self._pending]).to(device, non_blocking=True)
        self._bad_step = steps.masked_fill(values.isfinite(), _NEVER).min().clamp(max=self._bad_step)
        self._total = self._total + values.sum()
        self._count += len(values)
        self._pending = []

    def _weights(self) -> list[torch.Tensor]:
        statistics = (each for name, each in self._module.named_buffers() if "running_" in name)
        found = {id(each): each for each in (*self._module.parameters(), *trained_by(self._optimizers))}
        return [
            each
            for each in (*found.values(), *statistics)
            if not is_lazy(each) and each.layout == torch.strided and each.is_floating_point()
        ]


class SampleWeightMonitor:
    """Refuses sample weights that are negative or all 0, as they reach the loss.

    A transformation or a loader may have made them, so the check of the stored column is not enough.

    Args:
        column: The weight column. With None, nothing is checked or sent.
        fit_state: The fit's state before this worker's first step, or None for one round of validation.
    """

    def __init__(self, column: str | None, fit_state: FitState | None = None) -> None:
        self._column, self._fit_state = column, fit_state
        self._sees_whole_fit = fit_state is not None and (fit_state.epoch, fit_state.step) == (
            fit_state.first_epoch,
            0,
        )
        self._range: tuple[torch.Tensor, torch.Tensor] | None = None
        self._rows = 0

    def add(self, weights: torch.Tensor | None) -> None:
        """Record a batch's weights. The caller must leave stand-in batches out."""
        if weights is None or not weights.numel():
            return
        least, greatest = torch.aminmax(weights.detach().double())
        if self._range is not None:
            least, greatest = least.fmin(self._range[0]), greatest.fmax(self._range[1])
        self._range = least, greatest
        self._rows += len(weights)

    def check(self, collectives: Collectives, step: int = 0) -> None:
        """Raise on all ranks or on none. All call it after a validation, or before ``step``'s checkpoint."""
        if self._column is None:
            return
        own = [float(each) for each in self._range or ()]
        ranges, rows = zip(*collectives.allgather_object((own, self._rows)), strict=True)
        has_seen_all = True
        if (fit_state := self._fit_state) is not None:
            ends_fit = fit_state.epoch + 1 >= fit_state.last_epoch and step >= fit_state.epoch_steps
            has_seen_all = sum(rows) >= fit_state.reader_options.train.num_rows or (
                ends_fit and self._sees_whole_fit
            )
        check_sample_weights(
            self._column, [each for pair in ranges for each in pair], has_seen_all=has_seen_all
        )
