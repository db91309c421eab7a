"""What each worker of ``LightningEstimator`` runs."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from horovod_spark_ext.lightning import batch_norm, legacy, rates, version1
from horovod_spark_ext.lightning.checkpoints import RunCheckpointIO
from horovod_spark_ext.lightning.compilation import compiled_like
from horovod_spark_ext.lightning.lockstep import ReducingTrainer
from horovod_spark_ext.lightning.monitoring import Monitoring
from horovod_spark_ext.lightning.packages import derived, find
from horovod_spark_ext.lightning.progress import Progress
from horovod_spark_ext.lightning.sample_weights import WeightColumn
from horovod_spark_ext.lightning.setting import MetricCallbacks, lightning_worker, module_of
from horovod_spark_ext.lightning.strategy import CollectiveStrategy, WorkerStrategy
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.objective import Targets
from horovod_spark_ext.torch.optimizers import scale_learning_rates
from horovod_spark_ext.torch.worker import Worker
from horovod_spark_ext.training.job import Job, Outcome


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
        from horovod_spark_ext.lightning.feeding import FixedSteps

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
            sharing = self._callback(batch_norm.SyncBatchNorm)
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
