"""Checkpoints a Lightning fit in its run, and resumes it, with what Lightning's checkpoints leave out.

That is the place in the data, the history, frozen layers, and inside an epoch each rank's own state.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torchmetrics import Metric

from data_loaders.storage import urls
from horovod_spark_ext.lightning import internals, rates
from horovod_spark_ext.lightning.checkpoints import KEPT_FOLDER, RunCheckpointIO, with_new_root
from horovod_spark_ext.lightning.lockstep import Lockstep
from horovod_spark_ext.lightning.metric_reducer import is_number
from horovod_spark_ext.lightning.monitoring import Monitoring
from horovod_spark_ext.lightning.packages import CallbackBase
from horovod_spark_ext.torch.metrics import load_metric_states
from horovod_spark_ext.torch.optimizers import check_optimizer, trained_by
from horovod_spark_ext.torch.resume import (
    RANKS_KEY,
    gather_rank_states,
    load_rank_state,
    own_rank_state,
    resume_fit,
)
from horovod_spark_ext.training.fit_state import STATE_KEY
from horovod_spark_ext.training.torch_worker import Worker

_EXTRAS_KEY = f"{STATE_KEY}_lightning"
# The callbacks whose state holds scores of earlier epochs.
_SCORING_CALLBACKS = ("EarlyStopping", "ModelCheckpoint")

# Fine-tuning sets these in one epoch only, and no state_dict holds them, so a resumed fit would lose them.
_LAYER_FLAGS = ("training", "track_running_stats")


class RunCheckpointing(CallbackBase):
    """Keeps the ``FitState`` in step with the Trainer, and writes the run's checkpoints.

    An epoch is saved as the next one begins, because Lightning steps plateau schedulers after its last hook.
    """

    is_internal = True

    def __init__(
        self, worker: Worker, files: RunCheckpointIO, copy_logs: Callable[[Any], None], during_fit: ExitStack
    ) -> None:
        self._worker, self._files, self._copy_logs, self._during_fit = worker, files, copy_logs, during_fit
        self.kept_root: str | Path = files.root  # For the files of a ModelCheckpoint with no dirpath.
        self._data = [urls.redact(url or "") for url in (worker.job.train_url, worker.job.val_url)]
        self._steps = 0
        self.first_step = 0  # The optimizer steps of the run's earlier fits.
        self._last_values: dict[str, Any] = {}
        self._is_unsaved = False
        self._saved_metrics: dict[str, Any] = {}  # Callbacks may still act on the checkpoint's metrics.
        self._stale_names: list[str] = []  # The names of those that an earlier epoch logged.
        self._rank_states: list[bytes] | None = None
        self._mid_epoch: _MidEpochResume | None = None
        self._optimizers: list[str] | None = None
        self._settings: list[dict[str, Any]] | None = None  # The checkpoint's optimizer settings.
        self._rates: rates.LearningRates | None = None
        self._scheduler_states: list[dict[str, Any]] | None = None
        self._interrupted: dict[str, Any] | None = None  # Our extras, if this fit wrote the checkpoint.
        self._limits: tuple[int, int] | None = None
        self.fit_state, saved = resume_fit(worker)
        files.resumed = saved
        self.history: dict[str, Any] = {} if saved is None else self._load_checkpoint(saved)

    def connect(self, monitoring: Monitoring, lockstep: Lockstep, *others: Any) -> None:
        """Register our other callbacks.

        ``lockstep`` and ``others`` hold state that differs between ranks. They give it by
        ``rank_state_dict``, because Lightning would save only rank 0's ``state_dict``. Checkpoints depend on
        their order.
        """
        self._monitoring = monitoring
        self._lockstep, self._reducer, self._holders = lockstep, lockstep.reducer, (lockstep, *others)

    def _load_checkpoint(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Read our extras, edit the checkpoint before Lightning loads it, and return the history."""
        extras, state = saved[_EXTRAS_KEY], saved[STATE_KEY]
        saved["callbacks"] = with_new_root(saved["callbacks"], extras["root"], str(self._files.root))
        if state.get("step"):
            internals.rewind_to_epoch_start(saved)
            self._rank_states = saved.pop(RANKS_KEY, None)
        self._optimizers, self._settings = extras.get("optimizers"), extras.get("settings")
        if state["fit_number"] == self._worker.job.run.fit_number:
            self._interrupted = extras
            self._saved_metrics, self._stale_names = extras.get("shown", {}), extras.get("shown_earlier", [])
            self.first_step = extras["first_step"]
            return dict(extras["history"])
        self.first_step = saved["global_step"]
        # OneCycleLR refuses to step past its end, so it takes the length that this fit configures.
        saved["lr_schedulers"] = [
            {key: each for key, each in scheduler.items() if key not in rates.CYCLE_LENGTHS}
            if all(key in scheduler for key in rates.CYCLE_LENGTHS)
            else scheduler
            for scheduler in saved["lr_schedulers"]
        ]
        # Scores on other data cannot be compared, and spent patience or time would end the new fit at once.
        is_same_data = self._worker.job.run.repeats_rows or extras["data"] == self._data
        stale = _SCORING_CALLBACKS if not is_same_data else _SCORING_CALLBACKS[:1] if state["stopped"] else ()
        saved["callbacks"] = {
            key: each for key, each in saved["callbacks"].items() if not key.startswith((*stale, "Timer"))
        }
        return {}

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        pulls_batches = "dataloader_iter" in inspect.signature(module.training_step).parameters
        if pulls_batches and self._worker.job.checkpoint_every_n_steps:
            raise ValueError(
                "checkpoint_every_n_steps needs a training_step that takes a batch. With dataloader_iter, "
                "the rows that a step has used are not known."
            )
        states = (self._files.resumed or {}).get("callbacks", {})
        for callback in trainer.early_stopping_callbacks:
            # The user may have changed the patience, which Lightning would restore along with the state.
            states.get(callback.state_key, {})["patience"] = callback.patience
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "dirpath", "") is None:
                callback.dirpath = f"{self.kept_root}/{KEPT_FOLDER}"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._rates = rates.LearningRates(trainer, self._worker.job.lr_scale)
        self._files.set_savers(trainer.checkpoint_callbacks)

    def on_restore(self, trainer: Any, checkpoint: Mapping[str, Any]) -> None:
        """Prepare for resuming. The strategy calls this just before the optimizers load their state."""
        if self._optimizers not in (None, own := _optimizer_names(trainer)):
            raise ValueError(
                f"run_id {self._worker.job.run.run_id!r} holds the state of another optimizer: "
                f"{self._optimizers} there, and {own} here. To go on with a new optimizer, fit the earlier "
                "model's getModel() under another run_id."
            )
        # Whether a scheduler takes its state depends on what the user has changed, so Lightning gets none.
        self._scheduler_states = list(checkpoint["lr_schedulers"])
        checkpoint["lr_schedulers"].clear()
        if self._interrupted is not None:
            # With no epochs left, Lightning would skip on_train_end, where weight averaging takes effect.
            self._limits = trainer.max_epochs, trainer.max_steps
            internals.set_limits(trainer, -1, -1)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._limits is not None:
            internals.set_limits(trainer, *self._limits)
        internals.end_restart(trainer)
        for optimizer in trainer.optimizers:
            if any(group["params"] for group in getattr(optimizer, "param_groups", ())):
                check_optimizer(optimizer, module)
        self._set_rates(trainer)
        if self._interrupted is not None and self._interrupted.get("should_stop"):
            self._lockstep.agree_to_stop()  # The fit was only waiting for min_epochs or min_steps.
        shown = {name: each.to(self._worker.device) for name, each in self._saved_metrics.items()}
        self._reducer.reduced.update(shown)
        self._last_values = {name: shown[name] for name in self._stale_names}

    def _set_rates(self, trainer: Any) -> None:
        assert self._rates is not None
        if (states := self._scheduler_states) is None:
            self._rates.start()
        else:
            is_new_fit, factor = self._interrupted is None, self.fit_state.lr_factor
            is_resized = not is_new_fit and self.fit_state.epoch_length_changed
            restarts = self._rates.resume(
                self._settings, states, factor, is_new_fit=is_new_fit, is_resized=is_resized
            )
            if restarts or is_resized:
                rates.stretch_cycles(trainer, self.fit_state.step)
        schedulers = rates.all_schedulers(trainer)
        self._during_fit.enter_context(rates.stepping_unscaled(self._worker.job.lr_scale, schedulers))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._save(trainer, is_leaving=False):
            raise StopIteration  # Lightning catches this, and ends the fit normally.
        if self._interrupted is not None and (flags := self._interrupted.pop("flags", None)):
            _set_flags(module, flags)
        torch.manual_seed(self.fit_state.begin_epoch())
        self._steps = self.fit_state.step
        if self._steps:
            own, self._rank_states = own_rank_state(self.fit_state, self._rank_states), None
            self._mid_epoch = _MidEpochResume(self._worker, trainer, self._steps, own)

    def between_batches(self, trainer: Any) -> None:
        """Finish resuming inside an epoch, or write a checkpoint there if one is due."""
        if self._mid_epoch is not None:
            self._mid_epoch.fast_forward(self._holders)
            self._mid_epoch = None
        elif self._steps > self.fit_state.step and self.fit_state.is_checkpoint_due(
            self._steps, trainer.accumulate_grad_batches
        ):
            self._monitoring.check()
            self.fit_state.advance_to(self._steps)
            self._note_history(trainer)
            self._rank_states = _gather_rank_states(self._worker, trainer, self._holders)
            trainer.save_checkpoint(self._files.own_path, weights_only=False)
            self._rank_states = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._steps += 1
        if batch_idx + 1 == trainer.num_training_batches:
            internals.mark_last_batch(trainer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        steps = trainer.num_training_batches
        self.fit_state.report_step(self._steps, steps, lambda: trainer.strategy.loss_of(outputs))

    def end_epoch(self, trainer: Any) -> None:
        # Lightning keeps a name's last tensor, also through an epoch that did not log it.
        last, self._last_values = self._last_values, dict(trainer.callback_metrics)
        metrics = {
            name: float(value)
            for name, value in self._last_values.items()
            if is_number(value) and not (torch.is_tensor(value) and value is last.get(name))
        }
        metrics.pop("epoch", None)
        self.fit_state.end_epoch(self._steps, metrics)
        self._note_history(trainer)
        self._is_unsaved = True

    def _note_history(self, trainer: Any) -> None:
        # Merge into the history, since a resumed Trainer has not seen what was logged before.
        self.history |= {
            name: torch.as_tensor(each).cpu().clone() for name, each in trainer.logged_metrics.items()
        }

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._save(trainer, is_leaving=True)

    def _save(self, trainer: Any, *, is_leaving: bool) -> bool:
        """Save the epoch that has just ended, and say whether any rank is leaving the loop."""
        if not self._is_unsaved:
            return False
        self._is_unsaved = False
        # A checkpoint callback runs last, and may have stopped one rank alone.
        is_leaving = any(self._worker.collectives.allgather_object(is_leaving))
        if is_leaving and not self.fit_state.is_done:
            self.fit_state.stopped = True
        if self._worker.job.run.store.saving_runs():
            trainer.save_checkpoint(self._files.own_path, weights_only=False)
            self._copy_logs(trainer)
        return is_leaving

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY] = self.fit_state.state_dict()
        shown = self._reducer.reduced
        checkpoint[_EXTRAS_KEY] = {
            "root": str(self._files.root),
            "data": self._data,
            "history": self.history,
            "first_step": self.first_step,
            "optimizers": _optimizer_names(trainer),
            "settings": self._rates and self._rates.settings,
            "flags": _flags_of(module),
            "should_stop": bool(trainer.should_stop),
            "shown": dict(shown),
            "shown_earlier": [name for name, each in shown.items() if each is self._last_values.get(name)],
        }
        if self._rank_states is not None:
            checkpoint[RANKS_KEY] = self._rank_states


