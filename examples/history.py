"""Predicts a user's next genre from their history, a column of uneven arrays, with an EmbeddingBag."""

import os
import sys

import torch
from pyspark.ml.functions import vector_to_array
from pyspark.sql import SparkSession
from torch import nn

from data_loaders import Ragged
from horovod_spark_ext.torch import TorchEstimator

ITEMS, GENRES = 200, 5


class NextGenre(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(ITEMS, 16), nn.Linear(16, GENRES)

    def forward(self, history: Ragged) -> torch.Tensor:
        return self.head(self.bag(history.values, history.offsets))


def main(spark: SparkSession) -> tuple[float, float]:
    # An item's genre is its number modulo GENRES. A user has up to 40 items, half of them picked by taste.
    users = spark.range(6000, numPartitions=2).selectExpr("id", f"pmod(hash(id), {GENRES}) as genre")
    item = f"pmod(hash(id, at, 1), {ITEMS})"
    picked = f"if(pmod(hash(id, at, 2), 2) = 0, {item} - {item} % {GENRES} + genre, {item})"
    history = f"transform(array_repeat(0, pmod(hash(id, 3), 41)), (_, at) -> {picked}) as history"
    df = users.selectExpr("id", "genre", history)
    train, test = df.where("id >= 1000"), df.where("id < 1000")

    model = TorchEstimator(
        model=NextGenre(),
        loss=nn.CrossEntropyLoss(),
        learning_rate=0.02,
        feature_cols=["history"],
        label_cols=["genre"],
        ragged_cols=["history"],
        truncate_to={"history": (30, "last")},
        batch_size=128,
        epochs=4,
        random_seed=0,
    ).fit(train)

    scored = model.transform(test).withColumn("scores", vector_to_array("genre__output"))
    [(ours, baseline)] = scored.selectExpr(
        "avg(int(array_position(scores, array_max(scores)) - 1 = genre))",
        f"avg(int(coalesce(try_element_at(history, -1), 0) % {GENRES} = genre))",
    ).collect()
    print(f"Accuracy is {ours:.3f}, against {baseline:.3f} for the genre of the user's latest item.")
    return ours, baseline


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
