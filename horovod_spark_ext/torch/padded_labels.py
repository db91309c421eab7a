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

_ELEMENTWISE = {
    nn.BCELoss.forward: functional.binary_cross_entropy,
    nn.BCEWithLogitsLoss.forward: functional.binary_cross_entropy_with_logits,
    nn.HuberLoss.forward: functional.huber_loss,
    nn.L1Loss.forward: functional.l1_loss,
    nn.MSELoss.forward: functional.mse_loss,
    nn.PoissonNLLLoss.forward: functional.poisson_nll_loss,
    nn.SmoothL1Loss.forward: functional.smooth_l1_loss,
    nn.SoftMarginLoss.forward: functional.soft_margin_loss,
}


def code_of(loss: Callable[..., Any]) -> Any:
    """Return the function that computes a loss, whether that is a module, a function or a partial one."""
    function = loss.func if isinstance(loss, partial) else loss
    return getattr(type(function), "forward", function)


def takes_mask(function: Any) -> bool:
    """Whether a loss or a metric has a parameter named ``mask``."""
    try:
        return "mask" in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return False


def is_elementwise(loss: Callable[..., Any]) -> bool:
    return code_of(loss) in (*_ELEMENTWISE, *_ELEMENTWISE.values())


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
