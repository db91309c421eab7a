"""What released versions stored must open in every later one. `make.py` says how the files were written."""

import importlib
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from data_loaders.petastorm import make_reader
from horovod_spark_ext.common.util import list_cached_datasets, prepare_data
from tests.contract.frameworks import FRAMEWORKS, numpy_sgd, squared_errors
from tests.recovery.loaders import preempted_after, take_steps
from tests.stored import embeddings, folders, raw_tables
from tests.stored.make import FILES, INTERRUPTED, LONG, ROWS, SCHEMA, STAGED, WRITERS, X, Y

IN_ORDER = np.arange(24).reshape(6, 4).tolist()

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)


def versions(kind):
    return sorted(path.name for path in FILES.glob(f"{kind}-*"))


def test_every_present_format_version_has_files():
    assert set(WRITERS) <= {path.name for path in FILES.iterdir()}, "Run python -m tests.stored.make"


@pytest.mark.parametrize("version", versions("dataset"))
def test_a_staged_dataset_is_found_by_its_key(spark, store, version):
    shutil.copytree(FILES / version, store.get_localized_path(f"{store.prefix_path}/staged_datasets"))
    [dataset] = list_cached_datasets(store)
    assert (dataset.columns, dataset.train_rows, dataset.val_rows) == (("x", "y"), 17, 7)
    # Staging would refuse this empty frame.
    with prepare_data(1, store, spark.createDataFrame([], SCHEMA), **STAGED) as handle:
        model = FRAMEWORKS[0].estimator(store=store, validation=0.25).fit_on_parquet()
        train, val = (
            pq.read_table(store.get_localized_path(path))["y"].to_pylist()
            for path in (store.get_train_data_path(handle), store.get_val_data_path(handle))
        )
    assert sorted(train + val) == sorted(Y.tolist())
    errors = squared_errors(FRAMEWORKS[0].weights(model.getModel()), X, Y)[np.isin(Y, val)]
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(errors.mean(), rel=1e-5)


@each_framework
def test_a_run_of_version_1_is_finished(framework, regression, store, tmp_path):
    """The files are of this very fit, interrupted in its third epoch."""
    shutil.copytree(FILES / "runs-1", store.get_localized_path(store.get_runs_path()))
    estimator = framework.estimator(epochs=3, data_loader_class=preempted_after(None, tmp_path))
    model = estimator.fit_on_parquet({"store": store, "run_id": framework.name}, **regression.paths)
    resumed = take_steps(tmp_path)
    expected = estimator.fit_on_parquet(**regression.paths)
    assert resumed[:6] == take_steps(tmp_path)[12:18]
    np.testing.assert_allclose(*(framework.weights(each.getModel()) for each in (model, expected)), atol=1e-6)
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == [0, 1, 2]


@each_framework
@pytest.mark.parametrize("version", versions("runs")[1:])
@pytest.mark.release_except("torch", "runs-2")
def test_a_run_goes_on_inside_its_epoch(framework, version, store, tmp_path):
    shutil.copytree(FILES / version, store.get_localized_path(store.get_runs_path()))
    estimator = framework.estimator(store=store, run_id=framework.name, **INTERRUPTED)
    model = estimator.setDataLoaderClass(preempted_after(None, tmp_path)).fit_on_parquet(train_path=ROWS)
    assert take_steps(tmp_path)[:4] == IN_ORDER[2:]
    np.testing.assert_allclose(framework.weights(model.getModel()), numpy_sgd(IN_ORDER * 3, X, Y), atol=1e-6)
    if framework.name == "keras":
        assert model.getHistory()["loss"] == [epoch["loss"] for epoch in model.getEpochMetrics()]
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == [0, 1, 2]


@each_framework
@pytest.mark.parametrize("version", versions("long-runs"))
@pytest.mark.release_except("torch")
def test_a_long_run_goes_on_with_its_whole_history(framework, version, store, tmp_path):
    shutil.copytree(FILES / version, store.get_localized_path(store.get_runs_path()))
    estimator = framework.estimator(store=store, run_id=framework.name, **LONG)
    model = estimator.setDataLoaderClass(preempted_after(None, tmp_path)).fit_on_parquet(train_path=ROWS)
    assert len(take_steps(tmp_path)) < 4
    losses = [squared_errors(numpy_sgd([list(range(24))] * done, X, Y), X, Y).mean() for done in range(36)]
    assert [epoch["loss"] for epoch in model.getEpochMetrics()] == pytest.approx(losses, rel=1e-3)
    if framework.name == "keras":
        assert model.getHistory()["loss"] == pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize("kind", folders.KINDS)
