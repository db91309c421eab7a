from types import SimpleNamespace

import pytest

from tests.contract.frameworks import write_rows
from tests.huggingface import tiny


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    return tiny.gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.llama(tmp_path_factory.mktemp("llama"))


def _rows(make, folder):
    """24 training and 7 validation rows. `paths` are keywords for `fit_on_parquet`."""
    train, val = make(24), make(7, seed=1)
    paths = {
        "train_path": write_rows(folder / "train", **train),
        "val_path": write_rows(folder / "val", **val),
    }
    return SimpleNamespace(train=train, val=val, paths=paths)


@pytest.fixture(scope="session")
def reviews(tmp_path_factory):
    return _rows(tiny.reviews, tmp_path_factory.mktemp("reviews"))


@pytest.fixture(scope="session")
def echoes(tmp_path_factory):
    return _rows(tiny.echoes, tmp_path_factory.mktemp("echoes"))
