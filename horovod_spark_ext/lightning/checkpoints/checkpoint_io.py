"""Writes a Lightning fit's checkpoints to its run: the run's own, and the files that a ModelCheckpoint keeps.

The run's own hold plain data, and may be folders. A ModelCheckpoint's are always Lightning's ordinary files.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
import pickle
import shutil
import tempfile
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from fsspec.implementations.local import LocalFileSystem

from data_loaders.storage import files, urls
from horovod_spark_ext.lightning.packages import CheckpointIOBase
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runs.plain_data import map_leaves
from horovod_spark_ext.runtime import pickling, progress
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.stores import access
from horovod_spark_ext.torch.checkpoints import resume, row_pieces, stored_tensors
from horovod_spark_ext.torch.checkpoints.state_store import StateStore
from horovod_spark_ext.torch.checkpoints.torch_files import read_plain
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.fit_state import STATE_KEY
from horovod_spark_ext.training.torch_worker import Worker

# These tell at which point of the loop a checkpoint was taken, between the same two steps.
_LOOP_KEYS = ("epoch", "loops")
# A smaller file is not worth sharing, since writing to one of two linked files changes both.
_LEAST_SHARED_BYTES = 1 << 20


class RunCheckpointIO(CheckpointIOBase):
    """Mirrors every checkpoint below the local folder ``root`` to the run.

    ModelCheckpoint opens its folder with no storage options, so it cannot be given the store's URL.

    Attributes:
        states: The run's own checkpoints.
        own_path: The path that stands for those in the Trainer's calls.
        optional: The keys of a checkpoint that a resumed fit does without, and that so may hold any object.
        is_sharded: Whether checkpoints hold DTensors, so that all ranks take part in writing a file.
    """

    def __init__(self, worker: Worker, root: Path) -> None:
        self._run, self._collectives = worker.job.run, worker.collectives
        self.root, self.own_path = root, str(root / self._run.checkpoint_name)
        self.optional: set[str] = set()
        self.states = StateStore(self._run, self._collectives, optional=self.optional, pickles_copy=True)
        self.is_sharded = False
        # The run's checkpoint may name these files as its best, so they stay until a later one is complete.
        self._outdated: set[str] = set()
        self._due: set[str] = set()
        self._unlinked: set[str] = set()  # The files that were saved since links were last looked for.
        self._written: list[str] = []  # The paths that this worker has saved to, in order.
        self._savers: Sequence[Any] = ()
        self._savers_choose = worker.job.early_stopping is None  # The estimator's own monitor comes first.
        self._copied: str | None = None  # The name of the run's copy of the best weights, if they need one.
        self._last_file: tuple[str, Any] | None = None  # Its name in the run, and its `_summary`.
        self._same_as: str | None = None  # A file that holds what the run's last checkpoint does.

    def set_savers(self, savers: Sequence[Any]) -> None:
        """Register the checkpoint callbacks. Call it after Lightning has restored their state."""
        self._savers = savers
        if (path := self.best_path()) is None or self._collectives.rank != 0:
            return
        name = self._name_of_copy(path)
        self._copied = name if self._has(name) else None
        if self._run.resumes_old_format:
            # Later attempts will not unpickle the files that an earlier release wrote.
            with suppress(FileNotFoundError):
                copy = self.states.encode({"state_dict": self._read_best(path, is_trusted=True)})
                self._run.write(name, resume.to_bytes(copy))
                self._copied = name

    @spending("checkpoints")
    def save_own(
        self, checkpoint: dict[str, Any], own: Any, frozen: Collection[str], replicated: Collection[str]
    ) -> None:
        """Add a checkpoint to the run. All ranks must call it. ``frozen`` has keys of the ``state_dict``."""
        is_writer = self._collectives.rank == 0
        if is_writer:
            self._copy_links()
        ends_epoch, paths = not checkpoint[STATE_KEY]["step"], {("state_dict", key) for key in frozen}
        self.states.save(checkpoint, own, ends_epoch=ends_epoch, frozen=paths, replicated=replicated)
        self._same_as = None
        if (last := self._last_file) is not None and self.states.is_folder:
            is_same = _is_equal(last[1], _summary(checkpoint))
            self._same_as = last[0] if all(self._collectives.allgather_object(is_same)) else None
        self._last_file = None
        if is_writer:
            self._delete(self._due if self.states.is_folder else self._due | self._outdated)
            self._due, self._outdated = self._outdated, set()

    @spending("checkpoints")
    def finish(self) -> None:
        """Complete the run's last checkpoint, and write its plain copy. All ranks must call it."""
        is_kept = self._same_as not in self._outdated | self._due
        self.states.finish(same_as=self._same_as if is_kept else None)
        self._delete(self._due)

    def _delete(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            self._run.delete(name)
            self._keep(name)

    def _keep(self, name: str) -> None:
        self._outdated.discard(name)
        self._due.discard(name)

    @spending("checkpoints")
    def save_file(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any, *, is_last: bool
    ) -> None:
        """Save a user's checkpoint. All ranks must call it. ``is_last`` says that no step will follow."""
        if self._collectives.rank == 0 or self.is_sharded:
            self.save_checkpoint(checkpoint, path, storage_options)
        name = self._name_in_run(path)
        if name is not None and is_last and STATE_KEY in checkpoint:
            self._last_file = name, _summary(checkpoint)
        elif name is not None and self._last_file is not None and self._last_file[0] == name:
            self._last_file = None
        self._same_as = None if name == self._same_as else self._same_as

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        path, name, is_writer = str(path), self._name_in_run(path), self._collectives.rank == 0
        self._write(checkpoint, path, storage_options)
        if is_writer and name is not None:
            self._mirror(path, name, self._earlier_twin(path))
            self._unlinked.add(name)
        self._written = [each for each in self._written if each != path] + [path]
        if path != self.best_path() or not self._run.store.saving_runs():
            return
        if self._copied is not None:
            self._outdated.add(self._copied)
        self._copied = None
        # A file outside the run may be lost with the worker, and no resumed fit loads one that can run code.
        needs_copy = is_writer and (name is None or not _is_plain(path))
        if self._collectives.broadcast_object(needs_copy) if self.is_sharded else needs_copy:
            copy = self.root / self._name_of_copy(path)
            self._write(self.states.encode({"state_dict": checkpoint["state_dict"]}), str(copy))
            if is_writer:
                self._copied = copy.name
                self._mirror(copy, copy.name)
                copy.unlink()

    def _write(self, checkpoint: Mapping[str, Any], path: str, storage_options: Any = None) -> None:
        """Have rank 0 write one file. Of a sharded state it holds one piece at a time."""
        shards: list[Any] = []
        map_leaves(checkpoint, lambda _, each: shards.append(each) if is_sharded(each) else None)
        if self._collectives.rank != 0 and self.is_sharded:
            while (number := self._collectives.broadcast_object(None)) is not None:
                for _ in row_pieces.gathered(shards[number], self._collectives):
                    progress.beat()
            return
        numbers = {id(each): number for number, each in enumerate(shards)}

        def gather(tensor: Any) -> Any:
            progress.beat()
            if not is_sharded(tensor):
                return [tensor]
            if id(tensor) not in numbers:
                raise ValueError(
                    "The checkpoint has a sharded tensor inside an object, where it cannot be gathered. Let "
                    "state_dict and on_save_checkpoint give tensors in plain dicts, lists and tuples."
                )
            self._collectives.broadcast_object(numbers[id(tensor)])
            return row_pieces.gathered(tensor, self._collectives)

        def write(file: IO[bytes]) -> None:
            if self.is_sharded:
                stored_tensors.save_streaming(checkpoint, gather, file)
                self._collectives.broadcast_object(None)
            else:
                # Hyperparameters may hold classes of the user's script, which plain pickle cannot name here.
                torch.save(checkpoint, file, pickle_module=pickling)

        fs, target = files.url_to_fs(path, storage_options)
        if urls.is_local(path):
            files.write_stream(fs, target, write)
            return
        with tempfile.NamedTemporaryFile() as file:
            write(file)
            file.flush()
            files.upload(fs, file.name, target)

    def _mirror(self, path: str | Path, name: str, same_as: str | None = None) -> None:
        """Copy a local file to the run. It may be replaced or removed while the upload waits."""
        source = open(path, "rb")  # noqa: SIM115

        def copy(sink: IO[bytes]) -> None:
            source.seek(0)
            shutil.copyfileobj(source, sink)

        weakref.finalize(copy, source.close)
        self._keep(name)
        is_large = os.path.getsize(path) >= _LEAST_SHARED_BYTES
        self._run.write_stream(name, copy, same_as=same_as if is_large else None)

    def _earlier_twin(self, path: str) -> str | None:
        """Name the file that was saved just before, if it has the same bytes, as with ``save_last``."""
        for earlier in self._written[-1:]:
            if earlier != path and os.path.isfile(earlier) and filecmp.cmp(earlier, path, shallow=False):
                return self._name_in_run(earlier)
        return None

    def _copy_links(self) -> None:
        """Mirror the links of ``save_last="link"``, which ModelCheckpoint makes without this plugin."""
        for link in (Path(getattr(each, "last_model_path", None) or "") for each in self._savers):
            name, target = self._name_in_run(link), self._name_in_run(link.resolve())
            if name is not None and link.is_symlink() and link.exists() and target in self._unlinked:
                self._mirror(link, name, target)
        self._unlinked.clear()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        """Load a file that the user's code asks for. It may run code, as with Lightning's own plugin."""
        name = self._name_in_run(path)
        data = self._run.read(name) if name is not None and not os.path.exists(path) else None
        if data is None:
            data = files.read(*files.url_to_fs(str(path)))
        return resume.from_bytes(data)

    def remove_checkpoint(self, path: Any) -> None:
        files.delete(*files.url_to_fs(str(path)))
        if (name := self._name_in_run(path)) is not None:
            self._outdated.add(name)

    def best_path(self) -> str | None:
        """Return the best file of the first ModelCheckpoint that has a ``monitor`` and has saved one."""
        if not self._savers_choose:
            return None
        paths = (
            getattr(each, "best_model_path", "") for each in self._savers if getattr(each, "monitor", None)
        )
        return next((str(path) for path in paths if path), None)

    def best_weights(self) -> Any:
        """Return the ``state_dict`` in ``best_path()``, for ``states`` to load. Its tensors are mapped."""
        path = self.best_path() or ""
        try:
            return self._read_best(path, is_trusted=False)
        except FileNotFoundError:
            cause = "is gone"
        except pickle.UnpicklingError:
            cause = "holds objects that could run code, and the run has no copy of its weights"
        raise FileNotFoundError(
            f"The best checkpoint, {urls.redact(path)}, {cause}, and the model must have its weights. "
            "Put the file back, or fit again without the ModelCheckpoint's monitor for the last weights."
        )

    def _read_best(self, path: str, *, is_trusted: bool) -> Any:
        """Only a file that this worker wrote is trusted anyway, and none that came by way of the store."""
        name, is_own = self._name_in_run(path), path in self._written
        stored = None if is_own and name else self._copied or (name if self._has(name) else None)
        place = (
            files.url_to_fs(path)
            if stored is None
            else access.locate(self._run.store, self._run.path(stored))
        )
        uploads.finish()
        with _local_file(*place) as file:
            if is_trusted or (is_own and stored is None):
                return torch.load(file.name, "cpu", weights_only=False, mmap=True)["state_dict"]
            return read_plain(file, mmap=True)["state_dict"]

    def _has(self, name: str | None) -> bool:
        store = self._run.store
        if name is None or not store.saving_runs():
            return False
        return progress.persist(partial(files.is_file, *access.locate(store, self._run.path(name))))

    def _name_in_run(self, path: Any) -> str | None:
        return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else None

    def _name_of_copy(self, path: str) -> str:
        return f"best-weights-{hashlib.sha256((self._name_in_run(path) or path).encode()).hexdigest()[:16]}"


@contextmanager
def _local_file(fs: Any, path: str) -> Iterator[IO[bytes]]:
    """Open a file, or a copy of it, by a local name, so that it can be mapped."""
    if isinstance(fs, LocalFileSystem):
        with open(path, "rb") as file:
            yield file
        return
    with tempfile.NamedTemporaryFile() as copy:

        def fetch() -> None:
            copy.seek(0)
            copy.truncate()
            for block in files.read_blocks(fs, path):
                copy.write(block)
                progress.beat()
            copy.flush()

        progress.persist(fetch)
        yield copy


def _is_plain(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            read_plain(file, mmap=True)
    except pickle.UnpicklingError:
        return False
    return True


def _summary(checkpoint: Mapping[str, Any]) -> Any:
    """Copy what a checkpoint says of the training, with hashes in place of this rank's tensors."""

    def hashed(_: Any, value: Any) -> Any:
        is_dense = stored_tensors.is_dense(value)
        return stored_tensors.digest_of(stored_tensors.own_boxes(value)) if is_dense else value

    return map_leaves({key: each for key, each in checkpoint.items() if key not in _LOOP_KEYS}, hashed)


def _is_equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):  # An array or a sparse tensor has no single answer.
        return False
