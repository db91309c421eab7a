"""Models whose heads, padding, tokenizers or settings differ from BERT's and GPT-2's."""

import shutil

import numpy as np
import pandas as pd
import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.contract.frameworks import write_rows
from tests.huggingface import tiny
from tests.huggingface.plain import classifier, completer, logits_one_by_one, with_completions

pytestmark = pytest.mark.release

UNTRAINED = {"learning_rate": 1e-30}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.3}


def encoder(kind, bert, folder, **sizes):
    AutoTokenizer.from_pretrained(bert, model_max_length=40).save_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tiny.WORDS), pad_token_id=0, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def raw(model, texts):
    return np.stack(model.predict(pd.DataFrame({"text": texts})).rawPrediction)


def generated(model, prompts):
    return model.predict(pd.DataFrame({"prompt": prompts})).generated_text.tolist()


def test_robertas_head_of_two_layers_loads_with_its_adapter(bert, reviews, tmp_path):
    base = encoder("roberta", bert, tmp_path / "base", intermediate_size=16, **SIZES)
    model = classifier(base, peft_config={"target_modules": "all-linear"}).fit_on_parquet(**reviews.paths)
    model.save_pretrained(folder := tmp_path / "adapter")
    config, texts = transformers.AutoConfig.from_pretrained(folder / "base"), reviews.val["text"]
    for network in (
        AutoModelForSequenceClassification.from_pretrained(folder, config=config),
        peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3),
    ):
        expected = logits_one_by_one(network, model.getTokenizer(), texts)
        np.testing.assert_allclose(raw(model, texts), expected, atol=1e-5)


def test_xlnet_classifies_a_padded_row_by_its_own_last_token(bert, reviews, tmp_path):
    base = encoder(
        "xlnet", bert, tmp_path, d_model=16, n_layer=1, n_head=2, d_inner=16, initializer_range=0.3
    )
    model, texts = classifier(base).fit_on_parquet(**reviews.paths), reviews.val["text"]
    expected = logits_one_by_one(model.getModel(), model.getTokenizer(), texts, max_length=40)
    np.testing.assert_allclose(raw(model, texts), expected, atol=1e-5)


def test_a_head_that_knows_the_classes_in_another_order_keeps_their_meanings(bert, reviews, tmp_path):
    start = AutoModelForSequenceClassification.from_pretrained(
        bert, id2label={0: "GOOD", 1: "BAD", 2: "DULL"}
    )
    for part in (start, tokenizer := AutoTokenizer.from_pretrained(bert)):
        part.save_pretrained(tmp_path)
    model, texts = classifier(tmp_path, **UNTRAINED).fit_on_parquet(**reviews.paths), reviews.val["text"]
    expected = logits_one_by_one(start, tokenizer, texts)[:, [1, 2, 0]]
    np.testing.assert_allclose(raw(model, texts), expected, atol=1e-5)


@pytest.mark.parametrize("layer", ["embed_tokens", "lm_head"])
def test_an_adapter_on_one_of_two_tied_layers_is_merged_into_that_one(llama, echoes, tmp_path, layer):
    model = completer(llama, peft_config={"target_modules": [layer]}).fit_on_parquet(**echoes.paths)
    model.save_pretrained(tmp_path, merge=True)
    batch = with_completions(model.getTokenizer(), echoes.val["prompt"], echoes.val["completion"])
    with torch.no_grad():
        found = AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits
        np.testing.assert_allclose(found, model.getModel()(**batch).logits, atol=1e-4)


def test_a_sentencepiece_tokenizer_neither_adds_nor_drops_a_completions_first_space(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "base", ignore=shutil.ignore_patterns("tok*"))
    pieces = {each: at for at, each in enumerate(["<unk>", "▁", "<0x0A>", *"abXY", "▁X", "▁Y"])}
    pieces |= {f"<unused{at}>": at for at in range(len(pieces), 256)} | {"</s>": 256, "<s>": 257}
    transformers.LlamaTokenizer(pieces, [("▁", "X"), ("▁", "Y")]).save_pretrained(folder)
    path = write_rows(tmp_path / "rows", prompt=["a", "b"] * 4, completion=[" X", "X"] * 4)
    model = completer(folder, epochs=30, learning_rate=3e-3, max_new_tokens=4).fit_on_parquet(train_path=path)
    assert generated(model, ["a", "b"]) == [" X", "X"]


@pytest.mark.parametrize("columns", [{}, {"text_cols": ["whole"], "label_cols": None}], ids=["pair", "one"])
def test_the_start_and_end_tokens_of_a_template_are_not_added_again(llama, tmp_path, columns):
    losses = []
    for at, (start, end) in enumerate([("", ""), ("<s>", "</s>")]):
        rows = {"prompt": [f"{start}ab"] * 8, "completion": [f"X{end}"] * 8, "whole": [f"{start}ab{end}"] * 8}
        estimator = completer(llama, **columns, **UNTRAINED)
        model = estimator.fit_on_parquet(train_path=write_rows(tmp_path / str(at), **rows))
        losses.append(model.getEpochMetrics()[0]["loss"])
    assert losses[0] == losses[1]


def test_decoding_ignores_the_models_own_search_and_never_penalises_the_padding(gpt2, echoes, tmp_path):
    own = transformers.GenerationConfig.from_pretrained(gpt2, num_beams=3, repetition_penalty=5.0)
    own.save_pretrained(folder := shutil.copytree(gpt2, tmp_path / "base"))
    model = completer(folder, epochs=8, max_new_tokens=6).fit_on_parquet(**echoes.paths)
    network, tokenizer, prompts = model.getModel(), model.getTokenizer(), echoes.train["prompt"]
    for given in (None, {"repetition_penalty": 3.0}):
        options = {"num_beams": 1, "repetition_penalty": 1.0, "max_new_tokens": 6} | (given or {})
        alone = [network.generate(**tokenizer(each, return_tensors="pt"), **options)[0] for each in prompts]
        expected = tokenizer.batch_decode(
            [ids[len(each) :].tolist() for ids, each in zip(alone, prompts, strict=True)],
            skip_special_tokens=True,
        )
        assert generated(model.setGenerationArgs(given), prompts) == expected


def test_settings_that_cannot_be_honoured_are_refused(gpt2):
    with pytest.raises(ValueError, match="cannot have trainable_token_indices"):
        completer(gpt2, peft_config={"trainable_token_indices": [1]})
    with pytest.raises(ValueError, match="cannot have 'min_length'"):
        completer(gpt2, generation_args={"min_length": 9})
    for idle, needed in (
        ({"temperature": 0.7}, {"do_sample": True}),
        ({"length_penalty": 2}, {"num_beams": 2}),
    ):
        with pytest.raises(ValueError, match=f"no effect without '{next(iter(needed))}'"):
            completer(gpt2, generation_args=idle)
        assert completer(gpt2, generation_args=idle | needed).getGenerationArgs() == idle | needed
