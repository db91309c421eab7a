"""onnxruntime gives the answers of `transform` from raw columns, or the export is refused."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from torch import nn

from horovod_spark_ext.torch import ShardedEmbedding, TorchEstimator, TorchModel, tabular_network
from tests.contract.frameworks import FRAMEWORKS
from tests.launch.jobs import InDriver

pytestmark = pytest.mark.release


def served(model, example, folder, **inputs):
    model.export_onnx(folder / "model.onnx", example)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, inputs), strict=True))


def fitted(rows, folder, kind=TorchEstimator, **params):
    rows.to_parquet(folder / "rows.parquet")
    estimator = kind(backend=InDriver(), store=str(folder / "store"), verbose=0, **params)
    return estimator.fit_on_parquet(train_path=folder / "rows.parquet")


def table():
    at = np.arange(64)
    return pd.DataFrame(
        {
            "city": np.array(["Kyiv", "Lima", "Осло", None])[at % 4],
            "shop": at % 5 + 2**60,
            "size": (at % 3 / 10).astype("float32"),
            "id": [f"id {each}" for each in at],
            "price": np.where(at % 7, at + 1e12, np.nan),
            "flat": 3.0,
            "plan": np.array(["a", "b", "c"])[at % 3],
            "y": at / 8,
        }
    )


def keras_network(columns):
    import keras

    codes, numbers = keras.Input((4,), dtype="int64"), keras.Input((2,))
    joined = keras.ops.concatenate([keras.layers.Flatten()(keras.layers.Embedding(9, 2)(codes)), numbers], 1)
    return keras.Model([codes, numbers], keras.layers.Dense(3, activation="softmax")(joined))


@pytest.mark.filterwarnings("ignore:Every value")
@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_a_classifier_takes_raw_columns_with_values_that_the_example_lacks(framework, tmp_path):
    model = fitted(
        table(),
        tmp_path,
        framework.estimator_class(),
        model_fn=keras_network if framework.name == "keras" else tabular_network,
        task="classification",
        label_cols=["plan"],
        categorical_cols=["city", "shop", "size", "id"],
        continuous_cols=["price", "flat"],
    )
    new = table()[:9].assign(flat=7.0)
    new.loc[1, ["city", "shop", "price"]] = "Rome", 4, np.inf
    inputs = {name: new[name].to_numpy() for name in ("shop", "id", "price", "flat")}
    inputs |= {"city": new.city.fillna("?").to_numpy(), "size": np.arange(9) % 3 / 10}
    found, expected = served(model, table()[2:3], tmp_path, **inputs), model.predict(new)
    assert set(found) == {"rawPrediction", "probability", "prediction", "predictedLabel"}
    assert found.pop("predictedLabel").tolist() == expected.predictedLabel.tolist()
    for name, values in found.items():
        np.testing.assert_allclose(values, np.stack(expected[name]), atol=1e-5)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()], ids=["logit", "probability"])
def test_a_single_output_gives_both_probabilities_and_the_labels_value(last, tmp_path):
    rows = pd.DataFrame({"x": np.linspace(-3, 3, 32), "y": [-1] * 16 + [1] * 16})
    network = nn.Sequential(nn.Linear(1, 1), last)
    model = fitted(rows, tmp_path, model=network, task="classification", feature_cols=["x"], label_cols=["y"])
    found = served(model, rows, tmp_path, x=rows.x.to_numpy("float32"))
    weight, bias = (each.item() for each in model.getModel().parameters())
    margin = weight * rows.x.to_numpy() + bias
    np.testing.assert_allclose(found["probability"][:, 1], 1 / (1 + np.exp(-margin)), atol=1e-5)
    np.testing.assert_allclose(found["rawPrediction"], np.c_[-margin, margin], atol=1e-4)
    assert found["prediction"].tolist() == np.sign(margin).tolist()


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_nan_gets_the_fill_value_and_dropout_is_off(framework, regression, store, tmp_path):
    estimator = framework.estimator(store=store, on_null=2, dropout=0.5)
    model, x = estimator.fit_on_parquet(**regression.paths), regression.x.copy()
    x[0, 1] = np.nan
    found = served(model, pd.DataFrame({"x": list(regression.val_x)}), tmp_path, x=x)
    weights = framework.weights(model.getModel())
    expected = np.nan_to_num(x, nan=2) @ weights[:-1] + weights[-1]
    np.testing.assert_allclose(found["y__output"], expected, atol=1e-5)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = ShardedEmbedding(10, 1)

    def forward(self, tokens, tokens_mask):
        return (self.table(tokens)[..., 0] * tokens_mask).sum(1)


def test_a_stored_table_and_a_mask_go_into_the_file_once_the_length_is_fixed(tmp_path):
    rows = pd.DataFrame({"tokens": [[0, 1], [2], [3, 4, 5]], "y": [0.0, 1.0, 2.0]})
    columns = {"feature_cols": ["tokens"], "label_cols": ["y"], "pad_to": {"tokens": "longest"}}
    model = fitted(rows, tmp_path, model_fn=Pooled, task="regression", **columns)
    with pytest.raises(ValueError, match="varies in length"):
        model.export_onnx(tmp_path / "model.onnx", rows)
    model.setPadTo({"tokens": 3}).setMaskCols(["tokens"])
    inputs = {"tokens": np.array([[9, 0, 0]]), "tokens_mask": np.array([[True, True, False]])}
    found = served(model, rows, tmp_path, **inputs)
    assert found["prediction"] == pytest.approx([model.getModel().table.weight[[9, 0]].sum().item()])


def test_a_lightning_modules_predict_step_is_exported(tmp_path):
    import pytorch_lightning as pl

    from horovod_spark_ext.lightning import LightningModel

    class Stepping(pl.LightningModule):
        def forward(self, x):
            return x

        def predict_step(self, batch):
            return self(batch["x"]) * 3

    model = LightningModel(model=Stepping(), feature_columns=["x"], label_columns=["y"])
    found = served(model, pd.DataFrame({"x": [1.0, 2.0]}), tmp_path, x=np.float32([5]))
    assert found["y__output"].ravel().tolist() == [15]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x.float())


@pytest.mark.parametrize(
    ("function", "params", "message"),
    [
        (torch.sin, {"batch_transformation_fn": dict, "apply_transformations": True}, "cannot hold Python"),
        (torch.sin, {"batch_transformation_fn": dict}, "needs a choice"),
        (torch.sin, {"hash_cols": {"x": 9}}, "lacks their hash"),
        (lambda x: x if x.sum() > 0 else -x, {}, "cannot export"),
        (lambda x: x.reshape(len(x.tolist()), 1), {}, "any number of rows"),
        (lambda x: x - x.mean(), {}, "other values"),
    ],
)
def test_what_would_differ_is_refused_and_leaves_no_file(function, params, message, tmp_path):
    model = TorchModel(model=Calling(function), feature_columns=["x"], label_columns=["y"], **params)
    with pytest.raises(ValueError, match=message):
        model.export_onnx(tmp_path / "model.onnx", pd.DataFrame({"x": [1, 2, 4]}))
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_replaced_only_if_asked(tmp_path):
    model = TorchModel(model=Calling(torch.sin), feature_columns=["x"], label_columns=["y"])
    (path := tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        model.export_onnx(path, pd.DataFrame({"x": [1.0]}))
    assert path.read_text() == "mine"
    model.export_onnx(path, pd.DataFrame({"x": [1.0]}), overwrite=True)
    assert [each.name for each in onnxruntime.InferenceSession(path).get_inputs()] == ["x"]
