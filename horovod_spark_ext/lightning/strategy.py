"""Lightning strategies that communicate through our collectives, in processes that are already running.

``WorkerStrategy`` is for an estimator's fit, and ``HorovodStrategy`` for a Trainer of the user's own.
"""

from __future__ import annotations

import functools
import inspect
import os
import signal
import socket
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from data_loaders.stored_paths import public
from horovod_spark_ext.collectives import Collectives, Compression, as_compression, horovod_engine
from horovod_spark_ext.collectives.gradients import GradientAverager, sparse_parameters
from horovod_spark_ext.collectives.torch_engines import HorovodCollectives, TorchCollectives
from horovod_spark_ext.lightning import internals, packages, rates
from horovod_spark_ext.lightning.checkpoints.resume import RunCheckpointing
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.lockstep import is_number
from horovod_spark_ext.lightning.pieces import PiecewiseStep
from horovod_spark_ext.runtime.placement import Placement
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT, WorkerContext
from horovod_spark_ext.torch.checkpoints.resume import check_resumable
from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.inputs import raise_if_jagged, raise_if_mismatch
from horovod_spark_ext.torch.inspection import mentions
from horovod_spark_ext.torch.objective import scaled
from horovod_spark_ext.torch.optimizers import needs_closure, trained_by
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.classes import WEIGHT_COLUMN
from horovod_spark_ext.training.shares import Share
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors, device_of
from horovod_spark_ext.training.weighting import Weighting

# These hooks get a batch before the step does, and may fold the weights into something else.
_BATCH_HOOKS = (*packages.TRANSFER_HOOKS, "on_train_batch_start")

T = TypeVar("T")


class WorkerEnvironment(packages.EnvironmentBase):
    """Tells Lightning the ranks, and that it must start no processes."""

    def __init__(self, collectives: Collectives) -> None:
        super().__init__()
        self._local_rank = collectives.local_rank
        self.set_world_size(collectives.size)
        self.set_global_rank(collectives.rank)

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._local_rank

    def teardown(self) -> None:
        """Do nothing. Lightning would remove environment variables that it did not set."""


class CollectiveStrategy(packages.StrategyBase):
    """Implements all of a parallel strategy except the averaging of gradients."""

    is_distributed = True
    is_sharded = False
    _on_sigterm: Any = None
    # Lightning types these as optional, but sets them before it calls any hook.
    model: Any
    lightning_module: Any

    def __init__(self, collectives: Collectives, device: torch.device) -> None:
        package = packages.package_of(self) or packages.default_package()
        environment = packages.derived(
            WorkerEnvironment, package, "plugins.environments.LightningEnvironment"
        )
        super().__init__(parallel_devices=[device], cluster_environment=environment(collectives))
        self.collectives, self._device = collectives, device
        self.is_accumulating = False
        self.row_factor: Any = 1  # It multiplies this step's gradients, so that a rank counts by its rows.
        # A failing rank may still save a checkpoint, and must not wait for ranks that are training on.
        self.failure: BaseException | None = None

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        self.model.to(self.root_device)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        self._make_equal()

    def _make_equal(self) -> None:
        """Give every rank rank 0's weights."""
        tables = set(filter(is_sharded, table_weights(self.model)))
        tensors = [each for each in (*self.model.parameters(), *self.model.buffers()) if each not in tables]
        if any(map(is_sharded, tensors)):
            raise ValueError(
                "The module shards its layers, but the fit expects the whole network on each worker. Pass "
                'sharding="full" to the estimator, or call fully_shard only if self.device_mesh is not None.'
            )
        if self.world_size > 1 and any(map(is_lazy, tensors)):
            raise ValueError(
                "The module has lazy layers, which each worker would fill differently. Call it on one batch "
                "before fit."
            )
        broadcast_tensors(self.collectives, tensors)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        # L-BFGS reads the loss to choose its step, and how often to call the closure.
        agreed = (lambda: self.reduce(self._weighted(closure()))) if needs_closure(optimizer) else closure
        return super().optimizer_step(optimizer, agreed, *args, **kwargs)

    def _weighted(self, loss: Any) -> Any:
        """Weight this rank's loss so that its mean over ranks is the step's loss."""
        return scaled(loss, self.row_factor) if isinstance(loss, torch.Tensor) else loss

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        with packages.overriding(self, {"is_accumulating": True}):
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.failure is not None or not isinstance(tensor, torch.Tensor):
            return tensor
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        is_mean = name in ("mean", "avg")
        total = self.collectives.allreduce(tensor.detach().clone(), "sum" if is_mean else name)
        # Lightning's own reduction truncates the mean of row counts, which misweighs uneven ranks.
        return total / self.world_size if is_mean else total

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        # Given unequal sizes, Gloo aborts the process.
        is_everyone = group in (None, torch.distributed.group.WORLD)
        shapes = self.collectives.allgather_object(list(tensor.shape)) if is_everyone else []
        if any(shape != shapes[0] for shape in shapes):
            raise ValueError(
                f"all_gather needs one shape on every worker, but got {shapes}. Each validation row counts "
                "once, so workers may hold unequal numbers of rows. Use a torchmetrics object such as "
                "CatMetric, or torch.distributed.all_gather_object."
            )
        return super().all_gather(tensor, group, sync_grads)

    def barrier(self, name: str | None = None) -> None:
        # Lightning replaces the SIGTERM handler between two barriers, and this restores it. Lightning's own
        # broadcasts from the signalled rank alone, so every rank would hang, and it takes no checkpoint.
        if name != internals.BARRIER_AFTER_SIGNALS:
            self._on_sigterm = signal.getsignal(signal.SIGTERM)
        elif torch.distributed.is_initialized() and self._on_sigterm is not None:
            with suppress(ValueError):  # Off the main thread, where Lightning has set none.
                signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.failure is None:
            self.collectives.barrier()

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.collectives.broadcast_object(obj, src) if self.failure is None else obj


