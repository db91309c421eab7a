"""What `categorical_cols`, `hash_cols` and their kin mean to an estimator and to its model.

A model has no list of its encoded columns but the one in what its fit learnt, so the two cannot disagree.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from data_loaders import Dataset, Preprocessing
from data_loaders.decode.arrow import element_type
from data_loaders.decode.columns import matching_names
from data_loaders.decode.kinds import TEXTS, is_all_missing, kind_of
from data_loaders.preprocessing.encoding import CATEGORICAL, CONTINUOUS, FULL_HASH, from_statistics
from data_loaders.preprocessing.statistics import Statistics
from horovod_spark_ext.runs.learnt import read_learnt
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.training.weight_digests import digests_in, trained_digests

# The subjects in `_learnt`, which saved models and runs hold.
ENCODED, HASHED = "preprocessing", "hashed"

_TRIAL_ROWS = 64

# A network that a fitted model hands out has its encoding in this attribute, as JSON, so copies and pickles
# have it too. With another, a further fit would look each value up in a row that was trained for some other.
TRAINED_WITH = "_horovod_spark_ext_encoding"
# Weights alone carry no attribute, so this has the digests of the latest such networks, with the same JSON.
_handed_out: deque[tuple[frozenset[str], str]] = deque(maxlen=64)
# The digests of weights with which fits began afresh. One that training left as it was identifies nothing.
_untrained: set[str] = set()


class PreprocessingParams(Declared):
    """The columns that are encoded or hashed before any transformation."""

    hash_cols: Option[Mapping[str, int]] = option(
        "The rows of an embedding for each named column of integers or strings, or arrays of them. A value "
        "is hashed to one of those rows. Nulls and padding are row 0. The row is `1 + pmod(xxhash64(value), "
        "size - 1)` in Spark SQL, with integers as longs. Name the column in `feature_cols` too.",
        checks.dict_of(checks.whole(2, 2**63 - 1)),
    )
    shared_vocabularies: Option[Mapping[str, str]] = option(
        "For each named column of integers or strings, or arrays of them, the one of `categorical_cols` "
        "whose vocabulary gives its rows, as in `{'history': 'item'}`. Any other value is row 0. Name the "
        "column in `feature_cols` too, and give it to `prepare_data` in `hash_cols`.",
        checks.dict_of(checks.text),
    )

    def _named_features(self) -> list[str]:
        raise NotImplementedError

    def _learnt_about(self, subject: str) -> Any:
        raise NotImplementedError

    def _float_dtype(self) -> str:
        raise NotImplementedError

    def _given_names(self, *params: str) -> list[str]:
        """List the columns in those of the parameters that this class has."""
        given = self._given(*filter(self.hasParam, params)).values()
        return [name for each in given for name in ([each] if isinstance(each, str) else each or ())]

    def _encoded(self) -> dict[str, list[str]]:
        """List the columns of ``categorical`` and of ``continuous``, by those of the two that there are."""
        if (learnt := self._learnt_about(ENCODED)) is not None:
            names = _columns_of(learnt)
        elif self.hasParam("data_module") and self.getOrDefault("data_module") is None:
            plain = self._named_features()
            names = {
                feature: [
                    name for name in self._given_names(f"{feature}_cols") if not matching_names(name, plain)
                ]
                for feature in (CATEGORICAL, CONTINUOUS)
            }
        else:
            names = {}
        return {feature: its for feature, its in names.items() if its}

    def _encoded_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self._encoded().values() for name in names))

    def _shared(self) -> Mapping[str, str]:
        return self.getSharedVocabularies() or {}

    def _hash_sizes(self) -> dict[str, int]:
        """The columns that are decoded as hashes. A vocabulary is learnt only after the data is opened."""
        return {**(self.getHashCols() or {}), **dict.fromkeys(self._shared(), FULL_HASH)}

    def _encoding_options(self) -> dict[str, Any]:
        """Collect the keywords of ``ColumnOptions`` that come from these parameters."""
        wanted_raw = self._given_names("source_cols", "sample_weight_col", "group_by_length")
        return {
            **{f"{feature}_cols": names for feature, names in self._encoded().items()},
            "also_decoded": frozenset(self._encoded_columns()).intersection(wanted_raw),
            "hash_cols": self._hash_sizes(),
        }

    def _encoding_steps(self) -> list[Preprocessing]:
        if (learnt := self._learnt_about(ENCODED)) is None:
            return []
        kept = sorted(self._encoding_options()["also_decoded"])
        step, shared = Preprocessing.from_dict(learnt), tuple(self._shared().items())
        return [replace(step, float_dtype=self._float_dtype(), kept=kept, shared=shared)]

    def _encoding_signature(self) -> str:
        """Describe what a continued run must keep. The text is empty if nothing is encoded or hashed."""
        settings: dict[str, Any] = {
            **self._encoded(),
            "hash_cols": sorted((self.getHashCols() or {}).items()),
            "shared_vocabularies": sorted(self._shared().items()),
        }
        if CATEGORICAL in settings:
            settings |= {name: self.getOrDefault(name) for name in ("max_categories", "min_category_count")}
        return "".join(f", {name}={value}" for name, value in settings.items() if value)

    def _check_encoding(self, read: Sequence[str], other_reader: str | None) -> None:
        """Refuse what cannot be encoded or hashed. ``other_reader`` names one that replaces ours."""
        encoded, labels = self._encoded(), self._given_names("label_cols")
        self._given_encoding()
        used = [f"{feature}_cols" for feature in encoded] + ["hash_cols"] * bool(self.getHashCols())
        if used and other_reader:
            raise ValueError(
                f"{used[0]} is applied by the native reader, and the rows are read by {other_reader}. Use "
                "the native reader, or encode the columns in the DataFrame."
            )
        self._check_shared(read, labels)
        hashed_labels = [name for name in self.getHashCols() or () if matching_names(name, labels)]
        if hashed_labels and self.getOrDefault("task"):
            raise ValueError(
                f"hash_cols names the label {hashed_labels[0]!r}, so the task would predict hashes in place "
                "of its values. Take it out, or leave task out and pass a loss."
            )
        for feature, names in encoded.items():
            if leaked := [name for name in names if matching_names(name, labels)]:
                raise ValueError(
                    f"{feature}_cols names the label {leaked[0]!r}, which the network would then be given. "
                    "Take it out."
                )
            if feature in {*read, *self._named_features(), *labels}.difference(self._encoded_columns()):
                raise ValueError(
                    f"{feature}_cols become a feature named {feature!r}, which follows feature_cols by "
                    "itself. Take that name out of the other columns, or rename the column that has it."
                )

    def _check_shared(self, read: Sequence[str], labels: Sequence[str]) -> None:
        owners = self._encoded().get(CATEGORICAL, [])
        taken = [*self._encoded_columns(), *(self.getHashCols() or ()), *(self.getColumnDtypes() or ())]
        for name, owner in self._shared().items():
            if owner not in owners:
                raise ValueError(
                    f"shared_vocabularies gives {name!r} the vocabulary of {owner!r}, but only the columns "
                    f"{owners} have one. Name it in categorical_cols, and not in feature_cols."
                )
            if matching_names(name, taken):
                raise ValueError(
                    f"Column {name!r} becomes int64 rows by shared_vocabularies, so take it out of "
                    "categorical_cols, continuous_cols, hash_cols and column_dtypes."
                )
            if name not in read:
                raise ValueError(
                    f"shared_vocabularies names {name!r}, which is not read. Add it to feature_cols."
                )
            if name in labels and self.getOrDefault("task"):
                raise ValueError(
                    f"shared_vocabularies names the label {name!r}, so the task would predict rows in place "
                    "of its values. Take it out, or leave task out and pass a loss."
                )

    def _note_encoding(self, network: Any) -> None:
        if (learnt := self._learnt_about(ENCODED)) is not None:
            with suppress(TypeError):  # No network is set.
                vars(network)[TRAINED_WITH] = mark = json.dumps(learnt)
                if (digests := trained_digests(network) - _untrained) and (digests, mark) not in list(
                    _handed_out
                ):
                    _handed_out.append((digests, mark))

    def _foreign_weights(self) -> tuple[frozenset[str], ...]:
        """List the digests of networks that were trained with another encoding of these same columns."""
        if (own := self._learnt_about(ENCODED)) is None or self.isSet("preprocessing"):
            return ()
        known = [(digests, json.loads(mark)) for digests, mark in list(_handed_out)]
        alike = [(digests, its) for digests, its in known if _columns_of(its) == self._encoded()]
        own = json.loads(json.dumps(own))
        harmless = {digests for digests, its in alike if its == own}
        return tuple({digests for digests, _ in alike} - harmless)

    def _given_encoding(self) -> dict[str, Any] | None:
        """Return the estimator's ``preprocessing`` as plain data, and refuse it if it has other columns."""
        if (given := self._given("preprocessing").get("preprocessing")) is None:
            return None
        if _columns_of(learnt := dict(given.to_dict())) != self._encoded():
            raise ValueError(
                f"preprocessing has the columns {_columns_of(learnt)}, but this fit encodes "
                f"{self._encoded()}. Give categorical_cols and continuous_cols as they were then."
            )
        return learnt

    def _inherited_encoding(self) -> Mapping[str, Any] | None:
        """Return the encoding of these columns with which ``model``, a part or its weights were trained."""
        network: Any = self._given("model").get("model")
        parts = network.modules() if hasattr(type(network), "modules") else getattr(network, "layers", ())
        held = digests_in(network)
        # The weights come first, since they may have been loaded into a network that another fit returned.
        by_weights = {mark for digests, mark in list(_handed_out) if digests <= held}
        for marks in (by_weights & _marks_of([network]), by_weights, _marks_of([network]), _marks_of(parts)):
            found = [each for each in map(json.loads, marks) if _columns_of(each) == self._encoded()]
            if len(found) > 1:
                raise ValueError(
                    "Parts of model were trained with different vocabularies or means of the same columns, "
                    "and a fit has one of each. Choose one with preprocessing, or encode the columns in the "
                    "DataFrame."
                )
            if found:
                return dict(found[0])
        _untrained.update(held)
        return None

    def _learn_encoding(self, data: PreparedData, run: Run, statistics: Statistics) -> dict[str, Any]:
        """Return these parameters' part of ``_learnt``. A continued run keeps its own."""
        encoded, learnt = self._encoded(), dict[str, Any]()
        earlier = read_learnt(run) if encoded or self.getHashCols() else {}
        if self._hash_sizes():
            learnt[HASHED] = earlier.get(HASHED) or _hashed_kinds(data.train)
        given = self._given_encoding()
        if encoded and ENCODED in earlier:
            if given is not None and Preprocessing.from_dict(given) != Preprocessing.from_dict(
                earlier[ENCODED]
            ):
                raise ValueError(
                    f"Run {run.run_id!r} was trained with other vocabularies or means than preprocessing "
                    "has. Leave preprocessing out, or choose another run_id."
                )
            learnt[ENCODED] = earlier[ENCODED]
        elif encoded and run.has_checkpoint():
            raise ValueError(
                f"Run {run.run_id!r} has a checkpoint, but has lost the vocabularies and means that it was "
                "trained with. Restore its learnt.json, or choose another run_id."
            )
        elif encoded and (inherited := given or self._inherited_encoding()) is not None:
            learnt[ENCODED] = inherited
        elif encoded:
            names = encoded.get(CATEGORICAL, ()), encoded.get(CONTINUOUS, ())
            learnt[ENCODED] = from_statistics(statistics, *names).to_dict()
        for name, owner in self._shared().items():
            kind = next(kind for each, kind, _ in learnt[ENCODED][CATEGORICAL] if each == owner)
            kind, own = "text" if kind in TEXTS else kind, learnt[HASHED][name]
            if kind not in ("text", "integer") or own not in (None, kind):
                raise ValueError(
                    f"Column {name!r} holds {own or 'null'} values, and cannot share the vocabulary of "
                    f"{owner!r}, which holds {kind} values. Cast both to string, or both to long."
                )
            learnt[HASHED][name] = kind
        return learnt

    def _check_encodable(self, data: PreparedData) -> None:
        """Refuse on the driver a column that holds another kind of value than was learnt."""
        for dataset in filter(None, (data.train, data.val)):
            self._check_hashed(_hashed_kinds(dataset))
            learnt = self._learnt_about(ENCODED) or {CATEGORICAL: [], CONTINUOUS: []}
            kinds = {name: kind for name, kind, *_ in (*learnt[CATEGORICAL], *learnt[CONTINUOUS])}
            # A column of another type passes if it is all null, and a worker checks the later rows.
            if others := [
                name for name in kinds if kind_of(dataset.columns[name].stored_type) != kinds[name]
            ]:
                rows = dataset.head(_TRIAL_ROWS)
                for name in others:
                    is_all_missing(name, kinds[name], rows[name])

    def _check_hashed(self, kinds: Mapping[str, str | None]) -> None:
        """Refuse text where the fit hashed integers, and the reverse, since 7 and "7" get different rows."""
        for name, learnt in (self._learnt_about(HASHED) or {}).items():
            if learnt and kinds.get(name) not in (None, learnt):
                raise ValueError(
                    f"Column {name!r} holds {kinds[name]} values, but the network was trained on hashes of "
                    f"{learnt} values, which are other rows. Cast it to the type that it had then."
                )

    def _encoding_facts(self) -> dict[str, dict[str, Any]]:
        """Describe the features for ``columns``, as ``Job.column_facts`` does."""
        facts: dict[str, dict[str, Any]] = {
            feature: {"source_cols": tuple(names)} for feature, names in self._encoded().items()
        }
        if CATEGORICAL in facts:
            sizes = {name: len(values) + 1 for name, _, values in self._learnt_about(ENCODED)[CATEGORICAL]}
            facts[CATEGORICAL]["vocabulary_sizes"] = tuple(sizes.values())
            facts |= {name: {"hash_size": sizes[owner]} for name, owner in self._shared().items()}
        return facts | {name: {"hash_size": size} for name, size in (self.getHashCols() or {}).items()}


def _marks_of(layers: Iterable[Any]) -> set[str]:
    return {getattr(each, "__dict__", {}).get(TRAINED_WITH, "") for each in layers} - {""}


def _columns_of(learnt: Mapping[str, Any]) -> dict[str, list[str]]:
    features = (feature for feature in (CATEGORICAL, CONTINUOUS) if learnt[feature])
    return {feature: [name for name, *_ in learnt[feature]] for feature in features}


def _hashed_kinds(dataset: Dataset) -> dict[str, str | None]:
    columns = dataset.columns
    kinds = {name: kind_of(element_type(columns[name].stored_type)[0]) for name in dataset.options.hash_cols}
    return {
        name: "text" if kind in TEXTS else None if kind == "null" else "integer"
        for name, kind in kinds.items()
    }
