"""A column reaches the network alike by fit, fit_on_parquet and transform, whatever the store."""

import logging
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pyspark.ml.linalg import Vectors
from pyspark.sql import functions as F

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import list_cached_datasets
from tests.contract.frameworks import Torch
from tests.launch.jobs import InDriver
from tests.stores.sequential_fs import TOKEN, SequentialStore

NEW_YEAR = 1_577_836_800 * 10**6
# By name: its SQL, its values in rows 0 and 2, and row 1, which is null, once filled with 1.
COLUMNS = {
    "price": ("cast(id + 0.25 as decimal(10, 2))", 0.25, 2.25, 1),
    "day": ("date_add(date'1969-12-31', cast(id as int))", -1, 1, 1),
    "instant": ("timestamp'2020-01-01 09:00:00.000001+09:00'", NEW_YEAR + 1, NEW_YEAR + 1, 1),
    "wall clock": ("timestamp_ntz'2020-01-01 00:00:00'", NEW_YEAR, NEW_YEAR, 1),
    "time": ("time'00:00:02'", 2 * 10**6, 2 * 10**6, 1),
    "a.flag": ("id > 0", 0, 1, 1),
    "Id": ("id + 16777217", 2**24 + 1, 2**24 + 3, 1),
    "matrix": ("array(array(id, 1), array(2, 3))", [[0, 1], [2, 3]], [[2, 1], [2, 3]], [[1, 1], [1, 1]]),
    "é + text": ("concat('é', id)", "é0", "é2", ""),
    "bytes": ("x'00ff'", b"\0\xff", b"\0\xff", b""),
    "a.list": ("sequence(5, 5 + id)", [5, 0, 0], [5, 6, 7], [1, 1, 1]),
    "vector": ("vector", [1, 2, 0], [0, 0, 5], [1, 1, 1]),
}


def spying(note, features, **params):
    """An estimator whose network writes down the last batch that it trained on or that Spark had it score."""

    class Spy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def forward(self, *columns):
            from pyspark import TaskContext

            if self.training or TaskContext.get():
                lists = [each if isinstance(each, list) else each.tolist() for each in columns]
                note.write_bytes(pickle.dumps(lists))
            return self.weight.expand(len(columns[0]))

    network = Spy()
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    return Torch().estimator(
        model=network, optimizer=optimizer, feature_cols=features, shuffle=False, **params
    )


def seen_by_each_route(df, folder, features, **params):
    def take():
        columns = pickle.loads(note.read_bytes())
        note.unlink()
        return columns

    note, df = folder / "note", df.withColumn("y", F.lit(1.0)).coalesce(1)
    estimator = spying(note, features, **params)
    model = estimator.fit(df)
    seen = {"fit": take()}
    df.write.parquet(str(folder / "day=1 a"))
    estimator.fit_on_parquet(train_path=(folder / "day=1 a").as_uri())
    seen["fit_on_parquet"] = take()
    model.setApplyTransformations(True).transform(df).select("y__output").collect()
    return seen | {"transform": take()}


@pytest.fixture
def in_tokyo(spark):
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    spark.conf.set("spark.sql.timeType.enabled", "true")
    yield
    spark.conf.set("spark.sql.session.timeZone", "UTC")
    spark.conf.unset("spark.sql.timeType.enabled")


@pytest.mark.parametrize("on_null", ["drop", 1])
@pytest.mark.native_reader
@pytest.mark.reader
@pytest.mark.spark_version
@pytest.mark.release_except("drop")
def test_every_column_type_has_the_same_values_by_each_route(spark, in_tokyo, tmp_path, store, on_null):
    has_time = hasattr(F, "make_time")
    columns = {name: entry for name, entry in COLUMNS.items() if has_time or name != "time"}
    rows = [(0, Vectors.dense([1, 2])), (1, None), (2, Vectors.sparse(3, {2: 5}))]
    df = spark.createDataFrame(rows, ["id", "vector"]).select(
        *(F.when(F.col("id") != 1, F.expr(sql)).alias(name) for name, (sql, *_) in columns.items())
    )
    features = [{"a.list": "`a.list`", "Id": "iD"}.get(name, name) for name in columns]
    expected = [
        [first, last] if on_null == "drop" else [first, filled, last]
        for _, first, last, filled in columns.values()
    ]
    params = {"on_null": on_null, "pad_to": {"a.list": 3, "VECTOR": 3}, "batch_size": len(expected[0])}
    seen = seen_by_each_route(df, tmp_path, features, store=store, **params)
    assert seen == dict.fromkeys(seen, expected)


