"""Describes a fit's columns to the user's code, so that it can size a network by them."""

from __future__ import annotations

import copy
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from data_loaders.decode.ragged import Ragged
from data_loaders.decode.rows import between, row_count
from data_loaders.decode.sequences import mask_name
from data_loaders.stored_paths import public
from horovod_spark_ext.training.fit_state import random_state, set_random_state
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shapes import row_shape

Shape = tuple[int | None, ...]
# Names a column's type in a framework's terms, from the column's name and an array of its values.
TypeOf = Callable[[str, Any], Any]

_TRIAL_ROWS, _TRIAL_BYTES = 64, 16 << 20
_MOST_TRIAL_ROWS = 1 << 16


@public("horovod_spark_ext")
@dataclass(frozen=True, kw_only=True)
class ColumnSpec:
    """One column as the network gets it: after all preprocessing, ``column_dtypes`` and ``input_shapes``.

    An attribute after ``shape`` is None where it does not apply.

    Attributes:
        name: The column's name.
        dtype: In PyTorch and Lightning a ``torch.dtype``, or None for text and bytes, which a batch has as a
            list. In Keras the name that ``keras.Input`` takes.
        shape: The shape of one row, without the batch axis: ``()`` for a scalar. An axis is None if its
            length differs between rows or between batches.
        source_cols: Of ``categorical`` and ``continuous``, the columns that they hold, in order.
        vocabulary_sizes: Of ``categorical``, the rows that each of those columns needs in an embedding. That
            includes row 0, which stands for a null, rare or unseen value.
        hash_size: The rows that a column in ``hash_cols`` or ``shared_vocabularies`` needs in an embedding.
        classes: Of a label in ``task="classification"``, its values. A batch has their indices.
        mean: Of a label in ``task="regression"``, its mean over the training rows.
        std: Its standard deviation there.
    """

    name: str
    dtype: Any
    shape: tuple[int | None, ...]
    source_cols: tuple[str, ...] | None = None
    vocabulary_sizes: tuple[int, ...] | None = None
    hash_size: int | None = None
    classes: tuple[Any, ...] | None = None
    mean: float | None = None
    std: float | None = None

    @property
    def size(self) -> int:
        """The number of values in a row: 1 for a scalar.

        Raises:
            ValueError: If the rows differ in length.
        """
        if None in self.shape:
            raise ValueError(
                f"Column {self.name!r} has rows of shape {self.shape}, whose length varies, so it has no "
                "size. Pad it with pad_to, or in a transformation."
            )
        return math.prod(length or 0 for length in self.shape)


@public("horovod_spark_ext")
class Columns(dict[str, ColumnSpec]):
    """The ``ColumnSpec`` of each column of a batch, by name.

    Attributes:
        features: The specs of the features, by name and in the order in which the network gets them.
        labels: Those of the labels, in the order of the network's outputs.
    """

    def __init__(
        self, specs: Mapping[str, ColumnSpec], features: Iterable[str] = (), labels: Iterable[str] = ()
    ) -> None:
        super().__init__(specs)
        # The user's loader or data module may be what makes a column.
        self.features = {name: specs[name] for name in features if name in specs}
        self.labels = {name: specs[name] for name in labels if name in specs}


def wants_columns(model_fn: Callable[..., Any]) -> bool:
    """Tell whether the function wants ``columns``. Raises ``ValueError`` if it needs anything else."""
    try:
        signature = inspect.signature(model_fn)
    except (TypeError, ValueError):  # Some built-in functions have none.
        return False
    is_wanted = "columns" in signature.parameters
    try:
        signature.bind(**dict.fromkeys(["columns"] if is_wanted else []))
    except TypeError as error:
        raise ValueError(
            f"model_fn is called with no argument, or with one named columns, but it takes {signature}: "
            f"{error}. Bind its other arguments with functools.partial."
        ) from None
    return is_wanted


