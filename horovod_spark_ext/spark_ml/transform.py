"""The DataFrame side of ``transform``: it converts columns to a fit's units, and adds the network's outputs.

A date reaches a network as days and a timestamp as microseconds, so without the conversion the network would
take one for the other, and raise no error.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Row, functions, types

from data_loaders.decode.arrow import VECTOR_FIELDS, element_type, is_nested, join_vectors
from data_loaders.decode.nested import nested_unit
from horovod_spark_ext import internals
from horovod_spark_ext.runs.blobs import Blob, MemoryBlob, StoredBlob
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, SentBlob, load_sent, sent_name, sent_path
from horovod_spark_ext.scoring.task import Scoring
from horovod_spark_ext.staging.plan import (
    array_element,
    arrow_type,
    by_position,
    column_positions,
    for_arrow,
    is_structured,
    is_vector,
    quoted,
)
from horovod_spark_ext.staging.request import PreparedData

Conversion = Callable[[Column], Column]
T = TypeVar("T")

# Saved models hold these names.
NUMBER, DATE, DURATION, TIME = "number", "date", "duration", "time of day"
TIMESTAMP, TIMESTAMP_NTZ = "timestamp", "timestamp_ntz"
# Arrow reads the timestamps that Spark writes by default, which have a time zone, as having none.
MICROSECONDS = "timestamp of either kind"

_UNITS: dict[type, str] = {
    types.NumericType: NUMBER,
    types.BooleanType: NUMBER,
    types.DateType: DATE,
    types.TimestampType: TIMESTAMP,
    types.TimestampNTZType: TIMESTAMP_NTZ,
    types.DayTimeIntervalType: DURATION,
    **dict.fromkeys(internals.time_types(), TIME),
}
_CONVERTIBLE = {DATE, TIMESTAMP, TIMESTAMP_NTZ}
_UTC = ("UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00")

_SCORES = "_horovod_spark_ext_scores"
_MAX_BYTES_IN_PLAN = 16 << 20  # There is room for a small network.

_uploaded: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_uploading = threading.Lock()


def score_batches(df: DataFrame, scoring: Scoring, conversions: Mapping[int, Conversion]) -> DataFrame:
    """Add the outputs. Only the columns that are read go to Python, where pyspark allows that."""
    positions = column_positions(df, scoring.columns, "feature_columns")
    arrow_udf = internals.find_arrow_udf()
    outputs, scoring = scoring.outputs, _kept_small(scoring, df.sparkSession)
    if arrow_udf is None:
        return _add_outputs(_with_scores_by_map(df, scoring, outputs, positions, conversions), outputs)

    fields, names = df.schema.fields, df.columns
    is_split = [_is_spark_vector(fields[at].dataType) for at in positions]

    def score(batches):  # type: ignore[no-untyped-def]
        for _, *arrays in batches:
            yield scoring(join_vectors(arrays, is_split))

    # pyspark picks the kind of UDF from the annotations, and cannot resolve postponed ones in a closure.
    score.__annotations__ = {"batches": Iterator[tuple[pa.Array, ...]], "return": Iterator[pa.Array]}
    udf = arrow_udf(score, _scores_type(outputs))
    # Spark cannot tell `x` from `X` by name. Other frames keep their columns, which users may refer to.
    is_ambiguous = len({name.lower() for name in names}) < len(names)
    df = by_position(df) if is_ambiguous else df
    sources = df.columns
    columns = {at: quoted(sources[at]) for at in positions}
    columns |= {at: convert(columns[at]) for at, convert in conversions.items()}
    # With this constant, the function gets a tuple even for one column, and Spark never takes it for a call
    # on the bare columns or on another UDF, each of which it would run in another way.
    inputs = [functions.lit(True)]
    for at, splits in zip(positions, is_split, strict=True):
        # Spark's Arrow writer measures every struct again after each row, so a vector goes as its fields.
        column = for_arrow(columns[at], fields[at].dataType)
        inputs += [column[field] for field in VECTOR_FIELDS] if splits else [column]
    # pyspark 4.3.0 hands a Parquet scan's batches straight to an Arrow UDF, and fails if they hold a vector.
    # A filter that the optimizer cannot remove keeps the two apart. It must be deterministic, or the
    # user's later filters could not be pushed past it to the scan.
    if not df.isStreaming or any(isinstance(field.dataType, types.UserDefinedType) for field in df.schema):
        df = df.where(functions.exists(functions.array(functions.lit(True)), lambda each: each))
    scored = df.withColumn(_SCORES, udf(*inputs))
    return _add_outputs(scored.toDF(*names, _SCORES) if is_ambiguous else scored, outputs)


def _is_spark_vector(data_type: types.DataType) -> bool:
    """A plain struct with a vector's fields may have a null type without being null."""
    return isinstance(data_type, types.UserDefinedType) and is_vector(data_type)


