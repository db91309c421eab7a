"""Training on the TensorFlow back end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from horovod_spark_ext.collectives import Compression
from horovod_spark_ext.collectives.tensorflow_engines import open_tensorflow_collectives
from horovod_spark_ext.keras.inputs import as_tensors
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.runtime.worker_context import WorkerContext, choose_gpu, require_gpu
from horovod_spark_ext.training.feed import one_ahead
from horovod_spark_ext.training.job import Job

# The kinds of gradient. One that is dense on any rank is dense on all.
_UNUSED, _SLICES, _DENSE = range(3)
# A compressed gradient's largest entry. The greatest float16 is just under twice as much.
_HALF_PEAK = 2.0**15


@contextmanager
def open_engine(job: Job, context: WorkerContext) -> Iterator[Callable[[Any], Replicas]]:
    """Choose this worker's device, and join the other workers. Yields what makes a model their replica."""
    gpus = tf.config.list_physical_devices("GPU")
    if job.use_gpu:
        require_gpu(context, len(gpus), "TensorFlow", is_cpu_build=not tf.test.is_built_with_gpu_support())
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
        gpu = own_gpu() if job.use_gpu else None
        yield partial(_TensorFlowReplicas, collectives=collectives, compression=job.compression, gpu=gpu)


def own_gpu() -> str | None:
    """The name of the GPU on which TensorFlow places its ops."""
    return next((each.name for each in tf.config.list_logical_devices("GPU")), None)


class _TensorFlowReplicas(Replicas):
    collectives: Any  # Either of TensorFlow's engines, which both have `allgather`.

    def __init__(self, model: Any, collectives: Any, compression: Compression, gpu: str | None) -> None:
        super().__init__(model, collectives, compression)
        self._gpu = gpu

    @property
    def is_on_gpu(self) -> bool:
        return self._gpu is not None

    def sent_ahead(self, batches: Iterable[Any]) -> Iterator[Any]:
        def copy_tensor(tensor: Any) -> Any:
            is_dense_numbers = isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string
            return tf.identity(tensor) if is_dense_numbers else tensor

        def send(batch: Any) -> Any:
            with tf.device("/CPU:0"):
                on_host = as_tensors(batch)
            with tf.device(self._gpu):  # TensorFlow has a stream of its own for such copies.
                return keras.tree.map_structure(copy_tensor, on_host)

        with ThreadPoolExecutor(1, "copy-to-gpu") as thread:
            yield from one_ahead(send, batches, thread)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def average_gradients(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        # Keras's optimizers square and clip an embedding's slices before they add up those of one id. So a
        # dense gradient would give other weights than one process gets.
        is_sliced = [isinstance(each, tf.IndexedSlices) for each in gradients]
        kinds = np.where([each is None for each in gradients], _UNUSED, np.where(is_sliced, _SLICES, _DENSE))
        if tf.executing_eagerly():
            # Only without a graph can ranks differ in which variables get a gradient.
            kinds = np.asarray(self.collectives.allreduce(kinds.astype(np.int64), "max"))
        means: dict[int, Any] = {}
        for kind, average in ((_SLICES, self._gather_slices), (_DENSE, self._average_dense)):
            if chosen := np.flatnonzero(kinds == kind).tolist():
                own = average([gradients[i] for i in chosen], [variables[i] for i in chosen], factor)
                means.update(zip(chosen, own, strict=True))
        return [means.get(index) for index in range(len(gradients))]

    def add_gradient(self, total: Any, gradient: Any, factor: float) -> Any:
        parts = [each for each in (total, gradient) if each is not None]
        if gradient is None or not all(isinstance(each, tf.IndexedSlices) for each in parts):
            dense = (None if each is None else tf.convert_to_tensor(each) for each in (total, gradient))
            return total if gradient is None else super().add_gradient(next(dense), next(dense), factor)
        values = tf.concat([*(each.values for each in parts[:-1]), gradient.values * factor], 0)
        return tf.IndexedSlices(values, tf.concat([each.indices for each in parts], 0), gradient.dense_shape)

    def _average_dense(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        dtype, sizes = _widest(variables), [int(np.prod(each.shape)) for each in variables]
        flat = [
            tf.zeros([size], dtype) if each is None else _flat(each, size, dtype)
            for each, size in zip(gradients, sizes, strict=True)
        ]
        share = tf.cast(tf.convert_to_tensor(factor), dtype) / tf.cast(self.size, dtype)
        if self._half:
            totals = self._sum_in_16_bits([each * share for each in flat], sizes)
        else:
            totals = tf.split(self.collectives.allreduce(tf.concat(flat, 0) * share), sizes)
        pairs = zip(totals, variables, strict=True)
        return [tf.reshape(tf.cast(total, variable.dtype), variable.shape) for total, variable in pairs]

    def _sum_in_16_bits(self, flat: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """Each tensor is scaled by its largest entry on any rank, so it neither overflows nor vanishes."""
        peaks = self.collectives.allreduce(tf.stack([tf.reduce_max(tf.abs(each)) for each in flat]), "max")
        peaks, limit = tf.unstack(peaks, len(flat)), _HALF_PEAK / self.size
        scaled = [tf.math.divide_no_nan(each, peak) * limit for each, peak in zip(flat, peaks, strict=True)]
        totals = tf.split(self.collectives.allreduce(tf.cast(tf.concat(scaled, 0), tf.float16)), sizes)
        return [tf.cast(each, peak.dtype) / limit * peak for each, peak in zip(totals, peaks, strict=True)]

    def _gather_slices(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        """For each variable, every rank's slices in one list. A rank that did not use one has None for it."""
        ranks, dtype = self.size, _widest(variables)
        ids = [tf.cast([] if each is None else each.indices, tf.int64) for each in gradients]
        values = [_flat([] if each is None else each.values, -1, dtype) for each in gradients]
        share = tf.cast(tf.convert_to_tensor(factor), dtype) / ranks
        # Three messages carry them all. They come rank by rank, and within a rank variable by variable.
        lengths = self.collectives.allgather(tf.stack([tf.size(each, tf.int64) for each in ids]))
        widths = tf.constant([np.prod(each.shape[1:]) for each in variables] * ranks, tf.int64)
        pieces = len(variables) * ranks
        ids = tf.split(self.collectives.allgather(tf.concat(ids, 0)), lengths, num=pieces)
        values = tf.split(
            self.collectives.allgather(tf.concat(values, 0) * share), lengths * widths, num=pieces
        )
        joined = []
        for index, variable in enumerate(variables):
            own = slice(index, None, len(variables))
            rows = tf.reshape(tf.cast(tf.concat(values[own], 0), variable.dtype), [-1, *variable.shape[1:]])
            joined.append(
                tf.IndexedSlices(rows, tf.concat(ids[own], 0), tf.constant(list(variable.shape), tf.int64))
            )
        return joined

    def placeholders(self, data: Any) -> Any:
        # Not a generator: TensorFlow would then have glibc give freed memory back after every step.
        options = tf.data.Options()
        options.autotune.enabled = False
        return tf.data.Dataset.from_tensors((np.zeros(1, np.float32),)).repeat().with_options(options)


def _widest(variables: Sequence[Any]) -> str:
    return "float64" if any(each.dtype == "float64" for each in variables) else "float32"


def _flat(gradient: Any, size: int, dtype: str) -> Any:
    return tf.reshape(tf.cast(tf.convert_to_tensor(gradient), dtype), [size])
