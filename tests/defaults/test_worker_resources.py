"""A worker listens only on its own address, and does not hold a GPU while it trains on the CPU."""

import json
from pathlib import Path

import pytest

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.launch import driver
from horovod_spark_ext.runtime.worker_context import WorkerContext
from tests.contract.frameworks import Torch
from tests.contract.loaders import PlainLoader
from tests.defaults.workers import join_a_process_group, listening_addresses


def test_init_process_group_under_run_listens_on_loopback_for_one_host():
    (total, first), (_, second) = LocalBackend(2).run(join_a_process_group)
    # Rank 0 has the HTTP rendezvous and torch's store besides Gloo.
    assert total == 2 and len(first) == len(second) + 2
    assert set(first + second) == {"127.0.0.1"}


@pytest.mark.release
def test_a_function_that_has_imported_torch_and_chooses_its_own_port_listens_on_loopback_too():
    import socket

    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]

    def join(module):
        rank = horovod_spark_ext.rank()
        module.init_process_group("gloo", f"tcp://localhost:{port}", rank=rank, world_size=2)
        addresses = listening_addresses()
        module.barrier()
        return addresses

    import torch

    first, second = LocalBackend(2).run(join, (torch.distributed,))
    assert len(first) == len(second) + 2 and set(first + second) == {"127.0.0.1"}


@pytest.mark.engine
def test_a_fits_workers_listen_on_loopback_for_one_host(regression, tmp_path):
    class Listening(PlainLoader):
        def _iterate(self):
            Path(tmp_path, str(horovod_spark_ext.rank())).write_text(json.dumps(listening_addresses()))
            return super()._iterate()

    Torch().estimator(backend=LocalBackend(2), data_loader_class=Listening).fit_on_parquet(**regression.paths)
    assert [set(json.loads(Path(tmp_path, rank).read_text())) for rank in "01"] == [{"127.0.0.1"}] * 2


def test_a_worker_that_was_assigned_a_gpu_refuses_a_cpu_build(framework, regression, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(driver, "WorkerContext", lambda **given: WorkerContext(gpus=("0",), **given))
    with pytest.raises(WorkerError, match=r"Spark assigned GPU '0' to rank 0, but its .*use_gpu=False"):
        framework.estimator().fit_on_parquet(**regression.paths)
    assert framework.estimator(use_gpu=False).fit_on_parquet(**regression.paths).getEpochMetrics()
