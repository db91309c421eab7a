"""Builds and runs Lightning's Trainer: what each worker does in ``fit`` and in ``evaluate``."""

from __future__ import annotations

import copy
import filecmp
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import types
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from horovod_spark_ext.lightning import checks, hooks, internals
from horovod_spark_ext.lightning.checkpoints.checkpoint_io import RunCheckpointIO
from horovod_spark_ext.lightning.checkpoints.resume import RunCheckpointing
from horovod_spark_ext.lightning.legacy import PlainModule, wrap
from horovod_spark_ext.lightning.lockstep import Lockstep, ReducingTrainer, is_number
from horovod_spark_ext.lightning.packages import (
    SILENT,
    compiled_like,
    derived,
    find,
    overriding,
    package_of,
    uncompiled,
)
from horovod_spark_ext.lightning.sharded import ShardedStrategy, ShardedWorkerStrategy
from horovod_spark_ext.lightning.strategy import CollectiveStrategy, WeightColumn, WorkerStrategy
from horovod_spark_ext.lightning.tables import LightningTables, load_weights
from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch import batch_norm, building, sharding
from horovod_spark_ext.torch.checkpoints.stored_tensors import local_values
from horovod_spark_ext.torch.embeddings.layers import tables_in
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.metrics import with_own_names
from horovod_spark_ext.torch.objective import Objective, Targets
from horovod_spark_ext.torch.optimizers import build_optimizers, listed, scale_learning_rates, trained_loss
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.tables import load_on_demand
from horovod_spark_ext.torch.saving.weights import write_weights
from horovod_spark_ext.tracking import needs_new_event_file
from horovod_spark_ext.training.fit_state import DivergedError, FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.torch_worker import start_worker

# Advice that does not hold here: metrics are always reduced, and epochs are logged whatever their length.
_NEEDLESS = (
    r"It is recommended to use `self\.log\(",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"GPU available but not used",
)
_ROUTINE = re.compile(r"[GTH]PU available|. Tip:|Restor(ing|ed) |`Trainer[.(]|Trainer already configured")
_NOTICE_LOGGERS = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
# TensorBoard spends seconds on importing TensorFlow, unless it finds a module of this name.
_NO_TENSORFLOW = "tensorboard.compat.notf"


@dataclass(frozen=True)
class LightningTask:
    """What the driver sends to each worker.

    Attributes:
        package: The Lightning package that the user's classes come from.
        parts: The module or ``model_fn``, and the Trainer's ``arguments``; for a plain module, also its
            optimizer and loss.
        inputs, targets: How a plain module takes its columns. A LightningModule has no ``targets``.
    """

    package: str
    parts: Bundle
    inputs: Inputs
    targets: Targets | None

    def fit(self, job: Job) -> Outcome | None:
        with ExitStack() as stack:
            fit = _Fit(self, job, stack)
            fit.run()
            return fit.outcome()

    def evaluate(self, job: Job) -> Outcome:
        with ExitStack() as stack:
            return Outcome(None, _Replica(self, job, stack).evaluate())


