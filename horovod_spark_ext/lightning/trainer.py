"""What each worker of ``LightningEstimator`` runs."""

# MERGED What each worker of ``LightningModel.evaluate`` runs.
# MERGED Readies a worker's process and module for a Lightning Trainer.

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from horovod_spark_ext.lightning import legacy, rates, version1
from horovod_spark_ext.lightning.checkpoints import RunCheckpointIO
from horovod_spark_ext.lightning.legacy import Tallies
from horovod_spark_ext.lightning.lockstep import Lockstep, ReducingTrainer, SyncBatchNorm
from horovod_spark_ext.lightning.metric_reducer import ValidationOutputs, is_number
from horovod_spark_ext.lightning.monitoring import Monitoring, ValidationWeights, WeightColumn
from horovod_spark_ext.lightning.packages import compiled_like, derived, find
from horovod_spark_ext.lightning.resume import Progress
from horovod_spark_ext.lightning.strategy import CollectiveStrategy, WorkerStrategy
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.torch.worker import Worker, start_worker
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome

T = TypeVar("T")

# Advice that does not hold here: metrics are always reduced, and epochs are logged whatever their length.
_NEEDLESS = (
    r"It is recommended to use `self\.log\(",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"GPU available but not used",
)
_ROUTINE = re.compile(r"[GTH]PU available|. Tip:|Restor(ing|ed) |`Trainer[.(]|Trainer already configured")
_NOTICE_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")


@contextmanager
def lightning_worker(job: Job, package: str) -> Iterator[Worker]:
    with start_worker(job) as worker, _quiet(job.verbose):
        if not worker.context.in_driver:
            _keep_tensorflow_out()
            # Lightning read the rank as it was imported, which may have been in a template.
            find(package, "utilities.rank_zero_only").rank = worker.context.rank
        yield worker


def module_of(
    worker: Worker, package: str, parts: Mapping[str, Any], plain: tuple[Inputs, Targets] | None
) -> Any:
    """The LightningModule in ``parts``, or one around the plain module there."""
    if plain is None:
        if worker.job.by_position and isinstance(parts["model"], legacy.PlainModule):
            objective = parts["model"].objective
            objective.inputs = replace(objective.inputs, matches_names=False)
        return parts["model"]
    return legacy.wrap(package, Objective.of(parts, *plain, worker.device), parts["optimizer"])


class MetricCallbacks:
    """Our callbacks that make a fit's or an evaluation's metrics those of one process. They run in order."""

    def __init__(
        self,
        worker: Worker,
        package: str,
        module: Any,
        metrics: Sequence[Sequence[Any]],
        on_filler: Callable[[], bool],
    ) -> None:
        def callback(mixin: type[T]) -> type[T]:
            return derived(mixin, package, "Callback")

        self._module = module
        self.lockstep = callback(Lockstep)(worker, package, on_filler)
        self.tallies = callback(Tallies)(worker, module, metrics, on_filler, self.lockstep.reduce_epoch)
        self.old_hooks = callback(version1.EpochEnds)(worker, module, on_filler, self.lockstep.reduce_epoch)
        # Lightning spends time on each callback at each hook of a step, so those with no work stay out.
        others = [
            (callback(ValidationWeights)(worker, on_filler), worker.job.sample_weight_col is not None),
            (self.tallies, isinstance(module, legacy.PlainModule)),
            (callback(ValidationOutputs)(worker, on_filler), worker.collectives.size > 1),
            (self.old_hooks, bool(version1.epoch_ends(module))),
        ]
        self.callbacks = [self.lockstep, *(each for each, has_work in others if has_work)]

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        with self.lockstep.attached(trainer, self._module), self.tallies.attached(), self.old_hooks.hidden():
            yield


def _keep_tensorflow_out() -> None:
    """TensorBoard spends seconds on importing TensorFlow, if installed, unless it finds this name."""
    if "tensorflow" not in sys.modules:
        sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("tensorboard.compat.notf"))


@contextmanager
def _quiet(verbose: int) -> Iterator[None]:
    """Without Lightning's routine notices. Those that a callback was asked for stay."""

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


