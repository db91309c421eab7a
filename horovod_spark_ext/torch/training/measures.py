"""Turns a plain module's results on its batches into what its loop logs: the loss and the metrics."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch.metrics import group_name, in_float64, own_names
from horovod_spark_ext.torch.named_metrics import NAMED_METRICS, NamedMetric
from horovod_spark_ext.torch.objective import Evaluation, Objective, takes_classes
from horovod_spark_ext.torch.padded_labels import real_items, with_mask
from horovod_spark_ext.torch.training.logs import Logs, Tally
from horovod_spark_ext.training.torch_worker import Worker, to_numpy
from horovod_spark_ext.training.weighting import Term, WholeSetLoss, WholeSetMetrics


class Measures(Tally):
    """Measures the batches of training or of validation. Log ``objects`` first, then what ``add`` returns.

    The loss is the one that a single call on all the rows would give. A plain function is applied to the
    whole validation set. In training, where the weights change between batches, it gives a number a batch.

    Args:
        worker: This rank.
        objective: It has the label columns and their losses.
        groups: The result of ``metric_groups``.
        validates: Whether the batches are those of validation.
        prefix: What each name begins with.

    Attributes:
        objects: This tally, and a copy of each of the user's torchmetrics objects, by name.
    """

    def __init__(
        self,
        worker: Worker,
        objective: Objective,
        groups: Sequence[Sequence[Any]],
        *,
        validates: bool = False,
        prefix: str = "",
    ) -> None:
        self._labels, self._device, self._prefix = objective.targets.columns, worker.device, prefix
        self._names, self._loss = own_names(groups, self._labels), WholeSetLoss()
        self.objects: dict[str, Any] = {f"{prefix}loss": self}
        self._named: dict[str, tuple[int, NamedMetric]] = {}
        self._stateful: list[tuple[int, _Stateful]] = []
        self._functions: dict[str, tuple[int, Callable[..., Any]]] = {}
        self._has_classes = list(map(takes_classes, objective.losses))
        self._types: dict[int, list[torch.dtype | None]] = {}
        whole: dict[int, dict[str, Callable[..., Any]]] = {}
        for number, group in enumerate(groups):
            for index, (label, metric) in enumerate(zip(self._labels, group, strict=True)):
                name = self._names[group_name(number, label)]
                if isinstance(metric, str):
                    self._named[name] = index, NAMED_METRICS[metric](metric, label, objective.losses[index])
                elif hasattr(type(metric), "metric_state"):
                    self.objects[prefix + name] = stateful = _Stateful(metric).to(self._device)
                    self._stateful.append((index, stateful))
                elif validates:
                    whole.setdefault(index, {})[name] = partial(self._on_arrays, index, metric)
                else:
                    self._functions[prefix + name] = index, metric
        self._whole_sets = {index: WholeSetMetrics(whole[index], worker.context.size) for index in whole}

    @torch.no_grad()
    def add(self, result: Evaluation, rows: int) -> dict[str, torch.Tensor]:
        """Add a batch, and return the numbers to log. A filler has 0 ``rows``, and only gives types."""
        outputs, labels, masks = result.outputs, result.labels, result.masks

        def items(index: int) -> tuple[Any, Any]:
            """Our own metrics and torchmetrics get no padding. A function may want whole lists."""
            return real_items(
                outputs[index], labels[index], masks.get(index), has_classes=self._has_classes[index]
            )

        for index, whole_set in self._whole_sets.items():
            pair = [outputs[index], labels[index], *([masks[index]] if index in masks else [])]
            self._types[index] = [each.dtype if torch.is_tensor(each) else None for each in pair]
            if rows:
                whole_set.add([_as_array(each) for each in pair], rows)
        if not rows:
            return {}
        self._loss.add([Term(in_float64(value), count) for value, count in result.terms])
        for index, named in self._named.values():
            named.add(*items(index))
        for index, stateful in self._stateful:
            output, label = items(index)
            stateful.update(output.detach(), label)
        return {
            name: _number(with_mask(function, masks.get(index))(outputs[index].detach(), labels[index]))
            for name, (index, function) in self._functions.items()
        }

    @torch.no_grad()
    def finish(self, collectives: Collectives) -> dict[str, float]:
        # The metrics that `Logs` adds up get their places here, so that all come in the user's order.
        values = {"loss": self._loss.finish(collectives), **dict.fromkeys(self._names.values(), math.nan)}
        for whole_set in self._whole_sets.values():
            values |= whole_set.finish(collectives)
        values |= {name: named.finish(collectives) for name, (_, named) in self._named.items()}
        return {self._prefix + name: value for name, value in values.items()}

    def state_dict(self) -> dict[str, Any]:
        named = {name: each.state_dict() for name, (_, each) in self._named.items()}
        return {"loss": self._loss.state_dict(), "named": named}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loss.load_state_dict(state["loss"])
        for name in state["named"].keys() & self._named.keys():
            self._named[name][1].load_state_dict(state["named"][name])

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._loss.add_state(state["loss"])
        for name in state["named"].keys() & self._named.keys():
            self._named[name][1].add_state(state["named"][name])

    def renamed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        # A lambda goes by its group and label, as every metric did up to format version 4.
        return {self._names.get(name, name): each for name, each in stored.items()}

    def upgraded(self, old: Mapping[str, Any]) -> dict[str, Any]:
        """Convert what format versions up to 5 kept of a training phase into the state of ``Logs``."""
        sums, stateful, rows = self.renamed(old["sums"]), old["stateful"], old["rows"]
        # Version 2 has one sum for all the labels.
        terms = [(sums.get("loss", 0), rows)] + [(0, rows)] * (len(self._labels) - 1)
        return {
            "sums": {name: (total, rows) for name, total in sums.items() if name in self._functions},
            "metrics": {name: [[state]] for name, state in stateful.items()},
            "tallies": {"loss": {"loss": old.get("loss", {"terms": terms}), "named": old.get("named", {})}},
        }

    def _on_arrays(self, index: int, function: Callable[..., Any], *arrays: NDArray[Any]) -> torch.Tensor:
        """Call a metric with the types that a batch has. It gets copies, since it may change them."""
        given = [
            array.tolist() if dtype is None else torch.tensor(array, dtype=dtype, device=self._device)
            for array, dtype in zip(arrays, self._types[index], strict=True)
        ]
        return _number(with_mask(function, *given[2:] or [None])(*given[:2]))


class EpochMetrics:
    """Logs ``Measures`` where there is no ``TrainContext``: in ``evaluate``, and under Lightning."""

    def __init__(self, measures: Measures, collectives: Collectives) -> None:
        self._measures, self._logs = measures, Logs(collectives)
        self._log(measures.objects, 1)

    def add(self, result: Evaluation, rows: int) -> None:
        self._log(self._measures.add(result, rows), rows)

    def finish(self) -> dict[str, float]:
        """Reduce the values, which are then the same on every rank, and start a new phase."""
        values = self._logs.reduce()
        self._logs.reset()
        self._log(self._measures.objects, 1)
        return values

    def state_dict(self) -> dict[str, Any]:
        return self._logs.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._logs.load_state_dict(state if "tallies" in state else self._measures.upgraded(state))

    def add_state(self, state: Mapping[str, Any]) -> None:
        self._logs.add_state(state if "tallies" in state else self._measures.upgraded(state))

    def _log(self, values: Mapping[str, Any], rows: int) -> None:
        for name, value in values.items():
            self._logs.add(name, value, rows, None)


class _Stateful(nn.Module):
    """Holds a fresh copy of a torchmetrics object, and gives the mean of its values."""

    def __init__(self, metric: Any) -> None:
        super().__init__()
        self.metric: Any = copy.deepcopy(metric)
        self.reset()

    def update(self, output: torch.Tensor, label: Any) -> None:
        # Classes reach some losses as floats, and these metrics refuse that.
        is_classifier = ".classification." in type(self.metric).__module__
        self.metric.update(output, label.long() if is_classifier else label)

    def compute(self) -> torch.Tensor:
        return _number(self.metric.compute())

    def reset(self) -> None:
        self.metric.reset()


def _as_array(values: Any) -> Any:
    return to_numpy(values) if torch.is_tensor(values) else np.fromiter(values, dtype=object)


def _number(value: Any) -> torch.Tensor:
    return torch.as_tensor(value, dtype=torch.float64).mean()
