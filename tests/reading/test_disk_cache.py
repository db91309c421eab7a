"""Decoded rows are kept on disk, and nobody can tell from the batches."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from data_loaders import (
    BatchReader,
    ColumnOptions,
    GlobalBatchReader,
    Preprocessing,
    Transformation,
    ValidationReader,
    open_dataset,
)
from data_loaders.decode.structs import cells_of
from data_loaders.reading import cache_folders, pipeline
from tests.reading.parquet import VECTOR, dense, flat, id_batches, read_all, sparse, write

WIDE = {"window_bytes": 200_000}  # Of `wide`, a tenth.


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The host's temporary folder, outside Spark. Even small datasets are worth a file."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.delenv("SPARK_LOCAL_DIRS", raising=False)
    monkeypatch.delenv(cache_folders.KEEPER_VARIABLE, raising=False)
    monkeypatch.setattr(pipeline, "_SMALL_BYTES", 0)
    return folder


@pytest.fixture
def kept(monkeypatch):
    """Files outlast their readers, as they do under an estimator."""
    monkeypatch.setenv(cache_folders.KEEPER_VARIABLE, str(os.getpid()))


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of the chunks that readers have decoded from Parquet."""
    sizes, read_chunks = [], pipeline.read_chunks

    def counting(*arguments):
        for chunk in read_chunks(*arguments):
            sizes.append(chunk.num_rows)
            yield chunk

    monkeypatch.setattr(pipeline, "read_chunks", counting)
    return sizes


@pytest.fixture
def wide(tmp_path):
    """2,000 rows of a kilobyte, whose values all follow from `id`."""
    ids = np.arange(2000)
    x = pa.FixedSizeListArray.from_arrays(np.repeat(ids, 250).astype(np.float32), 250)
    columns = {"id": ids, "x": x, "text": ids.astype(str)}
    return open_dataset(write(tmp_path / "wide.parquet", columns, row_group_size=50))


def checked_ids(dataset, **arguments):
    """The ids of two passes over `wide`, once each row has been found whole."""
    with BatchReader(dataset, **{"batch_size": 100, "num_epochs": 2, **WIDE, **arguments}) as reader:
        batches = list(reader)
    reader.join()
    for batch in batches:
        assert (batch.x == batch.id[:, None]).all()
        assert batch.text.tolist() == list(map(str, batch.id))
    return flat([batch.id.tolist() for batch in batches])


def files_in(folder):
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def bytes_in(folder):
    return sum(file.stat().st_blocks * 512 for file in files_in(folder))


def share_for(size, folder):
    return size / shutil.disk_usage(folder).free


def every_kind(path, rows, group_rows):
    ids = np.arange(rows)
    columns = {
        "id": ids,
        "a": (ids / 2).astype(np.float32),
        "b": (ids / 4).astype(np.float32),
        "double": ids / 8,
        "flag": ids % 3 == 0,
        "day": pa.array(ids.astype(np.int32), pa.date32()),
        "holes": [None if i % 7 == 0 else i for i in range(rows)],
        "hashed": [f"user {i % 11}" for i in ids],
        "colour": [f"colour {i % 5}" for i in ids],
        "text": ["é" * (i % 9) for i in ids],
        "bytes": [bytes([i % 256] * (i % 4)) for i in range(rows)],
        "array": [[i, i + 1, i + 2] for i in range(rows)],
        "matrix": [[[i, 1.5], [2.5, i]] for i in range(rows)],
        "tokens": [[i] * (i % 5) for i in range(rows)],
        "padded": [[i] * (i % 3) for i in range(rows)],
        "dense": pa.array([dense(i, 0.5) for i in range(rows)], VECTOR),
        "sparse": pa.array([sparse(400, {i % 400: 1.0}) for i in range(rows)], VECTOR),
        "struct": [{"n": i, "items": [i] * (i % 2)} for i in range(rows)],
    }
    write(path, columns, row_group_size=group_rows)
    return list(columns)


