"""Runs a suite's trials in turn, and records each in a file that benchmarks.report reads.

A run that is stopped goes on where it was, as long as the commit and the hardware are the same.
"""

import argparse
import fnmatch
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import preprocessing, records, trial
from benchmarks.estimators import OURS, UPSTREAM
from benchmarks.sources import FEW_ROWS
from benchmarks.workloads import WORKLOADS
from data_loaders.reading import cache_folders

FRAMEWORKS = ("torch", "lightning", "keras")
LARGE = ("wide", "clicks")
LOADED = ("scalar-files", "vector-files", "images")

# How to make each folder of data, and the folder that this needs in turn.
_SOURCES: dict[str, tuple[str, dict[str, Any], str | None]] = {
    **{name: ("sources.frame", {"name": name}, None) for name in WORKLOADS},
    **{name: ("sources.files", {"name": name}, None) for name in LOADED},
    **{f"{name}-arrays": ("sources.arrays", {"name": name}, name) for name in LARGE},
    "wide-split": ("training.stage", {}, "wide"),
    **{f"raw-{rows}": ("preprocessing.table", {"rows": rows}, None) for rows in preprocessing.ROWS.values()},
    "texts": ("texts.source", {"python": trial.WITH_TRANSFORMERS}, None),
}


@dataclass(frozen=True)
class Trial:
    name: str
    source: str
    function: str
    arguments: dict[str, Any]


def fit(name: str, framework: str, who: str = "ours", **more: Any) -> Trial:
    given = {"name": name, "framework": framework, "package": OURS}
    if name not in LARGE:
        given |= {"few_rows": None, "fits_again": name != "derived"}
    return Trial(f"fit/{name}/{framework}/{who}", name, "estimators.fit", given | more)


def loader(name: str, who: str, **more: Any) -> Trial:
    return Trial(f"loader/{name}/{who}", name, f"loaders.{who}", {"name": name, **more})


def floors() -> Iterator[Trial]:
    """Ours, beside what bare parts reach."""
    for name in LARGE:
        yield from (fit(name, framework) for framework in FRAMEWORKS)
        yield Trial(f"fit/{name}/torch/floor", name, "floors.fit", {"name": name})
    for name in LOADED[:2]:
        yield from (loader(name, who) for who in ("ours", "gather"))
    for framework in FRAMEWORKS:
        given = {"framework": framework}
        yield Trial(f"training/{framework}/floor", "wide-split", "training.floor", given)
        ways: dict[str, dict[str, Any]] = {"defaults": {}}
        if framework == "torch":
            ways |= {
                "streaming": {"budget": 0},
                "a quarter fits": {"budget": 0.25},
                "slow store": {"is_slow": True},
            }
        for way, params in ways.items():
            yield Trial(f"training/{framework}/{way}", "wide-split", "training.throughput", given | params)
        yield Trial(f"memory/{framework}", "wide-split", "training.memory", given)


def peers() -> Iterator[Trial]:
    """Ours, in turn with other projects."""
    theirs = {"package": UPSTREAM, "python": trial.PEERS}
    for name in (*LARGE, "derived"):
        for framework in FRAMEWORKS:
            # It scores row by row, which takes minutes on clicks, and a Keras model is slower still.
            few_rows = (FEW_ROWS if framework == "keras" else ()) if name == "wide" else None
            yield fit(name, framework)
            yield fit(name, framework, "horovod.spark", few_rows=few_rows, **theirs)
    for name in ("tiny", "scalars", "sparse"):
        yield fit(name, "torch")
        yield fit(name, "torch", "horovod.spark", **theirs)
    for name in LARGE:
        yield Trial(f"fit/{name}/torch/by hand", name, "by_hand.fit", {"name": name})
        for who in ("ours", "predict_batch_udf"):
            given = {"name": name, "who": who}
            yield Trial(f"arrays/{name}/{who}", f"{name}-arrays", "by_hand.score_arrays", given)
    for name in LOADED:
        yield loader(name, "ours")
        yield loader(name, "petastorm", python=trial.PEERS)
    yield from texts()


def texts() -> Iterator[Trial]:
    given = {"python": trial.WITH_TRANSFORMERS}
    yield Trial("texts/fit/ours", "texts", "texts.fit", given)
    yield Trial("texts/fit/Trainer", "texts", "texts.trainer", given)
    for who in ("ours", "pipeline"):
        yield Trial(f"texts/transform/{who}", "texts", "texts.score", given | {"who": who})


def statistics() -> Iterator[Trial]:
    for size, rows in preprocessing.ROWS.items():
        for name in preprocessing.TABLES:
            given = {"rows": rows, "name": name}
            yield Trial(f"statistics/{name}/{size}", f"raw-{rows}", "preprocessing.staging", given)


SUITES = {"floors": floors, "peers": peers, "statistics": statistics}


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
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'fit/wide/*' or '*/ours'")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--results", type=Path, help="by default build/benchmarks/SUITE.jsonl")
    options = parser.parse_args()
    results = options.results or records.OUTPUT / f"{options.suite}.jsonl"
    every = list(SUITES[options.suite]())
    chosen = [each for each in every if any(fnmatch.fnmatch(each.name, p) for p in options.patterns)]
    if not chosen:
        parser.error(f"no trial matches. They are: {', '.join(each.name for each in every)}")
    about = records.surroundings()
    # A tree with changes has no name for its code, so none of its earlier records count.
    done = Counter(each["trial"] for each in records.read(results, about) if "dirty" not in about["commit"])
    due = [each for run in range(options.repeats) for each in chosen if done[each.name] <= run]
    (data := records.OUTPUT / "data").mkdir(parents=True, exist_ok=True)
    for each in due:
        provide(each.source, data)
    failed = []
    for each in due:
        cache_folders.remove_idle()  # A trial ends abruptly, and the next would find its decoded rows.
        for path in filter(Path.is_file, (data / each.source).rglob("*")):
            path.read_bytes()  # Otherwise the first contender would fill the page cache for the second.
        try:
            seconds, result = trial.timed(partial(trial.run, each.function, data=str(data), **each.arguments))
        except (RuntimeError, subprocess.TimeoutExpired) as error:  # The hours of other trials still count.
            print(error, file=sys.stderr, flush=True)
            failed.append(each.name)
            continue
        records.append(results, {"trial": each.name, **about, **result})
        shown = ", ".join(f"{name} {value:.4g}" for name, value in result.items())
        print(f"{each.name} ({seconds:.0f} s): {shown}", file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"These trials failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
