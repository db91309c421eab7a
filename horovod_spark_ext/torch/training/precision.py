"""Runs the ``forward`` of a prepared network in 16 bits, while its weights and the loss keep 32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.torch.building import check_full_precision
from horovod_spark_ext.torch.objective import widened


class Autocast:
    """Takes the place of a module's ``forward``, so the module keeps its class. A copy of it has its own.

    Attributes:
        has_run: Whether the module has been called.
    """

    def __init__(self, module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        check_full_precision(module)
        self.__wrapped__: Callable[..., Any] = module.forward
        self.is_on_instance = "forward" in vars(module)
        self._device_type, self._dtype, self.has_run = device.type, dtype, False
        vars(module)["forward"] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.has_run = True
        with torch.autocast(self._device_type, self._dtype):
            return widened(self.__wrapped__(*args, **kwargs), self._dtype)


def remove_autocast(module: nn.Module) -> None:
    """Give the module and its layers their own ``forward`` back."""
    for layer in module.modules():
        if isinstance(forward := vars(layer).get("forward"), Autocast):
            del vars(layer)["forward"]
            if forward.is_on_instance:
                vars(layer)["forward"] = forward.__wrapped__
