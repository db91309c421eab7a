"""The driver's hold on the Spark tasks of one launch."""

from __future__ import annotations

import contextlib
import re
import threading
from collections import defaultdict
from functools import partial
from typing import Any

from horovod_spark_ext.launch import seats, spark_gpus, spark_slots, spark_task
from horovod_spark_ext.launch.failure import Problem
from horovod_spark_ext.launch.mailbox import JOB
from horovod_spark_ext.launch.spark_job import SparkJob, without_java_stack
from horovod_spark_ext.launch.ticket import Ticket

_END_SECONDS = 5.0

# Spark's words for a task that died or was killed. A cancelled job and a task's exception have none of them.
_LOSS = re.compile(
    r"ExecutorLostFailure|TaskKilled|TaskResultLost|Python worker exited unexpectedly"
    r"|java\.(net\.SocketException|io\.IOException): (Connection reset|Broken pipe)"
)
_BARRIER_REFUSED = re.compile(r"BarrierJobRunWithDynamicAllocation|not support dynamic resource allocation")

# The launches of this driver that occupy slots now. The others are waiting their turn.
_holding_slots: set[Stage] = set()
# Ordinary tasks take slots one by one. Two launches with half each would wait for each other.
_gathering = threading.Lock()


def is_any_running() -> bool:
    """Whether a launch of this driver occupies slots."""
    return bool(_holding_slots)


class Stage:
    """Submits the tasks: a barrier stage, or ordinary tasks where Spark refuses one.

    ``is_shared`` says that executors are meant to see the ticket's mailbox; otherwise a first, empty stage
    asks them. ``is_patient`` lifts the limit on waiting for slots.
    """

    def __init__(self, spark: Any, ticket: Ticket, *, is_shared: bool, is_patient: bool) -> None:
        self._spark = spark
        self._ticket = ticket
        self._is_patient = is_patient
        self._is_asking = not is_shared
        self._is_unshared = False
        self._is_gathering = False
        self._is_barrier = not spark_slots.is_dynamic(spark)
        self._profile = spark_gpus.profile_for(spark, ticket.size, ticket.env)
        self._job = self._submit()

    @property
    def is_queued(self) -> bool:
        return self not in _holding_slots

    def wait(self, timeout: float) -> bool:
        if self._job is None:
            self._job = self._submit(timeout)
            return False
        if not self._job.wait(timeout):
            return False
        if self._job.error is not None:
            # Some Spark Connect servers do not show their settings.
            if not (self._is_barrier and _BARRIER_REFUSED.search(str(self._job.error))):
                return True
            self._is_barrier, self._profile = False, None
        elif self._is_asking:
            self._is_asking, self._is_unshared = False, bool(self._job.replies)
        else:
            return True
        self._job = self._submit()
        return False

    def is_excused(self, started: int) -> bool:
        if started or self._is_unshared:
            _holding_slots.add(self)
            self._stop_gathering()
            # Unshared tasks cannot say that they have started; the first stage showed that they can.
            return self._is_unshared
        return self._is_patient or self._job is None or bool(_holding_slots)

    def close(self) -> list[str]:
        if self._job is None:
            return []
        try:
            # Tasks that end by themselves leave Spark's log quiet and its Python workers reusable.
            is_ending = self in _holding_slots and not self._is_unshared
            has_ended = self._job.wait(_END_SECONDS if is_ending else 0)
            if not has_ended:
                self._job.cancel()
        finally:
            _holding_slots.discard(self)
            self._stop_gathering()
        problems: list[str] = []
        if has_ended and self._job.error is not None:
            problems.append(problem_of(self._job.error))
        elif has_ended and not self._is_asking:
            problems += self._take_replies(self._job)
        if not self._is_barrier:
            with contextlib.suppress(Exception):  # Whoever reads the mailbox next reports its failure.
                problems += seats.problems_in(self._ticket.mailbox)
        return problems

    def _submit(self, patience: float = 0) -> SparkJob | None:
        """The job for the next step, or None while another launch is gathering its tasks."""
        ticket = self._ticket
        if self._is_asking:
            task = partial(spark_task.look_for_job, ticket.mailbox)
        elif self._is_unshared:
            if not self._is_barrier:
                raise RuntimeError(
                    f"Executors cannot see {ticket.mailbox.location}, and under dynamic allocation the "
                    "workers have no other way to meet. Set TMPDIR on the driver to a folder that every "
                    "executor can read and write, or set spark.dynamicAllocation.enabled=false."
                )
            job = ticket.mailbox.read(JOB)
            assert job is not None
            task = partial(spark_task.run_unshared_task, ticket, job)
        elif self._is_barrier:
            task = partial(spark_task.run_task, ticket)
        else:
            task = partial(spark_task.run_ordinary_task, ticket, spark_slots.may_speculate(self._spark))
            self._is_gathering = _gathering.acquire(timeout=patience)
            if not self._is_gathering:
                return None
        try:
            return SparkJob(self._spark, ticket.size, task, barrier=self._is_barrier, profile=self._profile)
        except BaseException:
            self._stop_gathering()
            raise

    def _stop_gathering(self) -> None:
        if self._is_gathering:
            self._is_gathering = False
            _gathering.release()

    def _take_replies(self, job: SparkJob) -> list[Problem]:
        problems, messages = [], defaultdict(list)
        for name, data in job.replies:
            if name in (spark_task.PROBLEM, spark_task.LOSS):
                problems.append(Problem(data.decode(), is_loss=name == spark_task.LOSS))
            else:
                messages[name].append(data)
        for name, pieces in messages.items():
            self._ticket.mailbox.write(name, b"".join(pieces))
        return problems


def problem_of(error: Exception) -> Problem:
    """What a failed Spark job means for its launch."""
    text = without_java_stack(error)
    return Problem(f"The Spark job that held the workers ended early. {text}", bool(_LOSS.search(text)))
