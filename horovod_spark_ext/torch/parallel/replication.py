"""Keeps the networks of a training loop equal on all ranks, whatever way the loop calls them."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from data_loaders.user_warnings import warn
from horovod_spark_ext.collectives.gradients import sparse_parameters
from horovod_spark_ext.torch.embeddings.exchange import send_gradients
from horovod_spark_ext.torch.optimizers import parameters_of, trained_by
from horovod_spark_ext.torch.parallel.ddp import DdpAverager, Graph, averager_for
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.torch_worker import Worker, broadcast_tensors, to_numpy

_SAMPLE_SIZE = 32
# The parameters of torch.autograd.backward after the first.
_OPTIONS = ("grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs")


class Replication:
    """Averages the gradients of one rank's networks and optimizers, by the time ``backward()`` returns.

    Until ``close``, it replaces ``torch.autograd.backward``, which ``Tensor.backward`` calls. Hooks would not
    do: they see neither the loss, nor the end of the outermost pass, nor a pass that misses their network.
    A lone worker, which may be the driver, replaces nothing.

    Args:
        optimizers: Those of the built-in loop. Their parameters are then the ones that are averaged, also
            any outside the network, such as a loss's own. Without them, the networks' parameters are.
        is_regular: Whether the loop is the built-in one that has one backward pass a batch.

    Attributes:
        before_sending: It is called before each averaging, and ahead of the backward pass that leads to it.
        before_waiting: It is called after that pass, before this rank waits for the others' gradients.
        row_factor: This rank's weight in a mean of gradients that the loop has assigned itself.
        is_in_backward: Whether a ``backward()`` is running, as opposed to a ``torch.autograd.grad``.
    """

    def __init__(
        self, worker: Worker, optimizers: Sequence[Optimizer] = (), *, is_regular: bool = False
    ) -> None:
        self._worker, self._collectives, self._optimizers = worker, worker.collectives, optimizers
        self._averager = averager_for(worker, optimizers if is_regular else ())
        self.before_sending: Callable[[], None] = lambda: None
        self.before_waiting: Callable[[], None] = lambda: None
        self.row_factor = 1.0
        self._modules: list[nn.Module] = []
        self._equal: dict[int, torch.Tensor] = {}  # The parameters that have been broadcast.
        self._means: dict[int, Callable[[], torch.Tensor | None]] = {}  # Weakly, the last averaged gradients.
        self._served: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # They have stepped on those.
        self._is_accumulating = self.is_in_backward = self._is_averaged = False
        self._thread, self._lazy_layers, self._averagings = threading.get_ident(), 0, 0
        self._watches_drift = not optimizers and self._collectives.size > 1
        self._undo = ExitStack()
        self._undo.callback(self._averager.close)
        if self._collectives.size > 1:
            self._plain_backward = torch.autograd.backward
            self._undo.callback(setattr, torch.autograd, "backward", self._plain_backward)
            torch.autograd.backward = torch.compiler.disable(self._backward)
            if not optimizers:
                on_step = torch.compiler.disable(self._on_step)
                self._undo.enter_context(register_optimizer_step_pre_hook(on_step))

    def add(self, module: nn.Module) -> None:
        """Give a network rank 0's weights and buffers, and average its gradients. Every rank must call it."""
        self._modules.append(module)
        self._averager.mark_sparse(sparse_parameters(module))
        for layer in module.modules():
            if isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params():
                self._lazy_layers += 1
                seed = self._worker.job.run.seed + self._lazy_layers
                vars(layer)["initialize_parameters"] = partial(_initialize, layer, seed, self._worker.device)
                self._undo.callback(vars(layer).pop, "initialize_parameters", None)
        self._equalize([*module.parameters(), *self._trained()])
        broadcast_tensors(self._collectives, (each for each in module.buffers() if not is_lazy(each)))

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Send nothing in the block's backward passes. The next averaging includes their gradients."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def average(self) -> None:
        """Average the gradients as they are. Every rank must call it."""
        self.before_sending()
        trained = self._trained()
        for each in trained if self.row_factor != 1 else ():
            # One that is equal on all ranks stays so, as the factors' mean is 1. A table's is not equal.
            if each.grad is not None and (not is_sharded(each) or self._is_assigned(each)):
                each.grad = each.grad * self.row_factor
        self._average(trained, in_backward=False)

    def close(self) -> None:
        """Take all hooks off. Safe to repeat."""
        self._undo.close()

    def _trained(self) -> list[torch.Tensor]:
        """The parameters as they are now, since a loop may unfreeze or add layers at any step."""
        if self._optimizers:
            found: Iterable[torch.Tensor] = trained_by(self._optimizers)
        else:
            found = {id(each): each for module in self._modules for each in module.parameters()}.values()
        return [each for each in found if each.requires_grad and not is_lazy(each)]

    def _equalize(self, parameters: Iterable[torch.Tensor]) -> None:
        new = {id(each): each for each in parameters if id(each) not in self._equal and not is_lazy(each)}
        if not new:
            return
        self._equal |= new
        # Writing to `data` leaves valid a graph that has been retained for another pass.
        broadcast_tensors(self._collectives, [each.data for each in new.values() if not is_sharded(each)])

    def _backward(self, tensors: Any, *args: Any, **kwargs: Any) -> None:
        # A reentrant checkpoint calls this inside the loss's pass. Other threads belong to the loaders.
        if self.is_in_backward or threading.get_ident() != self._thread:
            self._plain_backward(tensors, *args, **kwargs)
            return
        options = dict(zip(_OPTIONS, args, strict=False)) | kwargs
        inputs, trained = options.get("inputs"), self._trained()
        graph = Graph.of(_listed(tensors if inputs is None else inputs))
        is_ours = _is_training(graph, chain(self._equal, map(id, trained)))
        is_sent = is_ours and not self._is_accumulating
        self._is_averaged &= not is_ours
        if is_sent:
            self.before_sending()
        is_plain = inputs is None and not options.get("create_graph")
        with self._in_backward(), ExitStack() as overlap:
            if is_sent and is_plain and isinstance(self._averager, DdpAverager):
                overlap.enter_context(self._averager.overlapping(trained, graph))
            self._plain_backward(tensors, *args, **kwargs)
        if is_sent:
            self._average(trained, in_backward=True)

    @contextmanager
    def _in_backward(self) -> Iterator[None]:
        self.is_in_backward = True
        try:
            yield
        finally:
            self.is_in_backward = False

    def _average(self, trained: list[torch.Tensor], *, in_backward: bool) -> None:
        self.before_waiting()
        with self._in_backward():  # DDP is driven by passes of its own.
            is_any_in_backward = self._averager.average(trained, in_backward)
        if is_any_in_backward != in_backward:
            raise RuntimeError(
                f"Rank {self._collectives.rank} reached optimizer.step() without a backward() that other "
                "ranks have called. Every rank must call backward() equally often. Where there is nothing to "
                "learn, call it on torch.zeros((), requires_grad=True)."
            )
        send_gradients(trained)
        self._equalize(trained)
        self._averagings += 1
        # At powers of two the check costs next to nothing, and still finds a drift soon after it begins.
        if self._watches_drift and self._averagings.bit_count() == 1:
            self._check_drift()
        self._is_averaged = True
        self._served.clear()
        self._means = {id(each): weakref.ref(each.grad) for each in trained if each.grad is not None}

    def _check_drift(self) -> None:
        """Warn once if a sample of the weights differs by more than unlike processors' rounding explains."""
        named = [pair for module in self._modules for pair in module.named_parameters()]
        named = [(name, each) for name, each in named if each.requires_grad and not is_lazy(each)]
        named = [(name, each) for name, each in named if not is_sharded(each)]
        first, *others = self._collectives.allgather_object([_sample(each) for _, each in named])
        drifted = [
            (name, rank)
            for rank, samples in enumerate(others, 1)
            for (name, _), expected, found in zip(named, first, samples, strict=True)
            if not np.allclose(found, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
        ]
        self._watches_drift = not drifted
        if drifted and self._collectives.rank == 0:
            name, rank = drifted[0]
            warn(
                f"The weight {name!r} differs between ranks 0 and {rank}, and the model will have rank 0's. "
                "Something changes weights or averaged gradients by a rank's own rows or random numbers. Put "
                "such a term in the loss, or draw alike on all ranks."
            )

    def _on_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Average gradients that no ``backward()`` has, such as those that the loop assigned itself."""
        if self.is_in_backward and self._is_ours(optimizer):
            raise RuntimeError(
                "optimizer.step() was called inside backward(), where gradients have not been averaged over "
                "ranks yet. Call it after backward()."
            )
        if threading.get_ident() != self._thread or not self._is_ours(optimizer):
            return None
        if self._is_accumulating:
            # Between the batches of an update the gradients are off the parameters, and a step does nothing.
            if any(each.grad is not None for each in parameters_of(optimizer)):
                raise RuntimeError(
                    "optimizer.step() was called on gradients that are not averaged over ranks, as those of "
                    "validation batches are not. Step only in the loop over ctx.train_batches()."
                )
            return None
        closure = kwargs.get("closure") or next(iter(args[1:]), None)
        if closure is not None:
            return args[:1], kwargs | {"closure": partial(self._averaged, closure)}
        if not self._is_averaged or optimizer in self._served or self._has_assigned(optimizer):
            self.average()
        self._served.add(optimizer)
        return None

    def _has_assigned(self, optimizer: Optimizer) -> bool:
        """Tell whether the loop has put a tensor of its own in a ``.grad`` since the last averaging."""
        return any(
            self._is_assigned(each)
            for each in parameters_of(optimizer)
            if each.requires_grad and each.grad is not None
        )

    def _is_assigned(self, parameter: torch.Tensor) -> bool:
        return id(parameter) not in self._means or self._means[id(parameter)]() is not parameter.grad

    def _is_ours(self, optimizer: Optimizer) -> bool:
        """Tell an optimizer of replicated parameters from one of this rank's own tensors."""
        keys = set(map(id, parameters_of(optimizer)))
        return not (keys.isdisjoint(self._equal) and keys.isdisjoint(map(id, self._trained())))

    def _averaged(self, closure: Callable[[], Any]) -> Any:
        self._is_averaged = False
        loss = closure()
        if not self._is_averaged:
            self.average()
        return loss


def _is_training(graph: Graph, replicated: Iterable[int]) -> bool:
    """Tell a pass that all ranks run from one that a rank runs by itself, on tensors of its own."""
    if graph.has_nested_passes or not graph.leaves.keys().isdisjoint(replicated):
        return True
    # A rank with nothing to learn from its batch often makes its loss of torch.zeros(requires_grad=True).
    return all(each.numel() == 1 and not isinstance(each, nn.Parameter) for each in graph.leaves.values())


def _sample(weight: torch.Tensor) -> Any:
    values = weight.detach().reshape(-1)
    return to_numpy(values[:: 1 + len(values) // _SAMPLE_SIZE].clone())


def _initialize(layer: Any, seed: int, device: torch.device, /, *args: Any, **kwargs: Any) -> None:
    """Draw a lazy layer's weights alike on all ranks, which are seeded apart by its first call."""
    del layer.initialize_parameters
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        layer.initialize_parameters(*args, **kwargs)


def _listed(tensors: Any) -> list[Any]:
    if isinstance(tensors, torch.Tensor | torch.autograd.graph.GradientEdge):
        return [tensors]
    return list(tensors.values() if isinstance(tensors, dict) else tensors)
