"""A model's optimizers, and the scaling of their learning rates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras


@keras.saving.register_keras_serializable("horovod_spark_ext")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A multiple of a schedule, or of a function that takes no step."""

    def __init__(self, schedule: Any, factor: float) -> None:
        self.schedule = (
            keras.saving.deserialize_keras_object(schedule) if type(schedule) is dict else schedule
        )
        self.factor = factor

    def __call__(self, step: Any) -> Any:
        by_step = isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule)
        return (self.schedule(step) if by_step else self.schedule()) * self.factor

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule), "factor": self.factor}


def applied_optimizers(model: Any) -> list[Any]:
    """The optimizers that ``train_step`` may hand gradients to. A custom one may have several."""
    found: dict[int, Any] = {}
    for value in vars(model).values():
        many = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        found.update({id(each): each for each in (value, *many) if isinstance(each, keras.Optimizer)})
    return list(found.values())


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that have a learning rate, under loss scaling and ``MultiOptimizer``."""
    if optimizer is None:
        return []
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


class LearningRates:
    """Multiplies a model's learning rates by ``factor``. Whatever is saved or returned is unscaled."""

    def __init__(self, model: Any, factor: int) -> None:
        self._factor = factor
        found = [each for outer in applied_optimizers(model) for each in inner_optimizers(outer)]
        self._optimizers = list({id(each): each for each in found}.values()) if factor != 1 else []
        self._schedules: dict[int, ScaledSchedule] = {}
        for optimizer in self._optimizers:
            if isinstance(optimizer.learning_rate, keras.Variable):
                optimizer.learning_rate = float(optimizer.learning_rate) * factor
            else:
                # `learning_rate` gives the schedule's present value, and only the config gives the schedule.
                schedule = ScaledSchedule(optimizer.get_config()["learning_rate"], factor)
                optimizer.learning_rate = self._schedules[id(optimizer)] = schedule

    def state(self) -> list[float | None]:
        """The scaled rates. Dividing one for the file and multiplying it again can change its last bit."""
        return [
            None if id(each) in self._schedules else float(each.learning_rate) for each in self._optimizers
        ]

    def restore(self, state: Sequence[float | None]) -> None:
        for optimizer, rate in zip(self._optimizers, state, strict=False):
            if rate is not None and id(optimizer) not in self._schedules:
                optimizer.learning_rate = rate

    @contextmanager
    def unscaled(self) -> Iterator[None]:
        scaled = [self._schedules.get(id(each)) or float(each.learning_rate) for each in self._optimizers]
        for optimizer, rate in zip(self._optimizers, scaled, strict=True):
            optimizer.learning_rate = rate / self._factor if isinstance(rate, float) else rate.schedule
        try:
            yield
        finally:
            for optimizer, rate in zip(self._optimizers, scaled, strict=True):
                optimizer.learning_rate = rate
