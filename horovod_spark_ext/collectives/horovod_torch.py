"""Collectives and gradient averaging on ``horovod.torch``."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from horovod_spark_ext.collectives import choice
from horovod_spark_ext.collectives.base import Collectives, check_op
from horovod_spark_ext.collectives.gradients import GradientAverager
from horovod_spark_ext.collectives.horovod_base import HorovodBase, horovod_session
from horovod_spark_ext.collectives.torch_distributed import TorchCollectives
from horovod_spark_ext.runtime.worker_context import WorkerContext

T = TypeVar("T")

_REDUCIBLE = (torch.float16, torch.float32, torch.float64)


@contextmanager
def open_collectives(collective: str, context: WorkerContext, device: torch.device) -> Iterator[Collectives]:
    """The chosen engine. torch's process group exists under either, since torchmetrics merges through it."""
    hvd = choice.on_worker(collective, "torch", context)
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

    Only its ``synchronize`` is used, so the user's optimizer keeps its class, state and hooks. It fails on a
    gradient that is sparse, is not contiguous, or comes more than ``passes`` times an update. So the first
    update goes the plain way, and shows which parameters can be left to it.
    """

    _collectives: HorovodCollectives

    def __init__(
        self,
        collectives: HorovodCollectives,
        parameters: Sequence[torch.Tensor],
        passes: int,
        *,
        sparse: Sequence[torch.Tensor],
    ) -> None:
        super().__init__(collectives, sparse=sparse)
        self._passes = passes
        self._own: list[torch.Tensor] = []
        self._arrivals: Counter[int] = Counter()
        self._counting = [each.register_post_accumulate_grad_hook(self._count) for each in parameters]

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        own = set(map(id, self._own))
        if own:
            flag = self._synchronize(flag)
        elif self._counting:
            self._hand_over(parameters)
        others = [each for each in parameters if id(each) not in own]
        return super().average(others, flag) if others or not own else flag

    def _count(self, parameter: torch.Tensor) -> None:
        self._arrivals[id(parameter)] += 1

    def _is_suited(self, parameter: torch.Tensor) -> bool:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or self._arrivals[id(parameter)] > self._passes:
            return False
        return gradient.is_contiguous() and gradient.dtype in _REDUCIBLE

    def _hand_over(self, parameters: Sequence[torch.Tensor]) -> None:
        while self._counting:
            self._counting.pop().remove()
        hvd, votes = self._collectives.hvd, [self._is_suited(each) for each in parameters]
        by_parameter = zip(parameters, *self._collectives.allgather_object(votes), strict=True)
        self._own = [parameter for parameter, *suited in by_parameter if all(suited)]
        self._optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([{"params": self._own}], lr=0),
            named_parameters=[(f"gradient.{index}", each) for index, each in enumerate(self._own)],
            backward_passes_per_step=self._passes,
        )

    def _synchronize(self, flag: bool) -> bool:
        hvd = self._collectives.hvd
        marks = torch.tensor([*(each.grad is not None for each in self._own), flag], dtype=torch.int32)
        handle = hvd.allreduce_async_(marks, name="horovod_spark_ext.used", op=hvd.Sum)
        with self._collectives.time_limit():
            self._optimizer.synchronize()
            *used, flagged = hvd.synchronize(handle).tolist()
        for parameter, is_used in zip(self._own, used, strict=True):
            if not is_used:  # Horovod has given it zeros, on which weight decay would act.
                parameter.grad = None
        return bool(flagged)
