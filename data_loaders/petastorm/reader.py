"""Petastorm's two readers, which stream a shard as pieces of row groups that are small enough to decode."""

import itertools
import math
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.fs

from data_loaders.arguments import optional_whole_number, whole_number
from data_loaders.decode.arrow import Array, as_arrow, element_type, is_vector, one_chunk
from data_loaders.decode.columns import vector_sizes
from data_loaders.parquet.dataset import Dataset
from data_loaders.parquet.filters import Condition, Filters, has_filters
from data_loaders.parquet.opening import Urls, open_files
from data_loaders.parquet.row_groups import Footers
from data_loaders.petastorm._conversion import Conversion, Selection
from data_loaders.petastorm.errors import NoDataAvailableError, PetastormMetadataError
from data_loaders.petastorm.predicates import PredicateBase
from data_loaders.petastorm.transform import TransformSpec, transform_schema
from data_loaders.petastorm_format.schema import Unischema, UnischemaField, inferred_field, name_of, row_type
from data_loaders.plan import RowRange, stored_share, whole_groups
from data_loaders.reading.pipeline import Cursor
from data_loaders.reading.pools import BaseReader, Workers, check_pool
from data_loaders.user_warnings import warn

__all__ = ["Reader", "make_batch_reader", "make_reader"]

Fields = Iterable[UnischemaField | str] | None

PIECE_BYTES = 64 << 20

_ROW_PIECE_BYTES = 4 << 20
_OBJECT_BYTES = 40  # A NumPy scalar and the pointer to it.
_ASSUMED_COMPRESSION = 16
_GROUPS_AHEAD = 3
_GROUP_ORDER, _ROW_ORDER = range(2)
_MIN_DROPPED_ROWS = 1000

_NO_CACHE = "this reader keeps no disk cache"
# Why each has no effect, and the values that ask for nothing.
_WITHOUT_EFFECT: dict[str, tuple[str, tuple[Any, ...]]] = {
    "hdfs_driver": ("pyarrow has only libhdfs", ("libhdfs",)),
    "pyarrow_serialize": ("results are always pickled", (False,)),
    "zmq_copy_buffers": ("ZeroMQ is not used", (True,)),
    "convert_early_to_numpy": ("the workers always convert", (False,)),
    "shard_seed": ("shards are fixed, and seed orders them", ()),
    "cache_type": (_NO_CACHE, ("null",)),
    "cache_location": (_NO_CACHE, ()),
    "cache_size_limit": (_NO_CACHE, ()),
    "cache_row_size_estimate": (_NO_CACHE, ()),
    "cache_extra_settings": (_NO_CACHE, ()),
}


@dataclass(frozen=True)
class ReaderOptions:
    """A Petastorm-style reader's options, with their defaults and checks. `make_reader` describes them."""

    schema_fields: Fields = None
    reader_pool_type: str = "thread"
    workers_count: int = 10
    results_queue_size: int = 50
    seed: int | None = None
    shuffle_rows: bool = False
    shuffle_row_groups: bool = True
    shuffle_row_drop_partitions: int = 1
    predicate: PredicateBase | None = None
    filters: Filters = None
    num_epochs: int | None = 1
    cur_shard: int | None = None
    shard_count: int | None = None
    transform_spec: TransformSpec | None = None
    storage_options: Mapping[str, Any] | None = None
    filesystem: Any = None

    @classmethod
    def of(cls, **arguments: Any) -> "ReaderOptions":
        """Build the options from keywords, with a warning for each of Petastorm's that has no effect here."""
        if arguments.pop("rowgroup_selector", None) is not None:
            raise ValueError("rowgroup_selector is not offered. Choose rows with predicate or filters.")
        for name in _WITHOUT_EFFECT:
            warn_if_set(name, arguments.pop(name, None))
        known = [option.name for option in fields(cls)]
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(f"A reader takes no argument {unknown[0]!r}. It takes {', '.join(known)}.")
        return cls(**arguments)

    def __post_init__(self) -> None:
        check_pool(self.reader_pool_type, self.workers_count)
        for name in ("results_queue_size", "shuffle_row_drop_partitions"):
            whole_number(name, getattr(self, name), 1)
        for name, minimum in (("num_epochs", 1), ("shard_count", 1), ("cur_shard", 0), ("seed", -(2**63))):
            optional_whole_number(name, getattr(self, name), minimum)
        shard, count = self.cur_shard, self.shard_count
        if (shard is None) != (count is None) or (shard or 0) >= (count or 1):
            raise ValueError(
                f"Pass cur_shard and shard_count together, with cur_shard below shard_count; got {shard} "
                f"and {count}."
            )
        wanted = self.schema_fields
        if isinstance(wanted, str | UnischemaField) or not isinstance(wanted, Iterable | None):
            raise ValueError(
                f"schema_fields must be a list of fields or patterns, or None; got {wanted!r}. "
                "N-grams are not offered."
            )
        if not isinstance(self.transform_spec, TransformSpec | None):
            raise ValueError(
                f"transform_spec must be a TransformSpec; got {self.transform_spec!r}. "
                "Wrap a function as TransformSpec(function)."
            )


