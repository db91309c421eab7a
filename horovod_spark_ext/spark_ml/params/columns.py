"""The parameters that say how columns become a network's inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from data_loaders import ColumnOptions, Transformation
from data_loaders.decode.nulls import OnNull, checked_on_null
from data_loaders.decode.structs import FlattenStructs
from data_loaders.reading.transformation import Step
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.params.preprocessing import PreprocessingParams
from horovod_spark_ext.spark_ml.params.sequences import SequenceParams
from horovod_spark_ext.spark_ml.params.task import (
    CLASSIFICATION,
    TaskParams,
)


class ColumnParams(PreprocessingParams, SequenceParams, TaskParams):
    """How columns become a network's inputs. A fitted model takes these over from its estimator."""

    input_shapes: Option[Sequence[Sequence[int] | None]] = option(
        "One shape for each feature column, with the batch axis (`[-1, 8, 8]`) or without (`[8, 8]`). "
        "Inferred if absent.",
        checks.shapes,
    )
    column_dtypes: Option[Mapping[str, Any]] = option(
        "The exact type in which a column reaches the model, such as `{'user_id': 'int64'}`.\n\n"
        "A float may be rounded to a narrower float. Any other cast that would change a value is an "
        "error, so give large ids `'int64'`, also where they are decimals.\n\n"
        "Without an entry, a double or decimal is refused if float32 would move it by over a thousandth "
        "of its column's spread. Each position of an array counts as a column. Give `'float32'` to accept "
        "the rounding, or `'float64'` to subtract an offset in a transformation. `fit` checks every row, "
        "and `fit_on_parquet` reads until the rows settle it.",
        checks.dict_of(checks.dtype),
    )
    on_null: Option[OnNull] = option(
        "What a null does: `'error'`, `'drop'` (the row is not trained on, and its prediction is null), "
        "or a number to put in its place. Or a dict of those by column, where other text fills a text "
        "column.\n\n"
        "A column that a dict leaves out has `'error'`, unless another column drops the rows of its "
        "nulls. A null inside an array, struct or map counts too. Filling fills a null array throughout, "
        "or makes it empty where lengths differ, and makes null text empty. A column with nulls must be "
        "able to hold the value, so cast a decimal or a time to double to fill it with NaN. NaN is not a "
        "null, but pandas writes it to Parquet as one.",
        checked_on_null,
        default="error",
    )
    group_by_length: Option[Sequence[str]] = option(
        "Stored columns of text or arrays. Rows of like length in them share a batch, so little is "
        "padded.\n\n"
        "A row's length is the sum of its bytes and items in these columns. Training sorts the shuffled "
        "rows of 50 steps at a time, and takes those steps in a random order. Validation and `transform` "
        "sort too, and `transform` returns the rows in their own order. With `shuffle=False`, training "
        "keeps the stored order. Petastorm cannot be the reader.",
        checks.names,
    )
    source_cols: Option[Sequence[str]] = option(
        "The columns that are read, if a transformation makes features, labels or the weight out of "
        "others. `transform` then runs it too, and does not need a column that only a label comes from.\n\n"
        "`feature_cols`, `label_cols` and `sample_weight_col` then name columns of the transformed rows. "
        "To find the columns that scoring can do without, the fit tries the functions on the driver, on "
        "up to 160 rows. If a function needs such a column, scoring gives it a stand-in, and runs it "
        "twice on each batch to check that no feature depends on that. Write `if 'label' in row` to avoid "
        "the second run. If the function raises on the driver or draws random numbers, only the columns "
        "in `label_cols` and `sample_weight_col` may be absent.",
        checks.names,
    )
    transformation_fn: Option[Callable[..., Any]] = option(
        "A function from one row, a dict of NumPy values, to a new row, or to None to drop it.\n\n"
        "It runs on training and validation rows in every pass, after nulls and padding are dealt with, "
        "and may change its argument. Its random draws are not seeded or restored, so make them in "
        "`augment_fn`.\n\n"
        "Steps are counted before rows are dropped. A global batch gets shorter, while a worker's own "
        "batch is refilled from the rows that follow. So if a trial drops over a quarter of the rows, the "
        "fit has a global batch only with `global_batch_size`. A fit fails if no validation row is left, "
        "or after an unbroken run of dropped rows three times as long as the data (10,000 at least, and "
        "10 million at most).",
        checks.function,
    )
    batch_transformation_fn: Option[Callable[..., Any]] = option(
        "A function from a dict of arrays to another. It is the fast way. Runs after `transformation_fn`.",
        checks.function,
    )
    transformation_edit_fields: Option[Sequence[Any]] = option(
        "The columns that the transformations add or change, each `(name, numpy_dtype, shape, nullable)`.\n\n"
        "Each is cast to that type and checked for that shape. Any other keeps the type that the function "
        "gave it.",
        checks.list_of(),
    )
    transformation_removed_fields: Option[Sequence[str]] = option(
        "The columns that are left out after the transformations.", checks.names
    )
    apply_transformations: Option[bool] = option(
        "Whether `transform` runs the transformations on the features first. After a fit with a "
        "transformation, or with a loader that changes features, `transform` needs this choice, unless "
        "there are `source_cols`.\n\n"
        "With True, a row that they drop gets a null output. A batch function that drops or reorders "
        "rows is then run on each row alone, which is far slower.",
        checks.flag,
    )
    _learnt: Option[Mapping[str, Any]] = option("What the fit learnt from its rows before it trained.")

    def _named_features(self) -> list[str]:
        """List the features that the user named."""
        raise NotImplementedError

    def _network_features(self) -> list[str]:
        """List the columns of a finished batch that are the network's inputs, in their order."""
        return [*self._named_features(), *self._encoded()]

    def _network_labels(self) -> list[str]:
        """List the columns of a finished batch that are the labels, in their order."""
        raise NotImplementedError

    def _read_features(self) -> list[str]:
        """List the frame's columns from which the network's inputs come."""
        sources = self._sources()
        named, unneeded = (sources, self._optional()) if sources else (self._named_features(), self._masks())
        needed = [name for name in named if name not in unneeded]
        return needed + [name for name in self._encoded_columns() if name not in needed]

    def _read_labels(self) -> list[str]:
        """List the frame's columns from which the labels come, as far as their names tell."""
        return [name for name in self._network_labels() if self._is_read(name)]

    def _sources(self) -> list[str]:
        """List the ``source_cols`` that a frame is read by, in place of the features' and labels' names."""
        return list(self.getSourceCols() or ())

    def _optional(self) -> Mapping[str, Any]:
        """Return the sources that a frame may lack. A fit needs them all."""
        return {}

    def _is_read(self, name: str) -> bool:
        """Tell whether a label or the weight is read from the frame, and not only made."""
        return not self._sources() or name in self._sources()

    def _learnt_about(self, subject: str) -> Any:
        """Return one part of ``_learnt``, or None if the fit has not learnt it."""
        return (self.getOrDefault("_learnt") or {}).get(subject)

    def _steps(self) -> tuple[list[Step], list[Step]]:
        """List the built-in steps that run before the user's transformations, and those that run after."""
        before: list[Step] = [*self._encoding_steps()]
        after: list[Step] = []
        first, last = self._sequence_steps()
        if self._learnt_about("structs"):
            last = [FlattenStructs([*self._network_features(), *self._network_labels()]), *last]
        return [*before, *first], [*last, *after]

    def _read_columns(self) -> list[str]:
        return [*self._read_features(), *self._read_labels(), *self._sources()]

    def _float_dtype(self) -> str:
        """Name the type in which the network takes floating columns. Each framework overrides this."""
        return "float32"

    def _column_options(self) -> ColumnOptions:
        return ColumnOptions(
            float_dtype=self._float_dtype(),
            unrounded=frozenset(self._network_labels() if self._task() == CLASSIFICATION else ()),
            column_dtypes=self.getColumnDtypes() or {},
            on_null=self.getOnNull(),
            **self._encoding_options(),
            **self._options_for_reading(),
        )

    def _transformation(self) -> Transformation:
        """Build all that happens to a decoded batch. Its built-in steps may need ``_learnt``."""
        before, after = self._steps()
        return replace(self._user_transformation(), before=tuple(before), after=tuple(after))

    def _user_transformation(self) -> Transformation:
        return Transformation(
            row_fn=self.getTransformationFn(),
            batch_fn=self.getBatchTransformationFn(),
            edit_fields=self.getTransformationEditFields(),
            removed_fields=self.getTransformationRemovedFields(),
        )
