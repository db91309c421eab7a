"""Spark's types as plain data, so that a schema can be read where pyspark is not installed.

The only module of this folder that imports pyspark, and only inside the functions that return its objects.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_PLAIN = "Binary Boolean Byte Date Double Float Integer Long Null Short String Timestamp TimestampNTZ"

# The attributes that are also each type's constructor arguments.
PARAMETERS: dict[str, tuple[str, ...]] = {
    **{f"{name}Type": () for name in _PLAIN.split()},
    "ArrayType": ("elementType", "containsNull"),
    "CharType": ("length",),
    "DecimalType": ("precision", "scale"),
    "VarcharType": ("length",),
}


@dataclass(frozen=True)
class SparkType:
    """Stands in for `pyspark.sql.types.<name>(*arguments)`."""

    name: str
    arguments: tuple["int | SparkType", ...] = ()

    @classmethod
    def of(cls, spark_type: Any) -> "SparkType":
        if isinstance(spark_type, SparkType):
            return spark_type
        name = type(spark_type).__name__
        if name not in PARAMETERS:
            raise ValueError(
                f"spark_type must be an instance of one of {', '.join(sorted(PARAMETERS))}, such as "
                f"IntegerType(), but got {spark_type!r}."
            )
        values = [getattr(spark_type, parameter) for parameter in PARAMETERS[name]]
        return cls(name, tuple(value if isinstance(value, int) else cls.of(value) for value in values))

    def to_pyspark(self) -> Any:
        from pyspark.sql import types

        arguments = [value if isinstance(value, int) else value.to_pyspark() for value in self.arguments]
        return getattr(types, self.name)(*arguments)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.arguments))})"


def struct_type(fields: Mapping[str, tuple[Any, bool]]) -> Any:
    """A `StructType` from `{name: (pyspark type, nullable)}`."""
    from pyspark.sql.types import StructField, StructType

    return StructType([StructField(name, kind, nullable) for name, (kind, nullable) in fields.items()])


def spark_row(values: Mapping[str, Any]) -> Any:
    from pyspark.sql import Row

    return Row(*values)(*values.values())
