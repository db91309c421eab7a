"""Each recipe, run from top to bottom with no names given, as a reader would paste it."""

import re
import runpy
from types import SimpleNamespace
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

from data_loaders import AsyncDataLoaderMixin
from data_loaders.petastorm.spark import SparkDatasetConverter
from horovod_spark_ext.torch import TorchModel
from tests.conftest import ROOT
from tests.contract.frameworks import Keras, Torch
from tests.huggingface import tiny
from tests.launch.jobs import InDriver
from tests.manual import run_page, runs, take

release = pytest.mark.release


@pytest.fixture
def paste(spark):
    """Runs a recipe, and returns the names that it has made."""

    def run(page, replace=(), only=None):
        run_page(f"recipes/{page}", names := {}, replace, only)
        return SimpleNamespace(**names)

    return run


def losses(model, name="loss"):
    return [each[name] for each in model.getEpochMetrics()]


def test_each_recipe_names_extras_that_exist():
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    for page in (ROOT / "docs/recipes").glob("*.md"):
        [extras] = re.findall(r'pip install "horovod-spark-ext\[(.+?)\]"', page.read_text(encoding="utf-8"))
        assert set(extras.split(",")) <= set(setup.call_args.kwargs["extras_require"]), page.name


@release
@runs("recipes/table")
def test_table(paste):
    page = paste("table")
    slow, fast = page.tuned.validationMetrics
    assert fast > slow and page.auc.evaluate(page.scored) > 0.95
    model = page.tuned.bestModel
    assert model.getClasses() == ["left", "stayed"]
    learnt, ages = model.getPreprocessing(), page.train.toPandas().age
    assert learnt.vocabularies["city"] == ["Kyiv", "Lima", "Oslo"]
    assert (learnt.means["age"], learnt.stds["age"]) == pytest.approx((ages.mean(), ages.std(ddof=0)))


@release
@runs("recipes/text")
def test_text(paste, tmp_path):
    here = [("sentence-transformers/all-MiniLM-L6-v2", tiny.bert(tmp_path / "bert"))]
    page = paste("text", [*here, ('"classifier"', repr(str(tmp_path / "classifier")))])
    rows = page.model.transform(page.new).collect()
    piped = page.classify([row.review for row in rows])
    assert [each["label"] for each in piped] == [row.predictedLabel for row in rows]
    assert [each["score"] for each in piped] == pytest.approx(
        [max(row.probability) for row in rows], abs=1e-5
    )
    with pytest.raises(ValueError, match="Call save_pretrained"):
        page.model.export_onnx(tmp_path / "model.onnx", page.new.toPandas())

    adapted = page.estimator.fit(page.reviews, {"peft_config": peft.LoraConfig(r=8), "backend": InDriver()})
    adapted.save_pretrained(folder := str(tmp_path / "adapter"))
    config = transformers.AutoConfig.from_pretrained(f"{folder}/base")
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder, config=config)
    assert sorted(network.config.label2id) == ["fresh", "rotten"]


@release
@runs("recipes/lora")
def test_lora(paste, tmp_path):
    folders = [(f'"{name}"', repr(str(tmp_path / name))) for name in ("adapter", "merged")]
    page = paste("lora", [("distilbert/distilgpt2", tiny.gpt2(tmp_path / "gpt2")), *folders])
    first, *_, last = losses(page.model, "val_loss")
    assert last < first and page.answers.first().generated_text is not None
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(str(tmp_path / "adapter"))
    merged, ids = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
        torch.arange(9)[None],
    )
    assert adapted.peft_config["default"].r == 8
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-4, rtol=0)


@release
@runs("recipes/recommender")
def test_recommender(paste):
    page = paste("recommender")
    assert page.model.transform(page.ratings).selectExpr("avg(abs(prediction - rating))").first()[0] < 1
    assert page.answers.prediction[0] > page.answers.prediction[1]
    assert [row.item for row in page.items.sort("row").collect()] == [None, *(f"item {n}" for n in range(10))]


@release
@runs("recipes/sequences")
def test_sequences(paste):
    page = paste("sequences")
    values, rows = page.model.getModel().table.weight.detach().numpy(), page.scored.collect()
    expected = [values[row.tokens[-8:]].mean() for row in rows]
    np.testing.assert_allclose([row.prediction for row in rows], expected, atol=1e-5)
    assert losses(page.model)[-1] < losses(page.model)[0] / 3


@release
@runs("recipes/images")
def test_images(paste):
    page = paste("images")
    counts = page.scored.groupBy("predictedLabel").count().collect()
    assert dict(counts) == {"red": 32, "green": 32, "blue": 32}
    assert page.model.transform(page.photos).where("predictedLabel != colour").count() == 0


