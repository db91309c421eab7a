"""Horovod, initialised for the length of a fit."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from horovod_spark_ext.launch.rendezvous import rendezvous
from horovod_spark_ext.launch.worker_context import WorkerContext

# The driver may run several lone workers at once, and a process has one Horovod.
_users: Counter[str] = Counter()
_changing = threading.Lock()


@contextmanager
def horovod_session(hvd: Any, context: WorkerContext) -> Iterator[None]:
    if context.in_driver:
        with _in_driver(hvd):
            yield
        return
    with rendezvous(context) as variables:
        os.environ.update(variables)
        hvd.init()
        yield
        # Not after an error: the peers would fail for that reason before this rank has told its own.
        hvd.shutdown()


@contextmanager
def _in_driver(hvd: Any) -> Iterator[None]:
    name = hvd.__name__
    with _changing:
        is_ours = bool(_users[name]) or not hvd.is_initialized()
        if is_ours and not _users[name]:
            hvd.init()
        _users[name] += is_ours
    try:
        yield
    finally:
        with _changing:
            _users[name] -= is_ours
            if is_ours and not _users[name]:
                hvd.shutdown()
