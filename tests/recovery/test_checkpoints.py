"""What a run keeps, and who may write to it."""

import dataclasses
import hashlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from horovod_spark_ext.common.backend import WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets, prepare_data
from horovod_spark_ext.runs.record import Run, SupersededError
from horovod_spark_ext.stores import leases
from tests.contract.frameworks import Lightning, Torch
from tests.launch.jobs import InDriver
from tests.recovery.loaders import preempted_after, take_steps
from tests.recovery.modules import Scheduled

TORCH = Torch()


def folder_of(store, run_id="run"):
    return Path(store.get_localized_path(store.get_run_path(run_id)))


def weights(model):
    return TORCH.weights(model.getModel())


@pytest.fixture(scope="module")
def undisturbed(regression):
    return weights(TORCH.estimator(epochs=3, dropout=0.2).fit_on_parquet(**regression.paths))


@pytest.fixture
def interrupted(regression, store):
    """Stopped after 15 of its 18 steps, with checkpoints at steps 8, 10, 12 and 14."""
    estimator = TORCH.estimator(
        epochs=3, dropout=0.2, store=store, run_id="run", checkpoint_every_n_steps=2, keep_checkpoints=4
    )
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit_on_parquet({"data_loader_class": preempted_after(15)}, **regression.paths)
    return estimator


