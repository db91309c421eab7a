"""Learns to rank each query's results with a listwise loss, over lists of any length from collect_list."""

import os
import sys

import torch
from pyspark.sql import SparkSession, functions
from torch import nn

from horovod_spark_ext.torch import TorchEstimator


class Ranker(nn.Module):
    """Scores each result by its own features, and by how they differ from the mean of its list."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, results: torch.Tensor, results_mask: torch.Tensor) -> torch.Tensor:
        mean = results.sum(1, keepdim=True) / results_mask.sum(1)[:, None, None]
        return self.layers(torch.cat([results, results - mean], -1)).squeeze(-1)


def listwise_loss(scores: torch.Tensor, clicked: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """The cross-entropy of the clicked result among those of its list."""
    return -(clicked * scores.masked_fill(~mask, -1e9).log_softmax(1)).sum(1).mean()


def main(spark: SparkSession) -> tuple[float, float]:
    # Each query shows 3 to 20 results. Its user clicks one that matches well and has a middling price.
    shown = spark.range(4000, numPartitions=2).selectExpr(
        "id", "explode(sequence(1, 3 + pmod(hash(id), 18)))"
    )
    shown = shown.selectExpr("id", "randn(1) as match", "randn(2) as price", "randn(3) / 3 as whim")
    shown = shown.selectExpr(
        "id",
        "array(match, price) as features",
        "int(rank() over (partition by id order by match - price * price + whim desc) = 1) as clicked",
    )
    # One list of structs keeps each result beside its label, whatever order Spark collects them in.
    lists = shown.groupBy("id").agg(
        functions.collect_list(functions.struct("features", "clicked")).alias("all")
    )
    df = lists.selectExpr("id", "all.features as results", "all.clicked as clicked")

    model = TorchEstimator(
        model=Ranker(),
        loss=listwise_loss,
        learning_rate=0.01,
        feature_cols=["results"],
        label_cols=["clicked"],
        pad_to={"results": "longest", "clicked": "longest"},
        batch_size=64,
        epochs=5,
        random_seed=0,
    ).fit(df.where("id >= 800"))

    # The output has one score for each result, so it zips with the lists that it came from.
    scored = model.transform(df.where("id < 800"))
    scored = scored.selectExpr("id", "inline(arrays_zip(results, clicked, clicked__output))")
    ranks = scored.selectExpr(
        "clicked",
        "rank() over (partition by id order by clicked__output desc) as ours",
        "rank() over (partition by id order by results[0] desc) as by_match",
    )
    [(ours, baseline)] = ranks.where("clicked = 1").selectExpr("avg(1 / ours)", "avg(1 / by_match)").collect()
    print(f"The mean reciprocal rank is {ours:.3f}, against {baseline:.3f} for sorting by the match alone.")
    return ours, baseline


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    builder = builder.config("spark.sql.shuffle.partitions", "2")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
