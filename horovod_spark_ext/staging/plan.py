"""What to stage from a frame. Whatever its schema shows to be wrong is raised here, before any job.

Column names are text: they are matched as Spark matches them, and never parsed as an expression.
"""

from __future__ import annotations

import decimal
import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions
from pyspark.sql import types as spark_types

from data_loaders.decode.arrow import VECTOR_FIELDS, is_number
from data_loaders.decode.columns import unquoted
from data_loaders.decode.kinds import check_columns
from data_loaders.decode.nested import check_field_options, leaf_types
from data_loaders.decode.nulls import KEEP, Text, check_entry
from data_loaders.decode.structs import struct_error
from horovod_spark_ext import internals
from horovod_spark_ext.staging.fields import by_position as by_position
from horovod_spark_ext.staging.fields import frame_fields, with_fields
from horovod_spark_ext.staging.fields import quoted as quoted
from horovod_spark_ext.staging.request import ColumnSpec, DataRequest

_NAMES_SHOWN = 20
_ELEMENT_TYPES = {
    spark_types.BooleanType: pa.bool_(),
    spark_types.ByteType: pa.int8(),
    spark_types.ShortType: pa.int16(),
    spark_types.IntegerType: pa.int32(),
    spark_types.LongType: pa.int64(),
    spark_types.FloatType: pa.float32(),
    spark_types.DoubleType: pa.float64(),
    spark_types.DateType: pa.date32(),
    spark_types.TimestampType: pa.timestamp("us", "UTC"),
    spark_types.TimestampNTZType: pa.timestamp("us"),
    spark_types.DayTimeIntervalType: pa.duration("us"),
    spark_types.StringType: pa.string(),
    spark_types.CharType: pa.string(),
    spark_types.VarcharType: pa.string(),
    spark_types.BinaryType: pa.binary(),
    **dict.fromkeys(internals.time_types(), pa.time64("us")),
}


@dataclass(frozen=True)
class StagingPlan:
    """The columns to take from a frame, how each is stored, and how the rows are split."""

    request: DataRequest  # Its options are only those of the stored columns, under their stored names.
    specs: tuple[ColumnSpec, ...]
    stored_names: dict[str, str]  # By the name as typed.
    positions: tuple[int, ...]
    source_types: tuple[spark_types.DataType, ...]
    validation_position: int | None
    frame_columns: list[str]  # Staged or not, and then the named fields of structs.

    def select(self, df: DataFrame) -> DataFrame:
        """Select the columns that tasks expect, by position, so that no name is ever parsed."""
        selected: list[Column] = []
        for position, source_type in zip(self.positions, self.source_types, strict=True):
            column = for_arrow(functions.col(f"c{position}"), source_type)
            selected.append(column.alias(f"staged{len(selected)}"))
        if self.validation_position is not None:
            selected.append(functions.col(f"c{self.validation_position}").cast("double").alias("split"))
        elif self.request.validation:
            selected.append(functions.monotonically_increasing_id().alias("split"))
        return by_position(with_fields(df, self.frame_columns)).select(*selected)

    def describe(self) -> list[object]:
        """Return all that decides what is stored, other than the frame. It is part of the cache's key."""
        columns = zip(self.specs, self.source_types, strict=True)
        seed = int(self.request.seed) if isinstance(self.request.validation, float) else None
        described = sorted(f"{spec!r} from {source.simpleString()}" for spec, source in columns)
        dropping = sorted(spec.name for spec in self.specs if spec.drops_nulls)
        drops = dropping if 0 < len(dropping) < len(self.specs) else bool(dropping)
        described += sorted(
            f"uneven {spec.name}" for spec in self.specs if spec.is_uneven and spec.fill is not None
        )
        described += sorted(f"hashed {spec.name}" for spec in self.specs if spec.is_hashed)
        return [described, self.request.validation, seed, drops]


