"""Adds nodes before and after a network that a framework has exported."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import compose, helper, numpy_helper

from data_loaders.decode.arrow import Array

# LabelEncoder takes doubles from this version of the operators for machine learning, which needs IR 9.
_ML_DOMAIN, _ML_VERSION, _IR_VERSION = "ai.onnx.ml", 4, 9


class Graph:
    """Builds a model around ``network``. A value is known by its name, and nodes run in the order given."""

    def __init__(self, network: onnx.ModelProto) -> None:
        # The prefix keeps the exporter's names apart from the columns'.
        self._model = compose.add_prefix(network, "network/", inplace=True)
        self._graph, self._count = self._model.graph, 0
        graph = self._graph
        self._nodes, self._inputs, self._outputs = list(graph.node), list(graph.input), list(graph.output)
        for field in ("node", "input", "output"):
            graph.ClearField(field)

    def _name(self) -> str:
        self._count += 1
        return f"step/{self._count}"

    def input(self, name: str, values: Array) -> str:
        """Declare an input that takes any number of rows like ``values``."""
        self._graph.input.append(_declared(name, values.dtype, values.shape[1:]))
        return name

    def output(self, name: str, value: str, dtype: Any, row_shape: tuple[int, ...]) -> None:
        self._graph.node.append(helper.make_node("Identity", [value], [name]))
        self._graph.output.append(_declared(name, dtype, row_shape))

    def op(self, kind: str, *arguments: Any, **attributes: Any) -> str:
        """Add a node, and name its result. An argument that is not a name is a constant."""
        inputs = [each if isinstance(each, str) else self._constant(each) for each in arguments]
        self._graph.node.append(helper.make_node(kind, inputs, [result := self._name()], **attributes))
        return result

    def _constant(self, values: Any) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(values), name := self._name()))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def look_up(self, value: str, keys: Array) -> str:
        """Give each value its place among the keys, from 1, or 0."""
        return self.op(
            "LabelEncoder",
            value,
            domain=_ML_DOMAIN,
            keys_tensor=numpy_helper.from_array(keys),
            values_tensor=numpy_helper.from_array(np.arange(1, len(keys) + 1)),
            default_tensor=numpy_helper.from_array(np.zeros(1, np.int64)),
        )

    def network(self, values: list[str]) -> list[str]:
        """Run the network, whose inputs are named by their positions. An exporter may drop an unused one."""
        for each in self._inputs:
            value, kind = values[int(each.name.rpartition("_")[2])], each.type.tensor_type.elem_type
            self._graph.node.append(helper.make_node("Cast", [value], [each.name], to=kind))
        self._graph.node.extend(self._nodes)
        return [each.name for each in self._outputs]

    def serialized(self) -> bytes:
        versions = {each.domain: each.version for each in self._model.opset_import}
        self._model.ClearField("opset_import")
        for domain, version in (versions | {_ML_DOMAIN: _ML_VERSION}).items():
            self._model.opset_import.append(helper.make_opsetid(domain, version))
        self._model.ir_version = max(self._model.ir_version, _IR_VERSION)
        return bytes(self._model.SerializeToString())


def _declared(name: str, dtype: Any, row_shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["rows", *row_shape])
