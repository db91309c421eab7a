"""A run: the fits that share a ``run_id``, with their record and their checkpoints in the store."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from data_loaders.storage import files, urls
from data_loaders.user_warnings import warn
from horovod_spark_ext.runs import parts, uploads
from horovod_spark_ext.runs.parts import RECOVERY, Part
from horovod_spark_ext.runtime.progress import beat, persist
from horovod_spark_ext.stores import access, leases, written
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.stores.written import RECORD

# Version 5 added checkpoints that are folders, and PyTorch's hold nothing that runs code.
# Version 6 added `learnt.json`, which an earlier release would ignore.
# Version 7 added the order of a global batch, in which an earlier release could not go on.
FORMAT_VERSION = 7
_HISTORY, _MANIFEST = "history", ".json"
# A numbered checkpoint is one file in its framework's own format, or else the manifest of a folder. Its name
# has its attempt, number and checksum.
NUMBERED = re.compile(rf"{RECOVERY}/(\d+)-(\d+)-[0-9a-f]{{64}}(?:\{_MANIFEST})?")
HISTORY = re.compile(rf"{_HISTORY}/[0-9a-f]{{64}}")
# Each holds a block or two of a file, in the driver.
_CHECKING_THREADS = 2
_ADDED_IN_VERSION_2 = {"attempt": 0, "first_attempt": 0, "dataset": None}
# A record of an earlier version lacks these, and `Run`'s defaults stand in for them.
_ADDED_IN_VERSION_3 = ("version_2_workers", "signature", "row_samples", "keeps_stored_order")


class SupersededError(RuntimeError):
    """A later attempt, of this driver or another, has taken the run over."""


class Checkpoint(NamedTuple):
    """A numbered checkpoint. They sort by attempt first, so what a straggler writes is never the newest."""

    attempt: int
    number: int
    name: str  # Its path within the run.


class Manifest(NamedTuple):
    """What a checkpoint that is a folder consists of."""

    index_stem: str  # That of the part that says what the others hold.
    parts: list[Part]


def newest_first(names: Iterable[str]) -> list[Checkpoint]:
    """Return the numbered checkpoints among these paths within a run."""
    matches = filter(None, map(NUMBERED.fullmatch, names))
    return sorted((Checkpoint(int(match[1]), int(match[2]), match[0]) for match in matches), reverse=True)


def history_name(data: bytes) -> str:
    """Return the path within a run of the history's file that has this content."""
    return f"{_HISTORY}/{hashlib.sha256(data).hexdigest()}"


