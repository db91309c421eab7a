"""Fits that a test can watch and disturb. Workers import this, so it imports no framework."""

import contextlib
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

import horovod_spark_ext
from tests.contract.loaders import PlainLoader
from tests.launch.jobs import wait_for


def frame_of(spark, x, y):
    rows = list(zip(x.tolist(), y.tolist(), strict=True))
    return spark.createDataFrame(rows, "x array<float>, y float")


def watched(folder, pause_after=None):
    """A loader that notes its training rows and what its worker listens on.

    In the first launch, every rank waits for ever once it has trained for `pause_after` steps.
    """

    class Watched(PlainLoader):
        given = 0

        def _iterate(self):
            rank, size = horovod_spark_ext.rank(), horovod_spark_ext.size()
            for batch in super()._iterate():
                if self.name == "train":
                    if self.given == 0:
                        Path(folder, f"listeners-{rank}").write_text(json.dumps(listeners()))
                    if self.given == pause_after and not Path(folder, f"paused-{rank}").exists():
                        pause(folder)
                    self.given += 1
                    rows = [round(value * 64) for value in batch["x"][:, 0].tolist()]
                    with Path(folder, f"rows-{size}-{rank}").open("a") as notes:
                        print(json.dumps(rows), file=notes)
                yield batch

    return Watched


def steps_in(folder, size):
    """The rows of each step that `size` workers took together."""
    notes = [Path(folder, f"rows-{size}-{rank}").read_text().splitlines() for rank in range(size)]
    return [[row for line in lines for row in json.loads(line)] for lines in zip(*notes, strict=False)]


def listeners_in(folder, size):
    return [json.loads(Path(folder, f"listeners-{rank}").read_text()) for rank in range(size)]


def listeners():
    """The address, port and device, if it is bound to one, of each socket on which this process listens."""
    found = []
    for each in psutil.Process().net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN:
            with socket.fromfd(each.fd, each.family, each.type) as listener:
                device = listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
            found.append(
                [each.laddr.ip.removeprefix("::ffff:"), each.laddr.port, device.strip(b"\0").decode()]
            )
    return found


def pause(folder):
    """Note this worker's process and its executor's, and wait to be stopped."""
    executor = next(each for each in psutil.Process().parents() if "--executor-id" in each.cmdline())
    draft = Path(folder, f"draft-{os.getpid()}")
    draft.write_text(f"{os.getpid()} {executor.pid}")
    draft.rename(Path(folder, f"paused-{horovod_spark_ext.rank()}"))
    time.sleep(600)


def in_background(call):
    """A future. Nothing waits for its thread, so a test that fails still gets to stop its cluster."""
    pool = ThreadPoolExecutor(1)
    outcome = pool.submit(call)
    pool.shutdown(wait=False)
    return outcome


def disturbed(call, folder, size, strike):
    """The outcome of `call`, when `strike` gets the executor of the last rank once all have paused."""
    marks = [Path(folder, f"paused-{rank}") for rank in range(size)]
    outcome = in_background(call)
    wait_for(lambda: outcome.done() or all(mark.exists() for mark in marks), 400)
    if outcome.done():
        raise AssertionError(f"It ended undisturbed, with {outcome.result()}")
    pids = [[int(word) for word in mark.read_text().split()] for mark in marks]
    workers = [psutil.Process(worker) for worker, _ in pids]
    strike(psutil.Process(pids[-1][1]))
    try:
        return outcome.result()
    finally:
        wait_for(lambda: not any(_runs(worker) for worker in workers), 30)


def supervisors_among(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if "horovod_spark_ext.launch.supervisor" in process.cmdline():
                found.append(process)
    return found


def _runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
