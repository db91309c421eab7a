"""The process that runs the user's function. Its supervisor starts it with ``python -m``, or forks it."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import logging
import os
import pickle
import sys
from typing import Any

import cloudpickle

from horovod_spark_ext.launch import process_tree
from horovod_spark_ext.launch.failure import Failure
from horovod_spark_ext.launch.mailbox import FAILURE, JOB, RESULT, Mailbox
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.runtime import pickling, progress, worker_context
from horovod_spark_ext.runtime.placement import Placement


def main(gauge: int) -> None:
    process_tree.die_with_parent()
    faulthandler.enable()
    _stop_preempting()
    progress.attach(gauge)
    ticket, placement = pickle.load(sys.stdin.buffer)
    os.environ.update(placement.rank_variables())  # A fork's template has no rank.
    if "numpy.random" in sys.modules:  # Its forks would all draw the same numbers.
        sys.modules["numpy.random"].seed()
    pid, code = os.getpid(), 1
    try:
        result = _run(ticket, placement)
        progress.enter(progress.Phase.PREPARING)
        ticket.mailbox.write(f"{RESULT}{placement.rank}", cloudpickle.dumps(result))
        code = 0
    except BaseException as error:
        if os.getpid() != pid:  # A fork of the user's is leaving, and does not speak for this rank.
            raise
        failure = Failure.from_exception(placement.rank, error, ticket.mailbox.redact)
        # Every peer of a lost worker would print the same traceback, and bury the cause.
        text = f"Lost a peer, and {failure.summary}" if failure.is_consequence else failure.traceback
        print(text.rstrip(), file=sys.stderr)
        ticket.mailbox.write(f"{FAILURE}{placement.rank}", pickle.dumps(failure))
    finally:
        if os.getpid() == pid:
            _flush()
            # A normal exit takes a second to unload a framework, and waits for every non-daemon thread.
            os._exit(code)


def load_job(mailbox: Mailbox) -> Any:
    """The function, arguments and keywords that the driver left in ``mailbox``."""
    data = mailbox.read(JOB)
    if data is None:
        raise FileNotFoundError(f"There is no job in {mailbox.location}.")
    return pickling.load_payload(data)


def _run(ticket: Ticket, placement: Placement) -> Any:
    worker_context.set_for_process(
        worker_context.WorkerContext(
            rank=placement.rank,
            size=ticket.size,
            local_rank=placement.local_rank,
            local_size=placement.local_size,
            host=placement.reachable_address(ticket.nics),
            threads=placement.threads(ticket.env),
            in_driver=False,
            timeout=ticket.timeout,
            gpus=placement.gpus,
            mailbox=ticket.mailbox,
        )
    )
    # Loading imports a framework, whose objects stay for good. Collections would walk them over and over.
    gc.disable()
    fn, args, kwargs = load_job(ticket.mailbox)
    gc.freeze()
    gc.enable()
    return fn(*args, **kwargs)


def _stop_preempting() -> None:
    """A thread that wakes then waits for a free core, or for its turn. Its share of the CPU is the same.

    Gloo's socket thread spins while a sender holds a lock. If it has taken that sender's core, it spins for
    a whole time slice, which is several times what a small allreduce needs.
    """
    with contextlib.suppress(AttributeError, OSError):  # Only Linux has the policy, and a sandbox may refuse.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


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
