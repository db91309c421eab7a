"""Medians and ratios of the trials in a results file, as Markdown tables and a chart."""

import argparse
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from operator import ge, lt
from pathlib import Path
from typing import NamedTuple

from benchmarks import records
from benchmarks.__main__ import FRAMEWORKS, LARGE, SUITES

TITLES = {"torch": "PyTorch", "lightning": "Lightning", "keras": "Keras"}
_LOADER_CASES = {
    "scalar-files": "40 scalar columns",
    "vector-files": "846 float32 values",
    "images": "JPEG, 128 x 128",
}
_ROUNDED = "three digits"
_PARTS = ("staging", "start", "data", "compute", "checkpoints")
_MEMORY = ("2 epochs", "20 epochs", "ten times the rows")


class Results:
    def __init__(self, suite: str, path: Path) -> None:
        found = records.read(path)
        if not found:
            raise SystemExit(f"{path} has no records. Run: python -m benchmarks {suite}")
        self.commit, self.hardware = found[-1]["commit"], found[-1]["hardware"]
        runs = {each.name: [run for run in found if run["trial"] == each.name] for each in SUITES[suite]()}
        self.trials = {name: each for name, each in runs.items() if each}
        self.missing = [name for name in runs if name not in self.trials]

    def named(self, kind: str) -> list[str]:
        return [name for name in self.trials if name.startswith(f"{kind}/")]

    def __call__(self, trial: str, measure: str) -> float:
        """The median, or NaN if it was not measured."""
        values = [each[measure] for each in self.trials.get(trial, ()) if measure in each]
        return statistics.median(values) if values else math.nan

    def spreads(self) -> list[float]:
        """For each time and rate with several runs, its range over the runs as a share of its median."""
        return [
            (max(values) - min(values)) / statistics.median(values)
            for runs in self.trials.values()
            for measure in ("first", "second", "transform", "rate", "later")
            if (values := [each[measure] for each in runs if measure in each])[1:]
        ]


class Target(NamedTuple):
    measure: str
    least: float
    ratios: dict[str, float]  # Above 1 is in our favour.


def targets(of: Results) -> Iterator[Target]:
    def faster(
        measure: str, names: Iterable[str], frameworks: Iterable[str] = FRAMEWORKS
    ) -> dict[str, float]:
        return {
            f"{name} {TITLES[each]}": of(f"fit/{name}/{each}/horovod.spark", measure)
            / of(f"fit/{name}/{each}/ours", measure)
            for name in names
            for each in frameworks
        }

    def loader(case: str, who: str, measure: str) -> dict[str, float]:
        return {_LOADER_CASES[case]: of(f"loader/{case}/ours", measure) / of(f"loader/{case}/{who}", measure)}

    def rate(framework: str, way: str, base: str) -> dict[str, float]:
        ours, other = (of(f"training/{framework}/{each}", "rate") for each in (way, base))
        return {TITLES[framework]: ours / other}

    yield Target("First fit, against horovod.spark", 8, faster("first", LARGE))
    yield Target("The same on a derived frame", 5, faster("first", ["derived"]))
    yield Target("Second fit, against horovod.spark", 8, faster("second", LARGE))
    yield Target("`transform`, against horovod.spark", 15, faster("transform", ["wide"], FRAMEWORKS[:2]))
    arrays = {
        f"{name}, {which} call": of(f"arrays/{name}/predict_batch_udf", which)
        / of(f"arrays/{name}/ours", which)
        for name in LARGE
        for which in ("first", "second")
    }
    yield Target("`transform` of arrays, against `predict_batch_udf`", 1, arrays)
    for case, least in (("vector-files", 0.4), ("scalar-files", 0.3)):
        yield Target(
            "Loader's later passes, against one gather a batch", least, loader(case, "gather", "later")
        )
    for case, least in (("scalar-files", 4), ("vector-files", 10), ("images", 1.5)):
        yield Target("Loader's first pass, against Petastorm", least, loader(case, "petastorm", "first"))
    ratios = {name: ratio for each in FRAMEWORKS for name, ratio in rate(each, "defaults", "floor").items()}
    yield Target("Training, against arrays in memory", 0.85, ratios)
    yield Target(
        "Training on four times the disk budget, against streaming",
        1,
        rate("torch", "a quarter fits", "streaming"),
    )
    yield Target(
        "Training on a slow store, against a local one", 0.8, rate("torch", "slow store", "defaults")
    )
    shares = {_label(name): of(name, "plain") / of(name, "learning") for name in of.named("statistics")}
    yield Target("Staging that learns statistics, against staging alone", 0.77, shares)
    for measure, least, way, peer in (
        ("Fine-tuning on texts, against transformers' Trainer on two ranks", 1.3, "fit", "Trainer"),
        ("`transform` of texts, against a `pipeline` in `predict_batch_udf`", 1.5, "transform", "pipeline"),
    ):
        ratio = of(f"texts/{way}/ours", "rate") / of(f"texts/{way}/{peer}", "rate")
        yield Target(measure, least, {"MiniLM": ratio})


