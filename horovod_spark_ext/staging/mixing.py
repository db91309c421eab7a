"""Writes a shuffled copy of a dataset into the cache, with about 32 MiB of rows in each task.

It is an external shuffle. The rows are cut into runs, and each is shuffled and cut into slices. An exchange
then makes each new run from one slice of up to 64 old ones. After one exchange, or two above 2 GiB, every
run is an even sample of the whole table. Nothing in the copy depends on who ran the tasks, or in what order,
so one that was evicted comes back the same, and an interrupted run finds its place in it.
"""

from __future__ import annotations

import contextlib
import io
import logging
import posixpath
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders import Dataset
from data_loaders.decode.arrow import Array, as_arrow
from data_loaders.parquet.opening import shuffled_copy
from data_loaders.parquet.order import is_ordered
from data_loaders.storage import urls
from data_loaders.storage.files import Storage
from data_loaders.storage.retries import is_mount_fault, retried
from horovod_spark_ext.screen import Screen
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.cache.catalog import Manifest, StagedFile
from horovod_spark_ext.staging.request import ColumnStats
from horovod_spark_ext.staging.writer import ROW_GROUP_BYTES, ROW_GROUP_ROWS, parquet_writer, run_numbered
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.access import options_for
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

# This is part of a copy's key. Whatever changes the order of a copy's rows needs a new one.
VERSION = 1
RUN_BYTES = 32 << 20
FAN_IN = 64
FEWEST_ROW_GROUPS = 64

_SCRATCH = "_scratch"
_DRIVER_THREADS = 2
_REQUESTS = 8
_MOST_SPARK_TASKS = 2048


@contextlib.contextmanager
def mixed(
    dataset: Dataset,
    labels: Sequence[str],
    store: Store,
    spark: Any,
    *,
    all_columns: bool = False,
    fewest_row_groups: int = FEWEST_ROW_GROUPS,
    verbose: int = 0,
) -> Iterator[Dataset]:
    """Yield a shuffled copy, which is leased for the block, or the dataset itself if it is in no order.

    Args:
        dataset: The copy has its rows, without those that a split or `on_null` leaves out.
        labels: The columns whose order is checked most closely.
        store: Its cache holds the copy.
        spark: The session whose tasks write it. With None the driver does.
        all_columns: Whether the copy also has the files' columns that the dataset does not read.
        fewest_row_groups: The copy has at least this many, for a reader that gives workers whole ones.
        verbose: Whether to say that a copy is written.
    """
    groups = dataset.groups
    names = groups.schema.names if all_columns else list(dict.fromkeys(dataset.stored_names.values()))
    sources = [str(dataset.url), groups.paths, groups.file_sizes.tolist(), groups.versions]
    rows = [repr(dataset.filters), dataset.row_group_rows, list(dataset.columns), list(labels)]
    key = catalog.digest(["mixed", VERSION, sources, rows, names, fewest_row_groups])[: catalog.KEY_LENGTH]
    # A file system that gives no time or tag cannot show that an earlier copy still holds.
    is_reusable = None not in groups.versions

    def write(folder: str) -> Manifest:
        return _write(
            _Shuffle(dataset, names, store, folder, fewest_row_groups), spark, Screen(logger, verbose)
        )

    with contextlib.ExitStack() as on_exit, contextlib.ExitStack() as held:
        with catalog.lock_for(store, key):
            copy = catalog.find(store, key, held) if is_reusable else None
            if copy is None and is_ordered(dataset, labels):
                copy = catalog.add(store, key, held, write)
        if copy is None:
            yield dataset
            return
        # These run after the copy's lease ends and before its staged source's does, so a cache with room for
        # one dataset keeps the source.
        on_exit.callback(catalog.trim, store)
        if not is_reusable:
            on_exit.callback(catalog.discard, store, copy.name)
        url = copy.folders["train"]
        yield shuffled_copy(dataset, url, copy.manifest.files_of("train"), options_for(store, url))


