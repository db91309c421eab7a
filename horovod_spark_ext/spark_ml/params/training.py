"""The parameters that say what is trained, and for how long."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyspark.sql import DataFrame

from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option
from horovod_spark_ext.spark_ml.params.task import (
    check_class_weight,
    check_classes,
)


class ObjectiveParams(Declared):
    """The network, its columns, its loss and its optimizer."""

    model: Option[Any] = option("The network to train. `fit` trains a copy.")
    feature_cols: Option[Sequence[str]] = option(
        "The input columns, in the order of the model's inputs.\n\n"
        "A name matches exactly, or else ignoring case, and backticks are optional. `ctx.price` is a "
        "struct's field, unless a column has that very name.",
        checks.names,
    )
    label_cols: Option[Sequence[str]] = option(
        "The target columns, in the order of the model's outputs. None are needed if the loss takes none.\n\n"
        "Without labels, a plain PyTorch module's `loss` gets only what `forward` returns, and `metrics` "
        "and `train_minibatch_fn` are refused. Keras uses `add_loss`, `compute_loss` or `train_step`, of "
        "which only the last two can apply sample weights. `transform` then adds `output`, and each "
        "output needs a value for each row.",
        checks.names,
    )
    label_shapes: Option[Sequence[Sequence[int] | None]] = option(
        "One shape for each label column. Taken from the model's outputs if absent.", checks.shapes
    )
    sample_weight_col: Option[str] = option(
        "A column that weights each row's loss.\n\n"
        "A negative, NaN or infinite weight is refused, and so are training or validation weights that "
        "are all 0.\n\n"
        "The loss keeps its own divisor, so weights of 1 change nothing. A PyTorch loss must be an "
        "`nn.*Loss`, take `reduction='none'` or give a value for each row. A `LightningModule` applies "
        "the weights itself.",
        checks.text,
    )
    augment_fn: Option[Callable[..., Any]] = option(
        "A function of `(batch, rng)` that returns a changed training batch. `rng` is a NumPy Generator, "
        "new in every pass and the same after a resume. Validation and `transform` never run it.\n\n"
        "It runs last, and must return as many rows. It may change labels, but the loss must then take "
        "both kinds, as PyTorch's cross-entropy does. An in-memory loader, or a data module with its own "
        "reader, is refused with it.\n\n"
        "Under a global batch, a draw with an axis as long as the batch, such as `rng.random(rows)`, "
        "gives each row the same values on any worker. Any other draw is the same for the whole step, so "
        "in a loop over rows use `rng.spawn(rows)`. After a batch function that drops or adds rows, or "
        "with a batch for each worker, the draws depend on the worker count.",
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
    optimizer: Option[Any] = option(
        "An optimizer for the model.\n\n"
        "In PyTorch, `LBFGS` and others whose `step` needs a closure work as the only optimizer, without "
        "`'float16'`. Each evaluation is averaged over the workers. Under Lightning they cannot "
        "accumulate gradients, and with `model_fn` they need `scale_lr=False`."
    )
    loss: Option[Any] = option(
        "One loss for all labels, or one for each.\n\n"
        "Each worker's gradient counts by what its loss divides by, so a step is that of one process on "
        "the same rows. That is exact for the framework's own losses, with class weights, ignored labels "
        "or a sum. Any other counts as a mean over rows, as does the loss of a `training_step`."
    )
    loss_weights: Option[Any] = option("One factor for each label's loss.")
    metrics: Option[Any] = option(
        "What to measure besides the loss.\n\n"
        "In Keras these are as in `compile`. In PyTorch each is a name, a torchmetrics object or "
        "`f(output, label)`, or a list with one for each label. It is logged under its own name, after "
        "the label's if there are several.\n\n"
        "The names are `'accuracy'`, `'f1'`, `'auc'`, `'mae'`, `'mse'` and `'rmse'`, with scikit-learn's "
        "values and no sample weights. With over two classes, F1 and AUC are means over the classes. The "
        "loss tells whether outputs are logits, and which label to ignore. `'auc'` is NaN if only one "
        "class occurs.\n\n"
        "In validation a function is called once on the whole set, which may take 256 MiB. Past that it "
        "must be a mean over rows. In training it is averaged over batches."
    )
    callbacks: Option[Sequence[Any]] = option(
        "Keras's or Lightning's callbacks. They run on every worker, and read metrics over all workers.",
        checks.list_of(),
        default=(),
    )


class ScheduleParams(Declared):
    """The epochs, the batches and the learning rate."""

    epochs: Option[int] = option("How many epochs this fit trains.", checks.positive, default=1)
    monitor: Option[str] = option(
        "The metric, as `getEpochMetrics()` names it, whose best epoch `fit` returns. It is `'val_loss'` "
        "if only `patience` is given. With neither, `fit` returns the last epoch.\n\n"
        "A tie keeps the earlier epoch, NaN is never the best, and an epoch without the metric does not "
        "count. If no epoch has a number, the fit warns and returns the last. An unknown name is refused. "
        "A returned optimizer has the last epoch's state.\n\n"
        "A later fit of the run goes on from the last epoch. It returns the earlier best again unless it "
        "beats it, or has other rows, weights, transformations or another rule. To go on from the best "
        "weights, give `model.getModel()` to a new run.",
        checks.text,
    )
    mode: Option[str] = option(
        "Whether the `'min'` or the `'max'` of `monitor` is best. A name such as loss or auc implies it.",
        checks.one_of("min", "max"),
    )
    patience: Option[int] = option(
        "The fit stops after this many epochs in a row that do not improve `monitor`. If absent it runs "
        "on.\n\n"
        "0 acts as 1. A NaN uses up patience, and patience that has run out starts afresh in a later fit.",
        checks.whole(0),
    )
    batch_size: Option[int] = option(
        "Rows in a step over all workers; with `num_proc`, `backend` or `scale_lr=True`, in each worker. "
        "With `global_batch_size`, if you set it, the most rows that a worker runs at once.",
        checks.positive,
        default=32,
    )
    global_batch_size: Option[int] = option(
        "Rows in a step over all workers. Each step then has the same rows on any number of workers, and "
        "the rate is not scaled. Without `num_proc`, `backend` or `scale_lr=True`, it is `batch_size` if "
        "absent.\n\n"
        "The workers need not divide it. A share above `batch_size` runs in pieces whose gradients add "
        "up, and is still one step for schedulers and callbacks. The share runs whole, with a warning, in "
        "a `train_fn`, a `train_minibatch_fn`, a Keras `train_step` or stateful layer, and under "
        "Lightning's manual optimization or `dataloader_iter`. A worker with an empty share runs other "
        "rows with no weight, but a `train_fn` gets a batch of no rows.\n\n"
        "It is refused with `scale_lr=True`, with Petastorm as the reader, with a data module that has "
        "its own reader, and in an interrupted run that began without a global batch.",
        checks.positive,
    )
    val_batch_size: Option[int] = option(
        "Rows in a validation step: over all workers where the batch is global, and otherwise in each. By "
        "default it follows the training batch.",
        checks.positive,
    )
    train_steps_per_epoch: Option[int] = option(
        "The steps of an epoch. By default the rows divided by the whole batch, at least 1.\n\n"
        "Keras rounds that up, and the others round down. The rows left over begin the next epoch.",
        checks.positive,
    )
    validation: Option[float | str | DataFrame] = option(
        "The share of rows to validate on, a column that is true or above 0 for those rows, or a "
        "DataFrame of them. A DataFrame is never saved with the estimator.\n\n"
        "A column marks the rows for good, whereas a fraction splits a table anew when it grows or the "
        "seed changes. A later fit of a run is refused if it would then validate on rows that the run has "
        "trained on. `fit` refuses a null or negative value in the column, and takes a fraction from each "
        "partition. `fit_on_parquet` filters rows as it reads, so there a large validation set costs a "
        "scan of the data in each epoch, which `val_path` avoids.\n\n"
        "A DataFrame must have the training frame's types and shapes, and is cached apart from it, with "
        "no `cache_key`. It does not pass through a Pipeline's earlier stages. Under a tuner it is the "
        "same for all trials, and decides only early stopping.",
        checks.validation,
    )
    validation_steps_per_epoch: Option[int] = option(
        "Batches that each worker validates on. By default every validation row counts exactly once.\n\n"
        "A smaller number takes the same first batches in every epoch, and a larger one starts over.",
        checks.positive,
    )
    random_seed: Option[int] = option(
        "Seeds the validation split, the order of rows and the framework.\n\n"
        "If absent, each run draws one, and the split uses 0 so that fits share one staged dataset.",
        checks.whole(0, 2**63 - 1),
    )
    learning_rate: Option[float] = option(
        "The learning rate, in place of the optimizer's own. It is never scaled. With no optimizer, "
        "Adam's.\n\n"
        "- With several parameter groups or optimizers, it becomes the highest rate, and the others keep "
        "their ratio to it.\n"
        "- With a torch scheduler it becomes the full rate, such as `OneCycleLR`'s `max_lr`. Warm-ups and "
        "floors keep their ratio.\n"
        "- A `scheduler_fn` finds it in the optimizer, and a callback or hook finds it there too. A "
        "LightningModule's `lr` or `learning_rate` changes with it.\n"
        "- In a continued run, the same value goes on from where a schedule has brought it, and another "
        "takes effect at once.\n\n"
        "It is refused with a `train_fn`, a Keras `LearningRateSchedule`, a scheduler that ignores its "
        "optimizer's rate, and several Keras optimizers at different rates.",
        checks.rate,
    )
    scale_lr: Option[bool] = option(
        "Whether the learning rate is multiplied by the number of workers. If absent, it is with "
        "`num_proc` or `backend`, except for L-BFGS. A summed loss's never is, nor one from "
        "`learning_rate`, `optimizer_fn` or `train_fn`, nor one with `global_batch_size`.\n\n"
        "A returned optimizer has the rate divided again. Without `num_proc` or `backend`, True starts a "
        "worker in every task slot.",
        checks.flag,
    )
    backward_passes_per_step: Option[int] = option(
        "Batches whose gradients are averaged into one update.\n\n"
        "A last, smaller group makes an update too. A loss over padded, ignored or weighted labels is "
        "divided by their count in the whole update, as in one large batch.",
        checks.positive,
        default=1,
    )
    mixed_precision: Option[str] = option(
        "The type to compute in where that is safe, `'bfloat16'` or `'float16'`. Weights keep their "
        "type.\n\n"
        "Trainable weights must be float32. `'float16'` scales the loss: a step whose gradients overflow is "
        "skipped on every worker and the scale is halved, which is usual in a fit's first steps.\n\n"
        "In PyTorch, `forward` runs under `torch.autocast` and the loss gets float32 outputs. It is refused "
        "with `train_minibatch_fn`, so use autocast there. In Lightning the whole step does, and "
        "`trainer_args['precision']` is refused. With `'float16'`, every step must return a loss or use "
        "`manual_backward`.\n\n"
        "In Keras, output and preprocessing layers stay in float32, as do the returned model and all "
        "files. With `'float16'`, a custom `train_step` must take the gradients of "
        "`self.optimizer.scale_loss(loss)`.",
        checks.one_of("bfloat16", "float16"),
    )
    gradient_compression: Option[Any] = option(
        "`Compression.fp16` sends gradients between workers as 16-bit floats.", checks.compression
    )
