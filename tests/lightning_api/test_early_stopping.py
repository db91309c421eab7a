"""`monitor` and `patience` beside a Trainer's own settings and callbacks."""

import numpy as np
import pytest
from pytorch_lightning.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    StochasticWeightAveraging,
)

from horovod_spark_ext.common.backend import WorkerError
from tests.contract.frameworks import Lightning, numpy_sgd
from tests.lightning_api.modules import Regression, Witness

SCORES = (1.0, 2.0, 2.0, 3.0, 1.0, 3.0, 2.0, 4.0)


class Scored(Regression):
    def on_validation_epoch_end(self):
        self.log("score", SCORES[self.current_epoch])


def fit(regression, **params):
    params = {"model": Scored(), "monitor": "score", "mode": "max"} | params
    return (
        Lightning().estimator(batch_size=24, epochs=len(SCORES), **params).fit_on_parquet(**regression.paths)
    )


def check(model, regression, *, best, epochs):
    assert (model.getBestEpoch(), len(model.getEpochMetrics())) == (best, epochs)
    expected = numpy_sgd([range(24)] * (best + 1), regression.x, regression.y)
    np.testing.assert_allclose(Lightning().weights(model.getModel()), expected, atol=1e-6)


@pytest.mark.parametrize(("patience", "best", "epochs"), [(0, 1, 3), (1, 1, 3), (3, 3, 7)])
def test_patience_counts_as_lightnings_does(regression, patience, best, epochs):
    theirs = fit(
        regression, monitor=None, mode=None, callbacks=[EarlyStopping("score", 0, patience, mode="max")]
    )
    assert len(theirs.getEpochMetrics()) == epochs
    check(fit(regression, patience=patience), regression, best=best, epochs=epochs)


def test_an_epoch_that_does_not_validate_does_not_count(regression):
    model = fit(regression, patience=1, trainer_args={"check_val_every_n_epoch": 2})
    check(model, regression, best=3, epochs=6)


@pytest.mark.release
def test_max_steps_under_one_epoch_gives_the_last_weights(regression):
    estimator = Lightning().estimator(batch_size=4, shuffle=False, patience=1, trainer_args={"max_steps": 2})
    with pytest.warns(UserWarning, match="No epoch had a number for 'val_loss'"):
        model = estimator.fit_on_parquet(**regression.paths)
    expected = numpy_sgd([range(4), range(4, 8)], regression.x, regression.y)
    np.testing.assert_allclose(Lightning().weights(model.getModel()), expected, atol=1e-6)
    with pytest.raises(WorkerError, match="Did you mean 'score'"):
        fit(regression, monitor="scor", trainer_args={"max_steps": 1})


@pytest.mark.parametrize("least", ["min_epochs", "min_steps"])
def test_patience_waits_for_the_least_length(regression, least):
    check(fit(regression, patience=1, trainer_args={least: 4}), regression, best=3, epochs=5)


def test_the_users_callbacks_may_stop_first_and_save_by_another_metric(regression, tmp_path):
    saver = ModelCheckpoint(tmp_path / "saved", monitor="loss", mode="max")
    callbacks = [EarlyStopping("score", patience=1, mode="max"), saver, witness := Witness(tmp_path)]
    model = fit(regression, patience=5, callbacks=callbacks)
    check(model, regression, best=1, epochs=3)
    assert witness.of(0)["best"] == "epoch=0-step=1.ckpt"
    assert witness.of(0)["state"] == {
        name: each.tolist() for name, each in model.getModel().state_dict().items()
    }


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"callbacks": [StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging chooses the weights"),
        ({"trainer_args": {"val_check_interval": 1}}, "compare the ends of epochs"),
    ],
)
def test_settings_under_which_other_weights_are_validated_are_refused(regression, params, message):
    with pytest.raises(WorkerError, match=message):
        fit(regression, **params)
