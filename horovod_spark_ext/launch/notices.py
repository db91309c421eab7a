"""A supervisor's side of a notice: where one comes from, and how long its worker then has to save."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import dataclass

import psutil

from horovod_spark_ext.launch.spec import UPLOAD_SECONDS
from horovod_spark_ext.runtime.progress import Gauge

GOT_SIGTERM = "got SIGTERM"
EXECUTOR_ENDS = "is on an executor that is shutting down"

_SHUTDOWN_SECONDS = 1.0  # An executor that shuts down ends its Python daemon this soon after the task.


@dataclass(frozen=True)
class Executor:
    """The processes above a Spark task: the JVM, and the daemon that forks its Python workers."""

    name: str  # Spark's id for it. It is empty under a local master.
    pid: int
    daemon_pid: int

    @classmethod
    def of_this_task(cls) -> Executor | None:
        for parent in psutil.Process().parents():
            with contextlib.suppress(psutil.Error):
                if parent.name() == "java":
                    words = parent.cmdline()
                    name = words[words.index("--executor-id") + 1] if "--executor-id" in words[:-1] else ""
                    return cls(name, parent.pid, os.getppid())
        return None

    def is_shutting_down(self) -> bool:
        """Call it as the task dies. A killed JVM is gone by then, and a killed task leaves the daemon."""
        if not _is_running(self.pid):
            return False
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while _is_running(self.daemon_pid) and _is_running(self.pid):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return True


def _is_running(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD))
    return False


class Grace:
    """Passes a notice on to the worker, and says when the worker has had its time."""

    def __init__(self, gauge: Gauge, seconds: float) -> None:
        self._gauge, self.notice, self.seconds = gauge, gauge.notice, seconds
        self._began: float | None = None
        self._cause = ""

    @property
    def cause(self) -> str:
        """What has announced the loss of this worker. It is empty if nothing has."""
        return self._cause or GOT_SIGTERM * (chr(signal.SIGTERM) in self._gauge.stacks())

    @property
    def is_saving(self) -> bool:
        return bool(self.notice.is_saving or self._gauge.position().is_uploading)

    def begin(self, cause: str = "") -> None:
        """Ask the worker to save and leave, and start to count."""
        self._cause = cause if cause == EXECUTOR_ENDS else self._cause or cause
        self._began, self.notice.must_leave = self._began or time.monotonic(), True

    def is_over(self) -> bool:
        """Whether to stop the worker now. One that has not begun to train has nothing to save."""
        if self.cause:
            self.begin()
        if self._began is None:
            return False
        limit = self.seconds + UPLOAD_SECONDS * self.is_saving
        return not self.notice.is_heeded or time.monotonic() - self._began > limit
