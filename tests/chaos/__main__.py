"""Plays the named faults, each in a fit of its own, and prints a table of how they ended."""

import argparse
import contextlib
import functools
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import tests.conftest  # noqa: F401  Sets the environment that workers and Spark need.
from tests.chaos.faults import BY_NAME, DRIVER_DIES
from tests.chaos.play import HANG_SECONDS, CannotPlayError, Hang, Player, time_limit
from tests.cluster.sessions import local_cluster


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default all of: {', '.join(BY_NAME)}")
    parser.add_argument("--seed", type=int, default=0, help="chooses each fault's rank and step")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - BY_NAME.keys():
        parser.error(f"there is no fault named {', '.join(sorted(unknown))}")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

    rows = ["| Name | Estimator | Fault | Result |", "|---|---|---|---|"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        session = functools.cache(lambda: stack.enter_context(local_cluster(folder / "cluster")))
        player = Player(folder, arguments.seed, session)
        for fault in map(BY_NAME.get, arguments.names or BY_NAME):
            began, result = time.monotonic(), _result(player, fault)
            print(
                f"== {fault.name}: {result} ({time.monotonic() - began:.0f} s)", file=sys.stderr, flush=True
            )
            rows.append(f"| `{fault.name}` | {fault.framework} | {fault.text} | {result} |")
    print("\n".join(rows))
    return any("| FAILED" in row for row in rows)


def _result(player, fault):
    try:
        with time_limit(HANG_SECONDS):
            ending, retries = player.play(fault)
    except CannotPlayError as reason:
        return f"Not run: {reason}"
    except (Exception, Hang) as error:
        traceback.print_exc()
        return f"FAILED: {type(error).__name__}"
    if fault.finishes_on:
        return f"`{ending}`; one process's weights to 1e-6 from a second fit"
    if ending is None:
        return "Same weights" + ["", " after 1 retry", " after 2 retries"][retries]
    return ("S" if ending == DRIVER_DIES else f"`{ending}`; s") + "ame weights from a second fit"


if __name__ == "__main__":
    sys.exit(main())
