"""The steps that Keras's ``fit`` runs, on batches that we draw for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any

import keras

from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.keras.patching import replaced

# A transformation that drops rows can give validation batches of every size.
_MAX_TRACES = 6


def untraced(model: Any, name: str) -> Callable[[Any], Any]:
    """The model's step of that name, without the ``tf.function`` that the user may have put around it."""
    step: Callable[[Any], Any] = getattr(model, name)
    if (function := getattr(getattr(type(model), name), "python_function", None)) is None:
        return step
    import tensorflow as tf

    # The step may branch on a tensor. Like tf.function, this leaves alone what it cannot convert.
    with suppress(Exception):
        function = tf.autograph.to_graph(function)
    return MethodType(function, model)


class Steps:
    """Keras's own compiled ``train_step`` or ``test_step``, as a function of one batch."""

    def __init__(
        self, model: Any, engine: Engine, phase: str, first: Any, step: Callable[[Any], Any] | None = None
    ) -> None:
        """``step`` is compiled in place of the model's, if it is given.

        If the ``first`` batch has several labels, this compiles once for each batch size. Keras weights each
        output's loss by the batch's static size, which a graph for several sizes lacks.
        """
        self._model, self._engine, self._phase = model, engine, phase
        # A tf.function of the user's may ask for XLA, which cannot hold an op that runs between processes.
        self._step = step or (untraced if engine.collectives.size > 1 else getattr)(model, f"{phase}_step")
        self._by_size = len(keras.tree.flatten(first[1:2])) > 1 and keras.config.backend() == "tensorflow"
        self._functions: dict[int | None, Callable[[Any], Any]] = {}
        self.stock = self._compile()

    def __call__(self, data: Any) -> Any:
        if not self._by_size:
            return self._engine.step(self.stock, data)
        rows = keras.tree.flatten(data)[0].shape[0]
        if rows not in self._functions:
            # All ranks must train in a graph or none, so only validation may fall back on eager steps.
            if self._phase == "test" and len(self._functions) == _MAX_TRACES:
                return self._step(data)
            self._functions[rows] = self._compile()
        return self._engine.step(self._functions[rows], data)

    def _compile(self) -> Callable[[Any], Any]:
        attribute = f"{self._phase}_function"
        installed = getattr(self._model, attribute)
        with replaced(self._model, f"{self._phase}_step", self._step):
            getattr(self._model, f"make_{attribute}")(force=True)
        function: Callable[[Any], Any] = getattr(self._model, attribute)
        setattr(self._model, attribute, installed)
        return function
