"""The estimator for a LightningModule."""

# MERGED Checks ``trainer_args`` on the driver, and translates those of Lightning 1.

from __future__ import annotations

import copy
import difflib
import inspect
import logging
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext import extras

with extras.needing("lightning"):
    import torch
    import torchmetrics  # noqa: F401

from data_loaders.tensors import to_tensor
from horovod_spark_ext.lightning import version1
from horovod_spark_ext.lightning.checkpoints import keep_several_files
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.model import TorchModel
from horovod_spark_ext.lightning.monitoring import WeightColumn
from horovod_spark_ext.lightning.packages import default_package, find, is_users, package_of, uncompiled
from horovod_spark_ext.lightning.trainer import LightningEvaluator, LightningTrainer
from horovod_spark_ext.lightning.version1 import deprecated
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.torch import bundle as references
from horovod_spark_ext.torch import inspection
from horovod_spark_ext.torch.batch_norm import check_synchronizable
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.inputs import infer_inputs, is_mismatch, mismatch_error, resized
from horovod_spark_ext.torch.inspection import layer_signature, loss_kind, losses_in
from horovod_spark_ext.torch.metrics import metric_groups
from horovod_spark_ext.torch.objective import is_sum, per_label
from horovod_spark_ext.torch.optimizers import check_unscheduled, learning_rate, schedulers_in
from horovod_spark_ext.torch.resume import from_bytes
from horovod_spark_ext.torch.spark_ml import ModuleEstimator
from horovod_spark_ext.training.fit_state import fit_state_in
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shapes import row_shapes

__all__ = ["MIN_PL_VERSION", "LightningEstimator", "LightningModel", "TorchEstimator", "TorchModel"]


_logger = logging.getLogger(__name__)


MIN_PL_VERSION = "2.6.0"

# The trainer acts on these itself.
_TRANSLATED = ("checkpoint_callback", "stochastic_weight_avg", "terminate_on_nan")

_OURS = "the estimator places one worker on each device; see num_proc and use_gpu"
_GONE = "Lightning 2 does not have it"
_WITHOUT_EFFECT = {
    **dict.fromkeys(("accelerator", "devices", "gpus", "num_nodes", "strategy"), _OURS),
    **dict.fromkeys(("progress_bar_refresh_rate", "weights_summary", "flush_logs_every_n_steps"), _GONE),
}


# A module with any of these is not ready to take a batch until a Trainer has run them.
_PREPARING_HOOKS = (
    "setup",
    "configure_model",
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
)
_FOR_PLAIN_MODULES = ("optimizer", "loss", "loss_weights", "loss_constructors")