class _MidEpochResume:
    """Resumes inside an epoch, by starting it normally and skipping ahead before its first batch.

    Lightning's own way skips the epoch's first hooks, which set what no checkpoint holds (frozen layers,
    say), and steps some schedulers twice. Build this before those hooks run, so that it can undo their
    changes to the restored state.
    """

    def __init__(self, worker: Worker, trainer: Any, step: int, own: bytes | None) -> None:
        self._worker, self._trainer, self._step, self._own = worker, trainer, step, own
        owners = (trainer.lightning_module, *rates.schedulers_of(trainer), *trainer.callbacks)
        self._states = [(each, copy.deepcopy(state)) for each in owners if (state := each.state_dict())]
        self._groups = [
            (group, copy.deepcopy({name: value for name, value in group.items() if name != "params"}))
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
        ]

    def fast_forward(self, holders: Sequence[Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        for owner, state in self._states:
            owner.load_state_dict(state, **({"strict": False} if owner is module else {}))
        for group, settings in self._groups:
            group.update(settings)
        # With fewer workers, limit_train_batches may end the epoch before this step.
        batches = min(self._step, trainer.num_training_batches - 1)
        internals.skip_batches(trainer, batches)
        if self._own is None:
            return
        own = load_rank_state(self._worker, module, self._own)
        # A checkpoint of format version 2 has no state for the last holder.
        for holder, state in zip(holders, own["holders"], strict=False):
            holder.load_rank_state_dict(state)
        metrics = _metrics(module)
        load_metric_states(
            [(metrics[name], each) for name, each in own["metrics"].items() if name in metrics]
        )
        for parameter, gradient in zip(trained_by(trainer.optimizers), own["gradients"], strict=False):
            parameter.grad = gradient


def _gather_rank_states(worker: Worker, trainer: Any, holders: Sequence[Any]) -> list[bytes]:
    """Gather each rank's state. ``holders`` are those of our callbacks that keep some."""
    module = trainer.lightning_module
    # With automatic optimization, a checkpoint is always between updates, and no gradients are pending.
    unapplied = () if module.automatic_optimization else trained_by(trainer.optimizers)
    own = {
        "holders": [each.rank_state_dict() for each in holders],
        "metrics": {name: each.metric_state for name, each in _metrics(module).items()},
        "gradients": [each.grad for each in unapplied],
    }
    return gather_rank_states(worker, module, own)


def _metrics(module: Any) -> Mapping[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def _flags_of(module: Any) -> dict[str, Any]:
    return {
        "parameters": {name: each.requires_grad for name, each in module.named_parameters()},
        "layers": {
            name: {flag: vars(layer)[flag] for flag in _LAYER_FLAGS if flag in vars(layer)}
            for name, layer in module.named_modules()
        },
    }


def _set_flags(module: Any, flags: Mapping[str, Any]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(flags["parameters"].get(name, parameter.requires_grad))
    for name, layer in module.named_modules():
        vars(layer).update(flags["layers"].get(name, {}))


def _optimizer_names(trainer: Any) -> list[str]:
    return [type(each).__name__ for each in trainer.optimizers]
