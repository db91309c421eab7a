"""Which Spark session a launch uses, how many tasks it can run at once, and what each task needs."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext import internals
from horovod_spark_ext.internals import is_connect
from horovod_spark_ext.launch.driver import current_setting

logger = logging.getLogger(__name__)

DYNAMIC = "spark.dynamicAllocation.enabled"

_MAX_EXECUTORS = "spark.dynamicAllocation.maxExecutors"


def active_session() -> Any:
    """The session of the running fit, else the active one."""
    if (spark := current_setting().spark) is not None:
        return spark
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()  # Unlike getActiveSession, it also answers in a new thread.
    except PySparkRuntimeError:
        raise RuntimeError(
            "SparkBackend needs a Spark session, and there is none. Create one with "
            "SparkSession.builder.getOrCreate(), or use LocalBackend."
        ) from None


def is_local(spark: Any) -> bool:
    """Whether tasks run on this host, in the session's own JVM."""
    return not is_connect(spark) and _is_local_master(spark.sparkContext.master)


def is_dynamic(spark: Any) -> bool:
    """Whether executors come only when tasks wait for them. Spark runs no barrier stage then."""
    return not is_local(spark) and _is_dynamic(settings(spark))


def may_speculate(spark: Any) -> bool:
    """Whether Spark may run two copies of a task at once."""
    conf = settings(spark)
    # A server that hides the one setting may hide the other.
    return is_on(conf.get("spark.speculation")) or not _is_dynamic(conf)


def is_on(value: str | None) -> bool:
    return (value or "").strip().lower() == "true"


def settings(spark: Any) -> dict[str, str]:
    """The cluster's settings, or as many as a Spark Connect server shows."""
    if not is_connect(spark):
        return dict(spark.sparkContext.getConf().getAll())
    from horovod_spark_ext.compat import session_settings  # It imports pyspark, which a worker must not.

    with contextlib.suppress(Exception):
        return session_settings(spark)
    return {}


def default_size(spark: Any, timeout: float) -> int:
    """One worker for each slot."""
    if is_connect(spark) or is_dynamic(spark):
        reason = "with Spark Connect, which cannot count the cluster's task slots"
        if not is_connect(spark):
            reason = "under dynamic allocation, where the number of task slots follows the work"
        raise ValueError(f"num_proc is required {reason}. Pass the number of workers, such as num_proc=2.")
    return _slot_limit(spark) or _wait_for_slots(spark, "num_proc", 1, timeout)


def check_slots(spark: Any, size: int, timeout: float, name: str = "num_proc") -> int | None:
    """Raise unless the cluster can have ``size`` slots, busy or free.

    Where executors come by themselves, waits for them and returns the number of slots.
    """
    limit = known_slots(spark)
    if limit is not None and size > limit:
        raise ValueError(too_few(spark, name, size, limit))
    if is_connect(spark) or is_dynamic(spark):
        return None
    # Spark would wait too, but it looks only every 15 seconds.
    return _wait_for_slots(spark, name, size, timeout)


def known_slots(spark: Any) -> int | None:
    """The most slots that the cluster can have, or None where nothing sets a bound."""
    limit = _slot_limit(spark)
    return limit if limit is None or is_connect(spark) else max(limit, internals.max_concurrent_tasks(spark))


def present_slots(spark: Any) -> int | None:
    """The slots of the executors that there are now, or None where that cannot be known."""
    return None if is_connect(spark) else internals.max_concurrent_tasks(spark)


def executor_count(spark: Any) -> int:
    """How many executors there are now; 0 also where that cannot be known."""
    return 0 if is_connect(spark) else internals.executor_count(spark)


