"""A small recommender, with our tables or with torch's, and its training in one process."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import horovod_spark_ext
from horovod_spark_ext.torch import ShardedEmbedding, ShardedEmbeddingBag, clip_grad_norm_

ROWS, USERS, ITEMS, WIDTH = 48, 37, 53, 4
FEATURES = ["x", "user", "item", "history"]
# The tables' optimizer in one process is the second, where the first takes no sparse gradients.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, torch.optim.SGD, {"lr": 0.05}),
    "adagrad": (
        torch.optim.Adagrad,
        torch.optim.Adagrad,
        {"lr": 0.02, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    ),
    "adam": (torch.optim.Adam, torch.optim.SparseAdam, {"lr": 0.01, "eps": 1e-3}),
}


def columns(rows=ROWS, seed=0):
    """`x` has the row's number, as the loaders of `tests.recovery` note it. Item 0 is padding."""
    random = np.random.default_rng(seed)
    return {
        "x": np.stack([np.arange(rows) / 64, random.normal(size=rows)], 1).astype(np.float32),
        "user": random.integers(USERS, size=rows),
        "item": random.integers(ITEMS, size=rows),
        "history": random.integers(ITEMS, size=(rows, 3)) * random.integers(2, size=(rows, 3)),
        "y": random.normal(size=rows).astype(np.float32),
    }


class Recommender(nn.Module):
    """It calls one table twice and shares it with a bag. It calls another only for a rare user."""

    def __init__(self, sharded=True):
        super().__init__()
        single, bag = (ShardedEmbedding, ShardedEmbeddingBag) if sharded else (nn.Embedding, nn.EmbeddingBag)
        self.users = single(USERS, WIDTH, sparse=True)
        self.rare = single(3, WIDTH, sparse=True)
        self.items = single(ITEMS, WIDTH, padding_idx=0, sparse=True)
        self.seen = bag(ITEMS, WIDTH, padding_idx=0, sparse=True)
        self.seen.weight = self.items.weight
        self.head = nn.Linear(2 + 2 * WIDTH, 1)
        self.may_skip = True
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weight in self.parameters():
                weight.copy_(torch.randn(weight.shape, generator=generator) / 2)

    def forward(self, x, user, item, history):
        users = self.users(user)
        if (is_rare := user < 3).any() or not self.may_skip:
            users = users.index_add(0, is_rare.nonzero()[:, 0], self.rare(user[is_rare]))
        items = self.items(item) + self.items(history[:, 0]) + self.seen(history)
        return self.head(torch.cat([x, users * items, items], 1))[:, 0]

    def loss(self, batch):
        return functional.mse_loss(self(*(batch[name] for name in FEATURES)), batch["y"])


class Overflowing(Recommender):
    """In the first step, the gradient of one of rank 1's users is infinite, and no other is."""

    has_overflowed = False

    def forward(self, x, user, item, history):
        if not self.training or self.has_overflowed or horovod_spark_ext.rank() != 1:
            return super().forward(x, user, item, history)
        self.has_overflowed = True

        def spoil(layer, args, output):
            output.register_hook(lambda gradient: gradient.index_fill(0, torch.tensor([0]), torch.inf))

        with self.users.register_forward_hook(spoil):
            return super().forward(x, user, item, history)


def never_skipping(sharded=True):
    network = Recommender(sharded)
    network.may_skip = False
    return network


def optimizer_of(name, network):
    kind, _, settings = OPTIMIZERS[name]
    return kind(network.parameters(), **settings)


def batch_of(values, rows=slice(None)):
    return {name: torch.tensor(each[rows]) for name, each in values.items()}


def by_hand(name, steps, *, passes=1, max_norm=None, build=Recommender, gamma=1.0):
    """Train torch's own layers on the rows of each step."""
    network, values = build(sharded=False), columns()
    dense, sparse, settings = OPTIMIZERS[name]
    tables = [network.users.weight, network.rare.weight, network.items.weight]
    optimizers = [dense(network.head.parameters(), **settings), sparse(tables, **settings)]
    for number, rows in enumerate(steps, 1):
        (network.loss(batch_of(values, rows)) / passes).backward()
        if number % passes:
            continue
        gradients = [each.grad for each in network.parameters() if each.grad is not None]
        norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
        for gradient in gradients if max_norm else ():
            gradient.mul_(min(1.0, max_norm / (float(norm) + 1e-6)))
        for optimizer in optimizers:
            with torch.sparse.check_sparse_tensor_invariants():
                optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= gamma
    return network


def own_loop(name, ctx, *, passes=1, max_norm=None, build=Recommender, is_early=False):
    """It accumulates by hand, so a checkpoint may hold gradients."""
    network = build()
    early = optimizer_of(name, network) if is_early else None
    network = ctx.prepare(network)
    optimizer = early or optimizer_of(name, network)
    ctx.track(network=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            (network.loss(batch) / passes).backward()
            if ctx.step % passes == passes - 1:
                if max_norm:
                    clip_grad_norm_(network.parameters(), max_norm)
                optimizer.step()
                optimizer.zero_grad()
        for batch in ctx.val_batches():
            ctx.log(val_loss=network.loss(batch))
    return network


def assert_same(found, expected, tolerance=1e-6):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=0)
