"""What one GPU cannot show, such as the choice among several, with stand-ins. tests/gpu has the rest."""

import dataclasses
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from horovod_spark_ext.collectives import torch_engines
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.runtime.worker_context import WorkerContext, choose_gpu
from horovod_spark_ext.scoring import scorer
from horovod_spark_ext.torch.saving.bundle import Bundle
from tests.contract.frameworks import FRAMEWORKS, Keras, Lightning, Torch, regression_rows
from tests.launch.jobs import InDriver

each_framework = pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)


@pytest.fixture(autouse=True)
def all_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def test_use_gpu_false_hides_gpus_from_workers_whatever_the_backend_shows_them(regression):
    class Stops(InDriver):
        def run(self, fn, args=(), env=None):
            raise InterruptedError(env)

    def env_of(framework, **params):
        with pytest.raises(InterruptedError) as caught:
            framework.estimator(backend=Stops(), **params).fit_on_parquet(**regression.paths)
        return caught.value.args[0]

    for framework in FRAMEWORKS:
        assert "CUDA_VISIBLE_DEVICES" not in env_of(framework)
        assert (env := env_of(framework, use_gpu=False))["CUDA_VISIBLE_DEVICES"] == ""
    backend = LocalBackend(1, env={"CUDA_VISIBLE_DEVICES": "2,3"})
    assert backend.run(os.getenv, ("CUDA_VISIBLE_DEVICES",), env=env) == [""]


@pytest.mark.parametrize(
    ("visible", "assigned", "local_rank", "count", "expected"),
    [
        ("2,3", ("3",), 0, 2, 1),
        (None, ("2", "0"), 1, 4, 2),
        (None, (), 1, 2, 1),
        (None, (), 3, 2, 1),
        (None, ("1",), 0, 0, None),
        ("", ("1",), 0, 2, None),
    ],
)
def test_a_worker_takes_its_assigned_gpu_or_else_the_hosts_next(
    monkeypatch, visible, assigned, local_rank, count, expected
):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_gpu(WorkerContext(local_rank=local_rank, local_size=4, gpus=assigned), count) == expected


def test_a_host_with_more_workers_than_gpus_warns_once():
    with pytest.warns(UserWarning, match="5 workers share this host's 2 GPUs") as warned:
        chosen = [choose_gpu(WorkerContext(local_rank=rank, local_size=5), 2) for rank in range(5)]
    assert (chosen, len(warned)) == ([0, 1, 0, 1, 0], 1)


def test_an_assigned_gpu_that_the_framework_does_not_see_is_an_error():
    with pytest.raises(RuntimeError, match="GPU '2' to rank 0, and its process sees only 2"):
        choose_gpu(WorkerContext(gpus=("2",)), 2)


@pytest.mark.parametrize(
    ("devices", "has_nccl", "expected"),
    [
        (["cuda:1"], True, "cpu:gloo,cuda:nccl"),
        (["cuda:0", "cuda:1"], True, "cpu:gloo,cuda:nccl"),
        (["cuda:0", "cuda:1", "cuda:0"], True, "gloo"),
        (["cuda:0", "cpu"], True, "gloo"),
        (["cuda:0", "cuda:1"], False, "gloo"),
    ],
)
def test_all_ranks_choose_nccl_only_if_each_has_a_gpu_of_its_own(
    monkeypatch, tmp_path, devices, has_nccl, expected
):
    def join(rank):
        context = WorkerContext(
            rank, len(devices), in_driver=False, timeout=60, channel=Channel(str(tmp_path))
        )
        torch_engines.TorchCollectives(context, torch.device(devices[rank]))

    dist, current = mock.Mock(is_nccl_available=lambda: has_nccl), []
    monkeypatch.setattr(torch_engines, "dist", dist)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=f"id of {gpu}"))
    with mock.patch.dict(os.environ), ThreadPoolExecutor(len(devices)) as threads:
        list(threads.map(join, range(len(devices))))

    assert [call.args for call in dist.init_process_group.call_args_list] == [(expected,)] * len(devices)
    assert sorted(map(str, current)) == sorted(each for each in devices if each != "cpu")