@dataclass(frozen=True)
class LightningTrainer:
    """``parts`` has the module and the Trainer's ``arguments``; for a plain one, its optimizer and loss."""

    package: str
    parts: Bundle
    plain: tuple[Inputs, Targets] | None

    def __call__(self, job: Job) -> Outcome | None:
        with ExitStack() as stack:
            worker = stack.enter_context(lightning_worker(job, self.package))
            parts = self.parts.open()
            arguments = parts["arguments"]
            usual = job.epochs if parts["has_epochs"] else _epochs_to_reach(arguments, job)
            epochs = job.epochs and (arguments.pop("max_epochs", None) or usual)
            worker = replace(worker, job=replace(job, epochs=epochs))
            module = module_of(worker, self.package, parts, self.plain)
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
        return Outcome(Bundle.of(trained), fit.progress.history, fit.progress.fit_state.epoch_metrics)


def _epochs_to_reach(arguments: dict[str, Any], job: Job) -> int:
    """Enough for the Trainer's counts of steps and epochs, which the default of one epoch would cut short."""
    batches, limit = job.reader_options.train_steps, arguments.get("limit_train_batches")
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    updates = math.ceil(batches / (arguments.get("accumulate_grad_batches") or job.backward_passes_per_step))
    steps = max(arguments.get(name) or 0 for name in ("max_steps", "min_steps"))
    return max(job.epochs, arguments.get("min_epochs") or 0, math.ceil(steps / max(updates, 1)))


class _BuiltError(Exception):
    """The module has its layers, and nothing more is wanted of the Trainer."""


class _BuildingStrategy(CollectiveStrategy):
    def setup_optimizers(self, trainer: Any) -> None:
        # Many schedulers refuse a fit of no steps.
        raise _BuiltError


