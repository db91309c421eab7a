"""Reads what ``horovod.spark`` 0.28 saved, without Horovod.

It wrote Spark's metadata file alone, in which each parameter is the Base64 text of a pickle. Each framework's
module of this name rebuilds the network.
"""

from __future__ import annotations

import base64
import dis
import importlib
import io
import os
import pickle
import platform
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from types import CodeType
from typing import Any

from pyspark.ml import PipelineModel
from pyspark.ml.pipeline import PipelineSharedReadWrite
from pyspark.ml.util import DefaultParamsReader

from data_loaders.storage import urls
from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn
from horovod_spark_ext import internals
from horovod_spark_ext.spark_ml.declaration import title_of
from horovod_spark_ext.spark_ml.saving.saved_folder import SavedFolder

# Our classes have the same names and modules, in our package.
_MODELS = {
    f"horovod.spark.{name}": f"horovod_spark_ext.{name}"
    for name in ("torch.estimator.TorchModel", "lightning.estimator.TorchModel", "keras.estimator.KerasModel")
}
# They are named as text, since each imports its framework.
_READERS = {
    "keras": "horovod_spark_ext.keras.horovod_saves",
    "lightning": "horovod_spark_ext.lightning.horovod_saves",
    "torch": "horovod_spark_ext.torch.saving.horovod_saves",
}
# A LightningModule from a script or a notebook names its base class by the path that it had then.
_MOVED = {"pytorch_lightning.core.lightning": "pytorch_lightning"}
_PIPELINE = "pyspark.ml.pipeline.PipelineModel"
# No prediction depends on these, so a model is not refused for their sake.
_OF_THE_FIT = ("history", "optimizer", "loss", "loss_constructors")


