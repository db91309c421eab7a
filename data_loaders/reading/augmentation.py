"""The last stage of a training reader, which sees each batch whole: built-in steps, then `augment_fn`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_loaders.decode.rows import Rows, row_count
from data_loaders.reading.transformation import Transformation, checked_batch

AugmentFn = Callable[[dict[str, Any], np.random.Generator], Mapping[str, Any]]
# Numbers that no other batch of the stream has, and that a resumed reader finds again.
Place = tuple[int, ...]


@dataclass(frozen=True)
class Augmentation:
    """Finishes a training batch. It may run in a child process, and its result depends on its task alone."""

    steps: Transformation
    augment_fn: AugmentFn | None
    seed: int

    def __call__(self, task: tuple[Rows, Place]) -> Rows:
        batch, place = task
        batch = self.steps(batch)
        if self.augment_fn is None:
            return batch
        rng = np.random.default_rng(np.random.SeedSequence(self.seed % 2**64, spawn_key=place))
        augmented = checked_batch(self.augment_fn(dict(batch), rng), "augment_fn")
        if row_count(augmented) != row_count(batch):
            raise ValueError(
                f"augment_fn returned {row_count(augmented)} rows for a batch of {row_count(batch)}, and "
                "every worker's batches must keep their size. Return each row once. A transformation may "
                "drop rows, and a second view of a row can be a column of its own."
            )
        # The function may return one array twice, a read-only or reversed one, or one that it will use again.
        return {name: _own_copy(values) for name, values in augmented.items()}


def _own_copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else copy.deepcopy(values)
