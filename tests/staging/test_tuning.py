"""A tuner stages each fold once for each distinct set of features, and no trial gets another's rows."""

import itertools
import uuid

import numpy as np
import pytest
from pyspark.ml import Estimator, Pipeline, Transformer
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.feature import (
    PCA,
    Imputer,
    MinMaxScaler,
    OneHotEncoder,
    SQLTransformer,
    StandardScaler,
    StringIndexer,
    VectorAssembler,
)
from pyspark.ml.functions import vector_to_array
from pyspark.ml.tuning import CrossValidator, TrainValidationSplit
from pyspark.sql import functions as F

from horovod_spark_ext.common.store import LocalStore
from horovod_spark_ext.common.util import list_cached_datasets
from horovod_spark_ext.staging import stage
from horovod_spark_ext.staging.plan import plan_staging
from horovod_spark_ext.staging.sources import folds
from tests.staging.frames import request, rows

pytestmark = pytest.mark.spark_version


class Checking(Estimator):
    """Stages its frame's features, and compares them with what Spark itself gives."""

    def __init__(self, store, column="features", expected=None):
        super().__init__()
        self.store, self.column, self.expected, self.seen = store, column, expected, []

    def _fit(self, df):
        with stage.stage_frame(df, self.store, request(self.column)) as data:
            self.seen.append(staged := rows(data.train)[self.column])
        if self.expected is not None:
            np.testing.assert_allclose(staged, [row[0] for row in df.select(self.expected).collect()], 1e-6)
        return SQLTransformer(statement="select 1")


class Indifferent(Evaluator):
    def _evaluate(self, df):
        return 0.0


class Applying(Transformer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def _transform(self, df):
        return df.withColumn("features", F.udf(self.function, "double", useArrow=False)("id"))


@pytest.fixture
def stagings(monkeypatch):
    folders, write_frame = [], stage.write_frame
    monkeypatch.setattr(stage, "write_frame", lambda *args: folders.append(args[-1]) or write_frame(*args))
    return folders


@pytest.fixture
def df(spark):
    columns = ["id", "if(id % 7 = 0, null, sin(id)) a", "cos(id) b", "string(id * id % 5) kind"]
    return spark.range(0, 60, 1, 2).selectExpr(*columns)


def tune(df, stages, grid, tuner=TrainValidationSplit, **keywords):
    pipeline = Pipeline(stages=stages)
    tuner(estimator=pipeline, estimatorParamMaps=grid, evaluator=Indifferent(), seed=1, **keywords).fit(df)


def test_a_grid_over_a_scaler_stages_once_for_each_of_its_settings(df, store, stagings):
    scaler = StandardScaler(inputCol="raw", outputCol="features")
    last = Checking(store, expected=vector_to_array("features"))
    grid = [{scaler.withMean: centred} for centred in (True, False, True)]
    tune(df, [VectorAssembler(inputCols=["id", "b"], outputCol="raw"), scaler, last], grid)
    assert (len(last.seen), len(stagings)) == (3 + 1, 2 + 1)


@pytest.mark.release
def test_parallel_folds_behind_many_fitted_stages(df, store, stagings):
    stages = [
        Imputer(inputCol="a", outputCol="filled"),
        indexer := StringIndexer(inputCol="kind", outputCol="index"),
        OneHotEncoder(inputCol="index", outputCol="hot"),
        VectorAssembler(inputCols=["filled", "b", "hot"], outputCol="raw"),
        MinMaxScaler(inputCol="raw", outputCol="scaled"),
        pca := PCA(inputCol="scaled", outputCol="features"),
        last := Checking(store, expected=vector_to_array("features")),
    ]
    # No row is invalid, so the indexer's setting changes the plan and not the features.
    grid = [{pca.k: k, indexer.handleInvalid: way} for k, way in itertools.product((1, 2), ("error", "skip"))]
    tune(df, stages, grid, CrossValidator, numFolds=2, parallelism=3)
    assert (len(last.seen), len(stagings)) == (2 * 4 + 1, 2 * 2 + 1)


@pytest.mark.release
def test_more_sets_of_features_than_the_cache_holds_stay_until_their_fold_ends(df, tmp_path, stagings):
    store, sql = LocalStore(tmp_path / "small", max_cached_datasets=1), SQLTransformer()
    grid = [{sql.statement: f"select id + {n % 3} features from __THIS__"} for n in range(6)]
    tune(df, [sql, Checking(store, expected="features")], grid, CrossValidator, numFolds=2)
    assert (len(stagings), len(list_cached_datasets(store))) == (2 * 3 + 1, 1)


@pytest.mark.release
def test_a_users_stage_is_reused_only_while_it_gives_the_same_rows(spark, df, store, stagings):
    tune(df, [Applying(lambda id: id / 2), Checking(store, expected="features")], [{}] * 3, parallelism=2)
    assert len(stagings) == 1 + 1
    last = Checking(store)
    tune(df, [Applying(lambda id: uuid.uuid4().int / 2**128), last], [{}] * 3, parallelism=2)
    assert len(set(map(tuple, last.seen))) == 3 + 1
    assert spark._jsparkSession.sharedState().cacheManager().isEmpty()


@pytest.mark.release
def test_rows_that_sparks_hash_confuses_have_different_checksums(spark):
    pairs = [
        ("array(array(1), array(2, 3))", "array(array(1, 2), array(3))"),
        ("array(1, null)", "array(null, 1)"),
        ("struct(1 a, int(null) b)", "struct(int(null) a, 1 b)"),
        ("struct(array(1) a, array(2, 3) b)", "struct(array(1, 2) a, array(3) b)"),
        ("map(1, 2)", "map(2, 1)"),
        ("''", "string(null)"),
        ("id", "1 - id"),
        ("1d", "1.0000000001d"),
    ]
    for pair in pairs:
        frames = [spark.range(2).selectExpr(f"{each} x") for each in (*pair, pair[0])]
        sums = [folds._checksum(each, plan_staging(each, request("x", allow_ragged=True))) for each in frames]
        assert sums[1] != sums[0] == sums[2], pair
