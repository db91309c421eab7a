"""Each row of a folder is read once, for training or for validation, and as it was written."""

import json
from itertools import islice

import numpy as np
import pyarrow.parquet as pq
import pytest

from data_loaders import BaseDataLoader, ColumnOptions, open_dataset
from data_loaders.compat import HAS_CHECKSUMS
from data_loaders.petastorm import make_batch_reader, make_reader
from horovod_spark_ext.common.datamodule import DataModule
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import prepare_data
from tests.contract.frameworks import Torch, regression_rows, squared_errors, write_rows
from tests.contract.loaders import recording
from tests.manual import blocks
from tests.reading.parquet import flat, read_all, read_path, spoil, write

X, Y = regression_rows(24)


def write_span(folder, start, stop, **columns):
    return write_rows(folder, x=X[start:stop], y=Y[start:stop], **columns)


@pytest.fixture
def rows_of_fit(tmp_path_factory, store):
    """Fits on Parquet, and gives the numbers of the rows that were trained on and validated on."""
    loader, take = recording(tmp_path_factory.mktemp("notes"))

    def fit(train_path=None, val_path=None, **params):
        estimator = Torch().estimator(**{"store": store, "epochs": 3, "data_loader_class": loader} | params)
        estimator.fit_on_parquet(train_path=train_path, val_path=val_path)
        return tuple(sorted(set(flat(take(name, 0)))) for name in ("train", "validation"))

    return fit


class ReadsFolders(DataModule):
    def train_data(self):
        raise AssertionError("The fit must be refused first.")

    val_data = train_data


@pytest.mark.reader
def test_validation_files_inside_the_training_folder_are_not_trained_on(rows_of_fit, tmp_path):
    outer, inner = write_span(tmp_path / "d", 0, 16), write_span(tmp_path / "d" / "val", 16, 24)
    first, last = list(range(16)), list(range(16, 24))
    (tmp_path / "link").symlink_to(inner)
    assert rows_of_fit(outer, inner) == rows_of_fit(outer, tmp_path / "link") == (first, last)
    assert rows_of_fit(inner, outer) == (last, first)
    assert rows_of_fit(inner, inner) == (last, last)
    with pytest.raises(ValueError, match="reads whole folders"):
        Torch().estimator(data_module=ReadsFolders).fit_on_parquet(train_path=outer, val_path=inner)
    (tmp_path / "d" / "0.parquet").unlink()
    with pytest.raises(ValueError, match="would validate on its training rows"):
        rows_of_fit(outer, inner)


def test_flagged_rows_are_not_trained_on_where_validation_has_its_own_data(rows_of_fit, tmp_path):
    train = write_span(tmp_path / "train", 0, 16, hold=np.arange(16) >= 12)
    val = write_span(tmp_path / "val", 16, 24)
    expected = list(range(12)), list(range(16, 24))
    assert rows_of_fit(train, val, validation="hold") == expected
    store = Store.create(tmp_path / "other", train_path=train, val_path=val)
    assert rows_of_fit(store=store, validation="hold") == expected
    with pytest.raises(ValueError, match="reads whole folders"):
        Torch().estimator(data_module=ReadsFolders, store=store, validation="hold").fit_on_parquet()


def test_prepared_data_must_have_been_split_by_the_validation_column(rows_of_fit, spark, store):
    df = spark.range(16, numPartitions=1).selectExpr("array(id / 64, 0d, 0d) x", "0d y", "id >= 12 hold")
    with prepare_data(1, store, df, ["y"], ["x"], validation="hold"):
        assert rows_of_fit(validation="HOLD") == (list(range(12)), list(range(12, 16)))
    with (
        prepare_data(1, store, df, ["y"], ["x"], validation=0.25),
        pytest.raises(ValueError, match="Pass validation='hold' to prepare_data too"),
    ):
        rows_of_fit(validation="hold")


def loader_that(change, names=("train", "validation")):
    class Changing(BaseDataLoader):
        def __init__(self, reader, name, limit_step_per_epoch, **others):
            self.reader, self.name, self.steps = reader, name, limit_step_per_epoch

        def _iterate(self):
            batches = (batch._asdict() for batch in self.reader)
            yield from islice(change(batches) if self.name in names else batches, self.steps)

    return Changing


def balance(batches):
    generator = np.random.default_rng(0)
    for batch in batches:
        weights = 1 / np.where(batch["y"] > 0, batch["y"].sum(), (1 - batch["y"]).sum())
        rows = generator.choice(len(weights), len(weights), p=weights / weights.sum())
        yield {name: values[rows] for name, values in batch.items()}


def balance_and_scale(batches):
    return ({**batch, "x": batch["x"] / 2} for batch in balance(batches))


def drop_most_negatives(batches):
    for batch in batches:
        rows = (batch["y"] > 0) | (np.arange(len(batch["y"])) % 4 == 0)
        yield {name: values[rows] for name, values in batch.items()}


