"""Resumes a torch fit from its checkpoint: the model's checks, each rank's state and the optimizer's.

The Lightning trainer uses these parts too. It has its own counterpart of ``OptimizerState``, because there
``configure_optimizers`` may return any number of optimizers.
"""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from horovod_spark_ext.runs import plain_data
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.torch.checkpoints import torch_files
from horovod_spark_ext.torch.checkpoints.stored_tensors import digest_of, is_dense, own_boxes
from horovod_spark_ext.torch.optimizers import GROUP_RATES, scale_learning_rates
from horovod_spark_ext.training.fit_state import random_state, set_random_state
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.torch_worker import Worker

# An optimizer lays out its state by these, and cannot go on with a state that was made without them.
_STATE_LAYOUT = ("amsgrad", "centered", "momentum", "fused", "capturable")

# A smaller buffer is saved for each rank without looking at its values.
_LARGE_BUFFER_BYTES = 16 << 10

Settings = list[dict[str, Any]]


def to_bytes(checkpoint: Any) -> bytes:
    # Hyperparameters may hold classes from the user's script, which plain pickle cannot name on a worker.
    return torch_files.to_bytes(checkpoint, pickle_module=pickling)


def from_bytes(data: bytes, map_location: Any = "cpu") -> Any:
    return torch.load(io.BytesIO(data), map_location=map_location, weights_only=False)


def check_resumable(module: nn.Module, saved: dict[str, Any], run_id: str) -> None:
    """Refuse a checkpoint of another network, naming the first difference."""
    own, theirs = (
        {name: tuple(getattr(value, "shape", ())) for name, value in state.items()}
        for state in (module.state_dict(), saved)
    )
    for name in (*own, *theirs):
        if own.get(name) != theirs.get(name):
            raise ValueError(
                f"run_id {run_id!r} holds the checkpoint of another network: {name!r} is "
                f"{theirs.get(name, 'absent')} there and {own.get(name, 'absent')} in this model. Choose "
                "another run_id."
            )


def check_same_optimizer(own: object, theirs: object, run_id: str) -> None:
    """Refuse a checkpoint whose optimizers have another description than this fit's."""
    if own != theirs:
        raise ValueError(
            f"run_id {run_id!r} holds the state of another optimizer: {theirs} there, and {own} here. To go "
            "on with a new optimizer, fit the earlier model's getModel() under another run_id."
        )


def share_of_weights(worker: Worker, module: nn.Module) -> int:
    """Count the bytes of trained weights that each rank writes in a checkpoint."""
    trained = (each for each in module.parameters() if each.requires_grad and not is_lazy(each))
    return sum(each.numel() * each.element_size() for each in trained) // worker.collectives.size


def buffer_digests(module: nn.Module) -> dict[str, bytes]:
    """Hash a module's large buffers, such as masks and tables, by name."""
    buffers = ((name, each) for name, each in module.named_buffers() if is_dense(each))
    return {name: digest_of(own_boxes(each)) for name, each in buffers if each.nbytes >= _LARGE_BUFFER_BYTES}


def rank_state(
    worker: Worker, module: nn.Module, extras: Any, built: Mapping[str, bytes] | None = None
) -> dict[str, Any]:
    """Collect what differs between ranks inside an epoch, for a checkpoint that is taken there.

    That is this rank's random state, its buffers (BatchNorm's statistics) and the caller's ``extras``. All
    ranks must call it. A large buffer is left out if the module's ``state_dict`` gives it to every rank, or
    if it is still as in ``built``, the ``buffer_digests`` of the module when it was new.
    """
    digests = buffer_digests(module)
    shares, saved = (
        worker.collectives.allgather_object(digests),
        module.state_dict().keys() if digests else (),
    )

    def is_known(name: str) -> bool:
        sources = shares if name in saved else [built or {}]
        return name in digests and all(each.get(name) == digests[name] for each in sources)

    is_on_gpu = worker.device.type == "cuda"
    return {
        "random": random_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(worker.device) if is_on_gpu else None,
        "buffers": {name: each for name, each in module.named_buffers() if not is_known(name)},
        "metrics": extras,
    }


def departed_extras(worker: Worker, load: Callable[[torch.device], Sequence[Any]]) -> list[Any]:
    """Load the ``extras`` that this rank takes over from ranks that are gone, for the epoch's metrics.

    Only with a global batch do those metrics mean the same on another number of workers.
    """
    job = worker.job
    if job.reader_options.global_batch_size is None or job.run.resumes_old_format:
        return []
    return [own["metrics"] for own in load(worker.device)]


def restore_rank_state(worker: Worker, module: nn.Module, own: Mapping[str, Any] | None) -> Any:
    """Apply what ``rank_state`` returned, and return its ``extras``. A new rank has None of either."""
    if own is None:
        return None
    set_random_state(own["random"])
    torch.set_rng_state(own["torch"].cpu())
    if worker.device.type == "cuda" and own["cuda"] is not None:
        torch.cuda.set_rng_state(own["cuda"].cpu(), worker.device)
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if torch.is_tensor(saved := own["buffers"].get(name)) and buffer.shape == saved.shape:
                buffer.copy_(saved)
    return own["metrics"]


