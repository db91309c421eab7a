"""`save` costs the user no file, and models of the released formats score as they did."""

import json

import numpy as np
import pytest
from pyspark.sql import types

from tests.contract.frameworks import Keras, Lightning, Torch, write_rows
from tests.defaults.scoring import frame, outputs
from tests.defaults.test_outputs import Stepped
from tests.defaults.test_scored_inputs import NAMED, NAMED_SCHEMA, named_estimator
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


def as_released(model, path):
    """The model, saved without what format version 3 added and loaded again."""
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