@pytest.mark.native_reader
@pytest.mark.spark_version
@pytest.mark.release
def test_a_filled_null_among_ragged_arrays_is_empty_by_each_route(spark, tmp_path, store):
    def lengths(batch):
        return batch | {name: np.array([len(row) for row in batch[name]]) for name in ("ragged", "even")}

    # The null comes before anything shows that lengths differ.
    df = spark.range(3).selectExpr(
        "if(id = 1, null, sequence(0, id)) ragged", "if(id = 1, null, array(id, id)) even"
    )
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "2")
    try:
        note = tmp_path / "note"
        params = {"store": store, "on_null": 0, "batch_size": 3, "batch_transformation_fn": lengths}
        spying(note, df.columns, **params).fit(df.withColumn("y", F.lit(1.0)).coalesce(1))
    finally:
        spark.conf.unset("spark.sql.execution.arrow.maxRecordsPerBatch")
    expected = [[1, 0, 3], [2, 2, 2]]
    assert pickle.loads(note.read_bytes()) == expected
    seen = seen_by_each_route(df, tmp_path, df.columns, **params)
    assert seen == dict.fromkeys(seen, expected)


def test_an_integer_is_not_rounded_to_half_precision(spark, tmp_path, store):
    estimator = spying(tmp_path / "note", ["x"], store=store, column_dtypes={"x": "float16"})
    with pytest.raises(ValueError, match=r"'x' holds 2049, which would become 2048.0 as float16"):
        estimator.fit(spark.sql("select 2049 x, 1d y"))


def constant(spark, rows, label):
    return spark.range(rows, numPartitions=2).selectExpr("array(1d, 0d, 0d) as x", f"{label}d as y")


def fitted_weight(df, **params):
    """After n steps it is the label x (1 - 0.98^n)."""
    estimator = Torch().estimator(lr=0.01, momentum=0.0, bias=False, **params)
    return Torch().weights(estimator.fit(df).getModel())[0]


def test_100000_rows_of_one_constant_train(spark, store):
    weight = fitted_weight(constant(spark, 100_000, 1), store=store, batch_size=5000)
    assert weight == pytest.approx(1 - 0.98**20, abs=1e-4)


def test_a_sequential_store_that_needs_a_token_stages_checkpoints_and_resumes(spark, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG, "horovod_spark_ext")
    params = {"store": SequentialStore(tmp_path), "run_id": "run", "batch_size": 10, "verbose": 2}
    df = constant(spark, 40, 1)
    assert fitted_weight(df, **params) == pytest.approx(1 - 0.98**4, abs=1e-5)
    assert fitted_weight(df, **params) == pytest.approx(1 - 0.98**8, abs=1e-5)
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN not in written.decode("latin-1") + caplog.text + "".join(capfd.readouterr())


def test_two_fits_at_once_on_a_store_too_small_for_both_keep_their_own_rows(spark, tmp_path):
    both_staged = threading.Barrier(2, timeout=120)

    class Together(InDriver):
        def run(self, fn, args=(), env=None):
            both_staged.wait()
            return super().run(fn, args)

    store = Store.create(tmp_path, max_cached_datasets=1)
    frames = [constant(spark, 40, 1), constant(spark, 80, -1)]
    with ThreadPoolExecutor(2) as pool:
        weights = pool.map(
            lambda df: fitted_weight(df, store=store, batch_size=10, backend=Together()), frames
        )
    assert list(weights) == pytest.approx([1 - 0.98**4, 0.98**8 - 1], abs=1e-5)
    assert len(list_cached_datasets(store)) == 1


def test_a_dataset_written_by_petastorm_trains_on_its_decoded_images(shared_data, tmp_path):
    from data_loaders.petastorm import make_reader

    path, note = shared_data / "petastorm-0.7.6", tmp_path / "note"
    estimator = spying(note, ["id", "image_png"], label_cols=["id_float"], batch_size=100)
    estimator.fit_on_parquet(train_path=path)
    ids, images = pickle.loads(note.read_bytes())
    with make_reader(path, schema_fields=["id", "image_png"], reader_pool_type="dummy") as reader:
        assert dict(zip(ids, images, strict=True)) == {row.id: row.image_png.tolist() for row in reader}
    assert sorted(ids) == list(range(100)) and np.shape(images) == (100, 32, 16, 3)
