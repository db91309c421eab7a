"""Takes a Lightning epoch up in the middle.

Lightning's own way skips the epoch's first hooks, which set what no checkpoint holds (frozen layers, say),
and steps some schedulers twice. So the epoch starts as any other, and is moved on before its first batch.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torchmetrics import Metric

from horovod_spark_ext.torch import tally
from horovod_spark_ext.torch import worker as rank_state
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.torch.worker import Worker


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
    return rank_state.gather(worker, module, own)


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
        own = rank_state.restore(self._worker, module, self._own)
        # A checkpoint of format version 2 has no state for the last.
        for holder, state in zip(holders, own["holders"], strict=False):
            holder.load_epoch_state(state)
        metrics = _metrics(module)
        tally.restore([(metrics[name], each) for name, each in own["metrics"].items() if name in metrics])
        for parameter, gradient in zip(trained_by(trainer.optimizers), own["gradients"], strict=False):
            parameter.grad = gradient


def _metrics(module: Any) -> Mapping[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}
