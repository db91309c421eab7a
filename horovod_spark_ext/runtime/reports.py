"""What a worker tells the driver about its fit.

A report is a marked line of the worker's standard output. So it keeps its place among the other lines, and
sending it never waits for the store.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from horovod_spark_ext.runtime import worker_context

_MARK = "\x1ehorovod_spark_ext "


@dataclass(frozen=True)
class Report:
    line: str = ""  # For the screen and the rank's log.
    epochs: list[dict[str, float]] = field(default_factory=list)  # The metrics of those that have ended.
    # For the bar. It is drawn if there are steps.
    title: str = ""
    details: str = ""
    step: int = 0
    steps: int = 0


Listener = Callable[[Report], None]


def send(report: Report) -> None:
    context = worker_context.find()
    if context is None:
        return
    if context.on_report is not None:
        context.on_report(report)
    elif not context.in_driver:
        # Not sys.stdout, which the user's code may have replaced.
        data = f"{_MARK}{json.dumps(asdict(report))}\n".encode()
        with contextlib.suppress(OSError):
            while data:
                data = data[os.write(1, data) :]


def split(line: str) -> tuple[str, Report | None]:
    """What the worker itself printed in a line of its output, and the report that follows, if any."""
    text, mark, encoded = line.partition(_MARK)
    if not mark:
        return line, None
    text += "\n" if text else ""
    try:
        return text, Report(**json.loads(encoded))
    except (ValueError, TypeError):  # Another thread's output has come between its bytes.
        return text, None
