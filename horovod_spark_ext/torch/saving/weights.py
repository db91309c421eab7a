"""Hands a trained network from the workers to the driver, through the store and one file at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.runs.blobs import Blob
from horovod_spark_ext.runs.model_files import ModelFolder
from horovod_spark_ext.runtime import pickling, progress
from horovod_spark_ext.torch.inputs import float_type
from horovod_spark_ext.torch.saving import unsharded
from horovod_spark_ext.torch.saving.bundle import Bundle, Packed
from horovod_spark_ext.torch.saving.tables import tables_of, write_shares
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.torch_worker import Worker


@dataclass(frozen=True)
class StoredWeights(Bundle):
    """A trained network's files.

    Attributes:
        folder: Where they lie. None if the driver is to load them, and they are small enough to be in here.
        floats: The type of the weights, which the driver needs even if it never loads them.
        modules: The digests of the user's modules whose code the pickle names and does not hold.
        loss: The trained loss of a network that stays in the store. It is apart, so that it loads alone.
    """

    folder: ModelFolder | None = None
    floats: torch.dtype = torch.float32
    modules: Mapping[str, str] = field(default_factory=dict)
    loss: Bundle | None = None


def write_weights(
    worker: Worker, module: nn.Module, optimizer: Any = None, loss: Any = None
) -> StoredWeights | None:
    """Write the module as it is, in eval mode. Every rank must call this, while the collectives are open.

    A sharded module comes back whole and of the user's own class. No rank holds more of it than one file.
    Each rank writes its own rows of a sharded table.

    Args:
        worker: This rank.
        module: The trained module, on any device, without hooks that only the fit needed.
        optimizer: What the model's ``getOptimizer()`` gives. It is left out unless the driver sent the
            network, because its state is several times as large, and also where a rank has only a part of
            that state, as for a table.
        loss: The user's, if the optimizer has trained it.

    Returns:
        A small, picklable reference on rank 0, and None on the others.
    """
    job, collectives, tables = worker.job, worker.collectives, tables_of(module)
    optimizer = None if job.builds_network or tables else optimizer
    progress.enter(progress.Phase.PREPARING)
    folder = ModelFolder.new(job.run.store, job.run.run_id)
    rows: Mapping[str, Blob] = {}
    if tables:
        folder = ModelFolder(folder.store, collectives.broadcast_object(folder.url))
        tables, rows = write_shares(tables, collectives, worker.context.rank, folder)
    for layer in module.eval().modules():
        if unsharded.own_class(layer) is not type(layer):
            layer.reshard()  # type: ignore[operator]  # A gathered copy may be in a lower precision.
    shards = _shards(module, optimizer)
    if worker.context.rank != 0:
        for number in collectives.broadcast_object(list[int]()) if shards else ():
            shards[number].full_tensor()
            progress.beat()
        return None
    parts = {"model": module} | ({} if loss is None or job.builds_network else {"loss": loss})
    apart = None if loss is None or "loss" in parts else Bundle(Packed.of({"loss": loss}).write(None))
    with pickling.noting_modules() as modules:
        packed = Packed.of(parts, optimizer, tables)
    numbers = {id(shard): number for number, shard in enumerate(shards)}
    due = [each for content in packed.contents.values() for each in content.values() if is_sharded(each)]
    if any(id(each) not in numbers for each in due):
        raise ValueError(
            f"The trained {type(module).__name__} holds a DTensor that is none of its parameters, buffers or "
            "attributes, so it cannot be gathered. Drop it, or keep its full_tensor(), before the fit ends."
        )
    if shards:
        collectives.broadcast_object([numbers[id(each)] for each in due])
    target = None if packed.is_small and not (job.builds_network or tables) else folder
    files = {**packed.write(target, _whole), **rows}
    return StoredWeights(files, folder=target, floats=float_type(module), modules=modules, loss=apart)


def _shards(module: nn.Module, optimizer: Any) -> list[Any]:
    """List the DTensors, in an order that is the same on every rank."""
    tensors: list[Any] = [*module.parameters(), *module.buffers()]
    tensors += [value for layer in module.modules() for value in vars(layer).values()]
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        for group in getattr(each, "param_groups", ()):
            tensors += [value for key in group["params"] for value in each.state.get(key, {}).values()]
    return list(filter(is_sharded, tensors))


def _whole(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        whole: torch.Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return whole
