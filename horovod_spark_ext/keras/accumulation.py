"""Makes an update of the last, partial group of accumulated gradients, which Keras would leave unused."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from keras import ops

from horovod_spark_ext.keras.optimizers import LearningRates, rated_optimizers
from horovod_spark_ext.keras.patching import replaced


class Accumulation:
    """Make it before gradients are averaged over ranks: what an optimizer holds is their mean already."""

    def __init__(self, model: Any, rates: LearningRates, passes: int) -> None:
        self._model, self._rates = model, rates
        # Each optimizer, its own `apply`, and the variables that have had a gradient from it, by their id.
        self._optimizers: list[tuple[Any, Any, dict[int, Any]]] = []
        for optimizer in rated_optimizers(model):
            if optimizer.gradient_accumulation_steps:
                trained: dict[int, Any] = {}
                self._optimizers.append((optimizer, optimizer.apply, trained))
                optimizer.apply = functools.partial(self._apply, optimizer.apply, trained)
            elif passes > 1:
                optimizer.apply = functools.partial(_refuse, optimizer.name, passes)

    def _apply(
        self, apply: Any, trained: dict[int, Any], grads: Sequence[Any], trainable_variables: Any = None
    ) -> Any:
        variables = list(trainable_variables or self._model.trainable_variables)
        pairs = zip(grads, variables, strict=False)
        trained.update({id(variable): variable for gradient, variable in pairs if gradient is not None})
        return apply(grads, None if trainable_variables is None else variables)

    def finish_group(self) -> None:
        """Update by the mean of the gradients that are held, if there are any, and begin a new group."""
        for optimizer, apply, trained in self._optimizers:
            counter, size = optimizer.variables[0], optimizer.gradient_accumulation_steps  # It counts steps.
            steps = int(counter.numpy())
            updates, held = divmod(steps, size)
            if not held or not trained:
                continue
            # A gradient of 0 ends a group of `held` steps, and the optimizer's count of updates stays right.
            last_step = (updates + 1) * held - 1
            variables = list(trained.values())
            counter.assign(last_step)
            self._rates.skip(optimizer, last_step - (steps - 1))
            with replaced(optimizer, "gradient_accumulation_steps", held):
                apply([ops.zeros(each.shape, each.dtype) for each in variables], variables)
            counter.assign((updates + 1) * size)
            self._rates.skip(optimizer, (updates + 1) * size - (last_step + 1))


def _refuse(name: str, passes: int, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"backward_passes_per_step={passes} cannot be applied to the optimizer {name!r} of a model inside "
        f"this one, which is already built. Give that optimizer gradient_accumulation_steps={passes}."
    )