def test_without_a_uuid_a_gpu_is_known_by_its_host_and_its_place_there(monkeypatch):
    """The properties of a device have no `uuid` in torch 2.4."""

    def name(host, visible, index):
        with (
            mock.patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": visible} if visible else {}),
            mock.patch("socket.gethostname", lambda: host),
            mock.patch("torch.cuda.current_device", lambda: index),
        ):
            return torch_engines._gpu_for_nccl(torch.device("cuda", index))

    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(name="A100"))
    assert name("a", None, 1) == name("a", "1", 0) == name("a", "3, 1", 1) != ""
    assert len({name("a", "0", 0), name("a", "1", 0), name("b", "0", 0), name("a", None, 2)}) == 4


def test_a_lightning_hook_that_comes_before_the_transfer_gets_its_batch_on_the_host(regression, monkeypatch):
    from tests.lightning_api.modules import Regression

    class Hooked(Regression):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    monkeypatch.setattr("horovod_spark_ext.lightning.datamodule.sent_ahead", sent_ahead := mock.Mock())
    Lightning().estimator(model=Hooked()).fit_on_parquet(**regression.paths)
    sent_ahead.assert_not_called()


def test_a_module_that_kept_a_tensor_on_a_workers_gpu_opens_on_a_driver_with_none(monkeypatch):
    module = torch.nn.Linear(1, 1)
    module.mask = torch.tensor([1.0, 0.0])
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "device", torch.device("cuda:1"), raising=False)
        bundle = Bundle.of({"model": module})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    assert b"cuda:1" in bundle.files["objects"].read()
    assert bundle.open()["model"].mask.tolist() == [1, 0]


def model_of(framework, **params):
    network, function = framework.dense(3, 2)
    return framework.model_class()(
        model=network, feature_columns=["x"], label_columns=["y"], **params
    ), function


@pytest.fixture
def task(monkeypatch):
    """Makes this process a Spark task that was given these GPUs, with no network loaded yet."""
    monkeypatch.setattr(scorer, "_loaded", type(scorer._loaded)())

    def begin(*addresses):
        resources = {"gpu": SimpleNamespace(addresses=addresses)} if addresses else {}
        context = SimpleNamespace(resources=lambda: resources, partitionId=lambda: 5)
        monkeypatch.setattr("pyspark.TaskContext.get", lambda: context)

    return begin


@each_framework
def test_a_model_with_use_gpu_scores_on_the_cpu_where_there_is_none(framework, task):
    (model, function), x = model_of(framework, use_gpu=True), regression_rows(4)[0]
    task("0")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        [scores] = model._packed_scorer().shared()({"x": x})
    np.testing.assert_allclose(scores, function(x), atol=1e-5)


def test_a_reused_python_worker_scores_on_each_tasks_own_gpu_and_only_if_asked(task, monkeypatch):
    def device(use_gpu, *addresses):
        task(*addresses)
        return str(dataclasses.replace(packed, use_gpu=use_gpu).shared()._device)

    packed = model_of(Torch())[0]._packed_scorer()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    assert not packed.use_gpu
    assert [device(True, "3"), device(True, "2"), device(True)] == ["cuda:3", "cuda:2", "cuda:1"]
    assert device(False, "3") == "cpu"


def test_scoring_on_the_cpu_does_not_let_tensorflow_take_the_gpus_memory(task, monkeypatch):
    import tensorflow as tf

    packed = model_of(Keras())[0]._packed_scorer()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", grow := mock.Mock())
    packed.shared()({"x": regression_rows(1)[0]})
    assert grow.call_args_list == [mock.call("first", True), mock.call("second", True)]


def test_keras_learns_the_same_from_batches_that_are_sent_ahead(regression, store, monkeypatch):
    from horovod_spark_ext.keras.training import tensorflow_engine

    def fitted():
        estimator = Keras().estimator(backend=InDriver(), store=store, epochs=2, random_seed=1)
        return Keras().weights(estimator.fit_on_parquet(**regression.paths).getModel())

    plain = fitted()
    monkeypatch.setattr(tensorflow_engine, "own_gpu", lambda: "/CPU:0")
    monkeypatch.setattr(
        tensorflow_engine, "as_tensors", sent := mock.Mock(wraps=tensorflow_engine.as_tensors)
    )
    np.testing.assert_array_equal(fitted(), plain)
    assert sent.called
