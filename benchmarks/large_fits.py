"""The trials of benchmarks.large_models. Sizes are in bytes, and times in seconds."""

import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.large_networks import BATCH_SIZE, FEATURES, STEPS, Network, adamw, own_loop
from benchmarks.workloads import ONE_THREAD, WORKERS, peak_mebibytes

_POLL_SECONDS = 0.02


class _Plan(NamedTuple):
    """A fit's steps. Those that run beside the first checkpoint count for the peak, and are not timed."""

    untimed: int  # The first allocates the optimizer's state, and in the second DDP lays out its buckets.
    checkpoint_step: int
    steps: int


_REPLICATED = _Plan(2, 8, STEPS)
# Its steps are several times as slow on a CPU, and their time has no limit.
_SHARDED = _Plan(1, 3, 5)


def plain(width: int, folder: str) -> dict[str, Any]:
    (notes := Path(folder, "notes")).mkdir()
    command = [sys.executable, "-m", "benchmarks.large_networks", str(width), notes, f"{folder}/meeting"]
    began = time.time()
    with watching(notes) as peaks:
        env = os.environ | ONE_THREAD
        ranks = [subprocess.Popen([*command, str(rank)], env=env) for rank in range(WORKERS)]
        if any([each.wait() for each in ranks]):  # noqa: C419  # Every rank is waited for.
            raise RuntimeError("A rank of plain DDP failed.")
    return _of_workers(notes, peaks, began, _REPLICATED)


def fit(loop: str, way: str, width: int, folder: str) -> dict[str, Any]:
    (notes := Path(folder, "notes")).mkdir()
    plan = _SHARDED if way == "sharded" else _REPLICATED
    x = np.random.default_rng(0).standard_normal((plan.steps * BATCH_SIZE * WORKERS, FEATURES), np.float32)
    pq.write_table(pa.table({"x": list(x), "y": x[:, 0] - x[:, 1]}), rows := f"{folder}/rows.parquet")
    arguments = (width, str(notes), way == "frozen")
    estimator = _estimator(loop, way, arguments, f"{folder}/store")
    estimator.setCheckpointEveryNSteps(2 if way == "frozen" else plan.checkpoint_step)
    with torch.device("meta"):
        weights = list(Network(*arguments).parameters())

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again, from the present size.
    before, began = psutil.Process().memory_info().rss, time.time()
    with watching(notes) as peaks:
        estimator.fit_on_parquet(train_path=rows)
    return _of_workers(notes, peaks, began, plan) | {
        "driver": peak_mebibytes() * 2**20 - before,
        "weights": sum(each.nbytes for each in weights),
        "trainable": sum(each.nbytes for each in weights if each.requires_grad),
        "checkpoints": _checkpoint_sizes(estimator.getStore()) if way == "frozen" else [],
    }


def _estimator(loop: str, way: str, arguments: tuple[Any, ...], store: str) -> Any:
    from horovod_spark_ext.common.backend import LocalBackend
    from horovod_spark_ext.common.store import Store

    if loop == "lightning":
        from benchmarks.large_lightning_module import Regression
        from horovod_spark_ext.lightning import LightningEstimator as Estimator

        build, params = partial(Regression, *arguments), {}
    else:
        from horovod_spark_ext.torch import TorchEstimator as Estimator

        build, params = partial(Network, *arguments), {"optimizer_fn": adamw, "loss": torch.nn.MSELoss()}
    if loop == "train_fn":
        params = {"train_fn": partial(own_loop, build)}
    else:
        params |= {"model": build()} if way == "model" else {"model_fn": build}
    params |= {"sharding": "full"} if way == "sharded" else {}
    params |= {"keep_checkpoints": STEPS} if way == "frozen" else {}
    return Estimator(
        **params,
        feature_cols=["x"],
        label_cols=["y"],
        batch_size=BATCH_SIZE,
        # A warm worker's size would leave out the libraries' pages that only its fork server has touched.
        backend=LocalBackend(WORKERS, env=ONE_THREAD, keep_warm=0),
        store=Store.create(store),
        run_id="run",
        verbose=0,
    )


@contextmanager
def watching(notes: Path) -> Iterator[dict[str, float]]:
    """Follow the peak of each process that takes notes until it ends, so that its result's memory counts."""
    peaks: dict[str, float] = {}
    has_ended = threading.Event()

    def poll() -> None:
        while not has_ended.wait(_POLL_SECONDS):
            for process in os.listdir(notes):
                with suppress(OSError, IndexError):  # It has ended.
                    peaks[process] = peak_mebibytes(process) * 2**20

    (thread := threading.Thread(target=poll)).start()
    try:
        yield peaks
    finally:
        has_ended.set()
        thread.join()


def _of_workers(notes: Path, peaks: dict[str, float], began: float, plan: _Plan) -> dict[str, float]:
    """Each figure of the worker for which it is worst."""
    workers = []
    for path in notes.iterdir():
        lines = list(map(json.loads, path.read_text().splitlines()))
        if len(starts := [each["step"] for each in lines if "step" in each]) < plan.steps:
            continue  # This is the driver, or a process that only tried the network.
        starts = starts[-plan.steps :]
        imports = next((each["imports"] for each in lines if "imports" in each), np.nan)
        seconds = [end - start for start, end in pairwise(starts[plan.untimed : plan.checkpoint_step])]
        peak, step = peaks[path.name], statistics.median(seconds)
        workers.append({"peak": peak, "above": peak - imports, "step": step, "start": starts[0] - began})
    if len(workers) != WORKERS:
        raise RuntimeError(f"{len(workers)} processes took {plan.steps} steps, and {WORKERS} should have.")
    return {name: max(each[name] for each in workers) for name in workers[0]}


def _checkpoint_sizes(store: Any) -> list[int]:
    """The bytes that each of the run's checkpoints wrote, in order. Frozen weights count for their writer."""
    recovery = Path(store.get_localized_path(store.get_run_path("run")), "recovery")
    sizes: Counter[str] = Counter()
    for file in filter(Path.is_file, recovery.rglob("*")):
        [attempt_and_number, *_] = re.findall(r"\d+-\d+", str(file.relative_to(recovery)))
        sizes[attempt_and_number] += file.stat().st_size
    return [size for _, size in sorted(sizes.items())]
