"""A run goes on from its checkpoint as if it had never stopped."""

import json
import random
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import layers

from horovod_spark_ext.keras import BestModelCheckpoint
from horovod_spark_ext.keras.callbacks import LearningRateScheduleCallback
from tests.keras_api.fitting import assert_same_weights, eager, network, rows, train_alone

TRAIN = rows(20)
# Validation's labels are the opposite of training's, so the first epoch is the best.
OPPOSITE = {**TRAIN, "y": 1 - TRAIN["y"]}


class FailsAt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.epoch:
            raise RuntimeError("the power went")


def worsening(fit):
    arguments = {"model": eager(), "optimizer": keras.optimizers.SGD(0.5), "loss": "mse", "batch_size": 20}
    paths = fit.write(TRAIN), fit.write(OPPOSITE)
    return lambda **more: fit(*paths, **{**arguments, **more})


@pytest.mark.parametrize("rate", ["schedule", "plateau"])
@pytest.mark.release
def test_three_epochs_and_three_more_equal_six(fit, rate):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    run = worsening(fit)
    arguments = {
        "model": eager(layers.Dropout(0.3), layers.BatchNormalization()),
        "optimizer": keras.optimizers.Adam(schedule if rate == "schedule" else 0.05),
        "callbacks": [keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=9)][
            : rate == "plateau"
        ],
        "batch_size": 8,
    }

    whole = run(epochs=6, **arguments)
    halves = [run(epochs=3, run_id="halves", **arguments) for _ in range(2)]

    assert_same_weights(halves[1].getModel(), whole.getModel(), 1e-6)
    assert halves[0].getEpochMetrics() + halves[1].getEpochMetrics() == whole.getEpochMetrics()
    assert halves[1].getHistory()["loss"] == whole.getHistory()["loss"][3:]
    expected = 0.05 * 0.5 ** (6 if rate == "schedule" else 2)
    assert float(halves[1].getModel().optimizer.learning_rate) == pytest.approx(expected)


def test_an_interrupted_fit_is_finished_with_its_patience_and_best_weights(fit):
    run = worsening(fit)
    stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    with pytest.raises(Exception, match="the power went"):
        run(epochs=9, run_id="cut", callbacks=[stopping, FailsAt(2)])

    finished = run(epochs=9, run_id="cut", callbacks=[stopping])

    assert [each["epoch"] for each in finished.getEpochMetrics()] == [0, 1, 2, 3]
    assert len(finished.getHistory()["val_loss"]) == 4
    assert_same_weights(finished.getModel(), run(epochs=1).getModel(), 0)
    assert len(run(epochs=9, run_id="cut", callbacks=[stopping]).getHistory()["loss"]) == 4


