"""We delete and overwrite only what we wrote, and what we write is neither data nor open to others."""

import contextlib
import os
import shutil
import stat
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from data_loaders.petastorm.spark import SparkDatasetConverter, make_spark_converter
from horovod_spark_ext.cli.main import main
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import HDFSStore, Store
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets, prepare_data
from horovod_spark_ext.staging import mixing
from horovod_spark_ext.staging.cache import handles
from tests.contract.frameworks import Keras, Lightning, Torch, regression_rows, write_rows
from tests.contract.loaders import PlainLoader
from tests.recovery.loaders import preempted_after
from tests.stored.make import FILES

# Each is close to a name of ours.
NAMES = [
    "my.arrow",
    "notes.txt",
    "part-00000.parquet",
    "lease.txt",
    "epoch=0-step=1.ckpt",
    "mine/job",
    ".mine.tmp",
]
MINE = b"the user's own"


@pytest.fixture(autouse=True)
def _no_handles(monkeypatch):
    """Other tests' converters may still hold some."""
    monkeypatch.setattr(handles, "_handles", {})


def frame(spark, rows):
    return spark.range(0, rows, 1, 1).selectExpr("array(id / 32, 0D, 1D) x", "id / 32 y")


def files_in(*folders):
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def plant(folders, names=NAMES):
    paths = {folder / name for folder in folders for name in names}
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(MINE)
    return paths


def every_folder(*roots):
    return [*roots, *(path for root in roots for path in root.rglob("*") if path.is_dir())]


def planting_in_mailboxes(root, record):
    """A mailbox lasts only as long as its launch, so the worker plants there."""

    class Planting(PlainLoader):
        def _iterate(self):
            for folder in [*root.rglob("workers_*/mail-*"), *root.glob("workers_*")]:
                if not (path := folder / "planted.txt").exists():
                    path.write_bytes(MINE)
                    with record.open("a") as file:
                        print(path, file=file)
            yield from super()._iterate()

    return Planting


def planted_in_scratch(monkeypatch, store, folder):
    """Fits on sorted rows, and plants in the scratch of their shuffled copy while that is written."""
    planted, delete_scratch = set(), mixing._Shuffle.delete_scratch

    def plant_and_delete(shuffle, level):
        planted.update(plant([Path(store.get_localized_path(shuffle.folder), "_scratch")]))
        delete_scratch(shuffle, level)

    monkeypatch.setattr(mixing, "RUN_BYTES", 20_000)
    monkeypatch.setattr(mixing._Shuffle, "delete_scratch", plant_and_delete)
    x = np.linspace(0, 1, 4000, dtype=np.float32)
    estimator = Torch().estimator(1, store=store, shuffle_buffer_size=8, train_steps_per_epoch=1)
    estimator.fit_on_parquet(train_path=write_rows(folder, [[500] * 8], x=x, y=x.round()))
    assert planted
    return planted


@contextlib.contextmanager
def converter_cache(spark, folder):
    spark.conf.set(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF, str(folder))
    try:
        yield
    finally:
        spark.conf.unset(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF)


def rotating(framework):
    """Parameters with which the framework's own callbacks write and replace files in the run."""
    if isinstance(framework, Lightning):
        from pytorch_lightning.callbacks import ModelCheckpoint

        return {"callbacks": [ModelCheckpoint(filename="kept-{epoch}")], "logger": None}
    if isinstance(framework, Keras):
        from horovod_spark_ext.keras import BestModelCheckpoint

        return {"checkpoint_callback": BestModelCheckpoint(monitor="loss")}
    return {}


