"""A fit with sharded tables gives the weights of torch's own sparse layers in one process."""

import re
from functools import partial

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.lightning import LightningEstimator
from horovod_spark_ext.torch import ShardedEmbedding, TorchEstimator, load_checkpoint
from tests.contract.frameworks import write_rows
from tests.embeddings import lightning_modules, networks
from tests.embeddings.networks import Recommender, assert_same, batch_of, by_hand, columns, never_skipping
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after, take_steps

pytestmark = pytest.mark.skipif(torch.__version__ < "2.5", reason="tables are sharded from torch 2.5 on")
release = pytest.mark.release
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13")
LOOPS = ("built_in", "train_fn", "lightning")
MAX_NORM = 0.3
VALIDATION = columns(5, seed=1)  # Some ranks get a short batch, and others none.


@pytest.fixture
def fit(store, tmp_path):
    paths = {
        "train_path": write_rows(tmp_path / "train", **columns()),
        "val_path": write_rows(tmp_path / "val", **VALIDATION),
    }

    def run(kind, workers, stop_after=99, **params):
        defaults = {"feature_cols": networks.FEATURES, "label_cols": ["y"], "random_seed": 0, "verbose": 0}
        defaults |= {"store": store, "backend": InDriver() if workers == 1 else LocalBackend(workers)}
        if "global_batch_size" not in params:
            defaults |= {"batch_size": 2, "train_steps_per_epoch": 4, "scale_lr": False}
        if "global_batch_size" not in params and "feature_cols" not in params:
            defaults |= {"data_loader_class": preempted_after(stop_after, tmp_path)}
        defaults |= {"logger": False} if kind is LightningEstimator else {}
        return kind(**defaults | {"epochs": 2} | params).fit_on_parquet(**paths)

    return run


def way(loop, name, *, passes=1, max_norm=None, build=Recommender):
    """Return the estimator's class and its parameters."""
    if loop == "train_fn":
        function = partial(networks.own_loop, name, passes=passes, max_norm=max_norm, build=build)
        return {"kind": TorchEstimator, "train_fn": function}
    params = {"kind": LightningEstimator, "backward_passes_per_step": passes}
    plain = {"model_fn": build, "optimizer_fn": partial(networks.optimizer_of, name), "loss": nn.MSELoss()}
    if loop == "built_in":
        return params | plain | {"kind": TorchEstimator, "max_grad_norm": max_norm}
    module = {"model_fn": partial(lightning_modules.Automatic, name, build is Recommender)}
    return (
        params
        | (plain if loop == "plain_lightning" else module)
        | {"trainer_args": {"gradient_clip_val": max_norm}}
    )


def assert_as_by_hand(model, expected, tolerance=1e-6):
    assert_same(model.getModel(), expected, tolerance)
    loss = expected.loss(batch_of(VALIDATION)).item()
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(loss, abs=10 * tolerance)


@pytest.mark.parametrize("name", networks.OPTIMIZERS)
def test_one_worker_equals_torch(name, fit, tmp_path):
    model = fit(workers=1, **way("built_in", name))
    assert_as_by_hand(model, by_hand(name, take_steps(tmp_path)))


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        pytest.param(loop, name, marks=() if (loop, name) == ("built_in", "adam") else release)
        for loop in LOOPS
        for name in networks.OPTIMIZERS
    ],
)
def test_a_fit_that_is_checkpointed_on_two_workers_and_finished_on_three_equals_torch(
    loop, name, fit, store, tmp_path
):
    # The train_fn is stopped between the two batches of an update.
    stop, every = (5, 1) if loop == "train_fn" else (6, 2)
    params = way(loop, name, passes=2, max_norm=MAX_NORM) | {
        "run_id": "run",
        "checkpoint_every_n_steps": every,
    }
    with pytest.raises(WorkerError, match="preempted"):
        fit(workers=2, stop_after=stop, **params)
    steps = take_steps(tmp_path)
    model = fit(workers=3, **params)
    steps += take_steps(tmp_path)
    assert list(map(len, steps)) == [4] * stop + [6] * (8 - stop)
    assert_as_by_hand(model, expected := by_hand(name, steps, passes=2, max_norm=MAX_NORM))
    saved = load_checkpoint(store, "run")[
        {"built_in": "model", "train_fn": "network"}.get(loop, "state_dict")
    ]
    torch.testing.assert_close(saved, expected.state_dict(), atol=1e-6, rtol=0)


