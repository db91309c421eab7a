"""Functions for workers to run, and backends that a user might write. Importing this is cheap."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
from fsspec import AbstractFileSystem

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.launch.driver import run_workers
from horovod_spark_ext.launch.spec import options_of
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.timing import Clock, launch_clock


def launch(backend, function, folder, *args, storage_options=None, env=None, **options):
    """Call ``backend.run`` as a fit does, with the launch's files in ``folder``."""
    channel = Channel(str(folder), storage_options)
    spec = replace(options_of(backend), env={}, **options).spec(channel, backend.num_processes(), env)
    return run_workers(backend, partial(function, *args), spec, None)


class FastClock(Clock):
    """A clock for every process of the launches in a ``with clock.injected()`` block.

    It stands still until some process calls ``start``, so no limit depends on how fast workers come up. Then
    it jumps by ``jump`` seconds, and runs at ``speed`` times the real rate.
    """

    def __init__(self, folder, speed=30, jump=0):
        self._mark, self._speed, self._jump = Path(folder, "clock-started"), speed, jump

    def start(self):
        with contextlib.suppress(FileExistsError):
            self._mark.touch(exist_ok=False)

    def monotonic(self):
        try:
            return self._jump + (time.time() - self._mark.stat().st_mtime) * self._speed
        except FileNotFoundError:
            return 0.0

    def sleep(self, seconds):
        time.sleep(self._real(seconds))

    def wait(self, event, seconds):
        return event.wait(self._real(seconds))

    def injected(self):
        return worker_context.bound(launch_clock, self)

    def _real(self, seconds):
        return max(seconds / self._speed, min(seconds, 0.05))


class InDriver:
    def num_processes(self):
        return 1

    def run(self, fn, args=(), env=None):
        return [fn(*args)]


class OwnProcesses:
    """Starts processes with no rank variables, and ignores env."""

    def __init__(self, claimed=2, started=2):
        self.claimed, self.started = claimed, started

    def num_processes(self):
        return self.claimed

    def run(self, fn, args=(), env=None):
        with multiprocessing.get_context("spawn").Pool(self.started) as pool:
            return pool.starmap(fn, [args] * self.started, chunksize=1)


class Wrapping(LocalBackend):
    """A subclass that puts code of its own around the function."""

    def run(self, fn, args=(), kwargs=None, env=None):
        def prepared(*args):
            os.environ["PREPARED"] = "yes"
            return fn(*args)

        return super().run(prepared, args, kwargs, env)


class SequentialFileSystem(AbstractFileSystem):
    """Needs a token, and can neither append nor rename."""

    protocol = "appendless"
    root_marker = "/"

    def __init__(self, token):
        super().__init__()
        self.token = token

    def _open(self, path, mode="rb", **kwargs):
        if self.token != "open-sesame":
            raise PermissionError(f"token {self.token} was refused")
        assert mode in ("rb", "wb")
        return open(path, mode)

    def ls(self, path, detail=True, **kwargs):
        assert not detail
        return [f"{path}/{name}" for name in os.listdir(path)]

    def info(self, path, **kwargs):
        return {"name": path, "size": os.stat(path).st_size, "type": "file"}

    def cat_file(self, path, start=None, end=None, **kwargs):
        with self._open(path) as file:
            return file.read()

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rm_file(self, path):
        os.remove(path)

    def rmdir(self, path):
        os.rmdir(path)


def describe(*names):
    context = worker_context.current()
    return {
        "rank": context.rank,
        "size": context.size,
        "local_rank": context.local_rank,
        "host": context.host,
        "threads": context.threads,
        "in_driver": context.in_driver,
        "pid": os.getpid(),
        "peers": context.exchange("who", f"rank {context.rank}"),
        "env": {name: os.environ.get(name) for name in names},
        "heavy_modules": sorted({"pyspark", "pandas", "torch"} & sys.modules.keys()),
    }


def start_family(folder):
    """Start a detached child, note both ids and the supervisor's, and wait until every rank has."""
    context = worker_context.current()
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    Path(folder, f"pids-{context.rank}").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    context.exchange("family", "")
    Path(folder, f"ready-{context.rank}").touch()


def misbehave(folder, action):
    """Rank 1 prints a line and calls ``action``. The others would sleep for ten minutes."""
    start_family(folder)
    if worker_context.rank() == 1:
        print("last words")
        action()
    time.sleep(600)


def raise_key_error():
    raise KeyError("second batch")


def kill_own_task():
    psutil.Process().parent().parent().kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def survivors(folder):
    """The processes noted by ``start_family`` that still run."""
    pids = [int(pid) for file in Path(folder).glob("pids-*") for pid in file.read_text().split()]
    assert len(pids) == 6
    return [pid for pid in pids if _runs(pid)]


def _runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
