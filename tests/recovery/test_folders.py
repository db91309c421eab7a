"""Fits whose checkpoints are folders: what each costs, and that they resume exactly."""

import collections
import hashlib
import io

import numpy as np
import pytest
import sklearn.preprocessing
import torch
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.runs import inventory
from horovod_spark_ext.torch import TorchEstimator, load_checkpoint
from tests.contract.frameworks import Torch
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after
from tests.recovery.test_checkpoints import folder_of
from tests.recovery.test_state_store import MakesFolder

TORCH = Torch()
BASE_BYTES = 4 * 800 * 800


class Adapted(nn.Module):
    """A frozen base of 2.5 MB, a constant table that its state_dict leaves out, and a small head."""

    def __init__(self, drifts=False):
        super().__init__()
        torch.manual_seed(0)
        self.base = nn.Sequential(nn.Linear(3, 800), nn.Tanh(), nn.Linear(800, 800)).requires_grad_(False)
        self.head = nn.Sequential(nn.BatchNorm1d(800), nn.Dropout(0.1), nn.Linear(800, 1))
        self.register_buffer("table", torch.ones(800, 800), persistent=False)
        self.drifts = drifts

    def forward(self, x):
        if self.drifts and self.training:
            self.base[2].weight.data[0] += 0.01
        return self.head(self.base(x) * self.table[0])


def adapted(drifts=False, **params):
    network = Adapted(drifts)
    optimizer = torch.optim.AdamW(network.head.parameters(), 1e-3)
    return TORCH.estimator(model=network, optimizer=optimizer, **{"epochs": 3} | params)


def state(model):
    return model.getModel().state_dict()


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.release)])
def test_a_frozen_base_is_written_once_and_the_fit_resumes_exactly(workers, regression, store):
    params = {"backend": LocalBackend(workers), "batch_size": 2} if workers > 1 else {}
    estimator = adapted(**params)
    expected = estimator.fit_on_parquet(**regression.paths)
    estimator.setParams(store=store, run_id="run", checkpoint_every_n_steps=3, keep_checkpoints=99)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(10)}, **regression.paths)
    assert not (folder_of(store) / "checkpoint").exists()
    unfinished = load_checkpoint(store, "run")
    assert unfinished["horovod_spark_ext"]["steps_trained"] == (9 if workers == 1 else 8)
    Adapted().load_state_dict(unfinished["model"])
    model = estimator.fit_on_parquet(**regression.paths)
    torch.testing.assert_close(state(model), state(expected), rtol=0, atol=0)
    assert model.getEpochMetrics() == expected.getEpochMetrics()

    recovery = folder_of(store) / "recovery"
    sizes = {path.relative_to(recovery).as_posix(): path.stat().st_size for path in recovery.rglob("*-*")}
    names = [path.name[:11] for path in sorted(recovery.glob("*.json"))]
    first, *later = (sum(size for name, size in sizes.items() if each in name) for each in names)
    assert first > BASE_BYTES and len(later) == 5
    assert max(later) < 4 * 4 * 2401 + 40_000 * workers
    saved = torch.load(folder_of(store) / "checkpoint", weights_only=True)
    torch.testing.assert_close(saved["model"], state(model), rtol=0, atol=0)
    estimator.getOptimizer().load_state_dict(saved["optimizer"])
    assert saved["horovod_spark_ext"]["epoch"] == 3


def test_a_frozen_weight_that_the_network_edits_is_never_stale(regression, store):
    expected = adapted(drifts=True).fit_on_parquet(**regression.paths)
    estimator = adapted(drifts=True, store=store, run_id="run")
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(14)}, **regression.paths)
    model = estimator.fit_on_parquet(**regression.paths)
    torch.testing.assert_close(state(model), state(expected), rtol=0, atol=0)
    assert inventory.find_run(store, "run").checkpoints == 1
    kept = sum(path.stat().st_size for path in (folder_of(store) / "recovery").rglob("*"))
    assert kept < 2.2 * BASE_BYTES


def test_a_finished_fit_whose_folder_is_damaged_goes_on_from_the_plain_copy(regression, store):
    estimator = adapted(store=store, run_id="run", epochs=1)
    estimator.fit_on_parquet(**regression.paths)
    [base] = folder_of(store).glob("recovery/frozen/*")
    base.write_bytes(base.read_bytes()[:-1])
    model = estimator.fit_on_parquet(**regression.paths)
    expected = adapted(epochs=2).fit_on_parquet(**regression.paths)
    torch.testing.assert_close(state(model), state(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["folder", "file", "no runs"])
def test_the_best_epoch_is_returned_after_its_checkpoint_has_gone(kind, regression, tmp_path):
    store = Store.create(str(tmp_path), save_runs=kind != "no runs")
    build = adapted if kind != "file" else TORCH.estimator
    # The loss falls, so its highest is the first epoch's.
    estimator = build(epochs=4, monitor="loss", mode="max", store=store, run_id="run")
    if kind != "no runs":
        estimator.setParams(keep_checkpoints=1)
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(20)}, **regression.paths)
    model = estimator.fit_on_parquet(**regression.paths)
    best = int(np.argmax([each["loss"] for each in model.getEpochMetrics()]))
    assert best < 2
    expected = build(epochs=best + 1).fit_on_parquet(**regression.paths)
    torch.testing.assert_close(state(model), state(expected), rtol=0, atol=0)


