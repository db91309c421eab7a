"""The Spark ML model that every estimator returns.

``transform`` can run a fit's transformation, but not its loader or data module. Whether one of those changes
the features is found by trying it on the driver. That may have side effects, so it waits until it is needed.
"""

from __future__ import annotations

import logging
import math
import os
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
from pyspark.ml import Model
from pyspark.sql import DataFrame, types

from data_loaders import ColumnOptions, Transformation
from data_loaders.decode.columns import by_exact_name
from horovod_spark_ext import tracking
from horovod_spark_ext.extras import needing
from horovod_spark_ext.launch.spark.preflight import offer_package
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.layouts import Layout, size_of
from horovod_spark_ext.scoring.logits import LOGITS, kind_by_loss, takes_logits
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.predictions import LABEL_INDEX, NETWORK_OUTPUT, Predictions, task_outputs
from horovod_spark_ext.scoring.scorer import (
    Array,
    PackedScorer,
    Scorer,
    carried,
    check_lengths,
    layouts_on_worker,
)
from horovod_spark_ext.scoring.task import Scoring, nan_error, row_hashes
from horovod_spark_ext.spark_ml import sources, transform
from horovod_spark_ext.spark_ml.declaration import title_of
from horovod_spark_ext.spark_ml.params import ModelParams, ProcessLocal
from horovod_spark_ext.spark_ml.planning import Sample, without_nans
from horovod_spark_ext.spark_ml.predict import FitColumns, Predictor, check_table, types_of_fit
from horovod_spark_ext.spark_ml.saving.persistence import Saveable
from horovod_spark_ext.spark_ml.transform import Conversion
from horovod_spark_ext.staging.fields import with_fields
from horovod_spark_ext.staging.plan import (
    array_element,
    check_frame,
    column_positions,
    is_structured,
    is_vector,
    present_columns,
)
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.values import scan_non_finite
from horovod_spark_ext.training.gpu_errors import trial_on_cpu
from horovod_spark_ext.training.job import Job, Outcome, Trainer
from horovod_spark_ext.training.shapes import Shape, check_count

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

# The network is tried on this many rows made up from a schema, where reading real ones would run a Spark job.
MADE_UP_ROWS = 2
# Staging counts every NaN. In other Parquet the driver has to search for them, and reads at most this much.
_NAN_SCAN_BYTES = 32 << 20
# The user's loader is tried on at most this much.
_TRIAL_ROWS, _TRIAL_BYTES = 4096, 64 << 20


class _NaNsFound(Exception):
    """Stops an evaluation before its launch. The argument has `on_null` for each column with a new NaN."""


