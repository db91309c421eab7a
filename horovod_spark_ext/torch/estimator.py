"""The estimator and the model for a plain ``torch.nn.Module``, and the bases that Lightning's share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeVar

from horovod_spark_ext import extras

with extras.needing("torch"):
    import torch
    from torch import nn
    from torch.optim.lr_scheduler import LRScheduler

from pyspark.ml.param import Params
from pyspark.sql import DataFrame, SparkSession
from typing_extensions import Self

from data_loaders.decode.columns import matching_names
from data_loaders.decode.sequences import mask_name
from data_loaders.tensors import to_tensor
from horovod_spark_ext.runs.blobs import Blob
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime.libraries import library_modules
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option, title_of
from horovod_spark_ext.spark_ml.estimator import HorovodEstimator
from horovod_spark_ext.spark_ml.model import MADE_UP_ROWS, HorovodModel
from horovod_spark_ext.spark_ml.params import ColumnParams
from horovod_spark_ext.spark_ml.params.task import REGRESSION
from horovod_spark_ext.spark_ml.planning import Sample, random_state_kept
from horovod_spark_ext.spark_ml.retries import Attempts
from horovod_spark_ext.spark_ml.saving.persistence import OBJECTS, Saveable
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.building import check_feature_order, check_full_precision, takes_columns
from horovod_spark_ext.torch.checkpoints.resume import from_bytes
from horovod_spark_ext.torch.classification import ClassLoss
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import Inputs, asked_masks, blurred_by_float32, float_type, infer_inputs
from horovod_spark_ext.torch.inspection import layer_signature, loss_kind, unread_arguments
from horovod_spark_ext.torch.learning_rate import default_optimizer
from horovod_spark_ext.torch.metrics import metric_groups, metric_names
from horovod_spark_ext.torch.objective import Objective, Targets, is_sum, per_label, takes_no_label
from horovod_spark_ext.torch.optimizers import (
    check_optimizer,
    check_unscaled_loss,
    check_unscheduled,
    is_scheduled,
    learning_rate,
    needs_closure,
    schedulers_in,
)
from horovod_spark_ext.torch.padded_labels import takes_mask
from horovod_spark_ext.torch.saving.bundle import (
    WEIGHTS,
    Bundle,
    dump_by_reference,
    load_by_reference,
    open_version_4,
    rebound,
)
from horovod_spark_ext.torch.saving.deferred import Deferred, DeferredNetwork, opened, received
from horovod_spark_ext.torch.saving.export import table_frame
from horovod_spark_ext.torch.scorer import TorchScorer
from horovod_spark_ext.torch.sharding import WORKER_MODULES
from horovod_spark_ext.torch.sharding import checks as sharding_checks
from horovod_spark_ext.torch.training.context import TrainContext
from horovod_spark_ext.torch.training.trainer import TorchTask
from horovod_spark_ext.torch.training.user_loop import check_train_fn
from horovod_spark_ext.training.classes import weight_parameter
from horovod_spark_ext.training.data_module import validation_loader
from horovod_spark_ext.training.fit_state import STATE_KEY
from horovod_spark_ext.training.gpu_errors import trial_on_cpu
from horovod_spark_ext.training.job import Job, Outcome, Trainer

__all__ = ["TorchEstimator", "TorchModel"]

# The file of a saved model that has its other objects, if the network was saved without being loaded.
_PARAMS = "params"
_FOR_UPDATES = ("scheduler_fn", "max_grad_norm", "train_minibatch_fn")
# The settings of the built-in loop, whose work a train_fn does itself.
_FOR_BUILT_IN_LOOP = (
    *("model", "model_fn", "optimizer", "optimizer_fn", "scheduler_fn", "learning_rate", "max_grad_norm"),
    *("loss", "loss_constructors", "loss_weights", "metrics", "callbacks", "train_minibatch_fn"),
)


class _HoldsModule(ColumnParams, Saveable):
    # Whether forward gets the features by keyword, where it has their names.
    _calls_by_name: ClassVar[bool] = False

    loss_constructors: Option[Sequence[Callable[..., Any]]] = option(
        "In place of `loss`: functions that each worker calls to make the losses. They may take `model`, "
        "`optimizer`, `device`, `feature_columns`, `label_columns` and `batch_size` by keyword.",
        checks.list_of(checks.function),
    )

    def getOrDefault(self, param: Any) -> Any:
        """Get a parameter's value, or else its default. A network or an optimizer in files is loaded now."""
        value = super().getOrDefault(param)
        return value.get() if isinstance(value, Deferred) else value

    def _given(self, *names: str) -> dict[str, Any]:
        """The values of those of these parameters that are set. Those in files are not loaded."""
        return {name: Params.getOrDefault(self, name) for name in names if self.isSet(name)}

    def _deferred(self) -> DeferredNetwork | None:
        """Return the network if it is still only in its files."""
        network = self._given("model").get("model")
        return network if isinstance(network, DeferredNetwork) and network.bundle is not None else None

    def _module(self) -> nn.Module:
        """Return the network to inspect. One that is only in files lacks the values of its large tensors."""
        module = self.getModel() if (deferred := self._deferred()) is None else deferred.outline
        if not isinstance(module, nn.Module):
            checks.refuse("model", "an instance of torch.nn.Module", module)
        return module

    def _network(self) -> nn.Module | Bundle:
        """Return the network to send to other processes."""
        return getattr(self._deferred(), "bundle", None) or self._module()

    def _float_type(self) -> torch.dtype:
        return float_type(self._module()) if (deferred := self._deferred()) is None else deferred.floats

    def _float_dtype(self) -> str:
        return "float64" if self.isSet("model") and self._float_type() == torch.float64 else "float32"

    def _inputs(self, columns: Sequence[str], batch_size: int | None, *, by_position: bool = False) -> Inputs:
        # A label's type in column_dtypes is that of its values, and not that of their class indices.
        encoded = [label.lower() for label in self._network_labels()] if self._classes() else []
        given = [name for name in self.getColumnDtypes() or () if name.lower() not in encoded]
        named = {name for key in given for name in matching_names(key, columns)}
        return Inputs(
            tuple(columns),
            self.getInputShapes(),
            typed=frozenset(name.lower() for name in (*given, *named)),
            batch_size=batch_size,
            by_name=self._calls_by_name,
            matches_names=not by_position,
            untyped=frozenset(name for name in columns if name not in named),
            masks=tuple(
                name for name, column in self._masks().items() if column in columns or name in columns
            ),
        )

    def _pack(self, objects: dict[str, Any]) -> Mapping[str, bytes | Blob]:
        network = getattr(self._deferred(), "bundle", None)
        values = {name: self.getOrDefault(name) for name in objects if name != "model" or network is None}
        if network is not None:
            return {**network.files, _PARAMS: dump_by_reference(values, None)}
        optimizer = values.pop("optimizer", None)
        return Bundle.of(values, optimizer).files

    @classmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        return open_version_4(files[OBJECTS], files[WEIGHTS])

    @classmethod
    def _unpack_files(cls, files: Mapping[str, Blob], version: int) -> dict[str, Any]:
        if version <= 4:
            return super()._unpack_files(files, version)
        if _PARAMS not in files:
            return opened(Bundle(files))
        network = DeferredNetwork.of({name: blob for name, blob in files.items() if name != _PARAMS})
        return {**load_by_reference(files[_PARAMS].read(), None), "model": network}


