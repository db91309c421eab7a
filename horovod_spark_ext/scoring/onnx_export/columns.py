"""The nodes that make the columns of ``transform`` from the network's outputs, as ``predictions.py`` does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import Array
from data_loaders.decode.kinds import TEXTS, kind_of, numbers
from horovod_spark_ext.scoring import logits
from horovod_spark_ext.scoring.onnx_export.graph import Graph
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.predictions import LABEL_INDEX, NETWORK_OUTPUT, PROBABILITY, RAW, LabelOutput
from horovod_spark_ext.scoring.scorer import Scorer
from horovod_spark_ext.scoring.task import Scoring

# Runtimes add up in different orders. This is the most that a value may be off, as a share of the largest.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Column:
    """One of the graph's outputs, with what ``transform`` gives for the example.

    Attributes:
        is_checked: The rows in which rounding cannot make much of a difference.
    """

    name: str
    expected: Array
    is_checked: Array

    def agrees(self, found: Array, rows: Array) -> bool:
        if found.shape != self.expected[rows].shape:
            return False
        found, expected = found[self.is_checked[rows]], self.expected[rows][self.is_checked[rows]]
        if expected.dtype.kind != "f":
            return bool((found == expected).all())
        largest = np.abs(self.expected[np.isfinite(self.expected)]).max(initial=0)
        return bool(np.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True))


def add_columns(
    graph: Graph, values: list[str], scoring: Scoring, scorer: Scorer, batch: Mapping[str, Array]
) -> list[Column]:
    """Declare the graph's outputs. ``values`` are the network's, and ``batch`` has the example's features."""
    task, columns = scoring.predictions, []
    results = scorer.predict(batch, 1 if task else len(scoring.outputs))
    flat = [
        graph.cast(graph.op("Reshape", value, [-1, each[0].size]), np.float64)
        for value, each in zip(values, results, strict=True)
    ]
    every = np.ones(len(results[0]), bool)

    def add(output: Output, value: str, result: Array, is_checked: Array = every) -> None:
        if isinstance(output, LabelOutput):
            value, expected = graph.op("Gather", _labels(output), value), _labels(output)[result]
        elif type(output) is not Output or output.kind not in ("float64", "dense", "sparse"):
            raise ValueError(
                f"The output {output.name!r} is {output.spark_type.simpleString()}, and export_onnx makes "
                "only doubles and vectors. Return numbers of a fixed shape, and call setRawOutputs(True)."
            )
        elif output.kind == "float64":
            value, expected = graph.op("Reshape", value, [-1]), result.reshape(-1).astype(np.float64)
        else:
            expected = result.reshape(len(result), -1).astype(np.float64)
        graph.output(output.name, value, expected.dtype, expected.shape[1:])
        columns.append(Column(output.name, expected, is_checked))

    if task is None or task.classes is None:
        for at, output in enumerate(scoring.outputs):
            add(output, flat[0 if task else at], results[0 if task else at])
        return columns
    scores = logits.class_scores(results[0], task.classes)
    kind = task.kind_of(scores, scorer, batch)
    raw, probability = _from_scores(graph, flat[0], kind, scores.shape[1])
    chosen = graph.op("ArgMax", probability, axis=1, keepdims=0)
    ranked = np.sort(replace(task, roles=(PROBABILITY,)).values(scorer, batch)[0])
    is_clear = ranked[:, -1] - ranked[:, -2] > 10 * _TOLERANCE
    # The logarithm magnifies the rounding of a probability near 0 or 1.
    is_steady = every if kind == logits.LOGITS else ranked[:, 0] > 0.01
    made = {NETWORK_OUTPUT: (flat[0], every), RAW: (raw, is_steady), PROBABILITY: (probability, every)}
    for role, output, result in zip(task.roles, scoring.outputs, task.values(scorer, batch), strict=True):
        if role != LABEL_INDEX:  # It comes from the label, which a request lacks.
            value, is_checked = made.get(role, (chosen, is_clear))
            add(output, value, result, is_checked)
    return columns


def _labels(output: LabelOutput) -> Array:
    if kind_of(output.labels.type) in TEXTS:
        return np.asarray(output.labels.cast(pa.string()), object)
    return numbers(output.name, output.labels)


def _from_scores(graph: Graph, scores: str, kind: str, width: int) -> tuple[str, str]:
    if kind == logits.LOG_PROBABILITIES and width == 1:
        scores, kind = graph.op("Exp", scores), logits.PROBABILITIES
    if kind == logits.PROBABILITIES:
        scores = graph.op("Concat", graph.op("Sub", 1.0, scores), scores, axis=1) if width == 1 else scores
        scores = graph.op("Log", graph.op("Clip", scores, np.finfo(np.float64).tiny, 1.0))
    elif width == 1:
        scores = graph.op("Pad", scores, [0, 1, 0, 0])
    raw = graph.op("Sub", scores, graph.op("Gather", scores, [1, 0], axis=1)) if width <= 2 else scores
    return raw, graph.op("Softmax", scores, axis=1)
