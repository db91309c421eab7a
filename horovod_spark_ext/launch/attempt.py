"""The driver's side of one launch: post the job, follow it, collect the outcome, tidy up."""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from horovod_spark_ext.launch.failure import Problem, WorkerError, first_cause, launch_error
from horovod_spark_ext.launch.mailbox import (
    ENDED,
    FAILURE,
    INNER_PREFIX,
    JOB,
    RESULT,
    STARTED,
    STOP,
    UPLOAD_SECONDS,
    UPLOADING,
    Mailbox,
    ranks_in,
)
from horovod_spark_ext.launch.output import Console, OutputReceiver
from horovod_spark_ext.launch.watchdog import Watchdog

logger = logging.getLogger(__name__)

_STOP_SECONDS = 8.0


class Attempt:
    """A context manager over a new mailbox inside ``folder``. It leaves only ``rank-N.log`` files."""

    def __init__(self, folder: Mailbox, job: bytes, size: int, console: Console) -> None:
        self._folder = folder
        self._size = size
        self._names: set[str] = set()
        self._is_settled = False
        self.verdict: WorkerError | None = None  # The watchdog's.
        self._silent: set[int] = set()
        with _plain_errors(folder):
            self.mailbox = folder.create(f"{INNER_PREFIX}{uuid.uuid4().hex[:12]}")
            self._patient = self.mailbox.patient()
            self._patient.write(JOB, job)
        self._output = OutputReceiver(self.mailbox, console)

    def __enter__(self) -> Attempt:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.settle()
        with self._tolerating("save the workers' logs"):
            self._output.save_logs(self._folder)
        with self._tolerating("remove the messages"):
            self.mailbox.remove()

    def poll(self, watchdog: Watchdog | None = None) -> set[str]:
        """Show new output, and return the names of the messages. A failing store only delays both.

        The workers are told to stop if ``watchdog`` finds a reason.
        """
        try:
            self._names = self.mailbox.names()
            self._output.show(self._names)
            if watchdog is not None and STOP not in self._names:
                self.verdict = self.verdict or watchdog.check(self._names)
                if self.verdict is not None:
                    self._silent = watchdog.silent
                    self._names = self._names | {STOP}
                    self._stop()
        except Exception as error:
            logger.debug("Could not read %s: %s", self.mailbox.location, self.mailbox.redact(repr(error)))
        return self._names

    def settle(self, *, waits_for_uploads: bool = False) -> None:
        """Stop the workers that still run, wait for their end, and show the last of their output.

        ``waits_for_uploads`` gives their queued checkpoints the time to reach the store.
        """
        if self._is_settled:
            return
        self._is_settled = True
        if len(ranks_in(self.poll(), ENDED)) == self._size:
            return
        with self._tolerating("tell the workers to stop"):
            self._stop()
            deadline = time.monotonic() + _STOP_SECONDS
            for _ in self.mailbox.polls(_STOP_SECONDS + UPLOAD_SECONDS):
                names = self.poll()
                running = ranks_in(names, STARTED) - ranks_in(names, ENDED) - self._silent
                is_excused = waits_for_uploads and running & ranks_in(names, UPLOADING)
                if not running or (time.monotonic() > deadline and not is_excused):
                    break

    def raise_failure(self, problems: Sequence[str] = ()) -> None:
        """Raise the first cause, if any, among the workers' failures and their tasks' ``problems``."""
        self.settle()
        if self.verdict is not None:
            raise self.verdict from None
        with contextlib.suppress(Exception):  # Waits for a failing store, or old names would be judged.
            self._names = self._patient.names()
        names = self.poll()
        with _plain_errors(self.mailbox):
            records = [self._patient.read(f"{FAILURE}{rank}") for rank in ranks_in(names, FAILURE)]
        failure = first_cause(pickle.loads(record) for record in records if record is not None)
        if not records and len(ranks_in(names, RESULT) & ranks_in(names, ENDED)) == self._size:
            return  # Whatever befell the tasks came too late to matter.
        redacted = [Problem(self.mailbox.redact(each), getattr(each, "is_loss", False)) for each in problems]
        error = launch_error(failure, redacted, any_result=bool(ranks_in(names, RESULT)))
        if error is not None:
            raise error from error.__cause__

    def results(self) -> list[Any]:
        """What each rank returned."""
        return [self._result(rank) for rank in range(self._size)]

    def _stop(self) -> None:
        try:
            self.mailbox.write(STOP)
        except OSError:
            self.mailbox.delete(JOB)  # That stops them too, and works on a full disk.
            raise

    def _result(self, rank: int) -> Any:
        # A network mount may show another host's file a little late.
        for _ in self.mailbox.polls(_STOP_SECONDS):
            with _plain_errors(self.mailbox):
                data = self._patient.read(f"{RESULT}{rank}")
            if data is not None:
                return pickle.loads(data)
        raise RuntimeError(
            f"Worker rank {rank} left neither a result nor an error in {self._folder.location}."
        )

    @contextlib.contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = self.mailbox.redact(repr(error))
            logger.warning("Could not %s in %s: %s", action, self._folder.location, reason)


@contextlib.contextmanager
def _plain_errors(mailbox: Mailbox) -> Iterator[None]:
    """Let a file system's error through, unless it quotes a storage option."""
    try:
        yield
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if mailbox.redact(text) == text:
            raise
        raise OSError(f"Cannot use {mailbox.location}: {mailbox.redact(text)}") from None
