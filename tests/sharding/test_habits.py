"""Layers and hand-written steps that people bring, each trained on shards and in one process."""

import dataclasses
import types
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from horovod_spark_ext.common.backend import WorkerError
from tests.sharding.networks import WIDTH

pytestmark = pytest.mark.release

# Each rank's rows. Their numbers differ, and so do the weights of the ranks' losses.
SHARES = (slice(0, 3), slice(3, 5), slice(5, 6))


@dataclasses.dataclass
class Output:
    values: torch.Tensor


class Wrapping(nn.Linear):
    def __init__(self, wrap, size=WIDTH):
        super().__init__(WIDTH, size)
        self.wrap = wrap

    def forward(self, hidden):
        return self.wrap(super().forward(hidden))


class SecondLoss(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, hidden):
        hidden = super().forward(hidden).tanh()
        self.loss = self.head(hidden).square().mean()
        return hidden


class Chain(nn.Module):
    def __init__(self, layer, call, wrap):
        super().__init__()
        self.first, self.last = nn.Linear(3, WIDTH), Wrapping(wrap, 1)
        self.layers, self.call = nn.ModuleList(layer() for _ in range(4)), call

    def forward(self, x):
        hidden = self.first(x)
        for layer in self.layers:
            hidden = self.call(layer, hidden)
        return self.last(hidden)


def dense():
    return nn.Linear(WIDTH, WIDTH)


def same(value):
    return value


@dataclasses.dataclass
class Habit:
    layer: object = dense
    call: object = lambda layer, hidden: layer(hidden)
    wrap: object = same
    unwrap: object = same
    penalize: object = lambda network, loss: loss
    before_step: object = lambda network: None


def returning(wrap, unwrap):
    return Habit(lambda: Wrapping(wrap), lambda layer, hidden: unwrap(layer(hidden)), wrap, unwrap)


def added_in_place(network, loss):
    for weight in network.parameters():
        loss += weight.norm() / 10 + weight.abs().mean()
    return loss


def assign(network):
    for weight in network.parameters():
        weight.data = weight.data * 0.9
    network.first.weight.data[200] = 0
    with torch.no_grad():
        network.first.weight[:2, 1] = torch.tensor([1.0, -1.0])


def initialise(network):
    nn.init.normal_(network.first.weight, std=0.1)
    nn.init.xavier_uniform_(network.last.weight)


def clip(network):
    norm = torch.stack([each.grad.norm() for each in network.parameters()]).norm()
    for each in network.parameters():
        each.grad.data.mul_(0.1 / norm)
    return float(f"{norm:.8f}"), norm.tolist(), network.first.weight.mean().item()


def clip_extremes(network):
    """The last layer has one row, so two of three ranks have an empty shard of it."""
    weight, norms = network.last.weight, []
    nn.utils.clip_grad_value_(network.parameters(), 0.2)
    for limit, foreach in ((0.1, True), (0.05, False)):
        norms.append(nn.utils.clip_grad_norm_(network.parameters(), limit, "inf", foreach=foreach))
    extremes = [weight.grad.abs().max(), weight.amin(), weight.norm(p=torch.inf), weight.amax(1)]
    return [each.item() for each in (*norms, *extremes)]


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True), 1)


def padded(layer, hidden):
    return layer(hidden, src_key_padding_mask=torch.tensor([[False, True]] * len(hidden)))


HABITS = {
    "encoder": Habit(encoder, padded),
    "attention": Habit(
        lambda: nn.MultiheadAttention(WIDTH, 2, batch_first=True), lambda layer, x: layer(x, x, x)[0]
    ),
    "lstm": Habit(lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True), lambda layer, x: layer(x)[0]),
    "weight_norm": Habit(lambda: parametrizations.weight_norm(dense())),
    "old_weight_norm": Habit(lambda: nn.utils.weight_norm(dense())),
    "spectral_norm": Habit(lambda: parametrizations.spectral_norm(dense())),
    "input_in_place": Habit(lambda: nn.Sequential(nn.ReLU(inplace=True), dense())),
    "dataclass": returning(Output, lambda output: output.values.mul_(0.5)),
    "distribution": returning(lambda x: torch.distributions.Normal(x, 1), lambda output: output.mean),
    "object": returning(lambda x: types.SimpleNamespace(all=[x]), lambda output: output.all[0]),
    "second_loss": Habit(SecondLoss, penalize=lambda net, loss: loss + sum(each.loss for each in net.layers)),
    "l2": Habit(penalize=lambda net, loss: sum(each.square().sum() for each in net.parameters()) / 10 + loss),
    "added_in_place": Habit(penalize=added_in_place),
    "assign": Habit(before_step=assign),
    "initialise": Habit(before_step=initialise),
    "clip": Habit(before_step=clip),
    "clip_extremes": Habit(before_step=clip_extremes),
    "largest": Habit(penalize=lambda net, loss: loss + net.last.weight.abs().max()),
}


def trained(habit, prepare=same, rows=slice(0, 6), ranks=1):
    torch.manual_seed(0)
    x, y = torch.randn(6, 2, 3), torch.randn(6, 2, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        network, read = prepare(Chain(habit.layer, habit.call, habit.wrap)), []
        optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum=0.5)
        for _ in range(2):
            loss = habit.penalize(network, F.mse_loss(habit.unwrap(network.train()(x[rows])), y[rows]))
            (loss * len(x[rows]) * ranks / len(x)).backward()
            read.append(habit.before_step(network))
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                scores = habit.unwrap(network.eval()(x))
    state = network.state_dict()
    whole = {key: each.full_tensor() if hasattr(each, "placements") else each for key, each in state.items()}
    return whole, (scores, read)


def test_each_habit_gives_what_it_does_in_one_process(sharded, paths, tmp_path):
    def train(ctx):
        for name, habit in HABITS.items():
            result = trained(habit, ctx.prepare, SHARES[ctx.rank], ctx.size)
            torch.save(result, tmp_path / f"{name}-{ctx.rank}")
        network = ctx.prepare(dense())
        network.weight.data[200].zero_()
        network(torch.ones(WIDTH))

    with pytest.raises(WorkerError, match=r"Assign to them, as in weight\[0\] = 0"):
        sharded(3, train_fn=train).fit_on_parquet(**paths)
    for name, habit in HABITS.items():
        weights, rest = torch.load(tmp_path / f"{name}-0")
        expected_weights, expected_rest = trained(habit)
        torch.testing.assert_close({name: weights}, {name: expected_weights}, atol=1e-6, rtol=0)
        torch.testing.assert_close({name: rest}, {name: expected_rest}, atol=1e-5, rtol=1e-5)
