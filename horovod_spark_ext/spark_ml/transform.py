"""Adds a model's outputs to a DataFrame, lazily, and gets its network to the tasks that compute them."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import pyarrow as pa
from pyspark.sql import DataFrame, Row, functions, types

from horovod_spark_ext import internals
from horovod_spark_ext.compat import arrow_carrier, find_arrow_udf
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, UploadedScorer
from horovod_spark_ext.scoring.task import Scoring
from horovod_spark_ext.spark_ml.units import Conversion
from horovod_spark_ext.staging.plan import by_position, column_positions, for_arrow, quoted

_SCORES = "_horovod_spark_ext_scores"
# A session keeps its files until it ends, so a small network is better off in the plan.
_MAX_BYTES_IN_PLAN = 8 << 20

_uploaded: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_uploading = threading.Lock()


def score_batches(df: DataFrame, scoring: Scoring, conversions: Mapping[int, Conversion]) -> DataFrame:
    """``df`` with the outputs. Only the columns that are read go to Python, where pyspark allows that."""
    positions = column_positions(df, scoring.columns, "feature_columns")
    arrow_udf = find_arrow_udf()
    if arrow_udf is None:
        return _add_outputs(_with_scores_by_map(df, scoring, positions, conversions), scoring.outputs)

    def score(batches):  # type: ignore[no-untyped-def]
        for batch in batches:
            yield scoring(batch.flatten())

    # pyspark picks the kind of UDF from the annotations, and cannot resolve postponed ones in a closure.
    score.__annotations__ = {"batches": Iterator[pa.Array], "return": Iterator[pa.Array]}
    udf = arrow_udf(score, _scores_type(scoring.outputs))
    fields, names = df.schema.fields, df.columns
    # Spark cannot tell `x` from `X` by name. Other frames keep their columns, which users may refer to.
    is_ambiguous = len({name.lower() for name in names}) < len(names)
    df = by_position(df) if is_ambiguous else df
    sources = df.columns
    columns = {at: quoted(sources[at]) for at in positions}
    columns |= {at: convert(columns[at]) for at, convert in conversions.items()}
    inputs = [for_arrow(columns[at], fields[at].dataType).alias(f"c{n}") for n, at in enumerate(positions)]
    # pyspark 4.3.0 hands a Parquet scan's batches straight to an Arrow UDF, and fails if they hold a vector.
    # A filter that the optimizer cannot remove keeps the two apart.
    if not df.isStreaming or any(isinstance(field.dataType, types.UserDefinedType) for field in df.schema):
        df = df.where(functions.spark_partition_id() >= 0)
    scored = df.withColumn(_SCORES, udf(functions.struct(*inputs)))
    return _add_outputs(scored.toDF(*names, _SCORES) if is_ambiguous else scored, scoring.outputs)


def score_rows(
    df: DataFrame, function: Callable[[Row], Sequence[Array]], outputs: Sequence[Output]
) -> DataFrame:
    """``df`` with the outputs of a function that needs each whole Row. Far slower than by batches."""

    def score(row: Row) -> list[Any]:
        return [output.cell(value) for output, value in zip(outputs, function(row), strict=True)]

    udf = functions.udf(score, _scores_type(outputs), useArrow=False)
    return _add_outputs(df.withColumn(_SCORES, udf(functions.struct("*"))), outputs)


def _with_scores_by_map(
    df: DataFrame, scoring: Scoring, positions: Sequence[int], conversions: Mapping[int, Conversion]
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
        *(functions.col(name).cast(arrow_carrier(field.dataType)) for name, field in fields.items()),
        *(convert(functions.col(f"c{at}")).alias(f"c{moved[at]}") for at, convert in conversions.items()),
    )
    added = types.StructField(_SCORES, _scores_type(scoring.outputs))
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
    """The scorer in a form that can be sent to the session's tasks.

    Classic Spark broadcasts a large function. Connect puts it in the plan, which is sent again with every
    question about the frame and must fit in one message of 128 MB. So a large network is uploaded there.
    """
    if not internals.is_connect(session) or len(scorer.data) <= _MAX_BYTES_IN_PLAN:
        return scorer
    uploaded = UploadedScorer(scorer.digest, b"", scorer.use_gpu)
    with _uploading:
        digests = _uploaded.setdefault(session, set())
        if scorer.digest not in digests:
            with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as folder:
                path = Path(folder, uploaded.file_name)
                path.write_bytes(scorer.data)
                session.addArtifacts(path.as_uri(), file=True)
            digests.add(scorer.digest)
    return uploaded