def test_a_fit_runs_no_code_that_is_planted_in_its_checkpoint(regression, store, tmp_path):
    estimator = TORCH.estimator(store=store, run_id="run")
    estimator.fit_on_parquet(**regression.paths)
    [file], buffer = (folder_of(store) / "recovery").iterdir(), io.BytesIO()
    saved = torch.load(file, weights_only=True)
    saved["horovod_spark_ext"]["format_version"] = 4
    torch.save(saved | {"scaler": MakesFolder(tmp_path / "ran")}, buffer)
    file.unlink()
    file.with_name(file.name[:12] + hashlib.sha256(buffer.getvalue()).hexdigest()).write_bytes(
        buffer.getvalue()
    )
    with pytest.raises(WorkerError, match="could run code, so it was not loaded"):
        estimator.fit_on_parquet(**regression.paths)
    assert not (tmp_path / "ran").exists()


def test_a_network_whose_constant_extra_state_needs_code_still_resumes(regression, store):
    class Noted(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            assert state.n_features_in_ == 3

    network = Noted(3, 1)
    network.note = sklearn.preprocessing.StandardScaler().fit(regression.x)
    estimator = TORCH.estimator(
        model=network, optimizer=torch.optim.SGD(network.parameters(), 0.01), epochs=2
    )
    with pytest.warns(UserWarning, match=r"'model'\['_extra_state'\] holds a sklearn.*StandardScaler"):
        expected = estimator.fit_on_parquet(**regression.paths)
        estimator.setParams(store=store, run_id="run")
        with pytest.raises(WorkerError, match="preempted"):
            estimator.fit_on_parquet({"data_loader_class": preempted_after(7)}, **regression.paths)
        model = estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_array_equal(*(TORCH.weights(each.getModel()) for each in (model, expected)))


class Averaged:
    """A tracked object that wraps an optimizer, and whose state is no ordinary state_dict."""

    def __init__(self, network):
        self.inner = torch.optim.Adam(network.head.parameters(), 1e-3)
        self.seen, self.decay, self.average = collections.Counter(), lambda step: 1 / step, None

    def step(self, weight):
        self.inner.step()
        self.inner.zero_grad()
        self.seen["steps"] += 1
        earlier = weight if self.average is None else self.average
        self.average = torch.lerp(earlier, weight, self.decay(self.seen["steps"])).detach()

    def state_dict(self):
        return vars(self) | {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.seen, self.decay, self.average = state["seen"], state["decay"], state["average"]


def train_averaged(ctx):
    network = ctx.prepare(Adapted())
    stepper = Averaged(network)
    ctx.track(network=network, stepper=stepper)
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            (network(batch["x"])[:, 0] - batch["y"]).square().mean().backward()
            stepper.step(network.head[2].weight)
    network.head[2].weight.detach().copy_(stepper.average)
    return network


def own_loop(function, **params):
    columns = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "random_seed": 0, "verbose": 0}
    return TorchEstimator(train_fn=function, epochs=2, **columns | {"backend": InDriver()} | params)


@pytest.mark.parametrize(
    "params",
    [{}, pytest.param({"sharding": "full", "backend": LocalBackend(2)}, marks=pytest.mark.release)],
    ids=["one", "sharded"],
)
def test_any_tracked_object_resumes_from_a_folder(params, regression, store):
    expected = own_loop(train_averaged, **params).fit_on_parquet(**regression.paths)
    estimator = own_loop(train_averaged, store=store, run_id="run", checkpoint_every_n_steps=2, **params)
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(5)}, **regression.paths)
    model = estimator.fit_on_parquet(**regression.paths)
    torch.testing.assert_close(state(model), state(expected), rtol=0, atol=0)


def test_a_tracked_object_that_needs_code_is_refused_before_the_first_step(regression, store, tmp_path):
    def train(ctx):
        stepper = Averaged(Adapted())
        stepper.note = MakesFolder(tmp_path / "ran")
        ctx.track(stepper=stepper)
        for _ in ctx.epochs():
            pytest.fail("It has begun to train.")

    with pytest.raises(WorkerError, match=r"'stepper'\['note'\] holds a .*MakesFolder.*Give it as tensors"):
        own_loop(train, store=store).fit_on_parquet(**regression.paths)
