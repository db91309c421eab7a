"""What a user would write without this project: Spark's writer, TorchDistributor and predict_batch_udf."""

from pathlib import Path
from typing import Any

from benchmarks.trial import run_out, session, timed
from benchmarks.workloads import EPOCHS, LEARNING_RATE, VALIDATION, WORKERS, WORKLOADS, Workload


def fit(data: str, name: str, folder: str) -> dict[str, Any]:
    from pyspark.ml.functions import predict_batch_udf, vector_to_array
    from pyspark.ml.torch.distributor import TorchDistributor
    from pyspark.sql import functions, types

    spark, workload = session(), WORKLOADS[name]
    arrays = spark.read.parquet(f"{data}/{name}").withColumn(
        "features", vector_to_array("features", "float32")
    )
    split = arrays.withColumn("held_out", (functions.rand(0) < VALIDATION).cast("int"))
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=False, use_gpu=False)
    staging, _ = timed(lambda: split.write.partitionBy("held_out").parquet(f"{folder}/staged"))
    training, _ = timed(distributor.run, train, workload, f"{folder}/staged")
    second, (weights, loss) = timed(distributor.run, train, workload, f"{folder}/staged")

    def load() -> Any:
        import torch

        from benchmarks.networks import Network

        network = Network(workload.width).requires_grad_(False)
        network.load_state_dict(weights)
        return lambda features: network(torch.from_numpy(features))[:, 0].numpy()

    predict = predict_batch_udf(
        load, return_type=types.FloatType(), batch_size=1024, input_tensor_shapes=[[workload.width]]
    )
    stored = as_arrays(spark, data, name, folder)
    scoring, _ = timed(run_out, stored.withColumn("label__output", predict("features")))
    return {"first": staging + training, "second": second, "loss": loss, "transform of arrays": scoring}


def score_arrays(data: str, name: str, folder: str) -> dict[str, Any]:
    """This project's `transform` on the frame that `predict_batch_udf` gets."""
    from benchmarks.networks import Network
    from horovod_spark_ext.torch import TorchModel

    stored = as_arrays(session(), data, name, folder)
    network = Network(WORKLOADS[name].width)
    model = TorchModel(model=network, feature_columns=["features"], label_columns=["label"])
    return {"transform of arrays": timed(lambda: run_out(model.transform(stored)))[0]}


def as_arrays(spark: Any, data: str, name: str, folder: str) -> Any:
    from pyspark.ml.functions import vector_to_array

    if not Path(path := f"{data}/{name}-arrays").exists():
        df = spark.read.parquet(f"{data}/{name}")
        df.withColumn("features", vector_to_array("features", "float32")).write.parquet(path)
    run_out(spark.read.parquet(path))  # So that the JVM has compiled this scan for both.
    return spark.read.parquet(path)


def train(workload: Workload, staged: str) -> tuple[Any, float]:
    """Each rank loops over its files, a file at a time. There are no checkpoints."""
    import itertools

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
    for _ in range(EPOCHS):
        for x, y in itertools.islice(stream, workload.steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(shared(x)[:, 0], y).backward()
            optimizer.step()
        with torch.no_grad():
            errors = torch.cat([network(x)[:, 0] - y for x, y in batches(1)])
    distributed.destroy_process_group()
    return network.state_dict(), float(errors.square().mean())