def warn_if_set(argument: str, value: Any) -> None:
    reason, neutral = _WITHOUT_EFFECT[argument]
    if value is not None and value not in neutral:
        warn(f"{argument} has no effect: {reason}.")


def open_stored(urls: Urls, storage_options: Mapping[str, Any] | None, filesystem: Any = None) -> Dataset:
    """Open every column, whatever its type or nulls. A `filesystem` overrides `storage_options`."""
    if isinstance(filesystem, fsspec.AbstractFileSystem):
        texts = [os.fspath(url) for url in ([urls] if isinstance(urls, str | os.PathLike) else urls)]
        urls = [url if "://" in url else filesystem.unstrip_protocol(url) for url in texts]
        storage_options = filesystem.storage_options
    elif not isinstance(filesystem, pyarrow.fs.LocalFileSystem | None):
        raise ValueError(
            f"filesystem must be an fsspec file system; got a {type(filesystem).__name__}. "
            "Pass a full URL and storage_options instead."
        )
    return open_files(urls, storage_options=storage_options, raw=True)


def make_reader(
    dataset_url: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = ReaderOptions.reader_pool_type,
    workers_count: int = ReaderOptions.workers_count,
    **options: Any,
) -> "Reader":
    """A reader of single rows, decoded by the dataset's Unischema if it has one.

    Data past a limit is refused. A stored schema may have 8 MiB, 1,000,000 pickle instructions and 64 levels
    of nesting, and a field 31 dimensions. An image may have 67,108,864 pixels, a decoded cell 1 GiB, and a
    column's cells that are decoded together 4 GiB. Cells that hold pickled objects are refused too.

    `rowgroup_selector` and a remote pyarrow `filesystem` are refused. `pyarrow_serialize`,
    `zmq_copy_buffers`, `convert_early_to_numpy`, `shard_seed`, `hdfs_driver` and the `cache_` arguments have
    no effect.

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
        filters: `(column, operator, value)` conditions in pyarrow's form or an Expression, on any column.
        transform_spec: A `TransformSpec`.
        results_queue_size: The most pieces to decode ahead, if that is below `workers_count`.
        storage_options: Passed to the fsspec file system.
        filesystem: An fsspec file system, whose options are used instead.

    Returns:
        An iterator of namedtuples. Use it in a `with` block, which stops it at the end.

    Raises:
        NoDataAvailableError: There are fewer row groups than shards, or an endless reader has no rows.
        PetastormMetadataError: The stored schema is damaged or refused.
        TypeError: A keyword is unknown.
        ValueError: An argument is out of range, or the files cannot be read as one dataset.
    """
    chosen = ReaderOptions.of(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count, **options
    )
    return Reader(open_stored(dataset_url, chosen.storage_options, chosen.filesystem), chosen, batched=False)


def make_batch_reader(
    dataset_url_or_urls: Urls,
    schema_fields: Fields = None,
    reader_pool_type: str = ReaderOptions.reader_pool_type,
    workers_count: int = ReaderOptions.workers_count,
    **options: Any,
) -> "Reader":
    """A reader that yields each row group as an array for each column. A large one comes in several pieces.

    Its arguments, result and errors are those of `make_reader`. It does not apply a Unischema's codecs.

    A null is NaN among numbers, NaT among times, and otherwise None. Integers with a null come as float64, or
    as objects where that would round one. Structs and maps are left out unless `schema_fields` names them.
    """
    chosen = ReaderOptions.of(
        schema_fields=schema_fields, reader_pool_type=reader_pool_type, workers_count=workers_count, **options
    )
    dataset = open_stored(dataset_url_or_urls, chosen.storage_options, chosen.filesystem)
    return Reader(dataset, chosen, batched=True)


