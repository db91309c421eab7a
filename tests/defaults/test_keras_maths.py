"""Any number of workers gives the weights and the losses of Keras's own `fit`, on either back end."""

import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers, losses, ops

from horovod_spark_ext import Compression, DivergedError
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from tests.keras_api.fitting import Fitter, InDriver, assert_same_weights, distance, rows

STEPS = 5
LABELS = ["mean", "summed", "weighted", "classes", "tokens"]


def rmse(y, predicted):
    return ops.sqrt(ops.mean((y - predicted) ** 2))


def many_losses(*, eager=True):
    """One output for each kind of loss, on a regularized body with an embedding whose ids repeat."""
    keras.utils.set_random_seed(0)
    x, ids = keras.Input((3,)), keras.Input((4,), dtype="int64")
    words = layers.Embedding(4, 2, mask_zero=True)(ids)
    penalties = {"kernel_regularizer": "l2", "activity_regularizer": "l1"}
    hidden = layers.Dense(4, "tanh", **penalties)(x)
    outputs = [layers.Dense(1, name=name)(hidden) for name in LABELS[:3]]
    outputs += [layers.Dense(3, name="classes")(hidden), layers.Dense(1, name="tokens")(words)]
    return compiled(keras.Model([x, ids], outputs), sgd(None), eager)


def sgd(passes):
    return keras.optimizers.SGD(0.1, clipnorm=0.3, gradient_accumulation_steps=passes)


def compiled(model, optimizer, eager=True, factors=1):
    model.compile(
        optimizer,
        [
            "mse",
            losses.MeanSquaredError("sum"),
            losses.MeanAbsoluteError("mean_with_sample_weight"),
            losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1),
            "mse",
        ],
        loss_weights=np.multiply([1.0, 0.1, 2.0, 1.5, 3.0], factors).tolist(),
        metrics={"mean": [rmse, "mae"]},
        run_eagerly=eager,
    )
    return model


def columns(count, seed):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=(count, 3)).astype("float32"),
        "ids": random.integers(1, 4, (count, 4)) * (np.arange(4) < random.integers(1, 5, (count, 1))),
        **{name: random.normal(size=count).astype("float32") for name in LABELS[:3]},
        "classes": np.sort(random.integers(-1, 3, count)),  # So a rank may get ignored labels only.
        "tokens": random.normal(size=(count, 4)).astype("float32"),
        "w": random.uniform(0, 2, (count, 1)).astype("float32"),
    }


def as_batch(data):
    labels = [data[name][:, None] for name in LABELS[:4]] + [data["tokens"][:, :, None]]
    weights = data["w"][:, 0]
    return (data["x"], data["ids"]), tuple(labels), (*[weights] * 4, data["w"])


def whole_batches(seed):
    return [columns(count, [seed, step]) for step, count in enumerate([9, 9, 9, 9, 4])]


class UnevenShares(PetastormDataModule):
    """Cuts each of the same batches at places of its own."""

    def train_data(self):
        random = np.random.default_rng(self.random_seed)
        for data in whole_batches(self.random_seed):
            places = np.arange(len(data["x"]))
            cuts = np.sort(random.choice(places[1:], self.shard_count - 1, replace=False))
            own = np.split(places, cuts)[self.cur_shard]
            yield as_batch({name: values[own] for name, values in data.items()})

    def val_data(self):
        self.make_dataset = None
        for data in self._loader(training=False):
            yield as_batch({**data, "w": data["w"].reshape(-1, 1)})


def backend_of(workers):
    return InDriver() if workers == 1 else LocalBackend(workers, timeout=200)


def case(workers, passes, seed):
    if (workers, passes, seed) == (3, 1, 0):
        return pytest.param(workers, passes, seed, marks=pytest.mark.engine)
    is_quick = (workers, passes, seed) == (1, 3, 0)
    return pytest.param(workers, passes, seed, marks=() if is_quick else pytest.mark.release)


