"""Where a file holds each column, and each field of a struct, which is a column with a dotted name."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from data_loaders.decode.arrow import element_type

_IS_FIELD = b"data_loaders.field"


class StoredField(NamedTuple):
    path: tuple[str, ...]  # Its column's name, and then the field's at each depth.
    type: pa.DataType  # As a column: inside as many lists as are around its structs.
    leaves: range  # The Parquet columns that hold its values.


def leaf_ranges(columns: Iterable[pa.Field], start: int = 0) -> Iterator[tuple[pa.Field, range]]:
    """Each column, with the numbers of the Parquet columns that hold its values."""
    for column in columns:
        stop = start + _leaf_count(column.type)
        yield column, range(start, stop)
        start = stop


def _leaf_count(data_type: pa.DataType) -> int:
    data_type = getattr(data_type, "storage_type", data_type)
    return sum(_leaf_count(data_type.field(i).type) for i in range(data_type.num_fields)) or 1


def struct_fields(data_type: pa.DataType) -> list[pa.Field]:
    """The fields of a struct, or of the structs in lists. Any other type has none."""
    element, _ = element_type(data_type)
    return list(element) if pa.types.is_struct(element) else []


def stored_fields(schema: pa.Schema) -> dict[str, StoredField]:
    """The fields at any depth, by dotted name. Of two with one name, a column or the outer field wins."""
    taken = {name.lower() for name in schema.names}
    fields: dict[str, StoredField] = {}
    level = [StoredField((each.name,), each.type, leaves) for each, leaves in leaf_ranges(schema)]
    while level := [inner for outer in level for inner in _inner_fields(outer)]:
        for field in level:
            if (name := ".".join(field.path)).lower() not in taken:
                fields.setdefault(name, field)
    return fields


def _inner_fields(outer: StoredField) -> Iterator[StoredField]:
    fields = struct_fields(outer.type)
    names = [field.name for field in fields]
    for field, leaves in leaf_ranges(fields, outer.leaves.start):
        data_type = field.type
        for _ in range(element_type(outer.type)[1]):
            data_type = pa.large_list(data_type)
        if names.count(field.name) == 1:
            yield StoredField((*outer.path, field.name), data_type, leaves)


def with_fields(schema: pa.Schema) -> pa.Schema:
    """The schema with each field as one more column."""
    fields = [
        pa.field(name, each.type, metadata={_IS_FIELD: b""}) for name, each in stored_fields(schema).items()
    ]
    return pa.schema([*schema, *fields]) if fields else schema


def is_field(column: pa.Field) -> bool:
    """Whether `with_fields` has added this column."""
    return _IS_FIELD in (column.metadata or {})
