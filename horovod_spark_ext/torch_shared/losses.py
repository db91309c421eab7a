"""What a torch loss averages over, as far as its settings show. Any other counts as a mean over rows."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from horovod_spark_ext.training.weighting import Weighting

Loss = Callable[..., torch.Tensor]

# These divide by the class weights of the labels that are not ignored. A subclass's own forward may not.
_COUNTING = (nn.CrossEntropyLoss.forward, nn.NLLLoss.forward, functional.cross_entropy, functional.nll_loss)
_DEFAULT_IGNORE_INDEX = -100


def reduction_of(loss: Loss) -> Any:
    """The ``reduction`` of a loss object, or of a ``functools.partial``. It is "mean" if there is none."""
    return _setting(loss, "reduction", "mean")


def is_sum(loss: Loss) -> bool:
    return bool(reduction_of(loss) == "sum")


def counts_labels(loss: Loss) -> bool:
    """Whether the loss is a mean that leaves out ignored labels, and weights the others by their class."""
    function = loss.func if isinstance(loss, partial) else loss
    return getattr(type(function), "forward", function) in _COUNTING and reduction_of(loss) == "mean"


def class_weights(loss: Loss) -> torch.Tensor | None:
    """Those of a loss that ``counts_labels``."""
    return _setting(loss, "weight", None)  # type: ignore[no-any-return]


def label_count(loss: Loss, label: Any) -> torch.Tensor | None:
    """What the loss divides by for these labels, in float64. None if that is in proportion to the rows."""
    # With probabilities for labels, the divisor is the number of rows whatever the class weights are.
    if not counts_labels(loss) or not torch.is_tensor(label) or label.is_floating_point():
        return None
    classes: torch.Tensor = label.long()
    is_kept: torch.Tensor = classes != _setting(loss, "ignore_index", _DEFAULT_IGNORE_INDEX)
    if (weight := class_weights(loss)) is None:
        return is_kept.sum(dtype=torch.float64)
    # The loss itself refuses a class that is out of range, with a better message than indexing has.
    return (weight.detach()[classes.clamp(0, len(weight) - 1)] * is_kept).sum(dtype=torch.float64)


def unreduced(loss: Loss) -> Loss:
    """The loss of each value, from an ``nn.*Loss``, a functional one, or one that never reduces."""
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        twin: Any = copy.copy(loss)
        twin.reduction = "none"
        return twin  # type: ignore[no-any-return]
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None, None, reduction="none")
    except (TypeError, ValueError):
        return loss
    return partial(loss, reduction="none")


def row_factor(weighting: Weighting, rows: int, device: torch.device) -> Any:
    """The factor of a loss that is a mean over this rank's ``rows``. Every rank must call it."""
    if not weighting.rows_may_differ:
        return 1
    return weighting.factors(torch.full((1,), rows, dtype=torch.float64, device=device))[0]


def scaled(loss: torch.Tensor, factor: Any) -> torch.Tensor:
    """The loss times a number or a tensor, in the loss's own type."""
    if isinstance(factor, torch.Tensor):
        return loss * factor.to(loss.dtype)
    return loss if factor == 1 else loss * factor


def _setting(loss: Loss, name: str, default: Any) -> Any:
    keywords: Mapping[str, Any] = loss.keywords if isinstance(loss, partial) else {}
    return keywords.get(name, getattr(loss, name, default))
