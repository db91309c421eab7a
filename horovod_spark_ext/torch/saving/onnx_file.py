"""Exports what a scorer does with a batch of tensors, through ``torch.onnx``."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import nn

from horovod_spark_ext.torch.saving.tables import load_whole

Call = Callable[[dict[str, torch.Tensor]], list[torch.Tensor]]


class _ByPosition(nn.Module):
    def __init__(self, network: nn.Module, call: Call, names: list[str]) -> None:
        super().__init__()
        self.network, self.call, self.names = network, call, names

    def forward(self, columns: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.call(dict(zip(self.names, columns, strict=True)))


def write_onnx(network: nn.Module, call: Call, batch: Mapping[str, torch.Tensor], path: Path) -> None:
    """Export ``call``, which runs ``network``, for any number of rows like those of ``batch``."""
    load_whole(network)
    # It would warn four times that torchvision is missing, whatever the network.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with torch.no_grad():
        call(dict(batch))  # A scorer tries out types and shapes in its first call, which cannot be traced.
        torch.onnx.export(
            _ByPosition(network, call, list(batch)).eval(),
            (list(batch.values()),),
            path,
            input_names=[f"input_{at}" for at in range(len(batch))],
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in batch],),
            dynamo=True,
            verbose=False,
        )
