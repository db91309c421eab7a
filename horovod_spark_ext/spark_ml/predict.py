"""``predict``: runs the plan of ``transform`` on a pandas frame or an Arrow table, in the calling process."""

from __future__ import annotations

import base64
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
from pyspark.sql import types

from data_loaders import Dataset
from data_loaders.decode.arrow import element_type, is_list, one_chunk, readable_type, storage_type
from data_loaders.decode.columns import unquoted
from data_loaders.decode.kinds import kind_of
from data_loaders.decode.nested import field_at
from data_loaders.parquet.fields import stored_fields
from horovod_spark_ext import internals
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.scoring.local_columns import Conformer, as_lists, from_pandas
from horovod_spark_ext.scoring.scorer import PackedScorer, Scorer
from horovod_spark_ext.scoring.task import Scoring
from horovod_spark_ext.spark_ml import transform
from horovod_spark_ext.staging.plan import column_positions

_ROWS_AT_ONCE = 10_000  # As many as Spark sends a task.
_PLANS_KEPT = 16
_SPARK_TYPES: dict[str | None, types.DataType] = {
    "bool": types.BooleanType(),
    "integer": types.LongType(),
    "float32": types.FloatType(),
    "float64": types.DoubleType(),
    "date": types.DateType(),
    "duration": types.DayTimeIntervalType(),
    "text": types.StringType(),
    "bytes": types.BinaryType(),
    "time of day": next(iter(internals.time_types()), types.NullType)(),
}
_TYPES_OF_UNITS = {
    transform.DATE: pa.date32(),
    transform.TIMESTAMP: pa.timestamp("us", "UTC"),
    transform.TIMESTAMP_NTZ: pa.timestamp("us"),
    transform.MICROSECONDS: pa.timestamp("us"),
}


def types_of_fit(train: Dataset) -> dict[str, str | None]:
    """Describe the types of the training columns as plain data, with the session's time zone."""
    schema = pa.schema({name: readable_type(each.stored_type) for name, each in train.columns.items()})
    has_times = any(word in str(kind) for kind in schema.types for word in ("timestamp", "date"))
    zone = _session_zone() if has_times else None
    return {"schema": base64.b64encode(schema.serialize()).decode(), "time_zone": zone}


def _session_zone() -> str | None:
    session = internals.active_session()
    return None if session is None else str(session.conf.get("spark.sql.session.timeZone"))


@dataclass(frozen=True)
class FitColumns:
    """What a model knows of the columns that it reads.

    Attributes:
        names: All that it may look for in a table.
        recorded: What ``types_of_fit`` gave. A model of an earlier release has only ``metadata``.
        with_nan: The columns in which NaN was a value, and not a null.
    """

    names: Sequence[str]
    recorded: Mapping[str, Any]
    metadata: Mapping[str, Mapping[str, Any]]
    units: Mapping[str, str]
    with_nan: Collection[str]

    @cached_property
    def _hints(self) -> dict[str, pa.DataType]:
        if self.recorded:
            schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(self.recorded["schema"])))
            return dict(zip(schema.names, schema.types, strict=True))
        kinds = {name: each.get("spark_data_type") or object for name, each in self.metadata.items()}
        integers = {name: pa.int64() for name, kind in kinds.items() if issubclass(kind, types.IntegralType)}
        return integers | {
            n: _TYPES_OF_UNITS[unit] for n, unit in self.units.items() if unit in _TYPES_OF_UNITS
        }

    def read(self, table: Any) -> list[tuple[str, pa.Array | None]]:
        """List the table's columns and then the fields that are named. One that is not read has no array."""
        wanted = {unquoted(name).lower(): name for name in self.names}
        titles = table.schema.names if _is_arrow(table) else [str(each) for each in table.columns]
        fields = wanted.keys() - {title.lower() for title in titles}
        columns, found = [], []
        for at, title in enumerate(titles):
            name = title if title in self.names else wanted.get(title.lower())
            columns.append((title, name and self._conformed(name, self._column(table, at, name))))
            if inner := {each for each in fields if each.startswith(f"{title.lower()}.")}:
                whole = self._column(table, at, title, [wanted[each] for each in inner])
                found += [
                    (path, self._conformed(wanted[path.lower()], cells))
                    for path, cells in _fields(title, whole, inner)
                ]
        return columns + found

    def _column(self, table: Any, at: int, name: str, parts: Sequence[str] = ()) -> pa.Array:
        if _is_arrow(table):
            return one_chunk(table.column(at))
        keeps_nan = any(each in self.with_nan for each in parts or [name])
        return from_pandas(name, table.iloc[:, at], self._hints.get(name), keeps_nan=keeps_nan)

    def _conformed(self, name: str, cells: pa.Array) -> pa.Array:
        is_local_time = self.units.get(name) == transform.TIMESTAMP_NTZ
        return Conformer(name, partial(self._zone, name), is_local_time)(cells, self._hints.get(name))

    def _zone(self, name: str) -> str:
        """``toPandas`` drops a timestamp's zone, and leaves the time on the session's clock."""
        is_utc_here = not time.timezone and not time.daylight
        if zone := _session_zone() or self.recorded.get("time_zone") or ("UTC" if is_utc_here else None):
            return "UTC" if zone == "Z" else str(zone)
        raise ValueError(
            f"Column {name!r} must be converted between times with and without a time zone, and the fit's "
            "zone is not known. Give it the type that it had in the fit, with tz_localize."
        )


