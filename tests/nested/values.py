"""What a transformation should get of a column, worked out from pyarrow's Python values."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa

from data_loaders import BatchReader, Transformation


def has_null(value):
    if isinstance(value, dict | list | tuple):
        return any(map(has_null, value.values() if isinstance(value, dict) else value))
    return value is None


def expected_row(value, kind, fill):
    """One row's part: lists of structs become a dict of lists, and nulls are filled."""
    if pa.types.is_map(kind):
        entries = [{"key": key, "value": item} for key, item in value or ()]
        return expected_row(
            entries, pa.list_(pa.struct({"key": kind.key_type, "value": kind.item_type})), fill
        )
    if pa.types.is_struct(kind):
        return {each.name: expected_row((value or {}).get(each.name), each.type, fill) for each in kind}
    if pa.types.is_list(kind):
        items = [expected_row(item, kind.value_type, fill) for item in value or ()]
        return _by_field(items, expected_row(None, kind.value_type, fill))
    if value is None:
        return "" if kind == pa.string() else b"" if kind == pa.binary() else fill
    if isinstance(value, dt.datetime):
        return (value.replace(tzinfo=None) - dt.datetime(1970, 1, 1)) // dt.timedelta(microseconds=1)
    if isinstance(value, dt.date):
        return (value - dt.date(1970, 1, 1)).days
    return float(value) if isinstance(value, Decimal) else value


def _by_field(items, like):
    if not isinstance(like, dict):
        return items
    return {name: _by_field([item[name] for item in items], each) for name, each in like.items()}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | np.ndarray):
        return [plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def rows_seen(dataset, batch_size=3, **arguments):
    """Each row as a row function gets it in one pass, in plain values."""
    seen = []
    transformation = Transformation(row_fn=lambda row: seen.append(plain(row)) or row)
    arguments = {"shuffle": False, "reader_pool_type": "dummy"} | arguments
    with BatchReader(
        dataset, batch_size=batch_size, num_epochs=1, transformation=transformation, **arguments
    ) as reader:
        list(reader)
    return seen[: dataset.num_rows]