def columns_of(job: Job, type_of: TypeOf) -> Columns:
    """Describe each column of the training batches. The result is the same on every rank."""
    options = job.reader_options
    columns = (_transformed if options.transformation else _stored)(job, type_of)
    for parameter, names in (("input_shapes", job.feature_cols), ("label_shapes", job.label_cols)):
        for name, wanted in zip(names, getattr(job, parameter) or (), strict=False):
            if wanted is not None and name in columns and None not in (shape := columns[name].shape):
                stored = tuple(length or 0 for length in shape)
                shape = row_shape(parameter, name, stored, wanted, options.batch_size)
                columns[name] = replace(columns[name], shape=shape)
    specs = {name: replace(spec, **job.column_facts.get(name, {})) for name, spec in columns.items()}
    return Columns(specs, job.feature_cols, job.label_cols)


def _stored(job: Job, type_of: TypeOf) -> dict[str, ColumnSpec]:
    return {
        name: ColumnSpec(name=name, dtype=type_of(name, np.empty(0, each.dtype)), shape=tuple(each.shape))
        for name, each in job.reader_options.train.columns.items()
    }


def _transformed(job: Job, type_of: TypeOf) -> dict[str, ColumnSpec]:
    """Run the transformation on batches of the first rows. Only a length that they all have is known."""
    train, transformation = job.reader_options.train, job.reader_options.transformation
    most = min(train.num_rows, _MOST_TRIAL_ROWS, max(2, _TRIAL_BYTES // max(train.row_bytes, 1)))
    # Single rows show a length that follows the batch's longest row.
    for count in dict.fromkeys((min(_TRIAL_ROWS, most), most)):
        rows = train.head(count)
        trials = [between(rows, row, row + 1) for row in range(min(count, 8))] + [rows]
        if batches := _results(transformation, trials):
            break
    else:
        raise ValueError(
            f"The transformation drops each of the first {most:,} training rows, so the columns that it "
            "makes are not known. Filter those rows out of the frame instead."
        )
    declared = {edit[0]: tuple(edit[2]) for edit in transformation.edit_fields or ()}
    columns, longest = {}, transformation.sequences.longest
    for name, values in batches[-1].items():
        if isinstance(values, Mapping):  # A struct, which only the user's own code takes.
            columns[name] = ColumnSpec(name=name, dtype=None, shape=())
            continue
        if isinstance(values, Ragged):
            columns[name] = ColumnSpec(name=name, dtype=type_of(name, values.values), shape=values.shape[1:])
            continue
        cells = [cell for batch in batches for cell in batch.get(name, ())]
        shape = declared.get(name, _common_shape([np.shape(cell) for cell in cells]))
        if name in longest or name in map(mask_name, longest):  # The first rows may happen to be alike.
            shape = (None, *shape[1:])
        is_ragged = values.dtype.kind == "O" and isinstance(cells[0], np.ndarray)
        columns[name] = ColumnSpec(
            name=name, dtype=type_of(name, cells[0] if is_ragged else values), shape=shape
        )
    return columns


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and any loaded torch's generators within the block, and then restore them."""
    with ExitStack() as undo:
        undo.callback(set_random_state, random_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            undo.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        yield


def _results(transformation: Any, trials: list[dict[str, Any]]) -> list[Mapping[str, Any]]:
    """Transform each batch with the same random numbers on every rank, and leave the fit's as they were."""
    results = []
    with seeded(0):
        for trial in trials:
            try:
                results.append(transformation(copy.deepcopy(trial)))
            except Exception:
                if trial is trials[-1]:  # A function for batches need not take a single row.
                    raise
    return [each for each in results if row_count(each)]


def _common_shape(shapes: list[tuple[int, ...]]) -> Shape:
    lengths = zip(*(shape for shape in shapes if len(shape) == len(shapes[-1])), strict=True)
    return tuple(axis[0] if len(set(axis)) == 1 else None for axis in lengths)
