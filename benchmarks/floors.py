"""A fit and a transform from bare parts, with no checks, no reading and no checkpoints."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from benchmarks.trial import run_out, session, timed
from benchmarks.workloads import EPOCHS, WORKERS, WORKLOADS


def fit(data: str, name: str, folder: str) -> dict[str, Any]:
    """Spark's own writer, a barrier stage that trains on tensors in memory, and a bare `mapInArrow`."""
    from pyspark.ml.functions import vector_to_array

    spark = session()
    df = spark.read.parquet(f"{data}/{name}")
    staging, _ = timed(
        df.select(vector_to_array("features", "float32"), "label").write.parquet, f"{folder}/p"
    )
    train = ["-m", "benchmarks.in_memory", "torch", name, str(EPOCHS)]
    (first, _), (second, printed) = (
        timed(_in_barrier, spark, [*train, f"{folder}/meeting-{n}"]) for n in range(2)
    )
    scoring, _ = timed(run_out, _score(df, WORKLOADS[name].width))
    loss = statistics.fmean(float(each.split()[-1]) for each in printed)
    return {"first": staging + first, "second": second, "transform": scoring, "loss": loss}


def _in_barrier(spark: Any, arguments: list[str]) -> list[str]:
    """What Python prints in each task, with the rank as its last argument."""

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            printed = subprocess.check_output([sys.executable, *arguments, str(batch["id"][0])], text=True)
            yield pa.record_batch({"printed": [printed]})

    ranks = spark.range(WORKERS, numPartitions=WORKERS)
    return [row.printed for row in ranks.mapInArrow(task, "printed string", barrier=True).collect()]


def _score(df: Any, width: int) -> Any:
    import torch

    from benchmarks.networks import Network

    network = Network(width)

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            values = batch["features"].field("values").flatten().to_numpy().reshape(len(batch), -1)
            with torch.no_grad():
                scores = network(torch.tensor(values, dtype=torch.float32))[:, 0].double().numpy()
            yield batch.append_column("label__output", pa.array(scores))

    return df.mapInArrow(task, type(df.schema)(list(df.schema)).add("label__output", "double"))
