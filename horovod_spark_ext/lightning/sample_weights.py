"""Finds a LightningModule that never reads ``sample_weight_col``. Only the module can weight its loss."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from horovod_spark_ext.lightning.packages import is_users
from horovod_spark_ext.torch.inspection import mentions

# These get a batch before the step does, and may fold the weights into something else.
_BATCH_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
    "on_train_batch_start",
)


class WeightColumn:
    """Notes whether the user's code has taken the column out of a batch. After that it costs nothing."""

    def __init__(self, name: str | None) -> None:
        self.name, self.is_read = name, name is None

    def call(self, function: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``function(batch, ...)``. A batch that lacks the column has had it applied by whoever made it."""
        self.is_read = self.is_read or type(batch) is not dict or self.name not in batch
        if self.is_read:
            return function(batch, *args, **kwargs)
        watched = _WatchedBatch(batch, self)
        result = function(watched, *args, **kwargs)
        batch.clear()  # A hook may have changed the batch in place.
        batch.update(dict.items(watched))
        return batch if result is watched else result

    @contextmanager
    def watching_hooks(self, owners: Sequence[Any]) -> Iterator[None]:
        """Count what the batch hooks of a module and of its data module read."""
        hooks = [
            (owner, name, vars(owner).get(name))
            for owner in owners
            for name in _BATCH_HOOKS
            if not self.is_read and is_users(getattr(owner, name, None))
        ]
        for owner, name, _ in hooks:
            setattr(owner, name, self._watching(getattr(owner, name)))
        try:
            yield
        finally:
            for owner, name, own in hooks:
                delattr(owner, name) if own is None else setattr(owner, name, own)

    def is_ignored_by(self, module: Any, batch: dict[str, Any], validates: bool) -> bool:
        """Whether a module that may be changed surely never reads the column. Doubts are left to the fit."""
        if self.name is None or mentions(module, self.name):
            return False
        steps = [module.training_step, *([module.validation_step] if validates else [])]
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")  # Of logging with no Trainer.
                for step in steps:
                    self.call(step, dict(batch), 0)
        except Exception:
            return False
        return not self.is_read

    def error(self, module: Any) -> ValueError:
        return ValueError(
            f"sample_weight_col is {self.name!r}, but {type(module).__name__} never reads that column, so "
            "all rows would weigh the same. A LightningModule weights its own loss: multiply each row's loss "
            f"by batch[{self.name!r}] in training_step. If a transformation or a loader has applied the "
            "weights, let it remove the column from the batch."
        )

    def _watching(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(hook)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self.call(hook, *args, **kwargs)

        return watched


class _WatchedBatch(dict[str, Any]):
    """Whatever hands out all the values counts as reading, since the column cannot be followed from there."""

    def __init__(self, batch: Any, column: WeightColumn | None = None) -> None:
        super().__init__(batch)
        self._column = column or WeightColumn(None)

    def _note(self, key: Any) -> None:
        if key == self._column.name:
            self._column.is_read = True

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        # With this method overridden, `**batch`, `dict(batch)` and `|` go through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        self._column.is_read = True
        return super().items()

    def values(self) -> Any:
        self._column.is_read = True
        return super().values()
