"""The real Petastorm: as the reader engine, in a data module, and on the other side of a dataset."""

import datetime
import decimal
import gc
import itertools
import threading
from collections import Counter

import numpy as np
import petastorm
import petastorm.codecs
import petastorm.etl.dataset_metadata
import petastorm.unischema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql.types import IntegerType

import data_loaders.petastorm.codecs
import data_loaders.petastorm.etl.dataset_metadata
import data_loaders.petastorm.unischema
from data_loaders import ColumnOptions, Transformation, open_dataset
from data_loaders.petastorm.engine import PetastormBatchReader, PetastormValidationReader
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.datamodule import DataModule
from tests.contract import loaders
from tests.contract.frameworks import (
    FRAMEWORKS,
    LR,
    Torch,
    numpy_sgd,
    regression_rows,
    squared_errors,
    write_rows,
)
from tests.reading.parquet import read_path, spoil
from tests.s3_server import s3  # noqa: F401

pytestmark = [pytest.mark.reader, pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture
def calls(monkeypatch):
    """The keywords of each endless reader that Petastorm is asked for."""
    seen, real = [], petastorm.make_batch_reader

    def watched(urls, **arguments):
        if "cur_shard" in arguments:
            seen.append(arguments)
        return real(urls, **arguments)

    monkeypatch.setattr(petastorm, "make_batch_reader", watched)
    return seen


def numbered(folder, files):
    return open_dataset(write_rows(folder, files, id=np.arange(sum(map(sum, files)))))


def ids(reader, steps):
    with reader:
        return [batch.id.tolist() for batch in itertools.islice(reader, steps)]


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_every_estimator_trains_on_petastorms_rows_and_validates_exactly(framework, regression, calls):
    estimator = framework.estimator(reader_engine="petastorm", shuffle=False, epochs=2, val_batch_size=2)
    model = estimator.fit_on_parquet(**regression.paths)
    weights = framework.weights(model.getModel())
    batches = np.tile(np.arange(24), 2).reshape(-1, 4)
    np.testing.assert_allclose(weights, numpy_sgd(batches, regression.x, regression.y), atol=1e-5)
    expected = squared_errors(weights, regression.val_x, regression.val_y).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert [(call["num_epochs"], call["shard_count"]) for call in calls] == [(None, 1)] * 2


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_two_workers_on_uneven_row_groups_stay_in_step_and_validate_exactly(
    framework, regression, store, tmp_path
):
    loader, take = loaders.recording(tmp_path)
    val_path = write_rows(tmp_path / "val", [[4, 1]], x=regression.val_x, y=regression.val_y)
    estimator = framework.estimator(
        reader_engine="petastorm",
        backend=LocalBackend(2),
        store=store,
        epochs=2,
        val_batch_size=2,
        data_loader_class=loader,
    )
    with pytest.warns(UserWarning, match="between 1 and 23 training rows"):
        model = estimator.fit_on_parquet(
            train_path=write_rows(tmp_path / "train", [[20, 1], [3]], x=regression.x, y=regression.y),
            val_path=val_path,
        )
    first, second = (take("train", rank)[:6] for rank in (0, 1))
    assert (set(flat(first)), set(flat(second))) == (set(range(24)) - {20}, {20})
    weights = framework.weights(model.getModel())
    steps = [one + other for one, other in zip(first, second, strict=True)]
    np.testing.assert_allclose(weights, numpy_sgd(steps, regression.x, regression.y, lr=2 * LR), atol=1e-5)
    expected = squared_errors(weights, regression.val_x, regression.val_y).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


LAYOUTS = [[[7]], [[1]], [[], [5, 0], [0], [4, 0]], [[3, 9], [1, 2, 6]]]


@pytest.mark.parametrize("files", LAYOUTS, ids=str)
def test_with_few_or_empty_row_groups_every_rank_has_batches_and_no_row_is_left_out(files, tmp_path):
    dataset = numbered(tmp_path, files)
    ranks = [ids(PetastormBatchReader(dataset, batch_size=4, rank=r, world_size=3), 4) for r in range(3)]
    assert [len(batch) for rank in ranks for batch in rank] == [4] * 12
    shares = [set(flat(rank)) for rank in ranks]
    assert set().union(*shares) == set(range(dataset.num_rows))
    assert sum(map(len, shares)) == max(dataset.num_rows, 3)


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("files", LAYOUTS, ids=str)
def test_each_validation_row_counts_once_in_every_round(files, in_memory, tmp_path, monkeypatch):
    if not in_memory:
        monkeypatch.setattr("data_loaders.reading.readers.WINDOW_BYTES", 1)
    dataset = numbered(tmp_path, files)
    readers = [PetastormValidationReader(dataset, batch_size=2, rank=r, world_size=3) for r in range(3)]
    [steps] = {reader.steps for reader in readers}
    rounds = [[], []]
    for reader in readers:
        for step, batch in enumerate(ids(reader, 2 * steps)):
            rounds[step // steps] += [] if reader.is_filler(step) else batch
    assert list(map(sorted, rounds)) == [list(range(dataset.num_rows))] * 2


@pytest.mark.parametrize("arguments", [{}, {"shuffle_buffer_size": 6, "workers_count": 1}], ids=str)
def test_each_pass_is_a_new_shuffle_and_a_resume_goes_on_where_it_stopped(arguments, tmp_path):
    dataset = numbered(tmp_path, [[3, 9], [1, 2, 5]])
    whole = ids(PetastormBatchReader(dataset, batch_size=4, **arguments), 15)
    passes = np.reshape(whole, (3, 20)).tolist()
    assert list(map(sorted, passes)) == [list(range(20))] * 3
    assert len(set(map(tuple, passes))) == 3
    for step in (2, 5, 9):
        resumed = PetastormBatchReader(dataset, batch_size=4, start_row=4 * step, **arguments)
        assert ids(resumed, 15 - step) == whole[step:]


@pytest.mark.parametrize("pool", ["thread", "dummy"])
def test_a_streamed_shard_is_read_by_petastorms_pool_which_stops_with_the_reader(pool, tmp_path, calls):
    dataset, before = numbered(tmp_path, [[10] * 4]), set(threading.enumerate())
    arguments = {"shuffle_buffer_size": 10, "workers_count": 3, "reader_pool_type": pool}
    reader = PetastormBatchReader(dataset, batch_size=10, **arguments)
    counts = Counter(flat(ids(reader, 12)))
    assert set(counts) == set(range(40))
    [call] = calls
    assert (call["reader_pool_type"], call["workers_count"]) == (pool, 3 if pool == "thread" else 1)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_a_dropped_validation_reader_stops_petastorm_without_the_garbage_collector(tmp_path, monkeypatch):
    monkeypatch.setattr("data_loaders.reading.readers.WINDOW_BYTES", 1)
    reader = PetastormValidationReader(numbered(tmp_path, [[10] * 4]), batch_size=2)
    before = set(threading.enumerate())
    next(reader)
    started = [thread for thread in threading.enumerate() if thread not in before]
    assert started
    gc.disable()
    try:
        del reader
        for thread in started:
            thread.join(20)
            assert not thread.is_alive()
    finally:
        gc.enable()


def test_inmemory_cache_all_reads_the_files_once(tmp_path):
    dataset = numbered(tmp_path, [[4, 4]])
    with PetastormBatchReader(
        dataset, batch_size=8, shuffle_buffer_size=2, inmemory_cache_all=True
    ) as reader:
        next(reader)
        (tmp_path / "0.parquet").unlink()
        assert [sorted(next(reader).id) for _ in range(9)] == [list(range(8))] * 9


def test_a_finite_reader_with_a_dropping_transformation_ends_at_one_step_on_every_rank(tmp_path):
    dataset = numbered(tmp_path, [[10, 2]])
    arguments = {"num_epochs": 2, "transformation": Transformation(lambda r: r if r["id"] % 2 else None)}
    ranks = [
        ids(PetastormBatchReader(dataset, batch_size=4, rank=rank, world_size=2, **arguments), 99)
        for rank in (0, 1)
    ]
    assert [(len(rank), set(flat(rank))) for rank in ranks] == [(3, {1, 3, 5, 7, 9}), (3, {11})]


@pytest.mark.parametrize("remote", [False, True])
def test_columns_arrive_as_they_do_from_the_native_reader(remote, tmp_path, request):
    table = pa.table(
        {
            "big": [2**62 + 1, -1],
            "big2": [0.5, float("nan")],
            "flag": [True, False],
            "text": ["é", ""],
            "raw": [b"\0a\0", b""],
            "money": [decimal.Decimal("1.25"), decimal.Decimal("-3.50")],
            "day": [datetime.date(2020, 1, 2), datetime.date(1500, 1, 1)],
            "moment": pa.array([1, 2**50], pa.timestamp("us", "UTC")),
            "Grid": pa.array([[1, 2], [3, 4]], pa.list_(pa.int16())),
            "words": [["a"], ["b"]],
        }
    )
    url, options = str(tmp_path / "a #b?c;d%20.parquet"), None
    pq.write_table(table, url)
    if remote:
        import s3fs

        bucket = request.getfixturevalue("s3")
        local, url, options = url, f"{bucket.folder()}/rows.parquet", bucket.storage_options
        s3fs.S3FileSystem(**options).put_file(local, url)
    dataset = open_dataset(
        url,
        columns=[name.lower() for name in table.schema.names],
        options=ColumnOptions("float32", {"grid": "int64"}),
        storage_options=options,
    )
    with PetastormBatchReader(dataset, batch_size=2, shuffle=False) as reader:
        batch = next(reader)._asdict()
    assert batch["big"].tolist() == [2**62 + 1, -1]
    for name, expected in dataset.head(2).items():
        np.testing.assert_array_equal(batch[name], expected, strict=True)


@pytest.mark.parametrize(
    ("columns", "params", "message"),
    [
        ({}, {"validation": 0.5}, "cannot split Parquet.*val_path"),
        ({"y": [1.0, None]}, {"on_null": "drop"}, "drop its rows with nulls"),
        ({}, {"on_null": 0}, r"cannot fill \(on_null\)"),
        ({}, {"pad_to": {"x": 3}}, r"or pad \(pad_to\)"),
        ({"x": [[[1.0] * 3]] * 2}, {}, "column 'x': it is stored as list<.*list<"),
        ({"x": [[1.0], [1.0, 2.0]]}, {"transformation_fn": dict}, "column 'x': its arrays differ"),
        ({"a b": [1.0, 2.0]}, {"label_cols": ["a b"]}, "column 'a b': its name"),
        ({}, {"label_cols": ["part"]}, "column 'part': it is a partition column"),
    ],
)
def test_what_petastorm_cannot_honour_is_refused_on_the_driver(columns, params, message, tmp_path, calls):
    write_rows(tmp_path / "part=1", **{"x": [[1.0] * 3] * 2, "y": [1.0, 2.0]} | columns)
    with pytest.raises(ValueError, match=message):
        Torch().estimator(reader_engine="petastorm", **params).fit_on_parquet(train_path=tmp_path)
    assert calls == []


class OwnPetastorm(DataModule):
    """What a user of horovod.spark has today."""

    def train_data(self):
        from petastorm.pytorch import BatchedDataLoader

        self.reader = petastorm.make_batch_reader(
            self.train_dir,
            schema_fields=self.schema_fields,
            storage_options=self.storage_options,
            cur_shard=self.cur_shard,
            shard_count=self.shard_count,
            num_epochs=None,
            shuffle_row_groups=False,
            workers_count=1,
        )
        return BatchedDataLoader(self.reader, self.train_batch_size)

    def val_data(self):
        raise AssertionError("There is no validation data.")

    def __exit__(self, *exception):
        self.reader.stop()


@pytest.mark.parametrize("params", [{"reader_engine": "petastorm"}, {"data_module": OwnPetastorm}], ids=list)
def test_petastorm_reads_a_staged_frame_with_sparse_vectors_and_nulls(params, spark, store, calls):
    x, y = regression_rows(8)
    x[:, 1] = y[5] = 0
    rows = [
        (
            Vectors.sparse(3, [0, 2], one[::2]) if n % 2 else Vectors.dense(one),
            None if n == 5 else float(y[n]),
        )
        for n, one in enumerate(x)
    ]
    df = spark.createDataFrame(rows, ["x", "y"]).coalesce(1)
    model = Torch().estimator(store=store, shuffle=False, on_null=0, **params).fit(df)
    expected = numpy_sgd(np.arange(8).reshape(2, 4), x, y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)
    assert len(calls) == 1


def test_staged_arrays_of_different_lengths_are_refused_on_the_driver(spark, calls):
    df = spark.range(3).selectExpr("sequence(0, id) x", "id y")
    estimator = Torch().estimator(transformation_fn=lambda row: row | {"x": np.resize(row["x"], 3)})
    with pytest.raises(ValueError, match=r"'x' has arrays of length 1 and of length 3.*pad_to=\S+ 3}\.$"):
        estimator.setReaderEngine("petastorm").fit(df)
    assert calls == []


def test_compress_sparse_cols_is_refused(spark):
    df = spark.range(2).selectExpr("id x", "id y")
    with pytest.raises(ValueError, match="Leave compress_sparse_cols out"):
        Torch().estimator(reader_engine="petastorm", compress_sparse_cols=True).fit(df)


def photo(number):
    pixels = np.random.default_rng(number).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return {"id": number, "plain": pixels[0] / 7, "packed": pixels[1].astype(np.int16), "image": pixels}


def materialize(library, spark, url):
    """`library` is Petastorm, or this package's version of its API."""
    codecs, field = library.codecs, library.unischema.UnischemaField
    schema = library.unischema.Unischema(
        "Photos",
        [
            field("id", np.int32, (), codecs.ScalarCodec(IntegerType()), False),
            field("plain", np.float64, (5, 3), codecs.NdarrayCodec(), False),
            field("packed", np.int16, (5, 3), codecs.CompressedNdarrayCodec(), False),
            field("image", np.uint8, (4, 5, 3), codecs.CompressedImageCodec("png"), False),
        ],
    )
    with library.etl.dataset_metadata.materialize_dataset(spark, url, schema, 1):
        rows = [library.unischema.dict_to_spark_row(schema, photo(number)) for number in range(6)]
        spark.createDataFrame(rows, schema.as_spark_schema()).write.parquet(url)


def assert_are_the_photos(rows):
    rows = sorted(rows, key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(6))
    for number, row in enumerate(rows):
        for name in ("plain", "packed", "image"):
            np.testing.assert_array_equal(row[name], photo(number)[name], strict=True)


def test_we_read_what_petastorm_writes_with_all_four_codecs(spark, tmp_path):
    url = (tmp_path / "photos").as_uri()
    materialize(petastorm, spark, url)
    with data_loaders.petastorm.make_reader(url) as reader:
        assert_are_the_photos(row._asdict() for row in reader)
    with PetastormBatchReader(open_dataset(url), batch_size=6) as reader:
        batch = next(reader)
    assert_are_the_photos(dict(zip(batch._fields, row, strict=True)) for row in zip(*batch, strict=True))


def test_petastorm_reads_what_we_write_with_all_four_codecs(spark, tmp_path):
    url = (tmp_path / "photos").as_uri()
    materialize(data_loaders.petastorm, spark, url)
    with petastorm.make_reader(url, workers_count=1, num_epochs=None, shuffle_row_groups=False) as reader:
        assert_are_the_photos(row._asdict() for row in itertools.islice(reader, 6))


def test_petastorms_own_reads_have_their_checksums_verified(spark, tmp_path):

    frame = spark.range(4000, numPartitions=1).selectExpr("rand(0) x")
    frame.write.option("parquet.block.size", 8192).parquet(str(tmp_path / "d"), compression="none")
    dataset = open_dataset(tmp_path / "d")
    spoil(next((tmp_path / "d").glob("*.parquet")), read_path(tmp_path / "d")["x"][2345])
    with (
        pytest.raises(ValueError, match=r"part-.* does not match its checksum"),
        PetastormBatchReader(dataset, batch_size=4000) as reader,
    ):
        next(reader)