def score_rows(
    df: DataFrame, function: Callable[[Row], Sequence[Array]], outputs: Sequence[Output]
) -> DataFrame:
    """Add the outputs of a function that needs each whole Row. This is far slower than by batches."""
    function = _kept_small(function, df.sparkSession)

    def score(row: Row) -> list[Any]:
        return [output.cell(value) for output, value in zip(outputs, function(row), strict=True)]

    udf = functions.udf(score, _scores_type(outputs), useArrow=False)
    return _add_outputs(df.withColumn(_SCORES, udf(functions.struct("*"))), outputs)


def _with_scores_by_map(
    df: DataFrame,
    scoring: Scoring,
    outputs: Sequence[Output],
    positions: Sequence[int],
    conversions: Mapping[int, Conversion],
) -> DataFrame:
    """Score with ``mapInArrow``, which sends every column to Python. pyspark has no Arrow UDF before 4.1."""
    # pyspark 3.5 parses the names, and fails on one with a dot or on two that are alike.
    fields = {f"c{position}": field for position, field in enumerate(df.schema.fields)}
    # A converted column is sent as an extra one, because the result must keep the original.
    moved = {position: len(fields) + number for number, position in enumerate(conversions)}
    sources = [moved.get(position, position) for position in positions]

    def score(batches: Any) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            scores = scoring([batch.column(source) for source in sources])
            yield pa.RecordBatch.from_arrays([*batch.columns, scores], [*batch.schema.names, _SCORES])

    sent = by_position(df).select(
        *(functions.col(name).cast(internals.arrow_carrier(each.dataType)) for name, each in fields.items()),
        *(convert(functions.col(f"c{at}")).alias(f"c{moved[at]}") for at, convert in conversions.items()),
    )
    added = types.StructField(_SCORES, _scores_type(outputs))
    scored = sent.mapInArrow(score, types.StructType([*sent.schema.fields, added]))
    restored = (
        functions.col(name).cast(field.dataType).alias(field.name, metadata=field.metadata)
        for name, field in fields.items()
    )
    return scored.select(*restored, _SCORES)


def _scores_type(outputs: Sequence[Output]) -> types.StructType:
    return types.StructType(
        [types.StructField(f"c{index}", output.spark_type) for index, output in enumerate(outputs)]
    )


def _add_outputs(df: DataFrame, outputs: Sequence[Output]) -> DataFrame:
    columns = {output.name: functions.col(_SCORES)[f"c{index}"] for index, output in enumerate(outputs)}
    return df.withColumns(columns).drop(_SCORES)


def for_tasks(scorer: PackedScorer, session: Any) -> PackedScorer:
    """Return the scorer in a form that can be sent to the session's tasks.

    A function is held whole in the JVM's heap: classic Spark broadcasts it, and Connect has it in the plan,
    which must also fit in one message of 128 MB. So a large network goes as files, which Spark streams.
    Tasks read one that is in a store from there.
    """
    sent = replace(scorer, files=files_for_tasks(scorer.files, session, are_large=scorer.is_large))
    if scorer.files or not scorer.is_large:
        return sent
    _send(MemoryBlob(scorer.digest, len(scorer.data), scorer.data), session)
    return replace(sent, data=b"")


def files_for_tasks(files: Mapping[str, Blob], session: Any, *, are_large: bool) -> dict[str, Blob]:
    """Return files with the same content that the session's tasks can read."""

    def for_task(blob: Blob) -> Blob:
        if isinstance(blob, StoredBlob):
            return blob
        return _send(blob, session) if are_large else MemoryBlob(blob.sha256, blob.size, blob.read())

    return {name: for_task(blob) for name, blob in files.items()}


def _kept_small(function: T, session: Any) -> T:
    """Return the function, or a stand-in that loads it from a file. The user's code may hold weights."""
    data = pickling.dump_payload(function)
    if len(data) <= _MAX_BYTES_IN_PLAN:
        return function
    return cast(T, pickling.Reduced((load_sent, (_send(MemoryBlob.of(data), session).sha256,))))


def _send(blob: Blob, session: Any) -> SentBlob:
    """Make the blob a file of every later task, once."""
    is_connect, digest = internals.is_connect(session), blob.sha256
    with _uploading:
        digests = _uploaded.setdefault(session if is_connect else session.sparkContext, set())
        if digest not in digests and is_connect:
            with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as folder:
                blob.copy_to(path := Path(folder, sent_name(digest)))
                session.addArtifacts(path.as_uri(), file=True)
        elif digest not in digests:
            # Spark would copy the file to this place anyway, and deletes it there when it stops.
            (path := sent_path(digest)).unlink(missing_ok=True)
            blob.copy_to(path)
            session.sparkContext.addFile(str(path))
        digests.add(digest)
    return SentBlob(digest, blob.size)


