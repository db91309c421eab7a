"""A fit below `num_proc` grows when slots stay free, and only then."""

import time

import numpy as np
import pytest

from horovod_spark_ext.launch import growth
from tests.contract.frameworks import Torch
from tests.elastic import strikes

TORCH = Torch()
pytestmark = pytest.mark.release


@pytest.fixture
def elastic_fit(fit, monkeypatch):
    """Fit on one to three workers. A lone one is slow."""
    monkeypatch.setattr(growth, "STEADY_SECONDS", 0.5)

    def elastic_fit(framework, name, backend, *, steps=240, pause=0.5):
        params = {"batch_size": None, "global_batch_size": 6, "dropout": 0.0, "min_num_proc": 1}
        loader = {"pause": pause, "slow_up_to": 1}
        return fit(
            framework, name, backend=backend, loader=loader, train_steps_per_epoch=steps // 2, **params
        )

    return elastic_fit


def test_a_fit_grows_inside_an_epoch_and_learns_the_same(framework, elastic_fit, caplog):
    backend = strikes.Changing(3, lambda sizes: 3 if sizes else 1)
    model, folder = elastic_fit(framework, "grown", backend)
    expected, _ = elastic_fit(framework, "whole", strikes.Changing(3, lambda sizes: 3))
    (_, before), (_, after) = strikes.launches_in(folder)
    assert backend.sizes == [1, 3] and before < 120 and before + after == 240
    assert "goes on with 3 workers in place of 1" in caplog.text and "retry" not in caplog.text
    weights = [framework.weights(each.getModel()) for each in (model, expected)]
    np.testing.assert_allclose(*weights, rtol=0, atol=1e-5)


def test_slots_that_come_and_go_are_not_taken(elastic_fit, monkeypatch):
    monkeypatch.setattr(growth, "_PAYBACK", 0)
    backend = strikes.Changing(3, lambda sizes: 3 if sizes and time.time() % 0.6 < 0.3 else 1)
    elastic_fit(TORCH, "flapping", backend, steps=24)
    assert backend.sizes == [1]


def test_a_fit_that_is_nearly_done_does_not_grow(elastic_fit, monkeypatch):
    monkeypatch.setattr(growth, "_PAYBACK", 100)
    backend = strikes.Changing(3, lambda sizes: 3 if sizes else 1)
    elastic_fit(TORCH, "ending", backend, steps=24)
    assert backend.sizes == [1]


def test_a_growth_that_cannot_start_falls_back_and_waits_twice_as_long(elastic_fit, caplog, monkeypatch):
    waits, real = [], growth.Growth
    monkeypatch.setattr(growth, "Growth", lambda *args: waits.append(args[-1]) or real(*args))
    backend = strikes.Changing(3, lambda sizes: 3 if sizes else 1, fails=lambda sizes: len(sizes) in (2, 4))
    _, folder = elastic_fit(TORCH, "refused", backend, pause=0.25, steps=480)
    assert backend.sizes == [1, 3, 1, 3, 1, 3] and waits[::2] == [0.5, 1, 2]
    assert "could not start on 3 workers" in caplog.text and "retry" not in caplog.text
    assert len(strikes.rows_in(folder)) == 480
