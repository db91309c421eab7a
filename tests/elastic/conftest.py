from functools import partial

import pytest

from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import FRAMEWORKS, Torch
from tests.elastic import strikes


class TrainFn(Torch):
    name = "train_fn"

    def parts(self, width, lr, momentum, bias, dropout):
        return {"train_fn": partial(strikes.train_fn, dropout=dropout)}


class Sharded(Torch):
    name = "sharded"

    def parts(self, *settings):
        return super().parts(*settings) | {"sharding": "full"}


@pytest.fixture(params=[*FRAMEWORKS, TrainFn(), Sharded()], ids=lambda each: each.name)
def framework(request):
    return request.param


@pytest.fixture
def fit(regression, store, tmp_path):
    """Fit two epochs of 12 steps on two workers. Returns the model, and the folder of the loader's notes."""

    def fit(framework, name, *strike, loader=None, **params):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        params = {
            "backend": LocalBackend(2),
            "batch_size": 1,
            "epochs": 2,
            "dropout": 0.3,
            "max_retries": 0,
            "data_loader_class": strikes.noting(folder, *strike, **loader or {}),
        } | params
        estimator = framework.estimator(store=store, run_id=name, **params)
        return estimator.fit_on_parquet(**regression.paths), folder

    return fit


@pytest.fixture
def check_undisturbed(fit, _undisturbed={}):  # noqa: B006
    """Assert that a fit took the steps of an undisturbed one, each once, and has its weights and metrics."""

    def check(framework, model, folder):
        if framework.name not in _undisturbed:
            _undisturbed[framework.name] = fit(framework, "undisturbed")
        expected, notes = _undisturbed[framework.name]
        assert [strikes.rows_in(folder, rank) for rank in (0, 1)] == [
            strikes.rows_in(notes, r) for r in (0, 1)
        ]
        assert len(strikes.rows_in(folder)) == 24
        assert framework.weights(model.getModel()).tolist() == framework.weights(expected.getModel()).tolist()
        assert model.getEpochMetrics() == [pytest.approx(each) for each in expected.getEpochMetrics()]

    return check
