"""The contract's main path on each cloud's server, through a proxy that throttles and drops connections."""

import os
import signal

import fsspec.config
import numpy as np
import pyarrow.parquet as pq
import pytest
from pytorch_lightning.callbacks import ModelCheckpoint

import horovod_spark_ext
from horovod_spark_ext.common.backend import WorkerError, WorkerLostError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets, prepare_data
from tests.clouds.conftest import BUCKET, PREFIX
from tests.clouds.proxy import FAULTS
from tests.contract.frameworks import FRAMEWORKS, Lightning, Torch, numpy_sgd, regression_rows, squared_errors
from tests.contract.loaders import PlainLoader

pytestmark = pytest.mark.timeout(600)

EPOCHS, ROWS = 14, 32
X, Y = regression_rows(ROWS + 5)


@pytest.fixture(scope="module")
def frame(spark):
    rows = [(x.tolist(), float(y), number >= ROWS) for number, (x, y) in enumerate(zip(X, Y, strict=True))]
    return spark.createDataFrame(rows, "x array<float>, y float, held boolean")


def dying(folder):
    """Rank 1 is killed before its seventh step while a fuse is left. `steps` counts its launch's steps."""

    class Dying(PlainLoader):
        given = 0

        def _process_batch(self, batch):
            if self.name == "train" and horovod_spark_ext.rank() == 1:
                if self.given == 6 and (fuse := next(folder.glob("fuse*"), None)):
                    fuse.unlink()
                    os.kill(os.getpid(), signal.SIGKILL)
                self.given += 1
                (folder / "steps").write_text(str(self.given))
            return batch

    return Dying


CASES = [
    pytest.param(
        cloud,
        framework,
        id=f"{cloud}-{framework.name}",
        marks=[pytest.mark.quick] if (cloud, framework.name) == ("minio", "torch") else [],
    )
    for cloud in ("minio", "azurite", "gcs")
    for framework in FRAMEWORKS
]


