"""The faults as workers commit them. Workers import this, so it imports no framework."""

import contextlib
import errno
import json
import os
import random
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from fsspec import AbstractFileSystem, register_implementation
from fsspec.implementations.local import LocalFileSystem

import horovod_spark_ext
from horovod_spark_ext.stores.store import FilesystemStore
from tests.contract.loaders import PlainLoader
from tests.stores.sequential_fs import TOKEN, SequentialFileSystem


@dataclass(frozen=True)
class Trap:
    """Calls ``strike(folder)`` when ``rank`` asks for the batch after ``batches``, in ``times`` attempts."""

    folder: Path
    strike: object
    rank: int
    batches: int
    times: int = 1
    in_validation: bool = False

    def spring(self):
        for number in range(self.times):
            try:
                (self.folder / f"struck-{number}").touch(exist_ok=False)
            except FileExistsError:
                continue
            self.strike(self.folder)
            return

    def loader_class(self):
        trap = self

        class Trapped(PlainLoader):
            drawn = 0

            def _iterate(self):
                mark(trap.folder, psutil.Process(), psutil.Process().parent())
                is_aimed = (
                    horovod_spark_ext.rank() == trap.rank and ("val" in self.name) == trap.in_validation
                )
                for batch in super()._iterate():
                    if is_aimed and self.drawn == trap.batches:
                        trap.spring()
                    self.drawn += 1
                    if horovod_spark_ext.rank() == 0 and "val" not in self.name:
                        with (trap.folder / "drawn").open("a") as tally:
                            tally.write(".")
                    yield batch

        return Trapped


def mark(folder, *processes):
    """Note processes that must not outlive their launch."""
    for process in processes:
        (folder / f"process-{process.pid}").write_text(str(process.create_time()))


def kill_worker(folder):
    os.kill(os.getpid(), signal.SIGKILL)


def terminate_worker(folder):
    os.kill(os.getpid(), signal.SIGTERM)


def terminate_group(folder):
    os.killpg(0, signal.SIGTERM)


def terminate_and_hang(folder):
    terminate_worker(folder)
    hang(folder)


def freeze_worker(folder):
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_host(folder):
    os.killpg(0, signal.SIGSTOP)  # The group is this worker and its supervisor.


def hang(folder):
    time.sleep(3600)


def raise_error(folder):
    raise ZeroDivisionError("the user's bug")


def kill_supervisor(folder):
    psutil.Process().parent().kill()
    hang(folder)


def _task(folder):
    """The process that holds the supervisor's standard input. After a warm start it is not its parent."""
    supervisor = psutil.Process().parent()
    pipe = os.readlink(f"/proc/{supervisor.pid}/fd/0")
    driver = psutil.Process(int((folder / "driver").read_text()))
    for process in set(driver.children(recursive=True)) - {supervisor, *supervisor.children(recursive=True)}:
        with contextlib.suppress(FileNotFoundError):
            if any(
                os.path.realpath(each).endswith(pipe) for each in Path(f"/proc/{process.pid}/fd").iterdir()
            ):
                return process
    raise LookupError("no task holds this worker")


def _executor(folder):
    own = _task(folder) if "RANK" in os.environ else psutil.Process()  # Staging runs in the task itself.
    return next(each for each in own.parents() if each.name() == "java")


def kill_task(folder):
    _task(folder).kill()
    time.sleep(1)


def kill_executor(folder):
    _executor(folder).kill()
    time.sleep(1)


def terminate_executor(folder):
    _executor(folder).terminate()
    time.sleep(1)


def decommission_executor(folder):
    _executor(folder).send_signal(signal.SIGPWR)
    time.sleep(1)


def freeze_executor(folder):
    (folder / "frozen").write_text(str(_executor(folder).pid))
    _executor(folder).suspend()


def kill_driver(folder):
    os.kill(int((folder / "driver").read_text()), signal.SIGKILL)


def kill_driver_and_hang(folder):
    kill_driver(folder)
    hang(folder)


def interrupt_driver(folder):
    os.kill(int((folder / "driver").read_text()), signal.SIGINT)
    time.sleep(1)  # A small fit would finish before the driver has asked for a checkpoint.


def interrupt_driver_twice(folder):
    interrupt_driver(folder)
    interrupt_driver(folder)
    hang(folder)


def kill_while_writing(part):
    """The worker dies half way through the next checkpoint that goes to a folder whose name has ``part``."""

    def strike(folder):
        write = AbstractFileSystem.pipe_file

        def write_half(fs, path, value, **options):
            is_aimed = part in Path(path).parent.name
            write(fs, path, value[: len(value) // 2] if is_aimed else value, **options)
            if is_aimed:
                kill_worker(folder)

        AbstractFileSystem.pipe_file = write_half

    return strike


def fill_disk(folder):
    with (folder / "store" / "ballast").open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(4096))
        except OSError as error:
            assert error.errno == errno.ENOSPC


def trouble(code, *, seconds=3600, share=1.0, writes_only=False):
    """From now on, ``share`` of the calls to a ``TroubledStore`` fail, in every process."""

    def strike(folder):
        (folder / "draft").write_text(json.dumps([code, time.time() + seconds, share, writes_only]))
        (folder / "draft").rename(folder / "trouble")

    return strike


class TroubledFileSystem(SequentialFileSystem):
    protocol = "troubled"
    _dice = random.Random(0)

    def _fail(self, path, is_write=False):
        folder = Path(self._strip_protocol(path).rpartition("/store")[0])
        try:
            code, until, share, writes_only = json.loads((folder / "trouble").read_text())
        except FileNotFoundError:
            return
        if time.time() < until and (is_write or not writes_only) and self._dice.random() < share:
            (folder / "refused").touch()
            raise OSError(code, os.strerror(code), path)

    def ls(self, path, detail=True, **kwargs):
        self._fail(path)
        return super().ls(path, detail)

    def _open(self, path, mode="rb", **kwargs):
        self._fail(path, is_write=mode == "wb")
        return super()._open(path, mode)

    def _rm(self, path):
        self._fail(path)
        super()._rm(path)

    def mv(self, source, target, **kwargs):
        self._fail(source)
        LocalFileSystem().mv(source, target)


register_implementation("troubled", TroubledFileSystem, clobber=True)


class TroubledStore(FilesystemStore):
    def __init__(self, folder):
        super().__init__(f"troubled://{folder}", storage_options={"token": TOKEN})
