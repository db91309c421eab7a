"""How many tasks a Spark session can run at once."""

from __future__ import annotations

import logging
import re
import time
from typing import Any

logger = logging.getLogger(__name__)


def is_connect(spark: Any) -> bool:
    return any(cls.__module__.startswith("pyspark.sql.connect") for cls in type(spark).__mro__)


def is_local(spark: Any) -> bool:
    """Whether tasks run on this host, in the session's own JVM."""
    return not is_connect(spark) and re.fullmatch(r"local(\[.*\])?", spark.sparkContext.master) is not None


def default_size(spark: Any, timeout: float) -> int:
    """One worker for each slot."""
    if is_connect(spark):
        raise ValueError(
            "num_proc is required with Spark Connect, which cannot count the cluster's task slots. "
            "Pass the number of workers, such as num_proc=2."
        )
    _refuse_dynamic_allocation(spark)
    return _slot_limit(spark) or _wait_for_slots(spark, 1, timeout)


def check_slots(spark: Any, size: int, timeout: float) -> None:
    """Raise unless the cluster has ``size`` slots, busy or free. Waits for executors that may yet come."""
    if is_connect(spark):
        return
    _refuse_dynamic_allocation(spark)
    limit = _slot_limit(spark)
    if limit is not None and size > max(limit, _slots_now(spark)):
        raise ValueError(_too_few(spark, size, limit, ""))
    # Spark would wait too, but it looks only every 15 seconds.
    _wait_for_slots(spark, size, timeout)


def configured_slots(master: str, conf: dict[str, str]) -> int | None:
    """The most slots that these settings let a cluster have, or None where they set no bound."""
    task_cpus = float(conf.get("spark.task.cpus", "1"))
    if shape := re.fullmatch(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,.*\]", master):
        workers, cores = map(int, shape.groups())
        executor_cores = int(conf.get("spark.executor.cores", cores))
        return workers * (cores // executor_cores) * _slots_of_executor(executor_cores, conf)
    if master.startswith("spark://") and "spark.cores.max" in conf:
        if "spark.executor.cores" not in conf:
            return int(int(conf["spark.cores.max"]) / task_cpus)
        executor_cores = int(conf["spark.executor.cores"])
        return int(conf["spark.cores.max"]) // executor_cores * _slots_of_executor(executor_cores, conf)
    if master.startswith(("yarn", "k8s://")) and "spark.executor.instances" in conf:
        executor_cores = int(conf.get("spark.executor.cores", "1"))
        return int(conf["spark.executor.instances"]) * _slots_of_executor(executor_cores, conf)
    return None


def _slots_of_executor(cores: int, conf: dict[str, str]) -> int:
    slots = cores / float(conf.get("spark.task.cpus", "1"))
    task_gpus = float(conf.get("spark.task.resource.gpu.amount", "0"))
    if task_gpus and "spark.executor.resource.gpu.amount" in conf:
        slots = min(slots, float(conf["spark.executor.resource.gpu.amount"]) / task_gpus)
    return int(slots + 1e-9)


def _slot_limit(spark: Any) -> int | None:
    if is_local(spark):
        return _slots_now(spark)
    context = spark.sparkContext
    return configured_slots(context.master, dict(context.getConf().getAll()))


def _slots_now(spark: Any) -> int:
    # PySpark has no public call for this. It is the count that the scheduler holds a barrier stage to.
    context = spark.sparkContext._jsc.sc()
    return int(context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))


def _wait_for_slots(spark: Any, size: int, timeout: float) -> int:
    began = time.monotonic()
    has_warned = False
    while (slots := _slots_now(spark)) < size:
        waited = time.monotonic() - began
        if waited > timeout:
            raise ValueError(_too_few(spark, size, slots, f" after start_timeout={timeout:g} s"))
        if waited > 10 and not has_warned:
            has_warned = True
            logger.warning("Waiting up to %g s for executors: %d of %d task slots.", timeout, slots, size)
        time.sleep(0.2)
    return slots


def _too_few(spark: Any, size: int, slots: int, when: str) -> str:
    context = spark.sparkContext
    return (
        f"num_proc={size} needs {size} task slots at once, but Spark has {slots}{when} (master "
        f"{context.master}, spark.task.cpus={context.getConf().get('spark.task.cpus', '1')}). "
        "Lower num_proc, or give Spark more cores."
    )


def _refuse_dynamic_allocation(spark: Any) -> None:
    enabled = spark.sparkContext.getConf().get("spark.dynamicAllocation.enabled", "false")
    if enabled.strip().lower() == "true" and not is_local(spark):
        raise ValueError(
            "SparkBackend starts its workers in a barrier stage, which Spark refuses under dynamic "
            "allocation. Set spark.dynamicAllocation.enabled=false, or train on the driver's host with "
            "LocalBackend."
        )
