"""Gives the user's hooks at an epoch's end the outputs of all ranks, in Lightning 2's form and in 1's.

Few metrics are a mean over ranks, so a hook that computes one from collected outputs needs all of them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric, MetricCollection

from data_loaders.user_warnings import warn
from horovod_spark_ext.lightning.packages import CallbackBase, overriding
from horovod_spark_ext.torch.checkpoints.resume import from_bytes, to_bytes
from horovod_spark_ext.torch.inspection import counters_in, names_in, set_from, texts_in, uses_rank
from horovod_spark_ext.training.torch_worker import Worker

_END_HOOKS = (
    "on_validation_epoch_end",
    "validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
    "on_epoch_end",
)
_STEPS = ("on_validation_batch_start", "validation_step", "on_validation_batch_end")
_COLLECTIVES = re.compile(r"all_?gather|gather_(all|object)|all_?reduce")
_BATCH_COUNTS = {"num_val_batches", "val_dataloaders", "num_training_batches", "train_dataloader"}
_EPOCH_ENDS = ("training_epoch_end", "validation_epoch_end")
# Lightning 1 called these for epochs of training and of validation alike. Each has two successors.
_ANY_EPOCH = {
    "on_epoch_start": ("on_train_epoch_start", "on_validation_epoch_start"),
    "on_epoch_end": ("on_train_epoch_end", "on_validation_epoch_end"),
}
_REMOVED_HOOKS = (
    "on_init_start",
    "on_init_end",
    "on_batch_start",
    "on_batch_end",
    "on_keyboard_interrupt",
    "on_pretrain_routine_start",
    "on_pretrain_routine_end",
    "on_configure_sharded_model",
    "on_before_accelerator_backend_setup",
    "training_step_end",
    "validation_step_end",
    "get_progress_bar_dict",
)

_Key = tuple[Any, ...]


def deprecated(what: str, instead: str) -> None:
    # Python hides a DeprecationWarning unless it points at the main script, which is many frames up.
    warn(f"{what} is from Lightning 1, and deprecated. {instead}", FutureWarning)


def warn_of_old_hooks(module: Any, callbacks: Iterable[Any]) -> None:
    for name in epoch_ends(module):
        deprecated(f"{type(module).__name__}.{name}", "It is still called; prefer the on_*_epoch_end hooks.")
    for owner in (module, *callbacks):
        for name, successors in _ANY_EPOCH.items():
            if _has_old_hook(owner, name):
                advice = f"It is still called; prefer {' and '.join(successors)}."
                deprecated(f"{type(owner).__name__}.{name}", advice)
        if names := [name for name in _REMOVED_HOOKS if callable(getattr(owner, name, None))]:
            warn(f"Lightning 2 no longer calls these hooks of {type(owner).__name__}: {', '.join(names)}.")


def any_epoch_hooks(trainer: Any, module: Any, name: str) -> list[Callable[[], Any]]:
    """List the calls of ``on_epoch_start`` or ``on_epoch_end`` in Lightning 1's order: callbacks first."""
    owners = [*((each, (trainer, module)) for each in trainer.callbacks), (module, ())]
    return [
        partial(getattr(each, name), *arguments) for each, arguments in owners if _has_old_hook(each, name)
    ]


def _has_old_hook(owner: Any, name: str) -> bool:
    """Code that was ported to Lightning 2 may call the hook from a successor, and must not get it twice."""
    kind, successors = type(owner), _ANY_EPOCH[name]
    is_alias = hasattr(kind, name) and any(
        getattr(kind, name) is getattr(kind, each, None) for each in successors
    )
    return callable(getattr(owner, name, None)) and not is_alias and name not in names_in(owner, *successors)


def epoch_ends(module: Any) -> dict[str, Callable[[list[Any]], Any]]:
    return {name: getattr(module, name) for name in _EPOCH_ENDS if callable(getattr(module, name, None))}


def hiding_epoch_ends(module: Any) -> AbstractContextManager[None]:
    """Hide the ``*_epoch_end`` hooks of Lightning 1, because Lightning 2 refuses a module that has them."""
    return overriding(module, dict.fromkeys(epoch_ends(module)))


