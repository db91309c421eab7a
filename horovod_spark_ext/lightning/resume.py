"""Ties Lightning's epochs to the run: its cursor, its history and its checkpoint."""

# MERGED What a resumed fit needs and Lightning's checkpoint does not hold.
# MERGED Takes a Lightning epoch up in the middle.
# MERGED
# MERGED Lightning's own way skips the epoch's first hooks, which set what no checkpoint holds (frozen layers, say),  # noqa: E501
# MERGED and steps some schedulers twice. So the epoch starts as any other, and is moved on before its first batch.  # noqa: E501

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.lr_scheduler import OneCycleLR
from torchmetrics import Metric

from data_loaders.storage import urls
from horovod_spark_ext.lightning import rates
from horovod_spark_ext.lightning.checkpoints import KEPT_FOLDER, RunCheckpointIO, moved
from horovod_spark_ext.lightning.lockstep import Lockstep
from horovod_spark_ext.lightning.metric_reducer import is_number
from horovod_spark_ext.lightning.monitoring import Monitoring
from horovod_spark_ext.torch import metrics as tally
from horovod_spark_ext.torch.optimizers import check_optimizer, trained_by
from horovod_spark_ext.torch.resume import RANKS_KEY, gather_rank_states, load_checkpoint, load_rank_state
from horovod_spark_ext.torch.worker import Worker
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState, fit_state_in

# Fine-tuning sets these once, in some epoch, and a new process would have them as they were at first.
_LAYER_FLAGS = ("training", "track_running_stats")


def flags_of(module: Any) -> dict[str, Any]:
    return {
        "parameters": {name: each.requires_grad for name, each in module.named_parameters()},
        "layers": {
            name: {flag: vars(layer)[flag] for flag in _LAYER_FLAGS if flag in vars(layer)}
            for name, layer in module.named_modules()
        },
    }


def set_flags(module: Any, flags: Mapping[str, Any]) -> None:
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(flags["parameters"].get(name, parameter.requires_grad))
    for name, layer in module.named_modules():
        vars(layer).update(flags["layers"].get(name, {}))


def optimizer_names(trainer: Any) -> list[str]:
    return [type(each).__name__ for each in trainer.optimizers]


