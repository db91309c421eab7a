"""Makes the features `categorical` and `continuous` from raw columns, with what training rows have shown."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_loaders.decode.arrow import (
    Array,
    as_arrow,
    as_numpy,
    natural_dtype,
    null_mask,
    objects,
    one_chunk,
    storage_array,
)
from data_loaders.decode.columns import decode_scalars, writable
from data_loaders.decode.hashing import hash_bytes, hashed
from data_loaders.decode.kinds import TEXTS, doubles, is_all_missing, kind_of, numbers
from data_loaders.decode.ragged import Ragged
from data_loaders.decode.sequences import ShapeSequences
from data_loaders.parquet.dataset import Dataset
from data_loaders.preprocessing.scan import Scan, in_this_process
from data_loaders.preprocessing.statistics import (
    MAX_CATEGORIES,
    MIN_CATEGORY_COUNT,
    Statistics,
    Summary,
    Wanted,
)
from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn

CATEGORICAL, CONTINUOUS = "categorical", "continuous"

# Arrow builds its table of a vocabulary for each call. That pays while it is about as small as the batch.
_SMALL_VOCABULARY = 4096
# A column that shares a vocabulary is decoded as hashes of this range, in which values do not collide.
FULL_HASH = 2**63 - 1


@public("data_loaders")
@dataclass(frozen=True, kw_only=True, repr=False)
class Preprocessing:
    """Vocabularies, means and deviations. As a step in `Transformation(before=[...])` it applies them.

    It replaces `categorical_cols` by the int64 array `categorical`, and `continuous_cols` by the float array
    `continuous`, each of shape (rows, columns). Dates count days since 1970, and other times microseconds.

    Attributes:
        vocabularies: Each categorical column's values in ascending order. The first becomes 1, and a null,
            rare or unseen value 0.
        means: Each continuous column's mean. A null, NaN or infinite value stands at the mean.
        stds: Their standard deviations, as `numpy.std` gives them. Where that is 0 the feature is always 0.
    """

    vocabularies: Mapping[str, Sequence[Any]]
    means: Mapping[str, float]
    stds: Mapping[str, float]
    # The fields from here on are not part of the public API.
    kinds: Mapping[str, str]
    float_dtype: str = field(default="float32", compare=False)
    kept: Collection[str] = field(default=(), compare=False)  # These columns also stay in the batch, decoded.
    done: Collection[str] = field(default=(), compare=False)  # A reader has encoded these already.
    # Each column of full hashes, with the column whose vocabulary turns those into rows.
    shared: Sequence[tuple[str, str]] = field(default=(), compare=False)

    @classmethod
    def learn(
        cls,
        dataset: Dataset,
        *,
        max_categories: int = MAX_CATEGORIES,
        min_category_count: int = MIN_CATEGORY_COUNT,
    ) -> "Preprocessing":
        """Read the training rows in this process, and learn from them.

        Args:
            dataset: The rows, opened with `categorical_cols` or `continuous_cols` in its options.
            max_categories: The most values of a vocabulary. It keeps the most frequent ones.
            min_category_count: A value that fewer rows have is rare.

        Returns:
            The result, which is the same however the rows are ordered or divided into files.

        Raises:
            ValueError: The dataset has no rows or no such columns, or an argument is out of range.
        """
        options = dataset.options
        names = tuple(options.categorical_cols), tuple(options.continuous_cols)
        wanted = Wanted(*names, max_categories=max_categories, min_category_count=min_category_count)
        if not wanted or not dataset.num_rows:
            raise ValueError(
                f"There is nothing to learn from {dataset!r}. It needs rows, and "
                "ColumnOptions(categorical_cols=..., continuous_cols=...) in open_dataset."
            )

        def summarise(empty: Summary) -> Summary:
            return in_this_process(Scan({"train": dataset}, empty))

        summary = summarise(Summary(wanted))
        summary.finish()
        summary.settle(summarise)
        learnt = from_statistics(summary.statistics(), *names)
        return replace(learnt, float_dtype=options.float_dtype or "float32")

    def to_dict(self) -> dict[str, Any]:
        """Return what was learnt as data that JSON can hold, for `from_dict`."""
        return {
            "categorical": [
                [name, self.kinds[name], [each.hex() for each in its] if self.kinds[name] == "bytes" else its]
                for name, its in self.vocabularies.items()
            ],
            "continuous": [
                [name, self.kinds[name], self.means[name], self.stds[name]] for name in self.means
            ],
            "float_dtype": self.float_dtype,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Preprocessing":
        """Undo `to_dict`.

        Args:
            data: What that returned, in this release or an earlier one.
        """
        return cls(
            vocabularies={
                name: list(map(bytes.fromhex, values) if kind == "bytes" else values)
                for name, kind, values in data["categorical"]
            },
            means={name: mean for name, _, mean, _ in data["continuous"]},
            stds={name: std for name, _, _, std in data["continuous"]},
            kinds={name: kind for name, kind, *_ in (*data["categorical"], *data["continuous"])},
            float_dtype=data["float_dtype"],
        )

    def __repr__(self) -> str:
        sizes = {name: len(values) for name, values in self.vocabularies.items()}
        return f"Preprocessing(values in vocabularies={sizes}, means={self.means}, stds={self.stds})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("encoders", "_by_hash")}

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the batch with the two features in place of their columns."""
        result = {name: values for name, values in batch.items() if name not in self.kinds}
        for name in self.kept:
            cells = _arrow(batch[name])
            result[name] = writable(decode_scalars(name, cells, np.dtype(natural_dtype(cells.type)), None))
        for name, owner in self.shared:
            if name in result:  # Rows to score may lack a label.
                result[name] = _rows_of_hashes(result[name], *self._by_hash[owner])
        for feature, (dtype, names) in self.features.items():
            if feature in result:
                raise ValueError(
                    f"{feature}_cols become a feature named {feature!r}, and a column of that name is read "
                    "too. Rename the column, or leave it out."
                )
            encoders = self.encoders[feature]
            lines = [
                batch[name] if name in self.done else encoders[name](_arrow(batch[name])) for name in names
            ]
            result[feature] = np.ascontiguousarray(np.array(lines, dtype).T)
        return result

    @property
    def features(self) -> dict[str, tuple[str, list[str]]]:
        """The type and the columns of each feature that is made. It is not part of the public API."""
        both = {CATEGORICAL: ("int64", [*self.vocabularies]), CONTINUOUS: (self.float_dtype, [*self.means])}
        return {feature: its for feature, its in both.items() if its[1]}

    @cached_property
    def _by_hash(self) -> dict[str, tuple[Array, Array]]:
        """The ascending hashes of each shared vocabulary, and their rows. A null has 0 for both."""
        found = {}
        for owner in {owner for _, owner in self.shared}:
            hashes = np.append(0, as_numpy(hashed(owner, pa.array(self.vocabularies[owner]), FULL_HASH)))
            found[owner] = np.sort(hashes), np.argsort(hashes)
        return found

    @cached_property
    def encoders(self) -> dict[str, dict[str, Callable[[pa.Array], Array]]]:
        """Each column's function, by feature. It is not part of the public API."""
        return {
            CATEGORICAL: {
                name: _Vocabulary(name, self.kinds[name], values)
                for name, values in self.vocabularies.items()
            },
            CONTINUOUS: {
                name: partial(_standardised, name, self.kinds[name], mean, self.stds[name], self.float_dtype)
                for name, mean in self.means.items()
            },
        }