class EpochEnds(CallbackBase):
    """Collects all ranks' step outputs for ``training_epoch_end`` and ``validation_epoch_end``."""

    def __init__(self, worker: Worker, module: Any, on_filler: Callable[[], bool]) -> None:
        self._worker, self._module, self._on_filler = worker, module, on_filler
        self._hooks = epoch_ends(module)
        self.outputs: dict[str, list[Any]] = {name: [] for name in self._hooks}
        self._fillers: list[Any] = []

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if outputs and "training_epoch_end" in self._hooks and trainer.datamodule.share.rows:
            detached = apply_to_collection(outputs, torch.Tensor, torch.detach)
            self.outputs["training_epoch_end"].append(detached)

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if outputs is not None and "validation_epoch_end" in self._hooks:
            (self._fillers if self._on_filler() else self.outputs["validation_epoch_end"]).append(outputs)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._call("training_epoch_end", [])

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        # A rank with no outputs gets a stand-in, since these hooks fail on an empty list. It has no weight.
        self._call("validation_epoch_end", self._fillers[:1])
        self._fillers = []

    def _call(self, name: str, otherwise: list[Any]) -> None:
        if name in self._hooks:
            outputs, self.outputs[name] = self.outputs[name], []
            module, step = self._module, name.replace("epoch_end", "step")
            if not (_combines_ranks(module, [name], [step]) or _counts_own_batches(module, name)):
                outputs = [each for share in _from_all_ranks(self._worker, outputs) for each in share]
            self._hooks[name](outputs or otherwise)
            module.trainer.lockstep.end_phase()


def _from_all_ranks(worker: Worker, value: Any) -> list[Any]:
    """Gather each rank's ``value`` in rank order, with device tensors moved to this rank's device."""
    if worker.collectives.size == 1:
        return [value]
    here = str(worker.device)
    shares = worker.collectives.allgather_object((here, to_bytes(value)))
    return [from_bytes(data, {there: here}) for there, data in shares]


def _combines_ranks(owner: Any, hooks: Sequence[str], steps: Sequence[str]) -> bool:
    """Tell whether the user's code adds up the ranks' values itself, and so must get this rank's alone.

    That is a collective call in the ``hooks`` or the ``steps``, or in the ``hooks`` a ``reduce_fx`` or an
    update of a torchmetrics object that no step feeds.
    """
    names, in_steps = names_in(owner, *hooks), names_in(owner, *steps)
    both = names | in_steps
    # On their own, the short names are more often functools.reduce and torch.gather.
    is_qualified = both & {"reduce", "gather"} and both & {"strategy", "distributed", "dist"}
    if is_qualified or any(map(_COLLECTIVES.search, both)):
        return True
    held = {**vars(owner), **dict(owner.named_children() if isinstance(owner, torch.nn.Module) else ())}
    unfed = names - in_steps - names_in(owner, "training_step")
    has_metric = any(isinstance(held.get(name), Metric | MetricCollection) for name in unfed)
    return "reduce_fx" in texts_in(owner, *hooks) or (has_metric and "update" in names)


def _counts_own_batches(owner: Any, hook: str) -> bool:
    """Tell whether the hook uses one rank's number of batches, from the Trainer or from a batch's index."""
    return bool(names_in(owner, hook) & (_BATCH_COUNTS | set_from("batch_idx", owner, *_STEPS)))


class _Snapshot(NamedTuple):
    """The lengths of the lists and the values of the counters, at one point of a validation."""

    lengths: dict[_Key, int]
    counts: dict[_Key, Any]