class Reader(BaseReader[Any]):
    """An iterator of namedtuples, from `make_reader` or `make_batch_reader`. `with` stops it at the end."""

    def __init__(
        self, dataset: Dataset, options: ReaderOptions, *, batched: bool, equal_shards: bool = False
    ) -> None:
        workers = Workers(options.reader_pool_type, options.workers_count)
        super().__init__(workers)
        self.dataset = dataset
        self.batched_output = self.is_batched_reader = batched
        self.num_epochs = options.num_epochs
        self.seed = secrets.randbits(63) if options.seed is None else int(options.seed) % 2**64

        self._options = options
        stored = _dataset_schema(dataset, batched)
        source = _chosen_schema(dataset, stored, options.schema_fields, batched)
        spec = options.transform_spec
        self.schema = source if spec is None else transform_schema(source, spec)
        if not self.schema.fields:
            raise ValueError(f"The TransformSpec leaves none of the fields {list(source.fields)}.")
        condition = Condition(options.filters, dataset.arrow_schema) if has_filters(options.filters) else None
        group_rows, selection = Selection(stored, batched, condition, options.predicate).prune(dataset)
        self._ranges = _shard(dataset, group_rows, options, equal_shards)
        self._columns = list(dict.fromkeys([*source.fields, *selection.columns]))
        dataset.groups.refuse_encrypted(self._columns)
        conversion = Conversion(source, self.schema, selection, spec or TransformSpec(), batched)
        self._convert = workers.offload(conversion)
        self._passes = itertools.count()
        self._footers: Footers = {}
        workers.add_pools(file=workers.threads, batch=workers.threads)

    def _stopped_error(self) -> Exception:
        return RuntimeError("The reader has been stopped. Read it inside its `with` block.")

    def join(self) -> None:
        """Wait for the reads and transformations that had begun.

        Raises:
            RuntimeError: The reader is neither stopped nor read to its end.
        """
        if self.stopped or not self.last_row_consumed:
            super().join()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self.join()

    def _read(self) -> Iterator[Any]:
        row = row_type(tuple(self.schema.fields))
        # The first piece of each range is read ahead. Most ranges have no other.
        started = self._workers.map("file", self._start_pieces, self._ordered_ranges(), _GROUPS_AHEAD)
        pieces = itertools.chain.from_iterable(started)
        ahead = min(self._workers.threads, self._options.results_queue_size)
        limit = max(3 * sum(rows.stop - rows.start for rows in self._ranges), _MIN_DROPPED_ROWS)
        dropped = 0
        for items, rows in self._workers.map("batch", self._convert, pieces, ahead):
            dropped = 0 if items else dropped + rows
            if self.num_epochs is None and dropped >= limit:
                raise NoDataAvailableError(
                    f"The predicate, filters or TransformSpec dropped {dropped:,} rows in a row, which is "
                    "every row of this shard, so an endless reader would never yield. Check their conditions."
                )
            yield from itertools.starmap(row, items)

    def _ordered_ranges(self) -> Iterator[tuple[int, RowRange]]:
        """Each range of each pass, in an order that follows from the seed and the pass alone."""
        for pass_index in itertools.islice(self._passes, self.num_epochs):
            order = np.arange(len(self._ranges))
            if self._options.shuffle_row_groups:
                np.random.default_rng((_GROUP_ORDER, pass_index, self.seed)).shuffle(order)
            yield from ((pass_index, self._ranges[position]) for position in order)

    def _start_pieces(self, task: tuple[int, RowRange]) -> Iterator[pa.Table]:
        pass_index, rows = task
        generator = np.random.default_rng((_ROW_ORDER, pass_index, rows.group, rows.start, self.seed))
        pieces = (piece for stored in self._stored(rows) for piece in self._cut(stored, generator))
        return itertools.chain([next(pieces)], pieces)

    def _stored(self, rows: RowRange) -> Iterator[pa.Table]:
        """The range's rows, in tables of about `PIECE_BYTES` at most."""
        cursor = Cursor(self.dataset, rows.group, self._columns, self._footers, self._workers)
        chunks: list[pa.RecordBatch] = []
        size, left = 0, rows.stop - rows.start
        for chunk in cursor.read(rows.start, rows.stop):
            chunks.append(chunk)
            size, left = size + chunk.nbytes, left - chunk.num_rows
            if size >= PIECE_BYTES or not left:
                whole, chunks, size = pa.Table.from_batches(chunks).combine_chunks(), [], 0
                yield whole

    def _cut(self, stored: pa.Table, generator: np.random.Generator) -> Iterator[pa.Table]:
        count = stored.num_rows
        limit = 2 * PIECE_BYTES if self.batched_output else _ROW_PIECE_BYTES
        parts = min(count, math.ceil(self._decoded_bytes(stored) / limit))
        if parts <= 1 and not self._options.shuffle_rows:
            yield stored
            return
        # Copies, since a slice that is sent to a process would carry all of `stored`.
        order = generator.permutation(count) if self._options.shuffle_rows else np.arange(count)
        for rows in np.array_split(order, max(parts, 1)):
            yield stored.take(as_arrow(rows))

    def _decoded_bytes(self, stored: pa.Table) -> int:
        """An estimate: images and sparse vectors grow many times over."""
        size = 0 if self.batched_output else _OBJECT_BYTES * stored.num_rows * stored.num_columns
        for name, cells in zip(stored.schema.names, stored.columns, strict=True):
            column = self.dataset.columns[name]
            if is_vector(cells.type):
                size += 8 * int(vector_sizes(one_chunk(cells)).sum())
            elif self.batched_output or column.encoded is None:
                size += cells.nbytes
            elif None in column.shape:
                size += cells.nbytes * _ASSUMED_COMPRESSION
            else:
                size += max(cells.nbytes, len(cells) * column.row_bytes)
        return size