class TorchEstimator(ModuleEstimator[TorchModel]):
    """Trains a LightningModule with Lightning's own Trainer. ``training_step`` gets ``{column: tensor}``.

    A plain module is accepted too, with ``optimizer`` and ``loss``. Whatever is logged is reduced over all
    workers before a callback reads it, with or without ``sync_dist``. With a ``ModelCheckpoint`` that has a
    ``monitor``, the fitted model has the best weights.
    """

    _framework = "lightning"
    _checkpoint_suffix = ".ckpt"
    _calls_by_name = True

    trainer_args: Option[Mapping[str, Any]] = option(
        "Keywords for Lightning's Trainer, which win over the estimator's.", checks.dict_of(), default=None
    )
    logger: Option[Any] = option(
        "A Lightning logger, several, or False for none. By default TensorBoard, in the run's logs.",
        default=None,
    )
    log_every_n_steps: Option[int] = option(
        "Steps between writes to the logger.", checks.whole(0), default=50
    )
    profiler: Option[Any] = option("A Lightning profiler, or its name.", default=None)
    terminate_on_nan: Option[bool] = option(
        "Whether a loss or a weight that is not finite ends the fit with an error.",
        checks.flag,
        default=False,
    )
    num_gpus: Option[int] = option(
        "GPUs for each worker: 0 or 1. Deprecated for `use_gpu`.",
        checks.whole(0, 1),
        default=None,
        stem="NumGPUs",
    )

    def get_model_class(self) -> type[TorchModel]:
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
        return package_of(self._module()) is None

    def _callbacks(self) -> list[Any]:
        arguments = self.getTrainerArgs() or {}
        given = [*self.getCallbacks(), *checks.list_of()("callbacks", arguments.get("callbacks") or [])]
        if not isinstance(saver := arguments.get("checkpoint_callback"), bool | None):
            given.append(saver)
        return list({id(each): each for each in given}.values())

    def _package(self) -> str:
        callbacks = self._callbacks()
        loggers = checks.list_of()("logger", self.getLogger())
        found = dict.fromkeys(filter(None, map(package_of, [self._module(), *callbacks, *loggers])))
        if len(found) > 1:
            raise ValueError(
                "The module, the callbacks and the logger mix pytorch_lightning with lightning.pytorch, and "
                "a Trainer takes only one's classes. Import them all from the same package."
            )
        package = next(iter(found), None) or default_package()
        for callback in callbacks:
            if not isinstance(callback, find(package, "Callback")):
                checks.refuse("Each entry of callbacks", "an instance of Lightning's Callback", callback)
        return package

    def _check_params(self) -> None:
        super()._check_params()
        check_trainer_args(self._given_arguments(), self._package())
        if self.getNumGPUs() is not None:
            version1.deprecated("num_gpus", "Pass use_gpu.")
        if self.getTrainMinibatchFn() is not None:
            raise ValueError(
                "Lightning runs the steps, so train_minibatch_fn would never be called. Put its code in a "
                "LightningModule's training_step, or use horovod_spark_ext.torch.TorchEstimator."
            )
        module = self._module()
        if self._is_plain():
            self._check_plain_module()
        elif given := [name for name in _FOR_PLAIN_MODULES if self.getOrDefault(name) is not None]:
            raise ValueError(
                f"A LightningModule has its own optimizer and loss, so {' and '.join(given)} cannot be given "
                "with one. Use configure_optimizers and training_step."
            )
        self._metric_groups()
        if (optimizer := self._plain_optimizer()) is not None and not self._schedulers():
            check_unscheduled(optimizer, "Return both from configure_optimizers of a LightningModule.")
        if effective(self._given_arguments(), self._package())["sync_batchnorm"]:
            check_synchronizable(module)
        weights = self.getSampleWeightCol()
        if isinstance(module, PlainModule) and weights not in (None, module.objective.targets.weight_column):
            raise ValueError(
                f"sample_weight_col is {weights!r}, but the module from to_lightning_module does not weight "
                f"its loss by it. Pass sample_weights_col={weights!r} to that function."
            )
        version1.warn_of_old_hooks(module, self._callbacks())

    def _plain_optimizer(self) -> Any:
        """That of a plain module, wrapped or not. A LightningModule has none until it configures one."""
        module = self._module()
        return module.configure_optimizers() if isinstance(module, PlainModule) else self.getOptimizer()

    def _schedulers(self) -> list[Any]:
        """Those of a plain module's optimizer that the callbacks hold, and so can step."""
        optimizer, callbacks = self._plain_optimizer(), self._callbacks()
        return [] if optimizer is None else schedulers_in(callbacks, optimizer, self._module())

    def _losses(self) -> list[Any]:
        """One for each label. There are none if only a worker or a ``training_step`` makes them."""
        if isinstance(module := self._module(), PlainModule):
            return module.objective._losses
        return [] if self.getLoss() is None else per_label("loss", self.getLoss(), self.getLabelCols())

    def _has_objective(self) -> bool:
        return self._is_plain() or isinstance(self._module(), PlainModule)

    def _metric_groups(self) -> list[list[Any]]:
        metrics = self.getMetrics() if self._has_objective() else []
        if isinstance(metrics, bytes):  # A model has kept them from its fit.
            try:
                metrics = references.attached(metrics, self._module())
            except Exception as error:
                raise RuntimeError(
                    f"The fit's metrics could not be rebuilt: {error!r}. Make their code importable, or pass "
                    "metrics to evaluate."
                ) from error
        return metric_groups(metrics, self.getLabelCols())

    def _sums_loss(self) -> bool:
        return bool(self._losses()) and all(map(is_sum, self._losses()))

    def _learning_rate(self) -> float | None:
        if (optimizer := self._plain_optimizer()) is not None:
            return learning_rate(optimizer)
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
                warnings.simplefilter("ignore")  # A worker gives the same.
                made = Bundle.of({"model": self._module()}).open()["model"].configure_optimizers()
        except Exception:
            _logger.debug("configure_optimizers needs a Trainer.", exc_info=True)
            return None
        while isinstance(made, list | tuple | Mapping) and made:
            made = made.get("optimizer") if isinstance(made, Mapping) else made[0]
        group: Mapping[str, Any] = next(iter(getattr(made, "param_groups", ())), {})
        # A scheduler has already set the first rate of its warm-up.
        rate = group.get("max_lr", group.get("initial_lr", group.get("lr")))
        return None if rate is None else float(rate)

    def _run_signature(self) -> dict[str, str]:
        module = self._module()
        makes_layers = any(is_users(getattr(module, name, None)) for name in ("setup", "configure_model"))
        own = layer_signature(module, is_whole=not makes_layers)
        if self._has_objective():
            own["loss"] = ", ".join(map(loss_kind, self._losses() or self.getLossConstructors() or ()))
        else:
            own["loss"] = ", ".join(losses_in(module, "training_step")) or "none of torch's"
        return super()._run_signature() | own

    def _keeps_checkpoints(self) -> bool:
        callbacks = self._callbacks()
        module: Any = self._module()
        if not self._is_plain():
            try:
                callbacks += checks.list_of()("callbacks", copy.copy(module).configure_callbacks() or [])
            except Exception:
                _logger.debug("configure_callbacks needs a Trainer.", exc_info=True)
                return "ModelCheckpoint" in inspection.names_in(module, "configure_callbacks")
        saver = find(self._package(), "callbacks.ModelCheckpoint")
        is_in_run = not (self.getTrainerArgs() or {}).get("default_root_dir")
        return is_in_run and keep_several_files([each for each in callbacks if isinstance(each, saver)])

    def _given_arguments(self) -> dict[str, Any]:
        names = ("logger", "log_every_n_steps", "profiler", "terminate_on_nan")
        own = {name: self.getOrDefault(name) for name in names}
        given = self.getTrainerArgs() or {}
        if mixed := self.getMixedPrecision():
            if given.get("precision") is not None:
                raise ValueError("Give mixed_precision or trainer_args['precision'], not both.")
            given = {**given, "precision": "bf16-mixed" if mixed == "bfloat16" else "16-mixed"}
        return {**own, **given, "callbacks": self._callbacks()}

    def _without_effect(self) -> dict[str, str]:
        reasons = super()._without_effect()
        if not self._has_objective():
            reasons["metrics"] = "a LightningModule logs its own, best as torchmetrics objects"
        return reasons

    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        return fit_state_in(from_bytes(checkpoint)) or {}

    def _logs_to_tensorboard(self) -> bool:
        return self._given_arguments()["logger"] is not False

    def _worker_modules(self) -> list[str]:
        return [LightningTrainer.__module__, "torch._dynamo", self._package()]

    def _trainer(self, job: Job, sample: Sample | None) -> LightningTrainer:
        parts = {"model": self._module(), "optimizer": self.getOptimizer(), **self._loss_params()}
        parts["compiled"] = None if self.getModel() is parts["model"] else self.getModel()
        parts |= {"metrics": self._metric_groups(), "schedulers": self._schedulers()}
        parts["has_epochs"] = self.isSet("epochs")
        bundle = Bundle.of({**parts, "arguments": effective(self._given_arguments(), self._package())})
        inputs = self._inputs_for(job)
        if sample is not None and self._is_plain():
            self._try_plain_module(bundle.open(), inputs, sample)
        elif sample is not None:
            self._try_module(bundle.open()["model"], job, sample)
        return LightningTrainer(
            self._package(), bundle, (inputs, self._targets()) if self._is_plain() else None
        )

    def _evaluator(self, job: Job, sample: Sample | None) -> LightningEvaluator:
        module: Any = self._module()
        package = self._package()
        self._warn(self._without_effect())
        if self._is_plain():
            self._check_losses()
        elif self.isSet("loss") or self.isSet("loss_weights"):
            raise ValueError("A LightningModule has its own loss, so evaluate takes none. Log it instead.")
        elif type(module).validation_step is find(package, "LightningModule").validation_step:
            raise ValueError(
                f"evaluate returns what validation_step logs, and {type(module).__name__} has no such method."
            )
        parts = {"model": module, "optimizer": self.getOptimizer(), **self._loss_params()}
        parts["metrics"] = self._metric_groups()
        inputs = self._inputs_for(job)
        plain = (inputs, self._targets()) if self._is_plain() else None
        return LightningEvaluator(package, Bundle.of(parts), plain, self.getTrainerArgs() or {})

    def _try_module(self, module: Any, job: Job, sample: Sample) -> None:
        """Raise if a copy of the module surely cannot take the sample. Doubts are left to the first step."""
        batch = {name: to_tensor(name, column) for name, column in sample.items()}
        for parameter, columns in (("input_shapes", job.feature_cols), ("label_shapes", job.label_cols)):
            if set(columns) <= set(batch):
                row_shapes(
                    parameter, columns, self.getOrDefault(parameter), batch, job.reader_options.batch_size
                )
        base = find(self._package(), "LightningModule")
        is_prepared = any(getattr(type(module), name) is not getattr(base, name) for name in _PREPARING_HOOKS)
        if is_prepared or "precision" in self._given_arguments():
            return
        column = WeightColumn(None if isinstance(module, PlainModule) else job.sample_weight_col)
        if column.is_ignored_by(
            module, resized(batch, job.reader_options.batch_size), job.reader_options.val is not None
        ):
            raise column.error(module)
        try:
            infer_inputs(module, self._inputs_for(job), batch)
        except ValueError:
            # forward need not take the columns, as long as training_step does.
            _try_training_step(module, resized(batch, job.reader_options.batch_size))

    def _validation_values(self) -> dict[str, Any]:
        # These change the weights' type. Mixed precision does not, and is left out as in transform.
        precision = str((self.getTrainerArgs() or {}).get("precision"))
        is_whole = precision == "64" or precision.endswith("-true")
        own: dict[str, Any] = {"trainer_args": {"precision": precision}} if is_whole else {}
        if self.isSet("metrics") and self._has_objective():
            # As bytes, so that whoever only scores with a saved model need not have the metrics' code.
            own["metrics"] = references.detached(self.getMetrics(), self._module())
        return super()._validation_values() | own


