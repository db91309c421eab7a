"""Structs, maps, their fields and their nulls, from Parquet and tables to a transformation."""

import datetime as dt
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from data_loaders import BatchReader, ColumnOptions, Ragged, Transformation, ValidationReader, open_dataset
from data_loaders.numpy_data_loaders import NumpyDataLoader
from tests.nested.values import expected_row, has_null, plain, rows_seen
from tests.reading.parquet import VECTOR, WAYS_TO_READ, dense, read_path, sparse, write

LEAVES = {
    pa.int32(): st.integers(-(2**31), 2**31 - 1),
    pa.float64(): st.floats(allow_nan=False),
    pa.bool_(): st.booleans(),
    pa.string(): st.text(max_size=3),
    pa.binary(): st.binary(max_size=3),
    pa.date32(): st.dates(),
    pa.timestamp("us"): st.datetimes(),
}


def _around(inner):
    structs = st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(pa.struct)
    return structs | inner.map(pa.list_) | inner.map(lambda item: pa.map_(pa.string(), item))


ANY_TYPE = st.recursive(st.sampled_from(list(LEAVES)), _around, max_leaves=4)
NESTED_TYPES = _around(ANY_TYPE).filter(lambda kind: "struct" in str(kind) or "map" in str(kind))


def values_of(kind):
    if pa.types.is_map(kind):
        entries = st.dictionaries(LEAVES[pa.string()], values_of(kind.item_type), max_size=3)
        present = entries.map(lambda each: list(each.items()))
    elif pa.types.is_struct(kind):
        present = st.fixed_dictionaries({each.name: values_of(each.type) for each in kind})
    elif pa.types.is_list(kind):
        present = st.lists(values_of(kind.value_type), max_size=3)
    else:
        present = LEAVES[kind]
    return st.integers(0, 9).flatmap(lambda chance: st.none() if chance == 9 else present)


def scalar_fields(kind, path=()):
    if pa.types.is_struct(kind):
        return [each for field in kind for each in scalar_fields(field.type, (*path, field.name))]
    return [path] if kind in LEAVES else []


@seed(17)
@settings(max_examples=40, deadline=None, database=None)
@given(st.data())
def test_any_nested_column_reaches_a_transformation_as_pyarrow_reads_it(data):
    kind = data.draw(NESTED_TYPES)
    cells = pa.array(data.draw(st.lists(values_of(kind), min_size=1, max_size=7)), kind)
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "a"), {"id": range(len(cells)), "x": cells}, row_group_size=4)
        stored = pq.read_table(path)["x"].to_pylist()
        filled = [{"id": n, "x": expected_row(each, kind, 1)} for n, each in enumerate(stored)]
        whole = [row for row, each in zip(filled, stored, strict=True) if not has_null(each)]

        def read(on_null, columns=None, **arguments):
            dataset = open_dataset(path, columns=columns, options=ColumnOptions(on_null=on_null))
            return (
                sorted(rows_seen(dataset, **arguments), key=lambda row: row["id"]) if dataset.num_rows else []
            )

        assert read(1, shuffle=True, window_bytes=100) == filled
        assert read("drop") == whole
        if len(whole) < len(stored):
            with pytest.raises(ValueError, match=r"Column 'x' has .* null"):
                open_dataset(path)
        for field in scalar_fields(kind)[-1:]:
            name, expected = ".".join(("x", *field)), [row["x"] for row in filled]
            for part in field:
                expected = [each[part] for each in expected]
            assert [row[name] for row in read(1, ["id", name])] == expected


def test_a_null_array_deep_inside_is_empty_though_all_others_have_one_length(tmp_path):
    path = write(tmp_path / "a", {"s": [{"a": [[None, [5, 6]], [[7, 8], [9, 9]]]}]})
    [row] = rows_seen(open_dataset(path, options=ColumnOptions(on_null=1)))
    assert row == {"s": {"a": [[[], [5, 6]], [[7, 8], [9, 9]]]}}


@pytest.mark.parametrize("name", ["l", "l.a"])
def test_a_null_array_of_structs_is_dropped_whatever_the_footer_counts(tmp_path, name):
    path = write(tmp_path / "a", {"l": [None, [{"a": 1}]]})  # pyarrow 14 gives this a null count of 0.
    assert open_dataset(path, columns=[name], options=ColumnOptions(on_null="drop")).num_rows == 1


