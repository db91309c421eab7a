"""Runs a rank's share of a global batch as several calls of ``training_step``, inside one Lightning step.

Hooks, schedulers and loggers then count the same steps on any number of ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.objective import scaled
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.torch.training.pieces import PieceWeights
from horovod_spark_ext.training.shares import Share
from horovod_spark_ext.training.torch_worker import Worker


class PiecewiseStep:
    """Runs every piece forward, and all but the last backward. Lightning runs the last one's backward pass.

    Before that it zeroes the gradients, so those of the earlier pieces wait here until ``give_back``.
    """

    def __init__(self, worker: Worker, strategy: Any) -> None:
        self._worker, self._strategy = worker, strategy
        self._weights: PieceWeights | None = None
        self._held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def run(self, step: Callable[[Any], Any], share: Share, place: int, steps: int) -> Any:
        """Return what ``step`` would on the whole share, which is at ``place`` of an update's ``steps``."""
        module, pieces = self._strategy.lightning_module, self._pieces(share, place, steps)
        if not pieces:  # The step has no rows. On several ranks Lightning refuses a loss of None.
            return torch.zeros((), device=module.device, requires_grad=True)
        if len(pieces) == 1:
            return self._call(step, *pieces[0], is_first=True)
        trainer, before = module.trainer, self._take()
        outputs: list[tuple[Mapping[str, Any], int]] = []
        losses = []
        for number, (batch, rows, weighting) in enumerate(pieces, 1):
            output = self._call(step, batch, rows, weighting, is_first=number == 1)
            if (loss := output.get("loss") if isinstance(output, Mapping) else output) is None:
                continue
            if weighting is None:  # A LightningModule's loss counts as a mean over its rows.
                loss = scaled(loss, rows / max(sum(each[1] for each in pieces), 1))
            if number < len(pieces):
                with self._strategy.block_backward_sync():
                    self._strategy.backward(loss / trainer.accumulate_grad_batches, trainer.optimizers[0])
                loss = loss.detach()
            losses.append(loss)
            if isinstance(output, Mapping) and (rows or not outputs):
                outputs.append((_detached(output), rows))
        self._held = self._take()
        for parameter, gradient in before:
            parameter.grad = gradient
        if not losses:
            return None
        total = sum(losses[1:], losses[0]).requires_grad_()
        return {**_joined(outputs), "loss": total} if outputs else total

    def give_back(self) -> None:
        """Add the earlier pieces' gradients to the parameters'. Call it before each backward pass."""
        held, self._held = self._held, []
        for parameter, gradient in held:
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad

    def _pieces(self, share: Share, place: int, steps: int) -> Sequence[tuple[Any, int, Any]]:
        """List each piece's batch, its rows, and the weighting that a plain module applies itself."""
        module = self._strategy.lightning_module
        data = module.trainer.datamodule
        if not isinstance(module, PlainModule):
            return [(*piece, None) for piece in share.pieces()]
        if share.piece_count:
            share = share.with_batch(module.settled_columns(share.batch))
        self._weights = self._weights or PieceWeights(self._worker, module.objective, data.shares)
        return self._weights.pieces(share, data.untouched_feed(), place, steps)

    def _call(
        self, step: Callable[[Any], Any], batch: Any, rows: int, weighting: Any, *, is_first: bool
    ) -> Any:
        module = self._strategy.lightning_module
        lockstep = module.trainer.lockstep
        if weighting is not None:
            lockstep.plain_metrics.weighting, lockstep.plain_metrics.rows = weighting, rows
        job = self._worker.job
        is_short = job.is_short(rows) and (
            self._strategy.world_size > 1 or job.reader_options.global_batch_size
        )
        with (
            lockstep.piece(rows, is_first=is_first),
            tolerating_one_row(module) if is_short else nullcontext(),
        ):
            return step(batch)

    def _take(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        trained = trained_by(self._strategy.optimizers)
        taken = [(each, each.grad) for each in trained if each.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return taken


def _detached(output: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each.detach() if torch.is_tensor(each) else each for name, each in output.items()}


def _joined(outputs: Sequence[tuple[Mapping[str, Any], int]]) -> dict[str, Any]:
    """Join the pieces' tensors that have a value for each row, and average their numbers by rows."""
    joined, counts = dict(outputs[-1][0]), [rows for _, rows in outputs]
    for name, last in joined.items():
        values: list[Any] = [output.get(name) for output, _ in outputs]
        if not sum(counts) or not all(map(torch.is_tensor, values)):
            continue
        pairs = list(zip(values, counts, strict=True))
        if all(each.shape == (rows, *last.shape[1:]) for each, rows in pairs):
            joined[name] = torch.cat(values)
        elif last.is_floating_point() and not any(each.ndim for each in values):
            joined[name] = sum(each * rows for each, rows in pairs) / sum(counts)
    return joined