def _try_training_step(module: Any, batch: dict[str, Any]) -> None:
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")  # Of logging with no Trainer.
            module.training_step(batch, 0)
    except Exception as error:
        if is_mismatch(error):
            raise mismatch_error(error, batch, list(batch)) from error


def effective(arguments: Mapping[str, Any], package: str) -> dict[str, Any]:
    """The arguments that a worker acts on. A ``checkpoint_callback`` is among the callbacks by now."""
    kept = {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}
    if isinstance(is_wanted := kept.pop("checkpoint_callback", None), bool):
        kept.setdefault("enable_checkpointing", is_wanted)  # Its name since Lightning 1.5.
    plugins = checks.list_of()("plugins", kept.pop("plugins", None) or [])
    others = [each for each in plugins if not isinstance(each, find(package, "plugins.TorchSyncBatchNorm"))]
    kept["sync_batchnorm"] = bool(kept.get("sync_batchnorm")) or len(others) < len(plugins)
    return kept | ({"plugins": others} if others else {})


def check_trainer_args(arguments: Mapping[str, Any], package: str) -> None:
    known = [*inspect.signature(find(package, "Trainer")).parameters, *_TRANSLATED]
    for name in arguments:
        if name in _WITHOUT_EFFECT:
            warnings.warn(f"trainer_args[{name!r}] has no effect: {_WITHOUT_EFFECT[name]}.", stacklevel=2)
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
    if not isinstance(arguments.get("val_check_interval") or 1, numbers.Real):
        raise ValueError(
            "trainer_args['val_check_interval'] must count steps, not time: the workers' clocks would start "
            "validation at different steps."
        )


LightningEstimator = TorchEstimator
LightningModel = TorchModel
