"""The last stage of a training reader, which sees each batch whole: built-in steps, then `augment_fn`."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_loaders.decode.ragged import MASK, Ragged, is_mask
from data_loaders.decode.rows import Rows, row_count
from data_loaders.decode.sequences import mask_name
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
        seed = np.random.SeedSequence(self.seed % 2**64, spawn_key=place)
        return self.finish(batch, lambda: np.random.default_rng(seed))

    def finish(self, batch: Rows, generator: Callable[[], np.random.Generator]) -> Rows:
        batch = self.steps(batch)
        if self.augment_fn is None:
            return batch
        result = self.augment_fn(dict(batch), generator())
        augmented: Rows = checked_batch(result, "augment_fn")
        if row_count(augmented) != row_count(batch):
            raise ValueError(
                f"augment_fn returned {row_count(augmented)} rows for a batch of {row_count(batch)}, and "
                "every worker's batches must keep their size. Return each row once. A transformation may "
                "drop rows, and a second view of a row can be a column of its own."
            )
        for name in filter(batch.__contains__, result):
            if isinstance(given := batch[name], Ragged) and _is_rows(result[name]):
                augmented[name] = _packed(result[name], given)
            elif is_mask(batch.get(mask_name(name))):
                augmented[mask_name(name)] = _checked_mask(name, augmented)
        # The function may return one array twice, a read-only or reversed one, or one that it will use again.
        return {name: _own_copy(values) for name, values in augmented.items()}


def _is_rows(values: Any) -> bool:
    is_objects = isinstance(values, np.ndarray) and values.dtype.kind == "O"
    return (is_objects or isinstance(values, list | tuple)) and np.ndim(values[0]) > 0


def _packed(rows: Any, before: Any) -> Any:
    """Make a ragged column of its rows again, as validation and scoring have it."""
    packed = Ragged.from_rows(rows)
    return packed if len(packed.values) else packed.with_values(before.values[:0])


def _checked_mask(name: str, batch: Rows) -> Any:
    """Mark the column's mask as one again. NumPy drops the mark, and torch would then get it as uint8."""
    values, mask = batch[name], batch.get(mask_name(name))
    if mask is None or mask.shape != values.shape[:2]:
        raise ValueError(
            f"augment_fn gave the padded column {name!r} with shape {values.shape}, and "
            f"{'no' if mask is None else f'one of shape {mask.shape} as its'} {mask_name(name)!r}. "
            "Return the mask too, changed as the column is."
        )
    return mask.astype(bool).view(MASK)


def _own_copy(values: Any) -> Any:
    return values.copy() if isinstance(values, np.ndarray) else copy.deepcopy(values)
