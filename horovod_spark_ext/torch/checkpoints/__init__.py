"""Writes the checkpoints of a PyTorch fit, and restores objects from the run's last one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from data_loaders.storage import urls
from data_loaders.stored_paths import public
from horovod_spark_ext.collectives.alone import Alone
from horovod_spark_ext.runs.plain_data import Path
from horovod_spark_ext.runs.record import Run, read_record
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.stores.store import Store
from horovod_spark_ext.torch.checkpoints import resume
from horovod_spark_ext.torch.checkpoints.state_store import StateStore
from horovod_spark_ext.torch.checkpoints.stored_tensors import mesh_of
from horovod_spark_ext.torch.checkpoints.tensor_parts import frozen_keys
from horovod_spark_ext.training.fit_state import STATE_KEY, FitState
from horovod_spark_ext.training.torch_worker import Worker

_BEST = "best"
_SUFFIXES = {"torch": "", "lightning": ".ckpt"}  # Of the plain checkpoint's name.


class Stateful(Protocol):
    """An object that can save and restore its state, as modules, optimizers and schedulers do."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@public("horovod_spark_ext.torch")
def load_checkpoint(store: Store, run_id: str) -> dict[str, Any]:
    """Read the newest whole checkpoint of a PyTorch or Lightning run, finished or not, into memory.

    Unlike `torch.load`, it rebuilds values such as arrays and sets, which the file holds as tagged dicts.

    Loading runs no code, here or in a resume. So a state may hold tensors, NumPy's values, standard
    containers and value types, pandas frames, Arrow tables, random generators, and instances of classes that
    the program has defined. A function is taken from the running program. A value whose pickle calls other
    code, such as a scikit-learn model, is refused by `ctx.track`. Elsewhere it gets a warning, and is
    restored only if the program makes the same value. Convert it in `state_dict`, or pass its class to
    `torch.serialization.add_safe_globals` in a module that workers import.

    Args:
        store: The store that has the run.
        run_id: The run's name.

    Returns:
        The keys of the run's ``checkpoint`` file, with whole tensors on the CPU.

    Raises:
        FileNotFoundError: If the run has no whole checkpoint.
        ValueError: If the run is a Keras one, or its checkpoint holds something that could run code.
    """
    framework = (read_record(store, run_id) or {}).get("framework", "torch")
    if framework not in _SUFFIXES:
        raise ValueError(f"Run {run_id!r} is a {framework} one. Open its checkpoint with that framework.")
    run = Run.begin(store, run_id, framework, _SUFFIXES[framework], None).at_newest_checkpoint()
    if run.resumes is None:
        raise FileNotFoundError(f"There is no whole checkpoint in {urls.redact(store.get_run_path(run_id))}.")
    with closing(StateStore(run, Alone())) as states:
        return dict(states.load(states.resumed))


class _Saved(Mapping[str, Any]):
    """A checkpoint's values, each read when first asked for. A tracked optimizer's is sharded as it is."""

    def __init__(self, states: StateStore, tracked: Mapping[str, Stateful]) -> None:
        self._states, self._tracked = states, tracked
        self._loaded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._loaded:
            saved, owner = self._states.resumed[name], self._tracked.get(name)
            if isinstance(owner, Optimizer):
                self._loaded[name] = self._states.optimizer_state(owner, saved)
            else:
                self._loaded[name] = self._states.load(saved)
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._states.resumed

    def __iter__(self) -> Iterator[str]:
        return iter(self._states.resumed)

    def __len__(self) -> int:
        return len(self._states.resumed)


