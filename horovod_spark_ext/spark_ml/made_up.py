"""Rows made up from a schema, on which a network is tried where reading real ones would run a Spark job."""

from __future__ import annotations

import numpy as np
from pyspark.sql import types

from data_loaders import ColumnOptions
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.staging.plan import is_vector
from horovod_spark_ext.training.shapes import Shape

ROWS = 2


def is_scalar(data_type: types.DataType) -> bool:
    return not (is_vector(data_type) or isinstance(data_type, types.ArrayType))


def column(name: str, data_type: types.DataType, shape: Shape, options: ColumnOptions) -> Array:
    """Rows of this shape, in the type to which such a column is decoded."""
    while isinstance(data_type, types.ArrayType):
        data_type = data_type.elementType
    if isinstance(data_type, types.StringType | types.BinaryType):
        return np.full((ROWS, *shape), "a" if isinstance(data_type, types.StringType) else b"a", object)
    floating = is_vector(data_type) or isinstance(data_type, types.FractionalType)
    natural = options.float_dtype if floating else "int64"
    return np.zeros((ROWS, *shape), options.column_dtypes.get(name, natural))
