"""The built-in steps that turn a batch's texts into tokens. They run in the reader's pool, and in scoring."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import transformers

from data_loaders import Ragged
from data_loaders.reading.transformation import checked_batch
from horovod_spark_ext.huggingface.pretrained import Pretrained, shared_tokenizer

CAUSAL_LM = "causal-lm"
# The columns that the steps add. Each is a Ragged, which the network pads to the batch's longest row.
IDS, SEGMENTS, IN_LOSS = "input_ids", "token_type_ids", "in_loss"

_DEFAULT_LENGTH, _DEFAULT_NEW_TOKENS = 512, 128
# A tokenizer keeps each call's settings on itself. It has threads of its own for the texts of one call.
_calling = threading.Lock()


@dataclass(frozen=True)
class EncodeTexts:
    """Encodes one text or a pair for classification or regression. The longer of a pair is cut first."""

    pretrained: Pretrained
    columns: Sequence[str]
    max_length: int

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        tokenizer, texts = shared_tokenizer(self.pretrained), [_texts(batch, name) for name in self.columns]
        with _calling:
            encoded = tokenizer(*texts, truncation=True, max_length=self.max_length)
        # A tokenizer that adds no tokens of its own leaves nothing of an empty text.
        tokens = {IDS: _joined([row or [tokenizer.pad_token_id] for row in encoded[IDS]])}
        if SEGMENTS in encoded:
            tokens[SEGMENTS] = _joined([row or [0] for row in encoded[SEGMENTS]])
        return batch | tokens


@dataclass(frozen=True)
class EncodePrompts:
    """Encodes the prompts that generation goes on from. A long one keeps its end."""

    pretrained: Pretrained
    column: str
    max_length: int

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        tokenizer = shared_tokenizer(self.pretrained)
        prompts = _plain_ids(tokenizer, _texts(batch, self.column))
        first = _first_ids(tokenizer)
        return batch | {IDS: _joined([_prompt(tokenizer, first, each, self.max_length) for each in prompts])}


@dataclass(frozen=True)
class EncodeExamples:
    """Encodes a language model's training texts, each after its prompt if there is one.

    The two are encoded apart, so a prompt has the tokens that it will have in generation. A text that is not
    cut ends with the end token, from which the model learns to stop.
    """

    pretrained: Pretrained
    prompt_column: str | None
    column: str
    max_length: int

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        if self.prompt_column is not None and self.column not in batch:
            return batch  # The driver is trying which of source_cols a frame to score may lack.
        tokenizer = shared_tokenizer(self.pretrained)
        encode = _plain_ids if self.prompt_column is None else _continuation_ids
        texts = encode(tokenizer, _texts(batch, self.column))
        prompts: list[list[int]] = [[]] * len(texts)
        if self.prompt_column is not None:
            prompts = _plain_ids(tokenizer, _texts(batch, self.prompt_column))
        first, rows, starts = _first_ids(tokenizer), [], []
        for prompt, text in zip(prompts, texts, strict=True):
            # A template may have written the tokens that are added here.
            text = text if self.prompt_column else _without(first, text)
            text = text[:-1] if text[-1:] == [tokenizer.eos_token_id] else text
            room = max(self.max_length - len(text) - 1, self.max_length // 2)
            start = _prompt(tokenizer, first, prompt, room) if self.prompt_column or not text else first
            rows.append([*start, *text[: self.max_length], tokenizer.eos_token_id][: self.max_length])
            starts.append(len(start))
        ids = _joined(rows)
        in_loss = np.arange(len(ids.values)) >= np.repeat(ids.offsets + starts, ids.lengths)
        return batch | {IDS: ids, IN_LOSS: ids.with_values(in_loss)}


@dataclass(frozen=True)
class AugmentTexts:
    """Runs an ``augment_fn``, which comes after the tokenizer, and encodes any texts that it changed."""

    augment_fn: Callable[..., Any]
    columns: Sequence[str]
    encode: Callable[[dict[str, Any]], Any]

    def __call__(self, batch: dict[str, Any], rng: np.random.Generator) -> Any:
        before = [_texts(batch, name) for name in self.columns]
        result = checked_batch(self.augment_fn(batch, rng), "augment_fn")
        is_same = before == [_texts(result, name) for name in self.columns]
        return result if is_same else self.encode(result)


@functools.lru_cache(maxsize=4)
def _longest_input(pretrained: Pretrained) -> int:
    """Return the most tokens that the model takes. Some have positions that no token can use."""
    config = pretrained.load(transformers.AutoConfig).get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or 0
    own: int = shared_tokenizer(pretrained).model_max_length
    return min(own, positions) if positions > 0 else own


def checked_length(pretrained: Pretrained, max_length: int | None, texts: int) -> int:
    """Return ``max_length`` or its default. Raises ``ValueError`` if the model cannot take that."""
    most = _longest_input(pretrained)
    least = shared_tokenizer(pretrained).num_special_tokens_to_add(pair=texts > 1) + 2
    if max_length is not None and not least <= max_length <= most:
        raise ValueError(
            f"max_length is {max_length}, but {pretrained.name!r} takes from {least} to {most} tokens."
        )
    return max_length or min(most, _DEFAULT_LENGTH)


def generation_lengths(pretrained: Pretrained, max_new_tokens: int | None) -> tuple[int, int]:
    """Share the model's limit between a prompt and what follows it. Raises ``ValueError`` if that fails."""
    most = _longest_input(pretrained)
    new = max_new_tokens or min(_DEFAULT_NEW_TOKENS, most // 2)
    if most < new + 2:
        raise ValueError(
            f"max_new_tokens={new} leaves no room for a prompt, since {pretrained.name!r} takes {most} "
            "tokens in all. Lower it."
        )
    return most - new, new


def decode_continuations(tokenizer: Any, rows: list[list[int]]) -> list[str]:
    """Decode new tokens after a stand-in for the prompt, since some tokenizers drop a text's first space."""
    [before] = _plain_ids(tokenizer, ["a"])
    start, *texts = tokenizer.batch_decode([[*before, *row] for row in ([], *rows)], skip_special_tokens=True)
    return [text.removeprefix(start) for text in texts]


def not_text_error(name: str, kind: object) -> ValueError:
    return ValueError(f"Column {name!r} must hold one text in each row, but holds {kind}. Cast it to string.")


def _texts(batch: dict[str, Any], name: str) -> list[str]:
    if name not in batch:
        raise ValueError(f"The transformed rows have the columns {list(batch)}, and lack the text {name!r}.")
    texts: list[Any] = batch[name].tolist()
    if others := set(map(type, texts)) - {str, np.str_}:
        raise not_text_error(name, others.pop().__name__)
    return texts


def _plain_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    with _calling:
        return list(tokenizer(texts, add_special_tokens=False, verbose=False)[IDS])


def _continuation_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Encode texts without the space that a tokenizer such as Llama 2's puts before a text's first word."""
    alone, line, joined = _plain_ids(tokenizer, ["a", "\n", "\na"])
    if joined == line + alone or joined[: len(line)] != line:
        return _plain_ids(tokenizer, texts)
    rows = _plain_ids(tokenizer, [f"\n{text}" for text in texts])
    return [
        row[len(line) :] if row[: len(line)] == line else _plain_ids(tokenizer, [text])[0]
        for row, text in zip(rows, texts, strict=True)
    ]


def _without(first: list[int], ids: list[int]) -> list[int]:
    return ids[len(first) :] if ids[: len(first)] == first else ids


def _first_ids(tokenizer: Any) -> list[int]:
    """List the tokens that the tokenizer puts before any text."""
    with _calling:
        encoded = tokenizer("a", return_special_tokens_mask=True)
    return list(encoded[IDS][: [*encoded["special_tokens_mask"], 0].index(0)])


def _prompt(tokenizer: Any, first: list[int], ids: list[int], length: int) -> list[int]:
    """Keep a prompt's end. An empty one becomes the start token, since a model needs one to go on from."""
    ids = _without(first, ids)  # A chat template writes them too.
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [*first, *ids[max(0, len(first) + len(ids) - length) :]] or [start]


def _joined(rows: list[list[int]]) -> Ragged:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Ragged.from_lengths(np.fromiter(chain.from_iterable(rows), np.int64), lengths)
