"""Keeps the weights of a fit's best epoch, in rank 0's memory and in each checkpoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.training.replicas import Replicas
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState

_MEMBER = f"{STATE_KEY}.best_epoch.npz"


class BestWeights:
    """Follows ``fit_state.best``. It does nothing in a fit without early stopping.

    Args:
        replicas: The model among the ranks.
        fit_state: It has been loaded from ``checkpoint``.
        checkpoint: The one that the fit resumes, if any.
    """

    def __init__(self, replicas: Replicas, fit_state: FitState, checkpoint: bytes | None) -> None:
        self._replicas, self._fit_state = replicas, fit_state
        self._is_keeper = replicas.rank == 0 and fit_state.chooses_best
        self._validated: dict[str, Any] = {}
        self._best = b""
        if self._is_keeper and checkpoint is not None and fit_state.best is not None:
            self._best = archive.read_member(checkpoint, _MEMBER) or b""

    def begin_validation(self) -> None:
        """Note the weights that are being judged. A callback may put a moving average in their place."""
        if self._is_keeper:
            self._validated = self._weights()

    def end_epoch(self) -> None:
        """Keep the epoch's weights if it is the best. Call it after the fit's state has ended the epoch."""
        validated, self._validated = self._validated, {}
        if self._is_keeper and self._fit_state.is_best:
            self._best = archive.pack_arrays(validated or self._weights())

    def members(self) -> dict[str, bytes]:
        """What a checkpoint must hold."""
        return {_MEMBER: self._best} if self._best else {}

    def restore(self) -> None:
        """Give every rank's model the best weights. All ranks must call it."""
        if self._fit_state.best is None:
            return
        if self._is_keeper:
            best = archive.unpack_arrays(self._best)
            for index, variable in enumerate(self._replicas.model.weights):
                variable.assign(best[str(index)].astype(variable.dtype))
        self._replicas.broadcast_weights()

    def _weights(self) -> dict[str, Any]:
        return {str(index): np.array(each.numpy()) for index, each in enumerate(self._replicas.model.weights)}
