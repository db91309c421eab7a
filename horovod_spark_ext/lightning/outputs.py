"""Gives a hook at an epoch's end what all ranks collected, since few metrics are a mean over ranks."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric, MetricCollection

from horovod_spark_ext.lightning.inspection import methods_of, names_in, texts_in
from horovod_spark_ext.torch_shared.worker import Worker, to_bytes

if TYPE_CHECKING:
    from pytorch_lightning import Callback as _Callback
else:
    _Callback = object

_END_HOOKS = ("on_validation_epoch_end", "validation_epoch_end", "on_validation_end", "on_train_epoch_end")
_COLLECTIVES = re.compile(r"all_?gather|gather_(all|object)|all_?reduce")
_RANKS = {"global_rank", "local_rank", "rank", "get_rank"}

_Key = tuple[Any, ...]


def from_all_ranks(worker: Worker, value: Any) -> list[Any]:
    """Each rank's ``value``, in rank order. What was on a rank's device is on this rank's."""
    if worker.collectives.size == 1:
        return [value]
    shares = worker.collectives.allgather_object((str(worker.device), to_bytes({"value": value})))
    here = str(worker.device)
    return [
        torch.load(io.BytesIO(data), map_location={there: here}, weights_only=False)["value"]
        for there, data in shares
    ]


def combines_ranks(owner: Any, hooks: Sequence[str], steps: Sequence[str] = ()) -> bool:
    """Whether the user's code adds up the ranks' values itself, and so must get this rank's alone.

    That is a collective call in the ``hooks`` or the ``steps``, or in the ``hooks`` a ``reduce_fx`` or an
    update of a torchmetrics object.
    """
    names, with_steps = names_in(owner, *hooks), names_in(owner, *hooks, *steps)
    if any(map(_COLLECTIVES.search, with_steps)) or {"strategy", "reduce"} <= with_steps:
        return True
    held = {**vars(owner), **dict(owner.named_children() if isinstance(owner, torch.nn.Module) else ())}
    has_metric = any(isinstance(held.get(name), Metric | MetricCollection) for name in names)
    return "reduce_fx" in texts_in(owner, *hooks) or (has_metric and "update" in names)


class ValidationLists(_Callback):
    """Joins the lists that validation fills on all ranks, where a hook at its end logs from them.

    That is Lightning 2's form of ``validation_epoch_end``. Code that knows of ranks keeps its own lists.
    Either way, what a stand-in batch added is taken out, unless it is all that the hook would get.
    """

    is_internal = True

    def __init__(self, worker: Worker, on_filler: Callable[[], bool]) -> None:
        self._worker, self._on_filler = worker, on_filler
        self._owners: list[Any] = []
        self._names: set[str] | None = None  # All that the hooks use.
        self._joined: set[str] = set()
        self._starts: dict[_Key, int] | None = None
        self._ends: dict[_Key, int] | None = None  # Before the first stand-in batch. All after it are too.

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self._starts = self._ends = None
        if self._names is None:
            self._owners = [module, *trainer.callbacks]
            owners = self._owners if self._worker.collectives.size > 1 else []
            self._names = {name for owner in owners for name in names_in(owner, *_END_HOOKS)}
            self._joined = self._logged_from() if owners else set()

    def on_validation_batch_start(self, trainer: Any, module: Any, *_: Any) -> None:
        if self._starts is None:
            self._starts = self._lengths()
        if self._ends is None and self._on_filler():
            self._ends = self._lengths()

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        lists, starts = self._lists(), self._starts or {}
        for key, each in lists.items() if self._ends is not None else ():
            end = (self._ends or {}).get(key, 0)
            if key[1] in self._joined or end > starts.get(key, 0):
                del each[end:]
        if not self._joined:
            return
        own = {key: each[starts.get(key, 0) :] for key, each in lists.items() if key[1] in self._joined}
        shares = from_all_ranks(self._worker, own)
        for key in dict.fromkeys(key for share in shares for key in share):
            items = [item for share in shares for item in share.get(key, ())]
            if key in lists:
                lists[key][starts.get(key, 0) :] = items
            elif len(key) == 3 and isinstance(holder := vars(self._owners[key[0]]).get(key[1]), dict):
                holder[key[2]] = items

    def _logged_from(self) -> set[str]:
        names: set[str] = set()
        for owner in self._owners:
            if combines_ranks(owner, _END_HOOKS, methods_of(owner)):
                return set()
            for used in (names_in(owner, hook) for hook in _END_HOOKS):
                if used & {"log", "log_dict"} and not used & _RANKS:
                    names |= used
        return names

    def _lists(self) -> dict[_Key, list[Any]]:
        """Each list that is an attribute, or in a dict that is one. Its key is the same on every rank."""
        found: dict[_Key, Any] = {}
        for number, owner in enumerate(self._owners):
            for name in sorted((self._names or set()) & vars(owner).keys()):
                found[number, name] = value = vars(owner)[name]
                if isinstance(value, dict):
                    found |= {(number, name, key): each for key, each in value.items()}
        return {key: each for key, each in found.items() if isinstance(each, list)}

    def _lengths(self) -> dict[_Key, int]:
        return {key: len(each) for key, each in self._lists().items()}