class _Replica:
    """One rank's copy of the task, set up until ``stack`` closes. It can evaluate; ``_Fit`` adds training."""

    def __init__(self, task: LightningTask, job: Job, stack: ExitStack) -> None:
        self._package, self._stack = task.package, stack
        self._worker = worker = stack.enter_context(start_worker(job))
        _quiet(job, stack)
        if not worker.context.in_driver and "tensorflow" not in sys.modules:
            sys.modules.setdefault(_NO_TENSORFLOW, types.ModuleType(_NO_TENSORFLOW))
        self._set_rank()
        # It stays open while the Trainer runs the hooks in which a module may build its layers.
        self._building = stack.enter_context(sharding.building(worker))
        self._is_sharded, self._hooks = sharding.is_sharded(worker), stack.enter_context(ExitStack())
        self._tables = self._start_tables()
        self._parts = task.parts.open()
        if self._parts["model"] is None:
            self._build_module(task)
        self._module = module = self._parts["model"]
        # With a task, model_fn may return a module of either kind.
        self._is_plain = task.targets is not None and package_of(module) is None
        if task.targets is not None and self._is_plain:
            if self._parts.get("optimizer_fn") is not None:
                self._parts["optimizer"] = _only(build_optimizers(self._parts["optimizer_fn"], module))
            objective = Objective.of(self._parts, task.inputs, task.targets, worker.device)
            self._module = wrap(self._package, objective, self._parts["optimizer"])
        elif job.by_position and isinstance(module, PlainModule):
            module.objective.inputs = replace(module.objective.inputs, matches_names=False)

    def _start_tables(self) -> LightningTables | None:
        """An evaluation shards no table, and reads the rows from the model's files."""
        return None

    def _set_rank(self) -> None:
        """Lightning read the rank when it was imported, which may have been in the fork server."""
        if not self._worker.context.in_driver:
            find(self._package, "utilities.rank_zero_only").rank = self._worker.context.rank

    def _build_module(self, task: LightningTask) -> None:
        """Call ``model_fn``, and make the checks that the driver makes of a module that it has."""
        parts, job = self._parts, self._worker.job
        built = building.builder(parts["model_fn"], job)()
        module = parts["model"] = uncompiled(built)
        parts["compiled"], arguments = None if built is module else built, parts["arguments"]
        checks.check_built_kind(module, parts["given_for_plain"], has_task=parts["has_task"])
        if package_of(module) is not None and parts["metrics"]:
            raise ValueError("A LightningModule logs its own metrics, so leave metrics out.")
        loggers = (
            arguments["logger"] if isinstance(arguments["logger"], list | tuple) else [arguments["logger"]]
        )
        self._package = checks.one_package([module, *arguments["callbacks"], *loggers]) or self._package
        self._set_rank()
        checks.check_module(module, arguments, job.sample_weight_col)
        if not self._is_sharded:
            checks.check_outputs(module, task.inputs, job)
        has_own_loss = package_of(module) is not None and not isinstance(module, PlainModule)
        signature = checks.signature_of(module, with_loss=has_own_loss)
        building.check_built(self._worker, module, task.inputs, signature)

    def evaluate(self) -> dict[str, float]:
        worker, module = self._worker, self._module
        self._open_data(FitState(worker.job, worker.collectives), lambda trainer: None)
        # Unlike deepcopy, clone keeps the copies of a sharded fit's weights out of memory.
        weights = module.state_dict() if checks.makes_layers(module) else {}
        for key, each in weights.items():
            weights[key] = each.clone() if torch.is_tensor(each) else copy.deepcopy(each)
        tables = {name: table.weight for name, table in tables_in(module).items()}

        def keep_weights(trainer: Any, _: Any) -> None:  # The setup hook may have rebuilt the layers.
            for name, weight in tables.items():  # Their rows are in files, and not among those weights.
                weight.data = weight.data.to(worker.device)
                module.get_submodule(name).weight = weight
            if weights and self._is_sharded:
                load_weights(trainer.strategy, weights, strict=False)
            elif weights:
                module.load_state_dict(weights, strict=False)
            weights.clear()
            load_on_demand(module, is_on=not self._is_sharded)

        hooks = self._callback(
            on_validation_start=keep_weights, on_validation_end=lambda *_: load_on_demand(module, is_on=False)
        )
        lockstep = self._lockstep()
        trainer = derived(ReducingTrainer, self._package, "Trainer")(
            strategy=self._strategy(CollectiveStrategy, ShardedStrategy, worker.collectives, worker.device),
            callbacks=[hooks, *lockstep.callbacks],
            inference_mode=False,  # A fit validates without it too.
            use_distributed_sampler=False,
            **SILENT,
            **self._parts["arguments"],
        )
        lockstep.attach(trainer, self._stack)
        trainer.validate(module, datamodule=self._data, verbose=False)
        logged = {name: float(each) for name, each in trainer.callback_metrics.items() if is_number(each)}
        if not logged:
            raise ValueError(
                f"evaluate returns what validation logs, and {type(module).__name__} logged no number. Call "
                "self.log in its validation_step."
            )
        return {_without_val_prefix(name, logged): value for name, value in logged.items()}

    def _open_data(self, fit_state: FitState, between_batches: Callable[[Any], None]) -> None:
        # This import comes after the user's module, so that the base class is from the package in use.
        from horovod_spark_ext.lightning.datamodule import FixedSteps

        kind = derived(FixedSteps, self._package, "LightningDataModule")
        self._data = kind(self._worker, fit_state, between_batches)
        self._stack.callback(self._data.teardown, "fit")

    def _lockstep(self) -> Lockstep:
        kind = derived(Lockstep, self._package, "Callback")
        return kind(self._worker, self._package, self._module, self._parts["metrics"], self._data.on_filler)

    def _strategy(
        self, whole: type[CollectiveStrategy], sharded: type[ShardedStrategy], *arguments: Any
    ) -> Any:
        if self._is_sharded:
            arguments = (self._worker, self._building, self._hooks, *arguments)
        kind = derived(sharded if self._is_sharded else whole, self._package, "strategies.ParallelStrategy")
        strategy = kind(*arguments)
        if self._tables is not None:
            self._tables.attach(strategy, self._parts["optimizer"] if self._is_plain else None)
        return strategy

    def _callback(self, **functions: Callable[..., None]) -> Any:
        """Make a callback from its hooks. A LambdaCallback would be replaced by a module's own."""
        callback = find(self._package, "Callback")()
        vars(callback).update(functions)
        return callback


