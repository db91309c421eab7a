"""The two engines for torch's tensors: ``torch.distributed`` and ``horovod.torch``."""

from __future__ import annotations

import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed import HashStore, Store, TCPStore  # type: ignore[attr-defined]

from horovod_spark_ext.collectives import LENGTH_BYTES, Collectives, horovod_engine, length_of, with_length
from horovod_spark_ext.collectives.gradients import GradientAverager
from horovod_spark_ext.collectives.horovod_engine import HorovodBase
from horovod_spark_ext.runtime import placement
from horovod_spark_ext.runtime.placement import LOOPBACK
from horovod_spark_ext.runtime.worker_context import WorkerContext

_OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}

# A message travels with its length in a slot of this size, so a small one needs one round and not two.
_SLOT_BYTES = 2048
_REDUCIBLE = (torch.float16, torch.float32, torch.float64)
_WIDER = {torch.bfloat16: torch.float32, torch.bool: torch.float32}  # Horovod cannot add these types.


@contextmanager
def open_collectives(collective: str, context: WorkerContext, device: torch.device) -> Iterator[Collectives]:
    """Open the engine that ``collective`` chooses. torchmetrics needs torch's group under either one."""
    hvd = horovod_engine.on_worker(collective, "torch", context)
    with TorchCollectives(context, device) as native:
        if hvd is None:
            yield native
        else:
            with HorovodCollectives.session(hvd, context) as collectives:
                yield collectives


class TorchCollectives(Collectives):
    """Sets up torch's default process group, so the user's own ``torch.distributed`` calls work too.

    It uses Gloo, and NCCL for CUDA tensors where each rank has its own GPU. A lone worker in the driver
    makes no group and changes nothing. With one rank, every call is the identity.
    """

    name = "torch.distributed"
    store: ClassVar[Store | None] = None  # That of the default group, of which a process has one.

    def __init__(self, context: WorkerContext, device: torch.device) -> None:
        self.rank, self.size, self.local_rank = context.rank, context.size, context.local_rank
        self._has_group = False
        if context.in_driver and context.size == 1:
            return
        address = placement.resolve(context.host)
        _choose_interface(address)
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        timeout = timedelta(seconds=context.timeout)
        store, gpus = _connect_store(context, address, timeout, _gpu_for_nccl(device))
        # NCCL needs every rank, and refuses two on one GPU. Gloo takes CUDA tensors through the host.
        backend = "cpu:gloo,cuda:nccl" if all(gpus) and len(set(gpus)) == self.size else "gloo"
        dist.init_process_group(backend, store=store, rank=self.rank, world_size=self.size, timeout=timeout)
        self._has_group, TorchCollectives.store = True, store
        # Rank 0 hosts the store, and must not leave while others still connect through it.
        self.barrier()

    def _allreduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        return _in_place(tensor, lambda dense: dist.all_reduce(dense, _OPS[op]))

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> torch.Tensor:
        def send(dense: torch.Tensor) -> None:
            # As bytes, because Gloo and NCCL lack some of torch's types.
            dist.broadcast(dense.view(-1).view(torch.uint8), root)

        return tensor if self.size == 1 or not tensor.numel() else _in_place(tensor, send)

    def _allgather_bytes(self, data: bytes) -> list[memoryview]:
        message = with_length(data)
        slots = self._allgather_slots(message[:_SLOT_BYTES], _SLOT_BYTES)
        if (longest := max(map(length_of, slots))) > _SLOT_BYTES:
            slots = self._allgather_slots(message, longest)
        return [slot[LENGTH_BYTES : length_of(slot)] for slot in slots]

    def _broadcast_bytes(self, data: bytes, root: int) -> memoryview:
        length = int(self.broadcast(torch.tensor([len(data)], device="cpu"), root))
        buffer = bytearray(data if self.rank == root else length)
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), root)
        return memoryview(buffer)

    def close(self) -> None:
        if self._has_group and dist.is_initialized():
            dist.destroy_process_group()
            TorchCollectives.store = None
        self._has_group = False

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        # Closing waits for operations in flight, which a failing rank's peers may never join. Its process
        # is about to end anyway.
        if kind is None:
            self.close()

    def _allgather_slots(self, data: bytes, width: int) -> list[memoryview]:
        received = bytearray(width * self.size)
        # Gloo writes from a thread of its own, which may not touch tensors made in inference mode.
        with torch.inference_mode(False):
            rows = torch.frombuffer(received, dtype=torch.uint8).view(self.size, width)
            own = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8)
            dist.all_gather(list(rows), own)
        return [memoryview(received)[start : start + width] for start in range(0, len(received), width)]


def _in_place(tensor: torch.Tensor, operation: Callable[[torch.Tensor], object]) -> torch.Tensor:
    # Gloo reads a tensor's memory as one block, whatever its strides.
    dense = tensor.detach() if tensor.is_sparse else tensor.detach().contiguous()
    operation(dense)
    return tensor if not tensor.is_sparse and tensor.is_contiguous() else dense


