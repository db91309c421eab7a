"""The training and validation readers, with the Petastorm library in place of the read plan."""

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from data_loaders.dataset import Dataset
from data_loaders.decoding import NonFiniteReport, non_finite
from data_loaders.petastorm_shards import Shard, deal, row_groups
from data_loaders.pipeline import WINDOW_BYTES, Pipeline
from data_loaders.read_plan import batch_sizes, rows_before, validation_steps
from data_loaders.readers import BatchReader, ValidationReader
from data_loaders.rows import Rows, between, count, recut, take
from data_loaders.validation_rounds import ValidationRounds
from data_loaders.windows import deferred_columns


def exact_steps(dataset: Dataset, batch_size: int, world_size: int) -> int:
    """The validation batches that the largest shard needs, and so every rank takes."""
    return validation_steps(max(shard.rows for shard in deal(dataset, world_size)), batch_size, 1)


class _Source:
    """One shard's rows, decoded as far as the pipeline expects."""

    def __init__(self, pipeline: Pipeline, dataset: Dataset, shard: Shard, threads: int) -> None:
        self.shard = shard
        self._pipeline = pipeline
        self._dataset = dataset
        self._threads = threads
        self._deferred = deferred_columns(dataset, pipeline.transformation is not None)
        self._report = NonFiniteReport()
        self._groups: Generator[Rows, None, None] | None = None

    def windows(self, sizes: Iterable[int], seed: int | None = None, in_order: bool = True) -> Iterator[Rows]:
        """The stream from its start, cut to these sizes."""
        threads = min(self._threads, 1) if in_order else self._threads
        self._groups = groups = row_groups(self._dataset, self.shard, seed=seed, threads=threads)
        with contextlib.closing(groups):
            yield from recut(map(self._decoded, groups), sizes)

    def close(self) -> None:
        # Stopping Petastorm under a thread that waits for it would hang that thread, which stops it itself.
        if self._groups is not None:
            with contextlib.suppress(ValueError):
                self._groups.close()

    def _decoded(self, cells: Rows) -> Rows:
        self._pipeline.stop.check()
        rows = dict(cells)
        for name in cells.keys() - self._deferred:
            rows[name] = self._dataset._decoder.decode(name, cells[name])
            self._report.add(name, non_finite(rows[name]), count(cells))
        return rows


def _threads(arguments: dict[str, Any]) -> int:
    return 0 if arguments.get("reader_pool_type") == "dummy" else int(arguments.get("workers_count", 2))


def _copy(rows: Rows) -> Rows:
    return take(rows, np.arange(count(rows)))


class PetastormBatchReader(BatchReader):
    """A `BatchReader` whose rank loops over one shard. Rows of a small shard come up more often.

    `resizes` change nothing: shards follow from the number of ranks, and are not passes over the dataset.
    """

    def __init__(self, dataset: Dataset, **arguments: Any) -> None:
        super().__init__(dataset, **arguments)
        shard = deal(dataset, self.world_size)[self.rank]
        if not shard.rows:  # Every row group of the shard has fewer rows than ranks that share it.
            shard = deal(dataset, self.world_size)[shard.index]
        self._source = _Source(self._pipeline, dataset, shard, _threads(arguments))
        self._shuffle = arguments.get("shuffle", True)
        window_rows = self._shuffle and arguments.get("shuffle_buffer_size")
        window_rows = window_rows or max(1, int(WINDOW_BYTES / self._pipeline.row_bytes))
        self._window_rows = shard.rows if arguments.get("inmemory_cache_all") else window_rows

    def stop(self) -> None:
        super().stop()
        self._source.close()

    def _blocks(self) -> Iterator[Rows]:
        rows = self._source.shard.rows
        parts = -(-rows // self._window_rows)
        sizes = np.diff(np.arange(parts + 1) * rows // parts).tolist()
        seed = self.seed if self._shuffle else None
        windows: Iterator[Rows]
        if parts == 1:
            windows = itertools.repeat(*list(self._source.windows(sizes, seed)))
        else:
            windows = self._source.windows(itertools.cycle(sizes), seed, in_order=False)
        # Petastorm keeps one order of row groups for all passes, so a resume reads past part of one only.
        passes, skip = divmod(rows_before(self._start_row, self.rank, self.world_size), rows)
        for number, window in enumerate(windows, passes * parts):
            self._pipeline.stop.check()
            size = count(window)
            generator = np.random.default_rng((self.seed % 2**64, self.rank, number))
            order = generator.permutation(size) if self._shuffle else np.arange(size)
            if skip < size:
                yield take(window, order[skip:])
            skip = max(skip - size, 0)


class _ShardRounds(ValidationRounds):
    """Rounds over a shard. A rank whose shard is short ends each with small batches, and then fillers."""

    def __init__(self, reader: ValidationReader, source: _Source, keep_in_memory: bool) -> None:
        dataset, batch_size, size = reader.dataset, reader.batch_size, reader.world_size
        super().__init__(reader._pipeline, dataset, reader.rank, size, batch_size, reader.steps, False)
        self._source = source
        exact = batch_sizes(source.shard.rows, exact_steps(dataset, batch_size, size), batch_size)
        self._cut(list(exact), reader.steps, keep_in_memory)

    def _blocks(self) -> Iterator[Rows]:
        if self._in_memory:
            (held,) = self._source.windows(self._runs[:1])
            yield from (_copy(between(held, 0, rows)) for rows in itertools.cycle(self._runs))
        for rows in itertools.cycle(self._runs):
            sizes = batch_sizes(rows, -(-rows // self._window_rows), self._window_rows)
            yield from map(_copy, self._source.windows(sizes))


class PetastormValidationReader(ValidationReader):
    """A `ValidationReader` over shards. By default every rank has `exact_steps(...)` batches."""

    def __init__(self, dataset: Dataset, *, steps: int | None = None, **arguments: Any) -> None:
        super().__init__(dataset, steps=steps, **arguments)
        self.steps = steps or exact_steps(dataset, self.batch_size, self.world_size)
        shard = deal(dataset, self.world_size)[self.rank]
        self._source = _Source(self._pipeline, dataset, shard, _threads(arguments))
        self._rounds = _ShardRounds(self, self._source, arguments.get("inmemory_cache_all", False))

    def stop(self) -> None:
        super().stop()
        self._source.close()