def repeat_batches(batches):
    return (batch for batch in batches for _ in range(2))


def flip_labels_and_clip(batches):
    return ({"x": batch["x"].clip(-1, 1), "y": 1 - batch["y"]} for batch in batches)


def reverse(batches):
    return ({name: values[::-1].copy() for name, values in batch.items()} for batch in batches)


def reverse_and_clip_a_few(batches):
    return ({**batch, "x": batch["x"].clip(-2.2, 2.2)} for batch in reverse(batches))


def reverse_and_merge_classes(batches):
    return ({**batch, "y": 0 * batch["y"]} for batch in reverse(batches))


def add_a_negative_to_each_row(batches):
    return (
        {"x": batch["x"].repeat(2, 0), "y": np.c_[batch["y"], 0 * batch["y"]].ravel()} for batch in batches
    )


@pytest.fixture
def rare_positives(tmp_path):
    x, y = regression_rows(96)[0], (np.arange(96) % 8 == 0).astype("f4")
    path = write_rows(tmp_path / "data", x=x, y=y)
    return x, y, {"train_path": path, "val_path": path}


def test_a_loader_that_balances_the_validation_rows_is_refused(framework, rare_positives):
    x, y, paths = rare_positives
    with pytest.raises(Exception, match=r"Changing resamples the validation rows.*name is \"train\""):
        framework.estimator(batch_size=24, data_loader_class=loader_that(balance)).fit_on_parquet(**paths)
    estimator = framework.estimator(batch_size=24, data_loader_class=loader_that(balance, ["train"]))
    model = estimator.fit_on_parquet(**paths)
    expected = squared_errors(framework.weights(model.getModel()), x, y).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_manuals_balancing_loader_balances_only_the_training_rows(rare_positives):
    x, y, paths = rare_positives
    estimator = Torch().estimator(batch_size=48, epochs=20, lr=0.05)
    exec(blocks("docs/recipes/loader.md")[0].partition("spark = ")[0], names := {"__name__": "manual"})
    model = estimator.setDataLoaderClass(names["Balancing"]).fit_on_parquet(**paths)
    weights = Torch().weights(model.getModel())
    assert (x[y == 0] @ weights[:-1] + weights[-1]).mean() > 2 * y.mean()
    expected = squared_errors(weights, x, y).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("change", [balance_and_scale, drop_most_negatives, repeat_batches])
def test_other_ways_to_resample_are_refused(rare_positives, change):
    estimator = Torch().estimator(batch_size=24, data_loader_class=loader_that(change))
    with pytest.raises(Exception, match="resamples the validation rows"):
        estimator.fit_on_parquet(**rare_positives[2])


@pytest.mark.parametrize(
    "change",
    [
        flip_labels_and_clip,
        reverse,
        reverse_and_clip_a_few,
        reverse_and_merge_classes,
        add_a_negative_to_each_row,
    ],
)
def test_a_loader_may_change_the_values_and_the_order_of_validation_rows(rare_positives, change):
    x, y, paths = rare_positives
    model = Torch().estimator(batch_size=24, data_loader_class=loader_that(change)).fit_on_parquet(**paths)
    (changed,) = change([{"x": x, "y": y}])
    expected = squared_errors(Torch().weights(model.getModel()), changed["x"], changed["y"]).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.spark_version
def test_a_streaming_sink_has_the_rows_that_spark_counts(spark, tmp_path):
    source, sink = tmp_path / "source", tmp_path / "a sink"
    spark.conf.set("spark.sql.streaming.fileSink.log.compactInterval", "2")
    for batch in range(3):
        write(source / f"{batch}.parquet", {"id": [2 * batch, 2 * batch + 1], "day": ["a b", "c:d"]})
    rows = spark.readStream.schema("id long, day string").option("maxFilesPerTrigger", 1).parquet(str(source))
    query = rows.writeStream.partitionBy("day").trigger(availableNow=True)
    query.start(str(sink), "parquet", checkpointLocation=str(tmp_path / "state")).awaitTermination()
    spark.conf.unset("spark.sql.streaming.fileSink.log.compactInterval")
    assert (sink / "_spark_metadata" / "1.compact").exists()
    write(sink / "day=a b" / "part-00000-uncommitted.parquet", {"id": [99]})

    counted = sorted(row.id for row in spark.read.parquet(str(sink)).collect())
    assert sorted(read_path(sink)["id"]) == counted == list(range(6))
    assert sorted(read_path(sink / "day=a b")["id"]) == [0, 2, 4]
    moved = tmp_path / "tree" / "moved"
    moved.parent.mkdir()
    sink.rename(moved)
    assert sorted(read_path(moved.parent)["id"]) == counted


