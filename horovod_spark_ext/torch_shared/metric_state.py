"""Takes a stand-in validation batch back out of torchmetrics objects."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch

Snapshot = list[tuple[Any, dict[str, Any]]]


def snapshot(metrics: Iterable[Any]) -> Snapshot:
    return [(metric, copy.deepcopy(metric.metric_state)) for metric in metrics]


def restore(states: Snapshot) -> None:
    for metric, state in states:
        for name, value in state.items():
            # An empty list has no type or shape, and gathering it with other ranks' rows aborts Gloo.
            added = getattr(metric, name) if isinstance(value, list) and not value else []
            no_rows = [each[:0] for each in added if torch.is_tensor(each) and each.ndim]
            setattr(metric, name, no_rows or value)
