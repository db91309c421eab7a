"""Cuts a built network into FSDP's shards, one unit at a time."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor

from horovod_spark_ext.runtime.progress import beat
from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.sharding import internals, spilling
from horovod_spark_ext.training.torch_worker import Worker


def cut(worker: Worker, network: nn.Module, units: Sequence[nn.Module]) -> None:
    """Shard the units and then the network, in place, starting from rank 0's values."""
    _check_same_layout(worker, network)
    tables = set(table_weights(network))
    own = [each for each in network.parameters() if isinstance(each, DTensor) and each not in tables]
    # The norm of all gradients can be taken only on one mesh.
    mesh = own[0].device_mesh if own else init_device_mesh(worker.device.type, (worker.context.size,))
    # FSDP cannot cut a scalar. A frozen one has no gradient to average, so every rank keeps it.
    scalars = {each for each in network.parameters() if not each.ndim}
    for tensor in (*network.buffers(), *scalars):
        _fetch(worker, tensor)
    for unit in (*units, network):
        if not isinstance(unit, FSDPModule):
            # The network may be entered again inside its own call, so `Calls` frees its weights.
            _cut_unit(
                worker,
                unit,
                mesh=mesh,
                ignored_params=scalars | tables,
                reshard_after_forward=unit is not network,
            )


def follow(optimizer: torch.optim.Optimizer) -> None:
    """Give the shards to an optimizer that was made on the whole weights, and cut its state to match."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if isinstance(old, _Replaced):
                new = group["params"][index] = old.shard
                if old in optimizer.state:
                    state = optimizer.state.pop(old)
                    optimizer.state[new] = {key: _cut_like(new, value) for key, value in state.items()}
            elif old.requires_grad and not isinstance(old, DTensor):
                raise ValueError(
                    f"The {type(optimizer).__name__} optimizer trains a tensor of shape {list(old.shape)} "
                    "that is in no sharded network, so each rank would learn its own. Make it a parameter of "
                    "the network."
                )


def _cut_like(weight: Any, value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    placements = weight.placements if value.shape == weight.shape else [Replicate()]
    return distribute_tensor(spilling.loaded(value, weight.device), weight.device_mesh, placements)


def _check_same_layout(worker: Worker, network: nn.Module) -> None:
    tensors = (*network.named_parameters(), *network.named_buffers())
    layout = repr([(name, each.shape, each.dtype, each.requires_grad) for name, each in tensors])
    digests = worker.collectives.allgather_object(hashlib.sha256(layout.encode()).digest())
    if others := [rank for rank, each in enumerate(digests) if each != digests[0]]:
        raise ValueError(
            f"Rank {others[0]} built a network whose weights differ from rank 0's in their names, shapes, "
            "types or requires_grad. Build the same network on every rank."
        )


def _fetch(worker: Worker, tensor: torch.Tensor) -> None:
    """Put rank 0's values on the device. FSDP takes it for granted that all ranks have built the same."""
    tensor.data = worker.collectives.broadcast(spilling.loaded(tensor.data, worker.device))


def _cut_unit(worker: Worker, unit: nn.Module, **options: Any) -> None:
    whole = {
        name: each
        for name, each in unit.named_parameters()
        if each not in options["ignored_params"] and not isinstance(each, DTensor)
    }
    for weight in whole.values():
        weight.grad = None
        _fetch(worker, weight)
    attributes = {name: dict(vars(weight)) for name, weight in whole.items()}
    fully_shard(unit, **options)
    beat()
    shards = dict(unit.named_parameters())
    for name, weight in whole.items():
        vars(shards[name]).update(attributes[name])  # Such as a mark that excludes it from weight decay.
        for hook in internals.gradient_hooks(weight):
            shards[name].register_hook(hook)
        for hook in internals.accumulation_hooks(weight):
            shards[name].register_post_accumulate_grad_hook(hook)
        weight.data = weight.new_empty(0)
        vars(weight)["shard"] = shards[name]
        weight.__class__ = _Replaced


class _Replaced(nn.Parameter):
    """A Parameter in whose place FSDP has put a shard. What still holds it would silently train nothing."""

    shard: nn.Parameter

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise RuntimeError(
            "This Parameter was taken from its network before the network was sharded, and has been "
            "replaced. Make optimizers and lists of parameters after ctx.prepare, and read weights through "
            "their layers."
        )
