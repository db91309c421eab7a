"""Loops, networks and transformations for workers to import. Only the functions that need torch import it."""

import json
from pathlib import Path

import numpy as np

import horovod_spark_ext
from tests.contract.frameworks import MOMENTUM, Torch


def numbers(batch):
    """The rows' numbers, which `regression_rows` puts in the first feature."""
    return [round(each * 64) for each in batch["x"][:, 0].tolist()]


def note(folder, value):
    with Path(folder, f"rank-{horovod_spark_ext.rank()}").open("a") as file:
        print(json.dumps(value), file=file)


def take_notes(folder):
    """What each rank has noted. The notes then start afresh."""
    ranks = []
    for path in sorted(Path(folder).glob("rank-*")):
        ranks.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    return ranks


def is_kept(number):
    """In file order, steps of 8 rows keep 0, 1, 8, 3 and 0 of them, and so on."""
    return number % 40 in (8, *range(16, 24), 25, 26, 31)


def dropping(batch):
    kept = np.array([is_kept(each) for each in numbers(batch)], bool)
    return {name: values[kept] for name, values in batch.items()}


class OwnLoop(Torch):
    """The regression of the other frameworks, as a `train_fn` that calls `loss.backward()` itself."""

    name = "train_fn"

    def parts(self, width, lr, momentum, bias, dropout):
        def train(ctx):
            import torch

            from tests.torch_api.networks import zero_linear

            network = ctx.prepare(zero_linear(width, bias, dropout))
            optimizer = torch.optim.SGD(network.parameters(), lr, MOMENTUM)
            ctx.track(model=network, optimizer=optimizer)
            for _ in ctx.epochs():
                for batch in ctx.train_batches():
                    loss = ((network(batch["x"])[:, 0] - batch["y"]) ** 2 * batch.get("weight", 1)).mean()
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    ctx.log(loss=loss)
            return network

        return {"train_fn": train}


class PlainLightning(Torch):
    """A plain module, which LightningEstimator wraps."""

    name = "plain_lightning"

    def estimator_class(self):
        from horovod_spark_ext.lightning import LightningEstimator

        return LightningEstimator

    def parts(self, *arguments):
        return super().parts(*arguments) | {"logger": False}


def weighted_sgd(steps, x, y, weight, lr, *, moves_without_rows=False):
    """`numpy_sgd` with sample weights. Returns the weights, and the mean of the rows' losses."""
    design, weights, velocity, losses = np.c_[x, np.ones(len(x))].astype(np.float64), np.zeros(4), 0, []
    for rows in steps:
        if rows or moves_without_rows:
            errors = design[rows] @ weights - y[rows]
            losses += list(errors**2 * weight[rows])
            velocity = MOMENTUM * velocity + 2 * design[rows].T @ (errors * weight[rows]) / max(len(rows), 1)
            weights = weights - lr * velocity
    return weights, np.mean(losses)


def training_loss(model):
    last = model.getEpochMetrics()[-1]
    return last.get("loss", last.get("train_loss"))
