"""The parameters that say where a fit runs, and what it does when it loses a worker."""

from __future__ import annotations

from typing import Any

from data_loaders.arguments import seconds
from horovod_spark_ext.runtime.pauses import GRACE_SECONDS
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option
from horovod_spark_ext.stores.store import Store


class WorkerParams(Declared):
    """The store and the workers."""

    store: Option[Store | str] = option(
        "Where staged data and runs are kept: a path, a URL or a `Store`. "
        "On a local master it may be absent: the folder is then "
        "temporary, unless the fit has a `run_id` or keeps several checkpoint files.",
        checks.store,
    )
    num_proc: Option[int] = option(
        "The number of workers, each with a batch of its own unless `global_batch_size` is set. If absent, "
        "one batch is split among as many of Spark's task slots as can each take 16 rows or more.",
        checks.positive,
    )
    backend: Option[Any] = option("What starts the workers, in place of `num_proc`.")
    collective: Option[str] = option(
        "What averages gradients: `'horovod'`, `'native'` (the framework's own), or `'auto'`, which takes "
        "Horovod where it is installed for the framework.",
        checks.one_of("auto", "horovod", "native"),
        default="auto",
    )
    run_id: Option[str] = option(
        "The run's name. A fit continues from the checkpoint of a run with this name. Unique by default.",
        checks.text,
    )
    use_gpu: Option[bool] = option(
        "Whether a worker trains on its GPU, if it has one.", checks.flag, default=True
    )
    mp_start_method: Option[str] = option(
        "The start method of `multiprocessing` on the workers.", checks.one_of("fork", "forkserver", "spawn")
    )
    verbose: Option[int] = option(
        "0 shows no progress, 1 a bar and a line for each epoch, 2 lines for steps too.",
        checks.whole(0, 2),
        default=1,
    )


class RecoveryParams(Declared):
    """Checkpoints, retries and timeouts."""

    checkpoint_every_n_steps: Option[int] = option(
        "Also takes a checkpoint after this many steps of an epoch, at the next whole update.",
        checks.positive,
    )
    checkpoint_every_seconds: Option[float] = option(
        "Also takes a checkpoint this long after the last one, and 0 never does. If absent, after 300 s, or "
        "after 100 times as long as the last one took if that is more.",
        checks.seconds_or_zero,
    )
    keep_checkpoints: Option[int] = option(
        "How many of the run's latest checkpoints are kept. If unset, a finished fit may keep only one.",
        checks.positive,
        default=3,
    )
    max_retries: Option[int] = option(
        "How often a fit starts again from its last checkpoint after losing a worker without notice.",
        checks.whole(0),
        default=2,
    )
    min_num_proc: Option[int] = option(
        "The fewest workers to go on with. The fit then takes the slots that there are, up to `num_proc`, "
        "and grows when more are free.",
        checks.positive,
    )
    start_timeout: Option[float] = option(
        "Seconds to wait for slots and for the workers to meet. The backend's own if absent.", seconds
    )
    stall_timeout: Option[float] = option(
        "Seconds without progress on any worker after which the fit is ended, with the stuck worker's stack. "
        "Just under the backend's `timeout` if absent.",
        seconds,
    )
    grace_period: Option[float] = option(
        "Seconds that workers have to begin a checkpoint after SIGTERM, the decommissioning of an executor "
        "or Ctrl-C.",
        seconds,
        default=GRACE_SECONDS,
    )