class HorovodModel(ModelParams, Saveable, Model):
    """A trained network and its columns. ``transform`` is lazy, batched and in eval mode.

    - A timestamp where the fit had a date must be a midnight in the session's time zone. Other kinds of time
      are cast. NaN follows ``on_null`` in a feature where the fit saw none, and ``fit_on_parquet`` looks for
      it in only 32 MB of each set. ``setOnNull(float("nan"))`` lets it through.
    - A module that takes only one row at a time is scored row by row, which is far slower.
    - A module of yours that is edited while the driver runs is sent by value from then on, so workers run the
      code that the driver has. After an edit of one that is imported inside a function, start a new Spark
      session. If the weights are still in files, call ``getModel()`` before you score or save after an edit.
    - Weights from a ``model_fn`` or a ``train_fn`` stay in the run's ``weights_*`` folder, which no fit or
      command deletes while the model lives. ``getModel()`` and ``pickle`` load them. ``save`` does not.
    - A sharded table is fetched to each host's disk and mapped, so it does not count against Spark's or
      YARN's memory limits. ``load`` needs room for it in ``TMPDIR``.
    """

    _surroundings = ProcessLocal()  # The fit's store and workers, for `evaluate`.
    _untried = ProcessLocal()  # The job of a fit whose own loader has not been tried yet.
    _resident = ProcessLocal()  # What `predict` has loaded.

    @abstractmethod
    def _scorer(self) -> Scorer:
        """Wrap the network as a function of batches."""

    def _estimator(self, values: dict[str, Any]) -> Any:
        """Build the framework's estimator with these parameters, for ``evaluate``."""
        raise NotImplementedError(f"{type(self).__name__} cannot be evaluated.")

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        """Compute the fit's loss at this value of one output and its label. ``batch`` is made-up features."""
        raise NotImplementedError(f"The loss of {type(self).__name__} is not known.")

    def _validation_batches(self, job: Job, opened: ExitStack) -> Iterable[Any]:
        """Open the user's validation loader until ``opened`` closes. Its batches have features by name."""
        raise NotImplementedError(f"{type(self).__name__} cannot run a loader on the driver.")

    def _network_state(self) -> Any:
        """Return a value that changes when the user changes the network in place."""
        packed = self._packed_scorer()
        return packed.digest, packed.files_key

    def getModel(self) -> Any:
        """Get the trained network. A further fit of it on the same columns keeps this model's preprocessing.

        Returns:
            The network, or None if none is set.
        """
        self._note_encoding(network := self.getOrDefault("model"))
        return network

    def predict(self, table: Any) -> Any:
        """Score a table in this process, as ``transform`` would. It needs no Spark session.

        Each column is read with the type that it had in the fit. Floats from 2^53 on cannot stand for
        integers, so use ``Int64``. A timestamp with no zone is in that of the active Spark session, or else
        of the fit's. The first call loads a copy of the network, which is kept until a parameter or a weight
        changes.

        Args:
            table: A pandas DataFrame or an Arrow table. In pandas, NaN is a null.

        Returns:
            A table of the same kind, with the columns that ``transform`` adds. A vector is a NumPy array in
            pandas, and a list in Arrow.

        Raises:
            TypeError: If ``table`` is of another kind.
            ValueError: If it does not suit the model.
        """
        check_table(table)
        return self._predictor()(table, self._local_scoring)

    def export_onnx(self, path: str | os.PathLike[str], example: Any, *, overwrite: bool = False) -> None:
        """Write one ONNX file that takes the frame's columns and gives those that ``transform`` adds.

        The file holds the vocabularies, means and classes too, and takes any number of rows. It is written
        only if onnxruntime and ``transform`` agree on the example, to 1e-4 of each column's largest value.
        It needs the ``onnx`` extra.

        Each input has its column's name. One of ``continuous_cols`` is float64, with NaN for a null. One of
        ``categorical_cols`` is text, int64 or float64, and any unseen value stands for a null. Other
        features are as the network gets them: padded, and with their masks. Dates count days since 1970, and
        other times microseconds. The file fills NaN as ``on_null`` says, but refuses and drops no row.

        Args:
            path: A local file.
            example: A few typical rows, as for ``predict``. Up to a batch of them is used.
            overwrite: Whether to replace a file that is there.

        Raises:
            FileExistsError: If ``path`` exists, without ``overwrite``.
            ValueError: If the file would give other answers. It cannot hold a transformation, a tokenizer,
                hashed columns, arrays of varying length, outputs other than numbers, or over 2 GB.
        """
        with needing("onnx"):
            from horovod_spark_ext.scoring.onnx_export.export import export

            check_table(example)
            export(*self._predictor().planned(example, self._local_scoring), path, overwrite=overwrite)

    def _predictor(self) -> Predictor:
        self._try_loader()
        predictor, state = self._resident.get("predictor"), self.isSet("model") and self._network_state()
        if predictor is None or not predictor.is_current(self.extractParamMap(), state):
            predictor = Predictor(self.extractParamMap(), state, self._packed_scorer(), self._fit_columns())
            self._resident = ProcessLocal(predictor=predictor)
        return predictor

    def _fit_columns(self) -> FitColumns:
        recorded, metadata, units = (
            self.getOrDefault(name) or {} for name in ("_column_types", "_metadata", "_units")
        )
        with_nan = set(self._read_features()).difference(self.getOrDefault("_without_nan") or ())
        return FitColumns(self._frame_names(), recorded, metadata, units, with_nan)

    def _local_scoring(self, frame: DataFrame, scorer: PackedScorer) -> Scoring:
        self._check_frame(frame)
        return self._scoring(frame, scorer)[0]  # The table's columns have their units already.

    def evaluate(self, dataset: DataFrame, **params: Any) -> dict[str, float]:
        """Compute the loss and the metrics over every row of ``dataset``, as the fit's validation did.

        Like ``transform``, it computes without mixed precision. A LightningModule's result has what its
        ``validation_step`` logs, without the prefix ``val_``. In Keras a new ``loss`` drops ``loss_weights``.
        A loaded model needs its own loader or data module passed again, or None in its place.

        Args:
            dataset: A frame with the features and the labels.
            **params: Replacements for the fit's ``store``, ``num_proc``, ``backend``, ``batch_size``,
                ``loss``, ``metrics`` and the like. On a cluster, a loaded model needs ``store``.

        Returns:
            The loss and each metric, by name.

        Raises:
            TypeError: If ``params`` has a keyword that an evaluation does not take.
            ValueError: If the model lacks something that the fit had, or the frame does not suit it.
            WorkerError: If a worker raises, or is lost and no retry is left.
        """
        estimator = self._estimator(self._estimator_values(self._surroundings, params))
        by_position = self.getOrDefault("_by_position")
        evaluate: Callable[..., dict[str, float]] = partial(estimator._evaluate, by_position=by_position)
        check_frame(dataset)
        dataset = with_fields(dataset, self._frame_names())
        names = present_columns(dataset, [*self._read_columns(), *(self.getSourceCols() or ())])
        units = self.getOrDefault("_units") or {}
        df = transform.converted(dataset, transform.conversions(dataset, units, names))
        try:
            return evaluate(df, self._check_staged)
        except _NaNsFound as found:
            policies = found.args[0]
        positions = column_positions(df, policies, "feature_columns")
        # Looking for NaN in Spark is slow, so only a frame that is known to hold one pays for it.
        fields = df.schema.fields
        changes = {
            at: partial(without_nans, data_type=fields[at].dataType, on_null=policy)
            for at, policy in zip(positions, policies.values(), strict=True)
        }
        if key := estimator.getCacheKey():
            estimator.setCacheKey(f"{key} without NaN")
        return evaluate(transform.converted(df, changes), lambda data: None)

    def _check_staged(self, data: PreparedData) -> None:
        """Refuse in an evaluation what ``transform`` refuses: a broadcast length, or a NaN that is new."""
        scorer, features = (lambda: self._packed_scorer().copy()), self._read_features()
        first, rest = self._transformation().split()
        check_lengths(scorer, first(data.train.head(MADE_UP_ROWS)), features, self._shapes(), rest)
        with_nan = _columns_with_nan(data)
        if found := [name for name in self.getOrDefault("_without_nan") or () if name in with_nan]:
            policies = {name: data.train.columns[name].on_null for name in found}
            refused = [name for name in found if policies[name] == "error"]
            raise nan_error(refused[0]) if refused else _NaNsFound(policies)

    def plot_history(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        metrics: str | Sequence[str] | None = None,
        monitor: str | None = None,
        mode: Literal["min", "max"] | None = None,
    ) -> Figure:
        """Draw each metric's training and validation curves, and mark the best epoch.

        Args:
            path: Where to save the picture, if anywhere.
            metrics: The metrics to draw. By default, all of them.
            monitor: The metric that decides the best epoch. By default it is the fit's ``monitor``, whose
                epoch the model has, and without one the validation loss if there is one.
            mode: Whether its lowest or highest value is best. A name such as loss or accuracy implies it.

        Returns:
            The Matplotlib figure.

        Raises:
            ValueError: If the history is empty or lacks a named metric, or ``mode`` is needed and absent.
            ModuleNotFoundError: If Matplotlib is not installed.
        """
        return tracking.plot(self.getEpochMetrics() or [], path, metrics, monitor, mode, self._best_epoch())

    def _record_fit(
        self,
        surroundings: Mapping[str, Any],
        job: Job,
        data: PreparedData,
        sample: Sample | None,
        launch: Callable[[Trainer], Outcome],
    ) -> None:
        """Keep what later inputs are checked against. The estimator calls this on the model that it made.

        ``launch`` runs a function on the fit's workers.
        """
        self._surroundings = ProcessLocal(surroundings)
        self._set(_units=transform.units_of_fit(data), _by_position=job.by_position)
        self._set(_column_types=types_of_fit(data.train))
        with suppress(OSError):  # An outage of the store must not cost the trained model.
            with_nan = _columns_with_nan(data)
            self._set(_without_nan=[name for name in self._read_features() if name not in with_nan])
        if self._in_validation("loaded_by"):
            self._untried = ProcessLocal(job=job)
        if sample is not None:
            packed = PackedScorer.of(self._scorer())
            layouts = _measured_layouts(packed, sample, job.label_cols, launch, job.use_gpu)
            self._set(
                _prepared_shapes={name: list(values.shape[1:]) for name, values in sample.items()},
                _output_sizes=layouts and list(map(size_of, layouts)),
                _output_layouts=layouts,
            )

    def _saved_values(self) -> dict[str, Any]:
        self._try_loader()  # The user's loader is not saved, so a loaded model could not try it.
        return super()._saved_values()

    @classmethod
    def _from_version_2(cls, values: dict[str, Any]) -> dict[str, Any]:
        units = transform.units_in_metadata(values.get("_metadata") or {})
        return {"raw_outputs": False, "_by_position": True, "_units": units, **values}

    def _frame_names(self) -> list[str]:
        """List the columns that the model may look for in a frame."""
        weight = filter(None, [self._in_validation("sample_weight_col")])
        return [
            *self._read_columns(),
            *(self.getSourceCols() or ()),
            *(self.getLabelColumns() or ()),
            *weight,
        ]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        given = dataset
        if hasattr(given, "sparkSession"):
            dataset = with_fields(given, self._frame_names())
        self._check_frame(dataset)
        with pickling.noting_modules() as modules:
            scoring, conversions = self._scoring(dataset, self._packed_scorer())
            sent = scoring.transformation and carried(scoring.transformation)
        scorer = transform.for_tasks(scoring.scorer, dataset.sparkSession)
        offer_package(dataset.sparkSession)
        scoring = replace(scoring, scorer=scorer, transformation=sent, modules=modules)
        scored = transform.score_batches(dataset, scoring, conversions)
        return scored if dataset is given else scored.drop(*dataset.columns[len(given.columns) :])

    def _scoring(self, dataset: DataFrame, scorer: PackedScorer) -> tuple[Scoring, dict[int, Conversion]]:
        """Plan how to score a frame, from its schema alone. Under ``predict`` it has no session."""
        features, labels = self._read_features(), self._read_labels()
        transformation = self._applied_transformation()
        has_user_steps = transformation is not None and transformation.has_user_steps
        # A transformation or a hook was written for rows with labels, so it gets those that the frame has.
        needed = [*features, *(present_columns(dataset, labels) if has_user_steps else ())]
        weight = self._in_validation("sample_weight_col")
        optional = [*labels, *filter(None, [weight])] if scorer.takes_other_columns else []
        if self._sources() and (has_user_steps or scorer.takes_other_columns):
            needed, optional = features, self._sources()
        optional += self._network_labels() if LABEL_INDEX in self._added_by_task(dataset) else []
        others = present_columns(dataset, optional)
        columns = tuple(dict.fromkeys([*needed, *others]))
        # Where the fit's preprocessing is skipped, the user has said that the frame already holds its result.
        is_prepared = not has_user_steps and self._preprocessing() is not None
        self._check_hashed(
            transform.hashed_kinds(dataset, [name for name in self._hash_sizes() if name in columns])
        )
        units = self.getOrDefault("_units") or {}
        conversions = transform.conversions(dataset, units, columns, is_prepared=is_prepared)
        sizes, layouts = self._known_outputs(scorer, dataset, columns)
        outputs = self._outputs(sizes, lambda: self._made_up_features(scorer.copy(), dataset))
        scoring = Scoring(
            scorer=scorer,
            columns=columns,
            features=tuple(features),
            outputs=tuple(map(Output.for_layout, outputs, layouts)) if layouts else outputs,
            options=self._options_for(dataset, columns),
            transformation=transformation and _without_edits(transformation, set(labels) - set(needed)),
            batch_size=self.getBatchSize(),
            shapes=self._shapes() | (self._shapes("_prepared_shapes") if is_prepared else {}),
            without_nan=frozenset(self.getOrDefault("_without_nan") or ()),
            optional=frozenset(others).difference(needed),
            modules={},
            by_length=[name for name in self.getGroupByLength() or () if name in needed],
        )
        return self._with_task(scoring, dataset, sizes) if self._task() else scoring, conversions

    def _with_task(self, scoring: Scoring, df: DataFrame, sizes: Sequence[int] | None) -> Scoring:
        """Put the task's columns in place of the network's own output."""
        [label], classes, kind = self._network_labels(), self._classes(), self._output_kind()
        is_single = list(sizes) == [1] if sizes else not self._shapes().get(label)
        outputs = task_outputs(self._added_by_task(df), classes, scoring.outputs[0], is_single=is_single)
        by_loss = None
        if classes is not None and is_single and kind is None:
            by_loss = self._kind_by_loss(lambda: self._made_up_features(scoring.scorer.copy(), df))
        has_user_steps = scoring.transformation is not None and scoring.transformation.has_user_steps
        transforms_label = has_user_steps and self._is_read(label)
        predictions = Predictions(tuple(outputs), classes, kind, by_loss, transforms_label)
        return replace(scoring, outputs=tuple(outputs.values()), predictions=predictions)

    def _added_by_task(self, df: DataFrame) -> dict[str, str]:
        """Name the columns that a model with a task adds to this frame, by the parameter that names each."""
        if self._task() is None:
            return {}
        own = {NETWORK_OUTPUT: self.getOutputCols()[0]} if self.isSet("outputCols") else {}
        return self._task_columns(has_label=bool(present_columns(df, self._network_labels()))) | own

    def _kind_by_loss(self, features: Callable[[], Mapping[str, Array] | None]) -> str | None:
        """Name what the fit's loss takes a classifier's single output for, where no activation tells."""
        if self._about_task().get("has_default_loss"):
            return LOGITS
        return kind_by_loss(partial(self._loss_at, 0, features()))

    def _try_loader(self) -> None:
        if (job := self._untried.get("job")) is not None:
            self._untried = ProcessLocal()
            self._set(_loader_changes=_changes_features(job, self._validation_batches))

    def _preprocessing(self) -> str | None:
        """Describe the fit's preprocessing for an error message, or return None if it had none."""
        self._try_loader()
        changes, loaders = self.getOrDefault("_loader_changes"), self._in_validation("loaded_by")
        if changes:
            return f"a {loaders[0]} that changes the features"
        given = self._user_transformation()
        edited = {edit[0] for edit in given.edit_fields or ()}
        if given.row_fn or given.batch_fn or edited.intersection(self._network_features()):
            return "a transformation"
        return f"a {loaders[0]} that may change the features" if loaders and changes is None else None

    def _applied_transformation(self) -> Transformation | None:
        """Return what ``transform`` runs first, or raise if the network would not get the fit's features."""
        choice, preprocessing = self.getApplyTransformations(), self._preprocessing()
        is_loaded = self._in_validation("loaded_by") and self.getOrDefault("_loader_changes") is None
        if choice is None and self._sources() and not is_loaded:
            choice = True
        as_they_are = "setApplyTransformations(False) if the frame's features are ready for the network"
        if choice is not False and self.getOrDefault("_loader_changes"):
            raise ValueError(
                f"The model was trained with {preprocessing}, which transform cannot run. Make that change "
                "in the estimator's batch_transformation_fn and pass apply_transformations=True, or call "
                f"{as_they_are}."
            )
        if choice is None and preprocessing is not None:
            to_run = (
                "setApplyTransformations(True) to run it first, or " if self._user_transformation() else ""
            )
            raise ValueError(
                f"The model was trained with {preprocessing}, so transform needs a choice. Call {to_run}"
                f"{as_they_are}. An estimator takes apply_transformations too."
            )
        transformation = self._transformation() if choice else self._transformation().built_in()
        if choice and self._sources():
            transformation = sources.for_scoring(transformation, self._optional(), self._network_features())
        return transformation or None

    def _in_validation(self, name: str) -> Any:
        """Return one of the estimator's ``_validation_values``, or None if the fit did not record it."""
        return (self.getOrDefault("_validation") or {}).get(name)

    def _shapes(self, param: str = "_row_shapes") -> dict[str, Shape]:
        return {name: tuple(shape) for name, shape in (self.getOrDefault(param) or {}).items()}

    def _options_for(self, df: DataFrame, columns: Sequence[str]) -> ColumnOptions:
        """A name in ``column_dtypes`` or ``pad_to`` means the frame's column of exactly that name, if any."""
        options, names = self._column_options(), df.columns
        positions = column_positions(df, columns, "feature_columns")
        stored = {name: names[at] for name, at in zip(columns, positions, strict=True)}
        return replace(
            options.with_null_entries(by_exact_name(options.null_entries, stored, names)),
            column_dtypes=by_exact_name(options.column_dtypes, stored, names),
        ).with_plain_pads(by_exact_name(options.plain_pads, stored, names))

    def _packed_scorer(self) -> PackedScorer:
        return PackedScorer.of(self._scorer(), use_gpu=self.getUseGpu())

    def _check_frame(self, df: DataFrame) -> None:
        """Raise unless the model and the frame are fit for ``transform``."""
        if not hasattr(df, "sparkSession"):
            raise TypeError(
                f"transform takes a Spark DataFrame, but got {type(df).__name__}. predict takes pandas."
            )
        needed = {"model": self.isSet("model") or None, "feature_columns": self._network_features() or None}
        needed["label_columns"] = self.getOutputCols() or None
        if missing := [name for name, value in needed.items() if value is None]:
            raise ValueError(f"{title_of(type(self))} needs {' and '.join(missing)} to transform a frame.")
        check_count("input_shapes", self.getInputShapes(), "feature_columns", self._network_features())
        names = self.getOutputCols()
        check_count("outputCols", names, "label_columns", self.getLabelColumns() or names)
        if len({name.lower() for name in names}) < len(names):
            raise ValueError(f"Each output needs a column of its own, but outputCols is {names}.")
        self._check_task(self._network_labels())
        if self._task() is not None:
            self._check_task_columns(self._added_by_task(df), df.columns)
        elif clashes := present_columns(df, names):
            raise ValueError(
                f"The output columns {clashes} already exist in the DataFrame. Drop them, or choose other "
                "names with setOutputCols."
            )
        for feature, encoded in self._encoded().items():
            column_positions(df, encoded, f"{feature}_cols")
        column_positions(df, self._read_features(), "source_cols" if self._sources() else "feature_columns")

    def _outputs(
        self, sizes: Sequence[int] | None, features: Callable[[], Mapping[str, Array] | None]
    ) -> tuple[Output, ...]:
        """Describe the output columns. ``features`` makes up rows, in case the loss must be tried on some."""
        names = self.getOutputCols()
        metadata = self.getOrDefault("_metadata") or {}
        kinds = [metadata.get(label, {}).get("spark_data_type") for label in self.getLabelColumns() or names]
        if sizes is not None and len(sizes) != len(names):
            raise ValueError(
                f"The network has {len(sizes)} outputs, but the model has the {len(names)} output columns "
                f"{names}. Give label_columns and setOutputCols one name for each output."
            )
        outputs = [
            Output.for_label(name, kind, sizes[index] if sizes else None, raw=self.getRawOutputs())
            for index, (name, kind) in enumerate(zip(names, kinds, strict=True))
        ]
        if self.getOrDefault("_from_horovod"):  # It rounded a logit as any other number.
            return tuple(replace(output, ignores_sign=output.kind == "bool") for output in outputs)
        batch = features() if any(output.is_rounded for output in outputs) else None
        return tuple(
            replace(output, is_logit=output.is_rounded and takes_logits(partial(self._loss_at, index, batch)))
            for index, output in enumerate(outputs)
        )

    def _known_outputs(
        self, packed: PackedScorer, df: DataFrame, columns: Sequence[str]
    ) -> tuple[Sequence[int] | None, Sequence[Layout] | None]:
        """Return each output's values a row and its layout, as the fit found them or else as a trial does."""
        sizes, layouts = self.getOrDefault("_output_sizes"), self.getOrDefault("_output_layouts")
        if len(sizes or ()) == len(self.getOutputCols()):
            return sizes, layouts
        layouts = self._layouts_from_schema(packed, df, columns)
        # Models from before there were layouts gave a vector for an array of integers, and keep doing so.
        is_old = self.getOrDefault("_by_position") or self.getOrDefault("_from_horovod")
        return list(map(size_of, layouts)) if layouts else sizes, None if is_old else layouts

    def _layouts_from_schema(
        self, packed: PackedScorer, df: DataFrame, columns: Sequence[str]
    ) -> list[Layout] | None:
        """Try the network on made-up rows, since reading a real one would run a Spark job."""
        scorer = packed.copy()
        batch = self._made_up(scorer, df, columns)
        if batch is None:
            return None
        if transformation := self._applied_transformation():
            # It may refuse or drop made-up rows.
            with suppress(Exception):
                if layouts := _output_layouts(scorer, transformation(dict(batch)), self._network_labels()):
                    return layouts
        return _output_layouts(scorer, batch, self._network_labels())

    def _made_up_features(self, scorer: Scorer, df: DataFrame) -> dict[str, Array] | None:
        encode = Transformation(before=self._encoding_steps())
        return None if (batch := self._made_up(scorer, df, self._read_features())) is None else encode(batch)

    def _made_up(self, scorer: Scorer, df: DataFrame, columns: Sequence[str]) -> dict[str, Array] | None:
        """Make up rows of the columns whose shape is known. Return None unless that includes each feature."""
        features, shapes = self._network_features(), scorer.likely_shapes()
        likely = dict(zip(features, shapes, strict=True)) if len(shapes) == len(features) else {}
        batch, options, fields = {}, self._options_for(df, columns), df.schema.fields
        for name, at in zip(columns, column_positions(df, columns, "feature_columns"), strict=True):
            if is_structured(fields[at].dataType):
                continue
            known = self._row_shape(name, fields[at])
            if (shape := likely.get(name) if known is None else known) is not None:
                batch[name] = _made_up_column(name, array_element(fields[at].dataType)[0], shape, options)
        return batch if set(self._read_features()) <= set(batch) else None

    def _row_shape(self, name: str, field: types.StructField) -> Shape | None:
        if not (is_vector(field.dataType) or isinstance(field.dataType, types.ArrayType)):
            return ()
        if (known := self._shapes().get(name)) is not None:
            return known
        size = (
            self._column_options().plain_pads.get(name)
            or (name in self._sequence_forms() and 1)
            or (self.getOrDefault("_metadata") or {}).get(name, {}).get("shape")
            or (field.metadata or {}).get("ml_attr", {}).get("num_attrs")
        )
        return (size,) if size else None


