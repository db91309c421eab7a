"""Every ordinary column, from a frame to the arrays that the reader gives."""

import datetime
import decimal
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.mllib.linalg import Vectors as OldVectors
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from data_loaders.decode.columns import rows_with_nulls
from horovod_spark_ext.staging import conform
from horovod_spark_ext.staging.request import ColumnSpec, ColumnStats
from horovod_spark_ext.staging.stage import stage_frame
from tests.staging.frames import request, rows, staged_rows, staged_url

UTC = datetime.timezone.utc
DAY = 86_400 * 10**6


def in_partitions(spark, schema, *partitions):
    """A one-column frame with exactly these partitions."""
    cells = spark.sparkContext.parallelize(partitions, len(partitions)).flatMap(lambda part: zip(part))
    return spark.createDataFrame(cells, StructType().add("c", VectorUDT()) if schema == "vector" else schema)


def test_every_scalar_type_keeps_its_value(spark, store, settings):
    columns = {
        "boolean": (True, True, "bool"),
        "byte": (-128, -128, "int8"),
        "short": (300, 300, "int16"),
        "int": (2**24 + 1, 2**24 + 1, "int32"),
        "long": (2**62 + 1, 2**62 + 1, "int64"),
        "float": (0.5, 0.5, "float32"),
        "double": (0.1, 0.1, "float64"),
        "decimal(30,2)": (decimal.Decimal("12.25"), 12.25, "float64"),
        "date": (datetime.date(1970, 1, 11), 10, "int64"),
        "timestamp": (datetime.datetime(1970, 1, 2, tzinfo=UTC), DAY, "int64"),
        "timestamp_ntz": (datetime.datetime(1970, 1, 3), 2 * DAY, "int64"),
        "interval day to second": (datetime.timedelta(days=3), 3 * DAY, "int64"),
        "string": ("né", "né", "object"),
        "binary": (b"\0\xff", b"\0\xff", "object"),
    }
    schema = ", ".join(f"c{index} {kind}" for index, kind in enumerate(columns))
    df = spark.createDataFrame([[put for put, _, _ in columns.values()]], schema)
    with (
        settings({"spark.sql.session.timeZone": "Asia/Tokyo"}),
        stage_frame(df, store, request(*df.columns)) as data,
    ):
        got = [(array[0], array.dtype.name) for array in data.train.head(1).values()]
    assert got == [(value, dtype) for _, value, dtype in columns.values()]


def test_a_two_by_two_array_is_a_batch_of_matrices(spark, store):
    df = spark.range(3).selectExpr("array(array(id, 1), array(2, 3)) m", "array('a', string(id)) words")
    assert staged_rows(df, store) == {
        "m": [[[i, 1], [2, 3]] for i in range(3)],
        "words": [["a", str(i)] for i in range(3)],
    }


@pytest.mark.parametrize(
    ("keywords", "stored"),
    [
        ({}, pa.float32()),
        ({"float_dtype": "float64"}, pa.float64()),
        ({"float_dtype": "float32", "column_dtypes": {"V": "float64", "unused": "int8"}}, pa.float64()),
    ],
)
def test_vectors_are_staged_in_the_float_type_asked_for(spark, store, keywords, stored):
    df = spark.createDataFrame([(Vectors.dense(0.1), 1)], ["v", "unused"])
    with stage_frame(df, store, request("v", **keywords)) as data:
        assert data.train.arrow_schema.field("v").type.value_type == stored
        assert rows(data.train) == {"v": [[pa.scalar(0.1, stored).as_py()]]}


@pytest.mark.parametrize(("value", "dtype"), [("16777217", "float32"), ("300", "int8"), ("1.5d", "int64")])
def test_a_cast_that_would_change_a_value_is_refused(spark, store, value, dtype):
    with pytest.raises(ValueError, match=r"'c' as .* would change 1 value\."):
        staged_url(spark.sql(f"values ({value}), (1)").toDF("c"), store, column_dtypes={"c": dtype})


def test_huge_sparse_vectors_stay_sparse_on_disk(spark, store):
    vectors = [Vectors.sparse(10**6, [i, 500, 999_999], [1, 2, 3]) for i in range(200)]
    with stage_frame(in_partitions(spark, "vector", vectors), store, request("c")) as data:
        assert sum(map(os.path.getsize, data.train.paths)) < 20_000
        np.testing.assert_array_equal(data.train.head(2)["c"], [vector.toArray() for vector in vectors[:2]])


