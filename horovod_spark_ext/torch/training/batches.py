"""Turns a loader's items into the batches of a user's loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from data_loaders.tensors import to_tensor
from horovod_spark_ext.torch.objective import by_name
from horovod_spark_ext.training.classes import weight_parameter
from horovod_spark_ext.training.shapes import row_shape, shape_of
from horovod_spark_ext.training.torch_worker import Worker, to_device


class Batches:
    """Gives every column of an item as a tensor on the device, in the shape that the estimator names."""

    def __init__(self, worker: Worker) -> None:
        self._job, self._device = worker.job, worker.device
        job = worker.job
        self._shapes = {
            name: (parameter, shape)
            for parameter, names, shapes in (
                ("input_shapes", job.feature_cols, job.input_shapes),
                ("label_shapes", job.label_cols, job.label_shapes),
            )
            for name, shape in zip(names, shapes or (), strict=False)
            if shape is not None
        }
        self._unread = job.sample_weight_col

    def of(self, item: Any) -> tuple[dict[str, Any], int]:
        """Return the batch and the number of its rows."""
        batch = {name: to_tensor(name, each) for name, each in by_name(item, self._job.label_cols).items()}
        for name, (parameter, shape) in self._shapes.items():
            if torch.is_tensor(column := batch.get(name)):
                size = self._job.reader_options.batch_size
                batch[name] = column.reshape(-1, *row_shape(parameter, name, shape_of(column), shape, size))
        known = (batch[name] for name in (*self._job.label_cols, *self._job.feature_cols) if name in batch)
        rows = len(next(known, next(iter(batch.values()))))
        batch = to_device(batch, self._device)
        return batch if self._unread is None else _Watched(batch), rows

    def check_weights_read(self, batch: Mapping[str, Any]) -> None:
        """Raise unless the loop has looked at the sample weights of its first training batch."""
        if isinstance(batch, _Watched) and self._unread is not None:
            if not batch.is_whole_read and self._unread not in batch.read:
                raise ValueError(
                    f"{weight_parameter(self._unread)} would not weight the training, since train_fn never "
                    f"reads batch[{self._unread!r}]. Multiply each row's loss by it, or leave it out."
                )
            self._unread = None


class _Watched(dict[str, Any]):
    """A batch that notes which columns are read."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        super().__init__(columns)
        self.read: set[str] = set()
        self.is_whole_read = False

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Any:
        # With this method replaced, `**batch` and `dict(batch)` go through `__getitem__`.
        return super().__iter__()

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "pop", "items", "values", "copy"):
            self.is_whole_read = True
        return super().__getattribute__(name)
