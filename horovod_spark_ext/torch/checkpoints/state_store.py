"""Saves a nested state, with tensors and DTensors, as a run's checkpoint, and loads it on any workers.

A small state is one file of ``torch.save``. A large one, a sharded one or one with frozen weights is a folder
whose parts the ranks write side by side. Either holds only plain data, so loading it runs no code.
"""

from __future__ import annotations

import io
import itertools
import math
import os
import pickle
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, NamedTuple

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
from horovod_spark_ext.torch.checkpoints.stored_tensors import (
    Chunk,
    Index,
    StoredTensor,
    is_dense,
    is_sharded,
)
from horovod_spark_ext.training.fit_state import STATE_KEY

_RANKS_KEY = f"{STATE_KEY}_ranks"
_KEPT_KEY = f"{STATE_KEY}_kept"

# A single file is built in memory, so a larger state is a folder.
_FOLDER_BYTES = 64 << 20
_MAPPED_BYTES = 2 * _FOLDER_BYTES
# Fewer frozen bytes than this cost less to write again than a folder's requests do.
_FROZEN_BYTES = 128 << 10
# A smaller tensor, such as an optimizer's count of steps, stays in a folder's index.
_PART_TENSOR_BYTES = 1 << 10


def frozen_keys(module: nn.Module, optimizers: Iterable[Optimizer] = ()) -> set[str]:
    """Name the untrained parameters and the large buffers in a module's ``state_dict``."""
    trained = {id(each) for one in optimizers for group in one.param_groups for each in group["params"]}

    def is_frozen(tensor: Any) -> bool:
        if isinstance(tensor, nn.Parameter):
            return not tensor.requires_grad or (bool(trained) and id(tensor) not in trained)
        return is_dense(tensor) and tensor.nbytes >= _FROZEN_BYTES

    return {key for key, each in module.state_dict(keep_vars=True).items() if is_frozen(each)}


def read_plain(file: IO[bytes], *, mmap: bool = False) -> Any:
    """Load a file of ``torch.save``. Raises ``pickle.UnpicklingError`` if that could run code."""
    # torch.load runs a TorchScript archive, and some releases run code in its format before zip.
    try:
        names = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        names = []
    file.seek(0)
    if not names or file.read(4) != b"PK\x03\x04" or any(name.endswith("constants.pkl") for name in names):
        raise pickle.UnpicklingError("It is not a file of torch.save.")
    file.seek(0)
    return _load_file(file, weights_only=True, mmap=mmap)


def _load_file(file: IO[bytes], *, weights_only: bool, mmap: bool) -> Any:
    # torch maps only a path, and a temporary file has no other.
    source = f"/dev/fd/{file.fileno()}" if mmap else file
    return torch.load(source, map_location="cpu", weights_only=weights_only, mmap=mmap)


class _Entry(NamedTuple):
    """A tensor that goes into parts, as rank 0 sees it."""

    path: Path
    shape: Index
    dtype: torch.dtype
    sharded_dim: int | None
    is_frozen: bool
    is_shared: bool  # Whether every rank has values of it to write.
    same_as: Path | None  # An earlier tensor with the same memory, as tied weights have.


@dataclass(frozen=True)
class _Frozen:
    """A frozen tensor that is in the store, and the hash of this rank's share of its values there."""

    stored: StoredTensor
    digest: bytes