@pytest.mark.parametrize("version", versions("folder-runs"))
@pytest.mark.release_except("folder-runs-5")
def test_a_run_goes_on_from_a_folder(kind, version, store, tmp_path):
    shutil.copytree(FILES / version, store.get_localized_path(store.get_runs_path()))
    estimator = folders.estimator(kind, store=store, run_id=kind, **INTERRUPTED)
    model = estimator.setDataLoaderClass(preempted_after(None, tmp_path)).fit_on_parquet(train_path=ROWS)
    rest = take_steps(tmp_path)[:4]
    if kind == "own-loop":  # It began on two ranks, which each read half of the rows in order.
        steps = [[row, row + 1, row + 12, row + 13] for row in range(0, 12, 2)]
        assert sorted(np.ravel(rest)) == sorted(np.ravel(steps[2:]))
    else:
        steps = IN_ORDER
        assert rest == steps[2:]
    np.testing.assert_allclose(folders.weights(model), numpy_sgd((steps * 3)[:14] + rest, X, Y), atol=1e-6)


@each_framework
@pytest.mark.parametrize("version", versions("saved"))
@pytest.mark.release_except("saved-2", "torch")
def test_a_saved_estimator_fits_and_a_saved_model_scores(framework, version, spark):
    from tests.launch.jobs import InDriver

    folder, expected = FILES / version / framework.name, numpy_sgd(IN_ORDER, X, Y)
    estimator = framework.estimator_class().load(str(folder / "estimator"))
    fitted = estimator.setBackend(InDriver()).fit_on_parquet(train_path=ROWS)
    np.testing.assert_allclose(framework.weights(fitted.getModel()), expected, atol=1e-6)

    model, frame = framework.model_class().load(str(folder / "model")), spark.read.parquet(ROWS)
    scores = [row.y__output for row in model.transform(frame).collect()]
    np.testing.assert_allclose(scores, X @ expected[:-1] + expected[-1], atol=1e-5)
    # A stored epoch keeps the name that its metric had when it was saved.
    stored = "group_0_y" if int(version.removeprefix("saved-")) < 5 else "l1_loss"
    epoch = {name.replace("l1_loss", stored): value for name, value in fitted.getEpochMetrics()[0].items()}
    assert model.getEpochMetrics() == [pytest.approx(epoch)]
    errors = squared_errors(expected, X, Y)
    values = {"loss": errors.mean()}
    if version != "saved-1" and (name := {"torch": "l1_loss", "keras": "mae"}.get(framework.name)):
        values[name] = np.sqrt(errors).mean()
    assert model.evaluate(frame, backend=InDriver(), verbose=0) == pytest.approx(values, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "package", "model_class"),
    [("table", "torch", "TorchModel"), ("text", "huggingface", "HuggingFaceModel")],
)
@pytest.mark.parametrize("version", versions("raw-tables"))
@pytest.mark.release_except("table")
def test_a_saved_model_of_a_raw_table_predicts_what_it_did(version, name, package, model_class):
    module = importlib.import_module(f"horovod_spark_ext.{package}")
    model = getattr(module, model_class).load(str(FILES / version / name))
    assert model.getClasses() == ["free", "paid", "trial"]
    expected = json.loads((FILES / version / f"{name}.json").read_text())
    np.testing.assert_allclose(raw_tables.probabilities(model), expected, atol=1e-5)


@pytest.mark.parametrize("version", versions("raw-tables"))
def test_a_run_goes_on_with_what_it_learnt(version, store, tmp_path):
    shutil.copytree(FILES / version / "runs", store.get_localized_path(store.get_runs_path()))
    raw_tables.TABLE.assign(city="Rome", age=1.0).to_parquet(tmp_path / "rows.parquet")
    estimator = raw_tables.table_estimator(store=store, run_id="table")
    model = estimator.fit_on_parquet(train_path=tmp_path / "rows.parquet")
    assert model.getPreprocessing().vocabularies == {"city": ["Kyiv", "Lima", "Oslo"]}
    assert model.getPreprocessing().means == {"age": 30}
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == [1]


@pytest.mark.parametrize("version", versions("embeddings"))
def test_sharded_tables_load_and_go_on_with_their_rows_on_another_number_of_workers(version, store, tmp_path):
    from horovod_spark_ext.torch import TorchModel
    from tests.embeddings import networks
    from tests.launch.jobs import InDriver

    steps = json.loads((FILES / version / "steps.json").read_text())
    expected = networks.by_hand("adagrad", steps)
    networks.assert_same(TorchModel.load(str(FILES / version / "model")).getModel(), expected)

    shutil.copytree(FILES / version / "runs", store.get_localized_path(store.get_runs_path()))
    noting = preempted_after(None, tmp_path)
    estimator = embeddings.estimator(
        backend=InDriver(), store=store, run_id="tables", data_loader_class=noting
    )
    model = estimator.fit_on_parquet(train_path=FILES / version / "rows")
    rest = take_steps(tmp_path)[: embeddings.STEPS - embeddings.DONE]
    assert list(map(sorted, rest)) == list(map(sorted, steps[embeddings.DONE :]))
    networks.assert_same(model.getModel(), expected)


def test_a_dataset_in_petastorms_format_is_read():
    with make_reader((FILES / "petastorm").as_uri()) as reader:
        found = sorted(reader, key=lambda row: row.number)
    np.testing.assert_array_equal([row.x for row in found], X)
