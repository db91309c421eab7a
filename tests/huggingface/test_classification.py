"""Classification and regression of texts, against plain transformers."""

import json

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.huggingface import HuggingFaceEstimator, HuggingFaceModel
from tests.contract.frameworks import write_rows
from tests.contract.loaders import PlainLoader
from tests.huggingface import tiny
from tests.huggingface.plain import classifier, logits_one_by_one, trained_by_trainer, weights
from tests.recovery.loaders import preempted_after

CLASSES = ["bad", "dull", "good"]
ODD_TEXTS = ["", "good " + "the " * 50_000 + "bad", "хорошо 好", "مرحبا 🎬"]


@pytest.fixture(scope="module")
def model(bert, reviews):
    return classifier(bert, epochs=12).fit_on_parquet(**reviews.paths)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    model.save_pretrained(folder := tmp_path_factory.mktemp("exported"))
    return AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def raw(model, **columns):
    return np.stack(model.predict(pd.DataFrame(columns))["rawPrediction"])


def test_the_steps_are_those_of_transformers_trainer(bert, reviews, tmp_path):
    start = AutoModelForSequenceClassification.from_pretrained(bert, num_labels=3)
    for part in (start, tokenizer := AutoTokenizer.from_pretrained(bert)):
        part.save_pretrained(tmp_path / "start")
    estimator = classifier(tmp_path / "start", epochs=2, shuffle=False, warmup_ratio=0.4)
    ours = estimator.fit_on_parquet(**reviews.paths).getModel()
    labels = torch.tensor([CLASSES.index(each) for each in reviews.train["verdict"]])
    batches = [
        {
            **tokenizer(reviews.train["text"][at : at + 8], padding=True, return_tensors="pt"),
            "labels": labels[at : at + 8],
        }
        for at in (0, 8, 16) * 2
    ]
    before = logits_one_by_one(start, tokenizer, reviews.val["text"])
    theirs = trained_by_trainer(start, batches, tmp_path, warmup_steps=2)
    found, expected = (logits_one_by_one(each, tokenizer, reviews.val["text"]) for each in (ours, theirs))
    assert (expected - before).abs().max() > 0.1
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_transform_gives_what_the_exported_model_does_under_the_labels_names(model, exported, reviews, spark):
    df = spark.read.parquet(reviews.paths["val_path"])
    rows = model.transform(df).collect()
    assert [row.text for row in rows] == reviews.val["text"]
    expected = logits_one_by_one(*exported, reviews.val["text"]).softmax(1)
    np.testing.assert_allclose([row.probability for row in rows], expected, atol=1e-5)
    piped = transformers.pipeline("text-classification", exported[0], tokenizer=exported[1], device="cpu")
    named = [each["label"] for each in piped(reviews.val["text"])]
    assert [row.predictedLabel for row in rows] == named and set(named) == set(CLASSES)


@pytest.mark.release
def test_validation_and_evaluate_count_each_row_once(model, exported, reviews, spark):
    logits = logits_one_by_one(*exported, reviews.val["text"])
    labels = torch.tensor([CLASSES.index(each) for each in reviews.val["verdict"]])
    loss = pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)
    assert model.getEpochMetrics()[-1]["val_loss"] == loss
    scores = model.evaluate(spark.read.parquet(reviews.paths["val_path"]), batch_size=3)
    assert scores == {"loss": loss, "accuracy": pytest.approx((logits.argmax(1) == labels).numpy().mean())}


def test_empty_very_long_and_non_latin_texts_are_scored_as_the_tokenizer_has_them(model, exported):
    found = raw(model, text=ODD_TEXTS)
    np.testing.assert_allclose(found, logits_one_by_one(*exported, ODD_TEXTS), atol=1e-5)
    kept = "good " + "the " * (tiny.POSITIONS - 3)
    np.testing.assert_allclose(found[1:], raw(model, text=[kept, "хорошо 好", "[UNK] [UNK]"]), atol=1e-5)
    assert np.abs(found[2] - found[3]).max() > 1e-3


def test_a_null_text_is_an_error_a_null_prediction_or_filled(model):
    rows = pd.DataFrame({"text": ["good", None, ""]})
    with pytest.raises(ValueError, match=r"'text'.*null"):
        model.predict(rows)
    dropped = model.copy({"on_null": "drop"}).predict(rows)
    assert dropped.predictedLabel.isna().tolist() == [False, True, False]
    filled = model.copy({"on_null": {"text": ""}}).predict(rows)
    np.testing.assert_array_equal(filled.probability[1], filled.probability[2])


