"""The default data module of ``LightningEstimator``, and the adapter between any data module and a Trainer.

Importing this module chooses a Lightning package for the base class. Workers therefore import it only after
they have unpickled the user's module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader

from data_loaders import BaseDataLoader
from data_loaders.tensors import to_tensor
from horovod_spark_ext.lightning.packages import (
    TRANSFER_HOOKS,
    DataModuleBase,
    default_package,
    find,
    is_users,
)
from horovod_spark_ext.torch import datamodule
from horovod_spark_ext.torch.training.pieces import shares_of
from horovod_spark_ext.training.data_module import KEYWORDS, ReaderDataModule, build_module
from horovod_spark_ext.training.feed import Feed, ReaderOptions, close_loader
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shares import Share, Shares
from horovod_spark_ext.training.torch_worker import Worker, sent_ahead

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule
else:
    LightningDataModule = find(default_package(), "LightningDataModule")

__all__ = ["PetastormDataModule"]

_STAGE = "fit"  # An evaluation uses it too, because data modules written for an estimator know no other.
_BEFORE_TRANSFER = TRANSFER_HOOKS[:2]
_DELEGATED = ("prepare_data", "state_dict", "load_state_dict", "on_exception", *TRANSFER_HOOKS)

# Lightning's data modules get more keywords. Where two carry one reader option, the later one decides.
_KEYWORDS = KEYWORDS | {
    "transformation": "row_fn",
    "transformation_edit_fields": "edit_fields",
    "transformation_removed_fields": "removed_fields",
    "seed": "seed",
    "num_reader_epochs": "passes",
    "reader_worker_count": "train_reader_num_workers",
    "debug_data_loader": "debug_data_loader",
    "train_async_data_loader_queue_size": "train_async_data_loader_queue_size",
    "val_async_data_loader_queue_size": "val_async_data_loader_queue_size",
}


class PetastormDataModule(datamodule.PetastormDataModule, LightningDataModule):
    """This package's readers and async loaders as a ``LightningDataModule``.

    The estimator supplies every argument. ``setup`` opens the readers from the attributes of the same names,
    so a subclass can change those first. Other keywords are those of ``DataModule``.

    Args:
        num_reader_epochs: The number of passes over the training rows, or None for an endless stream.
        reader_worker_count: The number of threads or processes that read the training rows.
        transformation: A function that is applied to each row.
        transformation_edit_fields: The fields that the function adds or changes.
        transformation_removed_fields: The fields that are dropped after it.
        debug_data_loader: Whether the loaders log their queues' activity at WARNING, and not at DEBUG.
        train_async_data_loader_queue_size: How many training batches are prepared ahead.
        val_async_data_loader_queue_size: How many validation batches are prepared ahead.
        seed: The seed of the shuffle. By default it is ``random_seed``.
    """

    _keywords = _KEYWORDS

    def __init__(
        self,
        *args: Any,
        num_reader_epochs: int | None = None,
        reader_worker_count: int | None = None,
        transformation: Callable[..., Any] | None = None,
        transformation_edit_fields: Sequence[Any] | None = None,
        transformation_removed_fields: Sequence[str] | None = None,
        debug_data_loader: bool = False,
        train_async_data_loader_queue_size: float | None = None,
        val_async_data_loader_queue_size: float | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.num_reader_epochs = num_reader_epochs
        self.reader_worker_count = reader_worker_count or self.train_reader_worker_count
        self.transformation = transformation or self.transform_fn
        self.transformation_edit_fields = transformation_edit_fields
        self.transformation_removed_fields = transformation_removed_fields
        self.debug_data_loader = debug_data_loader
        self.train_async_data_loader_queue_size = train_async_data_loader_queue_size
        self.val_async_data_loader_queue_size = val_async_data_loader_queue_size
        self.seed = self.random_seed if seed is None else seed

    def setup(self, stage: str | None = None) -> None:
        """Open the readers, unless they are open. Every ``stage`` gets the same ones."""
        if self.train_reader is None:
            self.__enter__()

    def teardown(self, stage: str | None = None) -> None:
        """Close the readers and their loaders."""
        self.__exit__()
        self.train_reader = self.val_reader = None

    def train_dataloader(self) -> Iterable[Any]:
        """Return the training loader. It raises ``RuntimeError`` before ``setup``."""
        return self.train_data()

    def val_dataloader(self) -> Iterable[Any]:
        """Return the validation loader, or an empty list if there is no validation data."""
        return self.val_data() if self.has_val else []


class _TensorFeed(Feed):
    """Turns the arrays that a user's loader may yield into the tensors that a module expects."""

    before_draw: Callable[[], None] | None = None
    shares: Shares | None = None  # Only the training feed has them.
    share = Share(None, 1)  # That of the latest batch.

    def draw(self) -> Any:
        if self.before_draw is not None:
            self.before_draw()
        batch = super().draw()
        if self.shares is not None:
            self.share = self.shares.of(batch)
            batch = self.share.batch
        if type(batch) is not dict:
            return batch
        return {
            name: to_tensor(name, each) if isinstance(each, np.ndarray) else each
            for name, each in batch.items()
        }


