"""Uneven arrays in the three estimators. NumPy computes what is expected from the real items alone."""

import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

from horovod_spark_ext.common.util import prepare_data
from tests.sequences import networks
from tests.sequences.networks import (
    BIAS,
    DOCS,
    GRADES,
    LONGEST,
    LR,
    TABLE,
    WEIGHT,
    estimator,
    score,
    weights_of,
)

START = np.array([*WEIGHT, BIAS])
release = pytest.mark.release
KINDS = ["torch", pytest.param("lightning", marks=release), pytest.param("keras", marks=release)]
MSE = {"torch": nn.MSELoss(), "lightning": nn.MSELoss(), "keras": "mse"}


@pytest.fixture
def fit(tmp_path, store):
    def fit(kind, table=TABLE, **params):
        pq.write_table(table, path := tmp_path / "rows.parquet")
        validates = "val_batch_size" in params
        return estimator(kind, store=store, **params).fit_on_parquet(
            train_path=path, val_path=path if validates else None
        )

    return fit


def errors_of(weights):
    return score(np.concatenate(DOCS), weights) - np.concatenate(GRADES)


def after_a_step(row_weights=None):
    items = np.column_stack([np.concatenate(DOCS), np.ones(sum(map(len, DOCS)))])
    factors = 1 if row_weights is None else np.repeat(row_weights, list(map(len, DOCS)))
    return START - LR * 2 * items.T @ (errors_of(START) * factors) / len(items)


def check_scores(found, weights):
    assert list(map(len, found)) == list(map(len, DOCS))
    np.testing.assert_allclose(np.concatenate(found), score(np.concatenate(DOCS), weights), atol=1e-5)


def predicted(model, table=TABLE):
    return model.predict(table)[model.getOutputCols()[0]].to_pylist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=release)])
