"""`model_fn` builds the network on the workers, and the model refers to its files in the store."""

import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import safetensors.torch
import torch
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from torch import nn

from horovod_spark_ext.cli.main import main
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.torch import ColumnSpec, TorchEstimator, TorchModel
from horovod_spark_ext.torch.saving.bundle import Bundle
from tests.contract.frameworks import LR, MOMENTUM, Torch, numpy_sgd, squared_errors, write_rows
from tests.defaults.scoring import frame, outputs
from tests.defaults.test_edited_code import project  # noqa: F401
from tests.s3_server import s3  # noqa: F401
from tests.torch_api.networks import zero_linear

WEIGHTS = Torch().weights


def sgd(model, lr=LR):
    return torch.optim.SGD(model.parameters(), lr, MOMENTUM)


def linear(columns):
    return zero_linear(columns["x"].size)


def wide():
    """A network of 10 MB, which is too large to travel in a message."""
    return nn.Sequential(nn.Linear(3, 1600), nn.Linear(1600, 1600), nn.Linear(1600, 1))


def estimator(model_fn=linear, **params):
    defaults = {"model": None, "optimizer": None, "optimizer_fn": sgd, "shuffle": False, "batch_size": 24}
    return Torch().estimator(model_fn=model_fn, **defaults | params)


def expected(regression, epochs=1):
    return numpy_sgd([range(24)] * epochs, regression.x, regression.y)


def assert_scores(model, df, weights, regression):
    np.testing.assert_allclose(
        outputs(model.transform(df)), regression.val_x @ weights[:-1] + weights[-1], atol=1e-5
    )


def folders_in(store):
    return sorted(Path(store.get_localized_path(store.prefix_path)).rglob("weights_*"))


def until(condition):
    """A dropped model's lease is ended by a thread."""
    gc.collect()
    while not condition():
        time.sleep(0.02)


@pytest.fixture
def df(spark, regression):
    return spark.read.parquet(regression.paths["val_path"])


@pytest.fixture
def modes(monkeypatch):
    """How the driver has opened networks, from now on."""
    seen, original = [], Bundle.open

    def spy(bundle, mode="copied"):
        seen.append(mode)
        return original(bundle, mode)

    monkeypatch.setattr(Bundle, "open", spy)
    return seen


