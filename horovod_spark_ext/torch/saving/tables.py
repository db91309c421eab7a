"""Writes a network's embedding tables to files of rows, each rank its own, and loads them whole again."""

from __future__ import annotations

import itertools
import mmap
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runs.blobs import Blob, StoredBlob
from horovod_spark_ext.runs.model_files import ModelFolder
from horovod_spark_ext.runtime import progress
from horovod_spark_ext.torch.saving import tensor_files
from horovod_spark_ext.torch.saving.table_files import TableLayout, forget_stored, stored_rows

_FILE_BYTES = 32 << 20
# The files behind the tables that were loaded whole, by their address.
_mappings: WeakValueDictionary[int, mmap.mmap] = WeakValueDictionary()
_loading = threading.RLock()
_WITHOUT_VALUES = {
    *(
        getattr(torch.Tensor, name).__get__
        for name in ("device", "dtype", "requires_grad", "grad", "is_meta")
    ),
    *(torch.Tensor.is_floating_point, torch.Tensor.__hash__),
}


@dataclass(frozen=True)
class Table:
    """The weight of one or more sharded layers.

    Attributes:
        name: The weight's name in the network.
        stem: The start of its files' names.
        size: The rows of the whole table.
        held: The rows that this process has.
        held_rows: Gives their values.
        shares: Those of every process that writes some.
    """

    name: str
    stem: str
    weight: torch.Tensor
    size: int
    held: range
    held_rows: Callable[[], torch.Tensor]
    shares: tuple[range, ...]

    @property
    def row_bytes(self) -> int:
        return self.weight.shape[1] * self.weight.dtype.itemsize

    def parts(self, share: range) -> dict[str, range]:
        """Cut a share into files, which are named after their first rows."""
        count = max(1, _FILE_BYTES // max(self.row_bytes, 1))
        pieces = (share[start : start + count] for start in range(0, len(share), count))
        return {f"{self.stem}-{rows.start}": rows for rows in pieces}

    def layout(self) -> TableLayout:
        parts = (part for share in self.shares for part in self.parts(share).items())
        files = {name: (rows.start, rows.stop) for name, rows in parts}
        return {"dtype": self.weight.dtype, "shape": (self.size, self.weight.shape[1]), "files": files}

    def contents(self) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """Yield the name and the tensor of each file of this process's rows, one at a time."""
        own = self.held_rows()
        for name, rows in self.parts(self.held).items():
            if (stored := stored_rows(self.weight)) is not None:
                values = stored.read(rows)
            else:
                values = own[rows.start - self.held.start : rows.stop - self.held.start]
            yield name, {f"{self.name}[{rows.start}:{rows.stop}]": values}
            if (mapping := _mappings.get(own.data_ptr())) is not None:
                mapping.madvise(mmap.MADV_DONTNEED)  # The file keeps the values, changed ones too.


def tables_of(module: Any) -> list[Table]:
    """List a network's tables, in an order that is the same on every rank. Tied layers have one."""
    found: dict[int, Table] = {}
    for path, layer in module.named_modules() if isinstance(module, nn.Module) else ():
        # The layers import this package, so they are not known here by their class.
        if hasattr(type(layer), "held_rows") and id(layer.weight) not in found:
            name, stem = f"{path}.weight".lstrip("."), f"table-{len(found)}"
            found[id(layer.weight)] = Table(
                name, stem, layer.weight, layer.num_embeddings, layer.held, layer.held_rows, (layer.held,)
            )
    return list(found.values())


def write_shares(
    tables: list[Table], collectives: Collectives, rank: int, folder: ModelFolder
) -> tuple[list[Table], dict[str, Blob]]:
    """Write this rank's rows. Return the tables with every rank's share, and every rank's files."""
    by_table = zip(*collectives.allgather_object([table.held for table in tables]), strict=True)
    whole, own = [], []
    for table, shares in zip(tables, by_table, strict=True):
        whole.append(replace(table, shares=tuple(dict.fromkeys(shares))))
        if shares.index(table.held) == rank:  # Every rank has all of a table that was never sharded.
            own.append(table.contents())
    blobs: dict[str, Blob] = {}
    # The ranks meet after each file, so that none waits long enough for the collective to time out.
    for content in itertools.chain(*own, itertools.repeat(None)):
        entry = None
        if content is not None:
            blob = folder.add(content[0], partial(tensor_files.write, content[1]))
            entry = content[0], blob.sha256, blob.size, blob.url
        progress.beat()
        if not (written := list(filter(None, collectives.allgather_object(entry)))):
            break
        blobs |= {name: StoredBlob(sha256, size, folder.store, url) for name, sha256, size, url in written}
    return whole, blobs


def load_whole(module: Any) -> None:
    """Give each stored table an ordinary weight. A large one lies in a temporary file, and not in memory."""
    for table in tables_of(module):
        _load(table.weight)


def load_on_demand(module: nn.Module, *, is_on: bool = True) -> None:
    """Have a stored table loaded whole if the network reads its weight, as to score a user on all items.

    Moving the network to a device would load it too, so that must come before, or after this is off again.
    """
    for table in tables_of(module):
        if stored_rows(table.weight) is not None:
            table.weight.__class__ = _UnloadedWeight if is_on else nn.Parameter


class _UnloadedWeight(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WITHOUT_VALUES:
            return torch.Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]
        with _loading:
            for given in (*args, *(kwargs or {}).values()):
                for each in given if isinstance(given, list | tuple) else [given]:
                    if isinstance(each, cls):
                        _load(each)
        return func(*args, **kwargs or {})


def _load(weight: torch.Tensor) -> None:
    if (stored := stored_rows(weight)) is None:
        return
    count, width = stored.shape
    with torch.inference_mode(False):
        if stored.files is None:
            values = stored.read(range(1)).expand(count, width)
        elif (size := count * width * stored.dtype.itemsize) <= _FILE_BYTES:
            values = stored.read(range(count))
        else:
            mapping = _temporary_mapping(size)
            values = torch.frombuffer(mapping, dtype=stored.dtype).view(count, width)
            _mappings[values.data_ptr()] = mapping
            for rows in stored.ranges.values():
                values[rows.start : rows.stop] = stored.read(rows)
                mapping.madvise(mmap.MADV_DONTNEED)
        weight.__class__ = nn.Parameter
        weight.data = values.to(weight.device, weight.dtype)
    forget_stored(weight)


def _temporary_mapping(size: int) -> mmap.mmap:
    with tempfile.TemporaryFile(prefix="horovod-spark-ext-table-") as file:
        try:
            # A write to a mapping on a full disk kills the process, so the room is taken now.
            getattr(os, "posix_fallocate", lambda at, _, size: os.truncate(at, size))(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: a table of {size / 2**30:,.1f} GiB is loaded into a file in "
                f"{tempfile.gettempdir()}. Set TMPDIR to a larger disk.",
            ) from None
        return mmap.mmap(file.fileno(), size)
