"""The small process between a task and its worker, started with ``python -m`` or forked by a template.

It posts the worker's output and pulse, reports its death, and kills it when the launch or the task is over.
Neither neighbour could do that: the task may get SIGKILL, and the worker may be stuck in native code.
It exits with 0 once the outcome, good or bad, is in the mailbox, and otherwise says why on stderr.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from horovod_spark_ext.launch import process_tree
from horovod_spark_ext.launch.child import READY, python_command
from horovod_spark_ext.launch.failure import Failure
from horovod_spark_ext.launch.forks import OwnFork
from horovod_spark_ext.launch.mailbox import (
    ENDED,
    FAILURE,
    JOB,
    MEMBER,
    RESULT,
    STARTED,
    STOP,
    UPLOAD_SECONDS,
    UPLOADING,
    Mailbox,
    ranks_in,
)
from horovod_spark_ext.launch.output import OutputSender
from horovod_spark_ext.launch.seats import Seat
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.launch.vitals import Vitals
from horovod_spark_ext.runtime.placement import Placement
from horovod_spark_ext.runtime.progress import Gauge

_CAUSE_SECONDS = 10.0  # How long a rank that lost a peer waits for that peer to say why.
_OUTAGE_SECONDS = 120.0  # How long the mailbox may keep failing before the worker is given up.
_LAST_WORDS_SECONDS = 20.0  # How long this process may outlive its task.


class _CannotStartError(Exception):
    """Its message is all that the user needs."""


class _Lifeline(threading.Thread):
    """Watches stdin, which the task holds: a byte means stop, and its end means that the task died."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.worker: subprocess.Popen[bytes] | OwnFork | None = None
        self.is_cut = False
        self.task_died = False
        self._parent = os.getppid()

    def run(self) -> None:
        # A fork of the task would keep the pipe open, so the parent is watched as well.
        while not (readable := select.select([0], [], [], 0.25)[0]) and os.getppid() == self._parent:
            pass
        self.task_died = not (readable and os.read(0, 1))
        self.is_cut = True
        # Not left to the main thread, which may be waiting for a file system.
        if self.worker is not None:
            self.worker.kill()
        time.sleep(_LAST_WORDS_SECONDS)
        process_tree.kill_descendants()
        os.killpg(0, signal.SIGKILL)


def main(run_worker: Callable[[int], None] | None = None) -> None:
    """With ``run_worker``, this process has the worker's imports, and forks it."""
    process_tree.adopt_orphans()
    process_tree.wake_when_parent_dies()
    lifeline, gauge = _Lifeline(), Gauge()
    if run_worker is not None:
        lifeline.worker = OwnFork(partial(run_worker, gauge.descriptor))  # Before there is any thread.
    ticket, placement = pickle.load(sys.stdin.buffer)
    ticket = replace(ticket, mailbox=ticket.mailbox.patient())  # The worker's too.
    lifeline.start()
    code = 1
    try:
        _supervise(ticket, placement, lifeline, gauge)
        code = 0
    except Exception as error:
        text = str(error) if isinstance(error, _CannotStartError) else f"{type(error).__name__}: {error}"
        if isinstance(error, OSError):
            text += f"\nIts messages go through {ticket.mailbox.location}, which must stay writable."
        print(ticket.mailbox.redact(text), file=sys.stderr, flush=True)
        process_tree.kill_descendants()
    if lifeline.task_died:  # Nobody is left to sweep up the process group.
        os.killpg(0, signal.SIGKILL)
    os._exit(code)


def _supervise(ticket: Ticket, placement: Placement | Seat | None, lifeline: _Lifeline, gauge: Gauge) -> None:
    mailbox = ticket.mailbox
    if not isinstance(placement, Placement):
        _check_visible(mailbox)
        if placement is None:
            placement = _take_rank(ticket, lifeline)
        else:
            placement = placement.take(ticket, lambda: lifeline.is_cut)
        if placement is None:
            return
    rank = placement.rank
    worker = lifeline.worker = lifeline.worker or _start_worker(ticket, placement, gauge)
    assert worker.stdin is not None and worker.stdout is not None and worker.stderr is not None
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        pickle.dump((ticket, placement), worker.stdin)
    _check_visible(mailbox)
    mailbox.write(f"{STARTED}{rank}", socket.gethostname().encode())
    with contextlib.suppress(BrokenPipeError):
        os.write(1, READY)

    output = OutputSender(mailbox, rank, {"stdout": worker.stdout, "stderr": worker.stderr})
    was_stopped, failure = _watch(worker, output, mailbox, lifeline, Vitals(ticket, rank, worker.pid, gauge))
    if was_stopped and gauge.position().is_uploading:
        with contextlib.suppress(Exception):  # A store that takes no message takes no checkpoint either.
            _wait_for_uploads(worker, mailbox, rank, lifeline, gauge)
    worker.kill()
    code = worker.wait()
    process_tree.kill_descendants()
    for _ in range(64):  # More than a pipe holds, yet bounded, in case a writer has escaped.
        if not output.read(0):
            break
    output.send(at_end=True)

    if (recorded := mailbox.read(f"{FAILURE}{rank}")) is not None:
        failure = pickle.loads(recorded)
    elif not was_stopped and not (code == 0 and f"{RESULT}{rank}" in mailbox.names()):
        failure = failure or Failure.from_exit_code(rank, code)
        if lifeline.task_died:
            summary = "was stopped, because the task or process that started it was killed."
            failure = Failure(rank, summary, is_loss=True, is_orphan=True)
        mailbox.write(f"{FAILURE}{rank}", pickle.dumps(failure))
    mailbox.write(f"{ENDED}{rank}")
    if failure is not None:
        _stop_peers(ticket, failure, lifeline)


