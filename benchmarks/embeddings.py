"""A sharded table's memory and step time on four workers, beside TorchRec's, as a Markdown table."""

import argparse
import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks import trial
from benchmarks.embedding_networks import BATCH_SIZE, WIDTH, WORKERS, WORKLOADS, Network, adagrad, make_rows
from benchmarks.large_fits import watching
from benchmarks.large_models import MB, Figure
from benchmarks.workloads import ONE_THREAD
from horovod_spark_ext.runtime.placement import ALLOCATOR

TORCHREC = trial.ROOT / ".venv-torchrec" / "bin" / "python"
_ROW_BYTES = 4 * WIDTH
_SMALLER = 16


def fit(workload: str, table_rows: int, folder: str) -> dict[str, Any]:
    """A whole fit, which writes a checkpoint and the trained model."""
    from horovod_spark_ext.common.backend import LocalBackend
    from horovod_spark_ext.common.store import Store
    from horovod_spark_ext.torch import TorchEstimator

    (notes := Path(folder, "notes")).mkdir()
    ids, labels = make_rows(workload, table_rows)
    column = pa.FixedSizeListArray.from_arrays(ids.ravel(), ids.shape[1])
    pq.write_table(pa.table({"ids": column, "y": labels}), rows := f"{folder}/rows.parquet", 4 * BATCH_SIZE)
    estimator = TorchEstimator(
        model_fn=partial(Network, workload, table_rows, str(notes)),
        optimizer_fn=adagrad,
        loss=torch.nn.MSELoss(),
        feature_cols=["ids"],
        label_cols=["y"],
        batch_size=BATCH_SIZE,
        # A warm worker's size would leave out the libraries' pages that only its fork server has touched.
        backend=LocalBackend(WORKERS, env=ONE_THREAD, keep_warm=0),
        store=Store.create(f"{folder}/store"),
        verbose=0,
    )
    began = time.perf_counter()
    with watching(notes) as peaks:
        estimator.fit_on_parquet(train_path=rows)
    return _of_workers(notes, peaks) | {"fit": time.perf_counter() - began}


def torchrec(workload: str, table_rows: int, interpreter: str, folder: str) -> dict[str, Any]:
    (notes := Path(folder, "notes")).mkdir()
    command = [interpreter, "-m", "benchmarks.embedding_torchrec", workload, str(table_rows), notes]
    env = os.environ | ONE_THREAD | ALLOCATOR  # Our workers have these too.
    with watching(notes) as peaks:
        ranks = [
            subprocess.Popen([*command, f"{folder}/meeting", str(rank)], env=env) for rank in range(WORKERS)
        ]
        if any([each.wait() for each in ranks]):  # noqa: C419  # Every rank is waited for.
            raise RuntimeError("A rank of TorchRec failed.")
    return _of_workers(notes, peaks)


def _of_workers(notes: Path, peaks: dict[str, float]) -> dict[str, float]:
    workers = []
    for path in notes.iterdir():
        values = {
            name: each for line in path.read_text().splitlines() for name, each in json.loads(line).items()
        }
        workers.append(values | {"above": peaks[path.name] - values["imports"]})
    if len(workers) != WORKERS:
        raise RuntimeError(f"{len(workers)} processes built the network, and {WORKERS} should have.")
    worst = {name: max(each[name] for each in workers) for name in ("above", "step")}
    return worst | {"cpu": float(np.mean([each["cpu"] for each in workers]))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--gigabytes", type=float, default=4, help="of the table. The limits are for 4")
    parser.add_argument("--torchrec", default=str(TORCHREC), help="a Python that has TorchRec")
    options = parser.parse_args()
    full = int(options.gigabytes * 1e9 / _ROW_BYTES)
    # Only the first workload is also run at the full size, since that fit writes five times the table.
    cases = [(each, full // _SMALLER) for each in options.workloads] + [(options.workloads[0], full)]
    print("| Case | Figure | Measured | Limit | Met |\n|---|---|---|---|---|", flush=True)
    first_step = None
    for workload, rows in cases:
        ours = trial.run("embeddings.fit", workload=workload, table_rows=rows)
        theirs = trial.run(
            "embeddings.torchrec", workload=workload, table_rows=rows, interpreter=options.torchrec
        )
        first_step = first_step or ours["step"]
        figures = [
            Figure("Step, ms. The limit is TorchRec's", 1000 * ours["step"], 1000 * theirs["step"]),
            Figure(
                "A worker's CPU time in a step, ms",
                1000 * ours["cpu"],
                note=f" (TorchRec: {1000 * theirs['cpu']:.2f})",
            ),
        ]
        if rows == full:
            held = 2 * rows * _ROW_BYTES  # Adagrad's state is as large as the table.
            own, other = (each["above"] / held for each in (ours, theirs))
            share = f" ({own:.2f} of the table and its state. TorchRec: {other:.2f})"
            figures += [
                Figure(f"Step, in steps with 1/{_SMALLER} of the table", ours["step"] / first_step, 1.25),
                Figure("Worker's peak above imports, MB", ours["above"] / MB, 0.35 * held / MB, share),
                Figure("The whole fit, s", ours["fit"]),
            ]
        for figure in figures:
            print(figure.row(f"{workload}, {rows * _ROW_BYTES / 1e9:.3g} GB"), flush=True)


if __name__ == "__main__":
    main()
