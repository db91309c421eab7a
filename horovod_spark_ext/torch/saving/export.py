"""An embedding table as a DataFrame, which Spark's tasks read from the table's files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame, SparkSession, functions
from torch import nn

from data_loaders import Preprocessing
from horovod_spark_ext.launch.spark.preflight import offer_package
from horovod_spark_ext.runs.blobs import Blob, LocalFolder
from horovod_spark_ext.spark_ml.transform import files_for_tasks
from horovod_spark_ext.torch.saving import tensor_files
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.saving.table_files import StoredRows, TableLayout, stored_rows
from horovod_spark_ext.torch.saving.tables import Table

# The JVM holds several copies of each batch that a task returns.
_BATCH_BYTES = 2 << 20
# The types of a vocabulary's values in Arrow and in Spark, by their kind. Other times are microseconds.
_TYPES = {
    "text": (pa.string(), "string"),
    "bytes": (pa.binary(), "binary"),
    "bool": (pa.bool_(), "boolean"),
    "float32": (pa.float32(), "float"),
    "float64": (pa.float64(), "double"),
    "date": (pa.date32(), "date"),
}


def table_frame(
    spark: SparkSession,
    outline: nn.Module,
    network: nn.Module | Bundle,
    name: str,
    column: str | None,
    learnt: Preprocessing | None,
) -> DataFrame:
    """Make the frame of the layer ``name``, with a task for each file, and with the values of ``column``.

    ``outline`` is the module itself, or a hollow copy of a ``network`` that is in files.
    """
    layout, files = _files(outline, network, name)
    schema = f"row long, vector array<{'double' if layout['dtype'] == torch.float64 else 'float'}>"
    values = None
    if column is not None:
        values, spark_type = _vocabulary(learnt, column, name, layout["shape"][0])
        schema += f", value {spark_type}"
    are_large = sum(each.size for each in files.values()) > tensor_files.SMALL_BYTES
    read = partial(_batches, layout, files_for_tasks(files, spark, are_large=are_large), values)
    offer_package(spark)
    # pyspark inspects the function, and older versions fail on a partial.
    frame = spark.range(len(files), numPartitions=len(files) or 1).mapInArrow(lambda each: read(each), schema)
    if column is None or learnt is None:
        return frame
    is_timestamp = learnt.kinds[column] == "timestamp"
    value = functions.timestamp_micros("value") if is_timestamp else functions.col("value")
    return frame.select("row", "vector", value.alias(column))


def _files(outline: nn.Module, network: nn.Module | Bundle, name: str) -> tuple[TableLayout, dict[str, Blob]]:
    """Find the table's files, or write them if it has none of its own."""
    layers = {
        path: layer
        for path, layer in outline.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
    }
    if name not in layers:
        raise ValueError(f"The network has no embedding named {name!r}. Its embeddings are {list(layers)}.")
    layer = layers[name]
    if isinstance(network, Bundle):
        if (stored := stored_rows(layer.weight)) is not None:
            return stored.layout, {each: network.files[each] for each in stored.ranges}
        layer = network.open("mapped")["model"].get_submodule(name)
    rows, folder = range(layer.num_embeddings), LocalFolder()
    table = Table(f"{name}.weight", "table-0", layer.weight, len(rows), rows, layer.weight.detach, (rows,))
    files = {file: folder.add(file, partial(tensor_files.write, own)) for file, own in table.contents()}
    return table.layout(), dict(files)


def _vocabulary(learnt: Preprocessing | None, column: str, layer: str, rows: int) -> tuple[pa.Array, str]:
    """Return the value of each row, from row 0 on, and their type in Spark."""
    if learnt is None or column not in learnt.vocabularies:
        raise ValueError(
            f"vocabulary must be one of the fit's categorical_cols, "
            f"{list(learnt.vocabularies) if learnt else []}, but got {column!r}."
        )
    if column.lower() in ("row", "vector"):
        raise ValueError(
            f"The frame has a column {column!r} of its own. Use getPreprocessing().vocabularies."
        )
    if rows <= len(values := learnt.vocabularies[column]):
        raise ValueError(
            f"The table {layer!r} has {rows:,} rows, and the vocabulary of {column!r} needs "
            f"{len(values) + 1:,}. Name the column whose values that table embeds."
        )
    arrow_type, spark_type = _TYPES.get(learnt.kinds[column], (pa.int64(), "long"))
    return pa.array([None, *values], arrow_type), spark_type


def _batches(
    layout: TableLayout, files: Mapping[str, Blob], values: pa.Array | None, numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """In a task, yield the rows of the files that have these numbers."""
    stored, width = StoredRows(layout, files), layout["shape"][1]
    ranges, count = list(stored.ranges.values()), max(1, _BATCH_BYTES // (4 * width + 8))
    for rows in (ranges[number] for batch in numbers for number in batch.column(0).to_pylist()):
        vectors = stored.read(rows).to(torch.promote_types(stored.dtype, torch.float32)).numpy()
        for start in range(0, len(rows), count):
            piece = vectors[start : start + count]
            ids, edges = (
                rows[start] + np.arange(len(piece)),
                np.arange(len(piece) + 1, dtype=np.int32) * width,
            )
            columns = {"row": ids, "vector": pa.ListArray.from_arrays(edges, piece.reshape(-1))}
            if values is not None:
                columns["value"] = values.take(pa.array(ids, mask=ids >= len(values)))
            yield pa.RecordBatch.from_pydict(columns)
