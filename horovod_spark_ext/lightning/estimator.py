"""The estimator for a LightningModule, and the model that it returns."""

from __future__ import annotations

import copy
import difflib
import inspect
import logging
import numbers
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from data_loaders.user_warnings import warn
from horovod_spark_ext import extras

with extras.needing("lightning"):
    import torch
    import torchmetrics  # noqa: F401

import numpy as np
from pyspark.sql import DataFrame, Row, types

from data_loaders.decode.columns import setting
from data_loaders.reading.transformation import stack
from horovod_spark_ext.lightning.checks import (
    FOR_PLAIN_MODULES,
    check_closure,
    check_module,
    check_needs_no_label,
    check_not_given,
    check_outputs,
    check_sharded_arguments,
    one_package,
    signature_of,
)
from horovod_spark_ext.lightning.hooks import deprecated
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.packages import (
    TRANSFER_HOOKS,
    default_package,
    dry_run,
    find,
    package_of,
    uncompiled,
)
from horovod_spark_ext.lightning.scorer import (
    HookedScorer,
    RowScoring,
    forward_row,
    has_hooks,
    idle_trainer,
    loss_for_output,
    overrides,
    predict_row,
    transfer_batch,
)
from horovod_spark_ext.lightning.strategy import WeightColumn
from horovod_spark_ext.lightning.trainer import LightningTask
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.logits import kind_by_loss
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, carried
from horovod_spark_ext.scoring.task import Scoring
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.model import MADE_UP_ROWS
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.spark_ml.transform import for_tasks, score_rows
from horovod_spark_ext.torch.estimator import ModuleEstimator, ModuleModel
from horovod_spark_ext.torch.inputs import Inputs, infer_inputs, raise_if_mismatch, resized, to_tensors
from horovod_spark_ext.torch.inspection import names_in
from horovod_spark_ext.torch.metrics import metric_names
from horovod_spark_ext.torch.optimizers import (
    check_unscheduled,
    learning_rate,
    needs_closure,
    schedulers_in,
)
from horovod_spark_ext.torch.saving.bundle import Bundle, hollow_copy
from horovod_spark_ext.torch.scorer import TorchScorer
from horovod_spark_ext.torch.sharding import WORKER_MODULES
from horovod_spark_ext.training.classes import WEIGHT_COLUMN
from horovod_spark_ext.training.feed import close_loader
from horovod_spark_ext.training.gpu_errors import trial_on_cpu
from horovod_spark_ext.training.job import Job, Trainer
from horovod_spark_ext.training.shapes import row_shape, shape_of

__all__ = ["MIN_PL_VERSION", "LightningEstimator", "LightningModel", "TorchEstimator", "TorchModel"]

_logger = logging.getLogger(__name__)

MIN_PL_VERSION = "2.6.0"

# A module with any of these is not ready to take a batch until a Trainer has run them.
_PREPARING_HOOKS = (
    "setup",
    "configure_model",
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    *TRANSFER_HOOKS,
)
# These arguments of Lightning 1 are implemented by our own code, so the Trainer never sees them.
_TRANSLATED = ("checkpoint_callback", "stochastic_weight_avg", "terminate_on_nan")
_SET_BY_ESTIMATOR = "the estimator places one worker on each device; see num_proc and use_gpu"
_REMOVED = "Lightning 2 does not have it"
_WITHOUT_EFFECT = {
    **dict.fromkeys(("accelerator", "devices", "gpus", "num_nodes", "strategy"), _SET_BY_ESTIMATOR),
    **dict.fromkeys(("progress_bar_refresh_rate", "weights_summary", "flush_logs_every_n_steps"), _REMOVED),
}

PredictionFn = Callable[[torch.nn.Module, Row], Any]


