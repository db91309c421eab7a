"""Arrow columns as Petastorm's readers give them: nulls, text, decimals and times are all kept."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from data_loaders.decode.arrow_buffers import Array, as_numpy, null_mask, numpy_dtype, objects, one_chunk
from data_loaders.decode.column_types import (
    element_type,
    is_bytes,
    is_list,
    is_text,
    is_vector,
    storage_array,
)
from data_loaders.decode.columns import ColumnOptions, decode_batch
from data_loaders.decode.values import list_lengths
from data_loaders.petastorm_format import UnischemaField, decode_cells

_EXACT_IN_FLOAT64 = 2**53


def inferred_field(stored: pa.Field) -> UnischemaField:
    """A column's field where no Unischema declares one. Structs and maps have the type `object`."""
    element, depth = element_type(stored.type)
    kind: type = object
    if _is_number(element):
        kind = numpy_dtype(element).type
    elif pa.types.is_decimal(element):
        kind = Decimal
    elif _is_instant(element):
        kind = np.datetime64
    elif is_text(element):
        kind = np.str_
    elif is_bytes(element):
        kind = np.bytes_
    return UnischemaField(stored.name, kind, (None,) * depth, None, stored.nullable)


def column_values(name: str, cells: pa.Array | pa.ChunkedArray) -> Array:
    """A writable array with a row for each cell. A null is NaN among numbers, NaT among times, else None."""
    cells = storage_array(one_chunk(cells))
    if _is_number(cells.type):
        return _numbers(cells)
    if _is_instant(cells.type):
        return _instants(cells)
    if not is_list(cells.type) and not is_vector(cells.type):
        return objects(cells.to_pylist())
    if cells.null_count:
        return objects(_with_nones(column_values(name, cells.drop_null()), cells))
    if is_vector(cells.type):
        return decode_batch(pa.RecordBatch.from_arrays([cells], [name]), ColumnOptions(), ragged=True)[name]
    lengths, items = list_lengths(cells), column_values(name, cells.flatten())
    if len(np.unique(lengths)) > 1:
        return objects(np.split(items, np.cumsum(lengths)[:-1]))
    return items.reshape(len(cells), int(lengths.max(initial=0)), *items.shape[1:])


def cell_values(field: UnischemaField, cells: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Each cell as the field declares it. A null is None."""
    cells = storage_array(one_chunk(cells))
    stored = inferred_field(pa.field(field.name, cells.type))
    # Arrays and times that are stored in their declared type need no Python step for each cell.
    if stored.numpy_dtype is field.numpy_dtype and (stored.shape or stored.numpy_dtype is np.datetime64):
        return _with_nones(column_values(field.name, cells.drop_null()), cells)
    return _with_nones(decode_cells(field, cells.drop_null()), cells)


def as_frame(piece: pa.Table) -> Any:
    """A pandas DataFrame, in which a Spark vector is an array like any other."""
    vectors = [field.name for field in piece.schema if is_vector(field.type)]
    frame = piece.drop_columns(vectors).to_pandas()
    for name in vectors:
        frame.insert(
            piece.schema.get_field_index(name), name, objects(list(column_values(name, piece[name])))
        )
    return frame


def _with_nones(values: Iterable[Any], cells: pa.Array) -> list[Any]:
    if not cells.null_count:
        return list(values)
    present = iter(values)
    return [None if null else next(present) for null in null_mask(cells)]


def _numbers(cells: pa.Array) -> Array:
    values = as_numpy(cells).copy()
    if not cells.null_count:
        return values
    nulls = null_mask(cells)
    if values.dtype.kind != "f":
        present = values[~nulls].astype(np.float64)
        if values.dtype.kind == "b" or (np.abs(present) >= _EXACT_IN_FLOAT64).any():
            return objects(cells.to_pylist())
        values = values.astype(np.float64)
    values[nulls] = np.nan
    return values


def _instants(cells: pa.Array) -> Array:
    if pa.types.is_date(cells.type):
        values = as_numpy(cells.cast(pa.date32()).view(pa.int32())).astype("M8[D]")
    else:
        values = as_numpy(cells.view(pa.int64())).astype(f"M8[{cells.type.unit}]")
    values[null_mask(cells)] = np.datetime64("NaT")
    return values


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_instant(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))