class _Fit(_Replica):
    """One rank's part in a fit."""

    def __init__(self, task: LightningTask, job: Job, stack: ExitStack) -> None:
        super().__init__(task, job, stack)
        run = job.run
        self._given: dict[str, Any] = self._parts["arguments"]
        usual = job.epochs if self._parts["has_epochs"] else _epochs_to_reach(self._given, job)
        epochs = job.epochs and (self._given.pop("max_epochs", None) or usual)
        self._worker = worker = replace(self._worker, job=replace(job, epochs=epochs))
        if self._parts["compiled"] is not None:
            self._hooks.enter_context(compiled_like(self._parts["compiled"], self._module))
        folder, self._sync = stack.enter_context(run.local_folder())
        self._logs = folder / run.store.get_logs_subdir()
        self._closed_logs: set[Path] = set()
        # ModelCheckpoint compares real paths, and uses rank 0's on every rank.
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve()
        root = worker.collectives.broadcast_object(scratch)
        files = derived(RunCheckpointIO, self._package, "plugins.io.CheckpointIO")(worker, root)
        self._checkpointing = derived(RunCheckpointing, self._package, "Callback")(
            worker, files, self._copy_logs
        )
        self._open_data(self._checkpointing.fit_state, self._checkpointing.between_batches)

    def _start_tables(self) -> LightningTables:
        return LightningTables(self._worker, self._hooks)

    def run(self) -> None:
        job, module, files = self._worker.job, self._module, self._checkpointing.files
        if not job.epochs:
            self._build()
            return
        scale_learning_rates(job.lr_scale, [], self._parts["schedulers"])
        self._checkpointing.other_schedulers = self._parts["schedulers"]
        lockstep = self._lockstep()
        column = WeightColumn(None if isinstance(module, PlainModule) else job.sample_weight_col)
        strategy = self._strategy(
            WorkerStrategy, ShardedWorkerStrategy, self._worker, self._checkpointing, column
        )
        arguments = self._arguments([self._checkpointing, *lockstep.callbacks, *self._asked_callbacks()])
        trainer = derived(ReducingTrainer, self._package, "Trainer")(**arguments, strategy=strategy)
        with self._checkpointing.during_fit as during_fit:
            column.watch_hooks([module, self._data], during_fit)
            lockstep.attach(trainer, during_fit)
            # A fitted model is in eval mode, and Lightning leaves a module's mode as it finds it.
            if not module.training or (isinstance(module, PlainModule) and not module.model.training):
                module.train()
            resumed = files.own_path if files.states.resumed else None
            trainer.fit(module, datamodule=self._data, ckpt_path=resumed)
        self._copy_logs(trainer)
        if files.best_path():
            self._load_best(trainer)
        files.finish()
        module.trainer = None

    def _load_best(self, trainer: Any) -> None:
        """Give the module the weights of a ModelCheckpoint's best file, which only rank 0 reads."""
        module, files = self._module, self._checkpointing.files
        best = files.best_weights() if trainer.is_global_zero else {}
        if files.is_sharded:
            load_weights(trainer.strategy, plain_data.decode(best), strict=module.strict_loading)
        elif trainer.is_global_zero:
            files.states.load_module(module, best, strict=module.strict_loading)

    def outcome(self) -> Outcome | None:
        """Write the trained module. All ranks must call it."""
        self._hooks.close()
        job, epochs, optimizer = self._worker.job, self._checkpointing.fit_state.epoch_metrics, None
        if self._is_plain:
            epochs = with_own_names(epochs, self._parts["metrics"], self._module.objective.targets.columns)
            optimizer = self._parts["optimizer"]
            scale_learning_rates(1 / job.lr_scale if job.epochs else 1, [optimizer])
        best = self._checkpointing.fit_state.best
        loss = trained_loss(self._parts, self._module.objective.losses) if self._is_plain else None
        trained = write_weights(self._worker, self._parts["model"], optimizer, loss)
        return None if trained is None else Outcome(trained, self._checkpointing.history, epochs, best)

    def _build(self) -> None:
        """For a fit of 0 epochs, run only the hooks in which a module may build its layers."""
        worker, module, precision = self._worker, self._module, self._given.get("precision")
        trainer = find(self._package, "Trainer")(
            strategy=self._strategy(
                _BuildingStrategy, _ShardedBuildingStrategy, worker.collectives, worker.device
            ),
            precision=precision if str(precision).endswith(("64", "true")) else None,
            max_epochs=1,
            **SILENT,
        )
        no_callbacks = overriding(module, {"configure_callbacks": list})
        with no_callbacks, hooks.hiding_epoch_ends(module), suppress(_BuiltError):
            trainer.fit(module, datamodule=self._data)
        module.trainer = None

    def _asked_callbacks(self) -> list[Any]:
        """List the user's callbacks, and those that stand in for arguments which the Trainer must not get."""
        given, collectives, during_fit = self._given, self._worker.collectives, self._checkpointing.during_fit
        callbacks, rates = list(given.pop("callbacks")), [1.0]
        internals.scale_weight_averaging(self._worker.job.lr_scale, callbacks)

        def synchronize(trainer: Any, module: Any) -> None:
            during_fit.enter_context(
                batch_norm.synchronizing(module, collectives, lambda: trainer.lockstep.lacks_rows)
            )

        def copy_rates(trainer: Any, module: Any) -> None:
            rates[:] = [group["lr"] for group in trainer.optimizers[0].param_groups]

        if self._worker.job.builds_network or self._parts.get("optimizer_fn"):
            callbacks.append(self._callback(on_fit_start=self._check_optimizers))
        if given.pop("sync_batchnorm", False) and collectives.size > 1:
            callbacks.append(self._callback(on_train_start=synchronize))
        if given.pop("terminate_on_nan", False):
            callbacks.append(self._callback(on_before_backward=_terminate_on_nan))
        if given.pop("stochastic_weight_avg", False):  # In Lightning 1 it averaged at the optimizer's rates.
            averaging = find(self._package, "callbacks.StochasticWeightAveraging")(rates)
            callbacks += [self._callback(on_train_start=copy_rates), averaging]
        return callbacks

    def _check_optimizers(self, trainer: Any, module: Any) -> None:
        """Make the checks that the driver makes of the optimizer, where it can know that."""
        for optimizer in trainer.optimizers[:1]:
            checks.check_closure(optimizer, trainer.precision, trainer.accumulate_grad_batches)
            if not self._parts["asks_to_scale"]:
                checks.check_unscaled_step(optimizer, self._worker.job.lr_scale)

    def _arguments(self, callbacks: list[Any]) -> dict[str, Any]:
        """Merge the user's Trainer arguments with our defaults and limits."""
        job, package, given = self._worker.job, self._package, self._given
        fit_state = self._checkpointing.fit_state
        if job.mixed_precision == "float16":  # By its name alone, Lightning takes bfloat16 on a CPU.
            plugin = find(package, "plugins.MixedPrecision")
            mixed = plugin(given.pop("precision"), self._worker.device.type)
            given["plugins"] = [*given.get("plugins", ()), mixed]

        # Lightning counts from the start of the run, and these limits, like epochs, are for one fit.
        steps, epochs = self._checkpointing.first_step, fit_state.first_epoch
        for name, earlier in (("max_steps", steps), ("min_steps", steps), ("min_epochs", epochs)):
            if (given.get(name) or 0) > 0:
                given[name] += earlier
        self._data.renews_loaders = bool(given.get("reload_dataloaders_every_n_epochs"))

        def has(kind: str) -> bool:
            return any(isinstance(each, find(package, f"callbacks.{kind}")) for each in callbacks)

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
        self._checkpointing.kept_root = root or self._checkpointing.kept_root
        if given.get("logger") in (None, True):
            is_kept = bool(root or job.run.store.saving_runs())
            given["logger"] = is_kept and self._default_logger(root or self._logs)
        return defaults | given | fixed

    def _default_logger(self, root: str | Path) -> Any:
        folder = {"save_dir": root, "name": "", "version": f"epoch_{self._checkpointing.fit_state.epoch}"}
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
                target = self._logs / type(logger).__name__ / folder.name
                shutil.copytree(folder, target, copy_function=_copy_if_changed, dirs_exist_ok=True)
            elif isinstance(logger, find(self._package, "loggers.TensorBoardLogger")):
                self._limit_event_file(logger.experiment, folder)
        self._sync()

    def _limit_event_file(self, writer: Any, folder: Path) -> None:
        """Close a writer whose file has grown. It opens another when it next writes."""
        # tensorboardX would give two files of one second the same name.
        if type(writer).__module__.startswith("torch."):
            files = set(folder.glob("events.out.tfevents.*")) - self._closed_logs
            if any(needs_new_event_file(self._worker.job.run, each) for each in files):
                writer.close()
                self._closed_logs |= files