def read_record(store: Store, run_id: str) -> dict[str, Any] | None:
    """Return a run's record, or None. Raises ``ValueError`` if it is damaged or from a later release."""
    path = urls.join(store.get_run_path(run_id), RECORD)
    if (stored := access.read_record(store, path)) is None:
        return None
    if stored:
        check_version(f"Run {run_id!r}", stored.get("format_version"), FORMAT_VERSION)
    if not stored.keys() >= {"framework", "finished", "fit_number", "seed"}:
        raise ValueError(f"{urls.redact(path)} is damaged. Restore it, or choose another run_id.")
    return _ADDED_IN_VERSION_2 | stored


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
    # Whether an earlier release began the run. By default each rank then keeps its own order of rows.
    predates_global_batches: bool = False
    # Whether this fit reads the one order of a global batch. None until that is decided. An interrupted fit
    # keeps it, because its place in the pass means nothing in the other order.
    has_global_order: bool | None = None
    is_interrupted: bool = False  # Whether an earlier driver began this fit, and left a checkpoint of it.
    # Whether the rows are the last fit's, wherever they lie. None if the record has no sample to tell by.
    repeats_rows: bool | None = None
    # The last attempt of a release that wrote format version 4 or earlier, whose checkpoints may hold code.
    last_old_attempt: int | None = None
    keep: int = 3
    keeps_when_finished: bool = False  # Whether the user has asked for that many.
    resumes: str | None = None  # The checkpoint that the driver chose for all ranks to start from.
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
        if all(map(leases.LOCK_NAME.fullmatch, names)):
            return replace(run, is_empty=True)
        stored = persist(partial(read_record, store, run_id))
        persist(partial(written.check_free, store, run._folder, run.checkpoint_name))
        if stored is None:
            return run
        if stored["framework"] != framework:
            raise ValueError(
                f"run_id {run_id!r} belongs to a {stored['framework']} estimator, and this is a "
                f"{framework} one. Choose another run_id."
            )
        seed = stored["seed"] if seed is None else seed
        carried = ("attempt", "fit_number", *_ADDED_IN_VERSION_3)
        lasting = {name: stored[name] for name in carried if name in stored}
        lasting["predates_global_batches"] = stored.get("predates_global_batches", True)
        last_old = stored["attempt"] if stored["format_version"] < 5 else stored.get("last_old_attempt")
        run = replace(run, seed=seed, found=stored, last_old_attempt=last_old, **lasting)
        if stored["finished"]:
            return replace(
                run, fit_number=run.fit_number + 1, first_attempt=run.attempt + 1, keeps_stored_order=False
            )
        run = replace(run, first_attempt=stored["first_attempt"])
        if run.has_old_record:
            run = replace(run, keeps_stored_order=run.has_checkpoint())
        if not run.has_progress():
            return run
        is_global = stored.get("has_global_order", False)
        return replace(run, dataset=stored["dataset"], is_interrupted=True, has_global_order=is_global)

    def at_newest_checkpoint(self) -> Run:
        """Choose the newest whole checkpoint, if there is one, for reading. Nothing is written or removed."""
        numbered, verdicts = self._numbered(), dict[str, bool]()
        name = next((each.name for each in numbered if self._is_whole(each.name, verdicts)), None)
        if name is None and self._has_plain_checkpoint(is_checked=bool(numbered)):
            name = self.checkpoint_name
        return self._resuming(name, numbered)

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
        self._write_record(run.attempt, finished=False)
        if self.is_empty:
            return run
        for folder in (self._folder, self.path(RECOVERY), self.path(_HISTORY)):
            persist(partial(files.delete_drafts, *access.locate(self.store, folder)))
        names = self._recovery_names()
        numbered = newest_first(names)
        resumes = result or self._newest_whole(numbered)
        if not all(map(NUMBERED.fullmatch, names)):
            run.remove_abandoned()
        return run._resuming(resumes, numbered)  # noqa: SLF001

    def _resuming(self, name: str | None, numbered: Sequence[Checkpoint]) -> Run:
        # The plain copy is the newest checkpoint's. Once a new one is resumed, no old one is trusted again.
        source = newest_first([name or ""]) or numbered
        is_new = bool(source) and source[0].attempt > (self.last_old_attempt or 0)
        return replace(self, resumes=name, last_old_attempt=None if is_new else self.last_old_attempt)

    @property
    def resumes_old_format(self) -> bool:
        """Whether this attempt starts from a checkpoint of format version 4 or earlier."""
        return self.resumes is not None and self.last_old_attempt is not None

    def _newest_whole(self, numbered: Sequence[Checkpoint]) -> str | None:
        """Name the newest whole checkpoint. Torn ones are removed, so that they do not count as kept."""
        verdicts: dict[str, bool] = {}
        for _, _, name in numbered:
            if self._is_whole(name, verdicts):
                return name
            warn(
                f"The checkpoint {urls.redact(self.path(name))} is torn: a file is missing, or does not "
                "match its checksum. Training goes on from the one before it, or from the start if there is "
                "none."
            )
            persist(partial(access.delete, self.store, self.path(name)))
        return self.checkpoint_name if self._has_plain_checkpoint(is_checked=bool(numbered)) else None

    def _result_of_earlier_fit(self) -> str | None:
        """Name the last checkpoint of a finished fit, or its plain copy. None once this fit has its own.

        An earlier checkpoint would not do, because no fit would train the steps after it again.
        """
        numbered = self._numbered()
        if not numbered or numbered[0].attempt >= self.first_attempt:
            return None
        if self._is_whole(last := numbered[0].name, {}):
            return last
        if not self._has_plain_checkpoint(is_checked=True):
            raise ValueError(
                f"The last checkpoint of run {self.run_id!r}, {urls.redact(self.path(last))}, "
                "is damaged, and so is its copy. Restore it, or delete it to go on from an earlier epoch, "
                "or choose another run_id."
            )
        return self.checkpoint_name

    @property
    def has_old_record(self) -> bool:
        """Whether the record that was found has format version 1 or 2."""
        return self.found is not None and self.found["format_version"] < 3

    def latest_checkpoint(self) -> bytes | None:
        """The checkpoint that a run with an old record would go on from. Nothing is written or removed."""
        return None if self.found is None else self.at_newest_checkpoint().read_checkpoint()

    def _has_plain_checkpoint(self, *, is_checked: bool) -> bool:
        """Whether there is a copy where users look for it, which is all that format version 1 has."""
        url = self.path(self.checkpoint_name)
        if not persist(partial(files.is_file, *access.locate(self.store, url))):
            return False
        if not is_checked:
            return True
        with parts.open_copy(self.store, url, is_checked=False) as file:
            return _is_whole_archive(file)

    def has_checkpoint(self) -> bool:
        """Whether any fit of the run has left one."""
        return bool(self._numbered()) or self.store.exists(self.path(self.checkpoint_name))

    def has_progress(self) -> bool:
        """Whether this fit, and not only an earlier one, has left a checkpoint."""
        return any(each.attempt >= self.first_attempt for each in self._numbered())

    def finish(self) -> None:
        """Record that the fit has finished."""
        may_lack_copy = self.store.saving_runs() and (self.attempt > 1 or urls.is_local(self._folder))
        if may_lack_copy and (numbered := self._numbered()):
            self._copy_result(*numbered)
        self._write_record(self.attempt, finished=True)

    def _copy_result(self, last: Checkpoint, *earlier: Checkpoint) -> None:
        """Make the plain copy a file of its own, since no fit trains a finished fit's last steps again.

        Until now it may be a hard link. Or an attempt may have died between the checkpoint and its copy.
        """
        fs, path = access.locate(self.store, self.path(last.name))
        plain = access.locate(self.store, self.path(self.checkpoint_name))[1]
        if last.name.endswith(_MANIFEST):  # The workers have written its copy, as the fit's last act.
            is_new_copy = urls.is_local(self._folder) and os.path.exists(path := plain)
        else:
            is_new_copy = files.is_link_to(fs, path, plain)
            if not (is_new_copy or last.attempt < self.attempt) or not self._is_whole(last.name, {}):
                return
            self.write_stream(self.checkpoint_name, partial(parts.copy_to, self.store, self.path(last.name)))
        # The copy takes the room of the earlier checkpoints, which only an unfinished fit falls back on.
        if is_new_copy and not self.keeps_when_finished:
            with suppress(OSError), open(path, "rb") as file:
                os.fsync(file.fileno())
                for checkpoint in earlier:
                    access.delete(self.store, self.path(checkpoint.name))
                if last.name.endswith(_MANIFEST):
                    self.remove_abandoned()

    def withdraw(self) -> None:
        """After a failure with no checkpoint, such as a refused network, leave the run as it was found."""
        if self.found is None:
            return
        with suppress(OSError, SupersededError):  # It must not hide the fit's own error.
            if all(each.attempt <= self.found["attempt"] for each in self._numbered()):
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
        if (data := self._read_whole(self.resumes)) is None:
            raise OSError(f"The checkpoint of run {self.run_id!r} changed after the driver had checked it.")
        return data

    def open_checkpoint(self) -> IO[bytes]:
        """Open the single file that this attempt resumes. Raises ``OSError`` if it has since changed."""
        assert self.resumes is not None
        is_numbered = bool(NUMBERED.fullmatch(self.resumes))
        return parts.open_copy(self.store, self.path(self.resumes), is_checked=is_numbered)

    def resumed_manifest(self) -> Manifest | None:
        """The manifest of the checkpoint that this attempt resumes, if that is a folder."""
        if self.resumes is None or not (
            NUMBERED.fullmatch(self.resumes) and self.resumes.endswith(_MANIFEST)
        ):
            return None
        if (manifest := self._read_manifest(self.resumes)) is None:
            raise OSError(f"The checkpoint of run {self.run_id!r} changed after the driver had checked it.")
        return manifest

    @property
    def resumed_number(self) -> int:
        """The number of the checkpoint that this attempt resumes. It is 0 if that has none."""
        return next((each.number for each in newest_first([self.resumes or ""])), 0)

    def write_checkpoint(
        self, data: bytes, *, ends_epoch: bool, number: int | None = None, copy: bytes | None = None
    ) -> None:
        """Add a checkpoint that is one file. An epoch's last is also copied to where users look for it.

        Args:
            data: The file's content.
            ends_epoch: Whether it is an epoch's last.
            number: Its number. By default it follows the run's newest.
            copy: What users get, if that differs from ``data``.

        Raises:
            SupersededError: If a later attempt has begun.
            OSError: If the store keeps failing. Under ``uploads.in_background`` a later call raises these.
        """
        self._submit(partial(self._add_checkpoint, data, ends_epoch, number, copy), len(data))

    def _add_checkpoint(self, data: bytes, ends_epoch: bool, number: int | None, copy: bytes | None) -> None:
        with self._writing_checkpoint():
            name = self._add_numbered(data, number)
            beat()
            if ends_epoch:
                # A write to a hard link would damage the only checkpoint that the run keeps.
                may_share = copy is None and (self.keep > 1 or not urls.is_local(self._folder))
                self.write(self.checkpoint_name, copy or data, same_as=name if may_share else None)

    @contextmanager
    def _writing_checkpoint(self) -> Iterator[None]:
        beat()
        try:
            self._check_latest()
            yield
        except OSError as error:
            error_text = f"{type(error).__name__}: {error}"
            raise OSError(
                f"Cannot write a checkpoint to {urls.redact(self.path(RECOVERY))} ({error_text}). The "
                f"earlier ones are whole: mend the store, and fit again with run_id={self.run_id!r}."
            ) from error
        beat()

    def _add_numbered(self, data: bytes, number: int | None = None, suffix: str = "") -> str:
        """Write a checkpoint of this attempt, remove all but the newest ``keep``, and return its name."""
        earlier = [each for each in self._numbered() if each.attempt <= self.attempt]
        number = number or (earlier[0].number + 1 if earlier else 1)
        earlier = [each for each in earlier if each[:2] < (self.attempt, number)]
        name = f"{RECOVERY}/{self.attempt:04d}-{number:06d}-{hashlib.sha256(data).hexdigest()}{suffix}"
        persist(partial(access.write_bytes, self.store, self.path(name), data))
        for checkpoint in earlier[self.keep - 1 :]:
            with suppress(OSError):  # The next checkpoint tries again.
                access.delete(self.store, self.path(checkpoint.name))
        return name

    def write_parts(self, contents: Iterable[tuple[str, bytes]]) -> None:
        """Write parts of a checkpoint now, each given by its stem and its bytes. Raises as ``commit``."""
        with self._writing_checkpoint():
            for stem, data in contents:
                parts.write(self.store, self._folder, stem, data)
                del data  # Otherwise two parts are in memory while the next is read.

    def list_parts(self) -> list[Part]:
        """The parts of all the run's checkpoints, also of those that are not whole yet."""
        return list(parts.by_stem(parts.list_files(self.store, self._folder)).values())

    def commit(self, number: int, index: str, sizes: Mapping[str, int], *, is_due: bool = False) -> None:
        """Write a folder's manifest if all its parts have arrived and no other rank has written it.

        Every rank calls this after its own parts. So the last to finish commits, and none waits for another.

        Args:
            number: The checkpoint's.
            index: The stem of the part that says what the others hold.
            sizes: Those of all the parts that it needs, by stem.
            is_due: Whether every rank is known to have written its parts, so that a missing one is an error.

        Raises:
            SupersededError: If a later attempt has begun.
            OSError: If the store keeps failing. Under ``uploads.in_background`` a later call raises these.
        """

        def commit() -> None:
            listed = parts.list_files(self.store, self._folder)
            if any(each[:2] == (self.attempt, number) for each in newest_first(each.name for each in listed)):
                return
            found = parts.by_stem(listed)
            if missing := [stem for stem in sizes if stem not in found or found[stem].size != sizes[stem]]:
                if is_due:
                    raise OSError(f"{missing[0]} was written, and is not there")
                return
            needed = sorted(found[stem] for stem in sizes)
            manifest = {"format_version": FORMAT_VERSION, "index": index, "parts": dict(needed)}
            self._check_latest()
            self._add_numbered(json.dumps(manifest, indent=0).encode(), number, _MANIFEST)
            with suppress(OSError):  # The next checkpoint tries again.
                self._remove_unneeded(listed, (self.attempt, number))

        def persistently() -> None:
            with self._writing_checkpoint():
                persist(commit) if is_due else commit()  # A mount's listing may lag behind another host.

        self._submit(persistently)

    def _remove_unneeded(self, listed: Iterable[Part], newest: tuple[int, int]) -> None:
        """Remove the parts that no manifest names, up to those of the checkpoint that was just committed."""
        numbered = self._numbered()
        # A folder whose files change while it is listed can seem empty, and then nothing would seem needed.
        if any(each[:2] == newest for each in numbered):
            needed = self._needed_parts(numbered)
            matches = filter(None, (parts.PART.fullmatch(each.name) for each in listed))
            older = {each[0] for each in matches if (int(each["attempt"]), int(each["number"])) <= newest}
            self._check_latest()
            parts.remove(self.store, self._folder, older - needed)

    def remove_abandoned(self) -> None:
        """Remove all the parts that no manifest names, and their drafts. No worker may be writing."""
        with suppress(OSError):  # They only take room.
            needed = self._needed_parts(self._numbered())

            def is_abandoned(name: str) -> bool:
                return bool(parts.PART.fullmatch(path := f"{RECOVERY}/{name}")) and path not in needed

            self._check_latest()
            access.delete_own(self.store, self.path(RECOVERY), is_abandoned)

    def _needed_parts(self, numbered: Iterable[Checkpoint]) -> set[str]:
        manifests = (self._read_manifest(each.name) for each in numbered if each.name.endswith(_MANIFEST))
        return {part.name for manifest in manifests if manifest is not None for part in manifest.parts}

    def _read_manifest(self, name: str) -> Manifest | None:
        if (data := self._read_whole(name)) is None:
            return None
        stored = json.loads(data)
        check_version(f"The checkpoint of run {self.run_id!r}", stored.get("format_version"), FORMAT_VERSION)
        return Manifest(
            stored["index"], list(parts.by_stem(map(Part._make, stored["parts"].items())).values())
        )

    def _is_whole(self, name: str, verdicts: dict[str, bool]) -> bool:
        """Check every file of a numbered checkpoint. ``verdicts`` remembers those that several share."""
        if not name.endswith(_MANIFEST):
            return parts.is_whole(self.store, self.path(name))
        if (manifest := self._read_manifest(name)) is None:
            return False
        names = [part.name for part in manifest.parts if part.name not in verdicts]
        with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            checks = threads.map(partial(parts.is_whole, self.store), map(self.path, names))
            verdicts.update(zip(names, checks, strict=True))
        return all(verdicts[part.name] for part in manifest.parts)

    def write_history(self, data: bytes) -> None:
        """Add a file under its ``history_name``. It arrives before any later checkpoint."""
        write = partial(access.write_bytes, self.store, self.path(history_name(data)), data)
        self._submit(partial(persist, write), len(data))

    def read_history(self, name: str) -> bytes:
        """Read a file that a checkpoint names. Raises ``ValueError`` if it is missing or damaged."""
        if (data := self.read(name)) is None or history_name(data) != name:
            raise ValueError(
                f"The checkpoint of run {self.run_id!r} needs {urls.redact(self.path(name))} for the metrics "
                "of its earlier epochs, and that is missing or damaged. Restore it, or choose another run_id."
            )
        return data

    def _numbered(self) -> list[Checkpoint]:
        return newest_first(self._recovery_names())

    def _recovery_names(self) -> list[str]:
        names = persist(partial(access.children, self.store, self.path(RECOVERY)))
        return [f"{RECOVERY}/{name}" for name in names]

    def _read_whole(self, name: str) -> bytes | None:
        """Read a checkpoint. The result is None if it is gone, or does not match a checksum in its name."""
        data = self.read(name)
        is_torn = (
            data is not None and NUMBERED.fullmatch(name) and hashlib.sha256(data).hexdigest() not in name
        )
        return None if is_torn else data

    def path(self, name: str) -> str:
        return urls.join(self._folder, name)

    def read(self, name: str) -> bytes | None:
        """A file of the run, or None if it is absent or the store keeps no runs."""
        uploads.finish()
        read = partial(access.read, self.store, self.path(name))
        return persist(read) if self.store.saving_runs() else None

    def write(self, name: str, data: bytes, *, same_as: str | None = None) -> None:
        """Replace a file of the run, whole or not at all, if the store keeps runs.

        ``same_as`` names a file of the run that was just given the same bytes, for the store to link or copy.
        """

        def write() -> None:
            self._claim(name)
            fs, path = access.locate(self.store, self.path(name))
            source = same_as and access.locate(self.store, self.path(same_as))[1]
            persist(partial(files.write_bytes, fs, path, data, guard=self._check_latest, same_as=source))

        self._submit(write, len(data))

    def write_stream(
        self, name: str, write: Callable[[IO[bytes]], object], *, same_as: str | None = None
    ) -> None:
        """As ``write``, for a large file that ``write`` makes piece by piece. It may be called again."""

        def stream() -> None:
            self._claim(name)
            fs, path = access.locate(self.store, self.path(name))
            source = same_as and access.locate(self.store, self.path(same_as))[1]
            persist(partial(files.write_stream, fs, path, write, self._check_latest, source))

        self._submit(stream)

    def _claim(self, name: str) -> None:
        if name not in self._claimed:
            persist(partial(written.claim, self.store, self._folder, name))
            self._claimed.add(name)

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

    def _write_record(self, attempt: int, *, finished: bool) -> None:
        names = ("framework", "fit_number", "seed", *_ADDED_IN_VERSION_2, *_ADDED_IN_VERSION_3)
        record: dict[str, Any] = {"format_version": FORMAT_VERSION, "finished": finished}
        record |= {name: getattr(self, name) for name in names}
        record |= {name: getattr(self, name) for name in ("predates_global_batches", "has_global_order")}
        record |= {"attempt": attempt, "last_old_attempt": self.last_old_attempt}
        self.write(RECORD, json.dumps(record).encode())

    def _check_latest(self) -> None:
        stored = persist(partial(read_record, self.store, self.run_id))
        if stored is not None and stored["attempt"] > self.attempt:
            raise SupersededError(
                f"Run {self.run_id!r} has been taken over by attempt {stored['attempt']}, so attempt "
                f"{self.attempt} may write no more."
            )


def _is_whole_archive(file: IO[bytes]) -> bool:
    """Every framework's checkpoint is a zip file, whose members have checksums of their own."""
    try:
        return zipfile.ZipFile(file).testzip() is None
    except zipfile.BadZipFile:
        return False
