"""The Spark ML model of a Keras network."""

from __future__ import annotations

from typing import Any

from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.inputs import float_dtype
from horovod_spark_ext.keras.saving import KerasSaveable
from horovod_spark_ext.keras.scorer import KerasScorer
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.launch import payload
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.model import HorovodModel
from horovod_spark_ext.spark_ml.scorer import Scorer


class KerasModel(KerasSaveable, HorovodModel):
    """A trained Keras network and its columns. ``transform`` adds a column for each output.

    ``getHistory()`` is a dict from each metric's name to its value in each epoch of the fit.
    """

    _replaces_columns = False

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
        return KerasScorer(
            settings,
            # By these bytes, executors know a network that they already have.
            payload.dumps(Archive.of(network, self.getCustomObjects()).undated()),
            self.getFeatureColumns(),
            self.getLabelColumns() or self.getOutputCols(),
            self.getInputShapes(),
        )

    def _float_dtype(self) -> str:
        return "float64" if self.getOrDefault("_floatx") == "float64" else float_dtype(self._network())
