"""Tasks that read a frame's Parquet files themselves stage, byte for byte, what Spark's own reader would."""

import dataclasses
import datetime
import decimal
import itertools
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import functions as F
from pyspark.sql import types

from horovod_spark_ext.common.util import delete_cached_datasets, list_cached_datasets
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.staging.sources import batches, scans
from horovod_spark_ext.staging.stage import stage_frame
from tests.staging.frames import request, staged_rows, write_parquet

pytestmark = pytest.mark.spark_version

START = datetime.datetime(1900, 1, 3, tzinfo=datetime.timezone.utc)


def moment(draw):
    return START + datetime.timedelta(milliseconds=draw.randrange(5 * 10**12))


def vector(draw):
    values = [draw.gauss(0, 1) for _ in range(3)]
    return Vectors.sparse(3, [1], values[:1]) if draw.random() < 0.05 else Vectors.dense(values)


VALUES = {
    "boolean": lambda draw: draw.random() < 0.5,
    "byte": lambda draw: draw.randrange(-128, 128),
    "short": lambda draw: draw.randrange(-999, 999),
    "int": lambda draw: draw.randrange(-(2**31), 2**31),
    "long": lambda draw: draw.randrange(-(2**63), 2**63),
    "float": lambda draw: draw.choice([draw.random(), -0.0, float("nan"), float("inf")]),
    "double": lambda draw: draw.gauss(0, 1),
    "decimal(7, 2)": lambda draw: decimal.Decimal(draw.randrange(-9999, 9999)) / 100,
    "decimal(30, 3)": lambda draw: decimal.Decimal(draw.randrange(10**20)) / 1000,
    "string": lambda draw: "".join(draw.choices("aé \0'日", k=draw.randrange(9))),
    "binary": lambda draw: draw.randbytes(draw.randrange(5)),
    "date": lambda draw: moment(draw).date(),
    "timestamp": moment,
    "timestamp_ntz": lambda draw: moment(draw).replace(tzinfo=None),
    "array<double>": lambda draw: [draw.gauss(0, 1) for _ in range(draw.randrange(4))],
    "array<array<int>>": lambda draw: [
        [draw.choice([1, 2, 3, 4, 5, None])] for _ in range(draw.randrange(3))
    ],
    "array<string>": lambda draw: ["x" * draw.randrange(4) for _ in range(draw.randrange(3))],
    "struct<a: int, b: array<date>>": lambda draw: (draw.randrange(9), [moment(draw).date()]),
    "vector": vector,
}


@pytest.fixture
def both_ways(store, monkeypatch):
    """Stage a frame as usual and then through Spark, require one result, and tell who read the files."""

    def stage(df, asked):
        try:
            with stage_frame(df, store, asked):
                [dataset] = list_cached_datasets(store)
                manifest = catalog.read_manifest(store, dataset.name)
                folder = Path(store.get_localized_path(dataset.path))
                assert len(list(folder.glob("*/*.parquet"))) == len(manifest.files)
                files = [
                    (
                        dataclasses.replace(each, name=each.name[:14]),
                        (folder / each.split / each.name).read_bytes(),
                    )
                    for each in manifest.files
                ]
                return files, manifest.columns, manifest.dropped_rows
        except ValueError as error:
            return str(error)
        finally:
            delete_cached_datasets(store)

    def compare(df, *columns, **keywords):
        asked, run, results = request(*(columns or df.columns), **keywords), scans.run_on_files, []
        with monkeypatch.context() as patch:
            patch.setattr(scans, "run_on_files", lambda *args: results.append(run(*args)) or results[0])
            usual = stage(df, asked)
            patch.setattr(scans, "run_on_files", lambda *args: None)
            assert usual == stage(df, asked)
        assert not isinstance(usual, str), usual
        return "Spark" if results == [None] else "pyarrow"

    return compare


