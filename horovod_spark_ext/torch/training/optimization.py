"""The optimizers of the built-in loop: their updates, with clipping and schedules, and their checkpoints."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import torch

from horovod_spark_ext.torch.checkpoints import resume
from horovod_spark_ext.torch.embeddings.updates import clip_grad_norm_
from horovod_spark_ext.torch.learning_rate import set_learning_rate
from horovod_spark_ext.torch.optimizers import (
    check_unscaled_loss,
    listed,
    move_to_parameters,
    parameters_of,
    scale_learning_rates,
)
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.schedules import Schedules


class Optimization:
    """Updates the weights with one or more optimizers, which all step on the gradients of the one loss.

    Args:
        fit: This rank's fit.
        parts: The user's objects. "schedulers" are those that a ``train_minibatch_fn`` steps itself.

    Attributes:
        optimizers: They share no parameter.
        by_name: The same, under their keys in a checkpoint.
        schedules: Those of ``scheduler_fn``.
    """

    def __init__(self, fit: Fit, parts: Mapping[str, Any]) -> None:
        job, self._fit = fit.worker.job, fit
        self.optimizers = listed(parts["optimizer"])
        self._max_norm, self._own_schedulers = parts.get("max_grad_norm"), parts["schedulers"]
        self._has_own_step = parts["train_minibatch_fn"] is not None
        if self._has_own_step and len(self.optimizers) > 1:
            raise ValueError(
                f"train_minibatch_fn takes one optimizer, but optimizer_fn returned {len(self.optimizers)}. "
                "Leave the steps to the estimator, or write the loop as a train_fn."
            )
        for optimizer in self.optimizers if job.mixed_precision == "float16" else ():
            check_unscaled_loss(optimizer)
        if job.learning_rate is not None:  # From here on it counts as the optimizers' own.
            set_learning_rate(job.learning_rate, self.optimizers, self._own_schedulers)
        names = ["optimizer", *(f"optimizer_{each}" for each in range(1, len(self.optimizers)))]
        self.by_name = dict(zip(names, self.optimizers, strict=True))
        self._states = [resume.OptimizerState(job, each, self._own_schedulers) for each in self.optimizers]
        steps_left = fit.total_steps - fit.state.steps_trained
        self.schedules = Schedules(job, fit.state, steps_left, self.optimizers, parts.get("scheduler_fn"))

    def parameters(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers for each in parameters_of(optimizer)]

    def step(self) -> None:
        """Make an update. The gradients must have been averaged and unscaled."""
        self.clip()
        for optimizer in self.optimizers:
            optimizer.step()
        self.zero_grad()
        self.schedules.after_update()

    def clip(self) -> None:
        if self._max_norm is not None:
            clip_grad_norm_(self.parameters(), self._max_norm)

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def settings(self) -> dict[str, Any]:
        """Return the plain data that a checkpoint needs beside the optimizers' own states."""
        first, *others = (
            {name: value for name, value in each.state_dict().items() if name != "optimizer"}
            for each in self._states
        )
        return first | {"other_optimizers": others, "schedules": self.schedules.state_dict()}

    def start(self) -> None:
        """Go on from the run's last checkpoint, or else set the rates for a new run."""
        job, fit_state, saved = self._fit.worker.job, self._fit.state, self._fit.checkpoints.saved
        if saved:
            settings: list[Any] = [saved, *saved.get("other_optimizers", ())]
            own, theirs = (f"a count of {len(each)}" for each in (self._states, settings))
            resume.check_same_optimizer(own, theirs, job.run.run_id)
            # The user's step may have changed the rate, so an interrupted fit keeps the checkpoint's.
            may_differ = self._has_own_step and not fit_state.is_new_fit
            for name, state, earlier in zip(self.by_name, self._states, settings, strict=True):
                self.by_name[name].state.clear()  # Otherwise Adagrad's is in memory twice.
                whole = ChainMap({"optimizer": saved[name]}, earlier)  # A copy would read all the weights.
                state.load_state_dict(whole, fit_state.lr_factor, keeps_unknown=may_differ)
        else:
            for optimizer in self.optimizers:
                move_to_parameters(optimizer)
            scale_learning_rates(job.lr_scale, self.optimizers, self._own_schedulers)
        self.schedules.start(saved.get("schedules"))
        self.zero_grad()
