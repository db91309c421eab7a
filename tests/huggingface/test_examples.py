"""The examples with a user's own file, on the tiny models."""

import pandas as pd
import peft
import pytest
import transformers

from tests.huggingface import tiny
from tests.manual import script

pytestmark = pytest.mark.release


def test_the_classification_example_takes_a_users_file(spark, bert, tmp_path):
    pd.DataFrame(tiny.reviews(300)).to_csv(path := tmp_path / "own.csv", index=False)
    given = f"{path} --label verdict --model {bert} --epochs 6 --learning-rate 0.01 --output {tmp_path}/out"
    assert script("examples/text_classification.py")["main"](spark, given.split()) > 0.9
    assert "dull" in transformers.AutoConfig.from_pretrained(tmp_path / "out").label2id


def test_the_lora_example_takes_a_users_file(spark, gpt2, tmp_path):
    rows = pd.DataFrame(tiny.echoes(300)).rename(columns={"prompt": "q", "completion": "a"})
    rows.to_json(path := tmp_path / "own.jsonl", orient="records", lines=True)
    given = f"{path} --prompt q --completion a --model {gpt2} --output {tmp_path}/out"
    first, second = script("examples/lora.py")["main"](spark, given.split())
    assert (
        second < first and peft.PeftConfig.from_pretrained(tmp_path / "out").base_model_name_or_path == gpt2
    )
