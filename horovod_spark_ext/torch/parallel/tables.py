"""Shards the tables of a fit's networks, and serves their lookups and updates while the fit lasts."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from horovod_spark_ext.torch import sharding
from horovod_spark_ext.torch.embeddings import exchange, first_values, updates
from horovod_spark_ext.torch.embeddings.first_values import PartialTable
from horovod_spark_ext.torch.embeddings.layers import Table, held_by, rows_in, tables_in
from horovod_spark_ext.torch.saving.table_files import stored_rows
from horovod_spark_ext.training.torch_worker import Worker

_MIXED = "mixed torch.Tensor and DTensor"
# The name tells our mesh from FSDP's, which torch would otherwise take for the same.
_AXES = ("table_rows",)
# A DTensor would gather the table for the first two and lose the write, and give all shards the same draws.
_BY_WHOLE_ROWS = ("__getitem__", "__setitem__", "normal_", "uniform_")


class Tables:
    """One rank's part of all the tables of a fit. It does nothing until a network has one.

    Tables that this thread builds from now until ``end_building`` hold only this rank's rows.

    Args:
        worker: This rank.
        undo: Closing it takes our hooks off. The weights stay sharded.

    Attributes:
        on_call: Runs before this rank waits for the others in a call of a network, or of a table alone.
        row_factor: Gives the weight of this rank's rows during a backward pass, if nothing else applies it.
    """

    def __init__(self, worker: Worker, undo: ExitStack) -> None:
        self._worker, self._undo, self._thread = worker, undo, threading.get_ident()
        self._building = undo.enter_context(ExitStack())
        self._building.enter_context(first_values.building(worker.context.rank, worker.context.size))
        self.on_call: Callable[[], None] = lambda: None
        self.row_factor: Callable[[], Any] = lambda: 1
        self._has_fsdp, self._is_probing = sharding.is_sharded(worker), False
        self._networks: set[nn.Module] = set()
        self._names: dict[torch.Tensor, str] = {}
        self._replaced: dict[torch.Tensor, nn.Parameter] = {}
        self._mesh: Any = None
        self._lookups: exchange.Lookups | None = None
        self._depth = 0
        self._hooked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hidden: dict[torch.Tensor, torch.Tensor] = {}  # The gradients, while an optimizer steps.

    @property
    def are_split(self) -> bool:
        """Whether calling a network needs every rank."""
        return self._lookups is not None

    @property
    def weights(self) -> list[torch.Tensor]:
        return list(self._names)

    def end_building(self) -> None:
        self._building.close()

    def add(self, network: nn.Module) -> None:
        """Put this rank's rows of the network's tables on its device. Every rank must call it.

        Raises:
            ValueError: If another kind of layer shares a table's weight, or the ranks' tables differ.
        """
        if network in self._networks or not (tables := tables_in(network)):
            return
        self._networks.add(network)
        self._check(network, tables)
        if not self._names:
            self._start()
        for name, table in tables.items():
            table.table_name = table.table_name or name
            if table.weight not in self._names:
                table.weight = self._shard(table)
                self._names.setdefault(table.weight, name)
            table.fetch = torch.compiler.disable(self._fetch)
            self._undo.callback(vars(table).pop, "fetch", None)
        if self._lookups is not None:
            self._lookups.weights = list(self._names)
            for hook in (
                network.register_forward_pre_hook(torch.compiler.disable(self._enter), prepend=True),
                network.register_forward_hook(torch.compiler.disable(self._leave), always_call=True),
            ):
                self._undo.enter_context(hook)

    def follow(self, optimizers: Iterable[Optimizer]) -> None:
        """Give the shards to optimizers that were made before them, and cut their state to match."""
        for optimizer in optimizers if self._names else ():
            for group in getattr(optimizer, "param_groups", ()):
                for index, old in enumerate(group["params"]):
                    if old in self._replaced:
                        new = group["params"][index] = self._replaced[old]
                        for key, each in optimizer.state.pop(old, {}).items():
                            if not getattr(each, "ndim", 0):
                                optimizer.state[new][key] = each
                            # State that was made from the emptied weight is made again by the first update.
                            elif len(each) and len(rows_in(each)) == len(held_by(each)):
                                optimizer.state[new][key] = self._cut(each)
            self._trained_by(optimizer)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Cover code that all ranks run, and in which each may call the tables as it likes."""
        self._depth += 1
        try:
            yield
            self.serve()
        finally:
            self._depth -= 1

    def serve(self) -> None:
        """Inside a call, answer the other ranks' lookups until all are here. They may then wait elsewhere."""
        if self._lookups is not None and self._depth and not (self._has_fsdp or self._is_probing):
            self._lookups.serve()

    def agree(self, action: str = "calls a sharded table") -> None:
        """Raise unless all ranks are about to do the same."""
        collectives = self._worker.collectives
        for rank, other in enumerate(collectives.allgather_object(action)):
            if not isinstance(other, str) or other != action:
                raise RuntimeError(
                    f"Rank {collectives.rank} {action} while rank {rank} does not. Every rank must make this "
                    "call, if only with no ids."
                )

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Cover calls that only try inputs. They get rows of ones, and send nothing."""
        self._is_probing = True
        try:
            yield
        finally:
            self._is_probing = False

    def _check(self, network: nn.Module, tables: dict[str, Table]) -> None:
        names = {table.weight: name for name, table in tables.items()}
        for owner, layer in network.named_modules():
            for weight in () if isinstance(layer, Table) else layer.parameters(recurse=False):
                if weight in names:
                    raise ValueError(
                        f"{owner or 'The network'!r} shares the weight of the table {names[weight]!r}. "
                        f"{exchange.READ_DIRECTLY}"
                    )
        own = [
            (name, each.num_embeddings, each.embedding_dim, each.weight.dtype)
            for name, each in tables.items()
        ]
        for rank, other in enumerate(self._worker.collectives.allgather_object(own)):
            if other != own:
                raise ValueError(f"Rank {rank} built the tables {other}, and this one {own}. Build the same.")
        if self._has_fsdp and self._worker.job.mixed_precision == "float16":
            raise ValueError(
                'The loss scaling of float16 cannot check gradients of both sharding="full" and a sharded '
                "table. Pass mixed_precision='bfloat16'."
            )

    def _start(self) -> None:
        self._undo.enter_context(register_optimizer_step_pre_hook(torch.compiler.disable(self._on_any_step)))
        if self._worker.context.size == 1 and not self._has_fsdp:
            return
        if torch.__version__ < "2.5":
            raise ValueError(f"Tables are sharded from torch 2.5 on, but this is {torch.__version__}.")
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor

        # On the default group, a lookup could be paired with another message of a rank that has skipped it.
        group = dist.new_group(timeout=timedelta(seconds=self._worker.context.timeout))
        self._mesh = DeviceMesh.from_group(group, self._worker.device.type, mesh_dim_names=_AXES)
        self._lookups = exchange.Lookups(group)
        refusals: dict[str, Any] = {name: _refusing(name, getattr(DTensor, name)) for name in _BY_WHOLE_ROWS}
        data: Any = DTensor.data  # What is assigned to it never reaches the shard.
        refusals["data"] = property(data.__get__, _refusing("An assignment to data", data.__set__))
        self._undo.enter_context(mock.patch.multiple(DTensor, **refusals))

    def _shard(self, table: Table) -> Any:
        if (old := table.weight) in self._replaced:  # Another layer shares it.
            return self._replaced[old]
        if old.is_meta:
            raise ValueError(f"The table {table.table_name!r} is on the meta device. Build it on the CPU.")
        whole, context = old, self._worker.context
        if (stored := stored_rows(old)) is not None:
            held = first_values.rows_of(table.num_embeddings, context.rank, context.size)
            whole = PartialTable(stored.read(held).to(old.dtype), held, stored.shape)
        elif self._mesh is None and not isinstance(old, PartialTable):
            return old
        new = self._replaced[old] = nn.Parameter(self._cut(whole), old.requires_grad)
        # The old weight is kept without its values, so that optimizers can be told of its successor.
        if isinstance(old, PartialTable):
            old.rows, old.successor = old.rows.new_empty(0, table.embedding_dim), new
        else:
            old.data = old.new_empty(0, table.embedding_dim)
        return new

    def _cut(self, whole: torch.Tensor) -> torch.Tensor:
        """Return this rank's rows of a matrix, as a DTensor unless the rank is alone."""
        context, device, rows = self._worker.context, self._worker.device, rows_in(whole)
        if is_whole := not isinstance(whole, PartialTable):
            held = first_values.rows_of(len(whole), context.rank, context.size)
            rows = rows[held.start : held.stop]
        with sharding.spilling.in_memory():
            rows = sharding.spilling.loaded(rows, device) if is_whole or self._has_fsdp else rows.to(device)
            if self._mesh is None:
                return rows
            from torch.distributed.tensor import DTensor, Shard

            return DTensor.from_local(
                rows, self._mesh, [Shard(0)], shape=whole.shape, stride=(rows.shape[1], 1)
            )

    def _enter(self, *_: Any) -> None:
        self._depth += 1
        if self._depth == 1 and not (self._has_fsdp or self._is_probing):
            self.on_call()

    def _leave(self, network: nn.Module, args: Any, output: Any) -> None:
        # After an error, the other ranks stop waiting when this process ends.
        if (error := sys.exc_info()[1] if output is None else None) is not None:
            self._depth -= 1
            if _MIXED in str(error) and not (self._has_fsdp or self._depth):
                error.args = (f"{error} {exchange.READ_DIRECTLY}",)
        else:
            if self._depth == 1:
                self.serve()
            self._depth -= 1

    def _fetch(self, table: Table, ids: torch.Tensor) -> torch.Tensor:
        weight = table.weight
        if self._is_probing:
            return torch.ones(len(ids), table.embedding_dim, dtype=weight.dtype, device=weight.device)
        if self._lookups is None:
            rows = rows_in(weight).index_select(0, ids)
        else:
            # Under FSDP a rank that skips a table cannot serve it, since it waits for the next layer.
            if self._has_fsdp:
                self.agree(f"calls the table {table.table_name!r}")
            elif not self._depth:
                self.on_call()
            rows = self._lookups.fetch(weight, ids)
        linked: torch.Tensor = exchange.Fetched.apply(weight, rows, ids, table.padding_idx, self._share)  # type: ignore[no-untyped-call]
        return linked

    def _share(self) -> Any:
        return self.row_factor() / self._worker.context.size

    def _trained_by(self, optimizer: Optimizer) -> list[tuple[dict[str, Any], torch.Tensor]]:
        """List the optimizer's tables, each with its group. Raises ``ValueError`` if it cannot train one."""
        groups = getattr(optimizer, "param_groups", ())
        found = [(group, each) for group in groups for each in group["params"] if each in self._names]
        found = [(group, each) for group, each in found if each.requires_grad]
        for group, weight in found:
            updates.check_optimizer(optimizer, group, self._names[weight])
        return found

    def _on_any_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        # An optimizer's own hooks run after those on all optimizers, which may still average the gradients.
        if (
            threading.get_ident() == self._thread
            and optimizer not in self._hooked
            and self._trained_by(optimizer)
        ):
            self._hooked.add(optimizer)
            self._undo.enter_context(
                optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))
            )
            self._undo.enter_context(optimizer.register_step_post_hook(self._after_step))

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is None:
            self._update(optimizer)
            return None

        def then_update() -> Any:
            loss = closure()
            self._update(optimizer)
            return loss

        return args[:1], kwargs | {"closure": then_update}

    def _update(self, optimizer: Optimizer) -> None:
        """Update the optimizer's tables, and hide their gradients from the rest of its step."""
        for group, weight in self._trained_by(optimizer):
            if weight.grad is not None:
                updates.update(optimizer, group, weight, weight.grad)
                self._hidden[weight], weight.grad = weight.grad, None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        while self._hidden:
            weight, gradient = self._hidden.popitem()
            weight.grad = gradient


def _refusing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        if tensor.device_mesh.mesh_dim_names == _AXES:
            raise RuntimeError(
                f"{name} cannot be used on the weight of a table that has been sharded. Initialise it where "
                "the network is built, before ctx.prepare. To read rows, call the layer with their ids."
            )
        return method(tensor, *args, **kwargs)

    return call
