"""Memory follows the window and the batch, never the dataset or its row groups."""

import gc
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.reading import read_in_fresh_process, vectors, write_files
from data_loaders import BatchReader, ColumnOptions, ValidationReader, open_dataset
from data_loaders.decode.columns import decode_batch
from data_loaders.reading import pipeline
from tests.reading.parquet import VECTOR, dense, sparse, write

MIB = 1 << 20


@pytest.fixture
def held_bytes():
    """A function that gives what NumPy, Python and Arrow hold beyond what they held at first."""
    gc.collect()
    arrow = pa.total_allocated_bytes()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes() - arrow
    tracemalloc.stop()


@pytest.mark.release
def test_a_huge_row_group_is_streamed(tmp_path):
    part = vectors(2500)
    peaks = []
    for copies in (5, 30):
        table = pa.concat_tables([part] * copies)
        pq.write_table(table, tmp_path / "a", len(table), use_dictionary=False, compression="none")
        assert pq.read_metadata(tmp_path / "a").num_row_groups == 1
        run = read_in_fresh_process(tmp_path / "a", window_bytes=4 * MIB)
        assert run.rows == len(table)
        peaks.append(run.peak_bytes)
        (tmp_path / "a").unlink()
    assert peaks[1] - peaks[0] < table.nbytes / 4


def test_fewer_row_groups_are_open_at_once_where_each_is_costly(tmp_path, monkeypatch, request):
    column = pa.array(np.random.default_rng(0).random(400_000))
    dataset = open_dataset(write(tmp_path / "a", {f"c{i}": column for i in range(10)}))
    held_bytes = request.getfixturevalue("held_bytes")

    def peak():
        with BatchReader(dataset, batch_size=5000, num_epochs=1, window_bytes=MIB) as reader:
            most = max(held_bytes() for _ in reader)
        reader.join()
        return most

    monkeypatch.setattr(pipeline, "_OPEN_GROUPS_BYTES", 20 * MIB)
    with_one_open = peak()
    monkeypatch.undo()
    assert with_one_open < peak() / 2


def test_ten_times_the_rows_take_at_most_a_fifth_more_memory(tmp_path):
    base, tenfold = (
        read_in_fresh_process(write_files(tmp_path / f"{files}", vectors(250), files), window_bytes=4 * MIB)
        for files in (40, 400)
    )
    assert tenfold.rows == 10 * base.rows
    assert tenfold.peak_bytes < 1.2 * base.peak_bytes


@pytest.mark.parametrize(
    "cell",
    [[0.5] * 1000, "a long repeated text " * 400, dense(*[0.5] * 1000)],
    ids=["array", "text", "vector"],
)
def test_the_window_is_bounded_by_decoded_bytes_however_well_rows_compress(tmp_path, cell, request):
    cells = pa.array([cell] * 25, VECTOR if isinstance(cell, dict) else None)
    path = write(tmp_path / "a", {"x": pa.chunked_array([cells] * 160)}, row_group_size=25)
    assert path.stat().st_size < 4 * MIB < 160 * cells.nbytes / 7
    dataset = open_dataset(path)
    held_bytes = request.getfixturevalue("held_bytes")
    with BatchReader(dataset, batch_size=16, num_epochs=1, window_bytes=MIB) as reader:
        # Three windows, and a row group in each of 16 lanes.
        assert max(held_bytes() for _ in reader) < 12 * MIB


def test_long_sparse_vectors_are_dense_only_a_few_batches_at_a_time(tmp_path, held_bytes):
    size = 1_000_000
    cells = pa.array([sparse(size, {i: 1.0, i + 1: 2.0, size - 1: 3.0}) for i in range(500)], VECTOR)
    dataset = open_dataset(write(tmp_path / "a", {"x": cells, "id": range(500)}))
    for reader in (BatchReader(dataset, batch_size=2), ValidationReader(dataset, batch_size=2)):
        with reader:
            for x, ids in islice(reader, 3):
                assert [np.flatnonzero(row).tolist() for row in x] == [[i, i + 1, size - 1] for i in ids]
                assert held_bytes() < 8 * x.nbytes
        reader.join()


def test_a_stopped_reader_lets_go_of_its_rows(tmp_path, held_bytes):
    reader = BatchReader(open_dataset(write(tmp_path / "a", {"id": np.zeros(MIB)})), batch_size=2)
    next(reader)
    assert held_bytes() > 8 * MIB
    reader.stop()
    reader.join()
    assert held_bytes() < 2 * MIB


def test_a_batch_past_the_limit_is_refused_before_it_is_allocated(tmp_path):
    table = pa.table({"x": pa.array([sparse(2**31 - 1, {0: 1.0})] * 64, VECTOR), "short": [[1]] * 64})
    dataset = open_dataset(write(tmp_path / "a", table))
    message = r"64 rows of column '(x|short)'.* GiB once decoded, and the limit is 4 GiB"
    with pytest.raises(ValueError, match=message):
        BatchReader(dataset, batch_size=64)
    with pytest.raises(ValueError, match=message):
        decode_batch(table, ColumnOptions())
    with pytest.raises(ValueError, match=message):
        decode_batch(table.select(["short"]), ColumnOptions(pad_to={"short": 10**9}))
