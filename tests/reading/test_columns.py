"""What each stored type becomes, and the treatment of nulls and ragged arrays."""

import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_loaders import BatchReader, ColumnOptions, open_dataset
from data_loaders.decode.columns import decode_batch
from tests.reading.parquet import VECTOR, dense, read_all, read_path, sparse, write

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
INSTANT = dt.datetime(2024, 2, 29, 12, 30, 15, tzinfo=dt.timezone.utc)
MICROSECONDS = int(INSTANT.timestamp()) * 10**6


@pytest.fixture
def read(tmp_path):
    """Stores a column `x`, two rows to a row group, and reads it back."""

    def read(cells, **options):
        return read_path(write(tmp_path / "a", {"x": cells}, row_group_size=2), **options)["x"]

    return read


def assert_same(found, expected, dtype):
    np.testing.assert_array_equal(found, np.array(expected, dtype), strict=True)


@pytest.mark.parametrize("dtype", [*INTEGERS, "float16", "float32", "float64"])
def test_numbers_keep_their_type_and_their_extremes(read, dtype):
    limits = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    values = np.array([limits.min, 1, limits.max], dtype)
    assert_same(read(values), values, dtype)


@pytest.mark.parametrize(
    ("cells", "expected", "dtype"),
    [
        (pa.array([True, False, False, True, True]), [1, 0, 0, 1, 1], bool),
        (pa.array([Decimal("1.25"), Decimal("-0.10")]), [1.25, -0.1], "f8"),
        (pa.array([Decimal("1.5")], pa.decimal256(50, 3)), [1.5], "f8"),
        (pa.array([dt.date(1970, 1, 11), dt.date(1969, 12, 31)]), [10, -1], "i8"),
        (pa.array([dt.date(1970, 1, 11)], pa.date64()), [10], "i8"),
        *(
            (pa.array([INSTANT], pa.timestamp(unit)), [MICROSECONDS], "i8")
            for unit in ("s", "ms", "us", "ns")
        ),
        (pa.array([INSTANT], pa.timestamp("us", "Asia/Tokyo")), [MICROSECONDS], "i8"),
        (pa.array([dt.time(0, 0, 2)], pa.time32("ms")), [2_000_000], "i8"),
        (pa.array([dt.timedelta(seconds=3)], pa.duration("s")), [3_000_000], "i8"),
        (pa.array(["é", "", "b"]), ["é", "", "b"], object),
        (pa.array(["a", "b", "c"], pa.large_string()), list("abc"), object),
        (pa.array(["a", "b", "a"]).dictionary_encode(), list("aba"), object),
        (pa.array([b"\x00a\x00", b""]), [b"\x00a\x00", b""], object),
        (pa.array([b"ab", b"cd"], pa.binary(2)), [b"ab", b"cd"], object),
        (pa.array([["a", "b"], ["c", "d"]]), [["a", "b"], ["c", "d"]], object),
        (pa.array([[True, False]] * 3), [[1, 0]] * 3, bool),
        (pa.array([[1, 2]] * 3, pa.list_(pa.int16(), 2)), [[1, 2]] * 3, "i2"),
        (pa.array([[1, 2]] * 3, pa.large_list(pa.float32())), [[1, 2]] * 3, "f4"),
        (pa.array([[[1, 2], [3, 4]], [[5, 6], [7, 8]]]), [[[1, 2], [3, 4]], [[5, 6], [7, 8]]], "i8"),
        (pa.array([[], []], pa.list_(pa.int64())), [[], []], "i8"),
        (pa.array([dense(1, 2), dense(3, 4)], VECTOR), [[1, 2], [3, 4]], "f8"),
        (pa.array([sparse(3, {2: 5}), sparse(3, {})], VECTOR), [[0, 0, 5], [0, 0, 0]], "f8"),
        (pa.array([dense(1, 2), sparse(2, {1: 7}), dense(3, 4)], VECTOR), [[1, 2], [0, 7], [3, 4]], "f8"),
        (pa.array([[dense(1, 2), sparse(2, {1: 7})]], pa.list_(VECTOR)), [[[1, 2], [0, 7]]], "f8"),
    ],
    ids=lambda value: str(value.type)[:40] if isinstance(value, pa.Array) else "",
)
def test_each_type_becomes_its_documented_array(read, cells, expected, dtype):
    assert_same(read(cells), expected, dtype)
    assert_same(decode_batch(pa.table({"x": cells}), ColumnOptions())["x"], expected, dtype)


