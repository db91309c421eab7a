"""Operations that every worker takes part in, behind one interface. Each engine has a module."""

from horovod_spark_ext.collectives.base import Collectives

__all__ = ["Collectives"]
