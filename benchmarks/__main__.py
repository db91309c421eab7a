"""Runs this project and its peers in turn, and adds each trial to a file that benchmarks.report reads."""

import argparse
import fnmatch
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import preprocessing, trial
from benchmarks.estimators import OURS, UPSTREAM
from benchmarks.sources import FEW_ROWS
from benchmarks.workloads import WORKLOADS

FRAMEWORKS = ("torch", "lightning", "keras")
OUTPUT = trial.ROOT / "build" / "benchmarks"

# How to make each folder of data, and the folder that this needs in turn.
_SOURCES: dict[str, tuple[str, dict[str, Any], str | None]] = {
    **{name: ("sources.frame", {"name": name}, None) for name in WORKLOADS},
    **{name: ("sources.files", {"name": name}, None) for name in ("scalar-files", "vector-files", "images")},
    **{f"{name}-arrays": ("sources.arrays", {"name": name}, name) for name in ("wide", "clicks")},
    f"wide-{OURS}": ("estimators.stage", {"name": "wide", "package": OURS}, "wide"),
    f"wide-{UPSTREAM}": (
        "estimators.stage",
        {"name": "wide", "package": UPSTREAM, "python": trial.PEERS},
        "wide",
    ),
    "wide-split": ("training.stage", {}, "wide"),
    **{f"raw-{rows}": ("preprocessing.table", {"rows": rows}, None) for rows in preprocessing.ROWS.values()},
    "texts": ("texts.source", {}, None),
}


@dataclass(frozen=True)
class Trial:
    name: str
    source: str
    function: str
    arguments: dict[str, Any]


def fits() -> Iterator[Trial]:
    for name, workload in WORKLOADS.items():
        is_dense = workload.layout == "dense"
        for framework in FRAMEWORKS if is_dense else FRAMEWORKS[:1]:
            given = {"name": name, "framework": framework}
            ours = {**given, "package": OURS}
            # Its Keras model scores some hundred rows a second. Its Lightning model scores as PyTorch's does.
            few_rows = {"torch": (), "keras": FEW_ROWS}.get(framework) if name in ("wide", "clicks") else None
            theirs = {**given, "package": UPSTREAM, "few_rows": few_rows, "python": trial.PEERS}
            yield Trial(f"fit/{name}/{framework}/ours", name, "estimators.fit", ours)
            if name != "tiny" or framework == "torch":
                yield Trial(f"fit/{name}/{framework}/horovod.spark", name, "estimators.fit", theirs)
            if name == "tiny":
                cold = {**ours, "keep_warm": 0, "few_rows": None}
                yield Trial(f"fit/{name}/{framework}/ours, cold", name, "estimators.fit", cold)
        if name == "tiny":
            yield Trial("stage/bare", name, "floors.bare_stage", {})
        if name in ("wide", "clicks"):
            yield Trial(f"fit/{name}/torch/floor", name, "floors.fit", {"name": name})
            yield Trial(f"fit/{name}/torch/by hand", name, "by_hand.fit", {"name": name})
            for who in ("ours", "predict_batch_udf"):
                given = {"name": name, "who": who}
                yield Trial(f"arrays/{name}/{who}", f"{name}-arrays", "by_hand.score_arrays", given)


def loaders() -> Iterator[Trial]:
    for case in ("scalar-files", "vector-files", "staged", "images"):
        for who, package in (("ours", OURS), ("petastorm", UPSTREAM), ("decoding", OURS)):
            source = f"wide-{package}" if case == "staged" else case
            python = {"python": trial.PEERS} if package == UPSTREAM else {}
            if (case, who) != ("images", "decoding"):
                yield Trial(f"loader/{case}/{who}", source, f"loaders.{who}", {"name": source, **python})
    unbuffered = {"name": f"wide-{UPSTREAM}", "buffer": 0, "python": trial.PEERS}
    yield Trial("loader/staged/petastorm, no buffer", f"wide-{UPSTREAM}", "loaders.petastorm", unbuffered)


def training() -> Iterator[Trial]:
    ways = {"streaming": {}, "cached": {"inmemory_cache_all": True}, "slow store": {"is_slow": True}}
    for framework in FRAMEWORKS:
        given = {"framework": framework}
        yield Trial(f"training/{framework}/floor", "wide-split", "training.floor", given)
        yield Trial(
            f"training/{framework}/tuned floor", "wide-split", "training.floor", given | {"tuned": True}
        )
        for way, params in ways.items():
            yield Trial(f"training/{framework}/{way}", "wide-split", "training.throughput", given | params)
    for name, copies, epochs in (("600 rows", 0, 1), ("20 epochs", 1, 20), ("ten times the rows", 10, 1)):
        yield Trial(f"memory/{name}", "wide-split", "training.memory", {"copies": copies, "epochs": epochs})


def texts() -> Iterator[Trial]:
    yield Trial("texts/fit/ours", "texts", "texts.fit", {})
    yield Trial("texts/fit/Trainer", "texts", "texts.trainer", {})
    for who in ("ours", "pipeline"):
        yield Trial(f"texts/transform/{who}", "texts", "texts.score", {"who": who})


def statistics() -> Iterator[Trial]:
    for size, rows in preprocessing.ROWS.items():
        for name in preprocessing.TABLES:
            given = {"rows": rows, "name": name}
            yield Trial(f"statistics/{name}/{size}", f"raw-{rows}", "preprocessing.staging", given)


def every_trial() -> list[Trial]:
    return [*fits(), *loaders(), *training(), *statistics(), *texts()]


def provide(source: str, data: Path) -> None:
    function, arguments, needed = _SOURCES[source]
    if not (data / source).exists():
        if needed is not None:
            provide(needed, data)
        try:
            trial.run(function, data=str(data), **arguments)
        except BaseException:
            shutil.rmtree(data / source, ignore_errors=True)
            raise


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'fit/wide/*' or '*/ours'")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path, default=OUTPUT / "results.jsonl")
    options = parser.parse_args()
    every = every_trial()
    chosen = [each for each in every if any(fnmatch.fnmatch(each.name, p) for p in options.patterns)]
    if not chosen:
        parser.error(f"no trial matches. They are: {', '.join(each.name for each in every)}")
    (data := OUTPUT / "data").mkdir(parents=True, exist_ok=True)
    for each in chosen:
        provide(each.source, data)
    failed = []
    for each in chosen * options.repeats:
        try:
            seconds, result = trial.timed(partial(trial.run, each.function, data=str(data), **each.arguments))
        except (RuntimeError, subprocess.TimeoutExpired) as error:  # The hours of other trials still count.
            print(error, file=sys.stderr, flush=True)
            failed.append(each.name)
            continue
        with options.results.open("a") as file:
            print(json.dumps({"trial": each.name, **result}), file=file)
        shown = ", ".join(f"{name} {value:.4g}" for name, value in result.items())
        print(f"{each.name} ({seconds:.0f} s): {shown}", file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"These trials failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
