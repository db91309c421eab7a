"""The kinds of value that statistics are kept for, and the one Arrow type in which each is compared.

An int and a long, or a string and a dictionary of strings, are then the same value.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    as_arrow,
    as_numpy,
    is_bytes,
    is_text,
    null_mask,
    storage_array,
    storage_type,
)
from data_loaders.decode.columns import ColumnOptions, decode_scalars
from data_loaders.decode.hashing import check_hashable

# Saved models hold these names. The numbers may stand for one another.
NUMBERS = ("bool", "integer", "float32", "float64")
TEXTS = ("text", "bytes")


def kind_of(data_type: pa.DataType) -> str | None:
    """Name the kind of a scalar type. None for any other type, and "null" for the type of only nulls."""
    data_type = storage_type(data_type)
    if pa.types.is_decimal(data_type):
        return "float64" if data_type.scale > 0 else "integer"
    tests = (
        (pa.types.is_integer, "integer"),
        (pa.types.is_float64, "float64"),
        (pa.types.is_floating, "float32"),
        (pa.types.is_boolean, "bool"),
        (pa.types.is_date, "date"),
        (pa.types.is_timestamp, "timestamp"),
        (pa.types.is_time, "time of day"),
        (pa.types.is_duration, "duration"),
        (pa.types.is_null, "null"),
        (is_text, "text"),
        (is_bytes, "bytes"),
    )
    return next((kind for test, kind in tests if test(data_type)), None)


def check_columns(options: ColumnOptions, types: Mapping[str, pa.DataType | None]) -> None:
    """Raise `ValueError` unless each column to hash or to encode is read, and has a type that suits that.

    `types` has those of the columns that are read, with None where a cell is a file of Petastorm's.
    """
    for argument, names in {**options.encoded_by_argument, "hash_cols": options.hash_cols}.items():
        for name in names:
            if name not in types:
                raise ValueError(
                    f"{argument} names {name!r}, but the columns that are read are {list(types)}. Give it "
                    "exactly as it is named there, or add it to the features."
                )
            if (stored := types[name]) is None:
                raise ValueError(f"{argument} names column {name!r}, whose cells are files of a codec.")
            if argument == "hash_cols":
                check_hashable(name, stored)
            elif (kind := kind_of(stored)) is None:
                raise ValueError(
                    f"{argument} names column {name!r}, which holds {stored} and not one value a row. Put it "
                    "in feature_cols, and also in hash_cols if it is an array of categories."
                )
            elif kind in TEXTS and argument == "continuous_cols":
                raise ValueError(
                    f"continuous_cols names column {name!r}, which holds {kind}. Cast it to a number, or put "
                    "it in categorical_cols."
                )


def is_all_missing(name: str, learnt: str, cells: pa.Array) -> bool:
    """Whether cells of another kind than the learnt one have no value. Raises `ValueError` if they have."""
    kinds = {learnt, kind_of(cells.type)}
    if len(kinds) == 1 or kinds.issubset(NUMBERS) or kinds.issubset(TEXTS):
        return False
    if learnt != "null" and (None in kinds or len(comparable(name, cells))):
        raise ValueError(
            f"Column {name!r} holds {cells.type}, but it held {learnt} values in the rows that its "
            "preprocessing was learnt from. Cast it to the type that it had then."
        )
    return True


def comparable(name: str, cells: pa.Array) -> pa.Array:
    """The values that are neither null nor NaN, as large strings or bytes, booleans, int64 or float64."""
    cells = storage_array(cells)
    if (kind := kind_of(cells.type)) in TEXTS:
        return cells.cast(pa.large_string() if kind == "text" else pa.large_binary()).drop_null()
    values = numbers(name, cells.drop_null())
    return as_arrow(values[~np.isnan(values)] if values.dtype.kind == "f" else values)


def numbers(name: str, cells: pa.Array) -> Array:
    """Cells without nulls, as booleans, int64 or float64. Dates count days, and other times microseconds."""
    if pa.types.is_boolean(cells.type):
        return as_numpy(cells)
    if pa.types.is_integer(cells.type):
        return as_numpy(cells).astype(np.int64, copy=False)
    if kind_of(cells.type) in ("float32", "float64"):
        return doubles(cells) + 0.0  # Arrow would count -0.0 apart from 0.0.
    return decode_scalars(name, cells, np.dtype(np.int64), None)


def doubles(cells: pa.Array) -> Array:
    """Numbers, booleans or times as float64, with NaN for a null. The result may be read-only."""
    if not isinstance(cells, pa.NumericArray):
        cells = storage_array(cells)
    if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.float64())
    if pa.types.is_temporal(cells.type):
        values = decode_scalars("", cells, np.dtype(np.int64), 0).astype(np.float64)
    else:
        values = as_numpy(cells).astype(np.float64, copy=False)
    return np.where(null_mask(cells), np.nan, values) if cells.null_count else values