def test_arrow_extension_and_view_types_are_read(tmp_path):
    tensors = np.arange(24, dtype="f4").reshape(4, 2, 3)
    keys = [uuid.UUID(int=i).bytes for i in range(4)]
    columns = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "key": pa.array(keys, pa.uuid()),
        "text": pa.array(["a", None, "c", "d"], pa.string_view()),
    }
    found = read_path(write(tmp_path / "a", columns), on_null="drop")
    assert_same(found["tensor"], tensors[[0, 2, 3]], "f4")
    assert found["key"].tolist() == [keys[0], *keys[2:]]
    assert found["text"].tolist() == list("acd")


def test_a_permuted_tensor_arrives_in_its_logical_order(read):
    tensors = np.arange(24).reshape(4, 2, 3).transpose(0, 2, 1)
    assert_same(read(pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)), tensors, "i8")


def test_int96_timestamps_outside_the_nanosecond_range_are_right(tmp_path):
    late = dt.datetime(9999, 12, 31)
    path = write(tmp_path / "a", {"x": [late]}, use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_path(path)["x"].astype("M8[us]").tolist() == [late]


def test_float_dtype_leaves_large_ids_unchanged(tmp_path):
    columns = {"id": [2**24 + 1], "x": [0.5], "v": pa.array([dense(1.5)], VECTOR), "d": [Decimal("2.5")]}
    found = read_path(write(tmp_path / "a", columns), float_dtype="float32")
    assert_same(found.pop("id"), [2**24 + 1], "i8")
    assert {values.dtype.name for values in found.values()} == {"float32"}


def test_a_whole_decimal_is_never_silently_rounded(read):
    ids = pa.array([2**24 + 1, 2**53 + 1], pa.decimal128(38, 0))
    assert_same(read(ids[:1]), [2**24 + 1], "f8")
    assert_same(read(ids, column_dtypes={"x": "int64"}), [2**24 + 1, 2**53 + 1], "i8")
    for cells, options in [(ids, {}), (ids[:1], {"float_dtype": "float32"})]:
        with pytest.raises(ValueError, match=r"'x' holds \d+, which would become .*'int64'"):
            read(cells, **options)


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([2**24 + 1], "float32"),
        ([2**63 - 1], "float64"),
        ([300], "uint8"),
        ([-1], "uint64"),
        ([1.5], "int64"),
        ([np.nan], "int32"),
        ([2], "bool"),
        ([Decimal("1.5")], "int64"),
        (["1"], "int64"),
    ],
    ids=str,
)
def test_a_cast_that_would_change_a_value_is_refused(read, cells, dtype):
    with pytest.raises(ValueError, match="olumn 'x'"):
        read(cells, column_dtypes={"x": dtype})


def test_a_type_that_no_batch_holds_is_named_and_can_be_left_out(tmp_path):
    twins = pa.StructArray.from_arrays([pa.array([1]), pa.array([2])], ["a", "a"])
    path = write(tmp_path / "a", {"x": twins, "y": [1]})
    with pytest.raises(ValueError, match=r"'x' is struct.* fields whose names differ"):
        open_dataset(path)
    assert read_path(path, ["y"])["y"].tolist() == [1]


def test_names_work_as_they_do_in_spark(tmp_path):
    names = ["unit price", "a.b", "c+d", "Größe", "count", "Label"]
    path = write(tmp_path / "a", {"a": [{"b": -1}], **{name: [i] for i, name in enumerate(names)}})
    typed = [*names[:-1], "LABEL"]
    found = read_path(path, typed, column_dtypes={"label": "float32"})
    assert {name: values.item() for name, values in found.items()} == {n: i for i, n in enumerate(typed)}
    assert found["LABEL"].dtype == "float32"


def test_a_missing_or_ambiguous_name_lists_the_candidates(tmp_path):
    path = write(tmp_path / "a", {"ab": [1], "AB": [2]})
    assert read_path(path, ["AB"])["AB"].tolist() == [2]
    with pytest.raises(ValueError, match=r"'Ab' could mean any of \['ab', 'AB'\]"):
        open_dataset(path, columns=["Ab"])
    with pytest.raises(ValueError, match=r"no column 'c' .* \['ab', 'AB'\]"):
        open_dataset(path, columns=["c"])
    with pytest.raises(ValueError, match="pad_to names 'c'"):
        open_dataset(path, options=ColumnOptions(pad_to={"c": 2}))


