"""Takes the workers' reports to the screen and to the trackers."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from horovod_spark_ext.launch.backend import ProcessBackend
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.launch.reports import Listener, Report
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.spark_ml import defaults
from horovod_spark_ext.stores import Store, urls
from horovod_spark_ext.stores.redaction import Redactor
from horovod_spark_ext.tracking.tracker import Tracker, tracking
from horovod_spark_ext.training.run import Run

logger = logging.getLogger(__name__)


@contextmanager
def following(
    run: Run, backend: Any, verbose: int, trackers: Sequence[Tracker] = (), opening: str | None = None
) -> Iterator[Listener]:
    store: Store = run.store
    console = backend._console if isinstance(backend, ProcessBackend) else Console()
    screen = Screen(logger, verbose, console.stdout, console.timestamps)
    if opening is not None:
        screen.say(opening)
    if store.saving_runs():
        until = " until this process ends" if defaults.is_temporary(store) else ""
        screen.say(f"Run {run.run_id!r} is kept at {urls.redact(store.get_run_path(run.run_id))}{until}")
    seen: set[float] = set()
    with ExitStack() as stack:
        redact = Redactor(store.prefix_path, store.storage_options or {})
        recorders = [stack.enter_context(tracking(each, redact)) for each in trackers]
        stack.callback(screen.clear)

        def listen(report: Report) -> None:
            if report.steps:
                screen.update(report.title, report.details, report.step, report.steps)
            else:
                screen.clear()
            if report.line:
                screen.say(report.line)
            # A retry trains its last epoch again.
            if epochs := [each for each in report.epochs if each["epoch"] not in seen]:
                seen.update(each["epoch"] for each in epochs)
                for record in recorders:
                    record(epochs)

        yield listen
