"""Finds out whether the columns to stage come straight from Parquet files, and how Spark would divide those.

Everything is taken from Spark's own physical plan: the files, their splits, the partitions, the partitions'
values and the tasks. So globs, hidden files, catalogs and Spark's cache need no rule here, and a row gets the
same id, and with it the same side of a validation split, whoever reads it.
"""

from __future__ import annotations

import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyspark.sql import DataFrame

from horovod_spark_ext import internals
from horovod_spark_ext.staging.cache.query_plans import array_texts, class_name, leaves_of, reads_files
from horovod_spark_ext.staging.fields import by_position, with_fields
from horovod_spark_ext.staging.plan import StagingPlan, arrow_type
from horovod_spark_ext.staging.sources.parquet_files import (
    DoubtError,
    ScanColumns,
    Share,
    Split,
    open_split,
    read_share,
)

logger = logging.getLogger(__name__)

Task = Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]
Results = list[dict[str, Any]]

_PROJECT = "org.apache.spark.sql.execution.ProjectExec"
_SCAN = "org.apache.spark.sql.execution.FileSourceScanExec"
_PARQUET = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_INDEXES = ("InMemoryFileIndex", "CatalogFileIndex", "MetadataLogFileIndex")
# These options choose files or a schema, or change only times that a task leaves to Spark.
_KNOWN_OPTION = re.compile(
    r"paths?|basepath|pathglobfilter|recursivefilelookup|modified(before|after)|timezone|mergeschema|"
    r"(datetime|int96)rebasemode|ignoremissingfiles|compression|serialization\.format"
)
_SETTINGS_THAT_MUST_BE_OFF = (
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.parquet.fieldId.read.enabled",
    "spark.sql.parquet.int96TimestampConversion",
)
_HADOOP_SETTINGS_THAT_MUST_BE_UNSET = r"^(fs\.file\.impl|parquet\.(private\.|read\.filter|crypto\.).*)$"
_RENAMED = re.compile(r" AS c\d+#\d+L?$")
_SPLIT = re.compile(r"path: file:(?://)?(/(?!/)\S*), range: (\d+)-(\d+), partition values: (.*)", re.DOTALL)


@dataclass(frozen=True)
class Scan:
    """What each of staging's tasks reads, in place of the rows that Spark would send it."""

    columns: ScanColumns
    shares: list[Share]


@dataclass(frozen=True)
class _GaveUp:
    doubt: str


def run_on_files(
    df: DataFrame, plan: StagingPlan, most_tasks: int, task: Task, run_numbered: Callable[..., Results]
) -> Results | None:
    """Run `task` on each partition of the rows to stage, which Spark's tasks read with pyarrow.

    Returns:
        What `run_numbered` makes of the tasks' results, or None if the rows must come from Spark. Some tasks
        may have run to their end by then.
    """
    if (scan := find_scan(df, plan, most_tasks)) is None:
        return None
    results = run_numbered(partial(_run_share, scan, task), len(scan.shares), most_tasks)
    if doubts := [result["doubt"] for result in results if "doubt" in result]:
        logger.debug("Spark reads the rows after all, because %s.", doubts[0])
        return None
    return results


def _run_share(scan: Scan, task: Task, number: int) -> Iterator[Any]:
    try:
        yield from task(read_share(scan.columns, scan.shares[number]))
    except DoubtError as doubt:
        yield _GaveUp(str(doubt))


def find_scan(df: DataFrame, plan: StagingPlan, most_tasks: int) -> Scan | None:
    """Describe `plan.select(df).coalesce(most_tasks)` as a scan, or return None if Spark must run it."""
    # A Connect client sees neither the splits, from which rows get their ids, nor the reader's settings.
    if internals.is_connect(df.sparkSession):
        return None
    try:
        return _scan(df, plan, most_tasks)
    except DoubtError as doubt:
        logger.debug("Spark reads the rows, because %s.", doubt)
    except Exception:
        # Plans are Spark's internals, and vendors change them. That may cost time, but not the fit.
        logger.debug("Spark reads the rows, because the scan could not be inspected.", exc_info=True)
    return None


