"""Scores batches with a torch module, for ``transform``."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from data_loaders import Ragged
from data_loaders.decode.rows import between, row_count
from data_loaders.decode.sequences import mask_name
from data_loaders.reading.transformation import stack
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.torch.activations import tracing
from horovod_spark_ext.torch.inputs import Batch, Inputs, as_list, infer_inputs, resized, to_tensors
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.onnx_file import write_onnx
from horovod_spark_ext.torch.saving.tables import load_on_demand
from horovod_spark_ext.torch.saving.weights import StoredWeights
from horovod_spark_ext.training.shapes import Shape, shape_of
from horovod_spark_ext.training.torch_worker import device_of, to_device, to_numpy


class TorchScorer(Scorer):
    """Calls a copy of the module on each batch.

    With ``drops_extras``, outputs beyond ``labels`` are left out, because only the training step used them.
    """

    def __init__(
        self, network: nn.Module | Bundle, inputs: Inputs, labels: Sequence[str], drops_extras: bool
    ) -> None:
        self.files = (network if isinstance(network, Bundle) else Bundle.of({"model": network})).files
        self.is_hollow = isinstance(network, StoredWeights)
        pickling.note_modules(network.modules if isinstance(network, StoredWeights) else {})
        self.features, self._given, self._labels = inputs.columns, inputs, labels
        self._kept = len(labels) if drops_extras and labels else None
        # A process scores many frames with one copy, and their columns may differ in type and shape.
        self._calls: dict[tuple[Any, ...], tuple[Inputs, bool]] = {}
        self._kinds: list[str | None] = []  # The first output's, once it has been traced.
        self.outputs_seen: list[Any] | None = None  # It is a list only while a call is traced.

    @cached_property
    def module(self) -> Any:
        return self._open()

    def load(self) -> None:
        _ = self.module

    def _open(self) -> Any:
        parts = Bundle(self.files).open("hollow" if self.is_hollow else "mapped")
        load_on_demand(module := parts["model"].to(self._device).eval())
        return module

    @cached_property
    def _device(self) -> torch.device:
        return torch.device("cpu") if self.gpu_of is None else device_of(self.gpu_of, use_gpu=True)

    def __call__(self, batch: Mapping[str, Array]) -> list[Array]:
        # Select the GPU, since the module may make tensors on plain "cuda". Index -1 selects nothing.
        with torch.cuda.device(-1 if self._device.index is None else self._device.index):
            return self._on_device(batch)

    def _on_device(self, columns: Mapping[str, Array]) -> list[Array]:
        return self.arrays(self._outputs(to_tensors(columns)))

    def _outputs(self, batch: Batch) -> Any:
        return self._forward(to_device(batch, self._device))

    def export_onnx(self, batch: Mapping[str, Array], path: Path) -> None:
        def call(tensors: Batch) -> list[Any]:
            return as_list(self._outputs(tensors), self._labels)[: self._kept]

        write_onnx(self.module, call, to_tensors(batch), path)

    def _forward(self, batch: Batch) -> Any:
        """Call the module on features that are already on its device."""
        kinds = tuple(
            (getattr(column, "dtype", None), self._shape(name, column)) for name, column in batch.items()
        )
        if kinds not in self._calls:
            self._calls[kinds] = self._infer(batch)
        inputs, is_by_row = self._calls[kinds]
        if not is_by_row:
            return inputs.predict(self.module, batch)
        singles = (between(dict(batch), row, row + 1) for row in range(row_count(batch)))
        rows = [self.arrays(inputs.predict(self.module, each)) for each in singles]
        return [np.stack([each.reshape(-1) for each in output]) for output in zip(*rows, strict=True)]

    def _shape(self, name: str, column: Any) -> Shape:
        """The shape that decides how to call the module, which a padded length does not."""
        masks = self._given.masks
        return shape_of(column)[name in masks or mask_name(name) in masks :]

    def _infer(self, batch: Batch) -> tuple[Inputs, bool]:
        """Find how to call the module, and whether it takes only single rows, as in horovod.spark."""
        rows = len(batch[self.features[0]])
        try:
            return infer_inputs(self.module, self._given, batch if rows > 1 else resized(batch, 2)), False
        except ValueError:
            with suppress(ValueError):
                return infer_inputs(self.module, self._given, resized(batch, 1)), True
            raise

    def arrays(self, outputs: Any) -> list[Array]:
        kept = as_list(outputs, self._labels)[: self._kept]
        if self.outputs_seen is not None:
            self.outputs_seen += kept
        return list(map(_as_array, kept))

    def output_kind(self, batch: Mapping[str, Array]) -> str | None:
        if not self._kinds:
            twin = copy.copy(self)  # Other threads may be scoring with this one.
            traced = twin.outputs_seen = list[Any]()
            with tracing() as trace:
                twin.predict(batch)
            self._kinds.append(trace.kind_of(traced[0]))
        return self._kinds[0]

    def likely_shapes(self) -> Sequence[Shape | None]:
        if shapes := self._given.shapes:
            return [None if each is None else tuple(axis for axis in each if axis > 0) for each in shapes]
        weighted = (layer for layer in self.module.modules() if list(layer.parameters(recurse=False)))
        width = getattr(next(weighted, None), "in_features", None)
        return [(width,)] if width else []


def _as_array(output: Any) -> Any:
    """Convert a tensor, a ``Ragged``, or a list with a value, a text or an array for each row."""
    if isinstance(output, Ragged):
        return output.map_arrays(_as_array)
    if torch.is_tensor(output):
        return to_numpy(output)
    if not isinstance(output, list | tuple) or not output:
        return np.asarray(output)
    rows = stack([to_numpy(row) if torch.is_tensor(row) else row for row in output])
    return Ragged.from_rows(rows) if rows.dtype.kind == "O" and np.ndim(rows[0]) else rows