@pytest.mark.parametrize(("cloud", "framework"), CASES, indirect=["cloud"])
def test_a_fit_stages_loses_workers_resumes_and_scores_while_requests_fail(
    cloud, framework, frame, tmp_path, monkeypatch
):
    store = cloud.store()
    # Each step takes all the rows, so their order does not matter and NumPy can give the weights.
    estimator = framework.estimator(num_proc=2, batch_size=ROWS // 2, epochs=EPOCHS, scale_lr=False)
    estimator.setParams(store=store, run_id="run", validation="held", data_loader_class=dying(tmp_path))
    for name in ("fuse 1", "fuse 2"):
        (tmp_path / name).touch()
    cloud.proxy.fail_every(40)

    with pytest.raises(WorkerLostError, match=r"(?s)SIGKILL.*No retry is left"):
        estimator.fit(frame, {estimator.max_retries: 1})
    assert not list(tmp_path.glob("fuse*"))
    model = estimator.fit(frame)

    weights = numpy_sgd([np.arange(ROWS)] * EPOCHS, X, Y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, rtol=1e-4)
    val_loss = squared_errors(weights, X[ROWS:], Y[ROWS:]).mean()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(val_loss, rel=1e-3)
    assert int((tmp_path / "steps").read_text()) < EPOCHS  # The last launch began at a checkpoint.

    monkeypatch.setitem(fsspec.config.conf, cloud.scheme, cloud.options)
    model.save(saved := cloud.store().prefix_path)
    scored = framework.model_class().load(saved).transform(frame).collect()
    inputs = np.array([row.x for row in scored])
    outputs = [row.y__output for row in scored]
    assert len(scored) == len(X)
    np.testing.assert_allclose(outputs, inputs @ weights[:-1] + weights[-1], rtol=1e-3, atol=1e-5)

    [dataset] = list_cached_datasets(store)
    assert (dataset.train_rows, dataset.val_rows, dataset.in_use) == (ROWS, 5, False)
    assert delete_cached_datasets(store) == [dataset.name]
    assert set(cloud.proxy.faults) == set(FAULTS)
    cloud.owner.invalidate_cache()
    left = cloud.owner.find(store.get_localized_path(store.prefix_path))
    assert [path for path in left if "/runs/run/" not in path or "/mail-" in path or "/lease." in path] == []
    assert any(path.endswith("/run.json") for path in left)


def test_a_save_in_a_bucket_replaces_only_an_earlier_save(cloud, spark, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, cloud.scheme, cloud.options)
    store, kind = cloud.store(), Torch().estimator_class()
    path, longer, plain = (f"{store.prefix_path}/{name}" for name in ("a [1]", "a [1] more", "notes"))
    cloud.proxy.fail_every(7)

    with pytest.raises(FileNotFoundError, match="holds no saved model"):
        kind.load(path)
    Torch().estimator(epochs=2).save(longer)
    Torch().estimator(epochs=3).save(path)
    with pytest.raises(FileExistsError, match="already exists"):
        Torch().estimator(epochs=4).save(path)
    Torch().estimator(epochs=5).write().overwrite().save(path)
    assert [kind.load(each).getEpochs() for each in (longer, path)] == [2, 5]
    cloud.owner.invalidate_cache()
    counts = [len(cloud.owner.find(store.get_localized_path(each))) for each in (longer, path)]
    assert counts[0] == counts[1] > 0

    for name, target in ((f"{path}/notes.txt", path), (plain, plain)):
        cloud.owner.pipe_file(store.get_localized_path(name), b"mine")
        with pytest.raises(FileExistsError, match=r"would delete .*notes"):
            Torch().estimator().write().overwrite().save(target)
        assert store.read(name) == b"mine"

    monkeypatch.setitem(fsspec.config.conf, cloud.scheme, cloud.owner_options)
    with pytest.raises(FileNotFoundError, match="no bucket or container 'bukcet'"):
        Torch().estimator().save(f"{cloud.scheme}://bukcet/model")
    assert cloud.buckets() == [BUCKET]


@pytest.mark.parametrize(
    "cloud", [pytest.param("minio", marks=pytest.mark.quick), "azurite", "gcs"], indirect=True
)
def test_a_mistyped_bucket_is_an_error_and_is_never_created(cloud, frame, regression):
    url = f"{cloud.scheme}://bukcet/{PREFIX}"
    for save_runs in (True, False):
        store = Store.create(url, save_runs=save_runs, storage_options=cloud.owner_options)
        estimator = Torch().estimator(store=store)
        with pytest.raises(FileNotFoundError, match="no bucket or container 'bukcet'"):
            estimator.fit(frame)
        with pytest.raises(FileNotFoundError, match="no bucket or container 'bukcet'"):
            estimator.fit_on_parquet(**regression.paths)
    assert cloud.buckets() == [BUCKET]


def test_a_large_partition_is_staged_in_several_files_in_order_and_rewritten_through_failures(azurite, spark):
    # Azure's client repeats no 429 itself. The nulls at the start make the first file be written twice.
    azurite.proxy.reset()
    store, rows = azurite.store(), 50_000
    x = "if(id < 10000, null, transform(sequence(1, 500), i -> float(hash(id, i))))"
    frame = spark.range(rows, numPartitions=1).selectExpr(f"{x} as x", "float(id) as y")
    failed = set()

    def once(method, target):
        request = (method, target.partition(".parquet")[0])
        if ".parquet" in target and request not in failed:
            failed.add(request)
            return "429"
        return None

    azurite.proxy.choose = once
    with prepare_data(1, store, frame, ["y"], ["x"], on_null=0.0) as index:
        azurite.proxy.reset()
        folder = store.get_localized_path(store.get_train_data_path(index))
        azurite.owner.invalidate_cache()
        sizes = azurite.owner.du(folder, total=False)
        labels = [pq.read_table(name, columns=["y"], filesystem=azurite.owner)["y"] for name in sorted(sizes)]
    assert {"GET", "PUT"} <= {method for method, _ in failed}
    assert max(sizes.values()) < 70 << 20 < sum(sizes.values())
    np.testing.assert_array_equal(np.concatenate(labels), np.arange(rows))


def test_a_lightning_checkpoint_in_a_mistyped_bucket_does_not_create_it(cloud, regression, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, cloud.scheme, cloud.owner_options)
    saver = ModelCheckpoint(f"{cloud.scheme}://bukcet/checkpoints")
    with pytest.raises(WorkerError, match="no bucket or container 'bukcet'"):
        Lightning().estimator(callbacks=[saver]).fit_on_parquet(**regression.paths)
    assert cloud.buckets() == [BUCKET]


@pytest.mark.parametrize("fault", ["429", "503", "lost reply"])
def test_a_checkpoint_outlasts_more_failures_than_the_client_itself_retries(cloud, fault, regression):
    # gcsfs makes 6 attempts and Azure's client 7. s3fs makes 5, here without botocore's within each.
    store = cloud.store(
        **{"config_kwargs": {"retries": {"total_max_attempts": 1}}} if cloud.scheme == "s3" else {}
    )
    cloud.proxy.fail_next(8, fault, writes_checkpoint)
    model = Torch().estimator(store=store, run_id="run", batch_size=24).fit_on_parquet(**regression.paths)
    assert cloud.proxy.faults == {fault: 8}
    expected = numpy_sgd([np.arange(24)], regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, rtol=1e-4)


def writes_checkpoint(method, target):
    return method in ("PUT", "POST") and "recovery" in target
