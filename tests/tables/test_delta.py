"""A Delta table gives the rows that `deltalake` itself scans."""

import datetime as dt
import json
import pickle
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import fsspec.config
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

from data_loaders import ColumnOptions, open_dataset
from tests.reading.parquet import VECTOR, dense, read_all, sparse
from tests.s3_server import s3  # noqa: F401
from tests.tables.writing import (
    alter_delta,
    busy_delta,
    delete_with_vector,
    delta_actions,
    delta_commit,
    delta_features,
    each_filter,
    one_pass,
    rows,
    scanned,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("delta") / "events é"
    busy_delta(folder)
    return folder


@pytest.fixture
def with_vectors(tmp_path):
    """Two partitions in row groups of 4, each with a deletion vector. Returns one vector's path."""
    small = WriterProperties(max_row_group_size=4)
    data = rows(0, 45).filter(pc.field("part") != "c")
    write_deltalake(tmp_path, data, partition_by=["part"], writer_properties=small)
    delta_features(tmp_path, "deletionVectors")
    first, second = delta_actions(tmp_path, "add")
    delete_with_vector(tmp_path, first, [0, 4, 5, 6, 7, 9])
    return delete_with_vector(tmp_path, second, [3, 14])


@pytest.mark.parametrize("shards", [1, 3, 8])
def test_a_pass_equals_the_librarys_scan_after_appends_deletes_and_a_new_column(folder, shards):
    expected = scanned(DeltaTable(folder))
    assert len(expected) == 60
    assert one_pass(folder, shards) == one_pass(DeltaTable(folder), shards) == expected


def test_a_table_object_is_read_at_its_own_version(folder):
    assert one_pass(DeltaTable(folder, version=0)) == rows(0, 30).to_pylist()


@each_filter
def test_filters_choose_by_partitions_and_by_columns_that_old_files_lack(folder, filters):
    assert one_pass(folder, 3, filters=filters) == scanned(DeltaTable(folder), filters) != []


def test_a_file_that_the_log_rules_out_is_never_opened(tmp_path):
    write_deltalake(tmp_path, rows(0, 30), partition_by=["part"])
    write_deltalake(tmp_path, rows(30, 60), mode="append")
    filters = [("id", ">=", 40), ("part", "=", "c")]
    expected = scanned(DeltaTable(tmp_path), filters)
    (needed,) = DeltaTable(tmp_path).file_uris(file_pruning_predicate=filters)
    for path in set(tmp_path.rglob("*.parquet")) - {Path(needed)}:
        path.unlink()
    assert one_pass(tmp_path, filters=filters) == expected


def test_a_timestamp_just_above_the_logs_rounded_limit_is_found(tmp_path):
    times = [dt.datetime(2024, 1, 1, 0, 0, 0, micros, dt.timezone.utc) for micros in (100, 900, 5000)]
    write_deltalake(tmp_path, pa.table({"id": [0, 1], "at": times[:2]}))
    write_deltalake(tmp_path, pa.table({"id": [2], "at": times[2:]}), mode="append")
    dataset = open_dataset(tmp_path, filters=[("at", ">", times[0])])
    assert sorted(read_all(dataset)["id"]) == [1, 2]


def test_partition_values_have_the_tables_types_and_nulls(tmp_path):
    values = {
        "code": ["007", "8"],
        "day": [dt.date(1970, 1, 3)] * 2,
        "n": [None, 4],
        "d": [Decimal("1.5")] * 2,
    }
    write_deltalake(tmp_path, pa.table({"id": [0, 1], **values}), partition_by=list(values))
    assert one_pass(tmp_path) == [
        {"id": 0, "code": "007", "day": 2, "n": -1, "d": 1.5},
        {"id": 1, "code": "8", "day": 2, "n": 4, "d": 1.5},
    ]


def test_an_added_columns_nulls_follow_on_null(folder):
    with pytest.raises(ValueError, match="'extra' has 40 null values in 60 rows"):
        open_dataset(folder)
    assert open_dataset(folder, options=ColumnOptions(on_null="drop")).num_rows == 20
    assert open_dataset(folder, filters=[("id", ">=", 50)]).num_rows == 20


@pytest.mark.parametrize("shards", [1, 3, 8])
def test_the_rows_in_deletion_vectors_are_left_out(tmp_path, with_vectors, shards):
    table, filters = DeltaTable(tmp_path), [("y", ">", 1)]
    assert len(scanned(table)) == 22
    assert one_pass(tmp_path, shards) == scanned(table)
    assert one_pass(tmp_path, shards, filters=filters) == scanned(table, filters)


def test_a_worker_needs_no_table_library(tmp_path, with_vectors):
    script = """
import pickle, sys
from data_loaders import BatchReader
reader = BatchReader(pickle.load(sys.stdin.buffer), batch_size=4, num_epochs=1)
print(sum(len(batch.id) for batch in reader), {"deltalake", "pandas", "pyarrow.dataset"} & set(sys.modules))
"""
    dataset = pickle.dumps(open_dataset(tmp_path, filters=[("y", ">", 1)]))
    count = len(scanned(DeltaTable(tmp_path), [("y", ">", 1)]))
    assert (
        subprocess.check_output([sys.executable, "-c", script], input=dataset).decode() == f"{count} set()\n"
    )


@pytest.mark.parametrize("mode", ["name", "id"])
def test_mapped_columns_may_swap_names_and_be_dropped_and_added_again(tmp_path, mode):
    data = rows(0, 12, a=np.arange(100, 112), b=np.arange(200, 212))
    write_deltalake(tmp_path, data, partition_by=["part"], configuration={"delta.columnMapping.mode": mode})
    write_deltalake(tmp_path, rows(12, 15, a=[300] * 3, b=[100] * 3), mode="append")

    def change(fields):
        fields["a"]["name"], fields["b"]["name"] = "b", "a"
        fields["y"]["metadata"] = {
            "delta.columnMapping.physicalName": "col-new",
            "delta.columnMapping.id": 99,
        }

    alter_delta(tmp_path, change)
    found, filters = one_pass(tmp_path, 3), [("a", ">", 205)]
    assert found == scanned(DeltaTable(tmp_path))
    assert (found[1]["a"], found[1]["b"], found[1]["y"]) == (201, 101, -1)
    assert one_pass(tmp_path, filters=filters) == found[6:12]


def test_statistics_follow_columns_that_were_renamed_after_mapping_was_turned_on(tmp_path):
    # Such a table's files keep the first names, which other columns may then take.
    for n in (1, 2):
        write_deltalake(tmp_path, pa.table({"id": [n], "a": [n], "b": [100 * n]}), mode="append")
    metadata = delta_actions(tmp_path, "metaData")[-1]
    mode = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "3"}
    delta_features(tmp_path, "columnMapping")

    schema = json.loads(metadata["schemaString"])
    for number, (field, name) in enumerate(zip(schema["fields"], ["id", "b", "a"], strict=True), 1):
        mapping = {"delta.columnMapping.physicalName": field["name"], "delta.columnMapping.id": number}
        field.update(name=name, metadata=mapping)
    changes = {"schemaString": json.dumps(schema), "configuration": mode}
    delta_commit(tmp_path, {"metaData": metadata | changes})
    expected = scanned(DeltaTable(tmp_path), [("a", ">", 150)])
    (tmp_path / delta_actions(tmp_path, "add")[0]["path"]).unlink()
    assert one_pass(tmp_path, filters=[("a", ">", 150)]) == expected == [{"id": 2, "b": 2, "a": 200}]


