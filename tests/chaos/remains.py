"""What a fit has left behind: its processes and its run's files."""

import contextlib
import hashlib
import json
import time
import zipfile

import psutil


def strays(folder, patience):
    """The processes that `strikes.mark` has noted in `folder`, and that run after `patience` seconds."""
    return lasting(lambda: list(_running(folder)), patience)


def lasting(find, patience):
    deadline = time.monotonic() + patience
    while (found := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found


def _running(folder):
    for mark in folder.glob("process-*"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(int(mark.name.removeprefix("process-")))
            if str(process.create_time()) == mark.read_text() and process.status() != psutil.STATUS_ZOMBIE:
                yield process


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def check_whole(run):
    """Each of the run's checkpoints is whole. A killed writer's hidden draft is none of them."""
    for file in (run / "recovery").rglob("[!.]*"):
        if file.is_file():
            assert hashlib.sha256(file.read_bytes()).hexdigest() in file.name, f"{file.name} is torn"
    for plain in run.glob("checkpoint*"):
        with zipfile.ZipFile(plain) as archive:
            assert archive.testzip() is None, f"{plain.name} is torn"


def check_finished_run(run):
    assert json.loads((run / "run.json").read_text())["finished"]
    assert any(each.is_file() for each in (run / "recovery").iterdir()), "no checkpoint is left"
    assert len(list(run.glob("checkpoint*"))) == 1
    check_whole(run)
    litter = [path for each in (".*.tmp", "recovery/**/.*", "mail-*", "lease.*") for path in run.rglob(each)]
    assert not litter, f"left behind: {litter}"


def check_parts(run):
    """The folders of a sharded run hold what its manifests name, and nothing else."""
    manifests = [each for each in (run / "recovery").iterdir() if each.is_file()]
    needed = {run / name for each in manifests for name in json.loads(each.read_text())["parts"]}
    assert needed == set((run / "recovery").glob("*/*")), "a part is missing or left over"
