"""The default loss of ``task="classification"``, and the checks of a module's output against the classes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from horovod_spark_ext.scoring.logits import (
    LOG_PROBABILITIES,
    LOGITS,
    PROBABILITIES,
    check_kind,
    check_width,
    class_scores,
    kind_by_loss,
    output_kind,
)
from horovod_spark_ext.torch.inputs import Inputs, as_list, cast, evaluating, infer_inputs, to_tensors
from horovod_spark_ext.training.classes import Classes, classes_of
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.torch_worker import to_device, to_numpy

_CPU = torch.device("cpu")
_TRIAL_ROWS = 7


class ClassLoss(nn.Module):
    """Cross-entropy of one output or of one for each class, against class indices or probabilities.

    ``settle_output`` tells it what the outputs are, before its first step.
    """

    def __init__(self, column: str) -> None:
        super().__init__()
        self.column, self.reduction = column, "mean"
        self.width, self.kind = 1, LOGITS

    def forward(self, output: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        scores = output.reshape(-1, self.width)
        label = label.reshape(len(scores), -1)
        if self.width == 1:
            binary: Callable[..., torch.Tensor] = functional.binary_cross_entropy_with_logits
            binary = functional.binary_cross_entropy if self.kind == PROBABILITIES else binary
            return binary(scores[:, 0], label[:, -1].to(scores.dtype), reduction=self.reduction)
        if self.kind == PROBABILITIES:  # The softmax in cross_entropy then undoes the logarithm.
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        if label.shape[1] == 1 and self.width == 2 and label.is_floating_point():
            label = torch.cat([1 - label, label], 1)
        is_soft = label.shape[1] > 1
        target = label.to(scores.dtype) if is_soft else cast(self.column, label[:, 0], torch.int64)
        return functional.cross_entropy(scores, target, reduction=self.reduction)


class OnCpu(TorchFunctionMode):
    """Runs a loss on the CPU wherever its weights are. ``BCELoss`` breaks a GPU's context over a logit."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*to_device(args, _CPU), **to_device(kwargs or {}, _CPU))


def settle_output(
    output: torch.Tensor, classes: Classes, loss: Any, by_network: str | None, given: str | None
) -> int:
    """Check a trial batch's output against the classes and the loss, and return its width.

    ``by_network`` is what the module's last activation makes, and ``given`` the user's ``output_kind``.

    Raises:
        ValueError: If the width is wrong, or the loss would take the output for something that it is not.
    """
    scores = class_scores(to_numpy(torch.atleast_1d(output)), classes)
    width: int = scores.shape[1]
    wanted = None if isinstance(loss, ClassLoss) else _kind_for(loss, output, width)
    kind = given or output_kind(scores, by_network, wanted)
    # A squared error trains a linear output to be a probability, so that is no conflict.
    check_kind(kind, width, wanted if given or by_network else None, loss)
    if isinstance(loss, ClassLoss):
        loss.width, loss.kind = width, kind
    return width


def try_width(module: nn.Module, inputs: Inputs, job: Job) -> None:
    """Refuse a module with steps of its own if ``forward`` gives the features a wrong number of outputs."""
    if (classes := classes_of(job)) is None or any(map(is_lazy, module.parameters())):
        return
    try:
        batch = to_tensors(job.reader_options.transformation(job.reader_options.train.head(_TRIAL_ROWS)))
        with evaluating(module), torch.random.fork_rng([]):
            outputs = infer_inputs(module, inputs, batch).predict(module, batch)
        width = as_list(outputs, job.label_cols)[0].numel() // len(batch[classes.column])
    except Exception:  # Only its steps may know how to call it. Scoring then checks the width.
        return
    check_width(width, classes)


@contextmanager
def watching_width(module: nn.Module, job: Job, rows: int) -> Iterator[None]:
    """Do the same for the calls of a module in the block, which trains on a batch of ``rows``."""
    if (classes := classes_of(job)) is None or isinstance(module, torch.jit.ScriptModule):
        yield
        return

    def check(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # A further argument may ask for something else, such as embeddings or the loss.
        is_as_scored = len(args) + len(kwargs) == len(job.feature_cols)
        if is_as_scored and torch.is_tensor(output) and output.shape[:1] == (rows,):
            check_width(output.numel() // rows, classes)

    with module.register_forward_hook(check, with_kwargs=True):
        yield


def _kind_for(loss: Any, output: torch.Tensor, width: int) -> str | None:
    """Name what a user's loss takes, as far as that is certain."""
    if width > 1:
        function = loss.func if isinstance(loss, partial) else getattr(type(loss), "forward", loss)
        if function in (nn.CrossEntropyLoss.forward, functional.cross_entropy):
            return LOGITS
        return LOG_PROBABILITIES if function in (nn.NLLLoss.forward, functional.nll_loss) else None

    def loss_at(*values: float) -> float:
        pair = (torch.full(output.shape, each, dtype=output.dtype) for each in values)
        with torch.random.fork_rng([]), OnCpu():
            return float(loss(*pair).mean())

    return kind_by_loss(loss_at)


def likeliest_class(label: torch.Tensor, output: torch.Tensor, width: int) -> torch.Tensor:
    """Return what the metrics take for a label that may be soft: its class, in the form of a hard label."""
    if not label.is_floating_point():
        return label
    rows = label.reshape(output.numel() // width, -1)
    classes = rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0].round().long()
    return classes.reshape(output.shape).to(label.dtype) if width == 1 else classes
