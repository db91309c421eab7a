"""Plays faults, and holds each to the undisturbed fit."""

import contextlib
import json
import logging
import re
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from tests.chaos import remains
from tests.chaos.faults import DRIVER_DIES, Fault
from tests.chaos.scene import EPOCHS, STEPS, Scene
from tests.chaos.strikes import TroubledStore
from tests.launch.jobs import wait_for

HANG_SECONDS = 400
STOP_SECONDS = 30  # From a fault that ends the fit to the end of its last process, on a busy machine.
# A private mount, which ends with the command.
_ON_SMALL_DISK = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs "$0" && exec "$@"']


class CannotPlayError(Exception):
    """This machine cannot make the fault."""


class Hang(BaseException):
    """Not an Exception, which the code under test could swallow."""


@contextlib.contextmanager
def time_limit(seconds):
    """Raise `Hang` in the block, which must be on the main thread, once it has taken so long."""

    def raise_hang(*_):
        raise Hang(f"no end after {seconds} s")

    signal.signal(signal.SIGALRM, raise_hang)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def scene_of(fault, seed, folder):
    if fault.sharded is None:
        return Scene(fault, seed, folder)
    from tests.chaos.sharded import ShardedScene  # It imports torch, which a Keras driver does without.

    return ShardedScene(fault, seed, folder)


class Player:
    """``session`` returns a Spark session with two executors, and is called only if a fault needs one."""

    def __init__(self, folder, seed, session=None):
        self._folder, self._seed, self._session = Path(folder), seed, session

    def play(self, fault):
        """Raises unless all ends well. Returns how the first fit ended, if in an error, and the retries."""
        # A resized fit is held to one process, since no undisturbed one rounds as it does.
        expected, batches = (None, EPOCHS * STEPS) if fault.finishes_on else self._reference(fault)
        scene = scene_of(fault, self._seed, self._folder / fault.name)
        try:
            if fault.needs_small_disk and not (scene.folder / "store").is_mount():
                return self._play_on_small_disk(scene)
            with noting_retries() as retries:
                ending = self._first_fit(scene) if fault.error else None
                weights = self._fit(scene)
            assert scene.strikes == fault.times, f"the fault struck {scene.strikes} times"
            assert fault.retries in (None, len(retries)), f"retries: {retries}"
            scene.check_weights(weights, expected)
            redone = scene.batches - batches
            assert redone <= scene.redone_batches * fault.times, f"{redone} batches were trained on again"
            assert fault.store is not TroubledStore or (scene.folder / "refused").exists(), "no call failed"
            assert not scene.strays(30), "a process is left"
            scene.check_files()
            return ending, len(retries)
        finally:
            if (frozen := scene.folder / "frozen").exists():  # The next fault needs the executor.
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(int(frozen.read_text())).resume()
            remains.kill(scene.strays(0))
            scene.close()

    def _reference(self, fault):
        backend = "spark" if fault.backend == "spark" else "local"
        name = f"undisturbed-{fault.framework}-{fault.sharded or backend}"
        file = self._folder / f"{name}.npy"
        calm = Fault(name, "", None, framework=fault.framework, backend=backend, sharded=fault.sharded)
        scene = scene_of(calm, self._seed, self._folder / name)
        if not file.exists():
            scene.trap = replace(scene.trap, times=0)
            weights = self._fit(scene)
            assert fault.sharded or weights.all(), "the undisturbed fit trained nothing"
            np.save(file, weights)
        return np.load(file), scene.batches

    def _fit(self, scene):
        return scene.fit(self._session() if scene.fault.backend == "spark" else None)

    def _first_fit(self, scene):
        if scene.fault.error == DRIVER_DIES:
            code = self._drive(scene, "fit")
            assert code == -signal.SIGKILL, f"the driver ended with code {code}"
            ending = DRIVER_DIES
        else:
            if scene.fault.is_cancelled:
                threading.Thread(target=self._cancel, args=(scene,), daemon=True).start()
            try:
                self._fit(scene)
            except (Exception, KeyboardInterrupt) as error:
                ending = type(error).__name__
                if not re.search(scene.fault.error, f"{ending}: {error}", re.DOTALL):
                    raise
            else:
                raise AssertionError("the fit raised nothing")
        assert not scene.strays(60), "a process outlived the first fit"
        seconds = scene.seconds_since_strike
        print(f"== {scene.fault.name}: stopped {seconds:.1f} s after the fault", file=sys.stderr)
        assert seconds < STOP_SECONDS + scene.fault.params.get("stall_timeout", 0)
        scene.mend()
        return ending

    def _cancel(self, scene):
        wait_for(lambda: scene.strikes, HANG_SECONDS)
        self._session().sparkContext.cancelAllJobs()

    def _play_on_small_disk(self, scene):
        disk = scene.folder / "store"
        disk.mkdir()
        prefix = [*_ON_SMALL_DISK, str(disk)]
        try:
            subprocess.run([*prefix, "true"], check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            raise CannotPlayError("unshare cannot mount a tmpfs here") from None
        assert self._drive(scene, "play", prefix) == 0, "see the output above"
        return json.loads((scene.folder / "ending").read_text())

    def _drive(self, scene, action, prefix=()):
        arguments = [action, scene.fault.name, str(self._seed), str(self._folder)]
        command = [*prefix, sys.executable, "-m", "tests.chaos.driver", *arguments]
        return subprocess.run(command, timeout=HANG_SECONDS).returncode


@contextlib.contextmanager
def noting_retries():
    messages = []

    class Notes(logging.StreamHandler):
        def emit(self, record):
            super().emit(record)
            if "lost a worker" in record.getMessage():
                messages.append(record.getMessage())

    logger, notes = logging.getLogger("horovod_spark_ext"), Notes()
    logger.addHandler(notes)
    try:
        yield messages
    finally:
        logger.removeHandler(notes)
