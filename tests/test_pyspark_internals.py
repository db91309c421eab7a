"""Each private name of pyspark in `horovod_spark_ext/internals.py` still does what we use it for.

A failure here means that pyspark has moved or changed that name. Mend its function in `internals.py`.
"""

import ast
import json
from pathlib import Path

import pyspark
import pytest
from pyspark import cloudpickle
from pyspark.ml import Estimator, Pipeline, Transformer
from pyspark.ml.evaluation import Evaluator
from pyspark.ml.param import Param, Params
from pyspark.ml.tuning import CrossValidator, TrainValidationSplit

from horovod_spark_ext import internals

pytestmark = pytest.mark.spark_version


class Stage(internals.NoneClearsParam, Params):
    size = Param(internals.unbound_parent(), "size", "A size.")


def connect_class(module, name):
    """The class's syntax tree. Importing it needs gRPC, which the classic stack does not have."""
    source = (Path(pyspark.__file__).parent / "sql" / "connect" / f"{module}.py").read_text()
    classes = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)}
    assert name in classes, f"pyspark.sql.connect.{module} no longer defines {name}."
    return classes[name]


def test_only_a_connect_sessions_class_is_in_the_connect_package(spark):
    connect_class("session", "SparkSession")
    assert not internals.is_connect(spark)


def test_the_jvm_gives_hadoops_classes(spark):
    assert internals.jvm(spark).org.apache.hadoop.fs.Path("/a/b").getName() == "b"


def test_the_hadoop_configurations_hold_the_contexts_and_the_sessions_settings(spark):
    of_context = internals.context_hadoop_configuration(spark)
    of_context.set("internals.context", "1")
    spark.conf.set("internals.session", "2")
    try:
        of_session = internals.session_hadoop_configuration(spark)
        assert [of_session.get("internals.context"), of_session.get("internals.session")] == ["1", "2"]
    finally:
        of_context.unset("internals.context")
        spark.conf.unset("internals.session")


def test_the_scheduler_counts_executors_and_slots(spark):
    assert internals.executor_count(spark) in (0, 1)  # A local master may count its driver.
    assert internals.max_concurrent_tasks(spark) == 2


@pytest.mark.spark_version
def test_the_scheduler_names_the_executors_that_it_is_retiring(spark):
    # Only a cluster has any, and `is_executor_active`. tests/cluster/test_elastic.py uses both there.
    assert internals.decommissioning_executors(spark) == set()


def test_plans_show_a_frames_source_and_what_is_cached_now(spark):
    df = spark.range(1234)
    assert "InMemoryRelation" not in internals.plan_with_cached_data(df).toString()
    df.cache()
    try:
        assert internals.analyzed_plan(df).nodeName() == "Range"
        assert "InMemoryRelation" in internals.plan_with_cached_data(df).toString()
    finally:
        df.unpersist()


def test_the_physical_plan_has_no_wrapper_around_its_operators(spark):
    assert internals.physical_plan(spark.range(3).selectExpr("-id")).nodeName() == "Project"


def test_a_connect_frame_can_return_its_explanation():
    body = connect_class("dataframe", "DataFrame").body
    methods = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    assert "extended" in [argument.arg for argument in methods["_explain_string"].args.args]


def test_a_pickled_step_shows_whether_the_users_function_is_joined_to_it(spark):
    def command(rdd):
        return cloudpickle.dumps(rdd._pickled().func)

    rows = spark.sparkContext.parallelize([1, 2], 2)
    assert internals.only_reserializes(command(rows))
    assert not internals.only_reserializes(command(rows.map(abs)))


def test_a_declared_param_is_bound_to_each_instance_and_follows_its_uid():
    stage = Stage()
    assert stage.size.parent == stage.uid
    stage.set(stage.size, 3)
    internals.reset_uid(stage, "saved")
    assert (stage.uid, stage.size.parent, stage.getOrDefault("size")) == ("saved", "saved", 3)


def test_a_stages_metadata_is_made_without_being_written(spark):
    stage = Stage()
    metadata = json.loads(internals.ml_metadata(stage, spark, {"ours": 1}, {"size": 3}))
    assert (metadata["uid"], metadata["ours"], metadata["paramMap"]) == (stage.uid, 1, {"size": 3})


def test_a_connect_plan_can_hold_a_table():
    """`tests/cluster/test_connect.py` saves through this and through `delete_on_server`."""
    [init] = [
        node
        for node in connect_class("plan", "LocalRelation").body
        if getattr(node, "name", "") == "__init__"
    ]
    assert init.args.args[1].arg == "table"


def test_none_restores_the_default_in_a_copy():
    stage = Stage()
    internals.set_defaults(stage, {"size": 1})
    stage.set(stage.size, 3)
    assert stage.copy().getOrDefault("size") == 3
    assert stage.copy({stage.size: None}).getOrDefault("size") == 1


@pytest.mark.parametrize(("tuner", "trials"), [(TrainValidationSplit, 1), (CrossValidator, 3)])
def test_the_stack_tells_a_trial_from_a_refit_and_from_a_users_fit(spark, tuner, trials):
    seen = []

    class Unchanged(Transformer):
        def _transform(self, dataset):
            return dataset

    class Recording(Estimator):
        def _fit(self, dataset):
            seen.append((internals.is_under_tuner(), internals.is_tuner_trial()))
            assert (internals.model_iterator_of_trial() is not None) == internals.is_tuner_trial()
            return Unchanged()

    class Constant(Evaluator):
        def _evaluate(self, dataset):
            return 0.0

    pipeline, df = Pipeline(stages=[Recording()]), spark.range(30)
    pipeline.fit(df)
    tuner(estimator=pipeline, estimatorParamMaps=[{}], evaluator=Constant()).fit(df)
    assert seen == [(False, False), *[(True, True)] * trials, (True, False)]
