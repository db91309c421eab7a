"""Builds and runs Lightning's Trainer: what each worker does in ``fit`` and in ``evaluate``."""

from __future__ import annotations

import copy
import logging
import math
import re
import shutil
import sys
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from horovod_spark_ext.lightning import internals, version1
from horovod_spark_ext.lightning.checkpoints import RunCheckpointIO
from horovod_spark_ext.lightning.legacy import PlainModule, PlainModuleMetrics, wrap
from horovod_spark_ext.lightning.lockstep import Lockstep, ReducingTrainer, SyncBatchNorm
from horovod_spark_ext.lightning.metric_reducer import ValidationOutputs, is_number
from horovod_spark_ext.lightning.monitoring import Monitoring, ValidationWeights, WeightColumn
from horovod_spark_ext.lightning.packages import (
    SILENT,
    CallbackBase,
    compiled_like,
    derived,
    find,
    overriding,
)
from horovod_spark_ext.lightning.resume import RunCheckpointing
from horovod_spark_ext.lightning.strategy import CollectiveStrategy, WorkerStrategy
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import Worker, start_worker

# Advice that does not hold here: metrics are always reduced, and epochs are logged whatever their length.
_NEEDLESS = (
    r"It is recommended to use `self\.log\(",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"GPU available but not used",
)
_ROUTINE = re.compile(r"[GTH]PU available|. Tip:|Restor(ing|ed) |`Trainer[.(]|Trainer already configured")
_NOTICE_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


@dataclass(frozen=True)
class _Task:
    """What the driver sends to each worker.

    Attributes:
        package: The Lightning package that the user's classes come from.
        parts: The module and the Trainer's ``arguments``; for a plain module, also its optimizer and loss.
        plain: How a plain module takes its columns. It is None for a LightningModule.
    """

    package: str
    parts: Bundle
    plain: tuple[Inputs, Targets] | None

    def _start(self, job: Job, stack: ExitStack) -> tuple[Worker, dict[str, Any], Any]:
        """Set this process up until ``stack`` closes, and return the worker, parts and LightningModule."""
        worker = stack.enter_context(start_worker(job))
        stack.enter_context(_quiet(job.verbose))
        if not worker.context.in_driver:
            _keep_tensorflow_out()
            # Lightning read the rank when it was imported, which may have been in the fork server.
            find(self.package, "utilities.rank_zero_only").rank = worker.context.rank
        parts = self.parts.open()
        module = parts["model"]
        if self.plain is not None:
            objective = Objective.of(parts, *self.plain, worker.device)
            module = wrap(self.package, objective, parts["optimizer"])
        elif job.by_position and isinstance(module, PlainModule):
            module.objective.inputs = replace(module.objective.inputs, matches_names=False)
        return worker, parts, module


class LightningTrainer(_Task):
    def __call__(self, job: Job) -> Outcome | None:
        with ExitStack() as stack:
            worker, parts, module = self._start(job, stack)
            arguments = parts["arguments"]
            usual = job.epochs if parts["has_epochs"] else _epochs_to_reach(arguments, job)
            epochs = job.epochs and (arguments.pop("max_epochs", None) or usual)
            worker = replace(worker, job=replace(job, epochs=epochs))
            if parts["compiled"] is not None:
                stack.enter_context(compiled_like(parts["compiled"], module))
            fit = _Fit(worker, self.package, module, stack)
            if epochs:
                scale_learning_rates(job.lr_scale, [], parts["schedulers"])
                fit.run(arguments, parts["metrics"])
            else:
                fit.build(arguments)
        if worker.context.rank != 0:
            return None
        trained = {"model": parts["model"].cpu().eval()}
        if self.plain is not None:
            scale_learning_rates(1 / job.lr_scale if epochs else 1, [parts["optimizer"]])
            trained["optimizer"] = parts["optimizer"]
        return Outcome(Bundle.of(trained), fit.checkpointing.history, fit.state.epoch_metrics)


