"""Fields, structs and maps of Delta and Iceberg tables, whose files may name and order them otherwise."""

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyiceberg.types import LongType

from data_loaders import ColumnOptions, open_dataset
from tests.nested.values import rows_seen
from tests.tables.writing import alter_delta, iceberg

ROWS = pa.table(
    {
        "s": [{"a": 1, "b": 2}],
        "l": [[{"a": 3, "b": 4}]],
        "m": pa.array([[("k", {"a": 5})]], pa.map_(pa.string(), pa.struct({"a": pa.int64()}))),
    }
)


def seen(table, *columns, **arguments):
    return rows_seen(open_dataset(table, columns=columns, options=ColumnOptions(on_null=-1), **arguments))


@pytest.mark.parametrize("mode", ["name", "id"])
def test_deltas_mapped_fields_are_found_after_they_swap_names(tmp_path, mode):
    write_deltalake(tmp_path, ROWS, configuration={"delta.columnMapping.mode": mode})

    def swap(columns):
        for a, b in (columns["s"]["type"]["fields"], columns["l"]["type"]["elementType"]["fields"]):
            a["name"], b["name"] = "b", "a"

    alter_delta(tmp_path, swap)
    assert seen(tmp_path, "s.a", "l.a", filters=[("s.b", "=", 1)]) == [{"s.a": 2, "l.a": [4]}]
    whole = {"s": {"b": 1, "a": 2}, "l": {"b": [3], "a": [4]}, "m": {"key": ["k"], "value": {"a": [5]}}}
    assert seen(tmp_path, "s", "l", "m") == [whole]


def test_icebergs_field_that_was_added_again_never_has_the_old_values(tmp_path):
    table = iceberg(tmp_path, ROWS)
    assert seen(table, "l", "m") == [{"l": {"a": [3], "b": [4]}, "m": {"key": ["k"], "value": {"a": [5]}}}]
    for parent in (("s",), ("l", "element")):
        table.update_schema().delete_column((*parent, "b")).commit()
        table.update_schema().add_column((*parent, "b"), LongType()).commit()
    table.update_schema().rename_column(("s", "a"), "c").commit()
    assert seen(table, "s.c", "s.b", "l.a") == [{"s.c": 1, "s.b": -1, "l.a": [3]}]
    for name in ("s", "l", "l.b"):
        with pytest.raises(ValueError, match=rf"nested fields of column '{name}'.*fit\(df\)"):
            seen(table, name)