@release
@runs("recipes/loader")
def test_loader(paste):
    page = paste("loader")
    # With even classes the boundary lies half way between the means. As they are, it would lie at 2.7.
    weight, bias = Torch().weights(page.model.getModel())
    assert -bias / weight == pytest.approx(0.5, abs=0.3)
    assert len(page.batches) == 10
    assert all(torch.is_tensor(each["x"]) and each["x"].shape == (32,) for each in page.batches)

    class Ahead(AsyncDataLoaderMixin, page.Balancing):
        pass

    rows = [mock.Mock(_asdict=lambda n=n: {"y": np.array([n])}) for n in range(5)]
    with Ahead(reader=iter(rows), name="validation", limit_step_per_epoch=3) as loader:
        assert [each["y"][0] for each in loader] == [0, 1, 2]


@runs("recipes/own-loop")
def test_own_loop(paste):
    model = paste("own-loop").model
    first, *others, last = losses(model, "val_loss")
    assert len(others) == 6 and last < first / 3
    np.testing.assert_allclose(Torch().weights(model.getModel()), [3, -1, 0], atol=0.3)


@release
@runs("recipes/large-model")
def test_large_model(paste):
    first, *_, last = losses(paste("large-model").model)
    assert last < 0.8 * first


@release
@runs("recipes/preemptible", only=[0])  # tests/engines runs the block that needs Horovod.
def test_preemptible(paste):
    # The session is running already, and would refuse the setting.
    model = paste("preemptible", [('.config("spark.decommission.enabled", "true")', "")], only=[0]).model
    assert model.getRunId() == "spot-1"
    np.testing.assert_allclose(Torch().weights(model.getModel()), [2, 1], atol=0.2)


@release
@runs("recipes/retraining")
def test_retraining(paste):
    page = paste("retraining")
    assert [each["epoch"] for each in page.tuesday.getEpochMetrics()][-2:] == [2, 3]
    assert losses(page.tuesday)[-2] < losses(page.monday)[0] / 2
    saved = TorchModel.load(f"{page.folder}/models/1")
    # The second day has another mean, which no later fit may learn.
    for model in (page.tuesday, page.latest, saved):
        assert model.getPreprocessing() == page.monday.getPreprocessing()


@release
@runs("recipes/serving")
def test_serving(paste):
    page = paste("serving")
    request = page.spark.createDataFrame([("Lima", 23), ("somewhere new", None)], "city string, age long")
    rows = page.trained.transform(request).collect()
    assert page.labels.tolist() == [row.predictedLabel for row in rows] == ["basic", "family"]
    for found in (page.probabilities, np.stack(page.answers.probability)):
        np.testing.assert_allclose(found, [row.probability.toArray() for row in rows], atol=1e-5)


@release
@runs("recipes/from-horovod", only=[0])  # tests/moving_in runs the block that opens saved models.
def test_from_horovod(paste):
    scored = paste("from-horovod", only=[0]).scored
    assert scored.selectExpr("max(abs(y - y__output))").first()[0] < 0.1


@pytest.mark.parametrize("framework", [Torch(), Keras()], ids=lambda framework: framework.name)
@runs("recipes/from-horovod", only=[2, 3])
def test_weights_are_carried_over(framework, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (old, _), (network, _) = framework.dense(3, 2), framework.dense(3, 2)
    names = {"old_model": SimpleNamespace(getModel=lambda: old), "network": network}
    for line in take("recipes/from-horovod", only=[2, 3]).splitlines():
        if line.endswith("# Keras") == (framework.name == "keras"):
            exec(line, names | {"numpy": np, "torch": torch})
    np.testing.assert_array_equal(framework.weights(network), framework.weights(old))


@runs("recipes/from-petastorm")
def test_from_petastorm(paste, spark):
    try:
        page = paste("from-petastorm")
    finally:
        spark.conf.unset(SparkDatasetConverter.PARENT_CACHE_DIR_URL_CONF)
    assert page.batch["image"].shape == (25, 32, 32, 3)
    assert page.batch["image"][:, 0, 0, 0].tolist() == page.batch["label"].tolist()
    assert sorted(torch.cat(page.ids).tolist()) == list(range(len(page.converter))) == list(range(1000))


@release
@runs("recipes/from-torchdistributor")
def test_from_torchdistributor(paste):
    first, second = paste("from-torchdistributor").weights
    assert first == second
    np.testing.assert_allclose(first, [[1, 1, 1]], atol=0.01)
