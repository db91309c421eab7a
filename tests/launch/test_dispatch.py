"""A fit's launch on every kind of backend."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.runtime import worker_context
from tests.contract.frameworks import Torch
from tests.launch import jobs
from tests.launch.jobs import launch

fsspec.register_implementation("appendless", jobs.SequentialFileSystem, clobber=True)


def test_a_backend_that_calls_in_the_driver_leaves_the_driver_as_it_was(tmp_path):
    before = dict(os.environ)
    [result] = launch(jobs.InDriver(), jobs.describe, tmp_path, "EXTRA", env={"EXTRA": "1"})
    assert (result["pid"], result["size"], result["in_driver"]) == (os.getpid(), 1, True)
    assert result["env"] == {"EXTRA": None}
    assert dict(os.environ) == before
    assert worker_context.find() is None
    assert list(tmp_path.iterdir()) == []


BOTH_INSIDE = threading.Barrier(2)


def meet_and_return(value):
    context = worker_context.current()
    BOTH_INSIDE.wait(30)
    return value, context is worker_context.current()


def test_two_threads_can_run_in_the_driver_at_once(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda name: launch(jobs.InDriver(), meet_and_return, tmp_path / name, name), "ab")
    assert list(results) == [[("a", True)], [("b", True)]]


def test_an_exception_in_the_driver_is_a_worker_error_too(tmp_path):
    with pytest.raises(WorkerError, match="rank 0") as caught:
        launch(jobs.InDriver(), jobs.raise_key_error, tmp_path)
    assert isinstance(caught.value.__cause__, KeyError)
    assert "in raise_key_error" in caught.value.traceback


class ReadsEnvWhenUnpickled:
    def __reduce__(self):
        return os.getenv, ("FRAMEWORK",)


@pytest.mark.parametrize("backend", [jobs.OwnProcesses(), LocalBackend(2)], ids=["foreign", "local"])
def test_any_backend_gives_ranks_env_output_and_logs(tmp_path, capsys, backend):
    def job(framework):
        print("hello from", os.environ["RANK"])
        return framework, jobs.describe()["peers"], worker_context.rank()

    folder = tmp_path / "run [1]::*?"
    results = launch(backend, job, folder, ReadsEnvWhenUnpickled(), env={"FRAMEWORK": "torch"})
    assert results == [("torch", ["rank 0", "rank 1"], rank) for rank in (0, 1)]
    assert sorted(capsys.readouterr().out.splitlines()) == [f"[{r}]<stdout>:hello from {r}" for r in (0, 1)]
    logs = {file.name: file.read_text() for file in folder.iterdir()}
    assert logs == {f"rank-{rank}.log": f"hello from {rank}\n" for rank in (0, 1)}


def test_a_failure_under_a_foreign_backend_stops_the_other_ranks(tmp_path):
    with pytest.raises(WorkerError, match=r"rank 1 .* KeyError"):
        launch(jobs.OwnProcesses(), jobs.misbehave, tmp_path / "mail", tmp_path, jobs.raise_key_error)
    assert jobs.survivors(tmp_path) == []


def test_a_backend_that_starts_too_few_processes_is_named_and_does_not_hang(tmp_path, monkeypatch):
    monkeypatch.setenv("HOROVOD_SPARK_START_TIMEOUT", "0.2")
    with pytest.raises(RuntimeError, match=r"num_processes\(\) is 2, but 1 of its processes came"):
        launch(jobs.OwnProcesses(claimed=2, started=1), print, tmp_path)


def test_a_backend_that_never_calls_the_function_is_an_error(tmp_path):
    class Idle(jobs.InDriver):
        def run(self, fn, args=(), env=None):
            return [None]

    with pytest.raises(RuntimeError, match=r"Idle\.run returned when 0 of 1 workers had finished"):
        launch(Idle(), print, tmp_path)


def test_a_backend_that_starts_too_many_processes_is_named_and_does_not_hang(tmp_path):
    with pytest.raises(RuntimeError, match=r"num_processes\(\) is 2, but 3 of its processes came"):
        launch(jobs.OwnProcesses(claimed=2, started=3), time.sleep, tmp_path, 600)


def test_a_subclass_is_called_through_its_own_run(tmp_path):
    assert launch(jobs.Wrapping(), os.getenv, tmp_path, "PREPARED") == ["yes"]


@pytest.mark.parametrize("backend", [LocalBackend(), jobs.Wrapping()], ids=["built in", "subclass"])
def test_a_fit_has_one_channel(tmp_path, backend):
    [folders] = launch(backend, os.listdir, tmp_path, tmp_path)
    assert len(folders) == 1


def test_a_subclass_may_run_workers_twice_or_from_another_thread(tmp_path):
    class WarmsUp(jobs.Wrapping):
        def run(self, fn, args=(), kwargs=None, env=None):
            assert super().run(worker_context.size) == [1]
            return super().run(fn, args, kwargs, env)

    class Threaded(LocalBackend):
        def run(self, fn, args=(), kwargs=None, env=None):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(super().run, fn, args, kwargs, env).result()

    for backend in (WarmsUp(), Threaded()):
        assert launch(backend, abs, tmp_path, -3) == [3]
    assert list(tmp_path.iterdir()) == []


def test_a_file_system_with_no_append_works_and_its_option_stays_secret(tmp_path, capsys):
    def job():
        token = worker_context.current().channel.fs.token
        print("using", token, jobs.describe()["peers"])
        for pid in (os.getpid(), os.getppid()):
            process = jobs.psutil.Process(pid)
            assert token not in str((process.cmdline(), process.environ()))
        if worker_context.rank() == 1:
            raise PermissionError(f"refused {token}")

    with pytest.raises(WorkerError, match=r"PermissionError: refused \*\*\*") as caught:
        launch(LocalBackend(2), job, f"appendless://{tmp_path}", storage_options={"token": "open-sesame"})
    screen = capsys.readouterr()
    assert "[1]<stdout>:using *** ['rank 0', 'rank 1']" in screen.out
    logs = [file.read_text() for file in tmp_path.iterdir()]
    assert "sesame" not in str([screen, logs, caught.value, caught.value.__cause__])


@pytest.mark.parametrize("backend", [LocalBackend(), jobs.Wrapping()], ids=["built in", "subclass"])
def test_a_fits_variables_reach_its_workers_and_not_the_store(tmp_path, backend):
    def job():
        return os.environ["API_KEY"], [file.read_bytes() for file in tmp_path.glob("*/job*")]

    [(key, jobs)] = launch(backend, job, tmp_path, env={"API_KEY": "sesame"})
    assert key == "sesame" and jobs
    assert not any(b"sesame" in each for each in jobs)


def test_a_store_error_on_the_driver_does_not_quote_the_option(tmp_path):
    with pytest.raises(OSError, match=r"token \*\*\* was refused"):
        launch(LocalBackend(), print, f"appendless://{tmp_path}", storage_options={"token": "wrong-word"})


@pytest.mark.parametrize("backend", [LocalBackend, object(), 2])
def test_what_is_not_a_backend_is_refused(backend, regression):
    with pytest.raises(TypeError, match=r"run\(fn, args, env\) and num_processes\(\)"):
        Torch().estimator(backend=backend).fit_on_parquet(**regression.paths)
