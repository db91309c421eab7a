"""The same work from bare parts, with no checks, no shuffle across files and no checkpoints."""

import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import distributed, nn

from benchmarks.workloads import EPOCHS, LEARNING_RATE, VALIDATION, WORKERS, WORKLOADS, Workload


def stage(df: Any, path: str) -> None:
    """Spark's own writer, on the vectors as float32 arrays."""
    from pyspark.ml.functions import vector_to_array

    df.select(vector_to_array("features", "float32"), "label").write.parquet(path)


def train(spark: Any, name: str, rows: int, meeting_file: str) -> None:
    """A barrier stage, in which each task starts a process that runs DDP on tensors that it makes up."""

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            arguments = [name, str(rows), str(batch["id"][0]), meeting_file]
            subprocess.run([sys.executable, "-m", "benchmarks.floors", *arguments], check=True)
            yield batch

    spark.range(WORKERS, numPartitions=WORKERS).mapInArrow(task, "id long", barrier=True).collect()


def score(df: Any, network: nn.Module) -> Any:
    def task(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for batch in batches:
            values = batch["features"].field("values").flatten().to_numpy().reshape(len(batch), -1)
            with torch.no_grad():
                scores = network(torch.tensor(values, dtype=torch.float32))[:, 0].double().numpy()
            yield batch.append_column("label__output", pa.array(scores))

    return df.mapInArrow(task, type(df.schema)(list(df.schema)).add("label__output", "double"))


def _train_in_memory(workload: Workload, rank: int, meeting_file: str) -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=WORKERS)
    network = nn.parallel.DistributedDataParallel(workload.network())
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    x = torch.rand(workload.rows // WORKERS, workload.width)
    y, held_out = x[:, :1], int(len(x) * VALIDATION)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(workload.batch_size)[: workload.steps]:
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            nn.functional.mse_loss(network.module(x[:held_out]), y[:held_out])
    distributed.destroy_process_group()


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]
    _train_in_memory(
        Workload(int(sys.argv[2]), chosen.width, chosen.batch_size), int(sys.argv[3]), sys.argv[4]
    )
