"""Restores what a user's loop tracks, and refuses to resume a loop that has state which it does not track."""

from __future__ import annotations

import copy
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from data_loaders.user_warnings import warn
from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.checkpoints import Stateful, resume
from horovod_spark_ext.torch.optimizers import is_scheduled
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.logs import metrics_in
from horovod_spark_ext.training.feed import has_state_dict
from horovod_spark_ext.training.fit_state import STATE_KEY
from horovod_spark_ext.training.torch_worker import to_device

# A checkpoint of a user's loop has what is not a tracked object's state under this key.
LOOP_KEY = f"{STATE_KEY}_loop"
# How deep in a tracked object's attributes a network or an optimizer still counts as tracked with it.
_DEPTH = 3


class Tracked:
    """The objects that ``ctx.track`` was given.

    A setting of an optimizer or a scheduler that the user has changed since the checkpoint wins over it.

    Attributes:
        saved: What the run's last checkpoint has under ``LOOP_KEY``. It is empty for a new run.
        was_resumed: Whether the fit goes on from a checkpoint.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit, self._run_id = fit, fit.worker.job.run.run_id
        self.saved: dict[str, Any] = fit.checkpoints.saved.get(LOOP_KEY, {})
        self.was_resumed = bool(fit.checkpoints.saved)
        self._given: dict[str, Any] = {}  # Each optimizer's settings and each scheduler's first state.
        self._first_groups: dict[str, resume.Settings] = {}  # As each scheduler's constructor left them.
        self._late: set[str] = set()  # The schedulers that were built on an optimizer that had been restored.
        self._untracked: list[str] = []
        self._is_scheduled: WeakKeyDictionary[Optimizer, bool] = WeakKeyDictionary()
        if self.was_resumed and not self.saved:
            raise ValueError(f"run_id {self._run_id!r} was not trained by a train_fn. Choose another run_id.")
        if untracked := self.saved.get("untracked"):
            raise self._untracked_error(untracked)

    def add(self, objects: Mapping[str, Any]) -> None:
        """Track more objects, and restore them."""
        tracked = self._fit.tracked
        for name, each in objects.items():
            if isinstance(each, type) or not has_state_dict(each):
                raise TypeError(
                    f"ctx.track takes objects with state_dict and load_state_dict, but {name} is "
                    f"{each!r:.80}."
                )
            if name in tracked or name.startswith(STATE_KEY):
                raise ValueError(f"ctx.track has the name {name!r} already. Give each object its own.")
            if isinstance(each, Optimizer):
                self._given[name] = resume.settings_of(each)
            elif isinstance(each, LRScheduler):
                self._given[name] = copy.deepcopy(each.state_dict())
                self._first_groups[name] = resume.settings_of(each.optimizer)
                if any(each.optimizer is earlier for earlier in tracked.values()):
                    self._late.add(name)
        tracked.update(objects)
        if self.was_resumed:
            self._restore(objects)

    def check_complete(self) -> None:
        """Raise if the checkpoint has objects that the loop no longer tracks."""
        if self.was_resumed and self.saved["kinds"].keys() != self._fit.tracked.keys():
            raise self._other_objects_error()

    def restore_again(self) -> None:
        """Undo what the lines between ``track`` and the checkpoint's place have done a second time."""
        if self.saved:
            self._restore(self._fit.tracked)
            self.saved = {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint needs besides the objects' states. All ranks must call it."""
        collectives, own = self._fit.worker.collectives, self._own_states()
        digests = {name: hashlib.sha256(resume.to_bytes(each)).digest() for name, each in own.items()}
        found = collectives.allgather_object(digests) if own else []
        unequal = [name for name in own if any(each[name] != digests[name] for each in found)]
        kept = {name: to_device(own[name], "cpu") for name in own if name in unequal or name == STATE_KEY}  # type: ignore[arg-type]
        untracked = [each for rank in collectives.allgather_object(self._untracked) for each in rank]
        return {
            "kinds": {name: type(each).__name__ for name, each in self._fit.tracked.items()},
            "given": self._given,
            "by_rank": collectives.allgather_object(kept) if kept else [],
            "untracked": list(dict.fromkeys(untracked)),
        }

    def check_networks(self) -> None:
        """Note each prepared network that now has weights to train which no checkpoint keeps."""
        kept = self._kept_weights()
        for network in (each.module for each in self._fit.gradients.networks):
            if any(each.requires_grad and id(each) not in kept for each in network.parameters()):
                if self._fit.state.chooses_best:
                    raise _best_untracked_error(network)
                self._note_untracked(f"the network {type(network).__name__}")

    def check_returned(self, network: nn.Module) -> None:
        """Refuse a result that should have weights from a checkpoint or from the best epoch, and has none."""
        weights = [id(each) for each in network.parameters()]
        if not weights or not self._kept_weights().isdisjoint(weights):
            return
        if self._fit.state.best is not None:
            raise _best_untracked_error(network)
        if self.was_resumed:
            raise ValueError(
                f"run_id {self._run_id!r} went on from a checkpoint, but the {type(network).__name__} that "
                "train_fn returned is not tracked, so it may lack the earlier steps. Pass it to ctx.track, "
                "or return a tracked network."
            )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        """Note an optimizer that has stepped, its scheduler or its networks, if no checkpoint keeps them."""
        reached, name = self._reached(), type(optimizer).__name__
        schedulers = (each for each in reached if isinstance(each, LRScheduler) or hasattr(each, "step"))
        has_tracked_scheduler = any(getattr(each, "optimizer", None) is optimizer for each in schedulers)
        if optimizer not in self._is_scheduled:
            self._is_scheduled[optimizer] = has_tracked_scheduler or is_scheduled(optimizer)
        has_scheduler = self._is_scheduled[optimizer] or internals.has_scheduler(optimizer)
        has_state = any(value is not None for each in optimizer.state.values() for value in each.values())
        if (has_state or has_scheduler) and not any(each is optimizer for each in reached):
            self._note_untracked(f"the {name} optimizer")
        if has_scheduler and not has_tracked_scheduler:
            self._note_untracked(f"the scheduler of the {name} optimizer")
        self.check_networks()

    def _note_untracked(self, description: str) -> None:
        if description in self._untracked:
            return
        if self.was_resumed:
            raise self._untracked_error([description])
        self._untracked.append(description)
        self._fit.state.timer.stand_down()
        worker = self._fit.worker
        if worker.context.rank == 0 and worker.job.run.store.saving_runs():
            warn(
                f"train_fn does not pass {description} to ctx.track, so this run cannot go on from a "
                "checkpoint, and the loss of a worker would end the fit."
            )

    def _untracked_error(self, descriptions: Iterable[str]) -> ValueError:
        return ValueError(
            f"run_id {self._run_id!r} cannot go on from its checkpoint, which lacks "
            f"{' and '.join(descriptions)}. Pass every network, optimizer and scheduler to ctx.track, and "
            "fit under another run_id."
        )

    def _other_objects_error(self) -> ValueError:
        own = {name: type(each).__name__ for name, each in self._fit.tracked.items()}
        return ValueError(
            f"run_id {self._run_id!r} holds the state of {self.saved['kinds']}, but train_fn tracks {own}. "
            "Track the same objects, or choose another run_id."
        )

    def _restore(self, objects: Mapping[str, Stateful]) -> None:
        fit, rank = self._fit, self._fit.worker.context.rank
        by_rank = self.saved["by_rank"]
        own = to_device(by_rank[rank], fit.worker.device) if rank < len(by_rank) else {}
        # The networks come first, since an optimizer needs the shapes of lazy layers.
        for name, each in sorted(objects.items(), key=lambda item: not isinstance(item[1], nn.Module)):
            kind = self.saved["kinds"].get(name)
            # A network is compared by its weights, since it may be compiled or sharded in only one fit.
            if kind is None or (kind != type(each).__name__ and not isinstance(each, nn.Module)):
                raise self._other_objects_error()
            for key, tensor in each.state_dict(keep_vars=True).items() if isinstance(each, nn.Module) else ():
                if is_lazy(tensor) and key in fit.checkpoints.saved[name]:
                    tensor.materialize(fit.checkpoints.saved[name][key].shape)
            if name in own:
                each.load_state_dict(plain_data.decode(copy.deepcopy(own[name]), each.state_dict()))
            else:
                fit.checkpoints.restore(name, each)
            for metric, state in zip(metrics_in(each), own.get(STATE_KEY, {}).get(name, ()), strict=False):
                for attribute, value in copy.deepcopy(state).items():
                    setattr(metric, attribute, value)
        for name, each in fit.tracked.items():
            if isinstance(each, Optimizer):
                self._apply_changes(name, each, is_last=objects is fit.tracked)

    def _apply_changes(self, name: str, optimizer: Optimizer, *, is_last: bool) -> None:
        """Let new settings win. A new rate or schedule is run forward to where the old one had got."""
        given, earlier = self._given, plain_data.decode(self.saved["given"], self._given)
        schedulers = {
            key: each
            for key, each in self._fit.tracked.items()
            if isinstance(each, LRScheduler) and each.optimizer is optimizer and is_last
        }
        changed = {
            key
            for key in schedulers
            if not resume.is_same_setting(*map(_schedule, (given[key], earlier[key])))
        }
        resets = bool(changed) and self._late.isdisjoint(schedulers)
        if not resume.apply_new_settings(optimizer, given[name], earlier[name], 1, resets_rates=resets):
            if changed and self._fit.worker.context.rank == 0:
                warn(
                    f"The settings of {min(changed)} have changed, but it keeps those of the checkpoint, "
                    f"because it was tracked later than {name}. Track both in one call."
                )
            return
        positions = {key: each.last_epoch for key, each in schedulers.items()}
        for key, scheduler in schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(given[key]))
            for group, first in zip(optimizer.param_groups, self._first_groups[key], strict=True):
                group.update(copy.deepcopy(first))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            for key, scheduler in schedulers.items():
                if not isinstance(scheduler, ReduceLROnPlateau):
                    for _ in range(positions[key] - scheduler.last_epoch):
                        scheduler.step()

    def _own_states(self) -> dict[str, Any]:
        """Collect the states that may differ between ranks: the user's own objects', and torchmetrics'."""
        tracked = self._fit.tracked
        known = nn.Module | Optimizer | LRScheduler
        states = {name: each.state_dict() for name, each in tracked.items() if not isinstance(each, known)}
        metrics = {name: [each.metric_state for each in metrics_in(tracked[name])] for name in tracked}
        # The shards of a sharded network differ too, but a checkpoint joins those.
        states = (
            {}
            if self._fit.is_sharded
            else {name: each for name, each in states.items() if not _has_shards(each)}
        )
        return states | ({STATE_KEY: metrics} if any(metrics.values()) else {})

    def _kept_weights(self) -> set[int]:
        networks = (each for each in self._reached() if isinstance(each, nn.Module))
        return {id(weight) for network in networks for weight in network.parameters()}

    def _reached(self) -> list[Any]:
        """List the tracked objects, and what the user's own classes among them hold."""
        level: list[Any] = list(self._fit.tracked.values())
        found = list(level)
        for _ in range(_DEPTH):
            level = [inner for each in level for inner in _held_by(each)]
            found += level
        return found


def _best_untracked_error(network: nn.Module) -> ValueError:
    return ValueError(
        f"monitor and patience put the tracked networks back to their best epoch, but the "
        f"{type(network).__name__} of train_fn is not tracked. Pass it to ctx.track."
    )


def _has_shards(state: Any) -> bool:
    leaves: list[Any] = []
    plain_data.map_leaves(state, lambda _, each: leaves.append(each))
    return any(map(is_sharded, leaves))


def _held_by(owner: Any) -> Iterable[Any]:
    if isinstance(owner, nn.Module | LRScheduler):  # Their states hold no optimizer.
        return ()
    if isinstance(owner, list | tuple | dict):
        values = owner.values() if isinstance(owner, dict) else owner
        return [each for each in values if has_state_dict(each)]
    return getattr(owner, "__dict__", {}).values()


def _schedule(state: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the current rates from a scheduler's first state. They may come from a restored optimizer."""
    inner = [_schedule(each) for each in state.get(internals.INNER_SCHEDULERS, ())]
    return {**state, internals.LAST_RATES: None, internals.INNER_SCHEDULERS: inner}
