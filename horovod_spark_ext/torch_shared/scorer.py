"""A torch module as a function of batches, for ``transform``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from data_loaders.tensors import to_tensor
from horovod_spark_ext.spark_ml.scorer import Array, Scorer
from horovod_spark_ext.torch_shared.bundle import Bundle
from horovod_spark_ext.torch_shared.casts import float_type
from horovod_spark_ext.torch_shared.inputs import Inputs, as_list, infer_inputs
from horovod_spark_ext.training.shapes import Shape


class TorchScorer(Scorer):
    def __init__(self, module: nn.Module, inputs: Inputs, labels: Sequence[str]) -> None:
        self._bundle = Bundle.of({"model": module})
        self._given, self._labels = inputs, labels
        self._inputs: Inputs | None = None

    @cached_property
    def module(self) -> nn.Module:
        module: nn.Module = self._bundle.open()["model"]
        return module.cpu().eval()

    def __call__(self, features: Mapping[str, Array]) -> list[Array]:
        batch = {name: to_tensor(name, column) for name, column in features.items()}
        inputs = self._inputs = self._inputs or infer_inputs(self.module, self._given, batch)
        with torch.no_grad():
            return self.arrays(inputs.call(self.module, inputs.tensors(batch, float_type(self.module))))

    def arrays(self, outputs: Any) -> list[Array]:
        return [_array(each) for each in as_list(outputs, self._labels)]

    def likely_shapes(self) -> Sequence[Shape | None] | None:
        if self._given.shapes:
            return [
                None if shape is None else tuple(each for each in shape if each > 0)
                for shape in self._given.shapes
            ]
        first = next(
            (layer for layer in self.module.modules() if list(layer.parameters(recurse=False))), None
        )
        width = getattr(first, "in_features", None)
        return [(width,)] if width else None


def _array(output: Any) -> Array:
    if not isinstance(output, torch.Tensor):
        return np.asarray(output)
    tensor = output.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