def units_of_fit(data: PreparedData) -> dict[str, str]:
    """Name the unit of each training column that is not text."""
    return {
        name: _stored_unit(element_type(column.stored_type)[0], data.metadata.get(name, {}))
        for name, column in data.train.columns.items()
        if column.dtype.kind != "O" or is_nested(column.stored_type)
    }


def _stored_unit(element: pa.DataType, metadata: Mapping[str, Any]) -> str:
    if is_nested(element):
        return nested_unit(element)
    if pa.types.is_timestamp(element):
        if metadata.get("spark_data_type") is types.TimestampNTZType:
            return TIMESTAMP_NTZ
        return MICROSECONDS if element.tz is None else TIMESTAMP
    tests = ((pa.types.is_date, DATE), (pa.types.is_duration, DURATION), (pa.types.is_time, TIME))
    return next((unit for test, unit in tests if test(element)), NUMBER)


def units_in_metadata(metadata: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Name the units as far as the metadata tells, which is all that a model of format version 1 or 2 has."""
    units = {name: _unit_of(each.get("spark_data_type")) for name, each in metadata.items()}
    return {name: MICROSECONDS if unit == TIMESTAMP else unit for name, unit in units.items() if unit}


def hashed_kinds(df: DataFrame, names: Sequence[str]) -> dict[str, str | None]:
    """Tell which of the columns hold "text" and which "integer" values. pandas makes floats of only nulls."""
    kinds = {"text": types.StringType | types.BinaryType, "integer": types.IntegralType | types.DecimalType}
    fields, positions = df.schema.fields, column_positions(df, names, "hash_cols")
    elements = (array_element(fields[at].dataType)[0] for at in positions)
    return {
        name: next((kind for kind, classes in kinds.items() if isinstance(element, classes)), None)
        for name, element in zip(names, elements, strict=True)
    }


def conversions(
    df: DataFrame, units: Mapping[str, str], names: Sequence[str], *, is_prepared: bool = False
) -> dict[int, Conversion]:
    """Find what brings each named column to its unit, by position, or raise ``ValueError``.

    ``is_prepared`` says that the user has already preprocessed the frame, which turns times into numbers.
    """
    found: dict[int, Conversion] = {}
    fields = df.schema.fields
    for name, position in zip(names, column_positions(df, names, "The model"), strict=True):
        data_type, depth = array_element(fields[position].dataType)
        wanted, given = units.get(name), NUMBER if is_vector(data_type) else _unit_of(type(data_type))
        if is_structured(data_type):
            given = nested_unit(arrow_type(name, data_type))
        if wanted is None or given in (None, wanted) or (is_prepared and given == NUMBER):
            continue
        if wanted == MICROSECONDS and given not in (NUMBER, DATE):
            continue
        if wanted == MICROSECONDS and internals.setting(df, "spark.sql.session.timeZone") in _UTC:
            wanted = TIMESTAMP  # Both kinds count the same there.
        if not {wanted, given} <= _CONVERTIBLE:
            raise ValueError(
                f"Column {name!r} is {fields[position].dataType.simpleString()}, but the model was trained "
                f"on a {units[name]}, and would take its values in the wrong unit. Convert the column to the "
                "type that it had in the fit."
            )
        found[position] = partial(_converted, name=name, source=data_type, unit=wanted, depth=depth)
    return found


def converted(df: DataFrame, changes: Mapping[int, Conversion]) -> DataFrame:
    """Return ``df`` with the columns at these positions changed."""
    if not changes:
        return df
    columns = [functions.col(f"c{position}") for position in range(len(df.columns))]
    for position, change in changes.items():
        columns[position] = change(columns[position])
    return by_position(df).select(*columns).toDF(*df.columns)


def _unit_of(spark_class: Any) -> str | None:
    return next((_UNITS[base] for base in getattr(spark_class, "__mro__", ()) if base in _UNITS), None)


def _converted(column: Column, *, name: str, source: types.DataType, unit: str, depth: int) -> Column:
    if depth:
        return functions.transform(
            column, lambda each: _converted(each, name=name, source=source, unit=unit, depth=depth - 1)
        )
    cast = column.cast(unit)
    if unit != DATE:
        return cast
    refusal = functions.raise_error(
        f"Column {name!r} has a timestamp with a time of day, but the model was trained on a date. Cut the "
        "time off with to_date."
    )
    return functions.when(cast.cast(source) != column, refusal).otherwise(cast)