def _scan(df: DataFrame, plan: StagingPlan, most_tasks: int) -> Scan:
    # This spares other frames a second round of planning, which some sources pay for with requests.
    if list(map(reads_files, leaves_of(internals.analyzed_plan(df)))) != [True]:
        raise DoubtError("the frame does not come from one table of files")
    has_flag = plan.validation_position is not None
    positions = [at for at in (*plan.positions, plan.validation_position) if at is not None]
    chosen = by_position(with_fields(df, plan.frame_columns)).select(*(f"c{at}" for at in positions))
    scan, names = _scan_and_names(chosen)
    _check_reader(df.sparkSession, scan.relation())
    types = (arrow_type(field.name, field.dataType) for field in chosen.schema)
    schema = pa.schema(zip(names, types, strict=True))
    rdd = scan.inputRDD()
    partitions = _partitions(internals.jvm(df.sparkSession), rdd, scan.relation().partitionSchema(), schema)
    if not partitions:
        raise DoubtError("there are no files")
    # Files are usually alike, so this spares a job whose every task would give up.
    open_split(schema, partitions[0][0]).close()
    tasks = rdd.toJavaRDD().coalesce(most_tasks).rdd().partitions()
    shares = [{index: partitions[index] for index in task.parentsIndices()} for task in tasks]
    return Scan(ScanColumns(schema, has_flag, adds_row_ids=bool(plan.request.validation)), shares)


def _scan_and_names(chosen: DataFrame) -> tuple[Any, list[str]]:
    """Return the frame's scan in the JVM, and the name that each of the frame's columns has there."""
    scan = top = internals.physical_plan(chosen)
    if is_projected := top.getClass().getName() == _PROJECT:
        scan = top.child()
    if scan.getClass().getName() != _SCAN:
        raise DoubtError("the frame is more than a scan of files")
    if scan.partitionFilters().nonEmpty() or scan.dataFilters().nonEmpty() or scan.bucketedScan():
        raise DoubtError("the scan has filters or buckets")
    # An attribute prints with an id that no other has, so only a column of the scan prints as one.
    names = array_texts(internals.jvm(chosen.sparkSession), scan.schema().fieldNames())
    scanned = dict(zip(_texts(scan.output()), names, strict=True))
    selected = [
        _RENAMED.sub("", text) for text in _texts(top.projectList() if is_projected else top.output())
    ]
    if not scanned.keys() >= set(selected):
        raise DoubtError("a column is computed")
    return scan, [scanned[text] for text in selected]


def _texts(items: Any) -> list[str]:
    """Return each item of a Scala collection as it prints."""
    return str(items.mkString("\0")).split("\0")


def _check_reader(session: Any, relation: Any) -> None:
    if (
        relation.fileFormat().getClass().getName() != _PARQUET
        or class_name(relation.location()) not in _INDEXES
    ):
        raise DoubtError("the files are not plain Parquet")
    options = filter(None, _texts(relation.options().keys()))
    found = [name for name in options if not _KNOWN_OPTION.fullmatch(name.lower())]
    found += [
        name for name in _SETTINGS_THAT_MUST_BE_OFF if session.conf.get(name).strip().lower() != "false"
    ]
    found += internals.session_hadoop_configuration(session).getValByRegex(
        _HADOOP_SETTINGS_THAT_MUST_BE_UNSET
    )
    if found:
        raise DoubtError(f"{found[0]} is set")


def _partitions(jvm: Any, rdd: Any, partition_schema: Any, schema: pa.Schema) -> list[list[Split]]:
    """List the splits of each partition. They are read as text, since each call to the JVM is slow."""
    wanted = {name: at for at, name in enumerate(partition_schema.fieldNames()) if name in schema.names}
    values: dict[tuple[str, str], dict[str, Any]] = {}
    sizes: dict[str, int] = {}
    found: list[list[tuple[str, int, int, dict[str, Any]]]] = []
    for partition in rdd.partitions():
        found.append([])
        files = partition.files()
        for number, text in enumerate(array_texts(jvm, files)):
            if (match := _SPLIT.fullmatch(text)) is None:
                # Hadoop and fsspec have their own credentials and endpoints, so one URL may mean two files.
                raise DoubtError("the files are not on a local or mounted disk")
            path, start, stop = unquote(match[1]), int(match[2]), int(match[3])
            sizes[path] = max(sizes.get(path, 0), stop)
            # Several partitions of a catalog's table may share a folder.
            key = posixpath.dirname(path), match[4]
            if wanted and key not in values:
                row = files[number].partitionValues()
                values[key] = {
                    name: _partition_value(row, at, partition_schema.apply(at).dataType())
                    for name, at in wanted.items()
                }
            found[-1].append((path, start, stop, values.get(key, {})))
    return [[Split(path, start, stop, sizes[path], its) for path, start, stop, its in each] for each in found]


def _partition_value(row: Any, position: int, data_type: Any) -> Any:
    """Return the value that Spark made of a folder's name. A date or a time comes as Arrow counts it."""
    value = row.get(position, data_type)
    if value is None or isinstance(value, int):
        return value
    if data_type.typeName() != "string":
        raise DoubtError("a partition column holds fractions or bytes")
    return str(value.toString())
