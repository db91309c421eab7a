"""A history gets the rows that its items have in another column's vocabulary."""

import copy

import pandas as pd
import pytest
import torch
from torch import nn

from horovod_spark_ext.torch import TorchEstimator, TorchModel
from tests.contract.frameworks import write_rows
from tests.launch.jobs import InDriver

ITEMS = ["pear", "fig", "pear", "fig", "kiwi", "lime", "lime", "fig"]
HISTORIES = [["pear", "fig"], [], None, ["kiwi", "lime"], ["nut"], ["lime", None, "fig"], ["fig"], ["pear"]]
# One row has "kiwi", so it is rare.
ROWS = [[3, 1], [], [], [0, 2], [0], [2, 0, 1], [1], [3]]
SEEN = []


class Digits(nn.Module):
    """Writes a history's rows as the digits of a number."""

    def __init__(self, columns):
        super().__init__()
        self.weight, self.size = nn.Parameter(torch.zeros(1)), columns["history"].hash_size

    def forward(self, history, categorical):
        rows = [row.tolist() for row in history]
        SEEN.extend(rows if self.training else [])
        return torch.tensor([number(row) for row in rows]) + 0 * self.weight


def number(row):
    return float("".join(map(str, row)) or 0)


def fit(folder, items=ITEMS, histories=HISTORIES, **params):
    path = write_rows(folder / "rows", item=items, history=histories, y=[0.0] * 8)
    given = {"ragged_cols": ["history"], "shared_vocabularies": {"history": "item"}, "backend": InDriver()}
    given |= {"feature_cols": ["history"], "categorical_cols": ["item"], "label_cols": ["y"], "verbose": 0}
    SEEN.clear()
    given |= {"model_fn": Digits, "loss": nn.MSELoss(), "learning_rate": 0.1, "batch_size": 8}
    return TorchEstimator(shuffle=False, **given | params).fit_on_parquet(train_path=path)


def test_training_and_a_loaded_model_give_a_history_its_items_rows(tmp_path):
    model = fit(tmp_path)
    assert SEEN[-8:] == ROWS and model.getModel().size == 4
    model.save(tmp_path / "model")
    scored = TorchModel.load(tmp_path / "model").predict(pd.DataFrame({"item": "a", "history": HISTORIES}))
    assert scored.y__output.tolist() == list(map(number, ROWS))


def test_padded_integers_reach_a_transformation_as_rows(tmp_path):
    codes = {"fig": -5, "kiwi": 0, "lime": 7, "nut": 8, "pear": 2**40, None: None}
    histories = [each and [codes[item] for item in each] for each in HISTORIES]
    shaping = {"ragged_cols": None, "pad_to": {"history": 3}}
    shaping["transformation_fn"] = lambda row: row | {"history": row["history"] + 1}
    fit(tmp_path, [codes[each] for each in ITEMS], histories, **shaping)
    assert SEEN[-8:] == [[each + 1 for each in [*row, 0, 0, 0][:3]] for row in ROWS]


@pytest.mark.release
def test_a_frame_is_trained_on_scored_and_evaluated_with_those_rows(spark, tmp_path):
    rows = [
        (item, history, float(number(row))) for item, history, row in zip(ITEMS, HISTORIES, ROWS, strict=True)
    ]
    df = spark.createDataFrame(rows, "item string, history array<string>, y double")
    model = TorchEstimator(
        model_fn=Digits,
        task="regression",
        label_cols=["y"],
        categorical_cols=["item"],
        feature_cols=["history"],
        ragged_cols=["history"],
        shared_vocabularies={"history": "item"},
        backend=InDriver(),
    ).fit(df)
    assert model.getEpochMetrics()[0]["loss"] == 0 == model.evaluate(df)["loss"]
    assert [row.prediction for row in model.transform(df).collect()] == list(map(number, ROWS))
    with pytest.raises(ValueError, match="'history' holds integer values"):
        model.transform(df.selectExpr("item", "array(1) as history"))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"shared_vocabularies": {"history": "y"}}, r"only the columns \['item'\] have one"),
        ({"shared_vocabularies": {"other": "item"}}, "'other', which is not read"),
        ({"hash_cols": {"history": 9}}, "take it out of"),
        ({"items": [1, 1, 2, 2] * 2}, "Cast both to string"),
    ],
)
def test_a_vocabulary_that_cannot_be_shared_is_refused(tmp_path, params, message):
    with pytest.raises(ValueError, match=message):
        fit(tmp_path, **params)


class Wrapper(nn.Module):
    def __init__(self, *networks):
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, history, categorical):
        return sum(each(history, categorical) for each in self.networks)


@pytest.mark.parametrize("change", [lambda same: same, copy.deepcopy, Wrapper], ids=["same", "copy", "part"])
def test_a_further_fit_of_the_network_on_other_rows_keeps_each_values_row(tmp_path, change):
    network = change(fit(tmp_path / "first").getModel().train())
    further = fit(tmp_path / "later", ["apple", "pear"] * 4, model=network, model_fn=None)
    assert SEEN[-8:] == ROWS
    assert further.getPreprocessing().vocabularies == {"item": ["fig", "lime", "pear"]}


def test_parts_that_were_trained_with_different_vocabularies_are_refused(tmp_path):
    parts = fit(tmp_path / "first").getModel(), fit(tmp_path / "second", ["apple", "pear"] * 4).getModel()
    with pytest.raises(ValueError, match="trained with different vocabularies"):
        fit(tmp_path / "both", model=Wrapper(*parts), model_fn=None)