def configured_slots(master: str, conf: Mapping[str, str]) -> int | None:
    """The most slots that these settings let a cluster have, or None where they set no bound."""
    task_cpus = float(conf.get("spark.task.cpus", "1"))
    if threads := re.fullmatch(r"local(?:\[\s*(\d+)\s*(?:,.*)?\])?", master):
        return int(int(threads[1] or 1) / task_cpus)
    cores = int(conf.get("spark.executor.cores", "0"))
    bounds = [int(conf[_MAX_EXECUTORS])] if is_on(conf.get(DYNAMIC)) and _MAX_EXECUTORS in conf else []
    if shape := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*\]", master):
        workers, worker_cores = map(int, shape.groups())
        cores = cores or worker_cores
        bounds.append(workers * (worker_cores // cores))
    elif master.startswith("spark://") and "spark.cores.max" in conf:
        if not cores:
            return int(int(conf["spark.cores.max"]) / task_cpus)
        bounds.append(int(conf["spark.cores.max"]) // cores)
    elif master.startswith(("yarn", "k8s://")):
        cores = cores or 1
        if "spark.executor.instances" in conf and not is_on(conf.get(DYNAMIC)):
            bounds.append(int(conf["spark.executor.instances"]))
    return min(bounds) * slots_of_executor(cores, conf) if bounds and cores else None


def slots_of_executor(cores: int, conf: Mapping[str, str]) -> int:
    slots = cores / float(conf.get("spark.task.cpus", "1"))
    task_gpus = float(conf.get("spark.task.resource.gpu.amount", "0"))
    if task_gpus and "spark.executor.resource.gpu.amount" in conf:
        slots = min(slots, float(conf["spark.executor.resource.gpu.amount"]) / task_gpus)
    return int(slots + 1e-9)


def too_few(spark: Any, name: str, size: int, slots: int, waited: float | None = None) -> str:
    conf = settings(spark)
    when = "" if waited is None else f" after start_timeout={waited:g} s"
    bound = (
        f", {_MAX_EXECUTORS}={conf[_MAX_EXECUTORS]}" if _is_dynamic(conf) and _MAX_EXECUTORS in conf else ""
    )
    return (
        f"{name}={size} needs {size} task slots at once, but Spark has {slots}{when} (master "
        f"{conf.get('spark.master', 'unknown')}, spark.task.cpus={conf.get('spark.task.cpus', '1')}{bound}). "
        f"Lower {name}, or give Spark more cores."
    )


def _is_local_master(master: str) -> bool:
    return re.fullmatch(r"local(\[.*\])?", master) is not None


def _is_dynamic(conf: Mapping[str, str]) -> bool:
    return is_on(conf.get(DYNAMIC)) and not _is_local_master(conf.get("spark.master", ""))


def _slot_limit(spark: Any) -> int | None:
    if is_local(spark):
        return internals.max_concurrent_tasks(spark)
    conf = settings(spark)
    return configured_slots(conf.get("spark.master", ""), conf)


def _wait_for_slots(spark: Any, name: str, size: int, timeout: float) -> int:
    began = time.monotonic()
    has_warned = False
    while (slots := internals.max_concurrent_tasks(spark)) < size:
        waited = time.monotonic() - began
        if waited > timeout:
            raise ValueError(too_few(spark, name, size, slots, timeout))
        if waited > 10 and not has_warned:
            has_warned = True
            logger.warning("Waiting up to %g s for executors: %d of %d task slots.", timeout, slots, size)
        time.sleep(0.2)
    return slots


def profile_for(spark: Any, size: int, env: Mapping[str, str]) -> Any:
    """The profile for ``size`` workers with this environment, or None to leave the tasks as they are.

    It gives each worker a whole GPU. Clusters that also run SQL give a task a small share of one, or none, so
    that every core has work.
    """
    if is_local(spark) or env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    conf = settings(spark)
    cores = cores_for_each_gpu(spark.version, conf)
    if cores is None:
        return None
    slots = known_slots(spark) or present_slots(spark)
    executors = (slots or 0) // slots_of_executor(int(conf["spark.executor.cores"]), conf)
    gpus = min(int(conf["spark.executor.resource.gpu.amount"]), int(conf["spark.executor.cores"]) // cores)
    if slots is not None and size > executors * gpus:
        return None  # So many workers can only share the GPUs.

    from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

    return ResourceProfileBuilder().require(TaskResourceRequests().cpus(cores).resource("gpu", 1)).build


def cores_for_each_gpu(version: str, conf: Mapping[str, str]) -> int | None:
    """A GPU's share of its executor's cores. None where a profile is not needed or cannot be used."""
    gpus = int(conf.get("spark.executor.resource.gpu.amount", "0"))
    if (
        not gpus
        or float(conf.get("spark.task.resource.gpu.amount", "0")) >= 1
        or "spark.executor.cores" not in conf
        or version.startswith("3.")  # Its mapInArrow takes no profile.
        or not re.match(r"local-cluster|spark://|yarn|k8s://", conf.get("spark.master", ""))
        # A profile would ask for executors of its own there, while the idle ones keep the GPUs.
        or is_on(conf.get(DYNAMIC))
    ):
        return None
    return max(1, int(conf["spark.executor.cores"]) // gpus, int(float(conf.get("spark.task.cpus", "1"))))
