"""Keeps the ranks of a Lightning fit on one path: the same gradients, metrics and decision to stop.

Lightning reduces a metric only with ``sync_dist``, by a collective call for each name, which hangs when ranks
log different names. Here ranks sync at fixed points of the loop instead, and exchange all their values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torchmetrics import Metric

from horovod_spark_ext.collectives.gradients import GradientAverager, sparse_parameters
from horovod_spark_ext.lightning.hooks import (
    EpochEnds,
    ValidationOutputs,
    any_epoch_hooks,
    epoch_ends,
    hiding_epoch_ends,
)
from horovod_spark_ext.lightning.legacy import PlainModule, PlainModuleMetrics
from horovod_spark_ext.lightning.packages import CallbackBase, TrainerBase, derived, find, overriding
from horovod_spark_ext.torch.embeddings.exchange import send_gradients
from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.metrics import SampleWeightMonitor, load_metric_states, metric_states
from horovod_spark_ext.torch.objective import scaled
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.torch.parallel.ddp import DdpAverager, Graph, averager_for
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.shares import row_count
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors

# Lightning calls these hooks on the module after the callbacks, so they are wrapped to sync afterwards.
_MODULE_HOOKS = (
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
)
_LOG_OPTIONS = ("prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist")
_STEP_HOOKS = ("on_train_batch_start", "on_train_batch_end")


@dataclass(frozen=True)
class _Entry:
    """One logged value, with what is needed to merge it with others. Checkpoints hold its fields by name."""

    names: tuple[str, ...]  # The names under which Lightning shows the value.
    how: str  # The reduction: "mean", "sum", "min" or "max".
    total: Any
    rows: float
    dtype: torch.dtype

    def merged(self, other: _Entry) -> _Entry:
        pair = self.total, other.total
        total = {"min": min, "max": max}.get(self.how, sum)(pair)
        return replace(self, total=total, rows=self.rows + other.rows)


class MetricReducer:
    """Accumulates this rank's logged values in three scopes: "step", "train" and "validation".

    Attributes:
        reduced: The values over all ranks, by the names that callbacks read.
        wants_stop: Whether this rank has a request to stop, which travels with the next values.
        adds_to_step: Whether step values come from a later piece of the step, and so accumulate too.
    """

    def __init__(self, worker: Worker) -> None:
        self.reduced: dict[str, torch.Tensor] = {}
        self.wants_stop = self.adds_to_step = False
        self._worker = worker
        self._scopes: dict[str, dict[str, _Entry]] = {"step": {}, "train": {}, "validation": {}}

    def record(self, scope: str, name: str, value: Any, rows: float, reduce_fx: Any, *, forked: bool) -> None:
        """Record one ``self.log`` value. Step values overwrite; epoch values accumulate.

        A ``forked`` value is logged for both the step and the epoch, so Lightning also shows it with a
        suffix.
        """
        how = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        value = torch.as_tensor(value).detach()
        dtype = torch.float64 if value.dtype == torch.float64 else torch.get_default_dtype()
        total = value.double().reshape(()) * (rows if how == "mean" else 1)
        suffix = "_step" if scope == "step" else "_epoch"
        entry = _Entry((name, name + suffix) if forked else (name,), how, total, rows, dtype)
        entries = self._scopes[scope]
        is_first = name not in entries or (scope == "step" and not self.adds_to_step)
        entries[name] = entry if is_first else entries[name].merged(entry)

    def as_reduced(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.reduced.get(name, value) for name, value in metrics.items()}

    def forget(self, *names: str) -> None:
        """Drop reduced values, so that this rank's newer ones show until the next reduction."""
        for name in names:
            self.reduced.pop(name, None)

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank has not sent yet, as plain data."""
        scopes = {
            scope: {name: vars(each) for name, each in entries.items()}
            for scope, entries in self._scopes.items()
        }
        return {"books": scopes, "wants_stop": self.wants_stop}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.wants_stop = state["wants_stop"]
        for scope, entries in state["books"].items():
            self._scopes[scope] = {name: _Entry(**each) for name, each in entries.items()}

    def add_state(self, state: Mapping[str, Any]) -> None:
        """Count the training epoch's values in another rank's ``state_dict`` too."""
        entries = self._scopes["train"]
        for name, each in state["books"]["train"].items():
            entries[name] = entries[name].merged(_Entry(**each)) if name in entries else _Entry(**each)

    def reduce(self, scopes: Sequence[str]) -> bool:
        """Merge all ranks' values in ``scopes``, and tell whether any rank wants to stop.

        All ranks must call it. They add in rank order, and so get the same bits.
        """
        own = {}
        for scope in scopes:
            entries, self._scopes[scope] = self._scopes[scope], {}
            own[scope] = {name: replace(each, total=float(each.total)) for name, each in entries.items()}
        shares = self._worker.collectives.allgather_object((own, self.wants_stop))
        self.wants_stop = False
        for scope in scopes:
            merged: dict[str, _Entry] = {}
            for name, entry in (item for share, _ in shares for item in share[scope].items()):
                merged[name] = merged[name].merged(entry) if name in merged else entry
            for entry in merged.values():
                mean_or_total = entry.total / entry.rows if entry.how == "mean" else entry.total
                value = torch.tensor(mean_or_total, dtype=entry.dtype, device=self._worker.device)
                self.reduced.update(dict.fromkeys(entry.names, value))
        return any(wants_stop for _, wants_stop in shares)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def sample_weights_in(batch: Any, name: str | None) -> torch.Tensor | None:
    column = batch.get(name) if isinstance(batch, Mapping) else None
    return column if isinstance(column, torch.Tensor) and column.ndim else None


class ReducingTrainer(TrainerBase):
    """A Trainer whose metrics are those over all ranks, and not this rank's."""

    lockstep: Lockstep

    @property
    def callback_metrics(self) -> Any:
        metrics = super().callback_metrics
        metrics.update(self.lockstep.reducer.reduced)
        return metrics

    @property
    def logged_metrics(self) -> Any:
        metrics = super().logged_metrics
        metrics.update(self.lockstep.reducer.as_reduced(metrics))
        return metrics

    @property
    def progress_bar_metrics(self) -> Any:
        reduced = self.lockstep.reducer.as_reduced(super().progress_bar_metrics)
        return {name: float(each) if torch.is_tensor(each) else each for name, each in reduced.items()}


