"""A plain module's learning rates through the fits of a run."""

from __future__ import annotations

import copy
import statistics
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.torch_shared.optimizers import (
    apply_new_settings,
    is_same_setting,
    scale_learning_rates,
    settings_of,
)


class Rates:
    """Scales the rates for the workers, and lets a setting that the user has changed win over a checkpoint.

    Args:
        optimizer: As the user gave it, before it takes a checkpoint's state.
        schedulers: Those that a ``train_minibatch_fn`` steps.
        lr_scale: What this fit multiplies the user's rates by.
    """

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], lr_scale: int) -> None:
        self._optimizer, self._schedulers, self._lr_scale = optimizer, schedulers, lr_scale
        self._given = settings_of(optimizer)
        self._schedules = [(type(each).__name__, copy.deepcopy(each.state_dict())) for each in schedulers]

    def start(self) -> None:
        scale_learning_rates(self._lr_scale, [self._optimizer], self._schedulers)

    def resume(self, state: Mapping[str, Any] | None, lr_factor: float, *, keeps_unknown: bool) -> None:
        """Call it in place of ``start``, once the optimizer has loaded the checkpoint.

        Args:
            state: The checkpoint's ``state_dict``, if it has one.
            lr_factor: What the checkpoint's rates must be multiplied by for this fit.
            keeps_unknown: Whether, without a ``state``, the checkpoint's settings win over the given ones.
        """
        optimizer = self._optimizer
        scale_learning_rates(lr_factor, [optimizer])
        if state is None:
            earlier = self._given if keeps_unknown else settings_of(optimizer, self._lr_scale)
            is_rescheduled = False
        else:
            # Under another schedule, the rate that the old one had reached means nothing.
            earlier, is_rescheduled = state["given"], not is_same_setting(state["schedules"], self._schedules)
        has_new_rate = apply_new_settings(
            optimizer, self._given, earlier, self._lr_scale, resets_rates=is_rescheduled
        )
        if has_new_rate or state is None:
            scale_learning_rates(self._lr_scale, [], self._schedulers)
        else:
            for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
                scheduler.load_state_dict(saved)
            scale_learning_rates(lr_factor, [], self._schedulers)

    @contextmanager
    def scheduling(self, collectives: Collectives) -> Iterator[None]:
        """The block in which the user's step runs the schedulers."""
        with ExitStack() as undo:
            if self._schedulers:
                # A scheduler looks for its wrapper around the optimizer's step, which a pickle does not keep.
                undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", r"Seems like `optimizer\.step\(\)` has been overridden")
            for scheduler in self._schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    vars(scheduler)["step"] = partial(_step_on_mean, scheduler, collectives)
                    undo.callback(delattr, scheduler, "step")
            yield

    def unscale(self) -> None:
        """Bring the optimizer back to the user's scale, in which a fitted model hands it out."""
        scale_learning_rates(1 / self._lr_scale, [self._optimizer])

    def state_dict(self) -> dict[str, Any]:
        schedulers = [
            {name: value for name, value in each.state_dict().items() if name != "step"}
            for each in self._schedulers
        ]
        return {"given": self._given, "schedules": self._schedules, "schedulers": schedulers}


def _step_on_mean(scheduler: ReduceLROnPlateau, collectives: Collectives, metrics: Any) -> None:
    """Ranks that judged their own losses would lower their rates at different steps, and drift apart."""
    type(scheduler).step(scheduler, statistics.fmean(collectives.allgather_object(float(metrics))))