@pytest.mark.filterwarnings("ignore:.*NaN value")
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.release) for n in range(1, 10))])
def test_random_scans_are_staged_alike_by_both_readers(spark, both_ways, settings, tmp_path, seed):
    draw = random.Random(seed)
    kinds = draw.sample(list(VALUES), draw.randrange(1, 8)) if seed > 1 else list(VALUES)
    schema = types.StructType()
    for number, kind in enumerate(kinds):
        data_type = (
            VectorUDT() if kind == "vector" else spark.createDataFrame([], f"c {kind}").schema[0].dataType
        )
        schema.add(f"Col {number}" + ".é" * (number % 2), data_type)
    columns = schema.fieldNames()
    schema.add("flag", "boolean").add("day", "date").add("place", "string").add("n", "integer")
    nulls = draw.choice([0, 0.01])
    rows = [
        [None if draw.random() < nulls else VALUES[kind](draw) for kind in kinds]
        + [draw.random() < 0.3, datetime.date(1500 + row % 2, 1, 1), ["a/b %20+", None][row % 2], row % 2]
        for row in range(900)
    ]
    folder, partitioned = str(tmp_path / "some data%20+"), ["day", "place", "n"][: draw.randrange(4)]
    chosen = {
        "spark.sql.session.timeZone": draw.choice(["UTC", "Asia/Kolkata"]),
        "spark.sql.parquet.outputTimestampType": draw.choice(
            ["INT96", "TIMESTAMP_MICROS", "TIMESTAMP_MILLIS"]
        ),
        "spark.sql.parquet.datetimeRebaseModeInWrite": draw.choice(["LEGACY", "CORRECTED"]),
        "spark.sql.parquet.int96RebaseModeInWrite": draw.choice(["LEGACY", "CORRECTED"]),
        "spark.sql.files.maxPartitionBytes": str(len(kinds) * draw.choice([400, 2000, 10**7])),
        "spark.sql.execution.arrow.maxRecordsPerBatch": str(draw.choice([97, 10_000])),
    }
    with settings(chosen):
        writer = spark.createDataFrame(rows, schema).write.option("parquet.block.size", 1000)
        writer.parquet(folder, partitionBy=partitioned, compression=draw.choice(["snappy", "zstd", "none"]))
        df = spark.read.parquet(folder).withColumn("unused", F.col("n") + 1).withColumnRenamed("n", "number")
        reader = both_ways(
            df,
            *draw.sample(columns, len(columns)),
            *[name for name in partitioned if name != "n"],
            labels=("NUMBER",),
            validation=draw.choice([0.2, 0.2, "flag", None]) if seed else 0.2,
            seed=seed,
            on_null="drop",
            allow_ragged=True,
            partitions_per_process=draw.choice([1, 3]) if seed else 2,
        )
    assert reader == "pyarrow"


@pytest.mark.release
@pytest.mark.parametrize("workers", [1, 3, 8])
def test_wide_vectors_get_the_same_row_groups_from_both_readers(spark, both_ways, tmp_path, workers):
    values = F.expr("transform(sequence(1, 500), i -> hash(i, id) / 2e9)")
    rows = spark.range(0, 8000, 1, 3).select("id", array_to_vector(values).alias("v"))
    rows.write.parquet(folder := str(tmp_path / "wide"))
    options = {"num_processes": workers, "partitions_per_process": 1}
    assert both_ways(spark.read.parquet(folder), validation=0.1, **options) == "pyarrow"


def test_a_scan_gives_the_values_that_are_in_the_files(spark, store, tmp_path):
    folder = write_parquet(tmp_path / "rows" / "p=7" / "a.parquet", x=[[1.5], [2.5]], y=[3, 4])
    rows = staged_rows(spark.read.parquet(os.path.dirname(folder)).selectExpr("y as x", "x as y", "p"), store)
    assert rows == {"x": [3, 4], "y": [[1.5], [2.5]], "p": [7, 7]}


