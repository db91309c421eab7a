"""`save` costs the user no file, and models of the released formats score as they did."""

import io
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from pyspark.sql import types

from horovod_spark_ext.lightning.legacy import to_lightning_module
from horovod_spark_ext.torch.estimator import ModuleModel
from horovod_spark_ext.torch.saving.bundle import dump_by_reference
from tests.contract.frameworks import Keras, Lightning, Torch, write_rows
from tests.defaults.scoring import frame, outputs
from tests.defaults.test_outputs import Stepped
from tests.defaults.test_scored_inputs import NAMED, NAMED_SCHEMA, Named, named_estimator
from tests.stored.make import FILES


def small_model():
    return Torch().model_class()(model=Torch().dense(3, 1)[0], feature_columns=["x"], label_columns=["y"])


@pytest.mark.spark_version
def test_save_refuses_an_existing_folder_and_overwrite_replaces_only_a_save(spark, tmp_path):
    notes, model = tmp_path / "notes.txt", small_model()
    notes.write_text("mine")
    for saved in (model, Keras().estimator()):
        with pytest.raises(FileExistsError, match=r"already exists.*overwrite\(\)"):
            saved.save(tmp_path)
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match=r"would delete .*notes\.txt"):
            model.write().overwrite().save(path)
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"

    table = tmp_path / "table" / "day=1" / "part-00000.parquet"
    left_over = tmp_path / "a model" / "objects" / "part-00000.parquet"
    for path in (table, left_over):
        path.parent.mkdir(parents=True)
        path.touch()
    with pytest.raises(FileExistsError, match=r"would delete .*day=1"):
        model.write().overwrite().save(tmp_path / "table")
    model.write().overwrite().save(tmp_path / "a model")
    assert table.exists() and not left_over.exists()
    table.parent.rename(tmp_path / "a model" / "predictions")
    with pytest.raises(FileExistsError, match=r"would delete .*predictions"):
        model.write().overwrite().save(tmp_path / "a model")


@pytest.mark.parametrize("version", [pytest.param("saved-1", marks=pytest.mark.release), "saved-2"])
def test_a_released_model_keeps_its_output_type_and_refuses_other_units(framework, version, spark):
    model = framework.model_class().load(FILES / version / framework.name / "model")
    df = spark.createDataFrame([], "x array<float>, y date")
    assert model.transform(df).schema["y__output"].dataType == types.FloatType()
    assert model.setRawOutputs(True).transform(df).schema["y__output"].dataType == types.DoubleType()
    with pytest.raises(ValueError, match="'y' is date, but the model was trained on a number"):
        model.evaluate(df)


def released_files(model, names):
    """A torch model's files before format version 5. All tensors are in the pickle, as a loss's were."""
    torch.save({}, weights := io.BytesIO())
    objects = dump_by_reference({name: model.getOrDefault(name) for name in names}, None)
    return {"objects": objects, "weights": weights.getvalue()}


def as_released(model, path):
    """The model, saved without what later format versions added and loaded again."""
    with mock.patch.object(ModuleModel, "_pack", released_files):
        model.save(path)
    [file] = (path / "metadata").glob("part-*")
    metadata = json.loads(file.read_text())
    metadata["horovod_spark_ext"]["format_version"] = 2
    for name in ("_by_position", "_units", "_without_nan", "_prepared_shapes"):
        metadata["paramMap"].pop(name, None)
    file.write_text(json.dumps(metadata))
    file.with_name(f".{file.name}.crc").unlink()
    return type(model).load(path)


@pytest.mark.parametrize(
    "framework", [Torch(), pytest.param(Keras(), marks=pytest.mark.release)], ids=lambda each: each.name
)
def test_a_released_model_keeps_its_input_order_also_when_saved_again(framework, spark, tmp_path):
    fitted = named_estimator(framework).fit_on_parquet(train_path=write_rows(tmp_path / "rows", **NAMED))
    as_released(fitted, tmp_path / "old").save(tmp_path / "again")
    model, df = type(fitted).load(tmp_path / "again"), frame(spark, NAMED_SCHEMA, *NAMED.values())
    assert outputs(model.transform(df)) == [132, 465]
    assert model.evaluate(df, backend=framework.estimator().getBackend()) == {"loss": 81}


@pytest.mark.release
def test_a_released_lightning_model_gives_forwards_outputs_after_the_batch_hooks(spark, tmp_path):
    model = Lightning().model_class()(
        model=Stepped(), feature_columns=["x"], label_columns=["y"], input_shapes=[[2]]
    )
    scored = as_released(model, tmp_path / "old").transform(frame(spark, "x array<float>", [[100.0, 200.0]]))
    np.testing.assert_allclose(outputs(scored), [3])


def wrapped_trace():
    """A trace hides its signature from `inspect`, so the released version passed its inputs in order."""
    network = torch.jit.trace(Named(), (torch.ones(2),) * 3)
    optimizer, features = torch.optim.SGD(network.parameters(), 0.0), ["ids", "kinds", "mask"]
    wrapped = to_lightning_module(network, optimizer, torch.nn.MSELoss(), None, features, ["y"])
    return Lightning().estimator(model=wrapped, feature_cols=features)


@pytest.mark.parametrize(
    "make",
    [
        lambda: named_estimator(Torch()),
        pytest.param(lambda: named_estimator(Keras()), marks=pytest.mark.release),
        pytest.param(wrapped_trace, marks=pytest.mark.release),
    ],
    ids=["torch", "keras", "lightning"],
)
def test_a_released_run_keeps_its_input_order_in_every_later_fit(make, store, tmp_path):
    path = write_rows(tmp_path / "rows", **NAMED)

    def loss():
        model = make().fit_on_parquet({"store": store, "run_id": "run"}, train_path=path, val_path=path)
        return model.getEpochMetrics()[-1]["val_loss"]

    assert loss() == 0
    record = Path(store.get_localized_path(store.get_run_path("run")), "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    assert (loss(), loss()) == (81, 81)


@pytest.mark.release
def test_a_released_wrapper_of_a_plain_module_keeps_its_input_order(spark, tmp_path):
    wrapped = wrapped_trace().getModel()
    del vars(wrapped.objective.inputs)["matches_names"]
    model = Lightning().model_class()(model=wrapped, feature_columns=list(NAMED)[:3], label_columns=["y"])
    scored = as_released(model, tmp_path / "old").transform(frame(spark, NAMED_SCHEMA, *NAMED.values()))
    assert outputs(scored) == [132, 465]
