"""Trains a small convolutional network on few handwritten digits, with random shifts and mixup.

The images are from the UCI Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak. The
held-out ones are moved by a pixel, as a scanner might, which only the augmented fit has been prepared for.
"""

import os
import sys

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from sklearn.datasets import load_digits
from torch import nn

from horovod_spark_ext.torch import TorchEstimator

Batch = dict[str, np.ndarray]


def to_image(batch: Batch) -> Batch:
    """Runs on every row: in training, in validation and when the model scores."""
    return {"image": batch["pixels"].reshape(-1, 1, 8, 8) / 16, "digit": batch["digit"]}


def random_crops(images: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    padded = np.pad(images, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (8, 8), axis=(2, 3))
    top, left = rng.integers(3, size=(2, len(images)))
    return windows[np.arange(len(images)), :, top, left]


def augment(batch: Batch, rng: np.random.Generator) -> Batch:
    """Runs on training batches only. Mixup blends each image, and its label, with another's."""
    images, labels = random_crops(batch["image"], rng), np.eye(10, dtype="float32")[batch["digit"]]
    share, other = float(rng.beta(0.2, 0.2)), rng.permutation(len(images))
    return {
        "image": share * images + (1 - share) * images[other],
        "digit": share * labels + (1 - share) * labels[other],
    }


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def frame_of(spark: SparkSession, images: np.ndarray, digits: np.ndarray) -> DataFrame:
    rows = zip(images.reshape(-1, 64).tolist(), digits.tolist(), strict=True)
    return spark.createDataFrame(list(rows), "pixels array<float>, digit long")


def main(spark: SparkSession) -> tuple[float, float]:
    images, digits = load_digits(return_X_y=True)
    moved = random_crops(images[1000:].reshape(-1, 1, 8, 8), np.random.default_rng(0))
    train, held_out = frame_of(spark, images[:1000], digits[:1000]), frame_of(spark, moved, digits[1000:])

    estimator = TorchEstimator(
        model_fn=network,
        loss=nn.CrossEntropyLoss(),
        learning_rate=0.003,
        metrics=["accuracy"],
        source_cols=["pixels", "digit"],
        batch_transformation_fn=to_image,
        feature_cols=["image"],
        label_cols=["digit"],
        validation=held_out,
        epochs=20,
        random_seed=0,
        verbose=0,
    )
    models = estimator.fit(train), estimator.fit(train, {estimator.augment_fn: augment})
    plain, augmented = (model.getEpochMetrics()[-1]["val_accuracy"] for model in models)
    print(f"Accuracy on moved digits: {plain:.3f} without augmentation, and {augmented:.3f} with it")
    models[1].transform(held_out.drop("digit")).show(3)
    return plain, augmented


if __name__ == "__main__":
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[2]").config("spark.ui.showConsoleProgress", "false")
    main(builder.config("spark.ui.enabled", "false").getOrCreate())
