"""The program of flights.py with a Keras network, which `model_fn` sizes by the vocabularies.

python examples/flights_keras.py [share of the flights to use]
"""

import keras
from pyspark.sql import DataFrame

from horovod_spark_ext import Columns
from horovod_spark_ext.keras import KerasEstimator, KerasModel


def network(columns: Columns) -> keras.Model:
    codes, numbers = (keras.Input(each.shape, dtype=each.dtype) for each in columns.features.values())
    sizes = columns["categorical"].vocabulary_sizes or ()
    embedded = [keras.layers.Embedding(size, 8)(codes[:, at]) for at, size in enumerate(sizes)]
    hidden = keras.layers.concatenate([*embedded, numbers])
    for width in (128, 64):
        hidden = keras.layers.Dense(width, "relu")(hidden)
    return keras.Model([codes, numbers], keras.layers.Dense(1, "sigmoid")(hidden))


def fit(flights: DataFrame) -> KerasModel:
    return KerasEstimator(
        model_fn=network,
        task="classification",
        label_cols=["late"],
        categorical_cols=["carrier", "origin", "dest"],
        continuous_cols=["distance", "dep_delay"],
        validation=0.1,
        epochs=10,
        patience=2,
    ).fit(flights)


if __name__ == "__main__":
    from flights import run  # It reads the table, and scores with the model.

    run(fit)
