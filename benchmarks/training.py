"""Rows a second and memory while workers train on wide, once its rows are staged."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil

from benchmarks import in_memory
from benchmarks.estimators import OURS, estimator
from benchmarks.slow_store import SlowStore
from benchmarks.trial import session
from benchmarks.workloads import VALIDATION, WORKERS, WORKLOADS, status_mebibytes
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import prepare_data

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
    data: str, framework: str, folder: str, is_slow: bool = False, budget: float | None = None
) -> dict[str, Any]:
    """From the first epoch's start to the last one's checkpoint, validation included.

    `budget` is the part of the decoded rows for which the disk cache has room.
    """
    params: dict[str, Any] = {}
    if budget is not None:
        decoded = WIDE.rows * WIDE.width * 4
        params["disk_cache_share"] = budget * decoded / shutil.disk_usage(tempfile.gettempdir()).free
    if is_slow:
        params["store"], data = SlowStore(folder), f"slow://{data}"
    model = _fit(
        f"{data}/wide-split", framework, folder, epochs=EPOCHS, train_steps_per_epoch=WIDE.steps, **params
    )
    parts = {name: model.getTimings()[name] for name in ("data", "compute", "checkpoints")}
    return {"rate": ROWS / sum(parts.values()), "loss": model.getEpochMetrics()[-1]["val_loss"], **parts}


def floor(data: str, framework: str, folder: str) -> dict[str, Any]:
    """Our backend starts it, so it has our workers' scheduling policy and allocator settings."""
    arguments = (framework, "wide", EPOCHS, f"{folder}/meeting")
    seconds, loss = max(LocalBackend(WORKERS).run(in_memory.train, arguments))
    return {"rate": ROWS / seconds, "loss": loss}


def memory(data: str, framework: str, folder: str) -> dict[str, Any]:
    """A worker's own memory at its peak, in MiB: in two epochs, in twenty, and at ten times the rows."""
    # The last case goes a fifth into its second pass, which is the first that reads decoded rows.
    cases = {"2 epochs": (1, 2, 1), "20 epochs": (1, 20, 1), "ten times the rows": (10, 2, 6)}
    peaks = {}
    with ThreadPoolExecutor(1) as thread:
        for case, (copies, epochs, length) in cases.items():
            rows = _linked(Path(data, "wide-split"), Path(folder, f"rows-{len(peaks)}"), copies)
            params = {"epochs": epochs, "train_steps_per_epoch": length * WIDE.steps}
            fit, peaks[case] = thread.submit(_fit, rows, framework, folder, **params), 0.0
            while not wait([fit], 0.1).done:
                peaks[case] = max(peaks[case], *map(_own_mebibytes, psutil.Process().children(True)), 0.0)
            fit.result()
    return peaks


def _linked(source: Path, target: Path, copies: int) -> str:
    """The files under new names, so that a fit finds nothing that an earlier one has decoded."""
    for file in source.glob("*/*.parquet"):
        (split := target / file.parent.name).mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            (split / f"{copy}-{file.name}").symlink_to(file)
    return str(target)


def _own_mebibytes(process: psutil.Process) -> float:
    """Without mapped files' pages, which the kernel takes back when it needs them."""
    try:
        return status_mebibytes(process.pid, "RssAnon")
    except (OSError, IndexError):  # It has ended.
        return 0.0


def _fit(rows: str, framework: str, folder: str, **params: Any) -> Any:
    fitter = estimator(OURS, framework, WIDE, folder, backend=LocalBackend(WORKERS), **params)
    return fitter.fit_on_parquet(train_path=f"{rows}/train", val_path=f"{rows}/val")
