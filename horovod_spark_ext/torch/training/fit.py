"""One rank's part in a PyTorch fit: the epochs, batches and checkpoints that every training loop runs on."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from horovod_spark_ext.torch import parallel, sharding
from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.checkpoints import Checkpoints, Stateful
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inputs import evaluating
from horovod_spark_ext.torch.metrics import TrainingMonitor
from horovod_spark_ext.torch.optimizers import parameters_of
from horovod_spark_ext.torch.parallel.tables import Tables
from horovod_spark_ext.torch.training.gradients import Gradients
from horovod_spark_ext.torch.training.pieces import WeightedPiece, shares_of
from horovod_spark_ext.torch.training.precision import Autocast, remove_autocast
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.feed import Feed
from horovod_spark_ext.training.shares import Piece
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors, sent_ahead

P = TypeVar("P", Piece, WeightedPiece)


@contextmanager
def open_fit(worker: Worker) -> Iterator[Fit]:
    """Go on from the run's last checkpoint. Every hook is off the networks when the block ends."""
    checkpoints = Checkpoints(worker)
    options = checkpoints.fit_state.reader_options
    with open_feeds(worker.job, options, PetastormDataModule) as (train, val), ExitStack() as undo:
        for feed in (train,) if val is None else (train, val):
            feed.deliver = partial(sent_ahead, device=worker.device)
        yield Fit(worker, checkpoints, train, val, undo)
    checkpoints.finish()


