"""Finds a model's optimizers, sets and scales their rates, and finishes their gradient accumulation."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import layers_in, overrides


def applied_optimizers(model: Any) -> list[Any]:
    """The optimizers that ``train_step`` may hand gradients to. A custom one may have several."""
    found: dict[int, Any] = {}
    for value in vars(model).values():
        many = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        found.update({id(each): each for each in (value, *many) if isinstance(each, keras.Optimizer)})
    return list(found.values())


def averaged_optimizers(model: Any) -> list[Any]:
    """``applied_optimizers``, and those of the models inside, which a custom ``train_step`` may use too."""
    layers = layers_in(model) if overrides(model, "train_step") else [model]
    return list({id(each): each for layer in layers for each in applied_optimizers(layer)}.values())


def rated_optimizers(model: Any) -> list[Any]:
    """All of a model's optimizers that have a learning rate."""
    found = [each for outer in averaged_optimizers(model) for each in inner_optimizers(outer)]
    return list({id(each): each for each in found}.values())


def inner_optimizers(optimizer: Any) -> list[Any]:
    """The optimizers that have a learning rate, under loss scaling and ``MultiOptimizer``."""
    if optimizer is None:
        return []
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def rate_of(optimizer: Any) -> float | None:
    """The optimizer's learning rate, or None if that is a schedule."""
    rate = optimizer.learning_rate
    return float(rate.numpy()) if isinstance(rate, keras.Variable) else None


def scale_velocity(optimizer: Any, factor: float) -> None:
    """Scale the velocity of SGD and RMSprop. It includes the rate, so a new rate would act only slowly."""
    if isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop) and factor != 1:
        for variable in internals.velocities(optimizer):
            variable.assign(variable * factor)


def set_learning_rate(model: Any, rate: float) -> None:
    """Give the model's optimizers ``rate``. In a ``MultiOptimizer`` the highest gets it, and ratios are kept.

    Raises:
        ValueError: If an optimizer has a schedule, or if it is not clear which of several is meant.
    """
    optimizers = rated_optimizers(model)
    rates = [own for own in map(rate_of, optimizers) if own is not None]
    if len(rates) < len(optimizers):
        raise ValueError(
            "learning_rate cannot replace the optimizer's schedule, which has rates of its own. Leave one of "
            "the two out. A LearningRateScheduler callback can vary the rate from learning_rate on."
        )
    if not rates or (len(set(rates)) > 1 and len(averaged_optimizers(model)) > 1):
        found = ", ".join(f"{each.name} at {own:g}" for each, own in zip(optimizers, rates, strict=True))
        raise ValueError(
            f"learning_rate is one number, but the model's optimizers are: {found or 'none'}. Give them all "
            "the same rate, which learning_rate then replaces, or leave learning_rate out."
        )
    for optimizer, own in zip(optimizers, rates, strict=True):
        optimizer.learning_rate = rate * (own / max(rates)) if any(rates) else rate
        if own and optimizer.built:
            scale_velocity(optimizer, (rate_of(optimizer) or 0.0) / own)


