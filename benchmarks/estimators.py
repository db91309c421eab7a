"""One program for this project's estimators and for horovod.spark's, but for the import."""

import importlib
from typing import Any

from benchmarks.trial import error_of, run_out, session, timed
from benchmarks.workloads import (
    EPOCHS,
    HIDDEN,
    LEARNING_RATE,
    ONE_THREAD,
    SAMPLE_ROWS,
    VALIDATION,
    WORKERS,
    WORKLOADS,
    Workload,
    frame_of,
)

OURS, UPSTREAM = "horovod_spark_ext", "horovod.spark"


def fit(
    data: str,
    name: str,
    package: str,
    framework: str,
    folder: str,
    few_rows: Any = (),
    fits_again: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """With `few_rows`, two sizes, the time of `transform` is extrapolated. With None it is not taken."""
    spark, workload = session(), WORKLOADS[name]
    df = frame_of(spark, f"{data}/{name}", workload)
    result = {}
    for which in ("first", "second") if fits_again else ("first",):
        fitter = estimator(package, framework, workload, folder, backend=_backend(package, options))
        fitter.setCompressSparseCols(workload.layout == "sparse")
        result[which], model = timed(fitter.setRunId(which).fit, df)
        if package == OURS:
            result |= {f"{which} {part}": seconds for part, seconds in model.getTimings().items()}
    result["loss"] = final_loss(framework, model)
    if few_rows:
        frames = [spark.read.parquet(f"{data}/{name}-{rows}") for rows in (few_rows[0], *few_rows)]
        _, few, more = (timed(run_out, model.transform(each))[0] for each in frames)
        slope = (more - few) / (few_rows[1] - few_rows[0])
        result |= {"transform": few + slope * (workload.rows - few_rows[0]), "extrapolated": 1}
    elif few_rows is not None:
        result["transform"], _ = timed(lambda: run_out(model.transform(df)))
    if few_rows is not None:
        result["error"] = error_of(model.transform(spark.read.parquet(f"{data}/{name}-{SAMPLE_ROWS}")))
    return result


def estimator(package: str, framework: str, workload: Workload, folder: str, **params: Any) -> Any:
    params = {
        "feature_cols": workload.columns,
        "label_cols": ["label"],
        "store": _module(package, "common.store").Store.create(folder),
        "batch_size": workload.batch_size,
        "epochs": EPOCHS,
        "validation": VALIDATION,
        "verbose": 0,
        **params,
    }
    estimators = _module(package, framework)
    if framework == "keras":
        keras = importlib.import_module("keras" if package == OURS else "tensorflow.keras")
        model, optimizer = keras_network(keras, workload.width)
        return estimators.KerasEstimator(model=model, optimizer=optimizer, loss="mse", **params)
    params["input_shapes"] = [[-1, workload.width // len(workload.columns)]] * len(workload.columns)
    if framework == "lightning":
        from benchmarks.lightning_module import Regression

        return estimators.TorchEstimator(model=Regression(workload.width), **params)
    import torch

    from benchmarks.networks import Network

    network = Network(workload.width)
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE)
    return estimators.TorchEstimator(model=network, optimizer=optimizer, loss=torch.nn.MSELoss(), **params)


def keras_network(keras: Any, width: int) -> tuple[Any, Any]:
    keras.utils.set_random_seed(0)
    features = keras.Input((width,), name="features")
    model = keras.Model(features, keras.layers.Dense(1)(keras.layers.Dense(HIDDEN, "relu")(features)))
    return model, keras.optimizers.Adam(LEARNING_RATE)


def final_loss(framework: str, model: Any) -> float:
    history = model.getHistory()
    if framework == "torch":
        return float(history[-1]["validation"]["loss"])
    return float(history["val_loss"][-1] if framework == "keras" else history["val_loss"])


def _backend(package: str, options: dict[str, Any]) -> Any:
    if package == UPSTREAM:
        options = {"env": dict(ONE_THREAD), "use_gloo": True, "nics": {"lo"}, "verbose": 0}
    return _module(package, "common.backend").SparkBackend(WORKERS, **options)


def _module(package: str, name: str) -> Any:
    return importlib.import_module(f"{package}.{name}")
