"""Lightning strategies that communicate through our collectives, in processes that are already running."""

from __future__ import annotations

import signal
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch.nn.parameter import is_lazy

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.lightning import internals
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.metric_reducer import is_number, rows_in
from horovod_spark_ext.lightning.monitoring import Monitoring, WeightColumn
from horovod_spark_ext.lightning.packages import EnvironmentBase, StrategyBase, derived
from horovod_spark_ext.torch.batch_norm import tolerating_one_row
from horovod_spark_ext.torch.inputs import is_mismatch, mismatch_error
from horovod_spark_ext.torch.objective import row_factor, scaled
from horovod_spark_ext.torch.resume import check_resumable
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors
from horovod_spark_ext.training.weighting import Weighting

T = TypeVar("T")


class WorkerEnvironment(EnvironmentBase):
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


class CollectiveStrategy(StrategyBase):
    """Implements all of a parallel strategy except the averaging of gradients."""

    is_distributed = True
    _on_sigterm: Any = None

    def __init__(
        self, collectives: Collectives, device: torch.device, package: str, checkpoint_io: Any = None
    ) -> None:
        environment = derived(WorkerEnvironment, package, "plugins.environments.LightningEnvironment")(
            collectives
        )
        super().__init__(
            parallel_devices=[device], cluster_environment=environment, checkpoint_io=checkpoint_io
        )
        self.collectives, self._device = collectives, device
        self.is_accumulating = False
        # A failing rank may still save a checkpoint, and must not wait for ranks that are training on.
        self.has_failed = False

    @property
    def root_device(self) -> torch.device:
        return self._device

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def model_to_device(self) -> None:
        assert self.model is not None
        self.model.to(self.root_device)

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        assert self.model is not None
        tensors = [*self.model.parameters(), *self.model.buffers()]
        if self.world_size > 1 and any(map(is_lazy, tensors)):
            raise ValueError(
                "The module has lazy layers, which each worker would fill differently. Call it on one batch "
                "before fit."
            )
        broadcast_tensors(self.collectives, tensors)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        # L-BFGS reads the loss to choose its step, and how often to call the closure.
        is_searching = isinstance(optimizer, torch.optim.LBFGS)
        agreed = (lambda: self.reduce(self._weighted(closure()))) if is_searching else closure
        return super().optimizer_step(optimizer, agreed, *args, **kwargs)

    def _weighted(self, loss: Any) -> Any:
        """Weight this rank's loss so that its mean over ranks is the step's loss."""
        return loss

    @contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if self.has_failed or not isinstance(tensor, torch.Tensor):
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
        self._keep_sigterm_handler(is_replaced=name == internals.BARRIER_AFTER_SIGNALS)
        if not self.has_failed:
            self.collectives.barrier()

    def _keep_sigterm_handler(self, *, is_replaced: bool) -> None:
        """Restore the SIGTERM handler that Lightning replaces between two barriers.

        Lightning's handler broadcasts from the signalled rank alone, so every rank would hang.
        """
        if not is_replaced:
            self._on_sigterm = signal.getsignal(signal.SIGTERM)
        elif self.world_size > 1 and torch.distributed.is_initialized() and self._on_sigterm is not None:
            with suppress(ValueError):  # Off the main thread, where Lightning has set none.
                signal.signal(signal.SIGTERM, self._on_sigterm)

    def broadcast(self, obj: T, src: int = 0) -> T:
        return obj if self.has_failed else self.collectives.broadcast_object(obj, src)


class WorkerStrategy(CollectiveStrategy):
    """The strategy of an estimator's fit. It weights each rank's loss; ``Lockstep`` averages gradients.

    A ``training_step`` counts as a mean over its rows, and an update as the mean of its batches.

    Attributes:
        row_factor: What this step's gradients are multiplied by, so that each rank counts by its rows.
    """

    def __init__(
        self,
        worker: Worker,
        package: str,
        checkpoint_io: Any,
        on_restore: Callable[[Any, Mapping[str, Any]], None],
        monitoring: Monitoring,
        column: WeightColumn,
    ) -> None:
        super().__init__(worker.collectives, worker.device, package, checkpoint_io)
        self._on_restore, self._monitoring, self._column = on_restore, monitoring, column
        self._job, self._weighting = worker.job, Weighting.of(worker.job, worker.collectives)
        self._has_stepped = False
        self.row_factor: Any = 1
        self._group_factor = 1.0
        self._manual_losses: list[torch.Tensor] = []

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if strict and self.model is not None:
            check_resumable(self.model, checkpoint["state_dict"], self._job.run.run_id)
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # Lightning calls no callback between restoring its counters and deciding whether to skip the loop.
        assert self.lightning_module is not None
        self._on_restore(self.lightning_module.trainer, checkpoint)
        super().load_optimizer_state_dict(checkpoint)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self.has_failed:
            self._monitoring.check()
        elif self._monitoring.has_diverged():  # With save_on_exception, it would replace the last good one.
            return
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        # Lightning divides by the full count, also in an epoch's last update, which may have fewer batches.
        passes = trainer.accumulate_grad_batches
        left = trainer.num_training_batches - (batch_idx - batch_idx % passes)
        self._group_factor = passes / min(passes, max(left, 1))
        self._manual_losses = []

    def training_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        module = self.lightning_module
        assert module is not None
        is_first, self._has_stepped = not self._has_stepped, True
        # The rows that a step takes from a dataloader_iter are not known.
        rows = self._job.reader_options.batch_size if isinstance(batch, Iterator) else rows_in(batch)
        if not isinstance(module, PlainModule):  # A PlainModule weights its own loss.
            self.row_factor = row_factor(self._weighting, rows, self.root_device)
        is_short = rows == 1 < self._job.reader_options.batch_size and self.world_size > 1
        try:
            with tolerating_one_row(module) if is_short else nullcontext():
                return self._column.call(super().training_step, batch, *args, **kwargs)
        except Exception as error:
            if is_first and is_mismatch(error) and isinstance(batch, Mapping):
                raise mismatch_error(error, batch, list(batch)) from error
            raise

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._column.call(super().validation_step, *args, **kwargs)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        assert self.lightning_module is not None
        if not self.lightning_module.automatic_optimization:
            self._manual_losses.append(closure_loss.detach().double().mean())
        return super().backward(scaled(self._weighted(closure_loss), self._group_factor), *args, **kwargs)

    def loss_of(self, outputs: Any) -> Any:
        """Return the loss of the step that gave ``outputs``, or None if it exposed none."""
        assert self.lightning_module is not None
        loss: Any = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if is_number(loss):
            # Lightning has divided it by the batches in an update.
            return loss * self.lightning_module.trainer.accumulate_grad_batches
        return sum(self._manual_losses) if self._manual_losses else None

    def _weighted(self, loss: Any) -> Any:
        return scaled(loss, self.row_factor) if isinstance(loss, torch.Tensor) else loss