class Fit:
    """Counts a loop's epochs and steps, checks them for divergence, and checkpoints them.

    ``TrainContext`` drives it. It trusts all ranks to make the same calls.

    Attributes:
        state: Where the fit stands.
        undo: It closes when the loop has ended.
        tracked: What checkpoints keep, by name. These objects are equal on all ranks.
        own: What checkpoints inside an epoch keep of this rank alone, by name.
        upgrade_own: Brings the ``own`` states of an earlier format version to the present one.
        add_own: Adds in the ``own`` states of a rank that a resumed fit no longer has.
        shared: Returns plain data for a checkpoint, which ``checkpoints.saved`` has after a restart.
        autocasts: With mixed precision, what has replaced each prepared network's ``forward``.
        epoch_values: The epoch's loss and metrics over all ranks. It is filled before the epoch ends.
        step: The steps done in this epoch, those before a restart included.
        total_steps: The steps of the run by the end of this fit, if every epoch is run.
        is_stopping: Whether this epoch is the last, and trains no further. It must be equal on all ranks.
        may_save: Whether a checkpoint may follow the current step. It must be equal on all ranks.
        may_resume_empty: Whether the loop can resume an epoch that has no step left. A user's function may
            need a variable of its last step, so its checkpoint before a validation comes one update earlier.
    """

    def __init__(
        self, worker: Worker, checkpoints: Checkpoints, train: Feed, val: Feed | None, undo: ExitStack
    ) -> None:
        self.worker, self.checkpoints, self.state = worker, checkpoints, checkpoints.fit_state
        self.train_feed, self.val_feed, self.undo = train, val, undo
        self.gradients, self.shares = Gradients(worker), shares_of(worker)
        self.tables = Tables(worker, undo)
        self.tracked = checkpoints.tracked
        self.own: dict[str, Stateful] = {}
        self.upgrade_own: Callable[[dict[str, Any]], dict[str, Any]] = dict
        self.add_own: Callable[[dict[str, Any]], object] = dict
        self.shared: Callable[[], dict[str, Any]] = dict
        self.autocasts: list[Autocast] = []
        self.epoch_values: dict[str, float] = {}
        self.step, self.is_stopping, self.may_save = self.state.step, False, True
        self.total_steps = self.state.total_steps
        self.may_resume_empty = False
        self._monitor = TrainingMonitor(worker, self.state)
        self._has_equal_buffers, self._has_validated, self._has_loss = True, False, False

    @property
    def modules(self) -> nn.ModuleList:
        """The prepared networks and the tracked ones."""
        found = [*(each.module for each in self.gradients.networks), *self.tracked.values()]
        return nn.ModuleList({id(each): each for each in found if isinstance(each, nn.Module)}.values())

    @property
    def is_sharded(self) -> bool:
        """Whether a rank has only a part of the prepared networks' weights."""
        return sharding.is_sharded(self.worker)

    def prepare(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer] = (),
        *,
        is_regular: bool = False,
        sharded: sharding.Sharded | None = None,
    ) -> nn.Module:
        """Make a network train in step on all ranks. The arguments are those of ``parallel.prepare``.

        ``sharded`` is the module's, if it had to be sharded before its optimizers were made.
        """
        network: parallel.Parallel | sharding.Sharded
        self.tables.add(module)
        if sharding.is_sharded(self.worker):
            sharding.checks.check_unshared(module, self.gradients.parameters)
            network = sharded or sharding.Sharded(self.worker, module)
        else:
            others = [each for each in self.gradients.networks if isinstance(each, parallel.Parallel)]
            network = parallel.prepare(self.worker, module, optimizers, is_regular=is_regular, others=others)
        self.undo.callback(network.close)
        held = [each for optimizer in optimizers for each in parameters_of(optimizer)]
        self.gradients.add(network, held or list(network.module.parameters()))
        if (precision := self.worker.job.mixed_precision) is not None:
            self.autocasts.append(Autocast(network.module, self.worker.device, getattr(torch, precision)))
            self.undo.callback(remove_autocast, network.module)
        return network.module

    def epochs(self) -> Iterator[int]:
        """Yield the number of each epoch that is left, from 0. An epoch ends when the next is asked for."""
        optimizers = [each for each in self.tracked.values() if isinstance(each, Optimizer)]
        self.undo.enter_context(self._monitor.watching(self.modules, optimizers))
        self.tables.end_building()
        self.tables.follow(optimizers)
        self.checkpoints.begin()
        if not self.state.step:
            self.checkpoints.release()
        while not self.state.is_done:
            torch.manual_seed(self.state.begin_epoch())
            self._monitor.begin_epoch()
            yield self.state.epoch
            self._end_epoch()
        self.checkpoints.restore_best()

    def train_batches(self) -> Generator[Any]:
        """Yield the loader's items for the rest of the epoch. A step ends when the next is asked for."""
        self._resume_epoch()
        steps = range(self.step, self.state.epoch_steps)
        self.train_feed.steps = 0 if self.is_stopping else len(steps)
        for index, item in enumerate(self.train_feed, self.step):
            self._has_equal_buffers = self._has_loss = False
            try:
                with self.gradients.batch(index, steps):
                    yield item
            finally:  # A loop that breaks has used up the batch too.
                self.add_loss(None)
                self.step = index + 1
            self.state.report_step(self.step, steps.stop, self._monitor.mean)
            if self.is_stopping and self.gradients.is_update_due:
                return
            if self.may_save and (
                self.state.is_checkpoint_due(self.step) or self._is_due_before_validation()
            ):
                self._monitor.check()
                self.state.advance_to(self.step)
                self._save()

    def in_turn(self, pieces: Sequence[P]) -> Iterator[P]:
        """Yield the pieces of a batch. Their backward passes add up to one."""
        for number, piece in enumerate(pieces, 1):
            self.gradients.has_more_pieces = number < len(pieces)
            with self.tolerating(piece.rows):
                yield piece

    def tolerating(self, rows: int) -> AbstractContextManager[None]:
        """Cover the work on ``rows`` rows, which BatchNorm must not refuse if one process had more."""
        return tolerating_one_row(self.modules) if self.worker.job.is_short(rows) else nullcontext()

    def add_loss(self, loss: Any, sample_weights: torch.Tensor | None = None) -> None:
        """Give the current step's first loss to the progress bar and to the check for divergence."""
        self._monitor.add(self.step + 1, None if self._has_loss else loss, sample_weights)
        self._has_loss = True

    def end_training(self) -> None:
        """Check the steps so far, and give every rank the buffers of rank 0, which the model will have."""
        self._monitor.check()
        if not self._has_equal_buffers:
            broadcast_tensors(self.worker.collectives, self.modules.buffers())
            self._has_equal_buffers = True

    def val_batches(self) -> Generator[tuple[Any, bool]]:
        """Yield each item, and whether it is only a filler, in eval mode and without gradients."""
        if self.val_feed is not None:
            self.end_training()
            self._has_validated = True
            # Ranks may have unequal numbers of batches, so a backward pass in one must wait for no other.
            with evaluating(self.modules), torch.no_grad(), self.gradients.accumulating():
                for item in self.val_feed:
                    yield item, self.val_feed.on_filler

    def leave_epochs(self) -> None:
        """End the fit with an epoch that the loop has left early. An empty one is not recorded."""
        self.is_stopping = True
        if self.step or self.epoch_values:
            self._end_epoch()
        self.checkpoints.restore_best()

    def _is_due_before_validation(self) -> bool:
        steps, passes = self.state.epoch_steps, self.worker.job.backward_passes_per_step
        last = steps if self.may_resume_empty else (steps - 1) // passes * passes
        is_last = self.step == last and self.val_feed is not None and not self.is_stopping
        return is_last and self.state.is_due_before_validation(self.step)

    def _resume_epoch(self) -> None:
        """Restore this rank's own state, if the checkpoint was taken inside this epoch."""
        if self.checkpoints.saved:
            departed = self.checkpoints.departed()
            states = self.upgrade_own(self.checkpoints.restore_own() or {})
            for name in states.keys() & self.own.keys():
                self.own[name].load_state_dict(states[name])
            for each in departed:
                self.add_own(self.upgrade_own(each))
            self.checkpoints.release()
            self._has_equal_buffers = False

    def _end_epoch(self) -> None:
        self.checkpoints.release()
        self.end_training()
        skipped = self.val_feed is not None and not self._has_validated
        self.state.end_epoch(self.step, self.epoch_values, stop=self.is_stopping, skipped_validation=skipped)
        self.step, self.epoch_values, self._has_validated = 0, {}, False
        self._save()

    def _save(self) -> None:
        with self.state.checkpointing(self.checkpoints.wait):
            own = {name: each.state_dict() for name, each in self.own.items()} if self.step else None
            self.checkpoints.save(self.shared(), own, ends_epoch=not self.step)
