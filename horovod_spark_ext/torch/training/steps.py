"""The built-in loop's kinds of step: the regular one, one with a closure, and a ``train_minibatch_fn``."""

from __future__ import annotations

import copy
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from horovod_spark_ext.torch.inputs import Batch
from horovod_spark_ext.torch.objective import Evaluation, Objective
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.optimization import Optimization
from horovod_spark_ext.torch.training.pieces import PieceWeights, WeightedPiece
from horovod_spark_ext.training.weighting import Term, Weighting

Backward = Callable[[torch.Tensor], None]
Results = Iterator[tuple[Evaluation, int]]  # What each piece of a batch gave, and its rows.


class Steps:
    """Updates the weights after every ``backward_passes_per_step`` batches, and after an epoch's last."""

    def __init__(self, fit: Fit, objective: Objective, optimization: Optimization) -> None:
        self._fit, self._worker, self._gradients = fit, fit.worker, fit.gradients
        self._objective, self._optimization = objective, optimization
        self._weighting = Weighting(fit.worker.job, fit.worker.collectives)
        self._weights = PieceWeights(fit.worker, objective, fit.shares)

    def train(self, batch: Batch, backward: Backward) -> Results:
        """Train on a batch. ``backward`` is the context's."""
        pieces = self._pieces(batch)
        for piece in self._fit.in_turn(pieces):
            # The module may run backward passes of its own, on some ranks.
            with self._gradients.accumulating():
                result = self._objective.evaluate(piece.batch, weighting=piece.weighting)
            if len(pieces) > 1:  # The first piece stands for the step in the progress bar.
                self._fit.add_loss(result.loss.detach() * len(pieces))
            backward(result.loss)
            yield result, piece.rows
        if not pieces:  # The step has no rows, but may end an update whose earlier steps had some.
            backward(torch.zeros((), device=self._worker.device, requires_grad=True))
        if self._gradients.is_update_due and not self._gradients.has_overflowed:
            self._optimization.step()

    def _pieces(self, batch: Batch) -> list[WeightedPiece]:
        fit, group = self._fit, self._gradients.group
        return self._weights.pieces(fit.shares.of(batch), fit.train_feed, fit.step - group.start, len(group))

    def end_epoch(self) -> None:
        """Apply gradients that still wait for an update. Only a user's step leaves any."""

    def _agree(self, loss: torch.Tensor) -> torch.Tensor:
        """End a closure. A line search reads the loss too, and must take the same path on every rank."""
        total: torch.Tensor = self._worker.collectives.allreduce(loss)
        return total / self._worker.context.size


class ClosureSteps(Steps):
    """Steps an optimizer such as L-BFGS, which runs an update's batches as often as it needs."""

    _earlier: tuple[WeightedPiece, ...] = ()  # The update's pieces so far. No checkpoint is taken among them.

    def train(self, batch: Batch, backward: Backward) -> Results:
        if not self._gradients.is_update_due:
            batch = copy.deepcopy(batch)  # A loader may reuse the batch's memory.
        own = self._pieces(batch)
        if not self._gradients.is_update_due:
            self._earlier += tuple(own)
            yield from ((self._evaluate(each), each.rows) for each in own)
            return
        pieces, self._earlier, steps = (*self._earlier, *own), (), len(self._gradients.group)
        first: dict[int, Evaluation] = {}  # As with any optimizer, metrics are those from before the update.

        @torch.enable_grad()
        def closure() -> Any:
            self._optimization.zero_grad()
            losses = []
            for place, each in enumerate(pieces, len(own) - len(pieces)):  # Earlier steps' are below 0.
                with self._gradients.accumulating(each is not pieces[-1]):
                    result = self._evaluate(each)
                    (result.loss / steps).backward()
                losses.append(result.loss.detach())
                if place >= 0:
                    first.setdefault(place, result)
            self._optimization.clip()
            return self._agree(torch.stack(losses).sum() / steps)

        if pieces:
            self._optimization.optimizers[0].step(closure)
        self._optimization.zero_grad()
        self._optimization.schedules.after_update()
        for place, result in first.items():
            yield result._replace(loss=result.loss.detach() * len(own)), own[place].rows

    def _evaluate(self, piece: WeightedPiece) -> Evaluation:
        with self._fit.tolerating(piece.rows):
            return self._objective.evaluate(piece.batch, weighting=piece.weighting)


