"""Names a plain module's metrics, and checks a rank's losses and sample weights.

The checks accumulate on the device, so no step waits for the host. Ranks communicate only when a phase ends
or before a checkpoint.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from horovod_spark_ext.torch.named_metrics import NAMED_METRICS
from horovod_spark_ext.torch.objective import per_label
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.training.fit_state import DivergedError, FitState, LossRecord
from horovod_spark_ext.training.torch_worker import Worker
from horovod_spark_ext.training.weighting import check_sample_weights

VALIDATION_PREFIX = "val_"
# Losses are added up this many at a time, which costs far less than a few small kernels in every step.
_CHUNK = 256
_NEVER = 2**62
_WORD_START = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# An epoch's metrics and Lightning's loggers have these keys already, and `ctx.log` has such a parameter.
_TAKEN = ("loss", "train_loss", "epoch", "step", "count", "self")

MetricStates = list[tuple[Any, dict[str, Any]]]


def metric_groups(metrics: Any, labels: Sequence[str]) -> list[list[Any]]:
    """Normalize ``metrics`` to groups with one function or name for each label. A lone one is a group."""
    groups = metrics if isinstance(metrics, list | tuple) else [metrics]
    groups = [per_label("Each group of metrics", group, labels) for group in groups]
    for metric in (metric for group in groups for metric in group if not callable(metric)):
        if not isinstance(metric, str) or metric not in NAMED_METRICS:
            raise ValueError(
                f"metrics must hold functions of (output, label), torchmetrics objects or the names "
                f"{list(NAMED_METRICS)}, but got {metric!r}."
            )
    return groups


def metric_states(metrics: Iterable[Any]) -> MetricStates:
    """Copy the states of torchmetrics objects, so that a stand-in batch can be undone."""
    return [(metric, copy.deepcopy(metric.metric_state)) for metric in metrics]


def load_metric_states(states: MetricStates) -> None:
    for metric, state in states:
        for name, value in state.items():
            # An empty list has no type or shape, and gathering it with other ranks' rows aborts Gloo.
            added = getattr(metric, name) if isinstance(value, list) and not value else []
            no_rows = [each[:0] for each in added if torch.is_tensor(each) and each.ndim]
            setattr(metric, name, no_rows or value)


def metric_names(groups: Sequence[Sequence[Any]], labels: Sequence[str], training_loss: str) -> list[str]:
    """List the names in the metrics of an epoch that validates."""
    own = list(own_names(groups, labels).values())
    return [training_loss, *own, *(VALIDATION_PREFIX + name for name in ("loss", *own))]


def with_own_names(
    epochs: Sequence[Mapping[str, float]], groups: Sequence[Sequence[Any]], labels: Sequence[str]
) -> list[dict[str, float]]:
    """Rename the metrics of the epochs that an earlier release ran, which go by their group and label."""
    names = own_names(groups, labels)
    names |= {VALIDATION_PREFIX + old: VALIDATION_PREFIX + own for old, own in names.items()}
    return [{names.get(name, name): value for name, value in epoch.items()} for epoch in epochs]


def history_of(
    epochs: Sequence[Mapping[str, float]], groups: Sequence[Sequence[Any]], labels: Sequence[str]
) -> list[dict[str, Any]]:
    """Arrange flat epoch metrics in the shape of ``horovod.spark``'s history."""
    own = own_names(groups, labels)
    names = [[group_name(number, label) for label in labels] for number in range(len(groups))]

    def phase(epoch: Mapping[str, float], prefix: str) -> dict[str, Any]:
        values = {name: epoch.get(prefix + own[name]) for name in own}
        found = [{name: values[name] for name in group if values[name] is not None} for group in names]
        return {"loss": epoch[f"{prefix}loss"], "all_metrics": found}

    phases = {"train": "", "validation": VALIDATION_PREFIX}
    return [
        {"epoch": epoch["epoch"]}
        | {key: phase(epoch, prefix) for key, prefix in phases.items() if f"{prefix}loss" in epoch}
        for epoch in epochs
    ]


def group_name(group: int, label: str) -> str:
    return f"group_{group}_{label}"


def own_names(groups: Sequence[Sequence[Any]], labels: Sequence[str]) -> dict[str, str]:
    """Map each metric's name in ``horovod.spark`` to its own. One with no name of its own keeps the first."""
    found = {}
    for number, group in enumerate(groups):
        for label, metric in zip(labels, group, strict=True):
            function = metric.func if isinstance(metric, partial) else metric
            own = (
                metric if isinstance(metric, str) else getattr(function, "__name__", type(function).__name__)
            )
            name = _WORD_START.sub("_", own).lower()
            if name.isidentifier():
                found[number, label] = f"{label}_{name}" if len(labels) > 1 else name
    counts = Counter([*found.values(), *_TAKEN])
    wanted = {key: name if counts[name] == 1 else f"{name}_{key[0]}" for key, name in found.items()}
    # No name may be another's, nor look like a validation value.
    counts = Counter(wanted.values())
    kept = {key: n for key, n in wanted.items() if counts[n] == 1 and not n.startswith(VALIDATION_PREFIX)}
    keys = [(number, label) for number in range(len(groups)) for label in labels]
    return {group_name(*key): kept.get(key, group_name(*key)) for key in keys}


