"""Training on the TensorFlow back end."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.collectives.horovod_tensorflow import open_tensorflow_collectives
from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.launch.gpus import choose_gpu
from horovod_spark_ext.launch.worker_context import WorkerContext
from horovod_spark_ext.training.compression import Compression
from horovod_spark_ext.training.job import Job


@contextmanager
def open_tensorflow(job: Job, context: WorkerContext) -> Iterator[Engine]:
    gpus = tf.config.list_physical_devices("GPU")
    if gpus and not context.in_driver:
        index = choose_gpu(context, len(gpus) if job.use_gpu else 0)
        tf.config.set_visible_devices([] if index is None else gpus[index], "GPU")
        if index is not None:  # Another worker may share it, and TensorFlow would take all its memory.
            tf.config.experimental.set_memory_growth(gpus[index], True)
    device = keras.device("cpu:0") if gpus and context.in_driver and not job.use_gpu else nullcontext()
    with open_tensorflow_collectives(job.collective, context) as collectives, device:
        if not context.in_driver:
            # A traced op keeps the seed that it was traced with, so this cannot be done for each epoch.
            tf.random.set_seed((job.run.seed + context.rank) % 2**31)
        yield _TensorFlow(collectives, half=job.compression is Compression.fp16)


class _TensorFlow(Engine):
    def __init__(self, collectives: Collectives, *, half: bool) -> None:
        self.collectives = collectives
        self._half = half

    def adopt(self, model: Any) -> None:
        if self.collectives.size > 1:
            model.jit_compile = False  # XLA cannot hold an op that runs between processes.

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def average(self, gradients: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        used = np.array([gradient is not None for gradient in gradients], np.int64)
        if tf.executing_eagerly():
            # Only without a graph can ranks differ in which variables get a gradient.
            used = self.collectives.allreduce(used, "max").numpy()
        means = [None] * len(gradients)
        if not (positions := np.flatnonzero(used).tolist()):
            return means
        dtype = "float64" if any(variables[index].dtype == "float64" for index in positions) else "float32"
        sizes = [int(np.prod(variables[index].shape)) for index in positions]
        flat = [
            tf.zeros([size], dtype) if gradients[index] is None else _flat(gradients[index], size, dtype)
            for index, size in zip(positions, sizes, strict=True)
        ]
        # Dividing first keeps a sum of 16-bit floats in range.
        buffer = tf.concat(flat, 0) / self.collectives.size
        buffer = self.collectives.allreduce(tf.cast(buffer, tf.float16) if self._half else buffer)
        for index, mean in zip(positions, tf.split(buffer, sizes), strict=True):
            means[index] = tf.reshape(tf.cast(mean, variables[index].dtype), variables[index].shape)
        return means

    def total(self, values: Any) -> Any:
        return np.asarray(self.collectives.allreduce(values))

    def step(self, function: Callable[[Any], Any], data: Any) -> Any:
        with self.collectives.time_limit():
            return function(iter([data]))

    def stand_ins(self, data: Any) -> Any:
        # Not a generator: TensorFlow would then have glibc give freed memory back after every step.
        options = tf.data.Options()
        options.autotune.enabled = False
        return tf.data.Dataset.from_tensors((np.zeros(1, np.float32),)).repeat().with_options(options)

    def seed(self, seed: int) -> None:
        """Keras's layers draw from their own generators here."""

    def random_state(self) -> list[Any]:
        return []

    def set_random_state(self, state: Sequence[Any]) -> None:
        """That of ``tf.random``'s ops lies in their kernels, out of reach."""


def _flat(gradient: Any, size: int, dtype: str) -> Any:
    # An embedding's gradient comes as slices, which this makes dense.
    return tf.reshape(tf.cast(tf.convert_to_tensor(gradient), dtype), [size])
