"""Schemas with NumPy types, shapes and codecs, and the encoding of rows for Spark."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from data_loaders.petastorm_format.schema import (
    Unischema,
    UnischemaField,
    match_unischema_fields,
    python_scalar,
)
from data_loaders.stored_paths import publish

__all__ = [
    "Unischema",
    "UnischemaField",
    "dict_to_spark_row",
    "insert_explicit_nulls",
    "match_unischema_fields",
]


def dict_to_spark_row(unischema: Unischema, row_dict: Mapping[str, Any]) -> Any:
    """Check and encode one row.

    Args:
        unischema: The fields, with their codecs.
        row_dict: A value for each field. A nullable one may be left out. It is not changed.

    Returns:
        A `pyspark.sql.Row` for `unischema.as_spark_schema()`.

    Raises:
        ValueError: A field is unknown or missing, or a value has another type or shape than its field.
    """
    from pyspark.sql import Row

    unknown = [name for name in row_dict if name not in unischema.fields]
    if unknown:
        raise ValueError(f"row_dict has {unknown}, but the schema's fields are {list(unischema.fields)}.")
    values = dict(row_dict)
    insert_explicit_nulls(unischema, values)
    return Row(*unischema.fields)(
        *(_encoded(field, values[name]) for name, field in unischema.fields.items())
    )


def insert_explicit_nulls(unischema: Unischema, row_dict: dict[str, Any]) -> None:
    """Set each field of `unischema` that `row_dict` lacks to None, in place.

    Raises:
        ValueError: A field with no value is not nullable.
    """
    for name, field in unischema.fields.items():
        if row_dict.get(name) is None:
            if not field.nullable:
                raise ValueError(f"Field {name!r} has no value. Give it one, or declare it nullable=True.")
            row_dict[name] = None


def _encoded(field: UnischemaField, value: Any) -> Any:
    if value is not None and field.codec is not None:
        return field.codec.encode(field, value)
    return python_scalar(value) if isinstance(value, np.generic) else value


publish(__name__)
