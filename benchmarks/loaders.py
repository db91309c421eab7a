"""Rows a second from Parquet to tensors, with two reader threads: in the first pass, and in later ones."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.dataset as ds
import torch

BATCH_SIZE = 256
SHUFFLED_ROWS = 50_000
THREADS = 2
LATER_SECONDS = 2

torch.set_num_threads(1)  # As in a worker.


def ours(data: str, name: str, folder: str) -> dict[str, Any]:
    from data_loaders import BatchReader, open_dataset
    from data_loaders.pytorch_data_loaders import PytorchInfiniteAsyncDataLoader

    def make(path: Path) -> Iterable[dict[str, Any]]:
        window = None if name == "images" else SHUFFLED_ROWS
        reader = BatchReader(open_dataset(str(path)), batch_size=BATCH_SIZE, shuffle_buffer_size=window)
        return PytorchInfiniteAsyncDataLoader(
            reader=reader, batch_size=BATCH_SIZE, shuffling_queue_capacity=0
        )

    first, sizes = _first_pass(make, Path(data, name))
    return {"first": first, "later": _rate(sizes, seconds=LATER_SECONDS)}


def petastorm(data: str, name: str, folder: str) -> dict[str, Any]:
    from petastorm import make_batch_reader, make_reader
    from petastorm.pytorch import BatchedDataLoader, DataLoader

    def make(path: Path) -> Iterable[dict[str, Any]]:
        if name == "images":  # A buffer would hold them decoded, so only their row groups are shuffled.
            reader = make_reader(path.as_uri(), workers_count=THREADS, num_epochs=None, shuffle_rows=True)
            return DataLoader(reader, BATCH_SIZE)
        reader = make_batch_reader(path.as_uri(), workers_count=THREADS, num_epochs=None)
        return BatchedDataLoader(reader, BATCH_SIZE, shuffling_queue_capacity=SHUFFLED_ROWS)

    return {"first": _first_pass(make, Path(data, name))[0]}


def gather(data: str, name: str, folder: str) -> dict[str, Any]:
    """The floor: all columns are one block in a mapped file, and a batch is one gather and one tensor."""
    table = ds.dataset(Path(data, name)).to_table()
    columns = (each.combine_chunks() for each in table.columns)
    flat = [(each.flatten() if hasattr(each, "flatten") else each).to_numpy() for each in columns]
    np.save(path := Path(folder, "rows.npy"), np.hstack([each.reshape(len(table), -1) for each in flat]))
    rows, generator = np.asarray(np.load(path, mmap_mode="r")), np.random.default_rng(0)
    orders = (generator.permutation(len(rows)) for _ in itertools.count())
    sizes = (
        len(torch.from_numpy(rows.take(order[start : start + BATCH_SIZE], axis=0)))
        for order in orders
        for start in range(0, len(rows), BATCH_SIZE)
    )
    _rate(sizes, rows=len(rows))  # This maps the pages.
    return {"later": _rate(sizes, seconds=LATER_SECONDS)}


def _first_pass(make: Callable[[Path], Iterable[dict[str, Any]]], path: Path) -> tuple[float, Iterator[int]]:
    """The rate from before the loader is made until it has given a pass, and the sizes of further batches."""
    rows, began = ds.dataset(path).count_rows(), time.perf_counter()
    sizes = (len(next(iter(batch.values()))) for batch in make(path))
    _rate(sizes, rows=rows)
    return rows / (time.perf_counter() - began), sizes


def _rate(sizes: Iterator[int], *, rows: float = math.inf, seconds: float = math.inf) -> float:
    began, done = time.perf_counter(), 0
    while done < rows and time.perf_counter() - began < seconds:
        done += next(sizes)
    return done / (time.perf_counter() - began)