def fit_cycles(trainer: Any, step: int) -> None:
    """Spread the rest of each OneCycleLR over the updates that are left, from ``step`` of this epoch.

    Another number of workers changes that count, and the scheduler refuses to step past its end.
    """
    batches, passes = trainer.num_training_batches, trainer.accumulate_grad_batches
    epochs = trainer.max_epochs - trainer.current_epoch
    left = epochs * -(-batches // passes) - min(step, batches - 1) // passes
    if trainer.max_steps > 0:
        left = min(left, trainer.max_steps - trainer.global_step)
    for config in trainer.lr_scheduler_configs:
        if not isinstance(config.scheduler, OneCycleLR):
            continue
        state = config.scheduler.state_dict()
        done, total = state["last_epoch"], state["total_steps"]
        is_automatic = trainer.lightning_module.automatic_optimization
        is_per_update = config.interval == "step" if is_automatic else total > trainer.max_epochs
        if is_per_update and done < total and left > 0:
            length = -(-left * total // (total - done))
            phases = [
                phase | {"end_step": (phase["end_step"] + 1) * length / total - 1}
                for phase in state["_schedule_phases"]
            ]
            config.scheduler.load_state_dict(
                state | {"last_epoch": length - left, "total_steps": length, "_schedule_phases": phases}
            )


def gather(worker: Worker, trainer: Any, holders: Sequence[Any]) -> list[bytes]:
    """Each rank's own state. ``holders`` are our callbacks that keep some."""
    module = trainer.lightning_module
    # Otherwise the epoch is between two updates, and the gradients are spent.
    unapplied = () if module.automatic_optimization else trained_by(trainer.optimizers)
    own = {
        "holders": [each.epoch_state() for each in holders],
        "metrics": {name: each.metric_state for name, each in _metrics(module).items()},
        "gradients": [each.grad for each in unapplied],
    }
    return gather_rank_states(worker, module, own)


def rewind_to_epoch_start(checkpoint: dict[str, Any]) -> None:
    """Make the loop's counters those of an epoch that is about to start."""
    for counts in checkpoint["loops"]["fit_loop"]["epoch_progress"].values():
        counts["started"] = counts["processed"]


class Midway:
    """Made before the epoch's first hooks run again, so that it can undo what they do to saved state."""

    def __init__(self, worker: Worker, trainer: Any, step: int, own: bytes | None) -> None:
        self._worker, self._trainer, self._step, self._own = worker, trainer, step, own
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        owners = (trainer.lightning_module, *schedulers, *trainer.callbacks)
        self._states = [(each, copy.deepcopy(state)) for each in owners if (state := each.state_dict())]
        self._groups = [
            (group, copy.deepcopy({name: value for name, value in group.items() if name != "params"}))
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
        ]

    def arrive(self, holders: Sequence[Any]) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        for owner, state in self._states:
            owner.load_state_dict(state, **({"strict": False} if owner is module else {}))
        for group, settings in self._groups:
            group.update(settings)
        # With fewer workers, limit_train_batches may end the epoch before this step.
        batches = min(self._step, trainer.num_training_batches - 1)
        trainer.fit_loop.epoch_loop.batch_progress.current.increment_by(batches)
        if self._own is None:
            return
        own = load_rank_state(self._worker, module, self._own)
        # A checkpoint of format version 2 has no state for the last.
        for holder, state in zip(holders, own["holders"], strict=False):
            holder.load_epoch_state(state)
        metrics = _metrics(module)
        tally.restore([(metrics[name], each) for name, each in own["metrics"].items() if name in metrics])
        for parameter, gradient in zip(trained_by(trainer.optimizers), own["gradients"], strict=False):
            parameter.grad = gradient


def _metrics(module: Any) -> Mapping[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object

_EXTRAS_KEY = f"{STATE_KEY}_lightning"
_JUDGES = ("EarlyStopping", "ModelCheckpoint")


class Progress(_Callback):
    """Saves an epoch as the next begins, since Lightning steps plateau schedulers after its last hook."""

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
        self._shown: dict[str, Any] = {}  # The checkpoint's metrics, on which callbacks may still act.
        self._shown_earlier: list[str] = []  # Those of them that an earlier epoch logged.
        self._ranks: list[bytes] | None = None
        self._midway: Midway | None = None
        self._optimizers: list[str] | None = None
        self._settings: list[dict[str, Any]] | None = None  # The optimizers' in the checkpoint's fit.
        self._rates: rates.Rates | None = None
        self._scheduler_states: list[dict[str, Any]] | None = None
        self._interrupted: dict[str, Any] | None = None  # The extras, if the checkpoint is this fit's.
        self._limits: tuple[int, int] | None = None
        saved = files.resumed = load_checkpoint(worker)
        self.fit_state = FitState(worker.job, worker.context, fit_state_in(saved))
        self.fit_state.connect(worker.collectives.allgather_object)
        self.history: dict[str, Any] = {} if saved is None else self._adapt(saved)

    def follow(self, monitoring: Monitoring, lockstep: Lockstep, *others: Any) -> None:
        """Name our other callbacks. All but the first hold state that differs between ranks in an epoch."""
        self._monitoring = monitoring
        self._lockstep, self._ledger, self._holders = lockstep, lockstep.ledger, (lockstep, *others)

    def _adapt(self, saved: dict[str, Any]) -> dict[str, Any]:
        extras, state = saved[_EXTRAS_KEY], saved[STATE_KEY]
        saved["callbacks"] = moved(saved["callbacks"], extras["root"], str(self._files.root))
        if state.get("step"):
            rewind_to_epoch_start(saved)
            self._ranks = saved.pop(RANKS_KEY, None)
        self._optimizers, self._settings = extras.get("optimizers"), extras.get("settings")
        if state["fit_number"] == self._worker.job.run.fit_number:
            self._interrupted = extras
            self._shown, self._shown_earlier = extras.get("shown", {}), extras.get("shown_earlier", [])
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
        stale = _JUDGES if not is_same_data else _JUDGES[:1] if state["stopped"] else ()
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
            # It is a setting, which the user may have changed, but Lightning restores it with the state.
            states.get(callback.state_key, {})["patience"] = callback.patience
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "dirpath", "") is None:
                callback.dirpath = f"{self.kept_root}/{KEPT_FOLDER}"

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._rates = rates.Rates(trainer, self._worker.job.lr_scale)
        self._files.follow(trainer.checkpoint_callbacks)

    def on_restore(self, trainer: Any, checkpoint: Mapping[str, Any]) -> None:
        """Called just before the optimizers take the checkpoint's state."""
        if self._optimizers not in (None, own := optimizer_names(trainer)):
            raise ValueError(
                f"run_id {self._worker.job.run.run_id!r} holds the state of another optimizer: "
                f"{self._optimizers} there, and {own} here. To go on with a new optimizer, fit the earlier "
                "model's getModel() under another run_id."
            )
        # Whether a scheduler takes its state depends on what the user has changed, so Lightning gets none.
        self._scheduler_states = list(checkpoint["lr_schedulers"])
        checkpoint["lr_schedulers"].clear()
        if self._interrupted is not None:
            # With nothing left Lightning would skip on_train_end, in which weight averaging has its effect.
            self._limits = trainer.max_epochs, trainer.max_steps
            trainer.fit_loop.max_epochs = trainer.fit_loop.epoch_loop.max_steps = -1

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if self._limits is not None:
            trainer.fit_loop.max_epochs, trainer.fit_loop.epoch_loop.max_steps = self._limits
        # A loop that is "restarting" would skip parts of the next epoch.
        # With max_steps set, Lightning takes any assignment for True.
        epoch_loop = trainer.fit_loop.epoch_loop
        max_steps, epoch_loop.max_steps = epoch_loop.max_steps, -1
        trainer.fit_loop.restarting = False
        epoch_loop.max_steps = max_steps
        for optimizer in trainer.optimizers:
            if hasattr(optimizer, "param_groups") and any(
                group["params"] for group in optimizer.param_groups
            ):
                check_optimizer(optimizer, module)
        self._set_rates(trainer)
        if self._interrupted is not None and self._interrupted.get("should_stop"):
            self._lockstep.agree_to_stop()  # It waits for min_epochs or min_steps.
        shown = {name: each.to(self._worker.device) for name, each in self._shown.items()}
        self._ledger.reduced.update(shown)
        self._last_values = {name: shown[name] for name in self._shown_earlier}

    def _set_rates(self, trainer: Any) -> None:
        assert self._rates is not None
        is_new_fit = self._interrupted is None
        is_resized = not is_new_fit and self.fit_state.epoch_length_changed
        if self._scheduler_states is None:
            self._rates.start()
        elif (
            self._rates.resume(
                self._settings,
                self._scheduler_states,
                self.fit_state.lr_factor,
                is_new_fit=is_new_fit,
                is_resized=is_resized,
            )
            or is_resized
        ):
            fit_cycles(trainer, self.fit_state.step)
        schedulers = [*rates.schedulers_of(trainer), *rates.held_schedulers(trainer)]
        self._during_fit.enter_context(rates.stepping_unscaled(self._worker.job.lr_scale, schedulers))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        if self._save(trainer, is_leaving=False):
            raise StopIteration  # Which ends Lightning's loop in good order.
        if self._interrupted is not None and (flags := self._interrupted.pop("flags", None)):
            set_flags(module, flags)
        torch.manual_seed(self.fit_state.begin_epoch())
        self._steps = self.fit_state.step
        if self._steps:
            own, self._ranks = self.fit_state.rank_part(self._ranks), None
            self._midway = Midway(self._worker, trainer, self._steps, own)

    def between_batches(self, trainer: Any) -> None:
        if self._midway is not None:
            self._midway.arrive(self._holders)
            self._midway = None
        elif self._steps > self.fit_state.step and self.fit_state.is_checkpoint_due(
            self._steps, trainer.accumulate_grad_batches
        ):
            self._monitoring.check()
            self.fit_state.advance_to(self._steps)
            self._note_history(trainer)
            self._ranks = gather(self._worker, trainer, self._holders)
            trainer.save_checkpoint(self._files.own_path, weights_only=False)
            self._ranks = None

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._steps += 1
        if batch_idx + 1 == trainer.num_training_batches:
            # Lightning counts the batches that it has fetched, and those before a resume are missing.
            trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = True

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
        # Merged, since a resumed Trainer has not seen what was logged before.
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
            self.fit_state.stop()
        if self._worker.job.run.store.saving_runs():
            trainer.save_checkpoint(self._files.own_path, weights_only=False)
            self._copy_logs(trainer)
        return is_leaving

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY] = self.fit_state.state_dict()
        shown = self._ledger.reduced
        checkpoint[_EXTRAS_KEY] = {
            "root": str(self._files.root),
            "data": self._data,
            "history": self.history,
            "first_step": self.first_step,
            "optimizers": optimizer_names(trainer),
            "settings": self._rates and self._rates.settings,
            "flags": flags_of(module),
            "should_stop": bool(trainer.should_stop),
            "shown": dict(shown),
            "shown_earlier": [name for name, each in shown.items() if each is self._last_values.get(name)],
        }
        if self._ranks is not None:
            checkpoint[RANKS_KEY] = self._ranks