def test_a_fit_cut_off_after_its_last_checkpoint_returns_the_best_model_without_training(fit):
    run = worsening(fit)
    arguments = {"epochs": 3, "run_id": "late", "callbacks": [BestModelCheckpoint(save_weights_only=True)]}
    first = run(**arguments)
    record = Path(fit.store.get_localized_path(fit.store.get_run_path("late")), "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))

    again = run(**arguments)

    assert again.getHistory() == first.getHistory()
    assert_same_weights(again.getModel(), first.getModel(), 0)
    assert int(again.getModel().optimizer.iterations) == 1


def test_a_best_score_is_forgotten_on_new_data(fit):
    arguments = {"model": eager(), "run_id": "daily"}
    arguments["checkpoint_callback"] = BestModelCheckpoint()
    fit(TRAIN, TRAIN, **arguments)

    second = fit(TRAIN, {**TRAIN, "y": TRAIN["y"] + 9}, **arguments)

    assert int(second.getModel().optimizer.iterations) == 2


def test_a_checkpoint_callback_writes_into_the_run_and_may_be_horovods_own(fit, tmp_path):
    class OnKeras2:
        filepath, monitor, save_best_only, monitor_op = None, "val_loss", True, np.greater

    run = worsening(fit)
    ours = keras.callbacks.ModelCheckpoint(tmp_path / "own.keras", save_best_only=True)

    lowest, highest = (run(epochs=3, checkpoint_callback=each) for each in (ours, OnKeras2()))

    assert [int(each.getModel().optimizer.iterations) for each in (lowest, highest)] == [1, 3]
    files = fit.store.get_checkpoints(lowest.getRunId(), suffix=".keras")
    assert [path.rpartition("/")[2] for path in files] == ["best.keras", "checkpoint.keras"]
    assert ours.filepath == str(tmp_path / "own.keras")
    assert_same_weights(keras.models.load_model(tmp_path / "own.keras"), lowest.getModel(), 0)


def test_a_checkpoint_of_another_model_or_optimizer_is_refused_with_the_reason_and_kept(fit):
    run = worsening(fit)
    run(run_id="taken")
    shorter = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
    longer = keras.Sequential([*network().layers, layers.Dense(1)])
    longer.build((None, 3))
    narrower = keras.Sequential([keras.Input((3,)), layers.Dense(1, "tanh"), layers.Dense(1, "sigmoid")])
    for other, layers_here in ((shorter, "Dense here"), (longer, r"Dense\(sigmoid\), Dense here")):
        with pytest.raises(
            ValueError, match=f"run_id 'taken' holds the checkpoint of another.*{layers_here}"
        ):
            run(run_id="taken", model=other)
    others = {
        r"number 1 is Dense \[\(3, 4\), \(4,\)\] there and Dense \[\(3, 1\), \(1,\)\] here": {
            "model": narrower
        },
        "the optimizer is SGD there and Adam here": {"optimizer": "adam"},
        "has 2 variables there and 6 here": {"optimizer": keras.optimizers.SGD(momentum=0.5)},
    }

    for reason, other in others.items():
        with pytest.raises(Exception, match=f"checkpoint of run 'taken' does not fit this model.*{reason}"):
            run(run_id="taken", **other)

    assert int(run(run_id="taken").getModel().optimizer.iterations) == 2


def test_a_later_fit_of_a_run_may_train_layers_that_were_frozen(fit):
    run, frozen = worsening(fit), network()
    frozen.layers[0].trainable = False
    first = run(run_id="thawed", model=frozen, optimizer="adam").getModel()

    with pytest.warns(UserWarning, match="Skipping variable loading for optimizer"):
        second = run(run_id="thawed", optimizer=keras.optimizers.Adam(1e-4)).getModel()

    assert_same_weights(second, first, 2e-4)
    assert not np.array_equal(second.get_weights()[0], first.get_weights()[0])


def run_folder(fit, run_id):
    folder = Path(fit.store.get_localized_path(fit.store.get_run_path(run_id)))
    folder.mkdir(parents=True)
    return folder


def test_a_checkpoint_of_another_program_is_refused(fit):
    network().save(run_folder(fit, "taken") / "checkpoint.keras")

    with pytest.raises(Exception, match=r"checkpoint\.keras, which it did not write"):
        worsening(fit)(run_id="taken")


def test_an_interrupted_run_of_format_1_is_finished(fit):
    def trained(steps):
        optimizer = keras.optimizers.Adam(0.1)
        return train_alone(network(), TRAIN["x"], TRAIN["y"], steps, optimizer=optimizer, loss="mse")

    folder = run_folder(fit, "old")
    record = {"format_version": 1, "framework": "keras", "fit_number": 1, "finished": False, "seed": 1}
    (folder / "run.json").write_text(json.dumps(record))
    course = {"format_version": 1, "fit_number": 1, "dataset_rows": 20, "workers": 1, "lr_scale": 1}
    course |= {"first_epoch": 0, "epoch": 1, "first_row": 0, "rows_trained": 20, "stopped": False}
    course |= {"epoch_metrics": [{"epoch": 0, "loss": 7.0, "val_loss": 0.0}]}
    state = {"format_version": 1, "course": course, "fit_number": 1, "dataset": "", "stopped": False}
    state |= {"history": {"loss": [7.0], "val_loss": [0.0]}}
    state |= {"callbacks": {"EarlyStopping val_loss auto": {"best": 0.0, "wait": 1}}}
    trained(1).save(folder / "checkpoint.keras")
    with zipfile.ZipFile(folder / "checkpoint.keras", "a") as archive:
        archive.writestr("horovod_spark_ext.json", json.dumps(state))

    stopping = keras.callbacks.EarlyStopping(patience=3)
    fitted = worsening(fit)(
        run_id="old", optimizer=keras.optimizers.Adam(0.1), epochs=9, callbacks=[stopping]
    )

    assert fitted.getHistory()["loss"][0] == 7
    assert_same_weights(fitted.getModel(), trained(3))


@pytest.mark.parametrize("correction", [True, False])
def test_the_schedule_callback_sets_the_rate_and_corrects_the_momentum(fit, correction):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    def run(initial_lr):
        schedule = LearningRateScheduleCallback(
            initial_lr, 0.5, start_epoch=1, end_epoch=3, momentum_correction=correction
        )
        return fit(
            {"x": [1.0], "y": [100.0]},  # The gradient is -1 at every step.
            model=model,
            optimizer=keras.optimizers.SGD(1.0, momentum=0.5),
            loss="mae",
            epochs=4,
            callbacks=[schedule],
        )

    with pytest.raises(ValueError, match="initial_lr=7 would have no effect"):
        run(7.0)
    fitted = run(1.0)

    rates = [1, 0.5, 0.25, 0.25]
    moves = np.multiply(rates, [1, 1.5, 1.75, 1.875]) if correction else [1, 1, 0.75, 0.625]
    assert fitted.getHistory()["lr"] == rates
    assert fitted.getModel().get_weights()[0].item() == pytest.approx(sum(moves))


def test_a_fit_in_the_driver_leaves_its_settings_alone(fit):
    run = worsening(fit)
    random.seed(5), np.random.seed(5)

    run()

    assert np.random.random() == np.random.RandomState(5).random_sample()
    assert (keras.config.floatx(), keras.config.dtype_policy().name) == ("float32", "float32")
    assert "Dense" not in keras.saving.get_custom_objects()
