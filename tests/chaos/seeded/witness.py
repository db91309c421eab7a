"""What a network calls at each batch, on a worker: it notes the rows, and commits the fault that is due.

The processes of a fit talk through files in its folder. Workers import this, so it imports no framework.

| File | Holds |
|---|---|
| `plan` | The pickled plan |
| `launch` | The number of the running launch, which the driver writes |
| `rows-L-R` | A line for each step of rank R in launch L |
| `struck-N` | The launch in which fault N struck. It is empty if there was nothing to strike |
"""

import functools
import json
import os
import pickle
import subprocess
import time
from pathlib import Path

import psutil
from fsspec import AbstractFileSystem

import horovod_spark_ext
from tests.chaos import strikes

SCALE = 256  # A row's first feature is its number divided by this.
_SLOW_STEP_SECONDS = 0.5


def see(folder, first_features, is_training):
    _witness(folder).see([round(float(each) * SCALE) for each in first_features], is_training)


def struck(folder):
    """For each fault that has had its turn, the launch that it struck in, or None."""
    marks = [Path(folder, f"struck-{n}").read_text() for n in range(len(list(Path(folder).glob("struck-*"))))]
    return [int(mark) if mark else None for mark in marks]


@functools.cache
def _witness(folder):
    return _Witness(Path(folder))


class _Witness:
    def __init__(self, folder):
        self.folder, self.plan = folder, pickle.loads((folder / "plan").read_bytes())
        self.launch, self.steps, self.is_armed = int((folder / "launch").read_text()), 0, False
        self.rank, self.size = horovod_spark_ext.rank(), horovod_spark_ext.size()
        self.is_driver = os.getpid() == int((folder / "driver").read_text())
        if not self.is_driver:
            child = subprocess.Popen(["sleep", "3600"])  # What a worker starts must end with it.
            strikes.mark(folder, psutil.Process(), psutil.Process().parent(), psutil.Process(child.pid))

    def see(self, rows, is_training):
        if not self.is_driver:  # It trains the undisturbed fit, and tries every other's network.
            self._play(is_training)
        if is_training:
            self.steps += 1
            with (self.folder / f"rows-{self.launch}-{self.rank}").open("a") as notes:
                notes.write(json.dumps(rows) + "\n")

    def _play(self, is_training):
        launches = struck(self.folder)
        past = [fault for fault, at in zip(self.plan.faults, launches, strict=False) if at == self.launch]
        if any(fault.kind.outcome != "nothing" for fault in past):
            time.sleep(_SLOW_STEP_SECONDS * is_training)  # The fit must not finish before that takes effect.
            return
        if len(launches) == len(self.plan.faults) or self.is_armed:
            return
        number, fault = len(launches), self.plan.faults[len(launches)]
        if self.steps < fault.after or self.rank != fault.rank % self.size:
            return
        if fault.name == "kill-in-checkpoint":
            self._arm(number)
        elif fault.name == "growth" and self.size >= (fault.slots or self.plan.workers):
            self._write(f"struck-{number}", "")  # The executor was back in time for this launch.
        elif is_training != (fault.name == "kill-in-validation"):
            self._strike(number)

    def _strike(self, number):
        fault = self.plan.faults[number]
        if fault.slots is not None:
            self._write("slots", fault.slots)
        if fault.kind.outcome == "nothing":
            self._trouble_the_store(fault)
        self._write(f"struck-{number}", self.launch)
        if fault.kind.outcome != "nothing" and fault.kind.strike is not None:
            fault.kind.strike(self.folder)

    def _trouble_the_store(self, fault):
        """It has struck once a call has failed. The launch's polls make such calls all the time."""
        (refused := self.folder / "refused").unlink(missing_ok=True)
        while not refused.exists():
            fault.kind.strike(self.folder)
            time.sleep(0.1)

    def _arm(self, number):
        self.is_armed, write = True, AbstractFileSystem.pipe_file

        def write_half(fs, path, value, **options):
            is_aimed = "/recovery/" in path
            write(fs, path, value[: len(value) // 2] if is_aimed else value, **options)
            if is_aimed:
                self._strike(number)

        AbstractFileSystem.pipe_file = write_half

    def _write(self, name, value):
        (draft := self.folder / f"draft-{self.rank}").write_text(str(value))
        draft.rename(self.folder / name)
