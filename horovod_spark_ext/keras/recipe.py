"""How to make a compiled copy of the user's model, in the driver or on a worker."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from horovod_spark_ext.keras import archive, internals
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.configs import overrides
from horovod_spark_ext.keras.optimizers import (
    applied_optimizers,
    averaged_optimizers,
    inner_optimizers,
    set_learning_rate,
)


@dataclass(frozen=True)
class Recipe:
    """A saved model, and what its copy must be compiled with."""

    archive: Archive
    arguments: bytes  # The estimator's arguments for `compile`.
    accumulation: int
    learning_rate: float | None  # It replaces the optimizer's own.
    # An optimizer's config leaves these out.
    optimizer_state: Sequence[Any]
    decay_exclusions: tuple[Sequence[int], Sequence[str]]

    @classmethod
    def of(
        cls,
        model: Any,
        saved: Archive,
        arguments: Mapping[str, Any],
        accumulation: int,
        learning_rate: float | None = None,
    ) -> Recipe:
        """Describe ``model``, as ``saved``, compiled with ``arguments``. It keeps its own for the others."""
        optimizer = arguments.get("optimizer", getattr(model, "optimizer", None))
        was_used = getattr(optimizer, "built", False)
        return cls(
            saved,
            archive.dumps(dict(arguments), model),
            accumulation,
            learning_rate,
            [variable.numpy() for variable in optimizer.variables] if was_used else [],
            internals.decay_exclusions(model, getattr(optimizer, "inner_optimizer", optimizer)),
        )

    def compiled(self) -> Any:
        """Make a compiled copy. Once that is built, pass it to ``build_optimizer``."""
        model = self.archive.load(compile=False)
        arguments = archive.loads(self.arguments, model)
        with self.archive.scope():
            if overrides(model, "compile_from_config") and not arguments:
                model = self.archive.load()
            else:
                inherited, objects = self.archive.compile_arguments(), self.archive.objects
                inherited.pop("steps_per_execution", None)
                if "loss" in arguments:
                    inherited.pop("loss_weights", None)
                self.archive.compile(model, _resolved(inherited, objects), _resolved(arguments, objects))
        model.steps_per_execution = 1  # Workers agree after every step, so steps cannot be run in groups.
        for optimizer in averaged_optimizers(model) if self.accumulation > 1 else ():
            # An inner model may bring a built optimizer. Accumulation refuses it only if a step uses it.
            if not optimizer.built or optimizer in applied_optimizers(model):
                self._accumulate(optimizer)
        if self.learning_rate is not None:
            set_learning_rate(model, self.learning_rate)
        return model

    def build_optimizer(self, model: Any) -> None:
        """Make the optimizer's variables, with the values that the user's had if they fit."""
        optimizer, variables = model.optimizer, model.trainable_variables
        if optimizer is None or optimizer.built or len(applied_optimizers(model)) > 1:
            return
        positions, names = self.decay_exclusions
        if positions or names:
            for each in inner_optimizers(optimizer):
                each.exclude_from_weight_decay([variables[position] for position in positions], list(names))
        optimizer.build(variables)
        if [each.shape for each in self.optimizer_state] == [tuple(v.shape) for v in optimizer.variables]:
            for variable, value in zip(optimizer.variables, self.optimizer_state, strict=True):
                variable.assign(value)
            if self.learning_rate is not None:  # The user's rate was among those values.
                set_learning_rate(model, self.learning_rate)

    def _accumulate(self, optimizer: Any) -> None:
        for each in inner_optimizers(optimizer):
            steps = each.gradient_accumulation_steps
            if each.built or steps not in (None, self.accumulation):
                raise ValueError(
                    f"backward_passes_per_step={self.accumulation} cannot be applied to the optimizer "
                    f"{each.name!r}, which has gradient_accumulation_steps={steps}. "
                    "Set it on the optimizer alone."
                )
            each.gradient_accumulation_steps = self.accumulation


def _resolved(arguments: Mapping[str, Any], objects: Mapping[str, Any]) -> dict[str, Any]:
    def resolve(value: Any) -> Any:
        # Keras looks among custom objects for a name in a config, but not for one given to `compile`.
        return objects.get(value, value) if isinstance(value, str) else _as_function(value)

    return {
        name: keras.tree.map_structure(resolve, value) if name in ("loss", "metrics") else value
        for name, value in arguments.items()
    }


def _as_function(value: Any) -> Any:
    """Wrap a ``functools.partial`` or a callable object, which Keras can run but not save."""
    if not callable(value) or inspect.isfunction(value) or hasattr(value, "get_config"):
        return value

    def function(y_true: Any, y_pred: Any) -> Any:
        return value(y_true, y_pred)

    function.__name__ = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    return function