def test_dense_and_sparse_rows_mix_within_and_across_partitions(spark, store, settings):
    dense, sparse = Vectors.dense(1, 2, 3), Vectors.sparse(3, [1], [5])
    partitions = [dense, dense], [dense, sparse, dense], [sparse, Vectors.sparse(3, [], [])]
    with settings({"spark.sql.execution.arrow.maxRecordsPerBatch": "1"}):
        df = in_partitions(spark, "vector", *partitions)
        with stage_frame(df, store, request("c")) as data:
            assert rows(data.train)["c"] == [v.toArray().tolist() for part in partitions for v in part]
            assert spark.read.option("mergeSchema", True).parquet(data.train_url).count() == 7


def test_mllib_vectors_work_too(spark, store):
    df = spark.createDataFrame([(OldVectors.dense(1, 2),), (OldVectors.sparse(2, [1], [3]),)], ["v"])
    assert staged_rows(df, store) == {"v": [[1, 2], [0, 3]]}


NULLS = {
    "integers": ("c int", [[1, None], [3]], [1, 3], [1, -1, 3]),
    "inside an array": ("c array<int>", [[[1, None]], [[3, 4]]], [[3, 4]], [[1, -1], [3, 4]]),
    "a whole array": ("c array<float>", [[None], [[3.0, 4.0]]], [[3, 4]], [[-1, -1], [3, 4]]),
    "a vector": ("vector", [[None], [Vectors.dense(3, 4)]], [[3, 4]], [[-1, -1], [3, 4]]),
    "a sparse vector": ("vector", [[None, Vectors.sparse(2, [0], [3])]], [[3, 0]], [[-1, -1], [3, 0]]),
    "text in a file of its own": ("c string", [[None], ["a"]], ["a"], ["", "a"]),
}


@pytest.mark.parametrize("case", NULLS)
def test_a_null_is_counted_in_an_error_or_dropped_or_filled(spark, store, case):
    schema, partitions, dropped, filled = NULLS[case]
    df = in_partitions(spark, schema, *partitions)
    with pytest.raises(ValueError, match=rf"Column 'c' has 1 null value in {len(filled)} rows.*on_null"):
        staged_url(df, store)
    assert staged_rows(df, store, on_null="drop") == {"c": dropped}
    assert staged_rows(df, store, on_null=-1) == {"c": filled}


def test_dropping_keeps_columns_and_the_split_aligned_and_says_how_many(spark, store, caplog):
    df = spark.range(10).selectExpr("id", "nullif(id, 2) a", "nullif(id, 7) b", "id > 5 v", "null unused")
    with stage_frame(df, store, request("id", "a", "b", validation="v", on_null="drop")) as data:
        assert rows(data.train) == dict.fromkeys(["id", "a", "b"], [0, 1, 3, 4, 5])  # noqa: RUF024
        assert rows(data.val)["b"] == [6, 8, 9]
    assert "left out 2 of 10 rows" in caplog.text


def test_zero_fills_every_type(spark, store):
    kinds = ["boolean", "decimal(5,2)", "date", "timestamp", "binary", "interval day"]
    df = spark.range(1).selectExpr(*(f"cast(null as {kind}) c{i}" for i, kind in enumerate(kinds)))
    assert list(staged_rows(df, store, on_null=0).values()) == [[False], [0], [0], [0], [b""], [0]]


@pytest.mark.parametrize(
    ("cell", "keywords", "message"),
    [
        ("cast(null as int)", {"on_null": 0.5}, "int32 cannot hold on_null=0.5"),
        ("cast(null as int)", {"on_null": "drop"}, r"all 2 rows have a null \('c' has 2\)"),
        ("cast(null as array<int>)", {"on_null": 0}, "no row that shows how long its arrays are"),
        ("array(1, 2, 3)", {"pad_to": {"c": 2}}, "a row of length 3, longer than its pad_to of 2"),
        ("array(sequence(0, id))", {}, "inner arrays of length 1 and of length 2"),
    ],
)
def test_a_policy_that_cannot_be_followed_is_explained(spark, store, cell, keywords, message):
    with pytest.raises(ValueError, match=message):
        staged_url(spark.range(2).selectExpr(f"{cell} c"), store, **keywords)


