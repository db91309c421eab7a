"""Tries a store from an executor, in a process with a worker's Python and environment."""

from __future__ import annotations

import pickle
import socket
import subprocess
import sys
import uuid
from collections.abc import Sequence

from horovod_spark_ext.launch import process_tree
from horovod_spark_ext.launch.child import environment, python_command
from horovod_spark_ext.launch.mailbox import JOB, MEMBER, Mailbox
from horovod_spark_ext.launch.ticket import Ticket
from horovod_spark_ext.stores.access import OTHER_USER_REMEDY

_LATE_SECONDS = 3.0  # A network mount may show another host's file a little late.


def check(tickets: Sequence[Ticket]) -> str | None:
    """Why a worker on this host could not use one of the tickets' mailboxes."""
    for ticket in tickets:
        host, folder = socket.gethostname(), ticket.mailbox.location.rpartition("/")[0]
        try:
            done = subprocess.run(
                python_command(__name__, ticket.executable),
                input=pickle.dumps(ticket.mailbox),
                capture_output=True,
                env=environment(ticket),
            )
        except OSError as error:
            return f"Host {host} cannot start a worker: {error}. Check the backend's executable and env."
        reason = ticket.mailbox.redact(done.stderr.decode(errors="replace")).strip().rpartition("\n")[2]
        if done.returncode == 2 and reason.startswith("cannot"):
            return (
                f"Host {host} {reason.replace('{}', folder, 1)}. Use a store that the driver and every "
                f"executor can read and write, such as HDFS, S3 or a shared mount. {OTHER_USER_REMEDY}"
            )
        if done.returncode:
            return f"A worker could not run on {host}. {reason or f'It ended with code {done.returncode}.'}"
    return None


def _try(mailbox: Mailbox) -> str | None:
    action = "see"
    try:
        if not any(mailbox.read(JOB) is not None for _ in mailbox.polls(_LATE_SECONDS)):
            return "cannot see {} (what the driver wrote there is missing)"
        action = "write to"
        mailbox.write(f"{MEMBER}{uuid.uuid4().hex}")
    except Exception as error:
        text = mailbox.redact(f"{type(error).__name__}: {error}")
        return f"cannot {action} {{}} ({' '.join(text.split())})"
    return None


if __name__ == "__main__":
    process_tree.die_with_parent()  # The driver cancels the task if the store never answers.
    if problem := _try(pickle.load(sys.stdin.buffer)):
        print(problem, file=sys.stderr)
        sys.exit(2)