@release
def test_a_run_goes_from_one_worker_to_eight_and_back_with_a_schedule(fit, tmp_path):
    params, steps = way("built_in", "adam") | {"run_id": "run", "epochs": 1}, []
    params["scheduler_fn"] = lambda optimizer, total_steps: torch.optim.lr_scheduler.ExponentialLR(
        optimizer, 0.9
    )
    for workers, stop in ((1, 1), (8, 2)):
        with pytest.raises((WorkerError, ConnectionError), match="preempted"):
            fit(workers=workers, stop_after=stop, checkpoint_every_n_steps=1, **params)
        steps += take_steps(tmp_path)
    model = fit(workers=1, **params)
    assert_as_by_hand(model, by_hand("adam", steps + take_steps(tmp_path), gamma=0.9))


@release
@needs_fsdp
@pytest.mark.parametrize("loop", [*LOOPS, "plain_lightning"])
def test_tables_train_beside_a_network_that_fsdp_shards(loop, fit, tmp_path):
    model = fit(workers=2, sharding="full", **way(loop, "adam", max_norm=MAX_NORM, build=never_skipping))
    assert_as_by_hand(model, by_hand("adam", take_steps(tmp_path), max_norm=MAX_NORM, build=never_skipping))


@release
@pytest.mark.parametrize("kind", [TorchEstimator, LightningEstimator])
def test_a_network_and_an_optimizer_from_the_driver_are_sharded_too(kind, fit, tmp_path):
    network = Recommender()
    optimizer = networks.optimizer_of("adagrad", network)
    model = fit(kind, 3, model=network, optimizer=optimizer, loss=nn.MSELoss())
    assert_as_by_hand(model, by_hand("adagrad", take_steps(tmp_path)))


@release
@pytest.mark.parametrize("is_bare", [False, True])
def test_manual_optimization_with_sparse_adam_beside_adam(is_bare, fit, tmp_path):
    model = fit(LightningEstimator, 2, model_fn=partial(lightning_modules.Manual, is_bare))
    build = never_skipping if is_bare else Recommender
    assert_as_by_hand(model, by_hand("adam", take_steps(tmp_path), build=build))


@release
@pytest.mark.engine
def test_the_default_engine_trains_tables(fit, tmp_path):
    assert_as_by_hand(fit(workers=2, **way("built_in", "sgd")), by_hand("sgd", take_steps(tmp_path)))


@release
@pytest.mark.parametrize("loop", ["built_in", "plain_lightning"])
def test_an_overflow_in_one_row_of_one_rank_skips_the_step_on_all(loop, fit, tmp_path):
    params = way(loop, "sgd") | {"model_fn": networks.Overflowing, "mixed_precision": "float16"}
    params["loss"] = lambda output, label: nn.functional.mse_loss(output, label) / 64
    params["optimizer_fn"] = lambda network: torch.optim.SGD(network.parameters(), 64 * 0.05)
    model = fit(workers=3, **params)
    assert_same(model.getModel(), by_hand("sgd", take_steps(tmp_path)[1:]), 2e-3)


@release
@pytest.mark.parametrize("loop", [*LOOPS, "plain_lightning"])
@pytest.mark.parametrize(("workers", "rows", "piece"), [(3, 16, 4), (3, 2, None)], ids=["uneven", "empty"])
def test_shares_of_a_global_batch_give_the_weights_of_one_worker(loop, workers, rows, piece, fit):
    params = way(loop, "adam", passes=2, max_norm=MAX_NORM) | {"global_batch_size": rows}
    params |= {"train_steps_per_epoch": 4}
    alone = fit(workers=1, **params)
    shared = fit(workers=workers, **params | ({"batch_size": piece} if piece and loop != "train_fn" else {}))
    assert not torch.allclose(alone.getModel().items.weight, Recommender().items.weight, atol=1e-3)
    assert_as_by_hand(shared, alone.getModel())


@release
def test_a_trained_model_trains_on(fit, tmp_path):
    first = fit(workers=2, **way("built_in", "sgd"))
    steps, network = take_steps(tmp_path), first.getModel()
    optimizer = networks.optimizer_of("sgd", network)
    second = fit(TorchEstimator, 3, model=network, optimizer=optimizer, loss=nn.MSELoss())
    assert_as_by_hand(second, by_hand("sgd", steps + take_steps(tmp_path)))


