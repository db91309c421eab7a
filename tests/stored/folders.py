"""Fits whose checkpoints are folders: the contract's regression, beside 160 kB of frozen weights."""

import torch

from tests.contract.frameworks import LR, MOMENTUM, Lightning, Torch
from tests.torch_api.networks import zero_linear


def with_frozen(network):
    network.frozen = torch.nn.Parameter(torch.zeros(40_000), requires_grad=False)
    return network


def train(ctx):
    network = ctx.prepare(with_frozen(zero_linear(3, True, 0.0)))
    optimizer = torch.optim.SGD(network.parameters(), LR, MOMENTUM)
    ctx.track(network=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loss = torch.nn.functional.mse_loss(network(batch["x"])[:, 0], batch["y"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ctx.log(loss=loss)
    return network


def estimator(kind, **params):
    if kind == "own-loop":
        return Torch().estimator(model=None, optimizer=None, loss=None, train_fn=train, **params)
    made = {"torch": Torch, "lightning": Lightning}[kind]().estimator(**params)
    with_frozen(made.getModel())
    return made


def weights(model):
    trained = (each for each in model.getModel().parameters() if each.requires_grad)
    return torch.cat([each.detach().ravel() for each in trained]).numpy()


KINDS = ("torch", "lightning", "own-loop")
