"""Saves a nested state, with tensors and DTensors, as a run's checkpoint, and loads it on any workers.

A small state is one file of ``torch.save``. A large one, a sharded one or one with frozen weights is a folder
whose parts the ranks write side by side. Either holds only plain data, so loading it runs no code.
"""

from __future__ import annotations

import io
import itertools
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import IO, Any

import torch
from torch import nn
from torch.optim import Optimizer

from horovod_spark_ext.collectives import Collectives
from horovod_spark_ext.runs import parts, plain_data, uploads
from horovod_spark_ext.runs.plain_data import Fallback, Path, map_leaves
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.runs.spool import Spool
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.runtime.timing import spending
from horovod_spark_ext.torch.checkpoints import stored_tensors
from horovod_spark_ext.torch.checkpoints.state_trees import (
    as_plain_data,
    copied,
    leaves,
    stems_of,
)
from horovod_spark_ext.torch.checkpoints.stored_tensors import (
    StoredTensor,
    is_dense,
)
from horovod_spark_ext.torch.checkpoints.tensor_parts import (
    FROZEN_BYTES,
    PART_TENSOR_BYTES,
    Entry,
    PartWriter,
    entries_of,
    from_index,
    to_index,
    written_whole,
)
from horovod_spark_ext.torch.checkpoints.torch_files import load_file, read_plain, to_bytes
from horovod_spark_ext.torch.saving.tensor_files import is_sharded
from horovod_spark_ext.training.fit_state import STATE_KEY

_RANKS_KEY = f"{STATE_KEY}_ranks"
_KEPT_KEY = f"{STATE_KEY}_kept"

# A single file is built in memory, so a larger state is a folder.
_FOLDER_BYTES = 64 << 20
_MAPPED_BYTES = 2 * _FOLDER_BYTES


