"""Operations that every worker takes part in, behind one interface."""

from horovod_spark_ext.collectives.base import Collectives

__all__ = ["Collectives"]
