"""Petastorm's two readers, on this package's datasets, decoders and pools."""

import itertools
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.parquet.dataset import Dataset
from data_loaders.petastorm._conversion import Item, Selection, ToBatches, ToRows, select
from data_loaders.petastorm._options import (
    Fields,
    ReaderOptions,
    Urls,
    chosen_schema,
    dataset_schema,
    open_stored,
)
from data_loaders.petastorm._pieces import Pieces, shard_of_groups, shard_of_rows, subdivided
from data_loaders.petastorm.errors import NoDataAvailableError
from data_loaders.petastorm.transform import TransformSpec, transform_schema
from data_loaders.reading.pools import Pool, ProcessFunction, StopSignal

__all__ = ["Reader", "make_batch_reader", "make_reader"]

_MIN_DROPPED_ROWS = 1000


def make_reader(
    dataset_url: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = "thread",
    workers_count: int = 10,
    **options: Any,
) -> "Reader":
    """A reader of single rows, decoded by the dataset's Unischema if it has one.

    Args:
        dataset_url: A path or fsspec URL of a folder or a file, or a list of them.
        schema_fields: Fields, or regular expressions that match whole names. None reads all.
        reader_pool_type: Where rows are decoded and transformed: "thread", "process" or "dummy".
        workers_count: The size of that pool. It does not change the order of rows.

    Keyword Args:
        num_epochs: Passes over the shard, 1 by default. None never ends.
        cur_shard, shard_count: Read every `shard_count`th row group, from number `cur_shard`.
        seed: Fixes the order. By default each reader has another.
        shuffle_row_groups: Read the row groups in a new order in each pass. On by default.
        shuffle_rows: Also shuffle the rows within each. Off by default.
        shuffle_row_drop_partitions: Cut each row group into this many parts, which are shuffled apart.
        predicate: A `PredicateBase` that chooses rows.
        filters: `(column, operator, value)` conditions in pyarrow's form, on any column.
        transform_spec: A `TransformSpec`.
        results_queue_size: The most pieces to decode ahead, if that is below `workers_count`.
        storage_options: Passed to the fsspec file system.
        filesystem: An fsspec file system, whose options are used instead.
    """
    chosen = ReaderOptions.of(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count, **options
    )
    return Reader(open_stored(dataset_url, chosen.storage_options, chosen.filesystem), chosen, batched=False)


def make_batch_reader(
    dataset_url_or_urls: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = "thread",
    workers_count: int = 10,
    **options: Any,
) -> "Reader":
    """A reader that yields each row group as an array for each column. A large one comes in several pieces.

    It takes the arguments of `make_reader`, and does not apply a Unischema's codecs.
    """
    options.update(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count
    )
    chosen = ReaderOptions.of(**options)
    dataset = open_stored(dataset_url_or_urls, chosen.storage_options, chosen.filesystem)
    return Reader(dataset, chosen, batched=True)


