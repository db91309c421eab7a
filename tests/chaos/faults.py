"""The catalogue: what happens, and how the fit must end."""

import errno
from dataclasses import dataclass, field

from tests.chaos import strikes
from tests.stores.sequential_fs import SequentialStore

DRIVER_DIES = "the driver dies"


@dataclass(frozen=True)
class Fault:
    """With ``error``, a pattern, the fit must raise it, and a second fit of the run must then finish."""

    name: str
    text: str
    strike: object
    retries: int | None = 0  # None: it depends on what the reader was doing.
    error: str | None = None
    framework: str = "torch"
    backend: str = "local"  # Or "own", or "spark", which also stages a frame.
    when: str = "training"  # Or "start", "validation", "staging".
    rank: int | None = None  # None: the seed chooses.
    times: int = 1
    store: type | None = None
    params: dict = field(default_factory=dict)
    is_cancelled: bool = False
    needs_small_disk: bool = False
    sharded: str | None = None  # The loop of a sharded fit: "builtin" or "train_fn".
    finishes_on: int | None = None  # The workers of a sharded run's second fit.
    is_on_s3: bool = False


_QUICK = {"stall_timeout": 8}
_BRIEF = {"grace_period": 3}
_KILL = "SIGKILL of a worker"
_EXECUTOR = "SIGKILL of an executor"
_SILENT = "SIGSTOP of a worker and its supervisor"
_IN_CHECKPOINT = "SIGKILL half way through writing a checkpoint"
_TROUBLED = {"store": strikes.TroubledStore, "rank": 0}

