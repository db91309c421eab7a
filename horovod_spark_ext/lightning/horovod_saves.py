"""Brings a Lightning 1 module that ``horovod.spark`` saved up to the installed Lightning."""

from __future__ import annotations

from typing import Any

from horovod_spark_ext.lightning.packages import find, package_of
from horovod_spark_ext.spark_ml.saving.horovod_saves import HorovodSave
from horovod_spark_ext.torch.saving import horovod_saves


def values_of(saved: HorovodSave) -> dict[str, Any]:
    values = horovod_saves.values_of(saved)
    # Unpickling calls no constructor, so the attributes that Lightning's has gained are missing.
    for layer in values["model"].modules():
        if (package := package_of(layer)) is not None:
            vars(layer).update(vars(find(package, "LightningModule")()) | vars(layer))
    return values
