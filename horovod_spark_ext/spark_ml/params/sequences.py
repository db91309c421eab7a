"""The parameters for uneven arrays, and what they mean for an estimator and its model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from data_loaders import Column
from data_loaders.decode.columns import matching_names
from data_loaders.decode.sequences import (
    PadTo,
    SequenceForm,
    TruncateTo,
    checked_pad_to,
    checked_truncate_to,
    mask_name,
    sequence_forms,
    sequence_steps,
)
from data_loaders.reading.transformation import Step
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Declared, Option, option


def _padded_length(name: str, value: Any) -> PadTo:
    return checked_pad_to(name, value if isinstance(value, str) else checks.positive(name, value))


class SequenceParams(Declared):
    """The part of ``ColumnParams`` that pads, truncates and packs array columns."""

    pad_to: Option[Mapping[str, PadTo]] = option(
        "The length to which each named array column is padded with zeros, or `'longest'` for that of the "
        "batch's longest row, which also adds the column `<name>_mask`. A masked label's padding is left "
        "out of the framework's own losses and metrics. Any other loss gets zeros, and the mask if it has a "
        "parameter `mask`. Cross-entropy over a row's items takes no `label_smoothing`.",
        checks.dict_of(_padded_length),
    )
    truncate_to: Option[Mapping[str, TruncateTo]] = option(
        "The most items that each named array column keeps: `100` for its first, or `(100, 'last')`. An "
        "output with a value for each item has a null for each that was cut off.",
        checks.dict_of(checked_truncate_to),
    )
    ragged_cols: Option[Sequence[str]] = option(
        "Array columns that reach the network as a `Ragged`, with `values` and `offsets`. Keras gets them "
        "padded, with a mask. The built-in PyTorch loop takes no ragged label. A batch transformation gets "
        "a `Ragged` for any column of varying length, which is padded afterwards.",
        checks.names,
    )
    mask_cols: Option[Sequence[str]] = option(
        "Columns with a fixed `pad_to` that get a `<name>_mask` too. A network or a loss that names the "
        "mask as an argument gets it without this. One from `model_fn` or `train_fn` is built too late for "
        "that, and needs this.",
        checks.names,
    )

    def _network_features(self) -> list[str]:
        raise NotImplementedError

    def _network_labels(self) -> list[str]:
        raise NotImplementedError

    def _read_columns(self) -> list[str]:
        """List the frame's columns from which the features and the labels come."""
        raise NotImplementedError

    def _network_columns(self) -> list[str]:
        return [*self._network_features(), *self._network_labels()]

    def _sequence_options(self) -> dict[str, Any]:
        """Collect the four options, as ``ColumnOptions`` takes them."""
        return {
            "pad_to": self.getPadTo() or {},
            "truncate_to": self.getTruncateTo() or {},
            "ragged_cols": self.getRaggedCols() or (),
            "mask_cols": self.getMaskCols() or (),
        }

    def _sequence_forms(self) -> dict[str, SequenceForm]:
        return sequence_forms(**self._sequence_options())

    def _masks(self) -> dict[str, str]:
        """Map the name of each mask that a batch gets to its column."""
        return {mask_name(name): name for name, form in self._sequence_forms().items() if form.has_mask}

    def _made_and_padded(self) -> dict[str, SequenceForm]:
        """Find the features and labels that a transformation makes, and that have only a fixed ``pad_to``."""
        return {
            name: SequenceForm(length)
            for name, length in (self.getPadTo() or {}).items()
            if name in self._network_columns() and name not in self._sequence_forms()
            if not matching_names(name, self._read_columns())
        }

    def _options_for_reading(self) -> dict[str, Any]:
        options, made = self._sequence_options(), self._made_and_padded()
        return options | {"pad_to": {name: to for name, to in options["pad_to"].items() if name not in made}}

    def _sequence_steps(self) -> tuple[list[Step], list[Step]]:
        """List the steps that go before the user's transformations, and those that go after."""
        forms = self._sequence_forms() | self._made_and_padded()
        before, after = sequence_steps(forms, self._read_columns(), self._network_labels())
        return [*before], [*after]

    def _with_masks(self, is_asked_for: Callable[[str], bool]) -> Self:
        """Return this object, or a copy whose ``mask_cols`` also has the columns that ``is_asked_for``."""
        taken = {*self._masks(), *self._network_columns(), *self._read_columns()}
        padded = (name for name in self.getPadTo() or () if name in self._network_columns())
        asked = [name for name in padded if mask_name(name) not in taken and is_asked_for(name)]
        return self.copy({"mask_cols": [*(self.getMaskCols() or ()), *asked]}) if asked else self

    def _check_sequences(self, *, is_transformed: bool, other_reader: str | None) -> None:
        """Refuse a name that no batch will have, and a reader other than ours, which is described."""
        forms, known = self._sequence_forms(), {*self._read_columns(), *self._network_columns()}
        if (unknown := [name for name in forms if name not in known]) and not is_transformed:
            raise ValueError(
                f"pad_to, truncate_to, ragged_cols or mask_cols names {unknown}, but the fit's columns are "
                f"{sorted(known)}. Spell the names alike."
            )
        self._sequence_steps()  # It refuses a mask with the name of a column.
        if forms and other_reader:
            raise ValueError(
                f"The columns {list(forms)} cannot be ragged, truncated, masked or padded to the longest row "
                f"with {other_reader}. Use the built-in reader, or only a fixed pad_to."
            )


def known_shape(column: Column) -> tuple[int | None, ...] | None:
    """Return the shape of a row, with one item where only their number varies. None if more is open."""
    shape = (column.shape[0] or 1, *column.shape[1:]) if column.form else column.shape
    return None if None in shape else shape