def test_a_loss_and_a_metric_leave_out_padding_and_scores_have_the_rows_length(fit, kind, workers):
    many = {"num_proc": workers, "batch_size": len(DOCS) // workers, "scale_lr": False} if workers > 1 else {}
    if many:
        from horovod_spark_ext.common.backend import LocalBackend

        many |= {"num_proc": None, "backend": LocalBackend(workers)}
    model = fit(kind, model=networks.scores(kind), loss=MSE[kind], metrics=["mae"], val_batch_size=3, **many)
    np.testing.assert_allclose(weights_of(model), after_a_step(), atol=1e-6)
    errors, metrics = errors_of(after_a_step()), model.getEpochMetrics()[-1]
    assert metrics["val_loss"] == pytest.approx(np.mean(errors**2), abs=1e-5)
    assert metrics["val_mae"] == pytest.approx(np.mean(abs(errors)), abs=1e-5)
    for batch_size in (1, 5, 100):
        check_scores(predicted(model.setBatchSize(batch_size), TABLE.select(["docs"])), after_a_step())


@release
@pytest.mark.parametrize("kind", ["torch", "keras"])
def test_a_rows_weight_applies_to_each_of_its_items(fit, kind):
    weights = np.linspace(0.5, 2, len(DOCS))
    network = networks.keras_scores(squeezes=False) if kind == "keras" else networks.Scores()
    model = fit(
        kind,
        TABLE.append_column("w", pa.array(weights)),
        model=network,
        loss=MSE[kind],
        sample_weight_col="w",
    )
    np.testing.assert_allclose(weights_of(model), after_a_step(weights), atol=1e-6)
    check_scores(predicted(model), after_a_step(weights))


@release
@pytest.mark.parametrize("length", ["longest", 6])
def test_a_lightning_batch_and_a_train_fn_have_the_masks(fit, length):
    def train_fn(ctx):
        network = ctx.prepare(networks.Scores())
        optimizer = torch.optim.SGD(network.parameters(), LR)
        ctx.track(model=network, optimizer=optimizer)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                mask = batch["grade_mask"]
                nn.functional.mse_loss(network(batch["docs"])[mask], batch["grade"][mask]).backward()
                optimizer.step()
        return network

    padding = {"pad_to": dict.fromkeys(LONGEST, length), "mask_cols": ["docs", "grade"]}
    for model in (
        fit("lightning", model=networks.Ranker(), **padding),
        fit("torch", train_fn=train_fn, **padding),
    ):
        np.testing.assert_allclose(weights_of(model), after_a_step(), atol=1e-6)
        check_scores(predicted(model), after_a_step())


def listwise_loss(weights):
    """The mean over rows of the cross-entropy between a row's grades and the softmax of its scores."""
    rows = [(score(docs, weights), grades) for docs, grades in zip(DOCS, GRADES, strict=True) if len(docs)]
    return sum(-grades @ (each - np.log(np.exp(each).sum())) for each, grades in rows) / len(DOCS)


def torch_listwise(output, label, mask):
    return -(label * output.masked_fill(~mask, -1e9).log_softmax(1)).sum(1).mean()


def keras_listwise(y_true, y_pred, mask):
    from keras import ops

    return -ops.sum(y_true * ops.log_softmax(ops.where(mask, y_pred, -1e9)), 1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_own", [True, pytest.param(False, marks=release)])
@pytest.mark.parametrize("length", [pytest.param("longest", marks=release), 7])
def test_a_listwise_loss_gets_the_labels_mask(fit, kind, is_own, length):
    loss = torch_listwise if is_own else nn.CrossEntropyLoss()
    if kind == "keras":
        import keras

        loss = keras_listwise if is_own else keras.losses.CategoricalCrossentropy(from_logits=True)
    padding = {"pad_to": dict.fromkeys(LONGEST, length), "mask_cols": [] if is_own else ["grade"]}
    model = fit(kind, model=networks.scores(kind), loss=loss, val_batch_size=5, **padding)
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(
        listwise_loss(weights_of(model)), abs=1e-5
    )
    assert listwise_loss(weights_of(model)) < listwise_loss(START)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, docs):
        return self.linear(docs).transpose(1, 2)


def test_padding_is_no_class_and_the_items_axis_of_an_output_comes_first(fit):
    tags = [(grades * 3).astype(int).clip(max=2).tolist() for grades in GRADES]
    table = TABLE.set_column(1, "grade", pa.array(tags))
    model = fit(
        "torch", table, model=Tagger(), loss=nn.CrossEntropyLoss(), metrics=["accuracy"], val_batch_size=1
    )
    logits = model.getModel().linear(torch.tensor(np.concatenate(DOCS)).float()).detach()
    labels, metrics = torch.tensor([tag for row in tags for tag in row]), model.getEpochMetrics()[-1]
    assert metrics["val_loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)
    assert metrics["val_accuracy"] == pytest.approx((logits.argmax(1) == labels).double().mean().item())
    np.testing.assert_allclose([item for row in predicted(model) for item in row], logits, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", [pytest.param("longest", marks=release), 8])
def test_a_network_that_names_the_mask_gets_it(fit, kind, length):
    network = networks.keras_scores(pools=True) if kind == "keras" else networks.MeanScore()
    table = TABLE.set_column(1, "grade", pa.array([grades.sum() for grades in GRADES]))
    model = fit(kind, table, model=network, loss=MSE[kind], pad_to={"docs": length})
    expected = [score(docs, weights_of(model)).sum() / max(len(docs), 1) for docs in DOCS]
    np.testing.assert_allclose(predicted(model), expected, atol=1e-5)


class SixValues(networks.MeanScore):
    def forward(self, docs, docs_mask):
        return super().forward(docs, docs_mask=docs_mask)[:, None].expand(-1, 6)


@pytest.mark.parametrize("length", ["longest", 6])
def test_an_output_that_only_happens_to_have_the_padded_length_is_whole(fit, length):
    table = TABLE.set_column(1, "grade", pa.array([[1.0] * 6] * len(DOCS))).slice(2)
    model = fit("torch", table, model=SixValues(), loss=nn.MSELoss(), pad_to={"docs": length})
    assert {len(row) for row in predicted(model)} == {6}


def test_a_fixed_length_with_no_mask_trains_on_its_padding_and_gives_all_values(fit):
    model = fit(
        "torch", model=networks.Scores(), loss=nn.MSELoss(), pad_to={"docs": 6, "grade": 6}, val_batch_size=4
    )
    weights, slots = weights_of(model), 6 * len(DOCS)
    total = np.sum(errors_of(weights) ** 2) + (slots - sum(map(len, DOCS))) * weights[2] ** 2
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(total / slots, abs=1e-5)
    assert {len(row) for row in predicted(model)} == {6}


@release
def test_a_keras_network_of_one_length_gives_the_rows_own_when_its_label_is_padded_alike(fit):
    padding = {"pad_to": {"docs": 6, "grade": 6}, "mask_cols": ["docs", "grade"]}
    check_scores(
        predicted(fit("keras", model=networks.keras_scores(6), loss="mse", **padding)), after_a_step()
    )


@pytest.mark.parametrize("end", ["first", "last"])
def test_a_truncated_item_scores_null_in_its_own_place(fit, end):
    cuts = dict.fromkeys(LONGEST, (2, end))
    model = fit("torch", model=networks.Scores(), loss=nn.MSELoss(), truncate_to=cuts)
    for docs, found in zip(DOCS, predicted(model), strict=True):
        expected = score(docs, weights_of(model))
        expected[slice(2, None) if end == "first" else slice(-2)] = np.nan
        np.testing.assert_allclose(np.array(found, float), expected, atol=1e-5)
        assert found.count(None) == max(len(docs) - 2, 0)


class Frugal(networks.Scores):
    def forward(self, docs):
        assert docs.numel() < 1_000_000, f"a batch of shape {docs.shape}"
        return super().forward(docs)


def test_one_long_row_does_not_pad_all_others_when_scoring(fit):
    model = fit("torch", model=Frugal(), loss=nn.MSELoss())
    rows = [[[1.0, 0.0]]] * 500 + [[[0.0, 1.0]] * 50_000] + [[]] * 500
    found, weights = predicted(model, pa.table({"docs": rows})), weights_of(model)
    assert list(map(len, found)) == list(map(len, rows))
    assert [found[499][0], found[500][-1]] == pytest.approx(weights[:2] + weights[2], abs=1e-5)


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.user = nn.EmbeddingBag(50, 1, mode="sum"), nn.Embedding(12, 1)

    def forward(self, history, user):
        return self.bag(history) + self.user(user)


def keras_bag(*, has_mask=True):
    import keras

    history, user = (
        keras.Input((None,), dtype="int64", name="history"),
        keras.Input((), dtype="int64", name="user"),
    )
    mask = keras.Input((None,), name="history_mask")
    items = keras.layers.Embedding(50, 1)(history)[..., 0]
    total = keras.ops.sum(items * mask if has_mask else items, 1) + keras.layers.Embedding(12, 1)(user)[:, 0]
    return keras.Model([history, user, mask] if has_mask else [history, user], total)


HISTORIES = [[(row * at) % 7 for at in range(row % 5)] for row in range(8)] + [[]] * 4
VISITS = pa.table({"history": HISTORIES, "user": range(12), "y": np.linspace(0, 1, 12)})
BAG = {
    "feature_cols": ["history", "user"],
    "label_cols": ["y"],
    "pad_to": None,
    "ragged_cols": ["history"],
    "batch_size": 4,
}


def check_bags(model, found, histories=HISTORIES):
    weights = weights_of(model)
    items, users = (weights[:50], weights[50:]) if weights.size == 62 else (None, None)
    np.testing.assert_allclose(found, [items[row].sum() for row in histories] + users, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_ragged_column_trains_and_scores_with_batches_of_empty_rows(fit, kind):
    network = keras_bag() if kind == "keras" else Bag()
    model = fit(kind, VISITS, model=network, loss=MSE[kind], shuffle=False, val_batch_size=4, **BAG)
    check_bags(model, found := predicted(model.setBatchSize(4), VISITS))
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(
        np.mean((found - VISITS["y"].to_numpy()) ** 2), abs=1e-5
    )


@release
def test_keras_refuses_a_ragged_column_whose_padding_it_would_count(fit):
    with pytest.raises(ValueError, match=r"cannot tell those from items.*history_mask"):
        fit("keras", VISITS, model=keras_bag(has_mask=False), loss="mse", **BAG)


def split_words(batch):
    return batch | {"history": [[int(word) for word in text.split()] for text in batch["text"]]}


class PaddedBag(Bag):
    def forward(self, history, user, history_mask):
        return self.bag(history, per_sample_weights=history_mask.float()) + self.user(user)


@pytest.mark.parametrize("pad_to", [None, "longest", 3])
def test_a_column_that_a_transformation_makes_takes_each_form(fit, pad_to):
    table = VISITS.set_column(0, "text", pa.array([" ".join(map(str, row)) for row in HISTORIES]))
    params = BAG | {"source_cols": table.column_names, "batch_transformation_fn": split_words}
    params |= {"truncate_to": {"history": (3, "last")}, "model": Bag()}
    if pad_to:
        params |= {"pad_to": {"history": pad_to}, "ragged_cols": None, "model": PaddedBag()}
    model = fit("torch", table, loss=nn.MSELoss(), shuffle=False, **params)
    check_bags(model, predicted(model.setBatchSize(4), table), [row[-3:] for row in HISTORIES])


@pytest.mark.parametrize("pad_to", [None, "longest"])
def test_hashed_text_takes_each_form(fit, pad_to):
    table = VISITS.set_column(0, "history", pa.array([[f"item {each}" for each in row] for row in HISTORIES]))
    params = BAG | {"hash_cols": {"history": 50}, "model": Bag()}
    if pad_to:
        params |= {"pad_to": {"history": pad_to}, "ragged_cols": None, "model": PaddedBag()}
    model = fit("torch", table, loss=nn.MSELoss(), **params)
    # A sum over a row is the sum over rows of one item each, whichever rows the items are hashed to.
    singles = pa.table({"history": [[f"item {each}"] for each in range(7)] + [[]], "user": [0] * 8})
    *with_item, without = predicted(model, singles)
    items, users = np.array(with_item) - without, weights_of(model)[50:]
    np.testing.assert_allclose(
        predicted(model, table), [items[row].sum() for row in HISTORIES] + users, atol=1e-5
    )


class ItemScores(Bag):
    def forward(self, history, user):
        return history.with_values(self.bag.weight[history.values, 0])


class PaddedItemScores(Bag):
    def forward(self, history, user):
        return self.bag.weight[history.padded()[0]]


@pytest.mark.parametrize("kind", [ItemScores, PaddedItemScores])
def test_an_output_for_each_item_of_a_ragged_column_has_each_rows_own_length(kind):
    from horovod_spark_ext.torch import TorchModel

    network = kind()
    model = TorchModel(
        model=network, feature_columns=["history", "user"], label_columns=["y"], ragged_cols=["history"]
    )
    assert predicted(model, VISITS) == [network.bag.weight[row, 0].tolist() for row in HISTORIES]


class Pairs(networks.Scores):
    def forward(self, docs):
        return docs @ docs.transpose(1, 2) * self.linear.bias


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"truncate_to": {"dogs": 3}}, r"names \['dogs'\], but the fit's columns"),
        (
            {"pad_to": {"docs": "longest"}, "ragged_cols": ["grade"]},
            "Move 'grade' from ragged_cols to pad_to",
        ),
        ({"pad_to": LONGEST | {"docs_mask": 3}}, "also the name of a column"),
        (
            {"model": None, "model_fn": SixValues, "learning_rate": 0.1, "pad_to": {"docs": 6, "grade": 6}},
            "name it in mask_cols",
        ),
        (
            {"model": Pairs(), "loss": lambda output, label: output.mean()},
            "changes with the padding of 'docs'",
        ),
    ],
)
def test_what_cannot_be_right_is_refused(fit, params, message):
    params = {"model": networks.Scores(), "loss": nn.MSELoss()} | params
    with pytest.raises(Exception, match=message):
        predicted(fit("torch", **{name: each for name, each in params.items() if each is not None}))


