"""The flights examples, beside the same networks on scikit-learn's features in their frameworks' own loops.

FLIGHTS_SHARE=1 runs them on the whole table.
"""

import copy
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.sql import functions
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder, StandardScaler

from horovod_spark_ext import Columns, ColumnSpec
from horovod_spark_ext.torch import tabular_network
from tests.manual import script

SHARE = float(os.environ.get("FLIGHTS_SHARE", "0.05"))
CATEGORICAL, CONTINUOUS = ["carrier", "origin", "dest"], ["distance", "dep_delay"]

pytestmark = [pytest.mark.release, pytest.mark.timeout(240 + 3600 * SHARE)]


@pytest.fixture(scope="module", params=["torch", "keras"])
def example(request, spark, tmp_path_factory):
    folder, program = str(tmp_path_factory.mktemp("flights")), script("examples/flights.py")
    twin = script("examples/flights_keras.py") if request.param == "keras" else None
    model = program["main"](spark, folder, SHARE, (twin or program)["fit"])
    flights, new = program["read_flights"](spark, folder, SHARE)
    return SimpleNamespace(model=model, saved=f"{folder}/model", flights=flights, new=new, twin=twin)


def prepared(flights, new):
    """Return the vocabulary sizes, and (codes, numbers, labels) of training, validation and new rows."""
    train, val = train_test_split(flights, test_size=0.1, random_state=0)
    encoder = OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1).fit(train[CATEGORICAL])
    scaler = make_pipeline(StandardScaler(), SimpleImputer()).fit(train[CONTINUOUS])
    return tuple(len(each) + 1 for each in encoder.categories_), [
        (
            encoder.transform(rows[CATEGORICAL]).astype("int64") + 1,
            scaler.transform(rows[CONTINUOUS]).astype("float32"),
            rows["late"].to_numpy("int64"),
        )
        for rows in (train, val, new)
    ]


def columns_for(sizes, integers, floats):
    specs = [
        ColumnSpec(name="categorical", dtype=integers, shape=(3,), vocabulary_sizes=sizes),
        ColumnSpec(name="continuous", dtype=floats, shape=(2,)),
        ColumnSpec(name="late", dtype=integers, shape=(), classes=(0, 1)),
    ]
    return Columns({each.name: each for each in specs}, ["categorical", "continuous"], ["late"])


def scores_by_torch(sizes, *splits):
    train, val, new = ([torch.tensor(each) for each in split] for split in splits)
    network, loss = (
        tabular_network(columns_for(sizes, torch.int64, torch.float32)),
        torch.nn.CrossEntropyLoss(),
    )
    optimizer, epochs = torch.optim.Adam(network.parameters()), []
    while len(epochs) < 10 and (not epochs or min(epochs)[1] > len(epochs) - 3):
        for rows in torch.randperm(len(train[2])).split(32):
            optimizer.zero_grad()
            loss(network(train[0][rows], train[1][rows]), train[2][rows]).backward()
            optimizer.step()
        epochs.append((loss(network(*val[:2]), val[2]).item(), len(epochs), copy.deepcopy(network)))
    return min(epochs)[2](*new[:2]).softmax(1)[:, 1].detach().numpy()


def scores_by_keras(model_fn, sizes, train, val, new):
    import keras

    network = model_fn(columns_for(sizes, "int64", "float32"))
    network.compile("adam", "binary_crossentropy")
    stop = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    network.fit(
        train[:2], train[2], validation_data=(val[:2], val[2]), epochs=10, callbacks=[stop], verbose=0
    )
    return network.predict(new[:2], batch_size=4096, verbose=0)[:, 0]


def test_it_reaches_the_auc_of_features_that_scikit_learn_prepared(example):
    names = [*CATEGORICAL, *CONTINUOUS, "late"]
    sizes, splits = prepared(*(each.select(names).toPandas() for each in (example.flights, example.new)))
    if example.twin:
        scores = scores_by_keras(example.twin["network"], sizes, *splits)
    else:
        scores = scores_by_torch(sizes, *splits)
    expected = roc_auc_score(splits[2][2], scores)
    auc = BinaryClassificationEvaluator(labelCol="late").evaluate(example.model.transform(example.new))
    print(f"AUC {auc:.4f}, and {expected:.4f} on scikit-learn's features")
    assert expected > 0.8 and auc == pytest.approx(expected, abs=0.01)


def test_a_loaded_model_scores_unseen_categories_and_nulls(example, spark):
    rows = [
        ("a new airline", "JFK", "nowhere", 1000.0, -5.0),
        (None, "JFK", None, 1000.0, -5.0),
        (None, None, None, None, 120.0),
        (None, None, None, None, None),
    ]
    frame = spark.createDataFrame(
        rows, "carrier string, origin string, dest string, distance double, dep_delay double"
    )
    fitted, loaded = (
        np.array([row.probability[1] for row in model.transform(frame).collect()])
        for model in (example.model, type(example.model).load(example.saved))
    )
    np.testing.assert_allclose(loaded, fitted, atol=1e-6)
    assert loaded[0] == pytest.approx(loaded[1], abs=1e-6), "an unseen value is a null"
    assert loaded[0] < 0.25 and loaded[2] > 0.9 and 0.05 < loaded[3] < 0.95


def test_predict_equals_transform(example):
    new = example.new.withColumn("dep_delay", functions.expr("if(flight % 7 = 0, null, dep_delay)"))
    scored = example.model.transform(new).toPandas()
    predicted = type(example.model).load(example.saved).predict(scored[example.new.columns])
    assert list(predicted.columns) == list(scored.columns) and scored["dep_delay"].isna().any()
    for name in ("rawPrediction", "probability"):
        expected = np.array([each.toArray() for each in scored[name]])
        np.testing.assert_allclose(np.stack(predicted[name]), expected, rtol=1e-4, atol=1e-4)
    is_clear = np.abs(expected[:, 1] - 0.5) > 1e-4
    assert predicted["prediction"][is_clear].equals(scored["prediction"][is_clear])
