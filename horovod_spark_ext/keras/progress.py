"""What callbacks have learnt in a fit, such as a best score, which a checkpoint must keep for them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

# Keras's callbacks forget these in on_train_begin.
_ATTRIBUTES = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch", "_ema_weights_in_model")
_MONITORS = (
    keras.callbacks.EarlyStopping,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ReduceLROnPlateau,
)
_OWN = "state_dict"


class Progress:
    """Of Keras's callbacks, and of those that have ``state_dict`` and ``load_state_dict``."""

    def __init__(self, callbacks: Sequence[Any]) -> None:
        self._callbacks = callbacks
        # By these keys a later fit knows a callback, even if others were added.
        self.by_key: dict[str, Any] = {}
        for each in callbacks:
            if _is_keras_own(each) or _keeps_state(each) or hasattr(each, "filepath"):
                key = type(each).__name__
                key += f" {each.monitor} {each.mode}" if isinstance(each, _MONITORS) else ""
                while key in self.by_key:
                    key += "+"
                self.by_key[key] = each

    def state(self) -> dict[str, Any]:
        """Plain data, fit for JSON."""
        return {key: _state_of(each) for key, each in self.by_key.items()}

    def best_weights(self) -> dict[str, Any]:
        return {
            f"{key} {index}": weights
            for key, each in self.by_key.items()
            if getattr(each, "restore_best_weights", False)
            for index, weights in enumerate(each.best_weights or ())
        }

    def restore(self, state: Mapping[str, Any], best_weights: Mapping[str, Any], model: Any) -> None:
        for key, callback in self.by_key.items():
            for name, value in state.get(key, {}).items():
                if name != _OWN:
                    setattr(callback, name, value)
                elif _keeps_state(callback):
                    callback.load_state_dict(value)
            if getattr(callback, "restore_best_weights", False) and f"{key} 0" in best_weights:
                callback.best_weights = [best_weights[f"{key} {n}"] for n in range(len(model.weights))]

    def go_on(self, steps_of_fit: int, step: int) -> None:
        """Let the callbacks that write take up an interrupted fit, ``step`` steps into an epoch."""
        for each in self._callbacks:
            if isinstance(each, keras.callbacks.CSVLogger):
                each.append = True
            if isinstance(each, keras.callbacks.ModelCheckpoint) and isinstance(each.save_freq, int):
                # Keras has no public way to set its count of batches.
                each._batches_seen_since_last_saving = steps_of_fit % each.save_freq
                each._last_batch_seen = step - 1 if step else None


def _is_keras_own(callback: Any) -> bool:
    return isinstance(callback, (*_MONITORS, keras.callbacks.SwapEMAWeights))


def _keeps_state(callback: Any) -> bool:
    return hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")


def _state_of(callback: Any) -> dict[str, Any]:
    values = {name: getattr(callback, name, None) for name in _ATTRIBUTES if _is_keras_own(callback)}
    state = {name: np.asarray(value).item() for name, value in values.items() if value is not None}
    if _keeps_state(callback):

        def as_plain(value: Any) -> Any:
            if isinstance(value, np.ndarray | np.generic):
                return value.tolist()
            raise ValueError(
                f"{type(callback).__name__}.state_dict() holds a {type(value).__name__}, and a checkpoint "
                "keeps it as JSON. Return numbers, text, lists and dicts."
            )

        state[_OWN] = json.loads(json.dumps(callback.state_dict(), default=as_plain))
    return state
