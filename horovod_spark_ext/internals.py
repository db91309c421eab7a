"""Every private name of pyspark that this package uses, and all that differs between its versions from 3.5.

``tests/test_pyspark_internals.py`` has a test for each private name, so that a release of pyspark that moves
one fails there and not in the middle of a fit. Importing this module does not import pyspark.
"""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from typing_extensions import Self

_TUNING_MODULE = "pyspark.ml.tuning"


def is_connect(session: Any) -> bool:
    """Whether this is a Spark Connect session, which has none of the JVM objects below.

    ``pyspark.sql.is_remote`` describes the process and not a session, and importing Connect's session class
    needs gRPC, so the module of the class decides.
    """
    return any(cls.__module__.startswith("pyspark.sql.connect") for cls in type(session).__mro__)


def active_session() -> Any:
    """The session that Spark ML would use, or None. It starts neither a session nor a JVM."""
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()
    except RuntimeError:
        return None


def session_for_files() -> Any:
    """The active session or None. Under ``spark-submit`` pyspark 3's save and load make one, as here."""
    import pyspark
    from pyspark.sql import SparkSession

    makes_one = pyspark.__version__.startswith("3.") and "PYSPARK_GATEWAY_PORT" in os.environ
    return active_session() or (SparkSession.builder.getOrCreate() if makes_one else None)


def setting(df: Any, key: str) -> str | None:
    """A setting of the frame's session. None for the frame of ``predict``, which has no session."""
    return None if df.sparkSession is None else df.sparkSession.conf.get(key)


def jvm(session: Any) -> Any:
    """The Py4J view of the driver's JVM, through which Spark's and Hadoop's classes are reached."""
    return session._jvm


def context_hadoop_configuration(session: Any) -> Any:
    """The SparkContext's Hadoop configuration. ``session.conf`` does not show what was set directly on it."""
    return session.sparkContext._jsc.hadoopConfiguration()


def session_hadoop_configuration(session: Any) -> Any:
    """The Hadoop configuration that Spark's readers and writers use, with the credentials that it holds."""
    return session._jsparkSession.sessionState().newHadoopConf()


def executor_count(session: Any) -> int:
    """How many executors are registered now. pyspark's status tracker does not list them in every version."""
    return int(session.sparkContext._jsc.sc().getExecutorIds().size())


def max_concurrent_tasks(session: Any) -> int:
    """The task slots that there are now, as the scheduler counts them when it admits a barrier stage."""
    context = session.sparkContext._jsc.sc()
    return int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))


def decommissioning_executors(session: Any) -> set[str]:
    """The ids of the executors that Spark is retiring. No listener's event says so before they have gone."""
    scheduler = session.sparkContext._jsc.sc().taskScheduler()
    return set(scheduler.executorsPendingDecommission().keySet().mkString(" ").split())


def is_executor_active(session: Any, executor: str) -> bool:
    """Whether a cluster's scheduler would give tasks to this executor."""
    return bool(session.sparkContext._jsc.sc().schedulerBackend().isExecutorActive(executor))


def analyzed_plan(df: Any) -> Any:
    """A classic frame's analysed plan in the JVM. The public ``explain`` only prints a shortened text."""
    return df._jdf.queryExecution().analyzed()


def plan_with_cached_data(df: Any) -> Any:
    """A classic frame's plan in the JVM, in which cache entries replace the parts that are cached now."""
    # A frame remembers what was cached when it first ran, so this asks a new one. `select("*")` would not do,
    # because it could match a cache entry that the frame itself does not use.
    return df.alias("frame")._jdf.queryExecution().withCachedData()


def physical_plan(df: Any) -> Any:
    """A classic frame's physical plan in the JVM, before code generation and adaptive execution wrap it."""
    return df._jdf.queryExecution().sparkPlan()


def model_iterator_of_trial() -> Any:
    """The object from which a tuner's trials on one fold take their models, or None outside a trial.

    It lives for as long as those trials do, and nothing public marks the end of a fold.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == _TUNING_MODULE and frame.f_code.co_name == "singleTask":
            return frame.f_locals.get("modelIter")
    return None


def explain_text(df: Any, *, extended: bool = False) -> str:
    """What ``explain`` prints for a Connect frame. Capturing stdout would take other threads' output too."""
    return str(df._explain_string(extended=extended))


def only_reserializes(command: bytes) -> bool:
    """Whether a Python RDD's pickled function only hands rows to the JVM, with no step of the user's.

    pyspark joins consecutive Python steps into one function, so the lineage does not show them. Only the
    names of its inner functions in the pickle do.
    """
    return b"RDD._reserialize" in command and b"pipeline_func" not in command


def unbound_parent() -> Any:
    """The parent of a Param that is declared on a class. pyspark binds no other Param to an instance."""
    from pyspark.ml.param import Params

    return Params._dummy()


def set_defaults(params: Any, defaults: Mapping[str, Any]) -> None:
    """Give Params their defaults, which pyspark has no public way to do."""
    params._setDefault(**defaults)


