"""A sharded fit learns what one process learns, from the weights that one process would start with."""

import copy
import json
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from horovod_spark_ext.common.backend import WorkerError
from tests.chaos.faults import BY_NAME
from tests.chaos.play import Player
from tests.contract.frameworks import write_rows
from tests.launch.jobs import InDriver
from tests.sharding.networks import LOOPS, MAX_NORM, WIDTH, Net, one_process, rows, sgd, tensors_of

release = partial(pytest.param, marks=pytest.mark.release)


def assert_same(model, expected, tolerance=1e-6):
    np.testing.assert_allclose(tensors_of(model.getModel()), tensors_of(expected), atol=tolerance, rtol=0)


def val_loss_of(network):
    x, y = map(torch.from_numpy, rows(5))
    return F.mse_loss(network(x), y).item()


@pytest.mark.parametrize("workers", [2, release(1), release(3)])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_clipped_and_accumulated_fit_equals_one_process(sharded, paths, loop, workers):
    model = sharded(workers, epochs=3, **LOOPS[loop]).fit_on_parquet(**paths)
    expected = one_process(3)
    assert_same(model, expected)
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(val_loss_of(expected), rel=1e-6)
    network = model.getModel()
    assert type(network) is Net and network.tied.weight is network.mix.weight


@pytest.mark.release
def test_eight_workers_equal_one_process_although_some_have_no_part_of_a_weight(sharded, paths):
    estimator = sharded(8, epochs=2, batch_size=3, backward_passes_per_step=1, **LOOPS["builtin"])
    assert_same(estimator.fit_on_parquet(**paths), one_process(2))


def test_a_lone_worker_in_the_driver_has_nothing_to_shard(sharded, paths):
    model = sharded(1, backend=InDriver(), epochs=2, **LOOPS["builtin"]).fit_on_parquet(**paths)
    assert_same(model, one_process(2))


def test_a_fit_that_is_checkpointed_on_two_workers_finishes_on_three(tmp_path):
    """`make chaos` plays this under train_fn and on S3 too."""
    assert Player(tmp_path, seed=0).play(BY_NAME["sharded-resized"]) == ("WorkerLostError", 0)


def by_hand(ctx, fails):
    """Accumulates across the end of an epoch, and clips by a norm that it adds up itself."""
    network = ctx.prepare(Net())
    optimizer = sgd(network)
    ctx.track(network=network, optimizer=optimizer)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            if fails and ctx.step == 3:
                raise ConnectionError("preempted")
            (F.mse_loss(network(batch["x"]), batch["y"]) / 2).backward()
            if ctx.step % 2:
                gradients = [each.grad for each in network.parameters() if each.grad is not None]
                norm = sum(each.norm().item() * float(each.norm()) for each in gradients) ** 0.5
                for each in gradients:
                    each.mul_(min(1, MAX_NORM / (norm + 1e-6)))
                optimizer.step()
                optimizer.zero_grad()
    return network


@pytest.mark.release
def test_a_loop_that_accumulates_and_clips_by_hand_resumes_with_its_gradients(sharded, paths):
    run = {"run_id": "by-hand", "epochs": 4, "train_steps_per_epoch": 1, "backward_passes_per_step": 1}
    with pytest.raises(WorkerError, match="preempted"):
        sharded(train_fn=partial(by_hand, fails=True), **run).fit_on_parquet(**paths)
    model = sharded(train_fn=partial(by_hand, fails=False), **run).fit_on_parquet(**paths)
    assert_same(model, one_process(2))


