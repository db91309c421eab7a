"""Workers on the driver's own host, with no JVM."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Mapping
from typing import TextIO

from horovod_spark_ext.launch.backend import ProcessBackend, Tasks, checked_count
from horovod_spark_ext.launch.child import Child
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.placement import LOOPBACK, Placement
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT


class LocalBackend(ProcessBackend):
    """Runs ``num_proc`` workers as children of this process, each with an equal share of the cores.

    They inherit this process's environment, with ``env`` added. The other keywords are
    :class:`SparkBackend`'s.
    """

    _is_parent = True

    def __init__(
        self,
        num_proc: int = 1,
        env: Mapping[str, str] | None = None,
        *,
        start_timeout: float | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        stdout: TextIO | None = None,
        stderr: TextIO | None = None,
        verbose: int | None = 1,
        prefix_output_with_timestamp: bool = False,
        executable: str | os.PathLike[str] | None = None,
        keep_warm: float | None = None,
    ) -> None:
        super().__init__(
            env,
            start_timeout,
            timeout,
            stdout,
            stderr,
            verbose,
            prefix_output_with_timestamp,
            executable,
            keep_warm,
        )
        self._num_proc: int = checked_count("num_proc", num_proc)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_proc={self._num_proc})"

    def num_processes(self) -> int:
        return self._num_proc

    def _start(self, ticket: Ticket) -> Tasks:
        return _Children(self._with_warmth(ticket, is_on_this_host=True))


class _Children:
    is_queued = False

    def __init__(self, ticket: Ticket) -> None:
        self._children: list[Child] = []
        try:
            for rank in range(ticket.size):
                self._children.append(Child(ticket, Placement(rank, (LOOPBACK,) * ticket.size)))
        except BaseException:
            self.close()
            raise

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        # Each is asked even while an earlier one runs, because asking is what notices a death.
        ended = [child.wait(max(0.0, deadline - time.monotonic())) for child in self._children]
        # One that could not use the mailbox could not stop the others through it either.
        return all(ended) or any(child.close() for child in itertools.compress(self._children, ended))

    def is_excused(self, started: int) -> bool:
        return False

    def close(self) -> list[str]:
        return [problem for child in self._children if (problem := child.close())]
