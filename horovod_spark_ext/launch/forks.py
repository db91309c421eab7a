"""Processes that are forked with their imports done, behind the few members of ``Popen`` that are used."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import subprocess
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import IO, NoReturn, TextIO


class Fork(ABC):
    pid: int
    returncode: int | None = None
    stdin: IO[bytes]
    stdout: IO[bytes]

    @abstractmethod
    def _exit_code(self) -> int | None:
        """None while it runs, and negative after a signal. Never blocks."""

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._exit_code()
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (code := self.poll()) is None:
            if timeout is not None and time.monotonic() - began >= timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)
        return code

    def kill(self) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


class OwnFork(Fork):
    """Runs ``main`` in a child with piped streams. This process must not have started a thread."""

    def __init__(self, main: Callable[[], object]) -> None:
        (their_in, own_in), (own_out, their_out), (own_err, their_err) = os.pipe(), os.pipe(), os.pipe()
        theirs = their_in, their_out, their_err
        self.pid = os.fork()
        if not self.pid:
            become(main, theirs, closing=(own_in, own_out, own_err))
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin, self.stdout = os.fdopen(own_in, "wb"), os.fdopen(own_out, "rb")
        self.stderr = os.fdopen(own_err, "rb")

    def _exit_code(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # It was reaped with the other descendants.
            return -signal.SIGKILL
        return os.waitstatus_to_exitcode(status) if pid else None


def become(main: Callable[[], object], streams: Sequence[int], closing: Sequence[int]) -> NoReturn:
    """In a new fork: take ``streams`` as standard input, output and error, run ``main``, and end."""
    code = 1
    try:
        for number, descriptor in enumerate(streams):
            os.dup2(descriptor, number)
        for descriptor in (*streams, *closing):
            os.close(descriptor)
        sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)
        vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
        main()
        code = 0
    except SystemExit as leaving:  # As from a fork that the user's code has made.
        code = leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _reopened(stream: TextIO) -> TextIO:
    """The old object remembers whether its file could seek, and a pipe cannot."""
    raw = io.FileIO(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(raw, stream.encoding, stream.errors, write_through=True)
