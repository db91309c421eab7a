"""Rows a second on one GPU, against tensors that are already on it: python -m benchmarks.gpu

It needs torch and Lightning, and no Java. `--device cpu` only tries the program.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

from benchmarks import records
from benchmarks.estimators import OURS, estimator
from benchmarks.networks import Network
from benchmarks.workloads import LEARNING_RATE, SAMPLE_ROWS, WORKLOADS, Workload
from horovod_spark_ext.common.backend import LocalBackend


def on_device(workload: Workload, x: Any, y: Any, epochs: int, device: str) -> dict[str, float]:
    network = Network(workload.width).to(device)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    x, y = torch.from_numpy(x).to(device), torch.from_numpy(y).to(device)[:, None]
    steps, began = len(x) // workload.batch_size, time.perf_counter()
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=device).split(workload.batch_size)[:steps]:
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x[rows]), y[rows]).backward()
            optimizer.step()
    loss = _loss(network, x, y)  # This also waits for the device.
    rate = epochs * steps * workload.batch_size / (time.perf_counter() - began)
    return {"rate": rate, "waiting": 0.0, "loss": loss}


def from_parquet(
    workload: Workload, path: Path, framework: str, epochs: int, device: str
) -> dict[str, float]:
    steps = pq.read_metadata(path).num_rows // workload.batch_size
    params = {
        "epochs": epochs,
        "validation": None,
        "train_steps_per_epoch": steps,
        "use_gpu": device != "cpu",
    }
    fitter = estimator(OURS, framework, workload, f"{path}-store", backend=LocalBackend(1), **params)
    model = fitter.fit_on_parquet(train_path=str(path))
    timings = model.getTimings()
    seconds = timings["data"] + timings["compute"] + timings["checkpoints"]
    rate = epochs * steps * workload.batch_size / seconds
    rows = next(pq.ParquetFile(path).iter_batches(SAMPLE_ROWS))
    x, y = torch.tensor(rows["features"].to_pylist()), torch.tensor(rows["label"].to_pylist())[:, None]
    return {"rate": rate, "waiting": timings["data"] / seconds, "loss": _loss(model.getModel(), x, y)}


@torch.no_grad()
def _loss(network: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    return float(nn.functional.mse_loss(network(x[:SAMPLE_ROWS]), y[:SAMPLE_ROWS]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args()
    epochs, device = options.epochs, options.device
    if device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "torch sees no GPU. Give make a Python with a CUDA build as GPU_PYTHON.\n")
    about = records.surroundings()
    about["hardware"] += f", {torch.cuda.get_device_name() if device == 'cuda' else 'no GPU'}"
    print(f"Commit {about['commit']}, on {about['hardware']}.\n")
    print("| Fed from | Rows a second | Waiting for data | Final loss on 100 rows |\n|---|---|---|---|")
    for name in ("wide", "clicks"):
        workload = WORKLOADS[name]
        x = np.random.default_rng(0).standard_normal((workload.rows, workload.width), np.float32)
        y = x[:, 0] - x[:, 1]
        with tempfile.TemporaryDirectory() as folder:
            features = pa.FixedSizeListArray.from_arrays(x.ravel(), workload.width)
            path = Path(folder, "rows.parquet")
            pq.write_table(pa.table({"features": features, "label": y}), path, (4 << 20) // x[0].nbytes)
            results = {"the device": on_device(workload, x, y, epochs, device)} | {
                f"Parquet, {each}": from_parquet(workload, path, each, epochs, device)
                for each in ("torch", "lightning")
            }
        for way, each in results.items():
            records.append(records.OUTPUT / "gpu.jsonl", {"trial": f"gpu/{name}/{way}", **about, **each})
            print(f"| {name}, {way} | {each['rate']:,.0f} | {each['waiting']:.0%} | {each['loss']:.2g} |")


if __name__ == "__main__":
    main()