def test_the_last_few_checkpoints_are_kept_under_their_checksums(interrupted, store):
    import torch

    kept = sorted((folder_of(store) / "recovery").iterdir())
    assert all(path.name.endswith(hashlib.sha256(path.read_bytes()).hexdigest()) for path in kept)
    states = [torch.load(path)["horovod_spark_ext"] for path in [*kept, folder_of(store) / "checkpoint"]]
    assert [state["rows_trained"] // 4 for state in states] == [8, 10, 12, 14, 12]


@pytest.mark.parametrize(("torn", "steps_left"), [(1, 6), (3, 10), (4, 6), (5, 18)])
def test_a_torn_checkpoint_is_passed_over_with_a_warning(
    interrupted, regression, store, undisturbed, tmp_path, torn, steps_left
):
    newest_first = sorted((folder_of(store) / "recovery").iterdir(), reverse=True)
    for number, path in enumerate([*newest_first, folder_of(store) / "checkpoint"][:torn]):
        data = path.read_bytes()
        path.write_bytes(data[:99] + bytes([data[99] ^ 1]) + data[100:] if number % 2 else data[:-40])
    draft = folder_of(store) / "recovery" / f".{'0' * 32}.tmp"
    draft.write_bytes(b"half")
    with pytest.warns(UserWarning, match="is torn") as warned:
        loader = preempted_after(None, tmp_path)
        model = interrupted.fit_on_parquet({"data_loader_class": loader}, **regression.paths)
    assert newest_first[0].name in str(warned[0].message)
    assert len(take_steps(tmp_path)) == steps_left
    np.testing.assert_array_equal(weights(model), undisturbed)
    assert not draft.exists()


def test_a_fit_of_another_network_is_refused_and_leaves_the_run_as_it_was(
    interrupted, regression, store, undisturbed
):
    other = TORCH.estimator(bias=False, store=store, run_id="run", random_seed=5)
    with pytest.raises(
        (WorkerError, ValueError), match="run_id 'run' holds the checkpoint of another network"
    ):
        other.fit_on_parquet(**regression.paths)
    model = interrupted.fit_on_parquet({"random_seed": None}, **regression.paths)
    np.testing.assert_array_equal(weights(model), undisturbed)


def test_lightning_refuses_the_state_of_another_optimizer(regression, store):
    import torch

    class Decayed(Scheduled):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    estimator = Lightning().estimator(model=Scheduled(), store=store, run_id="run")
    estimator.fit_on_parquet(**regression.paths)
    with pytest.raises(WorkerError, match=r"another optimizer: \['Adam'\] there, and \['AdamW'\] here"):
        estimator.fit_on_parquet({"model": Decayed()}, **regression.paths)


def test_a_worker_of_an_earlier_attempt_cannot_replace_a_newer_checkpoint(store):
    straggler = Run.begin(store, "run", "torch", "", 0).next_attempt()
    straggler.write_checkpoint(b"first", ends_epoch=True)
    latest = straggler.next_attempt()
    assert latest.read_checkpoint() == b"first"
    latest.write_checkpoint(b"newer", ends_epoch=True)
    for write in (
        lambda: straggler.write_checkpoint(b"stale", ends_epoch=True),
        lambda: straggler.write("checkpoint", b"stale"),
        lambda: straggler.delete("checkpoint"),
        straggler.finish,
        straggler.next_attempt,
    ):
        with pytest.raises(SupersededError, match="attempt 2"):
            write()
    # As if it had been frozen just after its last look at the record.
    dataclasses.replace(straggler, keep=1)._add_numbered(b"stale")
    assert latest.next_attempt().read_checkpoint() == latest.read("checkpoint") == b"newer"


def test_a_name_that_the_run_has_deleted_is_no_longer_its_own(store):
    run = Run.begin(store, "run", "torch", "", 0).next_attempt()
    run.write("best", b"ours")
    run.delete("best")
    (folder_of(store) / "best").write_bytes(b"the user's")
    with pytest.raises(ValueError, match="which it did not write"):
        run.write("best", b"ours again")
    assert run.read("best") == b"the user's"


def test_a_run_id_that_a_live_fit_is_using_is_refused(regression, store, undisturbed, monkeypatch):
    monkeypatch.setattr(leases, "LOCK_RENEWAL_SECONDS", 0.1)
    estimator = TORCH.estimator(epochs=3, dropout=0.2, store=store, run_id="run")

    class MeetsAnother(InDriver):
        def run(self, fn, args=(), env=None):
            with pytest.raises(RuntimeError, match="run_id 'run' is in use by another fit, in process"):
                estimator.fit_on_parquet(**regression.paths)
            return super().run(fn, args, env)

    model = estimator.fit_on_parquet({"backend": MeetsAnother()}, **regression.paths)
    np.testing.assert_array_equal(weights(model), undisturbed)
    assert estimator.fit_on_parquet(**regression.paths).getEpochMetrics()[0]["epoch"] == 3


def test_of_fits_that_come_at_once_one_holds_the_run(store, monkeypatch):
    monkeypatch.setattr(leases, "LOCK_RENEWAL_SECONDS", 0.1)
    outcomes, start, end = [], threading.Barrier(4), threading.Barrier(4)

    def fit():
        start.wait()
        try:
            with leases.run_lock(store, "run"):
                outcomes.append("held")
                end.wait(60)
        except RuntimeError:
            outcomes.append("refused")
            end.wait(60)

    threads = [threading.Thread(target=fit) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert sorted(outcomes) == ["held", "refused", "refused", "refused"]


@pytest.mark.parametrize("host", ["this", "another"])
def test_a_killed_drivers_hold_ends(store, monkeypatch, host):
    code = (
        "import os, sys; from horovod_spark_ext.common.store import Store\n"
        "from horovod_spark_ext.stores.leases import run_lock\n"
        "with run_lock(Store.create(sys.argv[1]), 'run'): os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, store.prefix_path], check=False).returncode == -9
    (lease,) = folder_of(store).iterdir()
    if host == "another":
        lease.write_text(json.dumps(json.loads(lease.read_text()) | {"pid_space": "another"}))
    # On this host there must be no wait at all.
    monkeypatch.setattr(leases, "SILENCE_SECONDS", 0.3 if host == "another" else 1e9)
    with leases.run_lock(store, "run"):
        assert not lease.exists()


@pytest.mark.release
def test_an_unfinished_run_keeps_its_dataset_and_split(spark, regression, tmp_path):
    def frame(order):
        rows = [(regression.x[row].tolist(), float(regression.y[row])) for row in order]
        return spark.createDataFrame(rows, "x array<float>, y float")

    store = Store.create(str(tmp_path / "store"), max_cached_datasets=0)
    estimator = TORCH.estimator(epochs=3, dropout=0.2, validation=0.25, store=store)
    expected = estimator.fit(frame(range(24)))
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit(frame(range(24)), {"run_id": "run", "data_loader_class": preempted_after(6)})
    assert len(list_cached_datasets(store)) == 1
    with pytest.warns(UserWarning, match="unfinished, so it goes on with the rows staged at"):
        model = estimator.fit(frame(reversed(range(24))), {"run_id": "run"})
    np.testing.assert_array_equal(weights(model), weights(expected))
    assert model.getEpochMetrics() == expected.getEpochMetrics()
    assert list_cached_datasets(store) == []

    def fit_prepared(order, **params):
        with prepare_data(1, store, frame(order), ["y"], ["x"], validation=0.25):
            return estimator.fit_on_parquet({"run_id": "prepared", **params})

    with pytest.raises(WorkerError, match="preempted"):
        fit_prepared(range(24), data_loader_class=preempted_after(6))
    with pytest.warns(UserWarning, match="unfinished, so it goes on with the rows staged at"):
        np.testing.assert_array_equal(weights(fit_prepared(reversed(range(24)))), weights(expected))

    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit(frame(range(24)), {"run_id": "other", "data_loader_class": preempted_after(6)})
    delete_cached_datasets(store)
    with pytest.raises(ValueError, match="are not those that it began with"):
        estimator.fit(frame(reversed(range(24))), {"run_id": "other"})
    model = estimator.fit(frame(range(24)), {"run_id": "other"})
    assert model.getEpochMetrics() == expected.getEpochMetrics()


def test_checkpoint_settings_warn_where_the_store_keeps_no_runs(regression, tmp_path):
    estimator = TORCH.estimator(
        store=Store.create(str(tmp_path), save_runs=False), checkpoint_every_n_steps=1
    )
    with pytest.warns(UserWarning, match="checkpoint_every_n_steps has no effect"):
        estimator.fit_on_parquet(**regression.paths)
