"""Writes a Lightning fit's checkpoints to its run: the run's own, and those that a ModelCheckpoint keeps."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_loaders.storage import urls
from data_loaders.storage.files import create, delete, read, url_to_fs
from horovod_spark_ext.lightning.packages import CheckpointIOBase
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch import resume
from horovod_spark_ext.training.fit_state import STATE_KEY


class RunCheckpointIO(CheckpointIOBase):
    """Mirrors every checkpoint below the local folder ``root`` to the run.

    ModelCheckpoint opens its folder with no storage options, so it cannot be given the store's URL.
    """

    def __init__(self, run: Run, root: Path) -> None:
        self._run, self.root, self.own_path = run, root, str(root / run.checkpoint_name)
        # The run's checkpoint may name these files as its best, so they are deleted only after the next one.
        self._outdated: set[str] = set()
        self._unlinked: set[str] = set()  # The files that were saved since links were last looked for.
        self.resumed: dict[str, Any] = {}  # The run's checkpoint, until Lightning has loaded it.
        self._savers: Sequence[Any] = ()
        self._copied: str | None = None  # The run's copy of the best weights, if their file is outside it.

    def set_savers(self, savers: Sequence[Any]) -> None:
        """Register the checkpoint callbacks. Call it after Lightning has restored their state."""
        self._savers = savers
        if (path := self._best_path()) is not None and self._name_in_run(path) is None:
            self._copied = _name_of_copy(path)

    @spending("checkpoints")
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        data = resume.to_bytes(checkpoint)
        if str(path) == self.own_path:
            self._copy_links()
            self._run.write_checkpoint(data, ends_epoch=not checkpoint[STATE_KEY]["step"])
            while self._outdated:
                self._run.delete(self._outdated.pop())
            return
        with create(*url_to_fs(str(path), storage_options)) as file:
            file.write(data)
        if (name := self._name_in_run(path)) is not None:
            self._outdated.discard(name)
            self._run.write(name, data)
            self._unlinked.add(name)
        elif str(path) == self._best_path():
            # The file's disk may be lost with the worker, so the run keeps a copy of the best weights.
            earlier, self._copied = self._copied, _name_of_copy(str(path))
            self._outdated = (self._outdated | {earlier} if earlier else self._outdated) - {self._copied}
            self._run.write(self._copied, resume.to_bytes({"state_dict": checkpoint["state_dict"]}))

    def _copy_links(self) -> None:
        """Mirror the links of ``save_last="link"``, which ModelCheckpoint makes without this plugin."""
        for link in (Path(getattr(each, "last_model_path", None) or "") for each in self._savers):
            name, target = self._name_in_run(link), self._name_in_run(link.resolve())
            if name is not None and link.is_symlink() and link.exists() and target in self._unlinked:
                self._run.write(name, link.read_bytes(), same_as=target)
        self._unlinked.clear()

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: Any = None) -> Any:
        if str(path) == self.own_path and self.resumed:
            checkpoint, self.resumed = self.resumed, {}
            return checkpoint
        name = self._name_in_run(path)
        data = self._run.read(name) if name is not None and not os.path.exists(path) else None
        if data is None:
            data = read(*url_to_fs(str(path)))
        return resume.from_bytes(data)

    def remove_checkpoint(self, path: Any) -> None:
        delete(*url_to_fs(str(path)))
        if (name := self._name_in_run(path)) is not None:
            self._outdated.add(name)

    def best_weights(self) -> Any:
        """Load the best weights of the first ModelCheckpoint that has a ``monitor``."""
        if (path := self._best_path()) is None:
            return None
        copy = None if self._copied is None else self._run.read(self._copied)
        try:
            return (resume.from_bytes(copy) if copy else self.load_checkpoint(path))["state_dict"]
        except FileNotFoundError:
            raise FileNotFoundError(
                f"The best checkpoint, {urls.redact(path)}, is gone, and the model must have its weights. "
                "Put the file back, or fit again without the ModelCheckpoint's monitor for the last weights."
            ) from None

    def _best_path(self) -> str | None:
        paths = (
            getattr(each, "best_model_path", "") for each in self._savers if getattr(each, "monitor", None)
        )
        return next((str(path) for path in paths if path), None)

    def _name_in_run(self, path: Any) -> str | None:
        return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else None


def _name_of_copy(path: str) -> str:
    return f"best-weights-{hashlib.sha256(path.encode()).hexdigest()[:16]}"
