"""What differs between the ranks inside an epoch: random state, metric state and layers' statistics."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

# What `keras.random` draws from when it is given no seed. Keras has no public name for it.
from keras.src.random.seed_generator import global_seed_generator

from horovod_spark_ext.keras.archive import pack_arrays
from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.keras.replicas import Replicas, metric_variables, share_of
from horovod_spark_ext.training.fit_state import random_state, set_random_state

Part = Mapping[str, Any]


class RankState:
    """It is kept apart for each rank, since even a mean of the statistics would change the result."""

    def __init__(self, model: Any, engine: Engine, replicas: Replicas) -> None:
        self._model, self._engine, self._replicas = model, engine, replicas

    def seed(self, seed: int) -> None:
        """For an epoch. Left alone, dropout's generators would give every rank the same masks."""
        self._engine.seed(seed)
        states = self._generators()
        seeds = np.random.default_rng(seed).integers(2**30, size=len(states))
        for state, own in zip(states, seeds, strict=True):
            state.assign(np.array([own, 0], state.dtype))

    def gather(self) -> list[bytes]:
        """Every rank's part, as an ``.npz`` file. All ranks must call it."""
        differing = {id(each) for each in self._replicas.differing(self._model.non_trainable_weights)}
        variables = {
            **_named("generator", self._generators()),
            **_named("metric", metric_variables(self._model)),
            **{name: each for name, each in self._weights().items() if id(each) in differing},
        }
        arrays = {name: each.numpy() for name, each in variables.items()}
        arrays["random"] = np.frombuffer(json.dumps(random_state()).encode(), np.uint8)
        arrays |= _named("back end", self._engine.random_state())
        return self._engine.collectives.allgather_object(pack_arrays(arrays))

    def take_up(self, part: Part) -> None:
        """Go on as the rank that left ``part``."""
        self._assign(part, _named("generator", self._generators()), all_or_none=True)
        self._assign(part, _named("metric", metric_variables(self._model)), all_or_none=True)
        self._assign(part, self._weights(), all_or_none=False)
        if of_back_end := [part[name] for name in part if name.startswith("back end ")]:
            self._engine.set_random_state(of_back_end)
        set_random_state(json.loads(part["random"].tobytes()))

    def take_over(self, parts: Sequence[Part]) -> None:
        """Go on after another number of ranks, with their counts and the mean of their statistics."""
        metrics, weights, merged = _named("metric", metric_variables(self._model)), self._weights(), {}
        for name, variable in (metrics | weights).items():
            if name not in parts[0]:
                continue
            values = [part[name] for part in parts]
            if name in metrics:
                total = sum(share_of(variable, each, rank, len(parts)) for rank, each in enumerate(values))
                merged[name] = total * (variable.aggregation != "sum" or self._replicas.rank == 0)
            else:
                merged[name] = (
                    np.mean(values, 0) if keras.backend.is_float_dtype(variable.dtype) else values[0]
                )
        self._assign(merged, metrics, all_or_none=True)
        self._assign(merged, weights, all_or_none=False)

    def _generators(self) -> list[Any]:
        of_layers = [each for each in self._model.variables if each.name == "seed_generator_state"]
        return [*of_layers, global_seed_generator().state]

    def _weights(self) -> dict[str, Any]:
        return _named("weight", self._model.weights)

    @staticmethod
    def _assign(part: Part, variables: Mapping[str, Any], *, all_or_none: bool) -> None:
        """A fit may be finished with other metrics than it began with. They then count from here."""
        fitting = [
            name for name, each in variables.items() if name in part and np.shape(part[name]) == each.shape
        ]
        for name in () if all_or_none and len(fitting) < len(variables) else fitting:
            variables[name].assign(np.asarray(part[name]).astype(variables[name].dtype))


def lacks_metrics(model: Any, part: Part) -> bool:
    """Whether ``part`` has the state of metrics that only a step will build."""
    return f"metric {len(metric_variables(model))}" in part


@contextmanager
def global_generator_seeded(seed: int) -> Iterator[None]:
    """For the block only, since the process may be the driver."""
    python = random.getstate()  # Keras makes the generator at its first use, with a draw from this.
    state = global_seed_generator().state
    random.setstate(python)
    before = np.array(state.numpy())
    state.assign(np.array([seed % 2**30, 0], state.dtype))
    try:
        yield
    finally:
        state.assign(before)


def _named(kind: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{kind} {index}": value for index, value in enumerate(values)}
