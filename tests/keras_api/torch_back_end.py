"""The program that test_torch_back_end.py runs, since a process has only one Keras back end."""

import gc
import json
import os
import sys
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import pytest
import torch
from keras import layers
from pyspark.sql import SparkSession

from data_loaders.pytorch_data_loaders import PytorchInfiniteAsyncDataLoader
from tests.keras_api import precision, resuming
from tests.keras_api.fitting import Fitter, distance, network, rows, train_alone

# From here on only the estimator can tell workers and tasks which back end to use.
del os.environ["KERAS_BACKEND"]

LIGHT_SPARK = {
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    "spark.ui.enabled": "false",
}


def arguments(rate):
    return {
        "optimizer": keras.optimizers.Adam(rate, clipnorm=0.05),
        "loss": "binary_crossentropy",
        "metrics": [keras.metrics.AUC(name="auc")],
    }


def main(folder):
    fit, train, val = Fitter(folder), rows(16), rows(5, 1)
    spark = SparkSession.builder.master("local[2]").config(map=LIGHT_SPARK).getOrCreate()
    paths, report = (fit.write(train), fit.write(val)), {}

    fitted = fit(
        *paths,
        model=network(),
        backend=None,
        num_proc=2,
        batch_size=8,
        val_batch_size=1,
        epochs=4,
        callbacks=[keras.callbacks.TerminateOnNaN()],
        data_loader_class=PytorchInfiniteAsyncDataLoader,
        **arguments(0.05),
    )
    alone = train_alone(network(), train["x"], train["y"], 4, **arguments(0.1))
    report["from one process"] = distance(fitted.getModel(), alone)
    report["from the start"] = distance(fitted.getModel(), network())
    report["rate"] = float(fitted.getModel().optimizer.learning_rate)
    report["validation"] = {name: fitted.getHistory()[f"val_{name}"][-1] for name in ("loss", "auc")}
    report["validation alone"] = alone.test_on_batch(val["x"], val["y"], return_dict=True)

    scored = fitted.setRawOutputs(True).transform(spark.read.parquet(str(paths[1]))).collect()
    spark.stop()
    report["scores"] = [row.y__output for row in scored]
    report["scores alone"] = alone.predict(val["x"], verbose=0).ravel().tolist()

    noisy = {"model": network(layers.Dropout(0.5)), "batch_size": 4, **arguments(0.05)}
    state = torch.get_rng_state()
    halves = [fit(*paths, epochs=2, run_id="halves", **noisy).getModel() for _ in range(2)]
    report["resumed from whole"] = distance(halves[1], fit(*paths, epochs=4, **noisy).getModel())
    report["generator kept"] = torch.equal(state, torch.get_rng_state())

    rule = {"monitor": "loss", "mode": "max", "patience": 2, "learning_rate": 0.05}
    stopped = fit(*paths, model=network(), batch_size=16, epochs=9, **rule, **arguments(1.0))
    first = train_alone(network(), train["x"], train["y"], 1, **arguments(0.05))
    report["best epoch, and epochs"] = [stopped.getBestEpoch(), len(stopped.getEpochMetrics())]
    report["from the best epoch"] = distance(stopped.getModel(), first)

    fits = resuming.whole_and_resumed(fit, resuming.eventful, range(1, 2 * resuming.STEPS))
    report["whole and resumed"] = [resuming.everything(each) for each in fits]
    report["precision"] = {dtype: precision.observe(fit, dtype) for dtype in precision.DTYPES}
    report["resumed in float16"] = precision.observe_resume(fit)

    with pytest.warns(UserWarning, match="prefetch_buffer_size has no effect"):
        fit(*paths, tensorflow_dataset_prefetch_buffer_size=2, **noisy)
    ids = keras.Sequential([keras.Input((1,), dtype="int64"), layers.Dense(1)])
    with pytest.raises(ValueError, match="set_x64_mode"):
        fit({"x": np.array([2**40]), "y": [0.0]}, model=ids, optimizer="sgd", loss="mse")
    (folder / "report.json").write_text(json.dumps(report, default=float))


if __name__ == "__main__":
    gc.freeze()  # Every collection would walk the frameworks' objects.
    main(Path(sys.argv[1]))
