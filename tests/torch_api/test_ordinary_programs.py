"""Modules, optimizers and subclasses that are a little out of the common run."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.torch import TorchModel
from tests.contract.frameworks import LR, MOMENTUM, Torch, numpy_sgd
from tests.torch_api.networks import zero_linear
from tests.torch_api.test_training import IN_ORDER, assert_same


def fit(regression, network, optimizer=None, **params):
    optimizer = optimizer or torch.optim.SGD(network.parameters(), LR, MOMENTUM)
    estimator = Torch().estimator(model=network, optimizer=optimizer, shuffle=False, **params)
    return estimator.fit_on_parquet(train_path=regression.paths["train_path"])


def assert_trained_on(batches, model, regression, atol=1e-5):
    expected = numpy_sgd(batches, regression.x, regression.y)
    np.testing.assert_allclose(Torch().weights(copy.deepcopy(model.getModel()).double()), expected, atol=atol)


def by_hand(network, regression):
    optimizer = torch.optim.SGD(network.parameters(), LR, MOMENTUM)
    for rows in IN_ORDER:
        optimizer.zero_grad()
        output = network.train()(torch.from_numpy(regression.x[rows]))
        functional.mse_loss(output[:, 0], torch.from_numpy(regression.y[rows])).backward()
        optimizer.step()
    return network


def test_an_optimizer_keeps_the_attributes_that_its_constructor_set(regression):
    class Damped(torch.optim.SGD):
        def __init__(self, params, lr, damping):
            super().__init__(params, lr, MOMENTUM)
            self.damping = damping

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad *= self.damping
            super().step()

    network = zero_linear()
    model = fit(regression, network, Damped(network.parameters(), 2 * LR, 0.5))
    assert_trained_on(IN_ORDER, model, regression)
    assert model.getOptimizer().damping == 0.5


def test_lbfgs_solves_the_regression_in_a_custom_step(regression):
    def step(model, optimizer, transform_outputs, loss_fn, inputs, labels, *others):
        def closure():
            optimizer.zero_grad()
            loss = loss_fn(*transform_outputs(model(*inputs), labels))
            loss.backward()
            return loss

        loss = optimizer.step(closure)
        return model(*inputs), loss

    network = zero_linear()
    optimizer = torch.optim.LBFGS(network.parameters())
    model = fit(regression, network, optimizer, train_minibatch_fn=step, batch_size=24)
    np.testing.assert_allclose(Torch().weights(model.getModel()), [1, -2, 0.5, 1], atol=1e-2)


def test_a_fit_goes_on_from_a_models_module_and_optimizer(regression):
    network = zero_linear()
    optimizer = torch.optim.SGD(network.parameters(), LR, MOMENTUM)
    first = fit(regression, network, optimizer)
    assert_trained_on(IN_ORDER * 2, fit(regression, first.getModel(), first.getOptimizer()), regression)
    assert_trained_on(IN_ORDER, first, regression)


def test_a_run_does_not_go_on_with_another_optimizer(regression, store):
    network = zero_linear()
    fit(regression, network, store=store, run_id="one")
    with pytest.raises(WorkerError, match=r"'one'.*another optimizer.*Adam"):
        fit(regression, network, torch.optim.Adam(network.parameters()), store=store, run_id="one")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_module_trains_and_scores_in_its_own_float_type(regression, dtype):
    model = fit(regression, zero_linear().to(dtype))
    assert_trained_on(IN_ORDER, model, regression, atol=0.03)
    weights = numpy_sgd(IN_ORDER, regression.x, regression.y)
    (scores,) = model._scorer().predict({"x": regression.x})
    np.testing.assert_allclose(scores[:, 0], regression.x @ weights[:3] + weights[3], atol=0.1)


@pytest.mark.parametrize("first", ["weight_norm", "lazy", "frozen"])
def test_parametrized_lazy_and_frozen_layers_train_as_by_hand(regression, first):
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    torch.manual_seed(0)
    layers = {
        "weight_norm": nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
        "lazy": nn.LazyBatchNorm1d(),
        "frozen": Frozen(3).requires_grad_(False),
    }
    network = nn.Sequential(layers[first], nn.Linear(3, 1))
    assert_same(fit(regression, network).getModel(), by_hand(network, regression))


class WithExtras(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = zero_linear()

    def forward(self, x):
        return self.layer(x), (x, None), x.sum()


def test_outputs_beyond_the_labels_are_for_a_custom_step_and_are_not_scored(regression):
    def step(model, optimizer, transform_outputs, loss_fn, inputs, labels, *others):
        optimizer.zero_grad()
        outputs, labels = transform_outputs(model(*inputs), labels)
        loss = loss_fn(outputs, labels) + 0 * outputs[2]
        loss.backward()
        optimizer.step()
        return outputs, loss

    model = fit(regression, WithExtras(), train_minibatch_fn=step)
    assert_trained_on(IN_ORDER, model, regression)
    assert [each.shape for each in model._scorer().predict({"x": regression.x})] == [(24, 1)]
    with pytest.raises(ValueError, match=r"3 outputs.*label_cols has 1.*dict by label"):
        fit(regression, WithExtras())


def test_a_custom_step_gets_float_labels_for_a_loss_that_only_it_can_call(regression):
    def step(model, optimizer, transform_outputs, loss_fn, inputs, labels, *others):
        optimizer.zero_grad()
        output = model(*inputs)
        loss = functional.mse_loss(output[:, 0], labels[0])
        loss.backward()
        optimizer.step()
        return output, loss

    model = fit(regression, zero_linear(), train_minibatch_fn=step, loss=lambda output, label, third: None)
    assert_trained_on(IN_ORDER, model, regression)


def test_a_module_written_for_one_row_at_a_time_trains_and_scores(regression):
    class OneRow(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(1, 3))

    model = fit(regression, OneRow(zero_linear()), batch_size=1)
    assert_trained_on([[row] for row in range(24)], model, regression)
    weights, scorer = Torch().weights(model.getModel()), model._scorer()
    for x in (regression.x[:1], regression.x):
        np.testing.assert_allclose(scorer.predict({"x": x})[0][:, 0], x @ weights[:3] + weights[3], atol=1e-5)


def test_what_one_frames_column_held_does_not_decide_how_the_next_is_scored():
    class Doubles(nn.Module):
        def forward(self, x):
            return 2 * x.float()

    scorer = TorchModel(model=Doubles(), feature_columns=["x"], label_columns=["y"])._scorer()
    assert scorer.predict({"x": np.array([1, 2])})[0].tolist() == [2, 4]
    assert scorer.predict({"x": np.array([0.5, 1.5], np.float32)})[0].tolist() == [1, 3]


def test_a_models_copy_takes_names_and_forgets_the_output_size_of_a_replaced_network(regression):
    model = fit(regression, zero_linear())
    assert model.copy({"outputCols": ["score"]}).getOutputCols() == ["score"]
    assert model.copy().getOrDefault("_output_sizes") == [1]
    for key in ("model", model.model):
        assert model.copy({key: nn.Linear(3, 2)}).getOrDefault("_output_sizes") is None
    assert model.setParams(model=nn.Linear(3, 2)).getOrDefault("_output_sizes") is None
