"""Collectives on TensorFlow's own ops, which also work inside a ``tf.function``."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import socket
from types import TracebackType
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import psutil
import tensorflow as tf

from horovod_spark_ext.collectives.base import Collectives, check_op
from horovod_spark_ext.collectives.watchdog import Watchdog
from horovod_spark_ext.launch import listeners
from horovod_spark_ext.launch.placement import LOOPBACK, interface_of
from horovod_spark_ext.launch.worker_context import WorkerContext

T = TypeVar("T")

_OPS = {"sum": "Add", "min": "Min", "max": "Max"}
# Far from the group keys that tf.distribute counts up from 1.
_GROUP = 1 << 20
_UNANSWERED_INSTANCE = 1


class TensorFlowCollectives(Collectives):
    """Joins the workers in a TensorFlow cluster. Make it before TensorFlow has run any op.

    Every operation runs on the CPU. With one rank there is no cluster, and every call is the identity.
    """

    name = "TensorFlow collective ops"

    def __init__(self, context: WorkerContext) -> None:
        self.rank, self.size, self.local_rank = context.rank, context.size, context.local_rank
        self._context = context
        self._instances: dict[tuple[Any, ...], int] = {}
        # An op's own timeout_seconds parks two threads for that long at every call.
        self._watchdog = Watchdog(self.rank, context.timeout, self._abort)
        if self.size > 1:
            self._strategy = _start_cluster(context)
            self._device = f"/job:worker/replica:0/task:{self.rank}/device:CPU:0"
            with tf.device(self._device):
                # Ops that share a token run in program order, so ranks cannot pair them differently.
                self._token = tf.Variable(0.0, trainable=False)
            self._watchdog.start()

    def allreduce(self, tensor: Any, op: str = "sum") -> Any:
        check_op(op)
        if self.size == 1:
            return tensor
        return self._run(tf.raw_ops.CollectiveReduceV2, tensor, merge_op=_OPS[op], final_op="Id")

    def broadcast(self, tensor: Any, root: int = 0) -> Any:
        return self.allreduce(tensor if self.rank == root else tf.zeros_like(tensor))

    def allgather_object(self, obj: T) -> list[T]:
        if self.size == 1:
            return [obj]
        data = cloudpickle.dumps(obj)
        words = int(self.allreduce(np.array([len(data)], np.int64), "max")[0]) // 8 + 1
        own = np.frombuffer(data.ljust(words * 8, b"\0"), np.int64)[None]
        rows = self._run(tf.raw_ops.CollectiveGatherV2, own).numpy()
        return [pickle.loads(row.tobytes()) for row in rows]  # Pickle ignores the padding.

    def barrier(self) -> None:
        self.allreduce(np.zeros(1, np.float32))

    def time_limit(self) -> contextlib.AbstractContextManager[None]:
        return self._watchdog.limit()

    def close(self) -> None:
        # TensorFlow cannot leave a cluster. Its server ends with the process.
        self._watchdog.close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
        if error is None:
            # A rank fetches its result from its peers' servers, so none may leave before all have theirs.
            self._context.exchange("tensorflow.done", "")

    def _run(self, operation: Any, tensor: Any, **attributes: Any) -> Any:
        with self.time_limit(), tf.device(self._device):
            tensor = tf.convert_to_tensor(tensor)
            # TensorFlow keeps every instance for ever, and ties it to one shape, so each kind has one.
            kind = (operation.__name__, tensor.dtype.name, tuple(tensor.shape), *attributes.values())
            instance = self._instances.setdefault(kind, _UNANSWERED_INSTANCE + 1 + len(self._instances))
            return operation(
                input=tensor,
                group_size=self.size,
                group_key=_GROUP,
                instance_key=instance,
                ordering_token=[self._token.handle],
                **attributes,
            )

    def _abort(self) -> None:
        """One op that times out aborts all the others, and no rank ever answers this one."""
        with contextlib.suppress(tf.errors.OpError), tf.device(self._device):
            tf.raw_ops.CollectiveReduceV2(
                input=[0.0],
                group_size=self.size,
                group_key=_GROUP + 1 + self.rank,
                instance_key=_UNANSWERED_INSTANCE,
                ordering_token=[],
                merge_op="Add",
                final_op="Id",
                timeout_seconds=0.001,
            )


def _start_cluster(context: WorkerContext) -> Any:
    with listeners.listen(context.host) as reserved:
        address, port = reserved.getsockname()[:2]
        peers = [json.loads(each) for each in context.exchange("tensorflow", json.dumps([address, port]))]
    # gRPC would send the workers' traffic to an http_proxy.
    bypassed = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [bypassed, *(host for host, _ in peers)]))  # noqa: SIM112
    targets = [f"[{host}]:{number}" if ":" in host else f"{host}:{number}" for host, number in peers]
    cluster = tf.train.ClusterSpec({"worker": targets})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type="worker", task_id=context.rank, rpc_layer="grpc"
    )
    try:
        # Only its constructor is used: Keras 3 cannot train in the strategy's scope.
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except RuntimeError as error:
        if "program startup" not in str(error):
            raise
        raise RuntimeError(
            "TensorFlow had already run an op on this worker, and can no longer join a cluster. A "
            "transformation, loader or data module, or the module that defines it, makes a tensor or a "
            "model when it is loaded. Move that into a function."
        ) from error
    # Not otherwise: a host's routes may bring its peers in by another interface than its address's.
    if address == LOOPBACK or listeners.has_chosen_interface():
        _keep_to_interface(address, port)
    return strategy


def _keep_to_interface(address: str, port: int) -> None:
    """TensorFlow listens on every interface, with no option. Linux can narrow a socket afterwards."""
    interface = interface_of(address)
    if interface is None or not hasattr(socket, "SO_BINDTODEVICE"):
        return
    with contextlib.suppress(OSError, psutil.Error):
        for each in psutil.Process().net_connections("tcp"):
            if each.status == psutil.CONN_LISTEN and each.laddr.port == port:
                with socket.fromfd(each.fd, each.family, each.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
