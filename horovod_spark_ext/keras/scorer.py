"""Carries the driver's Keras configuration to other processes, and scores under it.

Importing this module does not import Keras, because the back end must be set first.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.worker_context import choose_gpu
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.training.shapes import Shape

BACKENDS = ("tensorflow", "torch")


@dataclass(frozen=True)
class Settings:
    """The parts of Keras's process-wide configuration that change what a network computes."""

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
    """Runs a saved network in inference mode."""

    settings: Settings
    archive: bytes = field(repr=False)  # It stays pickled until Keras is imported with the driver's back end.
    features: Sequence[str]
    labels: Sequence[str]
    input_shapes: Sequence[Sequence[int] | None] | None
    by_position: bool
    _step: Callable[[Any], Any] | None = None  # How a task predicts on TensorFlow, once it has tried a graph.
    _kind: str | None = None

    def __call__(self, batch: Mapping[str, Array]) -> list[Array]:
        with self.settings.applied():
            import keras

            from horovod_spark_ext.keras.inputs import as_tensors

            with keras.device(self._device):
                predicted = self._predict((as_tensors(self._inputs(batch)),))
            arrays = [keras.ops.convert_to_numpy(each) for each in self._in_order(predicted)]
        return [each.astype("float32") if each.dtype.name == "bfloat16" else each for each in arrays]

    def load(self) -> None:
        with self.settings.applied():
            _ = self._model

    def _in_order(self, predicted: Any) -> list[Any]:
        import keras

        from horovod_spark_ext.keras.inputs import output_slots

        flat: list[Any] = keras.tree.flatten(predicted)
        labels = self.labels or [""] * len(flat)  # With no names to go by, the network's order holds.
        if len(flat) != len(labels):  # `predict` explains.
            return flat
        return output_slots(self._model, predicted, labels, by_position=self.by_position).leaves

    def export_onnx(self, batch: Mapping[str, Array], path: Path) -> None:
        with self.settings.applied():
            import keras

            given, arguments = [], []
            for name, wanted in self._inputs.columns_of(self._inputs(batch)).items():
                dtype = "string" if wanted.dtype.kind == "O" else wanted.dtype.name
                given.append(
                    keras.Input(batch[name].shape[1:], dtype=dtype, name=f"input_{[*batch].index(name)}")
                )
                arguments.append(keras.ops.reshape(given[-1], (-1, *wanted.shape[1:])))
            outputs = self._in_order(self._model(self._inputs.slots.pack(arguments)))
            signature = [keras.InputSpec(each.dtype, each.shape, name=each.name) for each in given]
            keras.Model(given, outputs).export(str(path), "onnx", verbose=False, input_signature=[signature])

    def output_kind(self, batch: Mapping[str, Array]) -> str | None:
        if self._kind is None:
            with self.settings.applied():
                import keras

                from horovod_spark_ext.keras.classification import kind_by_network
                from horovod_spark_ext.keras.inputs import as_tensors

                with keras.device(self._device):  # The trial changes the weights, so it gets a copy.
                    copy = pickling.load_payload(self.archive).load(compile=False)
                    self._kind = kind_by_network(copy, as_tensors(self._inputs(batch)))
        return self._kind

    def likely_shapes(self) -> Sequence[Shape | None]:
        with self.settings.applied():
            shapes = self._inputs.slots.row_shapes
        return [None if shape is None else tuple(length or 1 for length in shape) for shape in shapes]

    @cached_property
    def _device(self) -> str:
        if self.settings.backend == "torch":
            from horovod_spark_ext.training.torch_worker import device_of

            # To torch, "cpu:0" is another device than "cpu", and a variable copied to it is a plain tensor.
            return "cpu" if self.gpu_of is None else str(device_of(self.gpu_of, use_gpu=True))
        import tensorflow as tf

        # TensorFlow would take every GPU's memory, in a process that Spark keeps alive.
        for gpu in (gpus := tf.config.get_visible_devices("GPU")):
            with suppress(RuntimeError, ValueError):  # It has already run, or the user has set a limit.
                tf.config.experimental.set_memory_growth(gpu, True)
        index = None if self.gpu_of is None else choose_gpu(self.gpu_of, len(gpus))
        return "cpu:0" if index is None else f"gpu:{index}"

    @cached_property
    def _model(self) -> Any:
        import keras

        with keras.device(self._device):
            return pickling.load_payload(self.archive).load(compile=False)

    @cached_property
    def _inputs(self) -> Any:
        from horovod_spark_ext.keras.inputs import Inputs

        return Inputs(self._model, self.features, self.input_shapes, by_position=self.by_position)

    def _predict(self, data: Any) -> Any:
        if self.settings.backend == "torch":
            import torch

            # predict_on_batch would narrow 64-bit inputs, and leaves torch's own layers in training mode.
            with torch.no_grad():
                return self._model.eval().predict_step(data)
        import tensorflow as tf
        from pyspark import TaskContext

        if TaskContext.get() is None:  # The driver only tries a few rows, which is not worth tracing a graph.
            return self._model.predict_step(data)
        if self._step is not None:  # All batches go the way of the first, since eager results can differ.
            return self._step(data)
        # TensorFlow fuses a dense layer with its ReLU, and that kernel turns NaN into a plausible 0. The
        # option is the process's, and setting it for each batch would cost as much as a small network.
        tf.config.optimizer.set_experimental_options({"remapping": False})
        step = tf.function(self._model.predict_step, reduce_retracing=True)
        try:
            predicted = step(data)
        except Exception:
            # A network that was trained with run_eagerly may have no graph. Any other error comes again here.
            step = self._model.predict_step
            predicted = step(data)
        self._step = step
        return predicted