class OptimizerState:
    """Saves and restores a plain module's optimizer, and the schedulers that the user's own step runs.

    Their rates are scaled for the workers, and a setting that the user has changed wins over a checkpoint.
    Build it from the objects as the user gave them.
    """

    def __init__(self, job: Job, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._job, self._optimizer, self._schedulers = job, optimizer, schedulers
        self._given = settings_of(optimizer)
        self._schedules = [(type(each).__name__, copy.deepcopy(each.state_dict())) for each in schedulers]

    def state_dict(self) -> dict[str, Any]:
        schedulers = [
            {name: value for name, value in each.state_dict().items() if name != "step"}
            for each in self._schedulers
        ]
        return {
            "optimizer": self._optimizer.state_dict(),
            "optimizer_class": type(self._optimizer).__name__,
            "rates": {"given": self._given, "schedules": self._schedules, "schedulers": schedulers},
        }

    def load_state_dict(self, saved: Mapping[str, Any], lr_factor: float, *, keeps_unknown: bool) -> None:
        """Go on from a checkpoint.

        Args:
            saved: The checkpoint. In format versions 1 and 2, it does not say what its fit was given.
            lr_factor: What the checkpoint's rates must be multiplied by for this fit.
            keeps_unknown: Whether the settings in such a checkpoint win over the given ones.
        """
        optimizer, lr_scale, name = self._optimizer, self._job.lr_scale, type(self._optimizer).__name__
        theirs = _described(saved.get("optimizer_class", name), saved["optimizer"]["param_groups"])
        check_same_optimizer(_described(name, optimizer.param_groups), theirs, self._job.run.run_id)
        optimizer.load_state_dict(saved["optimizer"])
        scale_learning_rates(lr_factor, [optimizer])
        if (rates := saved.get("rates")) is not None:
            earlier = rates["given"]
        else:
            earlier = self._given if keeps_unknown else settings_of(optimizer, lr_scale)
        # Under another schedule, the rate that the old one had reached means nothing.
        resets = rates is not None and not is_same_setting(rates["schedules"], self._schedules)
        has_new_rate = apply_new_settings(optimizer, self._given, earlier, lr_scale, resets_rates=resets)
        if has_new_rate or rates is None:
            scale_learning_rates(lr_scale, [], self._schedulers)
        else:
            for scheduler, state in zip(self._schedulers, rates["schedulers"], strict=True):
                scheduler.load_state_dict(plain_data.decode(state, scheduler.state_dict()))
            scale_learning_rates(lr_factor, [], self._schedulers)


def _described(name: str, groups: Settings) -> str:
    return f"{name} with groups of {[len(group['params']) for group in groups]} parameters"


def settings_of(optimizer: Optimizer, lr_scale: float = 1) -> Settings:
    """Copy each group's rate, momentum and so on, with the rates divided by ``lr_scale``."""
    return [
        {
            name: value / lr_scale if name in GROUP_RATES and value is not None else copy.deepcopy(value)
            for name, value in group.items()
            if name not in ("params", "param_names")
        }
        for group in optimizer.param_groups
    ]


def apply_new_settings(
    optimizer: Optimizer, given: Settings, earlier: Settings, lr_scale: float, *, resets_rates: bool = False
) -> bool:
    """Let what the user has changed since the run's last fit win over a checkpoint that has been loaded.

    The rest keeps the checkpoint's values, which a scheduler or the optimizer itself may have moved on.

    Args:
        optimizer: It has the checkpoint's state, with the rates scaled for this fit.
        given: The ``settings_of`` the optimizer as this fit got it.
        earlier: The same settings as the fit that wrote the checkpoint got them.
        lr_scale: What this fit multiplies the user's rates by.
        resets_rates: Whether the rates count as changed in any case.

    Returns:
        Whether a rate has changed. Every group then has its given rate, and schedulers must start afresh.
    """
    changes = [
        [name for name in new if not is_same_setting(new[name], old.get(name, new[name]))]
        for new, old in zip(given, earlier, strict=True)
    ]
    has_new_rate = resets_rates or any(name in GROUP_RATES for names in changes for name in names)
    for group, new, names in zip(optimizer.param_groups, given, changes, strict=True):
        if any(name in _STATE_LAYOUT and new[name] and not group.get(name) for name in names):
            for parameter in group["params"]:
                optimizer.state.pop(parameter, None)
        group.update({name: copy.deepcopy(new[name]) for name in names})
        for name in GROUP_RATES if has_new_rate else ():
            if name in new:
                group[name] = new[name] and new[name] * lr_scale
            else:
                group.pop(name, None)
    return has_new_rate


def is_same_setting(one: Any, other: Any) -> bool:
    """Whether two settings of an optimizer or a scheduler are equal, one of them from a checkpoint."""
    if any(isinstance(each, plain_data.Omitted | partial) for each in (one, other)):
        return repr(plain_data.Omitted.of(one)) == repr(plain_data.Omitted.of(other))  # NaN equals itself so.
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(is_same_setting(one[key], other[key]) for key in one)
    one, other = (each.tolist() if hasattr(each, "tolist") else each for each in (one, other))
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same_setting, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        return math.isclose(one, other, rel_tol=1e-6)  # A rate may have been scaled and unscaled.
    # Objects of other types are copies, which need not equal their originals.
    return type(one) is type(other) and (not isinstance(one, str) or one == other)