def from_statistics(
    statistics: Statistics, categorical: Sequence[str], continuous: Sequence[str]
) -> Preprocessing:
    """Make the preprocessing of these columns, and warn of those that it turns into a constant."""
    vocabularies = {name: statistics.vocabularies[name] for name in categorical}
    moments = {name: statistics.moments[name] for name in continuous}
    if empty := [name for name, values in vocabularies.items() if not values]:
        warn(
            f"Every value of the categorical columns {empty} is null or rare in the training rows, so the "
            "network gets 0 for all of them. Lower min_category_count, or use hash_cols for ids."
        )
    if empty := [name for name, its in moments.items() if not its.rows]:
        warn(f"The continuous columns {empty} have no finite value in the training rows, and are always 0.")
    return Preprocessing(
        vocabularies=vocabularies,
        means={name: its.mean for name, its in moments.items()},
        stds={name: its.std for name, its in moments.items()},
        kinds={name: statistics.kinds[name] for name in (*categorical, *continuous)},
    )


def encoded_on_load(dataset: Dataset, steps: Sequence[Any]) -> tuple[Dataset, list[Any]]:
    """Move the encoding from the steps into the decoding of the files, which takes far more rows at a time.

    Raises:
        ValueError: The dataset was not opened with the columns of a `Preprocessing` among the steps.
    """
    if (step := next((each for each in steps if isinstance(each, Preprocessing)), None)) is None:
        return dataset, list(steps)
    columns = dict(dataset.columns)
    if lacking := [name for name in step.kinds if name not in columns or not columns[name].undecoded]:
        raise ValueError(
            f"The Preprocessing encodes {lacking}, so open the dataset with those among the "
            "categorical_cols and continuous_cols of its ColumnOptions."
        )
    # An earlier step of the user's must get the columns as they are stored.
    if not all(isinstance(each, ShapeSequences) for each in steps[: steps.index(step)]):
        return dataset, list(steps)
    categorical, continuous = step.encoders.values()
    names = (categorical.keys() ^ continuous.keys()).difference(step.kept)
    for name in names:
        encode = categorical.get(name) or continuous[name]
        columns[name] = replace(columns[name], dtype=encode(pa.nulls(0)).dtype, encode=encode)
    rest = [replace(step, done=names) if each is step else each for each in steps]
    return replace(dataset, columns_by_name=columns), rest


