"""Rows a second and memory while workers train on wide, once its rows are staged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from benchmarks.estimators import OURS, estimator
from benchmarks.slow_store import SlowStore
from benchmarks.trial import session
from benchmarks.workloads import VALIDATION, WORKERS, WORKLOADS
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import prepare_data
from horovod_spark_ext.runtime.placement import ALLOCATOR

EPOCHS = 10
WIDE = WORKLOADS["wide"]
ROWS = EPOCHS * WIDE.steps * WIDE.batch_size * WORKERS


def stage(data: str, folder: str) -> dict[str, Any]:
    store, df = Store.create(folder), session().read.parquet(f"{data}/wide")
    with prepare_data(WORKERS, store, df, ["label"], ["features"], VALIDATION) as index:
        for split, url in (
            ("train", store.get_train_data_path(index)),
            ("val", store.get_val_data_path(index)),
        ):
            shutil.copytree(url.removeprefix("file://"), f"{data}/wide-split/{split}")
    return {}


def throughput(
    data: str, framework: str, folder: str, is_slow: bool = False, **params: Any
) -> dict[str, Any]:
    """From the first epoch's start to the last one's checkpoint, validation included."""
    if is_slow:
        params["store"], data = SlowStore(folder), f"slow://{data}"
    model = _fit(
        f"{data}/wide-split", framework, folder, epochs=EPOCHS, train_steps_per_epoch=WIDE.steps, **params
    )
    parts = {name: model.getTimings()[name] for name in ("data", "compute", "checkpoints")}
    return {"rate": ROWS / sum(parts.values()), "loss": model.getEpochMetrics()[-1]["val_loss"], **parts}


def floor(data: str, framework: str, folder: str, tuned: bool = False) -> dict[str, Any]:
    """If `tuned`, with the scheduling policy and allocator settings that our workers have."""
    if tuned:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.environ.update(ALLOCATOR)
    command = [
        sys.executable,
        "-m",
        "benchmarks.in_memory",
        framework,
        "wide",
        str(EPOCHS),
        f"{folder}/meeting",
    ]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE) for rank in range(WORKERS)]
    seconds, loss = max([*map(float, each.communicate()[0].split()[-2:])] for each in ranks)
    return {"rate": ROWS / seconds, "loss": loss}


def memory(data: str, copies: int, epochs: int, folder: str) -> dict[str, Any]:
    """A Lightning worker's peak, after the first epoch and after the last. No copies means a few rows."""
    from benchmarks.lightning_module import LogsMemory

    for file in Path(data, "wide-split").glob("*/*.parquet"):
        (target := Path(folder, "rows", file.parent.name)).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            (target / f"{copy}-{file.name}").symlink_to(file)
        if not any(target.iterdir()):
            pq.write_table(pq.ParquetFile(file).read().slice(0, 600), target / file.name)
    model = _fit(f"{folder}/rows", "lightning", folder, epochs=epochs, callbacks=[LogsMemory()])
    peaks = [each["peak_mebibytes"] for each in model.getEpochMetrics()]
    return {"first peak": peaks[0], "last peak": peaks[-1]}


def _fit(rows: str, framework: str, folder: str, **params: Any) -> Any:
    # Cold, so that a worker's memory includes all of its framework.
    fitter = estimator(OURS, framework, WIDE, folder, backend=LocalBackend(WORKERS, keep_warm=0), **params)
    return fitter.fit_on_parquet(train_path=f"{rows}/train", val_path=f"{rows}/val")
