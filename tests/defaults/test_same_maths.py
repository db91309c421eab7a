"""Any number of workers gives the weights and the validation loss of a plain PyTorch loop."""

import copy
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from horovod_spark_ext import Compression
from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.frameworks import Torch, numpy_sgd, regression_rows, squared_errors, write_rows
from tests.launch.jobs import InDriver
from tests.recovery.loaders import take_steps
from tests.torch_api.heads import Heads

CLASS_WEIGHTS = torch.tensor([1.0, 10.0, 0.0])
RATE = 0.01

# `function` is torch's functional form, which the expected values come from, with `keywords`.
Head = namedtuple("Head", "label width loss function keywords")
HEADS = [
    Head("mean", 2, nn.MSELoss(), functional.mse_loss, {}),
    Head("summed", 2, nn.HuberLoss("sum"), functional.huber_loss, {"reduction": "sum"}),
    Head(
        "ignored",
        3,
        nn.CrossEntropyLoss(label_smoothing=0.1),
        functional.cross_entropy,
        {"label_smoothing": 0.1},
    ),
    Head(
        "weighted", 3, nn.CrossEntropyLoss(CLASS_WEIGHTS), functional.cross_entropy, {"weight": CLASS_WEIGHTS}
    ),
    Head(
        "both",
        3,
        partial(functional.nll_loss, weight=CLASS_WEIGHTS, ignore_index=0),
        functional.nll_loss,
        {"weight": CLASS_WEIGHTS, "ignore_index": 0},
    ),
    Head("soft", 3, nn.CrossEntropyLoss(CLASS_WEIGHTS), functional.cross_entropy, {"weight": CLASS_WEIGHTS}),
    Head("shares", 3, nn.KLDivLoss(reduction="batchmean"), functional.kl_div, {"reduction": "batchmean"}),
    Head("unseen", 2, lambda output, label: (output - label) ** 2, functional.mse_loss, {}),
]


def draw_columns(rng, rows):
    x, _ = regression_rows(rows, seed=rng.integers(2**32))
    pairs = {name: rng.normal(size=(rows, 2)).astype(np.float32) for name in ("mean", "summed", "unseen")}
    classes = {name: rng.integers(3, size=rows) for name in ("ignored", "weighted", "both")}
    classes["ignored"][rng.random(rows) < 0.6] = -100  # Often a worker's whole batch.
    classes["ignored"][0] = classes["both"][0] = 1
    shares = {name: rng.dirichlet(np.ones(3), rows).astype(np.float32) for name in ("soft", "shares")}
    weight = rng.choice([0, 0.5, 1, 3], rows).astype(np.float32)
    weight[0] = 2
    return {"x": x, "weight": weight, **pairs, **classes, **shares}


def one_process_loss(network, columns, rows, factors, is_weighted):
    def in_double(values):
        return values.double() if torch.is_tensor(values) and values.is_floating_point() else values

    batch = {name: in_double(torch.from_numpy(values[rows])) for name, values in columns.items()}
    total = 0
    for head, output, factor in zip(HEADS, network(batch["x"]), factors, strict=True):
        keywords = {name: in_double(value) for name, value in head.keywords.items()}
        loss = head.function(output, batch[head.label], **keywords)
        if loss.isnan():  # No label counts, and the gradient is 0.
            total = total + 0 * output.sum()
            continue
        if is_weighted:
            # The loss keeps its own divisor, so weights of 1 change nothing.
            values = head.function(output, batch[head.label], **keywords | {"reduction": "none"})
            divisor = (values.sum() / loss).item()
            loss = values.reshape(len(rows), -1).sum(1) @ batch["weight"] / divisor
        total = total + factor * loss
    return total


def penalty(network):
    return 0.1 * network.body.weight.square().sum()


def own_step(model, optimizer, transform_outputs, loss_fn, inputs, labels, weights, passes, index):
    optimizer.zero_grad()
    outputs, labels = transform_outputs(model(*inputs), labels)
    loss = loss_fn(outputs, labels, weights) + penalty(model)
    loss.backward()
    optimizer.step()
    return outputs, loss


