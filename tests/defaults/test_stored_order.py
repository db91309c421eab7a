"""The order in which rows are stored does not decide what a fit learns."""

import json
import shutil
import tracemalloc
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_loaders import ColumnOptions, open_dataset
from data_loaders.parquet.order import is_ordered
from data_loaders.petastorm.codecs import NdarrayCodec
from data_loaders.petastorm.etl.dataset_metadata import materialize_dataset
from data_loaders.petastorm.unischema import Unischema, UnischemaField
from data_loaders.storage import files
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.datamodule import DataModule
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets, prepare_data
from horovod_spark_ext.staging import mixing
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from tests.contract.frameworks import Torch, write_rows
from tests.contract.loaders import recording
from tests.reading.parquet import VECTOR, dense, flat, read_all, read_path, sparse, write
from tests.recovery.loaders import preempted_after, take_steps

ROWS, CLASSES, BATCH = 6400, 200, 64
MIB = 1 << 20


def classes_in_a_random_batch(classes, batch):
    return classes * (1 - (1 - 1 / classes) ** batch)


def mean_classes(batches):
    return np.mean([len({row * CLASSES // ROWS for row in batch}) for batch in batches])


def write_sorted(folder, order=slice(None), groups=50):
    """The first feature is the row's number / 64, and the label follows it."""
    numbers = np.arange(ROWS)[order]
    x = np.zeros((ROWS, 3), np.float32)
    x[:, 0] = numbers / 64
    return write_rows(folder, [[ROWS // groups] * groups], x=x, y=(numbers * CLASSES // ROWS).astype("f4"))


@pytest.fixture
def watched(tmp_path, store):
    """Makes an estimator whose window holds a fiftieth of the rows, and gives the batches of its fit."""
    loader, take = recording(tmp_path)

    def estimator(**params):
        defaults = {"store": store, "lr": 1e-6, "batch_size": BATCH, "shuffle_buffer_size": 128}
        return Torch().estimator(**defaults | {"data_loader_class": loader} | params)

    return estimator, lambda name="train", rank=0: take(name, rank)[: ROWS // BATCH]


def assert_is_a_random_pass(batches):
    assert sorted(flat(batches)) == list(range(ROWS))
    assert mean_classes(batches) > 0.97 * classes_in_a_random_batch(CLASSES, BATCH)


@pytest.mark.reader
@pytest.mark.parametrize(("groups", "run_bytes"), [(50, 1 << 25), (50, 30_000), (1, 9_000)])
def test_sorted_parquet_gives_the_batches_of_shuffled_rows(watched, tmp_path, monkeypatch, groups, run_bytes):
    # Small runs stand for a large table: these take no exchange, one and two.
    monkeypatch.setattr(mixing, "RUN_BYTES", run_bytes)
    monkeypatch.setattr(mixing, "FAN_IN", 8)
    estimator, batches = watched
    path = write_sorted(tmp_path / "data", groups=groups)
    estimator(train_reader_num_workers=1).fit_on_parquet(train_path=path)
    assert_is_a_random_pass(batches())
    assert [each.name for each in Path(path).iterdir()] == ["0.parquet"]
    assert not list(tmp_path.rglob("_scratch"))


@pytest.mark.spark_version
def test_a_sorted_frame_is_mixed_through_fit_and_prepare_data(watched, spark, store, monkeypatch):
    monkeypatch.setattr(mixing, "RUN_BYTES", 100_000)
    estimator, batches = watched
    df = spark.range(ROWS, numPartitions=2).selectExpr("array(id / 64, 0d, 0d) x", "float(id div 32) y")
    estimator().fit(df)
    assert_is_a_random_pass(batches())
    with prepare_data(1, store, df, ["y"], ["x"]):
        estimator().fit_on_parquet()
    assert_is_a_random_pass(batches())


def test_the_copy_is_reused_and_comes_back_the_same_but_follows_its_files(watched, tmp_path, store):
    estimator, batches = watched
    path = write_sorted(tmp_path / "data")

    def fit():
        estimator(train_steps_per_epoch=5).fit_on_parquet(train_path=path)
        return batches()[:5], [each.name for each in list_cached_datasets(store)]

    first, names = fit()
    assert len(names) == 1 and fit() == (first, names)
    delete_cached_datasets(store)
    assert fit()[0] == first
    write_sorted(path, order=slice(None, None, -1))
    assert fit()[0] == [[ROWS - 1 - row for row in batch] for batch in first]


def test_an_interrupted_fit_ends_as_an_undisturbed_one_though_its_copy_is_gone(watched, tmp_path, store):
    path = write_sorted(tmp_path / "data")

    def fit(steps, run_id):
        params = {"data_loader_class": preempted_after(steps), "checkpoint_every_n_steps": 40}
        return Torch().weights(watched[0](run_id=run_id, **params).fit_on_parquet(train_path=path).getModel())

    with pytest.raises(WorkerError, match="preempted"):
        fit(50, "run")
    assert len(delete_cached_datasets(store)) == 1
    np.testing.assert_array_equal(fit(60, "run"), fit(None, "other"))


def test_a_fit_begun_before_rows_were_mixed_loses_none_and_the_next_is_mixed(watched, tmp_path, monkeypatch):
    path, notes = write_sorted(tmp_path / "data"), tmp_path / "notes"
    notes.mkdir()

    def fit(steps):
        params = {"data_loader_class": preempted_after(steps, notes), "checkpoint_every_n_steps": 40}
        watched[0](run_id="run", **params).fit_on_parquet(train_path=path)

    with monkeypatch.context() as earlier, pytest.raises(WorkerError, match="preempted"):
        earlier.setattr(mixing, "is_ordered", lambda dataset, labels: False)
        fit(40)
    (record,) = tmp_path.rglob("run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    with pytest.raises(WorkerError, match="preempted"):
        fit(40)
    fit(None)
    assert sorted(flat(take_steps(notes))) == list(range(ROWS))
    fit(None)
    assert_is_a_random_pass(take_steps(notes))


def test_mixed_rows_and_unshuffled_fits_get_no_copy(watched, tmp_path, store):
    estimator, batches = watched
    shuffled = write_sorted(tmp_path / "shuffled", np.random.default_rng(0).permutation(ROWS))
    estimator().fit_on_parquet(train_path=shuffled)
    assert_is_a_random_pass(batches())
    estimator(shuffle=False, shuffle_buffer_size=None).fit_on_parquet(train_path=write_sorted(tmp_path / "a"))
    assert flat(batches()) == list(range(ROWS))
    assert list_cached_datasets(store) == []


@pytest.mark.native_reader
def test_a_split_keeps_its_rows_and_a_few_validation_steps_stand_for_all(watched, tmp_path):
    estimator, batches = watched
    path = write_sorted(tmp_path / "data")
    estimator(validation=0.25, validation_steps_per_epoch=2).fit_on_parquet(train_path=path)
    train, val = (set(np.rint(read_all(each)["x"][:, 0] * 64)) for each in open_dataset(path).split(0.25, 0))
    assert set(flat(batches())) == train
    seen = flat(batches("validation"))
    assert set(seen) < val and abs(np.mean(seen) - ROWS / 2) < ROWS / 10


@pytest.mark.release
@pytest.mark.reader
def test_no_worker_keeps_one_end_of_the_table(watched, tmp_path):
    estimator, batches = watched
    path = write_sorted(tmp_path / "data", groups=2)
    estimator(backend=LocalBackend(2), inmemory_cache_all=True).fit_on_parquet(train_path=path)
    for rank in range(2):
        assert np.histogram(flat(batches(rank=rank)), 8, (0, ROWS))[0].min() > 0.8 * ROWS / 16


@pytest.mark.release
def test_a_data_module_that_reads_the_staged_folder_finds_it_mixed(watched, spark, store, tmp_path):
    class ReadsFolder(DataModule):
        def train_data(self):
            rows = read_path(self.train_dir)
            np.save(tmp_path / "ids.npy", rows["id"])
            yield {name: rows[name][:BATCH].astype("f4") for name in "xy"}

        val_data = train_data

    df = spark.range(ROWS, numPartitions=1).selectExpr("array(0d, 0d, 0d) x", "float(id div 32) y", "id")
    with prepare_data(1, store, df, ["y"], ["x", "id"]):
        params = {"data_loader_class": None, "shuffle_buffer_size": None, "train_steps_per_epoch": 1}
        watched[0](data_module=ReadsFolder, **params).fit_on_parquet()
    assert_is_a_random_pass(np.load(tmp_path / "ids.npy").reshape(-1, BATCH).tolist())


@pytest.mark.release
@pytest.mark.reader
def test_petastorms_format_is_mixed_and_a_data_module_still_finds_its_schema(watched, spark, tmp_path):
    class OpensFolder(PetastormDataModule):
        def __enter__(self):
            assert open_dataset(self.train_dir).unischema is not None
            return super().__enter__()

    estimator, batches = watched
    x = UnischemaField("x", np.float32, (3,), NdarrayCodec())
    with materialize_dataset(
        spark, str(tmp_path / "data"), Unischema("Rows", [x, UnischemaField("y", np.float32, ())])
    ):
        cells = [bytes(x.codec.encode(x, np.float32([row / 64, 0, 0]))) for row in range(ROWS)]
        y = np.arange(ROWS, dtype="f4") // 32
        write(tmp_path / "data" / "0.parquet", {"x": cells, "y": y}, row_group_size=128)
    estimator(data_module=OpensFolder).fit_on_parquet(train_path=tmp_path / "data")
    assert_is_a_random_pass(batches())


@pytest.mark.release
def test_a_bucket_that_keeps_no_runs_and_one_dataset_mixes_every_fit(watched, spark, s3, monkeypatch):
    monkeypatch.setattr(mixing, "RUN_BYTES", 100_000)
    store = Store.create(
        s3.folder(), storage_options=s3.storage_options, save_runs=False, max_cached_datasets=1
    )
    estimator, batches = watched
    df = spark.range(ROWS, numPartitions=2).selectExpr("array(id / 64, 0d, 0d) x", "float(id div 32) y")
    kept = []
    for _ in range(2):
        estimator(store=store).fit(df)
        assert_is_a_random_pass(batches())
        kept += [each.name for each in list_cached_datasets(store)]
    assert kept == kept[:1] * 2


def test_a_copy_in_a_bucket_keeps_every_kind_of_column(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(mixing, "RUN_BYTES", 40_000)
    for day in range(2):
        ids = range(300 * day, 300 * day + 300)
        columns = {
            "id": ids,
            "text": pa.array([f"t{i}" for i in ids]).dictionary_encode(),
            "ragged": [[i] * (i % 3) for i in ids],
            "vector": pa.array([sparse(2, {1: i}) if i % 2 else dense(0, i) for i in ids], VECTOR),
            "price": pa.array([Decimal(i) / 4 if i % 7 else None for i in ids], pa.decimal128(9, 2)),
            "at": pa.array(ids, pa.timestamp("ms")),
        }
        write(tmp_path / "data" / f"day={day}" / "a", columns)
    dataset = open_dataset(tmp_path / "data", options=ColumnOptions(on_null="drop", pad_to={"ragged": 2}))
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    with mixing.mixed(dataset, ["id"], store, None) as copy:
        before, after = read_all(dataset), read_all(copy)
    order = np.argsort(after["id"])
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.2
    assert {name: values[order].tolist() for name, values in after.items()} == {
        name: values.tolist() for name, values in before.items()
    }


def test_a_copy_that_cannot_be_written_is_explained_and_leaves_nothing(watched, tmp_path, store, monkeypatch):
    def write_bytes(fs, url, data, write=files.write_bytes):
        if url.endswith(".parquet"):
            raise OSError(28, "No space left on device")
        write(fs, url, data)

    monkeypatch.setattr(mixing, "RUN_BYTES", 30_000)
    monkeypatch.setattr(files, "write_bytes", write_bytes)
    with pytest.raises(OSError, match=r"shuffled copy cannot be written.*No space.*room for"):
        watched[0]().fit_on_parquet(train_path=write_sorted(tmp_path / "data"))
    assert not list(tmp_path.rglob("*.arrow"))


def tables(generator, rows=20_000):
    """Tables whose rows are each in another kind of order, with the label `y`."""
    noise, rising = generator.normal(size=(rows, 40)), np.arange(rows) / rows
    coin, users = generator.integers(2, size=rows), generator.permutation(rows // 20).repeat(20)

    def vectors(values):
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    yield "label", {"x": vectors(noise), "y": np.sort(coin)}
    yield "rare label", {"x": vectors(noise), "y": abs(np.arange(rows) - 7777) < 15}
    yield "text label", {"x": vectors(noise), "y": np.array(["cat", "dog"])[np.sort(coin)]}
    yield "one feature", {"x": vectors(noise[np.argsort(noise[:, 17])]), "y": coin}
    yield "user", {"x": vectors(noise + generator.normal(size=(rows // 20, 40))[users]), "y": coin}
    yield "spread", {"x": noise[:, 0] * (1 + 4 * rising), "y": coin}
    yield "each row group", {"x": rising * 40 % 1, "y": coin}
    yield "length", {"x": [[1] * int(9 * each) for each in rising], "y": coin}
    yield "sparse", {"x": pa.array([sparse(9999, {i // 3: 1}) for i in range(rows)], VECTOR), "y": coin}
    yield "heavy tail", {"x": vectors(np.where(noise > 3, np.exp(9 * noise), np.nan)), "y": rising}


@pytest.mark.parametrize("group_rows", [500, pytest.param(20_000, marks=pytest.mark.release)])
def test_any_order_is_found_and_the_same_rows_shuffled_pass(tmp_path, group_rows):
    generator, found = np.random.default_rng(0), {}
    for name, columns in tables(generator):
        table = pa.table(columns)
        paths = (
            write(tmp_path / each, rows, row_group_size=group_rows)
            for each, rows in (("a", table), ("b", table.take(generator.permutation(len(table)))))
        )
        found[name] = [is_ordered(open_dataset(path), ["y"]) for path in paths]
    assert found == {name: [True, False] for name in found}


def write_classes(folder, classes, *, is_sorted, rows=100_000, width=1024, seed=0):
    """Noisy points around a centre for each class, in eight files. A linear model gets most of them right."""
    generator = np.random.default_rng(seed)
    centres = np.random.default_rng(1).normal(size=(classes, width)).astype("f4")
    centres *= 0.11 if classes == 100 else 0.15
    labels = np.arange(rows) * classes // rows
    folder.mkdir()
    for number, y in enumerate(np.array_split(labels if is_sorted else generator.permutation(labels), 8)):
        x = centres[y] + generator.standard_normal((len(y), width), "f4")
        offsets = np.arange(len(y) + 1, dtype=np.int32) * width
        table = pa.table({"x": pa.ListArray.from_arrays(offsets, x.ravel()), "y": y})
        pq.write_table(table, folder / f"{number}.parquet", 4096, use_dictionary=False, compression="none")
    return str(folder)


@pytest.mark.release
@pytest.mark.parametrize("classes", [100, 1000])
def test_a_large_table_sorted_by_label_trains_as_well_as_a_shuffled_one(spark, tmp_path, classes):
    import torch

    paths = {
        name: write_classes(tmp_path / name, classes, is_sorted=name == "sorted")
        for name in ("shuffled", "sorted")
    }
    held_out = read_all(
        open_dataset(write_classes(tmp_path / "test", classes, is_sorted=False, rows=10_000, seed=2))
    )

    def accuracy(fit):
        torch.manual_seed(0)
        network = torch.nn.Linear(1024, classes)
        estimator = Torch().estimator(
            model=network,
            optimizer=torch.optim.SGD(network.parameters(), 0.015 if classes == 100 else 0.05, momentum=0.9),
            loss=torch.nn.CrossEntropyLoss(),
            store=Store.create(tmp_path / "store"),
            backend=LocalBackend(2),
            batch_size=128,
        )
        scores = fit(estimator).getModel()(torch.from_numpy(held_out["x"]))
        shutil.rmtree(tmp_path / "store")
        return float((scores.argmax(1).numpy() == held_out["y"]).mean())

    spark.conf.set("spark.sql.parquet.columnarReaderBatchSize", "512")
    try:
        found = {
            "shuffled": accuracy(lambda each: each.fit_on_parquet(train_path=paths["shuffled"])),
            "fit_on_parquet": accuracy(lambda each: each.fit_on_parquet(train_path=paths["sorted"])),
            "fit": accuracy(lambda each: each.fit(spark.read.parquet(paths["sorted"]))),
        }
    finally:
        spark.conf.unset("spark.sql.parquet.columnarReaderBatchSize")
    print(classes, "classes:", found)
    assert found["shuffled"] > 0.6
    assert found == pytest.approx(dict.fromkeys(found, found["shuffled"]), abs=0.02)


@pytest.mark.release
def test_a_large_table_is_mixed_within_the_memory_of_a_reader(tmp_path, store):
    dataset = open_dataset(write_classes(tmp_path / "data", 1000, is_sorted=True))
    arrow_pool = pa.default_memory_pool()
    counting = pa.proxy_memory_pool(arrow_pool)
    pa.set_memory_pool(counting)
    tracemalloc.start()
    try:
        with mixing.mixed(dataset, ["y"], store, None) as copy:
            peak = tracemalloc.get_traced_memory()[1] + counting.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(arrow_pool)
    print(f"peak: {peak / MIB:.0f} MiB")
    # Three windows, and sixteen open row groups of two columns.
    assert peak < (3 * 32 + 16 * 2 * 3) * MIB
    assert len(set(copy.head(128)["y"])) > 0.95 * classes_in_a_random_batch(1000, 128)