@pytest.mark.parametrize(
    ("workers", "passes", "seed"),
    [case(workers, passes, seed) for seed in (0, 1) for passes in (1, 3) for workers in (1, 2, 3)],
)
def test_workers_agree_with_keras_fit_on_any_loss_with_uneven_shares(tmp_path, workers, passes, seed):
    val = columns(7, [seed, 99])
    fitted = Fitter(tmp_path)(
        val,
        val,
        model=many_losses(eager=(passes == 1) == bool(seed)),  # Tracing takes longer than the steps do.
        feature_cols=["x", "ids"],
        label_cols=LABELS,
        sample_weight_col="w",
        data_module=UnevenShares,
        random_seed=seed,
        train_steps_per_epoch=STEPS,
        val_batch_size=1 + (workers == 1) * 3,
        backward_passes_per_step=passes,
        scale_lr=False,
        backend=backend_of(workers),
    )

    alone, batches = many_losses(), [as_batch(each) for each in whole_batches(seed)]
    if passes == 1:
        logs = alone.fit((each for each in batches), steps_per_epoch=STEPS, shuffle=False, verbose=0).history
    for group in [] if passes == 1 else [whole_batches(seed)[:3], whole_batches(seed)[3:]]:
        # Keras accumulates a mean of batches. Our last three losses are divided by the whole update's counts.
        counts = [
            [1, 1, each["w"].sum(), sum(each["classes"] >= 0), (each["ids"] > 0).sum()] for each in group
        ]
        optimizer = sgd(len(group))
        for data, factors in zip(group, counts / np.mean(counts, 0), strict=True):
            compiled(alone, optimizer, factors=factors).train_on_batch(*as_batch(data))
        compiled(alone, sgd(None))
    expected = {f"val_{k}": v for k, v in alone.test_on_batch(*as_batch(val), return_dict=True).items()}
    if passes == 1:
        expected |= {name: values[0] for name, values in logs.items() if name.endswith("loss")}
    assert_same_weights(fitted.getModel(), alone, 1e-6)
    assert distance(alone, many_losses()) > 0.03
    assert {"val_loss", "val_summed_loss", "val_mean_rmse"} < set(expected)
    assert {name: fitted.getHistory()[name][0] for name in expected} == pytest.approx(expected, rel=1e-6)


def linear():
    return keras.Sequential([keras.Input((3,)), layers.Dense(1, kernel_initializer="zeros")])


@pytest.mark.engine
def test_a_summed_loss_on_a_short_step_keeps_its_rate_and_16_bit_gradients_do_not_overflow(tmp_path):
    data = rows(5)
    data["y"] += 3e5
    arguments = {"optimizer": keras.optimizers.SGD(0.01), "loss": losses.MeanSquaredError("sum")}

    fitted = Fitter(tmp_path)(
        data,
        model=linear(),
        loader_num_epochs=1,
        gradient_compression=Compression.fp16,
        backend=backend_of(2),
        **arguments,
    )

    expected = 0.01 * 2 * np.c_[data["x"], np.ones(5)].T @ data["y"]
    weights = np.concatenate([each.ravel() for each in fitted.getModel().get_weights()])
    np.testing.assert_allclose(weights, expected, atol=2e-3 * abs(expected).max())
    assert fitted.getHistory()["loss"] == pytest.approx([(data["y"] ** 2).sum()])


@pytest.mark.release
def test_a_loss_that_is_not_finite_on_one_worker_ends_the_fit_on_both(tmp_path):
    def overflowing(y, predicted):
        return (y - predicted) ** 2 + ops.where(y == 2, np.inf, 0.0)

    data = rows(16)
    data["y"][5] = 2
    with pytest.raises(DivergedError, match="not finite at step"):
        Fitter(tmp_path)(
            data, model=linear(), optimizer="sgd", loss=overflowing, batch_size=2, backend=backend_of(2)
        )


def constant_gradient(tmp_path, optimizer, **parameters):
    """The weight after a fit in which each step's gradient is -1."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(optimizer, "mae", run_eagerly=True)
    fitted = Fitter(tmp_path)({"x": [1.0], "y": [100.0]}, model=model, batch_size=1, **parameters)
    return fitted.getModel().get_weights()[0].item()


def test_a_last_partial_group_makes_an_update_and_a_schedule_counts_real_steps(tmp_path):
    def run(optimizer, passes, steps, **more):
        arguments = {"backward_passes_per_step": passes, "train_steps_per_epoch": steps}
        return constant_gradient(tmp_path, optimizer, **arguments, **more)

    sgd, halving = keras.optimizers.SGD, keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    assert run(sgd(1.0), 6, 4) == 1
    assert run(keras.optimizers.Adam(1.0), 3, 5, epochs=2) == pytest.approx(4, abs=1e-3)
    # The updates follow steps 2, 3, 6 and 7, counted from 0, also if the run is continued between them.
    run(sgd(halving), 3, 4, run_id="halves")
    assert run(sgd(halving), 3, 4, run_id="halves") == pytest.approx(sum(0.5**n for n in (2, 3, 6, 7)))
    # The optimizer's own groups go on across epochs, as in Keras: 3, 3 and then 2.
    assert run(sgd(1.0, gradient_accumulation_steps=3), 1, 2, epochs=4) == 3


@pytest.mark.release
@pytest.mark.timeout(900)
def test_all_of_this_holds_on_the_torch_back_end():
    files = [__file__.replace("maths", name) for name in ("maths", "settings", "own_steps")]
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not release", *files]
    ended = subprocess.run(
        command, env={**os.environ, "KERAS_BACKEND": "torch"}, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout
