"""The parameters that the text estimator and its model share."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import transformers

from data_loaders.reading.transformation import Step
from horovod_spark_ext.huggingface.tokenizing import CAUSAL_LM
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.params import ColumnParams
from horovod_spark_ext.spark_ml.params.task import CLASSIFICATION, REGRESSION

# These would change the form of the result, or do the work of another parameter.
# min_length counts a batch's padding, which min_new_tokens does not.
_NOT_FOR_GENERATION = (
    "max_length",
    "min_length",
    "max_new_tokens",
    "num_return_sequences",
    "return_dict_in_generate",
)
# transformers ignores these unless it samples, or searches with several beams.
_FOR_SAMPLING = (
    "temperature",
    "top_k",
    "top_p",
    "top_h",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
)
_FOR_BEAMS = ("length_penalty", "early_stopping")


def _generation_args(name: str, value: Any) -> dict[str, Any]:
    known = transformers.GenerationConfig().to_dict().keys() - _NOT_FOR_GENERATION
    if unknown := [key for key in checks.dict_of()(name, value) if key not in known]:
        raise ValueError(
            f"{name} cannot have {unknown[0]!r}. It takes the fields of transformers' GenerationConfig, but "
            f"for {', '.join(_NOT_FOR_GENERATION)}."
        )
    # Contrastive search takes top_k too.
    for keys, is_used, remedy in (
        (_FOR_SAMPLING, value.get("do_sample") or value.get("penalty_alpha"), "'do_sample': True"),
        (_FOR_BEAMS, (value.get("num_beams") or 1) > 1, "'num_beams' above 1"),
    ):
        if not is_used and (idle := [key for key in keys if value.get(key) is not None]):
            raise ValueError(
                f"{name} has {idle[0]!r}, which would have no effect without {remedy}. Add that, or take "
                f"{idle[0]!r} out."
            )
    return copy.deepcopy(dict(value))


class TextParams(ColumnParams):
    """How texts become tokens, and tokens become texts."""

    task: Option[str] = option(
        "`'classification'` or `'regression'` of a text or a pair, or `'causal-lm'`, which continues a text.",
        checks.one_of(CLASSIFICATION, REGRESSION, CAUSAL_LM),
    )
    max_length: Option[int] = option(
        "The most tokens of a row that the network gets. By default 512, or the model's limit if less. A "
        "text loses its end, and of a pair the longer does first. A prompt loses its beginning, and in a "
        "fit keeps at least half of this.",
        checks.positive,
    )
    max_new_tokens: Option[int] = option(
        "The most tokens that `transform` generates for a row. By default 128, or half the model's limit.",
        checks.positive,
    )
    generation_args: Option[Mapping[str, Any]] = option(
        "Further keywords of `generate`, such as `num_beams`. Decoding is greedy unless they say otherwise.",
        _generation_args,
    )

    def _encoding(self) -> Step:
        """Build the step that adds a batch's tokens."""
        raise NotImplementedError

    def _texts(self) -> list[str]:
        """List the columns that are tokenized."""
        return self._named_features()

    def _is_causal(self) -> bool:
        return bool(self.getTask() == CAUSAL_LM)

    def _task(self) -> str | None:
        return None if self._is_causal() else self.getTask()

    def _output_kind(self) -> str:
        return "logits"

    def _float_dtype(self) -> str:
        return "float32"

    def _steps(self) -> tuple[list[Step], list[Step]]:
        before, after = super()._steps()
        # The pass that finds the classes runs the steps over all rows, and needs no tokens.
        is_counting = self._task() == CLASSIFICATION and self._classes() is None
        return before, after if is_counting else [*after, self._encoding()]

    def getGroupByLength(self) -> list[str]:
        """Get ``group_by_length``. By default it names the text columns that are read from the frame."""
        if self.isSet("group_by_length"):
            return list(self.getOrDefault("group_by_length"))
        return [name for name in self._texts() if name in (*self._read_features(), *self._read_labels())]