class Lockstep(CallbackBase):
    """Averages gradients, reduces metrics and agrees on stopping, before the user's callbacks run.

    Args:
        worker: This rank.
        package: The module's Lightning package.
        module: The LightningModule.
        metrics: A plain module's ``metric_groups``.
        on_filler: Tells whether the current validation batch is a stand-in, which a rank that is out of rows
            gets so that all ranks make the same calls.

    Attributes:
        callbacks: This one, and those that help it to make the metrics equal one process's, in their order.
        lacks_rows: Whether the current training batch, or piece of one, is only a filler.
    """

    def __init__(
        self, worker: Worker, package: str, module: Any, metrics: Sequence[Any], on_filler: Callable[[], bool]
    ) -> None:
        self._worker, self._package, self._module, self._on_filler = worker, package, module, on_filler
        self.reducer = MetricReducer(worker)
        callback: Any = partial(derived, package=package, base="Callback")
        # Lightning spends time on each callback at each hook of a step, so those with no work stay out.
        self.callbacks: list[Any] = [self]
        self.plain_metrics: PlainModuleMetrics | None = None
        if isinstance(module, PlainModule):
            self.plain_metrics = callback(PlainModuleMetrics)(worker, module, metrics, on_filler)
            self.callbacks.append(self.plain_metrics)
        if worker.collectives.size > 1:
            self.callbacks.append(callback(ValidationOutputs)(worker, on_filler))
        self.old_hooks = callback(EpochEnds)(worker, module, on_filler)
        if epoch_ends(module):
            self.callbacks.append(self.old_hooks)
        self.after_epoch: Callable[[Any], None] = lambda trainer: None
        self._in_batch = self.lacks_rows = False
        self._rows = self._validated_rows = 0
        self._is_averaged = self._will_average = self._is_stop_agreed = False
        self._is_watched = False  # Whether some code acts on each step's metrics.
        # A rank requests a sync in its gradient message, and then all ranks must sync after that step.
        self._requests_sync = self._must_sync = False
        self._step_objects: dict[str, tuple[Any, bool]] = {}
        self._forked_objects: set[str] = set()
        self._states_before_filler: list[Any] = []

    def attach(self, trainer: Any, undo: ExitStack) -> None:
        """Until ``undo`` closes, intercept the module's ``log`` and hooks, and the loggers' writes."""
        self._trainer, module = trainer, self._module
        trainer.lockstep = self
        base = find(self._package, "LightningModule")
        self._module_watches = _overrides(module, base)
        may_skip = _overrides(module, base, ["on_train_batch_start"])
        names = (*_MODULE_HOOKS, *(["on_train_batch_start"] if may_skip else []))
        # The wrappers hold no state, so a copy of the module (for weight averaging, say) is a plain one.
        hooks = {name: partial(_hook, module, name, vars(module).get(name)) for name in names}
        # A backward of the module's own may run several passes, or change the gradients afterwards.
        if not _overrides(module, base, ["backward"]):
            hooks["backward"] = partial(_backward, module)
        undo.enter_context(overriding(module, {"log": partial(_log, module), **hooks}))
        self._undo = undo
        for logger in trainer.loggers:
            log_metrics = partial(self._log_reduced, logger.log_metrics)
            undo.enter_context(overriding(logger, {"log_metrics": log_metrics}))
        if self.plain_metrics is not None:
            undo.enter_context(overriding(module, {"metrics_callback": self.plain_metrics}))
        undo.enter_context(hiding_epoch_ends(module))

    def agree_to_stop(self) -> None:
        self._trainer.should_stop = self._is_stop_agreed = True

    def record(self, module: Any, name: str, value: Any, options: dict[str, Any]) -> None:
        """Pass a ``self.log`` call to Lightning, which checks it, and then record it for the reduction."""
        value = value.full_tensor() if is_sharded(value) else value  # Such as the norm of a sharded weight.
        size = options.get("batch_size") or (self._rows if self._in_batch else None)
        type(module).log(module, name, value, **options | {"sync_dist": False, "batch_size": size})
        in_training_batch = self._in_batch and self._trainer.training
        on_step, on_epoch = options.get("on_step"), options.get("on_epoch")
        on_step = in_training_batch if on_step is None else on_step
        on_epoch = not in_training_batch if on_epoch is None else on_epoch
        rows = options.get("batch_size") or self._rows
        how, forked = options.get("reduce_fx", "mean"), on_step and on_epoch
        if on_step or not self._in_batch:
            self.reducer.forget(f"{name}_step" if forked else name)
        if on_step and in_training_batch:
            self.reducer.forget(name)
            self._requests_sync |= bool(options.get("sync_dist"))
            if isinstance(value, Metric):
                self._step_objects[name] = rows, forked
                self._forked_objects |= {name} if forked else set()
            elif not self.lacks_rows:
                self.reducer.record("step", name, value, rows, how, forked=forked)
        if isinstance(value, Metric) or not on_epoch:  # A Metric merges its own state at the epoch's end.
            return
        if in_training_batch and self.lacks_rows:
            return
        if self._trainer.training:
            self.reducer.record("train", name, value, rows if self._in_batch else 1, how, forked=forked)
        elif not self._in_batch:
            # The value comes from this rank's own outputs, so it is weighted by this rank's rows.
            if self._rows or options.get("rank_zero_only"):
                self.reducer.record("validation", name, value, max(self._rows, 1), how, forked=forked)
        elif not self._on_filler():
            self.reducer.record("validation", name, value, rows, how, forked=forked)

    @contextmanager
    def piece(self, rows: int, *, is_first: bool) -> Iterator[None]:
        """Cover a call of ``training_step`` on ``rows`` rows. What a filler logs or measures is dropped."""
        before, is_cut = (self._rows, self.lacks_rows), self._trainer.datamodule.share.piece_count > 1
        self._rows, self.lacks_rows, self.reducer.adds_to_step = rows or 1, not rows, not is_first
        states = [] if rows else self._metric_states()
        yield
        if is_cut:  # Lightning itself shows only the last piece's values.
            self._record_step_objects()
            self._must_sync = True
        load_metric_states(states)
        (self._rows, self.lacks_rows), self.reducer.adds_to_step = before, False

    def end_phase(self) -> None:
        """Reduce what was logged at the end of this validation or training epoch."""
        self._sync("train" if self._trainer.training else "validation")

    def after_module_hook(self, name: str, result: Any) -> Any:
        """Sync after the module's hook ``name``, and return the result that all ranks act on."""
        if name == "on_train_batch_start":  # A result of -1 ends the epoch.
            return -1 if any(self._worker.collectives.allgather_object(result == -1)) else result
        if name == "on_train_batch_end" and not self._is_watched:
            # One rank must not stop alone, so its request is held back and sent with the next gradients.
            if self._trainer.should_stop and not self._is_stop_agreed:
                self.reducer.wants_stop, self._trainer.should_stop = True, False
        elif name == "on_train_batch_end":
            self._sync("step")
        elif name == "on_validation_batch_end":
            load_metric_states(self._states_before_filler)
            self._states_before_filler = []
        elif name in ("on_validation_epoch_end", "on_train_epoch_end"):
            self.end_phase()
            for hook in self._on_epoch_end:
                hook()
                self.end_phase()
            if name == "on_train_epoch_end":
                self.after_epoch(self._trainer)
        else:
            self._sync()
        return result

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Only now does the Trainer have the callbacks from the module's configure_callbacks.
        self._on_epoch_start = any_epoch_hooks(trainer, module, "on_epoch_start")
        self._on_epoch_end = any_epoch_hooks(trainer, module, "on_epoch_end")

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        for hook in self._on_epoch_start:
            hook()

    def on_validation_epoch_start(self, trainer: Any, module: Any) -> None:
        self.on_train_epoch_start(trainer, module)

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        # FSDP averages a sharded fit's gradients, so there the averager only carries the flag.
        worker = self._worker
        self._averager = (
            GradientAverager(worker.collectives) if trainer.strategy.is_sharded else averager_for(worker)
        )
        self._averager.mark_sparse(sparse_parameters(module))
        self._tables = table_weights(module)
        self._undo.callback(self._averager.close)
        base, saver = (find(self._package, name) for name in ("Callback", "callbacks.ModelCheckpoint"))
        watchers = [
            each
            for each in trainer.callbacks
            if _overrides(each, saver if isinstance(each, saver) and each.every_n_epochs else base)
            and not type(each).__module__.startswith("horovod_spark_ext.")
        ]
        plateaus = [each for each in trainer.lr_scheduler_configs if each.monitor and each.interval == "step"]
        self._is_watched = bool(watchers or plateaus or self._module_watches)
        is_global = worker.job.reader_options.global_batch_size is not None and worker.collectives.size > 1
        self._logs_whole_steps = bool(is_global and trainer.loggers and trainer.log_every_n_steps)

    def on_sanity_check_end(self, trainer: Any, module: Any) -> None:
        self.reducer.reduced.clear()  # Lightning drops the sanity check's metrics too.

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        trainer.strategy.failure = exception

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._in_batch, self._rows = True, row_count(batch)
        self.lacks_rows = not trainer.datamodule.share.rows

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        self._will_average = not trainer.strategy.is_accumulating

    def overlapping(self, loss: torch.Tensor) -> AbstractContextManager[None]:
        """Let DDP send gradients during the loss's backward pass. ``on_after_backward`` waits for them."""
        if not self._will_average or not isinstance(self._averager, DdpAverager):
            return nullcontext()
        return self._averager.overlapping(self._replicated(), Graph.of([loss]))

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._is_averaged = self._will_average = False
        if not trainer.strategy.is_accumulating:
            self._average()

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        # Manual optimization may call a bare loss.backward(), which fires no hook.
        if not self._is_averaged:
            factor = 1 if module.automatic_optimization else trainer.strategy.row_factor
            for parameter in trained_by(trainer.optimizers) if torch.is_tensor(factor) else ():
                if parameter.grad is not None and not is_sharded(parameter):
                    parameter.grad = scaled(parameter.grad, factor)
            self._average()
        self._is_averaged = False

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any) -> None:
        # With a global batch a logger gets the whole step's values, and not those of rank 0's share.
        is_logged = self._logs_whole_steps and trainer.global_step % trainer.log_every_n_steps == 0
        if self._is_watched or self._must_sync or is_logged:
            self._sync("step")

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._in_batch, self._rows, self._validated_rows = False, 1, 0
        self._sample_weights = SampleWeightMonitor(self._worker)
        self._sync("step")
        broadcast_tensors(self._worker.collectives, module.buffers())

    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any) -> None:
        self._in_batch, self._rows = True, row_count(batch)
        if self._on_filler():
            self._states_before_filler = self._metric_states()
        else:
            self._validated_rows += self._rows
            self._sample_weights.add(sample_weights_in(batch, self._worker.job.sample_weight_col))

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._in_batch, self._rows = False, self._validated_rows
        self._sync("validation")
        if not trainer.sanity_checking:
            self._sample_weights.check()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._in_batch = False
        self._sync("step", "train")
        # From here on the bare name stands for the epoch's value, which the Metric itself has merged.
        self.reducer.forget(*self._forked_objects)
        broadcast_tensors(self._worker.collectives, module.buffers())

    def _metric_states(self) -> list[Any]:
        held = [each for callback in self._trainer.callbacks for each in vars(callback).values()]
        owners = [self._module, *(each for each in held if isinstance(each, torch.nn.Module))]
        return metric_states(each for owner in owners for each in owner.modules() if isinstance(each, Metric))

    def _record_step_objects(self) -> None:
        # Reading computes the logged Metric objects, a collective call that every rank must make here.
        local = self._trainer.callback_metrics
        while self._step_objects:
            name, (rows, forked) = self._step_objects.popitem()
            if (value := local.get(f"{name}_step" if forked else name)) is not None and not self.lacks_rows:
                self.reducer.record("step", name, value, rows, "mean", forked=forked)

    def _replicated(self) -> list[torch.Tensor]:
        return [each for each in trained_by(self._trainer.optimizers) if not is_sharded(each)]

    def _average(self) -> None:
        wants_stop = self.reducer.wants_stop or (self._trainer.should_stop and not self._is_stop_agreed)
        self._must_sync |= self._averager.average(self._replicated(), self._requests_sync or wants_stop)
        if not self._trainer.strategy.is_sharded:  # Then the backward pass has sent them.
            send_gradients(each for each in self._tables if each.requires_grad)
        self._is_averaged = True

    def _sync(self, *scopes: str) -> None:
        """Exchange the logged values of ``scopes`` and any request to stop. All ranks must call it."""
        trainer = self._trainer
        if "step" in scopes:
            self._record_step_objects()
        else:
            _ = trainer.callback_metrics  # Every rank must compute the logged Metric objects here.
        self.reducer.wants_stop |= bool(trainer.should_stop)
        trainer.should_stop = self._is_stop_agreed = self.reducer.reduce(scopes)
        self._requests_sync = self._must_sync = False

    def _log_reduced(self, log_metrics: Callable[..., Any], metrics: Any, *args: Any, **kwargs: Any) -> Any:
        reduced = {name: float(each) for name, each in self.reducer.reduced.items() if name in metrics}
        return log_metrics({**metrics, **reduced}, *args, **kwargs)


def _overrides(obj: Any, base: type[Any], hooks: Sequence[str] = _STEP_HOOKS) -> bool:
    return any(name in vars(obj) or getattr(type(obj), name) is not getattr(base, name) for name in hooks)


def _lockstep_of(module: Any) -> Any:
    try:
        return module.trainer.lockstep
    except (RuntimeError, AttributeError):  # A copy of the module, with no trainer.
        return None


def _hook(module: Any, name: str, own: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    result = own(*args, **kwargs) if own else getattr(type(module), name)(module, *args, **kwargs)
    lockstep = _lockstep_of(module)
    return result if lockstep is None else lockstep.after_module_hook(name, result)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _backward(module: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
    lockstep = _lockstep_of(module)
    is_plain = lockstep is not None and not args and kwargs.keys() <= {"retain_graph"}
    with lockstep.overlapping(loss) if is_plain else nullcontext():
        type(module).backward(module, loss, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _log(module: Any, name: str, value: Any, *args: Any, **options: Any) -> None:
    options |= zip(_LOG_OPTIONS, args, strict=False)
    if (lockstep := _lockstep_of(module)) is None:
        type(module).log(module, name, value, **options)
    else:
        lockstep.record(module, name, value, options)