def _measured_layouts(
    packed: PackedScorer,
    batch: Mapping[str, Array],
    labels: Sequence[str],
    launch: Callable[[Trainer], Outcome],
    use_gpu: bool,
) -> list[Layout] | None:
    """Describe each output at the end of a fit, at the least cost to the driver's memory."""

    def on_worker() -> Any:
        return launch(partial(layouts_on_worker, packed, batch)).trained

    if packed.is_large and packed.is_hollow:  # Even its activations and its imports may be too much.
        try:
            return list(on_worker())
        except Exception:  # It must not cost the trained model.
            logger.debug("The size of the network's outputs is unknown.", exc_info=True)
            return None
    layouts = (
        _output_layouts(packed.copy(is_hollow=True), batch, labels)
        if packed.is_large and packed.files
        else None
    )
    return layouts or _output_layouts(packed.copy(), batch, labels, on_worker if use_gpu else None)


def _output_layouts(
    scorer: Scorer,
    batch: Mapping[str, Array],
    labels: Sequence[str],
    on_gpu: Callable[[], list[Layout]] | None = None,
) -> list[Layout] | None:
    """Describe each output, or return None if the network cannot take the batch.

    ``on_gpu`` does it for a network that does not run on the driver's CPU.
    """
    try:
        with trial_on_cpu(use_gpu=on_gpu is not None):
            return scorer.output_layouts(batch, labels)
        return on_gpu() if on_gpu else None
    except Exception:  # If real rows fail too, transform's tasks raise the error.
        logger.debug("The size of the network's outputs is unknown.", exc_info=True)
        return None


