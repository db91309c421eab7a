"""A fit that is interrupted inside an epoch ends as the undisturbed one does, on either back end."""

import csv
import shutil

import keras
import numpy as np
import pytest
from keras import layers

import horovod_spark_ext as hvd
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.keras import BestModelCheckpoint
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from horovod_spark_ext.runs.record import Run
from tests.keras_api.fitting import Fitter, eager, rows
from tests.keras_api.resuming import (
    STEPS,
    FailsBefore,
    eventful,
    everything,
    noisy_layers,
    stopping,
    whole_and_resumed,
)

TWO = LocalBackend(2, timeout=200)


@pytest.mark.release
def test_a_fit_interrupted_at_every_step_equals_the_undisturbed_one_bit_for_bit(fit):
    def arguments(*callbacks):
        return {**eventful(*callbacks), "model": eager(*noisy_layers())}

    whole, resumed = whole_and_resumed(fit, arguments, range(1, 2 * STEPS))

    assert everything(resumed) == everything(whole)
    assert whole.getHistory()["lr"] == pytest.approx([0.1, 0.07])


@pytest.mark.release
def test_a_graphs_random_state_patience_and_the_best_model_outlast_an_interruption(fit):
    whole, resumed = whole_and_resumed(fit, stopping, [2 * STEPS + 1])

    losses = whole.getHistory()["val_loss"]
    assert everything(resumed) == everything(whole)
    assert len(losses) == 3
    assert int(resumed.getModel().optimizer.iterations) == STEPS * (np.argmax(losses) + 1) < 3 * STEPS


class Tuples(PetastormDataModule):
    """With these batches, no metric is built before the first step."""

    def train_data(self):
        data = rows(4)
        return [(data["x"], data["y"][:, None])] * 99

    val_data = train_data


def test_accumulated_gradients_a_schedule_and_metrics_that_a_step_builds_are_resumed(fit):
    def arguments(*callbacks):
        schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
        optimizer = keras.optimizers.Adam(schedule, use_ema=True, ema_momentum=0.5)
        return {
            "model": eager(layers.Dropout(0.3), optimizer=optimizer, metrics=[keras.metrics.R2Score()]),
            "data_module": Tuples,
            "backward_passes_per_step": 2,
            "train_steps_per_epoch": 5,
            "epochs": 2,
            "callbacks": [*callbacks, keras.callbacks.SwapEMAWeights(swap_on_epoch=True)],
        }

    whole, resumed = whole_and_resumed(fit, arguments, [3, 6, 9])

    assert everything(resumed) == everything(whole)


def test_callbacks_see_the_batches_that_were_left_and_write_on_as_before(fit, tmp_path):
    def run(*callbacks):
        saver = keras.callbacks.ModelCheckpoint(tmp_path / "at-{epoch}-{batch}.keras", save_freq=4)
        callbacks = [
            *callbacks,
            Notes(tmp_path / "batches"),
            saver,
            keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        ]
        arguments = {"epochs": 3, "batch_size": 4, "run_id": "cut", "checkpoint_every_n_steps": 2}
        fit(path, model=eager(), callbacks=callbacks, **arguments)

    path = fit.write(rows(20))
    with pytest.raises(Exception, match="the power went"):
        run(FailsBefore(5 + 3))
    run()

    assert (tmp_path / "batches-0").read_text() == "01234" + "012" + "234" + "01234"
    saved = sorted(each.stem for each in tmp_path.glob("at-*"))
    assert saved == ["at-1-4", "at-2-3", "at-3-2"]  # Steps 4, 8 and 12.
    with open(tmp_path / "log.csv") as file:
        assert [row["epoch"] for row in csv.DictReader(file)] == ["0", "1", "2"]


class Freezes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[0].trainable = False


@pytest.mark.parametrize("is_eager", [True, False], ids=["eager", "graph"])
@pytest.mark.release
def test_a_layer_that_a_callback_froze_is_resumed_as_it_was(fit, is_eager):
    def arguments(*callbacks):
        model = eager()
        model.run_eagerly = is_eager
        return {"model": model, "epochs": 3, "batch_size": 10, "callbacks": [*callbacks, Freezes()]}

    whole, resumed = whole_and_resumed(fit, arguments, [3, 4])

    assert everything(resumed) == everything(whole)
    assert not resumed.getModel().layers[0].trainable


