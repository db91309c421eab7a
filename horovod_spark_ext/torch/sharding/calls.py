"""Makes the calls of a sharded network behave as those of a whole one, or fail with the cause.

FSDP alone has these traps. It expects the outermost module to be the one that is called. It pairs whatever
units the ranks happen to call, so ranks that take different branches compute with each other's weights. It
loses its backward hook when a unit returns a view that is then changed in place. It never runs the hooks on a
parameter. And it gives zeros to a weight that no rank has used, on which weight decay and momentum would act.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from horovod_spark_ext.torch.embeddings.exchange import send_gradients
from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.sharding import casts, internals, operations, outputs, spilling
from horovod_spark_ext.torch.sharding.units import KEEP_TOGETHER
from horovod_spark_ext.training.torch_worker import Worker

_MARK = "sharded call"
_MIXED = "mixed torch.Tensor and DTensor"
_READ_OUTSIDE = (
    "A layer of a sharded network has its whole weights only while it is being called. If another layer "
    f"reads them, set {KEEP_TOGETHER} = True on a layer that holds both."
)
_INPUT_CHANGED = (
    "A unit of a sharded network has changed its input in place. Use the operation's other form, as in "
    f"x = x + y, or set {KEEP_TOGETHER} = True on the layer that calls the unit."
)
_eager: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable


class Calls:
    """The hooks on one network. Make it before FSDP adds its own hooks, and ``start`` it afterwards.

    Attributes:
        on_call: Runs before this rank waits for the others at the start of a call of the network.
        on_backward: The same, at the start of a backward pass through it.
    """

    def __init__(self, worker: Worker, network: nn.Module, units: Sequence[nn.Module]) -> None:
        self._collectives, self._device_type = worker.collectives, worker.device.type
        # A layer that the user has sharded may lie inside another unit, and is still gathered by itself.
        own = (each for each in network.modules() if isinstance(each, FSDPModule) and each is not network)
        units = list(dict.fromkeys([*units, *own]))
        self._network, self._units = network, set(units)
        self._names = {
            layer: repr(name) if name else "the network" for name, layer in network.named_modules()
        }
        self._hooks = ExitStack()
        self._open: list[ExitStack] = []  # One for each call that is under way, the outermost first.
        self._began: list[int] = []  # The number of each one's first node in autograd's graph.
        self._is_in_backward = False
        self.on_call: Callable[[], None] = lambda: None
        self.on_backward: Callable[[], None] = lambda: None
        self._used: set[str] = set()  # The weights that have a gradient from this rank in this pass.
        self._watched: set[str] = set()
        self._without_gradient: dict[str, nn.Parameter] = {}
        self._weights: dict[str, nn.Parameter] = {}
        names = {id(each): name for name, each in network.named_parameters()}
        self._tables = table_weights(network)
        self._paths: dict[nn.Module, dict[str, str]] = {}
        self._nesting: set[nn.Module] = set()  # The units that have another inside.
        for unit in (*units, network):
            inner = (each for each in unit.modules() if each in self._units and each is not unit)
            inside = {id(each) for layer in inner for each in layer.parameters()}
            if inside and unit is not network:
                self._nesting.add(unit)
            inside.update(map(id, self._tables))
            self._paths[unit] = {
                path: names[id(each)] for path, each in unit.named_parameters() if id(each) not in inside
            }
        for unit in (*units, network):
            hook = _eager(lambda unit, args, output: self._before_leaving(unit, unit, output))
            self._hooks.enter_context(unit.register_forward_hook(hook, prepend=isinstance(unit, FSDPModule)))

    def start(self, methods: Sequence[str]) -> None:
        """Hook the layers that can be called from outside, and the network's ``methods``."""
        tables = set(self._tables)
        self._weights = {name: each for name, each in self._network.named_parameters() if each not in tables}
        self._root.set_reduce_scatter_unused_params(True)
        self._root.set_reshard_after_forward(False, recurse=False)
        # The first call tells FSDP which unit is the outermost.
        with torch.no_grad():
            internals.enter_unit(self._network, (), {})
            internals.leave_unit(self._network, None)
        self._root.reshard()
        for layer in dict.fromkeys(self._entrances(self._network)):
            for handle in (
                layer.register_forward_pre_hook(_eager(self._enter), prepend=True, with_kwargs=True),
                layer.register_forward_hook(_eager(self._finish)),
                layer.register_forward_hook(_eager(self._leave), always_call=True),
            ):
                self._hooks.enter_context(handle)
        self._hooks.enter_context(operations.as_on_whole_tensors(self._collectives, self._meet))
        for name in methods:
            vars(self._network)[name] = self._as_call(getattr(self._network, name))
            self._hooks.callback(vars(self._network).pop, name, None)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Let autograd be asked about the inputs during a call. FSDP would free the weights at that."""
        modes: list[bool] = []

        def hide(*_: Any) -> None:
            modes.append(torch.is_grad_enabled())
            torch.set_grad_enabled(False)

        def show(*_: Any) -> None:
            torch.set_grad_enabled(modes.pop())

        with ExitStack() as hooks:
            for unit in self._paths:
                hooks.enter_context(unit.register_forward_pre_hook(hide, prepend=True))
                hooks.enter_context(unit.register_forward_pre_hook(show))
            yield

    def close(self) -> None:
        self._hooks.close()

    @property
    def _root(self) -> FSDPModule:
        return cast(FSDPModule, self._network)

    def _entrances(self, layer: nn.Module) -> Iterator[nn.Module]:
        if next(layer.parameters(), None) is not None:
            yield layer
            for child in () if layer in self._units else layer.children():
                yield from self._entrances(child)

    def _as_call(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                args, kwargs = _eager(self._enter)(None, args, kwargs)
                return _eager(self._finish)(None, args, method(*args, **kwargs))
            finally:
                _eager(self._leave)(None, args, None)

        return call

    def _meet(self, action: str) -> None:
        self.on_call()
        self._agree(action)

    def _enter(self, layer: nn.Module | None, args: Any, kwargs: Any) -> Any:
        self._open.append(ExitStack())
        self._began.append(internals.next_node_number())
        self._open[-1].callback(self._began.pop)
        is_outermost = len(self._open) == 1
        if is_outermost:
            self._open[-1].enter_context(spilling.in_memory())  # FSDP resizes the tensors that it makes.
            operations.check_no_write_is_lost()
            self.on_call()
        if is_outermost or layer in self._paths:
            self._agree(f"calls {self._names[self._network if layer is None else layer]}")
        if layer is not None and layer in self._units and torch.is_autocast_enabled(self._device_type):
            self._open[-1].enter_context(casts.recasting(layer))
        if is_outermost and layer is not self._network:
            return internals.enter_unit(self._network, args, kwargs)
        return args, kwargs

    def _finish(self, layer: nn.Module | None, args: Any, output: Any) -> Any:
        if len(self._open) > 1:
            return output
        if layer is not self._network:
            output = self._before_leaving(self._network, self._network if layer is None else layer, output)
            output = internals.leave_unit(self._network, output)
        # Weights that stayed gathered would miss an update that comes before the next backward pass.
        if not self._is_in_backward:
            self._root.reshard()
            self._agree("has finished the call")
        return output

    def _leave(self, layer: nn.Module | None, args: Any, output: Any) -> None:
        self._open.pop().close()
        error = sys.exc_info()[1]
        if not self._open and output is None and error is not None and not self._is_in_backward:
            self._root.reset_iter_state()
            if _MIXED in str(error):  # torch would swallow another error from this hook.
                error.args = (f"{error} {_READ_OUTSIDE}",)
            elif internals.UNIT_INPUT in str(error):
                error.args = (f"{_INPUT_CHANGED} {error}",)

    def _before_leaving(self, unit: nn.Module, called: nn.Module, output: Any) -> Any:
        """Watch the unit's gathered weights and its output, ahead of FSDP's own hook."""
        if not torch.is_grad_enabled():
            return output
        for path, name in self._paths[unit].items():
            if name not in self._watched and (gathered := unit.get_parameter(path)).requires_grad:
                self._watched.add(name)
                shard = self._weights[name]
                # On the shard, since the loss may also use that directly, as a penalty on the weights does.
                self._hooks.enter_context(shard.register_hook(functools.partial(self._note_use, name)))
                self._hooks.enter_context(gathered.register_hook(functools.partial(_run_hooks_of, shard)))
        if unit in self._nesting:
            # A rank that passed an inner unit's output on would run the two backward hooks in reverse.
            output = internals.map_tensors(lambda each: each.clone() if each.requires_grad else each, output)
        elif any(map(internals.is_view, _differentiable(output))):
            output = internals.map_tensors(_unviewed, output)
        hook = functools.cache(functools.partial(self._before_backward, self._names[called]))
        others = [] if self._is_in_backward else outputs.other_results(unit, output, self._began[-1])
        for tensor in (*_differentiable(output), *others):
            tensor.register_hook(_eager(lambda gradient: hook()))
        internals.gather_before(unit, others)
        return output

    def _note_use(self, name: str, gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is not None:
            self._used.add(name)
        if isinstance(gradient, DTensor):  # A penalty's may be laid out otherwise than the weight.
            return gradient.redistribute(placements=cast(DTensor, self._weights[name]).placements)
        return None

    def _before_backward(self, name: str) -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True cannot be used on a sharded network, because the graph of its gradients "
                "would need weights that are no longer gathered. Train such a loss without sharding."
            )
        if not self._is_in_backward:
            self.on_backward()
            self._is_in_backward = True
            self._without_gradient = {name: each for name, each in self._weights.items() if each.grad is None}
            internals.after_backward(self._end_backward)
        self._agree(f"runs backward through {name}")

    def _end_backward(self) -> None:
        self._is_in_backward = False
        own = {name for name, each in self._without_gradient.items() if each.requires_grad} - self._used
        self._used.clear()
        unused = set.intersection(*self._agree("has finished the backward pass", own))

        send_gradients(each for each in self._tables if each.requires_grad)

        def forget() -> None:
            for name in unused:
                self._weights[name].grad = None

        internals.after_backward(forget)  # FSDP's last gradients come between the two.

    def _agree(self, action: str, value: Any = None) -> list[Any]:
        """Check that every rank is about to do the same, and return each one's ``value``."""
        messages = self._collectives.allgather_object((_MARK, action, value))
        for rank, message in enumerate(messages):
            is_ours = isinstance(message, tuple) and message[:1] == (_MARK,)
            if not is_ours or message[1] != action:
                other = message[1] if is_ours else "does not use the network"
                raise RuntimeError(
                    f"Rank {self._collectives.rank} {action} while rank {rank} {other}. The layers of a "
                    "sharded network gather their weights from all ranks, so every rank must make the same "
                    "calls and backward passes. If a layer chooses among its parts by the data, set "
                    f"{KEEP_TOGETHER} = True on it."
                )
        return [message[2] for message in messages]


def _run_hooks_of(shard: nn.Parameter, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Give a shard's hooks this rank's whole gradient, as they would get it without sharding."""
    for hook in () if gradient is None else internals.gradient_hooks(shard):
        changed = hook(gradient)
        gradient = gradient if changed is None else changed
    return gradient


def _differentiable(output: Any) -> list[torch.Tensor]:
    return [
        each for each in internals.leaves(output) if isinstance(each, torch.Tensor) and each.requires_grad
    ]


def _unviewed(tensor: torch.Tensor) -> torch.Tensor:
    is_at_risk = tensor.requires_grad and internals.is_view(tensor) and not isinstance(tensor, DTensor)
    return tensor.clone() if is_at_risk else tensor
