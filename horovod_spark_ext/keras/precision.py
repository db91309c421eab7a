"""``mixed_precision``: a float32 model computes in 16 bits for the length of a fit."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import keras

from horovod_spark_ext.keras.configs import is_subclassed, parts
from horovod_spark_ext.keras.internals import is_preprocessing, replaced
from horovod_spark_ext.keras.optimizers import applied_optimizers

_SCALER = keras.optimizers.LossScaleOptimizer
# Keras does not cast the weights of what these wrap.
_FOREIGN = (keras.layers.TorchModuleWrapper, keras.layers.TFSMLayer)


class Precision:
    """Makes a built model compute in ``dtype``. Whatever is saved or returned is the model as it was.

    ``x`` is a batch of inputs, on which the model must prove that it can. With no ``dtype`` nothing changes.
    """

    def __init__(self, model: Any, dtype: str | None, x: Any) -> None:
        self._model, self._dtype, self._policy = model, dtype, f"mixed_{dtype}"
        self._layers: list[Any] = []
        self._scaler: Any = None
        self._scale_variables: list[Any] = []
        if dtype is None:
            return
        self._layers = self._choose_layers()
        if dtype == "float16" and not isinstance(optimizer := model.optimizer, _SCALER):
            if applied_optimizers(model) != [optimizer]:
                raise self._refusal(
                    "loss scaling needs one optimizer, the one given to compile. Use 'bfloat16'"
                )
            self._scaler = _CheckedScaler(optimizer)
            # A user's optimizer may make its variables again at each call of `build`.
            with replaced(optimizer, "build", lambda _: None) if optimizer.built else nullcontext():
                self._scaler.build(model.trainable_variables)
            self._scale_variables = [self._scaler.dynamic_scale, self._scaler.step_counter]
        self._switch(mixed=True)
        try:
            model(x)
        except Exception as error:
            advice = "it fails in that type. Cast its constants to a layer's compute_dtype"
            raise self._refusal(f"{advice}. Keras said: {error}") from error

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._switch(mixed=False)
        try:
            yield
        finally:
            self._switch(mixed=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the loss scale, and the steps since it last changed."""
        return {"loss_scale": [each.numpy().item() for each in self._scale_variables] or None}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for variable, value in zip(self._scale_variables, state.get("loss_scale") or (), strict=False):
            variable.assign(value)

    def _switch(self, *, mixed: bool) -> None:
        if self._dtype is None:
            return
        vars(self._model).pop("call", None)
        if mixed:
            vars(self._model)["call"] = _with_float32_outputs(self._model.call)
        for layer in self._layers:
            layer.dtype_policy = self._policy if mixed else "float32"
        if self._scaler is not None:
            self._model.optimizer = self._scaler if mixed else self._scaler.inner_optimizer

    def _choose_layers(self) -> list[Any]:
        layers = _layers_of(self._model)
        for layer in filter(lambda each: each.trainable_weights, layers):
            if layer.dtype_policy.name not in ("float32", self._policy):
                raise self._refusal(
                    f"{layer.name!r} has the dtype policy {layer.dtype_policy.name!r}. Build it in float32, "
                    "or leave mixed_precision out"
                )
        if any(layer.dtype_policy.name == self._policy for layer in layers):
            return []  # The user has said which layers.
        exact = {id(each) for layer in layers for each in _ahead_of_exact_inputs(layer)}
        able = [
            layer
            for layer in layers
            if layer.dtype_policy.name == "float32"
            and id(layer) not in exact
            and not _is_graph(layer)
            and (isinstance(layer, keras.layers.Embedding) or not _needs_exact_inputs(layer))
        ]
        # A softmax or a regression's last sum loses too much in 16 bits.
        last = {id(each) for layer in _output_layers(self._model) for each in _layers_of(layer)}
        inner = [layer for layer in able if id(layer) not in last]
        chosen = inner if any(layer.weights for layer in inner) else able
        if not any(layer.weights for layer in chosen):
            raise self._refusal("none of its weights are in a layer that Keras can cast. Leave it out")
        return chosen

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"mixed_precision={self._dtype!r} cannot be applied to the model {self._model.name!r}: {reason}."
        )


class _CheckedScaler(_SCALER):  # type: ignore[misc, valid-type]
    """Refuses the gradients of a loss that was never scaled. Dividing them would silently stop training."""

    _has_scaled = False

    def scale_loss(self, loss: Any) -> Any:
        self._has_scaled = True
        return super().scale_loss(loss)

    def apply(self, grads: Any, trainable_variables: Any = None) -> Any:
        if not self._has_scaled:
            raise ValueError(
                "mixed_precision='float16' needs loss scaling, but the model's train_step does not scale its "
                "loss. Take the gradients of self.optimizer.scale_loss(loss), or use 'bfloat16'."
            )
        return super().apply(grads, trainable_variables)


def _layers_of(layer: Any) -> list[Any]:
    return [each for each in parts(layer) if isinstance(each, keras.Layer)]


def _is_graph(layer: Any) -> bool:
    """Tell whether it is a model that only connects layers, and so must hand its inputs on as they are."""
    return isinstance(layer, keras.Model) and not is_subclassed(layer)


def _needs_exact_inputs(layer: Any) -> bool:
    """Tell whether it takes ids or raw values, which 16 bits would round, or holds a layer that does."""
    return any(
        isinstance(each, (keras.layers.Embedding, *_FOREIGN)) or is_preprocessing(each)
        for each in _layers_of(layer)
    )


def _ahead_of_exact_inputs(model: Any) -> list[Any]:
    """List the layers without weights that may pass such values on, as ``Flatten`` before ``Embedding``."""
    if not isinstance(model, keras.Model):
        return []
    needy = [index for index, layer in enumerate(model.layers) if _needs_exact_inputs(layer)]
    ahead = model.layers[: max(needy, default=0)] if _is_graph(model) else model.layers * bool(needy)
    return [each for layer in ahead if not layer.weights for each in _layers_of(layer)]


def _output_layers(layer: Any) -> list[Any]:
    if not _is_graph(layer):
        return [] if isinstance(layer, keras.Model) else [layer]
    if isinstance(layer, keras.Sequential):
        last = layer.layers[-1:]
    else:
        last = [each for each in layer.layers if each.name in layer.output_names]
    return [each for outer in last for each in _output_layers(outer)]


def _with_float32_outputs(call: Any) -> Any:
    def widen(value: Any) -> Any:
        is_tensor = keras.ops.is_tensor(value)
        is_narrow = is_tensor and keras.backend.standardize_dtype(value.dtype) in ("float16", "bfloat16")
        return keras.ops.cast(value, "float32") if is_narrow else value

    @functools.wraps(call)
    def widened(*args: Any, **kwargs: Any) -> Any:
        return keras.tree.map_structure(widen, call(*args, **kwargs))

    return widened