@keras.saving.register_keras_serializable("horovod_spark_ext")
class ScaledSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A multiple of a schedule, or of a function that takes no step."""

    def __init__(self, schedule: Any, factor: float) -> None:
        self.schedule = (
            keras.saving.deserialize_keras_object(schedule) if type(schedule) is dict else schedule
        )
        self.factor = factor
        # The steps that the optimizer has counted to fill partial groups of gradients, and never took.
        self.skipped = keras.Variable(0, dtype="int32", trainable=False)

    def __call__(self, step: Any) -> Any:
        if not isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule):
            return self.schedule() * self.factor
        step = keras.ops.convert_to_tensor(step)
        return self.schedule(step - keras.ops.cast(self.skipped, step.dtype)) * self.factor

    def get_config(self) -> dict[str, Any]:
        return {"schedule": keras.saving.serialize_keras_object(self.schedule), "factor": self.factor}


class LearningRates:
    """Multiplies a model's learning rates by ``factor`` during a fit, and carries them from fit to fit.

    Make it while the optimizers have the user's rates. Then load the checkpoint's weights inside ``loading``,
    and call ``load_state_dict``, with an empty state if the run has no checkpoint.
    """

    def __init__(self, model: Any, factor: int, saved: Mapping[str, Any]) -> None:
        self._model, self._factor, self._optimizers = model, factor, rated_optimizers(model)
        self._given = self._rates()
        earlier = saved.get("given_rates", [])  # What the user gave to the fit that wrote the checkpoint.
        self._earlier = earlier if len(earlier) == len(self._given) else []
        self._schedules: dict[int, ScaledSchedule] = {}

    @contextmanager
    def loading(self) -> Iterator[int]:
        """Let a schedule take the place of a number, or the reverse. Yields the variables that this adds."""
        with ExitStack() as hooks:
            added = 0
            for optimizer, rate, earlier in zip(self._optimizers, self._given, self._earlier, strict=False):
                if (rate is None) != (earlier is None) and optimizer in applied_optimizers(self._model):
                    load = functools.partial(_load_with_rate, optimizer.load_own_variables, rate)
                    hooks.enter_context(internals.replaced(optimizer, "load_own_variables", load))
                    added += -1 if rate is None else 1
            yield added

    @contextmanager
    def unscaled(self) -> Iterator[None]:
        """Within the block the optimizers have the rates that are saved or returned."""
        with ExitStack() as undo:
            for optimizer in self._optimizers:
                if (schedule := self._schedules.get(id(optimizer))) is not None:
                    undo.callback(setattr, optimizer, "learning_rate", schedule)
                    optimizer.learning_rate = schedule.schedule
                elif (rate := rate_of(optimizer)) is not None:
                    undo.callback(setattr, optimizer, "learning_rate", rate)
                    optimizer.learning_rate = rate / self._factor
            yield

    def skip(self, optimizer: Any, steps: int) -> None:
        """Keep the optimizer's schedule where it is, after its count has been moved by ``steps``."""
        if (schedule := self._schedules.get(id(optimizer))) is not None:
            schedule.skipped.assign_add(steps)

    def state_dict(self) -> dict[str, Any]:
        schedules = (self._schedules.get(id(each)) for each in self._optimizers)
        skipped = [0 if each is None else int(each.skipped.numpy()) for each in schedules]
        # Dividing a rate for the file and multiplying it again can change its last bit, so "rates" is scaled.
        return {"rates": self._rates(), "given_rates": self._given, "skipped_steps": skipped}

    def load_state_dict(self, state: Mapping[str, Any], lr_factor: float, *, may_have_moved: bool) -> None:
        """Go on from the checkpoint's rates, scaled for this fit. One that the user has changed since wins.

        ``lr_factor`` is this fit's factor divided by the checkpoint's. An older checkpoint has only the
        latest rate, which was the user's unless it ``may_have_moved``.
        """
        before, changed = self._earlier or (self._given if may_have_moved else self._rates()), set()
        for optimizer, rate, earlier in zip(self._optimizers, self._given, before, strict=True):
            if rate is not None and (earlier is None or not math.isclose(rate, earlier, rel_tol=1e-6)):
                if latest := rate_of(optimizer):
                    scale_velocity(optimizer, rate / latest)
                optimizer.learning_rate = rate
                changed.add(id(optimizer))
        self._optimizers = rated_optimizers(self._model)  # A first step may have made more.
        scaled = dict(enumerate(state.get("rates", ()) if lr_factor == 1 else ()))
        for index, optimizer in enumerate(self._optimizers):
            if (rate := rate_of(optimizer)) is not None:
                saved = None if id(optimizer) in changed else scaled.get(index)
                optimizer.learning_rate = rate * self._factor if saved is None else saved
            elif self._factor != 1 or optimizer.gradient_accumulation_steps:
                # `learning_rate` gives the schedule's present value, and only the config gives the schedule.
                schedule = ScaledSchedule(optimizer.get_config()["learning_rate"], self._factor)
                optimizer.learning_rate = self._schedules[id(optimizer)] = schedule
        for optimizer, steps in zip(self._optimizers, state.get("skipped_steps", ()), strict=False):
            if int(internals.step_counter(optimizer).numpy()):  # One that starts afresh has skipped nothing.
                self.skip(optimizer, steps)

    def _rates(self) -> list[float | None]:
        return [rate_of(each) for each in self._optimizers]


def _load_with_rate(load: Any, rate: float | None, store: Any) -> None:
    values = [store[str(index)] for index in range(len(store.keys()))]
    if rate is None:
        del values[internals.RATE_POSITION]
    else:
        values.insert(internals.RATE_POSITION, rate)
    load({str(index): value for index, value in enumerate(values)})


class Accumulation:
    """Makes an update of a last, partial group of accumulated gradients, which Keras would leave unused.

    Make it before ``TrainSteps``, since what an optimizer holds is already the ranks' mean.
    """

    def __init__(self, model: Any, rates: LearningRates, passes: int) -> None:
        self._model, self._rates, self._passes = model, rates, passes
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

    def end_epoch(self, *, is_last: bool) -> None:
        """Update by the mean of the gradients that are held, if there are any, and begin a new group."""
        # The optimizer's own gradient_accumulation_steps runs on from epoch to epoch, as in Keras's fit.
        for optimizer, apply, trained in self._optimizers if is_last or self._passes > 1 else ():
            counter, size = internals.step_counter(optimizer), optimizer.gradient_accumulation_steps
            steps = int(counter.numpy())
            updates, held = divmod(steps, size)
            if not held or not trained:
                continue
            # A gradient of 0 ends a group of `held` steps, and the optimizer's count of updates stays right.
            last_step = (updates + 1) * held - 1
            variables = list(trained.values())
            counter.assign(last_step)
            self._rates.skip(optimizer, last_step - (steps - 1))
            with internals.replaced(optimizer, "gradient_accumulation_steps", held):
                apply([keras.ops.zeros(each.shape, each.dtype) for each in variables], variables)
            counter.assign((updates + 1) * size)
            self._rates.skip(optimizer, (updates + 1) * size - (last_step + 1))


def _refuse(name: str, passes: int, *args: Any, **kwargs: Any) -> None:
    raise ValueError(
        f"backward_passes_per_step={passes} cannot be applied to the optimizer {name!r} of a model inside "
        f"this one, which is already built. Give that optimizer gradient_accumulation_steps={passes}."
    )
