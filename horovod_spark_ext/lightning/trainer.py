"""What each worker of ``LightningEstimator`` runs."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from horovod_spark_ext.lightning import legacy, version1
from horovod_spark_ext.lightning.checkpoints import RunCheckpointIO
from horovod_spark_ext.lightning.compilation import compiled_like
from horovod_spark_ext.lightning.lockstep import Lockstep, ReducingTrainer
from horovod_spark_ext.lightning.packages import derived, find
from horovod_spark_ext.lightning.progress import Progress
from horovod_spark_ext.lightning.setting import lightning_worker, module_of
from horovod_spark_ext.lightning.strategy import WorkerStrategy
from horovod_spark_ext.torch_shared.bundle import Bundle
from horovod_spark_ext.torch_shared.inputs import Inputs
from horovod_spark_ext.torch_shared.objective import Targets
from horovod_spark_ext.torch_shared.optimizers import scale_learning_rates
from horovod_spark_ext.torch_shared.worker import Worker
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.timing import spending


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
            worker = replace(worker, job=replace(job, epochs=arguments.pop("max_epochs", None) or job.epochs))
            module = module_of(worker, self.package, parts, self.plain)
            if parts["compiled"] is not None:
                stack.enter_context(compiled_like(parts["compiled"], module))
            progress = _Fit(worker, self.package, module, stack).run(arguments)
        if worker.context.rank != 0:
            return None
        trained = {"model": parts["model"].cpu().eval()}
        if self.plain is not None:
            scale_learning_rates(1 / job.lr_scale, [parts["optimizer"]])
            trained["optimizer"] = parts["optimizer"]
        return Outcome(Bundle.of(trained), progress.history, progress.course.epoch_metrics)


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
        self._progress: Progress = self._callback(Progress)(worker, self._files, self._copy_logs)
        self._data = derived(FixedSteps, package, "LightningDataModule")(
            worker.job, self._progress.course, self._progress.between_batches
        )
        stack.callback(self._data.teardown, "fit")

    def run(self, given: dict[str, Any]) -> Progress:
        module, progress = self._module, self._progress
        lockstep = self._callback(Lockstep)(self._worker, self._package, self._data.on_filler)
        old_hooks = self._callback(version1.EpochEnds)(module, self._data.on_filler, lockstep.reduce_epoch)
        progress.follow(lockstep, old_hooks)
        arguments = self._arguments(given, [progress, lockstep, old_hooks])
        trainer = derived(ReducingTrainer, self._package, "Trainer")(**arguments)
        lockstep.after_epoch = lambda: progress.end_epoch(trainer)
        resumed = self._files.own_path if self._files.resumed else None
        with lockstep.attached(trainer, module), old_hooks.hidden():
            # A fitted model is in eval mode, and Lightning leaves a module's mode as it finds it.
            if not module.training or (isinstance(module, legacy.PlainModule) and not module.model.training):
                module.train()
            trainer.fit(module, datamodule=self._data, ckpt_path=resumed)
        self._copy_logs(trainer)
        if trainer.is_global_zero and (best := self._files.best_weights(trainer.checkpoint_callbacks)):
            module.load_state_dict(best, strict=module.strict_loading)
        module.trainer = None
        return progress

    def _callback(self, mixin: type[Any]) -> Callable[..., Any]:
        return derived(mixin, self._package, "Callback")

    def _arguments(self, given: dict[str, Any], own_callbacks: list[Any]) -> dict[str, Any]:
        job, course = self._worker.job, self._progress.course
        callbacks = [*own_callbacks, *given.pop("callbacks")]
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
        steps = self._progress.first_step
        for name, earlier in (("max_steps", steps), ("min_steps", steps), ("min_epochs", course.first_epoch)):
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
            "reload_dataloaders_every_n_epochs": int(job.reading.passes is not None),
            "use_distributed_sampler": False,
        }
        strategy = derived(WorkerStrategy, self._package, "strategies.ParallelStrategy")
        fixed = {
            "callbacks": callbacks,
            "max_epochs": course.last_epoch,
            "strategy": strategy(self._worker, self._package, self._files, self._progress.on_restore),
            **({"limit_val_batches": 0} if job.reading.val is None else {}),
        }
        if given.get("logger") in (None, True):
            given["logger"] = job.run.store.saving_runs() and self._default_logger()
        return defaults | given | fixed

    def _default_logger(self) -> Any:
        folder = {"save_dir": self._logs, "name": "", "version": f"epoch_{self._progress.course.epoch}"}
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
