"""The parameters that say what is trained, and for how long."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option
from horovod_spark_ext.spark_ml.task_params import (
    check_class_weight,
    check_classes,
)


class ObjectiveParams(Declared):
    """The network, its columns, its loss and its optimizer."""

    model: Option[Any] = option("The network to train. `fit` trains a copy.")
    feature_cols: Option[Sequence[str]] = option(
        "The input columns, in the order of the model's inputs.", checks.names
    )
    label_cols: Option[Sequence[str]] = option(
        "The target columns, in the order of the model's outputs. None are needed if the loss takes none.",
        checks.names,
    )
    label_shapes: Option[Sequence[Sequence[int] | None]] = option(
        "One shape for each label column. Taken from the model's outputs if absent.", checks.shapes
    )
    sample_weight_col: Option[str] = option("A column that weights each row's loss.", checks.text)
    augment_fn: Option[Callable[..., Any]] = option(
        "A function of `(batch, rng)` that returns a changed training batch. `rng` is a NumPy Generator, new "
        "in every pass and the same after a resume. Validation and `transform` never run it.",
        checks.function_of("batch", "rng"),
    )
    classes: Option[Sequence[Any]] = option(
        "A classification's classes, in the order of the network's outputs. If absent, they are the label's "
        "values in the training and validation rows, in ascending order. There may be up to 100,000, or 100 "
        "of a label with fractions. Numbers must ascend. A batch has their indices.",
        check_classes,
    )
    class_weight: Option[str | Mapping[Any, float]] = option(
        "A weight for each value of the label, or `'balanced'`. It multiplies a training row's weight, and "
        "leaves validation as it is. A class that is left out has 1, and `'balanced'` is scikit-learn's "
        "rule. A LightningModule or a `train_fn` must read `batch['class_weight']`, or the "
        "`sample_weight_col` if there is one.",
        check_class_weight,
    )
    optimizer: Option[Any] = option("An optimizer for the model.")
    loss: Option[Any] = option("One loss for all labels, or one for each.")
    loss_weights: Option[Any] = option("One factor for each label's loss.")
    metrics: Option[Any] = option("What to measure besides the loss.")
    callbacks: Option[Sequence[Any]] = option(
        "Keras's or Lightning's callbacks. They run on every worker, and read metrics over all workers.",
        checks.list_of(),
        default=(),
    )


class ScheduleParams(Declared):
    """The epochs, the batches and the learning rate."""

    epochs: Option[int] = option("How many epochs this fit trains.", checks.positive, default=1)
    monitor: Option[str] = option(
        "The metric, as `getEpochMetrics()` names it, whose best epoch `fit` returns. It is `'val_loss'` if "
        "only `patience` is given. With neither, `fit` returns the last epoch.",
        checks.text,
    )
    mode: Option[str] = option(
        "Whether the `'min'` or the `'max'` of `monitor` is best. A name such as loss or auc implies it.",
        checks.one_of("min", "max"),
    )
    patience: Option[int] = option(
        "The fit stops after this many epochs in a row that do not improve `monitor`. If absent it runs on.",
        checks.whole(0),
    )
    batch_size: Option[int] = option(
        "Rows in a step over all workers; with `num_proc`, `backend` or `scale_lr=True`, in each worker. "
        "With `global_batch_size`, if you set it, the most rows that a worker runs at once.",
        checks.positive,
        default=32,
    )
    global_batch_size: Option[int] = option(
        "Rows in a step over all workers. Each step then has the same rows on any number of workers, and the "
        "rate is not scaled. Without `num_proc`, `backend` or `scale_lr=True`, it is `batch_size` if absent.",
        checks.positive,
    )
    val_batch_size: Option[int] = option(
        "Rows in a validation step: over all workers where the batch is global, and otherwise in each. By "
        "default it follows the training batch.",
        checks.positive,
    )
    train_steps_per_epoch: Option[int] = option(
        "The steps of an epoch. By default the rows divided by the whole batch, at least 1.", checks.positive
    )
    validation: Option[float | str | DataFrame] = option(
        "The share of rows to validate on, a column that is true or above 0 for those rows, or a DataFrame "
        "of them. A DataFrame is never saved with the estimator.",
        checks.validation,
    )
    validation_steps_per_epoch: Option[int] = option(
        "Batches that each worker validates on. By default every validation row counts exactly once.",
        checks.positive,
    )
    random_seed: Option[int] = option(
        "Seeds the validation split, the order of rows and the framework.", checks.whole(0, 2**63 - 1)
    )
    learning_rate: Option[float] = option(
        "The learning rate, in place of the optimizer's own. It is never scaled. With no optimizer, Adam's.",
        checks.rate,
    )
    scale_lr: Option[bool] = option(
        "Whether the learning rate is multiplied by the number of workers. If absent, it is with `num_proc` "
        "or `backend`, except for L-BFGS. A summed loss's never is, nor one from `learning_rate`, "
        "`optimizer_fn` or `train_fn`, nor one with `global_batch_size`.",
        checks.flag,
    )
    backward_passes_per_step: Option[int] = option(
        "Batches whose gradients are averaged into one update.", checks.positive, default=1
    )
    mixed_precision: Option[str] = option(
        "The type to compute in where that is safe, `'bfloat16'` or `'float16'`. Weights keep their type.",
        checks.one_of("bfloat16", "float16"),
    )
    gradient_compression: Option[Any] = option(
        "`Compression.fp16` sends gradients between workers as 16-bit floats.", checks.compression
    )
