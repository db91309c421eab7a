"""The training and validation readers with the Petastorm library in place of our read plan.

Petastorm reads each rank's row groups. Decoding, transformations and batching stay those of `reading`.
"""

import contextlib
import io
import itertools
import re
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from keyword import iskeyword
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array, is_nested
from data_loaders.decode.rows import Rows, recut, row_count, take
from data_loaders.parquet.dataset import Dataset
from data_loaders.parquet.row_groups import PageChecksums, column_chunks, start_of
from data_loaders.plan import batch_sizes, rows_before, validation_steps
from data_loaders.reading.pipeline import Pipeline
from data_loaders.reading.readers import BatchReader, RankReader, ValidationReader

_TRAILER_BYTES = 8


@dataclass(frozen=True)
class Shard:
    """Petastorm's shard `index` of `count`, and the `part` of each row group in it that is this rank's."""

    index: int
    count: int
    part: slice
    rows: int


def deal(dataset: Dataset, world_size: int) -> list[Shard]:
    """Each rank's shard. Petastorm gives row group i to shard i mod count, and hangs on one with no rows.

    So there are only as many shards as can all have rows, and ranks that share one divide its rows.
    """
    sizes = dataset.group_rows[np.isin(dataset.groups.files, _files_with_rows(dataset))]
    count = next(n for n in range(world_size, 0, -1) if all(sizes[i::n].any() for i in range(n)))
    shards = []
    for rank in range(world_size):
        turn, index = divmod(rank, count)
        sharers = len(range(index, world_size, count))
        rows = int(((sizes[index::count] - turn + sharers - 1) // sharers).sum())
        shards.append(Shard(index, count, slice(turn, None, sharers), rows))
    return shards


def check_readable(dataset: Dataset) -> None:
    """Raises for what Petastorm would leave out, or read differently from `Dataset`."""
    if dataset.filters:
        raise ValueError(
            "Petastorm reads whole row groups, so it cannot split Parquet for validation or drop its rows "
            "with nulls. Nor can it leave out a part of a file, for filters or a table's deleted rows. Pass "
            "val_path and data without nulls, or use fit(df) or the native reader."
        )
    table = dataset.groups.table
    for name, stored in dataset.stored_names.items():
        if stored in dataset.groups.partitions:
            raise _refusal(name, "it is a partition column", "Use fit(df)")
        if table is not None and any(names.get(stored) != stored for names in table.stored_as):
            raise _refusal(name, "some of the table's files lack it or name it otherwise", "Use fit(df)")
        if is_nested(dataset.columns[name].stored_type) or "." in stored:
            raise _refusal(
                name, "it is a struct or a map, or has a dot", "Select it as plainly named columns"
            )
        if not stored.isidentifier() or iskeyword(stored) or stored.startswith("_"):
            raise _refusal(name, "its name cannot be a field of a namedtuple", "Rename it")
        if name in dataset.ragged:
            raise _refusal(name, "its arrays differ in length", "Use fit(df) with pad_to")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with _opened(dataset, _files_with_rows(dataset)[:1], reader_pool_type="dummy") as reader:
                known = reader.schema.fields
        except RuntimeError as error:
            if "No fields matching" not in str(error):
                raise
            known = {}
    for name, stored in dataset.stored_names.items():
        if stored not in known:
            stored_type = dataset.columns[name].stored_type
            raise _refusal(name, f"it is stored as {stored_type}", "Write it as a number or a flat list")


@contextmanager
def _opened(dataset: Dataset, files: Sequence[int], **arguments: Any) -> Generator[Any, None, None]:
    """Given files and not their folder, Petastorm reads no others, and does not unpickle a stored schema."""
    from petastorm import make_batch_reader

    # It calls pyarrow's old dataset API for each row group.
    warnings.filterwarnings("ignore", category=FutureWarning, module=r"petastorm\.")
    # Petastorm parses each path as a URL, and would cut it at a "#".
    names = {quote(f"/{dataset.paths[file].lstrip('/')}"): file for file in files}
    reader = make_batch_reader(
        [f"file://{name}" for name in names],
        schema_fields=[f"{re.escape(name)}$" for name in dataset.stored_names.values()],
        filesystem=_old_file_system(dataset, names),
        **arguments,
    )
    try:
        yield reader
    finally:
        reader.stop()  # Its own exit waits for reads under way, and prints.


def _old_file_system(dataset: Dataset, files: Mapping[str, int]) -> Any:
    """The dataset's storage. From pyarrow 11, Petastorm fails on any file system not of this old class."""
    from pyarrow.filesystem import FileSystem

    verified: set[int] = set()

    class Files(FileSystem):  # type: ignore[misc]
        def isdir(self, path: str) -> bool:
            return False

        def isfile(self, path: str) -> bool:
            return path in files

        def open(self, path: str, mode: str = "rb") -> pa.NativeFile:
            return pa.PythonFile(_VerifiedFile(dataset, files[path], verified), mode="r")

    return Files()


class _VerifiedFile(io.RawIOBase):
    """Petastorm checks no page's checksum, so a row group's are verified when it first reads from it.

    `verified` holds the row groups that need no further check, and is shared by a reader's files.
    """

    def __init__(self, dataset: Dataset, file: int, verified: set[int]) -> None:
        groups = dataset.groups
        self._dataset, self._number, self._verified = dataset, file, verified
        self._file = groups.storage.open(groups.paths[file], int(groups.file_sizes[file]))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        groups, position = self._dataset.groups, self.tell()
        first, stop = groups.first_groups[self._number : self._number + 2].tolist()
        # Only the footer is read up to the end of the file.
        is_rows = position + size < groups.file_sizes[self._number] - _TRAILER_BYTES
        if is_rows and not self._verified.issuperset(range(first, stop)):
            group = first + int(np.searchsorted(self._starts, position, side="right")) - 1
            if group >= first and group not in self._verified:
                PageChecksums(groups.paths[self._number], self._file, self._chunks(group - first)).verify()
                self._file.seek(position)
                self._verified.add(group)
        return bytes(self._file.read(None if size < 0 else size))

    def close(self) -> None:
        self._file.close()
        super().close()

    @cached_property
    def _footer(self) -> Any:
        return self._dataset.groups.footer(self._number, {})

    def _chunks(self, index: int) -> list[Any]:
        return column_chunks(self._footer, index, self._dataset.stored_names.values())

    @cached_property
    def _starts(self) -> Array:
        """Where each of the file's row groups begins to be read. An empty one may have no offset."""
        groups = map(self._chunks, range(self._footer.num_row_groups))
        starts = [min(start_of(chunk) or sys.maxsize for chunk in chunks) for chunks in groups]
        return np.minimum.accumulate(starts[::-1])[::-1]


def _files_with_rows(dataset: Dataset) -> list[int]:
    files: list[int] = np.unique(dataset.groups.files[dataset.group_rows > 0]).tolist()
    return files


def _cells(values: Array, stored_type: pa.DataType) -> pa.Array:
    """Petastorm's arrays as Arrow again, so that both engines decode alike."""
    if values.ndim == 1:
        return pa.array(values).cast(stored_type)
    offsets = pa.array(np.arange(len(values) + 1) * values.shape[1], pa.int32())
    return pa.ListArray.from_arrays(offsets, _cells(values.ravel(), stored_type.value_type))


def _refusal(name: str, reason: str, fix: str) -> ValueError:
    return ValueError(f"Petastorm cannot read column {name!r}: {reason}. {fix}, or use the native reader.")


def exact_steps(dataset: Dataset, batch_size: int, world_size: int) -> int:
    """The validation batches that the largest shard needs, and so every rank takes."""
    return validation_steps(max(shard.rows for shard in deal(dataset, world_size)), batch_size, 1)


@dataclass
class _Source:
    """Gives a reader the rows of a Petastorm shard, decoded as far as its pipeline expects."""

    pipeline: Pipeline
    groups: Generator[Rows, None, None] | None = None  # The latest stream, which a stopped reader closes.

    def windows(
        self, shard: Shard, sizes: Iterable[int], seed: int | None = None, in_order: bool = True
    ) -> Iterator[Rows]:
        """The shard's stream from its start, cut to these sizes. Only one thread keeps the order fixed."""
        threads = self.pipeline.workers.threads
        self.groups = self._row_groups(shard, seed, min(threads, 1) if in_order else threads)
        with contextlib.closing(self.groups) as groups:
            yield from recut(groups, sizes)

    def _row_groups(self, shard: Shard, seed: int | None, threads: int) -> Generator[Rows, None, None]:
        """The rank's part of each row group, for ever."""
        dataset = self.pipeline.dataset
        with _opened(
            dataset,
            _files_with_rows(dataset),
            cur_shard=shard.index,
            shard_count=shard.count,
            num_epochs=None,  # Even for one pass, since a finite reader can end before its last rows.
            shuffle_row_groups=seed is not None,
            seed=None if seed is None else seed % 2**63 + 1,  # Petastorm takes 0 for no seed.
            reader_pool_type="thread" if threads else "dummy",
            workers_count=max(threads, 1),
        ) as reader:
            for group in reader:
                self.pipeline.workers.raise_if_stopped()
                rows = {}
                for name, column in dataset.columns.items():
                    values = getattr(group, dataset.stored_names[name])[shard.part]
                    cells = _cells(values, column.stored_type)
                    is_deferred = name in self.pipeline.deferred
                    rows[name] = cells if is_deferred else self.pipeline.decode(name, cells)
                yield rows


class _ShardReader(RankReader):
    @cached_property
    def _source(self) -> _Source:
        return _Source(self._pipeline)

    def _measured(self, columns: Sequence[str]) -> list[str]:
        if columns:
            raise ValueError("Petastorm cannot group rows by length. Use the native reader.")
        return []

    def stop(self) -> None:
        super().stop()
        # A generator that another thread is running refuses to close. Stopping Petastorm under that thread
        # would hang it, so it is left to stop Petastorm itself.
        if self._source.groups is not None:
            with contextlib.suppress(ValueError):
                self._source.groups.close()


class PetastormBatchReader(_ShardReader, BatchReader):
    """A `BatchReader` whose rank loops over one shard. Rows of a small shard come up more often.

    `resizes` change nothing: shards follow from the number of ranks, and are not passes over the dataset.
    """

    def _blocks(self) -> Iterator[Rows]:
        shards = deal(self.dataset, self.world_size)
        shard = shards[self.rank]
        if not shard.rows:  # Every row group of the shard has fewer rows than ranks that share it.
            shard = shards[shard.index]
        parts = 1 if self._inmemory_cache_all else -(-shard.rows // self._window_rows)
        sizes = np.diff(np.arange(parts + 1) * shard.rows // parts).tolist()
        seed = self.seed if self._shuffle else None
        windows: Iterator[Rows]
        if parts == 1:
            windows = itertools.repeat(*list(self._source.windows(shard, sizes, seed)))
        else:
            windows = self._source.windows(shard, itertools.cycle(sizes), seed, in_order=False)
        # Petastorm keeps one order of row groups for all passes, so a resume reads past part of one only.
        passes, skip = divmod(rows_before(self._position.row, self.rank, self.world_size), shard.rows)
        for number, window in enumerate(windows, passes * parts):
            self._workers.raise_if_stopped()
            size = row_count(window)
            generator = np.random.default_rng((self.seed % 2**64, self.rank, number))
            order = generator.permutation(size) if self._shuffle else np.arange(size)
            if skip < size:
                yield take(window, order[skip:])
            skip = max(skip - size, 0)


class PetastormValidationReader(_ShardReader, ValidationReader):
    """A `ValidationReader` over shards. By default every rank has `exact_steps(...)` batches.

    A rank whose shard is short ends each round with small batches, and then fillers.
    """

    def _exact_sizes(self) -> Iterator[int]:
        steps = exact_steps(self.dataset, self.batch_size, self.world_size)
        return batch_sizes(deal(self.dataset, self.world_size)[self.rank].rows, steps, self.batch_size)

    def _blocks(self) -> Iterator[Rows]:
        shard = deal(self.dataset, self.world_size)[self.rank]
        source, runs, size = self._source, itertools.cycle(self._runs), self._window_rows
        if self._in_memory:
            (held,) = source.windows(shard, self._runs[:1])
            return (take(held, np.arange(rows)) for rows in runs)
        windows = (source.windows(shard, batch_sizes(rows, -(-rows // size), size)) for rows in runs)
        # The windows are copied, because decoded columns can be read-only views.
        return (take(each, np.arange(row_count(each))) for each in itertools.chain.from_iterable(windows))
