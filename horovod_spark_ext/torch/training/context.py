"""What a training function gets on each worker, be it a ``train_fn`` or the built-in loop."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import nn

from data_loaders.stored_paths import public
from data_loaders.user_warnings import warn
from horovod_spark_ext.collectives.roll_call import Point, RollCall
from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.building import torch_columns
from horovod_spark_ext.torch.checkpoints import Stateful
from horovod_spark_ext.torch.metrics import VALIDATION_PREFIX, load_metric_states, metric_states
from horovod_spark_ext.torch.training.logs import Logs, Tally, metrics_in, one_number
from horovod_spark_ext.torch.training.loop import Loop
from horovod_spark_ext.torch.training.precision import remove_autocast
from horovod_spark_ext.training.columns import Columns
from horovod_spark_ext.training.shares import Piece

N = TypeVar("N", bound=nn.Module)
T = TypeVar("T")

_TRAINING, _VALIDATION = "train_batches", "val_batches"


@public("horovod_spark_ext.torch")
class TrainContext:
    """Gives a ``train_fn`` its rows, and keeps the ranks in step. The estimator builds one on each worker.

    All ranks must make the same calls and run the same steps. Only ``log``, ``metrics`` and ``stop`` may be
    called on some of them. A rank that strays gets a ``RuntimeError`` that names it.

    Ranks that ``break`` together must do so within 10 seconds of each other, so put slow work after it. A
    rank with nothing to learn must still call ``backward``, as on ``torch.zeros((), requires_grad=True)``.
    A share of ``global_batch_size`` may be empty. All ranks must freeze layers, and first call lazy ones, in
    the same step. To train a tensor outside the networks, prepare an ``nn.ParameterList`` of it.
    ``torch.autograd.grad`` gives this rank's own result, which ``optimizer.step()`` averages if you assign it
    to ``.grad``. Buffers are each rank's own in training, and become rank 0's before validation and at the
    end of an epoch.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop, self._fit = loop, (fit := loop.fit)
        self._logs = fit.own["logs"] = Logs(fit.worker.collectives)
        fit.add_own = lambda states: self._logs.add_state(states["logs"])
        self._roll_call = RollCall(
            fit.worker.context, self._place, self._reduce, self._leave_loop, is_needed=not loop.is_in_step
        )
        fit.undo.callback(self._roll_call.close)
        self._loops: list[tuple[weakref.ref[Any], object]] = []  # The open ones, outermost first.
        self._departures: list[tuple[Point, int]] = []  # From loops, each with the batches that it had taken.
        self._has_begun = self._is_in_epoch = self._has_trained = self._is_closing = False
        self._has_validated = False  # Since the last step, or the last validation's start.
        self._resumed_epoch = fit.state.epoch if fit.state.step else None
        self._phase: str | None = None
        self._rows = 1  # Of the current batch. Outside a batch a logged number counts once.
        self._values: dict[str, float] = {}
        self._columns = Columns({})
        fit.shared = lambda: loop.shared({"scaler": fit.gradients.scaler.state_dict()})
        fit.undo.callback(self._close_loops)

    @property
    def rank(self) -> int:
        """This worker's number, from 0."""
        return self._fit.worker.context.rank

    @property
    def size(self) -> int:
        """The number of workers."""
        return self._fit.worker.context.size

    @property
    def device(self) -> torch.device:
        """Where prepared networks and batches are."""
        return self._fit.worker.device

    @property
    def step(self) -> int:
        """The training batches before the current one, over all the run's epochs. A restart keeps it."""
        state = self._fit.state
        return state.steps_trained - state.step + self._fit.step

    @property
    def total_steps(self) -> int:
        """What ``step`` will be after the last epoch. It counts batches, also where they are accumulated."""
        return self._loop.total_steps

    @property
    def columns(self) -> Columns:
        """Each column of a batch: its type, the shape of one row, and any vocabulary sizes or classes."""
        self._columns = self._columns or torch_columns(self._fit.worker.job)
        return Columns(self._columns, self._columns.features, self._columns.labels)

    def prepare(self, network: N) -> N:
        """Put a network on the device with rank 0's weights, and have ``backward`` average its gradients.

        With ``mixed_precision``, its ``forward`` then runs under autocast and returns float32. With
        ``sharding``, its parameters are replaced by this rank's shards, and every rank must call it alike.

        Args:
            network: A module to train. It is changed in place.

        Returns:
            The network to call, track and build an optimizer from. It keeps its class and its names.

        Raises:
            TypeError: If ``network`` is not a module.
            ValueError: If it has been prepared already.
            RuntimeError: If the epochs have begun.
        """
        self._check_not_begun("prepare")
        if not isinstance(network, nn.Module):
            raise TypeError(f"ctx.prepare takes a torch.nn.Module, but got {type(network).__name__}.")
        if any(network is each.module for each in self._fit.gradients.networks):
            raise ValueError(f"This {type(network).__name__} has been prepared already.")
        self._meet(Point.PREPARE)
        return cast(N, self._loop.prepare(network))

    def track(self, **objects: Stateful) -> None:
        """Keep objects in the run's checkpoints. After a restart, this call restores them in place.

        If a network, an optimizer or a scheduler is left out, the fit warns, does not grow, and cannot go on
        from a checkpoint. A rate or a schedule that you have changed wins over the checkpoint's, and the
        scheduler is then stepped to where the old one was.

        Args:
            **objects: Networks, optimizers, schedulers and anything else with ``state_dict`` and
                ``load_state_dict``, each under a name of your choice.

        Raises:
            TypeError: If an object lacks those methods.
            ValueError: If a name is taken, or the run's checkpoint holds other objects.
            RuntimeError: If the epochs have begun.
        """
        self._check_not_begun("track")
        self._meet(Point.TRACK)
        optimizers = [each for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
        self._fit.tables.follow(optimizers)
        for each in optimizers if self._fit.is_sharded else ():
            sharding.shard_optimizer(each)
        with sharding.spilling.in_memory():
            self._loop.track(objects)

    def epochs(self) -> Iterator[int]:
        """Yield the number of each epoch that is left, from 0. After a restart that is not the first.

        When the next is asked for, the epoch's metrics are reported and a checkpoint is taken.

        Raises:
            RuntimeError: If it is iterated a second time.
            DivergedError: If a loss or a weight is no longer finite.
        """
        return self._opened(self._epochs)

    def train_batches(self) -> Iterator[dict[str, Any]]:
        """Yield this rank's batches of the epoch, as dicts of tensors on the device. Text comes as lists.

        All ranks get equally many. After a restart inside an epoch, only the rest of them come. Of a global
        batch each is the rank's whole share. If a transformation has dropped all of that, an earlier batch
        stands in, and counts for nothing in gradients and ``log``. With ``global_batch_size`` you get the
        share as it is, even with no rows.

        Raises:
            RuntimeError: If it is iterated outside an epoch, or twice in one.
        """
        return self._opened(self._train_batches)

    def val_batches(self) -> Iterator[dict[str, Any]]:
        """Yield this rank's share of the validation rows, so that each row counts once. There may be none.

        During the loop gradients are off, and prepared and tracked networks are in eval mode. Ranks may get
        unequal numbers of batches.
        """
        return self._opened(self._val_batches)

    def backward(self, loss: torch.Tensor, count: float | torch.Tensor | None = None) -> None:
        """Run the backward pass, with the accumulation and the loss scaling that the estimator asks for.

        Afterwards the parameters have an update's true gradients, ready to be clipped. Before an update's
        last batch, and after an overflow in float16, they have none, so ``optimizer.step()`` does nothing.

        Args:
            loss: A mean over ``count`` things.
            count: Its denominator on this rank, such as the tokens. By default, the batch's rows. If one
                rank gives it, all must.

        Raises:
            TypeError: If ``loss`` or ``count`` is not one number.
            ValueError: If ``count`` is negative.
            RuntimeError: If it is called outside the loop over ``train_batches()``.
        """
        if self._phase != _TRAINING:
            raise RuntimeError("ctx.backward must be called inside the loop over ctx.train_batches().")
        if not torch.is_tensor(loss):
            raise TypeError(f"ctx.backward takes a tensor, but got {type(loss).__name__}.")
        count = _checked_count(count)
        is_plain = type(loss) is torch.Tensor and not loss.ndim  # Such a loss needs no conversion.
        self._note_loss(loss if is_plain else one_number("The loss of ctx.backward", loss), count)
        self._loop.backward(loss, count)

    def log(self, *, count: float | torch.Tensor | None = None, **values: Any) -> None:
        """Add values to the epoch's metrics, on any or all of the ranks.

        The progress bar and the check for divergence read ``loss``. A later validation in the same epoch
        replaces the values of the one before. A result of several numbers gives names such as ``f1_0``.

        Args:
            count: What each number is a mean over. By default, the batch's rows, and 1 outside a batch.
            **values: Numbers, tensors of one number, and torchmetrics objects that you update. An object is
                computed over the ranks that log it, and is reset when the epoch ends. The names of
                validation values begin with ``val_``.

        Raises:
            TypeError: If a value is none of these.
            ValueError: If a name is used both in training and in validation, or ``count`` is negative.
            RuntimeError: If it is called outside an epoch.
        """
        if not self._is_in_epoch:
            raise RuntimeError("ctx.log must be called inside the loop over ctx.epochs().")
        count = _checked_count(count)
        for name, value in values.items() if self._rows else ():
            if metrics_in(value):
                self._check_metric(name, value)
            self._logs.add(name, value, self._rows if count is None else count, self._phase)
            if (
                name == "loss"
                and self._phase == _TRAINING
                and not (metrics_in(value) or isinstance(value, Tally))
            ):
                self._note_loss(one_number(name, value), count)

    def metrics(self) -> dict[str, float]:
        """Return what all ranks have logged in this epoch so far, and after the loop, in the last epoch.

        It waits until the other ranks call it too, or ask for a batch or an epoch.
        """
        if self._is_in_epoch:
            self._meet(Point.METRICS)
            return dict(self._values)
        last = self._fit.state.epoch_metrics[-1:]
        return {name: value for epoch in last for name, value in epoch.items() if name != "epoch"}

    def stop(self) -> None:
        """End the fit on all ranks, from any one of them.

        ``train_batches()`` ends after the current update. The rest of the epoch's code still runs, with its
        validation, and then ``epochs()`` ends.
        """
        self._roll_call.wants_stop = True

    def _run(self) -> nn.Module:
        """Call the function, end an epoch that it left, and return its network."""
        network = self._loop.run(self, self._roll_call)
        self._close_loops()
        self._meet(Point.RETURN)
        if not isinstance(network, nn.Module):
            raise TypeError(
                f"train_fn must return the trained torch.nn.Module on every rank, but gave {network!r:.80}."
            )
        if self._is_in_epoch:
            self._reduce()
            self._fit.epoch_values = self._values
            self._fit.leave_epochs()
        if not self._has_begun and self.rank == 0:
            warn("train_fn never iterated ctx.epochs(), so it has trained on none of the rows.")
        self._loop.end(network)
        remove_autocast(network)  # It may be a copy of a prepared one.
        return network

    def _epochs(self) -> Generator[int]:
        fit = self._fit
        if self._has_begun:
            raise RuntimeError(
                "ctx.epochs() can be iterated only once. Choose each epoch's work by its number."
            )
        self._has_begun = True
        self._meet(Point.EPOCHS)
        self._loop.begin()
        self._logs.tracked = {id(each) for owner in fit.tracked.values() for each in metrics_in(owner)}
        if not fit.state.step:
            self._resume()
        if fit.is_stopping:
            return
        for epoch in fit.epochs():
            self._is_in_epoch, self._has_trained = True, False
            self._loop.begin_epoch()
            with self._departing(Point.LEFT_EPOCHS):
                yield epoch
            self._close_loops()
            self._meet(Point.NEXT_EPOCH)
            fit.end_training()  # A metric may refuse the outputs of a fit that has diverged.
            self._reduce()
            self._logs.reset()
            self._has_validated = False
            fit.epoch_values, self._is_in_epoch = self._values, False

    def _train_batches(self) -> Generator[dict[str, Any]]:
        fit = self._fit
        if not self._is_in_epoch or self._has_trained:
            raise RuntimeError(
                "ctx.train_batches() must be iterated inside the loop over ctx.epochs(), at most once in an "
                "epoch, since a restart could not find its place otherwise. For more steps, raise epochs or "
                "train_steps_per_epoch."
            )
        self._has_trained = True
        self._meet(Point.TRAINING)
        self._end_validation()
        self._resume()
        with closing(fit.train_batches()) as items:
            for item in items:
                batch, rows = self._loop.train_batch_of(item)
                with self._loop.step(batch, rows), self._in_batch(_TRAINING, rows):
                    with (
                        nullcontext() if rows or self._loop.is_in_step else _metrics_kept(),
                        fit.tolerating(rows),
                        self._departing(Point.LEFT_TRAINING),
                    ):
                        yield batch
                    self._close_loops()
                    self._meet(Point.NEXT_BATCH)
                    self._end_validation()
        self._logs.end_loop()

    def _val_batches(self) -> Generator[dict[str, Any]]:
        fit, taken = self._fit, 0
        self._meet(Point.VALIDATION)
        self._end_validation()
        self._has_validated = self._is_in_epoch
        # A sharded network's forward needs every rank, so there a rank without rows runs a filler batch.
        # A loop that is known to be in step runs one too, and leaves it out of its own metrics.
        in_step = fit.is_sharded or fit.tables.are_split or self._loop.is_in_step
        with closing(fit.val_batches()) as items:
            for item, is_filler in items:
                if is_filler and not in_step:
                    continue
                batch, rows = self._loop.batch_of(item)
                taken += 1
                with (
                    _metrics_kept() if is_filler and not self._loop.is_in_step else nullcontext(),
                    self._in_batch(_VALIDATION, 0 if is_filler else rows),
                    self._departing(Point.LEFT_VALIDATION if in_step else Point.VALIDATED, taken),
                ):
                    yield batch
                if in_step:
                    self._meet(Point.NEXT_BATCH)
        self._logs.end_loop()
        if not in_step:
            self._meet(Point.VALIDATED)
            self._check_validated(taken, has_left=False)

    def _end_validation(self) -> None:
        """Close the latest validation's values. Until now the lines after its loop could add to them."""
        if self._has_validated:
            self._has_validated = False
            self._logs.end_validation(_VALIDATION)

    def _opened(self, loop: Callable[[], Generator[T]]) -> Iterator[T]:
        """Make a generator that is in ``_loops`` while it is open, but that a ``break`` still closes."""

        def listed() -> Generator[T]:
            self._close_loops(keeps=(self._epochs, self._train_batches))
            self._loops.append((reference, loop))
            try:
                yield from loop()
            finally:
                self._loops = [each for each in self._loops if each[0] is not reference]

        generator = listed()
        reference: weakref.ref[Any] = weakref.ref(generator)
        return generator

    def _close_loops(self, keeps: Collection[object] = ()) -> None:
        """Close the loops inside the running one, which the user has left but still holds."""
        was_closing, self._is_closing = self._is_closing, True
        for reference, loop in reversed(self._loops):
            # A generator that nothing holds any more is closing by itself.
            if (generator := reference()) is None or generator.gi_running or loop in keeps:
                break
            generator.close()
        self._is_closing = was_closing

    def _leave_loop(self) -> None:
        """Close the loop around the validation that is beginning, since the other ranks have left theirs."""
        self._is_closing = True
        cast(Generator[Any], self._loops[-2][0]()).close()
        self._is_closing = False
        self._report_departures()

    @contextmanager
    def _in_batch(self, phase: str, rows: int) -> Iterator[None]:
        before, self._phase, self._rows = (self._phase, self._rows), phase, rows
        try:
            yield
        finally:
            self._phase, self._rows = before

    @contextmanager
    def _departing(self, point: Point, taken: int = 0) -> Iterator[None]:
        """Note a break. It may be an exception's doing, so the other ranks are met only at the next call."""
        try:
            yield
        except GeneratorExit:
            is_timed = not self._is_closing
            self._close_loops()  # All ranks must leave the inner ones first, whether they hold them or not.
            self._departures.append((point, taken))
            self._logs.end_loop()
            if point in (Point.LEFT_TRAINING, Point.LEFT_VALIDATION):
                self._roll_call.depart(point, is_timed=is_timed)
            raise

    def _meet(self, point: Point) -> None:
        self._report_departures()
        self._fit.is_stopping |= self._roll_call.call(point)

    def _report_departures(self) -> None:
        while self._departures:
            departure, taken = self._departures.pop(0)
            self._roll_call.call(departure)
            if departure is Point.VALIDATED:
                self._check_validated(taken, has_left=True)

    def _check_validated(self, taken: int, *, has_left: bool) -> None:
        """Raise if some ranks broke off validation. A rank that had no such batch could not have."""
        ranks = self._fit.worker.collectives.allgather_object((taken, has_left))
        first = min((count for count, left in ranks if left), default=None)
        if first is not None and any(count > first or (count == first and not left) for count, left in ranks):
            strays = [rank for rank, each in enumerate(ranks) if each == (first, True)]
            deed = f"left the loop over ctx.val_batches() in its batch {first}, while other ranks went on"
            self._roll_call.blame(strays, deed)

    def _place(self) -> str:
        if not self._is_in_epoch:
            return "after the last epoch" if self._has_begun else "before the first epoch"
        epoch, step = self._fit.state.epoch + 1, self._fit.step
        if self._phase == _TRAINING:
            return f"in step {step + 1} of epoch {epoch}"
        return f"after {step} step{'s' * (step != 1)} of epoch {epoch}"

    def _reduce(self) -> None:
        self._values = self._logs.reduce()

    def _note_loss(self, loss: Any, count: Any) -> None:
        """Give a loss to the check for divergence. A mean over nothing may be NaN."""
        if torch.is_tensor(count):
            loss = torch.where(count == 0, 0.0, loss)
        self._fit.add_loss(None if not self._rows or (isinstance(count, float) and not count) else loss)

    def _check_not_begun(self, method: str) -> None:
        if self._has_begun:
            raise RuntimeError(
                f"ctx.{method} must be called before the loop over ctx.epochs(), since a restart skips the "
                "epochs that are done."
            )

    def _check_metric(self, name: str, metric: Any) -> None:
        """Warn of a metric of the training rows that the checkpoint inside this epoch did not know."""
        is_late = self._fit.state.epoch == self._resumed_epoch and self._has_trained and self._phase is None
        is_kept = self._logs.has(name) or self._logs.is_tracked(metric)
        if is_late and not is_kept and not name.startswith(VALIDATION_PREFIX):
            warn(
                f"In this epoch {name!r} lacks the batches from before the restart. To have checkpoints keep "
                "it, log it inside the loop over the batches, or track it."
            )

    def _resume(self) -> None:
        """Put everything as it was at the checkpoint, whose place the loop has now reached."""
        if self._fit.checkpoints.saved:
            if scaler := self._loop.saved.get("scaler"):  # A run that had another precision has none.
                self._fit.gradients.scaler.load_state_dict(scaler)
            self._loop.resume()


def run_loop(loop: Loop) -> nn.Module:
    """Run a training function on this rank, and return its network."""
    return TrainContext(loop)._run()  # noqa: SLF001


def pieces_of(ctx: TrainContext, batch: dict[str, Any]) -> Iterator[Piece]:
    """Cut a training batch as the built-in loop does, for a function that runs ``ctx.backward`` on each."""
    fit = ctx._fit  # noqa: SLF001
    return fit.in_turn(fit.shares.of(batch).pieces())


def _checked_count(count: Any) -> Any:
    count = None if count is None else one_number("count", count)
    # Reading a count on a GPU would make the step wait.
    if count is not None and getattr(count, "is_cpu", True) and not count >= 0:
        raise ValueError(f"count must be 0 or more, but got {float(count)}.")
    return count


@contextmanager
def _metrics_kept() -> Iterator[None]:
    """Undo a filler batch's updates of torchmetrics objects, also of those that are not logged yet."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    before = metric_states(each for each in gc.get_objects() if issubclass(type(each), kind)) if kind else []
    try:
        yield
    finally:
        load_metric_states(before)
