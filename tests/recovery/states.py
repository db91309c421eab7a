"""What the tests of checkpoints run on their workers: a network, its state, and a store for it."""

from contextlib import contextmanager

import torch
from torch import nn

from horovod_spark_ext.collectives.torch_engines import open_collectives
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.torch.checkpoints.state_store import StateStore
from horovod_spark_ext.torch.checkpoints.tensor_parts import frozen_keys

CPU = torch.device("cpu")


def network(seed):
    """Its base is frozen, two weights are tied, and no size divides by 2 or 3. One has a single row."""
    torch.manual_seed(seed)
    layers = nn.Sequential(nn.Linear(301, 301), nn.Linear(301, 301), nn.Linear(301, 7), nn.Linear(7, 1))
    layers[1].weight = layers[0].weight
    layers[:2].requires_grad_(False)
    return layers


def step(module, optimizer):
    module(torch.linspace(-1, 1, 602).view(2, 301)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(module):
    return torch.optim.Adam([each for each in module.parameters() if each.requires_grad], 0.01)


@contextmanager
def state_store(run):
    with uploads.in_background(), open_collectives("torch", worker_context.current(), CPU) as collectives:
        yield StateStore(run, collectives)


def train_on(run, is_sharded, steps):
    """Go on from the run's checkpoint, with one after each step. Returns what this rank had saved there."""
    with state_store(run) as states:
        module, rank = network(seed=run.attempt), worker_context.rank()
        if is_sharded:
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            fully_shard(module, mesh=init_device_mesh("cpu", (worker_context.size(),)))
        optimizer = adam(module)
        if saved := states.resumed:
            states.load_module(module, saved["model"])
            optimizer.load_state_dict(states.optimizer_state(optimizer, saved["optimizer"]))
        own = states.load_own(CPU)
        for _ in range(steps):
            step(module, optimizer)
            states.save(
                {"model": module.state_dict(), "optimizer": optimizer.state_dict()},
                torch.full((500,), rank),
                ends_epoch=True,
                frozen={("model", key) for key in frozen_keys(module, [optimizer])},
                replicated=("model", "optimizer"),
            )
        states.finish()
        return None if own is None else own.unique().item()