class TorchModel(ModuleModel):
    """A trained module as a Spark ML model.

    ``transform`` runs a LightningModule's batch hooks and ``predict_step`` on ``{column: tensor}``. Without a
    ``predict_step`` it calls ``forward`` with the features.

    ``getHistory()`` is the Trainer's final ``logged_metrics``: a tensor for each name, over all workers.

    That batch has the labels and weights too, where the frame has them with no null. The hooks that start a
    prediction run once in each Python worker. ``setup``, the hooks that end one and callbacks do not run.
    """

    _title = "LightningModel"
    _calls_by_name = True

    _skips_predict_step: Option[bool] = option(
        "Whether the outputs are `forward`'s in any case, as they were before format version 3.",
        default=False,
    )

    @classmethod
    def _from_version_2(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"_skips_predict_step": True, **super()._from_version_2(values)}

    def _runs_step(self) -> bool:
        is_skipped = self.getOrDefault("_skips_predict_step")
        return not is_skipped and overrides(uncompiled(self._module()), "predict_step")

    def _scorer(self) -> TorchScorer:
        if not has_hooks(module := uncompiled(self._module())) or self.getOrDefault("_from_horovod"):
            return super()._scorer()
        return self._scorer_of(partial(HookedScorer, runs_step=self._runs_step()), module)

    def _validation_batches(self, job: Job, opened: ExitStack) -> Iterable[Any]:
        from horovod_spark_ext.lightning.datamodule import build_data_module

        data = build_data_module(job, job.reader_options)
        data.trainer = idle_trainer(data)
        data.trainer.validating = True
        data.setup("fit")
        opened.callback(data.teardown, "fit")
        loader = data.val_dataloader()
        opened.callback(close_loader, loader)
        return (transfer_batch(data, batch, torch.device("cpu")) for batch in loader)

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        if package_of(uncompiled(self._module())) is None:
            return super()._loss_at(index, batch, output, label)
        if batch is None:
            raise NotImplementedError("The module cannot be run without rows.")
        columns = {**batch, **self._made_up_labels(index, label)}
        if transformation := self._applied_transformation():
            columns = transformation(copy.deepcopy(columns))
        if self.getSourceCols():  # The transformation has made labels of its own, or none.
            columns |= self._made_up_labels(index, label)
        scorer = PackedScorer.of(self._scorer()).copy()
        assert isinstance(scorer, TorchScorer)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            scored = scorer.predict(copy.deepcopy(columns))[index]
            return loss_for_output(scorer, columns, scored, output)

    def _kind_by_loss(self, features: Callable[[], Mapping[str, Array] | None]) -> str | None:
        if package_of(uncompiled(self._module())) is None:
            return super()._kind_by_loss(features)
        return kind_by_loss(partial(self._loss_at, 0, features()))

    def _made_up_labels(self, index: int, label: int) -> dict[str, Array]:
        """Make the labels and weights for a trial step: ``label`` in one column, weights of 1."""
        metadata, columns = self.getOrDefault("_metadata") or {}, {}
        for position, name in enumerate(self.getLabelColumns()):
            kind = metadata.get(name, {}).get("spark_data_type") or types.DoubleType
            natural = "int64" if issubclass(kind, types.IntegralType) else self._float_dtype()
            natural = "bool" if kind is types.BooleanType else natural
            dtype = setting(self.getColumnDtypes() or {}, name) or natural
            shape = MADE_UP_ROWS, *self._shapes().get(name, ())
            columns[name] = np.full(shape, label * (position == index), dtype)
        if classes := self._classes():
            columns[classes.column] = stack([classes.values[label]] * MADE_UP_ROWS)
        unnamed = None if self._in_validation("class_weight") is None else WEIGHT_COLUMN
        if weight := self._in_validation("sample_weight_col") or unnamed:
            columns[weight] = np.ones(MADE_UP_ROWS, self._float_dtype())
        return columns

    def _estimator(self, values: dict[str, Any]) -> TorchEstimator:
        return TorchEstimator(**self._with_loss(values))

    def get_prediction_fn(self) -> PredictionFn:
        """Return the function that scores a single Row.

        A subclass may return its own. ``transform`` then calls it for each row, which is far slower than
        scoring batches.

        Returns:
            A function from the module and a Row to the module's outputs.
        """
        inputs, labels = self._feature_inputs(), self.getLabelColumns() or ()
        if self.getOrDefault("_from_horovod"):  # It ran no hook.
            return partial(forward_row, inputs=inputs)
        return partial(predict_row, inputs=inputs, labels=labels, runs_step=self._runs_step())

    def _local_scoring(self, frame: DataFrame, scorer: PackedScorer) -> Scoring:
        if type(self).get_prediction_fn is not TorchModel.get_prediction_fn:
            raise ValueError(
                "The function from get_prediction_fn takes Spark's Rows, so predict cannot call it. Use "
                "transform, or move its code to the module's predict_step."
            )
        return super()._local_scoring(frame, scorer)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if type(self).get_prediction_fn is TorchModel.get_prediction_fn:
            return super()._transform(dataset)
        self._check_frame(dataset)
        if self._task() is not None:
            raise ValueError(
                "A task's columns are made from batches, and the function from get_prediction_fn scores "
                "single rows. Leave get_prediction_fn as it is, and define predict_step."
            )
        if any(self._steps()):
            raise ValueError(
                "The function from get_prediction_fn gets each Row as it is, so the model's own "
                "preprocessing cannot run first. Leave get_prediction_fn as it is, and define predict_step."
            )
        if self._applied_transformation() is not None:
            raise ValueError(
                "The function from get_prediction_fn gets each Row as it is, so no transformation can run "
                "first. Transform the row in that function, and call setApplyTransformations(False)."
            )
        with pickling.noting_modules() as modules:
            scorer, function = self._packed_scorer(), carried(self.get_prediction_fn())
        features = self._read_features()
        sizes, _ = self._known_outputs(scorer, dataset, features)
        # The function is the user's, so with nothing to go by, its outputs are taken to be like the labels.
        names = self.getOutputCols()
        sizes = sizes if sizes and len(sizes) == len(names) else [1] * len(names)
        # It may also turn a logit into a probability, so the loss says nothing of how to round.
        outputs = [replace(each, is_logit=False) for each in self._outputs(sizes, lambda: None)]
        scoring = RowScoring(for_tasks(scorer, dataset.sparkSession), function, modules)
        return score_rows(dataset, scoring, outputs)


