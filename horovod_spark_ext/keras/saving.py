"""What the Keras estimator and model share: custom objects, and saving the network as ``.keras``."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import keras

from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.persistence import OBJECTS, Saveable

_NETWORK = "model.keras"
_CUSTOM_OBJECTS = "custom_objects"


class KerasSaveable(Saveable):
    custom_objects: Option[Mapping[str, Any]] = option(
        "Classes and functions by name, as for `keras.models.load_model`. Those in the model are found "
        "without it.",
        checks.dict_of(),
        default=None,
    )

    def getCustomObjects(self) -> dict[str, Any]:
        """Get ``custom_objects``: classes and functions by name."""
        return self.getOrDefault("custom_objects") or {}

    def _network(self) -> Any:
        model = self.getModel()
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"model must be a Keras 3 model, but got {type(model).__module__}.{type(model).__name__}. "
                "Build it with `import keras`, not tf_keras."
            )
        return model

    def _pack(self, objects: dict[str, Any]) -> dict[str, bytes]:
        files, model = {}, None
        if "model" in objects:
            model = self._network()
            packed = Archive.of(model, self.getCustomObjects())
            files = {
                _NETWORK: packed.data,
                _CUSTOM_OBJECTS: pickling.dumps(packed.objects),
            }
        return {**files, OBJECTS: archive.dumps(objects, model)}

    @classmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        model = None
        if _NETWORK in files:
            model = Archive(files[_NETWORK], pickle.loads(files[_CUSTOM_OBJECTS])).load()
        objects: dict[str, Any] = archive.loads(files[OBJECTS], model)
        return objects
