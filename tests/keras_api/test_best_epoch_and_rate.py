"""`monitor`, `patience` and `learning_rate` beside what Keras has for the same ends."""

import math

import keras
import numpy as np
import pytest
from keras.callbacks import EarlyStopping, LambdaCallback, LearningRateScheduler, SwapEMAWeights
from keras.optimizers import SGD, Adam

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.keras import BestModelCheckpoint
from tests.keras_api.fitting import assert_same_weights, eager, network, rows, train_alone

TRAIN, VAL = rows(8), rows(5, 1)


class Scores(keras.callbacks.Callback):
    """Logs a given score for each epoch, and none where that is None."""

    def __init__(self, *scores):
        super().__init__()
        self.scores = scores

    def on_epoch_end(self, epoch, logs):
        if self.scores[epoch] is not None:
            logs["score"] = self.scores[epoch]


def scored(fit, *scores, others=(), **params):
    params = {"model": eager(), "monitor": "score", "mode": "max", "batch_size": 8} | params
    return fit(TRAIN, callbacks=[Scores(*scores), *others], epochs=len(scores), **params)


def alone(steps, optimizer="sgd"):
    return train_alone(network(), TRAIN["x"], TRAIN["y"], steps, optimizer=optimizer, loss="mse")


def test_nan_never_wins_and_an_epoch_without_the_metric_does_not_count(fit):
    model = scored(fit, math.nan, 1.0, None, 0.5, 2.0, math.nan, None, 2.0, 9.0, patience=2)
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (4, 8)
    assert_same_weights(model.getModel(), alone(5))


def test_a_metric_that_is_never_a_number_warns(fit):
    with pytest.warns(UserWarning, match="No epoch had a number for 'score'"):
        model = scored(fit, math.nan, math.nan, 1.0, patience=2)
    assert model.getBestEpoch() is None
    assert_same_weights(model.getModel(), alone(2))


@pytest.mark.release
@pytest.mark.parametrize("patience", [0, 1, 3])
def test_patience_counts_as_that_of_keras_does(fit, patience):
    scores = (1.0, 2.0, 2.0, 3.0, 1.0, 3.0, 2.0, 4.0)
    callbacks = [Scores(*scores), EarlyStopping("score", patience=patience, mode="max")]
    history = eager().fit(TRAIN["x"], TRAIN["y"], epochs=len(scores), callbacks=callbacks, verbose=0).history
    assert scored(fit, *scores, patience=patience).getHistory()["score"] == history["score"]


@pytest.mark.release
def test_the_users_callback_may_stop_first_and_sees_the_best_weights_at_the_end(fit, tmp_path):
    class Saves(keras.callbacks.Callback):
        def on_train_end(self, logs):
            np.savez(tmp_path / "end.npz", *self.model.get_weights())

    others = [EarlyStopping("score", patience=1, mode="max"), Saves()]
    model = scored(fit, 1.0, 2.0, 1.0, 3.0, others=others, patience=5)
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (1, 3)
    assert_same_weights(model.getModel(), alone(2))
    with np.load(tmp_path / "end.npz") as seen:
        assert_same_weights(model.getModel(), list(seen.values()), 0)


@pytest.mark.release
def test_ranks_whose_callbacks_disagree_follow_rank_0(fit):
    def score(epoch, logs):
        import horovod_spark_ext

        logs["score"] = float(epoch if horovod_spark_ext.rank() else -epoch)

    rule = {
        "monitor": "score",
        "mode": "max",
        "patience": 1,
        "callbacks": [LambdaCallback(on_epoch_end=score)],
    }
    model = fit(TRAIN, model=eager(), backend=LocalBackend(2), batch_size=4, epochs=5, scale_lr=False, **rule)
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (0, 2)
    assert_same_weights(model.getModel(), alone(1))


@pytest.mark.release
def test_the_model_has_the_averaged_weights_that_were_validated(fit):
    averaged = eager(optimizer=SGD(0.5, use_ema=True, ema_momentum=0.8), metrics=["mae"])
    rule = {"monitor": "val_mae", "callbacks": [SwapEMAWeights()]}
    model = fit(TRAIN, VAL, model=averaged, batch_size=4, epochs=3, **rule)
    error = np.abs(np.ravel(model.getModel()(VAL["x"])) - VAL["y"]).mean()
    assert error == pytest.approx(min(model.getHistory()["val_mae"]), rel=1e-5)


@pytest.mark.release
def test_a_used_optimizer_keeps_its_state_and_a_callback_starts_from_the_new_rate(fit):
    used, expected = alone(2, Adam(0.01)), alone(2, Adam(0.01))
    halved = [LearningRateScheduler(lambda epoch, rate: rate / 2)]
    model = fit(TRAIN, model=used, learning_rate=0.2, callbacks=halved, batch_size=8)
    expected.optimizer.learning_rate = 0.1
    expected.train_on_batch(TRAIN["x"], TRAIN["y"])
    assert_same_weights(model.getModel(), expected)
    assert float(used.optimizer.learning_rate) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (
            lambda: {"learning_rate": 0.1, "optimizer": SGD(keras.optimizers.schedules.CosineDecay(0.1, 9))},
            "cannot replace the optimizer's schedule",
        ),
        (
            lambda: {"learning_rate": 0.1, "callbacks": [LearningRateScheduler(lambda epoch: 0.5)]},
            "learning_rate would have no effect",
        ),
        (lambda: {"patience": 1, "checkpoint_callback": BestModelCheckpoint()}, "Leave the callback out"),
        (
            lambda: {"patience": 1, "callbacks": [EarlyStopping(restore_best_weights=True)]},
            "Leave restore_best",
        ),
        (lambda: {"patience": 1, "optimizer": SGD(use_ema=True)}, "Add the callback SwapEMAWeights"),
        (lambda: {"monitor": "val_acc", "metrics": ["accuracy"]}, "Did you mean 'val_accuracy'"),
        (lambda: {"monitor": "val_score"}, "does not tell what is best"),
    ],
)
def test_what_would_be_ignored_is_refused_on_the_driver(fit, params, message):
    with pytest.raises(ValueError, match=message):
        fit(TRAIN, VAL, model=eager(), **params())
