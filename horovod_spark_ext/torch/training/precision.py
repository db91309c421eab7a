"""Runs the ``forward`` of a prepared network in 16 bits, while its weights and the loss keep 32."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.torch.building import check_full_precision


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
            return _widened(self.__wrapped__(*args, **kwargs), self._dtype)


def remove_autocast(module: nn.Module) -> None:
    """Give the module and its layers their own ``forward`` back."""
    for layer in module.modules():
        if isinstance(forward := vars(layer).get("forward"), Autocast):
            del vars(layer)["forward"]
            if forward.is_on_instance:
                vars(layer)["forward"] = forward.__wrapped__


def _widened(outputs: Any, narrow: torch.dtype) -> Any:
    """Convert outputs to float32. Their containers keep their classes, since the user's loop reads them."""
    if isinstance(outputs, MutableMapping):
        twin = copy.copy(outputs)
        for name, each in outputs.items():
            twin[name] = _widened(each, narrow)
        return twin
    if type(outputs) in (list, tuple) or hasattr(outputs, "_make"):
        return getattr(outputs, "_make", type(outputs))(_widened(each, narrow) for each in outputs)
    return outputs.float() if isinstance(outputs, torch.Tensor) and outputs.dtype == narrow else outputs
