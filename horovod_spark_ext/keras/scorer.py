"""Carries the driver's Keras configuration to other processes, and scores under it.

Importing this module does not import Keras, because the back end must be set first.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.training.shapes import Shape

BACKENDS = ("tensorflow", "torch")


@dataclass(frozen=True)
class Settings:
    backend: str
    floatx: str
    dtype_policy: str
    x64_mode: str

    @classmethod
    def current(cls, floatx: str | None = None) -> Settings:
        import keras

        config = keras.config
        if config.backend() not in BACKENDS:
            raise ValueError(
                f"Keras has the {config.backend()!r} back end, and horovod_spark_ext works with "
                f"{list(BACKENDS)}. Set KERAS_BACKEND to one of those before importing keras."
            )
        return cls(config.backend(), floatx or config.floatx(), config.dtype_policy().name, config.x64_mode())

    def import_keras(self) -> None:
        """Import Keras with this back end. A process cannot change it afterwards."""
        if "keras" not in sys.modules:
            os.environ["KERAS_BACKEND"] = self.backend
            # A task has no log of its own for TensorFlow's notices.
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
            # Spark tells a task its cores in this variable, which TensorFlow does not read.
            if "OMP_NUM_THREADS" in os.environ:
                os.environ.setdefault("TF_NUM_INTRAOP_THREADS", os.environ["OMP_NUM_THREADS"])
        import keras

        if keras.config.backend() != self.backend:
            raise RuntimeError(
                f"The driver's Keras has the {self.backend!r} back end, but this Python process had already "
                f"imported Keras with {keras.config.backend()!r}. Set spark.executorEnv.KERAS_BACKEND="
                f"{self.backend}, or spark.python.worker.reuse=false if one session must use both."
            )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Use these settings in the block. The process may be the driver, or serve another model next."""
        self.import_keras()
        from keras import config

        with ExitStack() as undo:
            for own, wanted, choose in (
                (config.dtype_policy().name, self.dtype_policy, config.set_dtype_policy),
                (config.floatx(), self.floatx, config.set_floatx),
                (config.x64_mode(), self.x64_mode, config.set_x64_mode),
            ):
                if own != wanted:
                    choose(wanted)
                    undo.callback(choose, own)
            yield


@dataclass
class KerasScorer(Scorer):
    """Calls a ``Predictor``, which stays pickled until Keras is imported with the driver's back end."""

    settings: Settings
    make_predictor: bytes = field(repr=False)  # A pickled function of `gpu_of`.
    gpu_of: WorkerContext | None = None

    def take_gpu(self, context: WorkerContext) -> None:
        self.gpu_of = context

    def __call__(self, features: Mapping[str, Array]) -> Sequence[Array]:
        with self.settings.applied():
            return list(self._predictor(features))

    def likely_shapes(self) -> Sequence[Shape | None]:
        with self.settings.applied():
            shapes = self._predictor.inputs.row_shapes
        return [None if shape is None else tuple(length or 1 for length in shape) for shape in shapes]

    @cached_property
    def _predictor(self) -> Any:
        return pickling.load_payload(self.make_predictor)(self.gpu_of)
