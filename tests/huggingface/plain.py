"""Our estimators for the tiny models, and the same work in plain transformers."""

import os
import signal
from pathlib import Path

import numpy as np
import torch
import transformers

import horovod_spark_ext
from horovod_spark_ext.huggingface import HuggingFaceEstimator
from tests.contract.loaders import PlainLoader
from tests.launch.jobs import InDriver

RATE = 0.01


def classifier(model, **params):
    return _estimator(
        model, {"task": "classification", "text_cols": ["text"], "label_cols": ["verdict"]} | params
    )


def completer(model, **params):
    return _estimator(
        model, {"task": "causal-lm", "text_cols": ["prompt"], "label_cols": ["completion"]} | params
    )


def _estimator(model, params):
    defaults = {"batch_size": 8, "learning_rate": RATE, "random_seed": 0, "verbose": 0}
    defaults |= {} if "num_proc" in params else {"backend": InDriver()}
    return HuggingFaceEstimator(model=model, **defaults | params)


def weights(network):
    return np.concatenate([each.detach().numpy().ravel() for each in network.parameters()])


def logits_one_by_one(network, tokenizer, *texts, max_length=None):
    """With no padding, whose handling is what the tests check."""
    cut = {"truncation": True, "max_length": max_length or network.config.max_position_embeddings}
    with torch.no_grad():
        rows = [
            tokenizer(*([each] for each in row), return_tensors="pt", **cut)
            for row in zip(*texts, strict=True)
        ]
        return torch.cat([network.eval()(**each).logits for each in rows])


def with_completions(tokenizer, prompts, completions):
    """One padded batch, whose labels leave out the prompts."""
    starts = tokenizer(prompts)["input_ids"]
    ends = [
        [*each, tokenizer.eos_token_id]
        for each in tokenizer(completions, add_special_tokens=False)["input_ids"]
    ]
    columns = {
        "input_ids": ([start + end for start, end in zip(starts, ends, strict=True)], 0),
        "attention_mask": ([[1] * len(start + end) for start, end in zip(starts, ends, strict=True)], 0),
        "labels": ([[-100] * len(start) + end for start, end in zip(starts, ends, strict=True)], -100),
    }
    return {
        name: torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, fill)
        for name, (rows, fill) in columns.items()
    }


def trained_by_trainer(network, batches, folder, warmup_steps=0):
    """What transformers' Trainer makes of these batches, in this order, with the estimator's settings."""
    arguments = transformers.TrainingArguments(
        str(folder),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        learning_rate=RATE,
        weight_decay=0.01,
        warmup_steps=warmup_steps,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    transformers.Trainer(network, arguments, lambda rows: rows[0], list(map(dict, batches))).train()
    return network.eval()


def killed_at(step, folder):
    """A loader whose last rank dies once, as it is asked for that training batch of its process."""

    class Killed(PlainLoader):
        taken = 0

        def _iterate(self):
            for batch in super()._iterate():
                self.taken += self.name == "train"
                is_last = horovod_spark_ext.rank() == horovod_spark_ext.size() - 1
                if is_last and self.taken == step and not Path(folder, "killed").exists():
                    Path(folder, "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                yield batch

    return Killed