def plan_staging(df: DataFrame, request: DataRequest) -> StagingPlan:
    """Match a request with a frame's schema, or raise `ValueError` for a column that does not suit it."""
    check_frame(df)
    df = df.select("*")  # A Connect frame remembers its schema, though a view under it may have changed.
    by_column = request.options.null_entries, request.options.column_dtypes, request.options.plain_pads
    df = with_fields(df, [*request.columns, request.validation, *(key for each in by_column for key in each)])
    # A column that is named twice, perhaps in another letter case, is stored once, under its first name.
    first_names: dict[tuple[int, str], str] = {}
    stored_names = {}
    for argument, typed in request.columns_by_argument.items():
        for position, name in zip(column_positions(df, typed, argument), typed, strict=True):
            stored_names[name] = first_names.setdefault((position, name.lower()), name)
    positions = {name: position for (position, _), name in first_names.items()}

    nulls = _by_stored_name(df, request.options.null_entries, positions, "on_null")
    options, fields = request.options.with_null_entries(nulls), df.schema.fields
    request = replace(request, options=options)
    dtypes = _by_stored_name(df, options.column_dtypes, positions, "column_dtypes")
    pads = _by_stored_name(df, options.plain_pads, positions, "pad_to")
    types = {name: fields[position].dataType for name, position in positions.items()}
    specs = {name: _spec(name, types[name], request, dtypes.get(name), pads.get(name)) for name in types}
    check_columns(
        options,
        {typed: specs[name].stored_type(specs[name].is_vector) for typed, name in stored_names.items()},
    )
    return StagingPlan(
        request=replace(request, options=replace(options, column_dtypes=dtypes).with_plain_pads(pads)),
        specs=tuple(specs.values()),
        stored_names=stored_names,
        positions=tuple(positions.values()),
        source_types=tuple(types.values()),
        validation_position=_validation_position(df, request.validation),
        frame_columns=df.columns,
    )


def for_arrow(column: Column, data_type: spark_types.DataType) -> Column:
    """Return the column as Spark stores it, but with empty indices for a dense vector, not null."""
    if not isinstance(data_type, spark_types.UserDefinedType):
        return column
    stored = functions.unwrap_udt(column)
    if not is_vector(data_type):
        return stored
    # After each row, Spark 4's Arrow writer walks back over all of the batch's trailing null lists.
    return stored.withField("indices", functions.coalesce(stored["indices"], functions.array()))


def check_frame(df: Any) -> None:
    """Raise `TypeError` for what is not a Spark DataFrame, and `ValueError` for a streaming one."""
    if not hasattr(df, "sparkSession"):
        raise TypeError(
            f"Expected a Spark DataFrame, got {type(df).__module__}.{type(df).__name__}. "
            "Convert it with spark.createDataFrame, or write it as Parquet and use fit_on_parquet."
        )
    if df.isStreaming:
        raise ValueError(
            "A streaming DataFrame has no end to train on. Write it out, and fit on what was written."
        )


def is_vector(data_type: spark_types.DataType) -> bool:
    """True for both of Spark's vector types, and for the struct that they are stored as."""
    stored = data_type.sqlType() if isinstance(data_type, spark_types.UserDefinedType) else data_type
    return isinstance(stored, spark_types.StructType) and stored.names == VECTOR_FIELDS


def array_element(data_type: spark_types.DataType) -> tuple[spark_types.DataType, int]:
    """Return the type inside any arrays, and the number of arrays around it."""
    depth = 0
    while isinstance(data_type, spark_types.ArrayType):
        data_type, depth = data_type.elementType, depth + 1
    return data_type, depth


def _by_stored_name(df: DataFrame, settings: Any, positions: dict[str, int], argument: str) -> dict[str, Any]:
    # Of two keys for one column, its exact name comes last, and so wins.
    keys = sorted(settings, key=set(df.columns).__contains__)
    given = dict(zip(column_positions(df, keys, argument), map(settings.get, keys), strict=True))
    columns, read = df.columns, positions.values()
    if unread := [columns[at] for at in given if at not in read and "." in columns[at]]:
        fields = df.schema.fields
        check_field_options(
            argument, unread, [columns[at] for at in read if is_structured(fields[at].dataType)]
        )
    return {name: given[position] for name, position in positions.items() if position in given}


def _validation_position(df: DataFrame, validation: float | str | None) -> int | None:
    if not isinstance(validation, str):
        return None
    [position] = column_positions(df, [validation], "validation")
    data_type = df.schema.fields[position].dataType
    if not isinstance(data_type, spark_types.BooleanType | spark_types.NumericType):
        raise ValueError(
            f"validation names the column {validation!r} of type {data_type.simpleString()}. It must be "
            "boolean or numeric: true or above 0 for validation rows, false or 0 for training rows."
        )
    return position


