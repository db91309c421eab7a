"""The driver's hold on the Spark tasks of one launch."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

from horovod_spark_ext.launch import spark_task
from horovod_spark_ext.launch.mailbox import JOB
from horovod_spark_ext.launch.spark_job import BarrierJob, without_java_stack
from horovod_spark_ext.launch.ticket import Ticket

_END_SECONDS = 5.0

# The launches of this driver that occupy slots now. The others are waiting their turn.
_holding_slots: set[Stage] = set()


class Stage:
    """Submits the tasks.

    ``is_shared`` says that executors are meant to see the ticket's mailbox; otherwise a first, empty stage
    asks them. ``is_patient`` lifts the limit on waiting for slots.
    """

    def __init__(self, spark: Any, ticket: Ticket, *, is_shared: bool, is_patient: bool) -> None:
        self._spark = spark
        self._ticket = ticket
        self._is_patient = is_patient
        self._is_asking = not is_shared
        self._is_unshared = False
        task = partial(spark_task.run_task, ticket)
        if self._is_asking:
            task = partial(spark_task.look_for_job, ticket.mailbox)
        self._job = BarrierJob(spark, ticket.size, task)

    @property
    def is_queued(self) -> bool:
        return self not in _holding_slots

    def wait(self, timeout: float) -> bool:
        if not self._job.wait(timeout):
            return False
        if not self._is_asking or self._job.error is not None:
            return True
        self._is_asking, self._is_unshared = False, bool(self._job.replies)
        task = partial(spark_task.run_task, self._ticket)
        if self._is_unshared:
            job = self._ticket.mailbox.read(JOB)
            assert job is not None
            task = partial(spark_task.run_unshared_task, self._ticket, job)
        self._job = BarrierJob(self._spark, self._ticket.size, task)
        return False

    def is_excused(self, started: int) -> bool:
        if started or self._is_unshared:
            _holding_slots.add(self)
            # Unshared tasks cannot say that they have started; the first stage showed that they can.
            return self._is_unshared
        return self._is_patient or bool(_holding_slots)

    def close(self) -> list[str]:
        try:
            # Tasks that end by themselves leave Spark's log quiet and its Python workers reusable.
            is_ending = self in _holding_slots and not self._is_unshared
            if not self._job.wait(_END_SECONDS if is_ending else 0):
                self._job.cancel()
                return []
        finally:
            _holding_slots.discard(self)
        if self._job.error is not None:
            return [f"The Spark job that held the workers ended early. {without_java_stack(self._job.error)}"]
        if self._is_asking:
            return []
        problems, messages = [], defaultdict(list)
        for name, data in self._job.replies:
            if name == spark_task.PROBLEM:
                problems.append(data.decode())
            else:
                messages[name].append(data)
        for name, pieces in messages.items():
            self._ticket.mailbox.write(name, b"".join(pieces))
        return problems
