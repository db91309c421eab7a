"""The columns that a model with a task adds, as Spark's evaluators and tuners read them."""

import datetime

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline, PipelineModel, evaluation
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from sklearn import metrics
from sklearn.datasets import load_iris
from torch import nn

from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import Lightning, Torch, write_rows
from tests.tasks.modules import Classifier
from tests.tasks.networks import descend, estimator, probabilities, rows
from tests.tasks.test_training import NAMES, weighted_loop

release = pytest.mark.release


def frame(spark, x, labels, kind="string"):
    values = [getattr(each, "item", lambda each=each: each)() for each in labels]
    return spark.createDataFrame(list(zip(x.tolist(), values, strict=True)), f"x array<float>, y {kind}")


def column(scored, name):
    return np.array([row[name] for row in scored])


@pytest.mark.release_except("torch")
def test_a_string_label_gets_sparks_columns_after_a_save_and_a_load(framework, spark, tmp_path):
    x, y = rows(3)
    fitted = estimator(framework, 3, "softmax", epochs=2, metrics=["accuracy"]).fit(frame(spark, x, NAMES[y]))
    fitted.save(str(tmp_path / "model"))
    model = type(fitted).load(str(tmp_path / "model"))
    df = model.transform(frame(spark, x, [None, "yak", *NAMES[y[2:]]]))
    assert df.columns[2:] == ["rawPrediction", "probability", "prediction", "predictedLabel", "y__index"]
    scored, expected = df.collect(), probabilities(descend(x, np.eye(3)[y], 3, 2), x)
    np.testing.assert_allclose(column(scored, "probability"), expected, atol=1e-5)
    np.testing.assert_allclose(column(scored, "rawPrediction"), np.log(expected), atol=1e-4)
    assert [row.prediction for row in scored] == expected.argmax(1).tolist()
    assert [row.predictedLabel for row in scored] == NAMES[expected.argmax(1)].tolist()
    assert [row.y__index for row in scored] == [None, -1, *y[2:]]
    assert "y__index" not in model.transform(df.select("x")).columns


@release
def test_evaluate_gives_the_fits_loss_and_refuses_an_unknown_class_by_name(framework, spark, store):
    x, y = rows(3)
    df = frame(spark, x, NAMES[y])
    model = estimator(framework, 3, class_weight={"dog": 2}, store=store).fit(df)
    expected = probabilities(descend(x, np.eye(3)[y], 3, 1, 1 + (y == 1)), x)
    found = model.evaluate(df, metrics=["accuracy"])
    assert found["loss"] == pytest.approx(metrics.log_loss(y, expected), abs=1e-5)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, expected.argmax(1)))
    unknown = frame(spark, x, [*NAMES[y[1:]], "yak"])
    for transformation in (None, dict):
        with pytest.raises(ValueError, match=r"The label 'y' holds \['yak'\]"):
            model.setBatchTransformationFn(transformation).evaluate(unknown)


@release
@pytest.mark.parametrize(("width", "activation"), [(1, None), (1, "sigmoid"), (2, None), (2, "log_softmax")])
def test_the_binary_evaluator_needs_only_the_label(framework, spark, tmp_path, width, activation):
    x, y = rows(2)
    fit = estimator(framework, width, activation)
    model = fit.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=2 * y - 1))
    df = model.transform(frame(spark, x, 2 * y - 1, "int")).cache()
    assert df.columns[2:] == ["rawPrediction", "probability", "prediction"]
    scored, expected = df.collect(), probabilities(descend(x, np.eye(2)[y], width, 1), x)
    np.testing.assert_allclose(column(scored, "probability"), expected, atol=1e-5)
    margins = np.log(expected[:, 1] / expected[:, 0])
    np.testing.assert_allclose(column(scored, "rawPrediction"), np.c_[-margins, margins], atol=1e-4)
    assert column(scored, "prediction").tolist() == np.sign(margins).tolist()
    auc = evaluation.BinaryClassificationEvaluator(labelCol="y").evaluate(df)
    assert auc == pytest.approx(metrics.roc_auc_score(y, expected[:, 1]))


