"""A Lightning 2 strategy on Horovod, for a Trainer of your own."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from data_loaders.stored_paths import public
from horovod_spark_ext.collectives import Compression, as_compression, horovod_engine
from horovod_spark_ext.collectives.gradients import GradientAverager, sparse_parameters
from horovod_spark_ext.collectives.torch_engines import HorovodCollectives, TorchCollectives
from horovod_spark_ext.lightning import internals, rates
from horovod_spark_ext.lightning.packages import PACKAGES, default_package, derived, package_of
from horovod_spark_ext.lightning.strategy import CollectiveStrategy
from horovod_spark_ext.runtime.placement import Placement
from horovod_spark_ext.runtime.worker_context import DEFAULT_TIMEOUT, WorkerContext
from horovod_spark_ext.torch.optimizers import scale_learning_rates, trained_by
from horovod_spark_ext.training.torch_worker import broadcast_tensors, device_of

__all__ = ["HorovodStrategy"]


@public("horovod_spark_ext.lightning")
class HorovodStrategy(CollectiveStrategy):
    """``Trainer(strategy=HorovodStrategy())`` in each process of ``horovodrun`` or ``horovod_spark_ext.run``.

    Gradients are averaged after each ``backward`` that is not accumulated, so before clipping. Schedulers,
    accumulation and several optimizers work. As with DDP, every rank needs as many batches.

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
        if package not in (None, *PACKAGES):
            raise ValueError(f"package must be one of {list(PACKAGES)}, but got {package!r}.")
        is_derived = package_of(object.__new__(cls)) is not None
        own = cls if is_derived else derived(cls, package or default_package(), "strategies.ParallelStrategy")
        return object.__new__(own)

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
        super().__init__(collectives, device, package_of(self) or default_package())
        self._is_averaged = False
        self._during_fit = ExitStack()

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        assert self.model is not None
        self._averager = GradientAverager(
            self.collectives, half=self._half, sparse=sparse_parameters(self.model)
        )
        # A checkpoint is restored after this, and has its rates scaled already.
        if self._scale_lr and trainer.state.fn == "fit":
            schedulers = rates.all_schedulers(trainer)
            scale_learning_rates(self.world_size, self.optimizers, schedulers)
            self._during_fit.enter_context(rates.stepping_unscaled(self.world_size, schedulers))
            internals.scale_weight_averaging(self.world_size, trainer.callbacks)
            self._during_fit.callback(
                internals.scale_weight_averaging, 1 / self.world_size, trainer.callbacks
            )

    def teardown(self) -> None:
        self._during_fit.close()
        super().teardown()

    def post_backward(self, closure_loss: torch.Tensor) -> None:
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
        assert self.model is not None
        broadcast_tensors(self.collectives, self.model.buffers())

    def on_train_end(self) -> None:
        self.on_validation_start()

    def _average(self) -> None:
        self._averager.average(trained_by(self.optimizers))
        self._is_averaged = True


@dataclass(frozen=True)
class _HorovodContext(WorkerContext):
    """The context of a process that Horovod launched, which has no store to exchange values through."""

    collectives: HorovodCollectives | None = None

    def exchange(self, key: str, value: str) -> list[str]:
        assert self.collectives is not None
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