FAULTS = [
    Fault("worker", _KILL, strikes.kill_worker, 1, rank=1),
    Fault("worker-0", "SIGKILL of rank 0", strikes.kill_worker, 1, rank=0),
    Fault("worker-at-start", f"{_KILL} before any checkpoint", strikes.kill_worker, 1, when="start"),
    Fault("worker-in-validation", f"{_KILL} in validation", strikes.kill_worker, 1, when="validation"),
    Fault("worker-twice", f"{_KILL}, and again in the retry", strikes.kill_worker, 2, times=2),
    Fault(
        "no-retry-left",
        f"{_KILL} with `max_retries=0`",
        strikes.kill_worker,
        error=r"WorkerLostError: .*SIGKILL.*No retry is left",
        params={"max_retries": 0},
    ),
    Fault("sigterm", "SIGTERM of a worker", strikes.terminate_worker),
    Fault("sigterm-stuck", "SIGTERM of a worker that then hangs", strikes.terminate_and_hang, params=_BRIEF),
    Fault("supervisor", "SIGKILL of a supervisor", strikes.kill_supervisor, 1),
    Fault("own-backend", f"{_KILL} under a user's backend", strikes.kill_worker, 1, backend="own"),
    Fault("frozen-worker", "SIGSTOP of a worker", strikes.freeze_worker, 1, params=_QUICK),
    Fault("silent-host", _SILENT, strikes.freeze_host, 1, params=_QUICK),
    Fault(
        "stuck",
        "A loader never returns",
        strikes.hang,
        error=r"WorkerError: Worker rank 1 .* is stuck .* in hang",
        rank=1,
        params=_QUICK,
    ),
    Fault("exception", "A loader raises", strikes.raise_error, error=r"WorkerError: .*ZeroDivisionError"),
    Fault("checkpoint", _IN_CHECKPOINT, strikes.kill_while_writing("recovery"), 1, rank=0),
    Fault("checkpoint-copy", f"{_IN_CHECKPOINT}'s copy", strikes.kill_while_writing("chaos"), 1, rank=0),
    Fault(
        "checkpoint-torn",
        f"{_IN_CHECKPOINT}, on a store with no rename",
        strikes.kill_while_writing("recovery"),
        1,
        rank=0,
        store=SequentialStore,
    ),
    Fault(
        "store-outage",
        "The store is down for 10 s",
        strikes.trouble(errno.EIO, seconds=10),
        None,
        **_TROUBLED,
    ),
    Fault(
        "store-flaky",
        "One store call in five fails",
        strikes.trouble(errno.ECONNRESET, share=0.2),
        **_TROUBLED,
    ),
    Fault(
        "store-read-only",
        "The store refuses writes for good",
        strikes.trouble(errno.EACCES, writes_only=True),
        error="Permission denied",
        **_TROUBLED,
    ),
    Fault(
        "full-disk",
        "The store's disk fills up",
        strikes.fill_disk,
        error="No space left on device",
        rank=0,
        needs_small_disk=True,
    ),
    Fault("ctrl-c", "Ctrl-C", strikes.interrupt_driver, error="KeyboardInterrupt"),
    Fault(
        "ctrl-c-twice",
        "Ctrl-C twice, while a worker hangs",
        strikes.interrupt_driver_twice,
        error="KeyboardInterrupt",
    ),
    Fault("driver", "SIGKILL of the driver", strikes.kill_driver_and_hang, error=DRIVER_DIES),
    Fault(
        "driver-own-backend",
        "SIGKILL of the driver, under a user's backend whose processes live on",
        strikes.kill_driver_and_hang,
        error=DRIVER_DIES,
        backend="own",
        params=_QUICK,
    ),
    Fault("task", "SIGKILL of a Spark task", strikes.kill_task, 1, backend="spark"),
    Fault("executor", _EXECUTOR, strikes.kill_executor, 1, backend="spark"),
    Fault("frozen-executor", "SIGSTOP of an executor", strikes.freeze_executor, backend="spark"),
    Fault(
        "spark-silent-host",
        "SIGSTOP of a worker and its supervisor, under Spark",
        strikes.freeze_host,
        1,
        backend="spark",
        params=_QUICK,
    ),
    Fault(
        "executor-in-staging",
        "SIGKILL of an executor during staging",
        strikes.kill_executor,
        backend="spark",
        when="staging",
    ),
    Fault(
        "cancelled",
        "The Spark job is cancelled",
        strikes.hang,
        error=r"RuntimeError: The Spark job .*cancelled",
        backend="spark",
        is_cancelled=True,
    ),
    Fault(
        "spark-driver",
        "SIGKILL of a Spark driver",
        strikes.kill_driver_and_hang,
        error=DRIVER_DIES,
        backend="spark",
        params=_BRIEF,
    ),
    Fault(
        "driver-in-staging",
        "SIGKILL of a Spark driver during staging",
        strikes.kill_driver,
        error=DRIVER_DIES,
        backend="spark",
        when="staging",
    ),
    Fault("keras-worker", _KILL, strikes.kill_worker, 1, framework="keras"),
    Fault(
        "keras-checkpoint",
        _IN_CHECKPOINT,
        strikes.kill_while_writing("recovery"),
        1,
        framework="keras",
        rank=0,
    ),
    Fault("keras-executor", _EXECUTOR, strikes.kill_executor, 1, framework="keras", backend="spark"),
    Fault("keras-silent-host", _SILENT, strikes.freeze_host, 1, framework="keras", params=_QUICK),
    Fault("lightning-executor", _EXECUTOR, strikes.kill_executor, 1, framework="lightning", backend="spark"),
    Fault("lightning-worker", _KILL, strikes.kill_worker, 1, framework="lightning"),
    Fault("lightning-sigterm", "SIGTERM of a worker", strikes.terminate_worker, framework="lightning"),
    Fault("sharded-worker", f"{_KILL} of a sharded fit", strikes.kill_worker, 1, sharded="builtin"),
    Fault("sharded-train-fn", f"{_KILL} of a sharded `train_fn`", strikes.kill_worker, 1, sharded="train_fn"),
    Fault(
        "sharded-checkpoint",
        f"{_IN_CHECKPOINT}'s part",
        strikes.kill_while_writing("0001-"),
        1,
        sharded="builtin",
    ),
    *(
        Fault(
            f"sharded{'-train-fn' * (loop == 'train_fn')}-resized{'-s3' * is_on_s3}",
            f"{_KILL} of a sharded {what} on {'S3' if is_on_s3 else 'a local store'}, finished on 3 workers",
            strikes.kill_worker,
            error="WorkerLostError",
            params={"max_retries": 0},
            sharded=loop,
            finishes_on=3,
            is_on_s3=is_on_s3,
        )
        for loop, what in (("builtin", "fit"), ("train_fn", "`train_fn`"))
        for is_on_s3 in (False, True)
    ),
]
BY_NAME = {fault.name: fault for fault in FAULTS}
