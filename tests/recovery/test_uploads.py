"""Checkpoints go to a remote store while training goes on."""

import threading
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from horovod_spark_ext.common.store import Store
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runs.record import Run
from tests.contract.frameworks import FRAMEWORKS


class Gated(MemoryFileSystem):
    """Calls `before_checkpoint` on the thread that is about to write a numbered one."""

    protocol = "gated"
    before_checkpoint = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gated://"))

    def pipe_file(self, path, value, **options):
        if "/recovery/" in path:
            Gated.before_checkpoint()
        return super().pipe_file(path, value, **options)


fsspec.register_implementation("gated", Gated, clobber=True)


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setattr(Gated, "before_checkpoint", lambda: None)
    return Store.create(f"gated://{uuid.uuid4().hex}")


def begin(store):
    return Run.begin(store, "run", "torch", ".pt", 0).next_attempt()


def test_a_write_returns_at_once_and_a_read_waits_for_it(remote):
    run, gate = begin(remote), threading.Event()
    Gated.before_checkpoint = lambda: gate.wait(30)
    with uploads.in_background():
        for data in (b"first", b"second"):
            run.write_checkpoint(data, ends_epoch=True)
        assert not remote.exists(run.path(run.checkpoint_name))
        gate.set()
        assert run.read(run.checkpoint_name) == b"second"


def test_what_was_saved_before_the_users_error_arrives(remote):
    run = begin(remote)
    Gated.before_checkpoint = lambda: threading.Event().wait(0.2)
    with pytest.raises(ZeroDivisionError), uploads.in_background():
        run.write_checkpoint(b"saved", ends_epoch=False)
        raise ZeroDivisionError
    assert begin(remote).read_checkpoint() == b"saved"


def test_a_failed_write_is_raised_and_nothing_is_written_after_it(remote):
    def refuse():
        raise PermissionError("read-only")

    run = begin(remote)
    Gated.before_checkpoint = refuse
    with pytest.raises(OSError, match=r"Cannot write a checkpoint.*read-only"), uploads.in_background():
        run.write_checkpoint(b"refused", ends_epoch=False)
        run.write("later", b"")
    assert not remote.exists(run.path("later"))


@pytest.mark.parametrize(("size", "most"), [(0, 4), (1 << 30, 1)])
def test_a_store_that_falls_behind_holds_training_back(size, most):
    done = []

    def write():
        threading.Event().wait(0.02)
        done.append(1)

    with uploads.in_background():
        for submitted in range(1, 9):
            uploads.submit(write, size)
            assert submitted - len(done) <= most
    assert len(done) == 8


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_a_fit_goes_on_from_checkpoints_that_another_thread_wrote(framework, remote, store, regression):
    def fit(store, epochs):
        paths = {name: f"file://{path}" for name, path in regression.paths.items()}
        model = framework.estimator(store=store, epochs=epochs, run_id="run").fit_on_parquet(**paths)
        return framework.weights(model.getModel())

    writers = []
    Gated.before_checkpoint = lambda: writers.append(threading.current_thread())
    fit(remote, 2)
    np.testing.assert_array_equal(fit(remote, 1), fit(store, 3))
    assert len(writers) == 3
    assert threading.current_thread() not in writers
