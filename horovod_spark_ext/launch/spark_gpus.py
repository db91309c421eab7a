"""A stage-level resource profile that gives each worker a whole GPU.

Clusters that also run SQL give a task a small share of a GPU, or none, so that every core has work.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext.launch import spark_slots


def profile_for(spark: Any, size: int, env: Mapping[str, str]) -> Any:
    """The profile for ``size`` workers with this environment, or None to leave the tasks as they are."""
    if spark_slots.is_local(spark) or env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    conf = spark_slots.settings(spark)
    cores = cores_for_each_gpu(spark.version, conf)
    if cores is None:
        return None
    slots = spark_slots.known_slots(spark) or spark_slots.present_slots(spark)
    executors = (slots or 0) // spark_slots.slots_of_executor(int(conf["spark.executor.cores"]), conf)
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
        or spark_slots.is_on(conf.get(spark_slots.DYNAMIC))
    ):
        return None
    return max(1, int(conf["spark.executor.cores"]) // gpus, int(float(conf.get("spark.task.cpus", "1"))))
