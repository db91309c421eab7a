"""Two scenarios of mixed precision, for both back ends. Each has a half that runs and one that judges."""

import keras
import numpy as np

from tests.keras_api import resuming
from tests.keras_api.fitting import distance, network, rows, train_alone

DTYPES = ("bfloat16", "float16")


class Probe(keras.layers.Dense):
    """In training, notes the types that it computed in."""

    seen = set()  # noqa: RUF012

    def call(self, x, training=False):
        y = super().call(x)
        if training:
            Probe.seen.add((self.units, keras.backend.standardize_dtype(y.dtype)))
        return y


def probed():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), Probe(4, "tanh"), Probe(1)])


def observe(fit, dtype):
    data, Probe.seen = rows(8), set()
    arguments = {"optimizer": keras.optimizers.SGD(0.1), "loss": "mse"}
    model = fit(data, model=probed(), epochs=4, batch_size=8, mixed_precision=dtype, **arguments).getModel()
    seen = sorted(Probe.seen)
    # The first steps overflow in float16, and are skipped while the loss scale falls.
    steps = int(model.optimizer.iterations)
    alone = train_alone(probed(), data["x"], data["y"], steps, **arguments)
    return {
        "seen": [list(each) for each in seen],
        "from float32": distance(model, alone),
        "from the start": distance(model, probed()),
        "policies": sorted({each.dtype_policy.name for each in (model, *model.layers)}),
        "optimizer": type(model.optimizer).__name__,
    }


def check(report, dtype):
    assert report["seen"] == [[1, "float32"], [4, dtype]]
    assert 1e-6 < report["from float32"] < 0.01
    assert report["from the start"] > 0.1
    assert (report["policies"], report["optimizer"]) == (["float32"], "SGD")


class Scale(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["scale"] = float(self.model.optimizer.dynamic_scale)


def observe_resume(fit):
    def steep(*callbacks):
        model = network(keras.layers.Dropout(0.3))
        model.compile(keras.optimizers.Adam(0.01), "mse", loss_weights=40.0, run_eagerly=True)
        rest = {"batch_size": 4, "epochs": 2, "mixed_precision": "float16"}
        return {"model": model, "callbacks": [*callbacks, Scale()], **rest}

    return [resuming.everything(each) for each in resuming.whole_and_resumed(fit, steep, [8], every=2)]


def check_resume(fits):
    whole, resumed = fits
    assert resumed == whole
    assert np.isfinite(whole["history"]["loss"]).all()
    assert 1 < whole["history"]["scale"][0] < 2**15