@pytest.mark.release
def test_other_writers_types_and_sparks_choice_of_files(spark, both_ways, tmp_path):
    columns = {
        "text": pa.array(["a", "b"], pa.large_string()),
        "fixed": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "large": pa.array([[1], [2]], pa.large_list(pa.int64())),
        "time": pa.array([1, -1], pa.timestamp("ms", "Asia/Tokyo")),
    }
    for name in ("a.parquet", "b.parquet", "c.other", "_hidden.parquet"):
        folder = write_parquet(tmp_path / "rows" / name, **columns)
    pq.write_table(pa.table(columns).slice(0, 0), f"{folder}/empty.parquet")
    frames = [
        spark.read.parquet(folder),
        spark.read.parquet(f"{folder}/a*", f"{folder}/a.parquet"),
        spark.read.option("pathGlobFilter", "*.parquet").parquet(folder),
        spark.read.schema("time timestamp, text string").parquet(folder),
    ]
    write_parquet(tmp_path / "rows" / "later.parquet", **columns)
    assert [both_ways(df) for df in frames] == ["pyarrow"] * len(frames)
    spark.sql("create table scanned using parquet partitioned by (p) as select id, id % 2 p from range(9)")
    try:
        assert both_ways(spark.table("scanned"), validation=0.3) == "pyarrow"
    finally:
        spark.sql("drop table scanned")


@pytest.mark.release
def test_partitions_that_share_a_folder_keep_their_own_values(spark, both_ways, tmp_path):
    folder = write_parquet(tmp_path / "rows" / "a.parquet", x=[1])
    spark.sql("create table twice (x long, p int) using parquet partitioned by (p)")
    try:
        for value in (1, 2):
            spark.sql(f"alter table twice add partition (p = {value}) location '{folder}'")
        assert both_ways(spark.table("twice")) == "pyarrow"
    finally:
        spark.sql("drop table twice")


def old_times(spark, folder, settings, value, kind="INT96"):
    modes = {f"spark.sql.parquet.{name}RebaseModeInWrite": "LEGACY" for name in ("datetime", "int96")}
    with settings(modes | {"spark.sql.parquet.outputTimestampType": kind}):
        recent = value.replace("1000", "2000")
        spark.range(0, 2, 1, 2).selectExpr(f"if(id = 0, {recent}, {value}) t").write.parquet(f"{folder}/old")
    return spark.read.parquet(f"{folder}/old")


def with_file(spark, folder, **columns):
    write_parquet(Path(folder, "z.parquet"), **columns)
    return spark.read


def with_field_ids(spark, folder, _):
    fields = [pa.field(name, pa.int64(), metadata={"PARQUET:field_id": n}) for name, n in ("x1", "y2")]
    pq.write_table(pa.table([[1], [2]], schema=pa.schema(fields)), f"{folder}/a.parquet")
    schema = types.StructType().add("x", "long", metadata={"parquet.field.id": 2})
    return spark.read.schema(schema).parquet(folder), {"spark.sql.parquet.fieldId.read.enabled": "true"}


def with_corrupt_file(spark, folder, _):
    Path(folder, "z.parquet").write_bytes(b"not Parquet")
    return spark.read.schema("x long").option("ignoreCorruptFiles", True).parquet(folder)


def with_missing_file(spark, folder, _):
    df = with_file(spark, folder, x=[5]).option("ignoreMissingFiles", True).parquet(folder).select("x")
    os.remove(f"{folder}/z.parquet")
    return df


def cached_before_a_rewrite(spark, folder, _):
    df = spark.read.parquet(folder).cache()
    df.count()
    write_parquet(Path(folder, "a.parquet"), x=[5, 6], y=[7, 8])
    return df


def in_old_layout(spark, folder, settings):
    with settings({"spark.sql.parquet.writeLegacyFormat": "true"}):
        spark.sql("select array(1, 2) x").write.parquet(f"{folder}/old")
    return spark.read.parquet(f"{folder}/old")