class ModuleModel(_HoldsModule, HorovodModel):
    """A Spark ML model whose network is a torch module."""

    optimizer: Option[Any] = option("The optimizer on the trained module, with its state.")
    loss: Option[Any] = option("The loss that the module was trained with.")

    def export_table(
        self, layer: str, *, vocabulary: str | None = None, spark: SparkSession | None = None
    ) -> DataFrame:
        """Give an embedding's rows as a lazy DataFrame, which Spark's tasks read from the table's files.

        Args:
            layer: The layer's name in the network, as ``named_modules`` has it.
            vocabulary: The one of ``categorical_cols`` whose rows the table has. The frame then has that
                column too, with each row's value, and a null in row 0.
            spark: The session. By default it is the active one.

        Returns:
            A frame with the columns ``row`` and ``vector``, an array of floats.

        Raises:
            ValueError: If there is no such embedding or vocabulary, or the table is too small for that.
        """
        if (deferred := self._deferred()) is not None:
            deferred.keep_for_frames()
        given = self._module(), self._network(), layer, vocabulary, self.getPreprocessing()
        return table_frame(spark or SparkSession.active(), *given)

    def _feature_inputs(self) -> Inputs:
        inputs = self._inputs(self._network_features(), None, by_position=self.getOrDefault("_by_position"))
        return replace(inputs, by_name=False) if self.getOrDefault("_from_horovod") else inputs

    def _scorer(self) -> TorchScorer:
        return self._scorer_of(TorchScorer, self._network())

    def _scorer_of(self, kind: Callable[..., TorchScorer], module: nn.Module | Bundle) -> TorchScorer:
        network = getattr(self._deferred(), "bundle", None) or module
        return kind(
            network, self._feature_inputs(), self.getLabelColumns() or (), self.getRunId() is not None
        )

    def _check_frame(self, df: DataFrame) -> None:
        super()._check_frame(df)
        if (deferred := self._deferred()) is not None and df.sparkSession is not None:
            deferred.keep_for_frames()

    def _estimator_values(self, surroundings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        if (deferred := self._deferred()) is not None:
            deferred.check_usable()
        return super()._estimator_values(surroundings, params)

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        names = self.getLabelColumns()
        if self.getLoss() is None:
            loss = per_label("loss_constructors", self.getLossConstructors(), names)[index]()
        else:
            loss = per_label("loss", self.getLoss(), names)[index]
        shape, floats = (MADE_UP_ROWS, 1), self._float_type()
        with torch.no_grad():
            return float(loss(*(torch.full(shape, each, dtype=floats) for each in (output, label))).mean())

    def _with_loss(self, values: dict[str, Any]) -> dict[str, Any]:
        """Add this model's optimizer to an estimator's keywords, and its loss unless they have one."""
        names = ("optimizer",) if "loss" in values else ("optimizer", "loss", "loss_constructors")
        own = self._given(*names)
        if isinstance(own.get("optimizer"), Deferred) and "loss_constructors" not in own:
            del own["optimizer"]  # Only those functions could have a use for it.
        return own | values


M = TypeVar("M", bound=ModuleModel)


def _check_model_fn(name: str, value: Any) -> Any:
    takes_columns(checks.function(name, value))
    return value


def _check_optimizer_fn(name: str, value: Any) -> Any:
    if isinstance(value.func if isinstance(value, partial) else value, type):
        checks.refuse(name, "a function of (model), such as lambda model: Adam(model.parameters())", value)
    return checks.function_of("model")(name, value)


class ModuleEstimator(_HoldsModule, HorovodEstimator[M]):
    """An estimator whose network is a torch module."""

    _run_stem = "pytorch"

    model_fn: Option[Callable[..., Any]] = option(
        "In place of `model`: a function that each worker calls to build the network. It may take "
        "`columns`. The trained weights stay in the store until `getModel()`.\n\n"
        "It is seeded with `random_seed`, and all workers start from rank 0's weights. `getOptimizer()` "
        "is then None. A network that does not suit the columns is refused on a worker, as a "
        "`WorkerError`. `columns` describes the first 64 rows after a transformation, and does not show "
        "what your own loader changes. A network in float64 needs `column_dtypes`, or its columns are "
        "rounded to float32.",
        _check_model_fn,
    )
    sharding: Option[str] = option(
        "`'full'` splits the weights, the gradients and the optimizer's state among the workers, with "
        "FSDP2. The fit then takes every task slot, unless `num_proc` or `backend` is set. It needs torch "
        "2.13. Outside a call a parameter is a `DTensor`, which every rank must gather alike, and the "
        "network cannot be copied. With `mixed_precision`, load frozen layers in 16 bits. "
        "`MALLOC_MMAP_THRESHOLD_=30000000` on the workers trades memory for speed on a CPU. Refused are "
        "Horovod as the engine, `gradient_compression`, `train_minibatch_fn`, L-BFGS, SparseAdam, "
        "Adafactor, Rprop, weights outside the network, sparse or `max_norm` embeddings, `create_graph`, "
        "TorchScript, lazy layers, meta tensors, trainable scalars, layers that two networks share and a "
        "unit that changes its input in place. Lightning's weight averaging, pruning, checkpoints on "
        "exceptions and quantizing plugins are refused too. Its `configure_model` may call `fully_shard` "
        "with `self.device_mesh`.",
        checks.one_of("full"),
    )
    optimizer_fn: Option[Callable[..., Any]] = option(
        "In place of `optimizer`: a function of the network that each worker calls. It returns an "
        "optimizer, or a list of them. Their rates are never scaled.\n\n"
        "Several all step on the gradients of the one loss. To alternate them, write a `train_fn`.",
        _check_optimizer_fn,
    )
    train_minibatch_fn: Option[Callable[..., Any]] = option(
        "Replaces the training step: `(model, optimizer, transform_outputs, loss_fn, inputs, labels, "
        "sample_weights, backward_passes_per_step, batch_idx)` to `(outputs, loss)`.\n\n"
        "Only `TorchEstimator` runs it, with one optimizer. Take the loss from `loss_fn`, which applies "
        "the weights, and call `optimizer.step()` equally often on every worker. That averages the "
        "gradients, and applies `max_grad_norm` and `scheduler_fn`. Call `optimizer.synchronize()` to "
        "see the averaged gradients before the step. `inputs` has the order of `feature_cols`. The step "
        "may also hold and step a scheduler, which is then scaled with the rate and kept in checkpoints.",
        checks.function,
    )

    def setParams(self, **values: Any) -> Self:
        """Set several parameters by keyword, as the constructor does, and return the estimator.

        Raises:
            ValueError: A value is invalid, or both ``loss`` and ``loss_constructors`` are given.
        """
        if values.get("loss") is not None and values.get("loss_constructors") is not None:
            raise ValueError("Give loss or loss_constructors, not both.")
        return super().setParams(**values)

    def _builds_network(self) -> bool:
        return not self.isSet("model") and self.isSet("model_fn")

    def _check_params(self) -> None:
        if self.isSet("model_fn") and self.isSet("model"):
            raise ValueError("Give model or model_fn, not both.")
        if self.isSet("model_fn") and self.isSet("optimizer"):
            raise ValueError(
                "An optimizer holds a network's parameters, and with model_fn those exist only on the "
                "workers. Pass optimizer_fn or learning_rate in place of optimizer."
            )
        if self.getMixedPrecision() and not self._builds_network():
            check_full_precision(self._module())
        if self._shards():
            self._check_sharding()

    def _scoring_modules(self) -> list[str]:
        return [TorchScorer.__module__]

    def _compiler_and_libraries(self) -> list[str]:
        """List what a worker would otherwise import only as it loads the network and begins to train."""
        given = self._given(*filter(self.hasParam, ("model", "model_fn", "train_fn", "loss", "metrics")))
        loaded = [each for each in given.values() if not isinstance(each, Deferred)]
        with random_state_kept():
            return [internals.COMPILER_MODULE, *library_modules(*loaded)]

    def _shards(self) -> bool:
        return self.getSharding() is not None

    def _check_sharding(self) -> None:
        sharding_checks.check_torch()
        sharding_checks.check_settings(
            self.getCollective(), self.getGradientCompression(), self.getTrainMinibatchFn()
        )
        sharding_checks.check_optimizer(self.getOptimizer())
        if not self._builds_network():
            sharding_checks.check_network(self._module())

    def _collective(self) -> str:
        return "native" if self._shards() else super()._collective()

    def _inputs_for(self, job: Job) -> Inputs:
        """Describe how the job's features reach ``forward``."""
        inputs = self._inputs(job.feature_cols, job.rows_at_once, by_position=job.by_position)
        if self.getTrainMinibatchFn() is not None and not self._builds_network():
            check_feature_order(self._module(), inputs)
        if job.reader_options.val is job.reader_options.train:
            return inputs  # An evaluation skips the rounding check: its rows may span only a narrow range.
        columns = [name for name in (*job.feature_cols, *job.label_cols) if not inputs.is_typed(name)]
        return replace(inputs, blurred=blurred_by_float32(job.reader_options.train, columns))

    def _check_plain_module(self) -> None:
        """A module that is not Lightning's needs an optimizer and a loss for each label."""
        if self._optimizer_fn() is None:
            if self._builds_network():
                raise ValueError("A plain module from model_fn needs optimizer_fn or learning_rate.")
            check_optimizer(self.getOptimizer(), self._module())
        elif self.isSet("optimizer"):
            raise ValueError("Give optimizer or optimizer_fn, not both.")
        self._check_losses()

    def _optimizer_fn(self) -> Callable[..., Any] | None:
        """Return what makes a plain module's optimizers on the workers, if they are not given as objects."""
        is_default = (self.isSet("learning_rate") or self._task()) and not self.isSet("optimizer")
        given: Callable[..., Any] | None = self.getOptimizerFn()
        return default_optimizer if given is None and is_default else given

    def _check_losses(self) -> None:
        given = [name for name in ("loss", "loss_constructors") if self.getOrDefault(name) is not None]
        if len(given) != 1 and not self._has_default_loss():
            raise ValueError("A plain module needs loss or loss_constructors, and not both. Or pass a task.")
        for loss in given and per_label(given[0], self.getOrDefault(given[0]), self._network_labels()):
            if not callable(loss) or (given == ["loss"] and isinstance(loss, type)):
                checks.refuse("loss", "a function of (output, label), such as torch.nn.MSELoss()", loss)
        for weight in self._targets().weights or ():
            checks.number("Each entry of loss_weights", weight)
        if not self._network_labels():
            self._check_unlabelled()

    def _check_unlabelled(self) -> None:
        for name in ("metrics", "train_minibatch_fn"):
            if self.getOrDefault(name):
                raise ValueError(
                    f"{name} takes labels, and label_cols is not set. Name the labels, or do that work in a "
                    "train_fn or a LightningModule."
                )
        if not all(map(takes_no_label, self._losses())):
            raise ValueError(
                f"{title_of(type(self))} needs label_cols, since the loss takes a label. To train without "
                "labels, give a loss of the network's output alone, such as torch.mean for a network that "
                "returns each row's loss."
            )

    def _asks_for_mask(self, column: str) -> bool:
        if not self.isSet("model") and not self._builds_network():
            return False
        losses = dict(zip(self._network_labels(), self._losses(), strict=False))
        asked = [] if self._builds_network() else asked_masks(self._module(), self._network_features())
        return mask_name(column) in asked or takes_mask(losses.get(column))

    def _targets(self) -> Targets:
        labels, weights = self._network_labels(), self.getLossWeights()
        weights = None if weights is None else per_label("loss_weights", weights, labels)
        targets = Targets(tuple(labels), weights, self.getLabelShapes(), self._weight_column())
        targets = replace(targets, masked=tuple(name for name in labels if mask_name(name) in self._masks()))
        return replace(targets, classes=self._classes(), output_kind=self._output_kind())

    def _has_default_loss(self) -> bool:
        return self._task() is not None and not self._given("loss", "loss_constructors")

    def _has_default_optimizer(self) -> bool:
        return self._task() is not None and not self._given("optimizer", "optimizer_fn")

    def _loss(self) -> Any:
        """Return the user's loss, or else the task's."""
        if not self._has_default_loss():
            return self.getLoss()
        return nn.MSELoss() if self._task() == REGRESSION else ClassLoss(self._network_labels()[0])

    def _try_plain_module(self, parts: Mapping[str, Any], inputs: Inputs, sample: Mapping[str, Any]) -> None:
        """Raise unless a copy of the module, and its losses, take the sample."""
        batch = {name: to_tensor(name, column) for name, column in sample.items()}
        if parts["loss"] is None:  # Only a worker makes it.
            infer_inputs(parts["model"], inputs, batch)
        else:
            objective = Objective.of(parts, inputs, self._targets(), cpu := torch.device("cpu"))
            objective.move_to(cpu)
            objective.settle(objective.columns(batch, cpu))

    def _loss_params(self) -> dict[str, Any]:
        return {"loss": self.getLoss(), "loss_constructors": self.getLossConstructors()}

    def _parts(self) -> dict[str, Any]:
        """Collect the objects that a worker needs for a fit and for an evaluation alike."""
        network = None if self._builds_network() else self._network()
        parts = {"model": network, "model_fn": self.getModelFn(), "optimizer": self.getOptimizer()}
        parts |= self._loss_params() | {"loss": self._loss(), "optimizer_fn": self._optimizer_fn()}
        return parts | {"metrics": self._metric_groups()}

    def _has_objective(self) -> bool:
        """Tell whether this package computes the loss and the metrics, and not the module itself."""
        return True

    def _losses(self) -> list[Any]:
        """List each label's loss, or none if only a worker or the module itself makes them."""
        return [] if (loss := self._loss()) is None else per_label("loss", loss, self._network_labels())

    def _loss_signature(self) -> str:
        return ", ".join(map(loss_kind, self._losses() or self.getLossConstructors() or ()))

    def _sums_loss(self) -> bool:
        return bool(self._losses()) and all(map(is_sum, self._losses()))

    def _metric_groups(self) -> list[list[Any]]:
        metrics = self.getMetrics() if self._has_objective() else []
        if isinstance(metrics, bytes):  # They come from _validation_values, by way of a model.
            try:
                metrics = load_by_reference(metrics, self._module())
            except Exception as error:
                raise RuntimeError(
                    f"The fit's metrics could not be rebuilt: {error!r}. Make their code importable, or pass "
                    "metrics to evaluate."
                ) from error
        return metric_groups(metrics, self._network_labels())

    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        return dict(from_bytes(checkpoint).get(STATE_KEY, {}))

    def _train(self, attempts: Attempts, trainer: Trainer, run: Run, data: PreparedData) -> Outcome:
        # The run is still locked, so no other fit takes the network's files for unused.
        outcome = super()._train(attempts, trainer, run, data)
        return replace(outcome, trained=received(outcome.trained, run, stays_in_store=self._builds_network()))

    def _model_params(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        trained: dict[str, Any] = outcome.trained
        # A loss that has been trained takes the place of the given one, and of its constructors.
        losses: dict[str, Any] = {} if "loss" in trained else self._loss_params()
        if not self._builds_network():
            losses = rebound(losses, self._module(), trained["model"])
        return losses | trained

    def _validation_values(self) -> dict[str, Any]:
        values = super()._validation_values() | self._given("loss_weights", "sharding")
        if self.isSet("metrics") and self._has_objective():
            # They are kept as bytes, so that scoring with a saved model does not need the metrics' code.
            module = None if self._builds_network() else self._module()
            values["metrics"] = dump_by_reference(self.getMetrics(), module)
        return values


class TorchModel(ModuleModel):
    """A trained module as a Spark ML model.

    ``getHistory()`` has an entry for each epoch: ``{"epoch": i, "train": S, "validation": S}``, where ``S``
    is ``{"loss": float, "all_metrics": [{"group_<g>_<label>": float}, ...]}``.
    ``getEpochMetrics()`` and ``evaluate`` give each metric under its own name.
    """

    def _validation_batches(self, job: Job, opened: ExitStack) -> Iterable[Any]:
        return validation_loader(job, PetastormDataModule, opened)

    def _estimator(self, values: dict[str, Any]) -> TorchEstimator:
        if "loss" not in values and not self._has_loss() and not self._task():
            raise ValueError(
                "This needs a loss, which a model from a train_fn does not have. Pass loss to evaluate."
            )
        return TorchEstimator(**self._with_loss(values))

    def _has_loss(self) -> bool:
        return self.getLoss() is not None or self.getLossConstructors() is not None

    def _outputs(
        self, sizes: Sequence[int] | None, features: Callable[[], Mapping[str, Array] | None]
    ) -> tuple[Output, ...]:
        outputs = super()._outputs(sizes, features)
        is_ours = self.getRunId() is not None and not self.getOrDefault("_from_horovod")
        if is_ours and not self._has_loss() and any(each.is_rounded for each in outputs):
            raise ValueError(
                "The model was trained by a train_fn, so it cannot tell whether the outputs that it should "
                "round are logits. Give it the loss with setLoss, or call setRawOutputs(True)."
            )
        return outputs


class TorchEstimator(ModuleEstimator[TorchModel]):
    """Trains a ``torch.nn.Module`` or a TorchScript module, given an optimizer and a loss.

    The module is called with one argument for each of ``feature_cols``, and returns one output for each of
    ``label_cols``. The loss is the sum of each label's loss times its weight, by default 1 / labels.
    With ``train_fn``, a loop of your own takes the place of the module, the optimizer and the loss.

    - The outputs are a tensor, a tuple, or a dict by label, whose other entries are left alone.
    - An integer feature arrives as int64 if it reaches an embedding or gives the same result, and otherwise
      as a float. A scalar is ``[batch]``, or else ``[batch, 1]``. Text is a list. Ids in a floating column,
      such as ``StringIndexer`` makes, need ``column_dtypes``.
    - Sparse gradients stay sparse, and a parameter that no worker used keeps no gradient.
    - BatchNorm uses each worker's own rows. All take rank 0's buffers before validating and saving.
    """

    _framework = "torch"

    train_fn: Option[Callable[[TrainContext], nn.Module]] = option(
        "In place of `model`, `optimizer` and `loss`: your own training loop. Each worker calls it with a "
        "`TrainContext`, and it returns the trained network.",
        lambda name, value: check_train_fn(checks.function(name, value)),
    )
    scheduler_fn: Option[Callable[..., Any]] = option(
        "A function of `(optimizer, total_steps)` that returns a scheduler, which is stepped at each "
        "update. `total_steps` counts updates. `ReduceLROnPlateau` is stepped at each epoch's end "
        "instead.\n\n"
        "It is called for each optimizer, and may return None for some. A resumed fit goes on at the "
        "same share of the schedule. After a finished fit of the `run_id`, `total_steps` counts that "
        "fit's updates too, so a decay that had ended is stretched and its rate rises again. A new rate "
        "starts the schedule afresh.",
        checks.function_of("optimizer", "total_steps"),
    )
    max_grad_norm: Option[float] = option(
        "Before each update, the averaged gradients are scaled down together to at most this norm.",
        checks.rate,
    )

    def get_model_class(self) -> type[TorchModel]:
        """Return the class of the model that ``fit`` builds."""
        return TorchModel

    def _builds_network(self) -> bool:
        return self.isSet("train_fn") or super()._builds_network()

    def _has_default_loss(self) -> bool:
        return not self.isSet("train_fn") and super()._has_default_loss()

    def _check_params(self) -> None:
        if self.isSet("train_fn"):
            for name in filter(self._is_given, filter(self.hasParam, _FOR_BUILT_IN_LOOP)):
                raise ValueError(
                    f"{name} is a setting of the built-in loop, and would have no effect with train_fn. Do "
                    "that work in the function, and leave the setting out."
                )
            super()._check_params()
            return
        super()._check_params()
        self._check_plain_module()
        self._metric_groups()
        if self.getCallbacks():
            raise ValueError(
                "TorchEstimator runs no callbacks. Give the same model, optimizer, loss and callbacks to "
                "horovod_spark_ext.lightning.LightningEstimator, or leave callbacks out."
            )
        if self._schedulers() and self.isSet("scheduler_fn"):
            raise ValueError("train_minibatch_fn steps a scheduler of its own, so leave scheduler_fn out.")
        # scheduler_fn replaces what an earlier fit's schedule has left in the optimizer.
        is_replaced = (
            self.isSet("scheduler_fn") and self.isSet("optimizer") and not is_scheduled(self.getOptimizer())
        )
        if self.isSet("optimizer") and not (is_replaced or self._schedulers()):
            check_unscheduled(
                self.getOptimizer(),
                "Build it in scheduler_fn, step it in a train_minibatch_fn, or return it from "
                "configure_optimizers of a LightningModule and use LightningEstimator.",
            )
        if self.getTrainMinibatchFn() is not None:
            self._check_own_step()
        if self.getMixedPrecision() == "float16":
            check_unscaled_loss(self.getOptimizer())

    def _check_own_step(self) -> None:
        """Refuse the settings that only the user's step could apply, if it does not."""
        if self.getMixedPrecision():
            raise ValueError(
                "mixed_precision cannot be applied to a train_minibatch_fn, which runs forward and backward "
                "itself. Use torch.autocast in the function, and leave mixed_precision out."
            )
        unread = unread_arguments(self.getTrainMinibatchFn())
        if (column := self._weight_column()) is not None and "sample_weights" in unread:
            raise ValueError(
                f"{weight_parameter(column)} would not weight the training, since train_minibatch_fn never "
                "reads its sample_weights. Call loss_fn(outputs, labels, sample_weights), or leave it out."
            )
        if self.getBackwardPassesPerStep() > 1 and {"backward_passes_per_step", "batch_idx"} <= unread:
            raise ValueError(
                "backward_passes_per_step would have no effect, since train_minibatch_fn makes the updates "
                "and reads neither that argument nor batch_idx. Accumulate in the function, or leave it out."
            )

    def _schedulers(self) -> list[Any]:
        """Find the schedulers that the user's step holds, or finds on the module or the optimizer."""
        function, optimizer = self.getTrainMinibatchFn(), self.getOptimizer()
        if function is None or optimizer is None:
            return []
        module = self._module()
        attributes = (each for owner in (module, optimizer) for each in vars(owner).values())
        held = [each for each in attributes if isinstance(each, LRScheduler)]
        return schedulers_in([function, *held], optimizer, module)

    def _finds_own_step(self) -> bool:
        return needs_closure(self.getOptimizer())

    def _learning_rate(self) -> float | None:
        return learning_rate(self.getOptimizer())

    def _metric_names(self) -> list[str] | None:
        return (
            None
            if self.isSet("train_fn")
            else metric_names(self._metric_groups(), self._network_labels(), "loss")
        )

    def _run_signature(self) -> dict[str, str]:
        if self.isSet("train_fn"):
            return super()._run_signature() | {"loss": "that of a train_fn"}
        layers = {} if self._builds_network() else layer_signature(self._module())
        return super()._run_signature() | {"loss": self._loss_signature()} | layers

    def _worker_modules(self) -> list[str]:
        sharding = WORKER_MODULES if self._shards() else ()
        return [TorchTask.__module__, *self._compiler_and_libraries(), *sharding]

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        if self.isSet("train_fn"):
            return TorchTask(Bundle.of({"train_fn": self.getTrainFn()})).fit
        step = self.getTrainMinibatchFn()
        options = {name: self.getOrDefault(name) for name in _FOR_UPDATES}
        bundle = Bundle.of(self._parts() | options | {"schedulers": self._schedulers()})
        inputs = self._inputs_for(job)
        if sample is not None and step is None and not self._builds_network():
            with trial_on_cpu(self.getUseGpu()):
                self._try_plain_module(bundle.open(), inputs, sample)
        return TorchTask(bundle, inputs, replace(self._targets(), takes_extras=step is not None)).fit

    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        self._check_losses()
        # The module may have been trained by a train_minibatch_fn, which can use more outputs than labels.
        targets = replace(self._targets(), takes_extras=True)
        return TorchTask(Bundle.of(self._parts()), self._inputs_for(job), targets).evaluate
