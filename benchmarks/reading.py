"""The reader at scale, as a Markdown table: python -m benchmarks.reading [--small]

It needs 3 GB in the temporary folder. The files are freshly written, so they come from the page cache.
"""

import argparse
import multiprocessing
import os
import pickle
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_loaders import BatchReader, open_dataset

BATCH_SIZE = 256
WIDTH = 846
SCALAR_COLUMNS = 40
HUGE_COLUMNS = 240
FILES = 10
ROW_GROUP_BYTES = 4 << 20  # as staging writes them
RANKS = 1024


class Pass(NamedTuple):
    rows: int
    seconds: float
    peak_bytes: int


def scalars(rows: int) -> pa.Table:
    values = np.random.default_rng(0).random((SCALAR_COLUMNS, rows), np.float32)
    return pa.table({f"c{index}": column for index, column in enumerate(values)})


def vectors(rows: int) -> pa.Table:
    values = np.random.default_rng(0).random(rows * WIDTH, np.float32)
    features = pa.ListArray.from_arrays(np.arange(0, len(values) + 1, WIDTH, dtype=np.int32), values)
    return pa.table({"features": features, "label": values[:rows]})


def write_files(folder: Path, table: pa.Table, files: int, group_rows: int = 0) -> Path:
    """`files` names for one file. The reader does the same work as for distinct ones."""
    folder.mkdir()
    group_rows = group_rows or ROW_GROUP_BYTES * len(table) // table.nbytes
    pq.write_table(table, folder / "0.parquet", group_rows, use_dictionary=False)
    for index in range(1, files):
        os.link(folder / "0.parquet", folder / f"{index}.parquet")
    return folder


def write_one_row_group(path: Path, table: pa.Table, copies: int) -> Path:
    """With pyarrow's default encoding and compression."""
    pq.write_table(pa.concat_tables([table] * copies), path, row_group_size=copies * len(table))
    return path


def read_in_fresh_process(path: Path, **arguments: Any) -> Pass:
    """One shuffled pass, in a process that imports no framework."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_read_once, path, arguments).result()


def _read_once(path: Path, arguments: dict[str, Any]) -> Pass:
    start = time.perf_counter()
    with BatchReader(
        open_dataset(path), **{"batch_size": BATCH_SIZE, "num_epochs": 1, **arguments}
    ) as reader:
        rows = sum(len(batch[0]) for batch in reader)
    return Pass(rows, time.perf_counter() - start, _peak_bytes())


def _peak_bytes() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux starts a child's ru_maxrss at its parent's size.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def planning(root: Path, scale: float) -> Iterator[tuple[str, str]]:
    """The CPU time of one rank, from the pickled dataset that it is sent to its first batch."""
    folder = root / "groups"
    folder.mkdir()
    pq.write_table(pa.table({"id": np.arange(1_000_000)}), folder / "0.parquet", 1000)
    for index in range(1, int(1000 * scale)):
        os.link(folder / "0.parquet", folder / f"{index}.parquet")
    dataset = open_dataset(folder)
    shipped, tenth = pickle.dumps(dataset), dataset.num_rows // 10
    starts: dict[str, list[tuple[int, int]]] = {
        "at the start": [],
        "after one resize": [(tenth, 2 * RANKS)],
        "after eight resizes in one pass": [(tenth * index, RANKS + index) for index in range(1, 9)],
    }
    for name, resizes in starts.items():
        began = time.process_time()
        with BatchReader(
            pickle.loads(shipped),
            batch_size=BATCH_SIZE,
            rank=RANKS // 2,
            world_size=RANKS,
            start_row=tenth * len(resizes),
            resizes=resizes,
            shuffle_buffer_size=50_000,
            reader_pool_type="dummy",
        ) as reader:
            next(reader)
        what = f"First batch of one of {RANKS:,} ranks on {len(dataset.row_group_rows):,} row groups, {name}"
        yield what, f"{time.process_time() - began:.2f} s of CPU"


def measurements(root: Path, scale: float) -> Iterator[tuple[str, str]]:
    part = vectors(int(100_000 * scale) // FILES)
    wide = write_files(root / "wide", part, FILES)
    base, tenfold = map(read_in_fresh_process, (wide, write_files(root / "tenfold", part, 10 * FILES)))
    for run in (base, tenfold):
        yield f"One pass over {run.rows:,} rows of {WIDTH} values", _cost(run)
    ratios = tenfold.seconds / base.seconds, tenfold.peak_bytes / base.peak_bytes
    yield "Ten times the rows", "{:.1f} x the time, {:.2f} x the memory".format(*ratios)

    huge = write_one_row_group(root / "huge.parquet", part, 60)
    yield _streaming(huge, f"{WIDTH} float32 values")
    huge.unlink()
    column = np.random.default_rng(0).random(int(1_000_000 * scale))
    write_one_row_group(huge, pa.table({f"c{index}": column for index in range(HUGE_COLUMNS)}), 1)
    yield _streaming(huge, f"{HUGE_COLUMNS} float64 columns")

    many = write_files(root / "many", scalars(10), int(10_000 * scale))
    start = time.perf_counter()
    files = len(open_dataset(many).paths)
    yield f"Opening {files:,} files of {SCALAR_COLUMNS} columns", f"{time.perf_counter() - start:.1f} s"
    yield from planning(root, scale)


def _streaming(path: Path, contents: str) -> tuple[str, str]:
    name = f"One pass over a single row group of {path.stat().st_size / 1e9:.2f} GB, {contents}"
    return name, _cost(read_in_fresh_process(path))


def _cost(run: Pass) -> str:
    return f"{run.seconds:.1f} s, peak {run.peak_bytes / 2**20:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a smoke run on a hundredth of the data")
    scale = 0.01 if parser.parse_args().small else 1
    print(f"| Batches of {BATCH_SIZE}, 2 reader threads | Result |\n|---|---|")
    with tempfile.TemporaryDirectory() as root:
        for name, result in measurements(Path(root), scale):
            print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
