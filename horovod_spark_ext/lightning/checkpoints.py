"""Writes Lightning's checkpoints to the store: the run's own, and those that a ModelCheckpoint keeps."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec

from data_loaders.storage import urls
from horovod_spark_ext.lightning.packages import CheckpointIOBase
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.resume import from_bytes, to_bytes
from horovod_spark_ext.training.fit_state import STATE_KEY

KEPT_FOLDER = "checkpoints"


class RunCheckpointIO(CheckpointIOBase):
    """Mirrors every checkpoint below the local folder ``root`` to the run.

    ModelCheckpoint opens its folder with no storage options, so it cannot be given the store's URL.
    """

    def __init__(self, run: Run, root: Path) -> None:
        self._run, self.root = run, root
        # The run's checkpoint may name these files as its best, so they are deleted only after the next one.
        self._outdated: set[str] = set()
        self.resumed: dict[str, Any] | None = None
        self._savers: Sequence[Any] = ()
        self._copied: str | None = None  # The run's copy of the best weights, if their file is outside it.

    def set_savers(self, savers: Sequence[Any]) -> None:
        """Register the checkpoint callbacks. Call it after Lightning has restored their state."""
        self._savers = savers
        if (path := self._best_path()) is not None and self._name_in_run(path) is None:
            self._copied = _name_of_copy(path)

    @property
    def own_path(self) -> str:
        return str(self.root / self._run.checkpoint_name)

    @spending("checkpoints")
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        data = to_bytes(checkpoint)
        if str(path) == self.own_path:
            self._run.write_checkpoint(data, ends_epoch=not checkpoint[STATE_KEY]["step"])
            while self._outdated:
                self._run.delete(self._outdated.pop())
            return
        fs, name = fsspec.core.url_to_fs(str(path), **(storage_options or {}))
        fs.makedirs(name.rpartition("/")[0] or ".", exist_ok=True)
        fs.pipe_file(name, data)
        if (name := self._name_in_run(path)) is not None:
            self._outdated.discard(name)
            self._run.write(name, data)
        elif str(path) == self._best_path():
            # The file's disk may be lost with the worker, so the run keeps a copy of the best weights.
            earlier, self._copied = self._copied, _name_of_copy(str(path))
            self._outdated = (self._outdated | {earlier} if earlier else self._outdated) - {self._copied}
            self._run.write(self._copied, to_bytes({"state_dict": checkpoint["state_dict"]}))

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: Any = None
    ) -> dict[str, Any]:
        if str(path) == self.own_path and self.resumed is not None:
            checkpoint, self.resumed = self.resumed, None
            return checkpoint
        name = self._name_in_run(path)
        data = self._run.read(name) if name is not None and not os.path.exists(path) else None
        if data is None:
            fs, name = fsspec.core.url_to_fs(str(path))
            data = fs.cat_file(name)
        return from_bytes(data)

    def remove_checkpoint(self, path: Any) -> None:
        fs, name = fsspec.core.url_to_fs(str(path))
        if fs.exists(name):
            fs.rm_file(name)  # rm would read the name as a glob.
        if (name := self._name_in_run(path)) is not None:
            self._outdated.add(name)

    def best_weights(self) -> dict[str, Any] | None:
        """Load the best weights of the first ModelCheckpoint that has a ``monitor``."""
        if (path := self._best_path()) is None:
            return None
        copy = None if self._copied is None else self._run.read(self._copied)
        try:
            weights: dict[str, Any] = (from_bytes(copy) if copy else self.load_checkpoint(path))["state_dict"]
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The best checkpoint, {urls.redact(path)}, is gone, and the model must have its weights. "
                "Put the file back, or fit again without the ModelCheckpoint's monitor for the last weights."
            ) from None
        return weights

    def _best_path(self) -> str | None:
        paths = (
            getattr(each, "best_model_path", "") for each in self._savers if getattr(each, "monitor", None)
        )
        return next((str(path) for path in paths if path), None)

    def _name_in_run(self, path: Any) -> str | None:
        return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else None


def _name_of_copy(path: str) -> str:
    return f"best-weights-{hashlib.sha256(path.encode()).hexdigest()[:16]}"


def keep_several_files(savers: Sequence[Any]) -> bool:
    """Tell whether these ModelCheckpoints keep more files in the run than the model's weights."""
    in_run = [each for each in savers if each.dirpath is None]
    counts = [2 if each.save_top_k == -1 else each.save_top_k + bool(each.save_last) for each in in_run]
    return bool(sum(counts) > 1)


def with_new_root(state: Any, old_root: str, new_root: str) -> Any:
    """Move the paths in a callback's state to a new folder, or ModelCheckpoint would forget its best."""
    if type(state) is dict:
        return {
            with_new_root(key, old_root, new_root): with_new_root(value, old_root, new_root)
            for key, value in state.items()
        }
    is_below = isinstance(state, str) and state.startswith(old_root + os.sep)
    return new_root + state.removeprefix(old_root) if is_below else state
