"""Estimators and models among Spark ML's own: saved, in pipelines and under tuners."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, CrossValidatorModel, ParamGridBuilder, TrainValidationSplit

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import list_cached_datasets, prepare_data
from tests.contract.frameworks import FRAMEWORKS, Torch, numpy_sgd, regression_rows
from tests.launch.jobs import InDriver

X, Y = regression_rows(24)
EXPECTED = numpy_sgd(np.arange(24).reshape(6, 4).tolist(), X, Y)
PREDICTIONS = X @ EXPECTED[:3] + EXPECTED[3]


@pytest.fixture(scope="module")
def columns(spark):
    return spark.createDataFrame(np.c_[X, Y].tolist(), ["a", "b", "c", "y"]).coalesce(1)


@pytest.fixture(scope="module")
def assembler(spark):
    return VectorAssembler(inputCols=["a", "b", "c"], outputCol="x")


@pytest.mark.timeout(600)  # A second JVM and three frameworks start in it.
@pytest.mark.release
def test_a_pipeline_and_its_estimator_are_saved_and_work_in_a_new_process(columns, assembler, tmp_path):
    secret = Store.create(str(tmp_path / "store"), storage_options={"token": "open-sesame"})
    for framework in FRAMEWORKS:
        estimator = framework.estimator(shuffle=False, store=secret)
        estimator.save(str(tmp_path / framework.name / "estimator"))
        Pipeline(stages=[assembler, estimator]).fit(columns).save(str(tmp_path / framework.name / "pipeline"))
    saved = [path for each in FRAMEWORKS for path in (tmp_path / each.name).rglob("*") if path.is_file()]
    assert not any(b"open-sesame" in path.read_bytes() for path in saved)

    command = [sys.executable, "-m", "tests.contract.load_elsewhere", str(tmp_path)]
    subprocess.run(command, check=True, timeout=500)
    for framework in FRAMEWORKS:
        found = json.loads((tmp_path / framework.name / "found.json").read_text())
        np.testing.assert_allclose(found["predictions"], PREDICTIONS, atol=1e-5)
        np.testing.assert_allclose(found["weights"], EXPECTED, atol=1e-5)
        assert found["kept"] == {"store": None, "backend": None, "shuffle": False, "epochs": [0]}


@pytest.mark.release
def test_tuners_run_fits_in_parallel_that_never_resume_one_another(
    framework, columns, assembler, store, tmp_path
):
    estimator = framework.estimator(store=store, run_id="tuned")
    tuner = TrainValidationSplit(
        estimator=Pipeline(stages=[assembler, estimator]),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.epochs, [1, 4]).build(),
        evaluator=RegressionEvaluator(predictionCol="y__output", labelCol="y"),
        parallelism=2,
        collectSubModels=True,
        seed=1,
    )
    tuned = tuner.fit(columns)
    models = [pipeline.stages[-1] for pipeline in (*tuned.subModels, tuned.bestModel)]
    assert [[epoch["epoch"] for epoch in each.getEpochMetrics()] for each in models] == [
        [0],
        [0, 1, 2, 3],
        [0, 1, 2, 3],
    ]
    assert len({each.getRunId() for each in models}) == 3
    assert tuned.validationMetrics[1] < tuned.validationMetrics[0]

    tuned.write().option("persistSubModels", "false").save(str(tmp_path / "tuned"))
    loaded = type(tuned).load(str(tmp_path / "tuned"))
    np.testing.assert_array_equal(
        *(framework.weights(each.bestModel.stages[-1].getModel()) for each in (loaded, tuned))
    )
    assert [list(each.values()) for each in loaded.getEstimatorParamMaps()] == [[1], [4]]


@pytest.mark.spark_version
def test_cross_validation_stages_each_fold_once_and_is_saved(columns, assembler, store, tmp_path):
    estimator = Torch().estimator(store=store, cache_key="all rows")
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.epochs, [1, 3]).build(),
        evaluator=RegressionEvaluator(predictionCol="y__output", labelCol="y"),
        numFolds=2,
        parallelism=2,
        seed=1,
    )
    frame = assembler.transform(columns)
    with pytest.warns(UserWarning, match="cache_key has no effect"):
        tuned = validator.fit(frame)
    rows = sorted(dataset.train_rows for dataset in list_cached_datasets(store))
    assert len(rows) == 3 and rows[0] + rows[1] == rows[2] == 24

    tuned.save(str(tmp_path / "tuned"))
    loaded = CrossValidatorModel.load(str(tmp_path / "tuned"))
    assert loaded.transform(frame).collect() == tuned.transform(frame).collect()
    assert [list(each.values()) for each in loaded.getEstimatorParamMaps()] == [[1], [3]]


def test_params_override_a_copy_and_leave_the_estimator_alone(framework, columns, assembler, store):
    estimator = framework.estimator(store=store, shuffle=False, epochs=7, validation=0.5)
    before = estimator.extractParamMap()
    model = estimator.fit(assembler.transform(columns), {estimator.epochs: 1, "validation": None})
    np.testing.assert_allclose(framework.weights(model.getModel()), EXPECTED, atol=1e-5)
    assert estimator.extractParamMap() == before
    assert estimator.copy().setEpochs(2).uid == estimator.uid and estimator.getEpochs() == 7
    assert "epochs: How many epochs this fit trains. (default: 1, current: 7)" in estimator.explainParams()
    assert model.getFeatureColumns() == ["x"] and model.getOutputCols() == ["y__output"]


@pytest.mark.spark_version
def test_fit_on_parquet_finds_prepared_data_and_a_stores_paths(
    framework, columns, assembler, store, regression, tmp_path
):
    estimator = framework.estimator(store=store, shuffle=False)
    with prepare_data(1, store, assembler.transform(columns), ["y"], ["x"]) as handle:
        models = [estimator.fit_on_parquet(), estimator.fit_on_parquet(dataset_idx=handle)]
    models.append(
        estimator.fit_on_parquet(
            {"store": Store.create(str(tmp_path), **regression.paths), "validation": 0.5}
        )
    )
    for model in models:
        np.testing.assert_allclose(framework.weights(model.getModel()), EXPECTED, atol=1e-5)
    assert ["val_loss" in model.getEpochMetrics()[0] for model in models] == [False, False, True]


@pytest.mark.release
def test_a_large_models_weights_are_in_their_own_files_and_damage_is_noticed(spark, tmp_path):
    network, _ = Torch().dense(2500, 5000)
    model = Torch().model_class()(model=network, feature_columns=["x"], label_columns=["y"])
    path = tmp_path / "model"
    model.save(path)
    model.write().overwrite().save(path)
    sizes = {folder.name: sum(each.stat().st_size for each in folder.iterdir()) for folder in path.iterdir()}
    assert sizes["weights"] > 50_000_000 and max(sizes["metadata"], sizes["objects"]) < 20_000
    loaded = Torch().model_class().load(path)
    np.testing.assert_array_equal(Torch().weights(loaded.getModel()), Torch().weights(network))
    assert loaded.uid == model.uid

    with pytest.raises(ValueError, match=r"holds a horovod_spark_ext.torch.estimator.TorchModel"):
        Torch().estimator_class().load(path)
    max((path / "weights").glob("*.parquet"), key=lambda each: each.stat().st_size).unlink()
    with pytest.raises(ValueError, match="weights is not as it was saved"):
        Torch().model_class().load(path)
    [metadata] = (path / "metadata").glob("part-*")
    metadata.write_text(metadata.read_text().replace('"format_version":', '"format_version":9'))
    Path(metadata.with_name(f".{metadata.name}.crc")).unlink()
    with pytest.raises(ValueError, match=r"format version 9\d.*Upgrade"):
        Torch().model_class().load(path)


@pytest.mark.spark_version
def test_a_second_fit_follows_its_own_frame_and_label_and_restages_deleted_files(spark, store, tmp_path):
    def frame(rows):
        return spark.range(rows, numPartitions=2).selectExpr("array(1d, 0d, 0d) as x", "1d as y", "-1d as z")

    def fit(df, **params):
        estimator = Torch().estimator(store=store, lr=0.01, momentum=0.0, bias=False, batch_size=10, **params)
        return Torch().weights(estimator.fit(df).getModel())[0]

    small, large = frame(40), frame(400)
    assert fit(small) == pytest.approx(1 - 0.98**4, abs=1e-5)
    assert fit(large) == pytest.approx(1 - 0.98**40, abs=1e-5)
    assert fit(large, label_cols=["z"]) == pytest.approx(0.98**40 - 1, abs=1e-5)
    for path in (tmp_path / "store").rglob("*.parquet"):
        path.unlink()
    assert fit(small) == pytest.approx(1 - 0.98**4, abs=1e-5)


@pytest.mark.native_reader
@pytest.mark.spark_version
def test_staging_parameters_decide_what_is_stored(spark, columns, assembler, store, tmp_path):
    frame = assembler.transform(columns.repartition(4))
    estimator = Torch().estimator(
        store=store, cache_key="mine", partitions_per_process=2, compress_sparse_cols=True
    )
    model = estimator.fit(frame)
    assert len(list((tmp_path / "store").rglob("*.parquet"))) == 2
    assert model.getOrDefault("_metadata")["x"]["shape"] == 3
    again = estimator.fit(frame.where("y > 1e9"))
    np.testing.assert_array_equal(Torch().weights(again.getModel()), Torch().weights(model.getModel()))


@pytest.mark.release
def test_two_workers_stage_train_and_resume_on_s3(spark, s3):
    frame = spark.range(100, numPartitions=2).selectExpr("array(1d, 0d, 0d) as x", "1d as y")
    store = Store.create(s3.folder().replace("s3://", "s3a://"), storage_options=s3.storage_options)
    estimator = Torch().estimator(
        lr=0.01, momentum=0.0, bias=False, batch_size=10, store=store, run_id="run", num_proc=2
    )
    estimator.fit(frame)
    model = estimator.fit(frame, {"num_proc": None, "backend": InDriver()})
    # Five steps of two workers at twice the rate, then ten of one.
    assert Torch().weights(model.getModel())[0] == pytest.approx(1 - 0.96**5 * 0.98**10, abs=1e-5)