def _arrow(values: Any) -> pa.Array:
    return one_chunk(values) if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)


def _rows_of_hashes(values: Any, hashes: Array, rows: Array) -> Any:
    if isinstance(values, Ragged):
        return Ragged(_rows_of_hashes(values.values, hashes, rows), values.offsets)
    if values.dtype.kind == "O":  # Only a transformation gets uneven arrays in this form.
        return objects([_rows_of_hashes(each, hashes, rows) for each in values])
    places = np.searchsorted(hashes, values).clip(max=len(hashes) - 1)
    return rows[places] * (hashes[places] == values)


def _standardised(name: str, kind: str, mean: float, std: float, dtype: str, cells: pa.Array) -> Array:
    # Weights that saw only 0 were never trained, so they must not meet another value later.
    if not std or is_all_missing(name, kind, cells):
        return np.zeros(len(cells), dtype)
    values, largest = doubles(cells), np.finfo(dtype).max
    with np.errstate(over="ignore"):
        scores = np.where(np.isfinite(values), (values - mean) / std, 0.0)
    return scores.clip(-largest, largest).astype(dtype)


class _Vocabulary:
    """Gives each cell its place among the values, from 1, or 0."""

    def __init__(self, name: str, kind: str, values: Sequence[Any]) -> None:
        self._name, self._kind, self._size = name, kind, len(values)
        self._dtype = np.min_scalar_type(len(values))
        if kind not in TEXTS:
            self._numbers = np.array(values, kind if kind.startswith("float") else np.int64)
            return
        encoded = [each.encode() for each in values] if kind == "text" else values
        buffers = np.cumsum([0, *map(len, encoded)], dtype=np.int64), b"".join(encoded)
        self._texts = pa.Array.from_buffers(
            pa.large_binary(), len(values), [None, *map(pa.py_buffer, buffers)]
        )
        hashes = hash_bytes(self._texts)
        self._by_hash = np.argsort(hashes)
        self._hashes = hashes[self._by_hash]

    def __call__(self, cells: pa.Array) -> Array:
        cells, codes = storage_array(cells), np.zeros(len(cells), self._dtype)
        if self._size and len(cells) and not is_all_missing(self._name, self._kind, cells):
            places, is_found = (self._find_texts if self._kind in TEXTS else self._find_numbers)(
                cells.drop_null()
            )
            codes[~null_mask(cells) if cells.null_count else slice(None)] = (places + 1) * is_found
        return codes

    def _find_numbers(self, cells: pa.Array) -> tuple[Array, Array]:
        known, values = self._numbers, numbers(self._name, cells)
        kinds = {self._kind, kind_of(cells.type)}
        if kinds == {"float32", "float64"}:  # 0.1 is then the same value in both.
            known, values = known.astype(np.float32), values.astype(np.float32)
        places = np.searchsorted(known, values).clip(max=self._size - 1)
        return places, known[places] == values

    def _find_texts(self, cells: pa.Array) -> tuple[Array, Array]:
        cells = cells.cast(pa.large_binary())
        if self._size <= _SMALL_VOCABULARY + len(cells) or not len(cells):
            found = pc.index_in(cells, value_set=self._texts)
            return as_numpy(found), ~null_mask(found)
        places = self._by_hash[np.searchsorted(self._hashes, hash_bytes(cells)).clip(max=self._size - 1)]
        return places, as_numpy(pc.equal(self._texts.take(as_arrow(places)), cells))
