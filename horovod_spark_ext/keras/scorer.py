"""A Keras network in ``transform``. Importing this does not import Keras, whose back end is set first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.training.shapes import Shape

if TYPE_CHECKING:
    from horovod_spark_ext.keras.predictor import Predictor


@dataclass
class KerasScorer(Scorer):
    settings: Settings
    archive: bytes = field(repr=False)
    features: Sequence[str]
    labels: Sequence[str]
    input_shapes: Sequence[Sequence[int] | None] | None
    by_position: bool = False
    gpu_of: WorkerContext | None = None

    def take_gpu(self, context: WorkerContext) -> None:
        self.gpu_of = context

    def __call__(self, features: Mapping[str, Array]) -> Sequence[Array]:
        with self.settings.applied():
            return self._predictor(features)

    def likely_shapes(self) -> Sequence[Shape | None]:
        with self.settings.applied():
            shapes = self._predictor.inputs.row_shapes
        return [None if shape is None else tuple(length or 1 for length in shape) for shape in shapes]

    @cached_property
    def _predictor(self) -> Predictor:
        from horovod_spark_ext.keras.predictor import Predictor

        archive = pickling.load_payload(self.archive)
        return Predictor(
            archive, self.features, self.labels, self.input_shapes, self.gpu_of, by_position=self.by_position
        )