def rmse(output, label):
    return functional.mse_loss(output, label).sqrt()


def check_case(tmp_path, workers, seed):
    """The seed's lowest bits choose the kind of fit, so that a few seeds cover each choice."""
    rng = np.random.default_rng([seed, workers])
    is_endless, is_weighted, has_own_step = seed % 4 == 1, seed % 2 == 0, seed % 3 == 2
    passes = 1 if has_own_step else int(rng.integers(2, 5))
    batch_size = int(rng.integers(2, 5))
    # The last step is short, and with several workers uneven.
    rows = 4 * batch_size * workers + workers + 1
    train, val = draw_columns(rng, rows), draw_columns(rng, int(rng.integers(2, 20)))
    factors = rng.uniform(0.2, 1, len(HEADS)).tolist()
    network = Heads([head.width for head in HEADS], str(tmp_path))
    model = (
        Torch()
        .estimator(
            model=network,
            optimizer=torch.optim.SGD(network.parameters(), RATE, 0.5),
            loss=[head.loss for head in HEADS],
            loss_weights=factors,
            label_cols=[head.label for head in HEADS],
            metrics=[[rmse] + [lambda output, label: output.max()] * (len(HEADS) - 1)],
            sample_weight_col="weight" if is_weighted else None,
            train_minibatch_fn=own_step if has_own_step else None,
            batch_size=batch_size,
            train_steps_per_epoch=5,
            backward_passes_per_step=passes,
            loader_num_epochs=None if is_endless else 1,
            scale_lr=False,
            backend=InDriver() if workers == 1 else LocalBackend(workers),
        )
        .fit_on_parquet(
            train_path=write_rows(tmp_path / "train", **train), val_path=write_rows(tmp_path / "val", **val)
        )
    )

    steps = take_steps(tmp_path)
    assert len(steps) == 5
    assert is_endless or sorted(row for step in steps for row in step) == list(range(rows))
    expected = copy.deepcopy(network).double()
    expected.notes = None
    optimizer = torch.optim.SGD(expected.parameters(), RATE, 0.5)
    for start in range(0, len(steps), passes):
        group = steps[start : start + passes]
        optimizer.zero_grad()
        # An update is that of one large batch, except that its steps' sums are averaged.
        shares = np.divide(factors, [len(group) if head.label == "summed" else 1 for head in HEADS]).tolist()
        loss = one_process_loss(expected, train, np.concatenate(group), shares, is_weighted)
        (loss + has_own_step * penalty(expected)).backward()
        optimizer.step()
    found = Torch().weights(model.getModel())
    assert np.abs(found - Torch().weights(network)).max() > 0.01
    np.testing.assert_allclose(found, Torch().weights(expected), atol=1e-6, rtol=0)

    [epoch] = model.getEpochMetrics()
    with torch.no_grad():
        val_loss = one_process_loss(expected, val, np.arange(len(val["x"])), factors, is_weighted)
        outputs = expected(torch.from_numpy(val["x"]).double())
    assert epoch["val_loss"] == pytest.approx(val_loss.item(), rel=1e-6)
    assert epoch["val_mean_rmse"] == pytest.approx(
        np.sqrt(np.mean((outputs[0].numpy() - val["mean"]) ** 2)), abs=1e-6
    )
    assert epoch["val_group_0_both"] == pytest.approx(outputs[4].max().item(), abs=1e-6)


@pytest.mark.parametrize(
    ("workers", "seed"),
    [*((1, seed) for seed in range(6)), pytest.param(2, 0, marks=pytest.mark.engine), (2, 1), (3, 2), (3, 3)],
)
def test_workers_agree_with_one_process_over_losses_weights_short_steps_and_accumulation(
    tmp_path, workers, seed
):
    check_case(tmp_path, workers, seed)


@pytest.mark.release
@pytest.mark.parametrize(
    ("workers", "seed"),
    [*((workers, seed) for workers in (1, 2, 3) for seed in range(6, 18)), (8, 0), (8, 5)],
)
def test_workers_agree_with_one_process_in_many_more_cases(tmp_path, workers, seed):
    check_case(tmp_path, workers, seed)