class _Fit:
    def __init__(self, worker: Worker, package: str, module: Any, stack: ExitStack) -> None:
        # Imported after the user's module, so that its base class comes from the package in use.
        from horovod_spark_ext.lightning.datamodule import FixedSteps

        self._worker, self._package, self._module = worker, package, module
        run = worker.job.run
        self._folder, self._sync = stack.enter_context(run.local_folder())
        self._logs = self._folder / run.store.get_logs_subdir()
        # ModelCheckpoint compares real paths, and uses rank 0's on every rank.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        root = worker.collectives.broadcast_object(scratch)
        self._files = derived(RunCheckpointIO, package, "plugins.io.CheckpointIO")(run, root)
        self._during_fit = ExitStack()
        self.progress: Progress = self._callback(Progress)(
            worker, self._files, self._copy_logs, self._during_fit
        )
        self._data = derived(FixedSteps, package, "LightningDataModule")(
            worker.job, self.progress.fit_state, self.progress.between_batches
        )
        stack.callback(self._data.teardown, "fit")

    def run(self, given: dict[str, Any], metrics: Sequence[Sequence[Any]]) -> None:
        worker, module, progress = self._worker, self._module, self.progress
        own = MetricCallbacks(worker, self._package, module, metrics, self._data.on_filler)
        column = WeightColumn(
            None if isinstance(module, legacy.PlainModule) else worker.job.sample_weight_col
        )
        monitoring = self._callback(Monitoring)(worker, progress.fit_state, column, self._during_fit)
        progress.follow(monitoring, own.lockstep, own.old_hooks, own.tallies)
        strategy = derived(WorkerStrategy, self._package, "strategies.ParallelStrategy")(
            worker, self._package, self._files, progress.on_restore, monitoring, column
        )
        arguments = self._arguments(given, [progress, monitoring, *own.callbacks])
        trainer = derived(ReducingTrainer, self._package, "Trainer")(**arguments, strategy=strategy)
        own.lockstep.after_epoch = lambda: progress.end_epoch(trainer)
        resumed = self._files.own_path if self._files.resumed else None
        with column.watching_hooks([module, self._data]), own.attached(trainer), self._during_fit:
            # A fitted model is in eval mode, and Lightning leaves a module's mode as it finds it.
            if not module.training or (isinstance(module, legacy.PlainModule) and not module.model.training):
                module.train()
            trainer.fit(module, datamodule=self._data, ckpt_path=resumed)
        self._copy_logs(trainer)
        if trainer.is_global_zero and (best := self._files.best_weights()):
            module.load_state_dict(best, strict=module.strict_loading)
        module.trainer = None

    def build(self, given: dict[str, Any]) -> None:
        """Run only the hooks in which a module may make its layers. No callback or logger is involved."""
        worker = self._worker
        strategy = derived(_BuildingStrategy, self._package, "strategies.ParallelStrategy")
        trainer = find(self._package, "Trainer")(
            strategy=strategy(worker.collectives, worker.device, self._package),
            precision=given.get("precision")
            if str(given.get("precision")).endswith(("64", "true"))
            else None,
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        hidden = dict.fromkeys(version1.epoch_ends(self._module)) | {"configure_callbacks": list}
        vars(self._module).update(hidden)
        with suppress(_BuiltError):
            trainer.fit(self._module, datamodule=self._data)
        for name in hidden:
            delattr(self._module, name)
        self._module.trainer = None

    def _callback(self, mixin: type[Any]) -> Callable[..., Any]:
        return derived(mixin, self._package, "Callback")

    def _arguments(self, given: dict[str, Any], own_callbacks: list[Any]) -> dict[str, Any]:
        job, fit_state = self._worker.job, self.progress.fit_state
        rates.scale_weight_averaging(job.lr_scale, given["callbacks"])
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
            others = given.get("plugins") or []
            others = others if isinstance(others, list | tuple) else [others]
            given["plugins"] = [*others, plugin(given.pop("precision"), self._worker.device.type)]

        # Lightning counts from the start of the run, and these limits, like epochs, are for one fit.
        steps = self.progress.first_step
        for name, earlier in (
            ("max_steps", steps),
            ("min_steps", steps),
            ("min_epochs", fit_state.first_epoch),
        ):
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
        self.progress.kept_root = root or self.progress.kept_root
        if given.get("logger") in (None, True):
            given["logger"] = bool(root or job.run.store.saving_runs()) and self._default_logger(
                root or self._logs
            )
        return defaults | given | fixed

    def _default_logger(self, root: str | Path) -> Any:
        folder = {"save_dir": root, "name": "", "version": f"epoch_{self.progress.fit_state.epoch}"}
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
            # The user's logger writes where it was told to, which may be a disk that goes with the worker.
            folder = Path(logger.log_dir or self._logs)
            if folder.is_dir() and not folder.is_relative_to(self._logs):
                shutil.copytree(folder, self._logs / type(logger).__name__ / folder.name, dirs_exist_ok=True)
        self._sync()


if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object


@dataclass(frozen=True)
class LightningEvaluator:
    package: str
    parts: Bundle
    plain: tuple[Inputs, Targets] | None
    arguments: Mapping[str, Any]

    def __call__(self, job: Job) -> Outcome:
        package = self.package
        with lightning_worker(job, package) as worker, ExitStack() as stack:
            parts = self.parts.open()
            module = module_of(worker, package, parts, self.plain)
            # Imported after the user's module, so that its base class comes from the package in use.
            from horovod_spark_ext.lightning.datamodule import FixedSteps

            fit_state = FitState(job, worker.context, None)
            data = derived(FixedSteps, package, "LightningDataModule")(job, fit_state, lambda trainer: None)
            stack.callback(data.teardown, "validate")
            own = MetricCallbacks(worker, package, module, parts["metrics"], data.on_filler)
            strategy = derived(CollectiveStrategy, package, "strategies.ParallelStrategy")
            trainer = derived(ReducingTrainer, package, "Trainer")(
                strategy=strategy(worker.collectives, worker.device, package),
                callbacks=[derived(_KeepsWeights, package, "Callback")(module), *own.callbacks],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                inference_mode=False,  # As in a fit.
                use_distributed_sampler=False,
                **self.arguments,
            )
            with own.attached(trainer):
                trainer.validate(module, datamodule=data, verbose=False)
            logged = {name: float(each) for name, each in trainer.callback_metrics.items() if is_number(each)}
        if not logged:
            raise ValueError(
                f"evaluate returns what validation logs, and {type(module).__name__} logged no number. Call "
                "self.log in its validation_step."
            )
        return Outcome(None, {_bare(name, logged): value for name, value in logged.items()})


class _KeepsWeights(_Callback):
    """A module's ``setup`` may build its layers anew."""

    def __init__(self, module: Any) -> None:
        self._state = copy.deepcopy(module.state_dict())

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        module.load_state_dict(self._state, strict=False)
        self._state.clear()


def _bare(name: str, logged: dict[str, float]) -> str:
    """``val_loss`` is ``loss``, as in the other frameworks, unless that name is taken."""
    bare = re.sub(r"^val[_/](?=.)", "", name)
    others = (each for each in logged if each != name)
    return name if any(each in (bare, f"val_{bare}", f"val/{bare}") for each in others) else bare
