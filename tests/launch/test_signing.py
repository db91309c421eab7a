"""Whoever can write to a launch's folder, but lacks its secret, cannot have a pickle loaded."""

import os
import pickle
import shutil
import struct
import time
from pathlib import Path

import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.runtime import signing, worker_context
from tests.contract.frameworks import Torch
from tests.launch import jobs

REFUSAL = r"The file '{}' in .* does not carry this launch's signature, so it was not loaded"


class MakesFolder:
    """Unpickling this is the code that must not run."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def forge(file, mark):
    """A message of the right form, signed with all that someone without the secret knows."""
    signed = signing.sign(pickle.dumps(MakesFolder(mark)), signing.NO_SECRET + file.name.encode())
    file.write_bytes(struct.pack("<Q", len(signed)) + signed)


def replace_with_plain_pickle(file, mark):
    file.write_bytes(pickle.dumps(MakesFolder(mark)))


def flip_one_bit(file, mark):
    data = file.read_bytes()
    file.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


def copy_another_ranks(file, mark):
    shutil.copy(file.with_suffix(".1"), file)


class Meddled(jobs.OwnProcesses):
    """A backend after whose workers somebody changes the store."""

    def __init__(self, meddle):
        super().__init__()
        self._meddle = meddle

    def run(self, fn, args=(), env=None):
        replies = super().run(fn, args, env)
        self._meddle()
        return replies


def test_a_fit_whose_job_file_was_changed_runs_no_code_and_says_why(regression, store, tmp_path):
    class ChangesJob(LocalBackend):
        def run(self, fn, args=(), kwargs=None, env=None):
            forge(next(tmp_path.glob("store/**/mail-*/job")), tmp_path / "ran")
            return super().run(fn, args, kwargs, env)

    with pytest.raises(WorkerError, match=REFUSAL.format("job")):
        Torch().estimator(backend=ChangesJob(keep_warm=0), store=store).fit_on_parquet(**regression.paths)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("change", [forge, replace_with_plain_pickle, flip_one_bit, copy_another_ranks])
@pytest.mark.release_except("forge")
def test_a_changed_result_file_runs_no_code_and_says_why(tmp_path, change):
    def meddle():
        change(next(tmp_path.glob("mail-*/result.0")), tmp_path / "ran")
        clock.start()  # A file of the wrong length is first taken for one that is still arriving.

    clock = jobs.FastClock(tmp_path)
    with clock.injected(), pytest.raises(RuntimeError, match=REFUSAL.format(r"result\.0")):
        jobs.launch(Meddled(meddle), worker_context.rank, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["failure.0", "problem.0", "member.0", "status.1.0", "output.1.0", "control"]
)
@pytest.mark.release_except("failure.0")
def test_a_forged_message_runs_no_code_and_ends_the_launch(tmp_path, name):
    def job():
        folder = Path(worker_context.current().channel.location)
        while True:  # The driver overwrites its control message.
            forge(tmp_path / name, tmp_path / "ran")
            (tmp_path / name).rename(folder / name)
            time.sleep(1)

    with pytest.raises(RuntimeError, match=REFUSAL.format(name)):
        jobs.launch(LocalBackend(), job, tmp_path / "mail")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", [LocalBackend(), jobs.Wrapping()], ids=["built in", "subclass"])
def test_the_secret_is_in_no_file_command_line_variable_or_result(tmp_path, backend):
    def job():
        channel = worker_context.current().channel
        processes = (jobs.psutil.Process(), jobs.psutil.Process().parent())
        places = [file.read_bytes() for file in tmp_path.glob("*/*")]
        places += [os.fsencode(str((each.cmdline(), each.environ()))) for each in processes]
        assert not any(channel.secret in place or channel.secret.hex().encode() in place for place in places)
        return channel.secret == signing.NO_SECRET, channel.secret

    assert jobs.launch(backend, job, tmp_path) == [(False, signing.NO_SECRET)]


def test_workers_accept_what_their_own_launch_signed_and_nothing_else():
    def job(foreign):
        own = signing.sign(f"from {worker_context.rank()}".encode())
        peers = worker_context.current().exchange("signed", own.hex())
        for signed in foreign:
            with pytest.raises(signing.SignatureError):
                signing.verify(signed)
        return own, [signing.verify(bytes.fromhex(each)) for each in peers]

    outside = signing.sign(b"from the driver")
    assert signing.verify(outside) == b"from the driver"
    [(earlier, _)] = LocalBackend().run(job, ([outside, b""],))
    assert [seen for _, seen in LocalBackend(2).run(job, ([earlier],))] == [[b"from 0", b"from 1"]] * 2