class CustomSteps(Steps):
    """Runs a ``train_minibatch_fn``, whose call of ``optimizer.step()`` first averages the gradients.

    To clip the averages, the function calls ``optimizer.synchronize()`` earlier, as with Horovod's optimizer.
    The optimizer and its schedulers have our hooks until the fit ends.
    """

    def __init__(
        self, fit: Fit, objective: Objective, optimization: Optimization, parts: Mapping[str, Any]
    ) -> None:
        super().__init__(fit, objective, optimization)
        [optimizer], self._function, undo = optimization.optimizers, parts["train_minibatch_fn"], fit.undo
        self._optimizer = optimizer
        # Ranks may run different numbers of backward passes, so none of them may start an exchange.
        undo.enter_context(fit.gradients.accumulating())
        self._is_pending = self._is_averaged = False
        self._row_factor = 1.0
        fit.own["steps"] = self
        undo.enter_context(optimizer.register_step_pre_hook(self._before_step))
        undo.enter_context(optimizer.register_step_post_hook(self._after_step))
        for parameter in self._trained():
            undo.enter_context(parameter.register_post_accumulate_grad_hook(self._after_backward))
            if self._weighting.rows_may_differ:
                undo.enter_context(parameter.register_hook(self._weighted))
        for name, method in (("synchronize", self._average), ("skip_synchronize", self._skipping)):
            setattr(optimizer, name, method)
            undo.callback(delattr, optimizer, name)
        if parts["schedulers"]:
            # A scheduler looks for its wrapper around the optimizer's step, which a pickle does not keep.
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
        for scheduler in parts["schedulers"]:
            if isinstance(scheduler, ReduceLROnPlateau):
                vars(scheduler)["step"] = partial(self._step_on_mean, scheduler)
                undo.callback(delattr, scheduler, "step")

    def train(self, batch: Batch, backward: Backward) -> Results:
        for piece in self._weights.pieces(self._fit.shares.of(batch), None):
            yield self._run(*piece), piece.rows

    def _run(self, batch: Batch, rows: int, weighting: Weighting) -> Evaluation:
        objective = self._objective
        inputs, labels, weights = objective.prepare(batch)
        # The function may add to the loss, or compute its own. So every gradient is weighted as that of a
        # mean over rows, and loss_fn applies only what its terms need beyond that.
        *factors, row_factor = objective.factors(batch, labels, weighting)
        self._row_factor = float(row_factor) if self._weighting.rows_may_differ else 1.0
        divisor = self._row_factor or 1.0
        result = self._function(
            objective.module,
            self._optimizer,
            objective.align,
            partial(
                objective.loss, factors=[each / divisor for each in factors], masks=objective.masks(batch)
            ),
            inputs,
            labels,
            weights,
            self._worker.job.backward_passes_per_step,
            self._fit.step,
        )
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                f"train_minibatch_fn must return (outputs, loss), but gave {type(result).__name__}."
            )
        loss = torch.as_tensor(result[1]).detach().double().mean()
        outputs, labels = objective.align(result[0], labels)
        return Evaluation(
            outputs, labels, loss * self._row_factor, [Term(loss, rows)], weights, objective.masks(batch)
        )

    def end_epoch(self) -> None:
        # A function may leave each update to the next batch, and so the last one to us.
        if any(self._worker.collectives.allgather_object(self._is_pending)):
            self._optimizer.step()
            self._optimizer.zero_grad()

    def state_dict(self) -> list[torch.Tensor | None] | None:
        """Return this rank's own gradients that wait for an update. They have not been averaged yet."""
        return [each.grad for each in self._trained()] if self._is_pending else None

    def load_state_dict(self, gradients: list[torch.Tensor | None] | None) -> None:
        if gradients is not None:
            self._is_pending = True
            for parameter, gradient in zip(self._trained(), gradients, strict=True):
                parameter.grad = gradient

    def _trained(self) -> list[torch.Tensor]:
        return [each for each in self._optimization.parameters() if each.requires_grad]

    def _average(self) -> None:
        for network in () if self._is_averaged else self._gradients.networks:
            network.average()
        self._is_averaged = True

    @contextmanager
    def _skipping(self) -> Iterator[None]:
        self._is_averaged = True
        yield

    def _weighted(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient if gradient is None or self._row_factor == 1 else gradient * self._row_factor

    def _after_backward(self, parameter: torch.Tensor) -> None:
        self._is_pending, self._is_averaged = True, False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._average()
            return self._optimization.clip()

        def averaged() -> torch.Tensor:
            loss = torch.as_tensor(closure()).detach()
            self._average()
            self._optimization.clip()
            return self._agree(loss * self._row_factor)

        return args[:1], kwargs | {"closure": averaged}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._is_pending = self._is_averaged = False
        self._optimization.schedules.after_update()

    def _step_on_mean(self, scheduler: ReduceLROnPlateau, metrics: Any) -> None:
        """Step on the mean over ranks, or else they would lower their rates at different steps."""
        shares = self._worker.collectives.allgather_object(float(metrics))
        type(scheduler).step(scheduler, statistics.fmean(shares))