def _write(shuffle: _Shuffle, spark: Any, screen: Screen) -> Manifest:
    store, folder, started = shuffle.store, shuffle.folder, time.monotonic()
    screen.say("The rows are stored in an order that batches would follow, so a shuffled copy is written.")
    run_tasks = partial(_run_tasks, spark if shuffle.runs > 1 else None, store)
    written = run_tasks(shuffle.cut, len(shuffle.pieces))
    for level in range(1, shuffle.exchanges + 1):
        written = run_tasks(partial(shuffle.exchange, level), shuffle.runs)
        shuffle.delete_scratch(level - 1)
    written.sort(key=lambda file: (len(file.name), file.name))
    manifest = Manifest(time.time(), written, {name: ColumnStats() for name in shuffle.names})
    if manifest.rows("train") != shuffle.dataset.num_rows or not catalog.is_intact(store, folder, manifest):
        raise FileNotFoundError(
            f"The driver does not see the rows that were written to {urls.redact(folder)}. The store "
            "must be shared by every node, and its listings must be up to date."
        )
    seconds = time.monotonic() - started
    screen.say(f"Shuffled {manifest.rows('train'):,} rows in {seconds:.1f} s.")
    screen.detail(f"The copy is at {urls.redact(folder)}")
    return manifest


def _run_tasks(
    spark: Any, store: Store, task: Callable[[int], list[StagedFile]], count: int
) -> list[StagedFile]:
    """Run the tasks numbered from 0 up to `count`, on Spark or in the driver, and return their files."""
    if spark is not None:
        return [StagedFile(**fields) for fields in run_numbered(spark, store, task, count, _MOST_SPARK_TASKS)]
    with ThreadPoolExecutor(_DRIVER_THREADS) as pool:  # After an error, `map` cancels the waiting tasks.
        return [file for some in pool.map(task, range(count)) for file in some]


@dataclass(frozen=True)
class _Piece:
    """Neighbouring row groups that one task reads, and the runs that it makes of them."""

    groups: list[int]
    first_run: int
    run_rows: list[int]


