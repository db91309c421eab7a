"""Averages torch gradients over ranks, in one message a step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch

from horovod_spark_ext.collectives import Collectives

_HALF_EXPONENT = 15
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
        self._is_sparse = {id(parameter): True for parameter in sparse}

    def average(self, parameters: Sequence[torch.Tensor], flag: bool = False) -> bool:
        """Replace each ``.grad`` by its mean. Returns whether any rank set ``flag``, which is sent too."""
        if self._collectives.size == 1:
            return flag
        if new := [parameter for parameter in parameters if id(parameter) not in self._is_sparse]:
            own = [parameter.grad is not None and parameter.grad.is_sparse for parameter in new]
            for parameter, *seen in zip(new, *self._collectives.allgather_object(own), strict=True):
                self._is_sparse[id(parameter)] = any(seen)
        with torch.no_grad():
            if sparse := [parameter for parameter in parameters if self._is_sparse[id(parameter)]]:
                self._average_sparse(sparse)
            return self._average_dense([each for each in parameters if not self._is_sparse[id(each)]], flag)

    def _average_dense(self, parameters: list[torch.Tensor], flag: bool) -> bool:
        used = [parameter.grad is not None for parameter in parameters]
        gradients = [_dense_gradient(parameter) for parameter in parameters]
        dtype = functools.reduce(torch.promote_types, {each.dtype for each in gradients}, torch.float32)
        device = gradients[0].device if gradients else "cpu"
        flags = torch.tensor([*used, flag], dtype=dtype, device=device)
        size, lengths = self._collectives.size, [each.numel() for each in gradients]
        if self._half and gradients:
            means, flags = self._means_in_half(gradients, flags)
        else:
            buffer = torch.cat([*(each.reshape(-1) for each in gradients), flags]).div_(size)
            *means, flags = self._collectives.allreduce(buffer).split([*lengths, len(flags)])
        *used_anywhere, flagged = flags.tolist()
        for parameter, gradient, mean, is_used in zip(
            parameters, gradients, means, used_anywhere, strict=True
        ):
            if is_used:
                gradient.copy_(mean.view(gradient.shape))
            else:
                parameter.grad = None
        return bool(flagged)

    def _means_in_half(
        self, gradients: list[torch.Tensor], flags: torch.Tensor
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """The gradients' means, sent as 16-bit floats, and the sum of ``flags``.

        A 16-bit float ends at 65,504 and has nothing below 6e-8. So the ranks first agree on a bound for each
        gradient, and send it divided by the power of two that brings the bound just under 2**15.
        """
        size, lengths = self._collectives.size, [each.numel() for each in gradients]
        buffer = torch.cat([each.reshape(-1) for each in gradients]).to(flags.dtype).div_(size)
        shares = buffer.split(lengths)
        largest = torch.stack([each.abs().max() if len(each) else each.sum() for each in shares])
        bounds, flags = self._collectives.allreduce(torch.cat([largest, flags])).split(
            [len(largest), len(flags)]
        )
        # A bound that is not finite has the exponent 0, and the gradient's infinity or NaN reaches all ranks.
        exponents = torch.frexp(bounds).exponent.clamp(min=_LEAST_EXPONENT) - _HALF_EXPONENT
        units = torch.ldexp(torch.ones_like(bounds), exponents)
        for share, unit in zip(shares, units, strict=True):
            share.div_(unit)
        buffer.copy_(self._collectives.allreduce(buffer.half()))
        return [share.mul_(unit) for share, unit in zip(shares, units, strict=True)], flags

    def _average_sparse(self, parameters: list[torch.Tensor]) -> None:
        own = [None if each.grad is None else _entries(each.grad) for each in parameters]
        for parameter, *shares in zip(parameters, *self._collectives.allgather_object(own), strict=True):
            if shares := [share for share in shares if share is not None]:
                was_dense = any(dense for _, _, dense in shares)
                indices = torch.cat([torch.from_numpy(each) for each, _, _ in shares], dim=1)
                values = torch.cat([torch.from_numpy(each) for _, each, _ in shares]) / self._collectives.size
                mean = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
                mean = mean.coalesce().to(parameter.device, parameter.dtype)
                parameter.grad = mean.to_dense() if was_dense else mean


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
