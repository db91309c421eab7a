"""Keeps a label's padding out of its loss.

torch's own losses are known well enough to do that for them. Any other gets the mask if it has a parameter
named ``mask``, and otherwise sees the padding as zeros.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

_ELEMENTWISE: dict[type[nn.Module], Any] = {
    nn.BCELoss: functional.binary_cross_entropy,
    nn.BCEWithLogitsLoss: functional.binary_cross_entropy_with_logits,
    nn.HuberLoss: functional.huber_loss,
    nn.L1Loss: functional.l1_loss,
    nn.MSELoss: functional.mse_loss,
    nn.PoissonNLLLoss: functional.poisson_nll_loss,
    nn.SmoothL1Loss: functional.smooth_l1_loss,
    nn.SoftMarginLoss: functional.soft_margin_loss,
}
# The code of torch's losses that take each value by itself.
ELEMENTWISE = (*(kind.forward for kind in _ELEMENTWISE), *_ELEMENTWISE.values())


def takes_mask(function: Any) -> bool:
    """Whether a loss or a metric has a parameter named ``mask``."""
    try:
        return "mask" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return False


def with_mask(function: Callable[..., Any], mask: torch.Tensor | None) -> Callable[..., torch.Tensor]:
    """Bind the label's mask to a loss or a metric, if there is one and the function takes it."""
    return partial(function, mask=mask) if mask is not None and takes_mask(function) else function


def real_items(output: Any, label: Any, mask: torch.Tensor | None, *, has_classes: bool) -> tuple[Any, Any]:
    """Return an output and its label with a row for each real item, if the output has a value for each.

    With ``has_classes``, an output with one more axis than its label has the classes first, as torch's has.
    """
    if mask is None or not torch.is_tensor(output):
        return output, label
    output = output.movedim(1, -1) if has_classes and output.ndim > label.ndim else output
    return (output[mask], label[mask]) if output.shape[:2] == mask.shape else (output, label)


def spread(mask: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Return the mask in the label's shape, with an entry for each value of each item."""
    values = mask.flatten().repeat_interleave(label.numel() // mask.numel())
    return values.reshape(label.shape)


def without_padded_scores(output: torch.Tensor, mask: torch.Tensor, smoothing: float) -> torch.Tensor:
    """Give padding no probability in a cross-entropy whose classes are a row's items."""
    if output.shape != mask.shape or smoothing:
        raise ValueError(
            "cross-entropy over a padded label takes class numbers with an output of shape [batch, classes, "
            "items], or a weight for each item with an output of shape [batch, items] and no "
            "label_smoothing. For anything else, write a loss with a parameter named mask"
        )
    # Minus infinity would give NaN, since the label's 0 multiplies it.
    return output.masked_fill(~mask, torch.finfo(output.dtype).min / 2)
