"""A trained network as a function from a batch to its outputs, in any framework."""

from __future__ import annotations

import gc
import hashlib
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from horovod_spark_ext.launch import payload
from horovod_spark_ext.training.shapes import Shape

Array = NDArray[Any]

# A pipeline may score with a few models in turn, and a tuner goes through many.
_KEPT_PER_PROCESS = 4
_loaded: OrderedDict[str, Scorer] = OrderedDict()
_loading = threading.Lock()


class Scorer(ABC):
    """It is only ever called as an unpickled copy, so it may change its network (eval mode, device)."""

    @abstractmethod
    def __call__(self, features: Mapping[str, Array]) -> Sequence[Array]:
        """An array for each output, rows first. ``features`` is in the order of the network's inputs."""

    def likely_shapes(self) -> Sequence[Shape | None] | None:
        """The row shape that the network expects of each feature, as far as it tells."""
        return None


@dataclass(frozen=True)
class PackedScorer:
    """A snapshot of a scorer, which each process unpickles once."""

    digest: str
    data: bytes = field(repr=False)

    @classmethod
    def of(cls, scorer: Scorer) -> PackedScorer:
        data = payload.dumps(scorer)
        return cls(hashlib.sha256(data).hexdigest(), data)

    def copy(self) -> Scorer:
        scorer: Scorer = payload.loads(self.data)
        return scorer

    def shared(self) -> Scorer:
        with _loading:
            if self.digest not in _loaded:
                if len(_loaded) == _KEPT_PER_PROCESS:
                    _loaded.popitem(last=False)
                    gc.unfreeze()
                    gc.collect()
                _loaded[self.digest] = self.copy()
                # pyspark collects garbage after every task, which takes long over a framework's objects.
                gc.freeze()
            _loaded.move_to_end(self.digest)
            return _loaded[self.digest]
