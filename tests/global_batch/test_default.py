"""The default has a global batch only where that does no harm, and an interrupted fit keeps its order."""

import sys

import numpy as np
import pytest

from horovod_spark_ext.common.backend import WorkerError
from tests.contract.frameworks import Torch, numpy_sgd, regression_rows, write_rows
from tests.global_batch import parts
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after, take_steps

pytestmark = [pytest.mark.release, pytest.mark.timeout(300)]

ROWS, RATE = 641, 0.002
DEFAULT = {"num_proc": None, "batch_size": 32, "lr": RATE}
REFILLED = "so each worker fills batches of its own"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    x, y = regression_rows(ROWS)
    return x, y, write_rows(tmp_path_factory.mktemp("table"), [[40] * 16, [1]], x=x, y=y)


def keeping(is_kept):
    return {"transformation_fn": lambda row: row if is_kept(round(row["x"][0] * 64)) else None}


@pytest.mark.parametrize(
    ("params", "rows"),
    [
        (keeping(lambda number: number % 10 == 0), 32),
        (keeping(lambda number: number % 10 == 0) | {"batch_size": 33}, 33),
        (keeping(lambda number: number >= 40) | {"shuffle": False}, 32),
        ({"batch_transformation_fn": lambda batch: {k: v.repeat(3, 0) for k, v in batch.items()}}, 32),
    ],
    ids=["heavy filter", "fewer workers", "unshuffled", "added rows"],
)
def test_steps_stay_full_where_a_transformation_changes_the_rows(spark, table, tmp_path, capfd, params, rows):
    x, y, path = table
    given = DEFAULT | params | {"data_loader_class": preempted_after(None, tmp_path), "verbose": 1}
    model = Torch().estimator(**given).fit_on_parquet(train_path=path)
    steps = take_steps(tmp_path)[: ROWS // rows]
    assert [len(step) for step in steps] == [rows] * (ROWS // rows)
    np.testing.assert_allclose(Torch().weights(model.getModel()), numpy_sgd(steps, x, y, RATE), 0, 1e-5)
    assert REFILLED in capfd.readouterr().out


def test_a_transformation_that_drops_few_rows_gives_the_model_of_one_process(spark, table):
    given = keeping(lambda number: number % 10) | {"lr": RATE}
    ways = DEFAULT, {"global_batch_size": 32, "batch_size": 32}
    models = [Torch().estimator(**given | way).fit_on_parquet(train_path=table[-1]) for way in ways]
    np.testing.assert_allclose(*(Torch().weights(each.getModel()) for each in models), 0, 1e-6)


def test_a_last_step_of_one_row_gives_no_loop_an_empty_batch(spark, table):
    def refusing(ctx):
        import torch

        network = ctx.prepare(torch.nn.Linear(3, 1))
        ctx.track(model=network)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                network(batch["x"].view(len(batch["x"]), -1)).mean().backward()
                ctx.log(rows=len(batch["x"]))
        return network

    given = DEFAULT | {"train_fn": refusing, "loader_num_epochs": 1, "epochs": 2}
    model = parts.OwnLoop().estimator(**given).fit_on_parquet(train_path=table[-1])
    assert model.getEpochMetrics()[1]["rows"] == 1


@pytest.mark.parametrize("has_count", [False, True])
def test_a_drop_that_the_driver_cannot_foresee_gives_no_loop_an_empty_batch(spark, table, has_count):
    x, y, path = table

    def loop(ctx):
        import torch

        network = torch.nn.Linear(3, 1)
        for each in network.parameters():
            torch.nn.init.zeros_(each)
        network = ctx.prepare(network)
        optimizer = torch.optim.SGD(network.parameters(), RATE)
        ctx.track(model=network, optimizer=optimizer)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                rows = len(batch["x"])
                loss = ((network(batch["x"].view(rows, -1))[:, 0] - batch["y"]) ** 2).mean()
                optimizer.zero_grad()
                ctx.backward(loss, rows) if has_count else loss.backward()
                optimizer.step()
        return network

    def is_kept(number):
        return "pyspark.ml" in sys.modules or number >= 48  # The driver keeps every row.

    given = DEFAULT | keeping(is_kept) | {"train_fn": loop, "shuffle": False, "train_steps_per_epoch": 4}
    network = parts.OwnLoop().estimator(**given).fit_on_parquet(train_path=path).getModel()
    expected, design = np.zeros(4), np.c_[x, np.ones(ROWS)]
    for rows in (slice(48, 64), slice(64, 96), slice(96, 128)):
        expected -= RATE * 2 * (design[rows] * (design[rows] @ expected - y[rows])[:, None]).mean(0)
    np.testing.assert_allclose([*network.weight[0].tolist(), network.bias.item()], expected, 0, 1e-6)


@pytest.mark.parametrize("begins_by_default", [True, False])
def test_an_interrupted_fit_loses_no_row_when_it_gains_or_loses_num_proc(
    spark, table, store, tmp_path, begins_by_default
):
    x, y, _ = table
    path = write_rows(tmp_path / "even", [[40] * 16], x=x[:640], y=y[:640])
    ways = [DEFAULT, {"backend": InDriver(), "batch_size": 16, "lr": RATE}][:: 1 if begins_by_default else -1]
    given = {"store": store, "run_id": "run", "checkpoint_every_n_steps": 2, "shuffle_buffer_size": 100}

    def fit(way, limit):
        loader = preempted_after(limit, tmp_path)
        Torch().estimator(data_loader_class=loader, **given | way).fit_on_parquet(train_path=path)

    with pytest.raises(WorkerError, match="preempted"):
        fit(ways[0], 7)
    seen = [row for step in take_steps(tmp_path)[:6] for row in step]
    if not begins_by_default:
        with pytest.raises(ValueError, match="global_batch_size would skip the rest of the pass"):
            fit({"global_batch_size": 16}, None)
    fit(ways[1], None)
    seen += [row for step in take_steps(tmp_path) for row in step]
    assert sorted(seen[:640]) == list(range(640))
