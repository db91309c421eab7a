"""Epoch metrics as a TensorBoard event file in the run's logs."""

from __future__ import annotations

import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.tracking.tracker import Epochs

FOLDER = "epochs"


class TensorBoardTracker:
    """It writes bare records, since TensorBoard's event writer imports TensorFlow where it can."""

    name = "the TensorBoard logs"

    def __init__(self, run: Run) -> None:
        self._run = run
        self._copy = run.store.sync_fn(run.run_id)
        self._written: set[float] = set()

    def begin(self) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="horovod-spark-ext-")
        self._folder = Path(self._scratch.name, self._run.store.get_logs_subdir(), FOLDER)
        self._folder.mkdir(parents=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{int(time.time())}.{self._run.attempt + 1:04d}"
        self._records, self._event = _open_records(self._folder / name)
        self._write(file_version="brain.Event:2")

    def add(self, epochs: Epochs) -> None:
        for metrics in epochs:
            step = int(metrics["epoch"])
            if not self._written:
                # This makes readers forget what an interrupted fit wrote from here on.
                self._write(step=step, session_log={"status": "START"})
            if step not in self._written:
                values = [
                    {"tag": f"{FOLDER}/{name}", "simple_value": value}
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
        self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())


def _open_records(path: Path) -> tuple[Any, Any]:
    """A record writer, and the class of its events."""
    if "torch" not in sys.modules:  # tensorboardX would import it, which costs a Keras fit seconds.
        with suppress(ImportError):
            from tensorboard.compat.proto import event_pb2
            from tensorboard.summary.writer import record_writer

            return record_writer.RecordWriter(path.open("wb")), event_pb2.Event
    from tensorboardX import RecordWriter
    from tensorboardX.proto.event_pb2 import Event

    return RecordWriter(str(path)), Event
