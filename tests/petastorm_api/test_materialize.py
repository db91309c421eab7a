import io
import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from pyspark.sql import types as T

from data_loaders.petastorm import make_reader
from data_loaders.petastorm.codecs import (
    CompressedImageCodec,
    CompressedNdarrayCodec,
    NdarrayCodec,
    ScalarCodec,
)
from data_loaders.petastorm.errors import DecodeFieldError, PetastormMetadataError
from data_loaders.petastorm.etl.dataset_metadata import (
    ROW_GROUPS_PER_FILE_KEY,
    UNISCHEMA_KEY,
    get_schema_from_dataset_url,
    materialize_dataset,
)
from data_loaders.petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row

SCHEMA = Unischema(
    "Scans",
    [
        UnischemaField("id", np.int32, (), ScalarCodec(T.IntegerType())),
        UnischemaField("site", np.str_, (), ScalarCodec(T.StringType())),
        UnischemaField("cost", Decimal, (), ScalarCodec(T.DecimalType(6, 2))),
        UnischemaField("taken", np.datetime64, (), ScalarCodec(T.DateType())),
        UnischemaField("image", np.uint16, (8, 6, 3), CompressedImageCodec("png")),
        UnischemaField("trace", np.float32, (None,), NdarrayCodec()),
        UnischemaField("mask", np.bool_, (2, 2), CompressedNdarrayCodec(), True),
        UnischemaField("weight", np.float64, ()),
    ],
)
IDS = Unischema("Ids", [UnischemaField("id", np.int64, ())])


def scan(n):
    rng = np.random.default_rng(n)
    return {
        "id": np.int32(n),
        "site": f"0{n % 2}",
        "cost": Decimal(n) / 4,
        "taken": np.datetime64("2020-01-01") + n,
        "image": rng.integers(0, 2**16, (8, 6, 3), np.uint16),
        "trace": rng.random(n, np.float32),
        "mask": rng.random((2, 2)) > 0.5 if n % 3 else None,
        "weight": n / 7,
    }


def footer_keys(folder):
    return pq.read_metadata(folder / "_common_metadata").metadata


def test_rows_written_by_spark_are_read_back_as_they_were(spark, tmp_path):
    with materialize_dataset(spark, tmp_path.as_uri(), SCHEMA):
        rows = [dict_to_spark_row(SCHEMA, scan(n)) for n in range(12)]
        frame = spark.createDataFrame(rows, SCHEMA.as_spark_schema())
        frame.write.mode("overwrite").partitionBy("site").parquet(tmp_path.as_uri())

    assert repr(get_schema_from_dataset_url(tmp_path.as_uri())) == repr(SCHEMA)
    with make_reader(tmp_path.as_uri()) as reader:
        found = sorted(reader, key=lambda row: row.id)
    np.testing.assert_equal([row._asdict() for row in found], [scan(n) for n in range(12)])
    assert json.loads(footer_keys(tmp_path)[ROW_GROUPS_PER_FILE_KEY]) == {
        str(path.relative_to(tmp_path)): 1 for path in tmp_path.glob("*/*.parquet")
    }


def test_row_groups_have_the_size_asked_for_and_spark_can_read_the_summary(spark, tmp_path):
    with materialize_dataset(spark, tmp_path, IDS, row_group_size_mb=1, use_summary_metadata=True):
        frame = spark.range(40, numPartitions=1).selectExpr("id", "repeat(uuid(), 3000) as filler")
        frame.write.mode("overwrite").option("compression", "none").parquet(tmp_path.as_uri())
    assert 4 <= pq.read_metadata(tmp_path / "_metadata").num_row_groups <= 8
    assert ROW_GROUPS_PER_FILE_KEY not in footer_keys(tmp_path)
    assert spark.conf.get("parquet.block.size", None) is None
    assert spark.read.parquet(tmp_path.as_uri()).columns == ["id", "filler"]


def test_a_failed_block_stores_no_schema_and_restores_the_settings(spark, written):
    folder = written(id=[1])
    spark.conf.set("parquet.block.size", "123456789")
    try:
        with pytest.raises(KeyError), materialize_dataset(spark, folder, IDS, row_group_size_mb=1):
            raise KeyError
        assert spark.conf.get("parquet.block.size") == "123456789"
    finally:
        spark.conf.unset("parquet.block.size")
    with pytest.raises(PetastormMetadataError, match="no Petastorm schema"):
        get_schema_from_dataset_url(folder)


def test_a_factory_gives_the_file_system(spark, written):
    folder = written(id=[1])
    inside = pyarrow.fs.SubTreeFileSystem(str(folder.parent), pyarrow.fs.LocalFileSystem())
    with materialize_dataset(spark, f"own://{folder.name}", IDS, filesystem_factory=lambda: inside):
        pass
    assert list(get_schema_from_dataset_url(folder).fields) == ["id"]


def test_files_that_lack_a_field_are_refused(spark, written):
    with pytest.raises(PetastormMetadataError, match=r"\['id'\].*\['other'\]"):  # noqa: SIM117
        with materialize_dataset(spark, written(other=[1]), IDS):
            pass


@pytest.mark.parametrize(
    ("change", "reason"), [({"id": None}, "'id' has no value"), ({"extra": 1}, r"\['extra'\]")]
)
def test_a_row_that_does_not_fit_the_schema_is_named(change, reason):
    with pytest.raises(ValueError, match=reason):
        dict_to_spark_row(SCHEMA, scan(1) | change)


def test_a_reader_refuses_a_stored_schema_that_would_run_code(written):
    folder = written(id=[1])
    payload = b"cos\nmkdir\n(V" + str(folder / "ran").encode() + b"\ntR."
    pq.write_metadata(pa.schema([("id", pa.int64())], {UNISCHEMA_KEY: payload}), folder / "_common_metadata")
    with pytest.raises(PetastormMetadataError, match=r"os\.mkdir"):
        make_reader(folder)
    assert not (folder / "ran").exists()


def test_a_damaged_cell_names_its_column(spark, written):
    whole = io.BytesIO()
    np.save(whole, np.zeros(4, np.float32))
    folder = written(trace=[whole.getvalue()[:-1]])
    with materialize_dataset(spark, folder, SCHEMA.create_schema_view(["trace"])):
        pass
    with make_reader(folder) as reader, pytest.raises(DecodeFieldError, match="'trace'"):
        next(reader)
