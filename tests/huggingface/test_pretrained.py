"""Where a model comes from, and the mistakes that are refused before any rows are staged."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pandas as pd
import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.huggingface import HuggingFaceEstimator, HuggingFaceModel
from tests.huggingface.plain import classifier, completer, logits_one_by_one, weights
from tests.s3_server import s3  # noqa: F401

COMMIT = "c0ffee" + "0" * 34
OWN_CODE = """
from transformers import BertConfig, BertForSequenceClassification

class OwnConfig(BertConfig):
    model_type = "own"

class OwnClassifier(BertForSequenceClassification):
    config_class = OwnConfig

    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.logits = outputs.logits + 100
        return outputs
"""


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """The hub's client sees only this folder."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def df(spark, reviews):
    return spark.read.parquet(reviews.paths["train_path"])


@pytest.fixture
def with_code(bert, tmp_path):
    folder = Path(shutil.copytree(bert, tmp_path / "with_code"))
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForSequenceClassification": "own.OwnClassifier"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_name_that_cannot_be_fetched_fails_before_staging(df, store):
    with pytest.raises(OSError, match=r"'nobody/nothing' is no folder.*could not be fetched.*HF_TOKEN"):
        classifier("nobody/nothing", store=store).fit(df)
    assert not store.exists(store.prefix_path)


@pytest.mark.release
def test_workers_get_a_named_model_through_the_store_and_its_adapter_names_it(bert, reviews, hub_cache, s3):  # noqa: F811
    shutil.copytree(bert, hub_cache / "models--us--tiny" / "snapshots" / COMMIT)
    (refs := hub_cache / "models--us--tiny" / "refs").mkdir()
    (refs / "v1").write_text(COMMIT)
    estimator = classifier("us/tiny", revision="v1", peft_config={"r": 2})
    expected = weights(estimator.fit_on_parquet(**reviews.paths).getModel())

    class LosingTheCache(LocalBackend):
        def run(self, *args, **kwargs):
            shutil.rmtree(hub_cache)
            return super().run(*args, **kwargs)

    store = Store.create(s3.folder(), storage_options=s3.storage_options)
    backend = LosingTheCache(1, {"HF_HUB_OFFLINE": "1"})
    model = estimator.fit_on_parquet({"store": store, "backend": backend}, **reviews.paths)
    np.testing.assert_allclose(weights(model.getModel()), expected, atol=1e-3)
    model.save_pretrained(hub_cache.with_name("adapter"))
    config = peft.PeftConfig.from_pretrained(hub_cache.with_name("adapter"))
    assert (config.base_model_name_or_path, config.revision) == ("us/tiny", COMMIT)


def test_a_models_own_code_does_not_run_unless_asked_for(with_code, df, store):
    (with_code / "own.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ValueError, match=r"comes with Python code.*trust_remote_code=True"):
        classifier(with_code, store=store).fit(df)
    assert not store.exists(store.prefix_path)


@pytest.mark.release
def test_trusted_code_travels_with_the_model(with_code, df, tmp_path):
    backend = LocalBackend(1, {"HF_MODULES_CACHE": str(tmp_path / "modules")})
    classifier(with_code, trust_remote_code=True, backend=backend).fit(df).save(tmp_path / "model")
    shutil.rmtree(with_code)
    model = HuggingFaceModel.load(tmp_path / "model")
    model.save_pretrained(tmp_path / "exported")
    network = AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "exported", trust_remote_code=True
    )
    rows = model.transform(df).collect()
    expected = logits_one_by_one(network, model.getTokenizer(), [row.text for row in rows])
    assert expected.min() > 90
    np.testing.assert_allclose([row.rawPrediction for row in rows], expected, atol=1e-3)


@pytest.mark.release
def test_weights_in_torchs_format_load_and_ones_of_another_shape_are_refused(bert, reviews, tmp_path):
    folder = Path(shutil.copytree(bert, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors")))
    state = AutoModel.from_pretrained(bert).state_dict()
    torch.save(state, folder / "pytorch_model.bin")
    new, old = (classifier(each).fit_on_parquet(**reviews.paths).getModel() for each in (bert, folder))
    np.testing.assert_array_equal(weights(old), weights(new))
    torch.save(
        state | {"embeddings.word_embeddings.weight": torch.zeros(3, 16)}, folder / "pytorch_model.bin"
    )
    with pytest.raises(WorkerError, match=r"no weights that fit 1 tensors.*word_embeddings"):
        classifier(folder).fit_on_parquet(**reviews.paths)


@pytest.mark.parametrize(
    ("left_out", "message"), [("tok*", "no tokenizer"), ("*.safetensors", "the weights")]
)
def test_a_folder_that_lacks_a_part_is_refused(bert, df, tmp_path, left_out, message):
    folder = shutil.copytree(bert, tmp_path / "part", ignore=shutil.ignore_patterns(left_out))
    with pytest.raises(FileNotFoundError, match=message):
        classifier(folder).fit(df)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"task": None}, "needs task"),
        ({"text_cols": None}, "needs text_cols"),
        ({"text_cols": ["text"] * 3}, "one text column or a pair"),
        ({"label_cols": None}, "one label column"),
        ({"task": "causal-lm", "text_cols": ["text", "verdict"]}, "name the completion in label_cols"),
        ({"task": "causal-lm"}, "bert model, which cannot be trained for task='causal-lm'"),
        ({"max_length": 49}, "takes from 4 to 48 tokens"),
        ({"revision": "v1"}, "is a folder"),
        ({"feature_cols": ["stars"]}, "takes no feature_cols. Name the texts in text_cols"),
        ({"loss": torch.nn.MSELoss()}, "takes no loss"),
        ({"scale_lr": True}, "never scaled"),
        ({"peft_config": {"target_modules": ["absent"]}}, "absent"),
        ({"peft_config": {"task_type": "CAUSAL_LM"}}, "task is 'classification'"),
        ({"peft_config": {"init_lora_weights": "pissa"}}, "changes the pretrained weights"),
        ({"peft_config": peft.IA3Config()}, "must be a peft.LoraConfig"),
        ({"generation_args": {"beams": 2}}, "cannot have 'beams'"),
        ({"warmup_ratio": 1}, "not including 1"),
    ],
)
def test_a_mistake_is_named_before_staging(bert, df, store, params, message):
    with pytest.raises(ValueError, match=message):
        classifier(bert, store=store, **params).fit(df)
    assert not store.exists(store.prefix_path)


def test_other_mistakes_are_named_too(bert, gpt2, reviews, echoes):
    with pytest.raises(ValueError, match="a folder that save_pretrained wrote"):
        HuggingFaceEstimator(model=torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="leaves no room for a prompt"):
        completer(gpt2, max_new_tokens=47).fit_on_parquet(**echoes.paths)
    with pytest.raises(ValueError, match="'stars' must hold one text in each row"):
        classifier(bert, text_cols=["stars"]).fit_on_parquet(**reviews.paths)
    with pytest.warns(UserWarning, match="max_new_tokens has no effect"):
        model = classifier(bert, max_new_tokens=3).fit_on_parquet(**reviews.paths)
    with pytest.raises(ValueError, match="'text' must hold one text in each row"):
        model.predict(pd.DataFrame({"text": [1.5]}))
