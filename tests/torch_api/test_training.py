"""The plain PyTorch estimator against a training loop written by hand."""

import copy

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.datamodule import DataModule
from horovod_spark_ext.torch import TorchEstimator
from horovod_spark_ext.torch.datamodule import MapIterable
from tests.contract import loaders
from tests.contract.frameworks import Torch, numpy_sgd, regression_rows, write_rows
from tests.torch_api.networks import TwoHeads

IN_ORDER = np.arange(24).reshape(6, 4).tolist()


def assert_same(network, expected):
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


def two_groups(network, scale=1):
    rest = [each for name, each in network.named_parameters() if not name.startswith("table")]
    groups = [
        {"params": network.table.parameters(), "lr": 0.1 * scale},
        {"params": rest, "weight_decay": 0.1},
    ]
    return torch.optim.SGD(groups, lr=0.01 * scale)


def test_two_workers_equal_one_process_with_sparse_gradients_weights_groups_and_accumulation(store, tmp_path):
    class AreaFromLogits(torchmetrics.classification.MulticlassAUROC):
        """torchmetrics takes a batch of logits for probabilities if they all happen to lie in [0, 1]."""

        def update(self, logits, labels):
            super().update(logits.softmax(1), labels)

    torch.manual_seed(0)
    x, amount = regression_rows(24)
    columns = {"item": np.arange(24) % 7, "count": np.arange(24) % 3, "x": x, "amount": amount}
    columns |= {"kind": np.arange(24) % 3 * 1.0, "weight": 1 + x[:, 0]}
    data = {name: torch.from_numpy(values) for name, values in columns.items()}
    network = TwoHeads(sparse=True)
    loader, take = loaders.recording(tmp_path)
    model = TorchEstimator(
        model=network,
        optimizer=two_groups(network),
        loss=[functional.mse_loss, nn.CrossEntropyLoss()],
        loss_weights=[0.25, 2.0],
        metrics=[
            [lambda out, y: (out - y).abs().mean(), AreaFromLogits(num_classes=3)],
            lambda out, y: out.mean(),
        ],
        sample_weight_col="weight",
        feature_cols=["item", "count", "x"],
        label_cols=["amount", "kind"],
        backward_passes_per_step=2,
        batch_size=3,
        val_batch_size=2,
        epochs=2,
        data_loader_class=loader,
        backend=LocalBackend(2),
        store=store,
    ).fit_on_parquet(
        train_path=write_rows(tmp_path / "train", **columns),
        val_path=write_rows(tmp_path / "val", **{name: values[:9] for name, values in columns.items()}),
    )

    expected = copy.deepcopy(network)
    optimizer = two_groups(expected, scale=2)

    def run(rows):
        value, logits = expected(data["item"][rows], data["count"][rows, None].float(), data["x"][rows])
        squares = (value[:, 0] - data["amount"][rows]) ** 2
        entropies = functional.cross_entropy(logits, data["kind"][rows].long(), reduction="none")
        return value[:, 0], logits, ((0.25 * squares + 2 * entropies) * data["weight"][rows]).mean()

    for rows in np.c_[take("train", 0)[:8], take("train", 1)[:8]].reshape(4, 12):
        optimizer.zero_grad()
        run(rows)[2].backward()
        optimizer.step()
    assert_same(model.getModel(), expected)
    assert not model.getModel().training

    from sklearn.metrics import roc_auc_score

    value, logits, loss = (each.detach() for each in run(np.arange(9)))
    assert [sorted(epoch) for epoch in model.getHistory()] == [["epoch", "train", "validation"]] * 2
    validation = model.getHistory()[1]["validation"]
    assert validation["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert validation["all_metrics"] == [
        {
            "group_0_amount": pytest.approx(float((value - data["amount"][:9]).abs().mean()), rel=1e-5),
            "group_0_kind": pytest.approx(
                roc_auc_score(columns["kind"][:9], logits.softmax(1), multi_class="ovr")
            ),
        },
        {
            "group_1_amount": pytest.approx(float(value.mean()), abs=1e-5),
            "group_1_kind": pytest.approx(float(logits.mean()), abs=1e-5),
        },
    ]
    trained = model.getOptimizer()
    assert [group["lr"] for group in trained.param_groups] == [0.1, 0.01]
    assert trained.param_groups[0]["params"][0] is model.getModel().table.weight


def test_a_custom_step_that_clips_gets_averaged_gradients_and_no_extra_update(regression, tmp_path):
    class SumOfLabels(torchmetrics.Metric):
        def __init__(self):
            super().__init__()
            self.add_state("labels", [], "cat")

        def update(self, output, label):
            self.labels.append(label.double())

        def compute(self):
            return torchmetrics.utilities.dim_zero_cat(self.labels).sum()

    def clipped(
        model, optimizer, transform_outputs, loss_fn, inputs, labels, sample_weights, passes, batch_idx
    ):
        optimizer.zero_grad()
        outputs, labels = transform_outputs(model(*inputs), labels)
        loss = loss_fn(outputs, labels, sample_weights)
        loss.backward()
        if batch_idx % 2:
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return outputs, loss

    loader, take = loaders.recording(tmp_path)
    estimator = Torch().estimator(
        train_minibatch_fn=clipped, backend=LocalBackend(2), data_loader_class=loader, momentum=0.0
    )
    # With one validation row, rank 1 has only a stand-in for a metric that keeps its rows in a list.
    one_row = write_rows(tmp_path / "val", x=regression.x[:1], y=regression.y[:1])
    estimator.setMetrics([SumOfLabels()])
    model = estimator.fit_on_parquet(train_path=regression.paths["train_path"], val_path=one_row)
    assert model.getEpochMetrics()[0]["val_sum_of_labels"] == pytest.approx(regression.y[0])
    design, expected = np.c_[regression.x, np.ones(24)], np.zeros(4)
    for index, rows in enumerate(np.c_[take("train", 0)[:3], take("train", 1)[:3]]):
        gradient = design[rows].T @ (design[rows] @ expected - regression.y[rows]) / 4
        expected -= 0.04 * gradient * (min(1, 0.5 / np.linalg.norm(gradient)) if index % 2 else 1)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)


