"""`tabular_network` learns rules that the rows were made by."""

from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import TorchEstimator, tabular_network
from tests.launch.jobs import InDriver

RNG = np.random.default_rng(0)
SHOP, X, PAIR = RNG.integers(8, size=1024), RNG.normal(50, 10, 1024), RNG.normal(size=(1024, 2))
TABLE = pa.table(
    {
        "shop": [f"shop {each}" for each in SHOP],
        "visits": [[int(each) * 10**12] * (1 + at % 3) for at, each in enumerate(SHOP)],
        "x": X,
        "pair": list(PAIR),
        "count": np.arange(1024) % 2,
        "price": 1e6 + 1e4 * (SHOP + (X - 50) / 10 + PAIR[:, 0]),
        "third": np.array(["low", "middle", "high"])[SHOP // 3],
        "is_high": X > 55,
    }
)
BOTH = {"categorical_cols": ["shop"], "continuous_cols": ["x"], "feature_cols": ["pair", "count"]}
PRICE = BOTH | {"task": "regression", "label_cols": ["price"]}


@pytest.fixture
def fit(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "rows.parquet")

    def fitted(kind=TorchEstimator, **params):
        defaults = {"model_fn": tabular_network, "backend": InDriver(), "random_seed": 0, "verbose": 0}
        return kind(**defaults | {"epochs": 6} | params).fit_on_parquet(train_path=path)

    return fitted


@pytest.mark.release_except("torch")
@pytest.mark.parametrize("kind", [TorchEstimator, LightningEstimator], ids=["torch", "lightning"])
def test_it_learns_an_unscaled_label_and_takes_an_unseen_category_for_an_average_one(fit, kind):
    model = fit(kind, **PRICE)
    errors = model.predict(TABLE)["prediction"].to_numpy() - TABLE["price"].to_numpy()
    assert errors.std() < 0.1 * TABLE["price"].to_numpy().std()
    unseen = pa.table({"shop": ["new", None], "x": [50, 50], "pair": [[0.0, 0.0]] * 2, "count": [0, 0]})
    np.testing.assert_allclose(model.predict(unseen)["prediction"], 1e6 + 1e4 * 3.5, atol=1e4)


@pytest.mark.release
@pytest.mark.parametrize("unit", [1e-10, 1e8])
def test_the_labels_unit_does_not_matter(fit, tmp_path, unit):
    prices = TABLE["price"].to_numpy() * unit
    pq.write_table(TABLE.drop_columns("price").append_column("price", [prices]), tmp_path / "rows.parquet")
    errors = fit(**PRICE).predict(TABLE)["prediction"].to_numpy() - prices
    assert errors.std() < 0.1 * prices.std()


HASHED = {"hash_cols": {"visits": 1000}, "feature_cols": ["visits"]}


@pytest.mark.release
@pytest.mark.parametrize(
    ("label", "params"),
    [
        ("third", {"categorical_cols": ["shop"]}),
        ("third", {"categorical_cols": ["shop"], "mixed_precision": "bfloat16"}),
        ("third", {"hash_cols": {"shop": 1000}, "feature_cols": ["shop"]}),
        ("third", HASHED | {"ragged_cols": ["visits"]}),
        ("third", HASHED | {"pad_to": {"visits": "longest"}}),
        ("is_high", {"continuous_cols": ["x"]}),
        ("is_high", BOTH | {"model_fn": partial(tabular_network, hidden=[64], embedding_dim=2, dropout=0.1)}),
    ],
)
def test_it_classifies_by_any_kind_of_column(fit, label, params):
    scored = fit(task="classification", label_cols=[label], **params).predict(TABLE)
    predicted = scored["predictedLabel" if label == "third" else "prediction"]
    assert (predicted.to_numpy() == TABLE[label].to_numpy()).mean() > 0.95


@pytest.mark.release
def test_it_learns_sharded_among_three_workers(fit):
    model = fit(
        **PRICE, backend=LocalBackend(3), sharding="full", batch_size=16, learning_rate=0.003, epochs=4
    )
    errors = model.predict(TABLE)["prediction"].to_numpy() - TABLE["price"].to_numpy()
    assert errors.std() < 0.15 * TABLE["price"].to_numpy().std()


def test_text_is_refused_with_the_remedy(fit):
    with pytest.raises(WorkerError, match=r"'shop'.*categorical_cols"):
        fit(task="regression", label_cols=["price"], feature_cols=["shop"])
