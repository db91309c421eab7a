"""The graph's inputs, and the nodes that do what ``Preprocessing`` and ``on_null`` do in ``transform``."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real

import numpy as np
import pyarrow as pa

from data_loaders import Preprocessing
from data_loaders.decode.arrow import Array, null_mask, storage_array
from data_loaders.decode.kinds import doubles, numbers
from data_loaders.decode.nulls import KEEP
from data_loaders.preprocessing.encoding import CATEGORICAL
from horovod_spark_ext.scoring.onnx_export.graph import Graph
from horovod_spark_ext.scoring.task import Scoring

# A tensor has no nulls. In the example, these stand for one, as any value outside a vocabulary would.
_NO_TEXT, _NO_INTEGER = "\N{REPLACEMENT CHARACTER}null", np.iinfo(np.int64).min


class Features:
    """Takes each column under its own name: raw if the fit encoded it, and else as the network gets it."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring = scoring
        steps = scoring.transformation.before if scoring.transformation else ()
        nothing = Preprocessing(vocabularies={}, means={}, stds={}, kinds={})
        self._learnt = next((each for each in steps if isinstance(each, Preprocessing)), nothing)

    def inputs(self, batch: Mapping[str, Array], raw: Mapping[str, pa.Array]) -> dict[str, Array]:
        """Return what the graph takes for the rows ``raw``, of which ``transform`` has made ``batch``."""
        plain = {name: values for name, values in batch.items() if name not in self._learnt.features}
        return plain | {name: self._raw(name, storage_array(raw[name])) for name in self._learnt.kinds}

    def _raw(self, name: str, cells: pa.Array) -> Array:
        kind, fill = self._learnt.kinds[name], self._scoring.options.null_policy(name)
        if kind == "bytes":
            raise ValueError(f"Column {name!r} holds bytes, which ONNX lacks. Cast it to text for the fit.")
        if kind == "text":
            fill = _NO_TEXT if fill == KEEP else fill if isinstance(fill, str) else ""
            return np.asarray(cells.cast(pa.string()).fill_null(fill), object)
        if name in self._learnt.means or kind in ("float32", "float64", "null"):
            number = float(fill) if isinstance(fill, Real) else np.nan
            return np.where(null_mask(cells), number, doubles(cells))
        values = np.full(len(cells), fill if isinstance(fill, Real) else _NO_INTEGER, np.int64)
        if cells.null_count < len(cells):
            values[~null_mask(cells)] = numbers(name, cells.drop_null())
        return values

    def add(self, graph: Graph, inputs: Mapping[str, Array], names: list[str]) -> list[str]:
        """Declare the inputs, and return the value of each of the network's features ``names``."""
        values = {name: self._filled(graph, name, each) for name, each in inputs.items()}
        for feature, (dtype, columns) in self._learnt.features.items():
            encoded = [
                self._code(graph, name, values[name], inputs[name].dtype)
                if feature == CATEGORICAL
                else self._standardised(graph, name, values[name], dtype)
                for name in columns
            ]
            values[feature] = graph.op("Concat", *(graph.op("Unsqueeze", x, [1]) for x in encoded), axis=1)
        return [values[name] for name in names]

    def _filled(self, graph: Graph, name: str, example: Array) -> str:
        value, fill = graph.input(name, example), self._scoring.options.null_policy(name)
        if example.dtype.kind != "f" or name not in self._scoring.without_nan or not isinstance(fill, Real):
            return value
        return graph.op("Where", graph.op("IsNaN", value), np.array(fill, example.dtype), value)

    def _code(self, graph: Graph, name: str, value: str, dtype: np.dtype[np.generic]) -> str:
        if self._learnt.kinds[name] == "float32":  # 0.1 is then the value that the fit saw.
            value, dtype = graph.cast(value, np.float32), np.dtype(np.float32)
        if keys := self._learnt.vocabularies[name]:
            return graph.look_up(value, np.array(keys, dtype))
        # LabelEncoder needs a key.
        return graph.op("Mul", graph.look_up(value, np.array(["0"], dtype)), 0)

    def _standardised(self, graph: Graph, name: str, value: str, dtype: str) -> str:
        mean, std, largest = self._learnt.means[name], self._learnt.stds[name], float(np.finfo(dtype).max)
        scores = graph.op("Div", graph.op("Sub", value, float(mean)), float(std or 1))
        # Nothing is less than 0, so a column that was constant in the fit is always 0.
        is_used = graph.op("Less", graph.op("Abs", value), np.inf if std else 0.0)
        return graph.cast(graph.op("Clip", graph.op("Where", is_used, scores, 0.0), -largest, largest), dtype)
