"""Checkpoints a Lightning fit in its run, and resumes it, with what Lightning's checkpoints leave out.

That is the place in the data, the history, frozen layers, and inside an epoch each rank's own state.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchmetrics import Metric

from data_loaders.storage import urls
from horovod_spark_ext.lightning import internals, rates
from horovod_spark_ext.lightning.checkpoints import early_stopping
from horovod_spark_ext.lightning.checkpoints.checkpoint_io import RunCheckpointIO
from horovod_spark_ext.lightning.lockstep import Lockstep, is_number, sample_weights_in
from horovod_spark_ext.lightning.packages import CallbackBase, has_hook
from horovod_spark_ext.runs.plain_data import is_tagged
from horovod_spark_ext.torch.checkpoints import resume
from horovod_spark_ext.torch.checkpoints.tensor_parts import frozen_keys
from horovod_spark_ext.torch.embeddings.exchange import own_gradient, send_gradients, whole_gradients
from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.metrics import TrainingMonitor, load_metric_states
from horovod_spark_ext.torch.optimizers import check_optimizer, trained_by
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.torch.training.logs import add_metric_state
from horovod_spark_ext.training.fit_state import STATE_KEY, DivergedError, FitState
from horovod_spark_ext.training.torch_worker import Worker

_EXTRAS_KEY = f"{STATE_KEY}_lightning"
_GRADIENTS_KEY = f"{STATE_KEY}_gradients"
# Lightning writes these for load_from_checkpoint. A resumed fit has them in the module that it was given.
_HYPERPARAMETER_KEYS = {
    f"{owner}{key}" for owner in ("", "datamodule_") for key in ("hyper_parameters", "hparams_type")
}
# The callbacks whose state holds scores of earlier epochs.
_SCORING_CALLBACKS = ("EarlyStopping", "ModelCheckpoint")
# Fine-tuning sets these in one epoch only, and no state_dict holds them, so a resumed fit would lose them.
_LAYER_FLAGS = ("training", "track_running_stats")


class RunCheckpointing(CallbackBase):
    """Keeps the ``FitState`` in step with the Trainer, checks the steps, and writes the run's checkpoints.

    An epoch is saved as the next one begins, because Lightning steps plateau schedulers after its last hook.

    Attributes:
        during_fit: The caller closes it when ``Trainer.fit`` returns or raises.
        kept_root: The folder for the files of a ModelCheckpoint that has no ``dirpath``.
        first_step: The optimizer steps of the run's earlier fits.
        other_schedulers: Those that the user's callbacks hold, which ``learning_rate`` must reach too.
    """

    def __init__(self, worker: Worker, files: RunCheckpointIO, copy_logs: Callable[[Any], None]) -> None:
        self._worker, self.files, self._copy_logs = worker, files, copy_logs
        self.during_fit = ExitStack()
        self.kept_root: str | Path = files.root
        self._data = [urls.redact(url or "") for url in (worker.job.train_url, worker.job.val_url)]
        self._steps = 0
        self._last_values: dict[str, Any] = {}
        self._is_unsaved = False
        self._rates: rates.LearningRates | None = None
        self._own_state: Any = None  # This rank's, while a checkpoint is written inside an epoch.
        self._built: dict[str, bytes] = {}
        self._undo_epoch_start: Callable[[], None] | None = None
        self._states, saved = files.states, files.states.resumed
        # Another program's checkpoint has no such key, and is refused for its missing format version.
        state = self._states.load(saved.get(STATE_KEY, {})) if saved else None
        self.fit_state = FitState(worker.job, worker.collectives, state)
        self._monitor = TrainingMonitor(worker, self.fit_state)
        self._best_weights = early_stopping.BestWeights(self._states, self.fit_state)
        self.other_schedulers: list[Any] = []
        self._extras = self._states.load(saved.get(_EXTRAS_KEY, {}))
        self._gradients = saved.pop(_GRADIENTS_KEY, None)
        self._interrupted = {} if self.fit_state.is_new_fit else self._extras  # If this fit wrote them.
        self.history: dict[str, Any] = dict(self._interrupted.get("history", {}))
        # Whether the checkpoint lies between a step and the validation that follows it.
        self._awaits_validation: bool = self._interrupted.get("awaits_validation", False)
        self.first_step: int = self._interrupted.get("first_step", 0)
        if saved:
            self._edit_checkpoint(saved)

    def _edit_checkpoint(self, saved: dict[str, Any]) -> None:
        """Adapt the checkpoint to this fit, before Lightning loads it."""
        extras, state = self._extras, saved[STATE_KEY]
        saved["callbacks"] = _with_new_root(saved["callbacks"], extras["root"], str(self.files.root))
        if state.get("step"):
            internals.rewind_to_epoch_start(saved)
        if self._interrupted:
            return
        self.first_step = saved["global_step"]
        # OneCycleLR refuses to step past its end, so it takes the length that this fit configures.
        for scheduler in saved["lr_schedulers"]:
            if all(key in scheduler for key in rates.CYCLE_LENGTHS):
                for key in rates.CYCLE_LENGTHS:
                    del scheduler[key]
        # Scores on other data cannot be compared, and spent patience or time would end the new fit at once.
        if (is_same_data := self._worker.job.run.repeats_rows) is None:
            is_same_data = extras["data"] == self._data
        stale = _SCORING_CALLBACKS if not is_same_data else _SCORING_CALLBACKS[:1] if state["stopped"] else ()
        saved["callbacks"] = {
            key: each for key, each in saved["callbacks"].items() if not key.startswith((*stale, "Timer"))
        }

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._lockstep: Lockstep = trainer.lockstep
        self._lockstep.after_epoch = self._end_epoch
        self._pulls_batches = "dataloader_iter" in inspect.signature(module.training_step).parameters
        for name in ("checkpoint_every_n_steps", "checkpoint_every_seconds"):
            if self._pulls_batches and getattr(self._worker.job, name):
                raise ValueError(
                    f"{name} needs a training_step that takes a batch. With dataloader_iter, the rows that a "
                    "step has used are not known."
                )
        if self.fit_state.chooses_best:
            early_stopping.check_trainer(trainer)
        states = self._states.resumed.get("callbacks", {})
        for callback in trainer.early_stopping_callbacks:
            # The user may have changed the patience, which Lightning would restore along with the state.
            states.get(callback.state_key, {})["patience"] = callback.patience
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "dirpath", "") is None:
                callback.dirpath = f"{self.kept_root}/checkpoints"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if (rate := self._worker.job.learning_rate) is not None:  # Checkpoints record it as the module's own.
            rates.replace_rate(rate, trainer, self.other_schedulers, self.during_fit)
        self._rates = rates.LearningRates(trainer, self.fit_state, self._worker.job.lr_scale)
        self.files.set_savers(trainer.checkpoint_callbacks)

    def load(self, trainer: Any) -> dict[str, Any]:
        """Hand the run's checkpoint to Lightning, once.

        The weights and the optimizers' states are read later, each into its place, unless a hook may want
        to see them first.
        """
        module, saved, self._states.resumed = trainer.lightning_module, self._states.resumed, {}
        unread = {"state_dict", "optimizer_states"}
        if not self._has_hook(trainer, "on_load_checkpoint"):
            saved = {key: each for key, each in saved.items() if key in self._extras.get("keys", saved)}
        else:
            unread = {"optimizer_states"} if self.files.is_sharded else set()
        # The program's own states supply the code that a checkpoint leaves out, and the sharding.
        like = _own_states(trainer) if self.files.is_sharded or is_tagged(saved) else {}
        like |= {"hyper_parameters": module.hparams}
        like |= {"state_dict": module.state_dict() if self.files.is_sharded else None}
        return {
            key: each if key in unread else self._states.load(each, like.get(key))
            for key, each in saved.items()
        }

    def _has_hook(self, trainer: Any, name: str) -> bool:
        owners = (trainer.lightning_module, *trainer.callbacks)
        return any(has_hook(each, name) for each in owners if each is not self)

    def on_restore(self, trainer: Any, checkpoint: Mapping[str, Any]) -> None:
        """Prepare for resuming. The strategy calls this just before the optimizers load their state."""
        own = _optimizer_names(trainer)
        resume.check_same_optimizer(own, self._extras.get("optimizers", own), self._worker.job.run.run_id)
        # Whether a scheduler takes its state depends on what the user has changed, so Lightning gets none.
        own_states = [each.state_dict() for each in rates.schedulers_of(trainer)]
        encoded = self._states.encode({"lr_schedulers": list(checkpoint["lr_schedulers"])})
        self._scheduler_states = self._states.load(encoded["lr_schedulers"], own_states)
        checkpoint["lr_schedulers"].clear()
        if self._interrupted:
            # With no epochs left, Lightning would skip on_train_end, where weight averaging takes effect.
            self._limits = trainer.max_epochs, trainer.max_steps
            internals.set_limits(trainer, -1, -1)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        worker, interrupted = self._worker, self._interrupted
        if interrupted:
            internals.set_limits(trainer, *self._limits)
        internals.end_restart(trainer)
        if not self._pulls_batches:
            internals.replace_advance(trainer, partial(self._advance, trainer))
        self._best_weights.begin(trainer)
        for optimizer in trainer.optimizers:
            if any(group["params"] for group in getattr(optimizer, "param_groups", ())):
                check_optimizer(optimizer, module)
        if self._extras and self._rates is not None:
            self._rates.load_state_dict(self._extras.get("settings"), self._scheduler_states)
        else:
            rates.scale(worker.job.lr_scale, trainer)
        rates.step_unscaled(worker.job.lr_scale, trainer, self.during_fit)
        if interrupted.get("should_stop"):
            self._lockstep.agree_to_stop()  # The fit was only waiting for min_epochs or min_steps.
        # Callbacks may still act on the checkpoint's metrics.
        shown = {name: each.to(worker.device) for name, each in interrupted.get("shown", {}).items()}
        self._lockstep.reducer.reduced.update(shown)
        self._last_values = {name: shown[name] for name in interrupted.get("shown_earlier", ())}
        self.during_fit.enter_context(self._monitor.watching(module, trainer.optimizers))
        if worker.job.run.store.saving_runs():
            self._states.encode(_own_states(trainer))  # It names now what a checkpoint could not hold.
            self.fit_state.timer.weight_bytes = resume.share_of_weights(worker, module)
            self._built = resume.buffer_digests(module)

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._save(trainer, is_leaving=False):
            raise StopIteration  # Lightning catches this, and ends the fit normally.
        if flags := self._interrupted.pop("flags", None):
            _set_flags(module, flags)
        torch.manual_seed(self.fit_state.begin_epoch())
        self._monitor.begin_epoch()
        self._steps = self.fit_state.step
        if self._steps:
            self._undo_epoch_start = _snapshot(trainer)

    def _advance(self, trainer: Any, step: Callable[[], bool]) -> None:
        """Take a step, unless the fit resumes after one. Lightning then validates if that is due."""
        self.fit_state.timer.end_validation()
        if self._awaits_validation and self._undo_epoch_start is not None:
            self.between_batches(trainer)
            if self._steps >= trainer.num_training_batches:
                internals.mark_last_batch(trainer)
        elif step() and self._is_between_updates(trainer):
            self._awaits_validation = self.fit_state.is_due_before_validation(self._steps)
            if self._awaits_validation:
                self._save_inside_epoch(trainer)
        self._awaits_validation = False

    def _is_between_updates(self, trainer: Any) -> bool:
        return (
            self._steps >= trainer.num_training_batches or not self._steps % trainer.accumulate_grad_batches
        )

    def between_batches(self, trainer: Any) -> None:
        """Finish resuming inside an epoch, or write a checkpoint there if one is due.

        A resumed epoch starts normally, and skips ahead here. Lightning's own way skips the epoch's first
        hooks, which set what no checkpoint holds (frozen layers, say), and steps some schedulers twice.
        """
        if self._undo_epoch_start is not None:
            self._undo_epoch_start()
            self._undo_epoch_start = None
            # With fewer workers, limit_train_batches may end the epoch before this step.
            most = trainer.num_training_batches - (not self._awaits_validation)
            internals.skip_batches(trainer, min(self.fit_state.step, most))
            departed = resume.departed_extras(self._worker, self._states.load_departed)
            own = self._states.load_own(self._worker.device)
            if own := resume.restore_rank_state(self._worker, trainer.lightning_module, own):
                _load_rank_state_dict(trainer, own)
            for each in departed:
                _add_rank_state(trainer, each)
            if self._gradients is not None:
                trained = trained_by(trainer.optimizers)
                for parameter, saved in zip(trained, self._gradients, strict=False):
                    parameter.grad = parameter.grad if saved is None else self._states.load(saved, parameter)
        elif (
            self._steps > self.fit_state.step
            and not self._pulls_batches
            and self.fit_state.is_checkpoint_due(self._steps, trainer.accumulate_grad_batches)
        ):
            self._save_inside_epoch(trainer)

    def _save_inside_epoch(self, trainer: Any) -> None:
        self._monitor.check()
        self.fit_state.advance_to(self._steps)
        self._note_history(trainer)
        own = _rank_state_dict(trainer)
        self._own_state = resume.rank_state(self._worker, trainer.lightning_module, own, self._built)
        with self.fit_state.checkpointing(self._states.wait):
            trainer.save_checkpoint(self.files.own_path, weights_only=False)
        self._own_state = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._steps += 1
        if batch_idx + 1 == trainer.num_training_batches:
            internals.mark_last_batch(trainer)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        loss = trainer.strategy.loss_of(outputs)
        self.fit_state.report_step(self._steps, trainer.num_training_batches, lambda: loss)
        self._monitor.add(self._steps, loss, sample_weights_in(batch, self._worker.job.sample_weight_col))

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._monitor.check()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._monitor.check()
        trainer.strategy.check_column_is_read(is_last=self.fit_state.epoch + 1 >= self.fit_state.last_epoch)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._save(trainer, is_leaving=True)
        trainer.strategy.check_column_is_read(is_last=True)  # A fit that stopped early had no last epoch.
        self._best_weights.restore(module)  # The user's hooks come next, and see the model that is returned.

    def save(self, trainer: Any, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        """Write a checkpoint that the Trainer has made, the run's or a user's. All ranks must call it."""
        if not self._may_save(trainer.strategy.failure):
            return
        if str(path) != self.files.own_path:
            self.files.save_file(checkpoint, path, storage_options, is_last=self.fit_state.is_done)
            return
        # What a hook adds and none reads back is only for the user, so it may be any object.
        is_read = self._has_hook(trainer, "on_load_checkpoint")
        self.files.optional |= _HYPERPARAMETER_KEYS | (
            set() if is_read else checkpoint.keys() - self._own_keys
        )
        # A hook may change rank 0's tensors alone, and an optimizer may gather its state there.
        is_uneven = self._has_hook(trainer, "on_save_checkpoint") or any(
            hasattr(each, "consolidate_state_dict") for each in trainer.optimizers
        )
        frozen = frozen_keys(trainer.lightning_module, trainer.optimizers)
        replicated = () if is_uneven else ("state_dict", "optimizer_states")
        self.files.save_own(checkpoint, self._own_state, frozen, replicated)

    def _may_save(self, failure: BaseException | None) -> bool:
        """Check the fit before any checkpoint, also a user's, so that a bad one never replaces a good one.

        After a ``failure`` a rank saves only with ``save_on_exception``, and cannot ask the other ranks.
        """
        if failure is None:
            self._monitor.check()
            return True
        return not isinstance(failure, DivergedError) and self._monitor.record().weights_are_finite

    def _end_epoch(self, trainer: Any) -> None:
        # Lightning keeps a name's last tensor, also through an epoch that did not log it.
        last, self._last_values = self._last_values, dict(trainer.callback_metrics)
        metrics = {
            name: float(value)
            for name, value in self._last_values.items()
            if is_number(value) and not (torch.is_tensor(value) and value is last.get(name))
        }
        metrics.pop("epoch", None)
        conditions = early_stopping.epoch_conditions(trainer, self._steps)
        self.fit_state.end_epoch(self._steps, metrics, **conditions)
        self._best_weights.end_epoch(trainer)
        if self.fit_state.stopped:
            self._lockstep.agree_to_stop()
        self._note_history(trainer)
        self._is_unsaved = True

    def _note_history(self, trainer: Any) -> None:
        # Merge into the history, since a resumed Trainer has not seen what was logged before.
        self.history |= {
            name: torch.as_tensor(each).cpu().clone() for name, each in trainer.logged_metrics.items()
        }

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
            with self.fit_state.checkpointing(self._states.wait):
                trainer.save_checkpoint(self.files.own_path, weights_only=False)
                self._copy_logs(trainer)
        return is_leaving

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY] = self.fit_state.state_dict()
        shown = self._lockstep.reducer.reduced
        checkpoint[_EXTRAS_KEY] = {
            "root": str(self.files.root),
            "data": self._data,
            "history": self.history,
            "first_step": self.first_step,
            "optimizers": _optimizer_names(trainer),
            "settings": self._rates and self._rates.settings,
            "flags": _flags_of(module),
            "awaits_validation": self._awaits_validation,
            "should_stop": bool(trainer.should_stop),
            "shown": dict(shown),
            "shown_earlier": [name for name, each in shown.items() if each is self._last_values.get(name)],
        }
        # A sharded gradient is already averaged, so it is no rank's own, and loads at any worker count.
        if self._own_state is not None and any(map(is_sharded, gradients := _unapplied(trainer))):
            checkpoint[_GRADIENTS_KEY] = [each if is_sharded(each) else None for each in gradients]
        self._own_keys = set(checkpoint)  # The user's hooks come after this one.
        checkpoint[_EXTRAS_KEY]["keys"] = sorted(self._own_keys - _HYPERPARAMETER_KEYS)


def _own_states(trainer: Any) -> dict[str, Any]:
    """Collect what the user's code would add to a checkpoint now, and read back from one."""
    module = trainer.lightning_module
    states: dict[str, Any] = {"callbacks": {}}
    # Before training, either may lack what it saves. The module may also want a checkpoint's other keys.
    for callback in trainer.callbacks:
        with suppress(Exception):
            states["callbacks"][callback.state_key] = callback.state_dict()
    if has_hook(module, "on_load_checkpoint"):
        states |= {"epoch": trainer.current_epoch, "global_step": trainer.global_step}
        states["state_dict"] = module.state_dict()
        with suppress(Exception):
            module.on_save_checkpoint(states)
    return states