def test_nulls_can_be_kept_for_a_reader_that_handles_them(spark, store):
    df = spark.sql("values (1, array(1, null)), (null, null)").toDF("a", "b")
    url = staged_url(df, store, keep_nulls=True)
    assert pq.read_table(store.get_localized_path(url)).to_pydict() == {
        "a": [1, None],
        "b": [[1, None], None],
    }
    with pytest.raises(ValueError, match="null value"):
        staged_url(df, store)


@pytest.mark.parametrize(
    ("schema", "partitions"),
    [
        ("c array<int>", [[[1], [1, 2, 3]]]),
        ("c array<int>", [[[1]], [[1, 2, 3]]]),
        ("vector", [[Vectors.sparse(1, [0], [1])], [Vectors.dense(1, 2, 3)]]),
    ],
)
def test_ragged_rows_are_padded_if_asked_and_else_both_lengths_are_named(spark, store, schema, partitions):
    df = in_partitions(spark, schema, *partitions)
    assert staged_rows(df, store, pad_to={"c": 4}) == {"c": [[1, 0, 0, 0], [1, 2, 3, 0]]}
    with pytest.raises(ValueError, match=r"Column 'c' has \w+ of length 1 and of length 3.*pad_to"):
        staged_url(df, store)


def test_ragged_rows_staged_for_a_transformation_are_refused_to_a_fit_without_one(spark, store):
    df = in_partitions(spark, "c array<int>", [[1]], [[1, 2, 3]])
    with stage_frame(df, store, request("c", allow_ragged=True)) as data:
        assert [row.tolist() for row in data.train.head(2)["c"]] == [[1], [1, 2, 3]]
    with pytest.raises(ValueError, match="length 1 and of length 3"):
        staged_url(df, store)


def test_nan_and_infinity_are_reported_by_column_on_a_hit_too(spark, store):
    df = spark.range(3).selectExpr("double('nan') a", "array(1e300d, 0d) b", "1d fine")
    for _ in range(2):
        with pytest.warns(RuntimeWarning) as caught:
            staged_url(df, store, float_dtype="float32")
        message = str(caught[0].message)
        assert "'a' has 3 NaN values and 0 infinite" in message
        assert "'b' has 0 NaN values and 3 infinite" in message
        assert "fine" not in message


def test_names_are_text_and_match_in_any_letter_case(spark, store):
    names = ["a b", "a.b", "a+b", "été", "x`y", "a", "split", "c0", "Label"]
    df = spark.range(4).select(*(F.lit(i).alias(name) for i, name in enumerate(names)), F.expr("id = 0"))
    typed = [*names[:-1], "LABEL"]
    got = staged_rows(df, store, *typed, labels=("label", "`a.b`"), validation=df.columns[-1])
    assert got == {name: [i] * 3 for i, name in enumerate(typed)} | {"label": [8] * 3, "`a.b`": [1] * 3}


def test_letter_case_counts_where_spark_is_told_that_it_does(spark, store, settings):
    with settings({"spark.sql.caseSensitive": "true"}):
        df = spark.sql("select 1 x, 2 X, 3 y")
        assert staged_rows(df, store, "X", "x") == {"X": [2], "x": [1]}
        with pytest.raises(ValueError, match="names the column 'Y'"):
            staged_url(df, store, "Y")


def test_100000_rows_of_one_constant_are_all_read(spark, store):
    assert staged_rows(spark.range(100_000).select(F.lit(7).alias("c")), store) == {"c": [7] * 100_000}


_PAIRS = st.none() | st.lists(st.none() | st.integers(1, 9), min_size=2, max_size=2)


@given(st.lists(st.none() | st.lists(_PAIRS, max_size=3), max_size=6), st.integers(0, 2))
def test_filling_and_padding_nested_arrays_equals_doing_it_row_by_row(cells, skipped):
    cells = [[[1, 2]]] * (skipped + 1) + cells
    array = pa.array(cells, pa.list_(pa.list_(pa.int64()))).slice(skipped)
    spec, stats = ColumnSpec("c", pa.int64(), 2, pad_to=3, fill=-1), ColumnStats()
    completed, _ = conform.complete(conform.measure_and_cast(array, spec, stats), spec, stats)

    def expected(row):
        pairs = [[None] * 2 if pair is None else pair for pair in ([None] * 3 if row is None else row)]
        return [[value or -1 for value in pair] for pair in pairs] + [[0, 0]] * (3 - len(pairs))

    assert completed.to_pylist() == list(map(expected, cells[skipped:]))
    flagged = rows_with_nulls(array).tolist()
    assert flagged == ["None" in repr(row) for row in cells[skipped:]]