@pytest.mark.parametrize("workers", [3, pytest.param(8, marks=pytest.mark.release)])
def test_workers_build_the_network_and_train_it_as_one_process_would(regression, store, workers):
    driver = os.getpid()

    def on_worker(columns):
        assert os.getpid() != driver
        return linear(columns)

    fit = estimator(on_worker, backend=LocalBackend(workers), batch_size=24 // workers, epochs=3, store=store)
    model = fit.fit_on_parquet(**regression.paths)

    [folder] = folders_in(store)
    stored = safetensors.torch.load_file(folder / "weights.safetensors")
    np.testing.assert_allclose(WEIGHTS(model.getModel()), expected(regression, 3), atol=1e-5)
    torch.testing.assert_close(stored, dict(model.getModel().state_dict()), rtol=0, atol=0)
    assert model.getModel() is model.getModel() is model.copy().getOrDefault("model")
    assert not model.getModel().training and model.getOptimizer() is None


def test_the_seed_decides_the_first_weights(regression):
    def fitted(seed):
        fit = estimator(lambda: nn.Linear(3, 1), random_seed=seed)
        return WEIGHTS(fit.fit_on_parquet(**regression.paths).getModel()).tolist()

    assert fitted(1) == fitted(1) != fitted(2)


def test_columns_have_the_types_and_shapes_of_the_batches(tmp_path):
    rows = {
        "x": np.zeros((6, 8), np.float64),
        "flag": [True, False] * 3,
        "ids": [[1], [1, 2], [1, 2, 3]] * 2,
        "text": list("abcdef"),
        "y": np.zeros(6),
    }
    path = write_rows(tmp_path / "rows", **rows)

    def seen(**params):
        def show(columns):
            raise LookupError(columns)

        with pytest.raises(WorkerError) as raised:
            estimator(show, feature_cols=list(rows)[:-1], **params).fit_on_parquet(train_path=path)
        [columns] = raised.value.__cause__.args
        assert all(type(each) is ColumnSpec and each.name == name for name, each in columns.items())
        return {name: (each.dtype, each.shape) for name, each in columns.items()}

    shapes = [[-1, 2, 4], None, None, None]
    assert seen(pad_to={"ids": 5}, input_shapes=shapes, column_dtypes={"y": "float64"}) == {
        "x": (torch.float32, (2, 4)),
        "flag": (torch.uint8, ()),
        "ids": (torch.int64, (5,)),
        "text": (None, ()),
        "y": (torch.float64, ()),
    }

    def change(batch):
        longest = max(map(len, batch["ids"]))
        padded = np.array([[*row, *[0] * (longest - len(row))] for row in batch["ids"]])
        return batch | {"x": batch["x"][:, :3].astype("int32"), "padded": padded}

    changed = seen(batch_transformation_fn=change)
    assert changed["x"] == (torch.int32, (3,))
    assert changed["ids"] == changed["padded"] == (torch.int64, (None,))
    with pytest.raises(ValueError, match="pad_to"):
        _ = ColumnSpec(name="ids", dtype=torch.int64, shape=(None,)).size


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        ({"model_fn": nn.Linear(3, 1)}, ValueError, "already built"),
        ({"model_fn": lambda width: None}, ValueError, "one named columns"),
        ({"model": nn.Linear(3, 1)}, ValueError, "model or model_fn, not both"),
        (
            {"optimizer": sgd(nn.Linear(3, 1)), "optimizer_fn": None},
            ValueError,
            "optimizer_fn or learning_rate",
        ),
        ({"optimizer_fn": None}, ValueError, "optimizer_fn or learning_rate"),
        ({"model_fn": dict}, WorkerError, "must return a torch.nn.Module, but gave dict"),
        ({"model_fn": lambda: nn.Linear(4, 1)}, WorkerError, "does not fit the columns 'x'"),
        ({"model_fn": lambda: nn.Linear(3, 1).half(), "mixed_precision": "float16"}, WorkerError, "float32"),
    ],
)
def test_mistakes_are_named(regression, params, error, message):
    with pytest.raises(error, match=message):
        estimator(**params).fit_on_parquet(**regression.paths)


def test_a_network_in_float64_is_told_of_rounded_columns(regression):
    fit = estimator(lambda: nn.Linear(3, 1).double(), column_dtypes={"y": "float64"})
    with pytest.warns(UserWarning, match=r"column_dtypes=\{'x': 'float64'\}"):
        fit.fit_on_parquet(**regression.paths)


def test_a_run_goes_on_only_with_the_same_layers(regression, store):
    def fit(activation, **params):
        network = partial(lambda: nn.Sequential(zero_linear(3), activation()))
        return estimator(network, store=store, run_id="run", **params).fit_on_parquet(**regression.paths)

    fit(nn.Identity)
    with pytest.raises(WorkerError, match="Identity there, and Tanh here"):
        fit(nn.Tanh)
    given = nn.Sequential(zero_linear(3), nn.Tanh())
    with pytest.raises(ValueError, match="Identity there, and Tanh here"):
        estimator(None, model=given, store=store, run_id="run").fit_on_parquet(**regression.paths)
    np.testing.assert_allclose(WEIGHTS(fit(nn.Identity).getModel()), expected(regression, 2), atol=1e-5)