def _snapshot(trainer: Any) -> Callable[[], None]:
    """Copy the restored state, and return a function that undoes what hooks then change in it."""
    module = trainer.lightning_module
    owners = (module, *rates.schedulers_of(trainer), *trainer.callbacks)
    states = [(each, copy.deepcopy(state)) for each in owners if (state := each.state_dict())]
    settings = [(each, resume.settings_of(each)) for each in trainer.optimizers]

    def restore() -> None:
        for owner, state in states:
            owner.load_state_dict(state, **({"strict": False} if owner is module else {}))
        for optimizer, groups in settings:
            for group, earlier in zip(optimizer.param_groups, groups, strict=False):
                group.update(earlier)

    return restore


def _rank_state_dict(trainer: Any) -> dict[str, Any]:
    """Collect what differs between ranks. Of a callback's ``state_dict``, Lightning saves only rank 0's."""
    module, lockstep = trainer.lightning_module, trainer.lockstep
    plain = [lockstep.plain_metrics.training.state_dict()] if lockstep.plain_metrics else []
    if gradients := _unapplied(trainer):
        send_gradients(each for each in table_weights(module) if each.requires_grad)
        gradients = whole_gradients(trained_by(trainer.optimizers), _unapplied(trainer))
    return {
        "holders": [lockstep.reducer.state_dict(), lockstep.old_hooks.outputs, *plain],
        "metrics": {name: each.metric_state for name, each in _metrics(module).items()},
        "gradients": [None if is_sharded(each) else each for each in gradients],
    }