def _spec(
    name: str, data_type: spark_types.DataType, request: DataRequest, dtype: str | None, pad_to: int | None
) -> ColumnSpec:
    if is_structured(data_type):
        return _nested_spec(name, data_type, request, is_shaped=dtype is not None or pad_to is not None)
    options, vector = request.options, is_vector(data_type)
    is_hashed = name in options.hash_cols
    if isinstance(data_type, spark_types.NullType) and (is_hashed or name in options.undecoded):
        depth, element = 0, pa.null()
    else:
        depth, element = (1, pa.float64()) if vector else _depth_and_element(name, data_type)
    dtype = None if is_hashed else dtype  # It is the type of the hashes.
    if (pad_to is not None or name in options.forms) and not depth:
        raise ValueError(
            f"Column {name!r} has the type {data_type.simpleString()}. Only arrays and vectors are padded, "
            "truncated or ragged. If a transformation makes arrays of it, return them under another name."
        )
    if dtype is not None and element in (pa.string(), pa.binary()):
        raise ValueError(
            f"column_dtypes asks for {dtype} in column {name!r}, which has type {data_type.simpleString()}. "
            "Convert it in the DataFrame or in a transformation."
        )
    if dtype is not None:
        element = _requested_element(element, dtype)
    elif element == pa.float64() and (vector or (depth and options.float_dtype)):
        # Scalars stay as they are: they cost little, and one dataset then serves more requests.
        element = _requested_element(element, options.float_dtype or "float32")
    check_entry(name, options.null_entries.get(name), element)
    policy = options.null_policy(name)
    fill = None if isinstance(policy, str) or is_hashed else _fill_value(policy, element)
    keeps_nulls = (request.keep_nulls or policy == KEEP) and not vector and pad_to is None
    keeps_nulls |= is_hashed and not isinstance(policy, str)
    # Petastorm and users' own readers know lists, but not the struct of a sparse vector.
    dense = vector and (request.for_petastorm or request.reads_folders) and not request.compress_sparse
    length = None if pad_to is None else int(pad_to)
    is_asked_for = dtype is not None and np.dtype(dtype) in (np.float32, np.float16)
    return ColumnSpec(
        name,
        element,
        depth,
        vector,
        length,
        fill,
        keeps_nulls,
        dense,
        is_asked_for,
        drops_nulls=policy == "drop",
        is_uneven=name in options.forms,
        is_hashed=is_hashed,
    )


def _nested_spec(
    name: str, data_type: spark_types.DataType, request: DataRequest, *, is_shaped: bool
) -> ColumnSpec:
    """Structs and maps are stored in their own types, for a transformation to make arrays of."""
    options = request.options
    has_option = is_shaped or any(
        name in each for each in (options.forms, options.undecoded, options.hash_cols)
    )
    if has_option or request.for_petastorm or request.keep_nulls or not request.allow_ragged:
        raise struct_error(name, data_type.simpleString())
    stored, policy = arrow_type(name, data_type), options.null_policy(name)
    leaf_types(name, stored)  # It refuses a struct that no dict can stand for.
    fill = None if isinstance(policy, str) else policy
    return ColumnSpec(name, stored, 0, fill=fill, drops_nulls=policy == "drop")


def is_structured(data_type: spark_types.DataType) -> bool:
    """Whether this is a struct or a map, or arrays of those. A vector is not."""
    inner, _ = array_element(data_type)
    return isinstance(inner, spark_types.StructType | spark_types.MapType) and not is_vector(inner)


def arrow_type(name: str, data_type: spark_types.DataType) -> pa.DataType:
    """Return the type in which a struct or a map is stored, or raise `ValueError` for one of its fields."""
    if is_vector(data_type):
        return ColumnSpec(name, pa.float64(), 1).stored_type(sparse=True)
    if isinstance(data_type, spark_types.StructType):
        return pa.struct(
            [(each.name, arrow_type(f"{name}.{each.name}", each.dataType)) for each in data_type]
        )
    if isinstance(data_type, spark_types.MapType):
        return pa.map_(arrow_type(name, data_type.keyType), arrow_type(name, data_type.valueType))
    if isinstance(data_type, spark_types.ArrayType):
        return pa.list_(arrow_type(name, data_type.elementType))
    return _depth_and_element(name, data_type)[1]


