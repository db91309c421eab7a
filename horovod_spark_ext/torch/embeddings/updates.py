"""Updates the rows that a step has used, with the settings and the state of the user's own optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn, optim

from data_loaders.stored_paths import public
from horovod_spark_ext.torch.embeddings.exchange import entries_of, sparse_rows
from horovod_spark_ext.torch.embeddings.grouping import put_rows, take_rows
from horovod_spark_ext.torch.embeddings.layers import held_by, rows_in
from horovod_spark_ext.torch.saving.tensor_files import is_sharded

_KINDS = (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.AdamW, optim.Adam)
# Each of these moves, or keeps track of, rows that a step has not used.
_DENSE_SETTINGS = ("weight_decay", "momentum", "amsgrad")
_CACHED_VALUES = 1 << 18  # A CPU updates rows in parts that stay in its cache from one operation to the next.
_OWN_GROUP = "Give the tables a parameter group or an optimizer of their own"


def check_optimizer(optimizer: optim.Optimizer, group: dict[str, Any], name: str) -> None:
    """Raise ``ValueError`` unless the group can update only the rows that a step has used."""
    kind = type(optimizer)
    if next(each for each in kind.__mro__ if each in _KINDS or _has_own_step(each)) not in _KINDS:
        raise ValueError(
            f"{kind.__name__} cannot update only some rows of the table {name!r}. Train the tables with SGD, "
            "Adagrad or Adam, in an optimizer of their own."
        )
    for setting in (each for each in _DENSE_SETTINGS if group.get(each)):
        cycles = ", and its scheduler cycle_momentum=False" if "max_momentum" in group else ""
        raise ValueError(
            f"{kind.__name__} has {setting}={group[setting]} for the table {name!r}, which would touch every "
            f"row in every step. {_OWN_GROUP} with {setting}=0{cycles}."
        )
    if getattr(optimizer, "found_inf", None) is not None:
        raise ValueError(f"A fused {kind.__name__} cannot train the table {name!r} in float16. Drop fused.")


def _has_own_step(kind: type) -> bool:
    # torch wraps the step of each class that has had an instance, also an inherited one.
    step: Any = vars(kind).get("step")
    while hasattr(step, "__wrapped__"):
        step = step.__wrapped__
    return kind is object or (step is not None and step.__qualname__ == f"{kind.__qualname__}.step")


@torch.no_grad()
def update(optimizer: optim.Optimizer, group: dict[str, Any], weight: Any, gradient: torch.Tensor) -> None:
    """Take the step of torch's sparse SGD, Adagrad or ``SparseAdam``, which Adam and AdamW take too."""
    (ids, values), rows, rate = entries_of(gradient), rows_in(weight), float(group["lr"])
    ids, values = ids - held_by(weight).start, -values if group.get("maximize") else values
    if not len(rows):
        ids, values = ids[:0], values[:0]
    if isinstance(optimizer, optim.SGD):
        rows.index_add_(0, ids, values * -rate)  # With `alpha`, it takes four times as long on a CPU.
        return
    state = optimizer.state[weight]
    state.setdefault("step", 0 if isinstance(optimizer, optim.SparseAdam) else torch.zeros((), device="cpu"))
    state["step"] += 1
    step = float(state["step"])

    def kept(name: str, first: float = 0) -> torch.Tensor:
        if name not in state:
            state[name] = torch.full_like(weight, first)
        return rows_in(state[name])

    if is_adagrad := isinstance(optimizer, optim.Adagrad):
        sums = kept("sum", group["initial_accumulator_value"])
        rate /= 1 + (step - 1) * group["lr_decay"]
    else:
        (first, second), means, sums = map(float, group["betas"]), kept("exp_avg"), kept("exp_avg_sq")
        rate *= math.sqrt(1 - second**step) / (1 - first**step)
    size = max(1, _CACHED_VALUES // rows.shape[1] if rows.is_cpu else len(ids))
    for some, change in zip(ids.split(size), values.split(size), strict=True):
        if is_adagrad:
            put_rows(sums, some, squares := take_rows(sums, some).addcmul_(change, change))
        else:
            squares, change = (
                _average(sums, some, change.square(), second),
                _average(means, some, change, first),
            )
        put_rows(
            rows,
            some,
            take_rows(rows, some).addcdiv_(change, squares.sqrt_().add_(group["eps"]), value=-rate),
        )


def _average(matrix: torch.Tensor, ids: torch.Tensor, values: torch.Tensor, decay: float) -> torch.Tensor:
    """Move distinct rows towards ``values``, and return them."""
    rows = take_rows(matrix, ids)
    put_rows(matrix, ids, rows.add_((values - rows).mul_(1 - decay)))
    return rows


@public("horovod_spark_ext.torch")
@torch.no_grad()
def clip_grad_norm_(parameters: Iterable[torch.Tensor] | torch.Tensor, max_norm: float) -> torch.Tensor:
    """Do what torch's ``clip_grad_norm_`` does, also with sparse gradients, which that cannot measure.

    The norm is that over all workers' rows of a sharded table, so all of them must call it.

    Args:
        parameters: Those whose gradients are scaled down together.
        max_norm: The most that their Euclidean norm may be.

    Returns:
        The norm before clipping.
    """
    found = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    found = [each for each in found if each.grad is not None]
    tables: list[Any] = []
    plain: list[torch.Tensor] = []
    others: list[torch.Tensor] = []  # Those that FSDP shards.
    for parameter in found:
        gradient: Any = parameter.grad
        if gradient.is_sparse:
            parameter.grad = gradient = gradient.coalesce()
        if gradient.is_sparse and is_sharded(parameter):
            tables.append(parameter)
        else:
            (others if is_sharded(gradient) else plain).append(_holder(gradient))
    if not tables and not (plain and others):
        return nn.utils.clip_grad_norm_(plain or others, max_norm)
    own = [_holder(each.grad) for each in tables if each.grad is not None]
    square = torch.zeros((), dtype=torch.float64, device=found[0].device) + _norm(own) ** 2
    if tables:
        dist.all_reduce(square, group=tables[0].device_mesh.get_group())
    norm = (square + _norm(plain) ** 2 + _norm(others) ** 2).sqrt().to(found[0].dtype)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for holder in (*own, *plain, *others):
        rows_in(holder.grad).mul_(factor.to(holder.device))
    return norm


def _holder(gradient: torch.Tensor) -> torch.Tensor:
    """Make a tensor whose gradient is dense, and is this one or its values."""
    values = gradient.values() if gradient.is_sparse else gradient
    holder = values.detach()
    holder.grad = values
    return holder


def _norm(holders: list[torch.Tensor]) -> torch.Tensor:
    norms: Any = [torch.linalg.vector_norm(each.grad) for each in holders]
    norm: Any = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros((), device="cpu")
    whole: torch.Tensor = norm.full_tensor() if is_sharded(norm) else norm
    return whole.double()


@torch.no_grad()
def clip_values(parameters: Iterable[torch.Tensor], limit: float) -> None:
    """Do what torch's ``clip_grad_value_`` does, also with a table's gradient."""
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            ids, values = entries_of(parameter.grad)
            parameter.grad = sparse_rows(ids, values.clamp(-limit, limit), parameter.shape)
        elif parameter.grad is not None:
            parameter.grad.clamp_(-limit, limit)
