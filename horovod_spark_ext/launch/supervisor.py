"""The small process between a task and its worker, started with ``python -m`` or forked by a fork server.

It posts the worker's output and heartbeat, reports its death, and kills it when the launch or the task is
over. Neither neighbour could do that: the task may get SIGKILL, and the worker may be stuck in native code.
It exits with 0 once the outcome, good or bad, is in the channel, and otherwise says why on stderr.

Started with arguments, this module is the fork server.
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
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from horovod_spark_ext.launch import agreement, child, fork_server
from horovod_spark_ext.launch import worker as worker_module
from horovod_spark_ext.launch.channel import ENDED, FAILURE, Channel
from horovod_spark_ext.launch.failure import Failure
from horovod_spark_ext.launch.heartbeat import Member, WatchedWorker, WorkerMonitor
from horovod_spark_ext.launch.notices import EXECUTOR_ENDS, GOT_SIGTERM, Executor, Grace
from horovod_spark_ext.launch.output import OutputSender
from horovod_spark_ext.launch.spec import UPLOAD_SECONDS, Spec
from horovod_spark_ext.runtime.placement import Placement
from horovod_spark_ext.runtime.progress import Gauge
from horovod_spark_ext.stores.access import OTHER_USER_REMEDY

_Process = subprocess.Popen[bytes] | fork_server.Fork

_LAST_WORDS_SECONDS = 20.0  # How long this process may outlive its task.
_LATE_SECONDS = 3.0  # A network mount may show another host's file a little late.


class _CannotStartError(Exception):
    """Its message is all that the user needs."""


class _Lifeline(threading.Thread):
    """Watches stdin, which the task holds: a byte means stop, and its end means that the task died."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.worker: _Process | None = None
        self.is_cut = False
        self.task_died = False
        self.grace: Grace | None = None
        self.executor: Executor | None = None
        self.has_explained = threading.Event()  # It knows why the task died.
        self._parent = os.getppid()

    def run(self) -> None:
        # A fork of the task would keep the pipe open, so the parent is watched as well.
        while not (readable := select.select([0], [], [], 0.25)[0]) and os.getppid() == self._parent:
            pass
        self.task_died = not (readable and os.read(0, 1))
        if self.task_died and self.grace is not None and self.executor is not None:
            self._outlive_task(self.grace, self.executor)
        self.has_explained.set()
        self.is_cut = True
        # This is not left to the main thread, which may be waiting for a file system.
        if self.worker is not None:
            self.worker.kill()
        time.sleep(_LAST_WORDS_SECONDS)
        child.kill_descendants()
        os.killpg(0, signal.SIGKILL)

    def _outlive_task(self, grace: Grace, executor: Executor) -> None:
        """Let the ranks save. An executor that shuts down kills its tasks, and Spark then kills the rest."""
        grace.begin()
        if executor.is_shutting_down():
            grace.begin(EXECUTOR_ENDS)
        self.has_explained.set()
        while not grace.is_over():
            time.sleep(0.1)


def main(run_worker: Callable[[int], None] | None = None) -> None:
    """With ``run_worker``, this process has the worker's imports, and forks it."""
    child.adopt_orphans()
    child.signal_when_parent_dies(signal.SIGCONT)  # A stopped process could not clean up.
    lifeline, gauge = _Lifeline(), Gauge()
    if run_worker is not None:  # It must be forked before there is any thread.
        lifeline.worker = fork_server.fork_with_pipes(partial(run_worker, gauge.descriptor))
    spec, member = pickle.load(sys.stdin.buffer)
    if spec.grace_period is not None:
        grace = lifeline.grace = Grace(gauge, spec.grace_period)
        lifeline.executor = member.executor
        signal.signal(signal.SIGTERM, lambda *_: grace.begin(GOT_SIGTERM))
    lifeline.start()
    code = 0
    try:
        if member.is_trial:
            _check_channel(spec.channel, member)
        else:
            _supervise(replace(spec, channel=spec.channel.patient()), member, lifeline, gauge)
    except Exception as error:
        text = str(error) if isinstance(error, _CannotStartError) else f"{type(error).__name__}: {error}"
        if isinstance(error, OSError):
            text += f"\nIts messages go through {spec.channel.location}, which must stay writable."
        print(spec.channel.redact(text), file=sys.stderr, flush=True)
        child.kill_descendants()
        code = child.STORE_UNUSABLE if member.is_trial else 1
    if lifeline.task_died:  # Nobody is left to sweep up the process group.
        os.killpg(0, signal.SIGKILL)
    os._exit(code)