@pytest.mark.parametrize("given", ["loss", pytest.param("loss_constructors", marks=pytest.mark.release)])
def test_a_summed_loss_takes_the_steps_of_one_process_at_the_users_rate(regression, given):
    summed = nn.MSELoss(reduction="sum")
    losses = {"loss": summed} if given == "loss" else {"loss": None, "loss_constructors": [lambda: summed]}
    estimator = Torch().estimator(lr=0.001, batch_size=12, epochs=2, backend=LocalBackend(2), **losses)
    model = estimator.fit_on_parquet(**regression.paths)
    expected = numpy_sgd([range(24)] * 2, regression.x, regression.y, lr=0.001 * 24)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-6)
    errors = squared_errors(expected, regression.val_x, regression.val_y)
    assert model.getEpochMetrics()[1]["val_loss"] == pytest.approx(errors.sum(), rel=1e-6)


def test_sample_weights_of_one_change_nothing_in_a_fit_with_class_weights(tmp_path):
    x, y = regression_rows(24)
    path = write_rows(tmp_path, x=x, y=(y > 1).astype(np.int64), weight=np.ones(24))
    network = nn.Linear(3, 2)
    estimator = Torch().estimator(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), 0.1),
        loss=nn.CrossEntropyLoss(torch.tensor([1.0, 10.0])),
    )
    plain, weighted = (
        estimator.fit_on_parquet({"sample_weight_col": column}, train_path=path, val_path=path)
        for column in (None, "weight")
    )
    np.testing.assert_allclose(Torch().weights(weighted.getModel()), Torch().weights(plain.getModel()), 1e-6)
    assert weighted.getEpochMetrics() == [pytest.approx(plain.getEpochMetrics()[0])]


def test_an_epoch_with_fewer_batches_than_passes_makes_an_update_from_their_mean(regression):
    model = Torch().estimator(batch_size=6, backward_passes_per_step=16).fit_on_parquet(**regression.paths)
    expected = numpy_sgd([range(24)], regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-6)


def test_batch_norm_survives_a_last_step_of_one_row_on_a_worker_and_a_frozen_one_stays_frozen(tmp_path):
    x, y = regression_rows(67)
    network = nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    estimator = Torch().estimator(
        model=network,
        optimizer=torch.optim.SGD(network.parameters(), 0.01),
        batch_size=8,
        loader_num_epochs=1,
        epochs=2,
        backend=LocalBackend(2),
    )
    path = write_rows(tmp_path, x=x, y=y)
    trained = estimator.fit_on_parquet(train_path=path, val_path=path).getModel()
    assert [trained[index].num_batches_tracked for index in (0, 2)] == [0, 5]
    assert (trained[0].running_mean.tolist(), trained[0].running_var.tolist()) == ([0] * 3, [1] * 3)


def test_a_module_that_is_in_eval_mode_as_a_whole_trains_all_its_layers(regression):
    network = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)).eval()
    estimator = Torch().estimator(model=network, optimizer=torch.optim.SGD(network.parameters(), 0.01))
    assert estimator.fit_on_parquet(**regression.paths).getModel()[0].num_batches_tracked == 6


@pytest.mark.engine
def test_compressed_gradients_neither_overflow_nor_vanish(tmp_path):
    x, y = regression_rows(24)
    x, y = x * np.float32(1e-15), y + np.float32(3e5)  # The bias's gradient is 6e5, and the others' 1e-10.
    estimator = Torch().estimator(
        batch_size=12,
        epochs=2,
        scale_lr=False,
        gradient_compression=Compression.fp16,
        backend=LocalBackend(2),
    )
    model = estimator.fit_on_parquet(train_path=write_rows(tmp_path, x=x, y=y))
    np.testing.assert_allclose(Torch().weights(model.getModel()), numpy_sgd([range(24)] * 2, x, y), rtol=1e-2)
