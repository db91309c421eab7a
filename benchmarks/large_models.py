"""A large network's memory, step time and checkpoints against their limits, as a Markdown table."""

import argparse
import fnmatch
import math
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks import trial
from benchmarks.large_networks import LAYERS

MB = 10**6
# A train_fn always builds its network on the workers, so it has no case with `model`.
CASES = [
    f"{loop}/{way}"
    for loop in ("built-in", "train_fn", "lightning")
    for way in ("model_fn", "model", "sharded", "frozen")
    if (loop, way) != ("train_fn", "model")
]


class Figure(NamedTuple):
    name: str
    value: float
    limit: float = math.inf
    note: str = ""

    def row(self, case: str) -> str:
        value, limit = (f"{each:,.0f}" if each >= 100 else f"{each:.2f}" for each in (self.value, self.limit))
        verdict = (
            " | " if self.limit == math.inf else f"{limit} | {'yes' if self.value <= self.limit else 'NO'}"
        )
        return f"| {case} | {self.name} | {value}{self.note} | {verdict} |"


def figures(way: str, ours: dict[str, Any], plain: dict[str, Any]) -> Iterator[Figure]:
    def beside_plain(name: str, key: str, unit: float, times: float) -> Figure:
        ratio = f" ({ours[key] / plain[key]:.2f} of plain DDP's)"
        return Figure(name, ours[key] / unit, times * plain[key] / unit, ratio)

    if way == "frozen":
        first, *later = (each / MB for each in ours["checkpoints"])
        yield Figure("First checkpoint, MB", first)
        limit = 4 * ours["trainable"] / MB + 1
        yield Figure(f"Largest of {len(later)} later checkpoints, MB", max(later), limit)
    elif way == "sharded":
        yield beside_plain("Worker's peak above imports, MB", "above", MB, 0.65)
        yield beside_plain("Step, s", "step", 1, math.inf)
    else:
        yield beside_plain("Worker's peak, MB", "peak", MB, 1.1)
        yield beside_plain("Step, s", "step", 1, 1.1)
    yield Figure(
        "Driver's growth, MB", ours["driver"] / MB, 2 * ours["weights"] / MB if way == "model" else 150
    )
    yield Figure("To the first step, s", ours["start"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_models", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'built-in/*' or '*/sharded'")
    parser.add_argument("--millions", type=float, default=100, help="of parameters. The limits are for 100")
    options = parser.parse_args()
    chosen = [each for each in CASES if any(fnmatch.fnmatch(each, p) for p in options.patterns)]
    if not chosen:
        parser.error(f"no case matches. They are: {', '.join(CASES)}")
    width = round(math.sqrt(options.millions * 1e6 / LAYERS) / 16) * 16
    print("| Case | Figure | Measured | Limit | Met |\n|---|---|---|---|---|", flush=True)
    plain, failed = {}, []
    if not all(each.endswith("/frozen") for each in chosen):
        plain = trial.run("large_fits.plain", width=width)
        for figure in (
            Figure("Worker's peak, MB", plain["peak"] / MB),
            Figure("Worker's peak above imports, MB", plain["above"] / MB),
            Figure("Step, s", plain["step"]),
            Figure("To the first step, s", plain["start"]),
        ):
            print(figure.row("plain DDP"), flush=True)
    for case in chosen:
        loop, way = case.split("/")
        try:
            ours = trial.run("large_fits.fit", loop=loop, way=way, width=width)
        except (RuntimeError, subprocess.TimeoutExpired) as error:  # The other cases still count.
            print(error, file=sys.stderr, flush=True)
            failed.append(case)
            continue
        for figure in figures(way, ours, plain):
            print(figure.row(case), flush=True)
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
