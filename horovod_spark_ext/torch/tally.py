"""The loss and the metrics of one phase of an epoch, over the rows of all ranks."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch_shared import metric_state
from horovod_spark_ext.torch_shared.objective import per_label

VALIDATION_PREFIX = "val_"


def metric_groups(metrics: Any, labels: Sequence[str]) -> list[list[Any]]:
    """A function for each label in each group. A function on its own is a group."""
    groups = metrics if isinstance(metrics, list | tuple) else [metrics]
    groups = [per_label("Each group of metrics", group, labels) for group in groups]
    for metric in (metric for group in groups for metric in group if not callable(metric)):
        raise ValueError(f"metrics must hold functions of (output, label), but got {metric!r}.")
    return groups


class Tally:
    """A function's values are averaged by rows. A torchmetrics object merges its own state over ranks."""

    def __init__(self, groups: Sequence[Sequence[Any]], labels: Sequence[str], device: torch.device) -> None:
        self._metrics = {
            _name(number, label): (index, _fresh(metric, device) if _has_state(metric) else metric)
            for number, group in enumerate(groups)
            for index, (label, metric) in enumerate(zip(labels, group, strict=True))
        }
        self._sums: dict[str, Any] = {}
        self._rows = 0

    @torch.no_grad()
    def add(self, loss: Any, outputs: Sequence[Any], labels: Sequence[Any], rows: int) -> None:
        """A stand-in batch has 0 ``rows``. It only shows a metric the types of its state."""
        stateful = (metric for _, metric in self._metrics.values() if _has_state(metric))
        before = [] if rows else metric_state.snapshot(stateful)
        values = {"loss": loss}
        for name, (index, metric) in self._metrics.items():
            if _has_state(metric):
                # Classes reach some losses as floats, and these metrics refuse that.
                label = labels[index]
                is_classifier = ".classification." in type(metric).__module__
                metric.update(outputs[index].detach(), label.long() if is_classifier else label)
            else:
                values[name] = metric(outputs[index].detach(), labels[index])
        for name, value in values.items():
            self._sums[name] = self._sums.get(name, 0) + torch.as_tensor(value).double().mean() * rows
        self._rows += rows
        metric_state.restore(before)

    def loss(self) -> Any:
        """This rank's mean so far."""
        return self._sums["loss"] / self._rows if self._rows else None

    def state(self) -> dict[str, Any]:
        stateful = {name: each.metric_state for name, (_, each) in self._metrics.items() if _has_state(each)}
        return {"sums": self._sums, "rows": self._rows, "stateful": stateful}

    def load(self, state: Mapping[str, Any]) -> None:
        self._sums, self._rows = state["sums"], state["rows"]
        for name, values in state["stateful"].items():
            if name in self._metrics:
                metric_state.restore([(self._metrics[name][1], values)])

    def finish(self, collectives: Collectives) -> dict[str, float]:
        """The values, the same on every rank. The tally then starts afresh."""
        own = {name: float(total) for name, total in self._sums.items()}
        shares = collectives.allgather_object((own, self._rows))
        rows = sum(count for _, count in shares)
        values = {}
        metrics: dict[str, Any] = {"loss": None} | {name: each for name, (_, each) in self._metrics.items()}
        for name, metric in metrics.items():
            if _has_state(metric):
                values[name] = float(metric.compute().double().mean())
                metric.reset()
            else:
                values[name] = sum(sums.get(name, 0.0) for sums, _ in shares) / rows if rows else float("nan")
        self._sums, self._rows = {}, 0
        return values


def history_of(
    epochs: Sequence[Mapping[str, float]], groups: int, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """Flat epoch metrics in the shape of ``horovod.spark``'s history."""

    def phase(epoch: Mapping[str, float], prefix: str) -> dict[str, Any]:
        names = [[_name(number, label) for label in labels] for number in range(groups)]
        found = [{name: epoch[prefix + name] for name in group if prefix + name in epoch} for group in names]
        return {"loss": epoch[f"{prefix}loss"], "all_metrics": found}

    phases = {"train": "", "validation": VALIDATION_PREFIX}
    return [
        {"epoch": epoch["epoch"]}
        | {key: phase(epoch, prefix) for key, prefix in phases.items() if f"{prefix}loss" in epoch}
        for epoch in epochs
    ]


def _name(group: int, label: str) -> str:
    return f"group_{group}_{label}"


def _fresh(metric: Any, device: torch.device) -> Any:
    """The user may have fed theirs."""
    twin = copy.deepcopy(metric).to(device)
    twin.reset()
    return twin


def _has_state(metric: Any) -> bool:
    return hasattr(type(metric), "metric_state")