@pytest.mark.parametrize(
    "framework",
    [Lightning(), *(pytest.param(each, marks=pytest.mark.release) for each in (Torch(), Keras()))],
    ids=lambda each: each.name,
)
def test_a_users_file_in_every_place_that_we_write_to_outlives_all_that_deletes(
    spark, tmp_path, monkeypatch, framework
):
    root, copies, cache, saved = (tmp_path / name for name in ("store", "copies", "converted", "model"))
    plain = Store.create(root)
    copying = Store.create(root, train_path=copies / "train", val_path=copies / "val")
    estimator = framework.estimator(store=plain, epochs=2, keep_checkpoints=1, **rotating(framework))
    x, y = regression_rows(24)
    rows = write_rows(tmp_path / "rows", x=x, y=y)

    # Fill every place: datasets, their copies, a finished and an interrupted run, a killed driver's
    # leavings, the converter's cache and a saved model.
    with converter_cache(spark, cache):
        converter = make_spark_converter(frame(spark, 4))  # It takes dataset_idx 0.
    model = estimator.fit(frame(spark, 24), {"store": copying, "validation": 0.25, "run_id": "done"})
    model.save(str(saved))
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"run_id": "cut", "data_loader_class": preempted_after(9)}, train_path=rows)
    killed = root / "staged_datasets" / f"{'0' * 32}-{'0' * 8}"
    mail = root / "runs" / "cut" / "workers_1_0123abcd" / "mail-0123456789ab"
    for path in (killed / "_progress" / "0-5", killed / "_scratch" / "0-0.arrow", mail / "job"):
        path.parent.mkdir(parents=True)
        path.touch()
    planted = plant(every_folder(root, cache, saved)) | plant(every_folder(copies), ["_notes", ".mine.tmp"])

    # What replaces: checkpoints, logs, mailboxes, the copies, and datasets beyond the limit.
    record = tmp_path / "planted by workers"
    planting = {"data_loader_class": planting_in_mailboxes(root, record), "backend": LocalBackend(1)}
    estimator.fit_on_parquet({"run_id": "cut"}, train_path=rows)
    Torch().estimator(store=Store.create(root, save_runs=False), **planting).fit_on_parquet(train_path=rows)
    planted |= set(map(Path, record.read_text().splitlines()))
    assert sum(path.name == "planted.txt" for path in planted) >= 3
    planted |= planted_in_scratch(monkeypatch, plain, tmp_path / "sorted")
    limited = Store.create(root, copies / "train", copies / "val", max_cached_datasets=1)
    with prepare_data(1, limited, frame(spark, 5), ["y"], ["x"]):
        assert pq.read_table(copies / "train.1").num_rows == 5 and not list(copies.glob("val.1/part-*"))

    # What would replace a user's file is refused.
    planted |= plant([copies / "train.1"], ["notes.txt"])
    with pytest.raises(ValueError, match=r"train\.1, which holds 'notes\.txt', which staging did not write"):
        estimator.fit(frame(spark, 6), {"store": copying})
    planted |= plant([root / "runs"], ["taken/checkpoint", "taken/checkpoint.ckpt", "taken/checkpoint.keras"])
    with pytest.raises(ValueError, match=r"would overwrite .*taken/checkpoint.*another run_id"):
        estimator.fit_on_parquet({"run_id": "taken"}, train_path=rows)
    for writer in (model.write(), model.write().overwrite()):
        with pytest.raises(FileExistsError):
            writer.save(str(saved))

    # What deletes.
    converter.delete()
    assert len(delete_cached_datasets(plain)) == 1
    assert main(["delete", str(root), "done"]) == main(["delete", str(root), "--older-than", "0s"]) == 0

    assert [path for path in planted if not path.is_file() or path.read_bytes() != MINE] == []
    assert files_in(root, cache) - planted == set()


@pytest.mark.parametrize("source", ["none", "checkpoint", "rdd", "pandas"])
def test_a_training_path_with_the_users_files_is_refused(spark, tmp_path, source):
    x, y = regression_rows(8)
    path = write_rows(tmp_path / "train.0", x=x, y=y)
    before = {each: each.read_bytes() for each in files_in(tmp_path)}
    df = {
        "none": lambda: frame(spark, 8),
        "checkpoint": lambda: spark.read.parquet(path).localCheckpoint(eager=False),
        "rdd": lambda: spark.createDataFrame(spark.read.parquet(path).rdd, "x array<float>, y float"),
        "pandas": lambda: spark.createDataFrame(pq.read_table(path).to_pandas().assign(x=1.0)),
    }[source]()
    store = Store.create(tmp_path / "store", train_path=tmp_path / "train")
    with pytest.raises(ValueError, match=r"holds '0\.parquet', which staging did not write.*fit_on_parquet"):
        Torch().estimator(store=store).fit(df)
    assert {each: each.read_bytes() for each in files_in(tmp_path)} == before


def test_a_copy_that_the_released_version_made_is_replaced(spark, tmp_path):
    [staged] = (FILES / "dataset-1").glob("*/train")
    copy = shutil.copytree(staged, tmp_path / "train.0")
    (copy / "_STAGED").touch()
    store = Store.create(tmp_path / "store", train_path=tmp_path / "train")
    with prepare_data(1, store, frame(spark, 3), ["y"], ["x"]):
        assert pq.read_table(copy)["y"].to_pylist() == [0, 1 / 32, 2 / 32]


