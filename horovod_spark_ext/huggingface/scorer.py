"""Scores batches of tokens with a fine-tuned model, for ``transform`` and ``predict``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from horovod_spark_ext.huggingface.pretrained import shared_tokenizer
from horovod_spark_ext.huggingface.tokenizing import IDS, SEGMENTS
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
        inputs, tokenizer = self.module.inputs(batch), shared_tokenizer(self.module.pretrained)
        # New tokens follow the last column, so the padding moves to the front of each row.
        lengths, width = batch[IDS].lengths, inputs[IDS].shape[1]
        order = (torch.arange(width, device=lengths.device) + lengths[:, None]) % width
        inputs = {name: each.gather(1, order) for name, each in inputs.items()}
        ids = self.module.transformer.generate(**inputs, **options, tokenizer=tokenizer)
        return np.array(tokenizer.batch_decode(ids[:, width:].tolist(), skip_special_tokens=True), object)
