"""`predict` gives what `transform` gives, whatever pandas has made of the columns, and needs no JVM."""

import datetime
import decimal
import json
import os
import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql.types import StructType

from horovod_spark_ext.scoring.scorer import PackedScorer
from horovod_spark_ext.torch import TorchEstimator, TorchModel, tabular_network
from tests.conftest import ROOT
from tests.contract.frameworks import FRAMEWORKS, numpy_sgd
from tests.launch.jobs import InDriver
from tests.stored.make import FILES, X, Y

ZONE = "America/New_York"
FIT = {"backend": InDriver(), "random_seed": 0, "verbose": 0}


@pytest.mark.release_except("torch")
def test_it_scores_pandas_and_arrow_and_follows_changes_to_the_model(framework, regression, monkeypatch):
    model = framework.estimator().fit_on_parquet(**regression.paths)
    weights = framework.weights(model.getModel())
    expected = regression.val_x @ weights[:-1] + weights[-1]
    frame = pd.DataFrame({7: object(), "X": list(regression.val_x)}, index=["b", "a", "a", "c", None])
    scored = model.predict(frame)
    assert list(frame.columns) == [7, "X"] and scored[[7, "X"]].equals(frame)
    np.testing.assert_allclose(scored["y__output"], expected, atol=1e-5)
    assert model.predict(frame[:0])["y__output"].dtype == float
    with monkeypatch.context() as patch:
        patch.delattr(PackedScorer, "copy")  # It is what loads a network.
        assert model.predict(frame).equals(scored)

    table = pa.table({"x": regression.val_x.tolist()})
    many = pa.concat_tables([table] * 2100).slice(2)
    np.testing.assert_allclose(model.predict(many)["y__output"], np.tile(expected, 2100)[2:], atol=1e-5)
    assert model.setOutputCols(["z"]).predict(table.to_batches()[0]).column_names == ["x", "z"]
    if framework.name == "keras":
        model.getModel().weights[-1].assign_add([1.0])
    else:
        list(model.getModel().parameters())[-1].data += 1
    np.testing.assert_allclose(
        cloudpickle.loads(cloudpickle.dumps(model)).predict(table)["z"], expected + 1, atol=1e-5
    )
    np.testing.assert_allclose(model.predict(table)["z"], expected + 1, atol=1e-5)


class Counted(torch.nn.Linear):
    loads = 0

    def __setstate__(self, state):
        Counted.loads += 1
        super().__setstate__(state)


@pytest.mark.parametrize("network", [{"model": Counted(3, 1)}, {"model_fn": lambda: Counted(3, 1)}])
def test_a_second_call_loads_nothing(regression, network):
    estimator = TorchEstimator(**network, task="regression", feature_cols=["x"], label_cols=["y"], **FIT)
    model, frame = estimator.fit_on_parquet(**regression.paths), pd.DataFrame({"x": list(regression.x)})
    before = Counted.loads
    model.predict(frame)
    loads = Counted.loads
    model.predict(frame[:1])
    model.predict(pa.table({"other": [1], "x": [[1.0, 2.0, 3.0]]}))
    assert before < loads == Counted.loads


def test_mistakes_are_refused():
    model = TorchModel(model=torch.nn.Linear(1, 1), feature_columns=["x"], label_columns=["y"])
    with pytest.raises(TypeError, match="pandas DataFrame or an Arrow table"):
        model.predict({"x": [1.0]})
    for message, columns in {
        "names the column 'x'": {"z": [1.0]},
        "already exist": {"x": [1.0], "y__output": [1.0]},
        "null": {"x": pd.array([1.0, None], "Float64")},
        "one type": {"x": [1.0, "a"]},
    }.items():
        with pytest.raises(ValueError, match=message):
            model.predict(pd.DataFrame(columns))


def with_total(batch):
    return batch | {"total": np.array([row.sum() for row in batch["tags"]["value"]], "float32")}