class TorchEstimator(ModuleEstimator[TorchModel]):
    """Trains a LightningModule with Lightning's own Trainer. ``training_step`` gets ``{column: tensor}``.

    A plain module is accepted too, with ``optimizer`` and ``loss``. Whatever is logged is reduced over all
    workers before a callback reads it, with or without ``sync_dist``. With a ``ModelCheckpoint`` that has a
    ``monitor``, the fitted model has the best weights.

    This class is also named ``TorchEstimator``.

    **Logged values**

    - A logger gets rank 0's value of a training step, unless ``sync_dist=True`` or a callback has a batch
      hook. Every worker must log a torchmetrics object.
    - Before ``on_validation_epoch_end``, the lists and counters that the steps filled get all workers' items,
      on the module and on callbacks. Code that names a collective, a ``reduce_fx``, the rank or its own
      number of batches keeps its worker's values.
    - ``self.all_gather`` refuses unequal shapes, and workers' validation rows may differ by one. Collect rows
      with ``torchmetrics.CatMetric``. A worker with no rows gets a stand-in batch that counts in no metric.

    **Steps and schedules**

    - Gradients are averaged before clipping and ``on_after_backward``, in manual optimization too. Where a
      share of a global batch runs in pieces, ``training_step`` runs for each with the same ``batch_idx``.
    - Where the rate is scaled, so is the whole schedule, but not a number that a hook sets.
    - A continued run keeps its schedule's step, unless the rate or the scheduler's class is new. Give
      ``OneCycleLR`` ``total_steps=trainer.estimated_stepping_batches``, which counts from the run's start.
    - ``patience`` waits for ``min_epochs``. With ``val_check_interval`` or weight averaging, use
      ``EarlyStopping`` and ``ModelCheckpoint`` instead. Run Lightning's ``Tuner`` on a local sample first.

    **Files**

    - A ``ModelCheckpoint`` writes to the run's ``checkpoints/``, or to its ``dirpath`` on rank 0's host. One
      from ``configure_callbacks`` under ``model_fn`` needs a ``store`` or a ``run_id`` for its files to last.
    - Its files and the run's ``checkpoint.ckpt`` suit ``load_from_checkpoint``. Each holds the whole module,
      so beside a large frozen base prefer the estimator's ``monitor``.
    - Files with the same content are hard links from 1 MiB, so save a changed one under a new name.

    Lightning 1's ``training_epoch_end``, ``validation_epoch_end``, ``on_epoch_start`` and ``on_epoch_end``
    are still called, with a warning. Its other dropped hooks are not.
    """

    _title = "LightningEstimator"
    _framework = "lightning"
    _checkpoint_suffix = ".ckpt"
    _calls_by_name = True

    trainer_args: Option[Mapping[str, Any]] = option(
        "Keywords for Lightning's Trainer, which win over the estimator's.\n\n"
        "`callbacks` add to the estimator's. `max_steps`, `min_steps`, `min_epochs` and `max_time` count "
        "from this fit's start. `sync_batchnorm` works on CPUs too. The progress bar, the summary and "
        "the sanity check are off unless you set them. `accelerator`, `devices`, `num_nodes` and "
        "`strategy` have no effect. `overfit_batches` is refused, and so is a time as "
        "`val_check_interval`.",
        checks.dict_of(),
    )
    logger: Option[Any] = option(
        "A Lightning logger, several, or False for none. By default TensorBoard, in the run's logs."
    )
    log_every_n_steps: Option[int] = option(
        "Steps between writes to the logger.", checks.whole(0), default=50
    )
    profiler: Option[Any] = option("A Lightning profiler, or its name.")
    terminate_on_nan: Option[bool] = option(
        "Whether a loss or a weight that is not finite ends the fit with an error.",
        checks.flag,
        default=False,
    )
    num_gpus: Option[int] = option(
        "GPUs for each worker: 0 or 1. Deprecated for `use_gpu`.",
        checks.whole(0, 1),
        stem="NumGPUs",
    )

    def get_model_class(self) -> type[TorchModel]:
        """Return the class of the model that ``fit`` builds."""
        return TorchModel

    def getUseGpu(self) -> bool:
        """Get ``use_gpu``: whether a worker trains on its GPU, if it has one."""
        return bool(self.getOrDefault("use_gpu")) and self.getNumGPUs() != 0

    def _float_dtype(self) -> str:
        is_double = str((self.getTrainerArgs() or {}).get("precision")).startswith("64")
        return "float64" if is_double else super()._float_dtype()

    def _module(self) -> torch.nn.Module:
        return uncompiled(super()._module())

    def _is_plain(self) -> bool:
        """Tell whether the module is not Lightning's. Of one that workers build, the parameters tell."""
        if self._builds_network():
            return bool(self._given_for_plain() or self._task())
        return package_of(self._module()) is None

    def _may_be_either(self) -> bool:
        """Tell whether only the workers will see if the task's loss and optimizer are needed."""
        return self._builds_network() and self._task() is not None and not self._given_for_plain()

    def _has_default_loss(self) -> bool:
        return super()._has_default_loss() and self._is_plain()

    def _has_default_optimizer(self) -> bool:
        return super()._has_default_optimizer() and self._is_plain()

    def _given_for_plain(self) -> list[str]:
        return [name for name in FOR_PLAIN_MODULES if self.getOrDefault(name) is not None]

    def _known_module(self) -> Any:
        """Return the module, or None if only the workers will have it."""
        return None if self._builds_network() else self._module()

    def _callbacks(self) -> list[Any]:
        arguments = self.getTrainerArgs() or {}
        given = [*self.getCallbacks(), *checks.list_of()("callbacks", arguments.get("callbacks") or [])]
        if not isinstance(saver := arguments.get("checkpoint_callback"), bool | None):
            given.append(saver)
        return list({id(each): each for each in given}.values())

    def _package(self) -> str:
        """Name the one Lightning package that the module, the callbacks and the loggers come from."""
        callbacks = self._callbacks()
        loggers = checks.list_of()("logger", self.getLogger())
        package = one_package([self._known_module(), *callbacks, *loggers]) or default_package()
        for callback in callbacks:
            if not isinstance(callback, find(package, "Callback")):
                checks.refuse("Each entry of callbacks", "an instance of Lightning's Callback", callback)
        return package

    def _check_params(self) -> None:
        super()._check_params()
        _check_trainer_args(self._given_arguments(), self._package())
        if self.getNumGPUs() is not None:
            deprecated("num_gpus", "Pass use_gpu.")
        if self.getTrainMinibatchFn() is not None:
            raise ValueError(
                "Lightning runs the steps, so train_minibatch_fn would never be called. Put its code in a "
                "LightningModule's training_step, or use horovod_spark_ext.torch.TorchEstimator."
            )
        if self._is_plain():
            self._check_plain_module()
        else:
            check_not_given(self._given_for_plain())
        self._metric_groups()
        if (optimizer := self._plain_optimizer()) is not None and not self._schedulers():
            check_unscheduled(optimizer, "Return both from configure_optimizers of a LightningModule.")
        if self._shards():
            check_sharded_arguments(self._effective_arguments())
        if not self._builds_network():
            check_module(self._module(), self._effective_arguments(), self._weight_column())

    def _plain_optimizer(self) -> Any:
        """Return a plain module's optimizer, wrapped or not. A LightningModule has none yet."""
        module = self._known_module()
        return module.configure_optimizers() if isinstance(module, PlainModule) else self.getOptimizer()

    def _schedulers(self) -> list[Any]:
        """Find the schedulers of a plain module's optimizer that a callback holds, and so can step."""
        optimizer, callbacks = self._plain_optimizer(), self._callbacks()
        return [] if optimizer is None else schedulers_in(callbacks, optimizer, self._module())

    def _losses(self) -> list[Any]:
        module = self._known_module()
        return module.objective.losses if isinstance(module, PlainModule) else super()._losses()

    def _has_objective(self) -> bool:
        return self._is_plain() or isinstance(self._known_module(), PlainModule)

    def _learning_rate(self) -> float | None:
        if (optimizer := self._plain_optimizer()) is not None:
            return learning_rate(optimizer)
        # A scheduler has already set the first rate of its warm-up.
        return learning_rate(self._first_optimizer(), ("max_lr", "initial_lr", "lr"))

    def _metric_names(self) -> list[str] | None:
        if not self._is_plain() or self._may_be_either() or self._callbacks():  # A callback may log too.
            return None
        return metric_names(self._metric_groups(), self._network_labels(), "train_loss")

    def _finds_own_step(self) -> bool:
        return needs_closure(self._first_optimizer())

    def _first_optimizer(self) -> Any:
        """Return a plain module's optimizer, or the first that a copy of the module makes, or None."""
        if (optimizer := self._plain_optimizer()) is not None or self._builds_network() or self._is_plain():
            return optimizer
        try:
            with dry_run():
                made = hollow_copy(self._module()).configure_optimizers()
        except Exception:
            _logger.debug("configure_optimizers needs a Trainer.", exc_info=True)
            return None
        while isinstance(made, list | tuple | Mapping) and made:
            made = made.get("optimizer") if isinstance(made, Mapping) else made[0]
        return made

    def _run_signature(self) -> dict[str, str]:
        own = {"loss": self._loss_signature()} if self._has_objective() and not self._may_be_either() else {}
        if not self._builds_network():
            own = signature_of(self._module(), with_loss=not self._has_objective()) | own
        return super()._run_signature() | own

    def _keeps_checkpoints(self) -> bool:
        callbacks = self._callbacks()
        if package_of(module := self._known_module()) is not None:
            try:
                callbacks += checks.list_of()("callbacks", copy.copy(module).configure_callbacks() or [])
            except Exception:
                _logger.debug("configure_callbacks needs a Trainer.", exc_info=True)
                return "ModelCheckpoint" in names_in(module, "configure_callbacks")
        saver = find(self._package(), "callbacks.ModelCheckpoint")
        if (self.getTrainerArgs() or {}).get("default_root_dir"):
            return False
        # A single file holds no more than the fitted model does.
        in_run = [each for each in callbacks if isinstance(each, saver) and each.dirpath is None]
        counts = [2 if each.save_top_k == -1 else each.save_top_k + bool(each.save_last) for each in in_run]
        return bool(sum(counts) > 1)

    def _given_arguments(self) -> dict[str, Any]:
        names = ("logger", "log_every_n_steps", "profiler", "terminate_on_nan")
        own = {name: self.getOrDefault(name) for name in names}
        given = self.getTrainerArgs() or {}
        if mixed := self.getMixedPrecision():
            if given.get("precision") is not None:
                raise ValueError("Give mixed_precision or trainer_args['precision'], not both.")
            given = {**given, "precision": "bf16-mixed" if mixed == "bfloat16" else "16-mixed"}
        return {**own, **given, "callbacks": self._callbacks()}

    def _effective_arguments(self) -> dict[str, Any]:
        """Reduce the arguments to those that a worker acts on. ``callbacks`` has any checkpoint callback."""
        kept = {name: value for name, value in self._given_arguments().items() if name not in _WITHOUT_EFFECT}
        if isinstance(is_wanted := kept.pop("checkpoint_callback", None), bool):
            kept.setdefault("enable_checkpointing", is_wanted)  # Its name since Lightning 1.5.
        plugins = checks.list_of()("plugins", kept.pop("plugins", None) or [])
        synchronizer = find(self._package(), "plugins.TorchSyncBatchNorm")
        others = [each for each in plugins if not isinstance(each, synchronizer)]
        kept["sync_batchnorm"] = bool(kept.get("sync_batchnorm")) or len(others) < len(plugins)
        return kept | ({"plugins": others} if others else {})

    def _without_effect(self) -> dict[str, str]:
        reasons = super()._without_effect()
        if not self._has_objective():
            reasons["metrics"] = "a LightningModule logs its own, best as torchmetrics objects"
        return reasons

    def _logs_to_tensorboard(self) -> bool:
        return self._given_arguments()["logger"] is not False

    def _worker_modules(self) -> list[str]:
        sharding = WORKER_MODULES if self._shards() else ()
        return [LightningTask.__module__, self._package(), *self._compiler_and_libraries(), *sharding]

    def _scoring_modules(self) -> list[str]:
        return [HookedScorer.__module__, self._package()]

    def _worker_task(self, job: Job, extras: dict[str, Any]) -> LightningTask:
        bundle, inputs = Bundle.of(self._parts() | extras), self._inputs_for(job)
        return LightningTask(self._package(), bundle, inputs, self._targets() if self._is_plain() else None)

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        arguments = self._effective_arguments()
        passes = arguments.get("accumulate_grad_batches") or self.getBackwardPassesPerStep()
        check_closure(self._first_optimizer(), arguments.get("precision"), passes)
        extras: dict[str, Any] = {"schedulers": self._schedulers(), "has_epochs": self.isSet("epochs")}
        extras["compiled"] = None if self.getModel() is self._known_module() else self.getModel()
        extras |= {
            "asks_to_scale": bool(self.getOrDefault("scale_lr")),
            "given_for_plain": self._given_for_plain(),
            "has_task": self._task() is not None,
        }
        task = self._worker_task(job, extras | {"arguments": arguments})
        if self._builds_network():
            return task.fit
        with trial_on_cpu(self.getUseGpu()):
            if sample is not None and self._is_plain():
                self._try_plain_module(task.parts.open(), task.inputs, sample)
            elif sample is not None:
                self._try_module(task.parts.open()["model"], task.inputs, job, sample)
        return task.fit

    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        module = self._module()
        self._warn(self._without_effect())
        if self._is_plain():
            self._check_losses()
        elif self.isSet("loss") or self.isSet("loss_weights"):
            raise ValueError("A LightningModule has its own loss, so evaluate takes none. Log it instead.")
        elif not overrides(module, "validation_step"):
            raise ValueError(
                f"evaluate returns what validation_step logs, and {type(module).__name__} has no such method."
            )
        return self._worker_task(job, {"arguments": self.getTrainerArgs() or {}}).evaluate

    def _try_module(self, module: Any, inputs: Inputs, job: Job, sample: Sample) -> None:
        """Raise if a copy of the module surely cannot take the sample. Doubts are left to the first step."""
        batch, batch_size = to_tensors(sample), job.rows_at_once
        for parameter, columns in (("input_shapes", job.feature_cols), ("label_shapes", job.label_cols)):
            if set(columns) <= set(batch):
                for name, shape in zip(columns, self.getOrDefault(parameter) or (), strict=False):
                    if shape is not None:
                        row_shape(parameter, name, shape_of(batch[name]), shape, batch_size)
        is_prepared = any(overrides(module, hook) for hook in _PREPARING_HOOKS)
        if is_prepared or hasattr(module, "on_epoch_start") or "precision" in self._given_arguments():
            return
        check_outputs(module, inputs, job)
        column = WeightColumn(None if isinstance(module, PlainModule) else job.sample_weight_col)
        if column.is_ignored_by(module, resized(batch, batch_size), job.reader_options.val is not None):
            raise column.error(module)
        if not job.label_cols:
            check_needs_no_label(module, resized(batch, batch_size))
        try:
            infer_inputs(module, inputs, batch)
        except ValueError:
            # forward need not take the columns, as long as training_step does.
            batch = resized(batch, batch_size)
            try:
                with dry_run():
                    module.training_step(batch, 0)
            except Exception as error:
                raise_if_mismatch(error, batch)

    def _validation_values(self) -> dict[str, Any]:
        # Only precisions that change the weights' type are kept. Like transform, evaluate drops mixed ones.
        precision = str((self.getTrainerArgs() or {}).get("precision"))
        is_whole = precision == "64" or precision.endswith("-true")
        own: dict[str, Any] = {"trainer_args": {"precision": precision}} if is_whole else {}
        return super()._validation_values() | own


