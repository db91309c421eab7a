"""Checks of parameter values. Each takes the name and the value, and returns the value to keep."""

from __future__ import annotations

import inspect
import math
import os
import reprlib
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from data_loaders import Preprocessing
from data_loaders.arguments import seconds
from horovod_spark_ext.collectives import as_compression
from horovod_spark_ext.spark_ml.declaration import Check
from horovod_spark_ext.stores.store import Store


def refuse(name: str, expected: str, value: Any) -> NoReturn:
    raise ValueError(f"{name} must be {expected}, but got {reprlib.repr(value)}.")


def whole(lowest: int, highest: float = math.inf) -> Check:
    """A whole number in these bounds. A float such as 1e3 counts, since tuners' grids often hold those."""

    def check(name: str, value: Any) -> int:
        is_round = isinstance(value, Real) and not isinstance(value, bool) and float(value) % 1 == 0
        if not is_round or not lowest <= value <= highest:
            bounds = f"of {lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
            refuse(name, f"a whole number {bounds}", value)
        return int(value)

    return check


positive = whole(1)


def _requiring(expected: str, accepts: Callable[[Any], object], kind: type | None = None) -> Check:
    """A check that refuses what is not ``expected``. With ``kind``, it converts the value to that type."""

    def check(name: str, value: Any) -> Any:
        if not accepts(value):
            refuse(name, expected, value)
        return value if kind is None else kind(value)

    return check


def one_of(*allowed: str) -> Check:
    return _requiring(f"one of {list(allowed)}", lambda value: value in allowed)


number = _requiring("a number", lambda value: isinstance(value, Real), float)
rate = _requiring(
    "a number above 0",
    lambda value: isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf,
    float,
)
flag = _requiring(
    "True or False", lambda each: isinstance(each, Integral | np.bool_) and each in (0, 1), bool
)
text = _requiring("text that is not empty", lambda value: isinstance(value, str) and value)
function = _requiring("a function", callable)
a_class = _requiring("a class, which each worker builds", lambda value: isinstance(value, type))


def function_of(*arguments: str) -> Check:
    """A function that can be called with these arguments, in order."""

    def check(name: str, value: Any) -> Any:
        function(name, value)
        try:
            inspect.signature(value).bind(*arguments)
        except TypeError:
            refuse(name, f"a function of ({', '.join(arguments)})", value)
        except ValueError:  # Some built-in functions have no signature.
            pass
        return value

    return check


def list_of(item: Check | None = None) -> Check:
    """A list, copied. One item on its own stands for a list of it."""

    def check(name: str, value: Any) -> list[Any]:
        many = isinstance(value, list | tuple | np.ndarray) or type(value).__name__ == "Index"
        items = list(value) if many else [value]
        return items if item is None else [item(f"Each entry of {name}", each) for each in items]

    return check


def dict_of(item: Check | None = None) -> Check:
    def check(name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            refuse(name, "a dict", value)
        return {key: each if item is None else item(f"{name}[{key!r}]", each) for key, each in value.items()}

    return check


names = list_of(text)


def shapes(name: str, value: Any) -> list[list[int] | None]:
    def is_shape(shape: Any) -> bool:
        return isinstance(shape, list | tuple) and all(
            length is None or (isinstance(length, Integral) and (int(length) > 0 or length == -1))
            for length in shape
        )

    if not isinstance(value, list | tuple) or not all(shape is None or is_shape(shape) for shape in value):
        refuse(name, "a list with one shape for each column, such as [[-1, 28, 28]]", value)
    return [None if shape is None else [int(length or -1) for length in shape] for shape in value]


def dtype(name: str, value: Any) -> str:
    try:
        # torch's and TensorFlow's types have NumPy's names.
        spelling = str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value
        found = np.dtype(getattr(spelling, "as_numpy_dtype", spelling))
    except TypeError:
        found = None
    if found is None or found.kind not in "biuf":
        refuse(name, "a numeric type such as 'float32' or 'int64'", value)
    return found.name


def is_frame(value: Any) -> bool:
    """Tell whether the value is a Spark DataFrame, classic or Connect."""
    return hasattr(type(value), "sparkSession")


def validation(name: str, value: Any) -> Any:
    if isinstance(value, str) or is_frame(value):
        return value
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        refuse(
            name, "a fraction from 0 up to but not including 1, a column's name or a Spark DataFrame", value
        )
    return float(value)


def seconds_or_zero(name: str, value: Any) -> float:
    return 0.0 if type(value) in (int, float) and value == 0 else seconds(name, value)


def queue_size(name: str, value: Any) -> float:
    if isinstance(value, float) and 0 <= value <= 1:
        return value
    if not isinstance(value, Integral) or int(value) < 0:
        refuse(name, "a whole number of batches, or a share of an epoch from 0.0 to 1.0", value)
    return int(value)


def store(name: str, value: Any) -> Store:
    if upstream := [base for base in type(value).__mro__ if base.__module__ == "horovod.spark.common.store"]:
        raise ValueError(
            f"{name} is Horovod's own {upstream[0].__name__}. Import {upstream[0].__name__} from "
            "horovod_spark_ext.common.store instead; it takes the same arguments."
        )
    if isinstance(value, str | os.PathLike) and value != "":
        return Store.create(os.fspath(value))
    if not isinstance(value, Store):
        refuse(name, "a path, a URL or a Store of horovod_spark_ext.common.store", value)
    return value


def preprocessing(name: str, value: Any) -> Preprocessing:
    if not isinstance(value, Preprocessing):
        refuse(name, "what a model's getPreprocessing() or Preprocessing.from_dict returns", value)
    return value


def compression(name: str, value: Any) -> Any:
    as_compression(value)
    return value