@release
@pytest.mark.parametrize("kind", ["torch", "lightning", "keras"])
def test_lists_from_a_frame_are_staged_scored_evaluated_and_saved(spark, store, tmp_path, kind):
    rows = [(at, row["docs"], row["grade"]) for at, row in enumerate(TABLE.to_pylist())]
    rows[3] = 3, None, None  # A filled null row has no items.
    df = spark.createDataFrame(rows, "id int, docs array<array<double>>, grade array<double>")
    params = {"model": networks.scores(kind), "loss": MSE[kind], "on_null": 0, "store": store}
    estimator(kind, truncate_to={"docs": (6, "last")}, **params).fit(df).save(path := str(tmp_path / "model"))
    model = estimator(kind).get_model_class().load(path)
    scored = model.transform(df.drop("grade").repartition(5))
    assert dict(scored.dtypes)["grade__output"] == "array<double>"
    check_scores([row.grade__output for row in scored.orderBy("id").collect()], after_a_step())
    loss = model.evaluate(df, store=store, backend=networks.InDriver(), batch_size=5)["loss"]
    assert loss == pytest.approx(np.mean(errors_of(after_a_step()) ** 2), abs=1e-5)


@release
def test_keras_does_the_same_on_torch():
    chosen = "keras and not (on_torch or frame or 3-keras)"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "", "-k", chosen, __file__]
    ended = subprocess.run(
        command, env=os.environ | {"KERAS_BACKEND": "torch"}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout


@release
def test_prepared_rows_serve_any_form_unless_they_are_padded_already(spark, store):
    df = spark.createDataFrame(TABLE.to_pylist(), "docs array<array<double>>, grade array<double>")
    fitter = estimator("torch", model=networks.Scores(), loss=nn.MSELoss(), store=store)
    with prepare_data(1, store, df, ["grade"], ["docs"]):
        np.testing.assert_allclose(weights_of(fitter.fit_on_parquet()), after_a_step(), atol=1e-6)
    padded = prepare_data(1, store, df, ["grade"], ["docs"], pad_to={"docs": 6})
    with padded, pytest.raises(ValueError, match="lengths are lost"):
        fitter.fit_on_parquet()


@pytest.mark.parametrize("way", ["model_fn", "train_fn"])
@pytest.mark.parametrize("cut", [None, {"docs": 6}], ids=["whole", "truncated"])
def test_a_network_that_is_built_late_never_goes_without_an_optional_mask(fit, way, cut):
    params = {"train_fn": lambda ctx: ctx.prepare(networks.MeanScore())}
    if way == "model_fn":
        params = {"model_fn": networks.MeanScore, "learning_rate": LR, "loss": nn.MSELoss()}
    with pytest.raises(Exception, match=r"forward takes docs_mask.*Pass mask_cols=\['docs'\]"):
        fit("torch", pad_to={"docs": 6, "grade": 6}, truncate_to=cut, **params)


class CutToLongest(networks.Scores):
    """Its output ends with the longest row, as that of `pad_packed_sequence` does."""

    def forward(self, docs, docs_mask):
        return super().forward(docs)[:, : max(int(docs_mask.sum(1).max()), 1)]


def test_an_output_that_follows_the_longest_row_has_each_rows_own_length(fit):
    check_scores(predicted(fit("torch", model=CutToLongest(), loss=nn.MSELoss())), after_a_step())


def test_predict_finds_a_field_in_lists_that_are_all_empty(fit):
    import pandas as pd

    rows = [{"hits": [{"doc": doc, "grade": 1.0} for doc in docs.tolist()]} for docs in DOCS]
    names = {"feature_cols": ["query.hits.doc"], "label_cols": ["query.hits.grade"]}
    padding = {name: "longest" for [name] in names.values()}
    model = fit(
        "torch",
        pa.table({"query": rows}),
        model=networks.Scores(),
        loss=nn.MSELoss(),
        pad_to=padding,
        **names,
    )
    scored = model.predict(pd.DataFrame({"query": [{"hits": []}]}))
    assert [list(row) for row in scored["query.hits.grade__output"]] == [[]]


@release
@pytest.mark.parametrize("length", ["longest", 8])
def test_keras_adapts_to_the_real_items(fit, length):
    import keras

    docs = keras.Input((None, 2), name="docs")
    scores = keras.layers.Dense(1)(keras.layers.Normalization(name="scale")(docs + 10))
    padding = {"pad_to": dict.fromkeys(LONGEST, length), "mask_cols": list(LONGEST)}
    model = fit("keras", model=keras.Model(docs, scores), loss="mse", **padding)
    mean, variance, _ = model.getModel().get_layer("scale").get_weights()
    np.testing.assert_allclose(mean, np.concatenate(DOCS).mean(0) + 10, rtol=1e-5)
    np.testing.assert_allclose(variance, np.concatenate(DOCS).var(0), rtol=1e-4)


def test_predict_takes_the_lists_of_rows_that_spark_puts_in_a_pandas_frame(fit):
    import pandas as pd
    from pyspark.sql import Row

    rows = [[Row(doc=doc, grade=1.0) for doc in docs.tolist()] for docs in DOCS]
    table = pa.table({"hits": [[each.asDict() for each in row] for row in rows]})
    names = {"feature_cols": ["hits.doc"], "label_cols": ["hits.grade"]}
    padding = {name: "longest" for [name] in names.values()}
    model = fit("torch", table, model=networks.Scores(), loss=nn.MSELoss(), pad_to=padding, **names)
    scored = model.predict(pd.DataFrame({"hits": [[], *rows]}))["hits.grade__output"]
    check_scores(scored[1:].tolist(), weights_of(model))


@release
def test_a_continued_run_repeats_the_augmented_and_grouped_batches_of_a_whole_one(fit):
    def jitter(batch, rng):
        return batch | {"docs": batch["docs"] + rng.normal(size=batch["docs"].shape)}

    params = {"loss": nn.MSELoss(), "batch_size": 5, "augment_fn": jitter, "group_by_length": "docs"}
    whole = fit("torch", model=networks.Scores(), epochs=3, **params)
    for epochs in (1, 2):
        continued = fit("torch", model=networks.Scores(), epochs=epochs, run_id="run", **params)
    np.testing.assert_array_equal(weights_of(continued), weights_of(whole))
