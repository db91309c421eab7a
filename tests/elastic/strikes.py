"""Notices that a worker sends from inside its fit. Workers import this, so it imports no framework."""

import json
import os
import signal
import time
from pathlib import Path

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend
from tests.contract.loaders import PlainLoader


def to_worker():
    os.kill(os.getpid(), signal.SIGTERM)


def to_supervisor():
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(0.3)


def to_group():
    os.killpg(0, signal.SIGTERM)


def ctrl_c(times=1, then_sleep=1.0):
    """Make a strike that interrupts the process that calls this."""
    driver = os.getpid()

    def strike():
        for _ in range(times):
            os.kill(driver, signal.SIGINT)
            time.sleep(0.5)
        time.sleep(then_sleep)

    return strike


def is_first(mark):
    """Whether nobody has come to this mark before."""
    try:
        Path(mark).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def noting(folder, strike=None, batch=3, *, of="train", times=1, pause=0.0, slow_up_to=99):
    """A loader that notes its training rows. The last rank calls `strike` in a launch's `batch`, from 1."""

    class Noting(PlainLoader):
        given = 0

        def _iterate(self):
            rank, size = horovod_spark_ext.rank(), horovod_spark_ext.size()
            for each in super()._iterate():
                self.given += 1
                if self.name == "train":
                    rows = [round(value * 64) for value in each["x"][:, 0].tolist()]
                    with Path(folder, f"rows-{rank}").open("a") as notes:
                        print(json.dumps([os.getpid(), size, rows]), file=notes)
                    time.sleep(pause * (size <= slow_up_to))
                is_due = strike and (self.name, self.given, rank) == (of, batch, size - 1)
                if is_due and any(is_first(Path(folder, f"struck-{number}")) for number in range(times)):
                    strike()
                yield each

    return Noting


def notes_in(folder, rank=0):
    return [json.loads(line) for line in Path(folder, f"rows-{rank}").read_text().splitlines()]


def rows_in(folder, rank=0):
    """A rank's rows of each step, in all launches."""
    return [rows for _, _, rows in notes_in(folder, rank)]


def launches_in(folder):
    """The workers and the steps of each launch."""
    launches = {}
    for pid, size, _ in notes_in(folder):
        launches[pid] = size, launches.get(pid, (0, 0))[1] + 1
    return list(launches.values())


def train_fn(ctx, dropout=0.3):
    """The contract's regression, in a loop that would swallow an ordinary exception."""
    import contextlib

    import torch

    from tests.torch_api.networks import zero_linear

    network = ctx.prepare(zero_linear(3, True, dropout))
    optimizer = torch.optim.SGD(network.parameters(), 0.02, 0.5)
    ctx.track(model=network, optimizer=optimizer)
    for _ in ctx.epochs():
        with contextlib.suppress(Exception):
            for batch in ctx.train_batches():
                optimizer.zero_grad()
                ctx.backward(loss := (network(batch["x"]).squeeze(-1) - batch["y"]).square().mean())
                optimizer.step()
                ctx.log(loss=loss)
        for batch in ctx.val_batches():
            ctx.log(val_loss=(network(batch["x"]).squeeze(-1) - batch["y"]).square().mean())
    return network


class Changing(LocalBackend):
    """A host whose slots are `slots(sizes)`, given the sizes of the launches so far."""

    def __init__(self, num_proc, slots, fails=lambda sizes: False):
        super().__init__(num_proc)
        self.slots, self.fails, self.sizes = slots, fails, []

    def available_slots(self):
        return self.slots(self.sizes)

    def run(self, fn, args=(), kwargs=None, env=None):
        self.sizes.append(self.num_processes())
        if self.fails(self.sizes):
            raise TimeoutError("Only 1 of 2 workers started")
        return super().run(fn, args, kwargs, env)