def plain_backward(ctx, notes):
    network = ctx.prepare(Net())
    optimizer = sgd(network)
    ctx.track(network=network, optimizer=optimizer)
    steps = []
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            steps.append((batch["x"][:, 0] * 8).round().long().tolist())
            F.mse_loss(network(batch["x"]), batch["y"]).backward()
            nn.utils.clip_grad_norm_(network.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
    (notes / f"rank-{ctx.rank}").write_text(json.dumps(steps))
    return network


@pytest.mark.release
def test_by_default_every_slot_takes_a_share_of_a_batch_that_they_do_not_divide(
    sharded, spark, paths, tmp_path, capfd
):
    train = partial(plain_backward, notes=tmp_path)
    estimator = sharded(backend=None, batch_size=3, backward_passes_per_step=1, train_fn=train, verbose=1)
    model = estimator.fit_on_parquet(train_path=paths["train_path"])
    assert "2 workers with a batch of 3 rows (1 or 2 each)" in capfd.readouterr().out
    ranks = [json.loads((tmp_path / f"rank-{rank}").read_text()) for rank in range(2)]
    steps = [first + second for first, second in zip(*ranks, strict=True)]
    assert {len(step) for step in steps} == {3} and sorted(np.ravel(steps)) == list(range(24))
    assert_same(model, one_process(steps))


@pytest.mark.release
def test_uneven_shares_resume_inside_an_epoch_as_an_unbroken_fit_goes_on(sharded, spark, paths, tmp_path):
    def transformation(batch):
        return batch

    def dying(network):
        optimizer, steps = sgd(network), []

        def count(*_):
            steps.append(1)
            if len(steps) == 4 and (tmp_path / "fail").exists():
                raise ConnectionError("preempted")

        optimizer.register_step_post_hook(count)
        return optimizer

    for transform in (None, transformation):
        shared = LOOPS["builtin"] | {"optimizer_fn": dying, "batch_transformation_fn": transform}
        shared |= {"backend": None, "batch_size": 5, "backward_passes_per_step": 1, "epochs": 2}
        shared |= {"checkpoint_every_n_steps": 3}
        expected = sharded(**shared).fit_on_parquet(**paths).getModel()
        estimator = sharded(run_id=f"broken-{transform is None}", **shared)
        (tmp_path / "fail").touch()
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet(**paths)
        (tmp_path / "fail").unlink()
        assert_same(estimator.fit_on_parquet(**paths), expected, tolerance=0)


@pytest.mark.release
def test_a_built_model_and_an_optimizer_with_state_are_sharded_too(sharded, paths):
    network = one_process(0)
    optimizer = torch.optim.Adagrad(network.parameters(), 0.01, initial_accumulator_value=0.1)
    parts = {"model": network, "optimizer": optimizer, "loss": nn.MSELoss(), "max_grad_norm": MAX_NORM}
    model = sharded(epochs=2, scale_lr=False, **parts).fit_on_parquet(**paths)
    adagrad = partial(torch.optim.Adagrad, lr=0.01, initial_accumulator_value=0.1)
    assert_same(model, one_process(2, optimizer_fn=lambda network: adagrad(network.parameters())))


@pytest.mark.release
def test_evaluate_shards_the_network_and_counts_each_row_once(sharded, spark, paths):
    def sharded_loss(model):
        assert model.first.weight.to_local().shape == (WIDTH // 2, 3)
        return nn.MSELoss()

    parts = LOOPS["builtin"] | {"loss": None, "loss_constructors": [sharded_loss]}
    model = sharded(**parts).fit_on_parquet(**paths)
    scores = model.evaluate(spark.read.parquet(paths["val_path"]), batch_size=2)
    assert scores["loss"] == pytest.approx(val_loss_of(one_process(1)), rel=1e-6)


@pytest.mark.release
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("loop", LOOPS)
def test_mixed_precision_gives_the_weights_of_a_replicated_fit(sharded, paths, loop, precision):
    fits = [
        sharded(sharding=kind, epochs=2, mixed_precision=precision, **LOOPS[loop]).fit_on_parquet(**paths)
        for kind in ("full", None)
    ]
    assert_same(fits[0], fits[1].getModel())
    assert np.abs(tensors_of(fits[0].getModel()) - tensors_of(one_process(0))).max() > 1e-3


@pytest.mark.release
def test_the_best_epoch_of_a_sharded_fit_is_returned(sharded, paths):
    estimator = sharded(epochs=4, monitor="val_loss", patience=1, **LOOPS["builtin"])
    losses = [val_loss_of(one_process(updates)) for updates in (1, 2)]
    assert losses[0] < losses[1]
    assert_same(estimator.fit_on_parquet(**paths), one_process(1))


class Tables(nn.Module):
    """More id columns than the search for their types could try one by one, among counts."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(300, WIDTH) for _ in range(8))
        self.counts, self.head = (
            nn.Linear(4, WIDTH),
            nn.Sequential(nn.BatchNorm1d(WIDTH), nn.Linear(WIDTH, 1)),
        )

    def forward(self, *columns):
        looked_up = sum(
            table(ids) for table, ids in zip(self.tables, columns[::3] + columns[1::3], strict=True)
        )
        return self.head(looked_up + self.counts(torch.stack(columns[2::3], 1)))


@pytest.mark.release
def test_id_columns_and_batch_norm_work_as_in_a_replicated_fit(sharded, tmp_path):
    columns = {f"c{index}": (np.arange(24) * (index + 1)) % 7 for index in range(12)}
    path = write_rows(tmp_path / "ids", y=rows()[1], **columns)
    parts = LOOPS["builtin"] | {"model_fn": Tables, "feature_cols": list(columns)}
    fits = [
        sharded(sharding=kind, epochs=2, **parts).fit_on_parquet(train_path=path) for kind in ("full", None)
    ]
    assert_same(fits[0], fits[1].getModel())


class Recomputing(Net):
    """Calls its blocks under activation checkpointing, as transformers' models do."""

    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def run(self, block, *inputs):
        return checkpoint(block, *inputs, use_reentrant=self.is_reentrant).clone()


def with_own_unit(names=("blocks.2.dense",)):
    network = Net()
    for name in names if torch.distributed.is_initialized() else ():
        torch.distributed.fsdp.fully_shard(network.get_submodule(name))
    return network


@pytest.mark.release
@pytest.mark.parametrize(
    "build",
    [
        partial(Recomputing, False),
        partial(Recomputing, True),
        lambda: torch.compile(Net(), backend="aot_eager"),
        with_own_unit,
        partial(with_own_unit, ["blocks.2.dense", "blocks.2"]),
    ],
    ids=["checkpointed", "reentrant", "compiled", "own_unit", "own_nested_units"],
)
def test_torchs_own_wrappers_leave_the_result_as_it_is(sharded, paths, build):
    model = sharded(epochs=2, **LOOPS["builtin"] | {"model_fn": build}).fit_on_parquet(**paths)
    assert_same(model, one_process(2, build))


def two_networks(prepare, batches):
    """A critic, a running average, calls of single layers, a penalty and a hook: what loops do by hand."""
    network, critic = Net(), nn.Sequential(nn.Linear(1, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    network.first.weight.register_hook(lambda gradient: gradient * torch.tensor([1.0, 0.0, 1.0]))
    average, network, critic = map(prepare, (copy.deepcopy(network), network, critic))
    optimizers = [torch.optim.SGD(each.parameters(), 0.01, weight_decay=0.1) for each in (network, critic)]
    for x, y in batches(nn.ModuleList([network, critic, average]), optimizers):
        critic.requires_grad_(True)
        (critic(network(x).detach()[:, None]) - critic(y[:, None])).mean().backward()
        with torch.no_grad():
            critic(y[:, None])  # The weights that this call gathers are out of date after the step.
        optimizers[1].step()
        critic.requires_grad_(False)
        penalty = network.blocks[0].unused.weight.square().sum()
        penalty = penalty.full_tensor() if hasattr(penalty, "full_tensor") else penalty
        inner = network.blocks[2](network.first(x)[:, None], x[:, 0] == 0)
        (penalty + inner.square().mean() - critic(network(x)[:, None]).mean()).backward()
        optimizers[0].step()
        for each in optimizers:
            each.zero_grad()
        with torch.no_grad():
            for mean, weight in zip(average.parameters(), network.parameters(), strict=True):
                mean.lerp_(weight, 0.5)
    return average


@pytest.mark.release
def test_a_loop_with_several_networks_equals_one_process(sharded, paths):
    def train(ctx):
        def batches(all_networks, optimizers):
            ctx.track(networks=all_networks, first=optimizers[0], second=optimizers[1])
            for _ in ctx.epochs():
                yield from ((batch["x"], batch["y"]) for batch in ctx.train_batches())

        return two_networks(ctx.prepare, batches)

    estimator = sharded(train_fn=train, epochs=3, batch_size=12, backward_passes_per_step=1)
    model = estimator.fit_on_parquet(train_path=paths["train_path"])
    torch.manual_seed(0)
    assert_same(
        model, two_networks(lambda each: each, lambda *_: [map(torch.from_numpy, rows()) for _ in "123"])
    )


class Experts(nn.Module):
    def __init__(self, keep_together):
        super().__init__()
        self.first, self.keep_together = nn.Linear(3, WIDTH), keep_together
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        hidden, is_first = self.first(x), x[:, 0] == 0
        output = torch.zeros_like(hidden)
        for expert, chosen in zip(self.experts, (is_first, ~is_first), strict=False):
            if chosen.any():
                output[chosen] = expert(hidden[chosen])
        return output.mean(1)


def test_ranks_that_call_different_layers_get_an_error_that_names_both(sharded, paths):
    estimator = sharded(**LOOPS["builtin"] | {"model_fn": partial(Experts, False)})
    with pytest.raises(WorkerError, match="keep_together = True") as failure:
        estimator.fit_on_parquet(**paths)
    assert set(re.findall(r"calls '(.*?)'", str(failure.value))) == {"experts.0", "experts.1"}


@pytest.mark.release
def test_a_layer_that_is_kept_together_may_choose_among_its_parts(sharded, paths):
    build = partial(Experts, True)
    model = sharded(epochs=2, **LOOPS["builtin"] | {"model_fn": build}).fit_on_parquet(**paths)
    assert_same(model, one_process(2, build))


@pytest.mark.release
@pytest.mark.parametrize("skipped", ["call", "backward"])
def test_a_rank_that_skips_its_part_of_a_step_is_named_and_nobody_waits(sharded, paths, skipped):
    def train(ctx):
        network = ctx.prepare(Net())
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                if ctx.rank == 0 or skipped != "call":
                    loss = network(batch["x"]).sum()
                if ctx.rank == 0:
                    loss.backward()

    estimator = sharded(train_fn=train, backward_passes_per_step=1)
    with pytest.raises(WorkerError, match="Rank 1 asked for the next batch"):
        estimator.fit_on_parquet(**paths)
