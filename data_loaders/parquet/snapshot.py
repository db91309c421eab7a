"""One version of a Delta or Iceberg table, in terms that both share, and its columns' places in its files."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from data_loaders.decode.arrow import (
    Array,
    element_type,
    is_bytes,
    is_instant,
    is_list,
    is_text,
    plain_type,
    storage_type,
)
from data_loaders.parquet.fields import StoredField, stored_fields, struct_fields
from data_loaders.parquet.filters import Bounds
from data_loaders.parquet.row_groups import TableVersion
from data_loaders.storage import urls

_FIELD_ID = b"PARQUET:field_id"


@dataclass(frozen=True)
class TableColumn:
    """A column or a struct's field. A file holds it under `field_id` if it has ids, or else by name."""

    name: str
    stored_names: Sequence[str]
    field_id: int | None = None
    fields: Sequence["TableColumn"] = ()  # Of its struct, which may be inside lists or a map's value.
    default: Any = None  # Its value in the files that were written before it was added.

    def find(self, stored: Sequence[pa.Field]) -> pa.Field | None:
        """This column among a file's."""
        ids = {int(each.metadata[_FIELD_ID]): each for each in stored if _FIELD_ID in (each.metadata or {})}
        if ids and self.field_id is not None:
            return ids.get(self.field_id)
        return next((each for each in stored if each.name in self.stored_names), None)

    def is_held_by(self, stored: pa.DataType, wanted: pa.DataType) -> bool:
        """Whether a cast that checks each value turns what a file holds into the table's type."""
        stored = storage_type(stored)
        if is_list(wanted) and is_list(stored):
            return self.is_held_by(stored.value_type, wanted.value_type)
        if pa.types.is_map(wanted) and pa.types.is_map(stored):
            has_keys = _family(stored.key_type) == _family(wanted.key_type)
            return has_keys and self.is_held_by(stored.item_type, wanted.item_type)
        if pa.types.is_struct(wanted) and pa.types.is_struct(stored):
            found = [each.find(list(stored)) for each in self.fields]
            return [each and each.name for each in found] == [each.name for each in stored] and all(
                each.is_held_by(there.type, here.type)
                for each, there, here in zip(self.fields, stored, wanted, strict=True)
            )
        return pa.types.is_null(stored) or _family(stored) == _family(wanted)


@dataclass(frozen=True)
class TableFile:
    url: str
    size: int
    values: Mapping[str, Any]  # By column, the partition values that hold for all its rows.
    limits: Callable[[str], Bounds | None]  # What the table's own statistics tell of a column.
    deleted: Callable[[], Array] | None = None  # Reads the ascending positions of its deleted rows.

    def bounds(self, names: Sequence[str]) -> dict[str, Bounds]:
        found = {n: Bounds.of(self.values[n]) if n in self.values else self.limits(n) for n in names}
        return {name: bounds for name, bounds in found.items() if bounds is not None}


@dataclass(frozen=True)
class Snapshot:
    url: str
    version: TableVersion
    schema: pa.Schema
    columns: Sequence[TableColumn]
    files: Sequence[TableFile]
    partition_columns: Sequence[str] = ()  # Those that are never read from a file.
    ignores_case: bool = False
    needs_ids: bool = False  # Whether nothing tells the columns of a file that has no field ids.
    # Each column that some file holds in a way that cannot be read, with the error for using it.
    refused: dict[str, str] = field(default_factory=dict)

    def locate(self, stored: pa.Schema, path: str) -> dict[str, str]:
        """For each of the table's columns that a file holds, its name there."""
        if self.needs_ids and not any(_FIELD_ID in (each.metadata or {}) for each in stored):
            raise refusal(self.url, self.version.format, f"a file with no field ids or name mapping, {path}")
        fields, names = list(stored), {}
        for column, wanted in zip(self.columns, self.schema.types, strict=True):
            if (found := self._find(column, fields)) is None or column.name in self.partition_columns:
                continue
            names[column.name] = found.name
            if not column.is_held_by(found.type, wanted):
                self._refuse(column.name, wanted, found.type, path)
        held = {each.path: (name, each.type) for name, each in stored_fields(stored).items()}
        for name, inner in stored_fields(self.schema).items():
            column, there = self._follow(inner, fields)
            if len(there) < len(inner.path):
                # What a file lacks is read as null. That is wrong for a default, and for an array's items.
                if column.default is not None or (there and element_type(inner.type)[1]):
                    self._refuse(name, inner.type, "absent", path)
            elif there not in held:
                self._refuse(name, inner.type, "hidden by a column of its name", path)
            else:
                names[name], found = held[there]
                if not column.is_held_by(found, inner.type):
                    self._refuse(name, inner.type, found, path)
        return names

    def _find(self, column: TableColumn, stored: Sequence[pa.Field]) -> pa.Field | None:
        alike = (each for each in stored if self.ignores_case and each.name.lower() == column.name.lower())
        return column.find(stored) or next(alike, None)

    def _follow(self, inner: StoredField, stored: Sequence[pa.Field]) -> tuple[TableColumn, tuple[str, ...]]:
        """A field's path in a file, as far as the file has it, and the last of its parts that was sought."""
        columns, there = self.columns, list[str]()
        for part in inner.path:
            column = next(each for each in columns if each.name == part)
            if (found := self._find(column, stored)) is None:
                break
            columns, stored = column.fields, struct_fields(found.type)
            there.append(found.name)
        return column, tuple(there)

    def _refuse(self, name: str, wanted: pa.DataType, found: object, path: str) -> None:
        change = f"a change to the type or nested fields of column {name!r}"
        where = f"{wanted} in the table, and {found} in {path}"
        self.refused[name] = str(refusal(self.url, self.version.format, f"{change} ({where})"))


def table_schema(schema: pa.Schema) -> pa.Schema:
    """A library's Arrow schema in plain types. A timestamp keeps its zone, which filters compare."""
    return pa.schema(
        (each.name, each.type if pa.types.is_timestamp(each.type) else plain_type(each.type))
        for each in schema
    )


def refusal(url: str, table_format: str, feature: str) -> ValueError:
    return ValueError(
        f"The {table_format} table at {urls.redact(url)} uses {feature}, which this reader cannot honour. "
        f"Load it with spark.read.format({table_format.lower()!r}) and use fit(df)."
    )


def _family(data_type: pa.DataType) -> tuple[object, int]:
    """What a type holds and in how many lists. Both formats let a type widen only within its family."""
    element, depth = element_type(data_type)
    if pa.types.is_integer(element) or pa.types.is_floating(element) or pa.types.is_decimal(element):
        return "number", depth
    if is_instant(element):
        return "instant", depth
    if is_text(element) or is_bytes(element):
        return "bytes", depth
    return plain_type(element), depth
