"""The default data module of ``LightningEstimator``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from data_loaders import Transformation
from data_loaders.pytorch_data_loaders import PytorchAsyncDataLoader, PytorchInfiniteAsyncDataLoader
from horovod_spark_ext.lightning.packages import default_package, find
from horovod_spark_ext.training.data_module import ReaderDataModule
from horovod_spark_ext.training.reader_options import ReaderOptions

if TYPE_CHECKING:
    from pytorch_lightning import LightningDataModule
else:
    LightningDataModule = find(default_package(), "LightningDataModule")

__all__ = ["PetastormDataModule"]

# Each keyword that only Lightning's data modules get, and the name of the reader option that it carries.
KEYWORDS = {
    "seed": "seed",
    "num_reader_epochs": "passes",
    "reader_worker_count": "train_reader_num_workers",
    "debug_data_loader": "debug_data_loader",
    "train_async_data_loader_queue_size": "train_async_data_loader_queue_size",
    "val_async_data_loader_queue_size": "val_async_data_loader_queue_size",
}


class PetastormDataModule(ReaderDataModule, LightningDataModule):
    """This package's readers under the infinite async loader. ``setup`` opens them, from the attributes."""

    _endless_loader = PytorchInfiniteAsyncDataLoader
    _finite_loader = PytorchAsyncDataLoader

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
        if self.train_reader is None:
            self.__enter__()

    def teardown(self, stage: str | None = None) -> None:
        self.__exit__()
        self.train_reader = self.val_reader = None

    def train_data(self) -> Iterable[Any]:
        return self._loader(training=True)

    def val_data(self) -> Iterable[Any]:
        return self._loader(training=False)

    def train_dataloader(self) -> Iterable[Any]:
        return self.train_data()

    def val_dataloader(self) -> Iterable[Any]:
        return self.val_data() if self.has_val else []

    def _current_options(self) -> ReaderOptions:
        reader_options = super()._current_options()
        transformation = replace(
            reader_options.transformation or Transformation(),
            row_fn=self.transformation,
            edit_fields=self.transformation_edit_fields,
            removed_fields=self.transformation_removed_fields,
        )
        return replace(reader_options.updated_from(self, KEYWORDS), transformation=transformation or None)