def _fields(title: str, whole: pa.Array, wanted: Collection[str]) -> list[tuple[str, pa.Array]]:
    """Pick out the fields that have these dotted names, in any letter case."""
    if whole.null_count == len(whole):
        return [(name, pa.nulls(len(whole))) for name in wanted]
    fields = stored_fields(pa.schema({title: whole.type}))
    parts = {title: whole} | {name: field_at(whole, each.path[1:]) for name, each in fields.items()}
    found = [(name, cells) for name, cells in parts.items() if name.lower() in wanted]
    for outer, cells in parts.items():
        if pa.types.is_null(element_type(cells.type)[0]):  # Empty lists and nulls do not show their fields.
            found += [(name, cells) for name in wanted if name.startswith(f"{outer.lower()}.")]
    return found


def _is_arrow(table: Any) -> bool:
    return isinstance(table, pa.Table | pa.RecordBatch)


def _spark_type(kind: pa.DataType) -> types.DataType:
    kind = storage_type(kind)
    if pa.types.is_map(kind):
        return types.MapType(_spark_type(kind.key_type), _spark_type(kind.item_type))
    if is_list(kind):
        return types.ArrayType(_spark_type(kind.value_type))
    if pa.types.is_struct(kind):
        return types.StructType([types.StructField(each.name, _spark_type(each.type)) for each in kind])
    if pa.types.is_timestamp(kind):
        return types.TimestampNTZType() if kind.tz is None else types.TimestampType()
    if pa.types.is_decimal(kind):
        return types.DecimalType(kind.precision, kind.scale)
    return _SPARK_TYPES.get(kind_of(kind), types.NullType())


@dataclass(frozen=True)
class _Frame:
    """Stands in for a Spark DataFrame of which only the schema is needed."""

    schema: types.StructType
    sparkSession: None = None

    @property
    def columns(self) -> list[str]:
        return self.schema.names


class _ResidentScorer(PackedScorer):
    """Holds its own scorer, which goes with the model. A Spark task's stays in its process."""

    def shared(self) -> Scorer:
        return self._loaded

    @cached_property
    def _loaded(self) -> Scorer:
        scorer = self.copy(is_hollow=False)
        scorer.gpu_of = WorkerContext() if self.use_gpu else None
        return scorer


@dataclass
class Predictor:
    """Scores tables for as long as the model's parameters and its network stay as they are.

    Attributes:
        values: The parameters' values then.
        network_state: What changes if the network is changed in place.
    """

    values: Mapping[Any, Any]
    network_state: Any
    scorer: PackedScorer
    fit: FitColumns
    _plans: dict[Any, Scoring] = field(default_factory=dict)

    def __post_init__(self) -> None:
        packed = self.scorer
        self.scorer = _ResidentScorer(**{name: getattr(packed, name) for name in packed.__match_args__})

    def is_current(self, values: Mapping[Any, Any], network_state: Any) -> bool:
        is_same = values.keys() == self.values.keys() and all(
            values[each] is self.values[each] for each in values
        )
        return is_same and network_state == self.network_state

    def planned(self, table: Any, plan: Callable[[Any, PackedScorer], Scoring]) -> tuple[Scoring, list[Any]]:
        """Return how to score a table, and the arrays for that. ``plan`` makes it from a frame's schema."""
        columns = self.fit.read(table)
        kinds = tuple((name, pa.null() if cells is None else cells.type) for name, cells in columns)
        frame: Any = _Frame(types.StructType([types.StructField(n, _spark_type(kind)) for n, kind in kinds]))
        if (scoring := self._plans.get(kinds)) is None:
            kept = self._plans if len(self._plans) < _PLANS_KEPT else {}
            self._plans = kept | {kinds: (scoring := plan(frame, self.scorer))}
        return scoring, [columns[at][1] for at in column_positions(frame, scoring.columns, "The model")]

    def __call__(self, table: Any, plan: Callable[[Any, PackedScorer], Scoring]) -> Any:
        """Return the table with the outputs."""
        scoring, arrays = self.planned(table, plan)
        starts = range(0, len(table) or 1, _ROWS_AT_ONCE)
        pieces = [
            scoring([each.slice(start, _ROWS_AT_ONCE) for each in arrays]).flatten() for start in starts
        ]
        outputs = {
            output.name: pa.chunked_array([as_lists(piece[at]) for piece in pieces])
            for at, output in enumerate(scoring.outputs)
        }
        return _with_outputs(table, outputs)


def check_table(table: Any) -> None:
    pandas = sys.modules.get("pandas")
    if not _is_arrow(table) and not (pandas and isinstance(table, pandas.DataFrame)):
        remedy = "Use transform" if hasattr(type(table), "sparkSession") else "Convert it with pyarrow.table"
        raise TypeError(
            f"predict takes a pandas DataFrame or an Arrow table, but got {type(table).__module__}."
            f"{type(table).__name__}. {remedy}."
        )


def _with_outputs(table: Any, outputs: Mapping[str, pa.ChunkedArray]) -> Any:
    if _is_arrow(table):
        result = table if isinstance(table, pa.Table) else pa.Table.from_batches([table])
        for name, cells in outputs.items():
            result = result.append_column(name, cells)
        return result
    result = table.copy(deep=False)
    for name, cells in outputs.items():
        result[name] = cells.to_pandas().array  # A Series would be aligned by the index.
    return result