@pytest.fixture(scope="module")
def wide(spark):
    """A model of many kinds of column, fitted in a session that is not in UTC, and its scores by Spark."""
    rows = [
        (
            None if at % 7 == 0 else "abc"[at % 3],
            None if at % 5 == 0 else at % 4,
            None if at % 11 == 0 else at % 2 == 0,
            None if at % 6 == 0 else at / 3,
            datetime.date(2024, 3, 1 + at % 28),
            datetime.datetime(2024, 3, 10, at % 24, tzinfo=datetime.timezone.utc),
            decimal.Decimal(at) / 4,
            None if at % 9 == 0 else at * 1001,
            list(range(at % 4)),
            Vectors.sparse(3, {at % 3: 1.0}) if at % 2 else Vectors.dense(1.0, at / 9, 0.5),
            [[at / 9, 1.0], [2.0, -at / 9]],
            (at / 20, None if at % 8 == 0 else at % 3),
            {f"key {key}": key / 2 for key in range(at % 3)},
            None if at == 13 else at / 30,
            ["no", "yes"][at % 2],
        )
        for at in range(48)
    ]
    schema = """text string, code int, flag boolean, amount double, day date, moment timestamp,
        money decimal(8, 2), user long, history array<int>, vector string, grid array<array<double>>,
        ctx struct<price: double, slot: int>, tags map<string, double>, plain double, label string"""
    schema = spark.createDataFrame([], schema).schema
    schema["vector"].dataType = VectorUDT()
    frame, read = (
        spark.createDataFrame(rows, StructType(schema.fields)),
        ["user", "history", "vector", "grid", "ctx.price", "plain"],
    )
    spark.conf.set("spark.sql.session.timeZone", ZONE)
    try:
        model = TorchEstimator(
            model_fn=tabular_network,
            task="classification",
            source_cols=[*read, "tags", "label"],
            batch_transformation_fn=with_total,
            feature_cols=[*read, "total"],
            label_cols=["label"],
            categorical_cols=["text", "code", "flag", "ctx.slot"],
            continuous_cols=["amount", "day", "moment", "money"],
            hash_cols={"user": 50, "history": 50},
            ragged_cols=["history"],
            on_null={"plain": "drop"},
            min_category_count=1,
            **FIT,
        ).fit(frame)
        scored = model.transform(frame)
        yield model, frame.toPandas(), scored.collect(), scored.columns
    finally:
        spark.conf.set("spark.sql.session.timeZone", "UTC")


def assert_as_spark(scored, rows):
    assert len(scored) == len(rows)
    for (_, found), row in zip(scored.iterrows(), rows, strict=True):
        assert (None if pd.isna(label := found["predictedLabel"]) else label) == row.predictedLabel
        if row.probability is None:
            assert found["probability"] is None and np.isnan(found["prediction"])
        else:
            np.testing.assert_allclose(found["probability"], row.probability.toArray(), atol=1e-6)
            assert (found["prediction"], found["label__index"]) == (row.prediction, row.label__index)


def as_dict(cell):
    return cell if isinstance(cell, dict) else cell.asDict()


FORMS = {
    "as Spark gives them": lambda frame: frame,
    "nullable types": lambda frame: frame.convert_dtypes(),
    "Arrow types": lambda frame: frame.astype({"text": "string[pyarrow]", "amount": "double[pyarrow]"}),
    "categoricals": lambda frame: frame.astype(dict.fromkeys(["text", "code", "user", "label"], "category")),
    "objects": lambda frame: frame.astype(object).where(frame.notna(), pd.NA),
    "NaN for text": lambda frame: frame.assign(text=frame.text.where(frame.text.notna(), np.nan)),
    "times": lambda frame: frame.assign(
        day=pd.to_datetime(frame.day),
        moment=frame.moment.dt.tz_localize(ZONE).dt.tz_convert("Asia/Tokyo") + pd.Timedelta(1, "ns"),
    ),
    "NumPy and dicts": lambda frame: frame.assign(
        history=frame.history.map(lambda each: np.array(each, "int16")),
        vector=frame.vector.map(lambda each: each.toArray()),
        grid=frame.grid.map(np.stack),
        ctx=frame.ctx.map(as_dict),
        money=frame.money.astype(float),
    ),
    "another index": lambda frame: frame.set_index([frame.label.rename("a"), frame.code.rename("b")]),
}


