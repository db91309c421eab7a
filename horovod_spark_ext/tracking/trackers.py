"""Records a fit's epochs in TensorBoard and MLflow.

Each tracker runs on a thread beside the fit, so a slow or failing one neither stalls the workers nor costs
the model.
"""

from __future__ import annotations

import logging
import queue
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from horovod_spark_ext.runs.record import Run

logger = logging.getLogger(__name__)

Epochs = Sequence[Mapping[str, float]]

_END_SECONDS = 60.0
_INTERRUPTED_SECONDS = 2.0

_FOLDER = "epochs"

RUN_TAG = "horovod_spark_ext.run_id"
# MLflow refuses a second value for a parameter, and the program may log `epochs` or `optimizer` itself.
_PREFIX = "estimator."
_REFUSED_IN_NAME = re.compile(r"[^\w\-. /]|^[./]|/$|(?<=/)[./]")
_MOST_CHARACTERS = 500


class Tracker(Protocol):
    """All its methods are called on one thread of its own."""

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

    def tolerated(call: Callable[[], None]) -> bool:
        nonlocal has_warned
        try:
            call()
        except Exception as error:
            level, has_warned = logging.DEBUG if has_warned else logging.WARNING, True
            reason = redact(f"{type(error).__name__}: {error}")
            logger.log(level, "Could not write to %s. The fit goes on. %s", tracker.name, reason)
            return False
        return True

    def work() -> None:
        if not tolerated(tracker.begin):
            return
        due: list[Mapping[str, float]] = []
        while True:
            news = waiting.get()
            due += news or ()
            # Epochs that could not be written are tried again along with the next ones.
            if due and waiting.empty() and tolerated(lambda: tracker.add(due)):  # noqa: B023
                due.clear()
            if news is None:
                tolerated(lambda: tracker.end(has_failed=has_failed))
                return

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


class TensorBoardTracker:
    """Writes an event file in the run's logs.

    It uses TensorBoard's record writer, because the event writer imports TensorFlow if that is installed.
    """

    name = "the TensorBoard logs"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._copy = run.store.sync_fn(run.run_id)
        self._written: set[float] = set()

    def begin(self) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._scratch = tempfile.TemporaryDirectory(prefix="horovod-spark-ext-")
        folder = Path(self._scratch.name, self._run.store.get_logs_subdir(), _FOLDER)
        folder.mkdir(parents=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{int(time.time())}.{self._run.attempt + 1:04d}"
        self._records = RecordWriter((folder / name).open("wb"))
        self._write(file_version="brain.Event:2")

    def add(self, epochs: Epochs) -> None:
        for metrics in epochs:
            step = int(metrics["epoch"])
            if not self._written:
                # This makes readers forget what an interrupted fit wrote from here on.
                self._write(step=step, session_log={"status": "START"})
            if step not in self._written:
                values = [
                    {"tag": f"{_FOLDER}/{name}", "simple_value": value}
                    for name, value in metrics.items()
                    if name != "epoch"
                ]
                self._write(step=step, summary={"value": values})
                self._written.add(step)
        self._records.flush()
        self._copy(self._scratch.name)

    def end(self, *, has_failed: bool) -> None:
        self._records.close()
        self._scratch.cleanup()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())


class MlflowTracker:
    """Logs to the active MLflow run. If that has another run's curves already, a child run takes these."""

    name = "MLflow"

    def __init__(self, client: Any, parent: Any, run_id: str, params: Mapping[str, Any]) -> None:
        self._client, self._parent, self._run_id = client, parent, run_id
        self._params = dict(_flattened(params))
        self._target: str = parent.run_id

    @classmethod
    def of_active_run(cls, run_id: str, params: Mapping[str, Any]) -> MlflowTracker | None:
        """A tracker for the calling thread's active run, or None. It never imports MLflow to find out."""
        mlflow = sys.modules.get("mlflow")
        active = mlflow.active_run() if mlflow is not None and hasattr(mlflow, "active_run") else None
        if mlflow is None or active is None:
            return None
        return cls(mlflow.MlflowClient(), active.info, run_id, params)

    def begin(self) -> None:
        from mlflow.entities import Param, RunTag

        found = self._client.get_run(self._target).data
        if found.tags.get(RUN_TAG, self._run_id) != self._run_id:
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
            Metric(_name(name), value, now, int(epoch["epoch"]))
            for epoch in epochs
            for name, value in epoch.items()
            if name != "epoch" and (_name(name), epoch["epoch"]) not in self._logged
        ]
        self._client.log_batch(self._target, metrics=metrics)

    def end(self, *, has_failed: bool) -> None:
        if self._target != self._parent.run_id:
            self._client.set_terminated(self._target, "FAILED" if has_failed else "FINISHED")


def _name(text: str) -> str:
    return _REFUSED_IN_NAME.sub("_", text)[:250]


def _flattened(params: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in params.items():
        if value is None or (isinstance(value, list | tuple) and not value):
            continue
        yield name, str(_described(value))
        for key, setting in _settings(value).items():
            if isinstance(setting, int | float):  # Text might be a secret.
                yield f"{name}.{key}", str(setting)


def _described(value: Any) -> Any:
    """Plain values as they are. Any other object by its name, since its repr may hold anything."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: _described(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_described(each) for each in value]
    return getattr(value, "__name__", type(value).__name__)


def _settings(value: Any) -> Mapping[str, Any]:
    """The settings of a torch or Keras optimizer, or the hyperparameters of a LightningModule."""
    if hasattr(value, "apply_gradients"):
        return dict(value.get_config())
    found = next(iter(getattr(value, "param_groups", ())), None) or getattr(value, "hparams", None)
    return found if isinstance(found, Mapping) else {}
