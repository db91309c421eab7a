"""Medians and ratios of the trials in a results file, as Markdown tables and a chart."""

import argparse
import json
import math
import platform
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.__main__ import FRAMEWORKS, OUTPUT, every_trial
from benchmarks.workloads import WORKLOADS

TITLES = {"torch": "PyTorch", "lightning": "Lightning", "keras": "Keras"}
_LOADER_CASES = {
    "scalar-files": "40 scalar columns",
    "vector-files": "846 float32 values",
    "staged": "Each one's own staging of wide",
    "images": "JPEG, 128 x 128",
}
_PARTS = ("staging", "start", "data", "compute", "checkpoints")
_LARGE = ("wide", "clicks")


class Results:
    def __init__(self, path: Path) -> None:
        self.trials: dict[str, list[dict[str, float]]] = defaultdict(list)
        order = [each.name for each in every_trial()]
        records = map(json.loads, path.read_text().splitlines())
        for record in sorted(records, key=lambda each: order.index(each["trial"])):
            self.trials[record.pop("trial")].append(record)

    def __call__(self, trial: str, measure: str) -> float:
        """The median, or NaN if it was not measured."""
        values = [each[measure] for each in self.trials.get(trial, ()) if measure in each]
        return statistics.median(values) if values else math.nan

    def spreads(self) -> list[float]:
        """For each time and rate with several runs, its range over the runs as a share of its median."""
        return [
            (max(values) - min(values)) / statistics.median(values)
            for runs in self.trials.values()
            for measure in ("first", "second", "transform", "rate", *FRAMEWORKS)
            if (values := [each[measure] for each in runs if measure in each])[1:]
        ]


class Target(NamedTuple):
    measure: str
    least: float
    ratios: dict[str, float]  # Above 1 is in our favour.


def targets(of: Results) -> Iterator[Target]:
    def faster(measure: str, peer: str, against: tuple[str, ...] = FRAMEWORKS) -> dict[str, float]:
        """`against` is the peer's framework for each of ours."""
        return {
            f"{name} {TITLES[each]}": of(f"fit/{name}/{theirs}/{peer}", measure)
            / of(f"fit/{name}/{each}/ours", measure)
            for name in _LARGE
            for each, theirs in zip(FRAMEWORKS, against, strict=True)
        }

    def rates(way: str, base: str) -> dict[str, float]:
        return {
            TITLES[each]: of(f"training/{each}/{way}", "rate") / of(f"training/{base.format(each)}", "rate")
            for each in FRAMEWORKS
        }

    yield Target("First fit, against horovod.spark", 4, faster("first", "horovod.spark"))
    yield Target("First fit, against PyTorch by hand", 1, faster("first", "by hand", ("torch",) * 3))
    yield Target("Second fit, against horovod.spark", 3.5, faster("second", "horovod.spark"))
    for state, who in (("cold", "ours, cold"), ("warm", "ours")):
        fixed = {
            TITLES[each]: of("stage/bare", each) / of(f"fit/tiny/{each}/{who}", "second")
            for each in FRAMEWORKS
        }
        yield Target(f"Fixed cost from {state}, against a bare stage", 0.8, fixed)
    # Its Lightning and PyTorch models score alike, so only one is timed.
    scoring = faster("transform", "horovod.spark", ("torch", "torch", "keras"))
    yield Target("`transform`, against horovod.spark's PyTorch or (extrapolated) Keras model", 15, scoring)
    arrays = {
        f"{name}, {which} call": of(f"arrays/{name}/predict_batch_udf", which)
        / of(f"arrays/{name}/ours", which)
        for name in _LARGE
        for which in ("first", "second")
    }
    yield Target("`transform` of arrays, against `predict_batch_udf`", 1, arrays)
    for case, least in (("scalar-files", 4), ("vector-files", 6), ("staged", 15)):
        peers = {_LOADER_CASES[case]: "petastorm"}
        if case == "staged":
            peers["the same, Petastorm unbuffered"] = "petastorm, no buffer"
        own = of(f"loader/{case}/ours", "rate")
        ratios = {title: own / of(f"loader/{case}/{who}", "rate") for title, who in peers.items()}
        yield Target("Loader, against Petastorm", least, ratios)
    for way, least in (("streaming", 0.8), ("cached", 0.95)):
        yield Target(f"Training {way}, against arrays in memory", least, rates(way, "{}/floor"))
        yield Target("The same, with our process settings on both sides", least, rates(way, "{}/tuned floor"))
    yield Target("Training on a slow store, against a local one", 0.8, rates("slow store", "{}/streaming"))
    learning = (each.name for each in every_trial() if each.name.startswith("statistics/"))
    shares = {_label(name): of(name, "plain") / of(name, "learning") for name in learning}
    yield Target("Staging that learns statistics, against staging alone", 0.77, shares)
    for measure, least, way, peer in (
        ("Fine-tuning on texts, against transformers' Trainer on two ranks", 1.3, "fit", "Trainer"),
        ("`transform` of texts, against a `pipeline` in `predict_batch_udf`", 1.5, "transform", "pipeline"),
    ):
        ratio = of(f"texts/{way}/ours", "rate") / of(f"texts/{way}/{peer}", "rate")
        yield Target(measure, least, {"MiniLM": ratio})


