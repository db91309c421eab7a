"""Adds HuggingFaceEstimator to those contract tests that ask nothing of a linear network."""

import functools
import importlib.util
import os
import tempfile

import numpy as np
import pytest

from tests.contract.frameworks import FRAMEWORKS, LR, Torch
from tests.launch.jobs import InDriver


def as_words(batch):
    """Spells the sign of each of a row's numbers."""
    return {**batch, "text": [" ".join("good" if each > 0 else "bad" for each in row) for row in batch["x"]]}


class Text(Torch):
    """A tiny BERT does the same regression."""

    name = "huggingface"

    @functools.cached_property
    def folder(self):
        return tempfile.TemporaryDirectory()

    def estimator_class(self):
        from horovod_spark_ext.huggingface import HuggingFaceEstimator

        return HuggingFaceEstimator

    def weights(self, network):
        """The last two layers', whose biases start from zeros as the other frameworks' weights do."""
        return np.concatenate(
            [Torch.weights(self, each) for each in (network.bert.pooler, network.classifier)]
        )

    def estimator(self, *, dropout=0.0, **params):
        from tests.huggingface import tiny

        defaults = {
            "model": tiny.bert(f"{self.folder.name}/{dropout}", dropout),
            "task": "regression",
            "source_cols": ["x", "y"],
            "batch_transformation_fn": as_words,
            "text_cols": ["text"],
            "label_cols": ["y"],
            "group_by_length": ["x"],
            "learning_rate": LR,
            "batch_size": 4,
            "random_seed": 0,
            "verbose": 0,
            "collective": os.environ.get("TEST_COLLECTIVE"),
            "backend": None if "num_proc" in params else InDriver(),
        }
        return self.estimator_class()(**defaults | params)


# Only the current stack has the extra, and the others forbid skips.
_TEXT = [pytest.param(Text(), marks=pytest.mark.release)] if importlib.util.find_spec("transformers") else []
with_text = pytest.mark.parametrize(
    "framework", [*FRAMEWORKS, *_TEXT], indirect=True, scope="module", ids=lambda each: each.name
)
