"""Holds validation data that has files of its own to the units and shapes of the training data."""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from data_loaders import Column, Dataset
from data_loaders.column_types import element_type, is_list, storage_array
from data_loaders.row_groups import Footers
from horovod_spark_ext.staging.request import DataRequest


def like_training(train: Dataset, val: Dataset, request: DataRequest) -> Dataset:
    """`val`, with dates and timestamps converted where that is exact. Raises for any other difference."""
    for name, column in train.columns.items():
        other = val.columns[name]
        if (units := (_unit(column), _unit(other)))[0] != units[1]:
            is_convertible = set(units) == {"date", "timestamp"} and not request.reads_folders
            if not is_convertible or not _holds_dates(train if units[0] == "timestamp" else val, name):
                reason = ", and not every timestamp is a midnight in UTC" if is_convertible else ""
                raise ValueError(
                    f"Column {name!r} is {column.stored_type} in the training data and {other.stored_type} "
                    f"in the validation data{reason}. Write both with one type."
                )
            val = _read_as(val, name, column.stored_type)
        shapes = column.shape, other.shape
        known = [(a, b) for a, b in zip(*shapes, strict=False) if None not in (a, b)]
        # A transformation may even out lengths, but a length of 1 would be broadcast without an error.
        differs = any(a != b and (b == 1 or not request.allow_ragged) for a, b in known)
        if len(shapes[0]) != len(shapes[1]) or differs:
            raise ValueError(
                f"Column {name!r} has the shape {shapes[0]} in the training data and {shapes[1]} in the "
                "validation data. Write both with one shape, or pass pad_to."
            )
    return val


def _unit(column: Column) -> str:
    """What a value counts once it is decoded."""
    if column.dtype.kind == "O":
        return "text"
    element = element_type(column.stored_type)[0]
    if pa.types.is_date(element):
        return "date"
    if pa.types.is_timestamp(element):
        return "timestamp"
    return "microseconds" if pa.types.is_temporal(element) else "number"


def _holds_dates(dataset: Dataset, name: str) -> bool:
    """Whether every timestamp is a midnight in UTC. Parquet does not tell in which zone dates were meant."""
    element = element_type(dataset.columns[name].stored_type)[0]
    if element.tz not in (None, "UTC"):
        return False
    footers: Footers = {}
    for group in range(len(dataset.row_group_rows)):
        for chunk in dataset._chunks(group, [name], footers):
            cells = storage_array(chunk[name])
            while is_list(cells.type):
                cells = cells.flatten()
            cells = cells.cast(pa.timestamp(element.unit))
            if not pc.floor_temporal(cells, unit="day").equals(cells):
                return False
    return True


def _read_as(dataset: Dataset, name: str, stored_type: pa.DataType) -> Dataset:
    """Both readers cast what a file holds to the type that the dataset has for it."""
    schema, stored = dataset._groups.schema, dataset._stored_names[name]
    schema = schema.set(schema.get_field_index(stored), pa.field(stored, stored_type))
    partitions = {
        key: cells.cast(stored_type) if key == stored else cells
        for key, cells in dataset._groups.partitions.items()
    }
    columns = {**dataset.columns, name: replace(dataset.columns[name], stored_type=stored_type)}
    return replace(
        dataset,
        _groups=replace(dataset._groups, schema=schema, partitions=partitions),
        _decoder=replace(dataset._decoder, columns=columns),
    )
