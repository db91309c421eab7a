"""Writes the checkpoints of a PyTorch fit, and restores objects from the run's last one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import nn

from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch import resume
from horovod_spark_ext.training.fit_state import STATE_KEY
from horovod_spark_ext.training.torch_worker import Worker


class Stateful(Protocol):
    """An object that can save and restore its state, as modules, optimizers and schedulers do."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoints:
    """One rank's access to the run's checkpoints.

    Attributes:
        fit_state: Where the fit stands. Each checkpoint carries it.
        saved: The last checkpoint's ``shared`` data, and each tracked object's state under its name. It is
            empty for a new run, and after ``release``.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.fit_state, self.saved = resume.resume_fit(worker)

    def restore(self, name: str, target: Stateful) -> None:
        """Load what was tracked as ``name`` into ``target``, in place. All ranks call it, maybe twice.

        Raises:
            ValueError: If the checkpoint is of another network.
        """
        if isinstance(target, nn.Module):
            resume.check_resumable(target, self.saved[name], self._worker.job.run.run_id)
        target.load_state_dict(self.saved[name])

    def restore_own(self, tracked: Mapping[str, Stateful]) -> Any:
        """Inside an epoch, restore this rank's random state and buffers, and return the ``own`` it saved.

        The result is None at the start of an epoch, and on a rank that the checkpoint's fit did not have.
        """
        states: Sequence[bytes] = self.saved.get(resume.RANKS_KEY, ()) if self.fit_state.step else ()
        return resume.load_rank_state(self._worker, _networks(tracked), states)

    def release(self) -> None:
        """Free the last checkpoint, once everything has been restored."""
        self.saved = {}

    @spending("checkpoints")
    def save(
        self, tracked: Mapping[str, Stateful], shared: Mapping[str, Any], own: Any, *, ends_epoch: bool
    ) -> None:
        """Write a checkpoint. All ranks must call it.

        Args:
            tracked: Objects that are equal on all ranks, by name.
            shared: Plain data that is equal on all ranks. No key is a name in ``tracked``.
            own: This rank's data. It is kept only inside an epoch, with the rank's random state and buffers.
            ends_epoch: Whether an epoch has just ended.
        """
        worker, run = self._worker, self._worker.job.run
        if not run.store.saving_runs():
            return
        state = {**shared, STATE_KEY: self.fit_state.state_dict()}
        if not ends_epoch:
            state[resume.RANKS_KEY] = resume.gather_rank_states(worker, _networks(tracked), own)
        if worker.context.rank == 0:
            states = {name: each.state_dict() for name, each in tracked.items()}
            run.write_checkpoint(resume.to_bytes(states | state), ends_epoch=ends_epoch)


def _networks(tracked: Mapping[str, Stateful]) -> nn.Module:
    """Join the tracked networks. A lone one stays as it is, since checkpoints name its buffers that way."""
    found = [each for _, each in sorted(tracked.items()) if isinstance(each, nn.Module)]
    return found[0] if len(found) == 1 else nn.ModuleList(found)
