"""Keeps the ranks' copies of a model in agreement: their gradients, weights, statistics and metrics."""

from __future__ import annotations

import json
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.collectives import Collectives, Compression
from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.configs import snapshot
from horovod_spark_ext.training.fit_state import random_state, set_random_state


class Replicas(ABC):
    """This rank's copy of a model, among the others. All ranks must make the same calls in the same order.

    Each of Keras's back ends has a subclass, in a module of its own, so that a worker imports one library.
    """

    def __init__(self, model: Any, collectives: Collectives, compression: Compression) -> None:
        self.model, self.collectives = model, collectives
        self._half = compression is Compression.fp16
        self.rank, self.size = collectives.rank, collectives.size
        # After `reduce_metrics`, it gives the metrics this rank's own state again, to go on counting.
        self.restore_local_metrics = snapshot([])
        if self.size > 1:
            model.jit_compile = False  # A compiled graph cannot hold an op that runs between processes.

    @abstractmethod
    def average_gradients(self, gradients: Sequence[Any], variables: Sequence[Any], factor: Any) -> list[Any]:
        """The mean over the ranks of each gradient times its rank's ``factor``. It runs in ``train_step``."""

    @property
    @abstractmethod
    def is_on_gpu(self) -> bool:
        """Whether this rank computes on a GPU."""

    @abstractmethod
    def sent_ahead(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Yield the batches with their arrays on the GPU, copying each while the one before is in use."""

    @abstractmethod
    def placeholders(self, data: Any) -> Iterable[Any]:
        """An endless dataset for Keras's ``fit`` to loop over, in place of batches like ``data``."""

    def add_gradient(self, total: Any, gradient: Any, factor: float) -> Any:
        """Add a multiple of a gradient to a sum of them. Either may be None."""
        if gradient is None:
            return total
        return gradient * factor if total is None else total + gradient * factor

    def total(self, values: Any) -> Any:
        """The sum over the ranks of a float64 array."""
        return np.asarray(self.collectives.allreduce(values))

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.total(np.array([float(flag)]))[0])

    def broadcast_weights(self, root: int = 0) -> None:
        self._broadcast(self._differing(self.model.weights), root)

    def average_statistics(self) -> None:
        """Agree on the weights that layers update themselves, such as BatchNorm's moving averages."""
        differing = self._differing(self.model.non_trainable_weights)
        floating = [each for each in differing if keras.backend.is_float_dtype(each.dtype)]
        for variable, total in zip(floating, self._totals([each.numpy() for each in floating]), strict=True):
            variable.assign((total / self.size).astype(variable.dtype))
        self._broadcast([each for each in differing if not keras.backend.is_float_dtype(each.dtype)], 0)

    def reduce_metrics(self, logs: Mapping[str, Any] | None) -> dict[str, Any]:
        """Give the metrics the state of all ranks together, and return the logs that follow from it.

        ``logs`` is what this rank's latest step returned, or None if it had only filler batches.
        """
        if self.size == 1:
            return dict(logs or {})
        own = flattened(self.model.get_metrics_result())
        # A custom step may log values that no metric holds. Keras reports those of the latest batch.
        logged = flattened(logs or {})
        is_custom = logs is not None and logged.keys() != own.keys()
        extra = {
            name: value
            for name, value in (logged if is_custom else {}).items()
            if name not in own or not np.array_equal(value, own[name], equal_nan=True)
        }
        variables = self.metric_variables()
        self.restore_local_metrics = snapshot(variables)
        shares = [_share_of(each, np.asarray(each.numpy()), self.rank, self.size) for each in variables]
        *totals, custom = self._totals([*shares, np.array(is_custom)])
        for variable, total in zip(variables, totals, strict=True):
            variable.assign(total.astype(variable.dtype))
        results = self.model.get_metrics_result()
        if not custom:
            return dict(results)
        every = self.collectives.allgather_object((list(logged), extra))
        results = flattened(results)
        return {
            name: np.mean(values, axis=0)
            if (values := [of[name] for _, of in every if name in of])
            else results[name]
            for name in max((names for names, _ in every), key=len)
        }

    @contextmanager
    def discarding_metric_updates(self) -> Iterator[None]:
        """Undo what the block does to the metrics."""
        restore = snapshot(self.metric_variables())
        yield
        self.model.reset_metrics()  # For those that the block built.
        restore()

    def metric_variables(self) -> list[Any]:
        return list({id(each): each for each in self.model.metrics_variables}.values())

    def seed(self, seed: int) -> None:
        """Seed the generators for an epoch. Dropout would otherwise draw the same masks on every rank."""
        states = self._variables()["generator"].values()
        seeds = np.random.default_rng(seed).integers(2**30, size=len(states))
        for state, own in zip(states, seeds, strict=True):
            state.assign(np.array([own, 0], state.dtype))

    def state_dict(self) -> dict[str, Any]:
        """The arrays that differ between ranks inside an epoch: random state, metrics and layers' statistics.

        A checkpoint holds each rank's, since even a mean of the statistics would change the result.
        """
        differing = set(map(id, self._differing(self.model.non_trainable_weights)))
        state = {
            name: each.numpy()
            for kind, variables in self._variables().items()
            for name, each in variables.items()
            if kind != "weight" or id(each) in differing
        }
        return state | {"random": np.frombuffer(json.dumps(random_state()).encode(), np.uint8)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._assign(state)
        set_random_state(json.loads(state["random"].tobytes()))

    def load_resized_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Resume at a new world size: sum the metric counters and average the BatchNorm statistics."""
        variables, merged = self._variables(), {}
        for name, variable in (variables["metric"] | variables["weight"]).items():
            if name not in states[0]:
                continue
            values = [state[name] for state in states]
            if name in variables["metric"]:
                total = sum(_share_of(variable, each, rank, len(states)) for rank, each in enumerate(values))
                merged[name] = total * (variable.aggregation != "sum" or self.rank == 0)
            else:
                is_float = keras.backend.is_float_dtype(variable.dtype)
                merged[name] = np.mean(values, 0) if is_float else values[0]
        self._assign({name: np.asarray(value) for name, value in merged.items()})

    def _variables(self) -> dict[str, dict[str, Any]]:
        """The variables of each kind, by the names that they have in a rank's state."""
        kinds = {
            "generator": [*internals.layer_seed_states(self.model), internals.global_seed_state()],
            "metric": self.metric_variables(),
            "weight": self.model.weights,
        }
        return {kind: {f"{kind} {index}": each for index, each in enumerate(kinds[kind])} for kind in kinds}

    def _assign(self, state: Mapping[str, Any]) -> None:
        """Assign the values that fit. A fit may resume with other metrics, which then count from here."""
        for kind, variables in self._variables().items():
            names = [name for name in variables.keys() & state if state[name].shape == variables[name].shape]
            if kind == "weight" or len(names) == len(variables):
                for name in names:
                    variables[name].assign(state[name].astype(variables[name].dtype))

    def _totals(self, arrays: Sequence[Any]) -> list[Any]:
        if not arrays:
            return []
        flat = self.total(np.concatenate([np.ravel(each).astype(np.float64) for each in arrays]))
        pieces = np.split(flat, np.cumsum([np.size(each) for each in arrays])[:-1])
        return [piece.reshape(np.shape(each)) for piece, each in zip(pieces, arrays, strict=True)]

    def _differing(self, variables: Sequence[Any]) -> list[Any]:
        """The variables that differ between ranks. Checksums avoid sending and averaging frozen ones."""
        if self.size == 1 or not variables:
            return []
        own = [zlib.crc32(np.asarray(variable.numpy()).tobytes()) for variable in variables]
        every = self.collectives.allgather_object(own)
        return [variable for variable, *sums in zip(variables, *every, strict=True) if len(set(sums)) > 1]

    def _broadcast(self, variables: Sequence[Any], root: int) -> None:
        for variable in variables:
            variable.assign(self.collectives.broadcast_object(variable.numpy(), root))


def _share_of(variable: Any, value: Any, rank: int, size: int) -> Any:
    """What this rank adds to a metric's variable, by the ``aggregation`` that it was made with."""
    if variable.aggregation == "only_first_replica":
        return value * (rank == 0)
    return value if variable.aggregation == "sum" else value / size


def flattened(logs: Mapping[str, Any]) -> dict[str, Any]:
    """The logs as arrays, with the entries of a metric that returns a dict in place of that dict."""
    flat = {}
    for name, value in logs.items():
        flat.update(
            flattened(value) if isinstance(value, dict) else {name: keras.ops.convert_to_numpy(value)}
        )
    return flat
