"""Averages dense gradients with ``DistributedDataParallel`` (DDP), which sends buckets during ``backward``.

DDP normally wraps a module, and expects one ``backward`` for each call of its ``forward``. Here it wraps only
a list of parameters, and is armed when the loss is known. So the user's module is never wrapped, and may be
called in any way, any number of times.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import backward as plain_backward
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from horovod_spark_ext.collectives import Collectives, Compression
from horovod_spark_ext.collectives.gradients import GradientAverager, to_half
from horovod_spark_ext.collectives.torch_engines import (
    HorovodCollectives,
    OverlappingAverager,
    TorchCollectives,
)
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.optimizers import trained_by
from horovod_spark_ext.torch.parallel.one_bucket import OneBucket, fit_one_bucket
from horovod_spark_ext.training.torch_worker import Worker

# Buckets outlive this many passes that train other parameters, since a GAN freezes its networks in turn.
_KEPT_PASSES = 16
_CAN_SKIP_BROADCAST = "init_sync" in inspect.signature(DistributedDataParallel).parameters


@dataclass(frozen=True)
class Graph:
    """What a backward pass will reach.

    Attributes:
        leaves: The tensors that it gives a gradient, by their ``id``.
        has_nested_passes: Whether it has a reentrant checkpoint, which hides the parameters inside it, and
            may give one of them several gradients.
    """

    leaves: dict[int, torch.Tensor]
    has_nested_passes: bool

    @classmethod
    def of(cls, losses: Iterable[Any]) -> Graph:
        """Search the graph of ``losses``, which are tensors or ``GradientEdge`` objects."""
        edges = (each for each in losses if getattr(each, "requires_grad", True))
        pending = [(get_gradient_edge(each) if torch.is_tensor(each) else each).node for each in edges]
        seen: set[Any] = {None, *pending}
        leaves, has_nested_passes = {}, False
        while pending:
            node = pending.pop()
            if not (following := node.next_functions) and hasattr(node, "variable"):
                leaves[id(node.variable)] = node.variable
            has_nested_passes |= "Checkpoint" in type(node).__name__
            for each, _ in following:
                if each not in seen:
                    seen.add(each)
                    pending.append(each)
        return cls(leaves, has_nested_passes)


def averager_for(worker: Worker, regular: Sequence[Optimizer] = ()) -> GradientAverager:
    """Choose how the worker's engine averages gradients. Every rank must call it.

    Args:
        worker: This rank.
        regular: The optimizers of a loop that is known to run one backward pass a batch.
    """
    collectives, half = worker.collectives, worker.job.compression is Compression.fp16
    if isinstance(collectives, TorchCollectives) and collectives.size > 1:
        return DdpAverager(collectives, worker.context.timeout, half=half)
    # Horovod fuses gradients in order of arrival, and a process's first update is never overlapped.
    # A CPU fit must resume bit for bit, and only a mean of two floats is the same in any order.
    may_overlap = collectives.size > 1 if worker.device.type == "cuda" else collectives.size == 2
    # Horovod's own compression does not scale, and so overflows.
    if isinstance(collectives, HorovodCollectives) and regular and may_overlap and not half:
        return OverlappingAverager(collectives, trained_by(regular), worker.job.backward_passes_per_step)
    return GradientAverager(collectives, half=half)


class DdpAverager(GradientAverager):
    """Leaves the dense gradients to DDP, unless they are so few that they fit in one bucket.

    ``average`` alone sends all the buckets. After a pass that ran under ``overlapping``, it sends the last
    and waits. The messages and the bits are the same either way, so each rank decides by itself.

    Args:
        timeout: The seconds that a rank waits for the others.
        half: Send 16-bit floats.
    """

    def __init__(self, collectives: Collectives, timeout: float, *, half: bool = False) -> None:
        super().__init__(collectives, half=half)
        # Ranks send a bucket at different points of their passes. On the default group it could be paired
        # with another message of the pass, such as a synchronised BatchNorm's.
        self._group = dist.new_group(timeout=timedelta(seconds=timeout))
        self._buckets: dict[tuple[object, ...], _Buckets | OneBucket] = {}
        self._expected: _Buckets | OneBucket | None = None  # Those of the pass that has just run.
        self._passes, self._is_half_sent = 0, False

    @contextmanager
    def overlapping(self, parameters: Sequence[torch.Tensor], graph: Graph) -> Iterator[None]:
        """Send buckets during the block's one backward pass. ``average(parameters)`` must follow it.

        DDP fails on a gradient that is sparse, that comes twice, or that the graph does not show. So a pass
        that reaches a parameter for the first time is only watched for those.
        """
        self._check_whole()
        dense = self._dense_groups(parameters)[0]
        buckets = self._expected = self._buckets_of(dense)
        if isinstance(buckets, OneBucket) or graph.has_nested_passes or not buckets.may_overlap:
            yield
            return
        reached = {id(each) for each in dense} & graph.leaves.keys()
        if reached and reached <= buckets.proven and buckets.is_free:
            buckets.start([each for each in dense if id(each) not in reached])
            self._is_half_sent = True
            yield
            self._is_half_sent = False
        else:
            arrivals: Counter[int] = Counter()
            with ExitStack() as hooks:
                for each in dense:
                    hook = each.register_post_accumulate_grad_hook(lambda leaf: arrivals.update([id(leaf)]))
                    hooks.enter_context(hook)
                yield
            buckets.may_overlap = all(count == 1 and key in reached for key, count in arrivals.items())
            buckets.proven |= reached - {id(each) for each in dense if _has_sparse_gradient(each)}

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        self._check_whole()
        # Building buckets takes messages, which must come in the same order as on a rank that overlaps.
        self._expected = self._expected or self._buckets_of(self._dense_groups(parameters)[0])
        return super().average(parameters, flag)

    def close(self) -> None:
        self._buckets, self._expected = {}, None

    def _average_dense(self, parameters: list[torch.Tensor], flag: bool) -> bool:
        buckets, self._expected = self._expected, None
        if buckets is None or list(map(id, buckets.parameters)) != list(map(id, parameters)):
            buckets = self._buckets_of(parameters)
        self._passes = buckets.last_pass = self._passes + 1
        self._buckets = {
            key: each for key, each in self._buckets.items() if self._passes - each.last_pass <= _KEPT_PASSES
        }
        return buckets.finish(flag)

    def _buckets_of(self, parameters: list[torch.Tensor]) -> _Buckets | OneBucket:
        key: tuple[object, ...]
        if is_small := not self._half and fit_one_bucket(parameters):
            key = (parameters[0].device, *[(id(each), each.shape) for each in parameters])
        else:
            # DDP hooks the node that accumulates a gradient, and a change of type or device replaces it.
            with torch.enable_grad():
                key = tuple(get_gradient_edge(each).node for each in parameters)
        if key not in self._buckets:
            self._check_alike(parameters)
            self._buckets[key] = (
                OneBucket(parameters, self._group)
                if is_small
                else _Buckets(parameters, self._group, self._half)
            )
            self._buckets[key].last_pass = self._passes
        return self._buckets[key]

    def _check_whole(self) -> None:
        if self._is_half_sent:
            raise RuntimeError(
                "An earlier backward() failed while its gradients were being sent to the other ranks, so "
                "training cannot go on. Let that error end the fit, and resume it from its checkpoint."
            )


def _has_sparse_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and parameter.grad.is_sparse


class _Buckets:
    """One DDP over a fixed list of parameters. Every rank must build it at the same point.

    One more tensor travels as the last gradient. It marks the parameters that this rank has used, and holds
    the caller's flag. DDP's ``find_unused_parameters`` would take a message of its own for the marks, and
    fails if a gradient that was accumulated is then cleared.
    """

    def __init__(self, parameters: list[torch.Tensor], group: Any, half: bool) -> None:
        self.parameters, self._is_started = parameters, False
        self.last_pass, self.may_overlap = 0, True
        self.proven: set[int] = set()  # The parameters that have got one dense gradient in a pass.
        device = parameters[0].device if parameters else "cpu"
        self._marks = torch.zeros(len(parameters) + 1, dtype=torch.float32, device=device, requires_grad=True)
        tensors = [self._marks, *parameters]
        options: dict[str, Any] = {"init_sync": False} if _CAN_SKIP_BROADCAST else {}
        self._memory = _SharedMemory(parameters)
        with _without_gradients(tensors), torch.enable_grad():
            self._ddp = DistributedDataParallel(
                _Holder(tensors),
                process_group=group,
                gradient_as_bucket_view=internals.HAS_USE_COUNT,
                **options,
            )
            # DDP divides a gradient that lies in its bucket already, and multiplies any other by the inverse.
            # Those round alike only for a power of two.
            if half or group.size().bit_count() > 1 or any(each.element_size() < 4 for each in parameters):
                # DDP compares a hook's annotations with its classes, and this file's are strings.
                self._ddp.register_comm_hook(group, lambda group, bucket: _send(bucket, group, half))
            # DDP lays its buckets out anew in the order in which its first pass's gradients arrived, and the
            # rounding of a sum over three ranks depends on the layout. So that a resumed fit repeats the bits
            # of an undisturbed one, that pass is an empty one, in a fixed order.
            self._ddp()
            for each in reversed(tensors):
                _mark_ready([each])

    @property
    def is_free(self) -> bool:
        """Whether a pass may write to the buckets while it runs."""
        return not self._memory.is_held() and not any(map(_has_sparse_gradient, self.parameters))

    def start(self, unused: list[torch.Tensor]) -> None:
        """Expect a gradient for all but the ``unused`` parameters, which would hold up their buckets."""
        with torch.enable_grad():
            self._ddp()
        self._is_started = True
        _mark_ready(unused)

    def finish(self, flag: bool) -> bool:
        """Send what is left, and wait for the means. Returns whether any rank set ``flag``."""
        for each in () if self._is_started else filter(_has_sparse_gradient, self.parameters):
            assert each.grad is not None
            each.grad = each.grad.to_dense()
        used = [each.grad is not None for each in self.parameters]
        marks = torch.tensor([*used, flag], dtype=torch.float32, device="cpu")
        with nullcontext() if self._is_started else self._memory.sparing():
            if not self._is_started:
                self.start(self.parameters)
            self._marks.grad = marks.to(self._marks.device, non_blocking=True)
            _mark_ready([self._marks])
            self._memory.hand_out()
        self._is_started = False
        if flag and all(used):  # The answer is known, and reading it would wait for a GPU.
            return True
        *used_anywhere, flagged = self._marks.grad.tolist()
        for parameter, is_used in zip(self.parameters, used_anywhere, strict=True):
            if not is_used:  # DDP has given it zeros, on which weight decay would act.
                parameter.grad = None
        return bool(flagged)


class _SharedMemory:
    """Lets gradients live in DDP's buckets, which saves a copy of them all, without a loop noticing.

    A loop or an optimizer may keep a gradient past ``zero_grad``, and the next pass would overwrite it. That
    shows in the number of tensors that use a bucket's memory. Where torch cannot count those, DDP copies.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self._views: list[Any] = []  # DDP's own tensor for each gradient, from the first pass on.
        self._storages: list[torch.UntypedStorage] = []
        self._own_uses = 0

    def hand_out(self) -> None:
        """Replace DDP's own tensors in ``.grad`` by new ones on the same memory, which can be counted."""
        if not internals.HAS_USE_COUNT:
            return
        if not self._views:
            self._views = [each.grad for each in self._parameters]
            storages = (each.untyped_storage() for each in self._views if each.numel())
            self._storages = list({each.data_ptr(): each for each in storages}.values())
            self._own_uses = sum(map(internals.use_count, self._storages))
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if id(parameter.grad) == id(view):
                parameter.grad = view.data if view.numel() else view.clone()

    def is_held(self) -> bool:
        """Tell whether any tensor other than a ``.grad`` uses the buckets."""
        in_place = sum(map(_is_in, self._parameters, self._views))
        return sum(map(internals.use_count, self._storages)) > self._own_uses + in_place

    @contextmanager
    def sparing(self) -> Iterator[None]:
        """Average in the block, but spare the values of held gradients, and any gradient's own graph."""
        pairs = zip(self._parameters, self._views, strict=True) if self.is_held() else ()
        held = [(each, view, view.clone()) for each, view in pairs if not _is_in(each, view)]
        with_graph = [(each, each.grad) for each in self._parameters if each.grad is not None]
        with_graph = [(each, gradient) for each, gradient in with_graph if gradient.requires_grad]
        for parameter, _, _ in held:
            if parameter.grad is not None:  # It may lie in another gradient's place.
                parameter.grad = parameter.grad.clone()
        yield
        for parameter, view, values in held:
            parameter.grad = view.clone()
            view.copy_(values)
        for parameter, gradient in with_graph:
            gradient.data.copy_(parameter.grad)  # type: ignore[arg-type]
            parameter.grad = gradient


