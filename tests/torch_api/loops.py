"""Training functions for workers to import."""

import os
import signal
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from tests.recovery.networks import Noisy
from tests.torch_api.networks import zero_linear


def mse(network, batch):
    return functional.mse_loss(network(batch["x"]).reshape(-1), batch["y"])


def regression(
    ctx, *, network=zero_linear, optimizer=(torch.optim.SGD, 0.02, 0.5), step=None, before_step=None
):
    """The manual's loop. `step` replaces the loss, its backward pass and the update."""
    net = ctx.prepare(network())
    optimizer = optimizer[0](net.parameters(), *optimizer[1:])
    ctx.track(model=net, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            if before_step is not None:
                before_step(ctx)
            ctx.log(loss=(step or plain_step)(ctx, net, optimizer, batch))
        for batch in ctx.val_batches():
            ctx.log(val_loss=mse(net, batch))
    return net


def plain_step(ctx, net, optimizer, batch):
    loss = mse(net, batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def our_step(ctx, net, optimizer, batch):
    optimizer.zero_grad()
    ctx.backward(loss := mse(net, batch))
    optimizer.step()
    return loss


def noisy(ctx, **options):
    return regression(ctx, network=Noisy, optimizer=(torch.optim.Adam, 0.05), **options)


def kill_once(ctx, *, rank, step, notes):
    """Kills a worker, and notes the steps that rank 0 begins."""
    if ctx.rank == 0:
        with Path(notes, "steps").open("a") as file:
            print(ctx.step, file=file)
    if (ctx.rank, ctx.step) == (rank, step) and not (mark := Path(notes, "killed")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def positive_loss(net, batch):
    """A mean over the rows with a large label, of which a batch may have none, and their number."""
    is_kept = batch["y"] > 1
    errors = (net(batch["x"]).reshape(-1) - batch["y"]) ** 2
    return (errors * is_kept).sum() / is_kept.sum(), is_kept.sum()


def counted(ctx):
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.5)
    ctx.track(model=net, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            loss, count = positive_loss(net, batch)
            ctx.backward(loss, count=count)
            nn.utils.clip_grad_norm_(net.parameters(), 3.0)
            optimizer.step()
            optimizer.zero_grad()
        for batch in ctx.val_batches():
            loss, count = positive_loss(net, batch)
            ctx.log(val_loss=loss, count=count)
    return net


def gan_parts():
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return [nn.Sequential(nn.Linear(inputs, 4), nn.Tanh(), nn.Linear(4, 1)) for inputs in (3, 1)]


def gan_step(networks, optimizers, batch, backward):
    """Each pass leaves gradients in the other network, which its zero_grad must still discard."""
    generator, critic = networks
    fake = generator(batch["x"])
    optimizers[0].zero_grad()
    backward(functional.softplus(-critic(fake)).mean())
    optimizers[0].step()
    optimizers[1].zero_grad()
    real = critic(batch["y"][:, None])
    backward((functional.softplus(-real) + functional.softplus(critic(fake.detach()))).mean())
    optimizers[1].step()


def gan(ctx, *, is_plain):
    networks = [ctx.prepare(each) for each in gan_parts()]
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.5) for each in networks]
    ctx.track(generator=networks[0], critic=networks[1], first=optimizers[0], second=optimizers[1])
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            gan_step(
                networks, optimizers, batch, (lambda loss: loss.backward()) if is_plain else ctx.backward
            )
    return networks[0]


def strays(ctx, *, deed, rank=1):
    """One rank does `deed` in the second step or validation batch. With `rank=None`, all do."""
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.5)
    ctx.track(model=net, optimizer=optimizer)

    def does(name, index=1):
        return deed == name and index == 1 and rank in (None, ctx.rank)

    for _ in ctx.epochs():
        for index, batch in enumerate(ctx.train_batches()):
            if does("raise", index):
                raise KeyError("only here")
            if does("return", index):
                return net
            if does("break before backward", index) or does("break before all_reduce", index):
                break
            if deed == "break before all_reduce":
                dist.all_reduce(torch.ones(1))
            if does("all_reduce", index):
                dist.all_reduce(torch.ones(1))
            if does("continue", index):
                continue
            if deed == "no count":
                ctx.backward(mse(net, batch), count=None if does(deed, index) else 2)
            ctx.log(loss=plain_step(ctx, net, optimizer, batch))
            if does("stop", index):
                ctx.stop()
            if does("break after the step", index):
                break
        for index, batch in enumerate(ctx.val_batches(), 1):
            if does("break in validation", index):
                break
            if deed == "all_reduce in validation":
                dist.all_reduce(torch.ones(1))
            ctx.log(val_loss=mse(net, batch))
        ctx.log(steps=ctx.step)
        if does("break the epochs"):
            break
    return net


def breaks_under_a_bar(ctx):
    """Rank 0 keeps both loops in variables, as it would with tqdm, and rank 1 keeps the inner one."""
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.5)
    ctx.track(model=net, optimizer=optimizer)
    bars = []

    def shown(loop, ranks):
        bars.extend([loop] * (ctx.rank in ranks))
        return loop

    for epoch in shown(ctx.epochs(), [0]):
        for index, batch in enumerate(shown(ctx.train_batches(), [0, 1])):
            plain_step(ctx, net, optimizer, batch)
            if index == 1:
                break
        if epoch == 1:
            break
        for batch in ctx.val_batches():
            ctx.log(val_loss=mse(net, batch))
        ctx.log(steps=ctx.step)
    list(ctx.val_batches())
    return net


