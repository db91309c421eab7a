"""An interrupted fit ends as the undisturbed one does. tests/keras_api has the same for Keras."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint, StochasticWeightAveraging
from torchmetrics import MeanAbsoluteError

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.stores import access
from horovod_spark_ext.training.feed import ReaderOptions
from horovod_spark_ext.training.fit_state import FitState
from tests.contract.frameworks import LR, Lightning, Torch, numpy_sgd
from tests.contract.loaders import PlainLoader
from tests.lightning_api.modules import Regression
from tests.recovery.loaders import preempted_after, take_steps
from tests.recovery.modules import Cycled, Manual, Scheduled, Thaws
from tests.recovery.networks import Noisy, steps_late

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler|ReduceLROnPlateau|learning rate scheduler)")


def plain(**params):
    model = Noisy()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return Torch().estimator(model=model, optimizer=optimizer, metrics=[MeanAbsoluteError()], **params)


def lightning(model=Scheduled, **params):
    return Lightning().estimator(model=model(), **params)


# Each with the steps between two of its checkpoints.
CASES = {
    "torch": (1, lambda: plain(epochs=2)),
    "torch, accumulating": (2, lambda: plain(epochs=2, backward_passes_per_step=2, train_steps_per_epoch=5)),
    "torch, a step of the user's": (1, lambda: plain(epochs=2, train_minibatch_fn=steps_late)),
    "torch, finite passes": (1, lambda: plain(epochs=9, batch_size=5, loader_num_epochs=2)),
    "lightning": (1, lambda: lightning(epochs=3, train_steps_per_epoch=4)),
    "lightning, validating inside an epoch": (
        1,
        lambda: lightning(lambda: Scheduled(plateau=True), epochs=2, trainer_args={"val_check_interval": 2}),
    ),
    "lightning, accumulating": (3, lambda: lightning(epochs=3, trainer_args={"accumulate_grad_batches": 3})),
    "lightning, manual": (1, lambda: lightning(Manual, epochs=2)),
    "lightning, thawing and a stop that waits": (
        1,
        lambda: lightning(Thaws, epochs=9, train_steps_per_epoch=2, trainer_args={"min_epochs": 4}),
    ),
    "lightning, max_steps": (1, lambda: lightning(epochs=9, trainer_args={"max_steps": 9})),
    "lightning, finite passes": (1, lambda: lightning(epochs=9, batch_size=5, loader_num_epochs=2)),
    "lightning, early stopping and the best": (
        1,
        lambda: lightning(
            epochs=9,
            train_steps_per_epoch=2,
            callbacks=[
                EarlyStopping("val_loss", min_delta=1e4, patience=3),
                ModelCheckpoint(monitor="val_loss"),
            ],
        ),
    ),
    "lightning, weight averaging": (
        1,
        lambda: lightning(
            lambda: Regression(dropout=0.3),
            epochs=4,
            train_steps_per_epoch=2,
            callbacks=[StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)],
        ),
    ),
}


def assert_same(model, expected):
    torch.testing.assert_close(
        model.getModel().state_dict(), expected.getModel().state_dict(), rtol=0, atol=0
    )
    assert model.getEpochMetrics() == expected.getEpochMetrics()
    assert repr(model.getHistory()) == repr(expected.getHistory())


@pytest.mark.parametrize("case", CASES)
def test_a_fit_interrupted_after_every_checkpoint_ends_with_the_same_bits(case, regression, store):
    steps, make = CASES[case]
    expected = make().fit_on_parquet({"data_loader_class": PlainLoader}, **regression.paths)
    estimator = make().setParams(
        store=store, run_id="run", checkpoint_every_n_steps=1, data_loader_class=preempted_after(steps)
    )
    model, interruptions = None, 0
    while model is None and interruptions < 20:
        try:
            model = estimator.fit_on_parquet(**regression.paths)
        except WorkerError as error:
            assert "preempted" in str(error).splitlines()[0]
            interruptions += 1
    assert 5 <= interruptions < 20
    assert_same(model, expected)


# A sum of three depends on its order.
@pytest.mark.parametrize(("make", "workers"), [(plain, 3), (lightning, 2)])
@pytest.mark.release_except("lightning")
@pytest.mark.engine
def test_several_workers_resume_inside_an_epoch_with_the_same_bits(make, workers, regression, store):
    estimator = make(epochs=2, batch_size=6 // workers, backend=LocalBackend(workers))
    expected = estimator.fit_on_parquet({"data_loader_class": PlainLoader}, **regression.paths)
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=2)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(7)}, **regression.paths)
    # Two steps are left, so this fails unless the fit goes on from the middle of its second epoch.
    assert_same(
        estimator.fit_on_parquet({"data_loader_class": preempted_after(2)}, **regression.paths), expected
    )


@pytest.mark.parametrize("framework", [Torch(), Lightning()], ids=lambda each: each.name)
def test_another_worker_count_trains_each_row_once_at_a_rescaled_rate(framework, regression, store, tmp_path):
    shared = {"epochs": 2, "batch_size": 2, "momentum": 0, "checkpoint_every_n_steps": 1}
    estimator = framework.estimator(store=store, run_id="run", **shared)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(4, tmp_path)}, **regression.paths)
    alone = take_steps(tmp_path)
    grown = {"backend": LocalBackend(2), "data_loader_class": preempted_after(None, tmp_path)}
    model = estimator.fit_on_parquet(grown, **regression.paths)
    together = take_steps(tmp_path)

    rows = [row for step in alone + together for row in step]
    assert sorted(rows[:24]) == sorted(rows[24:]) == list(range(24))
    design, weights = (
        np.c_[regression.x, np.ones(24)],
        numpy_sgd(alone, regression.x, regression.y, momentum=0),
    )
    for step in together:
        weights -= 2 * LR * 2 * design[step].T @ (design[step] @ weights - regression.y[step]) / len(step)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, atol=1e-5)
    assert [epoch["epoch"] for epoch in model.getEpochMetrics()] == [0, 1]


@pytest.mark.parametrize("batch_size", [2, 12])
def test_a_one_cycle_schedule_ends_with_the_fit_when_epochs_change_length(regression, store, batch_size):
    estimator = lightning(Cycled, epochs=4, store=store, run_id="run", checkpoint_every_n_steps=1)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(9)}, **regression.paths)
    model = estimator.fit_on_parquet({"batch_size": batch_size}, **regression.paths)
    rates = [epoch["rate"] for epoch in model.getEpochMetrics()]
    assert rates[1] > rates[2] > rates[3] == pytest.approx(0.1 / 25 / 1e4)


def test_a_fit_that_died_after_its_last_checkpoint_still_averages_its_weights(regression, store):
    _, make = CASES["lightning, weight averaging"]
    estimator = make().setParams(store=store, run_id="run")
    expected = estimator.fit_on_parquet(**regression.paths)
    record, plain_copy = (f"{store.get_run_path('run')}/{name}" for name in ("run.json", "checkpoint.ckpt"))
    last = store.read(plain_copy)
    store.write_text(record, json.dumps(json.loads(store.read(record)) | {"finished": False}))
    access.delete(store, plain_copy)
    assert_same(estimator.fit_on_parquet(**regression.paths), expected)
    assert store.read(plain_copy) == last


def test_the_cursor_leaves_the_rows_that_ranks_keep_back_for_a_finite_streams_last_step(store):
    """25 rows on two ranks at batch 4 come as 8, 8, 7 and 2."""
    train = SimpleNamespace(num_rows=25, is_shuffled_copy=False)
    reader_options = ReaderOptions(train=train, val=None, batch_size=4, train_steps=9, passes=1)
    job = SimpleNamespace(
        reader_options=reader_options,
        run=SimpleNamespace(fit_number=1, run_id="run", row_samples=()),
        early_stopping=None,
        lr_scale=1,
        epochs=1,
        verbose=0,
    )
    job.data_module = None
    fit_state, rows = FitState(job, SimpleNamespace(rank=0, size=2), None), []
    for step in (1, 2, 3, 4):
        fit_state.advance_to(step)
        rows.append(fit_state.state_dict()["rows_trained"])
    assert rows == [8, 16, 23, 25]
