"""Trains a conditional GAN with a loop of its own, on two Spark workers.

The generator learns to turn an angle and some noise into a point near that angle on a ring.
"""

import os
import sys

import torch
from pyspark.ml.functions import vector_to_array
from pyspark.sql import SparkSession
from torch import nn
from torch.nn.functional import softplus

from horovod_spark_ext.torch import TorchEstimator, TrainContext


class Layers(nn.Module):
    """Takes two columns side by side."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        hidden = [nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2)]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, outputs))

    def forward(self, angle: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return self.layers(torch.cat([angle[:, None], values], dim=1))


def train(ctx: TrainContext) -> nn.Module:
    noise, point = ctx.columns["noise"].size, ctx.columns["point"].size
    generator, critic = ctx.prepare(Layers(1 + noise, point)), ctx.prepare(Layers(1 + point, 1))
    generating = torch.optim.Adam(generator.parameters(), 0.002, betas=(0.5, 0.99))
    judging = torch.optim.Adam(critic.parameters(), 0.002, betas=(0.5, 0.99))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(generating, ctx.total_steps)
    ctx.track(generator=generator, critic=critic, generating=generating, judging=judging, schedule=schedule)

    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            angle = batch["angle"]
            fake = generator(angle, batch["noise"])

            judging.zero_grad()
            errors = softplus(-critic(angle, batch["point"])) + softplus(critic(angle, fake.detach()))
            errors.mean().backward()
            judging.step()

            generating.zero_grad()
            loss = softplus(-critic(angle, fake)).mean()
            loss.backward()
            generating.step()
            schedule.step()
            ctx.log(loss=loss, critic_loss=errors.mean())

        for batch in ctx.val_batches():
            fake = generator(batch["angle"], batch["noise"])
            ctx.log(val_distance=(fake - batch["point"]).norm(dim=1).mean())
    return generator


def main(spark: SparkSession) -> float:
    rows = spark.range(8000, numPartitions=2).selectExpr(
        "rand(1) * 6 - 3 as angle", "array(randn(2), randn(3)) as noise", "1 + randn(4) / 20 as radius"
    )
    df = rows.selectExpr("angle", "noise", "array(radius * cos(angle), radius * sin(angle)) as point")

    estimator = TorchEstimator(
        train_fn=train,
        feature_cols=["angle", "noise"],
        label_cols=["point"],
        batch_size=64,
        epochs=10,
        validation=0.1,
        random_seed=0,
    )
    model = estimator.fit(df)

    made = model.transform(df).withColumn("made", vector_to_array("point__output"))
    [(distance,)] = made.selectExpr("avg(hypot(made[0] - cos(angle), made[1] - sin(angle)))").collect()
    print(f"A generated point is on average {distance:.3f} from its place on the ring.")
    return float(distance)


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
