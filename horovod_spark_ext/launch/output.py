"""Carries what workers print to the driver, as numbered messages of whole lines."""

from __future__ import annotations

import codecs
import json
import os
import re
import selectors
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, TextIO

from horovod_spark_ext import screen
from horovod_spark_ext.launch.mailbox import OUTPUT, Mailbox
from horovod_spark_ext.launch.noise import is_noise
from horovod_spark_ext.runtime import reports

# A carriage return ends a line too, or a progress bar would show nothing until it was full.
_LINE_END = re.compile(r"(\r\n|\n|\r)")
_MESSAGE_CHARS = 1 << 20
_UNFINISHED_LINE_SECONDS = 1.0


class _LineSplitter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
        self._rest = ""
        self._last_end = "\n"
        self._fed_at = 0.0

    def feed(self, data: bytes) -> list[str]:
        self._fed_at = time.monotonic()
        *parts, self._rest = _LINE_END.split(self._rest + self._decoder.decode(data))
        lines = []
        for text, end in zip(parts[::2], parts[1::2], strict=True):
            self._last_end = end[-1]
            if text or end != "\r":
                lines.append(text + self._last_end)
        return lines

    def unfinished(self, at_end: bool) -> list[str]:
        """The line that has no end yet, if it is not worth waiting for one."""
        is_idle = time.monotonic() - self._fed_at > _UNFINISHED_LINE_SECONDS
        if not self._rest or not (at_end or is_idle or len(self._rest) > _MESSAGE_CHARS):
            return []
        line, self._rest = self._rest + ("\n" if at_end else self._last_end), ""
        return [line]


class OutputSender:
    """Reads a worker's pipes and posts their lines. While the mailbox lags, the worker waits."""

    def __init__(self, mailbox: Mailbox, rank: int, pipes: Mapping[str, IO[bytes]]) -> None:
        self._mailbox = mailbox
        self._rank = rank
        self._splitters = {stream: _LineSplitter() for stream in pipes}
        self._selector = selectors.DefaultSelector()
        for stream, pipe in pipes.items():
            self._selector.register(pipe, selectors.EVENT_READ, stream)
        self._lines: list[tuple[str, float, str]] = []
        self._chars = 0
        self._sent = 0

    @property
    def is_open(self) -> bool:
        return bool(self._selector.get_map())

    @property
    def is_full(self) -> bool:
        return self._chars >= _MESSAGE_CHARS

    def read(self, timeout: float) -> bool:
        """Take what the pipes hold, waiting up to ``timeout``. False if they held nothing."""
        events = self._selector.select(timeout)
        for key, _ in events:
            if data := os.read(key.fd, 1 << 16):
                self._keep(key.data, self._splitters[key.data].feed(data))
                self._chars += len(data)
            else:
                self._selector.unregister(key.fileobj)
        return bool(events)

    def send(self, at_end: bool = False) -> None:
        for stream, splitter in self._splitters.items():
            self._keep(stream, splitter.unfinished(at_end))
        if self._lines:
            self._mailbox.write(f"{OUTPUT}{self._rank}.{self._sent}", json.dumps(self._lines).encode())
            self._sent += 1
        self._lines, self._chars = [], 0

    def _keep(self, stream: str, lines: list[str]) -> None:
        now = time.time()
        self._lines.extend((stream, now, self._mailbox.redact(line)) for line in lines)


@dataclass(frozen=True)
class Console:
    """Where the driver shows workers' lines. None means whatever ``sys`` has at the time."""

    stdout: TextIO | None = None
    stderr: TextIO | None = None
    timestamps: bool = False
    # A fit has one. Its logs are kept, so its screen can do without the frameworks' noise.
    on_report: reports.Listener | None = None

    def write(self, stream: str, text: str) -> None:
        target = (self.stdout or sys.stdout) if stream == "stdout" else (self.stderr or sys.stderr)
        screen.write(target, text)


class OutputReceiver:
    """Shows each rank's lines in order, and keeps a copy for its log file."""

    def __init__(self, mailbox: Mailbox, console: Console) -> None:
        self._mailbox = mailbox
        self._console = console
        self._received: Counter[int] = Counter()
        self._logs: dict[int, IO[bytes]] = {}

    def show(self, names: set[str]) -> None:
        for rank in sorted({int(name.split(".")[1]) for name in names if name.startswith(OUTPUT)}):
            while (name := f"{OUTPUT}{rank}.{self._received[rank]}") in names:
                data = self._mailbox.read(name)
                if data is None:
                    break
                self._received[rank] += 1
                self._show_lines(rank, json.loads(data))
                self._mailbox.delete(name)  # Listings stay short however long the job runs.

    def save_logs(self, folder: Mailbox) -> None:
        for rank, log in self._logs.items():
            with log, folder.open_plain_file(f"rank-{rank}.log") as file:
                log.seek(0)
                shutil.copyfileobj(log, file)

    def _show_lines(self, rank: int, lines: list[tuple[str, float, str]]) -> None:
        if rank not in self._logs:
            self._logs[rank] = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        log, on_report = self._logs[rank], self._console.on_report
        for stream, when, line in lines:
            text, report = reports.split(line)
            log.write(text.encode())
            if text and not (on_report and is_noise(text)):
                stamp = time.ctime(when) if self._console.timestamps else ""
                self._console.write(stream, f"{stamp}[{rank}]<{stream}>:{text}")
            if report is not None:
                log.write(f"{report.line}\n".encode() if report.line else b"")
                if on_report is not None:
                    on_report(report)