def tables(of: Results) -> Iterator[str]:
    def cases(target: Target, compare: Callable[[float, float], bool]) -> str:
        chosen = {name: ratio for name, ratio in target.ratios.items() if compare(ratio, target.least)}
        return "; ".join(f"{name} {_rounded_down(ratio)}" for name, ratio in chosen.items())

    def table(title: str, names: Iterable[str], columns: dict[str, tuple[str, str]]) -> str:
        """`columns` has each heading's measure and format."""
        rows = (
            [_label(name), *(_cell(of(name, key), form) for key, form in columns.values())] for name in names
        )
        return _table([title, *columns], rows)

    verdicts = ([each.measure, f"{each.least:g}", cases(each, ge), cases(each, lt)] for each in targets(of))
    yield _table(
        ["Our speed as a multiple of the other's", "Target", "Met", "Missed"],
        (row for row in verdicts if any(row[2:])),
    )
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
            for name in of.named("fit")
        ),
    )
    own = (name for name in of.named("fit") if name.endswith("/ours"))
    yield table("Seconds of a first fit", own, {f"`{part}`": (f"first {part}", ".1f") for part in _PARTS})
    calls = {"First call": ("first", ".1f"), "Second call": ("second", ".1f"), "Error": ("error", ".4g")}
    yield table("Seconds to score arrays", of.named("arrays"), calls)
    passes = {"First pass": ("first", _ROUNDED), "Later passes": ("later", _ROUNDED)}
    yield table("Rows a second", of.named("loader"), passes)
    speed = {"Rows a second": ("rate", _ROUNDED), "Final `val_loss`": ("loss", ".2g")}
    yield table("Training", of.named("training"), speed)
    yield table("A worker's own memory, MiB", of.named("memory"), {each: (each, ",.0f") for each in _MEMORY})
    costs = {
        "Staging, s": ("plain", ".2f"),
        "With statistics, s": ("learning", ".2f"),
        "Driver's peak rises, MiB": ("driver rise", ".0f"),
        "A task's, MiB": ("task rise", ".0f"),
    }
    yield table("Raw table, rows", of.named("statistics"), costs)
    texts = {
        "Rows a second": ("rate", ".1f"),
        "Whole fit, s": ("whole", ".0f"),
        "First call, s": ("start", ".0f"),
        "Mean probability": ("mean", ".4f"),
    }
    yield table("Texts", of.named("texts"), texts)


def chart(of: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.4), layout="constrained")
    cases = [(name, each) for name in LARGE for each in FRAMEWORKS]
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
    return ", ".join((TITLES | _LOADER_CASES).get(each, each) for each in trial.split("/")[1:])


def _cell(value: float, form: str) -> str:
    if math.isnan(value):
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if form == _ROUNDED else format(value, form)


def _seconds(of: Results, trial: str, measure: str) -> str:
    is_extrapolated = measure == "transform" and of(trial, "extrapolated") == 1
    return (
        f"about {_cell(of(trial, measure), _ROUNDED)}"
        if is_extrapolated
        else _cell(of(trial, measure), ".1f")
    )


def _rounded_down(ratio: float) -> str:
    """So that a near miss does not read as the target."""
    digits = 0 if ratio >= 20 else 1 if ratio >= 2 else 2
    return f"{math.floor(ratio * 10**digits) / 10**digits:,.{digits}f}"


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) if lines[1:] else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--results", type=Path, help="by default build/benchmarks/SUITE.jsonl")
    parser.add_argument("--chart", type=Path, help="where to draw the fits of the suite 'peers'")
    options = parser.parse_args()
    results = Results(options.suite, options.results or records.OUTPUT / f"{options.suite}.jsonl")
    runs = min(map(len, results.trials.values()))
    print(f"Commit {results.commit}, on {results.hardware}. Medians of {runs} or more runs.")
    if spreads := results.spreads():
        usual, most = statistics.median(spreads), max(spreads)
        print(f"A figure's runs span {usual:.0%} of it as a rule, and {most:.0%} at most.")
    if results.missing:
        print(f"Not measured: {'; '.join(results.missing)}.")
    print("", "\n\n".join(filter(None, tables(results))), sep="\n")
    if options.chart:
        chart(results, options.chart)


if __name__ == "__main__":
    main()