class WorkerStrategy(CollectiveStrategy):
    """The strategy of an estimator's fit. It weights each rank's loss; ``Lockstep`` averages gradients.

    A ``training_step`` counts as a mean over its rows, and an update as the mean of its batches.
    """

    def __init__(self, worker: Worker, checkpointing: RunCheckpointing, column: WeightColumn) -> None:
        super().__init__(worker.collectives, worker.device)
        self.checkpoint_io, self._checkpointing, self._column = checkpointing.files, checkpointing, column
        checkpointing.files.is_sharded = self.is_sharded
        self._job, self._weighting = worker.job, Weighting(worker.job, worker.collectives)
        self._has_stepped = False
        self._group_factor, self._place_in_update = 1.0, (0, 1)
        self._step = PiecewiseStep(worker, self)
        self._manual_losses: list[torch.Tensor] = []

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        if str(checkpoint_path) == self._checkpointing.files.own_path:
            return self._checkpointing.load(self.lightning_module.trainer)
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if strict:
            check_resumable(self.model, checkpoint["state_dict"], self._job.run.run_id)
        self._checkpointing.files.states.load_module(self.model, checkpoint["state_dict"], strict=strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Lightning calls no callback between restoring its counters and deciding whether to skip the loop.
        self._checkpointing.on_restore(self.lightning_module.trainer, checkpoint)
        pairs = zip(self.optimizers, checkpoint["optimizer_states"], strict=False)
        states = [self._checkpointing.files.states.optimizer_state(*pair) for pair in pairs]
        super().load_optimizer_state_dict({"optimizer_states": states})

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        self._checkpointing.save(self.lightning_module.trainer, checkpoint, filepath, storage_options)

    def on_train_start(self) -> None:
        module = self.lightning_module
        internals.skip_sigterm_broadcast(module.trainer)  # `barrier` has taken Lightning's handler off.
        if not module.automatic_optimization:
            module.trainer.datamodule.shares.keep_whole("a training_step with manual optimization")
        elif "dataloader_iter" in inspect.signature(module.training_step).parameters:
            module.trainer.datamodule.shares.keep_whole("a training_step with dataloader_iter")

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainer = self.lightning_module.trainer
        # Lightning divides by the full count, also in an epoch's last update, which may have fewer batches.
        passes = trainer.accumulate_grad_batches
        left = trainer.num_training_batches - (batch_idx - batch_idx % passes)
        steps = min(passes, max(left, 1))
        self._group_factor, self._place_in_update = passes / steps, (batch_idx % passes, steps)
        self._manual_losses = []

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        is_first, self._has_stepped = not self._has_stepped, True
        if isinstance(batch, Iterator):  # The rows that a step takes from a dataloader_iter are not known.
            share = Share(batch, module.trainer.datamodule.share_rows)
        else:
            share = module.trainer.datamodule.share.with_batch(batch)
        if self._weighting.rows_may_differ and not isinstance(module, PlainModule):  # That weights its own.
            own_rows = torch.full((1,), share.rows, dtype=torch.float64, device=self.root_device)
            self.row_factor = self._weighting.factors(own_rows)[0]
        step = functools.partial(self._column.call, super().training_step)
        try:
            return self._step.run(lambda piece: step(piece, *args, **kwargs), share, *self._place_in_update)
        except Exception as error:
            if isinstance(batch, Mapping):
                (raise_if_mismatch if is_first else raise_if_jagged)(error, batch)
            raise

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._column.call(super().validation_step, *args, **kwargs)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._step.give_back()
        if not self.lightning_module.automatic_optimization:
            self._manual_losses.append(closure_loss.detach().double().mean())
        return super().backward(scaled(self._weighted(closure_loss), self._group_factor), *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def skipping() -> Any:
            """Tell float16's scaler of an update that has no gradients, on which it would fail."""
            loss = closure()
            return loss if any(each.grad is not None for each in trained_by([optimizer])) else None

        has_rows = self.lightning_module.trainer.datamodule.share.piece_count > 0
        chosen = closure if has_rows or needs_closure(optimizer) else skipping
        return super().optimizer_step(optimizer, chosen, *args, **kwargs)

    def loss_of(self, outputs: Any) -> Any:
        """Return the loss of the step that gave ``outputs``, or None if it exposed none."""
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if is_number(loss):
            # Lightning has divided it by the batches in an update.
            return loss * self.lightning_module.trainer.accumulate_grad_batches
        return sum(self._manual_losses) if self._manual_losses else None

    def check_column_is_read(self, *, is_last: bool) -> None:
        """Refuse a module that has not read its sample weights on any rank. All call it after an epoch."""
        column, module = self._column, self.lightning_module
        if column.name is not None and self._has_stepped:
            column.is_read = any(self.collectives.allgather_object(column.is_read))
            # A module that names the column may read it only from some later epoch on.
            if not column.is_read and (is_last or not mentions(module, column.name)):
                raise column.error(module)


class WeightColumn:
    """Detects whether the user's code reads ``sample_weight_col`` from a batch.

    Only a LightningModule itself can weight its loss, so one that never reads the column is refused. After
    the first read, batches are passed on untouched.
    """

    def __init__(self, name: str | None) -> None:
        self.name, self.is_read = name, name is None

    def call(self, function: Callable[..., Any], batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call ``function`` on the batch, and watch it. A batch without the column counts as weighted."""
        self.is_read = self.is_read or type(batch) is not dict or self.name not in batch
        if self.is_read:
            return function(batch, *args, **kwargs)
        watched = _WatchedBatch(batch, self)
        result = function(watched, *args, **kwargs)
        batch.clear()  # A hook may have changed the batch in place.
        batch.update(dict.items(watched))
        return batch if result is watched else result

    def watch_hooks(self, owners: Sequence[Any], undo: ExitStack) -> None:
        """Until ``undo`` closes, also watch the batch hooks of ``owners``, a module and its data module."""
        for owner in () if self.is_read else owners:
            hooks = {name: getattr(owner, name, None) for name in _BATCH_HOOKS}
            watched = {name: self._watching(hook) for name, hook in hooks.items() if packages.is_users(hook)}
            undo.enter_context(packages.overriding(owner, watched))

    def is_ignored_by(self, module: Any, batch: dict[str, Any], validates: bool) -> bool:
        """Run the steps of a copy of the module, and tell whether it surely ignores the column."""
        if self.name is None or mentions(module, self.name):
            return False
        steps = [module.training_step, *([module.validation_step] if validates else [])]
        try:
            with packages.dry_run():
                for step in steps:
                    self.call(step, dict(batch), 0)
        except Exception:
            return False
        return not self.is_read

    def error(self, module: Any) -> ValueError:
        given = "class_weight gives a batch" if self.name == WEIGHT_COLUMN else "sample_weight_col is"
        return ValueError(
            f"{given} {self.name!r}, but {type(module).__name__} never reads that column, so "
            "all rows would weigh the same. A LightningModule weights its own loss: multiply each row's loss "
            f"by batch[{self.name!r}] in training_step. If a transformation or a loader has applied the "
            "weights, let it remove the column from the batch."
        )

    def _watching(self, hook: Any) -> Callable[..., Any]:
        @functools.wraps(hook)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return self.call(hook, *args, **kwargs)

        return watched


class _WatchedBatch(dict[str, Any]):
    """A batch that notes reads of the column. Taking all the values at once counts as a read."""

    def __init__(self, batch: Any, column: WeightColumn | None = None) -> None:
        super().__init__(batch)
        self._column = column or WeightColumn(None)

    def _note(self, key: Any) -> None:
        self._column.is_read |= key == self._column.name

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._note(key)
        return super().get(key, default)

    def pop(self, key: str, *default: Any) -> Any:
        self._note(key)
        return super().pop(key, *default)

    def __iter__(self) -> Iterator[str]:
        # With this method overridden, `**batch`, `dict(batch)` and `|` go through __getitem__.
        return super().__iter__()

    def items(self) -> Any:
        self._column.is_read = True
        return super().items()

    def values(self) -> Any:
        self._column.is_read = True
        return super().values()


@public("horovod_spark_ext.lightning")
class HorovodStrategy(CollectiveStrategy):
    """``Trainer(strategy=HorovodStrategy())`` in each process of ``horovodrun`` or ``horovod_spark_ext.run``.

    Gradients are averaged after each ``backward`` that is not accumulated, so before clipping. Schedulers,
    accumulation and several optimizers work. As with DDP, every rank needs as many batches.

    All ranks start from rank 0's weights, and a logged value is reduced only with `sync_dist`. Under
    `horovodrun` there is no launch secret, so the objects that ranks exchange are checked for damage but not
    for forgery.

    Args:
        scale_lr: Multiply the learning rates by the number of ranks.
        compression: ``Compression.fp16`` sends gradients as 16-bit floats.
        use_gpu: Train on the GPU of this process's local rank, if there is one.
        package: "pytorch_lightning" or "lightning.pytorch", where the program has imported both.

    Raises:
        ImportError: Horovod is not installed.
        ValueError: ``package`` or ``compression`` is not one of its choices.
    """

    def __new__(cls, *, package: str | None = None, **others: Any) -> Any:
        if package not in (None, *packages.PACKAGES):
            raise ValueError(f"package must be one of {list(packages.PACKAGES)}, but got {package!r}.")
        if packages.package_of(plain := object.__new__(cls)) is not None:
            return plain
        package = package or packages.default_package()
        return object.__new__(packages.derived(cls, package, "strategies.ParallelStrategy"))

    def __init__(
        self,
        *,
        scale_lr: bool = True,
        compression: Any = None,
        use_gpu: bool = True,
        package: str | None = None,
    ) -> None:
        self._scale_lr, self._half = scale_lr, as_compression(compression) is Compression.fp16
        hvd = horovod_engine.load_horovod("torch")
        if not hvd.is_initialized():
            hvd.init()
        collectives = HorovodCollectives(hvd, DEFAULT_TIMEOUT)
        context = _context_of(collectives)
        device = device_of(context, use_gpu=use_gpu)
        if collectives.size > 1 and not torch.distributed.is_initialized():
            # torchmetrics and all_gather merge through torch's own process group.
            TorchCollectives(context, device)
        super().__init__(collectives, device)
        self._is_averaged = False
        self._during_fit = ExitStack()

    def setup(self, trainer: Any) -> None:
        """Prepare the averaging and, with ``scale_lr``, scale the learning rates."""
        super().setup(trainer)
        self._averager = GradientAverager(
            self.collectives, half=self._half, sparse=sparse_parameters(self.model)
        )
        # A checkpoint is restored after this, and has its rates scaled already.
        if self._scale_lr and trainer.state.fn == "fit":
            size = self.world_size
            rates.scale(size, trainer)
            rates.step_unscaled(size, trainer, self._during_fit)
            internals.scale_weight_averaging(size, trainer.callbacks)
            self._during_fit.callback(internals.scale_weight_averaging, 1 / size, trainer.callbacks)

    def teardown(self) -> None:
        """Undo what ``setup`` changed for the length of the fit."""
        self._during_fit.close()
        super().teardown()

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """Average the gradients, unless they are still being accumulated."""
        self._is_averaged = False
        if not self.is_accumulating:
            self._average()

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        def averaged() -> Any:
            loss = closure()
            if not self._is_averaged:  # Manual optimization may call a bare loss.backward().
                self._average()
            self._is_averaged = False
            return loss

        return super().optimizer_step(optimizer, averaged, *args, **kwargs)

    def on_validation_start(self) -> None:
        """Give every worker rank 0's buffers."""
        broadcast_tensors(self.collectives, self.model.buffers())

    def on_train_end(self) -> None:
        """Give every worker rank 0's buffers, so that all end with the same module."""
        self.on_validation_start()

    def _average(self) -> None:
        self._averager.average(trained_by(self.optimizers))
        self._is_averaged = True


@dataclass(frozen=True)
class _HorovodContext(WorkerContext):
    """The context of a process that Horovod launched, which has no store to exchange values through."""

    collectives: HorovodCollectives = field(kw_only=True)

    def exchange(self, key: str, value: str) -> list[str]:
        return self.collectives.allgather_object(value)


def _context_of(collectives: HorovodCollectives) -> WorkerContext:
    hosts = tuple(collectives.allgather_object(socket.gethostname()))
    interface = os.environ.get("HOROVOD_GLOO_IFACE")
    return _HorovodContext(
        rank=collectives.rank,
        size=collectives.size,
        local_rank=collectives.local_rank,
        host=Placement(collectives.rank, hosts).address([interface] if interface else []),
        in_driver=False,
        collectives=collectives,
    )
