"""The parameters that the three models share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.params import ColumnParams


class ModelParams(ColumnParams):
    """The parameters of every model."""

    model: Option[Any] = option("The trained network.", default=None)
    feature_columns: Option[Sequence[str]] = option(
        "The input columns, in the order of the network's inputs.", checks.names, default=None
    )
    label_columns: Option[Sequence[str]] = option(
        "One name for each of the network's outputs.", checks.names, default=None
    )
    outputCols: Option[Sequence[str]] = option(
        "The columns that `transform` adds; `<label>__output` if absent.", checks.names, default=None
    )
    raw_outputs: Option[bool] = option(
        "Whether a single output is the network's own value, as a double. False rounds it to its label's "
        "type.",
        checks.flag,
        default=True,
    )
    batch_size: Option[int] = option(
        "The most rows that `transform` gives the network at once.", checks.positive, default=1024
    )
    use_gpu: Option[bool] = option(
        "Whether `transform` runs the network on its task's GPU, if it has one.", checks.flag, default=False
    )
    history: Option[Any] = option("The fit's history, in the framework's own shape.", default=None)
    epoch_metrics: Option[Sequence[Mapping[str, float]]] = option(
        "One flat dict for each epoch of the fit, with `epoch` and every metric.", default=None
    )
    timings: Option[Mapping[str, float]] = option(
        "The fit's seconds: `staging`, `start`, `data`, `compute`, `checkpoints` and `lost`.", default=None
    )
    run_id: Option[str] = option("The run that trained the network.", checks.text, default=None)
    _metadata: Option[Mapping[str, Mapping[str, Any]]] = option(
        "The Spark types of the columns that the network was trained on.", default=None
    )
    _row_shapes: Option[Mapping[str, Sequence[int]]] = option(
        "The shape of a row of each of those columns.", default=None
    )
    _prepared_shapes: Option[Mapping[str, Sequence[int]]] = option(
        "The shape of a row of each feature after the fit's transformations.", default=None
    )
    _units: Option[Mapping[str, str]] = option(
        "What the values of each of those columns count, such as days.", default=None
    )
    _without_nan: Option[Sequence[str]] = option("The features in which the fit saw no NaN.", default=None)
    _loader_changes: Option[bool] = option(
        "Whether the fit's own loader changes validation features, once that is known.", default=None
    )
    _by_position: Option[bool] = option(
        "Whether columns go to the network as they did before format version 3, which ignored most names.",
        default=False,
    )
    _output_sizes: Option[Sequence[int]] = option(
        "How many values each output has in a row, where the fit found that out.", default=None
    )

    _validation: Option[Mapping[str, Any]] = option(
        "The estimator's parameters that `evaluate` needs and the model has not.", default=None
    )

    def setModel(self, value: Any) -> Self:
        """Set ``model``: the trained network."""
        return self._set(model=value, _output_sizes=None)

    def setLabelColoumns(self, value: Sequence[str]) -> Self:
        """``setLabelColumns``, as ``horovod.spark`` spells it."""
        return self._set(label_columns=value)

    def getOutputCols(self) -> list[str]:
        """Get ``outputCols``: the columns that ``transform`` adds."""
        given: list[str] | None = self.getOrDefault("outputCols")
        return given or [f"{label}__output" for label in self.getLabelColumns() or ()]
