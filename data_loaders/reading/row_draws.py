"""Gives `augment_fn` random numbers that follow from a row's slot in its step, whichever rank has the row."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from typing import Any

import numpy as np

from data_loaders.decode.arrow import Array
from data_loaders.decode.rows import Rows, row_count
from data_loaders.reading.augmentation import Augmentation, Place
from data_loaders.reading.transformation import Transformation, checked_batch

# The column that says which of the share's rows each transformed row was, or -1. The user never sees it.
_ORIGIN = "\0origin"
# Slots are drawn for in blocks, so that a rank neither draws for a whole step nor seeds once for each row.
_BLOCK_VALUES = 1 << 14
_BLOCK_SLOTS = 256
# NumPy's distributions, by the number of their parameters before `size`.
_DISTRIBUTIONS = (
    "random standard_cauchy standard_exponential standard_normal",
    "chisquare choice dirichlet exponential geometric logseries pareto poisson power rayleigh standard_gamma "
    "standard_t weibull zipf",
    "beta binomial f gamma gumbel integers laplace logistic lognormal multinomial multivariate_normal "
    "negative_binomial noncentral_chisquare normal uniform vonmises wald",
    "hypergeometric noncentral_f triangular",
)
_NOT_BROADCAST = {"choice", "dirichlet", "multinomial", "multivariate_normal"}


class RowGenerator(np.random.Generator):
    """A draw with an axis as long as the batch is made for each row. Any other is the same on all ranks."""

    def __init__(self, seed: int, key: Place, slots: Array) -> None:
        self._seed, self._key, self._slots, self._calls = seed, key, slots, 0
        super().__init__(self._generator(0).bit_generator)
        # It is apart from the one above, of which a permutation of the rows uses more in a larger share.
        self._of_step = self._generator(1)

    def spawn(self, n_children: int) -> list[np.random.Generator]:
        if n_children != len(self._slots):
            return self._of_step.spawn(n_children)
        self._calls += 1
        return [self._generator(2, self._calls, slot) for slot in self._slots.tolist()]

    def _generator(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(*self._key, *purpose)))

    def draw_from(self, name: str, before_size: int, /, *args: Any, **keywords: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args)) | keywords
        size_key = before_size if len(args) > before_size else "size"
        size = given.get(size_key)
        arrays = {
            key: np.shape(value)
            for key, value in given.items()
            if name not in _NOT_BROADCAST and key != size_key and isinstance(value, np.ndarray | list | tuple)
        }
        shape = np.broadcast_shapes(*arrays.values()) if size is None else tuple(np.atleast_1d(size).tolist())
        has_no_repeats = name == "choice" and not given.get(2, given.get("replace", True))
        if len(self._slots) not in shape or "out" in given or has_no_repeats:
            return getattr(self._of_step, name)(*args, **keywords)

        self._calls += 1
        axis = shape.index(len(self._slots))
        of_rows = {key: given[key] for key, each in arrays.items() if len(each) >= len(shape) - axis}
        row_values = max(math.prod(shape) // shape[axis], 1)
        width = 1 if of_rows else min(max(_BLOCK_VALUES // row_values, 1), _BLOCK_SLOTS)
        given[size_key] = (*shape[:axis], width, *shape[axis + 1 :])
        blocks, rows, index = np.unique(self._slots // width, return_index=True, return_inverse=True)
        parts = []
        for block, row in zip(blocks.tolist(), rows.tolist(), strict=True):
            for key, value in of_rows.items():
                given[key] = np.broadcast_to(value, shape)[(slice(None),) * axis + (slice(row, row + 1),)]
            draw = getattr(self._generator(2, self._calls, block), name)
            named = {key: value for key, value in given.items() if isinstance(key, str)}
            parts.append(draw(*(given[each] for each in range(len(args))), **named))
        return np.concatenate(parts, axis).take(index * width + self._slots % width, axis)


for _count, _names in enumerate(_DISTRIBUTIONS):
    for _name in _names.split():
        setattr(RowGenerator, _name, partialmethod(RowGenerator.draw_from, _name, _count))


@dataclass(frozen=True)
class RowAugmentation(Augmentation):
    """Finishes a share of a global batch. Its place is the step's first row, and then the share's slots."""

    def __call__(self, task: tuple[Rows, Place]) -> Rows:
        batch, (row, *slots) = dict(task[0]), task[1]
        if not row_count(batch):
            return batch
        origins = batch.pop(_ORIGIN, np.arange(row_count(batch)))
        if origins[0] < 0:  # The rows have lost their slots, so the share gets draws of its own.
            key, own = (row, 1 + slots[0]), np.arange(len(origins))
        else:
            key, own = (row, 0), np.take(slots, origins)
        return self.finish(batch, partial(RowGenerator, self.seed % 2**64, key, own))


def with_origins(transformation: Transformation) -> Transformation:
    """The same transformation, with a further column by which `RowAugmentation` finds each row's slot."""
    row_fn, batch_fn = transformation.row_fn, transformation.batch_fn
    return replace(
        transformation,
        before=(*transformation.before, _numbered),
        row_fn=row_fn and partial(_map_row, row_fn),
        batch_fn=batch_fn and partial(_map_batch, batch_fn),
    )


def _numbered(batch: Rows) -> Rows:
    return batch | {_ORIGIN: np.arange(row_count(batch))}


def _map_row(row_fn: Callable[[Rows], Any], row: Rows) -> Any:
    origin, result = row.pop(_ORIGIN), row_fn(row)
    return {**result, _ORIGIN: origin} if isinstance(result, Mapping) else result


def _map_batch(batch_fn: Callable[[Rows], Any], batch: Rows) -> Any:
    origins, result = batch.pop(_ORIGIN), batch_fn(batch)
    if result is None:
        return None
    rows = row_count(result := checked_batch(result))
    return result | {_ORIGIN: origins if rows == len(origins) else np.full(rows, -1)}
