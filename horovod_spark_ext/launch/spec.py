"""The small description of a launch that a backend carries to each process, and its time limits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from horovod_spark_ext.launch.channel import JOB, Channel
from horovod_spark_ext.runtime.progress import Phase
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

UPLOAD_SECONDS = 300.0  # How long a launch that has failed waits for checkpoints to reach the store.


@dataclass(frozen=True)
class Spec:
    """Where to find the job and how to run it. The job itself, of any size, is in the channel.

    A spec holds the launch's secret, so it travels only in Spark's task, a backend's call or a pipe.
    """

    channel: Channel
    size: int
    start_timeout: float
    timeout: float
    env: Mapping[str, str] = field(repr=False)
    _: KW_ONLY
    executable: str | None = None
    nics: tuple[str, ...] = ()
    stall_timeout: float | None = None
    job: str = JOB  # The message that workers run.
    is_driver_parent: bool = False  # Supervisors then see the driver's death, and need no heartbeat from it.
    # What a fork server imports, and how many seconds it waits for the next launch.
    preload: tuple[str, ...] = ()
    keep_warm: float = 0

    @property
    def peer_limit(self) -> float:
        """Seconds that a rank waits for another. A collective must not give up on a slow rank first."""
        if self.stall_timeout is not None and self.timeout == DEFAULT_TIMEOUT:
            return max(self.timeout, self.stall_timeout + 60)
        return self.timeout

    @property
    def stall_limit(self) -> float:
        """Seconds for which no training worker may make progress."""
        return self.stall_timeout or self._before_peer_limit

    @property
    def silence_limit(self) -> float:
        """Seconds without a heartbeat after which a supervisor or the driver counts as lost."""
        return max(self._shortest_limit, 15.0)

    @property
    def heartbeat_interval(self) -> float:
        return max(self.channel.interval, self._shortest_limit / 20)

    def idle_limit(self, phase: int) -> float:
        """Seconds for which a worker in this phase may show no progress."""
        return {
            Phase.MEETING: self.start_timeout,
            Phase.UNWATCHED: math.inf,
            Phase.PREPARING: max(self.start_timeout, self.stall_limit),
            Phase.TRAINING: self.stall_limit,
        }[Phase(phase)]

    @property
    def _before_peer_limit(self) -> float:
        # Report a stall before the collective times out: that error would blame a waiting rank.
        return self.peer_limit - min(60.0, self.peer_limit / 5)

    @property
    def _shortest_limit(self) -> float:
        return min(self.stall_limit, self._before_peer_limit, 120.0)
