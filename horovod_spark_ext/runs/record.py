"""A run: the fits that share a ``run_id``, and their files in the Store."""

from __future__ import annotations

import io
import json
import secrets
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from data_loaders.storage import files, urls
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runs.checkpoints import FOLDER, Checkpoint, CheckpointFolder
from horovod_spark_ext.runs.lock import LEASE_NAME
from horovod_spark_ext.runtime import progress
from horovod_spark_ext.runtime.progress import persist
from horovod_spark_ext.stores import access, written
from horovod_spark_ext.stores.store import Store

FORMAT_VERSION = 3
RECORD = written.RECORD
_ADDED_IN_VERSION_2 = {"attempt": 0, "first_attempt": 0, "dataset": None}
_ADDED_IN_VERSION_3 = {
    "version_2_workers": None,
    "signature": None,
    "row_samples": (),
    "keeps_stored_order": False,
}


class SupersededError(RuntimeError):
    """A later attempt, of this driver or another, has taken the run over."""


def check_version(what: str, version: object, known: int) -> None:
    """Raise ``ValueError`` unless ``version`` is a number up to ``known``. The error names ``what``."""
    if not isinstance(version, int):
        raise ValueError(f"{what} has no format version, so horovod_spark_ext did not write it.")
    if version > known:
        raise ValueError(
            f"{what} has format version {version}, and this release of horovod_spark_ext reads up to "
            f"{known}. Upgrade the package."
        )