def reset_uid(params: Any, uid: str) -> None:
    """Give a loaded object the uid that it was saved with. Its Params hold the uid too."""
    params._resetUid(uid)


class NoneClearsParam:
    """A mixin for ``Params``: setting a Param to None restores its default.

    It overrides ``_set``, because pyspark's ``copy`` and users' subclasses set values through that.
    """

    def _set(self, **values: Any) -> Self:
        params: Any = super()
        params._set(**values)
        for name, value in values.items():
            if value is None:
                params.clear(params.getParam(name))
        return self


def is_under_tuner() -> bool:
    """Whether CrossValidator or TrainValidationSplit is calling.

    Through a Pipeline, and for the final refit, they call plain ``fit``, so only the stack shows them.
    """
    return bool(_tuning_calls())


def is_tuner_trial() -> bool:
    """Whether a tuner will compare this fit with others, as opposed to returning it as its final refit.

    Each trial runs in ``singleTask``, an inner function of ``pyspark.ml.tuning._parallelFitTasks``.
    """
    return "singleTask" in _tuning_calls()


def _tuning_calls() -> list[str]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame.f_code.co_name for frame in frames if frame.f_globals.get("__name__") == _TUNING_MODULE]


def time_types() -> tuple[type[Any], ...]:
    """The type of a time of day, or none before pyspark 4.1."""
    from pyspark.sql import types

    return (types.TimeType,) if hasattr(types, "TimeType") else ()


def find_arrow_udf() -> Any:
    """``functions.arrow_udf``, or None before pyspark 4.1."""
    from pyspark.sql import functions

    return getattr(functions, "arrow_udf", None)


def arrow_carrier(data_type: Any) -> Any:
    """A type that pyspark 3.5 can send through Arrow, and that casts to and from this one without loss."""
    from pyspark.sql import types

    if isinstance(data_type, types.YearMonthIntervalType):
        return types.IntegerType()
    if isinstance(data_type, types.ArrayType):
        return types.ArrayType(arrow_carrier(data_type.elementType), data_type.containsNull)
    if isinstance(data_type, types.MapType):
        key, value = arrow_carrier(data_type.keyType), arrow_carrier(data_type.valueType)
        return types.MapType(key, value, data_type.valueContainsNull)
    if isinstance(data_type, types.StructType):
        repeats = len(set(data_type.names)) < len(data_type)
        names = [f"f{n}" for n in range(len(data_type))] if repeats else data_type.names
        fields = zip(names, data_type.fields, strict=True)
        return types.StructType(
            [types.StructField(name, arrow_carrier(each.dataType), each.nullable) for name, each in fields]
        )
    return data_type


def ml_context(spark: Any) -> Any:
    """What Spark ML's metadata functions take. pyspark 3 wants a SparkContext, and Spark Connect has none."""
    return spark.sparkContext if spark.version.startswith("3.") else spark


def ml_metadata(stage: Any, spark: Any, extra: dict[str, Any], params: dict[str, Any]) -> str:
    """The JSON of a saved stage. The public ``saveMetadata`` cannot write it beside an earlier save's."""
    import pyspark
    from pyspark.ml.util import DefaultParamsWriter

    versioned: Any = spark or SimpleNamespace(version=pyspark.__version__)  # Only the version is read.
    return DefaultParamsWriter._get_metadata_to_save(stage, versioned, extra, params)


def uncached_frame(session: Any, table: Any) -> Any:
    """A Connect frame of an Arrow table. The server would keep ``createDataFrame``'s rows for the session."""
    from pyspark.sql.connect.dataframe import DataFrame
    from pyspark.sql.connect.plan import LocalRelation

    return DataFrame(LocalRelation(table), session)


def delete_on_server(session: Any, path: str) -> None:
    """Delete a file or a folder through Connect, as the ``overwrite()`` of Spark ML's own stages does.

    pyspark's function for that uses the thread's active session, which may be of another server.
    """
    from pyspark.ml.connect.serialize import serialize
    from pyspark.ml.util import ML_CONNECT_HELPER_ID
    from pyspark.sql.connect import proto

    method = proto.Fetch.Method(method="handleOverwrite", args=serialize(session.client, path, True))
    fetch = proto.Fetch(obj_ref=proto.ObjectRef(id=ML_CONNECT_HELPER_ID), methods=[method])
    session.client.execute_command(proto.Command(ml_command=proto.MlCommand(fetch=fetch)))


def session_settings(session: Any) -> dict[str, str]:
    """Every Spark setting that has been given a value in this session."""
    if hasattr(type(session.conf), "getAll"):
        return dict(session.conf.getAll)
    return {row[0]: row[1] for row in session.sql("SET").collect()}  # Before pyspark 4.


def session_tags(session: Any) -> set[str]:
    """This thread's tags. Before pyspark 4, only Connect sessions have any."""
    try:
        return set(session.getTags())
    except RuntimeError:
        return set()
