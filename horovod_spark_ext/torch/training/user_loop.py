"""Runs a user's ``train_fn``, and watches the backward passes and the optimizers that it calls itself."""

from __future__ import annotations

import copy
import inspect
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from horovod_spark_ext.collectives.roll_call import Point, RollCall
from horovod_spark_ext.torch.building import check_masks_made
from horovod_spark_ext.torch.checkpoints import Stateful
from horovod_spark_ext.torch.classification import watching_width
from horovod_spark_ext.torch.embeddings.exchange import own_gradient, whole_gradients
from horovod_spark_ext.torch.optimizers import needs_closure, parameters_of
from horovod_spark_ext.torch.parallel import Parallel
from horovod_spark_ext.torch.parallel.replication import Replication
from horovod_spark_ext.torch.saving.weights import write_weights
from horovod_spark_ext.torch.training.batches import Batches
from horovod_spark_ext.torch.training.fit import Fit
from horovod_spark_ext.torch.training.logs import history_of
from horovod_spark_ext.torch.training.loop import Loop
from horovod_spark_ext.torch.training.tracked import LOOP_KEY, Tracked
from horovod_spark_ext.training.job import Outcome
from horovod_spark_ext.training.shares import row_count
from horovod_spark_ext.training.weighting import Weighting

# torch's losses only warn when they compare each of N outputs with each of N labels.
_BROADCAST = (
    r"Using a target size \(torch\.Size\((?P<labels>\[(?!1\b)(?P<rows>\d+)(?P<axis>, 1)?\])\)\) that is "
    r"different to the input size \(torch\.Size\((?P<outputs>\[(?P=rows)(?(axis)|, 1)\])\)\)\. This will"
)
_EMPTY_SHARE = (
    "This worker's latest batch had no rows. A share of a global batch is empty if the workers outnumber its "
    "rows, or if a transformation has dropped them. Write the step so that it runs on 0 rows, as with "
    "flatten(1) in place of view(len(x), -1), or filter the rows before the fit."
)
_UNAPPLIED_KEY = f"{LOOP_KEY}_gradients"


