"""Which layers are frozen. Callbacks may change that, and a resumed fit must find it as they left it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras

from horovod_spark_ext.keras.configs import freeze, layers_in


class Freezing:
    """Make it before any callback runs. ``saved`` is the ``state()`` of the fit that this one finishes."""

    def __init__(self, model: Any, saved: Mapping[str, Any]) -> None:
        self._model, self._saved = model, saved
        self.given = [bool(each.trainable) for each in model.weights]  # The optimizer is built for these.
        self._at_first_step: list[bool] | None = saved.get("at_first_step")
        self._has_stepped = False

    def state(self) -> dict[str, Any]:
        return {"now": self._flags(), "at_first_step": self._at_first_step}

    def restore(self) -> None:
        if self._saved:
            freeze(self._model, self._saved["now"])

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Around a training step. A graph keeps the flags with which it was traced, in the fit's first."""
        if self._has_stepped:
            yield
            return
        self._has_stepped, now = True, self._flags()
        self._at_first_step = self._at_first_step or now
        if keras.config.backend() == "tensorflow" and not self._model.run_eagerly:
            freeze(self._model, self._at_first_step)
        yield
        freeze(self._model, now)

    def _flags(self) -> list[bool]:
        return [bool(each.trainable) for each in layers_in(self._model)]
