"""Scores batches of tokens with a fine-tuned model, for ``transform`` and ``predict``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from horovod_spark_ext.huggingface.pretrained import shared_tokenizer
from horovod_spark_ext.huggingface.tokenizing import IDS, SEGMENTS, decode_continuations
from horovod_spark_ext.scoring.scorer import Array
from horovod_spark_ext.torch.inputs import Batch, Inputs
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.scorer import TorchScorer


class TextScorer(TorchScorer):
    """Gives each row's logits, or with ``generation``, the keywords of ``generate``, its continuation."""

    def __init__(self, network: nn.Module | Bundle, generation: Mapping[str, Any] | None) -> None:
        super().__init__(network, Inputs((IDS,)), (), drops_extras=False)
        self._generation = generation

    def predict(self, batch: Mapping[str, Array], outputs: int | None = None) -> list[Array]:
        return self({name: batch[name] for name in (IDS, SEGMENTS) if name in batch})

    def _forward(self, batch: Batch) -> Any:
        with torch.inference_mode():
            return [
                self.module(batch) if self._generation is None else self._generate(batch, self._generation)
            ]

    def _generate(self, batch: Batch, options: Mapping[str, Any]) -> Array:
        inputs = self.module.inputs(batch, pads_left=True)  # New tokens follow the last column.
        tokenizer, width = shared_tokenizer(self.module.pretrained), inputs[IDS].shape[1]
        if options["repetition_penalty"] != 1:
            # The penalty ignores the mask, and would hit an end token that pads. So a row repeats its first.
            first = inputs[IDS].gather(1, width - batch[IDS].lengths[:, None].long())
            inputs[IDS] = inputs[IDS].where(inputs["attention_mask"].bool(), first)
        ids = self.module.transformer.generate(**inputs, **options, tokenizer=tokenizer)
        return np.array(decode_continuations(tokenizer, ids[:, width:].tolist()), object)
