"""Weights stay out of the JVM's heap, a save is whole or absent, and `transform` lets filters reach the scan.

`tests/cluster/test_default_memory.py` runs networks that are larger than the heap.
"""

import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from pyspark import SparkContext
from pyspark.ml.functions import array_to_vector

from horovod_spark_ext.spark_ml.saving import saved_folder
from tests.contract.frameworks import FRAMEWORKS, Lightning, Torch, write_rows
from tests.defaults.scoring import frame, outputs
from tests.stored.make import FILES


def model_of(network, framework=None):
    return (framework or Torch()).model_class()(model=network, feature_columns=["x"], label_columns=["y"])


def loaded_weights(path):
    return Torch().weights(Torch().model_class().load(str(path)).getModel())


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def stored_bytes(folder):
    return b"".join(pq.read_table(folder).sort_by("start")["data"].to_pylist())


@pytest.fixture
def no_broadcasts(monkeypatch):
    """pyspark broadcasts a function of over 1 MB, and the JVM holds a broadcast whole."""
    monkeypatch.setattr(SparkContext, "broadcast", lambda *_: pytest.fail("A large value went to the JVM."))


@pytest.mark.spark_version
@pytest.mark.release_except("torch")
@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_a_network_is_scored_from_a_file_and_saved_in_small_parts(framework, spark, tmp_path, no_broadcasts):
    network, function = framework.dense(2400, 2400)  # 23 MB
    model, x = model_of(network, framework), np.ones((1, 2400), np.float32)
    model.save(tmp_path / "a model")
    assert max(part.stat().st_size for part in tmp_path.rglob("part-*")) < 17 << 20
    scored = type(model).load(tmp_path / "a model").transform(frame(spark, "x array<float>", x.tolist()))
    np.testing.assert_allclose(outputs(scored), function(x), atol=1e-4)


@pytest.mark.spark_version
def test_weights_in_the_users_functions_are_not_broadcast_either(spark, no_broadcasts):
    table = np.arange(3_000_000, dtype=np.float64)

    class ByRow(Lightning().model_class()):
        def get_prediction_fn(self):
            return lambda module, row: torch.tensor(table[row.x])

    model = ByRow(model=torch.nn.Linear(1, 1), feature_columns=["x"], label_columns=["y"])
    assert outputs(model.transform(frame(spark, "x int", [5, 2_999_999]))) == [5, 2_999_999]


@pytest.fixture(params=["renaming", "object store"])
def file_system(request, monkeypatch):
    if request.param == "object store":
        monkeypatch.setattr(saved_folder, "_RENAMING_SCHEMES", ())


@pytest.mark.spark_version
def test_a_failed_save_leaves_nothing_and_a_failed_overwrite_loses_nothing(
    spark, file_system, tmp_path, monkeypatch
):
    (old, _), (new, _), path = Torch().dense(3, 1), Torch().dense(3, 1), tmp_path / "model"

    def fill_disk(*_):
        raise OSError("No space left on device")

    def fail_to_save():
        before = tree(tmp_path)
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(saved_folder._HadoopFolder, "add_text", fill_disk)
            model_of(new).write().overwrite().save(path)
        assert tree(tmp_path) == before

    fail_to_save()
    model_of(old).save(path)
    fail_to_save()
    model_of(new).write().overwrite().save(path)
    np.testing.assert_array_equal(loaded_weights(path), Torch().weights(new))
    assert list(tmp_path.iterdir()) == [path] and len(list(path.glob("*/part-*"))) == 3


def test_a_released_save_loads_after_spark_died_in_its_overwrite(spark, file_system, tmp_path, monkeypatch):
    path = shutil.copytree(FILES / "saved-3" / "torch" / "model", tmp_path / "model")
    weights = loaded_weights(path)

    def refuse(*_):
        raise ConnectionRefusedError

    for name in ("add_text", "delete"):
        monkeypatch.setattr(saved_folder._HadoopFolder, name, refuse)
    with pytest.raises(ConnectionRefusedError):
        model_of(Torch().dense(3, 1)[0]).write().overwrite().save(path)
    np.testing.assert_array_equal(loaded_weights(path), weights)


@pytest.mark.spark_version
@pytest.mark.parametrize("name", ["model-2025-01-31T10:00:00", "model[1]"])
def test_a_folders_name_is_neither_a_url_nor_a_glob(spark, tmp_path, name):
    network, path = Torch().dense(3, 1)[0], tmp_path / name
    model_of(Torch().dense(3, 1)[0]).save(path)
    model_of(network).write().overwrite().save(path)
    np.testing.assert_array_equal(loaded_weights(path), Torch().weights(network))


def test_a_damaged_or_missing_part_is_named(spark, tmp_path):
    model_of(Torch().dense(3, 1)[0]).save(tmp_path / "model")
    [part] = (tmp_path / "model" / "weights").glob("part-*")
    part.with_name(f".{part.name}.crc").unlink()
    for damage in (lambda: part.write_bytes(part.read_bytes()[:-20]), part.unlink):
        damage()
        with pytest.raises(ValueError, match="weights is not as it was saved"):
            loaded_weights(tmp_path / "model")


def test_tensors_with_attributes_are_saved_in_the_weights_and_keep_them(spark, tmp_path):
    network = torch.nn.Sequential(
        torch.nn.Linear(300, 300), torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300)
    )
    network[1].weight = network[0].weight
    network[0].bias.requires_grad_(False)
    for tensor in (*network.parameters(), *network.buffers()):
        tensor._is_hf_initialized = True  # As `from_pretrained` leaves them.
    network[0].weight.owner = network[0]
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    Torch().estimator(model=network, optimizer=optimizer).save(tmp_path / "saved")

    assert len(stored_bytes(tmp_path / "saved" / "objects")) < 30_000
    weights = safetensors.torch.load(stored_bytes(tmp_path / "saved" / "weights"))
    torch.testing.assert_close(weights, dict([*network.named_parameters(), *network.named_buffers()]))
    estimator = Torch().estimator_class().load(tmp_path / "saved")
    loaded = estimator.getModel()
    assert all(each._is_hf_initialized for each in (*loaded.parameters(), *loaded.buffers()))
    assert loaded[0].weight.owner is loaded[0] and not loaded[0].bias.requires_grad
    assert loaded[1].weight is loaded[0].weight is estimator.getOptimizer().param_groups[0]["params"][0]


@pytest.mark.parametrize("has_vector", [False, True])
def test_a_filter_after_transform_reads_one_file_of_twenty(spark, tmp_path, has_vector):
    x = np.arange(60, dtype=np.float32).reshape(20, 3)
    for p in range(20):
        write_rows(tmp_path / "rows" / f"p={p}", x=x[p : p + 1])
    df, table = spark.read.parquet(str(tmp_path / "rows")), tmp_path / "rows"
    if has_vector:
        table = tmp_path / "vectors"
        df.withColumn("x", array_to_vector("x")).write.partitionBy("p").parquet(str(table))
        df = spark.read.parquet(str(table))
    others = [file for file in table.glob("*/*.parquet") if file.parent.name != "p=1"]
    assert len(others) == 19
    for file in others:
        file.write_bytes(b"Reading this fails.")
    network, function = Torch().dense(3, 1)
    scored = model_of(network).transform(df).where("p = 1")
    np.testing.assert_allclose(outputs(scored), function(x[1]), rtol=1e-5)
