"""Collectives and gradient averaging on ``horovod.torch``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from horovod_spark_ext.collectives import choice
from horovod_spark_ext.collectives.base import Collectives, check_op
from horovod_spark_ext.collectives.gradients import GradientAverager
from horovod_spark_ext.collectives.horovod_base import HorovodBase
from horovod_spark_ext.collectives.horovod_session import horovod_session
from horovod_spark_ext.collectives.torch_distributed import TorchCollectives
from horovod_spark_ext.launch.worker_context import WorkerContext

T = TypeVar("T")

_REDUCIBLE = (torch.float16, torch.float32, torch.float64)


@contextmanager
def open_collectives(
    collective: str, context: WorkerContext, device: torch.device, verbose: int
) -> Iterator[Collectives]:
    """The chosen engine. torch's process group exists under either, since torchmetrics merges through it."""
    hvd = choice.on_worker(collective, "torch", context, verbose)
    with TorchCollectives(context, device) as native:
        if hvd is None:
            yield native
        else:
            with horovod_session(hvd, context), HorovodCollectives(hvd, context.timeout) as collectives:
                yield collectives


class HorovodCollectives(HorovodBase):
    """Operations are named, so they cannot pair with the user's own."""

    def allreduce(self, tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
        check_op(op)
        if self.size == 1:
            return tensor
        # Horovod writes from a thread of its own, which may not touch tensors made in inference mode.
        with self.time_limit(), torch.inference_mode(False):
            sent = (
                tensor.detach().float() if tensor.dtype in (torch.bfloat16, torch.bool) else tensor.detach()
            )
            sent = sent.clone() if sent.is_inference() else sent
            kind = getattr(self.hvd, op.capitalize())
            name = f"horovod_spark_ext.{op}.{sent.dtype}.{sent.numel()}"
            total: torch.Tensor = self.hvd.allreduce_(sent.contiguous().view(-1), name=name, op=kind)
        return total.view(tensor.shape).to(tensor.dtype)

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> torch.Tensor:
        if self.size == 1 or not tensor.numel():
            return tensor
        with self.time_limit(), torch.inference_mode(False):
            # As bytes, because Horovod knows few of torch's types.
            sent = tensor.detach().reshape(-1).clone().view(torch.uint8)
            self.hvd.broadcast_(sent, root, name=f"horovod_spark_ext.broadcast.{len(sent)}")
        return sent.view(tensor.dtype).view(tensor.shape)

    def allgather_object(self, obj: T) -> list[T]:
        with torch.inference_mode(False):
            return super().allgather_object(obj)

    def barrier(self) -> None:
        self.allreduce(torch.zeros(1, device="cpu"))


class OverlappingAverager(GradientAverager):
    """Horovod's ``DistributedOptimizer``, which sends each gradient while ``backward`` works on the next.

    Only its ``synchronize`` is used, so the user's optimizer keeps its class, state and hooks. It needs
    ``average`` after at most ``passes`` backward passes.
    """

    def __init__(
        self,
        collectives: HorovodCollectives,
        parameters: Sequence[torch.Tensor],
        passes: int,
        *,
        half: bool,
        sparse: Sequence[torch.Tensor],
    ) -> None:
        super().__init__(collectives, half=half, sparse=sparse)
        hvd = self._hvd = collectives.hvd
        # It would wait for ever for a sparse gradient that one rank lacks, so those go the plain way.
        sparse_ids = set(map(id, sparse))
        self._own = [each for each in parameters if id(each) not in sparse_ids and each.dtype in _REDUCIBLE]
        self._optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([{"params": self._own}], lr=0),
            named_parameters=[(f"gradient.{index}", each) for index, each in enumerate(self._own)],
            compression=hvd.Compression.fp16 if half else hvd.Compression.none,
            backward_passes_per_step=passes,
            gradient_predivide_factor=collectives.size if half else 1.0,
        )

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        marks = torch.tensor([*(each.grad is not None for each in self._own), flag], dtype=torch.int32)
        handle = self._hvd.allreduce_async_(marks, name="horovod_spark_ext.used", op=self._hvd.Sum)
        with self._collectives.time_limit():
            self._optimizer.synchronize()
            *used, flagged = self._hvd.synchronize(handle).tolist()
        for parameter, is_used in zip(self._own, used, strict=True):
            if not is_used:  # Horovod has given it zeros, on which weight decay would act.
                parameter.grad = None
        own = set(map(id, self._own))
        if others := [each for each in parameters if id(each) not in own]:
            super().average(others)
        return bool(flagged)