DOUBTFUL = {
    "old date": lambda *given: old_times(*given, "array(date'1000-01-01')"),
    "old INT96": lambda *given: old_times(*given, "timestamp'1000-01-01'"),
    "old microseconds": lambda *given: old_times(*given, "timestamp'1000-01-01'", "TIMESTAMP_MICROS"),
    "filter": lambda spark, folder, _: spark.read.parquet(folder).where("x > 1"),
    "limit": lambda spark, folder, _: spark.read.parquet(folder).limit(1),
    "computed": lambda spark, folder, _: spark.read.parquet(folder).selectExpr("-x as x"),
    "metadata": lambda spark, folder, _: spark.read.parquet(folder).select("x", "_metadata.row_index"),
    "merged": lambda spark, folder, _: with_file(spark, folder, x=[5]).parquet(folder, mergeSchema=True),
    "other case": lambda spark, folder, _: with_file(spark, folder, X=[5]).schema("x long").parquet(folder),
    "unsigned": lambda spark, folder, _: (
        with_file(spark, folder, x=pa.array([2**32 - 1], pa.uint32())).schema("x long").parquet(folder)
    ),
    "CSV": lambda spark, folder, _: (
        spark.range(2).write.csv(f"{folder}/csv") or spark.read.schema("x long").csv(f"{folder}/csv")
    ),
    "field ids": with_field_ids,
    "corrupt file": with_corrupt_file,
    "missing file": with_missing_file,
    "cached": cached_before_a_rewrite,
    "old lists": in_old_layout,
}


@pytest.mark.release_except("old date")
@pytest.mark.parametrize("case", DOUBTFUL)
def test_in_any_doubt_spark_reads_the_files(spark, both_ways, settings, tmp_path, case):
    made = DOUBTFUL[case](spark, write_parquet(tmp_path / "rows" / "a.parquet", x=[1, 2], y=[3, 4]), settings)
    df, chosen = made if isinstance(made, tuple) else (made, {})
    with settings(chosen):
        assert both_ways(df, on_null=0 if case == "merged" else "error") == "Spark"
    df.unpersist()


@pytest.mark.release
@pytest.mark.parametrize("damage", ["flipped bit", "longer file"])
def test_a_file_that_spark_refuses_is_still_refused(spark, store, tmp_path, damage):
    spark.range(0, 1000, 1, 1).write.parquet(str(tmp_path / "rows"), compression="none")
    df, [file] = spark.read.parquet(str(tmp_path / "rows")), tmp_path.glob("rows/*.parquet")
    if damage == "flipped bit":
        content = bytearray(file.read_bytes())
        content[4000] ^= 1
        file.write_bytes(content)
    else:
        write_parquet(file, id=range(5000))
    with pytest.raises(Exception, match=r"Checksum|FAILED_READ_FILE|not a Parquet file"):
        staged_rows(df, store)


@pytest.mark.parametrize("seed", range(5))
def test_batches_depend_on_the_rows_and_not_on_how_they_arrive(monkeypatch, seed):
    monkeypatch.setattr(batches, "BATCH_BYTES", 500)
    draw = np.random.default_rng(seed)
    lists = [None if size == 9 else ["x" * size] * size for size in draw.integers(10, size=300)]
    pairs = pa.array(
        [[("k", 1)] * size for size in draw.integers(3, size=300)], pa.map_(pa.string(), pa.int8())
    )
    whole = pa.RecordBatch.from_pydict({"lists": lists, "id": range(300), "pairs": pairs})
    cuts = [0, *sorted(draw.integers(300, size=20)), 300]
    pieces = [whole.slice(start, stop - start) for start, stop in itertools.pairwise(cuts)]
    even = list(batches.even_batches(pieces))
    assert even == list(batches.even_batches([whole]))
    assert pa.Table.from_batches(even) == pa.Table.from_batches([whole])
    assert 350 < np.mean([batch.nbytes for batch in even]) < 650
