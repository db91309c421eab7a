"""How columns reach a plain module and its loss."""

import warnings

import numpy as np
import pytest
import torch
from pyspark.ml.linalg import Vectors
from torch import nn
from torch.nn import functional

from horovod_spark_ext.torch import TorchEstimator
from horovod_spark_ext.torch.inputs import Inputs, infer_inputs
from tests.contract.frameworks import write_rows
from tests.launch.jobs import InDriver
from tests.torch_api.networks import Remembers


def estimator(network, loss, features, lr=0.1, **params):
    defaults = {"label_cols": ["y"], "backend": InDriver(), "verbose": 0, "random_seed": 0}
    optimizer = torch.optim.Adam(network.parameters(), lr)
    return TorchEstimator(
        model=network, optimizer=optimizer, loss=loss, feature_cols=features, **defaults | params
    )


def test_xor_at_batch_size_one_with_a_shape_per_row_and_sample_weights(spark):
    torch.manual_seed(0)
    rows = [(Vectors.dense(a, b), a ^ b, 0.1 + a) for a in (0, 1) for b in (0, 1)]
    df = spark.createDataFrame(rows, ["a feature.+é", "y", "weight"])
    network = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())
    model = estimator(
        network,
        functional.binary_cross_entropy,
        ["A Feature.+é"],
        lr=0.05,
        input_shapes=[[2]],
        sample_weight_col="weight",
        batch_size=1,
        train_steps_per_epoch=400,
    ).fit(df)
    scored = model.setRawOutputs(False).transform(df)
    assert scored.schema["y__output"].dataType == df.schema["y"].dataType
    assert [row.y__output for row in scored.collect()] == [0, 1, 1, 0]


def test_ids_above_two_to_the_24_reach_the_model_unchanged(spark):
    df = spark.createDataFrame([(10**12 + digit, float(digit)) for digit in range(10)], ["item", "y"])
    model = estimator(Remembers(), nn.MSELoss(), ["item"], lr=0.0).fit(df)
    assert model.getHistory()[0]["train"]["loss"] == 0
    assert all(row.y == row.y__output for row in model.transform(df).collect())


def test_integers_for_a_linear_layer_become_floats_and_blurring_them_is_refused(tmp_path):
    path = write_rows(
        tmp_path,
        small=np.arange(8),
        wide=2**24 * np.arange(1, 9) + 1,
        large=2**24 + np.arange(8),
        y=np.arange(8) % 2 == 0,
    )
    network = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Column")
        estimator(network, nn.BCELoss(), ["small"]).fit_on_parquet(train_path=path)
        estimator(network, nn.BCELoss(), ["wide"]).fit_on_parquet(train_path=path)
    with pytest.raises(ValueError, match=r"Column 'large' holds integers too large for torch\.float32"):
        estimator(network, nn.BCELoss(), ["large"]).fit_on_parquet(train_path=path)


def test_among_many_integer_columns_those_for_embeddings_are_found():
    class Clicks(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dense = nn.Embedding(9, 2), nn.Linear(13, 1)

        def forward(self, *columns):
            counts, ids = torch.stack(columns[:13], dim=1), torch.stack(columns[13:], dim=1)
            return self.dense(counts)[:, 0] + self.table(ids).sum(dim=(1, 2))

    batch = {f"c{number}": torch.arange(4) for number in range(39)}
    network = Clicks()
    found = infer_inputs(network, Inputs(tuple(batch)), batch)
    expected = network(*[torch.arange(4.0)] * 13, *[torch.arange(4)] * 26)
    torch.testing.assert_close(found.call(network, found.tensors(batch, torch.float32)), expected)


def test_a_scalar_is_widened_where_leaving_it_flat_would_broadcast():
    class Scaled(nn.Module):
        def forward(self, x, scale):
            return x.sum(dim=1, keepdim=True) * scale

    batch = {"x": torch.ones(4, 2), "scale": torch.arange(4.0)}
    found = infer_inputs(Scaled(), Inputs(tuple(batch)), batch)
    assert found.call(Scaled(), found.tensors(batch, torch.float32)).tolist() == [[0], [2], [4], [6]]


def test_shapes_nested_arrays_doubles_and_lazy_layers(tmp_path):
    square = np.arange(32.0).reshape(8, 2, 2)
    path = write_rows(tmp_path, square=square.tolist(), flat=square.reshape(8, 4), y=square.reshape(8, 4) / 3)

    class Checks(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LazyLinear(2, dtype=torch.float64)

        def forward(self, square, flat):
            assert square.shape[1:] == flat.shape[2:] == (2, 2) and flat.dtype == torch.float64
            return self.layer(square)

    def loss(output, label):
        assert label.shape[1:] == (4, 1) and label.dtype == torch.float64
        return functional.mse_loss(output.reshape(-1), label.reshape(-1))

    model = estimator(
        Checks(),
        loss,
        ["square", "flat"],
        input_shapes=[None, [-1, 1, 2, 2]],
        label_shapes=[[4, 1]],
        epochs=9,
    ).fit_on_parquet(train_path=path)
    losses = [epoch["loss"] for epoch in model.getEpochMetrics()]
    assert model.getModel().layer.in_features == 2 and losses[-1] < losses[0]


def test_text_is_tokenised_by_a_transformation_in_fit_and_in_transform(spark):
    def tokenise(batch):
        return batch | {"text": np.array([[len(word) for word in text.split()] for text in batch["text"]])}

    df = spark.createDataFrame([("a bb", 0), ("ccc dddd", 1)] * 4, ["text", "y"])
    network = nn.EmbeddingBag(5, 2)
    model = estimator(
        network, nn.CrossEntropyLoss(), ["text"], batch_transformation_fn=tokenise, epochs=40
    ).fit(df)
    rows = model.setApplyTransformations(True).transform(df.drop("y")).collect()
    assert [int(row.y__output.toArray().argmax()) for row in rows] == [0, 1] * 4


def test_images_of_a_petastorm_dataset_are_decoded(spark, tmp_path):
    from pyspark.sql.types import IntegerType

    from data_loaders.petastorm.codecs import CompressedImageCodec, ScalarCodec
    from data_loaders.petastorm.etl.dataset_metadata import materialize_dataset
    from data_loaders.petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

    image = UnischemaField("image", np.uint8, (4, 4, 3), CompressedImageCodec("png"), False)
    schema = Unischema(
        "Images", [image, UnischemaField("y", np.int32, (), ScalarCodec(IntegerType()), False)]
    )
    images = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), dtype=np.uint8)
    rows = [dict_to_spark_row(schema, {"image": each, "y": np.int32(each[..., 0].sum())}) for each in images]
    url = (tmp_path / "images").as_uri()
    with materialize_dataset(spark, url, schema):
        spark.createDataFrame(rows, schema.as_spark_schema()).write.parquet(url)

    class SumOfRed(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(torch.ones(()))

        def forward(self, image):
            return image[..., 0].sum(dim=(1, 2)) + self.offset

    model = estimator(SumOfRed(), nn.MSELoss(), ["image"], lr=0.0).fit_on_parquet(train_path=url)
    assert model.getHistory()[0]["train"]["loss"] == 1