@release
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("int", [3, 7, 10]),
        ("double", [0.1, 1 / 3, 2.0]),
        ("float", [0.1, 1 / 3, 2.0]),
        ("boolean", [False, True]),
        ("date", [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        ("timestamp", [datetime.datetime(2020, 1, 1, 3), datetime.datetime(2021, 1, 1)]),
        ("timestamp_ntz", [datetime.datetime(2020, 1, 1, 3), datetime.datetime(2021, 1, 1)]),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_multiclass_evaluator_reads_any_label(spark, kind, values):
    x, y = rows(count := len(values))
    df = frame(spark, x, [values[each] for each in y], kind)
    is_number = kind in ("int", "double", "float")
    model = estimator(Torch(), count, labelIndexCol="y__index" if is_number else None).fit(df)
    scored, expected = model.transform(df).cache(), probabilities(descend(x, np.eye(count)[y], count, 1), x)
    evaluator = evaluation.MulticlassClassificationEvaluator(labelCol="y" if is_number else "y__index")
    assert evaluator.evaluate(scored) == pytest.approx(
        metrics.f1_score(y, expected.argmax(1), average="weighted")
    )
    evaluator.setLabelCol("y__index").setMetricName("logLoss")
    assert evaluator.evaluate(scored) == pytest.approx(metrics.log_loss(y, expected), abs=1e-5)
    if not is_number:
        assert scored.schema["predictedLabel"].dataType == df.schema["y"].dataType
        assert [row.predictedLabel for row in scored.collect()] == [values[at] for at in expected.argmax(1)]


@release
def test_the_regression_evaluator_needs_only_the_label(framework, spark):
    x, y = rows(3)
    df = frame(spark, x, y, "int")
    model = estimator(framework, 1, task="regression", metrics=["rmse"]).fit(df)
    design, scored = np.c_[x, np.ones(24)], model.transform(df)
    assert scored.dtypes[2:] == [("prediction", "double")]
    expected = metrics.root_mean_squared_error(y, design @ (design.T @ y / 24))
    assert evaluation.RegressionEvaluator(labelCol="y").evaluate(scored) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(df)["rmse"] == pytest.approx(expected, rel=1e-5)


@release
def test_a_tuner_picks_class_weights_in_a_pipeline_that_is_saved(spark, tmp_path):
    x, y = rows(2, 96)
    df, fit = frame(spark, x, NAMES[y]), estimator(Torch(), 1, epochs=2)
    grid = ParamGridBuilder().addGrid(fit.class_weight, [{"cat": 0}, "balanced"]).build()
    evaluator = evaluation.MulticlassClassificationEvaluator(labelCol="y__index", metricName="accuracy")
    tuner = CrossValidator(estimator=Pipeline(stages=[fit]), estimatorParamMaps=grid, evaluator=evaluator)
    tuned = tuner.setNumFolds(2).setSeed(0).fit(df)
    assert tuned.avgMetrics[0] + 0.1 < tuned.avgMetrics[1]
    tuned.bestModel.save(str(tmp_path / "best"))
    assert evaluator.evaluate(PipelineModel.load(str(tmp_path / "best")).transform(df)) > 0.8


@release
def test_a_clash_names_its_remedy_and_a_dropped_row_gets_nulls(spark):
    x, y = rows(2)
    df = frame(spark, x, NAMES[y])
    model = estimator(Torch(), 1, on_null="drop", probabilityCol="first").fit(df)
    once = model.transform(df.union(spark.createDataFrame([(None, "dog")], df.schema)))
    with pytest.raises(ValueError, match=r"'rawPrediction' already exists.*setRawPredictionCol"):
        model.transform(once)
    model.setParams(rawPredictionCol="", predictedLabelCol="", labelIndexCol="", probabilityCol="")
    twice = model.setPredictionCol("again").setOutputCols(["logit"]).transform(once)
    assert twice.columns == [*once.columns, "again", "logit"]
    *scored, dropped = twice.collect()
    assert [(row.again, row.again) for row in scored] == [(row.prediction, row.logit > 0) for row in scored]
    assert (dropped.first, dropped.prediction, dropped.predictedLabel, dropped.y__index) == (
        None,
        None,
        None,
        1,
    )


@release
@pytest.mark.parametrize("source_cols", [None, ["x", "y"]])
def test_the_label_index_is_that_of_the_transformed_label(spark, source_cols):
    def lowered(batch):
        return {**batch, "y": [each.lower() for each in batch["y"]]} if "y" in batch else batch

    x, y = rows(3)
    df = frame(spark, x, [each.upper() for each in NAMES[y]])
    fit = estimator(
        Torch(), 3, batch_transformation_fn=lowered, source_cols=source_cols, apply_transformations=True
    )
    model = fit.fit(df)
    expected = NAMES[probabilities(descend(x, np.eye(3)[y], 3, 1), x).argmax(1)].tolist()
    assert [row.y__index for row in model.transform(df).collect()] == y.tolist()
    assert [row.predictedLabel for row in model.transform(df.drop("y")).collect()] == expected


@release
def test_a_model_from_a_train_fn_scores_and_evaluates_with_no_loss_given(spark):
    x, y = rows(3)
    df = frame(spark, x, NAMES[y])
    model = estimator(Torch(), train_fn=weighted_loop, class_weight={}).fit(df)
    expected = probabilities(descend(x, np.eye(3)[y], 3, 1), x)
    np.testing.assert_allclose(column(model.transform(df).collect(), "probability"), expected, atol=1e-5)
    assert model.evaluate(df)["loss"] == pytest.approx(metrics.log_loss(y, expected), abs=1e-5)


@release
@pytest.mark.parametrize("is_squared", [False, True])
def test_a_lightning_modules_loss_tells_what_its_single_output_is(spark, is_squared):
    def loss(output, label):
        functions = torch.nn.functional
        return (functions.mse_loss if is_squared else functions.binary_cross_entropy_with_logits)(
            output[:, 0], label.float()
        )

    x, y = rows(2)
    df, design = frame(spark, x, NAMES[y]), np.c_[x, np.ones(24)]
    scored = estimator(Lightning(), model=Classifier(1, loss)).fit(df).transform(df).collect()
    by_logit = probabilities(descend(x, np.eye(2)[y], 1, 1), x)[:, 1]
    expected = (design @ design.T @ y / 24).clip(0, 1) if is_squared else by_logit
    np.testing.assert_allclose(column(scored, "probability")[:, 1], expected, atol=1e-5)


@release
def test_sparks_evaluator_reads_a_balanced_classifier_of_names(spark):
    iris = load_iris()
    flowers = frame(spark, iris.data, iris.target_names[iris.target]).toDF("size", "species")
    model = TorchEstimator(
        model_fn=lambda columns: nn.Linear(columns["size"].size, len(columns["species"].classes)),
        task="classification",
        feature_cols=["size"],
        label_cols=["species"],
        class_weight="balanced",
        metrics=["accuracy", "auc"],
        learning_rate=0.05,
        epochs=20,
        num_proc=1,
    ).fit(flowers)
    f1 = MulticlassClassificationEvaluator(labelCol="species__index").evaluate(model.transform(flowers))
    assert model.getClasses() == ["setosa", "versicolor", "virginica"] and f1 > 0.9
