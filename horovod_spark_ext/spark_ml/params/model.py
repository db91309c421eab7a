"""The parameters that all models share.

A model keeps some of its fit's parameters, so that ``evaluate`` can run that fit's validation alone.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from data_loaders import Preprocessing
from data_loaders.reading.transformation import Step
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option, options_of, title_of
from horovod_spark_ext.spark_ml.params.columns import ColumnParams
from horovod_spark_ext.spark_ml.params.estimator import SURROUNDINGS, WORKERS
from horovod_spark_ext.spark_ml.params.preprocessing import ENCODED
from horovod_spark_ext.training.classes import EncodeLabel
from horovod_spark_ext.training.early_stopping import BestEpoch

_OBJECTIVE = ("batch_size", "loss", "loss_weights", "metrics", "sample_weight_col", "label_shapes")
_FOR_EVALUATE = (*_OBJECTIVE, *SURROUNDINGS, "on_null", "cache_key")


class ProcessLocal(dict[str, Any]):
    """A dict that is empty after pickling, for values that may hold credentials or open files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class ModelParams(ColumnParams):
    """The parameters of every model."""

    model: Option[Any] = option("The trained network.")
    feature_columns: Option[Sequence[str]] = option(
        "The input columns, in the order of the network's inputs.", checks.names
    )
    label_columns: Option[Sequence[str]] = option("One name for each of the network's outputs.", checks.names)
    outputCols: Option[Sequence[str]] = option(
        "The columns that `transform` adds; `<label>__output` if absent. With no labels that is `output`, or "
        "`output_0`, `output_1` and so on.",
        checks.names,
    )
    raw_outputs: Option[bool] = option(
        "Whether a single output is the network's own value, as a double. False rounds it to its label's "
        "type.\n\n"
        "A boolean is then true above 0.5, or above 0 if the loss takes logits. A value that does not "
        "fit is null.",
        checks.flag,
        default=True,
    )
    batch_size: Option[int] = option(
        "The most rows that `transform` gives the network at once.", checks.positive, default=1024
    )
    use_gpu: Option[bool] = option(
        "Whether `transform` runs the network on its task's GPU, if it has one.\n\n"
        "A model does not take this over from its estimator. Tasks with no assigned GPU are spread over "
        "the visible ones. Each task slot keeps its copy of the network between jobs, so "
        "`spark.task.resource.gpu.amount` limits how many are on one GPU.",
        checks.flag,
        default=False,
    )
    history: Option[Any] = option("The fit's history, in the framework's own shape.")
    epoch_metrics: Option[Sequence[Mapping[str, float]]] = option(
        "One flat dict for each epoch of the fit, with `epoch` and every metric."
    )
    _best: Option[Mapping[str, Any]] = option("The epoch that `monitor` chose, with its rule and its value.")
    timings: Option[Mapping[str, float]] = option(
        "The fit's seconds: `staging`, `start`, `data`, `compute`, `checkpoints` and `lost`.\n\n"
        "They add up to the whole fit. `staging` includes a shuffled copy. `start` is the checks, "
        "starting the workers, the first batch and fetching the model. `data` is the longest that a "
        "worker waited for batches, and `compute` the rest of training and validation. `checkpoints` "
        "leaves out uploads that ran beside training, and `lost` is the launches that lost a worker."
    )
    run_id: Option[str] = option("The run that trained the network.", checks.text)
    _metadata: Option[Mapping[str, Mapping[str, Any]]] = option(
        "The Spark types of the columns that the network was trained on."
    )
    _row_shapes: Option[Mapping[str, Sequence[int]]] = option("The shape of a row of each of those columns.")
    _prepared_shapes: Option[Mapping[str, Sequence[int]]] = option(
        "The shape of a row of each feature after the fit's transformations."
    )
    _units: Option[Mapping[str, str]] = option(
        "What the values of each of those columns count, such as days."
    )
    _column_types: Option[Mapping[str, Any]] = option(
        "Their Arrow types and the session's time zone, by which `predict` reads a pandas frame."
    )
    _without_nan: Option[Sequence[str]] = option("The features in which the fit saw no NaN.")
    _loader_changes: Option[bool] = option(
        "Whether the fit's own loader changes validation features, once that is known."
    )
    _by_position: Option[bool] = option(
        "Whether columns go to the network as they did before format version 3, which ignored most names.",
        default=False,
    )
    _from_horovod: Option[bool] = option(
        "Whether `horovod.spark` saved the model, which then calls its network and rounds as that did.",
        default=False,
    )
    _output_sizes: Option[Sequence[int]] = option(
        "How many values each output has in a row, where the fit found that out."
    )

    _optional_sources: Option[Mapping[str, Any]] = option(
        "The `source_cols` that no feature comes from, each with a row to stand in for it if one is needed."
    )
    _output_layouts: Option[Sequence[Any]] = option("What each output holds, found with `_output_sizes`.")

    _validation: Option[Mapping[str, Any]] = option(
        "The estimator's parameters that `evaluate` needs and the model has not."
    )

    def _named_features(self) -> list[str]:
        return list(self.getFeatureColumns() or ())

    def _network_labels(self) -> list[str]:
        return list(self.getLabelColumns() or ())

    def _sources(self) -> list[str]:
        # Without the transformations, a frame has the features themselves.
        return [] if self.getApplyTransformations() is False else super()._sources()

    def _optional(self) -> Mapping[str, Any]:
        return self.getOrDefault("_optional_sources") or {}

    def setParams(self, **values: Any) -> Self:
        # The sizes of the outputs were measured on the network that is being replaced.
        return super().setParams(**({"_output_sizes": None} if "model" in values else {}) | values)

    def setModel(self, value: Any) -> Self:
        """Set ``model``, the trained network, to ``value``, and return this object."""
        return self._set(model=value, _output_sizes=None)

    def _steps(self) -> tuple[list[Step], list[Step]]:
        before, after = super()._steps()
        if classes := self._classes():
            after.append(EncodeLabel(classes, allows_unknown=True))
        return before, after

    def getClasses(self) -> list[Any] | None:
        """Get the label's values, in the order of ``probability`` and of the network's outputs.

        Returns:
            The classes, or None unless the task is ``"classification"``.
        """
        return None if (classes := self._classes()) is None else classes.labels

    def setLabelColoumns(self, value: Sequence[str]) -> Self:
        """The same as ``setLabelColumns``, in ``horovod.spark``'s spelling."""
        return self._set(label_columns=value)

    def getPreprocessing(self) -> Preprocessing | None:
        """Get what the fit learnt for ``categorical_cols`` and ``continuous_cols``.

        Returns:
            An object with ``vocabularies``, ``means`` and ``stds`` by column, or None if it encoded none.
        """
        return None if (learnt := self._learnt_about(ENCODED)) is None else Preprocessing.from_dict(learnt)

    def getBestEpoch(self) -> int | None:
        """Get the epoch whose weights the model has, if the estimator's ``monitor`` chose one.

        Returns:
            Its ``epoch`` as in ``getEpochMetrics()``, counted from 0 over the run's fits. None if the fit had
            neither ``monitor`` nor ``patience``.
        """
        return None if (best := self._best_epoch()) is None else best.epoch

    def _best_epoch(self) -> BestEpoch | None:
        return None if (best := self.getOrDefault("_best")) is None else BestEpoch(**best)

    def getOutputCols(self) -> list[str]:
        """Get ``outputCols``: the columns that ``transform`` adds."""
        given: list[str] | None = self.getOrDefault("outputCols")
        if not given and self.getLabelColumns() == []:
            count = len(self.getOrDefault("_output_sizes") or [1])
            return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
        return given or [f"{label}__output" for label in self.getLabelColumns() or ()]

    def _estimator_values(self, surroundings: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
        """An estimator's keywords for evaluating this model, with the user's ``params`` on top."""
        if unknown := [name for name in params if name not in _FOR_EVALUATE]:
            raise TypeError(f"evaluate has no parameter {unknown[0]!r}. It takes {', '.join(_FOR_EVALUATE)}.")
        own = {"model": "model", "feature_cols": "feature_columns", "label_cols": "label_columns"}
        needed = {"model": self.isSet("model"), "feature_columns": self._network_features()}
        needed["label_columns"] = self.isSet("label_columns")
        if missing := [name for name, value in needed.items() if not value]:
            raise ValueError(f"{title_of(type(self))} needs {' and '.join(missing)} to evaluate a frame.")
        own |= {name: name for name in options_of(ColumnParams) if self.isSet(name)}
        values: dict[str, Any] = {name: self._given(source).get(source) for name, source in own.items()}
        values |= {**(self.getOrDefault("_validation") or {}), **surroundings, "shuffle": False}
        if params.keys() & WORKERS:
            values |= dict.fromkeys((*WORKERS, "min_num_proc"))
        values |= params
        if values.get("data_module") is None:  # What is encoded then follows from `_learnt` alone.
            for name in ("categorical_cols", "continuous_cols"):
                if params.get(name):
                    raise TypeError(
                        f"evaluate takes {name} only for a data_module: the fit's encoding stays."
                    )
                values.pop(name, None)
        if lacking := [name for name in values.pop("loaded_by", ()) if name not in values]:
            raise ValueError(
                f"The model was trained with a {lacking[0]} of your own, which is not saved with it. Pass it "
                f"to evaluate, or pass {lacking[0]}=None to read the rows as they are."
            )
        return values
