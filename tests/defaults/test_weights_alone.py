"""A further fit of trained weights keeps the vocabulary that their rows stand for, or is refused."""

import pandas as pd
import pytest
import torch

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.torch import TorchEstimator
from tests.launch.jobs import InDriver

KNOWN, LATER = ["Lima", "Oslo"], ["Bern", "Lima", "Oslo"]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = torch.nn.Embedding(4, 2), torch.nn.Linear(2, 1)

    def forward(self, categorical):
        return self.head(self.table(categorical[:, 0]))


def keras_network():
    import keras

    layers = keras.Input((1,), dtype="int64"), keras.layers.Embedding(4, 2), keras.layers.Flatten()
    return keras.Sequential([*layers, keras.layers.Dense(1)])


def with_weights_of(trained):
    if isinstance(trained, Network):
        (network := Network()).load_state_dict(trained.state_dict())
    else:
        (network := keras_network()).set_weights(trained.get_weights())
    return network


def estimator(library="torch", **params):
    if library == "keras":
        from horovod_spark_ext.keras import KerasEstimator as kind
    else:
        kind = TorchEstimator
    shared = {"categorical_cols": ["city"], "label_cols": ["y"], "task": "regression", "batch_size": 4}
    return kind(**{"backend": InDriver(), "verbose": 0} | shared | params)


@pytest.fixture
def fit(tmp_path):
    def fit(estimator, cities):
        pd.DataFrame({"city": cities * 4, "y": 1.0}).to_parquet(path := tmp_path / f"{len(cities)}.parquet")
        return estimator.fit_on_parquet(train_path=path)

    return fit


def vocabulary(model):
    return list(model.getPreprocessing().vocabularies["city"])


@pytest.mark.parametrize("library", ["torch", pytest.param("keras", marks=pytest.mark.release)])
def test_copied_weights_keep_their_vocabulary_and_an_untrained_twin_learns_its_own(fit, library):
    build = keras_network if library == "keras" else Network
    first = fit(estimator(library, model=build()), KNOWN)
    trained = first.getModel()
    assert vocabulary(fit(estimator(library, model=with_weights_of(trained)), LATER)) == KNOWN
    assert vocabulary(fit(estimator(library, model=build()), LATER)) == LATER

    built = estimator(library, model_fn=lambda: with_weights_of(trained))
    with pytest.raises((ValueError, WorkerError), match=r"preprocessing=model.getPreprocessing\(\)"):
        fit(built, LATER)
    assert vocabulary(fit(built, KNOWN)) == KNOWN
    assert vocabulary(fit(built.setPreprocessing(first.getPreprocessing()), LATER)) == KNOWN


def test_a_given_preprocessing_is_saved_and_must_suit_the_columns_and_the_run(fit, store, tmp_path):
    known, later = (fit(estimator(model=Network()), each).getPreprocessing() for each in (KNOWN, LATER))
    estimator(model=Network(), preprocessing=known).save(str(tmp_path / "saved"))
    loaded = TorchEstimator.load(str(tmp_path / "saved")).setParams(backend=InDriver(), store=store)
    assert vocabulary(fit(loaded.setRunId("run"), LATER)) == vocabulary(fit(loaded, LATER)) == KNOWN

    with pytest.raises(ValueError, match="was trained with other vocabularies"):
        fit(loaded.copy({"preprocessing": later}), LATER)
    with pytest.raises(ValueError, match="preprocessing has the columns"):
        fit(loaded.copy({"categorical_cols": ["town"]}), LATER)