def _is_in(parameter: torch.Tensor, view: torch.Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse or not view.numel():
        return False
    return gradient.data_ptr() == view.data_ptr() and gradient.stride() == view.stride()


class _Holder(nn.Module):
    """Shows DDP a list of tensors. Those of TorchScript and of an optimizer need not be ``nn.Parameter``."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def named_parameters(self, prefix: str = "", recurse: bool = True, *_: Any, **__: Any) -> Iterator[Any]:
        # A DDP without init_sync overwrites the tensors of the recursive list with rank 0's, which would
        # invalidate a graph that waits for its backward pass. It takes the ones to average from the other.
        shown = self._tensors[:1] if recurse and not _CAN_SKIP_BROADCAST else self._tensors
        return ((str(index), each) for index, each in enumerate(shown))

    def forward(self) -> None:
        """Do nothing. Calling DDP is what makes it expect gradients."""


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *tensors: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), device="cpu")

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


def _mark_ready(tensors: list[torch.Tensor]) -> None:
    """Tell DDP to take the tensors' gradients as they are, by a backward pass that adds nothing to them."""
    if tensors:
        # A user's hook would be called with None for a gradient.
        with torch.enable_grad(), internals.without_hooks(tensors):
            plain_backward(_NoGradient.apply(*tensors))  # type: ignore[no-untyped-call]


@contextmanager
def _without_gradients(tensors: list[torch.Tensor]) -> Iterator[None]:
    gradients = [each.grad for each in tensors]
    for each in tensors:
        each.grad = None
    yield
    for each, gradient in zip(tensors, gradients, strict=True):
        each.grad = gradient


def _real(buffer: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(buffer).view(-1) if buffer.is_complex() else buffer


def _send(bucket: Any, group: Any, half: bool) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket as scaled 16-bit floats if ``half``, and otherwise with at least 32 bits.

    torch's own compression hook does not scale, and so overflows. A plain sum of 16-bit gradients would be
    rounded once for each rank.
    """
    buffer = bucket.buffer()
    real = _real(buffer)
    # No view of the bucket may outlive the message, since it would count as a gradient that is held.
    sent = real.to(torch.promote_types(real.dtype, torch.float32), copy=half or real is not buffer)
    sent.div_(group.size())

    def add_up(bounds: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(bounds, group=group)
        return bounds

    if half:
        lengths = [each.numel() * (1 + each.is_complex()) for each in bucket.parameters()]
        sent, restore = to_half(sent, lengths, add_up)

    def receive(future: Any) -> Any:
        [total] = future.value()
        _real(buffer).copy_(restore(total) if half else total)
        return buffer

    received: torch.futures.Future[torch.Tensor]
    received = dist.all_reduce(sent, group=group, async_op=True).get_future().then(receive)
    return received
