"""Plays a fit for each seed, with faults that are drawn from it, and counts those that struck."""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import psutil

from tests.chaos import remains
from tests.chaos.seeded import plans

# Every process of one run inherits its folder in this variable, which tells them from those of another run.
_FOLDER_VARIABLE = "CHAOS_FOLDER"
_CLUSTER = {
    "spark.decommission.enabled": "true",
    "spark.deploy.maxExecutorRetries": "-1",
    "spark.executor.maxNumFailures": "100000",
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.seeded", description=__doc__)
    parser.add_argument("seeds", type=int, help="how many to play")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--list", action="store_true", help="print the plans, and play nothing")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.seeds)
    if arguments.list:
        for seed, plan in zip(seeds, map(plans.draw, seeds), strict=True):
            print(f"seed {seed}: {plan.fit}, {plan.place}: {' '.join(each.name for each in plan.faults)}")
        return 0
    return _play(seeds, Path(os.environ[_FOLDER_VARIABLE])) if _FOLDER_VARIABLE in os.environ else _watch()


def _watch():
    """Play in a child process, to see what outlives it."""
    folder = tempfile.mkdtemp(prefix="chaos-")
    command = [sys.executable, "-m", "tests.chaos.seeded", *sys.argv[1:]]
    code = subprocess.run(command, env={**os.environ, _FOLDER_VARIABLE: folder}).returncode

    def family():
        found = psutil.process_iter(["environ", "cmdline"])
        return [each for each in found if (each.info["environ"] or {}).get(_FOLDER_VARIABLE) == folder]

    strays = remains.lasting(family, 30)
    print(f"{len(strays)} processes outlived the run.", *(each.info["cmdline"] for each in strays))
    remains.kill(strays)
    if code or strays:
        print(f"The failed seeds' files and output are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


def _play(seeds, folder):
    import tests.conftest  # noqa: F401  Sets the environment that workers and Spark need.
    from horovod_spark_ext.launch import growth
    from tests.chaos.play import HANG_SECONDS, Hang, time_limit
    from tests.chaos.seeded.play import Player
    from tests.cluster.sessions import local_cluster

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    # These fits last seconds, and would otherwise finish as they are.
    growth.STEADY_SECONDS, growth.LONGEST_STEADY_SECONDS, growth._PAYBACK = 0.25, 1.0, 0
    struck, failed, resizes = Counter(), [], 0
    with contextlib.ExitStack() as stack:
        session = functools.cache(lambda: stack.enter_context(local_cluster(folder / "cluster", **_CLUSTER)))
        player = Player(folder, session)
        for seed in seeds:
            plan, began, own = plans.draw(seed), time.monotonic(), folder / f"seed-{seed}"
            own.mkdir()
            try:
                with _output_to(own / "output"), time_limit(HANG_SECONDS):
                    names, sizes = player.play(plan, own)
            except (Exception, Hang) as error:
                traceback.print_exc()
                failed.append(seed)
                result = f"FAILED: {type(error).__name__}. To replay: make chaos SEEDS=1 FIRST_SEED={seed}"
            else:
                struck.update(names)
                resizes += sum(a != b for a, b in itertools.pairwise(sizes))
                result = f"{len(names)} faults, workers {' '.join(map(str, sizes))}"
                shutil.rmtree(own)
            seconds = time.monotonic() - began
            print(f"seed {seed}: {plan.fit}, {plan.place}: {result} ({seconds:.0f} s)", flush=True)
    for name, count in struck.most_common():
        print(f"{count:5} {name}")
    print(f"{struck.total():5} faults and {resizes} resizes in {len(seeds) - len(failed)} fits that passed.")
    print(f"Failed seeds: {' '.join(map(str, failed)) or 'none'}.", flush=True)
    return bool(failed)


@contextlib.contextmanager
def _output_to(path):
    with (
        path.open("w", buffering=1) as file,
        contextlib.redirect_stdout(file),
        contextlib.redirect_stderr(file),
    ):
        yield


if __name__ == "__main__":
    sys.exit(main())
