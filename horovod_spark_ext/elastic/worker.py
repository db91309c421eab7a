"""The worker's side of ``run_elastic``: each state's commits go to the store, and come back after a loss.

``@hvd.elastic.run`` announces every state to Horovod's notification manager, which would start a server and
report to Horovod's elastic driver. A ``StateKeeper`` takes that manager's place.
"""

from __future__ import annotations

import importlib
import importlib.util
import itertools
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from horovod_spark_ext.elastic import internals
from horovod_spark_ext.elastic.commits import Commits
from horovod_spark_ext.launch.rendezvous import call_with_rendezvous
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.pauses import Left, Pauses, Wish

T = TypeVar("T")

_REPLACED = ("save", "restore", "check_host_updates")


def call_with_commits(fn: Callable[[], T], commits: Commits, *, is_remote: bool) -> T:
    """Call the user's function on this worker. If the store ``is_remote``, a thread writes the commits."""
    commits.open()
    if importlib.util.find_spec("horovod") is not None:
        vars(importlib.import_module("horovod.common.elastic"))["notification_manager"] = StateKeeper(commits)
    with uploads.in_background(only_long=not is_remote):
        result: T = call_with_rendezvous(fn)
    return result


class StateKeeper:
    """Restores a state as an elastic function begins, and stores its commits until that function ends.

    The user's function runs from its top in every launch, so its calls of elastic functions are told apart
    by their order. The three public methods are those that Horovod calls.
    """

    def __init__(self, commits: Commits) -> None:
        self._commits, self._context = commits, worker_context.current()
        self._calls = itertools.count()
        self._pauses: Pauses | None = None
        self._kept: list[Any] = []  # The states of the running calls, of which one may have made another.
        self._reset: list[Any] = []  # The states that have had their reset callbacks in this launch.
        self._began_with: dict[int, dict[str, float]] = {}  # By call, its state's numbers, until it commits.

    def init(self) -> None:
        """Horovod's manager starts its server here."""

    def register_listener(self, state: Any) -> None:
        """Do what Horovod does between the loss of a worker and ``state.sync()``, which comes next."""
        is_nested = state in self._kept
        self._kept.append(state)
        if is_nested:
            return
        internals.check(state)
        call = next(self._calls)
        if self._pauses is None:
            self._pauses = Pauses()
        data = self._commits.read(call, self._context)
        if data is None and self._context.rank == 0:
            self._commits.write(call, b"")  # An empty commit tells a later launch that this call had begun.
        if data:
            internals.restore(state, pickle.loads(data))
        if data or (data is not None and state not in self._reset):
            self._reset.append(state)
            state.on_reset()
        self._began_with[call] = _numbers_of(state)
        vars(state).update(
            save=partial(self._save, state, call, self._pauses),
            restore=partial(_restore_unless_lost, state),
            check_host_updates=partial(self._leave_if_asked, state, self._pauses),
        )

    def remove_listener(self, state: Any) -> None:
        self._kept.remove(state)
        if state not in self._kept:
            for name in _REPLACED:
                del vars(state)[name]

    def _save(self, state: Any, call: int, pauses: Pauses) -> None:
        type(state).save(state)
        if self._context.rank == 0:  # `sync` gives every rank the values of rank 0.
            self._commits.write(call, cloudpickle.dumps(internals.saved(state)))
            # A loop that commits before its step begins each launch by committing what it has restored.
            began_with = self._began_with.pop(call, None)
            pauses.notice.has_saved |= not began_with or began_with != _numbers_of(state)

    def _leave_if_asked(self, state: Any, pauses: Pauses) -> None:
        """Horovod changes its workers at this call, and goes on from the state as it is, committed or not."""
        type(state).check_host_updates(state)
        if Wish.LEAVE in pauses.poll():
            pauses.notice.is_saving = True
            state.save()
            uploads.finish()
            self._context.exchange("leaving", "")
            raise Left


def _numbers_of(state: Any) -> dict[str, float]:
    """The counters of a state, such as its epoch and its batch."""
    values = vars(state).items()
    return {name: each for name, each in values if isinstance(each, int | float) and name[0] != "_"}


def _restore_unless_lost(state: Any) -> None:
    """After a failed collective, Horovod would restore the state and wait for a peer that never comes."""
    error = sys.exc_info()[1]
    if isinstance(error, sys.modules["horovod.common.exceptions"].HorovodInternalError):
        raise error
    type(state).restore(state)