class FixedSteps(DataModuleBase):
    """Wraps the job's data module, so that its loaders yield the same number of batches on every rank.

    The wrapped data module may come from either Lightning package, or from neither.
    """

    trainer: Any  # Lightning sets it before it calls any hook.

    def __init__(self, worker: Worker, fit_state: FitState, between_batches: Callable[[Any], None]) -> None:
        super().__init__()
        job, self.shares = worker.job, shares_of(worker)
        self._fit_state, self._between_batches = fit_state, between_batches
        self._feeds: dict[bool, _TensorFeed] = {}
        self._is_open = False
        self.renews_loaders = False  # Whether the user has asked Lightning to reload them.
        self._inner = inner = build_data_module(job, fit_state.reader_options)
        self.prepare_data_per_node = getattr(inner, "prepare_data_per_node", True)
        for name in _DELEGATED:
            if is_users(hook := getattr(inner, name, None)):
                setattr(self, name, hook)

    def __getattr__(self, name: str) -> Any:
        if name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def setup(self, stage: str) -> None:
        self._inner.trainer, self._is_open = self.trainer, True
        if hasattr(self._inner, "setup"):
            self._inner.setup(_STAGE)

    def teardown(self, stage: str) -> None:
        for feed in self._feeds.values():
            close_loader(feed.loader)
        was_open, self._is_open = self._is_open, False
        if was_open and hasattr(self._inner, "teardown"):
            self._inner.teardown(_STAGE)

    def train_dataloader(self) -> Feed:
        # A fit with nothing left to do still sets its loader up.
        steps, trainer = self._fit_state.epoch_steps or 1, self.trainer
        interval = trainer.val_check_interval
        # Lightning refuses an interval longer than the epoch, and a finite loader's last may be short.
        is_per_epoch = isinstance(interval, int) and trainer.check_val_every_n_epoch is not None
        if is_per_epoch and steps < (interval or 0) <= self._fit_state.reader_options.train_steps:
            trainer.val_check_interval = steps
        feed = self._feed(steps, training=True)
        feed.shares = self.shares
        # Lightning has no hook after a batch's validation and plateau schedulers, so the next draw is used.
        feed.before_draw = lambda: self._between_batches(trainer)
        return feed

    def val_dataloader(self) -> Feed:
        return self._feed(self._fit_state.reader_options.val_steps, training=False)

    def on_filler(self) -> bool:
        return self._feeds[False].on_filler

    @property
    def share(self) -> Share:
        """This rank's part in the current training step."""
        return self._feeds[True].share

    @property
    def share_rows(self) -> int:
        """The rows that the reader gives this rank in a step."""
        return self._fit_state.reader_options.share_rows

    def untouched_feed(self) -> Feed | None:
        """Return the training feed, unless a hook may change its batches before the step gets them."""
        owners = self._inner, self.trainer.lightning_module
        is_hooked = any(is_users(getattr(owner, name, None)) for owner in owners for name in TRANSFER_HOOKS)
        return None if is_hooked else self._feeds[True]

    def _feed(self, steps: int, *, training: bool) -> _TensorFeed:
        # A second loader on one of our readers would lose the rows that the first has fetched ahead.
        is_renewed = self.renews_loaders and not isinstance(self._inner, ReaderDataModule)
        if training in self._feeds and is_renewed:
            close_loader(self._feeds.pop(training).loader)
        if training not in self._feeds:
            if training and is_renewed:
                self._fit_state.renew_loader()
            hook = "train_dataloader" if training else "val_dataloader"
            reader = None if training else getattr(self._inner, "val_reader", None)
            loader = _only(getattr(self._inner, hook)(), hook)
            cursor = self._fit_state.cursor if training else None
            feed = _TensorFeed(loader, steps, training=training, reader=reader, cursor=cursor)
            owners = self._inner, self.trainer.lightning_module
            # These hooks expect a batch that is still on the host.
            if not any(is_users(getattr(owner, name, None)) for owner in owners for name in _BEFORE_TRANSFER):
                feed.deliver = partial(sent_ahead, device=self.trainer.strategy.root_device)
            self._feeds[training] = feed
        self._feeds[training].steps = steps
        return self._feeds[training]


def build_data_module(job: Job, reader_options: ReaderOptions) -> Any:
    """Build the job's data module with the keywords that ``horovod.spark.lightning`` passes."""
    return build_module(job, reader_options, PetastormDataModule, _KEYWORDS)


def _only(loader: Any, hook: str) -> Any:
    if isinstance(loader, list | tuple) and loader and isinstance(loader[0], DataLoader | BaseDataLoader):
        if len(loader) > 1:
            raise ValueError(
                f"{hook} gave {len(loader)} loaders, and a fit takes one. Join them in one loader."
            )
        return loader[0]
    return loader
