"""What `transform` gives: the network's own values, in a column that replaces none."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pyspark.sql import functions, types

from tests.contract.frameworks import Lightning, Torch, write_rows
from tests.defaults.scoring import frame, identity, module, outputs

LOGITS = np.array([-3.0, -0.2, 0.3, 3.0])
IS_POSITIVE = LOGITS > 0


@pytest.fixture(scope="module")
def logits(spark):
    return frame(spark, "x double", LOGITS.tolist())


def both_ways(model, df):
    """The default outputs and the rounded ones, with their types."""
    rounded = model.copy({"raw_outputs": False, "outputCols": ["rounded"]})
    scored = rounded.transform(model.transform(df)).select("y__output", "rounded")
    return *map(list, zip(*scored.collect(), strict=True)), [field.dataType for field in scored.schema]


@pytest.mark.parametrize("kind", ["bool", pytest.param("int32", marks=pytest.mark.release)])
def test_a_logit_comes_as_it_is_and_rounds_by_its_sign(framework, kind, logits, tmp_path):
    if framework.name == "keras":
        import keras

        loss = keras.losses.BinaryCrossentropy(from_logits=True)
    else:
        loss = torch.nn.BCEWithLogitsLoss()
    path = write_rows(tmp_path, x=LOGITS, y=IS_POSITIVE.astype(kind))
    raw, rounded, kinds = both_ways(identity(framework, loss).fit_on_parquet(train_path=path), logits)
    assert raw == pytest.approx(LOGITS)
    assert rounded == IS_POSITIVE.tolist()
    assert kinds == [types.DoubleType(), types.BooleanType() if kind == "bool" else types.IntegerType()]


def test_a_lightning_modules_logit_rounds_to_a_class(logits, tmp_path):
    class Classifier(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

        def forward(self, x):
            return self.scale * x

        def training_step(self, batch, batch_idx):
            return torch.nn.functional.binary_cross_entropy_with_logits(self(batch["x"]), batch["y"].float())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    path = write_rows(tmp_path, x=LOGITS, y=IS_POSITIVE.astype("int64"))
    model = Lightning().estimator(model=Classifier()).fit_on_parquet(train_path=path)
    assert outputs(model.setRawOutputs(False).transform(logits)) == [0, 0, 1, 1]


class Layered(pl.LightningModule):
    """Its step never calls `forward`, and takes the label as a hook leaves it."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)
        self.net.weight.data.fill_(1)
        self.net.bias.data.fill_(0)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {name: column.float()[:, None] for name, column in batch.items()}

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = torch.nn.functional.binary_cross_entropy_with_logits(self.net(batch["x"]), batch["y"])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class PredictsLogits(Layered):
    def predict_step(self, batch):
        return self.net(batch["x"]).squeeze(1)


class GivesProbabilities(Layered):
    def forward(self, x):
        return self.net(x).sigmoid()


@pytest.mark.parametrize(
    "cls",
    [
        Layered,
        *(pytest.param(each, marks=pytest.mark.release) for each in (GivesProbabilities, PredictsLogits)),
    ],
)
def test_a_step_that_calls_the_layers_itself_tells_logits_from_probabilities(cls, logits, tmp_path):
    path = write_rows(tmp_path, x=LOGITS, y=IS_POSITIVE.astype("int64"))
    model = Lightning().estimator(model=cls()).fit_on_parquet(train_path=path)
    assert outputs(model.setRawOutputs(False).transform(logits)) == [0, 0, 1, 1]


def test_small_probabilities_keep_their_order_and_round_at_a_half(framework, logits, tmp_path):
    loss = "binary_crossentropy" if framework.name == "keras" else torch.nn.BCELoss()
    path = write_rows(tmp_path, x=LOGITS, y=np.array([0, 0, 0, 1]))
    model = identity(framework, loss, sigmoid=True).fit_on_parquet(train_path=path)
    raw, rounded, kinds = both_ways(model, logits)
    assert raw == pytest.approx(1 / (1 + np.exp(-LOGITS)))
    assert (rounded, kinds) == ([0, 0, 1, 1], [types.DoubleType(), types.LongType()])


def test_a_negative_value_is_false_whatever_the_loss(logits, tmp_path):
    model = identity(Torch()).fit_on_parquet(train_path=write_rows(tmp_path, x=LOGITS, y=IS_POSITIVE))
    assert outputs(model.setRawOutputs(False).transform(logits)) == [False, False, False, True]


def test_an_output_never_replaces_a_column(framework, logits):
    model = framework.model_class()(
        model=framework.dense(1, 1)[0], feature_columns=["x"], label_columns=["y"]
    )
    for name in ("x", "X"):
        with pytest.raises(ValueError, match=f"'{name}'.*already exist.*setOutputCols"):
            model.setOutputCols([name]).transform(logits)


@pytest.mark.spark_version
def test_of_columns_that_differ_in_case_the_exact_name_wins(spark, tmp_path):
    def total(small, large):
        assert (small.dtype, large.dtype) == (torch.int32, torch.float32)
        return small + large

    schema = types.StructType().add("x", "long").add("X", "double")
    df = frame(spark, schema, [1, 2], [0.5, 0.25])
    model = Torch().model_class()(
        model=module(total), feature_columns=["x", "X"], label_columns=["y"], column_dtypes={"x": "int32"}
    )
    scored = model.transform(df)
    assert scored.columns == ["x", "X", "y__output"]
    assert list(map(tuple, scored.collect())) == [(1, 0.5, 1.5), (2, 0.25, 2.25)]
    model.setParams(model=module(lambda large: large), feature_columns=["X"])
    assert outputs(model.transform(df)) == [0.5, 0.25]


class Hooked(pl.LightningModule):
    """It takes `x` in hundreds, and gives its sum."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch | {"x": batch["x"] / 10}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch | {"x": batch["x"] / 10 + 1000 * self.trainer.training}

    def forward(self, x):
        return self.scale * x.sum(dim=1)

    def training_step(self, batch, batch_idx):
        return (self(batch["x"]) - batch["y"]).abs().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class Stepped(Hooked):
    def on_predict_start(self):
        self.offset = 1

    def predict_step(self, batch):
        return torch.stack([self(batch["x"]) + self.offset, batch.get("y", torch.zeros(len(batch["x"])))], 1)


def test_lightnings_hooks_and_predict_step_run_as_under_trainer_predict(spark, tmp_path):
    x, y = np.array([[100, 200], [300, 500]], np.float32), np.array([7, 9], np.float32)
    path, df = write_rows(tmp_path, x=x, y=y), frame(spark, "x array<float>, y float", x.tolist(), y.tolist())
    trainer = pl.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    batch = {"x": torch.tensor(x), "y": torch.tensor(y)}
    [expected] = trainer.predict(Stepped(), torch.utils.data.DataLoader([batch], batch_size=None))

    hooked, stepped = (
        Lightning().estimator(model=cls()).fit_on_parquet(train_path=path) for cls in (Hooked, Stepped)
    )
    assert outputs(hooked.transform(df)) == pytest.approx([3, 8])
    np.testing.assert_allclose(outputs(stepped.transform(df)), expected)
    unlabelled = df.withColumn("y", functions.lit(None).cast("float"))
    np.testing.assert_allclose(outputs(stepped.transform(unlabelled)), [[4, 0], [9, 0]])
