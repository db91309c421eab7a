"""Outputs that are text or arrays of integers."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from horovod_spark_ext.lightning import LightningModel
from horovod_spark_ext.torch import TorchModel
from tests.sequences.networks import estimator

X = np.array([[3.0, 1.0, 2.0], [0.0, 5.0, 4.0], [1.0, 2.0, 9.0]])
NAMES = np.array(["ant", "bée", "cat"])
ORDER = np.argsort(-X, 1)
COLUMNS = {"feature_columns": ["x"], "label_columns": ["best", "order", "names"], "input_shapes": [[3]]}


class Namer(nn.Module):
    def forward(self, x):
        order = x.argsort(1, descending=True)
        names = NAMES[order.numpy()].tolist()
        return [row[0] for row in names], order[:, :2], names


class Teller(pl.LightningModule):
    """It trains on numbers, and tells a text for each row."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return (self.scale * batch["x"]).mean() * 0

    def predict_step(self, batch):
        return [str(NAMES[best]) for best in (self.scale * batch["x"]).argmax(1).tolist()]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_text_and_integer_arrays_are_sparks_own_types(spark, batch_size):
    df = spark.createDataFrame(
        [(at, row) for at, row in enumerate([*X.tolist(), None])], "id int, x array<double>"
    )
    model = TorchModel(model=Namer(), **COLUMNS, on_null="drop", batch_size=batch_size)
    scored = model.transform(df.coalesce(1)).orderBy("id").drop("id", "x")
    assert [kind for _, kind in scored.dtypes] == ["string", "array<bigint>", "array<string>"]
    expected = [(NAMES[row[0]], row[:2].tolist(), NAMES[row].tolist()) for row in ORDER]
    assert [tuple(row) for row in scored.collect()] == [*expected, (None, None, None)]


@pytest.mark.release
def test_a_fitted_predict_step_may_return_a_list_of_texts(spark, tmp_path, store):
    pq.write_table(table := pa.table({"x": X.tolist(), "y": [0.0] * 3}), tmp_path / "rows.parquet")
    fitter = estimator(
        "lightning", model=Teller(), feature_cols=["x"], label_cols=["y"], pad_to=None, store=store
    )
    fitter.fit_on_parquet(train_path=tmp_path / "rows.parquet").save(path := str(tmp_path / "model"))
    assert LightningModel.load(path).predict(table)["y__output"].to_pylist() == NAMES[ORDER[:, 0]].tolist()


@pytest.mark.release
def test_keras_gives_text_and_integer_arrays():
    import keras

    from horovod_spark_ext.keras import KerasModel

    x = keras.Input((3,))
    order = keras.ops.argsort(-x, 1)
    best = keras.layers.StringLookup(vocabulary=["ant", "bee", "cat"], invert=True, num_oov_indices=0)(
        order[:, 0]
    )
    model = KerasModel(
        model=keras.Model(x, [best, order]), feature_columns=["x"], label_columns=["best", "order"]
    )
    scored = model.predict(pa.table({"x": X.tolist()}))
    assert scored["best__output"].to_pylist() == ["ant", "bee", "cat"]
    assert scored["order__output"].to_pylist() == ORDER.tolist()
