"""The small description of a launch that a backend carries to each process."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from horovod_spark_ext.launch.mailbox import Mailbox
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT


@dataclass(frozen=True)
class Ticket:
    """Where to find the job and how to run it. The job itself, of any size, is in the mailbox."""

    mailbox: Mailbox
    size: int
    start_timeout: float
    timeout: float
    env: Mapping[str, str] = field(repr=False)
    executable: str | None = None
    nics: tuple[str, ...] = ()
    stall_timeout: float | None = field(default=None, kw_only=True)  # None: just under `timeout`.
    # For a warm start: what a template imports, and how long it waits for the next launch.
    preload: tuple[str, ...] = field(default=(), kw_only=True)
    keep_warm: float = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        # Ranks wait for a slow one in a collective operation, which must not give up first.
        if self.stall_timeout is not None and self.timeout == DEFAULT_TIMEOUT:
            object.__setattr__(self, "timeout", max(self.timeout, self.stall_timeout + 60))
