"""Builds the schedulers of ``scheduler_fn``, steps them, and brings them to where a resumed run stands.

A checkpoint holds no scheduler's state, only how far the run has come. The schedulers are built anew and
stepped that far, which is also right if the number of updates, the scale of the rates or the function has
changed since.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from horovod_spark_ext.torch.checkpoints.resume import settings_of
from horovod_spark_ext.torch.learning_rate import forget_schedule, is_foreign, set_learning_rate, unscaled
from horovod_spark_ext.torch.optimizers import GROUP_RATES, scale_learning_rates
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job

# What a scheduler may write into an optimizer's groups. The cyclic ones move the momentum too.
_SCHEDULED = (*GROUP_RATES, "momentum", "betas", "base_momentum", "max_momentum")
# These rates of a new schedule do not depend on its length, as the first step's may.
_FIXED_RATES = ("initial_lr", "max_lr")
# This many updates show whether a schedule follows the optimizer's rate.
_TRIED_UPDATES = 100


class Schedules:
    """One scheduler for each optimizer. Build it from the optimizers as the user gave them, then ``start``.

    Args:
        job: The fit.
        fit_state: Where it stands.
        steps_left: The batches that it has still to train on.
        optimizers: Each is passed to ``scheduler_fn``.
        scheduler_fn: The user's function, or None for constant rates.
    """

    def __init__(
        self,
        job: Job,
        fit_state: FitState,
        steps_left: int,
        optimizers: Sequence[Optimizer],
        scheduler_fn: Callable[[Optimizer, int], Any] | None,
    ) -> None:
        self._job, self._fit_state, self._optimizers = job, fit_state, optimizers
        self._function, self._fit_steps = scheduler_fn, self._steps_done() + steps_left
        rule, loss = job.early_stopping, "loss" if job.reader_options.val is None else "val_loss"
        self._monitor, self._mode = (loss, "min") if rule is None else (rule.monitor, rule.mode)
        self._given = [settings_of(each) for each in optimizers]
        self._by_update: list[LRScheduler] = []
        self._by_epoch: list[ReduceLROnPlateau] = []
        self._kind = ""
        self._factor = 1.0  # What the rates were multiplied by after the schedulers were built.
        self._earlier = self._updates = self._total = 0  # All three count from the start of the schedule.
        self._watched: list[float] = []

    def start(self, saved: Mapping[str, Any] | None) -> None:
        """Set the restored optimizers' rates. ``saved`` is the checkpoint's ``state_dict``."""
        if self._function is None:
            if saved:  # The rate that an earlier schedule had reached means nothing now.
                self._reset_groups()
                scale_learning_rates(self._job.lr_scale, self._optimizers)
            return
        is_new_fit = self._fit_state.is_new_fit
        self._build(saved["updates" if is_new_fit else "earlier"] if saved else 0)
        if saved and is_new_fit and saved["kind"] != self._kind:
            saved = None
            self._build(0)
        self._updates = self._earlier + self._updates_in(self._steps_done())
        if saved and not is_new_fit:
            self._updates = max(0, self._updates - saved["missed"])
        self._watched = list(saved["watched"]) if saved and saved["kind"] == self._kind else []
        with _without_updates():
            for scheduler in self._by_update:
                for _ in range(min(self._updates, self._total)):
                    self._step(scheduler)
        for plateau in self._by_epoch:
            for value in self._watched:
                self._step(plateau, value)

    def after_update(self) -> None:
        self._updates += 1
        # Only a train_minibatch_fn can make more updates than were planned.
        for scheduler in self._by_update if self._updates <= self._total else ():
            self._step(scheduler)

    def after_epoch(self, metrics: Callable[[], Mapping[str, float]]) -> None:
        """Give ``ReduceLROnPlateau`` the epoch's value over all ranks."""
        if self._by_epoch:
            self._watched.append(metrics()[self._monitor])
        for plateau in self._by_epoch:
            self._step(plateau, self._watched[-1])

    def state_dict(self) -> dict[str, Any] | None:
        """Return how far the schedule has come. The fit's state must have been advanced to this step."""
        if self._function is None:
            return None
        # An update that overflowed in float16 was planned, and never made.
        missed = self._earlier + self._updates_in(self._steps_done()) - self._updates
        counts = {"earlier": self._earlier, "updates": self._updates, "missed": missed}
        return {"kind": self._kind, **counts, "watched": list(self._watched)}

    def _step(self, scheduler: LRScheduler, *value: Any) -> None:
        is_scaled = self._factor != 1 and is_foreign(scheduler)
        with unscaled(self._factor, scheduler) if is_scaled else nullcontext():
            scheduler.step(*value)

    def _build(self, earlier: int) -> None:
        """Make the schedulers for this fit's updates, which follow that many of the run's earlier fits."""
        self._earlier, self._total = earlier, max(1, earlier + self._updates_in(self._fit_steps))
        schedulers, self._factor = self._new_schedulers(), self._job.lr_scale
        if (rate := self._job.learning_rate) is not None:
            if any(map(is_foreign, schedulers)):
                self._check_rate_is_used(rate)
                schedulers = self._new_schedulers()
            # A cyclic scheduler brings rates of its own.
            self._factor *= set_learning_rate(rate, self._optimizers, schedulers)
        self._by_epoch = [each for each in schedulers if isinstance(each, ReduceLROnPlateau)]
        self._by_update = [each for each in schedulers if not isinstance(each, ReduceLROnPlateau)]
        groups = [group for each in self._optimizers for group in each.param_groups]
        rates = [
            [float(each[key]) for key in _FIXED_RATES if key in each] or float(each["lr"]) for each in groups
        ]
        names = [type(each).__name__ for each in schedulers] + [self._monitor] * bool(self._by_epoch)
        self._kind = f"{names} from {rates}"
        scale_learning_rates(self._job.lr_scale, self._optimizers, schedulers)

    def _new_schedulers(self, factor: float = 1) -> list[LRScheduler]:
        self._reset_groups()
        scale_learning_rates(factor, self._optimizers)
        return [each for each in map(self._scheduler_for, self._optimizers) if each is not None]

    def _check_rate_is_used(self, rate: float) -> None:
        """Refuse schedulers that give the same rates, whichever one their optimizers had."""

        def first_rates(factor: float) -> list[float]:
            schedulers, rates = self._new_schedulers(factor), []
            groups = [group for each in self._optimizers for group in each.param_groups]
            # A scheduler may have put its own peak into the groups, where learning_rate finds it.
            peak = max(float(each.get("max_lr", each.get("initial_lr", each["lr"]))) for each in groups)
            for _ in range(min(self._total, _TRIED_UPDATES)):
                rates += [float(each["lr"]) * rate * factor / (peak or 1) for each in groups]
                for each in schedulers:
                    if not isinstance(each, ReduceLROnPlateau):
                        each.step()
            return rates

        with _without_updates():
            full, half = first_rates(1), first_rates(0.5)
        if full == half and any(full):
            raise ValueError(
                "learning_rate would have no effect, since the scheduler of scheduler_fn sets rates without "
                "regard to its optimizer's. Give it optimizer.param_groups[0]['lr'] as its rate, or leave "
                "learning_rate out."
            )

    def _scheduler_for(self, optimizer: Optimizer) -> LRScheduler | None:
        assert self._function is not None
        scheduler = self._function(optimizer, self._total)
        if scheduler is None and len(self._optimizers) > 1:
            return None
        if not isinstance(scheduler, LRScheduler) or scheduler.optimizer is not optimizer:
            raise ValueError(
                "scheduler_fn must return one scheduler of torch.optim.lr_scheduler, on the optimizer that "
                f"it is given, but returned {scheduler!r}. SequentialLR or ChainedScheduler joins several."
            )
        if (length := getattr(scheduler, "total_steps", self._total)) < self._total:
            raise ValueError(
                f"The {type(scheduler).__name__} of scheduler_fn ends after {length} updates, and the run "
                f"has {self._total}. Build it with the total_steps that scheduler_fn is given."
            )
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != self._mode:
            raise ValueError(
                f"The ReduceLROnPlateau of scheduler_fn has mode={scheduler.mode!r}, but it watches "
                f"{self._monitor}, which needs mode={self._mode!r}. Change its mode, or set monitor."
            )
        return scheduler

    def _reset_groups(self) -> None:
        for optimizer, groups in zip(self._optimizers, self._given, strict=True):
            for group, given in zip(optimizer.param_groups, groups, strict=True):
                for name in _SCHEDULED:
                    group.pop(name, None)
                group.update(copy.deepcopy({name: given[name] for name in _SCHEDULED if name in given}))
                forget_schedule(group)  # A fitted model's optimizer has the rates of its last schedule.

    def _steps_done(self) -> int:
        """Count this fit's batches so far, as if its epochs had always had their present length."""
        state = self._fit_state
        return (state.epoch - state.first_epoch) * self._job.reader_options.train_steps + state.step

    def _updates_in(self, steps: int) -> int:
        """Count the updates in the fit's first ``steps``. An epoch's last may have fewer batches."""
        passes, epoch_steps = self._job.backward_passes_per_step, self._job.reader_options.train_steps
        epochs, rest = divmod(steps, epoch_steps)
        return epochs * math.ceil(epoch_steps / passes) + math.ceil(rest / passes)


@contextmanager
def _without_updates() -> Iterator[None]:
    """Let schedulers step though their optimizers do not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        yield
