"""Rows a second from Parquet to tensors, with two reader threads."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import torch

BATCH_SIZE = 256
SHUFFLED_ROWS = 50_000
THREADS = 2
SECONDS = 6
# Rows that a loader has ready before its first batch would be a head start, so these are not timed.
UNTIMED_ROWS, UNTIMED_IMAGES = 2 * SHUFFLED_ROWS, 5_000
_PIECE_BYTES = 2**21  # pyarrow is slower on whole row groups, which do not fit in a cache.

torch.set_num_threads(1)  # As in a worker.


def ours(data: str, name: str, folder: str) -> dict[str, Any]:
    from data_loaders import BatchReader, open_dataset
    from data_loaders.pytorch_data_loaders import PytorchInfiniteAsyncDataLoader

    window = None if name == "images" else SHUFFLED_ROWS
    reader = BatchReader(open_dataset(f"{data}/{name}"), batch_size=BATCH_SIZE, shuffle_buffer_size=window)
    loader = PytorchInfiniteAsyncDataLoader(reader=reader, batch_size=BATCH_SIZE, shuffling_queue_capacity=0)
    return _rate(loader, UNTIMED_IMAGES if name == "images" else UNTIMED_ROWS)


def petastorm(data: str, name: str, folder: str, buffer: int = SHUFFLED_ROWS) -> dict[str, Any]:
    from petastorm import make_batch_reader, make_reader
    from petastorm.pytorch import BatchedDataLoader, DataLoader

    url = Path(data, name).as_uri()
    if name == "images":  # A buffer would hold them decoded, so only their row groups are shuffled.
        reader = make_reader(url, workers_count=THREADS, num_epochs=None, shuffle_rows=True)
        return _rate(DataLoader(reader, BATCH_SIZE), UNTIMED_IMAGES)
    reader = make_batch_reader(url, workers_count=THREADS, num_epochs=None, shuffle_rows=not buffer)
    return _rate(BatchedDataLoader(reader, BATCH_SIZE, shuffling_queue_capacity=buffer), UNTIMED_ROWS)


def decoding(data: str, name: str, folder: str) -> dict[str, Any]:
    """pyarrow alone: no shuffle, no batches and no tensors."""

    def read(path: Path) -> int:
        file = pq.ParquetFile(path, buffer_size=_PIECE_BYTES, pre_buffer=False)
        row_bytes = file.metadata.row_group(0).total_byte_size // file.metadata.row_group(0).num_rows
        return sum(map(len, file.iter_batches(_PIECE_BYTES // row_bytes, use_threads=False)))

    began, done = time.perf_counter(), 0
    with ThreadPoolExecutor(THREADS) as pool:
        while time.perf_counter() - began < SECONDS / 3:
            done += sum(pool.map(read, Path(data, name).glob("*.parquet")))
    return {"rate": done / (time.perf_counter() - began)}


def _rate(loader: Iterable[dict[str, Any]], untimed: int) -> dict[str, Any]:
    """Over as many rows again at least, since a slow loader gives them in bursts."""
    sizes = (len(next(iter(batch.values()))) for batch in loader)
    done = 0
    while done < untimed:
        done += next(sizes)
    began, done = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < SECONDS or done < untimed:
        done += next(sizes)
    return {"rate": done / seconds}