def test_a_model_is_used_without_loading_its_weights_and_a_loaded_one_needs_no_store(
    regression, store, df, tmp_path, modes
):
    model = estimator(wide, optimizer_fn=partial(sgd, lr=1e-6), store=store).fit_on_parquet(
        **regression.paths
    )
    modes.clear()
    scored = model.transform(df)
    assert scored.schema["y__output"].dataType.simpleString() == "double"
    model.explainParams()
    model.save(tmp_path / "saved")
    assert not modes
    loaded = TorchModel.load(tmp_path / "saved")
    scores = outputs(scored)
    shutil.move(store.get_localized_path(store.prefix_path), tmp_path / "moved")
    loaded.save(tmp_path / "again")
    shutil.rmtree(tmp_path / "saved")
    assert outputs(loaded.transform(df)) == scores and set(modes) == {"hollow"}

    loss = loaded.evaluate(df, backend=estimator().getBackend(), verbose=0)["loss"]
    with torch.no_grad():
        direct = (
            TorchModel.load(tmp_path / "again").getModel()(torch.tensor(regression.val_x)).ravel().numpy()
        )
    np.testing.assert_allclose(scores, direct, atol=1e-5)
    assert loss == pytest.approx(np.mean((direct - regression.val_y) ** 2), rel=1e-5)
    assert loss == pytest.approx(model.getEpochMetrics()[0]["val_loss"], rel=1e-5)


def test_a_module_that_the_user_changes_or_replaces_is_what_is_scored_and_saved(regression, df, tmp_path):
    model, weights = estimator().fit_on_parquet(**regression.paths), expected(regression)
    before, apart = model.transform(df), copy.deepcopy(model)
    with torch.no_grad():
        next(model.getModel().parameters()).zero_()
    model.save(tmp_path / "changed")

    assert_scores(TorchModel.load(tmp_path / "changed"), df, weights * [0, 0, 0, 1], regression)
    assert_scores(model, df, weights * [0, 0, 0, 1], regression)
    np.testing.assert_allclose(outputs(before), regression.val_x @ weights[:-1] + weights[-1], atol=1e-5)
    assert_scores(apart, df, weights, regression)
    assert_scores(apart.setModel(zero_linear(3)), df, weights * 0, regression)


@pytest.mark.release
def test_pipelines_tuners_and_saved_estimators_take_model_fn(spark, regression, df, tmp_path):
    train = spark.read.parquet(regression.paths["train_path"])
    Pipeline(stages=[estimator()]).save(str(tmp_path / "pipeline"))
    pipeline = Pipeline.load(str(tmp_path / "pipeline"))
    fit = pipeline.getStages()[0].setBackend(estimator().getBackend())
    assert type(fit) is TorchEstimator
    pipeline.fit(train).save(str(tmp_path / "fitted"))
    assert_scores(PipelineModel.load(str(tmp_path / "fitted")), df, expected(regression), regression)

    grid = [{fit.learning_rate: rate} for rate in (1e-9, LR)]
    evaluator = RegressionEvaluator(predictionCol="y__output", labelCol="y")
    tuner = TrainValidationSplit(estimator=fit, estimatorParamMaps=grid, evaluator=evaluator, seed=0)
    assert_scores(tuner.fit(train), df, expected(regression), regression)


def test_later_fits_and_the_command_line_leave_a_live_models_files_alone(regression, store, capsys):
    fit = partial(estimator(store=store, run_id="run", keep_checkpoints=1).fit_on_parquet, **regression.paths)
    first, second = fit(), fit()
    del second
    until(lambda: len([lease for each in folders_in(store) for lease in each.glob("lease.*")]) == 1)
    third = fit()
    assert len(folders_in(store)) == 2
    assert main(["delete", store.prefix_path, "run"]) == 1
    assert "Kept run run: a live model is using it" in capsys.readouterr().out
    for model, epochs in ((first, 1), (third, 3)):
        np.testing.assert_allclose(WEIGHTS(model.getModel()), expected(regression, epochs), atol=1e-5)

    until(lambda: main(["delete", store.prefix_path, "run"]) == 0)
    assert not store.exists(store.get_run_path("run"))


def test_without_runs_the_files_last_as_long_as_a_model_or_its_frames(regression, df, tmp_path):
    store, weights = Store.create(tmp_path / "store", save_runs=False), expected(regression)
    fit = partial(estimator(store=store).fit_on_parquet, **regression.paths)
    scored, model = fit().transform(df), fit()
    assert len(folders_in(store)) == 2
    pickled = cloudpickle.dumps(model)
    del model
    until(lambda: len(folders_in(store)) == 1)

    np.testing.assert_allclose(outputs(scored), regression.val_x @ weights[:-1] + weights[-1], atol=1e-5)
    assert_scores(pickle.loads(pickled), df, weights, regression)