def _shard(dataset: Dataset, group_rows: Array, options: ReaderOptions, equal: bool) -> list[RowRange]:
    """The reader's rows: an `equal` share of `group_rows`, or else every `shard_count`th row group."""
    available = dataset.num_rows if equal else int(np.count_nonzero(dataset.group_rows))
    if options.shard_count is not None and available < options.shard_count:
        raise NoDataAvailableError(
            f"{dataset.url} has {available:,} {'rows' if equal else 'row groups with rows'}, too few "
            f"for shard_count={options.shard_count}. Use fewer shards, or write more or smaller row groups."
        )
    shard, shards = options.cur_shard or 0, options.shard_count or 1
    ranges = stored_share(group_rows, shard, shards) if equal else whole_groups(group_rows)[shard::shards]
    if not ranges:
        message = f"This reader has no rows to read in {dataset.url}. Check its predicate, filters and shard."
        if options.num_epochs is None:
            raise NoDataAvailableError(message)
        warn(message)
    parts = []
    for group, start, stop, _ in ranges:
        count = min(options.shuffle_row_drop_partitions, stop - start)
        edges = [start + (stop - start) * part // count for part in range(count + 1)]
        parts += [RowRange(group, *pair) for pair in itertools.pairwise(edges)]
    return parts


def _dataset_schema(dataset: Dataset, batched: bool) -> Unischema:
    """The stored Unischema for a reader of rows. A batch reader gives columns as Parquet has them."""
    stored = dataset.arrow_schema
    if dataset.unischema is None:
        return Unischema("inferred_schema", map(inferred_field, stored))
    # A single file of a partitioned dataset is read without the folders above it.
    names = [name for name in dataset.unischema.fields if name in stored.names]
    if not names:
        raise PetastormMetadataError(
            f"The Petastorm schema of {dataset.url} has the fields {list(dataset.unischema.fields)}, but its "
            f"files have {stored.names}. Write the dataset again, or remove its _common_metadata file."
        )
    kept = [
        inferred_field(stored.field(name)) if batched else dataset.unischema.fields[name] for name in names
    ]
    return Unischema(name_of(dataset.unischema), kept)


def _chosen_schema(dataset: Dataset, schema: Unischema, wanted: Fields, batched: bool) -> Unischema:
    """The fields that `wanted` selects. By default these are all but the structs and maps."""
    stored = dataset.arrow_schema
    wanted = list(wanted or ())
    if not wanted:
        nested = [
            name for name in schema.fields if pa.types.is_nested(element_type(stored.field(name).type)[0])
        ]
        if nested:
            warn(
                f"Leaving out the struct and map columns {nested}. Name them in schema_fields to get them as "
                "Python objects."
            )
        chosen = Unischema(name_of(schema), [f for name, f in schema.fields.items() if name not in nested])
    else:
        chosen = schema.create_schema_view(wanted)
    if not chosen.fields:
        raise ValueError(f"schema_fields={wanted} leaves none of {list(schema.fields)} in {dataset.url}.")
    if batched and (encoded := [name for name in chosen.fields if dataset.columns[name].encoded]):
        warn(f"make_batch_reader gives the columns {encoded} as encoded bytes. make_reader decodes them.")
    return chosen
