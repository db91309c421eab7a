"""Shows a fit's epoch metrics: in TensorBoard and MLflow while it trains, and in a plot afterwards.

Each tracker runs on a thread beside the fit, so a slow or failing one neither stalls the workers nor costs
the model.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from data_loaders.storage import urls
from horovod_spark_ext import extras
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.stores import scratch
from horovod_spark_ext.training.early_stopping import MODES, BestEpoch, mode_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

Epochs = Sequence[Mapping[str, float]]
Curve = dict[int, float]  # By epoch, counted from 1 as on the screen.

_END_SECONDS = 60.0
_INTERRUPTED_SECONDS = 2.0

_FOLDER = "epochs"
_EVENT_FILE_BYTES = 4 << 10

# It is false during a check's fits, which are no experiments of the user's.
logs_to_mlflow = ContextVar("logs_to_mlflow", default=True)

RUN_TAG = "horovod_spark_ext.run_id"
# MLflow refuses a second value for a parameter, and the program may log `epochs` or `optimizer` itself.
_PREFIX = "estimator."
_REFUSED_IN_NAME = re.compile(r"[^\w\-. /]|^[./]|/$|(?<=/)[./]")
_MOST_CHARACTERS = 500
_RATE_NAMES = ("lr", "initial_lr", "learning_rate")

_VALIDATION = "val|valid|validation"
_METRIC_NAME = re.compile(
    rf"(?:({_VALIDATION})[_/]|train[_/])?(.+?)(?:[_/]({_VALIDATION})|[_/]train)?(?:_epoch)?", re.DOTALL
)
_COLUMNS = 3
_MARKED_EPOCHS = 40  # With more, dots would hide the line.


class Tracker(Protocol):
    """Records epochs somewhere. ``tracking`` calls all its methods on one thread of its own."""

    name: str

    def begin(self) -> None: ...

    def add(self, epochs: Epochs) -> None:
        """Record these epochs, each a dict of ``epoch`` and its metrics. Only a failed call is repeated."""

    def end(self, *, has_failed: bool) -> None: ...


@contextmanager
def tracking(tracker: Tracker, redact: Callable[[str], str]) -> Iterator[Callable[[Epochs], None]]:
    """Run ``tracker`` on its thread, and yield a function that queues epochs for it without waiting."""
    waiting: queue.SimpleQueue[Epochs | None] = queue.SimpleQueue()
    has_failed, has_warned = True, False

    @contextmanager
    def tolerated() -> Iterator[None]:
        nonlocal has_warned
        try:
            yield
        except Exception as error:
            level, has_warned = logging.DEBUG if has_warned else logging.WARNING, True
            reason = redact(f"{type(error).__name__}: {error}")
            logger.log(level, "Could not write to %s. The fit goes on. %s", tracker.name, reason)

    @tolerated()
    def work() -> None:
        tracker.begin()
        due: list[Mapping[str, float]] = []
        news: Epochs | None = ()
        while news is not None:
            news = waiting.get()
            due += news or ()
            if due and waiting.empty():
                with tolerated():  # Epochs that could not be written are tried again with the next ones.
                    tracker.add(due)
                    due.clear()
        tracker.end(has_failed=has_failed)

    thread = threading.Thread(target=work, name="tracking", daemon=True)
    thread.start()
    patience = _END_SECONDS
    try:
        yield waiting.put
        has_failed = False
    except KeyboardInterrupt:
        patience = _INTERRUPTED_SECONDS
        raise
    finally:
        waiting.put(None)
        thread.join(patience)
        if thread.is_alive():
            logger.warning("The last epochs have not reached %s after %g s.", tracker.name, patience)


def needs_new_event_file(run: Run, file: Path) -> bool:
    """Whether a writer should leave its file. A remote store cannot append, and gets all of it each epoch."""
    return not urls.is_local(run.path("")) and file.stat().st_size > _EVENT_FILE_BYTES


class TensorBoardTracker:
    """Writes an event file in the run's logs.

    It uses TensorBoard's record writer, because the event writer imports TensorFlow if that is installed.
    """

    name = "the TensorBoard logs"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._copy = run.store.sync_fn(run.run_id)
        self._written: set[float] = set()
        self._is_full = False

    def begin(self) -> None:
        self._scratch = scratch.new_folder()
        self._folder = Path(self._scratch.name, self._run.store.get_logs_subdir(), _FOLDER)
        self._folder.mkdir(parents=True)
        # TensorBoard reads a folder's files in the order of their names.
        stem = f"events.out.tfevents.{int(time.time())}.{self._run.attempt + 1:04d}"
        self._names = itertools.chain([stem], (f"{stem}.{number:06d}" for number in itertools.count(1)))
        self._open_file()

    def _open_file(self) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._file = self._folder / next(self._names)
        self._records = RecordWriter(self._file.open("wb"))
        self._write(file_version="brain.Event:2")

    def add(self, epochs: Epochs) -> None:
        if self._is_full:
            self._is_full = False
            self._records.close()
            self._file.unlink()
            self._open_file()
        for epoch in epochs:
            step = int(epoch["epoch"])
            if not self._written:
                # This makes readers forget what an interrupted fit wrote from here on.
                self._write(step=step, session_log={"status": "START"})
            if step not in self._written:
                values = [{"tag": f"{_FOLDER}/{name}", "simple_value": y} for _, name, y in _points([epoch])]
                self._write(step=step, summary={"value": values})
                self._written.add(step)
        self._records.flush()
        self._copy(self._scratch.name)
        self._is_full = needs_new_event_file(self._run, self._file)

    def end(self, *, has_failed: bool) -> None:
        self._records.close()
        self._scratch.cleanup()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


def active_mlflow_run() -> Any:
    """The ``RunInfo`` of the calling thread's active run, or None. It never imports MLflow to find out."""
    mlflow: Any = sys.modules.get("mlflow")
    active = mlflow.active_run() if hasattr(mlflow, "active_run") and logs_to_mlflow.get() else None
    return None if active is None else active.info


