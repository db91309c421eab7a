"""On real Horovod: `make test-horovod` and `make test-classic` run this."""

import gc
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from tests.contract import loaders
from tests.contract.frameworks import FRAMEWORKS, Keras, Lightning, Torch, numpy_sgd
from tests.engines import programs
from tests.lightning_api.modules import Regression
from tests.manual import run_page, runs

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_the_engines_reach_the_same_weights_and_resume_each_others_checkpoints(
    framework, regression, tmp_path, capfd
):
    library = framework.estimator()._tensor_library()

    class AsksHorovod(loaders.PlainLoader):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            hvd = sys.modules.get(f"horovod.{library}")
            if hvd is not None and self.name == "train":
                print("Horovod says", hvd.rank(), hvd.allgather_object(hvd.local_rank()), hvd.cross_size())

    weights = {}
    for engines in (("horovod", "native"), ("native", "auto")):
        store = Store.create(str(tmp_path / engines[0]))
        for engine in engines:
            estimator = framework.estimator(
                backend=LocalBackend(2), store=store, run_id="run", epochs=2, verbose=2, collective=engine
            )
            model = estimator.setDataLoaderClass(AsksHorovod).fit_on_parquet(**regression.paths)
            weights[engines, engine] = framework.weights(model.getModel())
            printed = capfd.readouterr().out
            assert printed.count("2 workers, on ") == 1
            assert ("on Horovod" in printed) == ("Horovod says 1 [0, 1] 1" in printed) == (engine != "native")
    on_horovod, then_native, on_native, then_horovod = weights.values()
    assert np.abs(on_horovod - then_native).min() > 1e-3
    np.testing.assert_allclose(on_horovod, on_native, atol=1e-5)
    np.testing.assert_allclose(then_native, then_horovod, atol=1e-5)