def _depth_and_element(name: str, data_type: spark_types.DataType) -> tuple[int, pa.DataType]:
    inner, depth = array_element(data_type)
    if isinstance(inner, spark_types.DecimalType):
        return depth, pa.decimal128(inner.precision, inner.scale)
    if type(inner) in _ELEMENT_TYPES:
        return depth, _ELEMENT_TYPES[type(inner)]
    raise ValueError(
        f"Column {name!r} has type {data_type.simpleString()}, which cannot become a tensor. Numbers, "
        "booleans, decimals, dates, timestamps, strings, bytes, arrays of those, and vectors can. Cast the "
        "column, or select its parts as columns of their own."
    )


def _requested_element(element: pa.DataType, dtype: str) -> pa.DataType:
    """Plain numbers are stored as asked. Any other conversion is left to the reader."""
    target = np.dtype(dtype)
    if not is_number(element) or target.kind not in "bif":
        return element
    if target == np.float16:
        # Spark cannot read float16 back. An integer stays one, so that the reader refuses to round it.
        return pa.float32() if pa.types.is_floating(element) else element
    return pa.from_numpy_dtype(target)


def _fill_value(value: Any, element: pa.DataType) -> Any:
    """Return `value` as this type holds it, or None if it cannot, in which case a null stays an error."""
    if pa.types.is_string(element) or pa.types.is_binary(element):
        return value.value if isinstance(value, Text) else ""
    try:
        if pa.types.is_floating(element):
            return float(value)
        if pa.types.is_decimal(element):
            return pa.scalar(decimal.Decimal(str(value)), element).as_py()
        if value != int(value) or (pa.types.is_boolean(element) and value not in (0, 1)):
            return None
        exact = bool(value) if pa.types.is_boolean(element) else int(value)
        pa.scalar(exact, element)
    except (ValueError, TypeError, ArithmeticError):
        return None
    return exact


def present_columns(df: DataFrame, names: Iterable[str]) -> list[str]:
    """List those of the names that Spark would find in the frame."""
    columns = df.columns
    return [name for name in names if name in columns or _loose_matches(df, columns, name)]


def column_positions(df: DataFrame, names: Iterable[str], argument: str) -> list[int]:
    """Find each name's column. An exact match wins; then case is ignored, unless Spark is case-sensitive.

    Raises:
        ValueError: A name matches no column, or several. The message blames the parameter `argument`.
    """
    columns = df.columns
    exact: dict[str, list[int]] = {}
    for position, column in enumerate(columns):
        exact.setdefault(column, []).append(position)
    positions = []
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"{argument} must hold column names, got {name!r}.")
        matches = exact.get(name) or _loose_matches(df, columns, name)
        if not matches:
            raise ValueError(_missing(name, columns, argument, frame_fields(df.schema)))
        if len(matches) > 1:
            raise ValueError(
                f"{argument} names the column {name!r}, but the DataFrame has {len(matches)} that match: "
                f"{[columns[position] for position in matches]}. Drop or rename all but one."
            )
        positions.append(matches[0])
    return positions


def _loose_matches(df: DataFrame, columns: Sequence[str], name: str) -> list[int]:
    name = unquoted(name)
    alike = [position for position, column in enumerate(columns) if column.lower() == name.lower()]
    exact = [position for position in alike if columns[position] == name]
    if exact or not alike or str(internals.setting(df, "spark.sql.caseSensitive")).lower() == "true":
        return exact
    return alike


def _missing(name: str, columns: Sequence[str], argument: str, fields: Iterable[str]) -> str:
    shown = ", ".join(map(repr, columns[:_NAMES_SHOWN]))
    if len(columns) > _NAMES_SHOWN:
        shown += f" and {len(columns) - _NAMES_SHOWN:,} more"
    near = difflib.get_close_matches(name, [*columns, *fields], n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return f"{argument} names the column {name!r}, which the DataFrame does not have. It has {shown}.{hint}"
