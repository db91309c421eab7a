"""Which failures start a fit's workers again, and with how many. The workers import no framework."""

import errno
import os
import resource
import signal
import sys
from types import SimpleNamespace

import pytest

from data_loaders.storage import files, retries
from horovod_spark_ext.common.backend import LocalBackend, WorkerError, WorkerLostError
from horovod_spark_ext.launch.failure import Failure, Problem, launch_error
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.spark_ml.batching import WorkerBatches
from horovod_spark_ext.spark_ml.params import EstimatorParams
from horovod_spark_ext.spark_ml.retries import Attempts
from horovod_spark_ext.training.job import Outcome
from tests.contract.frameworks import Torch
from tests.launch import jobs


def train(backend, store, trainer, max_retries=2, min_num_proc=None, stall_timeout=None):
    params = EstimatorParams(max_retries=max_retries, min_num_proc=min_num_proc, stall_timeout=stall_timeout)
    attempts = Attempts(backend, None, params, WorkerBatches(1, 1, scales_lr=True), env={})
    run = Run.begin(store, "run", "none", "", seed=0)
    outcome = attempts.train(
        lambda job: Outcome(None, trainer(job)),
        run,
        lambda run, workers: SimpleNamespace(run=run, workers=workers),
    )
    return outcome.history


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_is_retried_from_the_last_checkpoint(store, caplog, number):
    def trainer(job):
        if (saved := job.run.read_checkpoint()) is None:
            job.run.write_checkpoint(b"older", ends_epoch=False)
            job.run.write_checkpoint(b"newer", ends_epoch=False)
            os.kill(os.getpid(), number)
        return saved, job.run.attempt

    assert train(LocalBackend(), store, trainer, stall_timeout=1) == (b"newer", 2)
    assert "starts again from its last checkpoint (retry 1 of 2)" in caplog.text
    assert number.name in caplog.text


