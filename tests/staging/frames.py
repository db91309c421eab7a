"""Short ways to stage a frame and to look at what was staged."""

import dataclasses

from data_loaders import ColumnOptions
from horovod_spark_ext.staging import DataRequest, stage_frame

_OPTIONS = {field.name for field in dataclasses.fields(ColumnOptions)}


def request(*features, labels=(), **keywords):
    options = ColumnOptions(**{name: keywords.pop(name) for name in _OPTIONS & keywords.keys()})
    return DataRequest(features, labels, options=options, **keywords)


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
