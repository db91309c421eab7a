"""Averages torch gradients over ranks after ``backward``, on any engine.

Horovod and Keras use it as it is. On ``torch.distributed``, the PyTorch and Lightning trainers leave the
dense gradients to ``DistributedDataParallel``, through a subclass in ``torch/parallel/ddp.py``.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from horovod_spark_ext.collectives import Collectives

# The Gloo of torch 2.4 drops a 16-bit sum that equals the bits of the old value read as an integer. That is
# likely for sums in the thousands, and needs an old value of next to nothing below 2**10.
_HALF_EXPONENT = 10
_LEAST_EXPONENT = -100  # Below it, the power of two would itself underflow in float32.


class GradientAverager:
    """Gives every rank the gradient that one process would get from all their rows.

    A parameter that some ranks did not use counts as zero there. One that none used keeps no gradient, so
    weight decay and momentum leave it alone, as in one process.

    Args:
        half: Send 16-bit floats, scaled so that they neither overflow nor vanish.
        sparse: Parameters known to get sparse gradients. Others are found on their first step.
    """

    def __init__(
        self, collectives: Collectives, *, half: bool = False, sparse: Iterable[torch.Tensor] = ()
    ) -> None:
        self._collectives = collectives
        self._half = half
        self._is_sparse: dict[int, bool] = {}
        self.mark_sparse(sparse)

    def mark_sparse(self, parameters: Iterable[torch.Tensor]) -> None:
        """Keep these parameters' gradients sparse, even if their first step gives them none."""
        self._is_sparse |= {id(parameter): True for parameter in parameters}

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        """Replace each ``.grad`` by its mean. Returns whether any rank set ``flag``, which is sent too."""
        if self._collectives.size == 1:
            return flag
        if new := [parameter for parameter in parameters if id(parameter) not in self._is_sparse]:
            self._check_alike(parameters)
            own = [parameter.grad is not None and parameter.grad.is_sparse for parameter in new]
            for parameter, *seen in zip(new, *self._collectives.allgather_object(own), strict=True):
                self._is_sparse[id(parameter)] = any(seen)
        with torch.no_grad():
            # A sharded table's gradient goes only to the ranks that hold its rows, and the caller sends it.
            whole = (each for each in parameters if not hasattr(each, "device_mesh"))
            if sparse := [parameter for parameter in whole if self._is_sparse[id(parameter)]]:
                self._average_sparse(sparse)
            flags = [self._average_dense(group, flag) for group in self._dense_groups(parameters)]
        return any(flags)

    def close(self) -> None:
        """Take any hooks off the parameters, and free the buffers."""

    def _check_alike(self, parameters: Sequence[torch.Tensor]) -> None:
        first, *others = self._collectives.allgather_object([(each.shape, each.dtype) for each in parameters])
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"Rank 0 trains {len(first)} tensors and rank {rank} trains {len(other)}, or their "
                    "shapes or types differ. Build, freeze and unfreeze the same layers on every rank, and "
                    "call a lazy layer on all of them."
                )

    def _dense_groups(self, parameters: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        """The dense parameters by kind of device. There is always a group, which carries the flag."""
        groups = defaultdict(list)
        for parameter in parameters:
            if not self._is_sparse.get(id(parameter)):
                groups[parameter.is_cpu].append(parameter)
        return [groups[is_cpu] for is_cpu in sorted(groups)] or [[]]

    def _average_dense(self, parameters: list[torch.Tensor], flag: bool) -> bool:
        used = [parameter.grad is not None for parameter in parameters]
        gradients = [_dense_gradient(parameter) for parameter in parameters]
        dtype = functools.reduce(torch.promote_types, {each.dtype for each in gradients}, torch.float32)
        flags = torch.tensor([*used, flag], dtype=dtype, device=gradients[0].device if gradients else "cpu")
        lengths = [each.numel() for each in (*gradients, flags)]
        buffer = torch.cat([*(each.reshape(-1) for each in gradients), flags]).div_(self._collectives.size)
        if self._half:
            sent, restore = to_half(buffer, lengths, self._collectives.allreduce)
            buffer = restore(self._collectives.allreduce(sent))
        else:
            buffer = self._collectives.allreduce(buffer)
        *means, flags = buffer.split(lengths)
        *used_anywhere, flagged = flags.tolist()
        for parameter, gradient, mean, is_used in zip(
            parameters, gradients, means, used_anywhere, strict=True
        ):
            if is_used:
                gradient.copy_(mean.view(gradient.shape))
            else:
                parameter.grad = None
        return bool(flagged)

    def _average_sparse(self, parameters: list[torch.Tensor]) -> None:
        # DistributedDataParallel fails on a sparse parameter that a rank did not use, or whose gradient is
        # dense in some step, and NCCL cannot add sparse tensors.
        own = [None if each.grad is None else _entries(each.grad) for each in parameters]
        for parameter, *shares in zip(parameters, *self._collectives.allgather_object(own), strict=True):
            if shares := [share for share in shares if share is not None]:
                was_dense = any(dense for _, _, dense in shares)
                indices = torch.cat([torch.from_numpy(each) for each, _, _ in shares], dim=1)
                values = torch.cat([torch.from_numpy(each) for _, each, _ in shares]) / self._collectives.size
                mean = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
                mean = mean.coalesce().to(parameter.device, parameter.dtype)
                parameter.grad = mean.to_dense() if was_dense else mean


def to_half(
    buffer: torch.Tensor, lengths: Sequence[int], add_up: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """Convert a buffer of gradients to 16-bit floats whose sum over ranks neither overflows nor vanishes.

    A 16-bit float ends at 65,504 and has nothing below 6e-8. So the ranks first agree on a bound for each
    gradient, and send it divided by the power of two that brings the bound just under 2**10.

    Args:
        buffer: The gradients, end to end. It is overwritten.
        lengths: How many values each has.
        add_up: Sums a small tensor over ranks.

    Returns:
        What to sum over ranks, and a function that writes that sum to ``buffer`` at its true scale.
    """
    shares = buffer.split(list(lengths))
    bounds = add_up(torch.stack([each.abs().max() if len(each) else each.sum() for each in shares]))
    # A bound that is not finite has the exponent 0, and the gradient's infinity or NaN reaches all ranks.
    exponents = torch.frexp(bounds).exponent.clamp(min=_LEAST_EXPONENT) - _HALF_EXPONENT
    units = torch.ldexp(torch.ones_like(bounds), exponents)
    for share, unit in zip(shares, units, strict=True):
        share.div_(unit)

    def restore(total: torch.Tensor) -> torch.Tensor:
        buffer.copy_(total)
        for share, unit in zip(shares, units, strict=True):
            share.mul_(unit)
        return buffer

    return buffer.half(), restore


def sparse_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    """The weights of the module's embeddings that have ``sparse=True``."""
    tables = [
        each for each in module.modules() if isinstance(each, torch.nn.Embedding | torch.nn.EmbeddingBag)
    ]
    return [table.weight for table in tables if table.sparse]


def _dense_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """The gradient as real numbers that can be written to."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return torch.view_as_real(parameter.grad) if parameter.is_complex() else parameter.grad


def _entries(gradient: torch.Tensor) -> tuple[object, object, bool]:
    """Indices and values as arrays, which pickle far faster than tensors, and whether it was dense."""
    sparse = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce().cpu()
    values = sparse.values().to(torch.promote_types(sparse.dtype, torch.float32))
    return sparse.indices().numpy(), values.numpy(), not gradient.is_sparse
