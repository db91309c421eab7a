"""The description of a fit that the driver sends to each worker, and the result that it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.collectives import Compression
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.pauses import GRACE_SECONDS
from horovod_spark_ext.runtime.timing import Spent, timed
from horovod_spark_ext.training.early_stopping import BestEpoch, EarlyStopping
from horovod_spark_ext.training.feed import ReaderOptions


@dataclass(frozen=True)
class Job:
    """The part of a fit that is the same in every framework. It never holds the estimator.

    The driver gives each field that has the name of an estimator's parameter that parameter's value.
    """

    run: Run
    reader_options: ReaderOptions
    epochs: int
    feature_cols: tuple[str, ...]
    label_cols: tuple[str, ...]
    sample_weight_col: str | None
    lr_scale: int
    backward_passes_per_step: int
    compression: Compression
    collective: str
    use_gpu: bool
    mp_start_method: str | None
    verbose: int
    data_module: type[Any] | None  # None stands for the framework's own module.
    train_url: str
    val_url: str | None
    input_shapes: list[list[int] | None] | None = None
    label_shapes: list[list[int] | None] | None = None
    continuous_cols: list[str] | None = None
    categorical_cols: list[str] | None = None
    piece_rows: int | None = None  # The most rows of a global batch that a worker runs at once.
    checkpoint_every_n_steps: int | None = None
    checkpoint_every_seconds: float | None = None
    grace_period: float = GRACE_SECONDS
    mixed_precision: str | None = None
    sharding: str | None = None
    builds_network: bool = False  # Whether the network is built on the workers, and stays in the store.
    learning_rate: float | None = None
    early_stopping: EarlyStopping | None = None
    # A run that began under format version 1 or 2 averaged a summed loss over ranks, and keeps doing so.
    averages_sums: bool = False
    # A step's rows as a multiple of the user's batch_size. Such a run keeps it on fewer workers.
    batches_per_step: int = 1
    # A model or a run of format version 1 or 2 matched columns to inputs in order, and keeps doing so.
    by_position: bool = False
    learnt: Mapping[str, Any] = field(default_factory=dict)  # What the driver learnt from the data.
    # What the fit has learnt about a column of the batches, as attributes of its `ColumnSpec`.
    column_facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # The `trained_digests` of networks whose weights belong to other vocabularies than this fit's.
    foreign_weights: tuple[frozenset[str], ...] = ()
    # The user has not asked for a global batch, so a `train_fn` need not be ready for a share without rows.
    fills_empty_shares: bool = False

    def with_facts(self, column: str, **facts: Any) -> Job:
        """Return the job with these further attributes for a column's ``ColumnSpec``."""
        known = self.column_facts
        return replace(self, column_facts={**known, column: {**known.get(column, {}), **facts}})

    @property
    def has_custom_batches(self) -> bool:
        """Whether the user's code makes the batches, so that the driver cannot know what they hold."""
        loader = self.reader_options.data_loader_class
        is_ours = loader is None or loader.__module__.startswith("data_loaders.")
        return self.data_module is not None or not is_ours

    @property
    def step_rows_vary(self) -> bool:
        """Whether a rank's share of a global batch may have other rows in one step than in the next."""
        options = self.reader_options
        is_changed = options.transformation.has_user_steps or options.augment_fn is not None
        return is_changed or options.passes is not None or self.has_custom_batches

    @property
    def rows_at_once(self) -> int:
        """The rows of a full batch, as the network gets it."""
        share = self.reader_options.batch_size
        return min(share, self.piece_rows or share)

    @property
    def steps_weighted_together(self) -> int:
        """The steps over which a mean's divisor is counted. Earlier releases took a mean of each step's."""
        return 1 if self.run.predates_global_batches else self.backward_passes_per_step

    def is_short(self, rows: int) -> bool:
        """Whether a batch of ``rows`` may be a single row only because a step was dealt out or cut."""
        options = self.reader_options
        return rows <= 1 < (self.piece_rows or options.global_batch_size or options.batch_size)


@dataclass(frozen=True)
class Outcome:
    """What rank 0 returns."""

    trained: Any
    history: Any
    epoch_metrics: list[dict[str, float]] = field(default_factory=list)
    best: BestEpoch | None = None  # The epoch whose weights `trained` has, unless it has the last ones.


Trainer = Callable[[Job], Outcome | None]


def run_trainer(trainer: Trainer, job: Job) -> tuple[Outcome | None, Spent]:
    """A worker's whole part of a fit. It is not in ``spark_ml``, whose modules import pyspark."""
    # A file path is quick to write to, and a small checkpoint that is written at once cannot be lost.
    is_local = urls.is_local(job.run.path(""))
    with timed() as spent, uploads.in_background(only_long=is_local):
        return trainer(job), spent
