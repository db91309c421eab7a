"""The Spark ML model that every estimator returns."""

from __future__ import annotations

import logging
import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
from pyspark.ml import Model
from pyspark.sql import DataFrame, types
from typing_extensions import Self

from data_loaders import Transformation
from horovod_spark_ext.launch.preflight import offer_package
from horovod_spark_ext.spark_ml import evaluation, plotting
from horovod_spark_ext.spark_ml.model_params import ModelParams
from horovod_spark_ext.spark_ml.outputs import Output
from horovod_spark_ext.spark_ml.persistence import Saveable
from horovod_spark_ext.spark_ml.scorer import Array, PackedScorer, Scorer
from horovod_spark_ext.spark_ml.scoring import Scoring, predict, select_features
from horovod_spark_ext.spark_ml.transform import score_batches
from horovod_spark_ext.spark_ml.upload import for_tasks
from horovod_spark_ext.staging.names import resolve_columns
from horovod_spark_ext.staging.plan import is_vector
from horovod_spark_ext.training.shapes import Shape, check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)


class HorovodModel(ModelParams, Saveable, Model):
    """A trained network and its columns. ``transform`` is lazy, batched and in eval mode."""

    # Whether an output may take the place of a column with its name.
    _replaces_columns: ClassVar[bool] = True

    _surroundings = evaluation.Surroundings()

    @abstractmethod
    def _scorer(self) -> Scorer:
        """The network as a function of batches."""

    @abstractmethod
    def _float_dtype(self) -> str:
        """The type in which the network takes floating columns."""

    def _estimator(self, values: dict[str, Any]) -> Any:
        """The framework's estimator with these parameters, for ``evaluate``."""
        raise NotImplementedError(f"{type(self).__name__} cannot be evaluated.")

    def evaluate(self, dataset: DataFrame, **params: Any) -> dict[str, float]:
        """The loss and the metrics over every row of ``dataset``, computed as the fit's validation was.

        It runs on the fit's store and workers. ``params`` replaces those, or the loss and the metrics: it
        takes the estimator's ``store``, ``num_proc``, ``backend``, ``batch_size``, ``loss``, ``metrics`` and
        the like. On a cluster, a loaded model needs ``store``.
        """
        metrics: dict[str, float] = self._estimator(evaluation.values_for(self, params))._evaluate(dataset)
        return metrics

    def plot_history(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        metrics: str | Sequence[str] | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> Figure:
        """Draw each metric's training and validation curves, and save the picture to ``path`` if given.

        The best epoch is marked: by ``mode`` of ``monitor``, which is the validation loss if there is one.
        ``mode`` may be left out where the name tells it, as that of a loss or an accuracy does.
        """
        return plotting.plot(self.getEpochMetrics() or [], path, metrics, monitor, mode)

    def setParams(self, **values: Any) -> Self:
        """Set several parameters by keyword, as the constructor does."""
        return super().setParams(**({"_output_sizes": None} if "model" in values else {}) | values)

    def copy(self, extra: Mapping[Any, Any] | None = None) -> Self:
        """A copy with the same uid. The keys of ``extra`` are Params or their names."""
        # A Pipeline hands each stage the Params of all its stages.
        values = {
            getattr(key, "name", key): value
            for key, value in (extra or {}).items()
            if isinstance(key, str) or key.parent == self.uid
        }
        return super().copy().setParams(**values)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        fields = self._feature_fields(dataset)
        features, labels = self.getFeatureColumns(), self.getLabelColumns() or []
        scorer = self._packed_scorer()
        transformation = self._applied_transformation()
        # A transformation was written for rows with labels, so it gets those that the frame has.
        present = [name for name in labels if name in dataset.columns] if transformation else []
        columns = tuple(dict.fromkeys([*features, *present]))
        sizes = self.getOrDefault("_output_sizes")
        if len(sizes or ()) != len(self.getOutputCols()):
            sizes = self._sizes_from_schema(scorer, fields) or sizes
        known = self.getOrDefault("_row_shapes") or {}
        scoring = Scoring(
            scorer=for_tasks(scorer, dataset.sparkSession),
            columns=columns,
            features=tuple(features),
            outputs=self._outputs(sizes),
            options=self._column_options(self._float_dtype()),
            transformation=transformation and _without_edits(transformation, set(labels) - set(columns)),
            batch_size=self.getBatchSize(),
            shapes={name: tuple(shape) for name, shape in known.items()},
        )
        offer_package(dataset.sparkSession)
        return score_batches(dataset, scoring)

    def _packed_scorer(self) -> PackedScorer:
        return PackedScorer.of(self._scorer(), use_gpu=self.getUseGpu())

    def _feature_fields(self, df: DataFrame) -> list[types.StructField]:
        """The features in ``df``, once the model and the frame are known to be fit for ``transform``."""
        if not hasattr(df, "sparkSession"):
            raise TypeError(f"transform takes a Spark DataFrame, but got {type(df).__name__}.")
        needed = {"model": self.getModel(), "feature_columns": self.getFeatureColumns() or None}
        needed["label_columns"] = self.getOutputCols() or None
        if missing := [name for name, value in needed.items() if value is None]:
            raise ValueError(f"{type(self).__name__} needs {' and '.join(missing)} to transform a frame.")
        check_count("input_shapes", self.getInputShapes(), "feature_columns", self.getFeatureColumns())
        names = self.getOutputCols()
        check_count("outputCols", names, "label_columns", self.getLabelColumns() or names)
        if len({name.lower() for name in names}) < len(names):
            raise ValueError(f"Each output needs a column of its own, but outputCols is {names}.")
        taken = {name.lower() for name in df.columns}
        if not self._replaces_columns and (clashes := [name for name in names if name.lower() in taken]):
            raise ValueError(
                f"The output columns {clashes} already exist in the DataFrame. Drop them, or choose other "
                "names with setOutputCols."
            )
        return resolve_columns(df, self.getFeatureColumns(), "feature_columns")

    def _applied_transformation(self) -> Transformation | None:
        return self._transformation() if self.getApplyTransformations() else None

    def _outputs(self, sizes: Sequence[int] | None) -> tuple[Output, ...]:
        names = self.getOutputCols()
        metadata = self.getOrDefault("_metadata") or {}
        kinds = [metadata.get(label, {}).get("spark_data_type") for label in self.getLabelColumns() or names]
        if sizes is not None and len(sizes) != len(names):
            raise ValueError(
                f"The network has {len(sizes)} outputs, but the model has the {len(names)} output columns "
                f"{names}. Give label_columns and setOutputCols one name for each output."
            )
        return tuple(
            Output.for_label(name, kind, sizes[index] if sizes else None, raw=self.getRawOutputs())
            for index, (name, kind) in enumerate(zip(names, kinds, strict=True))
        )

    def _measure_outputs(self, scorer: Scorer, batch: Mapping[str, Array]) -> list[int] | None:
        """Each output's values a row, or None if the network cannot take the batch."""
        try:
            values = predict(scorer, select_features(batch, self.getFeatureColumns()))
        except Exception:
            # If real rows fail too, transform's tasks raise the error.
            logger.debug("The size of the network's outputs is unknown.", exc_info=True)
            return None
        return [each[0].size for each in values]

    def _sizes_from_schema(
        self, packed: PackedScorer, fields: Sequence[types.StructField]
    ) -> list[int] | None:
        """Try the network on made-up rows, since reading a real one would run a Spark job."""
        scorer, features = packed.copy(), self.getFeatureColumns()
        likely = list(scorer.likely_shapes() or ())
        likely = likely if len(likely) == len(features) else [None] * len(features)
        batch = {}
        for name, field, shape in zip(features, fields, likely, strict=True):
            known = self._row_shape(name, field)
            if known is None and shape is None:
                return None
            batch[name] = self._made_up(field.dataType, (2, *((shape or ()) if known is None else known)))
        if transformation := self._applied_transformation():
            # It may refuse or drop made-up rows.
            with suppress(Exception):
                if sizes := self._measure_outputs(scorer, transformation(dict(batch))):
                    return sizes
        return self._measure_outputs(scorer, batch)

    def _row_shape(self, name: str, field: types.StructField) -> Shape | None:
        if not (is_vector(field.dataType) or isinstance(field.dataType, types.ArrayType)):
            return ()
        if (known := (self.getOrDefault("_row_shapes") or {}).get(name)) is not None:
            return tuple(known)
        size = (
            (self.getPadTo() or {}).get(name)
            or (self.getOrDefault("_metadata") or {}).get(name, {}).get("shape")
            or (field.metadata or {}).get("ml_attr", {}).get("num_attrs")
        )
        return (size,) if size else None

    def _made_up(self, data_type: types.DataType, shape: Shape) -> Array:
        while isinstance(data_type, types.ArrayType):
            data_type = data_type.elementType
        if isinstance(data_type, types.StringType | types.BinaryType):
            return np.full(shape, "a" if isinstance(data_type, types.StringType) else b"a", object)
        floating = is_vector(data_type) or isinstance(data_type, types.FractionalType)
        return np.zeros(shape, self._float_dtype() if floating else np.int64)


def _without_edits(transformation: Transformation, absent: set[str]) -> Transformation:
    edits: list[Any] = [edit for edit in transformation.edit_fields or () if edit[0] not in absent]
    return replace(transformation, edit_fields=edits)