def _supervise(spec: Spec, member: Member, lifeline: _Lifeline, gauge: Gauge) -> None:
    channel, grace = spec.channel, lifeline.grace
    monitor = WorkerMonitor(spec, grace, member.executor.name if member.executor else "")
    if member.placement is None:
        _check_channel(channel, member)
    if not member.is_first_try:
        member.stand_by(channel, lambda: lifeline.is_cut, has_grace=grace is not None)
        return
    placement = member.placement or monitor.wait_for_rank(member, lambda: lifeline.is_cut)
    if placement is None:
        return
    worker = lifeline.worker = lifeline.worker or _start_worker(spec, placement, gauge)
    watched = WatchedWorker(worker.pid, gauge)
    assert worker.stdin is not None and worker.stdout is not None and worker.stderr is not None
    with contextlib.suppress(BrokenPipeError), worker.stdin:
        pickle.dump((spec, placement), worker.stdin)
    if member.placement is not None:  # Connecting to the store now overlaps with the worker's imports.
        _check_channel(channel, member)
    rank = placement.rank
    monitor.start(rank, watched)
    if grace is not None and spec.size > 1:
        gauge.notice.descriptor = gauge.descriptor
        agreement.start(channel, rank, spec.size, placement.reachable_address(spec.nics), gauge.notice)

    def is_overdue() -> bool:
        return grace is not None and grace.is_over()

    pipes = {"stdout": worker.stdout, "stderr": worker.stderr}
    output = OutputSender(channel, rank, pipes, is_held=lambda: monitor.control.holds_output)
    output.relay(
        until=lambda: worker.poll() is not None or lifeline.is_cut or monitor.must_stop or is_overdue()
    )
    if monitor.error is not None:
        raise monitor.error
    was_overdue = is_overdue() and worker.poll() is None
    was_stopped = not lifeline.task_died and (
        lifeline.is_cut or (monitor.control.stops and worker.poll() is None)
    )
    if was_stopped and not monitor.is_removed:
        # Another rank has failed, and the run will resume from the checkpoints that this one has queued.
        with contextlib.suppress(Exception):  # A store that takes no message takes no checkpoint either.
            output.relay(
                lambda: worker.poll() is not None or not gauge.position().is_uploading, UPLOAD_SECONDS
            )
    worker.kill()
    code = worker.wait()
    child.kill_descendants()
    output.finish()

    if lifeline.task_died:
        lifeline.has_explained.wait()
    monitor.finish(rank)
    if not was_stopped and not gauge.position().has_reported:
        failure = monitor.failure or Failure.from_exit_code(rank, code, output.last_errors)
        if was_overdue:
            summary = "was asked to leave, and was stopped before it reached a checkpoint."
            failure = Failure(rank, summary, is_loss=True)
        if lifeline.task_died:
            summary = "was stopped, because the task or process that started it was killed."
            failure = Failure(rank, summary, is_loss=True, is_orphan=True)
        channel.write(f"{FAILURE}{rank}", pickle.dumps(failure))
    channel.write(f"{ENDED}{rank}")


def _check_channel(channel: Channel, member: Member) -> None:
    """Raise unless this host sees the job. A trial before a fit also writes, and names the store itself."""
    action, is_trial = "see", member.is_trial
    try:
        if any(channel.is_open() for _ in channel.polls(_LATE_SECONDS if is_trial else 0)):
            action = "write to"
            if is_trial:
                member.announce(channel)
            return
        reason = "what the driver wrote there is missing"
    except Exception as error:
        reason = " ".join(channel.redact(f"{type(error).__name__}: {error}").split())
    folder = channel.location.rpartition("/")[0] if is_trial else channel.location
    remedy = f" {OTHER_USER_REMEDY}" if is_trial else ""
    raise _CannotStartError(
        f"Host {socket.gethostname()} cannot {action} {folder} ({reason}). Use a store that the driver and "
        f"every executor can read and write, such as HDFS, S3 or a shared mount.{remedy}"
    )


def _start_worker(spec: Spec, placement: Placement, gauge: Gauge) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [*child.python_command(worker_module.__name__), str(gauge.descriptor)],
        pass_fds=[gauge.descriptor],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, **placement.shared_variables(spec.env), **placement.rank_variables()},
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        fork_server.serve(
            int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:], partial(main, worker_module.main)
        )
        os._exit(0)  # A normal exit takes a second to unload a framework.
    main()
