"""How to run a launch: a backend's options, and the spec that carries them to each process."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from data_loaders.arguments import seconds
from horovod_spark_ext.launch.channel import JOB, Channel
from horovod_spark_ext.launch.output import Console
from horovod_spark_ext.runtime.progress import Phase
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT

START_TIMEOUT_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"
UPLOAD_SECONDS = 300.0  # How long a launch that has failed waits for checkpoints to reach the store.


@dataclass(frozen=True, kw_only=True)
class Options:
    """A built-in backend's keywords, checked, and what a fit adds. The defaults hold for other backends."""

    num_proc: int | None = None  # None: the number follows the cluster's slots.
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    start_timeout: float | None = None
    timeout: float = DEFAULT_TIMEOUT
    console: Console = field(default_factory=Console)
    verbose: int | None = 1
    executable: str | os.PathLike[str] | None = None
    keep_warm: float | None = None
    nics: tuple[str, ...] = ()
    ship_package: bool = True
    runs_on_spark: bool = False
    stall_timeout: float | None = None
    grace_period: float | None = None  # None: the workers take no notices, and SIGTERM kills them.
    slots_timeout: float | None = None  # A shorter wait for slots, for a launch that can do with fewer.
    preload: tuple[str, ...] = ()  # The modules that a fork server imports.
    scoring_preload: tuple[str, ...] = ()  # Those that Spark's Python workers will need for `transform`.

    def __post_init__(self) -> None:
        if self.start_timeout is not None:
            seconds("start_timeout", self.start_timeout)
        seconds("timeout", self.timeout)
        if self.keep_warm is not None and (self.keep_warm != 0 or isinstance(self.keep_warm, bool)):
            seconds("keep_warm", self.keep_warm)
        if self.executable is not None:
            os.fspath(self.executable)
        if not isinstance(self.ship_package, bool):
            raise TypeError(f"ship_package must be True or False, but got {self.ship_package!r}.")

    @property
    def start_limit(self) -> float:
        """``start_timeout``, else the variable's value, else 600."""
        if self.start_timeout is not None:
            return float(self.start_timeout)
        name = START_TIMEOUT_VARIABLE
        text = os.environ.get(name) or "600"
        try:
            return seconds(name, float(text))
        except ValueError:
            raise ValueError(f"{name} must be a positive number of seconds, but is {text!r}.") from None

    @property
    def slots_limit(self) -> float:
        """Seconds to wait for slots."""
        return min(self.start_limit, self.slots_timeout or math.inf)

    @property
    def has_start_limit(self) -> bool:
        """Whether ``slots_limit`` was chosen, and is not the default."""
        return bool(self.start_timeout or self.slots_timeout or os.environ.get(START_TIMEOUT_VARIABLE))

    def spec(self, channel: Channel, size: int, env: Mapping[str, str] | None) -> Spec:
        """A launch of ``size`` workers, with ``env`` added to the backend's own."""
        resolved: dict[str, Any] = {
            "env": {**self.env, **checked_env(env)},
            "start_timeout": self.start_limit,
            "timeout": float(self.timeout),
            "executable": self.executable and os.fspath(self.executable),
            "console": Console(),  # Streams stay in the driver.
        }
        return Spec(channel, size, **vars(self) | resolved)


@dataclass(frozen=True)
class Spec(Options):
    """Where to find the job and how to run it. The job itself, of any size, is in the channel.

    A spec holds the launch's secret, so it travels only in Spark's task, a backend's call or a pipe.
    """

    channel: Channel
    size: int
    job: str = JOB  # The message that workers run.
    is_driver_parent: bool = False  # Supervisors then see the driver's death, and need no heartbeat from it.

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
            Phase.MEETING: self.start_limit,
            Phase.UNWATCHED: math.inf,
            Phase.PREPARING: max(self.start_limit, self.stall_limit),
            Phase.TRAINING: self.stall_limit,
        }[Phase(phase)]

    @property
    def _before_peer_limit(self) -> float:
        # Report a stall before the collective times out: that error would blame a waiting rank.
        return self.peer_limit - min(60.0, self.peer_limit / 5)

    @property
    def _shortest_limit(self) -> float:
        return min(self.stall_limit, self._before_peer_limit, 120.0)


def options_of(backend: Any) -> Options:
    """A built-in backend's options, and the defaults for any other."""
    options = getattr(backend, "launch_options", None)
    return options if isinstance(options, Options) else Options()


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise TypeError(f"env must be a dict of variables, but got a {type(env).__name__}.")
    for name, value in (env or {}).items():
        if not isinstance(name, str) or not isinstance(value, str):
            # The message leaves out the value, which may be a secret.
            raise TypeError(
                f"env must map str to str, but {name!r} has a value of type {type(value).__name__}. "
                "Convert it with str()."
            )
    return dict(env or {})