@release
def test_the_best_epoch_is_restored_from_a_model_checkpoint_and_by_patience(fit, store):
    params = {"model_fn": lightning_modules.Wide, "feature_cols": ["user"], "train_steps_per_epoch": 1}
    params |= {"batch_size": 16, "epochs": 3}
    saver = pl.callbacks.ModelCheckpoint(monitor="val_loss")
    after_one = torch.tensor(np.arange(40) + np.bincount(columns()["user"], minlength=40) / 48)
    for chooser in ({"callbacks": [saver]}, {"patience": 1}):
        weight = fit(LightningEstimator, 3, **params | chooser).getModel().table.weight
        torch.testing.assert_close(weight.detach(), after_one.float()[:, None].expand(40, 1 << 16))


class Initialised(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.plain, self.small = ShardedEmbedding(40_000, 4, padding_idx=-1), ShardedEmbedding(100, 4)
        self.uniform, self.read = ShardedEmbedding(100, 4), ShardedEmbedding.from_file(path)
        nn.init.normal_(self.small.weight, std=0.01)
        self.small.weight.data[50].zero_()
        with torch.no_grad():
            self.small.weight[30:40] = 1
        nn.init.xavier_uniform_(self.uniform.weight)
        self.head = nn.Linear(4, 1)
        self.double().float()

    def forward(self, user):
        return self.head(self.plain(user) + self.small(user) + self.uniform(user) + self.read(user))[:, 0]


@release
def test_first_values_are_the_same_on_any_workers(fit, tmp_path):
    np.save(path := tmp_path / "vectors.npy", vectors := np.arange(200, dtype=np.float32).reshape(50, 4))
    params = {"model_fn": partial(Initialised, path), "feature_cols": ["user"], "loss": nn.MSELoss()}
    params["optimizer_fn"] = lambda network: torch.optim.SGD(network.parameters(), 0)
    alone, *others = (fit(TorchEstimator, workers, **params).getModel() for workers in (1, 3, 8))
    for other in others:
        assert_same(other, alone, 0)
    plain, small = alone.plain.weight.detach(), alone.small.weight.detach()
    assert (
        len(plain.unique(dim=0)) == 40_000
        and not plain[-1].any()
        and plain.std() == pytest.approx(1, abs=0.01)
    )
    assert (
        small[60:].std() == pytest.approx(0.01, rel=0.2) and not small[50].any() and (small[30:40] == 1).all()
    )
    assert alone.uniform.weight.abs().max().item() == pytest.approx((6 / 104) ** 0.5, rel=0.05)
    assert np.array_equal(alone.read.weight, vectors) and not alone.read.weight.requires_grad


def only_a_table():
    return nn.Sequential(ShardedEmbedding(networks.USERS, 1), nn.Flatten(0))


@release
def test_a_network_of_one_table_learns_with_the_default_optimizer(fit):
    params = {"model_fn": only_a_table, "feature_cols": ["user"], "loss": nn.MSELoss(), "learning_rate": 0.1}
    params |= {"train_steps_per_epoch": 1, "epochs": 4}
    alone, shared = (fit(TorchEstimator, count, batch_size=48 // count, **params) for count in (1, 3))
    assert_same(shared.getModel(), alone.getModel(), 1e-5)
    assert shared.getEpochMetrics()[-1]["loss"] < 0.8 * shared.getEpochMetrics()[0]["loss"]


class Penalised(Recommender):
    def forward(self, x, user, item, history):
        return super().forward(x, user, item, history) + self.users.weight.square().sum()


class Scoring(Recommender):
    def forward(self, x, user, item, history):
        return (self.users(user) @ self.items.weight.T)[:, 0]


def tied():
    network = Recommender()
    network.scores = nn.Linear(networks.WIDTH, networks.ITEMS)
    network.scores.weight = network.items.weight
    return network


def too_short():
    network = Recommender()
    network.users = ShardedEmbedding(networks.USERS - 3, networks.WIDTH)
    return network


def trained_with(kind, **settings):
    return {"optimizer_fn": lambda network: kind(network.parameters(), 0.1, **settings)}


@pytest.mark.parametrize(
    ("workers", "params", "message"),
    [
        (1, trained_with(torch.optim.AdamW), "AdamW has weight_decay=0.01 for the table 'users'"),
        (1, trained_with(torch.optim.SGD, momentum=0.9), "SGD has momentum=0.9 for the table 'users'"),
        (1, trained_with(torch.optim.RMSprop), "RMSprop cannot update only some rows of the table 'users'"),
        (1, {"model_fn": tied}, "'scores' shares the weight of the table 'seen'"),
        (1, {"model_fn": Penalised}, "cannot be used directly"),
        pytest.param(2, {"model_fn": Penalised}, "cannot be used directly", marks=release),
        pytest.param(2, {"model_fn": Scoring}, "cannot be used directly", marks=release),
        pytest.param(
            3,
            {"model_fn": too_short},
            "The table 'users', a ShardedEmbedding(34, 4), got the id 3",
            marks=release,
        ),
    ],
)
def test_what_cannot_be_right_is_refused(workers, params, message, fit):
    with pytest.raises((WorkerError, ValueError, RuntimeError), match=re.escape(message)):
        fit(workers=workers, **way("built_in", "sgd") | params)


def sampling_alone(ctx):
    network = ctx.prepare(Recommender())
    for _ in ctx.epochs():
        if ctx.rank == 1:
            network.users(torch.tensor([0]))
    return network


@release
def test_a_rank_that_calls_a_table_alone_is_named(fit):
    with pytest.raises(WorkerError, match=r"(?i)rank 1 called a sharded network"):
        fit(TorchEstimator, 2, train_fn=sampling_alone)


def assign_ones(weight):
    weight.data = torch.ones(weight.shape)


@release
@pytest.mark.parametrize(("initialise", "name"), [(nn.init.normal_, "normal_"), (assign_ones, "to data")])
def test_a_table_cannot_be_initialised_once_it_is_sharded(initialise, name, fit):
    with pytest.raises(WorkerError, match=f"{name} cannot be used on the weight of a table"):
        fit(TorchEstimator, 2, train_fn=lambda ctx: initialise(ctx.prepare(Recommender()).users.weight))


def assigned():
    network = Recommender()
    network.users.weight.data = torch.arange(148.0).view(37, 4) / 256
    network.users.weight.data = network.users.weight.data * 2
    network.users.weight.data += 1
    return network


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=release)])
def test_a_table_starts_from_what_is_assigned_to_its_data(workers, fit):
    params = {"model_fn": assigned, "optimizer_fn": lambda network: torch.optim.SGD(network.parameters(), 0)}
    network = fit(TorchEstimator, workers, loss=nn.MSELoss(), **params).getModel()
    assert torch.equal(network.users.weight, torch.arange(148.0).view(37, 4) / 128 + 1)