def _copy_if_changed(source: str, target: str) -> None:
    # A copy keeps the time of its source. A new copy of the same bytes would be uploaded again.
    if not os.path.exists(target) or not filecmp.cmp(source, target):
        shutil.copy2(source, target)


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


class _ShardedBuildingStrategy(ShardedStrategy, _BuildingStrategy):
    pass


def _only(optimizers: Any) -> Any:
    if len(listed(optimizers)) > 1:
        raise ValueError(
            "optimizer_fn returned several optimizers, and Lightning steps only one by itself. Give one "
            "optimizer several groups, or use horovod_spark_ext.torch.TorchEstimator."
        )
    return optimizers


def _terminate_on_nan(trainer: Any, module: Any, loss: torch.Tensor) -> None:
    parameters = ((f"Parameter {name!r}", each) for name, each in module.named_parameters())
    for name, tensor in (("The loss", loss), *parameters):
        if not torch.isfinite(local_values(tensor)).all():
            raise DivergedError(
                f"{name} is NaN or infinite at step {trainer.global_step}, and terminate_on_nan is set."
            )


def _without_val_prefix(name: str, logged: dict[str, float]) -> str:
    """Rename ``val_loss`` to ``loss``, as the other frameworks do, unless that name is taken."""
    bare = re.sub(r"^val[_/](?=.)", "", name)
    others = (each for each in logged if each != name)
    return name if any(each in (bare, f"val_{bare}", f"val/{bare}") for each in others) else bare


def _quiet(job: Job, undo: ExitStack) -> None:
    """Until ``undo`` closes, hide Lightning's routine notices, but not those of the user's callbacks."""

    def is_shown(record: logging.LogRecord) -> bool:
        is_wanted = job.verbose > 0 and not _ROUTINE.match(record.getMessage())
        return record.levelno > logging.INFO or is_wanted

    for logger in (logging.getLogger(f"{name}.utilities.rank_zero") for name in _NOTICE_LOGGERS):
        logger.addFilter(is_shown)
        undo.callback(logger.removeFilter, is_shown)
    undo.enter_context(warnings.catch_warnings())
    for message in _NEEDLESS:
        warnings.filterwarnings("ignore", message)
    # The loader that Lightning sees is our data module's, and is never used.
    if job.reader_options.val is None:
        warnings.filterwarnings("ignore", "You passed in a `val_dataloader`")
