"""`dataset_idx`: small numbers that stand for staged datasets within this process."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from horovod_spark_ext.staging.column_spec import ColumnSpec
from horovod_spark_ext.stores import Store, data_paths

Properties = tuple[int, int, dict[str, dict[str, Any]], float]


@dataclass(frozen=True)
class Binding:
    """What a handle stands for once its data is staged."""

    prefix_path: str
    name: str
    folders: dict[str, str]  # The cache's own, by split.
    properties: Properties
    specs: tuple[ColumnSpec, ...]
    plan_digest: str
    validation: float | str | None  # How the rows were split.
    frame_columns: tuple[str, ...]  # Staged or not.
    query: dict[str, Any] = field(default_factory=dict)

    def origin(self) -> dict[str, Any]:
        """What a run records, so that it can find these rows again and tell another frame from theirs."""
        return {"name": self.name, "plan": self.plan_digest, "query": self.query}


@dataclass
class Handle:
    idx: int
    owner: tuple[str, ...]
    holders: int = 0
    binding: Binding | None = None


_lock = threading.Lock()
_handles: dict[int, Handle] = {}
_open_blocks: list[tuple[int, int, str]] = []  # Thread, handle and store of each open prepare_data.


def get_dataset_properties(dataset_idx: int) -> Properties:
    """`(train_rows, val_rows, metadata, avg_row_size)` for a handle from `prepare_data`.

    The size is in uncompressed bytes. A handle stays valid after its block, until another frame takes it.
    """
    handle = _handles.get(dataset_idx)
    if handle is None or handle.binding is None:
        raise ValueError(
            f"dataset_idx={dataset_idx!r} stands for no dataset in this process. Use the value that "
            "`with prepare_data(...) as dataset_idx` gives."
        )
    train_rows, val_rows, metadata, row_size = handle.binding.properties
    return train_rows, val_rows, {name: dict(entry) for name, entry in metadata.items()}, row_size


def clear_training_cache() -> None:
    """Forgets every handle that is not in use, and which frame objects were staged. Deletes no files."""
    from horovod_spark_ext.staging.identity import forget_frames

    forget_frames()
    with _lock:
        for handle in [handle for handle in _handles.values() if not handle.holders]:
            del _handles[handle.idx]
            data_paths.unbind(handle.idx)


@contextlib.contextmanager
def hold(owner: tuple[str, ...]) -> Iterator[Handle]:
    """The owner's handle if it still has one, else the lowest that nobody holds."""
    with _lock:
        handle = next((handle for handle in _handles.values() if handle.owner == owner), None)
        if handle is None:
            idx = next(i for i in itertools.count() if i not in _handles or not _handles[i].holders)
            handle = _handles[idx] = Handle(idx, owner)
            data_paths.unbind(idx)
        handle.holders += 1
    try:
        yield handle
    finally:
        with _lock:
            handle.holders -= 1


def bind(handle: Handle, binding: Binding) -> None:
    with _lock:
        handle.binding = binding
        data_paths.bind(handle.idx, binding.prefix_path, binding.folders)


def binding_of(store: Store, dataset_idx: int | None) -> Binding | None:
    handle = None if dataset_idx is None else _handles.get(dataset_idx)
    binding = handle.binding if handle else None
    return binding if binding and binding.prefix_path == store.prefix_path else None


@contextlib.contextmanager
def open_block(store: Store, dataset_idx: int) -> Iterator[None]:
    """Makes this the handle that `fit_on_parquet` uses when it is given none."""
    block = (threading.get_ident(), dataset_idx, store.prefix_path)
    with _lock:
        _open_blocks.append(block)
    try:
        yield
    finally:
        with _lock:
            del _open_blocks[max(i for i, other in enumerate(_open_blocks) if other is block)]


def innermost(store: Store) -> int | None:
    """The handle of this thread's innermost `prepare_data` on the store, else of the only open one."""
    with _lock:
        blocks = [(thread, idx) for thread, idx, prefix in _open_blocks if prefix == store.prefix_path]
    own = [idx for thread, idx in blocks if thread == threading.get_ident()]
    others = sorted({idx for _, idx in blocks})
    if not own and len(others) > 1:
        raise ValueError(
            f"Other threads have prepared the datasets {others} on {store!r}. Choose with dataset_idx."
        )
    return own[-1] if own else next(iter(others), None)