def plain(value):
    """Values, types and shapes, in a form that `==` compares."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype.name, value.shape, value.tolist()
    return value if isinstance(value, str | bytes | np.generic) else list(map(plain, cells_of(value)))


def random_reader(generator, folder):
    """A function that opens a reader, with columns, a plan and a position drawn at random."""

    def one_of(*choices):
        return choices[generator.integers(len(choices))]

    rows = int(generator.integers(40, 200))
    names = every_kind(folder / "rows.parquet", rows, one_of(7, 30, 200))
    names = ["id", *(name for name in names[1:] if generator.random() < 0.5)]
    options = ColumnOptions(
        float_dtype=one_of(None, "float32"),
        on_null=one_of("drop", -1),
        pad_to={"padded": 3} if "padded" in names else {},
        ragged_cols={"tokens"}.intersection(names),
        hash_cols={"hashed": 50} if "hashed" in names else {},
        categorical_cols=["colour"] * ("colour" in names),
    )
    dataset = open_dataset(folder / "rows.parquet", columns=names, options=options)
    dataset = one_of(dataset, dataset.split(0.2, seed=1)[0])
    before = [Preprocessing.learn(dataset)] if "colour" in names else []
    batch_fn = one_of(None, lambda batch: {**batch, "twice": 2 * batch["id"]})
    kind, size = one_of(BatchReader, BatchReader, GlobalBatchReader, ValidationReader), one_of(1, 3, 8)
    arguments = {
        "global_batch_size" if kind is GlobalBatchReader else "batch_size": one_of(5, 16),
        "world_size": size,
        "reader_pool_type": one_of("thread", "dummy"),
        "inmemory_cache_all": generator.random() < 0.3,
        "transformation": Transformation(before=before, batch_fn=batch_fn),
        "group_by_length": one_of([], ["text"] * ("text" in names)),
    }
    if kind is not ValidationReader:
        start = int(generator.integers(2 * rows))
        arguments |= {"seed": 3, "window_bytes": one_of(1500, 6000), "start_row": start}
        arguments["resizes"] = one_of([], [(start - start % 10, one_of(2, 4))])
        arguments["shuffle"] = bool(arguments["group_by_length"]) or generator.random() < 0.8
        arguments |= {"length_group_rows": 16} if kind is BatchReader else {}
    return size, lambda rank, share: kind(dataset, rank=rank, disk_cache_share=share, **arguments)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.release) for seed in range(6, 100))]
)
def test_batches_are_the_same_with_no_cache_a_partial_one_a_new_one_and_a_filled_one(
    tmp_path, temporary, kept, monkeypatch, seed
):
    size, opened = random_reader(generator := np.random.default_rng(seed), tmp_path)

    def batches(share):
        found = []
        for rank in {0, size - 1}:
            with opened(rank, share) as reader:
                found += [list(plain(batch._asdict()).items()) for batch in islice(reader, 20)]
            reader.join()
        return found

    expected = batches(0)
    assert not files_in(temporary)
    with monkeypatch.context() as patch:
        writes, most, pwrite = count(), generator.integers(40), os.pwrite
        patch.setattr(
            os, "pwrite", lambda *given: pwrite(*given) if next(writes) < most else full_disk(*given)
        )
        assert batches(0.25) == expected
    assert batches(0.25) == expected
    assert bytes_in(temporary)
    assert batches(0.25) == expected


def full_disk(descriptor, data, offset, pwrite=os.pwrite):
    pwrite(descriptor, data[: len(data) // 2], offset)
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("inmemory_cache_all", [False, True])
def test_rows_are_decoded_once_for_all_passes_and_readers_of_a_host(wide, kept, decoded, inmemory_cache_all):
    assert sorted(checked_ids(wide, inmemory_cache_all=inmemory_cache_all)) == sorted([*range(2000)] * 2)
    assert sum(decoded) == 2000
    checked_ids(open_dataset(wide.url), seed=1, rank=1, world_size=3, batch_size=7)
    assert sum(decoded) == 2000


def test_a_rewritten_file_and_other_options_never_get_earlier_rows(tmp_path, kept):
    def values(dataset=None, **options):
        dataset = dataset or open_dataset(path, options=ColumnOptions(**options))
        return read_all(dataset, window_bytes=32)["x"].tolist()

    path = write(tmp_path / "a", {"x": [0.1, None, 3.0]})
    assert values(on_null=0) == [0.1, 0, 3]
    assert values(on_null=7) == [0.1, 7, 3]
    assert values(on_null="drop") == [0.1, 3]
    assert values(on_null=0, float_dtype="float16") == [float(np.float16(0.1)), 0, 3]
    earlier, status = open_dataset(path, options=ColumnOptions(on_null=0)), path.stat()
    time.sleep(0.02)
    write(path, {"x": [0.1, None, 4.0]})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert values(on_null=0) == values(earlier) == [0.1, 0, 4]


def test_another_split_or_vocabulary_never_gets_earlier_rows(tmp_path, kept):
    path = write(tmp_path / "a", {"id": range(40), "colour": ["red", "blue"] * 20})
    dataset = open_dataset(path, options=ColumnOptions(categorical_cols=["colour"]))
    for vocabulary, codes in ((["blue", "red"], [2, 1]), (["red", "white"], [1, 0])):
        step = Preprocessing(vocabularies={"colour": vocabulary}, means={}, stds={}, kinds={"colour": "text"})
        for part in (*dataset.split(0.5, seed=0), *dataset.split(0.5, seed=1)):
            rows = read_all(part, window_bytes=64, transformation=Transformation(before=[step]))
            assert rows["id"].tolist() == part.head(20)["id"].tolist()
            assert rows["categorical"][:, 0].tolist() == [codes[each % 2] for each in rows["id"]]


def test_functions_run_in_every_pass_and_what_they_write_stays_in_their_batch(wide):
    calls = count()

    def spoil(batch):
        batch["id"] += 1
        batch["x"] += 1
        return {**batch, "call": np.full(len(batch["id"]), next(calls))}

    steps = Transformation(batch_fn=spoil)
    with BatchReader(wide, batch_size=100, num_epochs=3, transformation=steps, **WIDE) as reader:
        batches = list(reader)
    assert sorted(flat([each.id.tolist() for each in batches])) == sorted([*range(1, 2001)] * 3)
    assert all((each.x == each.id[:, None]).all() for each in batches)
    assert len({each.call[0] for each in batches}) == 60
    with BatchReader(wide, batch_size=100, num_epochs=3, **WIDE) as reader:
        for batch in reader:
            assert (batch.x == batch.id[:, None]).all()
            batch.x[:] = -1


@pytest.mark.parametrize("share", [0, 0.25])
def test_a_faulty_row_is_not_reported_before_it_is_due(tmp_path, share):
    options = ColumnOptions(column_dtypes={"id": "int8"})
    dataset = open_dataset(write(tmp_path / "a", {"id": range(200)}), options=options)
    with BatchReader(
        dataset, batch_size=10, shuffle=False, window_bytes=90, disk_cache_share=share
    ) as reader:
        assert flat([batch.id.tolist() for batch in islice(reader, 12)]) == list(range(120))
        with pytest.raises(ValueError, match="'id' holds 128"):
            next(reader)


def test_a_reader_that_decodes_nothing_still_warns_of_nan(tmp_path, kept, caplog):
    dataset = open_dataset(write(tmp_path / "a", {"x": [1.0, np.nan] * 20}))
    for _ in range(2):
        read_all(dataset, window_bytes=100)
    assert caplog.text.count("Column 'x' has") == 2


def test_the_files_stay_within_their_share_and_idle_ones_make_way(wide, tmp_path, temporary, kept, decoded):
    expected, share = checked_ids(wide, disk_cache_share=0), share_for(900_000, temporary)
    for dataset in (wide, open_dataset(shutil.copy(wide.url.removeprefix("file://"), tmp_path / "copy"))):
        assert checked_ids(dataset, disk_cache_share=share, workers_count=1) == expected
        assert 300_000 < bytes_in(temporary) < 950_000
        decoded.clear()
        assert checked_ids(dataset, disk_cache_share=share, workers_count=1) == expected
        with_part, _ = sum(decoded), decoded.clear()
        checked_ids(dataset, disk_cache_share=0, workers_count=1)
        assert 0 < with_part < sum(decoded)


def test_files_are_private_in_sparks_folders_and_shared_by_executors(
    wide, tmp_path, kept, decoded, monkeypatch
):
    for name in ("blockmgr-1", "blockmgr-2"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv("SPARK_LOCAL_DIRS", f"{tmp_path / 'blockmgr-gone'},{tmp_path / name}")
        checked_ids(wide)
    assert sum(decoded) == 2000 and not files_in(tmp_path / "blockmgr-2")
    assert bytes_in(tmp_path / "blockmgr-1") > 2_000_000
    assert not any(each.stat().st_mode & 0o077 for each in (tmp_path / "blockmgr-1").rglob("*"))
    # An executor ends while another's reader has its files.
    with BatchReader(wide, batch_size=100, num_epochs=2, **WIDE) as reader:
        first = next(reader).id.tolist()
        shutil.rmtree(tmp_path / "blockmgr-1")
        assert first + flat(id_batches(reader)) == checked_ids(wide)


@pytest.mark.parametrize("fault", ["in memory", "missing", "open to others"])
def test_without_a_private_local_disk_rows_are_streamed(wide, temporary, kept, monkeypatch, caplog, fault):
    expected = checked_ids(wide, disk_cache_share=0)
    with tempfile.TemporaryDirectory(prefix="blockmgr-", dir="/dev/shm") as memory:
        if fault == "open to others":
            cache_folders._index_path().mkdir()
            cache_folders._index_path().chmod(0o777)
        else:
            monkeypatch.setenv("SPARK_LOCAL_DIRS", memory if fault == "in memory" else f"{memory}-gone")
        with caplog.at_level(logging.INFO):
            assert checked_ids(wide) == expected
        assert not os.listdir(memory) and not files_in(temporary)
    assert "not kept on disk" in caplog.text


def test_files_go_with_their_last_reader_or_their_keeper(wide, temporary, monkeypatch):
    with BatchReader(wide, batch_size=100, **WIDE) as reader:
        next(reader)
        checked_ids(wide)
        assert bytes_in(temporary) > 2_000_000
    assert not os.listdir(temporary)
    monkeypatch.setenv(cache_folders.KEEPER_VARIABLE, str(os.getpid()))
    for ending, idle_seconds in ((os.getpid(), 60), (None, -1)):
        checked_ids(wide)
        assert files_in(temporary)
        with monkeypatch.context() as patch:
            patch.setattr(cache_folders, "IDLE_SECONDS", idle_seconds)
            cache_folders.remove_idle(ending)
        assert not os.listdir(temporary)


def test_readers_that_fill_the_files_at_once_get_whole_rows(wide):
    with ThreadPoolExecutor(6) as pool:
        found = pool.map(lambda n: checked_ids(wide, seed=n, window_bytes=30_000 + 7000 * n), range(6))
        assert all(sorted(ids) == sorted([*range(2000)] * 2) for ids in found)


KILLED_IN_A_WRITE = """
import itertools, os, signal, sys
from data_loaders import BatchReader, open_dataset
writes, pwrite = itertools.count(), os.pwrite
def dying(descriptor, data, offset):
    if next(writes) == int(sys.argv[2]):
        pwrite(descriptor, data[: len(data) // 2], offset)
        os.kill(os.getpid(), signal.SIGKILL)
    return pwrite(descriptor, data, offset)
os.pwrite = dying
list(BatchReader(open_dataset(sys.argv[1]), batch_size=100, window_bytes=200_000, num_epochs=1, seed=5))
"""


@pytest.mark.parametrize("write", [50, *(pytest.param(n, marks=pytest.mark.release) for n in range(51, 55))])
def test_a_killed_reader_leaves_nothing_torn_and_the_next_removes_its_files(wide, temporary, write):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, wide.url, str(write)], check=False)
    assert killed.returncode == -signal.SIGKILL and bytes_in(temporary)
    assert checked_ids(wide) == checked_ids(wide, disk_cache_share=0)
    assert not os.listdir(temporary)


@pytest.mark.parametrize("share", [-0.1, 1, True, None, "half"])
def test_a_share_that_is_no_fraction_is_refused(wide, share):
    with pytest.raises(ValueError, match="disk_cache_share must be at least 0 and below 1"):
        BatchReader(wide, batch_size=1, disk_cache_share=share)