def _check_trainer_args(arguments: Mapping[str, Any], package: str) -> None:
    known = [*inspect.signature(find(package, "Trainer")).parameters, *_TRANSLATED]
    for name in arguments:
        if name in _WITHOUT_EFFECT:
            warn(f"trainer_args[{name!r}] has no effect: {_WITHOUT_EFFECT[name]}.")
        elif name not in known:
            similar = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {similar[0]!r}?" if similar else ""
            raise ValueError(f"trainer_args has {name!r}, which Lightning's Trainer does not take.{hint}")
    if arguments.get("overfit_batches"):
        raise ValueError(
            "trainer_args['overfit_batches'] cannot repeat the same batches, because the stream of rows goes "
            "on from epoch to epoch. Leave it out, and fit a small frame such as df.limit(100)."
        )
    tuners = tuple(find(package, f"callbacks.{name}") for name in ("LearningRateFinder", "BatchSizeFinder"))
    for callback in arguments["callbacks"]:
        if isinstance(callback, tuners):
            raise ValueError(
                f"callbacks has a {type(callback).__name__}, whose trial steps would count as the run's "
                "epochs and average no gradients. Run Lightning's Tuner on a local sample before fit."
            )
    if arguments.get("stochastic_weight_avg"):
        deprecated("stochastic_weight_avg", "Pass a StochasticWeightAveraging callback.")
    if arguments.get("terminate_on_nan"):
        deprecated(
            "terminate_on_nan", "It still works; EarlyStopping(check_finite=True) is the way in Lightning 2."
        )
    if arguments.get("max_epochs") is not None:
        checks.positive("trainer_args['max_epochs']", arguments["max_epochs"])
    if arguments.get("accumulate_grad_batches") is not None:  # Lightning 1 also took a dict by epoch.
        checks.positive("trainer_args['accumulate_grad_batches']", arguments["accumulate_grad_batches"])
    if not isinstance(arguments.get("val_check_interval") or 1, numbers.Real):
        raise ValueError(
            "trainer_args['val_check_interval'] must count steps, not time: the workers' clocks would start "
            "validation at different steps."
        )


LightningEstimator = TorchEstimator
LightningModel = TorchModel