class Alone(Collectives):
    """The collectives of a process that reads a checkpoint outside any fit."""

    name, rank, size, local_rank = "alone", 0, 1, 0

    def close(self) -> None:
        """It has no connections."""

    def _allreduce(self, tensor: Any, op: str) -> Any:
        return tensor

    def _allgather_bytes(self, data: bytes) -> Sequence[memoryview]:
        return [memoryview(data)]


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
        self._frozen: dict[Path, _Frozen] = {}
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
            self.resumed = _from_index(**self._read(io.BytesIO(index)))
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
            for path, each in reversed(_leaves(self.resumed))
            if type(each) is StoredTensor and each.chunks and all(map(parts.is_frozen, _stems(each)))
        }

    def _read(self, file: IO[bytes], *, mmap: bool = False) -> Any:
        if self._run.resumes_old_format:
            return _load_file(file, weights_only=False, mmap=mmap)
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
        if isinstance(value, StoredTensor) and not self._reader.has(_stems(value)):
            self._reader.close()
            self._reader = self._new_reader()
        stored_tensors.read_into(target, value, self._reader)
        # Hashing what was just read spares writing it again, also on another number of workers.
        if target.dtype == value.dtype and (path := self._frozen_paths.pop(value, None)) is not None:
            self._frozen[path] = _Frozen(value, stored_tensors.digest_of(self._share(path, target, True)))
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
        data, own_data = self.encode(state), _encode(own, ("this rank's state",), local=True)
        self._last_optional = {key: state[key] for key in self._optional if key in state}
        if (entries := self._plan(data, own_data, frozen, replicated)) is None:
            self.kept |= {name: _copied({key: data[key] for key in keys}) for name, keys in keep.items()}
            self._write_file(state, data, own_data, ends_epoch)
        else:
            spool = self._new_spool()
            data = self._store(data, entries, spool, replaces_frozen=True)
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
            self.kept[name] = _copied(data)
        else:
            spool = self._new_spool()
            self.kept[name] = self._store(data, entries, spool, replaces_frozen=False)
            self._send(spool)

    def _keep_locally(self, name: str, data: dict[str, Any]) -> None:
        """With no run to write to, keep this rank's copy in memory, or on its disk if it is large."""
        self.forget(name)
        tensors = [each for _, each in _leaves(data) if is_dense(each)]
        if sum(each.nbytes for each in tensors) < _FOLDER_BYTES and not any(map(is_sharded, tensors)):
            self.kept[name] = _copied(data)
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self._reader.add_local(name, file)

        def append(piece: memoryview) -> tuple[str, int]:
            start = file.tell()
            file.write(piece)
            return name, start

        self.kept[name] = _written_whole(data, append)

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
                data[key] = _encode(each, (key,), fallback="omit" if key in self._optional else fallback)
            except plain_data.UnstorableError:
                if key not in self._optional:
                    raise
                data[key] = _encode(plain_data.Omitted(repr(key)), (key,))
        return data

    def _plan(
        self, data: dict[str, Any], own: Any, frozen: Collection[Path], replicated: Collection[str]
    ) -> list[_Entry] | None:
        """Agree on the tensors that go into parts. None stands for a checkpoint that is one file."""
        self._reader.close()
        self._frozen_paths = {}
        if self._is_folder:
            uploads.finish()  # So the local disk holds one checkpoint at most.
        plan = None
        if self._collectives.rank == 0:
            tensors = {path: each for path, each in _leaves(data) if is_dense(each)}
            extra = sum(each.nbytes for _, each in _leaves(own) if is_dense(each)) * self._collectives.size
            extra += sum(each.nbytes for _, each in _leaves(self.kept) if is_dense(each))
            if (
                self._is_folder
                or any(map(is_sharded, tensors.values()))
                or sum(each.nbytes for each in tensors.values()) + extra >= _FOLDER_BYTES
                or sum(tensors[path].nbytes for path in frozen if path in tensors) >= _FROZEN_BYTES
            ):
                plan = list(_entries(tensors, set(frozen), replicated))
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
            shares = self._collectives.allgather_object(_to_bytes(own))
            if self._collectives.rank == 0:
                extras[_RANKS_KEY] = [
                    torch.load(io.BytesIO(each), "cpu", weights_only=True) for each in shares
                ]
        if self._collectives.rank == 0:
            is_pickled = self._pickles_copy and ends_epoch and plain_data.is_tagged(data)
            copy = _to_bytes(dict(state), pickle_module=pickling) if is_pickled else None
            content = _to_bytes(data | extras)
            self._run.write_checkpoint(content, ends_epoch=ends_epoch, number=self._number, copy=copy)

    def _new_spool(self) -> Spool:
        return Spool(self._run, self._number, self._collectives.rank, self._indices)

    def _share(self, path: Path, tensor: Any, is_shared: bool) -> Iterator[tuple[Index, torch.Tensor]]:
        """Yield the boxes of a tensor that are this rank's to write."""
        rank, size = self._collectives.rank, self._collectives.size
        first = zlib.crc32(repr(path).encode())
        for index, box in enumerate(stored_tensors.own_boxes(tensor), first):
            if is_sharded(tensor) or rank == (index % size if is_shared else 0):
                yield box

    def _store(
        self, data: dict[str, Any], entries: Sequence[_Entry], spool: Spool, *, replaces_frozen: bool
    ) -> dict[str, Any]:
        """Spool this rank's share of the tensors, and return rank 0's state with stand-ins for them."""
        gather, tensors = self._collectives.allgather_object, dict(_leaves(data))
        distinct = [each for each in entries if each.same_as is None]

        def share(entry: _Entry) -> Iterator[tuple[Index, torch.Tensor]]:
            if self._collectives.rank != 0 and not entry.is_shared:
                return iter(())
            if tuple(getattr(tensors.get(entry.path), "shape", [None])) != entry.shape:
                raise ValueError(
                    f"The state {plain_data.describe(entry.path)} has the shape {entry.shape} on rank 0, and "
                    f"another or none on rank {self._collectives.rank}. It must be the same on all ranks."
                )
            return self._share(entry.path, tensors[entry.path], entry.is_shared)

        digests = {each.path: stored_tensors.digest_of(share(each)) for each in distinct if each.is_frozen}
        known = {path: self._frozen[path] for path in digests if path in self._frozen}
        own_matches = {path for path, each in known.items() if each.digest == digests[path]}
        unchanged = set.intersection(*gather(own_matches))
        stored = {
            each.path: known[each.path].stored
            for each in distinct
            if each.path in unchanged and known[each.path].stored.shape == each.shape
        }
        new = [each for each in distinct if each.path not in stored]
        chunks: dict[Path, list[Chunk]] = {}
        # A tensor that has changed is likely to change again, and should not keep a frozen part alive.
        for entry in sorted(new, key=lambda each: (each.is_frozen, each.path in known)):
            group = entry.path[0], entry.path in known
            for offsets, values in share(entry):
                place = spool.add(stored_tensors.bytes_of(values), group, is_frozen=entry.is_frozen)
                chunks.setdefault(entry.path, []).append(Chunk(offsets, tuple(values.shape), *place))
        planned = {each.path for each in entries}
        skeleton = None
        if self._collectives.rank == 0:
            skeleton = map_leaves(data, lambda path, each: None if path in planned else _copied_leaf(each))
        shares = gather((chunks, skeleton))
        for path, shape, dtype, sharded_dim, *_ in new:
            found = tuple(each for theirs, _ in shares for each in theirs.get(path, ()))
            if sum(math.prod(each.sizes) for each in found) != math.prod(shape):
                raise ValueError(f"The ranks' shards of {plain_data.describe(path)} do not make up a tensor.")
            stored[path] = StoredTensor(shape, dtype, found, sharded_dim)
        frozen = {path: _Frozen(stored[path], digest) for path, digest in digests.items()}
        self._frozen = frozen if replaces_frozen else self._frozen | frozen
        return dict(
            _with_values(shares[0][1], {each.path: stored[each.same_as or each.path] for each in entries})
        )

    def _write_folder(self, data: dict[str, Any], own: Any, spool: Spool) -> None:
        collectives = self._collectives
        if any(is_dense(each) and each.nbytes >= _PART_TENSOR_BYTES for _, each in _leaves(self.kept)):
            # These were kept while the checkpoints were single files.
            kept = (
                _written_whole(self.kept, partial(spool.add, group=_KEPT_KEY))
                if collectives.rank == 0
                else None
            )
            self.kept = collectives.broadcast_object(kept or {})
        own_states = collectives.allgather_object(_written_whole(own, partial(spool.add, group=_RANKS_KEY)))
        whole = data | {_KEPT_KEY: self.kept, _RANKS_KEY: own_states}
        index = ""
        if collectives.rank == 0:
            index, _ = spool.add(memoryview(zlib.compress(_to_bytes(_to_index(whole)), 1)), None)
        index = collectives.broadcast_object(index)
        self._send(spool)
        stems = {index}.union(*(_stems(each) for _, each in _leaves(whole) if type(each) is StoredTensor))
        sizes = {stem: self._sizes[stem] for stem in sorted(stems)}
        self._unconfirmed = partial(self._run.commit, self._number, index, sizes)
        self._unconfirmed()

    def _send(self, spool: Spool) -> None:
        spool.send()
        for sizes in self._collectives.allgather_object(spool.sizes):
            self._sizes |= sizes


