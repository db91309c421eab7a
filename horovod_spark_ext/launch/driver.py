"""The driver's side of one launch: post the job, follow the workers, collect the outcome, and tidy up."""

from __future__ import annotations

import contextlib
import logging
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from horovod_spark_ext.launch.channel import JOB, RESULT, WRAPPED_JOB, Channel, in_parallel, ranks_in
from horovod_spark_ext.launch.failure import Problem, first_cause, launch_error
from horovod_spark_ext.launch.heartbeat import DriverMonitor
from horovod_spark_ext.launch.output import Console, OutputReceiver
from horovod_spark_ext.launch.spec import UPLOAD_SECONDS, Spec
from horovod_spark_ext.runtime.signing import NO_SECRET, SignatureError
from horovod_spark_ext.runtime.timing import CLOCK, Clock

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.05  # Between looks at what the monitor has found, which cost no request.

_STOP_SECONDS = 8.0


class Launch:
    """A context manager over a new channel and its monitor. It leaves only ``rank-N.log`` files.

    Args:
        spec: How to run the workers. The new channel is made inside ``spec.channel``, beside the logs.
        job: The pickled function, arguments and keywords.
        console: Where the workers' output goes.
    """

    def __init__(self, spec: Spec, job: bytes, console: Console) -> None:
        self._folder = spec.channel
        with _plain_errors(self._folder):
            self.channel = self._folder.create()
            self.channel.patient().write(JOB, job)
        self.monitor = DriverMonitor(replace(spec, channel=self.channel))
        self.is_adopted = False
        self._output = OutputReceiver(self.channel, console)
        self._shown: set[str] = set()
        self._showing = threading.Lock()
        self._is_settled = False

    @property
    def spec(self) -> Spec:
        """What the backend must carry to each process."""
        return self.monitor.spec

    def __enter__(self) -> Launch:
        self.monitor.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.settle()
        finally:
            self.monitor.close()
        with self._tolerating("save the workers' logs"):
            self._output.save_logs(self._folder)
        with self._tolerating("remove the messages"):
            self.channel.remove()

    @contextlib.contextmanager
    def adopted(self, spec: Spec, console: Console, wrapped_job: bytes | None) -> Iterator[Launch]:
        """Hand a fit's launch to the built-in backend that will start its workers.

        Args:
            spec: That backend's way to run workers. What only the fit knows is added to it.
            console: That backend's streams.
            wrapped_job: What the workers run in place of the job, if a subclass has changed the function.
        """
        with contextlib.ExitStack() as stack:
            launch = self
            if self.is_adopted:  # A subclass runs workers a second time, and a channel serves only once.
                job = self.channel.patient().load(JOB)
                launch = stack.enter_context(Launch(replace(self.spec, channel=self._folder), job, console))
            launch.is_adopted = True
            launch._output.console = replace(console, on_report=self._output.console.on_report)
            spec = replace(spec, stall_timeout=self.spec.stall_timeout, preload=self.spec.preload)
            if wrapped_job is not None:
                spec = replace(spec, job=WRAPPED_JOB)
                with _plain_errors(self._folder):
                    data = wrapped_job.replace(self.channel.secret, NO_SECRET)
                    launch.channel.patient().write(WRAPPED_JOB, data)
            launch.monitor.spec = replace(spec, channel=launch.channel)
            yield launch

    def show_output(self) -> None:
        """Show what the monitor's latest listing has found. A failing store or listener only delays that."""
        with self._showing:
            if (names := self.monitor.names) is self._shown:
                return
            self._shown = names
            try:
                self._output.show(names)
            except SignatureError as error:
                self.monitor.stop(error)
            except Exception as error:
                logger.debug("Could not read %s: %s", self.channel.location, self.channel.redact(repr(error)))

    def settle(self, *, waits_for_uploads: bool = False) -> None:
        """Stop the workers that still run, wait for their end, and show the last of their output.

        ``waits_for_uploads`` gives their queued checkpoints the time to reach the store.
        """
        if self._is_settled:
            return
        self._is_settled = True
        monitor, clock = self.monitor, self.channel.clock
        if len(monitor.ended) < self.spec.size:
            monitor.check()
        if len(monitor.ended) < self.spec.size:
            monitor.stop()
        began = clock.monotonic()
        while running := monitor.statuses.keys() - monitor.ended - monitor.silent:
            is_excused = waits_for_uploads and any(monitor.statuses[rank].is_uploading for rank in running)
            if clock.monotonic() - began > _STOP_SECONDS + UPLOAD_SECONDS * is_excused:
                break
            self.show_output()
            clock.sleep(TICK_SECONDS)
        self.show_output()

    def raise_failure(self, problems: Sequence[Problem] = ()) -> None:
        """Raise the first cause, if any, among the workers' failures and their tasks' ``problems``."""
        self.settle()
        monitor = self.monitor
        if monitor.verdict is None:
            monitor.read_last_messages()
            self.show_output()
        if monitor.verdict is not None:
            raise monitor.verdict from None
        returned = ranks_in(monitor.names, RESULT)
        if not monitor.failures and len(returned & monitor.ended) == self.spec.size:
            return  # Whatever befell the tasks came too late to matter.
        problems = [
            replace(each, text=self.channel.redact(each.text)) for each in (*problems, *monitor.problems)
        ]
        error = launch_error(first_cause(monitor.failures), problems, any_result=bool(returned))
        if error is not None:
            raise error from error.__cause__

    def results(self) -> list[Any]:
        """What each rank returned."""
        return list(map(pickle.loads, in_parallel(self._load_result, range(self.spec.size))))

    def _load_result(self, rank: int) -> bytes:
        with _plain_errors(self.channel), contextlib.suppress(FileNotFoundError):
            return self.channel.patient().load(f"{RESULT}{rank}")
        raise RuntimeError(
            f"Worker rank {rank} left neither a result nor an error in {self._folder.location}."
        )

    @contextlib.contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = self.channel.redact(repr(error))
            logger.warning("Could not %s in %s: %s", action, self._folder.location, reason)


@contextlib.contextmanager
def _plain_errors(channel: Channel) -> Iterator[None]:
    """Let a file system's error through, unless it quotes a storage option."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if channel.redact(text) == text:
            raise
        raise OSError(f"Cannot use {channel.location}: {channel.redact(text)}") from None


@dataclass(frozen=True)
class Setting:
    """What a fit has to tell a built-in backend, and ``run``'s fixed signature has no room for."""

    spark: Any = None
    launch: Launch | None = None  # The fit's launch, whose job is already posted.
    entry: Callable[..., Any] | None = None  # The function that stands for that job in the call of `run`.
    clock: Clock = CLOCK


_setting: ContextVar[Setting | None] = ContextVar("launch_setting", default=None)


def current_setting() -> Setting:
    return _setting.get() or Setting()


@contextlib.contextmanager
def use_setting(**changes: Any) -> Iterator[None]:
    """Change these fields of the calling thread's ``Setting`` within the block."""
    token = _setting.set(replace(current_setting(), **changes))
    try:
        yield
    finally:
        _setting.reset(token)
