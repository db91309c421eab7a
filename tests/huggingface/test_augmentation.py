"""``augment_fn`` runs after the tokenizer, and the network must still see what it does to a text."""

import numpy as np
import pytest

from tests.contract.frameworks import write_rows
from tests.huggingface.plain import classifier, weights


@pytest.mark.release
def test_texts_that_augment_fn_changes_train_as_if_they_were_stored(bert, reviews, tmp_path):
    def longer(batch, rng):
        return {**batch, "text": [f"very {each}" for each in batch["text"]]}

    settings = {"shuffle": False, "class_weight": {"good": 3.0, "bad": 1.0, "dull": 0.5}}
    stored = classifier(bert, **settings).fit_on_parquet(
        train_path=write_rows(tmp_path, **longer(reviews.train, None))
    )
    augmented = classifier(bert, augment_fn=longer, **settings).fit_on_parquet(**reviews.paths)
    np.testing.assert_array_equal(weights(augmented.getModel()), weights(stored.getModel()))
