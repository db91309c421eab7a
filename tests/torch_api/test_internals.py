"""Each private name in torch/internals.py still means what that module says."""

import importlib
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from horovod_spark_ext.torch import internals


@pytest.fixture
def optimizer():
    return torch.optim.SGD(nn.Linear(1, 1).parameters(), 0.5)


def test_the_compiler_module_imports():
    assert importlib.import_module(internals.COMPILER_MODULE)


def test_a_dispatch_mode_sees_the_operators_of_torchscript():
    seen = []

    class Noting(internals.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    scripted, values = torch.jit.script(nn.Sigmoid()), torch.ones(1)
    with Noting():
        scripted(values)
    assert seen == ["sigmoid"]


def test_the_tensor_builder_takes_a_storage_a_layout_and_a_type():
    module, name = internals.TENSOR_BUILDER
    build, arguments = torch.tensor([[1, 2]], dtype=torch.uint16).__reduce_ex__(2)
    assert build is getattr(importlib.import_module(module), name)
    assert arguments[1:] == (0, (1, 2), (2, 1), False, {}, torch.uint16)


def test_a_compiled_wrapper_gives_its_module_and_prefixes_its_names():
    module = nn.Linear(1, 1)
    wrapper = torch.compile(module, backend="eager")
    assert internals.uncompiled(wrapper) is module
    assert internals.uncompiled(module) is module
    assert f"{internals.WRAPPED_MODULE}.weight" in wrapper.state_dict()


def test_a_function_is_compiled_with_the_wrappers_backend():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    doubled = internals.compile_like(torch.compile(nn.Linear(1, 1), backend=backend), lambda x: x * 2)
    assert doubled(torch.ones(1)).item() == 2
    assert len(graphs) == 1


def test_a_tensors_pickle_calls_the_storage_loader():
    module, name = internals.STORAGE_LOADER
    assert f"{module}\n{name}\n".encode() in pickle.dumps(torch.ones(1), protocol=2)


def test_an_optimizer_keeps_its_hooks_under_names_with_the_suffix(optimizer):
    def hook(*args):
        pass

    optimizer.register_step_pre_hook(hook)
    optimizer.register_step_post_hook(hook)
    holders = [
        name for name, value in vars(optimizer).items() if isinstance(value, dict) and hook in value.values()
    ]
    assert len(holders) == 2
    assert all(name.endswith(internals.HOOKS_SUFFIX) for name in holders)


@pytest.mark.parametrize("is_sequence", [True, False], ids=["SequentialLR", "ChainedScheduler"])
def test_a_composite_scheduler_shows_its_parts(optimizer, is_sequence):
    parts = [lr_scheduler.StepLR(optimizer, 3), lr_scheduler.StepLR(optimizer, 7)]
    outer = (
        lr_scheduler.SequentialLR(optimizer, parts, [2])
        if is_sequence
        else lr_scheduler.ChainedScheduler(parts)
    )
    assert internals.inner_schedulers(outer) == parts
    assert [each["step_size"] for each in outer.state_dict()[internals.INNER_SCHEDULERS]] == [3, 7]


def test_a_schedulers_state_has_its_last_rates(optimizer):
    assert lr_scheduler.StepLR(optimizer, 1).state_dict()[internals.LAST_RATES] == [0.5]


def test_a_cycles_state_has_the_last_step_of_each_phase(optimizer):
    state = lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=20, pct_start=0.25).state_dict()
    assert [phase["end_step"] for phase in state[internals.CYCLE_PHASES]] == [4, 19]


def test_a_scheduler_marks_its_optimizer(optimizer):
    assert not internals.has_scheduler(optimizer)
    lr_scheduler.StepLR(optimizer, 1)
    assert internals.has_scheduler(optimizer)


def test_a_tensors_hooks_are_suspended_and_come_back():
    weight, calls = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda gradient: calls.append("before"))
    weight.register_post_accumulate_grad_hook(lambda weight: calls.append("after"))
    with internals.without_hooks([weight]):
        weight.sum().backward()
    assert calls == []
    weight.sum().backward()
    assert calls == ["before", "after"]


def test_a_metric_tells_how_each_of_its_states_is_merged():
    from torchmetrics import MaxMetric

    [(name, reduction)] = internals.state_reductions(MaxMetric()).items()
    assert name in MaxMetric().metric_state and reduction(torch.tensor([1.0, 3.0, 2.0])) == 3


def test_a_metric_that_does_not_count_its_updates_still_shows_them():
    from torchmetrics.aggregation import RunningMean

    metric = RunningMean()
    assert not internals.is_updated(metric)
    metric.update(2.0)
    assert internals.is_updated(metric)


def test_a_storages_use_count_follows_its_tensors():
    if not internals.HAS_USE_COUNT:
        assert torch.__version__ < "2.10"
        return
    tensor = torch.ones(2)
    before = internals.use_count(storage := tensor.untyped_storage())
    others = [tensor.data, tensor[:1].detach()]
    assert internals.use_count(storage) == before + 2
    others.clear()
    assert internals.use_count(storage) == before