class LightningEvaluator(_Task):
    def __call__(self, job: Job) -> Outcome:
        package = self.package
        with ExitStack() as stack:
            worker, parts, module = self._start(job, stack)
            data = _fixed_steps(package, job, FitState(job, worker.collectives), lambda trainer: None)
            stack.callback(data.teardown, "validate")
            own = _MetricCallbacks(worker, package, module, parts["metrics"], data.on_filler)
            strategy = derived(CollectiveStrategy, package, "strategies.ParallelStrategy")
            trainer = derived(ReducingTrainer, package, "Trainer")(
                strategy=strategy(worker.collectives, worker.device, package),
                callbacks=[derived(_KeepsWeights, package, "Callback")(module), *own.callbacks],
                inference_mode=False,  # A fit validates without it too.
                use_distributed_sampler=False,
                **SILENT,
                **parts["arguments"],
            )
            with own.attached(trainer):
                trainer.validate(module, datamodule=data, verbose=False)
            logged = {name: float(each) for name, each in trainer.callback_metrics.items() if is_number(each)}
        if not logged:
            raise ValueError(
                f"evaluate returns what validation logs, and {type(module).__name__} logged no number. Call "
                "self.log in its validation_step."
            )
        return Outcome(None, {_without_val_prefix(name, logged): value for name, value in logged.items()})


