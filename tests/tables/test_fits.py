"""Fits on tables and on filtered Parquet."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, write_deltalake

from data_loaders import ColumnOptions, open_dataset
from data_loaders.petastorm.engine import check_readable
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.util import list_cached_datasets
from tests.contract.frameworks import FRAMEWORKS, Torch, numpy_sgd
from tests.contract.loaders import PlainLoader
from tests.reading.parquet import write
from tests.recovery.loaders import preempted_after, take_steps
from tests.tables.writing import busy_delta, busy_iceberg, catalog, delta_actions, delta_commit, rows, scanned

FILTERS = [("id", "!=", 33), ("part", "!=", "c")]


class Delta:
    def __init__(self, folder):
        self.folder = folder
        self.number = busy_delta(folder).version()

    def load(self):
        return DeltaTable(self.folder)

    def move_on(self):
        self.load().delete("id < 12")
        write_deltalake(self.folder, rows(70, 90), mode="overwrite", schema_mode="overwrite")
        self.load().create_checkpoint()

    def forget(self):
        self.load().vacuum(0, dry_run=False, enforce_retention_duration=False)


class DeltaFolder(Delta):
    def source(self):
        return self.folder


class DeltaObject(Delta):
    source = Delta.load


class Iceberg:
    def __init__(self, folder):
        self.folder = folder
        self.number = busy_iceberg(folder).current_snapshot().snapshot_id

    def load(self):
        return catalog(self.folder).load_table("db.events")

    source = load

    def move_on(self):
        self.load().delete("id < 12")
        self.load().append(rows(70, 90))
        self.load().update_schema().rename_column("y", "target").commit()

    def forget(self):
        self.load().maintenance.expire_snapshots().by_id(self.number).commit()


def interrupted(estimator, store, **data):
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=1)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(3)}, **data)
    return estimator


def weights(framework, model):
    return framework.weights(model.getModel()).tolist()


@pytest.mark.parametrize("kind", [DeltaFolder, DeltaObject, Iceberg])
@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
@pytest.mark.release_except("torch")
def test_a_run_resumed_after_more_commits_ends_as_an_undisturbed_one(framework, kind, tmp_path, store):
    table, params = kind(tmp_path / "table"), {"epochs": 2, "validation": 0.2}
    estimator = framework.estimator(data_loader_class=PlainLoader, **params)
    expected = estimator.fit_on_parquet(train_path=table.source(), filters=FILTERS)
    estimator = interrupted(framework.estimator(**params), store, train_path=table.source(), filters=FILTERS)
    record = json.loads(store.read(f"{store.get_run_path('run')}/run.json"))
    recorded = record["row_samples"][-1]["tables"]["train"]
    assert recorded["number"] == table.number and set(recorded) == {
        "format",
        "table_id",
        "number",
        "schema_id",
    }

    table.move_on()
    source = table.source()
    model = estimator.fit_on_parquet({"data_loader_class": PlainLoader}, train_path=source, filters=FILTERS)
    assert weights(framework, model) == weights(framework, expected)
    assert model.getEpochMetrics() == expected.getEpochMetrics()
    assert kind is DeltaFolder or scanned(source) == scanned(table.load()), "the caller's table is as it was"


def test_a_validation_table_is_pinned_too_and_a_finished_run_goes_on_with_the_latest(tmp_path, store):
    train, val = Delta(tmp_path / "train"), Delta(tmp_path / "val")
    paths, plain = {"train_path": train.folder, "val_path": val.folder}, {"data_loader_class": PlainLoader}
    expected = Torch().estimator().fit_on_parquet(plain, **paths)
    estimator = interrupted(Torch().estimator(), store, **paths)
    train.move_on(), val.move_on()
    assert estimator.fit_on_parquet(plain, **paths).getEpochMetrics() == expected.getEpochMetrics()
    estimator.fit_on_parquet({"data_loader_class": preempted_after(None, tmp_path)}, **paths)
    assert sorted(row for step in take_steps(tmp_path) for row in step) == list(range(70, 90))


def test_a_clone_that_shares_a_file_with_the_training_table_is_refused(tmp_path):
    train, val = tmp_path / "train", tmp_path / "val"
    write_deltalake(train, rows(0, 12))
    write_deltalake(train, rows(12, 24), mode="append")
    write_deltalake(val, rows(24, 28))
    add = delta_actions(train, "add")[0]
    delta_commit(val, {"add": add | {"path": (train / add["path"]).as_uri()}})
    with pytest.raises(ValueError, match=rf"shares .*{add['path']}.*separate files"):
        Torch().estimator().fit_on_parquet(train_path=train, val_path=val)


@pytest.mark.parametrize(("kind", "word"), [(DeltaFolder, "vacuumed"), (Iceberg, "expired")])
def test_a_run_whose_version_is_gone_says_so(kind, word, tmp_path, store):
    table = kind(tmp_path / "table")
    estimator = interrupted(Torch().estimator(), store, train_path=table.source())
    table.move_on(), table.forget()
    with pytest.raises(FileNotFoundError, match=rf"{table.number} of the .* table.*{word}.*another run_id"):
        estimator.fit_on_parquet(train_path=table.source())


def test_a_run_refuses_a_table_whose_log_was_cut_or_that_was_made_anew(tmp_path, store):
    table = Delta(tmp_path / "table")
    estimator = interrupted(Torch().estimator(), store, train_path=table.folder)
    table.move_on()
    for log in sorted(Path(table.folder, "_delta_log").glob("*.json"))[:-1]:
        log.unlink()
    with pytest.raises(FileNotFoundError, match=r"_delta_log no longer exists, and version 4"):
        estimator.fit_on_parquet(train_path=table.folder)
    shutil.rmtree(table.folder)
    with pytest.raises(ValueError, match="they were in version 4 of the Delta table with the id"):
        estimator.fit_on_parquet(train_path=Delta(table.folder).folder)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.release)])
def test_an_epoch_has_the_steps_and_the_weights_of_the_chosen_rows(tmp_path, workers):
    table, filters = busy_iceberg(tmp_path / "table"), pc.field("id") >= 43
    ids, everything = [row["id"] for row in scanned(table, filters)], rows(0, 70)
    params = {"backend": LocalBackend(workers)} if workers > 1 else {}
    estimator = Torch().estimator(batch_size=2 // workers, scale_lr=False, momentum=0, **params)
    loader = {"data_loader_class": preempted_after(None, tmp_path)}
    model = estimator.fit_on_parquet(loader, train_path=table, filters=filters)
    steps = take_steps(tmp_path)
    assert len(steps) == 13 and sorted(row for step in steps for row in step) == ids
    x, y = np.array(everything["x"].to_pylist()), everything["y"].to_numpy()
    np.testing.assert_allclose(weights(Torch(), model), numpy_sgd(steps, x, y, momentum=0), atol=1e-5)


def test_each_filter_has_its_own_shuffled_copy(tmp_path, store):
    ids = np.arange(2400)
    path = write(tmp_path / "a.parquet", rows(0, 2400, y=ids / 2400, odd=ids % 2), row_group_size=100)
    loader = preempted_after(None, tmp_path)
    estimator = Torch().estimator(store=store, batch_size=400, shuffle_buffer_size=50, lr=1e-6)
    for odd, copies in [(0, 1), (1, 2), (0, 2)]:
        estimator.fit_on_parquet({"data_loader_class": loader}, train_path=path, filters=[("odd", "=", odd)])
        assert sorted(row for step in take_steps(tmp_path) for row in step) == list(range(odd, 2400, 2))
        assert len(list_cached_datasets(store)) == copies


def test_an_interrupted_run_refuses_other_filters_however_few_rows_differ(tmp_path, store):
    path = write(tmp_path / "a.parquet", rows(0, 700))
    estimator = Torch().estimator(batch_size=100, lr=1e-4)
    interrupted(estimator, store, train_path=path, filters=[("id", "!=", 690)])
    with pytest.raises(ValueError, match="not those that it began with"):
        estimator.fit_on_parquet(train_path=path, filters=[("id", "!=", 691)])


def test_values_are_checked_in_the_chosen_rows_only_and_some_must_be_left(tmp_path):
    path = write(tmp_path / "a.parquet", rows(0, 12, w=[-1.0] + [1.0] * 11))
    estimator = Torch().estimator(sample_weight_col="w")
    assert estimator.fit_on_parquet(
        train_path=path, val_path=path, filters=[("id", ">", 0)]
    ).getEpochMetrics()
    with pytest.raises(ValueError, match="negative weight"):
        estimator.fit_on_parquet(train_path=path, filters=[("id", "<", 9)])
    with pytest.raises(ValueError, match=r"training set .* is empty, with filters=\[\('id', '>', 99\)\]"):
        estimator.fit_on_parquet(train_path=path, filters=[("id", ">", 99)])


def test_readers_of_whole_files_and_folders_refuse_what_they_would_misread(tmp_path):
    class OwnReader:
        def __init__(self, **arguments):
            raise AssertionError("It would read deleted rows.")

    table, path = busy_delta(tmp_path / "table"), write(tmp_path / "a.parquet", rows(0, 12))
    for data in ({"train_path": table}, {"train_path": path, "filters": FILTERS}):
        with pytest.raises(ValueError, match=r"data_module reads whole folders.*fit\(df\)"):
            Torch().estimator(data_module=OwnReader).fit_on_parquet(**data)
    with pytest.raises(ValueError, match="leave out a part of a file"):
        check_readable(open_dataset(path, filters=FILTERS))
    with pytest.raises(ValueError, match="lack it or name it otherwise"):
        check_readable(open_dataset(table, columns=["extra"], options=ColumnOptions(on_null=0)))


def test_a_fit_takes_a_folder_a_version_a_catalogs_table_and_an_expression(tmp_path, store):
    delta, iceberg = busy_delta(path := tmp_path / "events"), busy_iceberg(tmp_path / "warehouse")
    estimator, table = Torch().estimator(store=store), catalog(tmp_path / "warehouse").load_table("db.events")
    assert scanned(table) == scanned(iceberg)
    for source in (path, DeltaTable(path, version=3), table):
        assert estimator.fit_on_parquet(train_path=source).getEpochMetrics()
    assert estimator.fit_on_parquet(train_path=path, filters=pc.field("id") >= 18).getEpochMetrics()
    filters = [("part", "=", "c"), ("id", ">=", 18)]
    assert open_dataset(path, columns=["x", "y"], filters=filters).num_rows == len(scanned(delta, filters))
