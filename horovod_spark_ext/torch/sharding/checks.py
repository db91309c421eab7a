"""Refuses the networks and optimizers that would not train on shards as they do in one process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from horovod_spark_ext.collectives import Compression, as_compression
from horovod_spark_ext.torch.embeddings.layers import Table
from horovod_spark_ext.torch.saving.tensor_files import has_no_gaps
from horovod_spark_ext.torch.sharding import internals

_MIN_TORCH = "2.13"
_LEAVE_OUT = "or leave sharding out"
# These treat all weights as one vector, need sparse gradients, or use operations that DTensor lacks.
_WHOLE_OPTIMIZERS = ("LBFGS", "SparseAdam", "Adafactor", "Rprop")


def check_torch() -> None:
    """Refuse a torch whose FSDP pairs the wrong gradients when a rank does not use a weight."""
    if tuple(map(int, torch.__version__.split(".")[:2])) < tuple(map(int, _MIN_TORCH.split("."))):
        raise ValueError(
            f'sharding="full" needs torch {_MIN_TORCH} or later, but this is {torch.__version__}. '
            f"Upgrade torch, {_LEAVE_OUT}."
        )


def check_settings(collective: str, compression: object, own_step: object) -> None:
    """Refuse the estimator's parameters that need whole gradients."""
    if collective == "horovod":
        raise ValueError(
            'sharding="full" runs on torch.distributed, so collective="horovod" cannot be used with it. '
            f"Leave collective out, {_LEAVE_OUT}."
        )
    if as_compression(compression) is not Compression.none:
        raise ValueError(
            'gradient_compression cannot be applied with sharding="full", where FSDP sends the gradients. '
            f"Leave gradient_compression out, {_LEAVE_OUT}."
        )
    if own_step is not None:
        raise ValueError(
            "train_minibatch_fn averages whole gradients in optimizer.step(), which a fit with "
            f'sharding="full" never has. Write the loop as a train_fn, {_LEAVE_OUT}.'
        )


def check_optimizer(optimizer: object) -> None:
    if any(kind.__name__ in _WHOLE_OPTIMIZERS for kind in type(optimizer).__mro__):
        raise ValueError(
            f'{type(optimizer).__name__} cannot update sharded weights, which sharding="full" gives it. Use '
            f"an optimizer such as AdamW or SGD, {_LEAVE_OUT}."
        )


def check_network(network: nn.Module) -> None:
    """Raise ``ValueError`` for the first layer or weight that cannot be sharded."""
    for name, layer in network.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            _refuse(name, "is TorchScript", "Give the module as it was before scripting")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and not isinstance(layer, Table):
            if layer.sparse and layer.weight.requires_grad:
                _refuse(name, "has sparse gradients", "Make it with sparse=False")
            if layer.max_norm is not None:
                _refuse(name, "has max_norm, which changes its weights in forward", "Remove max_norm")
    for name, tensor in itertools.chain(network.named_parameters(), network.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            _refuse(name, "is lazy and has no shape yet", "Give its layer's size, or call the network once")
        if tensor.is_meta:
            _refuse(
                name,
                "is on the meta device and so has no values",
                "Build the network on the CPU: its weights are kept out of memory until they are sharded",
            )
        if tensor.requires_grad and not tensor.ndim:
            _refuse(name, "has no axis to cut", "Give it the shape (1,), as by p.data = p.data.reshape(1)")
    _check_apart(network)


def check_unshared(network: nn.Module, prepared: Iterable[torch.Tensor]) -> None:
    if not set(map(id, prepared)).isdisjoint(map(id, network.parameters())):
        _refuse("", "shares weights with a network that was prepared before", "Prepare one module with both")


def _check_apart(network: nn.Module) -> None:
    """Two tensors on the same memory change together in one process, and would not once they are cut."""
    tensors = dict(itertools.chain(network.named_parameters(), network.named_buffers()))
    spans = sorted(
        (each.data_ptr(), each.data_ptr() + each.nbytes, name)
        for name, each in tensors.items()
        if each.layout == torch.strided
        and each.numel()
        and not internals.is_wrapper(each)
        and has_no_gaps(each)
    )
    for (_, end, first), (start, _, second) in itertools.pairwise(spans):
        if start < end and (tensors[first].requires_grad or tensors[second].requires_grad):
            _refuse(
                second,
                f"shares its memory with {first!r} without being the same Parameter",
                "Tie them by assigning one Parameter to both layers, or clone one",
            )


def _refuse(name: str, cause: str, remedy: str) -> None:
    subject = repr(name) if name else "the network"
    raise ValueError(f'sharding="full" cannot shard {subject}, which {cause}. {remedy}, {_LEAVE_OUT}.')
