"""Data modules: the classes that turn a job's data into batches on each worker."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from typing_extensions import Self

from data_loaders import ColumnOptions, open_dataset
from horovod_spark_ext.training.feed import Feed, ReaderOptions, close_loader
from horovod_spark_ext.training.job import Job

# Each keyword that every data module gets, and the field of the reader options that it carries.
KEYWORDS = {
    "train_batch_size": "batch_size",
    "val_batch_size": "val_batch_size",
    "steps_per_epoch_train": "train_steps",
    "steps_per_epoch_val": "val_steps",
    "cur_shard": "rank",
    "shard_count": "size",
    "random_seed": "seed",
    "shuffle": "shuffle",
    "inmemory_cache_all": "inmemory_cache_all",
    "reader_pool_type": "reader_pool_type",
    "train_reader_worker_count": "train_reader_num_workers",
    "val_reader_worker_count": "val_reader_num_workers",
}
# A keyword may also carry a field of the options' transformation. Lightning's modules name theirs otherwise.
_KEYWORDS = KEYWORDS | {"transform_fn": "row_fn"}


class DataModule(ABC):
    """Supplies one worker's batches. Give the class to an estimator as ``data_module``.

    Each worker builds it by keyword and enters it as a context manager. Every argument becomes an attribute.

    ``train_data()`` and ``val_data()`` give dicts of columns. PyTorch also takes pairs of a dict and the
    labels, and Keras what ``model.fit`` takes. A module that reads the folders itself takes no tables,
    filters, encoded labels or class weights, and with ``fit_on_parquet`` needs a ``val_path`` outside
    ``train_path``.

    Args:
        train_dir, val_dir: The URLs of the Parquet folders. ``val_dir`` counts only if ``has_val`` is true.
        num_train_epochs: The epochs of this fit.
        train_batch_size, val_batch_size: The rows in one worker's batch.
        shuffle, inmemory_cache_all, verbose: The estimator's parameters of these names.
        transform_fn: The estimator's ``transformation_fn``.
        cur_shard, shard_count: This worker's rank, and the number of workers.
        schema_fields: The columns that the fit needs.
        storage_options: The store's options for fsspec.
        steps_per_epoch_train, steps_per_epoch_val: The batches that each worker must give in an epoch.
        **kwargs: The estimator's other keywords, which most modules do not need.
    """

    def __init__(
        self,
        train_dir: str,
        val_dir: str | None,
        num_train_epochs: int = 1,
        has_val: bool = True,
        train_batch_size: int = 32,
        val_batch_size: int = 32,
        shuffle: bool = True,
        transform_fn: Callable[..., Any] | None = None,
        inmemory_cache_all: bool = False,
        cur_shard: int = 0,
        shard_count: int = 1,
        schema_fields: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        steps_per_epoch_train: int = 1,
        steps_per_epoch_val: int = 1,
        verbose: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        self.train_dir, self.val_dir = train_dir, val_dir
        self.num_train_epochs = num_train_epochs
        self.has_val = has_val
        self.train_batch_size, self.val_batch_size = train_batch_size, val_batch_size
        self.shuffle = shuffle
        self.transform_fn = transform_fn
        self.inmemory_cache_all = inmemory_cache_all
        self.cur_shard, self.shard_count = cur_shard, shard_count
        self.schema_fields = schema_fields
        self.storage_options = storage_options
        self.steps_per_epoch_train, self.steps_per_epoch_val = steps_per_epoch_train, steps_per_epoch_val
        self.verbose = verbose
        vars(self).update({name: value for name, value in kwargs.items() if not hasattr(self, name)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027
        pass

    @abstractmethod
    def train_data(self) -> Any:
        """Return the training batches, enough for all the epochs."""

    @abstractmethod
    def val_data(self) -> Any:
        """Return the validation batches, enough for all the epochs."""


class ReaderDataModule(DataModule):
    """The default module of each framework: this package's readers, under the framework's loaders.

    The readers open on entry, with the values that the attributes have then, so a subclass can change them.
    """

    _endless_loader: ClassVar[type[Any]]
    _finite_loader: ClassVar[type[Any]]
    _keywords: ClassVar[Mapping[str, str]] = _KEYWORDS

    def __init__(
        self,
        *args: Any,
        random_seed: int | None = None,
        reader_pool_type: str = "thread",
        train_reader_worker_count: int = 2,
        val_reader_worker_count: int = 2,
        reader_options: ReaderOptions | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.random_seed = random_seed
        self.reader_pool_type = reader_pool_type
        self.train_reader_worker_count = train_reader_worker_count
        self.val_reader_worker_count = val_reader_worker_count
        self.train_reader: Any = None
        self.val_reader: Any = None
        self._given_options = reader_options
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        self._options = self._current_options()
        self.train_reader = self._opened.enter_context(self._options.train_reader())
        if self._options.cursor is not None:
            self._options.cursor.seek(self.train_reader)
        if self.has_val:
            self.val_reader = self._opened.enter_context(self._options.val_reader())
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def train_data(self) -> Iterable[Any]:
        """Return the training batches. It raises ``RuntimeError`` before the module has been entered."""
        return self._loader(training=True)

    def val_data(self) -> Iterable[Any]:
        """Return the validation batches. It raises ``RuntimeError`` if no validation reader is open."""
        return self._loader(training=False)

    def _loader(self, *, training: bool) -> Iterable[Any]:
        reader = self.train_reader if training else self.val_reader
        if reader is None:
            raise RuntimeError(f"{type(self).__name__} has no open reader: enter it first, and set has_val.")
        loader = self._options.loader(
            reader, training=training, endless=self._endless_loader, finite=self._finite_loader
        )
        self._opened.callback(close_loader, loader)
        if training and self._options.cursor is not None:
            self._options.cursor.follow(loader)
        return loader

    def _current_options(self) -> ReaderOptions:
        options = self._given_options or self._open_folders()
        values = {name: getattr(self, keyword) for keyword, name in self._keywords.items()}
        changes = {name: values.pop(name) for name in vars(options.transformation) if name in values}
        # A module that sets a worker's batch size itself has set the size of the whole batch too.
        for share, whole in (
            ("batch_size", "global_batch_size"),
            ("val_batch_size", "global_val_batch_size"),
        ):
            if getattr(options, whole) and values.get(share, getattr(options, share)) != getattr(
                options, share
            ):
                values[whole] = values[share] * values.get("size", options.size)
        return replace(
            options,
            **values,
            exact_validation=options.exact_validation and self.steps_per_epoch_val == options.val_steps,
            transformation=replace(options.transformation, **changes),
        )

    def _open_folders(self) -> ReaderOptions:
        """Make the options of a module that the user built, without an estimator."""
        open_folder = partial(
            open_dataset,
            columns=self.schema_fields,
            options=ColumnOptions(),
            storage_options=self.storage_options,
        )
        val = open_folder(self.val_dir) if self.has_val and self.val_dir else None
        return ReaderOptions(train=open_folder(self.train_dir), val=val, exact_validation=False)


def build_module(
    job: Job,
    options: ReaderOptions,
    default: type[Any],
    keywords: Mapping[str, str] = _KEYWORDS,
    **extra: Any,
) -> Any:
    """Build the user's data module, or else ``default``, on this rank's reader ``options``.

    ``keywords`` says under which names it gets the options. ``extra`` holds the framework's own keywords.
    """
    module_class = job.data_module or default
    values = vars(options) | vars(options.transformation)
    arguments: dict[str, Any] = {
        **{keyword: values[name] for keyword, name in keywords.items()},
        "train_dir": job.train_url,
        "val_dir": job.val_url,
        "num_train_epochs": job.epochs,
        "has_val": options.val is not None,
        "schema_fields": list(options.train.columns),
        "storage_options": job.run.store.storage_options,
        "verbose": job.verbose,
        "label_cols": list(job.label_cols),
        "continuous_cols": job.continuous_cols,
        "categorical_cols": job.categorical_cols,
    }
    if issubclass(module_class, ReaderDataModule):
        arguments["reader_options"] = options
    return module_class(**arguments, **extra)


@contextmanager
def open_feeds(
    job: Job, options: ReaderOptions, default: type[DataModule], **extra: Any
) -> Iterator[tuple[Feed, Feed | None]]:
    """Enter the module that ``build_module`` makes, and close it and its loaders afterwards.

    It yields the training feed, and the validation feed or None.
    """
    module = build_module(job, options, default, **extra)
    with module, ExitStack() as loaders:
        train = Feed(module.train_data(), options.train_steps, training=True, cursor=options.cursor)
        loaders.callback(close_loader, train.loader)
        val = None
        if options.val is not None:
            loader = module.val_data()
            loaders.callback(close_loader, loader)
            val = Feed(loader, options.val_steps, training=False, reader=getattr(module, "val_reader", None))
        yield train, val


def validation_loader(job: Job, default: type[DataModule], opened: ExitStack, **extra: Any) -> Iterable[Any]:
    """Open only the validation loader, until ``opened`` closes. The rest goes to ``build_module``."""
    module = build_module(job, job.reader_options, default, **extra)
    loader: Iterable[Any] = opened.enter_context(module).val_data()
    opened.callback(close_loader, loader)
    return loader