def test_a_fit_with_nothing_left_to_train_ends_with_its_last_logs(fit, tmp_path):
    class Reports(keras.callbacks.Callback):
        def on_train_end(self, logs=None):
            if not (tmp_path / "mended").exists():
                raise RuntimeError("the power went")
            (tmp_path / "seen").write_text(str([logs["loss"], self.model.history.history["loss"]]))

    arguments = {"model": eager(), "epochs": 2, "run_id": "cut", "callbacks": [Reports()]}
    path = fit.write(rows(8))
    with pytest.raises(Exception, match="the power went"):
        fit(path, **arguments)
    (tmp_path / "mended").touch()
    first, second = fit(path, **arguments).getHistory()["loss"]

    assert (tmp_path / "seen").read_text() == str([second, [first, second]])


def test_a_worker_of_an_earlier_attempt_does_not_replace_the_best_model(fit):
    store = fit.store

    class TakenOver(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 1:
                Run.begin(store, "fenced", "keras", ".keras", None).next_attempt()

    arguments = {"model": eager(), "epochs": 2, "batch_size": 20, "run_id": "fenced"}
    with pytest.raises(Exception, match="taken over"):
        fit(rows(20), callbacks=[TakenOver(), BestModelCheckpoint("loss")], **arguments)

    for path in store.get_checkpoints("fenced", suffix=".keras"):
        assert int(keras.models.load_model(store.get_localized_path(path)).optimizer.iterations) == 1
    assert store.exists(f"{store.get_run_path('fenced')}/best.keras")


def test_a_callback_whose_state_is_not_plain_data_is_named(fit):
    class Odd(keras.callbacks.Callback):
        def state_dict(self):
            return {"seen": {1}}

        def load_state_dict(self, state):
            pass

    with pytest.raises(Exception, match=r"Odd.state_dict\(\) holds a set"):
        fit(rows(4), model=eager(), callbacks=[Odd()])


class CopiesTheStore(FailsBefore):
    """Keeps what a fit that died before `step` would have left."""

    def __init__(self, step, folder):
        super().__init__(step)
        self.folder = folder

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch * self.params["steps"] + batch, hvd.rank()) == (self.step, 0):
            for name in ("same size", "alone"):
                left_out = shutil.ignore_patterns("lease.*", "workers_*")
                shutil.copytree(self.folder / "store", self.folder / name / "store", ignore=left_out)


class Notes(keras.callbacks.Callback):
    """Adds the number of each batch to a file."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def on_train_batch_end(self, batch, logs=None):
        with open(f"{self.path}-{hvd.rank()}", "a") as file:
            file.write(f"{batch}")


def counted(y, predicted):
    return y


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    """The undisturbed fit, and a function that finishes a copy of it from the middle of its second epoch."""
    folder = tmp_path_factory.mktemp("two_workers")
    fit = Fitter(folder)
    paths = fit.write({"x": rows(48)["x"], "y": np.arange(48) / 48}), fit.write(rows(6, 1))

    def arguments(*callbacks):
        rest = {"metrics": [counted], "train_steps_per_epoch": None, "batch_size": 6, "run_id": "cut"}
        rest |= {"checkpoint_every_n_steps": 2, "mixed_precision": "float16"}
        return {**eventful(*callbacks), **rest, "model": eager(*noisy_layers())}

    def finish(name, **launch):
        fitted = Fitter(folder / name)(*paths, **arguments(Notes(folder / name)), **launch)
        return fitted, (folder / f"{name}-0").read_text()

    return fit(*paths, **arguments(CopiesTheStore(4 + 2, folder)), backend=TWO), finish


def test_two_workers_that_go_on_inside_an_epoch_end_as_undisturbed_ones(two_workers):
    whole, finish = two_workers

    resumed, batches = finish("same size", backend=TWO)

    assert batches == "23"
    assert everything(resumed) == everything(whole)
    assert int(whole.getModel().optimizer.iterations) > 4  # Overflows have skipped few of the 8 steps.


def test_one_worker_finishes_the_epoch_of_two_at_its_own_rate_with_each_row_counted_once(two_workers):
    whole, finish = two_workers

    resumed, batches = finish("alone")

    history = resumed.getHistory()
    assert batches == "4567"
    assert history["counted"] == pytest.approx([np.arange(48).mean() / 48] * 2)
    assert history["lr"] == pytest.approx([0.2, 0.14 / 2])
    assert history["loss"][0] == whole.getHistory()["loss"][0]
