"""Language models: the loss on completions, generation, LoRA and sharding, against plain transformers."""

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.huggingface import HuggingFaceModel
from tests.contract.frameworks import write_rows
from tests.huggingface import tiny
from tests.huggingface.plain import completer, killed_at, trained_by_trainer, weights, with_completions

LORA = {"r": 4, "target_modules": "all-linear"}
# No step changes a weight, so that a loss is the pretrained model's.
UNTRAINED = {"learning_rate": 1e-30}


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(
        folder
    )


def on_rows(network, tokenizer, rows):
    with torch.no_grad():
        return network.eval()(**with_completions(tokenizer, rows["prompt"], rows["completion"]))


def generated_alone(network, tokenizer, ids, **options):
    ids = torch.tensor([ids])
    found = network.generate(ids, attention_mask=torch.ones_like(ids), **{"do_sample": False} | options)
    return tokenizer.decode(found[0, ids.shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def by_trainer(gpt2, echoes, tmp_path_factory):
    """The logits after three steps on all the training rows."""
    network, tokenizer = plain(gpt2)
    batches = [with_completions(tokenizer, echoes.train["prompt"], echoes.train["completion"])] * 3
    return on_rows(
        trained_by_trainer(network, batches, tmp_path_factory.mktemp("trainer")), tokenizer, echoes.val
    )


@pytest.mark.release_except("1-1")
@pytest.mark.parametrize(("workers", "passes"), [(1, 1), (1, 3), (3, 1), (3, 2), (8, 1)])
def test_the_loss_is_a_mean_over_the_completions_tokens_of_all_ranks(
    gpt2, echoes, by_trainer, workers, passes
):
    backend = {} if workers == 1 else {"backend": LocalBackend(workers)}
    sizes = {"batch_size": 24 // workers // passes, "backward_passes_per_step": passes}
    model = completer(gpt2, epochs=3, warmup_ratio=0, **sizes, **backend).fit_on_parquet(**echoes.paths)
    found = on_rows(model.getModel(), model.getTokenizer(), echoes.val)
    np.testing.assert_allclose(found.logits, by_trainer.logits, atol=2e-3)
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(by_trainer.loss.item(), rel=1e-4)


@pytest.mark.release_except("gpt2")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_one_text_column_has_a_loss_on_all_but_its_first_token(request, kind, tmp_path):
    network, tokenizer = plain(folder := request.getfixturevalue(kind))
    texts = ["abc", "", "привет", "x" * 100_000]
    path = write_rows(tmp_path, text=texts)
    estimator = completer(
        folder, text_cols=["text"], label_cols=None, max_length=20, batch_size=3, **UNTRAINED
    )
    model = estimator.fit_on_parquet(train_path=path, val_path=path)
    rows = [
        [*(tokenizer(each)["input_ids"] or [tokenizer.bos_token_id]), tokenizer.eos_token_id][:20]
        for each in texts
    ]
    losses = [network(ids, labels=ids).loss.item() for ids in (torch.tensor([row]) for row in rows)]
    expected = np.average(losses, weights=[len(row) - 1 for row in rows])
    assert model.getEpochMetrics()[0]["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.release
def test_a_long_prompt_loses_its_start_and_a_long_completion_its_end(llama, spark):
    network, tokenizer = plain(llama)
    rows = [("abcdefghijklmnop", "XY"), ("abcdefghijklmnop", "STUVWXYZ"), ("", "好"), ("ab", "")]
    df = spark.createDataFrame(rows, "prompt string, completion string")
    model = completer(llama, max_length=12, **UNTRAINED).fit(df)
    kept = with_completions(tokenizer, ["ijklmnop", "lmnop", "", "ab"], ["XY", "STUVWXYZ", "好", ""])
    expected = network(**{name: each[:, :12] for name, each in kept.items()}).loss.item()
    assert model.evaluate(df, batch_size=3) == {"loss": pytest.approx(expected, rel=1e-5)}


@pytest.mark.release_except("gpt2")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_batch_generates_what_each_prompt_does_alone(request, kind, echoes):
    network, tokenizer = plain(folder := request.getfixturevalue(kind))
    model = completer(folder, max_new_tokens=6, **UNTRAINED).fit_on_parquet(**echoes.paths)
    prompts = [*echoes.val["prompt"], "привет 好", "", "abc" * 10_000]
    ids = [each or [tokenizer.bos_token_id] for each in tokenizer(prompts)["input_ids"]]
    start = tokenizer("")["input_ids"]
    ids[-1] = start + ids[-1][len(start) + 6 - tiny.POSITIONS :]
    for options in (None, {"num_beams": 2}):
        expected = [
            generated_alone(network, tokenizer, each, max_new_tokens=6, **options or {}) for each in ids
        ]
        found = model.setGenerationArgs(options).predict(pd.DataFrame({"prompt": prompts})).generated_text
        assert found.tolist() == expected and len(set(expected)) > 3


@pytest.mark.release
def test_a_saved_model_completes_prompts_stops_and_never_sees_the_completion(gpt2, spark, tmp_path):
    df = spark.createDataFrame(pd.DataFrame(tiny.echoes(240)))
    completer(gpt2, epochs=20, batch_size=16).fit(df).save(tmp_path / "model")
    model = HuggingFaceModel.load(tmp_path / "model").setOnNull("drop").setOutputCols(["answer"])
    rows = [("abca", "CCC"), (None, "A"), ("cb", None), ("aabbabc", "")]
    scored = model.transform(spark.createDataFrame(rows, "prompt string, completion string"))
    assert [row.answer for row in scored.collect()] == ["A", None, "BB", "CCC"]


def test_lora_trains_only_an_adapter_that_gives_the_same_logits_in_plain_peft(gpt2, echoes, tmp_path):
    model = completer(gpt2, peft_config=peft.LoraConfig(**LORA), epochs=4).fit_on_parquet(**echoes.paths)
    model.save_pretrained(tmp_path)
    base, tokenizer = plain(gpt2)
    before = on_rows(base, tokenizer, echoes.val).loss.item()
    theirs = on_rows(peft.PeftModel.from_pretrained(base, tmp_path), tokenizer, echoes.val)
    assert torch.equal(on_rows(model.getModel(), tokenizer, echoes.val).logits, theirs.logits)
    assert (
        0.9 * before > model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(theirs.loss.item(), rel=1e-5)
    )
    assert peft.PeftConfig.from_pretrained(tmp_path).base_model_name_or_path == gpt2


@pytest.mark.release
@pytest.mark.parametrize("params", [{}, {"peft_config": LORA | {"lora_dropout": 0.1}}], ids=["whole", "lora"])
def test_a_killed_worker_changes_no_bit(echoes, tmp_path, params):
    base = tiny.gpt2(tmp_path / "base", dropout=0.1)

    def fit(name, step):
        given = {"backend": LocalBackend(2), "store": Store.create(str(tmp_path / name)), **params}
        estimator = completer(base, epochs=3, batch_size=2, checkpoint_every_n_steps=2, **given)
        return estimator.setDataLoaderClass(killed_at(step, tmp_path)).fit_on_parquet(**echoes.paths)

    whole, killed = fit("whole", None), fit("retried", 10)
    assert (tmp_path / "killed").exists()
    np.testing.assert_array_equal(weights(killed.getModel()), weights(whole.getModel()))
    assert killed.getEpochMetrics() == whole.getEpochMetrics()


@pytest.mark.release
@pytest.mark.parametrize("lora", [None, LORA], ids=["whole", "lora"])
def test_a_sharded_fit_exports_one_model_with_the_logits_of_one_process(llama, echoes, spark, tmp_path, lora):
    estimator = completer(llama, peft_config=lora, epochs=3, learning_rate=1e-3, batch_size=24)
    alone = estimator.fit_on_parquet(**echoes.paths)
    in_shards = {"sharding": "full", "backend": LocalBackend(3), "batch_size": 8}
    sharded = estimator.fit_on_parquet(in_shards, **echoes.paths)
    sharded.save_pretrained(tmp_path, merge=True)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["model.safetensors"]
    network, tokenizer = plain(tmp_path)
    found, before = (on_rows(each, tokenizer, echoes.val) for each in (network, plain(llama)[0]))
    assert found.loss < before.loss - 0.1 and network.lm_head.weight is network.model.embed_tokens.weight
    np.testing.assert_allclose(
        found.logits, on_rows(alone.getModel(), tokenizer, echoes.val).logits, atol=2e-3
    )
    scores = sharded.evaluate(spark.read.parquet(echoes.paths["val_path"]), batch_size=2)
    assert scores["loss"] == pytest.approx(found.loss.item(), rel=1e-4)
    np.testing.assert_allclose(
        found.logits, on_rows(sharded.getModel(), tokenizer, echoes.val).logits, atol=1e-4
    )


@pytest.mark.release
def test_a_run_goes_on_under_a_longer_schedule_but_not_from_another_model(gpt2, llama, echoes, store):
    estimator = completer(gpt2, store=store, run_id="run", epochs=2)
    first, second = (estimator.fit_on_parquet(**echoes.paths).getEpochMetrics() for _ in range(2))
    assert [each["epoch"] for each in second] == [2, 3] and second[0]["val_loss"] < 0.95 * first[1][
        "val_loss"
    ]
    for params, named in (({"model": llama}, "pretrained weights"), ({"peft_config": LORA}, "peft_config")):
        with pytest.raises(ValueError, match=f"'run' holds the checkpoint of another.*{named}"):
            estimator.fit_on_parquet(params, **echoes.paths)