@pytest.mark.release
def test_a_fit_takes_odd_texts_and_refuses_or_drops_null_ones(bert, spark):
    rows = [(text, CLASSES[at % 2]) for at, text in enumerate(ODD_TEXTS)]
    whole, with_null = (
        spark.createDataFrame(each, "text string, verdict string").coalesce(1)
        for each in (rows, [*rows, (None, "bad")])
    )
    with pytest.raises(ValueError, match="'text' has 1 null"):
        classifier(bert).fit(with_null)
    estimator = classifier(bert, on_null="drop", shuffle=False, epochs=20, batch_size=4)
    first, second = estimator.fit(whole), estimator.fit(with_null)
    np.testing.assert_array_equal(weights(first.getModel()), weights(second.getModel()))
    assert [row.predictedLabel for row in second.transform(with_null).collect()] == [
        *(row[1] for row in rows),
        None,
    ]


def test_a_pair_is_regressed_on_with_weights_and_cut_at_max_length(bert, reviews, tmp_path):
    texts, others, stars = reviews.train["text"], reviews.train["text"][::-1], reviews.train["stars"]
    weight = np.linspace(0, 2, 24)
    path = write_rows(tmp_path / "pairs", text=texts, other=others, stars=stars, weight=weight)
    columns = {"text_cols": ["text", "other"], "label_cols": ["stars"], "sample_weight_col": "weight"}
    model = classifier(bert, task="regression", max_length=12, epochs=4, **columns).fit_on_parquet(
        train_path=path, val_path=path
    )
    expected = logits_one_by_one(model.getModel(), model.getTokenizer(), texts, others, max_length=12)[
        :, 0
    ].numpy()
    found = model.predict(pd.DataFrame({"text": texts, "other": others})).prediction
    np.testing.assert_allclose(found, expected, atol=1e-5)
    first, *_, last = (epoch["val_loss"] for epoch in model.getEpochMetrics())
    assert first > last == pytest.approx(np.mean(weight * (expected - stars) ** 2), rel=1e-4)


@pytest.mark.release
def test_class_weights_scale_each_rows_training_loss(bert, reviews, tmp_path):
    factors = {"good": 3.0, "bad": 1.0, "dull": 0.5}
    path = write_rows(tmp_path, **reviews.train, weight=[factors[each] for each in reviews.train["verdict"]])
    by_class, by_row, plain = (
        weights(classifier(bert, **params).fit_on_parquet(train_path=path).getModel())
        for params in ({"class_weight": factors}, {"sample_weight_col": "weight"}, {})
    )
    np.testing.assert_allclose(by_class, by_row, atol=1e-6)
    assert np.abs(by_class - plain).max() > 1e-3


@pytest.mark.release
def test_a_decoder_classifies_by_each_rows_own_last_token(gpt2, reviews):
    model = classifier(gpt2).fit_on_parquet(**reviews.paths)
    texts = reviews.val["text"]
    expected = logits_one_by_one(model.getModel(), model.getTokenizer(), [*texts, "</s>"])
    np.testing.assert_allclose(raw(model, text=[*texts, ""]), expected, atol=1e-5)


@pytest.mark.release
def test_a_lora_classifiers_adapter_brings_its_head_and_the_labels_names(bert, reviews, tmp_path):
    model = classifier(bert, peft_config={"r": 2, "use_dora": True}, epochs=3).fit_on_parquet(**reviews.paths)
    model.save_pretrained(tmp_path / "adapter")
    model.save_pretrained(tmp_path / "whole", merge=True)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "adapter" / "base")
    base = AutoModelForSequenceClassification.from_pretrained(bert, config=config)
    whole = AutoModelForSequenceClassification.from_pretrained(tmp_path / "whole")
    for network in (peft.PeftModel.from_pretrained(base, tmp_path / "adapter"), whole):
        assert network.config.id2label == dict(enumerate(CLASSES))
        expected = logits_one_by_one(network, AutoTokenizer.from_pretrained(bert), reviews.val["text"])
        np.testing.assert_allclose(raw(model, text=reviews.val["text"]), expected, atol=1e-5)
    with pytest.raises(FileExistsError, match="another folder"):
        model.save_pretrained(tmp_path / "whole")


@pytest.mark.release
def test_texts_that_a_transformation_makes_are_made_again_in_scoring(bert, reviews):
    def with_stars(batch):
        return {**batch, "words": np.where(batch["stars"] > 0, "good", "bad")}

    columns = {
        "source_cols": ["stars", "verdict"],
        "text_cols": ["words"],
        "batch_transformation_fn": with_stars,
    }
    model = classifier(bert, **columns).fit_on_parquet(**reviews.paths)
    expected = logits_one_by_one(model.getModel(), model.getTokenizer(), ["good", "bad"])
    np.testing.assert_allclose(raw(model, stars=[2.0, -1.0]), expected, atol=1e-5)


