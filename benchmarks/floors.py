"""A fit and a transform from bare parts, with no checks, no reading and no checkpoints."""

import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.trial import run_out, session, timed
from benchmarks.workloads import EPOCHS, WORKERS, WORKLOADS


def fit(data: str, name: str, folder: str, framework: str = "torch") -> dict[str, Any]:
    """Spark's own writer, a barrier stage that trains on tensors in memory, and a bare `mapInArrow`."""
    from pyspark.ml.functions import vector_to_array

    spark = session()
    df = spark.read.parquet(f"{data}/{name}")
    staging, _ = timed(
        df.select(vector_to_array("features", "float32"), "label").write.parquet, f"{folder}/p"
    )
    first, second = (timed(_train, spark, name, framework, f"{folder}/meeting-{n}")[0] for n in range(2))
    result = {"first": staging + first, "second": second}
    if framework == "torch":
        result["transform"], _ = timed(lambda: run_out(_score(df, WORKLOADS[name].width)))
    return result


def _train(spark: Any, name: str, framework: str, meeting_file: str) -> None:
    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            arguments = [framework, name, str(EPOCHS), str(batch["id"][0]), meeting_file]
            subprocess.run([sys.executable, "-m", "benchmarks.in_memory", *arguments], check=True)
            yield batch

    spark.range(WORKERS, numPartitions=WORKERS).mapInArrow(task, "id long", barrier=True).collect()


def _score(df: Any, width: int) -> Any:
    import torch

    from benchmarks.networks import Network

    network = Network(width)

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        import pyarrow as pa

        for batch in batches:
            values = batch["features"].field("values").flatten().to_numpy().reshape(len(batch), -1)
            with torch.no_grad():
                scores = network(torch.tensor(values, dtype=torch.float32))[:, 0].double().numpy()
            yield batch.append_column("label__output", pa.array(scores))

    return df.mapInArrow(task, type(df.schema)(list(df.schema)).add("label__output", "double"))
