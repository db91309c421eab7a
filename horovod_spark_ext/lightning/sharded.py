"""The strategies of a Lightning fit or evaluation with ``sharding="full"``.

Lightning's own ``ModelParallelStrategy`` leaves the sharding to the module, and saves only to local paths.
These shard any module, once its ``setup`` and ``configure_model`` have built it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from horovod_spark_ext.lightning import checks, internals
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.packages import is_users, overriding
from horovod_spark_ext.lightning.strategy import CollectiveStrategy, WorkerStrategy
from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.inspection import names_in
from horovod_spark_ext.training.torch_worker import Worker, to_device
from horovod_spark_ext.training.weighting import Weighting


class ShardedStrategy(CollectiveStrategy):
    """Adds FSDP2 to another of our strategies, which follows it among the bases.

    Args:
        worker: A worker that shards.
        building: What ``sharding.building`` gave. It is closed when the module has been sharded.
        undo: Closing it takes our hooks off the module, whose weights stay sharded.
        arguments: Those of the other strategy.
    """

    is_sharded = True

    def __init__(self, worker: Worker, building: ExitStack, undo: ExitStack, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._worker, self._building, self._undo = worker, building, undo
        self._has_sharded = False

    def setup_environment(self) -> None:
        super().setup_environment()
        from torch.distributed.device_mesh import init_device_mesh

        module = self.lightning_module
        # Only now does the Trainer have the callbacks from the module's configure_callbacks.
        if module.trainer.state.fn == "fit":
            checks.check_sharded_callbacks(module.trainer.callbacks)
        if is_users(module.configure_model):
            # It has the axes of ModelParallelStrategy's, so a hook that was written for that works here.
            axes = ("data_parallel", "tensor_parallel")
            mesh = init_device_mesh(self.root_device.type, (self.world_size, 1), mesh_dim_names=axes)
            internals.set_device_mesh(module, mesh)
            self._undo.callback(internals.set_device_mesh, module, None)

    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Generator[None, None, None]:
        """Let ``configure_model`` build on the CPU, since the whole network may not fit on the device."""
        with self.precision_plugin.tensor_init_context():
            yield

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._shard()  # Lightning restores the weights before it calls `setup`.
        return super().load_checkpoint(checkpoint_path, weights_only)

    def setup(self, trainer: Any) -> None:
        self._shard()
        super().setup(trainer)

    def _shard(self) -> None:
        if self._has_sharded:
            return
        self._has_sharded, module = True, self.lightning_module
        if module.trainer.state.fn == "fit":
            self._check_module(module)
        self.precision_plugin.convert_module(module)
        # A manual training_step runs backward itself, so it reaches the weights only through their layers.
        steps = ["validation_step", *(["training_step"] if module.automatic_optimization else [])]
        is_plain = isinstance(module, PlainModule)
        methods = [name for name in steps if is_users(getattr(module, name)) and not is_plain]
        sharded = sharding.Sharded(self._worker, module, methods)
        self._undo.callback(sharded.close)
        self._building.close()
        if is_plain:
            settle = partial(self._settle, sharded, module.objective.settle)
            self._undo.enter_context(overriding(module.objective, {"settle": settle}))

    def _settle(self, sharded: sharding.Sharded, settle: Callable[[Any], None], batch: Any) -> None:
        """Try a plain module's inputs with the same rows on all ranks, so that they make the same calls."""
        first = self.collectives.broadcast_object(to_device(batch, torch.device("cpu")))
        with sharded.probing():
            settle(to_device(first, self.root_device))

    def _check_module(self, module: Any) -> None:
        weights = set(module.parameters())
        for name, value in module.hparams.items():
            if isinstance(value, nn.Module) and not weights.isdisjoint(value.parameters()):
                raise ValueError(
                    f"The hyperparameter {name!r} is a part of the network, and a checkpoint cannot pickle a "
                    f"sharded one. Call save_hyperparameters(ignore=[{name!r}]), or leave sharding out."
                )
        is_bare = not module.automatic_optimization and "backward" in names_in(module, "training_step")
        if is_bare and Weighting(self._worker.job, self.collectives).rows_may_differ:
            raise ValueError(
                "training_step calls loss.backward() itself, so its loss cannot be weighted by this worker's "
                'rows before sharding="full" averages the gradients. Call self.manual_backward(loss).'
            )

    def _make_equal(self) -> None:
        """Do nothing. The shards were cut from rank 0's weights."""

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            sharding.shard_optimizer(optimizer)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().optimizer_step(*args, **kwargs)
        except RuntimeError as error:
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if not frame.f_globals.get("__name__", "").endswith(".utilities.grads"):
                raise
            raise ValueError(
                'Lightning\'s grad_norm cannot read the gradients of sharding="full". Log the result of '
                "torch.nn.utils.get_total_norm, or of a gradient's own norm(), in its place."
            ) from error

    def teardown(self) -> None:
        """Leave the shards on their device, where they are gathered. Lightning would move them to the CPU."""
        internals.set_device(
            self.lightning_module, torch.device("cpu")
        )  # The gathered weights will be there.
        self.precision_plugin.teardown()


class ShardedWorkerStrategy(ShardedStrategy, WorkerStrategy):
    """The strategy of a sharded fit."""