class _Fit:
    """One rank's part in a fit. ``stack`` releases its folders and loaders."""

    def __init__(self, worker: Worker, package: str, module: Any, stack: ExitStack) -> None:
        self._worker, self._package, self._module = worker, package, module
        run = worker.job.run
        self._folder, self._sync = stack.enter_context(run.local_folder())
        self._logs = self._folder / run.store.get_logs_subdir()
        # ModelCheckpoint compares real paths, and uses rank 0's on every rank.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        root = worker.collectives.broadcast_object(scratch)
        self._files = derived(RunCheckpointIO, package, "plugins.io.CheckpointIO")(run, root)
        self._during_fit = ExitStack()
        self.checkpointing: RunCheckpointing = self._callback(RunCheckpointing)(
            worker, self._files, self._copy_logs, self._during_fit
        )
        self.state = self.checkpointing.fit_state
        self._data = _fixed_steps(package, worker.job, self.state, self.checkpointing.between_batches)
        stack.callback(self._data.teardown, "fit")

    def run(self, given: dict[str, Any], metrics: Sequence[Sequence[Any]]) -> None:
        worker, module, checkpointing = self._worker, self._module, self.checkpointing
        own = _MetricCallbacks(worker, self._package, module, metrics, self._data.on_filler)
        column = WeightColumn(None if isinstance(module, PlainModule) else worker.job.sample_weight_col)
        monitoring = self._callback(Monitoring)(worker, self.state, column, self._during_fit)
        checkpointing.connect(monitoring, own.lockstep, own.old_hooks, own.plain_metrics)
        strategy = derived(WorkerStrategy, self._package, "strategies.ParallelStrategy")(
            worker, self._package, self._files, checkpointing.on_restore, monitoring, column
        )
        arguments = self._arguments(given, [checkpointing, monitoring, *own.callbacks])
        trainer = derived(ReducingTrainer, self._package, "Trainer")(**arguments, strategy=strategy)
        own.lockstep.after_epoch = lambda: checkpointing.end_epoch(trainer)
        resumed = self._files.own_path if self._files.resumed else None
        with column.watching_hooks([module, self._data]), own.attached(trainer), self._during_fit:
            # A fitted model is in eval mode, and Lightning leaves a module's mode as it finds it.
            if not module.training or (isinstance(module, PlainModule) and not module.model.training):
                module.train()
            trainer.fit(module, datamodule=self._data, ckpt_path=resumed)
        self._copy_logs(trainer)
        if trainer.is_global_zero and (best := self._files.best_weights()):
            module.load_state_dict(best, strict=module.strict_loading)
        module.trainer = None

    def build(self, given: dict[str, Any]) -> None:
        """For a fit of 0 epochs, run only the hooks in which a module may build its layers."""
        worker, module, precision = self._worker, self._module, given.get("precision")
        strategy = derived(_BuildingStrategy, self._package, "strategies.ParallelStrategy")
        trainer = find(self._package, "Trainer")(
            strategy=strategy(worker.collectives, worker.device, self._package),
            precision=precision if str(precision).endswith(("64", "true")) else None,
            max_epochs=1,
            **SILENT,
        )
        no_callbacks = overriding(module, {"configure_callbacks": list})
        with no_callbacks, version1.hiding_epoch_ends(module), suppress(_BuiltError):
            trainer.fit(module, datamodule=self._data)
        module.trainer = None

    def _callback(self, mixin: type[Any]) -> Callable[..., Any]:
        return derived(mixin, self._package, "Callback")

    def _arguments(self, given: dict[str, Any], own_callbacks: list[Any]) -> dict[str, Any]:
        """Merge the user's Trainer arguments with our defaults, callbacks and limits."""
        job, fit_state = self._worker.job, self.state
        internals.scale_weight_averaging(job.lr_scale, given["callbacks"])
        callbacks = [*own_callbacks, *given.pop("callbacks")]
        if given.pop("sync_batchnorm", False):
            sharing = self._callback(SyncBatchNorm)
            callbacks.append(sharing(self._worker.collectives, self._during_fit))
        if given.pop("terminate_on_nan", False):
            callbacks.append(self._callback(version1.TerminateOnNaN)())
        if given.pop("stochastic_weight_avg", False):
            current = self._callback(version1.CurrentRates)()
            callbacks += [current, find(self._package, "callbacks.StochasticWeightAveraging")(current.rates)]

        if job.mixed_precision == "float16":  # By its name alone, Lightning takes bfloat16 on a CPU.
            plugin = find(self._package, "plugins.MixedPrecision")
            mixed = plugin(given.pop("precision"), self._worker.device.type)
            given["plugins"] = [*given.get("plugins", ()), mixed]

        # Lightning counts from the start of the run, and these limits, like epochs, are for one fit.
        steps, epochs = self.checkpointing.first_step, fit_state.first_epoch
        for name, earlier in (("max_steps", steps), ("min_steps", steps), ("min_epochs", epochs)):
            if (given.get(name) or 0) > 0:
                given[name] += earlier
        self._data.renews_loaders = bool(given.get("reload_dataloaders_every_n_epochs"))

        def has(kind: str) -> bool:
            return any(isinstance(each, find(self._package, f"callbacks.{kind}")) for each in callbacks)

        defaults = {
            "accumulate_grad_batches": job.backward_passes_per_step,
            "default_root_dir": self._logs,
            "enable_checkpointing": has("Checkpoint"),
            "enable_model_summary": has("ModelSummary"),
            "enable_progress_bar": has("ProgressBar"),
            "num_sanity_val_steps": 0,
            # A finite loader's last epoch may be short, and Lightning asks for the length when it reloads.
            "reload_dataloaders_every_n_epochs": int(job.reader_options.passes is not None),
            "use_distributed_sampler": False,
        }
        fixed = {
            "callbacks": callbacks,
            "max_epochs": fit_state.last_epoch,
            **({"limit_val_batches": 0} if job.reader_options.val is None else {}),
        }
        root = given.get("default_root_dir")
        self.checkpointing.kept_root = root or self.checkpointing.kept_root
        if given.get("logger") in (None, True):
            is_kept = bool(root or job.run.store.saving_runs())
            given["logger"] = is_kept and self._default_logger(root or self._logs)
        return defaults | given | fixed

    def _default_logger(self, root: str | Path) -> Any:
        folder = {"save_dir": root, "name": "", "version": f"epoch_{self.state.epoch}"}
        try:
            return find(self._package, "loggers.TensorBoardLogger")(**folder, default_hp_metric=False)
        except ModuleNotFoundError:
            return find(self._package, "loggers.CSVLogger")(**folder)

    @spending("checkpoints")
    def _copy_logs(self, trainer: Any) -> None:
        if not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            logger.save()
            if isinstance(logger, find(self._package, "loggers.TensorBoardLogger")):
                logger.experiment.flush()
            # The user's logger may write to a disk that is lost with the worker, so the run gets a copy.
            folder = Path(logger.log_dir or self._logs)
            if folder.is_dir() and not folder.is_relative_to(self._logs):
                shutil.copytree(folder, self._logs / type(logger).__name__ / folder.name, dirs_exist_ok=True)
        self._sync()


