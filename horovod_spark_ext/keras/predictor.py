"""Runs a saved network on batches of columns, in inference mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import keras
from pyspark import TaskContext

from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.inputs import Inputs, Shapes, as_tensors, output_slots
from horovod_spark_ext.runtime.worker_context import WorkerContext, choose_gpu

# To torch, "cpu:0" is another device than "cpu", and a copy to it turns a variable into a plain tensor.
_CPU = "cpu" if keras.config.backend() == "torch" else "cpu:0"


class Predictor:
    def __init__(
        self,
        archive: Archive,
        features: Sequence[str],
        labels: Sequence[str],
        input_shapes: Shapes,
        by_position: bool,
        gpu_of: WorkerContext | None,
    ) -> None:
        if keras.config.backend() == "tensorflow":
            _spare_gpu_memory()
        self._device = _CPU if gpu_of is None else _device_of(gpu_of)
        with keras.device(self._device):
            self._model = archive.load(compile=False)
        self._labels, self._by_position = labels, by_position
        self._step: Callable[[Any], Any] | None = None
        self.inputs = Inputs(self._model, features, input_shapes, by_position=by_position)

    def __call__(self, features: Mapping[str, Any]) -> list[Any]:
        with keras.device(self._device):
            predicted = self._predict(as_tensors(self.inputs(features)))
        flat = keras.tree.flatten(predicted)
        if len(flat) == len(self._labels):  # If not, the caller explains.
            slots = output_slots(self._model, predicted, self._labels, by_position=self._by_position)
            flat = slots.unpack(predicted)
        arrays = map(keras.ops.convert_to_numpy, flat)
        return [each.astype("float32") if each.dtype.name == "bfloat16" else each for each in arrays]

    def _predict(self, x: Any) -> Any:
        if keras.config.backend() == "tensorflow":
            # The driver only tries a few rows for their shapes, which is not worth tracing a graph.
            return self._model.predict_step((x,)) if TaskContext.get() is None else self._in_graph(x)
        import torch

        # predict_on_batch would narrow 64-bit inputs, and leaves torch's own layers in training mode.
        with torch.no_grad():
            return self._model.eval().predict_step((x,))

    def _in_graph(self, x: Any) -> Any:
        """Predict in a graph if the first batch can. All go one way, since eager results can differ."""
        import tensorflow as tf

        if self._step is not None:
            return self._step((x,))
        # TensorFlow fuses a dense layer with its ReLU, and that kernel turns NaN into a plausible 0. The
        # option is the process's, and setting it for each batch would cost as much as a small network.
        tf.config.optimizer.set_experimental_options({"remapping": False})
        step = tf.function(self._model.predict_step, reduce_retracing=True)
        try:
            predicted = step((x,))
        except Exception:
            # A network that was trained with run_eagerly may have no graph. Any other error comes again here.
            step = self._model.predict_step
            predicted = step((x,))
        self._step = step
        return predicted


def _spare_gpu_memory() -> None:
    """Keep TensorFlow from taking every GPU's memory, in a process that Spark keeps alive."""
    import tensorflow as tf

    for gpu in tf.config.get_visible_devices("GPU"):
        with suppress(RuntimeError, ValueError):  # It has already run, or the user has set a limit.
            tf.config.experimental.set_memory_growth(gpu, True)


def _device_of(context: WorkerContext) -> str:
    if keras.config.backend() == "torch":
        from horovod_spark_ext.training.torch_worker import device_of

        return str(device_of(context, use_gpu=True))
    import tensorflow as tf

    index = choose_gpu(context, len(tf.config.get_visible_devices("GPU")))
    return _CPU if index is None else f"gpu:{index}"