def _check_visible(mailbox: Mailbox) -> None:
    try:
        if JOB in mailbox.names():
            return
        reason = "what the driver wrote there is missing"
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
    raise _CannotStartError(
        f"Host {socket.gethostname()} cannot see {mailbox.location} ({reason}). Use a store that the driver "
        "and every executor can read and write, such as HDFS, S3 or a shared mount."
    )


def _take_rank(ticket: Ticket, lifeline: _Lifeline) -> Placement | None:
    """Meet the other processes of a backend that numbers none. None if the launch was stopped."""
    mailbox = ticket.mailbox
    own = f"{MEMBER}{uuid.uuid4().hex}"
    mailbox.write(own, socket.gethostname().encode())
    hosts: dict[str, str] = {}
    for _ in mailbox.polls(ticket.start_timeout):
        names = mailbox.names()
        if _is_over(names) or lifeline.is_cut:
            return None
        for name in names - hosts.keys():
            if name.startswith(MEMBER) and (host := mailbox.read(name)) is not None:
                hosts[name] = host.decode()
        if len(hosts) == ticket.size:
            members = sorted(hosts, key=lambda name: (hosts[name], name))
            return Placement(members.index(own), tuple(hosts[name] for name in members))
        if len(hosts) > ticket.size:
            break
    raise _CannotStartError(
        f"The backend's num_processes() is {ticket.size}, but {len(hosts)} of its processes came within "
        f"{ticket.start_timeout:g} s. Its run() must call the function once in each, all at the same time."
    )


def _start_worker(ticket: Ticket, placement: Placement, gauge: Gauge) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*python_command("horovod_spark_ext.launch.worker"), str(gauge.descriptor)],
        pass_fds=[gauge.descriptor],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, **placement.environment(ticket.env)},
    )


def _watch(
    worker: subprocess.Popen[bytes] | OwnFork,
    output: OutputSender,
    mailbox: Mailbox,
    lifeline: _Lifeline,
    vitals: Vitals,
) -> tuple[bool, Failure | None]:
    """Post output until the worker ends or must be stopped.

    Returns whether it was stopped on request, and the reason if it has been given up.
    """
    looked_at = worked_at = time.monotonic()
    while worker.poll() is None and not lifeline.is_cut:
        if output.is_open and not output.is_full:
            output.read(0.1)
        else:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(0.01)
        if not output.is_full and time.monotonic() - looked_at < mailbox.interval:
            continue
        try:
            if _is_over(names := mailbox.names()):
                return worker.poll() is None, None
            output.send()
            if (failure := vitals.check(names)) is not None:
                return False, failure
            worked_at = time.monotonic()
        except Exception as error:
            is_removed = isinstance(error, FileNotFoundError) and JOB not in mailbox.names()
            if is_removed or time.monotonic() - worked_at > _OUTAGE_SECONDS:
                raise
            time.sleep(mailbox.interval)
        looked_at = time.monotonic()
    return lifeline.is_cut and not lifeline.task_died, None


def _wait_for_uploads(
    worker: subprocess.Popen[bytes] | OwnFork, mailbox: Mailbox, rank: int, lifeline: _Lifeline, gauge: Gauge
) -> None:
    """Another rank has failed, and the checkpoints that this one has queued are what the run goes on from."""
    if lifeline.is_cut or JOB not in mailbox.names():
        return
    mailbox.write(f"{UPLOADING}{rank}")
    deadline = time.monotonic() + UPLOAD_SECONDS
    while gauge.position().is_uploading and worker.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)


def _stop_peers(ticket: Ticket, failure: Failure, lifeline: _Lifeline) -> None:
    if failure.is_consequence:
        # The rank that caused this may still be unwinding, and stopping it now would lose its traceback.
        for _ in ticket.mailbox.polls(_CAUSE_SECONDS):
            names = ticket.mailbox.names()
            if _is_over(names) or lifeline.is_cut or len(ranks_in(names, ENDED)) == ticket.size:
                return
    ticket.mailbox.write(STOP)


def _is_over(names: set[str]) -> bool:
    return STOP in names or JOB not in names


if __name__ == "__main__":
    main()
