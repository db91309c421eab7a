"""The Spark ML model of a Keras network, and the saving that it shares with the estimator."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np

from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from horovod_spark_ext.keras.inputs import Inputs, as_tensors, float_dtype, output_slots
from horovod_spark_ext.keras.predictor import Predictor
from horovod_spark_ext.keras.scorer import KerasScorer, Settings
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.spark_ml import checks, preprocessing
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.model import MADE_UP_ROWS, HorovodModel
from horovod_spark_ext.spark_ml.persistence import OBJECTS, Saveable
from horovod_spark_ext.training.job import Job

_NETWORK = "model.keras"
_CUSTOM_OBJECTS = "custom_objects"


class KerasSaveable(Saveable):
    """Has the custom objects, and saves the network in the ``.keras`` format."""

    custom_objects: Option[Mapping[str, Any]] = option(
        "Classes and functions by name, as for `keras.models.load_model`. Those in the model are found "
        "without it.",
        checks.dict_of(),
        default=None,
    )

    def getCustomObjects(self) -> dict[str, Any]:
        """Get ``custom_objects``: classes and functions by name. It is an empty dict if there are none."""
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
            files = {_NETWORK: packed.data, _CUSTOM_OBJECTS: pickling.dumps(packed.objects)}
        return {**files, OBJECTS: archive.dumps(objects, model)}

    @classmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        model = None
        if _NETWORK in files:
            model = Archive(files[_NETWORK], pickle.loads(files[_CUSTOM_OBJECTS])).load()
        objects: dict[str, Any] = archive.loads(files[OBJECTS], model)
        return objects


class KerasModel(KerasSaveable, HorovodModel):
    """A trained Keras network and its columns. ``transform`` adds a column for each output.

    ``getHistory()`` is a dict from each metric's name to its value in each epoch of the fit.
    """

    _floatx: Option[str] = option(
        "Keras's `floatx` during `transform`. The driver's if absent.",
        checks.one_of("bfloat16", "float16", "float32", "float64"),
        default=None,
    )

    def _estimator(self, values: dict[str, Any]) -> Any:
        from horovod_spark_ext.keras.estimator import KerasEstimator

        estimator = KerasEstimator(**values, custom_objects=self.getCustomObjects())
        estimator._evaluation_floatx = self.getOrDefault("_floatx")
        return estimator

    def _scorer(self) -> Scorer:
        settings = Settings.current(self.getOrDefault("_floatx"))
        network = self._network()
        if not network.built:
            raise ValueError(f"The model {network.name!r} has no weights yet. Build or train it first.")
        # Executors recognise a network that they already have by its bytes, so those hold no time.
        saved = Archive.of(network, self.getCustomObjects()).undated()
        columns = self.getFeatureColumns(), self.getLabelColumns() or self.getOutputCols()
        by_position = self.getOrDefault("_by_position")
        predictor = partial(Predictor, saved, *columns, self.getInputShapes(), by_position)
        return KerasScorer(settings, pickling.dump_payload(predictor))

    @contextmanager
    def _validation_batches(self, job: Job) -> Iterator[Iterable[Any]]:
        inputs = Inputs(self._network(), job.feature_cols, None, by_position=job.by_position)

        def make_dataset(reader: Any, batch_size: int, *args: Any, **kwargs: Any) -> Iterable[Any]:
            return NumpyDataLoader(reader, batch_size, 0)

        # Without this keyword the default module hands out its loader's batches as they are.
        is_default = issubclass(job.data_module or PetastormDataModule, PetastormDataModule)
        extra = {} if is_default else {"make_dataset": make_dataset}
        with preprocessing.validation_batches(job, PetastormDataModule, **extra) as batches:
            yield (inputs.columns_of(each[0]) if type(each) in (tuple, list) else each for each in batches)

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        network, labels = self._network(), self.getLabelColumns()
        loss, position, key = network.loss, 0, None
        if len(labels) > 1:
            by_position = self.getOrDefault("_by_position")
            position = output_slots(network, network.output, labels, by_position=by_position).order[index]
            key = sorted(network.output)[position] if isinstance(network.output, dict) else None
        names = getattr(network, "output_names", None)
        layer = network.get_layer(names[position]) if names else network.layers[-1]
        if getattr(layer, "activation", None) is keras.activations.sigmoid:
            raise NotImplementedError("Keras gives such a loss the logit from before the sigmoid.")
        if isinstance(loss, dict):
            loss = loss[key or layer.name] if len(loss) > 1 else next(iter(loss.values()))
        elif isinstance(loss, list | tuple):
            loss = loss[position]
        pair = as_tensors([np.full((MADE_UP_ROWS, 1), each, "float32") for each in (label, output)])
        return float(keras.ops.mean(keras.losses.get(loss)(*pair)))

    def _float_dtype(self) -> str:
        return "float64" if self.getOrDefault("_floatx") == "float64" else float_dtype(self._network())