def in_float64(value: torch.Tensor) -> float | torch.Tensor:
    """Return a scalar to keep. A float is far cheaper than a tensor, but reading a GPU's would wait."""
    return value.item() if type(value) is torch.Tensor and value.is_cpu else value.detach().double()


class TrainingMonitor:
    """Checks one rank's steps for divergence and bad sample weights. Build it before the worker's first."""

    def __init__(self, worker: Worker, fit_state: FitState) -> None:
        self._collectives, self._fit_state = worker.collectives, fit_state
        self._weights: Callable[[], list[torch.Tensor]] = list  # There are none until `watching`.
        self._never_finite: set[int] = set()
        self._sample_weights = SampleWeightMonitor(worker)
        self._sees_whole_fit = fit_state.epoch == fit_state.first_epoch and not fit_state.step
        self._first: float | torch.Tensor | None = None
        self._is_unchecked = False
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._pending: list[tuple[float | torch.Tensor, int]] = []
        self._total: Any = 0.0
        self._bad_step: Any = _NEVER
        self._count = self._step = 0

    def add(self, step: int, loss: Any, sample_weights: torch.Tensor | None) -> None:
        """Record the epoch's ``step``, from 1. The mean of any ``loss`` over ranks is the step's loss."""
        self._step, self._is_unchecked = step, True
        self._sample_weights.add(sample_weights)
        if loss is None:
            return
        value = loss if isinstance(loss, torch.Tensor) else torch.as_tensor(loss)
        self._pending.append((in_float64(value.detach().double().mean() if value.ndim else value), step))
        self._first = self._pending[0][0] if self._first is None else self._first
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
            weights_are_finite=all(map(_is_finite, weights)),
        )

    def check(self) -> None:
        """Raise on every rank or on none. All call it before each checkpoint, so that no bad one is written.

        It does nothing if no step has run since the last check.
        """
        if not self._is_unchecked:
            return
        self._is_unchecked, fit_state = False, self._fit_state
        is_whole_fit = self._sees_whole_fit and fit_state.ends_with(self._step)
        self._sample_weights.check(0 if is_whole_fit else fit_state.reader_options.train.num_rows)
        fit_state.check_divergence(self._collectives.allgather_object(self.record()), self._step)

    @contextmanager
    def watching(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> Iterator[None]:
        """Watch the weights from their first values on.

        Divergence is reported in place of an error that came after it, such as a metric's refusal of NaN.
        """
        self._weights = partial(_floating_weights, module, list(optimizers))
        # Weights that start out non-finite are exempt, since a mask may hold -inf by design.
        self._never_finite = {id(each) for each in self._weights() if not _is_finite(each)}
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
                self._fit_state.check_divergence([record], self._step)
            raise

    def _add_up(self) -> None:
        if not self._pending:
            return
        losses = [torch.as_tensor(value, dtype=torch.float64) for value, _ in self._pending]
        device = losses[-1].device
        values = torch.stack([value.to(device) for value in losses])
        steps = torch.tensor([step for _, step in self._pending]).to(device, non_blocking=True)
        self._bad_step = steps.masked_fill(values.isfinite(), _NEVER).min().clamp(max=self._bad_step)
        self._total = self._total + values.sum()
        self._count += len(values)
        self._pending = []


def _is_finite(weight: Any) -> bool:
    """Look only at this rank's part of a sharded weight, since a rank that has failed checks alone."""
    values = (weight.to_local() if hasattr(weight, "to_local") else weight).detach()
    # A finite sum proves it in one pass and without a copy. Finite values can overflow a sum, though.
    return (values.element_size() > 1 and bool(values.sum().isfinite())) or bool(values.isfinite().all())


def _floating_weights(module: nn.Module, optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    statistics = (each for name, each in module.named_buffers() if "running_" in name)
    found = {id(each): each for each in (*module.parameters(), *trained_by(optimizers))}
    return [
        each
        for each in (*found.values(), *statistics)
        if not is_lazy(each) and each.layout == torch.strided and each.is_floating_point()
    ]


class SampleWeightMonitor:
    """Refuses sample weights that are negative or all 0, as they reach the loss.

    A transformation or a loader may have made them, so the check of the stored column is not enough.
    """

    def __init__(self, worker: Worker) -> None:
        self._column, self._collectives = worker.job.sample_weight_col, worker.collectives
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

    def check(self, whole_rows: int = 0) -> None:
        """Raise on all ranks or on none. Weights that are all 0 pass until ``whole_rows`` have been seen."""
        if self._column is not None:
            own = [float(each) for each in self._range or ()]
            ranges, rows = zip(*self._collectives.allgather_object((own, self._rows)), strict=True)
            extremes = [each for pair in ranges for each in pair]
            check_sample_weights(self._column, extremes, has_seen_all=sum(rows) >= whole_rows)