def test_a_sink_that_lost_a_file_or_has_an_unknown_log_is_refused(tmp_path):
    write(tmp_path / "a.parquet", {"id": [0]})
    log = tmp_path / "_spark_metadata" / "0"
    log.parent.mkdir()
    entries = [json.dumps({"path": f"file:///x/{name}.parquet", "action": "add"}) for name in "ab"]
    log.write_text("\n".join(["v1", *entries]))
    with pytest.raises(FileNotFoundError, match=r"committed the file b\.parquet"):
        open_dataset(tmp_path)
    log.write_text("v2\n")
    with pytest.raises(ValueError, match=r"_spark_metadata/0 cannot be read.*fit\(df\)"):
        open_dataset(tmp_path)


def test_a_store_inside_the_data_is_refused_unless_readers_skip_it(tmp_path):
    data = tmp_path / "data"
    write_span(data / "day=1", 0, 8)
    with pytest.raises(ValueError, match=r"lies in the data's folder.*Put it elsewhere"):
        Torch().estimator(store=Store.create(data / "store")).fit_on_parquet(train_path=data)
    assert [path.name for path in data.rglob("*") if path.is_file()] == ["0.parquet"]
    for _ in range(2):
        Torch().estimator(store=Store.create(data / "_store")).fit_on_parquet(train_path=data)
    write_span(data / "old" / "staged_datasets" / f"{'0' * 32}-{'1' * 8}" / "train", 0, 8)
    assert open_dataset(data).num_rows == 8


def test_backups_and_links_add_no_rows(tmp_path):
    for name in ("v1/a.parquet", "v1/a.parquet.bak", "v1/a.parquet.tmp", "v1/a.parquet~", "v1.bak/a.parquet"):
        write(tmp_path / name, {"id": [0]})
    write(tmp_path / "v1" / "b_old", {"id": [1]})
    write(tmp_path / "v1" / "b", {"id": [2]})
    for name, target in (("latest", "v1"), ("first.parquet", "v1/a.parquet"), ("v1/up", tmp_path)):
        (tmp_path / name).symlink_to(target)
    dataset = open_dataset(tmp_path)
    assert read_all(dataset)["id"].tolist() == [0, 2, 1]
    assert dataset.paths[0].endswith("v1/a.parquet")
    assert open_dataset([tmp_path / "v1" / "b", tmp_path / "latest" / "b"]).num_rows == 1
    write(tmp_path / "v1" / "a.parquet.2024", {"id": [0]})
    with pytest.raises(ValueError, match=r"a\.parquet\.2024 is named like a copy"):
        open_dataset(tmp_path)


@pytest.mark.reader
def test_a_page_with_a_wrong_checksum_is_an_error_that_names_the_file(spark, tmp_path):
    # Spark writes checksums with any pyarrow, and here several pages to a row group and groups to a file.
    df = spark.range(4000, numPartitions=2).selectExpr("array(rand(0), 0d, 1d) x", "rand(1) y")
    options = {"parquet.block.size": 16384, "parquet.page.size": 1024, "parquet.enable.dictionary": False}
    df.write.options(**options).parquet(str(tmp_path / "d"), compression="none")
    estimator = Torch().estimator(batch_size=500)
    estimator.fit_on_parquet(train_path=tmp_path / "d")
    path = max((tmp_path / "d").glob("*.parquet"))
    assert pq.read_metadata(path).num_row_groups > 2
    spoil(path, read_path(path)["x"][1234, 0])
    with pytest.raises(Exception, match=rf"{path.name} is truncated, damaged.*checksum"):
        estimator.fit_on_parquet(train_path=path.parent)
    with pytest.raises(ValueError, match=rf"{path.name} .*checksum"), make_batch_reader(path) as reader:
        list(reader)


@pytest.mark.skipif(not HAS_CHECKSUMS, reason="pyarrow 14 cannot write them")
def test_staged_files_carry_checksums(spark, store, tmp_path):
    df = spark.range(8, numPartitions=1).selectExpr("array(1d, 2d, 3d) x", "float(sqrt(id + 2)) y")
    with prepare_data(1, store, df, ["y"], ["x"]):
        (path,) = tmp_path.rglob("*.parquet")
        spoil(path, np.float32(np.sqrt(7)))
        with pytest.raises(Exception, match=rf"{path.name} .*checksum"):
            Torch().estimator(store=store).fit_on_parquet()


@pytest.mark.parametrize("make", [make_reader, make_batch_reader])
def test_petastorms_readers_read_a_file_as_often_as_it_is_listed(tmp_path, make):
    path = write(tmp_path / "a.parquet", {"id": [0, 1]}).as_uri()
    with make([path, path], shuffle_row_groups=False) as reader:
        assert flat([item.id.tolist() for item in reader]) == [0, 1, 0, 1]


def test_an_option_for_one_column_misses_another_that_differs_only_in_case(tmp_path):
    path = write(tmp_path / "a", {"x": [1], "X": [0.5], "Y": [2]})
    dataset = open_dataset(path, options=ColumnOptions(column_dtypes={"x": "int8", "y": "int16"}))
    assert [values.dtype for values in read_all(dataset).values()] == ["int8", "float64", "int16"]