def _choose_interface(address: str) -> None:
    """Left alone, Gloo listens on whatever the host's name resolves to."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    os.environ.update(placement.interface_variables(address, names, overrules=address == LOOPBACK))


def _gpu_for_nccl(device: torch.device) -> str:
    """The GPU's name in the whole cluster, or "" if this rank cannot use NCCL."""
    if device.type != "cuda" or not dist.is_nccl_available():
        return ""
    if (uuid := getattr(torch.cuda.get_device_properties(device), "uuid", None)) is not None:
        return str(uuid)
    # Before torch 2.5 there is no UUID. Executors of one host may each see another GPU as their first.
    index = torch.cuda.current_device()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"{socket.gethostname()}/{visible.split(',')[index].strip() if visible else index}"


def _connect_store(
    context: WorkerContext, address: str, timeout: timedelta, gpu: str
) -> tuple[Store, Sequence[str]]:
    """Connect to the key-value store that rank 0 serves. Returns it, and every rank's ``gpu``."""
    if context.size == 1:
        return HashStore(), [gpu]
    # A TCPStore that opens its own socket listens on every interface.
    listener = placement.listen(address) if context.rank == 0 else None
    own = json.dumps([gpu, address, listener and listener.getsockname()[1]])
    gpus, hosts, ports = zip(*map(json.loads, context.exchange("torch.distributed", own)), strict=True)
    if listener is None:
        return TCPStore(hosts[0], ports[0], context.size, is_master=False, timeout=timeout), gpus
    # Before torch 2.8, the libuv server takes no socket of ours.
    serving: dict[str, Any] = {"master_listen_fd": listener.detach(), "use_libuv": False, "timeout": timeout}
    return TCPStore(address, ports[0], context.size, is_master=True, wait_for_workers=False, **serving), gpus


class HorovodCollectives(HorovodBase):
    """Collectives on ``horovod.torch``. Operations are named, so they cannot pair with the user's own."""

    def _allreduce(self, tensor: torch.Tensor, op: str) -> torch.Tensor:
        # Horovod writes from a thread of its own, which may not touch tensors made in inference mode.
        with self.time_limit(), torch.inference_mode(False):
            sent = tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype))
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

    def _concatenate(self, data: bytes) -> memoryview:
        with torch.inference_mode(False):
            own = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            return memoryview(self.hvd.allgather(own, name="horovod_spark_ext_object").numpy())


class OverlappingAverager(GradientAverager):
    """Horovod's ``DistributedOptimizer``, which sends each gradient while ``backward`` works on the next.

    Only its ``synchronize`` is used, so the user's optimizer keeps its class, state and hooks. It fails on a
    gradient that is sparse, is not contiguous, or comes more than ``passes`` times an update. So the base
    class averages the first update, which shows the parameters that can be left to Horovod.
    """

    _collectives: HorovodCollectives

    def __init__(
        self, collectives: HorovodCollectives, parameters: Sequence[torch.Tensor], passes: int
    ) -> None:
        super().__init__(collectives)
        self._passes = passes
        self._overlapped: list[torch.Tensor] = []
        self._arrivals: Counter[int] = Counter()
        self._counting_hooks = [each.register_post_accumulate_grad_hook(self._count) for each in parameters]

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        overlapped = set(map(id, self._overlapped))
        if overlapped:
            flag = self._synchronize(flag)
        elif self._counting_hooks:
            self._start_overlapping(parameters)
        others = [each for each in parameters if id(each) not in overlapped]
        return super().average(others, flag) if others or not overlapped else flag

    def _count(self, parameter: torch.Tensor) -> None:
        self._arrivals[id(parameter)] += 1

    def _is_suited(self, parameter: torch.Tensor) -> bool:
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse or self._arrivals[id(parameter)] > self._passes:
            return False
        return gradient.is_contiguous() and gradient.dtype in _REDUCIBLE

    def _start_overlapping(self, parameters: Sequence[torch.Tensor]) -> None:
        while self._counting_hooks:
            self._counting_hooks.pop().remove()
        hvd, votes = self._collectives.hvd, [self._is_suited(each) for each in parameters]
        by_parameter = zip(parameters, *self._collectives.allgather_object(votes), strict=True)
        self._overlapped = [parameter for parameter, *suited in by_parameter if all(suited)]
        self._optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD([{"params": self._overlapped}], lr=0),
            named_parameters=[(f"gradient.{index}", each) for index, each in enumerate(self._overlapped)],
            backward_passes_per_step=self._passes,
        )

    def _synchronize(self, flag: bool) -> bool:
        hvd = self._collectives.hvd
        marks = torch.tensor([*(each.grad is not None for each in self._overlapped), flag], dtype=torch.int32)
        handle = hvd.allreduce_async_(marks, name="horovod_spark_ext.used", op=hvd.Sum)
        with self._collectives.time_limit():
            self._optimizer.synchronize()
            *used, flagged = hvd.synchronize(handle).tolist()
        for parameter, is_used in zip(self._overlapped, used, strict=True):
            if not is_used:  # Horovod has given it zeros, on which weight decay would act.
                parameter.grad = None
        return bool(flagged)