def test_the_command_deletes_a_released_run_and_names_what_it_leaves(tmp_path, capsys):
    runs = shutil.copytree(FILES / "runs-2", tmp_path / "runs")
    planted = plant([runs / "torch", runs / "torch" / "recovery"], ["notes.txt"])
    assert main(["delete", str(tmp_path), "torch", "keras", "lightning"]) == 0
    assert "no fit is known to have written: notes.txt and 1 more" in capsys.readouterr().out
    assert (files_in(tmp_path), os.listdir(runs)) == (planted, ["torch"])


def test_a_store_inside_the_datas_folder_is_refused_unless_it_is_hidden(spark, tmp_path):
    x, y = regression_rows(8)
    data, estimator = tmp_path / "my data", Torch().estimator()
    write_rows(data / "day=1", x=x, y=y)
    (tmp_path / "link").symlink_to(data)
    df, before = spark.read.parquet(str(data)), files_in(data)
    inside = [
        Store.create(data / "store"),
        Store.create(data),
        Store.create(tmp_path / "link" / "_day=2"),
        Store.create(tmp_path / "store", runs_path=data / "runs"),
    ]
    for store in inside:
        with pytest.raises(ValueError, match=r"lies in the data's folder, .*my data.*Put it elsewhere"):
            estimator.fit(df, {"store": store})
        with pytest.raises(ValueError, match="lies in the data's folder"):
            estimator.fit_on_parquet({"store": store}, train_path=data)
    with pytest.raises(ValueError, match=r"data path, .* lies in the data's folder"):
        estimator.fit(df, {"store": Store.create(tmp_path / "store", train_path=data / "copy")})
    assert files_in(data) == before

    hidden = {"store": Store.create(data / "_store"), "shuffle": False}
    models = estimator.fit(df, hidden), estimator.fit_on_parquet(hidden, train_path=data)
    np.testing.assert_array_equal(*(Torch().weights(model.getModel()) for model in models))
    assert spark.read.parquet(str(data)).count() == 8


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("usual_umask")
def test_a_root_that_we_create_is_its_owners_alone_and_an_existing_one_keeps_its_mode(
    spark, tmp_path, regression
):
    new, existing = tmp_path / "new", tmp_path / "existing"
    existing.mkdir()
    existing.chmod(0o775)
    store = Store.create(new / "store", train_path=new / "train", runs_path=new / "runs")
    Torch().estimator(store=store).fit(frame(spark, 8))
    with converter_cache(spark, new / "converted"):
        make_spark_converter(frame(spark, 8)).delete()
    for store in (Store.create(new / "no runs", save_runs=False), Store.create(existing)):
        Torch().estimator(store=store).fit_on_parquet(train_path=regression.paths["train_path"])
    roots = ["store", "train.0", "runs", "converted", "no runs"]
    assert {path.name: mode(path) for path in new.iterdir()} == dict.fromkeys(roots, 0o700)
    assert (mode(new), mode(existing)) == (0o755, 0o775)


def test_a_new_root_on_hdfs_is_created_under_a_private_umask(tmp_path, monkeypatch):
    def connect(**options):
        umask = (options["extra_conf"] or {}).get("fs.permissions.umask-mode")
        connections.append((umask, (tmp_path / "store").exists()))
        return pyarrow.fs.LocalFileSystem()

    connections = []
    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", mock.Mock(side_effect=connect))
    store = HDFSStore(f"hdfs://127.0.0.1:1{tmp_path}/store")
    for name in ("one", "two"):
        store.write_text(store.get_run_path(name) + "/file", name)
    assert connections == [(None, False), ("077", False)]


def test_an_executor_that_cannot_enter_the_store_is_told_the_remedy(spark, tmp_path):
    class Shut(type(Store.create(tmp_path))):
        """As for a user who may not enter it, nothing in this store exists for an executor."""

        driver = os.getpid()

        def exists(self, path):
            return os.getpid() == self.driver and super().exists(path)

    store = Shut(tmp_path / "store")
    with pytest.raises(ValueError, match=r"cannot see .* executors run as another user, create the folder"):
        Torch().estimator(store=store).fit(frame(spark, 8))
    assert list_cached_datasets(store) == []
