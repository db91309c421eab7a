"""Starts one rank's supervisor from a Spark task, the driver, or a process of another backend."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from horovod_spark_ext.launch import warm
from horovod_spark_ext.launch.failure import Failure, Problem
from horovod_spark_ext.launch.forks import Fork
from horovod_spark_ext.launch.mailbox import ENDED, FAILURE, JOB, STOP
from horovod_spark_ext.launch.seats import Seat
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime.placement import Placement

READY = b"ready\n"

_STOP_SECONDS = 5.0


class Child:
    """A supervisor and its worker. They die with this process, however it ends.

    Without a placement, the children of a launch take ranks through the mailbox. With a seat, they
    meet there.
    """

    def __init__(self, ticket: Ticket, placement: Placement | Seat | None) -> None:
        self._ticket = ticket
        self._placement = placement
        self._problem: Problem | None = None
        self._is_finished = False
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process: Fork | subprocess.Popen[bytes] = self._fork() or subprocess.Popen(
                python_command("horovod_spark_ext.launch.supervisor", ticket.executable),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=environment(ticket),
                # Its own process group can be killed as one, and does not get the terminal's Ctrl-C.
                start_new_session=True,
            )
        except OSError as error:
            self._errors.close()
            raise RuntimeError(
                f"Host {socket.gethostname()} cannot start a worker: {error}. "
                "Check the backend's executable and env."
            ) from None
        # Not on the command line, where every user of the host could read the storage options.
        self._send(pickle.dumps((ticket, placement)))

    def wait_until_ready(self) -> bool:
        """Whether the supervisor found the job in the mailbox."""
        assert self._process.stdout is not None
        return any(line.endswith(READY) for line in self._process.stdout)

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the child ended within ``timeout``."""
        try:
            self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return False
        self._finish()
        return True

    def close(self) -> Problem | None:
        """End the child if it still runs. Returns what went wrong that the mailbox may not tell."""
        if not self._is_finished:
            self._send(b"x")
            if not self.wait(_STOP_SECONDS):
                self._kill_group()
                self._process.wait()
                self._finish(report=False)
        return self._problem

    def _fork(self) -> Fork | None:
        ticket = self._ticket
        if not (ticket.keep_warm and ticket.preload and isinstance(self._placement, Placement)):
            return None
        command = python_command("horovod_spark_ext.launch.template", ticket.executable)
        return warm.start(
            [*command, str(os.getpid()), str(ticket.keep_warm), *ticket.preload],
            environment(ticket) | self._placement.shared_variables(ticket.env),
            self._errors.fileno(),
            ticket.start_timeout / 4,  # Which leaves time for a cold start.
        )

    def _send(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(data)
            self._process.stdin.flush()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _finish(self, report: bool = True) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        self._kill_group()
        self._errors.seek(0)
        text = self._ticket.mailbox.redact(self._errors.read().decode(errors="replace")).strip()[-4000:]
        for file in (self._errors, self._process.stdin, self._process.stdout):
            with contextlib.suppress(BrokenPipeError):
                assert file is not None
                file.close()
        if report and (code := self._process.returncode):
            text = text or f"Its supervising process ended with code {code}."
            is_loss = Failure.from_exit_code(0, code).is_loss
            self._problem = Problem(f"A worker could not run on {socket.gethostname()}. {text}", is_loss)
            with contextlib.suppress(Exception):  # The mailbox may be the very problem.
                self._stop_peers(code)

    def _stop_peers(self, code: int) -> None:
        mailbox = self._ticket.mailbox
        # A seat's task does this itself, since a spare copy of it must stop nobody.
        if isinstance(self._placement, Seat) or JOB not in mailbox.names():
            return
        if self._placement is not None:
            rank = self._placement.rank
            if code < 0:
                mailbox.write(f"{FAILURE}{rank}", pickle.dumps(Failure.from_exit_code(rank, code)))
            mailbox.write(f"{ENDED}{rank}")
        mailbox.write(STOP)


def run_child(ticket: Ticket, placement: Placement | Seat | None) -> Problem | None:
    """Run a child to its end. Returns what went wrong that the mailbox may not tell."""
    with contextlib.closing(Child(ticket, placement)) as child:
        child.wait()
        return child.close()


def python_command(module: str, executable: str | None = None) -> list[str]:
    # -P: a file in the working folder must not hide a module that the parent imports without trouble.
    safe_path = ["-P"] if executable is None and sys.version_info >= (3, 11) else []
    return [executable or sys.executable, *safe_path, "-m", module]


def environment(ticket: Ticket) -> dict[str, str]:
    """The variables of a process that this one starts for a launch."""
    return {**os.environ, **ticket.env, "PYTHONPATH": _import_path(ticket)}


def _import_path(ticket: Ticket) -> str:
    """This process's ``sys.path``, which in a Spark task includes ``--py-files``."""
    # Spark's own jar is slow to index, and holds nothing that a worker imports.
    entries = [os.path.abspath(entry) for entry in sys.path if not Path(entry).match("spark-core*.jar")]
    if ticket.executable is not None:  # Another Python brings its own libraries.
        own = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
        entries = [entry for entry in entries if not any(Path(entry).is_relative_to(root) for root in own)]
    return os.pathsep.join(filter(None, [ticket.env.get("PYTHONPATH"), *entries]))
