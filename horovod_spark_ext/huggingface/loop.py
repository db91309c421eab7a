"""The ``train_fn`` that fine-tunes a text model, and the one that evaluates it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from horovod_spark_ext.huggingface.network import TextNetwork
from horovod_spark_ext.huggingface.tokenizing import CAUSAL_LM, IDS, IN_LOSS
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.training.context import TrainContext, pieces_of

_IGNORED = -100


@dataclass(frozen=True)
class Objective:
    """A task's loss and metrics. ``weight`` is the column that multiplies each row's loss, if any."""

    task: str
    label: str | None
    weight: str | None

    def __call__(self, network: TextNetwork, batch: Mapping[str, Any]) -> tuple[dict[str, torch.Tensor], Any]:
        """Return the batch's means by name, and the number of tokens or rows that they are over."""
        logits, others = network(batch), {}
        count: Any = len(logits)
        if self.task == CAUSAL_LM:
            # Each position predicts the next token. Moving the targets spares a copy of the logits.
            targets = batch[IDS].padded()[0].masked_fill(batch[IN_LOSS].padded()[0] == 0, _IGNORED)
            targets = functional.pad(targets[:, 1:], (0, 1), value=_IGNORED)
            losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            losses, count = losses.view_as(targets).sum(1), (targets != _IGNORED).sum()
        elif self.task == "classification":
            labels = batch[str(self.label)]
            losses = functional.cross_entropy(logits, labels, reduction="none")
            others["accuracy"] = (logits.argmax(1) == labels).double().mean()
        else:
            losses = (logits[:, 0] - batch[str(self.label)].reshape(count).to(logits.dtype)) ** 2
        if self.weight in batch:
            losses = losses * batch[str(self.weight)].reshape(len(losses)).to(losses.dtype)
        return {"loss": losses.sum() / count, **others}, count


@dataclass
class WarmUpAndDecay:
    """The rate's factor at a step: a line up from 0, then a line down to it. Checkpoints keep the fields."""

    warm_up: int
    total: int

    def __call__(self, step: int) -> float:
        if step < self.warm_up:
            return step / self.warm_up
        return max(0, self.total - step) / max(1, self.total - self.warm_up)


@dataclass(frozen=True)
class FineTuning:
    """Trains with AdamW and clipping. As in transformers' Trainer, biases and norms do not decay."""

    objective: Objective
    learning_rate: float
    weight_decay: float
    warmup_ratio: float
    max_grad_norm: float
    batches_per_update: int

    def __call__(self, ctx: TrainContext, build: Callable[[], TextNetwork]) -> TextNetwork:
        network = build()
        # The wrapper stays unsharded, and so keeps its own way of being pickled.
        model = ctx.prepare(network.transformer)
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [
            {"params": [each for each in trained if each.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
        ]
        optimizer = torch.optim.AdamW(groups, self.learning_rate, fused=True)
        warm_up = int(self.warmup_ratio * ctx.total_steps / self.batches_per_update) * self.batches_per_update
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, WarmUpAndDecay(warm_up, ctx.total_steps))
        ctx.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in ctx.epochs():
            for batch in ctx.train_batches():
                self._backward(ctx, network, batch)
                if any(each.grad is not None for each in trained):
                    torch.nn.utils.clip_grad_norm_(trained, self.max_grad_norm)
                    optimizer.step()
                    optimizer.zero_grad()
                    # An update has the rate of its first batch, as one large batch would.
                    while scheduler.last_epoch <= ctx.step:
                        scheduler.step()
            _validate(ctx, network, self.objective, "val_")
        return network

    def _backward(self, ctx: TrainContext, network: TextNetwork, batch: dict[str, Any]) -> None:
        has_run = False
        for piece, rows in pieces_of(ctx, batch):
            values, count = self.objective(network, piece)
            count, has_run = count if rows else 0, True
            ctx.backward(values["loss"], count)
            ctx.log(count=count, **values)
        if not has_run:  # The step has no rows, but may end an update whose earlier steps had some.
            ctx.backward(torch.zeros((), device=ctx.device, requires_grad=True), 0)


def evaluate(ctx: TrainContext, objective: Objective, trained: Bundle) -> TextNetwork:
    network: TextNetwork = trained.open()["model"]
    ctx.prepare(network.transformer)
    for _ in ctx.epochs():
        _validate(ctx, network, objective, "")
    return network


def _validate(ctx: TrainContext, network: TextNetwork, objective: Objective, prefix: str) -> None:
    for batch in ctx.val_batches():
        values, count = objective(network, batch)
        ctx.log(count=count, **{prefix + name: value for name, value in values.items()})
