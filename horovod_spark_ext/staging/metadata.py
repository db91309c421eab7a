"""Column metadata in the form that `horovod.spark` gives it, and the checks that read it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.ml.linalg import DenseVector, SparseVector
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql import types as spark_types

from horovod_spark_ext.staging.plan import StagingPlan, by_position, check_frame, for_arrow, is_vector
from horovod_spark_ext.staging.request import ColumnStats

# Programs written for horovod.spark compare with these values.
ARRAY = "array"
CUSTOM_SPARSE = "custom_sparse_format"
NOCHANGE = "nochange"
PETASTORM_HDFS_DRIVER = "libhdfs"

Metadata = dict[str, dict[str, Any]]
Shapes = Sequence[Sequence[int | None] | None]

# Beside an uncompressed vector, horovod.spark widens these, and its output columns follow.
_WIDENED: dict[type, type] = {
    spark_types.FloatType: spark_types.DoubleType,
    spark_types.ByteType: spark_types.LongType,
    spark_types.ShortType: spark_types.LongType,
    spark_types.IntegerType: spark_types.LongType,
}
_SPARK_TYPES = (
    (pa.types.is_boolean, spark_types.BooleanType),
    (pa.types.is_int8, spark_types.ByteType),
    (lambda t: t in (pa.int16(), pa.uint8()), spark_types.ShortType),
    (lambda t: t in (pa.int32(), pa.uint16()), spark_types.IntegerType),
    (pa.types.is_integer, spark_types.LongType),
    (pa.types.is_float64, spark_types.DoubleType),
    (pa.types.is_floating, spark_types.FloatType),
    (pa.types.is_decimal, spark_types.DecimalType),
    (pa.types.is_date, spark_types.DateType),
    (pa.types.is_temporal, spark_types.TimestampType),
    (lambda t: t in (pa.string(), pa.large_string()), spark_types.StringType),
    (pa.types.is_nested, DenseVector),
)


def staged_metadata(plan: StagingPlan, columns: Mapping[str, ColumnStats]) -> Metadata:
    """Return the metadata of a staged dataset, with an entry for each name as it was typed."""
    has_vector = any(spec.is_vector for spec in plan.specs)
    stored = {}
    for spec, data_type in zip(plan.specs, plan.source_types, strict=True):
        stats = columns[spec.name]
        if plan.request.compress_sparse and has_vector:
            size = math.prod(longest for _, longest in stats.stored_lengths(spec))
            stored[spec.name] = _compressed_entry(data_type, size, stats.dense_rows == 0, stats.most_entries)
        elif spec.depth:
            stored[spec.name] = _entry(DenseVector)
        else:
            kind = type(data_type)
            stored[spec.name] = _entry(_WIDENED.get(kind, kind) if has_vector else kind)
    return {typed: dict(stored[name]) for typed, name in plan.stored_names.items()}


def parquet_metadata(columns: Mapping[str, Any]) -> Metadata:
    """Return the metadata for the `columns` of a dataset that something else wrote."""
    return {
        name: _entry(DenseVector if column.shape else _spark_type(column.stored_type))
        for name, column in columns.items()
    }


def frame_metadata(df: DataFrame) -> Metadata:
    """Return metadata with shapes for every column. Arrays and vectors are measured by one Spark job."""
    check_frame(df)
    fields = df.schema.fields
    measures = [
        measure.alias(f"{what}{position}")
        for position, field in enumerate(fields)
        for what, measure in _measures(functions.col(f"c{position}"), field.dataType).items()
    ]
    found = by_position(df).agg(*measures).collect()[0].asDict() if measures else {}
    metadata = {}
    for position, field in enumerate(fields):
        shortest, longest = found.get(f"shortest{position}", 1), found.get(f"longest{position}", 1)
        if shortest != longest:
            raise ValueError(
                f"Column {field.name!r} has rows of length {shortest} and of length {longest}, so it has no "
                "one shape. Give them all the same length."
            )
        sparse_only = found.get(f"dense{position}") == 0
        metadata[field.name] = _compressed_entry(
            field.dataType, longest, sparse_only, found.get(f"entries{position}")
        )
    return metadata


def check_shape_compatibility(
    metadata: Mapping[str, Mapping[str, Any]],
    feature_columns: Sequence[str],
    label_columns: Sequence[str],
    input_shapes: Shapes | None = None,
    output_shapes: Shapes | None = None,
    label_shapes: Shapes | None = None,
) -> None:
    """Check that there is one shape for each column, and that it holds as many values as a row does.

    Args:
        metadata: From `get_dataset_properties`. A column whose "shape" is None fits any shape.
        feature_columns, label_columns: The columns' names.
        input_shapes: The features' shapes. A batch axis (-1 or None) is not counted.
        output_shapes, label_shapes: Labels are compared with `label_shapes`, or else with `output_shapes`.

    Raises:
        ValueError: The number of shapes or a shape's size is wrong, or a column has no metadata.
    """
    lists = {
        "input_shapes": (input_shapes, feature_columns),
        "output_shapes": (output_shapes, label_columns),
        "label_shapes": (label_shapes, label_columns),
    }
    for argument, (shapes, names) in lists.items():
        if shapes is not None and len(shapes) != len(names):
            raise ValueError(
                f"{argument} has {len(shapes)} entries for the {len(names)} columns {list(names)}. "
                "Give one shape for each column, in the same order."
            )
    for argument in ("input_shapes", "output_shapes" if label_shapes is None else "label_shapes"):
        shapes, names = lists[argument]
        for name, shape in zip(names, shapes or (), strict=False):
            if name not in metadata:
                raise ValueError(f"There is no metadata for column {name!r}, only for {list(metadata)}.")
            size = metadata[name]["shape"]
            if size is None or shape is None:
                continue
            wanted = abs(math.prod(length for length in shape if length is not None))
            if size != wanted:
                raise ValueError(
                    f"Column {name!r} has {size} values in each row, but its entry in {argument}, "
                    f"{list(shape)}, holds {wanted}. Change the shape or the column."
                )


def to_list(var: Any, length: int) -> list[Any] | None:
    """Return `var` as a list of `length` items. One item is repeated, and None stays None.

    Raises:
        ValueError: `var` is a list of another length.
    """
    if var is None:
        return None
    items = list(var) if isinstance(var, list | tuple) else [var]
    if len(items) == 1:
        return items * length
    if len(items) != length:
        raise ValueError(f"Expected one item or a list of {length}, got a list of {len(items)}.")
    return items


def _measures(column: Column, data_type: spark_types.DataType) -> dict[str, Column]:
    if isinstance(data_type, spark_types.ArrayType):
        length, more = functions.when(column.isNotNull(), functions.size(column)), {}
    elif is_vector(data_type):
        vector = for_arrow(column, data_type)
        entries = functions.when(column.isNotNull(), functions.size(vector["values"]))
        length = functions.when(vector["type"] == 0, vector["size"]).otherwise(entries)
        more = {"entries": functions.max(entries), "dense": functions.max(vector["type"])}
    else:
        return {}
    return {"shortest": functions.min(length), "longest": functions.max(length), **more}


def _compressed_entry(
    data_type: spark_types.DataType, size: int, sparse_only: bool, entries: Any
) -> dict[str, Any]:
    if not is_vector(data_type):
        return _entry(type(data_type), size, NOCHANGE, size)
    if sparse_only:
        return _entry(SparseVector, size, CUSTOM_SPARSE, entries)
    return _entry(DenseVector, size, ARRAY, size)


def _entry(
    kind: type, shape: int | None = None, form: str = NOCHANGE, max_size: int | None = None
) -> dict[str, Any]:
    return {
        "spark_data_type": kind,
        "is_sparse_vector_only": kind is SparseVector,
        "shape": shape,
        "intermediate_format": form,
        "max_size": max_size,
    }


def _spark_type(stored: pa.DataType) -> type:
    if pa.types.is_dictionary(stored):
        stored = stored.value_type
    return next((kind for test, kind in _SPARK_TYPES if test(stored)), spark_types.BinaryType)
