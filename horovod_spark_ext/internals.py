"""Every private name of pyspark that this package uses, each with the reason.

``tests/test_pyspark_internals.py`` has a test for each, so that a release of pyspark that moves one fails
there and not in the middle of a fit. Importing this module does not import pyspark.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from typing_extensions import Self

_TUNING_MODULE = "pyspark.ml.tuning"


def is_connect(session: Any) -> bool:
    """Whether this is a Spark Connect session, which has none of the JVM objects below.

    ``pyspark.sql.is_remote`` describes the process and not a session, and importing Connect's session class
    needs gRPC, so the module of the class decides.
    """
    return any(cls.__module__.startswith("pyspark.sql.connect") for cls in type(session).__mro__)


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


def analyzed_plan(df: Any) -> Any:
    """A classic frame's analysed plan in the JVM. The public ``explain`` only prints a shortened text."""
    return df._jdf.queryExecution().analyzed()


def plan_with_cached_data(df: Any) -> Any:
    """A classic frame's plan in the JVM, in which cache entries replace the parts that are cached now."""
    # A frame remembers what was cached when it first ran, so this asks a new one. `select("*")` would not do,
    # because it could match a cache entry that the frame itself does not use.
    return df.alias("frame")._jdf.queryExecution().withCachedData()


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
    return any(_tuning_frames())


def is_tuner_trial() -> bool:
    """Whether a tuner will compare this fit with others, as opposed to returning it as its final refit.

    Each trial runs in ``singleTask``, an inner function of ``pyspark.ml.tuning._parallelFitTasks``.
    """
    return any(frame.f_code.co_name == "singleTask" for frame in _tuning_frames())


def _tuning_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == _TUNING_MODULE:
            yield frame
        frame = frame.f_back