def _encode(value: Any, path: Path, *, fallback: Fallback = "compare", local: bool = False) -> Any:
    def is_leaf(each: Any) -> bool:
        if isinstance(each, nn.UninitializedParameter | nn.UninitializedBuffer):
            return False
        return isinstance(each, torch.Tensor | torch.dtype | torch.device | torch.Size)

    def plain(inner: Path, each: Any) -> Any:
        if not isinstance(each, torch.Tensor):
            return each
        if is_sharded(each):
            return stored_tensors.local_values(each) if local else each.detach()
        if type(each) in torch.serialization.get_safe_globals() and type(each) is not nn.Parameter:
            return each.detach()
        if type(each).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise plain_data.UnstorableError(
                f"The state {plain_data.describe(inner)} is a {type(each).__name__}, which a checkpoint "
                "could load only by running code. In a module that the workers import, pass its class to "
                "torch.serialization.add_safe_globals."
            )
        values = each.detach()  # This also drops its attributes, which may be any objects.
        return values if type(values) is torch.Tensor else values.as_subclass(torch.Tensor)

    return map_leaves(plain_data.encode(value, path, is_leaf=is_leaf, fallback=fallback), plain, path)


def _entries(
    tensors: Mapping[Path, Any], frozen: Collection[Path], replicated: Collection[str]
) -> Iterator[_Entry]:
    first: dict[tuple[Any, ...], Path] = {}
    for path, tensor in tensors.items():
        is_frozen, values = path in frozen, stored_tensors.local_values(tensor)
        if is_frozen or is_sharded(tensor) or tensor.nbytes >= _PART_TENSOR_BYTES:
            memory = values.device, values.data_ptr(), tensor.shape, values.stride(), values.dtype
            original = first.setdefault(memory, path) if values.numel() else path
            is_shared = is_frozen or is_sharded(tensor) or path[0] in replicated
            same_as = None if original == path else original
            dim = stored_tensors.sharded_dim(tensor)
            yield _Entry(path, tuple(tensor.shape), tensor.dtype, dim, is_frozen, is_shared, same_as)


