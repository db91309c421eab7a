"""Lightning's checkpoints in the Store: the run's own, and those that a ModelCheckpoint keeps."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec

from horovod_spark_ext.stores import urls
from horovod_spark_ext.torch_shared.worker import from_bytes, to_bytes
from horovod_spark_ext.training.course import STATE_KEY
from horovod_spark_ext.training.run import Run
from horovod_spark_ext.training.timing import spending

if TYPE_CHECKING:
    from pytorch_lightning.plugins.io import CheckpointIO as _CheckpointIO
else:
    _CheckpointIO = object

KEPT_FOLDER = "checkpoints"


class RunCheckpointIO(_CheckpointIO):
    """A file below ``root`` is also a file of the run.

    ModelCheckpoint opens its folder with no storage options, so it is given a local one.
    """

    def __init__(self, run: Run, root: Path) -> None:
        self._run, self.root = run, root
        # The run's checkpoint may name these as its best, so they go only once it has been replaced.
        self._outdated: set[str] = set()
        self.resumed: dict[str, Any] | None = None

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
            fs.rm(name)
        if (name := self._name_in_run(path)) is not None:
            self._outdated.add(name)

    def best_weights(self, callbacks: list[Any]) -> dict[str, Any] | None:
        """The weights that the first ModelCheckpoint with a ``monitor`` found best."""
        best = [each.best_model_path for each in callbacks if getattr(each, "monitor", None)]
        if not (path := next(filter(None, best), None)):
            return None
        try:
            weights: dict[str, Any] = self.load_checkpoint(path)["state_dict"]
        except FileNotFoundError:
            warnings.warn(
                f"The best checkpoint, {urls.redact(path)}, is gone, so the model has the last epoch's "
                "weights. A ModelCheckpoint with no dirpath keeps its files in the store.",
                stacklevel=1,
            )
            return None
        return weights

    def _name_in_run(self, path: Any) -> str | None:
        return Path(path).relative_to(self.root).as_posix() if Path(path).is_relative_to(self.root) else None


def moved(state: Any, old_root: str, new_root: str) -> Any:
    """A callback's state with its paths below the new folder. ModelCheckpoint forgets its best otherwise."""
    if type(state) is dict:
        return {
            moved(key, old_root, new_root): moved(value, old_root, new_root) for key, value in state.items()
        }
    is_below = isinstance(state, str) and state.startswith(old_root + os.sep)
    return new_root + state.removeprefix(old_root) if is_below else state