@pytest.mark.release
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_changes_the_arithmetic_and_learns(bert, reviews, model, precision):
    mixed = classifier(bert, epochs=12, mixed_precision=precision).fit_on_parquet(**reviews.paths)
    assert weights(mixed.getModel()).dtype == np.float32
    assert (weights(mixed.getModel()) != weights(model.getModel())).any()
    first, *_, last = (epoch["loss"] for epoch in mixed.getEpochMetrics())
    assert first / 2 > last == pytest.approx(model.getEpochMetrics()[-1]["loss"], rel=0.2)


@pytest.mark.release
def test_a_tuned_pipeline_is_saved_and_needs_neither_its_base_nor_pickles_of_transformers(spark, tmp_path):
    base = tiny.bert(tmp_path / "base")
    (tmp_path / "base" / "notes.txt").write_text("not for export")
    df = spark.createDataFrame(pd.DataFrame(tiny.reviews(90))).coalesce(1)
    estimator = classifier(
        base, epochs=4, peft_config=peft.LoraConfig(r=4, target_modules=["value", "dense"])
    )
    draw = torch.nn.init.normal_
    tuned = TrainValidationSplit(
        estimator=Pipeline(stages=[estimator]),
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.learning_rate, [1e-9, 0.03]).build(),
        evaluator=MulticlassClassificationEvaluator(labelCol="verdict__index", metricName="logLoss"),
        parallelism=2,
        seed=1,
    ).fit(df)
    assert torch.nn.init.normal_ is draw, "transformers patches it while a model is built"
    assert tuned.validationMetrics[1] < 0.8 * tuned.validationMetrics[0]
    tuned.bestModel.save(str(tmp_path / "pipeline"))
    estimator.save(tmp_path / "estimator")
    (tmp_path / "base").rename(tmp_path / "gone")

    assert HuggingFaceEstimator.load(tmp_path / "estimator").getPeftConfig() == {
        "r": 4,
        "target_modules": ["dense", "value"],
    }
    loaded = PipelineModel.load(str(tmp_path / "pipeline"))
    assert loaded.transform(df).collect() == tuned.transform(df).collect()
    [stage] = loaded.stages
    assert isinstance(stage, HuggingFaceModel)
    assert stage.evaluate(df) == pytest.approx(tuned.bestModel.stages[0].evaluate(df), rel=1e-5)
    parts = (path for path in (tmp_path / "pipeline").rglob("*.parquet") if "weights" not in str(path.parent))
    stored = b"".join(
        cell for path in parts for cell in pd.read_parquet(path).to_numpy().ravel() if isinstance(cell, bytes)
    )
    assert b"rebuild" in stored
    unwanted = (b"transformers.models", b"peft.", b"\x8c\ntokenizers", b"not for export")
    assert [each for each in unwanted if each in stored] == []


@pytest.mark.release
def test_a_fit_interrupted_at_every_update_stops_early_with_the_same_bits(reviews, store, tmp_path):
    wrong = reviews.train | {"verdict": np.roll(reviews.train["verdict"], 1).tolist()}
    paths = reviews.paths | {"val_path": write_rows(tmp_path / "wrong", **wrong)}
    settings = {"epochs": 9, "patience": 2, "batch_size": 4, "backward_passes_per_step": 2}
    estimator = classifier(tiny.bert(tmp_path / "base", dropout=0.1), **settings)
    whole = estimator.fit_on_parquet(**paths)
    epochs = len(whole.getEpochMetrics())
    assert whole.getBestEpoch() == epochs - 3 < 6
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=2)
    for _ in range(3 * epochs - 2):
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(3)}, **paths)
    resumed = estimator.fit_on_parquet(**paths)
    np.testing.assert_array_equal(weights(resumed.getModel()), weights(whole.getModel()))
    assert resumed.getEpochMetrics() == whole.getEpochMetrics()


@pytest.mark.release
def test_rows_of_like_length_share_a_batch_and_each_comes_once_an_epoch(bert, tmp_path):
    notes = tmp_path / "notes"

    class Noting(PlainLoader):
        def _iterate(self):
            for batch in super()._iterate():
                with notes.open("a") as file:
                    print(json.dumps([batch["id"].tolist(), batch["input_ids"].lengths.tolist()]), file=file)
                yield batch

    path, shares = write_rows(tmp_path / "rows", **tiny.reviews(240), id=range(240)), []
    for grouped in (None, []):
        read = {"source_cols": ["text", "verdict", "id"], "data_loader_class": Noting}
        classifier(bert, group_by_length=grouped, **read).fit_on_parquet(train_path=path)
        ids, lengths = np.array(list(map(json.loads, notes.read_text().splitlines()[:30]))).swapaxes(0, 1)
        assert sorted(ids.ravel()) == list(range(240))
        shares.append(lengths.sum() / (8 * lengths.max(1).sum()))
        notes.unlink()
    assert shares[0] > 0.85 and shares[1] < 0.72, "the share of real tokens in the padded batches"
