"""Short ways to stage a frame and to look at what was staged."""

import dataclasses

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.feature import VectorAssembler

from data_loaders import ColumnOptions
from horovod_spark_ext.staging.request import DataRequest
from horovod_spark_ext.staging.stage import stage_frame

_OPTIONS = {field.name for field in dataclasses.fields(ColumnOptions)}


def request(*features, labels=(), **keywords):
    options = ColumnOptions(**{name: keywords.pop(name) for name in _OPTIONS & keywords.keys()})
    return DataRequest(features, labels, options=options, **keywords)


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return str(path.parent)


def assembled(df, columns=("a", "b"), **params):
    return VectorAssembler(inputCols=list(columns), outputCol="v", **params).transform(df)


def rows(dataset):
    """Every row, as the reader decodes it."""
    columns = dataset.head(dataset.num_rows)
    return {name: values.tolist() for name, values in columns.items()}


def staged_rows(df, store, *features, **keywords):
    with stage_frame(df, store, request(*(features or df.columns), **keywords)) as data:
        return rows(data.train)


def staged_url(df, store, *features, **keywords):
    with stage_frame(df, store, request(*(features or df.columns), **keywords)) as data:
        return data.train_url