class MlflowTracker:
    """Logs to the MLflow run ``parent``. A trial gets a child run, and so does a fit after another run's."""

    name = "MLflow"

    def __init__(self, parent: Any, run_id: str, params: Mapping[str, Any], *, is_trial: bool) -> None:
        from mlflow import MlflowClient

        self._client, self._parent, self._run_id, self._is_trial = MlflowClient(), parent, run_id, is_trial
        self._params = dict(_flattened(params))
        self._target: str = parent.run_id

    def begin(self) -> None:
        from mlflow.entities import Param, RunTag

        found = self._client.get_run(self._target).data
        if self._is_trial or found.tags.get(RUN_TAG, self._run_id) != self._run_id:
            tags = {"mlflow.parentRunId": self._parent.run_id}
            child = self._client.create_run(self._parent.experiment_id, tags=tags, run_name=self._run_id)
            self._target, found = child.info.run_id, child.data
        named = {_name(_PREFIX + name): value[:_MOST_CHARACTERS] for name, value in self._params.items()}
        params = [Param(name, value) for name, value in named.items() if name not in found.params]
        self._client.log_batch(self._target, params=params, tags=[RunTag(RUN_TAG, self._run_id)])
        # An interrupted fit reports its earlier epochs again.
        names = [name for name in found.metrics if RUN_TAG in found.tags]
        histories = (self._client.get_metric_history(self._target, name) for name in names)
        self._logged = {(each.key, each.step) for history in histories for each in history}

    def add(self, epochs: Epochs) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(_name(name), value, now, step)
            for step, name, value in _points(epochs)
            if (_name(name), step) not in self._logged
        ]
        self._client.log_batch(self._target, metrics=metrics)

    def end(self, *, has_failed: bool) -> None:
        if self._target != self._parent.run_id:
            self._client.set_terminated(self._target, "FAILED" if has_failed else "FINISHED")


def _points(epochs: Epochs) -> list[tuple[int, str, float]]:
    """List each value with its epoch, counted from 0, and its metric's name."""
    return [(int(each["epoch"]), name, each[name]) for each in epochs for name in each if name != "epoch"]


def _name(text: str) -> str:
    return _REFUSED_IN_NAME.sub("_", text)[:250]


def _flattened(params: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in params.items():
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        yield name, str(_described(value))
        for key, setting in _settings(value).items():
            is_replaced = key in _RATE_NAMES and params.get("learning_rate") is not None
            if isinstance(setting, int | float) and not is_replaced:  # Text might be a secret.
                yield f"{name}.{key}", str(setting)


def _described(value: Any) -> Any:
    """Keep plain values, and replace any other object by its name, since its repr may hold anything."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return getattr(value, "__name__", type(value).__name__)


def _settings(value: Any) -> Mapping[str, Any]:
    """Return the settings of a torch or Keras optimizer, or the hyperparameters of a LightningModule."""
    if hasattr(value, "apply_gradients"):
        return dict(value.get_config())
    found = next(iter(getattr(value, "param_groups", ())), None) or getattr(value, "hparams", None)
    return found if isinstance(found, Mapping) else {}


def plot(
    epochs: Epochs,
    path: str | os.PathLike[str] | None,
    metrics: str | Sequence[str] | None,
    monitor: str | None,
    mode: str | None,
    chosen: BestEpoch | None = None,
) -> Figure:
    """Draw the epochs. ``HorovodModel.plot_history`` documents the other arguments and the errors.

    ``chosen`` is the epoch whose weights the model has, which is marked unless another rule is asked for.
    """
    curves: dict[str, Curve] = {}
    for step, name, value in _points(epochs):
        curves.setdefault(name, {})[step + 1] = value
    if not curves:
        raise ValueError(
            "The model has no epoch metrics to plot. Only fit records them, and a LightningModule must "
            "self.log some."
        )
    panels = _panels(curves, [metrics] if isinstance(metrics, str) else metrics)
    if chosen is not None and monitor in (None, chosen.monitor) and mode in (None, chosen.mode):
        # It may be an epoch of an earlier fit of the run, which the curves do not reach.
        monitor, marked = chosen.monitor, {chosen.epoch + 1: chosen.value}
        best: int | None = chosen.epoch + 1
    else:
        if monitor is None:
            monitor, mode = _default_monitor(curves), mode or "min"
        best, marked = _best_epoch(curves, monitor, mode), curves.get(monitor or "", {})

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
        figure.suptitle(f"Best epoch: {best}, with {monitor} {marked[best]:.4g}", parse_math=False)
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
    """Group the curves' names by quantity, with the losses first and training before validation."""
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
    if mode is not None and mode not in MODES:
        raise ValueError(f"mode must be 'min' or 'max', but got {mode!r}.")
    if monitor is None:
        return None
    if monitor not in curves:
        raise ValueError(f"monitor must be one of {list(curves)}, but got {monitor!r}.")
    curve = {epoch: value for epoch, value in curves[monitor].items() if not math.isnan(value)}
    if (mode := mode or mode_of(monitor)) is None:
        raise ValueError(f"The name {monitor!r} does not tell what is best. Pass mode='min' or mode='max'.")
    return (min if mode == "min" else max)(curve, key=curve.__getitem__, default=None)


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
    match = _METRIC_NAME.fullmatch(name)
    return match is not None and bool(match[1] or match[3])


def _quantity(name: str) -> str:
    match = _METRIC_NAME.fullmatch(name)
    return name if match is None else match[2]
