"""What a model keeps of its fit's parameters, so that ``evaluate`` can run that fit's validation alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyspark.sql import Column, functions, types

from horovod_spark_ext.spark_ml.declaration import options_of
from horovod_spark_ext.spark_ml.params import ColumnParams, ModelParams
from horovod_spark_ext.staging.plan import is_vector

_WORKERS = ("num_proc", "backend")
# The user's classes for making batches. Whoever only scores with a saved model need not have them.
LOADING = ("data_loader_class", "data_module")
# These say where the fit ran. A model has them only in the process that fitted it.
SURROUNDINGS = (
    "store",
    *_WORKERS,
    "collective",
    "use_gpu",
    "mp_start_method",
    "verbose",
    "max_retries",
    "min_num_proc",
    "start_timeout",
    "stall_timeout",
    *LOADING,
    "continuous_cols",
    "categorical_cols",
)
_OBJECTIVE = ("batch_size", "loss", "loss_weights", "metrics", "sample_weight_col", "label_shapes")
_KEYWORDS = (*_OBJECTIVE, *SURROUNDINGS, "on_null", "cache_key")
_LOADED_BY = "loaded_by"


class ProcessLocal(dict[str, Any]):
    """A dict that is empty after pickling, for values that may hold credentials or open files."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


def loader_record(loaders: Mapping[str, type]) -> dict[str, list[str]]:
    """The entry of a model's ``_validation`` that says which of the fit's ``LOADING`` were the user's own."""
    ours = ("data_loaders.", "horovod_spark_ext.")
    return {_LOADED_BY: [name for name, cls in loaders.items() if not cls.__module__.startswith(ours)]}


def values_for(
    model: ModelParams, surroundings: Mapping[str, Any], params: Mapping[str, Any]
) -> dict[str, Any]:
    """An estimator's keywords for evaluating ``model``, with the user's ``params`` on top."""
    if unknown := [name for name in params if name not in _KEYWORDS]:
        raise TypeError(f"evaluate has no parameter {unknown[0]!r}. It takes {', '.join(_KEYWORDS)}.")
    own = {"model": "model", "feature_cols": "feature_columns", "label_cols": "label_columns"}
    if missing := [name for name in own.values() if model.getOrDefault(name) is None]:
        raise ValueError(f"{type(model).__name__} needs {' and '.join(missing)} to evaluate a frame.")
    own |= {name: name for name in options_of(ColumnParams) if model.isSet(name)}
    values = {name: model.getOrDefault(source) for name, source in own.items()}
    values |= {**(model.getOrDefault("_validation") or {}), **surroundings, "shuffle": False}
    if params.keys() & _WORKERS:
        values |= dict.fromkeys((*_WORKERS, "min_num_proc"))
    values |= params
    if lacking := [name for name in values.pop(_LOADED_BY, ()) if name not in values]:
        raise ValueError(
            f"The model was trained with a {lacking[0]} of your own, which is not saved with it. Pass it to "
            f"evaluate, or pass {lacking[0]}=None to read the rows as they are."
        )
    return values


def own_loaders(model: ModelParams) -> list[str]:
    """The parameters of the fit that held a class of the user's for making batches."""
    return list((model.getOrDefault("_validation") or {}).get(_LOADED_BY, ()))


def without_nans(column: Column, data_type: types.DataType, on_null: str | float) -> Column:
    """The column with each NaN filled, or with a null by which staging drops its row."""
    if isinstance(data_type, types.ArrayType):
        return functions.transform(column, lambda each: without_nans(each, data_type.elementType, on_null))
    if not is_vector(data_type):
        fill = functions.lit(None if isinstance(on_null, str) else float(on_null))
        return functions.when(functions.isnan(column), fill).otherwise(column)
    stored = column if isinstance(data_type, types.StructType) else functions.unwrap_udt(column)
    if isinstance(on_null, str):  # A vector cannot hold a null, but can be one.
        return functions.when(~functions.exists(stored["values"], functions.isnan), column)
    return stored.withField(
        "values", without_nans(stored["values"], types.ArrayType(types.DoubleType()), on_null)
    )