def _unapplied(trainer: Any) -> list[Any]:
    """List the pending gradients. With automatic optimization, a checkpoint is always between updates."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return [] if is_automatic else [each.grad for each in trained_by(trainer.optimizers)]


def _load_rank_state_dict(trainer: Any, state: Mapping[str, Any]) -> None:
    lockstep, metrics = trainer.lockstep, _metrics(trainer.lightning_module)
    logged, outputs, *plain = state["holders"]
    lockstep.reducer.load_state_dict(logged)
    lockstep.old_hooks.outputs.update(outputs)
    if plain and lockstep.plain_metrics:  # A checkpoint of format version 2 lacks it.
        lockstep.plain_metrics.training.load_state_dict(plain[0])
    load_metric_states([(metrics[name], each) for name, each in state["metrics"].items() if name in metrics])
    for parameter, gradient in zip(trained_by(trainer.optimizers), state["gradients"], strict=False):
        parameter.grad = own_gradient(parameter, gradient)


def _add_rank_state(trainer: Any, state: Mapping[str, Any]) -> None:
    """Count in the epoch's metrics what a rank that is gone had logged."""
    lockstep, metrics = trainer.lockstep, _metrics(trainer.lightning_module)
    logged, outputs, *plain = state["holders"]
    lockstep.reducer.add_state(logged)
    for name, each in outputs.items():
        lockstep.old_hooks.outputs[name] += each
    if plain and lockstep.plain_metrics:
        lockstep.plain_metrics.training.add_state(plain[0])
    for name in metrics.keys() & state["metrics"].keys():
        add_metric_state(metrics[name], state["metrics"][name])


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


def _with_new_root(state: Any, old_root: str, new_root: str) -> Any:
    """Move the paths in a callback's state to a new folder, or ModelCheckpoint would forget its best."""
    if type(state) is dict:
        return {
            _with_new_root(key, old_root, new_root): _with_new_root(value, old_root, new_root)
            for key, value in state.items()
        }
    is_below = isinstance(state, str) and state.startswith(old_root + os.sep)
    return new_root + state.removeprefix(old_root) if is_below else state