@dataclass(frozen=True)
class HorovodSave:
    """The parameters of a model that ``horovod.spark`` saved, still encoded."""

    path: str
    encoded: Mapping[str, str]

    def pickled(self, name: str) -> bytes:
        return base64.b64decode(self.encoded[name])

    def value(self, name: str) -> Any:
        return _Unpickler(io.BytesIO(self.pickled(name))).load()

    def values(self, rebuild: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Decode every parameter. ``rebuild`` has a function for each one that needs more than unpickling."""
        values = {}
        for name in sorted(self.encoded, key=_OF_THE_FIT.__contains__):
            try:
                values[name] = rebuild[name]() if name in rebuild else self.value(name)
            except Exception as error:
                problem = f"The {name} that horovod.spark saved at {self.path} cannot be rebuilt here"
                cause = f"{type(error).__name__}: {error}"
                if name not in _OF_THE_FIT:
                    raise RuntimeError(
                        f"{problem} ({cause}). Its classes must be importable. If that is not enough, write "
                        "its weights in the old environment, and load them into a new network: see "
                        '"Carrying the weights over" in docs/recipes/from-horovod.md.'
                    ) from error
                warn(f"{problem} ({cause}), and is left out. transform does not need it.")
        return values


def saved_values(cls: type, path: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Rebuild the parameters in ``metadata``. Raise ValueError unless ``cls`` stands for the saved class."""
    saved, path = metadata["class"], urls.redact(path)
    given = {**metadata.get("defaultParamMap", {}), **metadata["paramMap"]}
    bases = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    own = next((base for base in bases if base in _MODELS.values()), None)
    if "feature_cols" in given and "num_proc" in given:
        raise ValueError(
            f"{path} holds a {saved}. Only the models that horovod.spark saved can be loaded, so build the "
            "estimator again."
        )
    if saved in _MODELS:
        if _MODELS[saved] != own:
            raise ValueError(f"{path} holds a {saved}. Open it with {_MODELS[saved]}.load.")
    elif own is None or not {"model", "feature_columns", "_metadata"} <= given.keys():
        raise ValueError(f"{path} holds a {saved}, and {title_of(cls)}.load cannot read that.")
    elif bases[0] == own:
        raise ValueError(
            f"{path} holds a {saved}, a subclass of a horovod.spark model, which may predict in its own way. "
            "Derive that class from the model of horovod_spark_ext instead, and call its load."
        )
    save = HorovodSave(path, {name: text for name, text in given.items() if text is not None})
    framework = importlib.import_module(_READERS[str(own).split(".")[1]])
    return {**framework.values_of(save), "_from_horovod": True}


@public("horovod_spark_ext")
def load_horovod_pipeline(path: str | os.PathLike[str]) -> PipelineModel:
    """Load a ``PipelineModel`` in which ``horovod.spark`` saved a model, with our class for that stage.

    ``PipelineModel.load`` would import Horovod. Loading runs code from the files, so you must trust them.

    Here and in a model's own ``load``, such a model predicts as it did: features go by position, Lightning's
    hooks are not run, and an output is rounded to its label's type unless you call ``setRawOutputs(True)``. A
    Keras model is not compiled, so ``evaluate`` needs ``loss``. Write a notebook's Keras 2 layer for Keras 3,
    and load within ``keras.saving.custom_object_scope``. A network whose masks Keras 3 would treat
    differently is refused. Through Spark Connect a save may have 72 MB: convert a larger one on classic
    Spark.

    Args:
        path: The folder that ``PipelineModel.save`` wrote.

    Returns:
        The pipeline. Once it has been saved again, ``PipelineModel.load`` opens it.

    Raises:
        ValueError: If the folder holds something else.
        RuntimeError: If a stage's network cannot be rebuilt here.
    """
    pipeline: PipelineModel = _load_stage(os.fspath(path), is_root=True)
    return pipeline


def _load_stage(path: str, *, is_root: bool = False) -> Any:
    spark = PipelineModel.read().sparkSession  # The builder does not find a Connect session.
    metadata = SavedFolder.at(spark, path).read_metadata()
    saved = metadata["class"]
    if saved == _PIPELINE:
        uids, folder = metadata["paramMap"]["stageUids"], f"{path}/stages"
        paths = [
            PipelineSharedReadWrite.getStagePath(uid, at, len(uids), folder) for at, uid in enumerate(uids)
        ]
        pipeline = PipelineModel([_load_stage(each) for each in paths])
        internals.reset_uid(pipeline, metadata["uid"])
        return pipeline
    if is_root:
        raise ValueError(
            f"{urls.redact(path)} holds a {saved}, and not a PipelineModel with a Python stage. Open it with "
            "that class's load."
        )
    if saved not in _MODELS:
        return DefaultParamsReader.loadParamsInstance(path, internals.ml_context(spark))
    module, _, name = _MODELS[saved].rpartition(".")
    return getattr(importlib.import_module(module), name).load(path)


class _Unpickler(pickle.Unpickler):
    """Refuses another Python's bytecode, which would crash this one. Horovod did not record its version."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(_MOVED.get(module, module), name)
        # This is how cloudpickle names the type of the code in a script's or a notebook's classes.
        if module.startswith("cloudpickle") and name == "_builtin_type":
            return lambda kind: _checked_code if kind == "CodeType" else found(kind)
        return found


def _checked_code(*arguments: Any) -> CodeType:
    instructions, lines, *rest = (each for each in arguments if isinstance(each, bytes))
    if sys.version_info < (3, 11):
        # Python 3.10 was the first whose table of lines covers all the instructions.
        is_ours = not rest and sum(lines[::2]) == len(instructions)
    else:
        # Since 3.11, each version has renumbered RESUME, or changed how many cache entries follow a call.
        own, theirs = dict(_cache_entries(_cache_entries.__code__.co_code)), _cache_entries(instructions)
        is_ours = bool(rest) and dis.opmap["RESUME"] in instructions[::2]
        is_ours = is_ours and all(own.get(operation, count) == count for operation, count in theirs)
    if not is_ours:
        raise pickle.UnpicklingError(
            "it holds the code of a script or a notebook, compiled by another version of Python than this "
            f"{platform.python_version()}"
        )
    return CodeType(*arguments)


def _cache_entries(instructions: bytes) -> list[tuple[int, int]]:
    """List each operation with the number of cache entries after it, which are zeros."""
    counts: list[tuple[int, int]] = []
    for operation, repeats in groupby(instructions[::2]):
        if operation:
            counts.append((operation, 0))
        elif counts:
            counts[-1] = counts[-1][0], len(list(repeats))
    return counts
