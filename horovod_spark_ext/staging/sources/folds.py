"""Names the rows of a tuner's trial by their checksum, so that equal features are staged once.

A Pipeline fits its earlier stages anew for every trial. Their plans cannot be compared, and equal parameters
do not prove equal features, since a stage may draw at random or be the user's own. The rows themselves do.
"""

from __future__ import annotations

import contextlib
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions, types

from horovod_spark_ext.staging.cache.catalog import digest
from horovod_spark_ext.staging.cache.fingerprint import FrameIdentity
from horovod_spark_ext.staging.fields import by_position, with_fields
from horovod_spark_ext.staging.plan import StagingPlan

# For each fold, the checksums that are known, by the digest of a frame and its columns.
_checksums: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def checksummed(
    fold: Any, df: DataFrame, plan: StagingPlan, identity: FrameIdentity
) -> Iterator[tuple[DataFrame, str]]:
    """Yield a frame to stage in place of `df`, and the checksum of the rows that it gives.

    Args:
        fold: An object that lives for as long as the trials on this fold do.
        df, plan, identity: The trial's frame, what to stage of it, and its fingerprint.
    """
    if identity.is_checked:
        known, key = _checksums.setdefault(fold, {}), digest([identity.digest, plan.describe()])
        yield df, known.get(key) or known.setdefault(key, _checksum(df, plan))
        return
    # The user's code may give other rows each time, and may be slow. So it runs once, into Spark's cache.
    names, used = plan.frame_columns, {*plan.positions, plan.validation_position}
    columns = (functions.col(f"c{at}") if at in used else functions.lit(0) for at in range(len(names)))
    # With a constant of its own, the frame shares no cache entry with a parallel trial's.
    mark = uuid.uuid4().hex
    held = (
        by_position(with_fields(df, names)).select(*columns, functions.lit(mark)).toDF(*names, mark).cache()
    )
    try:
        yield held, _checksum(held, plan)
    finally:
        held.unpersist()


def _checksum(df: DataFrame, plan: StagingPlan) -> str:
    """Hash the values that would be staged and the place of each row, in one Spark job."""
    selected = plan.select(df)
    # A fitted stage's sums differ in their last bits from fit to fit, which float32 seldom shows.
    rounded = [spec.element == pa.float32() for spec in plan.specs] + [False]
    parts = [
        _hashable(functions.col(field.name), field.dataType, is_rounded)
        for field, is_rounded in zip(selected.schema, rounded, strict=False)
    ]
    row = functions.xxhash64(functions.monotonically_increasing_id(), *parts).cast("decimal(20, 0)")
    total = selected.select(row.alias("row")).agg(functions.count("row"), functions.sum("row")).collect()[0]
    # The cache's key leaves out the order of the columns, in which they were hashed.
    return digest([[spec.name for spec in plan.specs], *map(str, total)])


def _hashable(column: Column, data_type: types.DataType, is_rounded: bool) -> Column:
    """Spell out what Spark's hash passes over or refuses: nulls, lengths, maps and collations."""
    if isinstance(data_type, types.UserDefinedType):
        return _hashable(functions.unwrap_udt(column), data_type.sqlType(), is_rounded)
    if isinstance(data_type, types.MapType):
        keys = _hashable(functions.map_keys(column), types.ArrayType(data_type.keyType), is_rounded)
        values = _hashable(functions.map_values(column), types.ArrayType(data_type.valueType), is_rounded)
        return functions.struct(keys, values)
    if isinstance(data_type, types.StructType):
        parts = [_hashable(column.getField(each.name), each.dataType, is_rounded) for each in data_type]
    elif isinstance(data_type, types.ArrayType):
        inner = data_type.elementType
        if data_type.containsNull or not isinstance(inner, types.NumericType):
            items = functions.transform(column, lambda item: _hashable(item, inner, is_rounded))
        else:  # This is the case of vectors, for which `transform` would be slow.
            items = column.cast("array<float>") if is_rounded and inner == types.DoubleType() else column
        parts = [functions.size(column), items]
    elif isinstance(data_type, types.StringType):
        parts = [column.cast("binary")]
    else:
        parts = [column.cast("float") if is_rounded and data_type == types.DoubleType() else column]
    return functions.struct(column.isNull(), *parts)
