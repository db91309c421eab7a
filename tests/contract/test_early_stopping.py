"""`monitor`, `mode` and `patience`: a fit stops early, and returns its best epoch."""

import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from tests.contract import loaders
from tests.contract.frameworks import numpy_sgd, squared_errors, write_rows
from tests.contract.test_runs import NeverStarts
from tests.contract.with_text import with_text
from tests.recovery.loaders import preempted_after

ROWS, STEPS, BEST = 24, 2, 2


@pytest.fixture(scope="module")
def overfit(regression, tmp_path_factory):
    """Each step has every row, and the validation labels are close to what the third epoch predicts."""
    weights = [
        numpy_sgd([range(ROWS)] * STEPS * epochs, regression.x, regression.y) for epochs in range(1, 10)
    ]
    x = regression.val_x
    y = (x @ weights[BEST][:-1] + weights[BEST][-1] + 0.01).astype(np.float32)
    losses = [squared_errors(each, x, y).mean() for each in weights]
    assert np.argmin(losses) == BEST
    paths = regression.paths | {"val_path": write_rows(tmp_path_factory.mktemp("val"), x=x, y=y)}
    return SimpleNamespace(weights=weights, losses=losses, paths=paths)


def fit(framework, data, workers=1, **params):
    if workers > 1:
        params = {"backend": LocalBackend(workers), "scale_lr": False} | params
    params = {"epochs": 9, "batch_size": ROWS // workers, "train_steps_per_epoch": STEPS} | params
    return framework.estimator(**params).fit_on_parquet(**data.paths)


def epochs_of(model):
    return [each["epoch"] for each in model.getEpochMetrics()]


def check_epoch(framework, model, overfit, epoch):
    assert model.getBestEpoch() == epoch
    np.testing.assert_allclose(framework.weights(model.getModel()), overfit.weights[epoch], atol=1e-5)


@pytest.fixture(scope="module")
def stopped(framework, overfit):
    return fit(framework, overfit, patience=2)


def test_patience_ends_the_fit_and_the_model_has_the_best_epochs_weights(framework, overfit, stopped):
    check_epoch(framework, stopped, overfit, BEST)
    losses = [each["val_loss"] for each in stopped.getEpochMetrics()]
    assert losses == pytest.approx(overfit.losses[: BEST + 3], rel=1e-2)


@pytest.mark.release_except("torch")
def test_a_loaded_model_knows_its_epoch_and_plots_it(framework, overfit, stopped, spark, tmp_path):
    from matplotlib import pyplot

    stopped.save(str(tmp_path / "model"))
    model = framework.model_class().load(str(tmp_path / "model"))
    check_epoch(framework, model, overfit, BEST)
    assert model.plot_history().get_suptitle().startswith("Best epoch: 3, with val_loss 0.0001")
    assert model.plot_history(monitor="loss").get_suptitle().startswith("Best epoch: 5, with loss")
    pyplot.close("all")


@pytest.mark.engine
@pytest.mark.release_except("torch-3")
@pytest.mark.parametrize("workers", [3, 8])
def test_all_ranks_stop_together_with_the_result_of_one_process(framework, overfit, workers, store):
    model = fit(framework, overfit, workers, patience=1, store=store)
    check_epoch(framework, model, overfit, BEST)
    assert epochs_of(model) == [0, 1, 2, 3]


@pytest.mark.release_except("torch")
def test_a_monitor_alone_runs_every_epoch_and_a_store_need_keep_no_runs(framework, overfit, tmp_path, capfd):
    from matplotlib import pyplot

    store = Store.create(str(tmp_path), save_runs=False)
    model = fit(framework, overfit, monitor="loss", mode="max", epochs=3, store=store, verbose=1)
    check_epoch(framework, model, overfit, 0)
    assert epochs_of(model) == [0, 1, 2]
    assert "The model has the weights of epoch 1, with loss" in capfd.readouterr().out
    assert model.plot_history().get_suptitle().startswith("Best epoch: 1, with loss")
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    pyplot.close("all")


@pytest.mark.release_except("torch")
def test_a_tie_is_no_improvement_and_a_patience_of_0_waits_for_one(framework, overfit):
    model = fit(framework, overfit, lr=0.0, patience=0)
    assert (model.getBestEpoch(), epochs_of(model)) == (0, [0, 1])


@pytest.mark.release_except("torch")
def test_the_best_epoch_has_its_own_batch_norm_statistics(framework, overfit):
    def state(**params):
        return framework.state(fit(framework, overfit, **framework.normalized_parts(), **params).getModel())

    best, first, last = state(epochs=3, monitor="val_loss", mode="max"), state(epochs=1), state(epochs=3)
    np.testing.assert_array_equal(best, first)
    assert (best != last).mean() > 0.9


@pytest.mark.release_except("torch")
def test_a_fit_interrupted_at_every_step_gives_the_same_bits(framework, overfit, store):
    settings = framework.normalized_parts(dropout=0.1) | {"patience": 2}
    whole = fit(framework, overfit, **settings)
    assert 0 < whole.getBestEpoch() == len(epochs_of(whole)) - 3
    settings |= {"store": store, "run_id": "run", "checkpoint_every_n_steps": 1}
    for _ in range(STEPS * len(epochs_of(whole)) - 2):
        with pytest.raises(WorkerError, match="preempted"):
            fit(framework, overfit, data_loader_class=preempted_after(1), **settings)
    resumed = fit(framework, overfit, **settings)
    # A driver that died after the last checkpoint has nothing left to train.
    record = f"{store.get_run_path('run')}/run.json"
    store.write_text(record, json.dumps(json.loads(store.read(record)) | {"finished": False}))
    for model in (resumed, fit(framework, overfit, **settings)):
        np.testing.assert_array_equal(framework.state(model.getModel()), framework.state(whole.getModel()))
        assert model.getEpochMetrics() == whole.getEpochMetrics()
        assert model.getBestEpoch() == whole.getBestEpoch()


def killed_at(steps, folder):
    """Rank 1 is killed once at each of these steps of the run, counted from 0."""

    class Killed(loaders.PlainLoader):
        def _iterate(self):
            for batch in super()._iterate():
                if self.name == "train" and horovod_spark_ext.rank() == 1:
                    done = len(list(folder.glob("step-*")))
                    if done in steps and not (folder / f"kill-{done}").exists():
                        (folder / f"kill-{done}").touch()
                        os.kill(os.getpid(), signal.SIGKILL)
                    (folder / f"step-{done}").touch()
                yield batch

    return Killed


@pytest.mark.release
def test_workers_killed_before_at_and_after_the_best_epoch_change_no_bit(framework, overfit, tmp_path):
    def two_workers(*steps):
        (folder := tmp_path / str(len(steps))).mkdir()
        loader, store = killed_at(steps, folder), Store.create(str(folder / "store"))
        model = fit(framework, overfit, 2, patience=3, data_loader_class=loader, store=store, max_retries=4)
        assert len(list(folder.glob("kill-*"))) == len(steps)
        return model

    whole, killed = two_workers(), two_workers(3, 6, 8, 11)
    check_epoch(framework, killed, overfit, BEST)
    np.testing.assert_array_equal(framework.weights(killed.getModel()), framework.weights(whole.getModel()))
    assert killed.getEpochMetrics() == whole.getEpochMetrics()


def test_a_later_fit_goes_on_from_the_last_epoch_and_must_beat_the_best(framework, overfit, store, capfd):
    run = {"store": store, "run_id": "run", "patience": 2}
    fit(framework, overfit, epochs=4, **run)
    second = fit(framework, overfit, verbose=1, **run)
    assert epochs_of(second) == [4], "four epochs and then more are one longer fit"
    assert "goes on from the run's last epoch, 4, and not from its best, 3." in capfd.readouterr().out
    third = fit(framework, overfit, **run)
    assert epochs_of(third) == [5, 6], "patience starts afresh after it has ended a fit"
    assert third.getEpochMetrics()[-1]["val_loss"] == pytest.approx(overfit.losses[6], rel=1e-3)
    for model in (second, third):
        check_epoch(framework, model, overfit, BEST)
    plain = fit(framework, overfit, epochs=1, **run | {"patience": None})
    assert plain.getBestEpoch() is None
    np.testing.assert_allclose(framework.weights(plain.getModel()), overfit.weights[7], atol=1e-5)


@pytest.mark.release_except("torch")
def test_a_best_score_does_not_count_on_other_validation_rows(framework, overfit, regression, store):
    run = {"store": store, "run_id": "run", "monitor": "val_loss"}
    fit(framework, overfit, epochs=4, **run)
    model = fit(framework, regression, epochs=2, **run)
    losses = [squared_errors(each, regression.val_x, regression.val_y).mean() for each in overfit.weights]
    check_epoch(framework, model, overfit, min((4, 5), key=losses.__getitem__))


@pytest.mark.release_except("torch")
def test_an_interrupted_fit_under_another_rule_warns_and_chooses_from_there(framework, overfit, store):
    run = {"store": store, "run_id": "run", "epochs": 6}
    with pytest.raises(WorkerError, match="preempted"):
        fit(framework, overfit, patience=5, data_loader_class=preempted_after(4 * STEPS + 1), **run)
    with pytest.warns(UserWarning, match="chosen among those after epoch 4"):
        model = fit(framework, overfit, monitor="loss", mode="max", **run)
    check_epoch(framework, model, overfit, 4)


@with_text
def test_a_name_that_no_epoch_has_is_refused_with_those_that_it_has(framework, overfit):
    # Only a worker can know what a LightningModule logs.
    error, backend = (
        (WorkerError, {}) if framework.name == "lightning" else (ValueError, {"backend": NeverStarts()})
    )
    with pytest.raises(error, match=r"'valid_loss'.*\['loss', 'val_loss'\]. Did you mean 'val_loss'"):
        fit(framework, overfit, monitor="valid_loss", **backend)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"patience": 1}, "chosen by 'val_loss', but there is no validation data"),
        ({"mode": "max", "validation": 0.5}, "highest val_loss. Name your metric in monitor"),
    ],
)
@with_text
def test_a_rule_that_cannot_work_is_refused_before_any_worker_starts(framework, regression, params, message):
    estimator = framework.estimator(backend=NeverStarts(), **params)
    with pytest.raises(ValueError, match=message):
        estimator.fit_on_parquet(train_path=regression.paths["train_path"])
