"""Which Spark session a launch uses, how many tasks it can run at once, and what each task needs."""

from __future__ import annotations

import contextlib
import logging
import re
import time
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from horovod_spark_ext import internals

logger = logging.getLogger(__name__)

_DYNAMIC = "spark.dynamicAllocation.enabled"
_MAX_EXECUTORS = "spark.dynamicAllocation.maxExecutors"
_LOCAL_MASTER = re.compile(r"local(\[.*\])?")

fit_session: ContextVar[Any] = ContextVar("fit_session", default=None)  # Set while a fit calls its backend.


class Cluster:
    """The executors behind a session: by default that of the running fit, else the active one."""

    def __init__(self, spark: Any = None) -> None:
        self.spark = spark or fit_session.get() or _active_session()
        self.is_connect = internals.is_connect(self.spark)

    @cached_property
    def conf(self) -> dict[str, str]:
        """The cluster's settings, or as many as a Spark Connect server shows."""
        if not self.is_connect:
            return dict(self.spark.sparkContext.getConf().getAll())
        with contextlib.suppress(Exception):
            return internals.session_settings(self.spark)
        return {}

    @property
    def is_local(self) -> bool:
        """Whether tasks run on this host, in the session's own JVM."""
        return not self.is_connect and bool(_LOCAL_MASTER.fullmatch(self.spark.sparkContext.master))

    @property
    def is_dynamic(self) -> bool:
        """Whether executors come only when tasks wait for them. Spark runs no barrier stage then."""
        if self.is_local or not _is_on(self.conf, _DYNAMIC):
            return False
        return not _LOCAL_MASTER.fullmatch(self.conf.get("spark.master", ""))

    @property
    def may_speculate(self) -> bool:
        """Whether Spark may run two copies of a task at once."""
        # A server that hides the one setting may hide the other.
        return _is_on(self.conf, "spark.speculation") or not self.is_dynamic

    def present_slots(self) -> int | None:
        """The slots of the executors that there are now, or None where that cannot be known."""
        return None if self.is_connect else internals.max_concurrent_tasks(self.spark)

    def decommissioning(self) -> set[str]:
        """The executors that Spark is retiring. A Spark Connect client is not told of any."""
        return set() if self.is_connect or self.is_local else internals.decommissioning_executors(self.spark)

    def active(self, executors: Iterable[str]) -> set[str]:
        """Those of the executors that Spark would still give tasks to, as far as that can be known."""
        if self.is_connect or self.is_local:
            return set()
        return {each for each in executors if internals.is_executor_active(self.spark, each)}

    def known_slots(self) -> int | None:
        """The most slots that the cluster can have, or None where nothing sets a bound."""
        limit = self._configured_slots()
        return limit if limit is None else max(limit, self.present_slots() or 0)

    def default_size(self, timeout: float) -> int:
        """One worker for each slot."""
        if self.is_connect:
            reason = "with Spark Connect, which cannot count the cluster's task slots"
        elif self.is_dynamic:
            reason = "under dynamic allocation, where the number of task slots follows the work"
        else:
            return self._configured_slots() or self._wait_for_slots(1, timeout, "num_proc")
        raise ValueError(f"num_proc is required {reason}. Pass the number of workers, such as num_proc=2.")

    def check_slots(self, size: int, timeout: float, name: str = "num_proc") -> int | None:
        """Raise unless the cluster can have ``size`` slots, busy or free.

        Where executors come by themselves, waits for them and returns the number of slots.
        """
        if (limit := self.known_slots()) is not None and size > limit:
            raise self.too_few(name, size, limit)
        return None if self.is_connect or self.is_dynamic else self._wait_for_slots(size, timeout, name)

    def too_few(self, name: str, size: int, slots: int, waited: float | None = None) -> ValueError:
        """The error for a parameter that asks for more slots than there are."""
        shown = [f"master {self.conf.get('spark.master', 'unknown')}"]
        shown.append(f"spark.task.cpus={self.conf.get('spark.task.cpus', '1')}")
        if self.is_dynamic and _MAX_EXECUTORS in self.conf:
            shown.append(f"{_MAX_EXECUTORS}={self.conf[_MAX_EXECUTORS]}")
        when = "" if waited is None else f" after start_timeout={waited:g} s"
        return ValueError(
            f"{name}={size} needs {size} task slots at once, but Spark has {slots}{when} "
            f"({', '.join(shown)}). Lower {name}, or give Spark more cores."
        )

    def profile_for(self, size: int, env: Mapping[str, str]) -> Any:
        """The resource profile for ``size`` workers, or None to leave the tasks as they are.

        It gives each worker a whole GPU. Clusters that also run SQL give a task a small share of one, or
        none, so that every core has work.
        """
        if self.is_local or env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return None
        if (cores := cores_for_each_gpu(self.spark.version, self.conf)) is None:
            return None
        slots, executor_cores = (
            self.known_slots() or self.present_slots(),
            int(self.conf["spark.executor.cores"]),
        )
        gpus = min(int(self.conf["spark.executor.resource.gpu.amount"]), executor_cores // cores)
        if slots is not None and size > gpus * (slots // _slots_of_executor(executor_cores, self.conf)):
            return None  # So many workers can only share the GPUs.

        from pyspark.resource import ResourceProfileBuilder, TaskResourceRequests

        return ResourceProfileBuilder().require(TaskResourceRequests().cpus(cores).resource("gpu", 1)).build

    def _configured_slots(self) -> int | None:
        if self.is_local:
            return self.present_slots()
        return configured_slots(self.conf.get("spark.master", ""), self.conf)

    def _wait_for_slots(self, size: int, timeout: float, name: str) -> int:
        # Spark would wait too, but it looks only every 15 seconds.
        began, has_warned = time.monotonic(), False
        while (slots := internals.max_concurrent_tasks(self.spark)) < size:
            waited = time.monotonic() - began
            if waited > timeout:
                raise self.too_few(name, size, slots, timeout)
            if waited > 10 and not has_warned:
                has_warned = True
                logger.warning("Waiting up to %g s for executors: %d of %d task slots.", timeout, slots, size)
            time.sleep(0.2)
        return slots


def _active_session() -> Any:
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession

    try:
        return SparkSession.active()  # Unlike getActiveSession, it also answers in a new thread.
    except PySparkRuntimeError:
        raise RuntimeError(
            "SparkBackend needs a Spark session, and there is none. Create one with "
            "SparkSession.builder.getOrCreate(), or use LocalBackend."
        ) from None


def _is_on(conf: Mapping[str, str], name: str) -> bool:
    return (conf.get(name) or "").strip().lower() == "true"


def configured_slots(master: str, conf: Mapping[str, str]) -> int | None:
    """The most slots that these settings let a cluster have, or None where they set no bound."""
    task_cpus = float(conf.get("spark.task.cpus", "1"))
    if threads := re.fullmatch(r"local(?:\[\s*(\d+)\s*(?:,.*)?\])?", master):
        return int(int(threads[1] or 1) / task_cpus)
    cores = int(conf.get("spark.executor.cores", "0"))
    bounds = [int(conf[_MAX_EXECUTORS])] if _is_on(conf, _DYNAMIC) and _MAX_EXECUTORS in conf else []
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
        if "spark.executor.instances" in conf and not _is_on(conf, _DYNAMIC):
            bounds.append(int(conf["spark.executor.instances"]))
    return min(bounds) * _slots_of_executor(cores, conf) if bounds and cores else None


def _slots_of_executor(cores: int, conf: Mapping[str, str]) -> int:
    slots = cores / float(conf.get("spark.task.cpus", "1"))
    task_gpus = float(conf.get("spark.task.resource.gpu.amount", "0"))
    if task_gpus and "spark.executor.resource.gpu.amount" in conf:
        slots = min(slots, float(conf["spark.executor.resource.gpu.amount"]) / task_gpus)
    return int(slots + 1e-9)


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
        or _is_on(conf, _DYNAMIC)
    ):
        return None
    return max(1, int(conf["spark.executor.cores"]) // gpus, int(float(conf.get("spark.task.cpus", "1"))))
