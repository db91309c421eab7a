"""Rebuilds the module and the optimizer of a model that ``horovod.spark`` saved."""

from __future__ import annotations

import io
from functools import cache
from typing import Any

from horovod_spark_ext.spark_ml.saving.horovod_saves import HorovodSave
from horovod_spark_ext.torch.saving.bundle import load_script


def values_of(saved: HorovodSave) -> dict[str, Any]:
    @cache
    def module() -> Any:
        network = saved.value("model")
        return load_script(network.getvalue()) if isinstance(network, io.BytesIO) else network

    def optimizer() -> Any:
        # It was pickled apart from the module, so its parameters are copies.
        apart = saved.value("optimizer")
        joined = type(apart)(module().parameters(), lr=1)
        joined.load_state_dict(apart.state_dict())
        return joined

    return saved.values({"model": module, "optimizer": optimizer})