@release
@pytest.mark.parametrize("loop", ["train_fn", "lightning"])
def test_an_optimizer_of_weights_from_before_the_sharding_trains_and_resumes(loop, fit, tmp_path):
    params = way(loop, "adagrad") | {"run_id": "run", "epochs": 1}
    if loop == "train_fn":
        params["train_fn"] = partial(params["train_fn"], is_early=True)
    else:
        params["model_fn"] = lightning_modules.Listing
    fit(workers=2, **params)
    steps, model = take_steps(tmp_path), fit(workers=1, **params)
    assert_as_by_hand(model, by_hand("adagrad", steps + take_steps(tmp_path)))


def wide(kind, dtype):
    """A step updates its rows in several parts."""
    first = torch.randn(networks.USERS, 1 << 15, generator=torch.Generator().manual_seed(0), dtype=dtype)
    table = kind.from_pretrained(first, freeze=False, sparse=True)
    return nn.Sequential(table, nn.Unflatten(1, (1, -1)), nn.AdaptiveAvgPool1d(1), nn.Flatten(0))


@release
@pytest.mark.parametrize(("name", "dtype"), [("adagrad", torch.float32), ("adam", torch.float64)])
def test_a_step_of_many_values_equals_torch(name, dtype, fit):
    def loss(output, label):
        return (output - label).square().mean() * 2**15

    params = {"model_fn": partial(wide, ShardedEmbedding, dtype), "feature_cols": ["user"], "loss": loss}
    params |= {"optimizer_fn": partial(networks.optimizer_of, name), "global_batch_size": networks.ROWS}
    expected, batch = wide(nn.Embedding, dtype), batch_of(columns())
    _, kind, settings = networks.OPTIMIZERS[name]
    optimizer = kind(expected.parameters(), **settings)
    for _ in range(2):
        optimizer.zero_grad()
        loss(expected(batch["user"]), batch["y"]).backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
    assert_same(fit(TorchEstimator, 2, **params).getModel(), expected)