NULLS = {
    "integer": (pa.array([1, None, 3]), [1, 9, 3]),
    "vector": (pa.array([dense(1, 2), None, sparse(2, {0: 3})], VECTOR), [[1, 2], [9, 9], [3, 0]]),
    "sparse": (pa.array([sparse(2, {0: 3}), None, dense(1, 2)], VECTOR), [[3, 0], [9, 9], [1, 2]]),
    "array": (pa.array([[1, 2], None, [3, 4]]), [[1, 2], [9, 9], [3, 4]]),
    "element": (pa.array([[1, 2], [5, None], [3, 4]]), [[1, 2], [5, 9], [3, 4]]),
    "inner array": (pa.array([[[1, 2]], [None], [[3, 4]]]), [[[1, 2]], [[9, 9]], [[3, 4]]]),
    "text": (pa.array(["a", None, "c"]), ["a", "", "c"]),
}


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("kind", NULLS)
def test_nulls_are_refused_on_opening_or_dropped_or_filled(tmp_path, kind, statistics):
    cells, filled = NULLS[kind]
    path = write(tmp_path / "a", {"x": cells, "id": range(3)}, row_group_size=2, write_statistics=statistics)
    with pytest.raises(ValueError, match=r"'x' has 1 null value in 3 rows.*on_null"):
        open_dataset(path)
    assert read_path(path, on_null=9)["x"].tolist() == filled
    dropped = read_path(path, on_null="drop")
    assert (dropped["id"].tolist(), dropped["x"].tolist()) == ([0, 2], filled[::2])


def test_nulls_beyond_what_opening_scans_are_raised_when_read(tmp_path):
    columns = {"early": [None] + [1] * 299, "late": [1] * 299 + [None]}
    path = write(tmp_path / "a", columns, row_group_size=1, write_statistics=False)
    with pytest.raises(ValueError, match="'early' has at least 1 null value in 300 rows"):
        open_dataset(path)
    with pytest.raises(ValueError, match=r"'late' has 1 null value.*Found in .*/a"):
        read_all(open_dataset(path, columns=["late"]))


def test_a_column_that_is_all_null_in_one_row_group_keeps_its_type(read):
    assert read([None, None, "a", "b"], on_null=0).tolist() == ["", "", "a", "b"]
    assert_same(read([None, None, [1.5, 2]], on_null=0), [[0, 0], [0, 0], [1.5, 2]], "f8")


def test_a_fill_that_the_column_cannot_hold_is_refused_on_opening(tmp_path):
    path = write(tmp_path / "a", {"x": [1, None], "whole": [1, 2], "y": [None, 1.0]})
    with pytest.raises(ValueError, match=r"on_null=0\.5 cannot fill the nulls of column 'x', which is int64"):
        open_dataset(path, options=ColumnOptions(on_null=0.5))
    assert read_path(path, ["whole", "y"], on_null=0.5)["y"].tolist() == [0.5, 1]


def test_filling_arrays_of_unknown_length_asks_for_pad_to(read):
    cells = pa.array([None, None], pa.list_(pa.int64()))
    with pytest.raises(ValueError, match=r"'x' is null in all .*pad_to"):
        read(cells, on_null=7)
    assert read(cells, on_null=7, pad_to={"x": 2}).tolist() == [[7, 7]] * 2


@pytest.mark.parametrize("files", [[[[1], [2, 3, 4]]], [[[1]], [[2, 3, 4]]]], ids=["one file", "two files"])
def test_ragged_arrays_are_padded_or_named_with_both_lengths(tmp_path, files):
    for index, cells in enumerate(files):
        write(tmp_path / f"{index}", {"x": cells})
    with pytest.raises(ValueError, match=r"'x' has arrays of length 1 and of length 3.*pad_to=\{'x': 3\}"):
        BatchReader(open_dataset(tmp_path), batch_size=1)
    assert read_path(tmp_path, pad_to={"x": 4})["x"].tolist() == [[1, 0, 0, 0], [2, 3, 4, 0]]
    with pytest.raises(ValueError, match="'x' has an array of length 3, but pad_to gives it 2"):
        read_path(tmp_path, pad_to={"x": 2})


