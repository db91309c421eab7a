"""Sharded embedding tables in a Lightning fit, under any of our strategies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.packages import overriding
from horovod_spark_ext.torch.checkpoints import row_pieces
from horovod_spark_ext.torch.embeddings import updates
from horovod_spark_ext.torch.optimizers import listed, parameters_of
from horovod_spark_ext.torch.parallel.tables import Tables
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.torch_worker import Worker


class LightningTables(Tables):
    """Shards a module's tables once its ``setup`` and ``configure_model`` have built them."""

    def __init__(self, worker: Worker, undo: ExitStack) -> None:
        super().__init__(worker, undo)
        # Outside a step, nothing else would tell a rank that the others never come to answer it.
        self.on_call = self.agree
        self._is_ready = self._is_weighted = False

    def attach(self, strategy: Any, optimizer: Any) -> None:
        """Have the strategy shard the tables. ``optimizer`` is a plain module's, which was made before."""
        self._strategy, self._optimizer = strategy, optimizer
        # Lightning restores the weights before it calls `setup`.
        self._before(strategy, ("load_checkpoint", "setup"), self._get_ready)

    def _get_ready(self) -> None:
        if self._is_ready:
            return
        self._is_ready, strategy, module = True, self._strategy, self._strategy.lightning_module
        self.add(module.model if isinstance(module, PlainModule) else module)
        self.end_building()
        if not self.weights:
            return
        self.follow(listed(self._optimizer))
        clipping = {"clip_grad_by_norm": _clip_by_norm, "clip_grad_by_value": _clip_by_value}
        self._undo.enter_context(overriding(strategy.precision_plugin, clipping))
        self._around(strategy, ("setup_optimizers",), self._following)
        self._before(strategy, ("on_train_start",), lambda: self.follow(strategy.optimizers))
        if not self.are_split:
            return
        strategy.checkpoint_io.is_sharded = True
        if isinstance(module, PlainModule):
            self.on_call = lambda: None
            self._around(module.objective, ("settle",), self.probing)
            return
        self._replace(strategy.precision_plugin, ("train_step_context", "val_step_context"), self._in_step)
        if not module.automatic_optimization:  # It waits for the other ranks inside its step.
            self._before(strategy, ("backward", "optimizer_step"), self.serve)
            self._around(strategy, ("backward",), lambda: overriding(self, {"_is_weighted": True}))
            self.row_factor = lambda: 1 if self._is_weighted else strategy.row_factor

    @contextmanager
    def _following(self) -> Iterator[None]:
        """A module may build its optimizers from parameters that it listed before they were sharded."""
        yield
        self.follow(self._strategy.optimizers)

    @contextmanager
    def _in_step(self, precision: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        """Cover each call of the module's step, of which a share of a global batch may take several."""
        with precision(), self.calling():
            yield

    def _before(self, owner: Any, methods: tuple[str, ...], action: Callable[[], None]) -> None:
        def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        self._replace(owner, methods, call)

    def _around(
        self, owner: Any, methods: tuple[str, ...], block: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        def call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with block():
                return method(*args, **kwargs)

        self._replace(owner, methods, call)

    def _replace(self, owner: Any, methods: tuple[str, ...], call: Callable[..., Any]) -> None:
        replaced = {name: partial(call, getattr(owner, name)) for name in methods}
        self._undo.enter_context(overriding(owner, replaced))


def load_weights(strategy: Any, weights: Mapping[str, Any], *, strict: bool) -> None:
    """Deal rank 0's weights out to a module that has shards. They may be mapped from a file."""
    module, collectives = strategy.lightning_module, strategy.collectives
    own, whole = module.state_dict(), weights if collectives.rank == 0 else {}
    large = {key for key, each in whole.items() if is_sharded(own.get(key)) and own[key].shape == each.shape}
    small = {key: each for key, each in whole.items() if key not in large}
    keys, state = collectives.broadcast_object((sorted(large), small))
    for key in keys:
        state[key] = own[key]
        row_pieces.deal(own[key], whole.get(key), collectives)
    module.load_state_dict(state, strict=strict)


def _clip_by_norm(optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    updates.clip_grad_norm_(parameters_of(optimizer), clip_val)


def _clip_by_value(optimizer: torch.optim.Optimizer, clip_val: float) -> None:
    updates.clip_values(parameters_of(optimizer), clip_val)
