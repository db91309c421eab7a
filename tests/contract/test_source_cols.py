"""Features, labels and weights that a transformation makes out of other columns."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit

from data_loaders import open_dataset
from data_loaders.parquet.order import is_ordered
from horovod_spark_ext.common.util import list_cached_datasets
from tests.contract.frameworks import Torch, numpy_sgd, squared_errors, write_rows

IN_ORDER = np.arange(24).reshape(6, 4).tolist()
GRADES = {"poor": -1.0, "fair": 0.5, "good": 2.0}
TEXTS = [f"{'a' * (row % 4)} {'b' * (row % 3)}" for row in range(24)]
NAMES = [list(GRADES)[row // 8] for row in range(24)]
X = np.array([[row % 4, row % 3, 1] for row in range(24)], np.float32)
Y = np.array([GRADES[name] for name in NAMES])


def count_letters(row):
    counts = np.array([row["text"].count(letter) for letter in "ab "], np.float32)
    return {"x": counts, "y": np.float32(GRADES[row["grade"]])}


def made(framework, **params):
    given = {"source_cols": ["text", "grade"], "transformation_fn": count_letters, "shuffle": False}
    return framework.estimator(**given | params)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("reviews"), text=TEXTS, grade=NAMES, number=list(range(24)))


def outputs(frame):
    return [row.y__output for row in frame.collect()]


def predicted(model, **columns):
    return model.predict(pa.table(columns))["y__output"].to_pylist()


@pytest.mark.release
def test_made_columns_are_trained_on_scored_saved_and_evaluated(framework, spark, store, path, tmp_path):
    frame = spark.read.parquet(path)
    model = made(framework, store=store).fit(frame)
    weights = numpy_sgd(IN_ORDER, X, Y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, atol=1e-6)
    model.save(str(tmp_path / "model"))
    loaded = framework.model_class().load(str(tmp_path / "model"))
    expected = X @ weights[:3] + weights[3]
    np.testing.assert_allclose(outputs(loaded.transform(frame.select("text"))), expected, atol=1e-5)
    assert model.evaluate(frame)["loss"] == pytest.approx(squared_errors(weights, X, Y).mean(), rel=1e-5)
    with pytest.raises(ValueError, match="source_cols names the column 'text'"):
        loaded.transform(frame.select("grade"))


def test_a_label_source_may_be_present_absent_or_null_and_ready_features_need_no_source(path):
    model = made(Torch()).fit_on_parquet(train_path=path)
    weights = numpy_sgd(IN_ORDER, X, Y)
    expected = X @ weights[:3] + weights[3]
    for labels in ({}, {"grade": NAMES}, {"grade": [None, *NAMES[1:]]}):
        np.testing.assert_allclose(predicted(model, text=TEXTS, **labels), expected, atol=1e-5)
    model.setApplyTransformations(False)
    np.testing.assert_allclose(predicted(model, x=X.tolist()), expected, atol=1e-5)


def guarded(row):
    label = {"y": np.float32(GRADES[row["grade"]])} if "grade" in row else {}
    return {"x": count_letters({**row, "grade": "fair"})["x"], **label}


def filtered(row):
    return None if row["grade"] == "poor" else count_letters(row)


def noisy(row):
    result = count_letters(row)
    return {**result, "x": result["x"] + np.random.normal(scale=1e-7, size=3).astype("f4")}


@pytest.mark.parametrize("function", [guarded, filtered, noisy])
def test_every_row_is_scored_without_its_label_whatever_the_function_does_with_one(path, function):
    edits = [("y", np.float32, (), False)]
    estimator = made(Torch(), transformation_fn=function, transformation_edit_fields=edits)
    model = estimator.fit_on_parquet(train_path=path)
    weights = Torch().weights(model.getModel())
    np.testing.assert_allclose(predicted(model, text=TEXTS), X @ weights[:3] + weights[3], atol=1e-5)


@pytest.mark.release
def test_a_function_that_does_without_the_label_leaves_no_stored_value_in_the_model(path, spark, tmp_path):
    made(Torch(), transformation_fn=guarded).fit_on_parquet(train_path=path).save(str(tmp_path / "model"))
    files = [each for each in (tmp_path / "model").rglob("*") if each.is_file()]
    assert files and not any(b"poor" in each.read_bytes() for each in files)


@pytest.mark.parametrize(
    ("feature", "in_label"),
    [(lambda number: number > 22, 1), (lambda number: number == 100, 0), (lambda number: number, 1)],
    ids=["rare", "never in the fit", "also in the label"],
)
def test_a_column_that_a_feature_may_come_from_is_never_made_up(path, feature, in_label):
    def function(row):
        label = GRADES[row["grade"]] + in_label * row["number"] / 24
        return {
            "x": np.array([len(row["text"]), feature(row["number"]), 0], "f4") / 24,
            "y": np.float32(label),
        }

    estimator = made(Torch(), source_cols=["text", "grade", "number"], transformation_fn=function)
    with pytest.raises(ValueError, match="source_cols names the column 'number'"):
        predicted(estimator.fit_on_parquet(train_path=path), text=TEXTS, grade=NAMES)


@pytest.mark.parametrize(
    "salary", [lambda row: 7_654_321 + row, lambda row: f"7654321{row}"], ids=["number", "text"]
)
@pytest.mark.release
def test_a_saved_model_holds_no_rows_own_label(salary, spark, tmp_path):
    salaries = [salary(row) for row in range(24)]
    path = write_rows(tmp_path / "rows", text=TEXTS, salary=pa.array(salaries))

    def function(row):
        return {**count_letters({**row, "grade": "fair"}), "y": np.float32(int(row["salary"]) % 10)}

    model = made(Torch(), source_cols=["text", "salary"], transformation_fn=function).fit_on_parquet(
        train_path=path
    )
    model.save(str(tmp_path / "model"))
    stored = b"".join(each.read_bytes() for each in (tmp_path / "model").rglob("*") if each.is_file())
    assert not any(
        (each.encode() if isinstance(each, str) else np.int64(each).tobytes()) in stored for each in salaries
    )
    assert predicted(model, text=TEXTS) == predicted(model, text=TEXTS, salary=salaries)


def test_a_row_whose_feature_does_come_from_an_absent_label_source_is_refused(path):
    def function(row):
        size = row["number"] if row["text"] == "unknown" else len(row["text"])
        return {"x": np.array([size, 0, 0], "f4") / 24, "y": np.float32(row["number"] / 24)}

    model = made(Torch(), source_cols=["text", "number"], transformation_fn=function).fit_on_parquet(
        train_path=path
    )
    assert predicted(model, text=["a"]) == predicted(model, text=["a"], number=[5])
    with pytest.raises(ValueError, match=r"lack \['number'\] of source_cols"):
        predicted(model, text=["a", "unknown"])


def test_a_column_is_not_made_up_if_it_makes_the_weight_and_one_rare_rows_feature(tmp_path):
    countries = ["AR", "US"] * 2_000
    countries[1_234] = "IS"
    path = write_rows(
        tmp_path / "rows", country=countries, y=np.zeros(4_000, "f4"), size=np.ones(4_000, "f4")
    )

    def function(batch):
        x = np.stack([batch["country"] == "IS", batch["size"], batch["size"]], 1).astype("f4")
        return {"x": x, "y": batch["y"], "weight": np.where(batch["country"] == "US", 2.0, 1.0)}

    given = {
        "source_cols": ["country", "y", "size"],
        "sample_weight_col": "weight",
        "train_steps_per_epoch": 1,
    }
    model = Torch().estimator(batch_transformation_fn=function, **given).fit_on_parquet(train_path=path)
    assert predicted(model, country=["IS"], size=[1.0]) == [0]
    with pytest.raises(ValueError, match="source_cols names the column 'country'"):
        predicted(model, size=[1.0])


def test_a_task_learns_a_label_made_from_a_struct_beside_encoded_columns_and_mixup(tmp_path):
    carriers = ["on", "off"] * 20
    delays = [
        {"minutes": 30.0 * (each == "off"), "legs": [1] * (row % 3)} for row, each in enumerate(carriers)
    ]
    path = write_rows(tmp_path / "rows", carrier=carriers, delay=delays)

    def label(batch):
        return {**batch, "status": np.where(batch["delay"]["minutes"] > 15, "late", "punctual")}

    def smooth(batch, rng):
        return {**batch, "status": 0.9 * np.eye(2, dtype="f4")[batch["status"]] + 0.05}

    network = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Flatten())
    parts = {"model": network, "optimizer": None, "loss": None, "learning_rate": 0.1, "epochs": 4}
    columns = {"feature_cols": None, "categorical_cols": ["carrier"], "label_cols": ["status"]}
    given = {"source_cols": ["delay"], "batch_transformation_fn": label, "augment_fn": smooth}
    estimator = Torch().estimator(task="classification", metrics=["accuracy"], **parts, **columns, **given)
    model = estimator.fit_on_parquet(train_path=path, val_path=path)
    assert model.getEpochMetrics()[-1]["val_accuracy"] == 1
    scored = model.predict(pa.table({"carrier": ["off", "on"]}))
    assert scored["predictedLabel"].to_pylist() == ["late", "punctual"]


@pytest.mark.release
def test_a_made_weight_scales_each_rows_loss(framework, regression):
    def weigh(batch):
        return {**batch, "weight": 1 + batch["x"][:, 0]}

    given = {"sample_weight_col": "weight", "shuffle": False}
    expected = framework.estimator(**given).fit_on_parquet(**regression.paths)
    estimator = framework.estimator(source_cols=["x", "y"], batch_transformation_fn=weigh, **given)
    model = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_allclose(*(framework.weights(each.getModel()) for each in (model, expected)), atol=1e-6)


def test_a_made_label_has_its_own_type_where_outputs_are_rounded(path):
    def whole(row):
        return {**count_letters(row), "y": np.int32(len(row["grade"]) + GRADES[row["grade"]])}

    model = made(Torch(), transformation_fn=whole).fit_on_parquet(train_path=path)
    raw = predicted(model, text=TEXTS)
    assert predicted(model.setRawOutputs(False), text=TEXTS) == np.rint(raw).tolist() != raw


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"label_cols": ["stars"]}, r"label_cols names 'stars', but .* have only \['x', 'y'\]"),
        ({"sample_weight_col": "number"}, "sample_weight_col names 'number'.*add it to source_cols"),
        ({"transformation_fn": None}, "feature_cols names 'x'"),
    ],
)
def test_a_column_that_is_neither_read_nor_made_is_named(path, params, message):
    with pytest.raises(ValueError, match=message):
        made(Torch(), **params).fit_on_parquet(train_path=path)


@pytest.mark.release
def test_a_tuner_scores_its_trials_with_no_further_setting(spark, store, path):
    estimator = made(Torch(), store=store, optimizer=None, epochs=3)
    rates = [{estimator.learning_rate: rate} for rate in (1e-9, 0.05)]
    evaluator = RegressionEvaluator(labelCol="truth", predictionCol="y__output")
    frame = spark.createDataFrame(
        list(zip(TEXTS, NAMES, Y.tolist(), strict=True)), ["text", "grade", "truth"]
    )
    tuner = TrainValidationSplit(estimator=estimator, estimatorParamMaps=rates, evaluator=evaluator, seed=1)
    untrained, trained = tuner.fit(frame).validationMetrics
    assert trained < untrained


def test_a_rare_class_in_one_stretch_of_a_labels_source_is_mixed(store, tmp_path):
    """The stretch is in no row group's first rows, so only reading that whole column shows it."""
    rows, grades = 40_000, np.full(40_000, "fair", object)
    grades[20_000 + 1_200 : 20_000 + 1_500] = "good"
    texts = np.random.default_rng(0).choice(TEXTS, rows).tolist()
    path = write_rows(tmp_path / "rows", [[2_000] * 20], text=texts, grade=grades.tolist())
    assert not is_ordered(open_dataset(path), [])
    sizes = {"shuffle_buffer_size": 128, "train_steps_per_epoch": 1}
    made(Torch(), store=store, shuffle=True, **sizes).fit_on_parquet(train_path=path)
    assert len(list_cached_datasets(store)) == 1