@pytest.mark.release
@pytest.mark.parametrize("form", FORMS)
def test_it_equals_transform_on_what_pandas_holds(wide, form):
    model, frame, rows, columns = wide
    frame = FORMS[form](frame)
    scored = model.predict(frame)
    assert list(scored.columns) == columns and scored.index.equals(frame.index)
    assert_as_spark(scored, rows)
    assert list(model.predict(frame[:0]).columns) == columns


@pytest.mark.release
def test_a_lone_row_may_lack_the_types_of_its_columns(wide):
    model, frame, rows, _ = wide
    for record, row in zip(frame.to_dict("records")[:14], rows, strict=False):
        assert_as_spark(model.predict(pd.DataFrame([record])), [row])


@pytest.mark.release
def test_values_that_pandas_has_changed_are_refused(wide):
    model, frame, *_ = wide
    with pytest.raises(ValueError, match=r"'user'.*lost digits"):
        model.predict(frame.assign(user=2.0**60))
    with pytest.raises(ValueError, match=r"'day'.*time of day"):
        model.predict(frame.assign(day=pd.Timestamp("2024-03-01 12:00")))
    with pytest.raises(ValueError, match="'moment'"):
        model.predict(frame.assign(moment=1))


WITHOUT_JAVA = """
import contextlib, json, os, shutil, sys
from unittest import mock
import pandas
from pyspark import SparkContext
from tests.contract.frameworks import FRAMEWORKS
from tests.stored.make import FILES, X

assert not shutil.which("java")
found = {
    f"{folder.name}/{each.name}": each.model_class()
    .load(folder / each.name / "model")
    .predict(pandas.DataFrame({"x": list(X)}))["y__output"]
    .tolist()
    for folder in FILES.glob("saved-*")
    for each in FRAMEWORKS
}
kind, again = FRAMEWORKS[0].model_class(), sys.argv[1] + "-again"
model = kind.load(sys.argv[1])
add_text = "horovod_spark_ext.spark_ml.saving.saved_folder._UploadedFolder.add_text"
with mock.patch(add_text, side_effect=OSError):
    with contextlib.suppress(OSError):
        model.save(again)
assert not os.path.exists(again)
model.save(again)
model.write().overwrite().save(again)
scored = kind.load(again).predict(pandas.read_pickle(sys.argv[2]))
scored.to_pickle(sys.argv[2])
assert SparkContext._gateway is None
print(json.dumps(found))
"""


@pytest.mark.release
def test_models_of_every_format_load_and_predict_where_there_is_no_java(wide, tmp_path):
    model, frame, rows, _ = wide
    model.save(str(tmp_path / "model"))
    frame.to_pickle(tmp_path / "rows")
    env = {name: value for name, value in os.environ.items() if name != "JAVA_HOME"} | {"PATH": str(tmp_path)}
    command = [sys.executable, "-c", WITHOUT_JAVA, tmp_path / "model", tmp_path / "rows"]
    found = json.loads(subprocess.check_output(command, cwd=ROOT, env=env).splitlines()[-1])
    weights = numpy_sgd(np.arange(24).reshape(6, 4).tolist(), X, Y)
    assert len(found) == len(FRAMEWORKS) * len(list(FILES.glob("saved-*")))
    for scores in found.values():
        np.testing.assert_allclose(scores, X @ weights[:-1] + weights[-1], atol=1e-5)
    assert_as_spark(pd.read_pickle(tmp_path / "rows"), rows)
    assert_as_spark(type(model).load(str(tmp_path / "model-again")).predict(frame), rows)