class Reader:
    """An iterator of namedtuples, from `make_reader` or `make_batch_reader`. `with` stops it at the end."""

    ngram = None

    def __init__(
        self, dataset: Dataset, options: ReaderOptions, *, batched: bool, equal_shards: bool = False
    ) -> None:
        self.dataset = dataset
        self.batched_output = self.is_batched_reader = batched
        self.num_epochs = options.num_epochs
        self.seed = secrets.randbits(63) if options.seed is None else int(options.seed) % 2**64
        self.last_row_consumed = False

        stored = dataset_schema(dataset, batched)
        source = chosen_schema(dataset, stored, options.schema_fields, batched)
        spec = options.transform_spec
        self.schema = source if spec is None else transform_schema(source, spec)
        if not self.schema.fields:
            raise ValueError(f"The TransformSpec leaves none of the fields {list(source.fields)}.")
        group_rows, selection = select(
            dataset, Selection(stored, batched, options.filters, options.predicate)
        )
        divide = shard_of_rows if equal_shards else shard_of_groups
        ranges = divide(group_rows, options.cur_shard or 0, options.shard_count or 1)
        _check_shard(dataset, options, equal_shards, is_empty=not ranges)

        self._stop = StopSignal()
        self._pieces = Pieces(
            dataset=dataset,
            schema=stored,
            columns=list(dict.fromkeys([*source.fields, *selection.columns])),
            ranges=subdivided(ranges, options.shuffle_row_drop_partitions),
            batched=batched,
            seed=self.seed,
            shuffle_row_groups=options.shuffle_row_groups,
            shuffle_rows=options.shuffle_rows,
            stop=self._stop,
        )
        conversion = (ToBatches if batched else ToRows)(
            source, self.schema, selection, spec or TransformSpec()
        )
        self._processes = ProcessFunction(conversion) if options.reader_pool_type == "process" else None
        self._convert: Callable[[pa.Table], tuple[list[Item], int]] = self._processes or conversion
        threads = 0 if options.reader_pool_type == "dummy" else options.workers_count
        self._reading, self._converting = (Pool(threads, self._stop, name) for name in ("file", "batch"))
        self._ahead = min(threads, options.results_queue_size)
        self._lock = threading.Lock()  # tf.data may still be reading ahead for an old iterator.
        self._error: BaseException | None = None
        self._passes = itertools.count()
        self._items = self._read()

    def __iter__(self) -> "Reader":
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._error is not None:
                raise self._error
            if self.stopped:
                raise RuntimeError("The reader has been stopped. Read it inside its `with` block.")
            try:
                return next(self._items)
            except StopIteration:
                self.last_row_consumed = True
                raise
            except BaseException as error:
                if self.stopped and isinstance(error, Exception):
                    raise StopIteration from None
                self._error = error  # Otherwise the next call would look like the end of the data.
                self.stop()
                raise

    next = __next__

    def reset(self) -> None:
        """Once the reader is spent, starts another `num_epochs` passes, in new orders."""
        if not self.last_row_consumed:
            raise NotImplementedError("A reader can be reset only after it has been read to its end.")
        self._items = self._read()
        self.last_row_consumed = False

    @property
    def stopped(self) -> bool:
        return self._stop.is_set()

    def stop(self) -> None:
        """Returns at once, from any thread. A `next` that is waiting raises StopIteration."""
        self._stop.set()
        self._items = iter(())
        if self._processes is not None:
            self._processes.close()
        self._close_pools(wait=False)

    def join(self) -> None:
        """Waits for the reads and transformations that had begun. The reader must be stopped or spent."""
        if not self.stopped and not self.last_row_consumed:
            raise RuntimeError("The reader still has rows to read. Call stop() before join().")
        if self.stopped:
            self._close_pools(wait=True)

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.join()

    def _close_pools(self, wait: bool) -> None:
        self._reading.close(wait)
        self._converting.close(wait)

    def _read(self) -> Iterator[Any]:
        row_type = self.schema._get_namedtuple()
        pieces = self._pieces.read(itertools.islice(self._passes, self.num_epochs), self._reading)
        limit = max(3 * sum(rows.stop - rows.start for rows in self._pieces.ranges), _MIN_DROPPED_ROWS)
        dropped = 0
        for items, rows in self._converting.map(self._convert, pieces, self._ahead):
            dropped = 0 if items else dropped + rows
            if self.num_epochs is None and dropped >= limit:
                raise NoDataAvailableError(
                    f"The predicate, filters or TransformSpec dropped {dropped:,} rows in a row, which is "
                    "every row of this shard, so an endless reader would never yield. Check their conditions."
                )
            yield from itertools.starmap(row_type, items)


def _check_shard(dataset: Dataset, options: ReaderOptions, equal_shards: bool, is_empty: bool) -> None:
    available = dataset.num_rows if equal_shards else int(np.count_nonzero(dataset.row_group_rows))
    if options.shard_count is not None and available < options.shard_count:
        raise NoDataAvailableError(
            f"{dataset.url} has {available:,} {'rows' if equal_shards else 'row groups with rows'}, too few "
            f"for shard_count={options.shard_count}. Use fewer shards, or write more or smaller row groups."
        )
    if is_empty:
        message = f"This reader has no rows to read in {dataset.url}. Check its predicate, filters and shard."
        if options.num_epochs is None:
            raise NoDataAvailableError(message)
        warnings.warn(message, stacklevel=4)
