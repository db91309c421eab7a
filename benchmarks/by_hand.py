"""What a user would write without this project: Spark's writer, TorchDistributor and predict_batch_udf."""

from pathlib import Path
from typing import Any

from benchmarks.trial import error_of, run_out, session, timed
from benchmarks.workloads import EPOCHS, LEARNING_RATE, SAMPLE_ROWS, VALIDATION, WORKERS, WORKLOADS, Workload


def fit(data: str, name: str, folder: str) -> dict[str, Any]:
    import torch  # noqa: F401  Before the clock starts, as for the estimators.
    from pyspark.ml.functions import vector_to_array
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import functions

    spark, workload = session(), WORKLOADS[name]
    arrays = spark.read.parquet(f"{data}/{name}").withColumn(
        "features", vector_to_array("features", "float32")
    )
    split = arrays.withColumn("held_out", (functions.rand(0) < VALIDATION).cast("int"))
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
    staging, _ = timed(lambda: split.write.partitionBy("held_out").parquet(f"{folder}/staged"))
    training, _ = timed(distributor.run, train, workload, f"{folder}/staged")
    second, (_, loss, looping) = timed(distributor.run, train, workload, f"{folder}/staged")
    return {"first": staging + training, "second": second, "loss": loss, "second loop": looping}


def score_arrays(data: str, name: str, who: str, folder: str) -> dict[str, Any]:
    """The same network on a column of arrays, in new Python workers and then again."""
    import torch
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import FloatType

    from benchmarks.networks import Network
    from horovod_spark_ext.torch import TorchModel

    spark, width = session(), WORKLOADS[name].width
    network = Network(width).requires_grad_(False)

    def score(df: Any) -> Any:
        if who == "ours":
            return TorchModel(model=network, feature_columns=["features"], label_columns=["label"]).transform(
                df
            )
        predict = predict_batch_udf(
            lambda: lambda features: network(torch.from_numpy(features))[:, 0].numpy(),
            return_type=FloatType(),
            batch_size=1024,
            input_tensor_shapes=[[width]],
        )
        return df.withColumn("label__output", predict("features"))

    stored = spark.read.parquet(f"{data}/{name}-arrays")
    first, second = (timed(lambda: run_out(score(stored)))[0] for _ in range(2))
    return {"first": first, "second": second, "error": error_of(score(stored.limit(SAMPLE_ROWS)))}


def train(workload: Workload, staged: str) -> tuple[Any, float, float]:
    """The weights, the loss and the loop's seconds. Each rank reads a file at a time, and saves nothing."""
    import itertools
    import time

    import pyarrow.parquet as pq
    import torch
    from torch import distributed, nn

    from benchmarks.networks import Network

    def batches(held_out: int) -> Any:
        for path in sorted(Path(staged, f"held_out={held_out}").glob("*.parquet"))[rank::WORKERS]:
            table = pq.ParquetFile(path).read()
            x = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
            y = table["label"].to_numpy().astype("float32")
            for rows in torch.randperm(len(table)).split(workload.batch_size):
                yield torch.from_numpy(x[rows.numpy()]), torch.from_numpy(y[rows.numpy()])

    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank, network = distributed.get_rank(), Network(workload.width)
    shared = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE * WORKERS)
    stream = (batch for _ in itertools.count() for batch in batches(0))
    began = time.perf_counter()
    for _ in range(EPOCHS):
        for x, y in itertools.islice(stream, workload.steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(shared(x)[:, 0], y).backward()
            optimizer.step()
        with torch.no_grad():
            errors = torch.cat([network(x)[:, 0] - y for x, y in batches(1)])
    distributed.destroy_process_group()
    return network.state_dict(), float(errors.square().mean()), time.perf_counter() - began
