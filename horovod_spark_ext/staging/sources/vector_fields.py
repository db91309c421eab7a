"""Has Spark send each vector as four columns, and joins them again in the task.

After every row, Spark's Arrow writer measures the batch, and to measure a struct it sets the length of each
field anew. For short vectors that takes longer than writing the values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, functions
from pyspark.sql.types import UserDefinedType

from data_loaders.decode.arrow import VECTOR_FIELDS, join_vectors
from horovod_spark_ext.staging.plan import StagingPlan, is_vector

Task = Callable[[Iterable[pa.RecordBatch]], Iterable[Any]]


def split_vectors(df: DataFrame, plan: StagingPlan, task: Task) -> tuple[DataFrame, Task]:
    """Return a frame and a task that together do what `task` does on `plan.select(df)`."""
    selected = plan.select(df)
    # Only in Spark's own vectors does a null type mean a null vector.
    is_split = [isinstance(kind, UserDefinedType) and is_vector(kind) for kind in plan.source_types]
    if not any(is_split):
        return selected, task
    names = selected.columns
    is_split += [False] * (len(names) - len(is_split))
    columns = []
    for name, splits in zip(names, is_split, strict=True):
        column = functions.col(name)
        columns += [column[field].alias(f"{name}_{field}") for field in VECTOR_FIELDS] if splits else [column]
    return selected.select(*columns), lambda batches: task(map(partial(_joined, names, is_split), batches))


def _joined(names: list[str], is_split: Sequence[bool], batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(join_vectors(batch.columns, is_split), names)