def check_train_fn(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function. Raises ``ValueError`` unless it can be called with a context alone."""
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise ValueError(
            f"train_fn is called with one argument, a TrainContext, which {function!r} does not take: "
            f"{error}. Bind any other arguments with functools.partial."
        ) from None
    return function


class UserLoop(Loop):
    """Weights a plain ``loss.backward()`` by the rank's rows, and refuses steps that would go wrong.

    Args:
        fit: This rank's fit.
        function: The ``train_fn``.
        end_building: It runs before the function's epochs.
        needs_rows: Whether a filler must stand in for a share without rows.
    """

    is_in_step = False
    _roll_call: RollCall

    def __init__(
        self, fit: Fit, function: Callable[[Any], Any], end_building: Callable[[], None], *, needs_rows: bool
    ) -> None:
        super().__init__(fit)
        self._function, self._end_building = function, end_building
        self._tracked, self._batches = Tracked(fit), Batches(fit.worker)
        self._needs_rows = needs_rows and fit.worker.job.step_rows_vary
        self._filler: Any = None  # A copy of this rank's first item that had rows.
        # A loop that breaks leaves more steps than it had planned, and its schedule must not change for that.
        if self.saved and not (fit.state.is_new_fit or fit.state.epoch_length_changed):
            self.total_steps = self.saved["total_steps"]
        job = fit.worker.job
        self._weighting = Weighting(job, fit.worker.collectives)
        is_finite = job.reader_options.passes is not None
        self._rows_vary = self._weighting.rows_may_differ or is_finite or job.has_custom_batches
        self._rows_vary |= job.reader_options.global_batch_size is not None and job.step_rows_vary
        self._needs_backward = ""  # The setting that only ctx.backward can apply.
        if job.backward_passes_per_step > 1:
            self._needs_backward = f"backward_passes_per_step={job.backward_passes_per_step}"
        elif job.mixed_precision == "float16":
            self._needs_backward = "mixed_precision='float16'"
        self._rows, self._row_factor, self._is_first_step = 0, 1.0, True
        self._is_in_backward = self._has_plain_pass = self._has_own_pass = False
        self._is_in_step = self._is_on_empty_batch = False
        self._has_met_pass = False  # Whether the batch has had a backward pass that all ranks run.
        self._replication: Replication | None = None
        self._stepped: set[Optimizer] = set()  # In the latest training batch.
        # By id, the optimizers that have stepped in this epoch. Holding them keeps the ids from being reused.
        self._checked: dict[int, Optimizer] = {}
        # Optimizers are seen only through hooks on all of them, and the process may be the driver.
        self._thread = threading.get_ident()
        fit.undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        fit.undo.enter_context(register_optimizer_step_post_hook(self._after_step))

    def run(self, ctx: Any, roll_call: RollCall) -> Any:
        self._roll_call = roll_call
        with warnings.catch_warnings():
            try:
                return self._function(ctx)
            except UserWarning as warning:
                if not (shapes := re.match(_BROADCAST, str(warning))):
                    raise
                raise ValueError(
                    f"A loss got outputs of shape {shapes['outputs']} and labels of shape "
                    f"{shapes['labels']}, so it would compare every row's output with every row's label. "
                    "Call squeeze(-1) on the one that has two axes. label_shapes=[[-1, 1]] gives a scalar "
                    "label two axes."
                ) from warning
            except (RuntimeError, IndexError, ZeroDivisionError) as error:
                if self._is_on_empty_batch:
                    error.args = (f"{error} {_EMPTY_SHARE}",)
                raise

    def batch_of(self, item: Any) -> tuple[dict[str, Any], int]:
        return self._batches.of(item)

    def train_batch_of(self, item: Any) -> tuple[dict[str, Any], int]:
        fit, (batch, rows) = self.fit, self.batch_of(item)
        if self._needs_rows and self._filler is None:
            later = fit.shares.upcoming(fit.train_feed, fit.state.epoch_steps - fit.step - 1)
            self._filler = copy.deepcopy(item if rows else next(filter(row_count, later), None))
        if not rows and self._filler is not None:
            batch, _ = self.batch_of(copy.deepcopy(self._filler))  # The function may change it in place.
        return batch, rows

    def prepare(self, network: nn.Module) -> nn.Module:
        check_masks_made(network, self.fit.worker.job)
        network = self.fit.prepare(network)
        # On some ranks a pass may miss the hooks, or meet those of several networks.
        if isinstance(latest := self.fit.gradients.networks[-1], Parallel):
            self._replication = latest.replication
            self._replication.before_waiting = self._roll_call.confirm
            self._replication.before_sending = self._announce_plain_pass
            self.fit.tables.on_call = partial(self._roll_call.announce, Point.CALL)
        else:
            latest.announce(*(partial(self._roll_call.announce, at) for at in (Point.CALL, Point.BACKWARD)))
        if trained := [each for each in network.parameters() if each.requires_grad and not is_lazy(each)]:
            self.fit.undo.enter_context(register_multi_grad_hook(trained, self._on_pass, mode="any"))
        return network

    def track(self, objects: Mapping[str, Stateful]) -> None:
        self._tracked.add(objects)

    def shared(self, common: Mapping[str, Any]) -> dict[str, Any]:
        own = {**self._tracked.state_dict(), **common, "total_steps": self.total_steps}
        return {LOOP_KEY: own, _UNAPPLIED_KEY: self._unapplied()}

    @property
    def saved(self) -> Mapping[str, Any]:
        return self._tracked.saved

    def outcome(self, network: nn.Module) -> Outcome | None:
        trained, epochs = write_weights(self.fit.worker, network), self.fit.state.epoch_metrics
        return None if trained is None else Outcome(trained, history_of(epochs), epochs, self.fit.state.best)

    def begin(self) -> None:
        self._end_building()
        self._tracked.check_complete()
        self._tracked.check_networks()

    def resume(self) -> None:
        parameters = self.fit.gradients.parameters
        gradients = self.fit.checkpoints.load(_UNAPPLIED_KEY, like=parameters)
        for parameter, gradient in zip(parameters, gradients or (), strict=False):
            parameter.grad = own_gradient(parameter, gradient)
        self._tracked.restore_again()

    def begin_epoch(self) -> None:
        self._checked = {}
        warnings.filterwarnings("error", _BROADCAST)  # Each time, to go ahead of the user's own filters.

    @contextmanager
    def step(self, batch: Mapping[str, Any], rows: int) -> Iterator[None]:
        self._rows, self._has_own_pass, self._has_plain_pass, self._stepped = rows, False, False, set()
        self._has_met_pass, self._is_in_step, self._is_on_empty_batch = (
            False,
            True,
            not rows and self._filler is None,
        )
        with ExitStack() as hooks:
            # Of several networks, any may be the classifier.
            if rows and self._is_first_step and len(networks := self.fit.gradients.networks) == 1:
                hooks.enter_context(watching_width(networks[0].module, self.fit.worker.job, rows))
            self._is_first_step &= not rows
            if self._weighting.rows_may_differ:
                collectives = self._weighting.collectives
                total = collectives.allreduce(torch.tensor([rows], dtype=torch.float64, device="cpu"))
                self._row_factor = rows * collectives.size / max(float(total), 1)
                if self._replication is not None:
                    self._replication.row_factor = self._row_factor
                    hooks.callback(setattr, self._replication, "row_factor", 1.0)
                for each in self.fit.gradients.parameters if self._row_factor != 1 else ():
                    if each.requires_grad and not is_lazy(each):
                        hooks.enter_context(each.register_hook(self._weighted))
            try:
                yield
                self._is_on_empty_batch = False
                self._check_settings_used(batch)
                if self._has_plain_pass:  # The loop may update its weights without an optimizer.
                    self._check_passes()
                # A loop that collects batches before it trains on them would lose those in a restart.
                self.fit.may_save = self._has_met_pass or not self.fit.gradients.parameters
            finally:
                self._is_in_step = False

    def backward(self, loss: torch.Tensor, count: Any) -> None:
        count = self._rows if count is None and self._rows_vary else count
        count = count if count is None or self._rows else 0  # The function has counted a filler's.
        if count is None:
            self._roll_call.announce(Point.BACKWARD)
        else:  # The counts are added up, for which a rank that gave none would never come.
            self._roll_call.call(Point.COUNTED_BACKWARD)
        self._is_in_backward = self._has_own_pass = self._has_met_pass = True
        try:
            self.fit.gradients.backward(loss, count)
        finally:
            self._is_in_backward = False

    def end(self, network: nn.Module) -> None:
        self._tracked.check_returned(network)

    def _unapplied(self) -> list[torch.Tensor | None] | None:
        """Return the gradients that a loop which accumulates by hand has not applied yet, if any."""
        applied = {id(each) for optimizer in self._stepped for each in parameters_of(optimizer)}
        gradients = [None if id(each) in applied else each.grad for each in self.fit.gradients.parameters]
        if all(each is None for each in gradients):
            return None
        if self.fit.is_sharded and self._stepped:  # A GAN's idle network has some that it will discard.
            return None
        return whole_gradients(self.fit.gradients.parameters, gradients)

    def _check_settings_used(self, batch: Mapping[str, Any]) -> None:
        if self._rows:
            self._batches.check_weights_read(batch)
        if self._stepped and self.fit.autocasts and not any(each.has_run for each in self.fit.autocasts):
            raise RuntimeError(
                "mixed_precision applies to calls of a prepared network, but train_fn has only called its "
                "methods or layers. Call the network itself, or use torch.autocast and leave that setting "
                "out."
            )

    def _weighted(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        # torch.autograd.grad runs the hooks too, and its result may go into the loss.
        is_query = self._replication is not None and not self._replication.is_in_backward
        is_plain = not (self._is_in_backward or is_query)
        return self._scaled(gradient) if gradient is not None and is_plain else gradient

    def _scaled(self, values: torch.Tensor) -> torch.Tensor:
        """Weight by this rank's rows. A mean over none is NaN, and must count as 0."""
        return values * self._row_factor if self._row_factor else torch.zeros_like(values)

    def _on_pass(self, gradient: Any) -> None:
        self._has_plain_pass |= not self._is_in_backward
        if self.fit.is_sharded or self._weighting.collectives.size == 1:
            self._announce_plain_pass()

    def _announce_plain_pass(self) -> None:
        self._has_met_pass = True
        if not self._is_in_backward:
            self._roll_call.announce(Point.BACKWARD)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() != self._thread or not self._trains_networks(optimizer):
            return None
        self._stepped.add(optimizer)
        self._has_met_pass |= self._weighting.collectives.size == 1  # On more, a step follows an averaging.
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if self._needs_backward and needs_closure(optimizer):
            raise RuntimeError(
                f"{type(optimizer).__name__} runs its closure several times, so {self._needs_backward} "
                "cannot be applied to it. Leave that setting out."
            )
        if closure is None:
            self._check_passes()
            return None

        def agreed() -> Any:
            """Give a line search the same loss on every rank, or else they would take different paths."""
            loss, collectives = closure(), self._weighting.collectives
            self._check_passes()
            if collectives.size == 1 or not needs_closure(optimizer):
                return loss
            share = self._scaled(torch.as_tensor(loss).detach())
            return collectives.allreduce(share) / collectives.size

        return args[:1], kwargs | {"closure": agreed}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        is_applied = self.fit.gradients.is_update_due and not self.fit.gradients.has_overflowed
        is_new = threading.get_ident() == self._thread and id(optimizer) not in self._checked
        if is_new and is_applied and self._trains_networks(optimizer):
            self._tracked.check_optimizer(optimizer)
            self._checked[id(optimizer)] = optimizer

    def _check_passes(self) -> None:
        if self._is_in_step and self._needs_backward and (self._has_plain_pass or not self._has_own_pass):
            raise RuntimeError(
                f"{self._needs_backward} takes effect in ctx.backward(loss), but train_fn calls "
                "loss.backward(). Call ctx.backward(loss), or leave that setting out."
            )

    def _trains_networks(self, optimizer: Optimizer) -> bool:
        """Tell an optimizer of weights from one of plain tensors, such as a batch's adversarial noise.

        Raises:
            RuntimeError: If it trains weights whose gradients nothing averages.
        """
        if id(optimizer) in self._checked:
            return True
        prepared = set(map(id, self.fit.gradients.parameters))
        trained = [each for each in parameters_of(optimizer) if each.requires_grad]
        if not any(isinstance(each, nn.Parameter) or id(each) in prepared for each in trained):
            return False
        for loose in (each for each in trained if id(each) not in prepared):
            raise RuntimeError(
                f"The {type(optimizer).__name__} optimizer trains a tensor of shape {list(loose.shape)} "
                "that is in no prepared network, so each rank would learn its own. Pass its module to "
                "ctx.prepare, and build the optimizer from what that returns."
            )
        return True
