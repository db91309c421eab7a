"""Draws a fit's epoch metrics."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from horovod_spark_ext import extras

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curve = dict[int, float]  # By epoch, counted from 1 as on the screen.

_VALIDATION = "val|valid|validation"
_NAME = re.compile(
    rf"(?:({_VALIDATION})[_/]|train[_/])?(.+?)(?:[_/]({_VALIDATION})|[_/]train)?(?:_epoch)?", re.DOTALL
)
_MODES = {
    "min": {"loss", "error", "crossentropy", "mae", "mape", "mse", "rmse", "perplexity"},
    "max": {"acc", "accuracy", "auc", "auroc", "f1", "iou", "precision", "r2", "recall"},
}
_COLUMNS = 3
_MARKED_EPOCHS = 40  # With more, dots would hide the line.


def plot(
    epochs: Sequence[Mapping[str, float]],
    path: str | os.PathLike[str] | None,
    metrics: str | Sequence[str] | None,
    monitor: str | None,
    mode: str | None,
) -> Figure:
    curves: dict[str, Curve] = {}
    for epoch in epochs:
        for name, value in epoch.items():
            if name != "epoch":
                curves.setdefault(name, {})[int(epoch["epoch"]) + 1] = value
    if not curves:
        raise ValueError(
            "The model has no epoch metrics to plot. Only fit records them, and a LightningModule must "
            "self.log some."
        )
    panels = _panels(curves, [metrics] if isinstance(metrics, str) else metrics)
    if monitor is None:
        monitor, mode = _default_monitor(curves), mode or "min"
    best = _best_epoch(curves, monitor, mode)

    with extras.needing("plot"):
        from matplotlib import pyplot

    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    size = (1.5 + 4 * columns, 0.4 + 3.3 * rows)
    figure, grid = pyplot.subplots(rows, columns, figsize=size, squeeze=False, layout="constrained")
    for axes, (title, names) in zip(grid.flat, panels.items(), strict=False):
        _draw(axes, title, {name: curves[name] for name in names}, best)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    if monitor is not None and best is not None:
        figure.suptitle(f"Best epoch: {best}, with {monitor} {curves[monitor][best]:.4g}", parse_math=False)
    if path is not None:
        figure.savefig(path, dpi=150)
    # A notebook shows a cell's value, and then every figure that is still open.
    vars(figure)["_repr_mimebundle_"] = partial(_close_if_inline, figure)
    return figure


def _close_if_inline(figure: Figure, **_: Any) -> None:
    from matplotlib import pyplot

    if "inline" in pyplot.get_backend():
        pyplot.close(figure)


def _panels(curves: Mapping[str, Curve], wanted: Sequence[str] | None) -> dict[str, list[str]]:
    """The curves' names by quantity, with the losses first and training before validation."""
    panels: dict[str, list[str]] = {}
    for name in sorted(curves, key=lambda name: ("loss" not in name, _is_validation(name))):
        # Lightning logs a forked value under three names.
        is_twin = f"{name}_epoch" in curves or re.sub("_step$", "_epoch", name) in curves.keys() - {name}
        if not is_twin or name in (wanted or ()):
            panels.setdefault(_quantity(name), []).append(name)
    if wanted is None:
        return panels
    if not wanted or (unknown := [name for name in wanted if _quantity(name) not in panels]):
        problem = f"has no metric {unknown[0]!r}" if wanted else "needs a metric to plot"
        raise ValueError(f"The history {problem}. It has {list(curves)}.")
    return {_quantity(name): panels[_quantity(name)] for name in wanted}


def _default_monitor(curves: Mapping[str, Curve]) -> str | None:
    losses = [name for name in curves if "loss" in name and not name.endswith("_step")]
    return min(losses, key=lambda name: (not _is_validation(name), _quantity(name) != "loss"), default=None)


def _best_epoch(curves: Mapping[str, Curve], monitor: str | None, mode: str | None) -> int | None:
    if mode is not None and mode not in _MODES:
        raise ValueError(f"mode must be 'min' or 'max', but got {mode!r}.")
    if monitor is None:
        return None
    if monitor not in curves:
        raise ValueError(f"monitor must be one of {list(curves)}, but got {monitor!r}.")
    curve = {epoch: value for epoch, value in curves[monitor].items() if not math.isnan(value)}
    return (min if (mode or _mode_of(monitor)) == "min" else max)(curve, key=curve.__getitem__, default=None)


def _mode_of(monitor: str) -> str:
    words = set(re.findall(r"[a-z\d]+", monitor.lower()))
    modes = [mode for mode, names in _MODES.items() if words & names]
    if len(modes) != 1:
        raise ValueError(f"The name {monitor!r} does not tell what is best. Pass mode='min' or mode='max'.")
    return modes[0]


def _draw(axes: Any, title: str, curves: Mapping[str, Curve], best: int | None) -> None:
    from matplotlib.ticker import MaxNLocator

    for name, curve in curves.items():
        colour = "C1" if _is_validation(name) else "C0"
        marker = "." if len(curve) <= _MARKED_EPOCHS else ""
        axes.plot(list(curve), list(curve.values()), color=colour, marker=marker, label=name)
    if best is not None:
        axes.axvline(best, color="0.4", linestyle="--", linewidth=1, label="best epoch")
    values = [value for curve in curves.values() for value in curve.values() if math.isfinite(value)]
    if "loss" in title and values and 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)


def _is_validation(name: str) -> bool:
    match = _NAME.fullmatch(name)
    return match is not None and bool(match[1] or match[3])


def _quantity(name: str) -> str:
    match = _NAME.fullmatch(name)
    return name if match is None else match[2]
