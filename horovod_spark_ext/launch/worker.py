"""The process that runs the user's function. Its supervisor starts it with ``python -m``, or forks it."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import io
import logging
import os
import pickle
import signal
import stat
import sys
from typing import Any

import cloudpickle

from horovod_spark_ext.launch.channel import FAILURE, RESULT
from horovod_spark_ext.launch.child import signal_when_parent_dies
from horovod_spark_ext.launch.failure import Failure
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime import pauses, pickling, progress, signing, worker_context
from horovod_spark_ext.runtime.placement import Placement


def main(gauge: int) -> None:
    """Run the job of the spec on stdin, and end the process. ``gauge`` is the descriptor for its progress."""
    signal_when_parent_dies(signal.SIGKILL)
    faulthandler.enable()
    _stop_preempting()
    progress.attach(gauge)
    spec, placement = pickle.load(sys.stdin.buffer)
    if spec.grace_period is not None:
        notice = progress.notice_in(gauge)
        notice.descriptor = gauge if spec.size > 1 else None
        pauses.own_notice.set(notice)
        pauses.take_sigterm(notice, gauge)
    os.environ.update(placement.rank_variables())  # The fork server has no rank.
    if "numpy.random" in sys.modules:  # Its forks would all draw the same numbers.
        sys.modules["numpy.random"].seed()
    pid, code = os.getpid(), 1
    try:
        try:
            result = _run(spec, placement)
        finally:
            if os.getpid() == pid:
                _flush_open_files()
        progress.enter(progress.Phase.PREPARING)
        spec.channel.write(f"{RESULT}{placement.rank}", cloudpickle.dumps(result))
        progress.mark_reported()
        code = 0
    except BaseException as error:
        if os.getpid() != pid:  # A fork of the user's is leaving, and does not speak for this rank.
            raise
        failure = Failure.from_exception(placement.rank, error, spec.channel.redact)
        # Every peer of a lost worker would print the same traceback, and bury the cause.
        text = f"Lost a peer, and {failure.summary}" if failure.is_consequence else failure.traceback
        if not failure.has_left:
            print(text.rstrip(), file=sys.stderr)
        spec.channel.write(f"{FAILURE}{placement.rank}", pickle.dumps(failure))
        progress.mark_reported()
    finally:
        if os.getpid() == pid:
            _flush()
            # A normal exit takes a second to unload a framework, and waits for every non-daemon thread.
            os._exit(code)


def _run(spec: Spec, placement: Placement) -> Any:
    signing.set_secret(spec.channel.secret)
    worker_context.set_for_process(
        worker_context.WorkerContext(
            rank=placement.rank,
            size=spec.size,
            local_rank=placement.local_rank,
            local_size=placement.local_size,
            host=placement.reachable_address(spec.nics),
            threads=placement.threads(spec.env),
            in_driver=False,
            timeout=spec.peer_limit,
            gpus=placement.gpus,
            channel=spec.channel,
        )
    )
    # Loading imports a framework, whose objects stay for good. Collections would walk them over and over.
    gc.disable()
    job = pickling.load_payload(spec.channel.load(spec.job))
    gc.freeze()
    gc.enable()
    return job()


def _stop_preempting() -> None:
    """Keep a thread that wakes from taking a busy thread's core. Its share of the CPU stays the same.

    Gloo's socket thread spins while a sender holds a lock. If it has taken that sender's core, it spins for
    a whole time slice, which is several times what a small allreduce needs.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy, and a sandbox may refuse.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _flush_open_files() -> None:
    """Write out the files that the job has left open, such as a callback's log, as a normal exit would."""
    for each in gc.get_objects():
        if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                if stat.S_ISREG(os.fstat(each.fileno()).st_mode):  # A pipe could block for ever.
                    each.flush()


def _flush() -> None:
    with contextlib.suppress(Exception):
        logging.shutdown()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            if stream is not None:
                stream.flush()
    ctypes.CDLL(None).fflush(None)


if __name__ == "__main__":
    main(int(sys.argv.pop()))