def test_raggedness_that_the_footers_hide_is_raised_with_its_file(tmp_path):
    write(tmp_path / "a", {"x": [[1, 2], [3, 4]]})
    write(tmp_path / "b", {"x": [[1], [2, 3, 4]]})
    with pytest.raises(ValueError, match=r"'x' has arrays of length 2 and of length 3.*Found in .*/b"):
        read_path(tmp_path)


def test_vectors_of_two_sizes_are_padded_or_named(read):
    cells = pa.array([dense(1), dense(2), sparse(3, {2: 5})], VECTOR)
    with pytest.raises(ValueError, match="length 1 and of length 3"):
        read(cells)
    assert read(cells, pad_to={"x": 3}).tolist() == [[1, 0, 0], [2, 0, 0], [0, 0, 5]]


def test_a_sparse_index_outside_the_vector_is_refused(read):
    with pytest.raises(ValueError, match=r"'x' has a sparse vector .* outside its size \(2\)"):
        read(pa.array([sparse(2, {2: 1.0}), sparse(2, {})], VECTOR))


numbers = st.none() | st.integers(-9, 9)
pairs = st.none() | st.lists(numbers, min_size=2, max_size=2)


@settings(max_examples=60)
@given(st.lists(st.none() | st.lists(pairs, max_size=3), max_size=8), st.integers(1, 5))
def test_padding_filling_and_dropping_agree_with_a_python_loop(tmp_path_factory, rows, group_rows):
    rows = [*rows, [[1, 2]]]

    def expected(row):
        if row is None:
            return [[77, 77]] * 3
        filled = [[77 if value is None else value for value in pair or [None] * 2] for pair in row]
        return filled + [[0, 0]] * (3 - len(row))

    cells = pa.array(rows, pa.list_(pa.list_(pa.int64())))
    path = write(tmp_path_factory.mktemp("nested") / "a", {"x": cells}, row_group_size=group_rows)
    assert read_path(path, on_null=77, pad_to={"x": 3})["x"].tolist() == list(map(expected, rows))
    whole = [expected(row) for row in rows if "None" not in repr(row)]
    assert read_path(path, on_null="drop", pad_to={"x": 3})["x"].tolist() == whole


def test_nan_and_infinity_are_reported_once_for_each_column(tmp_path, caplog):
    columns = {
        "fine": [1.0, 2.0, 3.0],
        "scalar": [np.nan, np.inf, np.nan],
        "vector": pa.array([sparse(500, {1: -np.inf})] * 3, VECTOR),
        "overflow": [1.0, 1e300, 1.0],
    }
    dataset = open_dataset(write(tmp_path / "a", columns), options=ColumnOptions(float_dtype="float32"))
    assert np.isnan(read_all(dataset, batch_size=3)["scalar"]).sum() == 2
    assert sorted(message.split(" values")[0] for message in caplog.messages) == [
        "Column 'overflow' has 0 NaN and 1 infinite",
        "Column 'scalar' has 2 NaN and 1 infinite",
        "Column 'vector' has 0 NaN and 3 infinite",
    ]


def test_a_constant_column_of_many_rows_is_read_whole(tmp_path):
    found = read_path(write(tmp_path / "a", {"x": np.full(100_000, 7)}))["x"]
    assert_same(found, [7] * 100_000, "i8")


def test_decode_batch_keeps_every_row_of_a_slice_and_gives_writable_arrays():
    table = pa.table({"x": [[1], [2, 3], None, [4]], "y": [0.5, 1.5, None, 2.5]}).slice(1)
    with pytest.raises(ValueError, match="'x' has 1 null value in 3 rows"):
        decode_batch(table, ColumnOptions(on_null="drop"))
    found = decode_batch(table, ColumnOptions(on_null=-1), ragged=True)
    assert [row.tolist() for row in found["x"]] == [[2, 3], [], [4]]
    assert found["y"].tolist() == [1.5, -1, 2.5]
    assert decode_batch(table.select(["y"]).slice(0, 1), ColumnOptions())["y"].flags.writeable


@pytest.mark.parametrize(
    "option",
    [{"float_dtype": "int32"}, {"column_dtypes": {"x": "text"}}, {"on_null": "skip"}, {"pad_to": {"x": 0}}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        ColumnOptions(**option)