@pytest.mark.release
@pytest.mark.parametrize("store", ["None", "Store.create(folder + '/store', save_runs=False)"])
def test_a_program_that_keeps_no_runs_leaves_no_weights(regression, tmp_path, store):
    program = (
        "from tests.torch_api.test_model_fn import Store, estimator\n"
        f"folder = {str(tmp_path)!r}\n"
        f"model = estimator(store={store}).fit_on_parquet(**{regression.paths})\n"
        "import pathlib; assert list(pathlib.Path(folder).rglob('*.safetensors'))"
    )
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TMPDIR": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("weights*"))


def test_files_that_are_changed_or_gone_are_named(regression, store, df, tmp_path):
    # No other test has these weights, of which Spark's workers would have a good copy.
    model = estimator(store=store, epochs=5).fit_on_parquet(**regression.paths)
    [folder] = folders_in(store)
    file = folder / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    for use in (model.getModel, partial(model.save, tmp_path / "saved"), model.transform(df).collect):
        with pytest.raises(Exception, match=r"weights\.safetensors has changed since the fit"):
            use()
    shutil.rmtree(folder)
    for use in (model.getModel, partial(model.save, tmp_path / "saved"), partial(model.transform, df)):
        with pytest.raises(FileNotFoundError, match="has been deleted or cannot be seen"):
            use()
    assert not (tmp_path / "saved").exists()


@pytest.mark.release
def test_a_network_in_the_store_is_not_scored_with_code_that_was_edited_since(spark, project, tmp_path):  # noqa: F811
    project.write(factor=2)
    fit = estimator(project.load().Network, optimizer_fn=partial(sgd, lr=0.0))
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path / "rows", x=[1.0, 2.0], y=[0.0, 0.0]))
    project.write(factor=3)
    df = frame(spark, "x float, y float", [5.0], [0.0])
    for use in (model.transform, model.evaluate):
        with pytest.raises(RuntimeError, match="has been edited since the network was trained"):
            use(df)
    model.getModel()
    assert outputs(model.transform(df)) == [10]


@pytest.mark.release
def test_tasks_read_a_bucket_with_credentials_that_no_save_or_pickle_holds(regression, df, s3, tmp_path):  # noqa: F811
    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    model = estimator(store=store, epochs=2).fit_on_parquet(**regression.paths)
    weights = expected(regression, 2)
    assert_scores(model, df, weights, regression)
    loss = model.evaluate(df, store=Store.create(tmp_path / "other"))["loss"]
    assert loss == pytest.approx(squared_errors(weights, regression.val_x, regression.val_y).mean(), rel=1e-5)

    model.save(tmp_path / "saved")
    written = [
        cloudpickle.dumps(model),
        *(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()),
    ]
    assert not any(value.encode() in data for data in written for value in s3.storage_options.values())


def test_a_large_given_network_needs_no_store_after_the_fit_and_its_optimizer_is_loaded_when_asked(
    regression, store, tmp_path, spark
):
    network = wide()
    reference = copy.deepcopy(network)
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-5) for each in (network, reference)]
    fit = estimator(None, model=network, optimizer=optimizers[0], optimizer_fn=None, store=store)
    model = fit.fit_on_parquet(**regression.paths)
    assert not folders_in(store) and "optimizer: The optimizer" in model.explainParams()
    assert "<not loaded>" in model.explainParam("optimizer")
    shutil.rmtree(store.get_localized_path(store.prefix_path))
    model.save(tmp_path / "saved")

    x, y = torch.tensor(regression.x), torch.tensor(regression.y)
    nn.functional.mse_loss(reference(x).ravel(), y).backward()
    optimizers[1].step()
    for each in (model, TorchModel.load(tmp_path / "saved")):
        optimizer, weight = each.getOptimizer(), each.getModel()[1].weight
        assert optimizer.param_groups[0]["params"][2] is weight
        torch.testing.assert_close(optimizer.state[weight], optimizers[1].state[reference[1].weight])