@dataclass(frozen=True)
class Run:
    """One attempt's view of its run. A fit that never finished keeps its number when it is started again.

    Each launch of workers is an attempt. Only the latest may write.
    """

    store: Store
    run_id: str
    framework: str
    suffix: str  # Of the checkpoint's file name.
    fit_number: int
    seed: int
    attempt: int = 0
    first_attempt: int = 1  # Of this fit.
    dataset: dict[str, Any] | None = None  # What staging needs to find this fit's rows again.
    # The workers of the last checkpoint of format version 1 or 2. Such a run keeps its batch and rate.
    version_2_workers: int | None = None
    signature: dict[str, str] | None = None  # What all the run's fits must share, such as the loss.
    row_samples: Sequence[dict[str, Any]] = ()  # A `RowSample` for each dataset that they have trained on.
    # Whether this fit began under format version 1 or 2, which read the rows in their stored order.
    keeps_stored_order: bool = False
    is_interrupted: bool = False  # Whether an earlier driver began this fit, and left a checkpoint of it.
    # Whether the staged rows are the last fit's. A frame that cannot be checked has another folder each time.
    repeats_rows: bool = False
    keep: int = 3
    # The driver chooses, so that all ranks start from the same one. Text names the plain checkpoint.
    resumes: Checkpoint | str | None = None
    found: dict[str, Any] | None = None  # The record as it was before this driver began.
    is_empty: bool = False  # Whether the run's folder holds only its lock, so that nothing can be resumed.
    # The files that this process has marked as the run's. Asking the store again would cost requests.
    _claimed: set[str] = field(default_factory=set, repr=False, compare=False)

    @classmethod
    def begin(cls, store: Store, run_id: str, framework: str, suffix: str, seed: int | None) -> Run:
        """Look the run up, and write nothing. With no ``seed`` it keeps the run's own, or draws one.

        Raises:
            ValueError: If the run is another framework's or a later release's, if its record is damaged, or
                if its checkpoint would overwrite a file of the user's.
        """
        run = cls(store, run_id, framework, suffix, 1, secrets.randbits(31) if seed is None else seed)
        names = persist(partial(access.children, store, run._folder)) if store.saving_runs() else ()
        if all(map(LEASE_NAME.fullmatch, names)):
            return replace(run, is_empty=True)
        stored = run._read_record()
        persist(partial(written.check_free, store, run._folder, run.checkpoint_name))
        if stored is None:
            return run
        if stored["framework"] != framework:
            raise ValueError(
                f"run_id {run_id!r} belongs to a {stored['framework']} estimator, and this is a "
                f"{framework} one. Choose another run_id."
            )
        seed = stored["seed"] if seed is None else seed
        run = replace(run, seed=seed, attempt=stored["attempt"], found=stored)
        run = replace(run, **{name: stored[name] for name in _ADDED_IN_VERSION_3})
        if stored["finished"]:
            run = replace(run, keeps_stored_order=False)
            return replace(run, fit_number=stored["fit_number"] + 1, first_attempt=run.attempt + 1)
        run = replace(run, fit_number=stored["fit_number"], first_attempt=stored["first_attempt"])
        if run.has_old_record:
            run = replace(run, keeps_stored_order=run.has_checkpoint())
        return replace(run, dataset=stored["dataset"], is_interrupted=True) if run.has_progress() else run

    def next_attempt(self) -> Run:
        """Shut out the workers of earlier attempts, and then choose the checkpoint to resume from.

        Raises:
            SupersededError: If a later attempt has already begun.
            ValueError: If the last checkpoint of the run's previous fit is damaged, and so is its copy.
        """
        run = replace(self, attempt=self.attempt + 1, resumes=None, is_empty=False)
        if not self.store.saving_runs():
            return run
        result = self._result_of_earlier_fit() if self.first_attempt > 1 else None
        self.write(RECORD, run._record(finished=False))
        if self.is_empty:
            return run
        for folder in (self._folder, self._numbered.folder):
            persist(partial(files.delete_drafts, *access.locate(self.store, folder)))
        if result is not None:
            return replace(run, resumes=result)
        numbered = self._numbered.newest_first()
        if (checkpoint := self._numbered.first_whole(numbered)) is not None:
            return replace(run, resumes=checkpoint)
        is_usable = self._plain_checkpoint(is_checked=bool(numbered)) is not None
        return replace(run, resumes=self.checkpoint_name) if is_usable else run

    def _result_of_earlier_fit(self) -> Checkpoint | str | None:
        """The last checkpoint of a finished fit, or its plain copy. None once this fit has one of its own.

        An earlier checkpoint would not do, because no fit would train the steps after it again.
        """
        newest = self._numbered.newest_first()[:1]
        if not newest or newest[0].attempt >= self.first_attempt:
            return None
        if self._numbered.read(newest[0]) is not None:
            return newest[0]
        if self._plain_checkpoint(is_checked=True) is None:
            raise ValueError(
                f"The last checkpoint of run {self.run_id!r}, {urls.redact(self._numbered.path(newest[0]))}, "
                "is damaged, and so is its copy. Restore it, or delete it to go on from an earlier epoch, "
                "or choose another run_id."
            )
        return self.checkpoint_name

    @property
    def has_old_record(self) -> bool:
        """Whether the record that was found has format version 1 or 2."""
        return self.found is not None and self.found["format_version"] < 3

    def latest_checkpoint(self) -> bytes | None:
        """The checkpoint that the next attempt would start from. Nothing is written or removed."""
        if self.found is None:
            return None
        numbered = self._numbered.newest_first()
        whole = next(filter(None, map(self._numbered.read, numbered)), None)
        return whole or self._plain_checkpoint(is_checked=bool(numbered))

    def _plain_checkpoint(self, *, is_checked: bool) -> bytes | None:
        """The copy where users look for it, which is all that a run of format version 1 has."""
        plain = self.read(self.checkpoint_name)
        return plain if plain is not None and (not is_checked or _is_whole_archive(plain)) else None

    def has_checkpoint(self) -> bool:
        """Whether any fit of the run has left one."""
        return bool(self._numbered.newest_first()) or self.store.exists(self.path(self.checkpoint_name))

    def has_progress(self) -> bool:
        """Whether this fit, and not only an earlier one, has left a checkpoint."""
        return any(each.attempt >= self.first_attempt for each in self._numbered.newest_first())

    def finish(self) -> None:
        """Record that the fit has finished."""
        # An earlier attempt may have died between writing the last checkpoint and making its plain copy.
        newest = self._numbered.newest_first()[:1] if self.attempt > 1 and self.store.saving_runs() else []
        if newest and newest[0].attempt < self.attempt and (data := self._numbered.read(newest[0])):
            self.write(self.checkpoint_name, data)
        self.write(RECORD, self._record(finished=True))

    def withdraw(self) -> None:
        """After a failure with no checkpoint, such as a refused network, leave the run as it was found."""
        if self.found is None:
            return
        with suppress(OSError, SupersededError):  # It must not hide the fit's own error.
            if all(each.attempt <= self.found["attempt"] for each in self._numbered.newest_first()):
                # The record keeps its version, but only version 2 and later have attempts.
                version = max(self.found["format_version"], 2)
                record = self.found | {"format_version": version, "attempt": self.attempt}
                self.write(RECORD, json.dumps(record).encode())

    @property
    def checkpoint_name(self) -> str:
        name = self.store.get_checkpoint_filename()
        return name if name.endswith(self.suffix) else name + self.suffix

    def read_checkpoint(self) -> bytes | None:
        """The checkpoint that this attempt resumes, if any. Raises ``OSError`` if it has since changed."""
        if self.resumes is None:
            return None
        data = self.read(self.resumes) if isinstance(self.resumes, str) else self._numbered.read(self.resumes)
        if data is None:
            raise OSError(f"The checkpoint of run {self.run_id!r} changed after the driver had checked it.")
        return data

    def write_checkpoint(self, data: bytes, *, ends_epoch: bool) -> None:
        """Add a numbered checkpoint. That of an epoch's end is also copied to where users look for it.

        Raises:
            SupersededError: If a later attempt has begun.
            OSError: If the store keeps failing. Under ``uploads.in_background`` a later call raises these.
        """
        self._submit(partial(self._add_checkpoint, data, ends_epoch), len(data))

    def _add_checkpoint(self, data: bytes, ends_epoch: bool) -> None:
        progress.beat()
        try:
            self._check_latest()
            self._numbered.add(data, self.attempt, self.keep)
            progress.beat()
            if ends_epoch:
                self.write(self.checkpoint_name, data)
        except OSError as error:
            error_text = f"{type(error).__name__}: {error}"
            raise OSError(
                f"Cannot write a checkpoint to {urls.redact(self._numbered.folder)} ({error_text}). The "
                f"earlier ones are whole: mend the store, and fit again with run_id={self.run_id!r}."
            ) from error
        progress.beat()

    def path(self, name: str) -> str:
        return urls.join(self._folder, name)

    def read(self, name: str) -> bytes | None:
        """A file of the run, or None if it is absent or the store keeps no runs."""
        uploads.finish()
        try:
            # Not exists(), which takes a failing store for a missing file.
            return persist(lambda: self.store.read(self.path(name))) if self.store.saving_runs() else None
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        """Replace a file of the run, whole or not at all, if the store keeps runs."""

        def write() -> None:
            if name not in self._claimed:
                persist(partial(written.claim, self.store, self._folder, name))
                self._claimed.add(name)
            fs, path = access.locate(self.store, self.path(name))
            persist(partial(files.write_bytes, fs, path, data, guard=self._check_latest))

        self._submit(write, len(data))

    def delete(self, name: str) -> None:
        """Remove a file that the run wrote."""

        def delete() -> None:
            self._check_latest()
            self._claimed.discard(name)
            persist(partial(written.delete, self.store, self._folder, name))

        self._submit(delete)

    @contextmanager
    def local_folder(self) -> Iterator[tuple[Path, Callable[[], None]]]:
        """A temporary folder, and a function that copies what is in it into the run."""
        copy = self.store.sync_fn(self.run_id)
        with self.store.get_local_output_dir_fn(self.run_id)() as folder, uploads.finishing():
            yield Path(folder), partial(self._submit, partial(persist, partial(copy, folder)))

    def _submit(self, write: Callable[[], None], size: int = 0) -> None:
        if self.store.saving_runs():
            uploads.submit(write, size)

    @property
    def _folder(self) -> str:
        return self.store.get_run_path(self.run_id)

    @property
    def _numbered(self) -> CheckpointFolder:
        return CheckpointFolder(self.store, self.path(FOLDER))

    def _record(self, *, finished: bool) -> bytes:
        names = ("framework", "fit_number", "seed", *_ADDED_IN_VERSION_2, *_ADDED_IN_VERSION_3)
        record = {"format_version": FORMAT_VERSION, "finished": finished}
        return json.dumps(record | {name: getattr(self, name) for name in names}).encode()

    def _read_record(self) -> dict[str, Any] | None:
        if (data := self.read(RECORD)) is None:
            return None
        try:
            stored: dict[str, Any] = dict(json.loads(data))
        except (ValueError, TypeError):
            raise ValueError(
                f"{urls.redact(self.path(RECORD))} is damaged. Restore it, or choose another run_id."
            ) from None
        check_version(f"Run {self.run_id!r}", stored.get("format_version"), FORMAT_VERSION)
        return _ADDED_IN_VERSION_2 | _ADDED_IN_VERSION_3 | stored

    def _check_latest(self) -> None:
        if (stored := self._read_record()) is not None and stored["attempt"] > self.attempt:
            raise SupersededError(
                f"Run {self.run_id!r} has been taken over by attempt {stored['attempt']}, so attempt "
                f"{self.attempt} may write no more."
            )


def _is_whole_archive(data: bytes) -> bool:
    """Every framework's checkpoint is a zip file, whose members have checksums of their own."""
    try:
        return zipfile.ZipFile(io.BytesIO(data)).testzip() is None
    except zipfile.BadZipFile:
        return False