def test_a_name_with_a_dot_is_not_taken_for_a_structs_field(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": [0], "a": [{"b": 1}], "a.b": [50]}))
    assert one_pass(tmp_path, columns=["id"], filters=[("a.b", "=", 50)]) == [{"id": 0}]


def test_a_table_with_a_spark_ml_vector_is_refused(tmp_path):
    write_deltalake(tmp_path, pa.table({"v": pa.array([dense(1, 2)], VECTOR)}))
    udt = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}
    alter_delta(tmp_path, lambda fields: fields["v"].update(type=udt | {"sqlType": fields["v"]["type"]}))
    with pytest.raises(ValueError, match=r"'udt'.*fit\(df\)"):
        open_dataset(tmp_path)


def test_a_clones_files_are_found_by_their_urls_and_columns_in_any_case(tmp_path):
    write_deltalake(tmp_path / "a b", pa.table({"ID": [1, 2]}))
    write_deltalake(tmp_path / "clone", pa.table({"id": [0]}))
    (add,) = delta_actions(tmp_path / "a b", "add")
    delta_commit(tmp_path / "clone", {"add": add | {"path": (tmp_path / "a b" / add["path"]).as_uri()}})
    assert one_pass(tmp_path / "clone") == [{"id": 0}, {"id": 1}, {"id": 2}]