def penalised_step(ctx, net, optimizer, batch, first_step=0):
    """Penalises each row's gradient, and in every other step assigns the gradients itself."""
    losses = (net(batch["x"]).reshape(-1) - batch["y"]) ** 2
    weights = list(net.parameters())
    slopes = [torch.autograd.grad(each, weights[0], create_graph=True)[0] for each in losses]
    loss = (losses + 0.01 * torch.stack([each.square().sum() for each in slopes])).mean()
    if (first_step + ctx.step) % 2:
        loss.backward()
    else:
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.grad = gradient
    optimizer.step()
    optimizer.zero_grad()
    return loss


def validates_inside(ctx):
    """Validates before the first step and after the second and the third, and not at the epoch's end."""
    from torchmetrics import MeanSquaredError

    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.5)
    ctx.track(model=net, optimizer=optimizer)
    error = MeanSquaredError()

    def validate():
        for batch in ctx.val_batches():
            error.update(net(batch["x"]).reshape(-1), batch["y"])
            ctx.log(val_loss=mse(net, batch), val_error=error)
        ctx.log(val_step=ctx.step)

    for _ in ctx.epochs():
        validate()
        for batch in ctx.train_batches():
            if ctx.step < 3:
                plain_step(ctx, net, optimizer, batch)
            else:
                mse(net, batch).backward()
                optimizer.zero_grad()
            if ctx.step in (1, 2):
                validate()
    return net


def collects(ctx):
    """Makes one update of every three batches."""
    net = ctx.prepare(zero_linear())
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.5)
    ctx.track(model=net, optimizer=optimizer)
    for _ in ctx.epochs():
        batches = ctx.train_batches()
        while group := list(islice(batches, 3)):
            plain_step(
                ctx, net, optimizer, {name: torch.cat([each[name] for each in group]) for name in "xy"}
            )
    return net


def logging(ctx):
    """Logs in every way, with a network that passes its first feature on."""
    from torchmetrics import MeanAbsoluteError, MetricCollection, PearsonCorrCoef
    from torchmetrics.classification import BinaryAUROC

    net = ctx.prepare(nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.5)))
    ctx.track(model=net)
    area, both = BinaryAUROC(), MetricCollection({"mae": MeanAbsoluteError(), "r": PearsonCorrCoef()})
    for _ in ctx.epochs():
        assert ctx.metrics() == {}
        for batch in ctx.train_batches():
            assert net.training and torch.is_grad_enabled()
            both.update(batch["x"][:, 1], batch["y"])
            ctx.log(train=both, label=batch["y"].mean())
            if ctx.rank == ctx.size - 1:
                ctx.log(last_rank=ctx.rank)
        for batch in ctx.val_batches():
            assert not net.training and not torch.is_grad_enabled()
            area.update(batch["x"][:, 2].sigmoid(), batch["y"] > 1)
            ctx.log(val_auc=area, val_label=batch["y"].mean().item())
        if ctx.rank == 0:  # The other ranks do not ask.
            ctx.log(val_seen=ctx.metrics()["val_label"])
    assert ctx.metrics()["val_seen"] == ctx.metrics()["val_label"]
    return net


class Counter:
    def __init__(self):
        self.total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def stateful(ctx):
    """Has every kind of state, and changes it in every place where a restart runs a line again."""
    from torchmetrics import MaxMetric, MeanAbsoluteError, MeanMetric, MetricCollection, SumMetric

    net, counter, seen = Noisy(), Counter(), MeanMetric()
    both = MetricCollection({"sum": SumMetric(), "max": MaxMetric()})
    ctx.track(model=net)
    net = ctx.prepare(net)
    optimizer = torch.optim.Adam(net.layers[:3].parameters(), 0.05)
    head = torch.optim.SGD(net.layers[3].parameters(), 0.01)
    ctx.track(optimizer=optimizer, head=head, counter=counter, seen=seen, both=both)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    ctx.track(scheduler=scheduler)
    nn.init.constant_(net.layers[0].bias, 0.1)
    error = MeanAbsoluteError()
    for epoch in ctx.epochs():
        if epoch:
            scheduler.step()
        counter.total += torch.rand(()).item()
        ctx.log(rate=optimizer.param_groups[0]["lr"], total_steps=ctx.total_steps)
        for batch in ctx.train_batches():
            output = net(batch["x"])
            (loss := functional.mse_loss(output, batch["y"])).backward()
            head.step()
            head.zero_grad()
            if ctx.step % 4 == 3:  # Gradients wait for their update, also over the end of an epoch.
                optimizer.step()
                optimizer.zero_grad()
            counter.total += batch["y"].sum().item()
            seen.update(batch["y"])
            error.update(output.detach().round(), batch["y"].round())
            both.update(batch["y"])
            ctx.log(loss=loss, error=error, label=both)
        ctx.log(counter=counter.total, seen=seen.metric_state["weight"])
    return net
