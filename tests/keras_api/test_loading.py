"""Loaders and data modules feed Keras exactly the rows that they are given."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from data_loaders import AsyncDataLoaderMixin, BaseDataLoader
from data_loaders.petastorm import make_batch_reader
from horovod_spark_ext.common.datamodule import DataModule
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from tests.keras_api.fitting import assert_same_weights, network, rows, train_alone

DATA = rows(8)
SEEN = {}


def sgd():
    return {"optimizer": keras.optimizers.SGD(0.5), "loss": "mse"}


class Recording(keras.Sequential):
    def train_step(self, data):
        SEEN["train"].append(data[1].numpy().ravel().tolist())
        return super().train_step(data)

    def test_step(self, data):
        SEEN["val"].append(data[1].numpy().ravel().tolist())
        return super().test_step(data)


def recorded(fit, train_rows, val_rows, **parameters):
    SEEN.update(train=[], val=[])
    model = Recording([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    train, val = ({"x": np.zeros(n), "y": np.arange(n, dtype=float)} for n in (train_rows, val_rows))
    return fit(train, val, model=model, **parameters)


def test_epochs_round_up_and_lose_no_row_to_prefetching(fit):
    recorded(fit, 10, 5, batch_size=4, epochs=5)

    assert len(SEEN["train"]) == 15
    assert Counter(np.concatenate(SEEN["train"])) == dict.fromkeys(range(10), 6)
    assert np.concatenate(SEEN["val"]).tolist() == list(range(5)) * 5


def test_a_finite_loader_ends_the_fit_with_a_short_epoch(fit):
    fitted = recorded(fit, 10, 2, batch_size=4, epochs=9, loader_num_epochs=3)

    assert len(SEEN["train"]) == 8
    assert Counter(np.concatenate(SEEN["train"])) == dict.fromkeys(range(10), 3)
    assert len(fitted.getHistory()["val_loss"]) == 3


def test_a_callback_may_cut_validation_short_or_evaluate_its_own_data(fit):
    class Meddling(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            self.model.stop_evaluating = True

        def on_epoch_end(self, epoch, logs=None):
            self.model.evaluate(np.zeros((1, 1)), np.array([9.0]), verbose=0)

    recorded(fit, 2, 6, batch_size=2, epochs=2, callbacks=[Meddling()])

    assert SEEN["val"] == [[0, 1], [9], [0, 1], [9]]


class Doubling(BaseDataLoader):
    def __init__(self, reader, limit_step_per_epoch, **_):
        self.reader, self.steps = reader, limit_step_per_epoch

    def __len__(self):
        return self.steps

    def _iterate(self):
        for _, batch in zip(range(self.steps), self.reader, strict=False):
            yield {"x": tf.constant(batch.x * 2), "y": batch.y.tolist()}


class AsyncDoubling(AsyncDataLoaderMixin, Doubling):
    pass


class Mapped(PetastormDataModule):
    def train_data(self):
        return super().train_data().map(lambda x, y: (x * 2, y))


class OnPetastorm(DataModule):
    def train_data(self):
        self.reader = make_batch_reader(self.train_dir, schema_fields=self.schema_fields, num_epochs=1)
        dataset = self.make_dataset(self.reader, self.train_batch_size, True, cache=self.inmemory_cache_all)
        return dataset.map(lambda x, y: (x * 2, y))

    def val_data(self):
        return None

    def __exit__(self, *exception):
        self.reader.stop()


class InMemory(DataModule):
    def train_data(self):
        return [(DATA["x"] * 2, DATA["y"])]

    def val_data(self):
        return None


class ByColumn(InMemory):
    def train_data(self):
        return [{**DATA, "x": DATA["x"] * 2}]


@pytest.mark.parametrize(
    "parameters",
    [
        {"data_loader_class": AsyncDoubling},
        {"data_module": Mapped},
        {"data_module": OnPetastorm},
        {"data_module": OnPetastorm, "inmemory_cache_all": True},
        {"data_module": InMemory},
        {"data_module": ByColumn},
    ],
    ids=lambda parameters: " ".join(getattr(value, "__name__", name) for name, value in parameters.items()),
)
def test_a_loader_or_data_module_supplies_the_batches(fit, parameters):
    fitted = fit(DATA, model=network(), batch_size=8, epochs=3, **sgd(), **parameters)

    assert_same_weights(fitted.getModel(), train_alone(network(), DATA["x"] * 2, DATA["y"], 3, **sgd()))


class Failing(Doubling):
    calls = 0

    def _iterate(self):
        self.calls += 1
        if self.calls > 1:
            raise KeyError("the second epoch is missing")
        yield from super()._iterate()


class Dry(Failing):
    def _iterate(self):
        return iter(()) if self.calls else super()._iterate()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"data_loader_class": Failing}, "KeyError.*the second epoch is missing"),
        ({"data_loader_class": Dry}, "Dry ran dry after 1 batches"),
        (
            {"data_loader_class": Doubling, "model": keras.Sequential([keras.Input((4,)), layers.Dense(1)])},
            "'x' has shape",
        ),
    ],
    ids=["raises", "runs dry", "does not fit the model"],
)
def test_a_loader_that_fails_is_reported_with_its_own_error(fit, parameters, message):
    with pytest.raises(Exception, match=message):
        fit(DATA, batch_size=8, epochs=2, **{"model": network(), **sgd(), **parameters})


class Inspecting(PetastormDataModule):
    def train_data(self):
        dataset = super().train_data()
        SEEN["prefetch"] = int(dataset._buffer_size)
        return dataset


@pytest.mark.parametrize(("size", "expected"), [(0, tf.data.AUTOTUNE), (3, 3)])
def test_the_prefetch_buffer_size_reaches_tf_data(fit, size, expected):
    fit(DATA, model=network(), data_module=Inspecting, tensorflow_dataset_prefetch_buffer_size=size, **sgd())

    assert SEEN["prefetch"] == expected


def test_shapes_are_applied_to_a_model_that_declares_none(fit):
    def make():
        keras.utils.set_random_seed(0)
        return keras.Sequential([layers.Dense(1)])

    def by_position(y, predicted):
        assert y.shape[1:] == (1, 1, 3)
        return (y[:, 0, 0] - predicted[:, :, 0]) ** 2

    data = {"x": np.ones((2, 6), "float32"), "y": np.ones((2, 3), "float32")}
    shapes = {"input_shapes": [[-1, 3, 2]], "label_shapes": [[1, 1, 3]]}

    trained = fit(data, model=make(), optimizer="sgd", loss=by_position, **shapes).getModel()

    assert trained.input_shape[1:] == (3, 2)
    assert trained(np.ones((5, 3, 2))).shape == (5, 3, 1)