class ValidationOutputs(CallbackBase):
    """Merges the lists and counters that validation steps fill, before a hook logs from them.

    Such a hook is Lightning 2's form of ``validation_epoch_end``. Code that handles ranks itself keeps its
    own rank's values. In both cases the items of stand-in batches are removed, unless the hook would get no
    others.
    """

    def __init__(self, worker: Worker, on_filler: Callable[[], bool]) -> None:
        self._worker, self._on_filler = worker, on_filler
        self._owners: list[Any] = []
        self._names: set[str] = set()  # Every name that the hooks use.
        self._joined: set[str] = set()  # The names in the hooks that log and do not handle ranks.
        self._counters: set[str] = set()
        self._start: _Snapshot | None = None
        self._end: _Snapshot | None = None  # Taken at the first stand-in batch. Only stand-ins follow it.

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._start = self._end = None
        if not self._owners:
            self._owners = [module, *trainer.callbacks]
            self._names = {name for owner in self._owners for name in names_in(owner, *_END_HOOKS)}
            self._joined = self._logged_from()
            self._counters = {name for owner in self._owners for name in counters_in(owner, *_STEPS)}
            self._counters &= self._joined

    def on_validation_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        self._start = self._start or self._snapshot()
        if self._end is None and self._on_filler():
            self._end = self._snapshot()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        start = self._start or self._snapshot()
        self._join_lists(start.lengths)
        if self._counters:
            self._add_counters(start.counts)

    def _join_lists(self, starts: dict[_Key, int]) -> None:
        lists = self._lists()
        if self._end is not None:
            for key, each in lists.items():
                end = self._end.lengths.get(key, 0)
                if key[1] in self._joined or end > starts.get(key, 0):
                    del each[end:]
        if not self._joined:
            return
        own = {key: each[starts.get(key, 0) :] for key, each in lists.items() if key[1] in self._joined}
        shares = _from_all_ranks(self._worker, own)
        for key in dict.fromkeys(key for share in shares for key in share):
            items = [item for share in shares for item in share.get(key, ())]
            if key in lists:
                lists[key][starts.get(key, 0) :] = items
            else:
                self._put(key, items)

    def _add_counters(self, starts: dict[_Key, Any]) -> None:
        counts = (self._end or self._snapshot()).counts
        shares = _from_all_ranks(self._worker, {key: counts[key] - starts.get(key, 0) for key in counts})
        for key in dict.fromkeys(key for share in shares for key in share):
            self._put(key, sum((share[key] for share in shares if key in share), starts.get(key, 0)))

    def _logged_from(self) -> set[str]:
        names: set[str] = set()
        for owner in self._owners:
            if _combines_ranks(owner, _END_HOOKS, _STEPS):
                return set()
            for hook in _END_HOOKS:
                used = names_in(owner, hook)
                if used & {"log", "log_dict"} and not (
                    uses_rank(owner, hook) or _counts_own_batches(owner, hook)
                ):
                    names |= used
        return names

    def _values(self, names: set[str]) -> dict[_Key, Any]:
        """Find the named attributes, and the items of those that are dicts, by keys that all ranks share."""
        found: dict[_Key, Any] = {}
        for number, owner in enumerate(self._owners):
            buffers = owner.named_buffers(recurse=False) if isinstance(owner, torch.nn.Module) else ()
            attributes = vars(owner) | dict(buffers)
            for name in sorted(names & attributes.keys()):
                found[number, name] = value = attributes[name]
                if isinstance(value, dict):
                    found |= {(number, name, key): each for key, each in value.items()}
        return found

    def _put(self, key: _Key, value: Any) -> None:
        owner, name = self._owners[key[0]], key[1]
        if len(key) == 2:
            setattr(owner, name, value)
        elif isinstance(holder := getattr(owner, name, None), dict | list):
            holder[key[2]] = value

    def _lists(self) -> dict[_Key, list[Any]]:
        return {key: each for key, each in self._values(self._names).items() if isinstance(each, list)}

    def _snapshot(self) -> _Snapshot:
        lengths = {key: len(each) for key, each in self._lists().items()}
        values = self._values(self._counters)
        # A list may hold a counter for each class. Items past its first length have been appended.
        for key, length in (self._start.lengths if self._start else lengths).items():
            if len(key) == 2 and isinstance(items := values.get(key), list):
                values |= {(*key, index): each for index, each in enumerate(items[:length])}
        counts = {
            key: each + 0  # A tensor is added to in place, so this takes a copy.
            for key, each in values.items()
            if isinstance(each, int | float | np.number | np.ndarray | torch.Tensor)
        }
        return _Snapshot(lengths, counts)
