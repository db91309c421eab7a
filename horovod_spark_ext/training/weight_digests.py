"""Recognises a fitted model's weights in another network, such as one that has loaded its ``state_dict``.

The rows of an embedding stand for the values of one vocabulary, and weights alone do not say which.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

# A vocabulary's ids count up from 0, so a table's first rows are trained however large it is.
_HASHED_VALUES = 1 << 16


def trained_digests(network: Any) -> frozenset[str]:
    """Identify a torch or Keras network by its trainable embedding tables, or else by all its matrices."""
    weights = [(is_table, weight) for is_table, is_trained, weight in _weights(network) if is_trained]
    tables = [weight for is_table, weight in weights if is_table]
    return _digests(tables or (weight for _, weight in weights))


def digests_in(network: Any) -> frozenset[str]:
    """Digest every matrix of a network. It holds another's weights if these include that one's digests."""
    return _digests(weight for _, _, weight in _weights(network))


def check_not_foreign(network: Any, foreign: Iterable[frozenset[str]]) -> None:
    """Refuse a network from ``model_fn`` that has weights which were trained with other vocabularies."""
    if (foreign := list(foreign)) and any(map(digests_in(network).issuperset, foreign)):
        raise ValueError(
            "model_fn gives the weights of a fitted model, but this fit has learnt other vocabularies or "
            "means than that one, so values would meet the wrong weights. Pass "
            "preprocessing=model.getPreprocessing() to keep that model's."
        )


def _weights(network: Any) -> Iterator[tuple[bool, bool, Any]]:
    """Yield whether each weight is an embedding table, whether it is trainable, and the weight."""
    if hasattr(type(network), "trainable_weights"):  # On torch, a Keras layer is a module too.
        yield from ((each.name == "embeddings", each.trainable, each) for each in network.weights)
    elif hasattr(type(network), "modules"):
        for module in network.modules():
            is_table = hasattr(module, "num_embeddings")
            yield from ((is_table, each.requires_grad, each) for each in module.parameters(recurse=False))


def _digests(weights: Iterable[Any]) -> frozenset[str]:
    found = set()
    for weight in weights:
        # A lazy or meta weight has no values, and slicing a sharded one would need the other ranks.
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            if len(weight.shape) >= 2 and not hasattr(weight, "device_mesh"):
                head = weight[: max(1, _HASHED_VALUES // max(1, math.prod(weight.shape[1:])))]
                values = np.asarray(head.detach().float().cpu() if hasattr(head, "detach") else head)
                if values.any():  # Untrained networks may be all zeros too.
                    found.add(hashlib.sha256(values.astype(np.float32).tobytes()).hexdigest())
    return frozenset(found)