def test_a_vectors_mapped_fields_are_found(tmp_path):
    data = pa.table({"v": pa.array([dense(1, 2, 3), sparse(3, {1: 5})], VECTOR)})
    write_deltalake(tmp_path, data, configuration={"delta.columnMapping.mode": "name"})
    assert read_all(open_dataset(tmp_path))["v"].tolist() == [[1, 2, 3], [0, 5, 0]]


def test_a_changed_type_is_widened_or_else_refused_for_that_column(tmp_path):
    write_deltalake(tmp_path, pa.table({"id": pa.array([1, 2], pa.int32()), "n": [3, 4]}))
    delta_features(tmp_path, "typeWidening")
    alter_delta(tmp_path, lambda fields: (fields["id"].update(type="long"), fields["n"].update(type="date")))
    ids = read_all(open_dataset(tmp_path, columns=["id"]))["id"]
    assert (ids.tolist(), ids.dtype) == ([1, 2], np.int64)
    with pytest.raises(ValueError, match=r"a change to the type or nested fields of column 'n'.*fit\(df\)"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("feature", ["catalogManaged", "variantShredding-preview", "madeNextYear"])
def test_a_feature_that_is_not_known_to_be_safe_is_refused_by_name(tmp_path, feature):
    write_deltalake(tmp_path, rows(0, 3))
    delta_features(tmp_path, feature)
    with pytest.raises(ValueError, match=rf"(?i){feature[:7]}.*fit\(df\)"):
        open_dataset(tmp_path)


def test_vacuumed_files_are_an_error_that_says_so(tmp_path):
    write_deltalake(tmp_path, rows(0, 9))
    opened = open_dataset(tmp_path)
    write_deltalake(tmp_path, rows(9, 12), mode="overwrite")
    assert read_all(opened)["id"].tolist() == list(range(9))
    assert DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    for late in (lambda: read_all(opened), lambda: open_dataset(DeltaTable(tmp_path, version=0))):
        with pytest.raises(FileNotFoundError, match=r"\.parquet.* version 0 of the Delta table.*vacuumed"):
            late()


def test_a_lost_deletion_vector_does_not_bring_its_rows_back(tmp_path, with_vectors):
    with_vectors.unlink()
    with pytest.raises(FileNotFoundError, match="vacuumed"):
        open_dataset(tmp_path)


def test_a_folder_inside_a_table_or_among_other_paths_is_refused(folder):
    for paths in (folder / "part=c", folder.parent, [folder, folder]):
        with pytest.raises(ValueError, match=r"Delta table.*its own folder alone"):
            open_dataset(paths)


def test_the_missing_library_is_named_with_its_extra(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"horovod-spark-ext\[delta\]"):
        open_dataset(folder)


@pytest.mark.release
def test_a_table_on_s3_is_opened_with_fsspecs_options(s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    url, given = s3.folder(), s3.storage_options
    own = {
        "aws_access_key_id": given["key"],
        "aws_secret_access_key": given["secret"],
        "aws_endpoint_url": given["endpoint_url"],
        "aws_region": "us-east-1",
        "allow_http": "true",
    }
    table, filters = busy_delta(url, storage_options=own), [("y", "<", 3)]
    given = given | {"client_kwargs": {"region_name": "us-east-1"}}
    assert one_pass(url, 3, storage_options=given) == scanned(table)
    assert one_pass(table, storage_options=given, filters=filters) == scanned(table, filters)
    with pytest.raises(ValueError, match=r"\['requester_pays'\].*deltalake\.DeltaTable\("):
        open_dataset(url, storage_options=given | {"requester_pays": True})
    # If fsspec's own configuration were lost, deltalake would fall back on these.
    monkeypatch.setenv("AWS_ENDPOINT_URL", given["endpoint_url"] + "/elsewhere")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": given.pop("endpoint_url")})
    assert one_pass(url, storage_options=given) == scanned(table)