def test_a_custom_step_that_leaves_each_update_to_the_next_batch_gets_its_last_one(regression):
    def late(model, optimizer, transform_outputs, loss_fn, inputs, labels, sample_weights, passes, batch_idx):
        if batch_idx:
            optimizer.step()
        optimizer.zero_grad()
        outputs, labels = transform_outputs(model(*inputs), labels)
        loss = loss_fn(outputs, labels, sample_weights)
        loss.backward()
        return outputs, loss

    model = (
        Torch().estimator(train_minibatch_fn=late, shuffle=False, epochs=2).fit_on_parquet(**regression.paths)
    )
    expected = numpy_sgd(IN_ORDER * 2, regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-5)
    assert all(state["momentum_buffer"].any() for state in model.getOptimizer().state.values())


def test_loss_constructors_get_the_workers_model(regression):
    def half_squares(model, **others):
        assert not next(model.parameters()).any() and others["label_columns"] == ["y"]
        return lambda output, label: functional.mse_loss(output, label) / 2

    estimator = Torch().estimator(loss=None, loss_constructors=[half_squares], shuffle=False)
    expected = numpy_sgd(IN_ORDER, regression.x, regression.y, lr=0.01)
    np.testing.assert_allclose(
        Torch().weights(estimator.fit_on_parquet(**regression.paths).getModel()), expected, atol=1e-6
    )
    with pytest.raises(ValueError, match="loss or loss_constructors"):
        Torch().estimator(loss_constructors=[half_squares])


def test_a_torchscript_module_trains(regression):
    network = torch.jit.script(Torch().parts(3, 0.1, 0, True, 0.0)["model"])
    estimator = Torch().estimator(
        model=network, optimizer=torch.optim.SGD(network.parameters(), 0.02, 0.5), shuffle=False
    )
    trained = estimator.fit_on_parquet(**regression.paths).getModel()
    assert isinstance(trained, torch.jit.ScriptModule)
    np.testing.assert_allclose(
        Torch().weights(trained), numpy_sgd(IN_ORDER, regression.x, regression.y), atol=1e-6
    )


def test_a_data_module_of_the_users_own_may_give_features_and_labels(regression):
    x, y = (torch.from_numpy(each) for each in (regression.x, regression.y))

    class InMemory(DataModule):
        def train_data(self):
            return MapIterable(IN_ORDER[:2], map_fn=lambda rows: ({"x": x[rows]}, y[rows]))

        def val_data(self):
            return MapIterable([{"x": x, "y": y}], epochs=self.num_train_epochs * self.steps_per_epoch_val)

    model = Torch().estimator(data_module=InMemory).fit_on_parquet(**regression.paths)
    expected = numpy_sgd(IN_ORDER[:2] * 3, regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(model.getModel()), expected, atol=1e-6)
    with pytest.raises(ValueError, match="cannot split one"):
        Torch().estimator(data_module=InMemory, validation=0.2).fit_on_parquet(
            train_path=regression.paths["train_path"]
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"optimizer": None}, "needs an optimizer"),
        ({"optimizer": torch.optim.SGD}, "must be an instance"),
        ({"optimizer": torch.optim.SGD(nn.Linear(3, 1).parameters(), 0.1)}, "holds none of the parameters"),
        ({"loss": None}, "needs loss"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": [nn.MSELoss()] * 2}, "loss has 2 entries, but label_cols has 1"),
        ({"loss_weights": [1.0, 2.0]}, "loss_weights has 2 entries"),
        ({"metrics": ["acuracy"]}, r"metrics must hold functions.*names \['accuracy', 'auc'.*'acuracy'"),
        ({"label_cols": ["y", "weight"]}, r"1 outputs, of shapes \[batch, 1\], but label_cols has 2"),
        ({"label_cols": ["x"]}, r"'x' \(float32, shape \[batch, 3\]\).*output of shape \[batch, 1\]"),
        ({"label_shapes": [[-1]]}, r"'y' \(float32.*does not fit.*target size"),
        ({"feature_cols": ["x", "weight"]}, r"'x' \(float32.*'weight' \(float32.*positional"),
        ({"column_dtypes": {"x": "float64"}}, r"'x' \(float64.*same dtype"),
        ({"sample_weight_col": "weight", "loss": lambda a, b: (a - b).abs().mean()}, "reduction='none'"),
    ],
)
def test_a_mistake_is_refused_on_the_driver(regression, params, message):
    with pytest.raises(ValueError, match=message):
        Torch().estimator(**params).fit_on_parquet(**regression.paths)
