"""Pre-train a Keras model with two heads, save it, and train a new head on its frozen body.

Run it with `python examples/keras_transfer_learning.py`. The data is made up.
"""

import tempfile

import keras
import numpy as np
import pandas as pd
from keras import layers
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.keras import KerasEstimator, KerasModel

WIDTH, SHOPS, WEEKDAYS, SEGMENTS = 846, 20, 7, 3
FEATURES = ["shop", "weekday", "readings"]


def visits(spark, rows):
    """Two ids and 846 readings a row. Three hidden factors drive the readings, the segment and the spend."""
    random = np.random.default_rng(0)
    factors = random.normal(size=(rows, SEGMENTS))
    readings = factors @ random.normal(size=(SEGMENTS, WIDTH)) / 4 + random.normal(size=(rows, WIDTH)) / 20
    names = [f"reading_{index}" for index in range(WIDTH)]
    table = pd.DataFrame(readings, columns=names).assign(
        visit=np.arange(rows),
        shop=random.integers(SHOPS, size=rows),
        weekday=random.integers(WEEKDAYS, size=rows),
        segment=factors.argmax(axis=1),
        spend=factors @ [1.0, -2.0, 0.5],
    )
    assembled = VectorAssembler(inputCols=names, outputCol="readings").transform(spark.createDataFrame(table))
    # Cutting the lineage spares every later query the planning of 846 columns.
    return assembled.select("visit", *FEATURES, "segment", "spend").localCheckpoint()


def two_headed_network():
    shop, weekday = (keras.Input((), dtype="int64", name=name) for name in ("shop", "weekday"))
    readings = keras.Input((WIDTH,), name="readings")
    embedded = [layers.Embedding(SHOPS, 4)(shop), layers.Embedding(WEEKDAYS, 2)(weekday)]
    code = layers.Dense(16, name="code")(layers.Concatenate()([*embedded, readings]))
    reconstruction = layers.Dense(WIDTH, name="reconstruction")(code)
    segment = layers.Dense(SEGMENTS, "softmax", name="segment")(code)
    return keras.Model([shop, weekday, readings], [reconstruction, segment])


def with_regression_head(pretrained):
    pretrained.trainable = False
    return keras.Model(pretrained.inputs, layers.Dense(1, name="spend")(pretrained.get_layer("code").output))


def main(spark, folder, rows=2000, workers=2, partitions=(1, 200)):
    """Returns the two fitted models and the held-out rows. Each fit's frame has one of `partitions`."""
    keras.utils.set_random_seed(0)
    train, test = visits(spark, rows).randomSplit([0.8, 0.2], seed=0)
    shared = {
        "store": Store.create(f"{folder}/store"),
        "num_proc": workers,
        "feature_cols": FEATURES,
        "batch_size": 16,
        "epochs": 8,
        "random_seed": 0,
    }

    KerasEstimator(
        model=two_headed_network(),
        label_cols=["readings", "segment"],
        optimizer=keras.optimizers.Adam(0.002),
        loss={"reconstruction": "mse", "segment": "sparse_categorical_crossentropy"},
        metrics={"segment": ["accuracy"]},
        validation=0.1,
        **shared,
    ).fit(train.repartition(partitions[0])).save(f"{folder}/pretrained")

    pretrained = KerasModel.load(f"{folder}/pretrained")
    regressor = KerasEstimator(
        model=with_regression_head(pretrained.getModel()),
        label_cols=["spend"],
        optimizer=keras.optimizers.Adam(0.01),
        loss="mse",
        **shared,
    ).fit(train.repartition(partitions[1]))

    scored = regressor.transform(test).select("spend", "spend__output").toPandas()
    error = ((scored["spend"] - scored["spend__output"]) ** 2).mean()
    print(f"Held-out mean squared error: {error:.3f}. Predicting the mean gives {scored['spend'].var():.3f}.")
    return pretrained, regressor, test


if __name__ == "__main__":
    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.bindAddress", "127.0.0.1")
        .config("spark.driver.host", "127.0.0.1")
        .config("spark.ui.enabled", "false")
        .getOrCreate()
    )
    with session, tempfile.TemporaryDirectory() as temporary:
        main(session, temporary)
