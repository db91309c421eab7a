"""Counts Spark's free slots while a launch runs, by running tasks in them.

Spark's own count includes the slots of other jobs and of a dead executor, and a Connect client cannot ask for
it. Tasks that wait are also what makes dynamic allocation ask for executors.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping

from horovod_spark_ext.launch.spark.slots import Cluster
from horovod_spark_ext.launch.spark.stage import (
    HOLD_SECONDS,
    SparkJob,
    hold_slots,
    most_at_once,
    without_java_stack,
)

logger = logging.getLogger(__name__)

_FIRST_TASKS = 4  # Tasks that take turns in one slot must not keep it for long.
_PROMPT_SECONDS = 10.0  # Tasks that started later than this had to wait for their slots.
_IDLE_SECONDS = 30.0  # The pause after counts that have changed nothing.
_EAGER_COUNTS = 5


class SpareSparkSlots:
    """The slots beside those of ``workers`` running workers, whose variables are ``env``."""

    def __init__(self, cluster: Cluster, workers: int, env: Mapping[str, str]) -> None:
        self._cluster, self._workers, self._env = cluster, workers, env
        self._job: SparkJob | None = None
        self._tasks = self._found = self._repeats = 0
        self._ended_at = 0.0

    def count(self, most: int) -> int | None:
        if self._job is None:
            return self._submit(most)
        if not self._job.wait(0):
            # The count goes on, but the slots have not stayed free.
            return 0 if self._is_late(self._job) else None
        job, self._job, self._ended_at = self._job, None, time.monotonic()
        if job.error is not None:
            logger.debug("Could not count the free slots: %s", without_java_stack(job.error))
        found = most_at_once(job.replies) if job.replies else 0
        self._found, self._repeats = found, self._repeats + 1 if found == self._found else 0
        return found

    def close(self) -> None:
        if self._job is not None:
            self._job.cancel()
            self._job = None

    def _submit(self, most: int) -> int | None:
        cluster = self._cluster
        if not cluster.is_dynamic and (present := cluster.present_slots()) is not None:
            most = min(most, present - self._workers)
        if most <= 0:
            self._found = self._repeats = 0
            return 0
        if self._repeats < _EAGER_COUNTS or time.monotonic() - self._ended_at > _IDLE_SECONDS:
            self._tasks = min(most, max(_FIRST_TASKS, 2 * self._found))
            profile = cluster.profile_for(self._workers + self._tasks, self._env)
            self._job = hold_slots(cluster, self._tasks, profile)
        return None

    def _is_late(self, job: SparkJob) -> bool:
        turns = -(-self._tasks // max(1, self._found))
        return time.monotonic() - job.waiting_since > _PROMPT_SECONDS + turns * HOLD_SECONDS