def test_every_column_of_every_sample_file_reaches_a_transformation(shared_data):
    paths = sorted((shared_data / "parquet").glob("*.parquet"))
    assert paths
    for path in paths:
        try:
            table = pq.read_table(path, coerce_int96_timestamp_unit="us")
        except OSError:  # pyarrow 14 does not know float16.
            with pytest.raises(ValueError, match=f"{path.name} is truncated, damaged or not Parquet"):
                open_dataset(path)
            continue
        for field, cells in zip(table.schema, table.columns, strict=True):
            options = ColumnOptions(on_null=1)
            found = [row[field.name] for row in rows_seen(open_dataset(path, options=options), 256)]
            expected = [expected_row(each, field.type, 1) for each in cells.to_pylist()]
            np.testing.assert_equal(found, expected, err_msg=f"{field.name} in {path.name}")


def test_a_file_that_pyarrow_cannot_read_is_named(tmp_path):
    path = write(tmp_path / "a.parquet", {"s": [{"a": 1}]})
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"a.parquet is truncated, damaged or not Parquet"):
        open_dataset(path, columns=["s.a"])


def shop(rows=24):
    return {
        "id": range(rows),
        "ctx": [{"price": n / 4, "place": {"city": f"c{n}", "is.val": n % 3 == 0}} for n in range(rows)],
        "items": [[{"sku": 10 * n + k, "tag": "t" * k} for k in range(n % 4)] for n in range(rows)],
        "counts": pa.array([[("k", n)] * (n % 2) for n in range(rows)], pa.map_(pa.string(), pa.int16())),
    }


@pytest.mark.parametrize("way", WAYS_TO_READ)
@pytest.mark.parametrize("workers", [1, 3, 8])
def test_fields_stay_with_their_rows_through_shuffles_drops_and_a_loaders_queue(tmp_path, workers, way):
    dataset = open_dataset(write(tmp_path / "a", shop(), row_group_size=5))
    transformation = Transformation(row_fn=lambda row: row if row["id"] % 5 else None, batch_fn=dict)
    seen = []
    for rank in range(workers):
        place = {"rank": rank, "world_size": workers}
        with ValidationReader(dataset, batch_size=2, transformation=transformation, **place) as reader:
            batches = [each._asdict() for each in (next(reader) for _ in range(reader.steps))]
        seen += [n for batch in batches for n in batch["id"].tolist()]
        with BatchReader(
            dataset, batch_size=4, transformation=transformation, **place, **WAYS_TO_READ[way]
        ) as reader:
            batches += NumpyDataLoader(reader, 3, 6, limit_step_per_epoch=4)
        for batch in batches:
            ids = batch["id"].tolist()
            assert batch["ctx"]["price"].tolist() == [n / 4 for n in ids]
            assert batch["ctx"]["place"]["city"].tolist() == [f"c{n}" for n in ids]
            assert batch["items"]["sku"].tolist() == [[10 * n + k for k in range(n % 4)] for n in ids]
            assert batch["counts"]["value"].tolist() == [[n] * (n % 2) for n in ids]
    assert set(seen) == {n for n in range(24) if n % 5}


def _doubled(batch):
    batch["ctx"]["price"] *= 2
    return {"ctx": {"twice": batch["ctx"]["price"]}, "skus": batch["items"]["sku"]}


@pytest.mark.parametrize("pool", ["thread", pytest.param("process", marks=pytest.mark.release)])
def test_a_batch_function_gets_dicts_of_writable_arrays_in_their_stored_types(tmp_path, pool):
    dataset = open_dataset(write(tmp_path / "a", shop(4)), options=ColumnOptions(float_dtype="float32"))
    arguments = {
        "shuffle": False,
        "reader_pool_type": pool,
        "transformation": Transformation(batch_fn=_doubled),
    }
    with BatchReader(dataset, batch_size=4, **arguments) as reader:
        batch = next(reader)
    np.testing.assert_array_equal(batch.ctx["twice"], [0, 0.5, 1, 1.5], strict=True)
    assert isinstance(batch.skus, Ragged)
    assert (batch.skus.values.tolist(), batch.skus.offsets.tolist()) == (
        [10, 20, 21, 30, 31, 32],
        [0, 0, 1, 3],
    )


def test_a_torch_loader_gives_a_dict_of_tensors(tmp_path):
    from data_loaders.pytorch_data_loaders import PytorchDataLoader

    vectors = pa.array([{"v": dense(1, 2)}, {"v": sparse(2, {1: 5})}], pa.struct({"v": VECTOR}))
    with BatchReader(
        open_dataset(write(tmp_path / "a", {"s": vectors})), batch_size=2, shuffle=False
    ) as reader:
        batch = next(iter(PytorchDataLoader(reader, 2, 0)))
    assert batch["s"]["v"].numpy().tolist() == [[1, 2], [0, 5]]