def test_a_lightning_module_and_its_callbacks_may_call_horovod(regression):
    import horovod.torch as hvd

    class Sums(Regression):
        def on_train_epoch_start(self):
            self.log("total", hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum))

    class Averages(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            self.log("squared_mean", hvd.allreduce(torch.tensor(hvd.rank() + 1.0)) ** 2)

    for params, expected in (({"backend": LocalBackend(2)}, (3, 2.25)), ({}, (1, 1))):
        estimator = Lightning().estimator(model=Sums(), callbacks=[Averages()], **params)
        [epoch] = estimator.fit_on_parquet(**regression.paths).getEpochMetrics()
        assert (epoch["total"], epoch["squared_mean"]) == expected


def test_a_plain_module_may_call_horovod_in_every_step(regression):
    class Sums(torch.nn.Linear):
        def forward(self, x):
            if self.training and torch.is_grad_enabled() and horovod_spark_ext.size() == 2:
                import horovod.torch as hvd

                self.total += hvd.allreduce(torch.tensor(hvd.rank() + 1.0), op=hvd.Sum, name="mine")
            return super().forward(x)

    network = Sums(3, 1)
    network.total = torch.zeros(())
    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    estimator = Torch().estimator(model=network, optimizer=optimizer, backend=LocalBackend(2))
    assert estimator.fit_on_parquet(**regression.paths).getModel().total == 3 * (1 + 2)


def test_a_keras_callback_may_call_horovod(regression):
    import keras

    name = f"horovod.{Keras().estimator()._tensor_library()}"

    class Sums(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            hvd = importlib.import_module(name)
            logs["total"] = float(hvd.allreduce(keras.ops.convert_to_tensor(hvd.rank() + 1.0), op=hvd.Sum))

    model = Keras().estimator(callbacks=[Sums()], backend=LocalBackend(2)).fit_on_parquet(**regression.paths)
    assert model.getEpochMetrics()[0]["total"] == 3


@pytest.mark.release
def test_a_keras_step_on_torch_may_compute_for_longer_than_the_timeout(regression):
    import keras

    class Slow(keras.Sequential):
        def train_step(self, data):
            if keras.config.backend() == "torch" and not int(self.optimizer.iterations):
                time.sleep(12)
            return super().train_step(data)

    network = Slow([keras.Input((3,)), keras.layers.Dense(1)])
    estimator = Keras().estimator(model=network, backend=LocalBackend(2, timeout=8), stall_timeout=120)
    assert len(estimator.fit_on_parquet(**regression.paths).getEpochMetrics()) == 1


def test_a_changed_message_from_a_peer_runs_no_code(tmp_path):
    for library in {"torch", Keras().estimator()._tensor_library()}:
        found = LocalBackend(2).run(programs.receive_changed_messages, ("horovod", library, tmp_path))
        programs.assert_refused(found, tmp_path)


def test_horovod_sends_sixteen_bits_when_asked():
    # The sum, 100,000, is beyond a 16-bit float.
    expected = [[float(np.float16(25_000.5)) * 2, float(np.float16(0.05)) * 2]] * 3
    assert LocalBackend(2).run(programs.compressed_means, ([50_001.0, 0.1],)) == [expected] * 2


def test_distributed_optimizer_takes_the_gradients_that_it_can_and_the_weights_are_the_same(
    regression, capfd
):
    class Awkward(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.twice, self.sometimes = (torch.nn.Linear(3, 3) for _ in range(3))
            self.table = torch.nn.Parameter(torch.zeros(30, 3))
            self.strided = torch.nn.Parameter(torch.rand(3, 3).t())
            self.calls = 0

        def forward(self, x):
            self.calls += self.training
            if self.calls == 3 and self.training:
                wrappers = [each for each in gc.get_objects() if "synchronize" in vars(type(each))]
                wrappers = [each for each in wrappers if isinstance(each, torch.optim.Optimizer)]
                print("left to Horovod:", [len(each.param_groups[0]["params"]) for each in wrappers])
            hidden = self.plain(x) + functional.embedding((x[:, 0] * 64).long(), self.table, sparse=True)
            for _ in range(2 * self.training):
                hidden = checkpoint(self.twice, hidden, use_reentrant=True)
            if self.calls in (1, 2, 3 + horovod_spark_ext.rank() * 9):
                hidden = self.sometimes(hidden)
            return (hidden @ self.strided).mean(dim=1)

    network, weights = Awkward(), {}
    dense = [each for each in network.parameters() if each is not network.table]
    optimizer = torch.optim.SGD([{"params": dense, "weight_decay": 0.1}, {"params": [network.table]}], 0.02)
    for engine in ("horovod", "native"):
        estimator = Torch().estimator(
            model=network, optimizer=optimizer, collective=engine, backend=LocalBackend(2)
        )
        model = estimator.setBackwardPassesPerStep(2).setEpochs(2).fit_on_parquet(**regression.paths)
        weights[engine] = Torch().weights(model.getModel())
    assert capfd.readouterr().out.count("left to Horovod: [4]") == 2
    np.testing.assert_allclose(weights["horovod"], weights["native"], atol=1e-5)


def test_run_gives_horovod_its_ranks_on_spark(spark):
    assert horovod_spark_ext.run(programs.sum_on_horovod, (10,), num_proc=2) == [
        {"rank": rank, "local_rank": rank, "cross": (0, 1), "total": 21, "modules": []} for rank in (0, 1)
    ]


def test_ranks_on_two_hosts_get_local_and_cross_ranks():
    found = LocalBackend(3).run(programs.ranks_on_hosts, (["a", "b", "a"],))
    assert found == [(0, 0, 2, 0, 2, 3), (1, 0, 1, 1, 2, 3), (2, 1, 2, 0, 1, 3)]


def test_a_rank_that_never_sends_its_gradients_ends_the_wait(regression):
    class SleepsOnRankOne(loaders.PlainLoader):
        def _iterate(self):
            for number, batch in enumerate(super()._iterate()):
                time.sleep(200 * number * horovod_spark_ext.rank())
                yield batch

    # By default the watchdog would speak first.
    estimator = Torch().estimator(
        backend=LocalBackend(2, timeout=15), stall_timeout=150, data_loader_class=SleepsOnRankOne
    )
    with pytest.raises(WorkerError, match="Rank 0 waited 15 s for the other workers"):
        estimator.fit_on_parquet(**regression.paths)


def test_the_strategy_trains_under_horovodrun_with_no_spark(regression, tmp_path):
    np.savez(tmp_path / "rows.npz", x=regression.x, y=regression.y)
    launcher = Path(sys.executable).with_name("horovodrun")
    command = [
        launcher,
        "--gloo",
        "-np",
        "2",
        "-H",
        "127.0.0.1:2",
        sys.executable,
        "-m",
        "tests.engines.strategy_script",
        tmp_path,
    ]
    subprocess.run(command, check=True, timeout=200, env={**os.environ, "OMP_NUM_THREADS": "1"})
    found = [json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    assert found[0] == found[1]

    # Two ranks at batch 3, accumulated twice, see 12 consecutive rows an update.
    design, expected = np.c_[regression.x, np.ones(24)], np.zeros(4)
    for step, rows in enumerate([range(12), range(12, 24)] * 2):
        gradient = design[rows].T @ (design[rows] @ expected - regression.y[rows]) / 6
        expected -= 0.1 * 0.5 ** (step // 2) * gradient * min(1, 1 / np.linalg.norm(gradient))
    np.testing.assert_allclose(found[0]["automatic"], expected, atol=1e-5)
    assert found[0]["label_sum"] == pytest.approx(regression.y.sum(), rel=1e-5)
    batches = np.arange(24).reshape(4, 6).tolist()
    np.testing.assert_allclose(found[0]["manual"], numpy_sgd(batches, regression.x, regression.y), atol=1e-5)


def test_horovods_own_store_is_refused_with_the_name_to_import(tmp_path):
    from horovod.spark.common.store import Store as Theirs

    with pytest.raises(ValueError, match=r"from horovod_spark_ext\.common\.store"):
        Torch().estimator(store=Theirs.create(str(tmp_path)))


def test_horovods_own_compression_is_taken_and_its_backend_refused(regression):
    import horovod.torch as hvd
    from horovod.spark.common.backend import SparkBackend

    estimator = Torch().estimator(gradient_compression=hvd.Compression.fp16)
    assert Torch().weights(estimator.fit_on_parquet(**regression.paths).getModel()).all()
    with pytest.raises(TypeError, match=r"Import SparkBackend from horovod_spark_ext\.common\.backend"):
        Torch().estimator(backend=SparkBackend(2)).fit_on_parquet(**regression.paths)


@runs("concepts/clusters", only=[3, 4])
def test_the_manuals_programs_run(spark):
    assert run_page("concepts/clusters", names := {"Trainer": pl.Trainer}, only=[3, 4]) == [[0, 1]]
    assert names["trainer"].strategy.__class__.__name__ == "HorovodStrategy"