def _written_whole(data: Any, write: Callable[[memoryview], tuple[str, int]]) -> Any:
    """Replace the large tensors in this rank's ``data``. ``write`` returns where it has put some bytes."""

    def store(path: Path, value: Any) -> Any:
        if not is_dense(value) or (value.nbytes < _PART_TENSOR_BYTES and not is_sharded(value)):
            return _copied_leaf(value)
        chunks = tuple(
            Chunk(offsets, tuple(box.shape), *write(stored_tensors.bytes_of(box)))
            for offsets, box in stored_tensors.own_boxes(value, with_replicas=True)
        )
        return StoredTensor(tuple(value.shape), value.dtype, chunks, stored_tensors.sharded_dim(value))

    return map_leaves(data, store)


def _leaves(data: Any) -> list[tuple[Path, Any]]:
    found: list[tuple[Path, Any]] = []
    map_leaves(data, lambda path, each: found.append((path, each)))
    return found


def _stems(tensor: StoredTensor) -> set[str]:
    return {chunk.stem for chunk in tensor.chunks}


def _copied(data: Any) -> Any:
    return map_leaves(data, lambda _, each: _copied_leaf(each))


def _copied_leaf(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


def _with_values(data: Any, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Put values into plain data at their paths, where it has None."""
    if type(data) in (list, tuple):
        return type(data)(_with_values(each, values, (*path, index)) for index, each in enumerate(data))
    if isinstance(data, dict):
        data.update({key: _with_values(each, values, (*path, key)) for key, each in data.items()})
    return values.get(path) if data is None else data


def _to_index(state: dict[str, Any]) -> dict[str, Any]:
    """Describe a folder as plain data: its state, and for each stored tensor the paths that it has there."""
    tensors: dict[StoredTensor, list[Path]] = {}

    def note(path: Path, value: Any) -> Any:
        if type(value) is not StoredTensor:
            return value
        tensors.setdefault(value, []).append(path)
        return None

    skeleton = map_leaves(state, note)
    described = [
        (paths, each.shape, each.dtype, list(map(tuple, each.chunks)), each.sharded_dim)
        for each, paths in tensors.items()
    ]
    return {"state": skeleton, "tensors": described}


def _from_index(state: dict[str, Any], tensors: Iterable[Any]) -> dict[str, Any]:
    stored: dict[Path, StoredTensor] = {}
    for paths, shape, dtype, chunks, sharded_dim in tensors:
        stored |= dict.fromkeys(
            paths, StoredTensor(shape, dtype, tuple(map(Chunk._make, chunks)), sharded_dim)
        )
    return dict(_with_values(state, stored))


def _to_bytes(data: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(data, buffer, **options)
    return buffer.getvalue()