def tables(of: Results) -> Iterator[str]:
    def cases(target: Target, *, met: bool) -> str:
        """What was not measured counts as missed."""
        chosen = {name: ratio for name, ratio in target.ratios.items() if (ratio >= target.least) == met}
        return "; ".join(f"{name} {_rounded_down(ratio)}" for name, ratio in chosen.items())

    yield _table(
        ["Our speed as a multiple of the other's", "Target", "Met", "Missed"],
        (
            [each.measure, f"{each.least:g}", cases(each, met=True), cases(each, met=False)]
            for each in targets(of)
        ),
    )
    fits = [name for each in WORKLOADS for name in of.trials if name.startswith(f"fit/{each}/")]
    yield _table(
        [
            "Seconds",
            "First fit",
            "Second fit",
            "`transform`",
            "Final `val_loss`",
            "Error of `transform`",
            "Runs",
        ],
        (
            [
                _label(name),
                *(_seconds(of, name, each) for each in ("first", "second", "transform")),
                *(_cell(of(name, each), ".2g") for each in ("loss", "error")),
                str(len(of.trials[name])),
            ]
            for name in fits
        ),
    )
    yield _table(
        ["Seconds", *TITLES.values()],
        [["A bare stage that imports it", *(_cell(of("stage/bare", each), ".1f") for each in FRAMEWORKS)]],
    )
    yield _table(
        ["Seconds to score arrays", "First call", "Second call", "Error of the untrained network"],
        (
            [
                _label(name),
                *(_cell(of(name, each), ".1f") for each in ("first", "second")),
                _cell(of(name, "error"), ".4g"),
            ]
            for name in of.trials
            if name.startswith("arrays/")
        ),
    )
    yield _table(
        ["Seconds of a first fit", *(f"`{part}`" for part in _PARTS)],
        (
            [
                _label(name.removesuffix("/ours")),
                *(_cell(of(name, f"first {part}"), ".1f") for part in _PARTS),
            ]
            for name in fits
            if name.endswith("/ours") and name.split("/")[1] in _LARGE
        ),
    )
    readers = ("ours", "petastorm", "petastorm, no buffer", "decoding")
    yield _table(
        ["Rows a second", "Ours", "Petastorm", "Petastorm unbuffered", "pyarrow decoding alone"],
        (
            [title, *(_rate(of(f"loader/{case}/{who}", "rate")) for who in readers)]
            for case, title in _LOADER_CASES.items()
        ),
    )
    ways = ("floor", "tuned floor", "streaming", "cached", "slow store")
    yield _table(
        [
            "Rows a second (final `val_loss`)",
            "Arrays in memory",
            "With our process settings",
            "Streaming",
            "Cached",
            "Slow store",
        ],
        ([TITLES[each], *(_trained(of, f"training/{each}/{way}") for way in ways)] for each in FRAMEWORKS),
    )
    costs = {"plain": ".2f", "learning": ".2f", "driver rise": ".0f", "task rise": ".0f"}
    yield _table(
        ["Raw table, rows", "Staging, s", "With statistics, s", "Driver's peak rises, MiB", "A task's, MiB"],
        (
            [_label(name), *(_cell(of(name, measure), form) for measure, form in costs.items())]
            for name in of.trials
            if name.startswith("statistics/")
        ),
    )
    measures = {"rate": ".1f", "whole": ".0f", "start": ".0f", "mean": ".4f"}
    yield _table(
        ["Texts", "Rows a second", "Whole fit, s", "First call, s", "Mean probability"],
        (
            [_label(name), *(_cell(of(name, measure), form) for measure, form in measures.items())]
            for name in of.trials
            if name.startswith("texts/")
        ),
    )
    yield _table(
        ["A Lightning worker's peak, MiB", "After the first epoch", "After the last", "Above 600 rows' peak"],
        (
            [
                name.removeprefix("memory/"),
                *(_cell(of(name, f"{each} peak"), ",.0f") for each in ("first", "last")),
                _cell(of(name, "last peak") - of("memory/600 rows", "last peak"), ",.0f"),
            ]
            for name in of.trials
            if name.startswith("memory/")
        ),
    )