class StateStore:
    """One rank's access to the checkpoints of its run. All ranks make the same calls, but for the loads.

    The background thread only writes files. Whatever the ranks must agree on, they exchange in these calls.

    Args:
        run: The run.
        collectives: The fit's.
        optional: Keys of the state that a resumed fit can do without, and so may hold any object.
        pickles_copy: Whether the files for users hold the state's objects as ordinary pickles, where these
            are not plain data. Otherwise they hold them as a checkpoint does.

    Attributes:
        resumed: The checkpoint that the fit goes on from, which is empty for a new run. Its dicts and lists
            can be read and edited. Pass any value of it through a ``load`` method before it is used.
        kept: The states that outlive their checkpoints, by name, in the same form.

    Raises:
        ValueError: If the checkpoint holds anything that would run code.
    """

    def __init__(
        self,
        run: Run,
        collectives: Collectives,
        *,
        optional: Collection[str] = (),
        pickles_copy: bool = False,
    ) -> None:
        self._run, self._collectives = run, collectives
        self._optional, self._pickles_copy = optional, pickles_copy
        self._number, self._indices = run.resumed_number + 1, itertools.count()
        self._writer = PartWriter(collectives)
        self._unconfirmed: Callable[..., None] | None = None  # Commits the last folder.
        self._last_optional: dict[str, Any] = {}
        manifest = run.resumed_manifest()
        self._is_folder = manifest is not None
        stored = manifest.parts if manifest else []
        self._sizes = {stem: part.size for stem, part in parts.by_stem(stored).items()}
        self._reader = parts.PartReader(run.store, run.path(""), stored)
        self.resumed: dict[str, Any] = {}
        if manifest is not None:
            index = zlib.decompress(
                self._reader.read(manifest.index_stem, 0, self._sizes[manifest.index_stem])
            )
            self.resumed = from_index(**self._read(io.BytesIO(index)))
        elif run.resumes is not None:
            with run.open_checkpoint() as file:
                # A folder's copy or an earlier release's file may be large, and mapped pages can be freed.
                self.resumed = self._read(file, mmap=os.fstat(file.fileno()).st_size >= _MAPPED_BYTES)
        self.kept: dict[str, Any] = self.resumed.pop(_KEPT_KEY, {})
        self._own_states = self.resumed.pop(_RANKS_KEY, ())
        # The last checkpoint, if it is a folder and ends an epoch, until its plain copy has been written.
        ends_epoch = self._is_folder and not self.resumed.get(STATE_KEY, {}).get("step")
        self._uncopied = map_leaves(self.resumed, lambda _, each: each) if ends_epoch else None
        # Where the checkpoint has each frozen tensor. Tied weights go by their first name.
        self._frozen_paths = {
            each: path
            for path, each in reversed(leaves(self.resumed))
            if type(each) is StoredTensor and each.chunks and all(map(parts.is_frozen, stems_of(each)))
        }

    def _read(self, file: IO[bytes], *, mmap: bool = False) -> Any:
        if self._run.resumes_old_format:
            return load_file(file, weights_only=False, mmap=mmap)
        try:
            return read_plain(file, mmap=mmap)
        except pickle.UnpicklingError:
            raise ValueError(
                f"The checkpoint {self._run.resumes} of run {self._run.run_id!r} holds something other than "
                "plain data, which could run code, so it was not loaded. Remove it to go on from an earlier "
                "one, or choose another run_id."
            ) from None

    def load(
        self, saved: Any, like: Any = None, *, device: torch.device | None = None, mesh: Any = None
    ) -> Any:
        """Return a value of ``resumed`` or ``kept`` as it was saved, with new tensors.

        Args:
            saved: The value.
            like: The program's current version of it. A tensor takes the device and the sharding of its
                counterpart there, and functions, which no checkpoint holds, are taken from there.
            device: For the other tensors. By default they are whole and on the CPU.
            mesh: For those of the other tensors that were sharded, and are to be so again.
        """
        return plain_data.decode(saved, like, partial(self._load_leaf, device=device, mesh=mesh))

    def load_module(self, module: nn.Module, saved: Mapping[str, Any], *, strict: bool = True) -> None:
        """Load a module's state into its own tensors, so that no second copy of them is made."""
        own = module.state_dict()
        # An extra state is handed over and not copied, so it may have another type than the new module's.
        weights = {id(each) for key, each in own.items() if not key.endswith("_extra_state")}

        def fill(value: Any, like: Any) -> Any:
            return self._load_leaf(value, like, in_place=id(like) in weights)

        module.load_state_dict(plain_data.decode(saved, own, fill), strict=strict)

    def optimizer_state(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Return what to give an optimizer's ``load_state_dict``, sharded as its parameters are.

        A fresh optimizer's own state is empty, so it cannot say where the tensors belong.
        """
        own = [each for group in optimizer.param_groups for each in group["params"]]
        keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
        state = saved.get("state", {})
        like = {
            key: dict.fromkeys(state[key], parameter if parameter.ndim else None)
            for key, parameter in zip(keys, own, strict=False)
            if isinstance(state.get(key), dict)
        }
        return dict(
            self.load(saved, optimizer.state_dict() | {"state": like}, mesh=stored_tensors.mesh_of(own))
        )

    def load_departed(self, device: torch.device) -> list[Any]:
        """Before ``load_own``, return this rank's part of what ranks that are gone saved as ``own``."""
        rank, size = self._collectives.rank, self._collectives.size
        return [self.load(each, device=device) for each in list(self._own_states)[rank + size :: size]]

    def load_own(self, device: torch.device, like: Any = None) -> Any:
        """Return the ``own`` that this rank saved, as ``load`` does. It is None for a rank that is new."""
        states, self._own_states = self._own_states, ()
        if self._collectives.rank >= len(states):
            return None
        if isinstance(own := states[self._collectives.rank], bytes):  # Up to format version 4.
            own = self._read(io.BytesIO(own))
        return self.load(own, like, device=device)

    def _load_leaf(
        self,
        value: Any,
        like: Any,
        *,
        device: torch.device | None = None,
        mesh: Any = None,
        in_place: bool = False,
    ) -> Any:
        if not (isinstance(value, StoredTensor) or is_dense(value)):
            return value.to(device) if device is not None and torch.is_tensor(value) else value
        if is_dense(like) and tuple(like.shape) == tuple(value.shape):
            target = like if in_place else torch.empty_like(like.detach(), dtype=value.dtype)
        elif mesh is not None and isinstance(value, StoredTensor) and value.sharded_dim is not None:
            target = stored_tensors.empty_on(mesh, value)
        else:
            target = torch.empty(value.shape, dtype=value.dtype, device=device or "cpu")
        if is_sharded(value):  # It comes from `encode`, with the target's sharding.
            stored_tensors.local_values(target).copy_(stored_tensors.local_values(value))
            return target
        if isinstance(value, StoredTensor) and not self._reader.has(stems_of(value)):
            self._reader.close()
            self._reader = self._new_reader()
        stored_tensors.read_into(target, value, self._reader)
        # Hashing what was just read spares writing it again, also on another number of workers.
        if target.dtype == value.dtype and (path := self._frozen_paths.pop(value, None)) is not None:
            self._writer.note_frozen(path, value, target)
        return target

    def _new_reader(self) -> parts.PartReader:
        return parts.PartReader(self._run.store, self._run.path(""), self._run.list_parts())

    @spending("checkpoints")
    def save(
        self,
        state: Mapping[str, Any],
        own: Any = None,
        *,
        ends_epoch: bool,
        frozen: Collection[Path] = (),
        replicated: Collection[str] = (),
        keep: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """Add a checkpoint to the run. The tensors may change as soon as this returns.

        Args:
            state: Rank 0's is saved, with every rank's shards of its DTensors.
            own: What belongs to this rank alone, for ``load_own``.
            ends_epoch: Whether users get a plain copy of it.
            frozen: The paths of tensors that are likely to stay as they are. Each is compared with what the
                run holds, and written only if it differs.
            replicated: The keys whose tensors are equal on all ranks, so that any rank may write them.
            keep: For each name, the keys of ``state`` that become that entry of ``kept``.

        Raises:
            TypeError: If the state holds a kind of tensor that could be loaded only by running code.
        """
        keep = keep or {}
        if not self._run.store.saving_runs():
            for name, keys in keep.items():
                self._keep_locally(name, self.encode({key: state[key] for key in keys}))
            return
        data, own_data = self.encode(state), as_plain_data(own, ("this rank's state",), local=True)
        self._last_optional = {key: state[key] for key in self._optional if key in state}
        if (entries := self._plan(data, own_data, frozen, replicated)) is None:
            self.kept |= {name: copied({key: data[key] for key in keys}) for name, keys in keep.items()}
            self._write_file(state, data, own_data, ends_epoch)
        else:
            spool = self._new_spool()
            data = self._writer.store(data, entries, spool, replaces_frozen=True)
            self.kept |= {name: {key: data[key] for key in keys} for name, keys in keep.items()}
            self._write_folder(data, own_data, spool)
            self._uncopied = data if ends_epoch else None
        self._number += 1

    @spending("checkpoints")
    def keep(
        self,
        name: str,
        state: Mapping[str, Any],
        *,
        frozen: Collection[Path] = (),
        replicated: Collection[str] = (),
    ) -> None:
        """Make ``state`` an entry of ``kept``, which every later checkpoint holds. It raises as ``save``."""
        data = self.encode(state)
        if not self._run.store.saving_runs():
            self._keep_locally(name, data)
        elif (entries := self._plan(data, None, frozen, replicated)) is None:
            self.kept[name] = copied(data)
        else:
            spool = self._new_spool()
            self.kept[name] = self._writer.store(data, entries, spool, replaces_frozen=False)
            self._send(spool)

    def _keep_locally(self, name: str, data: dict[str, Any]) -> None:
        """With no run to write to, keep this rank's copy in memory, or on its disk if it is large."""
        self.forget(name)
        tensors = [each for _, each in leaves(data) if is_dense(each)]
        if sum(each.nbytes for each in tensors) < _FOLDER_BYTES and not any(map(is_sharded, tensors)):
            self.kept[name] = copied(data)
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self._reader.add_local(name, file)

        def append(piece: memoryview) -> tuple[str, int]:
            start = file.tell()
            file.write(piece)
            return name, start

        self.kept[name] = written_whole(data, append)

    def forget(self, name: str) -> None:
        """Drop an entry of ``kept``, if it is there. Its files go with the last checkpoint that holds it."""
        self.kept.pop(name, None)
        self._reader.drop_local(name)

    @spending("checkpoints")
    def wait(self) -> None:
        """Wait until every rank's parts are in the store. Call it before loading what this attempt kept."""
        if self._is_folder:
            uploads.finish()
            self._collectives.barrier()
            self._confirm()

    def finish(self, *, same_as: str | None = None) -> None:
        """End the fit: wait for its last checkpoint, and begin that one's plain copy if it is a folder.

        ``same_as`` names a file of the run that can serve as that copy, for the store to link or duplicate.
        """
        self.wait()
        self._reader.close()
        if self._uncopied is not None:
            self.write_file(self._run.checkpoint_name, self._uncopied, same_as=same_as)
            self._uncopied = None

    def close(self) -> None:
        """Close the files that were read. ``finish`` does so too."""
        self._reader.close()

    def write_file(self, name: str, saved: Mapping[str, Any], *, same_as: str | None = None) -> None:
        """Have rank 0 write an entry of ``kept`` to the run, in a file for ``torch.load``. ``wait`` first."""
        if self._collectives.rank != 0:
            return
        state = dict(saved)
        if self._pickles_copy:
            state = plain_data.decode(state | {key: None for key in self._last_optional if key in state})
            state |= {key: each for key, each in self._last_optional.items() if key in state}

        def write(file: IO[bytes]) -> None:
            with closing(self._new_reader()) as reader:
                stored_tensors.save_streaming(state, reader, file)

        self._run.write_stream(name, write, same_as=same_as)

    @property
    def is_folder(self) -> bool:
        """Whether the checkpoints are folders. One is complete only after the next save or ``wait``."""
        return self._is_folder

    def encode(self, state: Mapping[str, Any], fallback: Fallback = "compare") -> dict[str, Any]:
        """Return the state as the plain data that ``load`` takes. It raises as ``save``."""
        data = {}
        for key, each in state.items():
            try:
                data[key] = as_plain_data(
                    each, (key,), fallback="omit" if key in self._optional else fallback
                )
            except plain_data.UnstorableError:
                if key not in self._optional:
                    raise
                data[key] = as_plain_data(plain_data.Omitted(repr(key)), (key,))
        return data

    def _plan(
        self, data: dict[str, Any], own: Any, frozen: Collection[Path], replicated: Collection[str]
    ) -> list[Entry] | None:
        """Agree on the tensors that go into parts. None stands for a checkpoint that is one file."""
        self._reader.close()
        self._frozen_paths = {}
        if self._is_folder:
            uploads.finish()  # So the local disk holds one checkpoint at most.
        plan = None
        if self._collectives.rank == 0:
            tensors = {path: each for path, each in leaves(data) if is_dense(each)}
            extra = sum(each.nbytes for _, each in leaves(own) if is_dense(each)) * self._collectives.size
            extra += sum(each.nbytes for _, each in leaves(self.kept) if is_dense(each))
            if (
                self._is_folder
                or any(map(is_sharded, tensors.values()))
                or sum(each.nbytes for each in tensors.values()) + extra >= _FOLDER_BYTES
                or sum(tensors[path].nbytes for path in frozen if path in tensors) >= FROZEN_BYTES
            ):
                plan = list(entries_of(tensors, set(frozen), replicated))
        # No rank returns from a gather before all have reached it, and so have written their earlier parts.
        entries = self._collectives.allgather_object(plan)[0]
        self._confirm()
        self._is_folder = entries is not None
        return entries

    def _confirm(self) -> None:
        """Commit the last folder if no rank has, because none saw the others' parts in time."""
        commit, self._unconfirmed = self._unconfirmed, None
        if commit is not None and self._collectives.rank == 0:
            commit(is_due=True)

    def _write_file(self, state: Mapping[str, Any], data: dict[str, Any], own: Any, ends_epoch: bool) -> None:
        extras: dict[str, Any] = {_KEPT_KEY: self.kept} if self.kept else {}
        if not ends_epoch or own is not None:
            shares = self._collectives.allgather_object(to_bytes(own))
            if self._collectives.rank == 0:
                extras[_RANKS_KEY] = [
                    torch.load(io.BytesIO(each), "cpu", weights_only=True) for each in shares
                ]
        if self._collectives.rank == 0:
            is_pickled = self._pickles_copy and ends_epoch and plain_data.is_tagged(data)
            copy = to_bytes(dict(state), pickle_module=pickling) if is_pickled else None
            content = to_bytes(data | extras)
            self._run.write_checkpoint(content, ends_epoch=ends_epoch, number=self._number, copy=copy)

    def _new_spool(self) -> Spool:
        return Spool(self._run, self._number, self._collectives.rank, self._indices)

    def _write_folder(self, data: dict[str, Any], own: Any, spool: Spool) -> None:
        collectives = self._collectives
        if any(is_dense(each) and each.nbytes >= PART_TENSOR_BYTES for _, each in leaves(self.kept)):
            # These were kept while the checkpoints were single files.
            kept = (
                written_whole(self.kept, partial(spool.add, group=_KEPT_KEY))
                if collectives.rank == 0
                else None
            )
            self.kept = collectives.broadcast_object(kept or {})
        own_states = collectives.allgather_object(written_whole(own, partial(spool.add, group=_RANKS_KEY)))
        whole = data | {_KEPT_KEY: self.kept, _RANKS_KEY: own_states}
        index = ""
        if collectives.rank == 0:
            index, _ = spool.add(memoryview(zlib.compress(to_bytes(to_index(whole)), 1)), None)
        index = collectives.broadcast_object(index)
        self._send(spool)
        stems = {index}.union(*(stems_of(each) for _, each in leaves(whole) if type(each) is StoredTensor))
        sizes = {stem: self._sizes[stem] for stem in sorted(stems)}
        self._unconfirmed = partial(self._run.commit, self._number, index, sizes)
        self._unconfirmed()

    def _send(self, spool: Spool) -> None:
        spool.send()
        for sizes in self._collectives.allgather_object(spool.sizes):
            self._sizes |= sizes