def _changes_features(job: Job, open_batches: Callable[[Job, ExitStack], Iterable[Any]]) -> bool | None:
    """Tell whether the first validation rows leave the loader with other features than they came with.

    None means that the loader could not be tried. ``open_batches`` builds a job's validation loader.
    """
    options = job.reader_options
    rows = options.train if options.val is None else options.val
    most_rows = min(rows.num_rows, _TRIAL_ROWS, _TRIAL_BYTES // max(rows.row_bytes, 1))
    steps = max(1, math.ceil(most_rows / options.val_batch_size))
    options = replace(options, train=rows, val=rows, size=1, val_steps=steps, exact_validation=False)
    options = replace(
        options, shuffle=False, inmemory_cache_all=False, disk_cache_share=0, reader_pool_type="dummy"
    )
    job = replace(job, reader_options=options, val_url=job.val_url or job.train_url, verbose=0)

    def hashes(batches: Iterable[Any]) -> list[int]:
        found = []
        for batch in islice(batches, steps):
            if not isinstance(batch, Mapping):
                batch = batch._asdict() if hasattr(batch, "_asdict") else batch[0]
            found += row_hashes(batch[name] for name in job.feature_cols)
        return found

    try:
        with options.val_reader() as reader:
            stored = hashes(reader)
        with ExitStack() as opened:
            loaded = hashes(open_batches(job, opened))
    except Exception:
        # It may need what only a worker has, or the fit's rows may be gone by now.
        logger.debug("The user's loader does not run on the driver.", exc_info=True)
        return None
    # An endless loader fills its last batch with rows of the next pass.
    return bool(Counter(loaded[: len(stored)]) - Counter(stored)) if loaded else None


def _columns_with_nan(data: PreparedData) -> set[str]:
    return {name for name, counts in scan_non_finite(data, _NAN_SCAN_BYTES).items() if counts.nans}


def _without_edits(transformation: Transformation, absent: set[str]) -> Transformation:
    edits: list[Any] = [edit for edit in transformation.edit_fields or () if edit[0] not in absent]
    return replace(transformation, edit_fields=edits)


def _made_up_column(name: str, data_type: types.DataType, shape: Shape, options: ColumnOptions) -> Array:
    """Make up rows of this shape, in the type to which elements of ``data_type`` are decoded."""
    if name in options.undecoded - options.also_decoded:
        return pa.nulls(MADE_UP_ROWS)  # type: ignore[no-any-return]
    if isinstance(data_type, types.StringType | types.BinaryType) and name not in options.hash_cols:
        text = "a" if isinstance(data_type, types.StringType) else b"a"
        return np.full((MADE_UP_ROWS, *shape), text, object)
    floating = is_vector(data_type) or isinstance(data_type, types.FractionalType)
    natural = options.float_dtype if floating else "int64"
    return np.zeros((MADE_UP_ROWS, *shape), options.column_dtypes.get(name, natural))