def chart(of: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.4), layout="constrained")
    cases = [(name, each) for name in _LARGE for each in FRAMEWORKS]
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (measure, title) in zip(
        panels, {"first": "First fit", "second": "Second fit", "transform": "transform"}.items(), strict=True
    ):
        for shift, who, colour in ((-0.2, "horovod.spark", "#9aa0a6"), (0.2, "ours", "#1a66c2")):
            trials = [f"fit/{name}/{each}/{who}" for name, each in cases]
            seconds = [of(each, measure) for each in trials]
            texts = [_seconds(of, each, measure) for each in trials]
            label = "horovod-spark-ext" if who == "ours" else who
            bars = axes.barh([n + shift for n in range(len(cases))], seconds, 0.4, color=colour, label=label)
            axes.bar_label(bars, texts, padding=2, fontsize=8)
        is_log = measure == "transform"
        axes.set(title=title, xlabel="seconds" + ", log scale" * is_log, xscale="log" if is_log else "linear")
        axes.margins(x=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(cases)), [f"{name}, {TITLES[each]}" for name, each in cases])
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def _label(trial: str) -> str:
    return ", ".join(TITLES.get(each, each) for each in trial.split("/")[1:])


def _cell(value: float, form: str) -> str:
    return "" if math.isnan(value) else format(value, form)


def _seconds(of: Results, trial: str, measure: str) -> str:
    is_extrapolated = measure == "transform" and of(trial, "extrapolated") == 1
    return f"about {_rate(of(trial, measure))}" if is_extrapolated else _cell(of(trial, measure), ".1f")


def _rounded_down(ratio: float) -> str:
    """So that a near miss does not read as the target."""
    if math.isnan(ratio):
        return "not measured"
    digits = 0 if ratio >= 20 else 1 if ratio >= 2 else 2
    return f"{math.floor(ratio * 10**digits) / 10**digits:,.{digits}f}"


def _rate(value: float) -> str:
    return _cell(float(f"{value:.3g}"), ",.0f")


def _trained(of: Results, trial: str) -> str:
    loss = _cell(of(trial, "loss"), ".2g")
    return _rate(of(trial, "rate")) + (loss and f" ({loss})")


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=OUTPUT / "results.jsonl")
    parser.add_argument("--chart", type=Path, default=OUTPUT / "benchmarks.png")
    options = parser.parse_args()
    results = Results(options.results)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory, runs = psutil.virtual_memory().total / 2**30, min(map(len, results.trials.values()))
    print(
        f"{psutil.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB.",
        end=" ",
    )
    print(f"Medians of {runs} or more runs.", end=" ")
    if spreads := results.spreads():
        usual, most = statistics.median(spreads), max(spreads)
        print(f"A figure's runs span {usual:.0%} of it as a rule, and {most:.0%} at most.")
    if missing := [each.name for each in every_trial() if each.name not in results.trials]:
        print(f"Not measured: {'; '.join(missing)}.")
    print("", "\n\n".join(tables(results)), sep="\n")
    chart(results, options.chart)


if __name__ == "__main__":
    main()
