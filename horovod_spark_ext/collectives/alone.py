"""Collectives for a single process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from horovod_spark_ext.collectives import Collectives


class Alone(Collectives):
    """The collectives of a process that reads a checkpoint outside any fit."""

    name, rank, size, local_rank = "alone", 0, 1, 0

    def close(self) -> None:
        """It has no connections."""

    def _allreduce(self, tensor: Any, op: str) -> Any:
        return tensor

    def _allgather_bytes(self, data: bytes) -> Sequence[memoryview]:
        return [memoryview(data)]