class _MetricCallbacks:
    """The callbacks that make the metrics equal to those of one process. Their order matters."""

    def __init__(
        self,
        worker: Worker,
        package: str,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
    ) -> None:
        callback: Any = partial(derived, package=package, base="Callback")
        self._module = module
        self.lockstep = callback(Lockstep)(worker, package, on_filler)
        self.plain_metrics = callback(PlainModuleMetrics)(
            worker, module, metrics, on_filler, self.lockstep.reduce_epoch
        )
        self.old_hooks = callback(version1.EpochEnds)(worker, module, on_filler, self.lockstep.reduce_epoch)
        # Lightning spends time on each callback at each hook of a step, so those with no work stay out.
        others = [
            (callback(ValidationWeights)(worker, on_filler), worker.job.sample_weight_col is not None),
            (self.plain_metrics, isinstance(module, PlainModule)),
            (callback(ValidationOutputs)(worker, on_filler), worker.collectives.size > 1),
            (self.old_hooks, bool(version1.epoch_ends(module))),
        ]
        self.callbacks = [self.lockstep, *(each for each, has_work in others if has_work)]

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        module = self._module
        with (
            self.lockstep.attached(trainer, module),
            self.plain_metrics.attached(),
            version1.hiding_epoch_ends(module),
        ):
            yield


def _fixed_steps(package: str, job: Job, fit_state: FitState, between_batches: Callable[[Any], None]) -> Any:
    # This import comes after the user's module, so that the base class is from the package in use.
    from horovod_spark_ext.lightning.datamodule import FixedSteps

    return derived(FixedSteps, package, "LightningDataModule")(job, fit_state, between_batches)


def _epochs_to_reach(arguments: dict[str, Any], job: Job) -> int:
    """Count the epochs that ``max_steps``, ``min_steps`` and ``min_epochs`` need."""
    batches, limit = job.reader_options.train_steps, arguments.get("limit_train_batches")
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    updates = math.ceil(batches / (arguments.get("accumulate_grad_batches") or job.backward_passes_per_step))
    steps = max(arguments.get(name) or 0 for name in ("max_steps", "min_steps"))
    return max(job.epochs, arguments.get("min_epochs") or 0, math.ceil(steps / max(updates, 1)))


class _BuiltError(Exception):
    """Stops the Trainer once the module has built its layers."""


class _BuildingStrategy(CollectiveStrategy):
    def setup_optimizers(self, trainer: Any) -> None:
        # Many schedulers refuse a fit of no steps.
        raise _BuiltError


class _KeepsWeights(CallbackBase):
    """Restores the trained weights before validation, since ``setup`` may have rebuilt the layers."""

    def __init__(self, module: Any) -> None:
        self._state = copy.deepcopy(module.state_dict())

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        module.load_state_dict(self._state, strict=False)
        self._state.clear()


def _without_val_prefix(name: str, logged: dict[str, float]) -> str:
    """Rename ``val_loss`` to ``loss``, as the other frameworks do, unless that name is taken."""
    bare = re.sub(r"^val[_/](?=.)", "", name)
    others = (each for each in logged if each != name)
    return name if any(each in (bare, f"val_{bare}", f"val/{bare}") for each in others) else bare


def _keep_tensorflow_out() -> None:
    """Stop TensorBoard from spending seconds on importing TensorFlow, by a marker that it looks for."""
    if "tensorflow" not in sys.modules:
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("tensorboard.compat.notf"))


@contextmanager
def _quiet(verbose: int) -> Iterator[None]:
    """Hide Lightning's routine notices, and keep those of the callbacks that the user asked for."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or (verbose > 0 and not _ROUTINE.match(record.getMessage()))

    with ExitStack() as filters:
        for logger in (logging.getLogger(f"{name}.utilities.rank_zero") for name in _NOTICE_LOGGERS):
            logger.addFilter(is_shown)
            filters.callback(logger.removeFilter, is_shown)
        filters.enter_context(warnings.catch_warnings())
        for message in _NEEDLESS:
            warnings.filterwarnings("ignore", message)
        yield
