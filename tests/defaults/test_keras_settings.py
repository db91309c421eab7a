"""What a Keras user sets takes effect or is refused, and a fit that diverges is an error."""

import socket
from dataclasses import replace

import keras
import numpy as np
import pytest
from keras import layers, ops

from horovod_spark_ext import DivergedError
from horovod_spark_ext.common.datamodule import DataModule
from horovod_spark_ext.keras import BestModelCheckpoint, KerasModel
from horovod_spark_ext.keras.callbacks import LearningRateWarmupCallback
from tests.defaults.test_keras_maths import constant_gradient, linear, rmse
from tests.keras_api.fitting import Fitter, InDriver, assert_same_weights, eager, network, rows

DATA = rows(8)
SGD = keras.optimizers.SGD


@pytest.fixture
def fit(tmp_path):
    return Fitter(tmp_path)


def eager_linear(rate):
    model = linear()
    model.compile(SGD(rate), "mse", run_eagerly=True)
    return model


class Blended(keras.Model):
    """Its `compile` keeps one argument under its own name, one under another, and one in the optimizer."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.head = layers.Dense(1, kernel_initializer="ones")

    def compile(self, alpha, power=2, rate=0.01, **arguments):
        super().compile(**{"optimizer": SGD(rate), "run_eagerly": True, **arguments})
        self.alpha, self.exponents = alpha, [power]
        self.spread = keras.metrics.Mean(name="spread")

    def call(self, x):
        return self.head(x * self.alpha)

    def compute_loss(self, x, y, predicted, sample_weight=None):
        self.spread.update_state(ops.abs(predicted))
        return ops.mean(ops.abs(y - predicted) ** self.exponents[0])


class SimplyBlended(Blended):
    def call(self, x):
        return self.head(x)

    def compile(self, optimizer, alpha=1.0):
        keras.Model.compile(self, optimizer, run_eagerly=True)
        self.alpha = alpha

    def compute_loss(self, x, y, predicted, sample_weight=None):
        return self.alpha * ops.mean((y - predicted) ** 2)


def test_a_models_own_compile_arguments_hold_in_the_fit_and_in_the_fitted_model(fit):
    model = Blended()
    model.compile(0.25, power=3, rate=0.5)
    arguments = {"batch_size": 8, "epochs": 2}

    fitted = fit(DATA, model=model, **arguments)
    again = fit(DATA, model=fitted.getModel(), **arguments)

    for each in (fitted, again):
        history = model.fit(DATA["x"], DATA["y"][:, None], verbose=0, **arguments).history
        assert_same_weights(each.getModel(), model, 1e-6)
        assert each.getHistory()["spread"] == pytest.approx(history["spread"], rel=1e-5)
    outputs = (ops.convert_to_numpy(each(DATA["x"])) for each in (again.getModel(), model))
    np.testing.assert_allclose(*outputs, atol=1e-6)


def test_the_estimators_optimizer_joins_a_models_own_compile_arguments(fit):
    model = SimplyBlended()
    model(DATA["x"])
    model.compile("adam", alpha=0.25)

    fitted = fit(DATA, model=model, optimizer=SGD(0.5), batch_size=8)

    model.compile(SGD(0.5), alpha=0.25)
    model.train_on_batch(DATA["x"], DATA["y"][:, None])
    assert_same_weights(fitted.getModel(), model, 1e-6)
    with pytest.raises(ValueError, match=r"'alpha'.*Compile the model yourself"):
        fit(DATA, model=Blended(), optimizer="sgd")


def test_a_frozen_batch_norm_and_a_singly_frozen_weight_stay(fit):
    model = network(layers.BatchNormalization(trainable=False))
    model.layers[0].kernel.trainable = False
    model.compile(SGD(0.5, momentum=0.5), "mse", run_eagerly=True)

    trained = fit(DATA, model=model, epochs=2).getModel()

    same = [np.array_equal(*pair) for pair in zip(trained.get_weights(), model.get_weights(), strict=True)]
    assert same == [True, False, True, True, True, True, False, False]
    assert not trained.layers[0].kernel.trainable


class Halts(keras.callbacks.Callback):
    def __init__(self, optimizer, weight):
        super().__init__()
        self.optimizer, self.weight = optimizer, weight

    def on_train_begin(self, logs=None):
        self.optimizer.learning_rate = 0.0
        self.weight.assign([7.0])


def test_a_callback_that_holds_the_optimizer_or_a_weight_reaches_those_that_train(fit):
    model, optimizer = eager_linear(1.0), SGD(0.5)

    fitted = fit(DATA, model=model, optimizer=optimizer, callbacks=[Halts(optimizer, model.layers[0].bias)])

    assert_same_weights(fitted.getModel(), [np.zeros((3, 1)), [7.0]], 0)


def test_a_diverged_fit_is_an_error_that_keeps_the_last_good_files_and_a_lower_rate_mends_it(fit, tmp_path):
    path, saver = fit.write(DATA), keras.callbacks.ModelCheckpoint(tmp_path / "last.keras", save_freq=1)
    arguments = {"batch_size": 8, "run_id": "steep", "epochs": 40, "callbacks": [saver]}

    with pytest.raises(DivergedError, match=r"has grown.*step 1 of epoch \d"):
        fit(path, model=eager_linear(30.0), **arguments)

    (checkpoint,) = fit.store.get_checkpoints("steep", suffix=".keras")
    kept = keras.models.load_model(fit.store.get_localized_path(checkpoint))
    assert_same_weights(kept, keras.models.load_model(tmp_path / "last.keras"), 0)
    done = int(kept.optimizer.iterations)
    arguments |= {"epochs": done + 2, "train_steps_per_epoch": 30, "callbacks": []}
    losses = fit(path, model=eager_linear(0.2), **arguments).getHistory()["loss"]
    assert losses[-1] < losses[-2] < np.inf


@pytest.mark.release
def test_a_diverged_fit_with_momentum_loses_the_speed_of_its_old_rate(fit):
    path, arguments = fit.write(DATA), {"model": eager_linear(1.0), "batch_size": 8, "run_id": "heavy"}
    with pytest.raises(DivergedError, match="keeps its last good checkpoint"):
        fit(path, optimizer=SGD(30.0, momentum=0.8), epochs=20, **arguments)

    fitted = fit(path, optimizer=SGD(0.03, momentum=0.8), epochs=25, train_steps_per_epoch=8, **arguments)

    best = np.linalg.lstsq(np.c_[DATA["x"], np.ones(8)], DATA["y"], rcond=None)[0]
    assert_same_weights(fitted.getModel(), [best[:3, None], best[3:]], 0.1)


def spoiling(batch):
    return {**batch, "x": np.where(batch["y"][:, None] == 5, np.nan, batch["x"]).astype("float32")}


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_loss_that_is_not_finite_is_refused_with_its_step(fit, precision):
    arguments = {"batch_size": 2, "shuffle": False, "batch_transformation_fn": spoiling}
    with pytest.raises(DivergedError, match="not finite at step 3 of epoch 1"):
        fit({**DATA, "y": np.arange(8.0)}, model=eager(), mixed_precision=precision, **arguments)


def test_a_weight_that_the_last_step_spoils_is_refused_and_one_that_was_infinite_is_not(fit):
    def steep(y, predicted):
        return ops.sqrt(ops.abs(predicted))  # It is 0 at the start, where its gradient is not finite.

    with pytest.raises(DivergedError, match="weight is no longer finite"):
        fit(DATA, model=eager_linear(0.1), loss=steep)
    model = eager(layers.BatchNormalization(trainable=False, moving_variance_initializer="ones"))
    model.layers[1].moving_variance.assign([np.inf, 1, 1, 1])
    assert np.isfinite(fit(DATA, model=model).getHistory()["loss"]).all()


def test_a_fit_of_no_epochs_gives_the_untrained_network_built(fit):
    class NoEpochs(type(fit.estimator())):
        def _job(self, *arguments, **keywords):
            return replace(super()._job(*arguments, **keywords), epochs=0)

    model = keras.Sequential([layers.Dense(1, kernel_initializer="ones")])
    arguments = {"feature_cols": ["x"], "label_cols": ["y"], "backend": InDriver(), "store": fit.store}
    estimator = NoEpochs(model=model, optimizer="sgd", loss="mse", verbose=0, **arguments)

    fitted = estimator.fit_on_parquet(train_path=fit.write(DATA))

    assert_same_weights(fitted.getModel(), [np.ones((3, 1)), [0]], 0)


def test_a_changed_rate_takes_effect_and_the_same_settings_go_on(tmp_path):
    halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)

    def run(rate, *callbacks):
        return constant_gradient(tmp_path, SGD(rate), run_id="rates", callbacks=list(callbacks))

    assert [run(1.0, halving), run(1.0, halving)] == [0.5, 0.75]
    assert run(4.0, halving) == 2.75
    assert run(keras.optimizers.schedules.ExponentialDecay(8.0, 1, 0.5)) == 3.75
    assert run(2.0) == 5.75


def test_another_label_loss_or_kind_of_layer_is_refused_and_another_spelling_is_not(fit):
    def made(activation, *middle):
        model = keras.Sequential([keras.Input((3,)), layers.Dense(2, activation), *middle, layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        return model

    path = fit.write({**DATA, "z": DATA["y"]})
    first = fit(path, model=made("relu", layers.Dropout(0.1)), run_id="taken")
    others = {
        "relu.*tanh|tanh.*relu": {"model": made("tanh", layers.Dropout(0.1))},
        "Dropout": {"model": made("relu")},
        "mean_absolute_error": {"loss": "mae"},
        "'z'": {"label_cols": ["z"]},
    }
    for reason, other in others.items():
        with pytest.raises(ValueError, match=reason):
            fit(path, **{"model": first.getModel(), "run_id": "taken", **other})

    same = {"model": made("relu", layers.Dropout(0.2)), "loss": keras.losses.MeanSquaredError()}
    assert int(fit(path, run_id="taken", **same).getModel().optimizer.iterations) == 2


class OnAnotherHost(InDriver):
    def run(self, *arguments, **keywords):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: "another-host")
            return super().run(*arguments, **keywords)


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["the driver's host", "another host"])
def test_a_checkpoint_callback_writes_to_its_filepath(fit, tmp_path, monkeypatch, is_elsewhere):
    backend = OnAnotherHost() if is_elsewhere else InDriver()
    monkeypatch.chdir(tmp_path)
    saver = keras.callbacks.ModelCheckpoint("out/{epoch}/at.keras")

    fitted = fit(DATA, model=eager(), epochs=2, checkpoint_callback=saver, backend=backend)

    saved = [keras.models.load_model(tmp_path / "out" / epoch / "at.keras") for epoch in "12"]
    assert [int(each.optimizer.iterations) for each in saved] == [1, 2]
    assert_same_weights(saved[1], fitted.getModel(), 0)


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["the driver's host", "another host"])
def test_the_files_of_a_checkpoint_among_the_callbacks_reach_the_drivers_folder(
    fit, tmp_path, monkeypatch, is_elsewhere
):
    class InScratchFolder(OnAnotherHost if is_elsewhere else InDriver):
        def run(self, *arguments, **keywords):
            with monkeypatch.context() as patch:
                patch.chdir(tmp_path / "scratch")
                return super().run(*arguments, **keywords)

    (tmp_path / "scratch" / "out").mkdir(parents=True)
    (tmp_path / "scratch" / "out" / "at-old.keras").touch()
    monkeypatch.chdir(tmp_path)
    saver = keras.callbacks.ModelCheckpoint("out/at-{epoch:02d}.keras")

    fitted = fit(DATA, model=eager(), epochs=2, callbacks=[saver], backend=InScratchFolder(), store=None)

    assert sorted(each.name for each in (tmp_path / "out").iterdir()) == ["at-01.keras", "at-02.keras"]
    assert_same_weights(keras.models.load_model(tmp_path / "out" / "at-02.keras"), fitted.getModel(), 0)


class IgnoresWeights(keras.Sequential):
    def compute_loss(self, x, y, predicted, sample_weight=None):
        return ops.mean((y - predicted) ** 2)


class UsesWeights(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)


class Unweighted(DataModule):
    def train_data(self):
        return [(DATA["x"], DATA["y"])]

    val_data = train_data


class Greatest(keras.Metric):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.value = self.add_variable((), "zeros")

    def update_state(self, y, predicted, sample_weight=None):
        self.value.assign(ops.maximum(self.value, ops.max(predicted)))

    def result(self):
        return self.value


class TwoThatNeverRun(InDriver):
    def num_processes(self):
        return 2


def of_kind(kind):
    return kind([keras.Input((3,)), layers.Dropout(0.2), layers.Dense(1)])


def with_weights(value):
    return lambda batch: {**batch, "w": np.full(len(batch["w"]), value, "float32")}


WEIGHTED = {"sample_weight_col": "w"}
REFUSED = {
    "weights unread": (lambda: {"model": of_kind(IgnoresWeights), **WEIGHTED}, "same gradients for any"),
    "weights dropped": (lambda: {"data_module": Unweighted, **WEIGHTED}, "batches have no weights"),
    "weights all 0": (lambda: {"batch_transformation_fn": with_weights(0), **WEIGHTED}, "0 in every row"),
    "weights negative": (lambda: {"batch_transformation_fn": with_weights(-1), **WEIGHTED}, "negative"),
    "loss weights": (
        lambda: {"model": of_kind(IgnoresWeights), "loss": None, "loss_weights": [2.0]},
        "no loss to weight",
    ),
    "no validation": (lambda: {"checkpoint_callback": BestModelCheckpoint()}, "no validation data"),
    "mistyped monitor": (
        lambda: {"checkpoint_callback": BestModelCheckpoint("los", mode="min")},
        r"\['loss'\]",
    ),
    "metric": (lambda: {"metrics": [Greatest()], "backend": TwoThatNeverRun()}, "do not add up"),
    "synchronized": (
        lambda: {
            "model": keras.Sequential([layers.BatchNormalization(synchronized=True)]),
            "backend": TwoThatNeverRun(),
        },
        "synchronized=True (would have no effect|is only supported with the TensorFlow)",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_setting_that_would_be_ignored_or_go_wrong_is_refused(fit, case):
    arguments, message = REFUSED[case]
    with pytest.raises(Exception, match=message):
        fit({**DATA, "w": np.ones(8)}, **{"model": eager(), "optimizer": "sgd", "loss": "mse", **arguments()})


def test_a_custom_step_that_uses_its_weights_is_not_refused(fit):
    model = of_kind(UsesWeights)
    model.compile("sgd", "mse", run_eagerly=True)
    assert fit({**DATA, "w": np.ones(8)}, model=model, **WEIGHTED).getHistory()["loss"][0] > 0


@pytest.mark.release
def test_a_warm_up_does_not_depend_on_workers_that_the_user_did_not_choose(spark, tmp_path):
    arguments = {"callbacks": [LearningRateWarmupCallback(warmup_epochs=2)], "backend": None}
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    data = {"x": np.ones(32), "y": np.full(32, 100.0)}

    fitted = Fitter(tmp_path)(data, model=model, optimizer=SGD(1.0), loss="mae", **arguments)

    assert fitted.getModel().get_weights()[0].item() == 1


@pytest.mark.release
def test_evaluate_gives_a_functions_value_and_a_summed_loss_for_the_whole_frame(spark, fit):
    frame = spark.createDataFrame([([0.0] * 3, float(y)) for y in (0, 0, 1, 1, 9)], ["x", "y"])
    model = KerasModel(model=eager_linear(0.1), feature_columns=["x"], label_columns=["y"])
    arguments = {"store": fit.store, "backend": InDriver(), "batch_size": 2, "verbose": 0}

    metrics = model.evaluate(frame, loss=keras.losses.MeanSquaredError("sum"), metrics=[rmse], **arguments)

    assert metrics == pytest.approx({"loss": 83, "rmse": np.sqrt(83 / 5)})
