"""Chooses the units of a network: the layers whose weights are gathered together, when the layer is called.

Small units save memory. Large ones are safe: every rank must call the same units in the same order, and only
a unit's own ``forward`` may read its weights. What belongs to no unit is gathered for the whole call.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import parametrize

from horovod_spark_ext.torch.embeddings.layers import table_weights
from horovod_spark_ext.torch.sharding import internals

# The attribute by which the user makes a layer one unit, with nothing inside it gathered apart.
KEEP_TOGETHER = "keep_together"

# Fewer weights than this are not worth a message of their own.
_MIN_WEIGHTS = 1 << 16
# The largest share of the network that is gathered at once, where its layers allow it.
_MAX_SHARE = 1 / 3
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def choose_units(network: nn.Module) -> list[nn.Module]:
    """Return the units below the network itself. None of them is inside another.

    They are its blocks, which are the entries of its lists and sequences. Its other large layers, such as
    embeddings, are often read without being called, so they become units only if too much is left without.
    """
    if getattr(network, KEEP_TOGETHER, False):
        return []
    search = _Search(network)
    found = dict(search.below(network))
    blocks = [unit for unit, is_block in found.items() if is_block]
    is_enough = search.total - sum(map(_size, blocks)) <= search.total * _MAX_SHARE
    return blocks if is_enough else list(found)


class _Search:
    def __init__(self, network: nn.Module) -> None:
        self.total = _size(network)
        self._uses = _uses_in(network)
        self._places = Counter(each for _, each in network.named_modules(remove_duplicate=False))
        self._block_classes = {
            name
            for each in network.modules()
            for name in getattr(each, internals.UNSPLIT_CLASSES, None) or ()
        }

    def below(self, parent: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
        """Yield each possible unit, and whether it is a block."""
        is_listed = isinstance(parent, _LISTS)
        for layer in parent.children():
            if isinstance(layer, FSDPModule):  # The user has made it a unit.
                yield layer, True
            elif (size := _size(layer)) >= _MIN_WEIGHTS:
                is_marked = (
                    getattr(layer, KEEP_TOGETHER, False) or type(layer).__name__ in self._block_classes
                )
                # A layer such as MultiheadAttention reads its small parts without calling them.
                own = sum(each.numel() for each in layer.parameters(recurse=False))
                is_whole = is_marked or own > size / 2 or parametrize.is_parametrized(layer)
                if (is_whole or (is_listed and size <= self.total * _MAX_SHARE)) and self._may_be_unit(layer):
                    yield layer, is_marked or is_listed
                elif not is_whole:
                    yield from self.below(layer)

    def _may_be_unit(self, layer: nn.Module) -> bool:
        """A unit can be called, leaves its input as it is, and shares no weight with a layer outside it."""
        first = layer
        while isinstance(first, nn.Sequential) and len(first):
            first = first[0]
        if getattr(first, "inplace", False):
            return False
        uses = _uses_in(layer).items()
        is_closed = all(count * self._places[layer] == self._uses[each] for each, count in uses)
        return is_closed and type(layer).forward is not nn.Module.forward


def _size(module: nn.Module) -> int:
    """Count the weights that FSDP would gather. A sharded table is never gathered."""
    return sum(each.numel() for each in set(module.parameters()).difference(table_weights(module)))


def _uses_in(module: nn.Module) -> Counter[int]:
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