def test_a_field_is_read_without_its_damaged_sibling(tmp_path):
    path = write(tmp_path / "a", shop())
    group, content = pq.read_metadata(path).row_group(0), bytearray(path.read_bytes())
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.path_in_schema.endswith(("city", "tag")):
            start = chunk.dictionary_page_offset
            content[start : start + chunk.total_compressed_size] = b"\xff" * chunk.total_compressed_size
    path.write_bytes(content)
    found = read_path(path, ["CTX.price", "ctx.place.`is.val`", "items.sku"], pad_to={"items.sku": 3})
    assert found["CTX.price"].tolist() == [n / 4 for n in range(24)]
    assert found["ctx.place.`is.val`"].tolist() == [n % 3 == 0 for n in range(24)]
    assert found["items.sku"][:3].tolist() == [[0, 0, 0], [10, 0, 0], [20, 21, 0]]
    with pytest.raises(ValueError, match="damaged"):
        read_path(path, ["ctx.place"])


def test_a_field_splits_and_filters_rows(tmp_path):
    dataset = open_dataset(write(tmp_path / "a", shop()), columns=["id"], filters=[("ctx.price", "<", 2)])
    train, val = dataset.split("ctx.place.is.val", 0)
    assert (train.head(9)["id"].tolist(), val.head(9)["id"].tolist()) == ([1, 2, 4, 5, 7], [0, 3, 6])


def test_a_column_with_a_dot_wins_and_a_null_struct_has_null_fields(tmp_path):
    kind = pa.struct([pa.field("b", pa.int64()), pa.field("c", pa.int64(), nullable=False)])
    path = write(tmp_path / "a", {"a": pa.array([{"b": 1, "c": 2}, None], kind), "a.b": [50, 60]})
    found = read_path(path, ["a.b", "a.c"], on_null={"a.c": -1})
    assert plain(found) == {"a.b": [50, 60], "a.c": [2, -1]}
    with pytest.raises(ValueError, match=r"Column 'a.c' has 1 null value in 2 rows"):
        open_dataset(path, columns=["a.c"])
    with pytest.raises(ValueError, match=r"on_null names the field 'a.c', but 'a' is read as a whole"):
        open_dataset(path, columns=["a"], options=ColumnOptions(on_null={"a.c": 0}))
    with pytest.raises(ValueError, match=r"Column 'a' has type struct.*'a.<field>'"):
        open_dataset(path, options=ColumnOptions(column_dtypes={"a": "float32"}))


def test_files_need_agree_only_on_the_field_that_is_read(tmp_path):
    write(tmp_path / "0", {"s": [{"a": 1}]})
    write(tmp_path / "1", {"s": [{"new": "x", "a": 2}]})
    assert read_path(tmp_path, ["s.a"])["s.a"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="need one schema"):
        open_dataset(tmp_path)


HOLES = {"y": [1, None, 3, 4], "n": [5, None, 7, 8], "age": [None, 1, 2, 3], "city": ["a", "b", None, "d"]}


def test_each_column_follows_its_own_entry_and_a_dropped_rows_nulls_are_no_error(tmp_path):
    found = read_path(write(tmp_path / "a", HOLES), on_null={"Y": "drop", "age": -1, "city": "unknown"})
    assert plain(found) == {"y": [1, 3, 4], "n": [5, 7, 8], "age": [-1, 2, 3], "city": ["a", "unknown", "d"]}


@pytest.mark.parametrize(
    ("on_null", "message"),
    [
        ({"y": "drop", "age": 0}, "Column 'city' has 1 null"),
        ({"y": "dorp"}, "gives 'dorp' to column 'y'"),
        ({"city": 0}, "gives 0 to column 'city'.*text to fill"),
        ({"town": "drop"}, "on_null names 'town'"),
        ({"y": None}, "on_null must be"),
        ("unknown", "on_null must be"),
    ],
)
def test_an_entry_that_cannot_apply_is_refused(tmp_path, on_null, message):
    with pytest.raises(ValueError, match=message):
        read_path(write(tmp_path / "a", HOLES), on_null=on_null)


def test_a_column_for_an_encoder_keeps_its_nulls_unless_it_has_an_entry(tmp_path):
    path = write(tmp_path / "a", HOLES | {"day": [None, *[dt.date(1970, 1, 3)] * 3]})
    for on_null, days in (({"y": "drop", "day": 1}, [2, 3, 3]), ({"y": "drop"}, [None, 3, 3])):
        options = ColumnOptions(on_null=on_null, undecoded=frozenset({"city", "day"}))
        found = open_dataset(path, columns=["y", "city", "day"], options=options).head(4)
        assert found["city"].to_pylist() == ["a", None, "d"]
        assert [day and day.day for day in found["day"].to_pylist()] == days