class _Shuffle:
    """The plan and its tasks. A file's name and content are fixed, so a repeated task does no harm."""

    def __init__(
        self, dataset: Dataset, names: list[str], store: Store, folder: str, fewest_row_groups: int
    ) -> None:
        self.dataset, self.names, self.store, self.folder = dataset, names, store, folder
        self.pieces = _pieces(dataset)
        self.runs = self.pieces[-1].first_run + len(self.pieces[-1].run_rows)
        self.exchanges = 0 if self.runs == 1 else 1 if self.runs <= FAN_IN else 2
        self._sets = -(-self.runs // FAN_IN)
        self._most_group_rows = min(max(dataset.num_rows // fewest_row_groups, 1), ROW_GROUP_ROWS)

    def delete_scratch(self, level: int) -> None:
        names = {f"{level}-{run}.arrow" for run in range(self.runs)}
        access.delete_own(self.store, urls.join(self.folder, _SCRATCH), names.__contains__)

    def _scratch(self, level: int, run: int) -> str:
        return urls.join(self.folder, _SCRATCH, f"{level}-{run}.arrow")

    def cut(self, number: int) -> list[StagedFile]:
        """Make the first runs from one piece of the dataset."""
        piece, dataset, footers = self.pieces[number], self.dataset, dict[str, Any]()
        chunks = (
            chunk.select(self.names)
            for group in piece.groups
            for chunk in dataset.groups.chunks(
                group, self.names, dataset.filters, dataset.chunk_rows, footers
            )
        )
        written, rest = [], None
        for run, rows in enumerate(piece.run_rows, piece.first_run):
            batches = []
            while rows:
                chunk = next(chunks) if rest is None else rest
                batches.append(chunk.slice(0, rows))
                rest = chunk.slice(rows) if chunk.num_rows > rows else None
                rows -= batches[-1].num_rows
            written += self._write_run(0, run, batches)
        return written

    def exchange(self, level: int, run: int) -> list[StagedFile]:
        """Make a run from its slice of each run in its set, as the level before left them."""
        members = self._set_of(level, run)
        storage = Storage(self.folder, options_for(self.store, self.folder))

        def read(member: int) -> pa.RecordBatch:
            path = storage.path(self._scratch(level - 1, member))
            size = retried(lambda: storage.fs.size(path), path)

            def read_slice() -> pa.RecordBatch:
                with storage.open(path, size) as file:
                    return pa.ipc.open_file(file).get_batch(members.index(run))

            return retried(read_slice, path, is_mount_fault)

        with ThreadPoolExecutor(1 if storage.is_local else _REQUESTS) as pool:
            batches = list(pool.map(read, members))
        return self._write_run(level, run, batches)

    def _set_of(self, level: int, run: int) -> range:
        """Return the runs that exchange slices: first those far apart, and then neighbours."""
        if level == 1:
            return range(run % self._sets, self.runs, self._sets)
        index = ((run + 1) * self._sets - 1) // self.runs
        return range(self.runs * index // self._sets, self.runs * (index + 1) // self._sets)

    def _write_run(self, level: int, run: int, batches: list[pa.RecordBatch]) -> list[StagedFile]:
        """Shuffle the rows, and write them for the next exchange or as a file of the copy."""
        schema = batches[0].schema
        columns = [pa.concat_arrays([batch.column(i) for batch in batches]) for i in range(len(schema))]
        batches.clear()  # So that the run is not held twice.
        rows = pa.RecordBatch.from_arrays(columns, schema=schema)
        generator = np.random.default_rng((VERSION, level, run))
        order = generator.permutation(rows.num_rows)
        if level < self.exchanges:
            count, content = len(self._set_of(level + 1, run)), io.BytesIO()
            # The rows that do not divide evenly must not always go to the same runs.
            edges = (len(order) * np.arange(count + 1) + generator.integers(count)) // count
            with pa.ipc.new_file(content, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as file:
                for start, stop in pairwise(edges):
                    file.write_batch(rows.take(as_arrow(order[start:stop])))
            self._save(self._scratch(level, run), content)
            return []
        return [self._write_parquet(run, rows, order)] if len(order) else []

    def _write_parquet(self, run: int, rows: pa.RecordBatch, order: Array) -> StagedFile:
        name = f"part-{run:05d}-000-{posixpath.basename(self.folder)[:12]}.parquet"
        count = max(-(-len(order) // self._most_group_rows), -(-rows.nbytes // ROW_GROUP_BYTES))
        content, group_rows, group_bytes = io.BytesIO(), [], []
        with parquet_writer(content, rows.schema) as writer:
            for positions in np.array_split(order, min(count, len(order))):
                group = rows.take(as_arrow(positions))
                writer.write_batch(group, row_group_size=len(positions))
                group_rows.append(len(positions))
                group_bytes.append(group.nbytes)
        size = self._save(urls.join(self.folder, "train", name), content)
        return StagedFile(name, size, group_rows, group_bytes, "train")

    def _save(self, url: str, content: io.BytesIO) -> int:
        try:
            access.write_bytes(self.store, url, content.getvalue())
        except OSError as error:
            raise OSError(
                f"The rows are stored in an order, and their shuffled copy cannot be written to "
                f"{urls.redact(self.folder)} ({type(error).__name__}: {error}). Use a store with room for "
                "twice the data, or write the rows in a random order."
            ) from error
        return content.tell()


def _pieces(dataset: Dataset) -> list[_Piece]:
    """Divide the dataset among tasks. Small row groups share a run, and a large one is cut into several."""
    groups = dataset.groups
    # Dictionary encoding can make a stored row far smaller than it is in memory. Shuffling takes 8 bytes.
    stored = groups.stored_bytes / np.maximum(groups.stored_rows, 1)
    sizes = dataset.group_rows * (np.maximum(stored, sum(dataset.cell_bytes.values())) + 8)
    neighbours: list[list[int]] = []
    size = 0.0
    for group in np.flatnonzero(dataset.group_rows).tolist():
        if not neighbours or size + sizes[group] > RUN_BYTES:
            neighbours.append([])
            size = 0.0
        neighbours[-1].append(group)
        size += sizes[group]
    pieces, first_run = [], 0
    for some in neighbours:
        rows = int(dataset.group_rows[some].sum())
        runs = min(int(-(-sizes[some].sum() // RUN_BYTES)), rows)
        pieces.append(_Piece(some, first_run, np.diff(rows * np.arange(runs + 1) // runs).tolist()))
        first_run += runs
    return pieces
