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
        "Where staged data and runs are kept: a path, a URL or a `Store`. On a local master it may be "
        "absent: the folder is then temporary, unless the fit has a `run_id` or keeps several checkpoint "
        "files.\n\n"
        "A run that lasts is then under `$XDG_STATE_HOME/horovod-spark-ext`, by default in "
        "`~/.local/state`, with a folder for each working folder. Its staged rows go when the process "
        "ends, unless the run is unfinished.",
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
        "Horovod where it is installed for the framework.\n\n"
        "A run may change it between fits. `'auto'` falls back with a warning if a worker lacks Horovod, "
        "and `'horovod'` raises.\n\n"
        "Natively, PyTorch and Lightning send gradients during `backward`, and allow unused or frozen "
        "layers with no option. Give activation checkpoints `use_reentrant=False`, and `clone()` a "
        "gradient that you keep past `zero_grad()`, or they are sent afterwards. In a `train_fn`, freeze "
        "a network that you prepare but do not train.\n\n"
        "Under Horovod, import `horovod.torch`, or `horovod.tensorflow` for Keras on TensorFlow. Horovod "
        "puts no time limit on a call of your own that some rank never makes.",
        checks.one_of("auto", "horovod", "native"),
        default="auto",
    )
    run_id: Option[str] = option(
        "The run's name. A fit continues from the checkpoint of a run with this name. Unique by default.\n\n"
        "An interrupted run finishes on the rows that it began with, which the cache keeps for it. It "
        "refuses another query, `cache_key` or `validation`, and changed files under `fit_on_parquet`. A "
        "finished run trains `epochs` more, so 3 epochs and 3 more equal 6. With another number of rows "
        "it goes on at the next pass. An optimizer setting that you have changed takes effect. After a "
        "killed driver, the next fit starts at once on the same host, and within 20 s on another. Under a "
        "tuner, only the final fit has the name.",
        checks.text,
    )
    use_gpu: Option[bool] = option(
        "Whether a worker trains on its GPU, if it has one.\n\n"
        "`False` hides the GPUs from your own code on the workers too. Of several GPUs in one task, a "
        "worker takes the first. With `HOROVOD_SPARK_USE_LOCAL_RANK_GPU_INDEX=1` in the backend's `env`, it "
        "takes the one of its local rank, whatever Spark assigned.\n\n"
        "The driver tries a network on a few rows, on the CPU. If that fails for want of a GPU, the workers "
        "make the trial, and one more short launch after the fit finds the size of the outputs. Read a "
        "GPU's checkpoint with `torch.load(path, map_location='cpu')`.\n\n"
        "Batches are copied ahead of their step, except for NumPy arrays from a PyTorch loader of yours, "
        "under Lightning's transfer hooks, and in Keras for validation, with a `data_module` or "
        "`tensorflow_dataset_prefetch_buffer_size`, or where a share of `global_batch_size` may be empty "
        "or cut into pieces.",
        checks.flag,
        default=True,
    )
    mp_start_method: Option[str] = option(
        "The start method of `multiprocessing` on the workers.", checks.one_of("fork", "forkserver", "spawn")
    )
    verbose: Option[int] = option(
        "0 prints nothing. 1 prints staging, the workers, a line for each epoch and a summary. 2 adds "
        "paths, the engine, why staged rows were not reused, and lines for steps.",
        checks.whole(0, 2),
        default=1,
    )


class RecoveryParams(Declared):
    """Checkpoints, retries and timeouts."""

    checkpoint_every_n_steps: Option[int] = option(
        "Also takes a checkpoint after this many steps of an epoch, at the next whole update.\n\n"
        "A Lightning `training_step` that takes `dataloader_iter` is saved only after each epoch, and can "
        "have neither this nor `checkpoint_every_seconds`. After a resume inside an epoch, Lightning's "
        "hooks for the start of training and of that epoch run again.",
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
        "How often a fit starts again from its last checkpoint after losing a worker without notice.\n\n"
        "The count is for the whole fit. It covers SIGKILL, SIGHUP, a lost task, executor or connection, "
        "a frozen worker, a network fault under NCCL, and a read that has failed six times. It does not "
        "cover an exception, a crash or a stuck job. After three notices with no checkpoint between them, "
        "each further one spends a retry too. With `save_runs=False`, a retry starts from the beginning.",
        checks.whole(0),
        default=2,
    )
    min_num_proc: Option[int] = option(
        "The fewest workers to go on with. The fit then takes the slots that there are, up to `num_proc`, "
        "and grows when more are free.\n\n"
        "It grows once slots have stayed free for 10 s, if the training that is left would take twice as "
        "long as a start. After a growth that fails or does not last, it waits longer, up to 30 minutes. "
        "Growing spends no retry. `LocalBackend` and a backend of your own always start all their "
        "workers.\n\n"
        "Without a global batch, `batch_size` stays each worker's, so a step's rows, a scaled rate and "
        "the steps of an epoch follow the worker count. Schedules by step go on from their step, but "
        "those of `scheduler_fn` and Lightning's `OneCycleLR` are fitted to the steps that are left. The "
        "same holds for a run that is resumed with another `num_proc`.",
        checks.positive,
    )
    start_timeout: Option[float] = option(
        "Seconds to wait for slots and for the workers to meet. The backend's own if absent.\n\n"
        "Time behind another fit of this driver does not count. On a local master, busy slots are awaited "
        "without a limit unless you set one.",
        seconds,
    )
    stall_timeout: Option[float] = option(
        "Seconds without progress on any worker after which the fit is ended, with the stuck worker's "
        "stack. Just under the backend's `timeout` if absent.\n\n"
        "Progress is a batch drawn, a step finished or a checkpoint written. The first step may take "
        "`start_timeout` if that is more. Workers keep SIGUSR2 for their stacks. A backend that trains in "
        "the driver cannot apply it, and warns.",
        seconds,
    )
    grace_period: Option[float] = option(
        "Seconds that workers have to begin a checkpoint after SIGTERM, the decommissioning of an "
        "executor or Ctrl-C.\n\n"
        "They then have 300 s to write it. No checkpoint can be taken inside a validation, so one is "
        "taken before a validation that would last over a third of this time. A SIGTERM to a whole "
        "process group also kills a `DataLoader`'s processes, and the fit may then go on from an earlier "
        "checkpoint. A Spark Connect client is not told of decommissioning.\n\n"
        "SIGTERM to the driver also waits for the checkpoint. A signal handler of yours runs after it, "
        "and if that returns, the fit goes on. Python gives Ctrl-C only to the main thread, so a tuner's "
        "trial is cancelled without a checkpoint.",
        seconds,
        default=GRACE_SECONDS,
    )