class Checkpoints:
    """One rank's access to the run's checkpoints. All ranks make the same calls.

    Attributes:
        fit_state: Where the fit stands. Each checkpoint carries it.
        tracked: The objects that checkpoints keep, by name. They are equal on all ranks.
        saved: The last checkpoint's ``shared`` data, and each tracked object's state under its name. It is
            empty for a new run, and after ``release``.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._states = StateStore(worker.job.run, worker.collectives)
        self.tracked: dict[str, Stateful] = {}
        self.saved: Mapping[str, Any] = _Saved(self._states, self.tracked)
        # Another program's checkpoint has no such key, and is refused for its missing format version.
        place = self.saved.get(STATE_KEY, {}) if worker.job.run.resumes is not None else None
        self.fit_state = FitState(worker.job, worker.collectives, place)
        self._built: dict[str, bytes] = {}

    def restore(self, name: str, target: Stateful) -> None:
        """Load what was tracked as ``name`` into ``target``, in place. It may be called twice.

        Raises:
            ValueError: If the checkpoint is of another network.
        """
        self._load_into(target, self._states.resumed[name])

    def load(self, name: str, like: Any) -> Any:
        """Read a value of ``shared`` onto the device, with each tensor sharded as that in ``like`` is."""
        return self._loaded(self._states.resumed[name], like)

    def _loaded(self, saved: Any, like: Any) -> Any:
        # It may be an optimizer's, whose fresh state has no tensors to say how they are sharded.
        mesh = mesh_of(_networks(self.tracked).parameters())
        return self._states.load(saved, like, device=self._worker.device, mesh=mesh)

    def _load_into(self, target: Stateful, saved: Any) -> None:
        states = self._states
        if isinstance(target, nn.Module):
            resume.check_resumable(target, saved, self._worker.job.run.run_id)
            states.load_module(target, saved)
        elif isinstance(target, Optimizer):
            target.state.clear()  # Otherwise two copies are in memory.
            target.load_state_dict(states.optimizer_state(target, saved))
        else:
            target.load_state_dict(self._loaded(saved, _current_state(target)))

    def begin(self) -> None:
        """Refuse, before the first step, what would fail at the first checkpoint or at the end.

        Raises:
            TypeError: If a tracked object's state could be loaded only by running code.
            ValueError: If the run has lost the weights of its best epoch.
        """
        job, best = self._worker.job, self.fit_state.best
        if job.run.store.saving_runs() or self.fit_state.chooses_best:
            for name, each in self.tracked.items():
                # A network's extra state could be any object in earlier releases, so it only gets a warning.
                self._states.encode(
                    {name: _current_state(each)},
                    "compare" if isinstance(each, nn.Module | Optimizer) else "refuse",
                )
        if best is not None and not self.fit_state.is_best and _BEST not in self._states.kept:
            raise self.fit_state.lost_best_error()
        if self.fit_state.is_best and _BEST not in self._states.kept:
            self._states.keep(_BEST, self._weights(), frozen=self._frozen())
        if job.run.store.saving_runs():
            self.fit_state.timer.weight_bytes = resume.share_of_weights(self._worker, _networks(self.tracked))
            self._built = resume.buffer_digests(_networks(self.tracked))

    def departed(self) -> list[Any]:
        """Before ``restore_own``, return this rank's part of the ``own`` states of ranks that are gone."""
        return resume.departed_extras(self._worker, self._states.load_departed) if self.fit_state.step else []

    def restore_own(self) -> Any:
        """Inside an epoch, restore this rank's random state and buffers, and return the ``own`` it saved.

        The result is None at the start of an epoch, and on a rank that the checkpoint's fit did not have.
        """
        own = self._states.load_own(self._worker.device) if self.fit_state.step else None
        return resume.restore_rank_state(self._worker, _networks(self.tracked), own)

    def release(self) -> None:
        """Free the last checkpoint, once everything has been restored."""
        self.saved, self._states.resumed = {}, {}

    @spending("checkpoints")
    def save(self, shared: Mapping[str, Any], own: Any, *, ends_epoch: bool) -> None:
        """Write a checkpoint of the tracked objects. After the best epoch so far, also keep their weights.

        Args:
            shared: Plain data that is equal on all ranks. No key is a name in ``tracked``.
            own: This rank's data. It is kept only inside an epoch, with the rank's random state and buffers.
            ends_epoch: Whether an epoch has just ended.
        """
        tracked, fit_state = self.tracked, self.fit_state
        if not (self._worker.job.run.store.saving_runs() or fit_state.is_best):
            return
        if fit_state.best is None:
            self._states.forget(_BEST)
        states = {name: each.state_dict() for name, each in tracked.items()}
        self._states.save(
            {**states, **shared, STATE_KEY: fit_state.state_dict()},
            None if ends_epoch else resume.rank_state(self._worker, _networks(tracked), own, self._built),
            ends_epoch=ends_epoch,
            frozen=self._frozen(),
            replicated=[name for name, each in tracked.items() if isinstance(each, nn.Module | Optimizer)],
            keep={_BEST: self._weight_owners()} if fit_state.is_best else None,
        )

    @spending("checkpoints")
    def restore_best(self) -> None:
        """Put the tracked objects back to the best epoch, if there is one. Optimizers and schedulers stay."""
        if self.fit_state.best is not None and not self.fit_state.is_best:
            self._states.wait()
            for name, saved in self._states.kept[_BEST].items():
                self._load_into(self.tracked[name], saved)

    def wait(self) -> None:
        """Wait until every rank's part of the last checkpoint is in the store."""
        self._states.wait()

    def finish(self) -> None:
        """End a fit that has succeeded, and begin the plain copy of a checkpoint that is a folder."""
        self._states.finish()

    def _weight_owners(self) -> list[str]:
        return [name for name, each in self.tracked.items() if not isinstance(each, Optimizer | LRScheduler)]

    def _weights(self) -> dict[str, Any]:
        return {name: self.tracked[name].state_dict() for name in self._weight_owners()}

    def _frozen(self) -> set[Path]:
        optimizers = [each for each in self.tracked.values() if isinstance(each, Optimizer)]
        modules = ((name, each) for name, each in self.tracked.items() if isinstance(each, nn.Module))
        return {(name, key) for name, each in modules for key in frozen_keys(each, optimizers)}


def _current_state(owner: Stateful) -> Any:
    """Return an object's state, or None if it has none to give before it has been used."""
    with suppress(AttributeError, KeyError, RuntimeError):
        return owner.state_dict()
    return None


def _networks(tracked: Mapping[str, Stateful]) -> nn.Module:
    """Join the tracked networks. A lone one stays as it is, since checkpoints name its buffers that way."""
    found = [each for _, each in sorted(tracked.items()) if isinstance(each, nn.Module)]
    return found[0] if len(found) == 1 else nn.ModuleList(found)