def abort_as_torchs_watchdog(cause):
    """There is no GPU here, so this writes what torch's NCCL thread does, and aborts as C++ then does."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    frames = "".join(f"frame #{number}: <unknown function> (in libtorch_cuda.so)\n" for number in range(30))
    what = f"[Rank 0] Process group watchdog thread terminated with exception: {cause}\n{frames}"
    os.write(2, f"terminate called after throwing an instance of 'c10::Error'\n  what():  {what}".encode())
    os.abort()


NETWORK_FAULTS = {
    "remote": "NCCL error: remote process exited or there was a network error\nncclRemoteError: ",
    "system": "NCCL error: unhandled system error\nncclSystemError: \nLast error:\nrecv: No route to host",
    "timeout": "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE)",
}


@pytest.mark.release_except("remote")
@pytest.mark.parametrize("cause", NETWORK_FAULTS.values(), ids=list(NETWORK_FAULTS))
def test_a_worker_that_nccl_aborts_after_a_network_fault_is_retried(store, caplog, cause):
    def trainer(job):
        return abort_as_torchs_watchdog(cause) if job.run.attempt == 1 else job.run.attempt

    assert train(LocalBackend(2), store, trainer) == 2
    assert "SIGABRT after it lost its connection" in caplog.text and cause.splitlines()[0] in caplog.text


@pytest.mark.release_except("assertion")
@pytest.mark.parametrize(
    "cause",
    ["CUDA error: device-side assert triggered", "ncclSystemError: cannot create /dev/shm/nccl-a1"],
    ids=["assertion", "shm"],
)
def test_any_other_abort_is_not_retried_and_gives_its_reason(store, caplog, cause):
    def trainer(job):
        print("An earlier ncclRemoteError was caught and logged.", file=sys.stderr)
        abort_as_torchs_watchdog(cause)

    with pytest.raises(WorkerError, match=f"killed by SIGABRT\\. .*{cause}"):
        train(LocalBackend(), store, trainer)
    assert "retry" not in caplog.text


def test_an_exception_of_the_users_is_not_retried(store, tmp_path):
    def trainer(job):
        (tmp_path / f"attempt-{job.run.attempt}").touch()
        raise ConnectionResetError("the user's database has gone")

    with pytest.raises(WorkerError, match="the user's database"):
        train(LocalBackend(), store, trainer)
    assert [file.name for file in tmp_path.glob("attempt-*")] == ["attempt-1"]


def test_a_fit_whose_data_could_not_be_read_for_a_while_is_retried(regression, store, monkeypatch, caplog):
    folder, real_open = regression.paths["train_path"], files.Storage.open

    def open_on_a_bad_mount(self, *arguments):
        if store.exists(f"{store.get_run_path('mine')}/run.json") and "retry 1 of 2" not in caplog.text:
            raise OSError(errno.EIO, "The mount is down")
        return real_open(self, *arguments)

    expected = Torch().estimator(store=store).fit_on_parquet(train_path=folder)
    monkeypatch.setattr(retries, "READ_PAUSES", lambda attempt: 0)
    monkeypatch.setattr(files.Storage, "open", open_on_a_bad_mount)
    model = Torch().estimator(store=store, run_id="mine").fit_on_parquet(train_path=folder)
    assert "failed 6 times" in caplog.text
    assert Torch().weights(model.getModel()).tolist() == Torch().weights(expected.getModel()).tolist()


class Shrinking(LocalBackend):
    """A cluster that has ``slots[n]`` slots for launch ``n``. Each launch ends in the next of ``errors``."""

    def __init__(self, num_proc, slots, errors):
        super().__init__(num_proc)
        self.slots, self.errors, self.sizes = slots, errors, []

    def available_size(self, least, most):
        return min(most, self.slots[len(self.sizes)])

    def run(self, fn, args=(), kwargs=None, env=None):
        self.sizes.append(self.num_processes())
        if len(self.sizes) <= len(self.errors):
            raise self.errors[len(self.sizes) - 1]
        return super().run(fn, args, kwargs, env)


@pytest.fixture
def shrinking(monkeypatch):
    monkeypatch.setattr("horovod_spark_ext.launch.restarts.available_size", Shrinking.available_size)
    return Shrinking


def losses(count):
    return [WorkerLostError("Worker rank 1 is gone.", 1) for _ in range(count)]


@pytest.mark.parametrize(("params", "launches"), [({}, 3), ({"max_retries": 0}, 1), ({"max_retries": 4}, 5)])
def test_max_retries_bounds_the_launches_and_the_error_says_how_to_go_on(
    shrinking, regression, store, params, launches
):
    backend = shrinking(2, [], losses(9))
    with pytest.raises(WorkerError, match=r"(?s)rank 1 is gone.*No retry is left.*run_id='mine'") as caught:
        Torch().estimator(backend=backend, store=store, run_id="mine", **params).fit_on_parquet(
            **regression.paths
        )
    assert (backend.sizes, caught.value.rank) == ([2] * launches, 1)


@pytest.mark.parametrize(("least", "sizes"), [(None, [4, 4, 4]), (2, [3, 2, 4])])
def test_only_with_min_num_proc_does_each_start_take_the_slots_that_there_are(
    shrinking, regression, store, least, sizes
):
    backend = shrinking(4, [3, 2, 9], losses(3))
    with pytest.raises(WorkerError, match="No retry is left"):
        Torch().estimator(backend=backend, store=store, min_num_proc=least).fit_on_parquet(**regression.paths)
    assert backend.sizes == sizes


def test_a_restart_that_counted_a_lost_slot_starts_again_with_fewer_workers(shrinking, store, caplog):
    backend = shrinking(2, [2, 2, 1], [*losses(1), TimeoutError("Only 0 of 2 workers started")])
    sizes = train(backend, store, lambda job: (job.workers, worker_context.size()), 1, min_num_proc=1)
    assert (sizes, backend.sizes) == ((1, 1), [2, 2, 1])
    assert "goes on with 1 workers in place of 2" in caplog.text


def test_a_start_that_times_out_on_as_many_slots_as_before_is_not_retried(shrinking, store):
    backend = shrinking(2, [2, 2], [TimeoutError("Only 0 of 2 workers started")])
    with pytest.raises(TimeoutError, match="Only 0 of 2"):
        train(backend, store, print, min_num_proc=1)
    assert backend.sizes == [2]


def test_min_num_proc_above_the_workers_is_refused_before_anything_is_written(regression, store, tmp_path):
    estimator = Torch().estimator(backend=LocalBackend(2), store=store, min_num_proc=3)
    with pytest.raises(ValueError, match="min_num_proc=3 is more than the 2 workers"):
        estimator.fit_on_parquet(**regression.paths)
    assert list(tmp_path.glob("store/*")) == []


def test_start_timeout_ends_the_wait_for_workers_that_never_come(regression, store, tmp_path):
    sleeper = tmp_path / "python"
    sleeper.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" -c "import os; os.read(0, 1 << 20); os.read(0, 1)"\n'
    )
    sleeper.chmod(0o755)
    estimator = Torch().estimator(backend=LocalBackend(2, executable=sleeper), store=store, start_timeout=0.3)
    with pytest.raises(TimeoutError, match=r"Only 0 of 2 workers started within 0\.3 s"):
        estimator.fit_on_parquet(**regression.paths)


def test_start_timeout_also_holds_for_a_backend_of_the_users(regression, store):
    estimator = Torch().estimator(backend=jobs.OwnProcesses(2, started=1), store=store, start_timeout=0.3)
    with pytest.raises(RuntimeError, match=r"1 of its processes came within 0\.3 s"):
        estimator.fit_on_parquet(**regression.paths)


@pytest.mark.parametrize(("given", "expected"), [({}, 7260), ({"timeout": 90}, 90)])
def test_ranks_wait_for_each_other_as_long_as_stall_timeout_allows(store, given, expected):
    backend = LocalBackend(**given)
    assert train(backend, store, lambda job: worker_context.current().timeout, stall_timeout=7200) == expected


def test_stall_timeout_warns_where_no_supervisor_can_watch(regression, store):
    with pytest.warns(UserWarning, match="stall_timeout has no effect"):
        Torch().estimator(store=store, stall_timeout=5).fit_on_parquet(**regression.paths)


def raised(rank, error):
    return Failure.from_exception(rank, error, str)


PEER_GONE = RuntimeError("[gloo/transport/tcp/pair.cc:553] Connection closed by peer")


@pytest.mark.parametrize(
    ("failures", "problems", "rank", "is_retried"),
    [
        (lambda: [raised(0, PEER_GONE), Failure.from_exit_code(1, -signal.SIGKILL)], [], 1, True),
        (lambda: [raised(0, KeyError("new words")), Failure.from_exit_code(1, -signal.SIGTERM)], [], 1, True),
        (lambda: [raised(0, PEER_GONE), Failure.from_exit_code(1, -signal.SIGSEGV)], [], 1, False),
        (lambda: [raised(0, PEER_GONE), raised(1, MemoryError())], [], 1, False),
        (lambda: [raised(1, KeyError())], [Problem("ExecutorLostFailure", is_loss=True)], 1, False),
        (lambda: [raised(1, PEER_GONE)], [], 1, True),
        (list, [Problem("ExecutorLostFailure", is_loss=True)], 0, True),
        (lambda: [Failure.from_exit_code(1, -signal.SIGABRT)], [Problem("Lost", is_loss=True)], 0, True),
        (
            lambda: [Failure.from_exit_code(0, -signal.SIGABRT, "ncclRemoteError"), raised(1, KeyError())],
            [],
            1,
            False,
        ),
        (lambda: [Failure(0, "", is_loss=True, is_orphan=True)], [Problem("cancelled")], None, False),
    ],
    ids=[
        "kill",
        "kill seen late",
        "crash",
        "exception",
        "exception first",
        "network",
        "executor",
        "abort",
        "abort for a peer's exception",
        "cancel",
    ],
)
def test_only_a_loss_from_outside_is_worth_a_retry(failures, problems, rank, is_retried):
    error = launch_error(failures(), problems, any_result=False)
    assert (getattr(error, "rank", None), isinstance(error, WorkerLostError)) == (rank, is_retried)
