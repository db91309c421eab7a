"""``save`` and ``load``: what goes into a stage's files and metadata, and how it comes back."""

from __future__ import annotations

import json
import os
import platform
import re
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from pyspark.ml.util import BaseReadWrite, MLReadable, MLReader, MLWritable, MLWriter
from pyspark.sql import SparkSession
from typing_extensions import Self

from horovod_spark_ext import internals
from horovod_spark_ext.runs.blobs import Blob, LocalFolder, MemoryBlob
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.spark_ml.declaration import Declared, title_of
from horovod_spark_ext.spark_ml.saving import horovod_saves
from horovod_spark_ext.spark_ml.saving.saved_folder import SavedFolder
from horovod_spark_ext.stored_paths import MOVED

# Version 2 added the model's `_validation`.
# Version 3 changed the default of `raw_outputs`, matches inputs by name, and records what they held.
# Version 4 gave each chunk its file's digest, and moved tensors that have attributes into the weights.
# Version 5 has the tensors of PyTorch and Lightning in safetensors files.
# Version 6 added `_learnt`, and outputs of text and of arrays.
# Version 7 added the files of embedding tables.
FORMAT_VERSION = 7
OBJECTS = "objects"
# These parameters belong to one cluster and may hold credentials, so they are neither saved nor tracked.
CONFIDENTIAL = ("store", "backend", "backend_env")

_KEY = "horovod_spark_ext"
# The pickled name by which cloudpickle asks for the class of a code object.
_CODE = b"\x8c\x08CodeType"
_TENSOR_FILE = re.compile(r"(weights|tensors|optimizer)(-\d+)?|table-\d+-\d+")
_MAX_JSON_CHARACTERS = 20_000


class Saveable(Declared, MLWritable, MLReadable[Any]):
    """Plain parameters go in Spark's metadata, and the rest in files of their own."""

    @abstractmethod
    def _pack(self, objects: dict[str, Any]) -> Mapping[str, bytes | Blob]:
        """The parameters that JSON cannot hold, by name, as the contents of files."""

    @classmethod
    @abstractmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        """Undo ``_pack``."""

    @classmethod
    def _unpack_files(cls, files: Mapping[str, Blob], version: int) -> dict[str, Any]:
        """The same from local files, which a framework need not read whole or at once."""
        return cls._unpack({name: blob.read() for name, blob in files.items()})

    def _saved_values(self) -> dict[str, Any]:
        return self._given(*(param.name for param in self.params if param.name not in CONFIDENTIAL))

    @classmethod
    def _from_version_2(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The parameters with which an object of format version 1 or 2 behaves as it did then."""
        return values

    def write(self) -> MLWriter:
        """Make a writer for this object. ``store``, ``backend`` and ``backend_env`` are left out.

        Where Spark has no connector for a bucket, fsspec writes there, with keys from the environment and not
        from a store. A save that is killed may leave a hidden ``.<name>.new-*`` folder, which can be deleted.
        If the path is then gone, ``.<name>.old-*`` is the earlier save.

        Returns:
            A writer whose ``save(path)`` raises FileExistsError if the path exists. After ``overwrite()`` it
            raises that only if the path holds something other than a saved stage. A save that fails
            leaves the path as it was.
        """
        return _Writer(self._save)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Make a reader for this class. Loading runs code from the saved files, so load only what you trust.

        A model's reader also opens what ``horovod.spark`` 0.28 saved. With no Spark session, the path is read
        through fsspec, and no JVM is started.

        Returns:
            A reader whose ``load(path)`` raises ValueError for another class, a newer format or changed
            files, and RuntimeError if the saved objects cannot be rebuilt here.
        """
        return _Reader(cls._load)

    def _save(self, path: str, spark: SparkSession | None, overwrite: bool) -> None:
        values = self._saved_values()
        plain = {name: value for name, value in values.items() if _is_plain(value)}
        packed = self._pack({name: values[name] for name in values if name not in plain})
        files = {
            name: each if isinstance(each, Blob) else MemoryBlob.of(each) for name, each in packed.items()
        }
        digests = {name: blob.sha256 for name, blob in files.items()}
        ours = {"format_version": FORMAT_VERSION, "python": platform.python_version(), "files": digests}
        metadata = internals.ml_metadata(self, spark, {_KEY: ours}, plain)
        SavedFolder.at(spark, path).save(files, metadata, overwrite=overwrite)

    @classmethod
    def _load(cls, path: str, spark: SparkSession | None) -> Self:
        folder = SavedFolder.at(spark, path)
        metadata, instance = folder.read_metadata(), cls()
        internals.reset_uid(instance, metadata["uid"])
        if _KEY not in metadata:
            values = horovod_saves.saved_values(cls, path, metadata)
            return instance.setParams(**cls._from_version_2(values))
        saved, ours = metadata["class"], metadata[_KEY]
        check_version(f"The {saved} at {path}", ours.get("format_version"), FORMAT_VERSION)
        known = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
        module, _, name = saved.rpartition(".")
        # A user's subclass may have been saved from a script, under a name that means nothing here.
        if saved.startswith(f"{_KEY}.") and f"{MOVED.get(module, module)}.{name}" not in known:
            raise ValueError(f"{path} holds a {saved}, and {title_of(cls)}.load cannot read that.")
        local = LocalFolder()
        files = {name: folder.read(name, digest, local) for name, digest in ours["files"].items()}
        _refuse_foreign_bytecode(path, ours["python"], files)
        try:
            objects = cls._unpack_files(files, ours["format_version"])
        except Exception as error:
            raise RuntimeError(
                f"The objects saved at {path} could not be rebuilt: {reprlib.repr(error)}. A class from a "
                "module must be importable here, and one from a script or notebook needs the Python that "
                f"saved it ({ours['python']}; this is {platform.python_version()})."
            ) from error
        values = {**metadata["paramMap"], **objects}
        if ours["format_version"] < 3:
            values = cls._from_version_2(values)
        return instance.setParams(**values)


class _OptionalSession(BaseReadWrite):
    """Spark's own readers and writers need a session."""

    _chosen: SparkSession | None = None

    def session(self, sparkSession: SparkSession) -> Self:
        self._chosen = sparkSession
        return super().session(sparkSession)

    def _session_or_none(self) -> SparkSession | None:
        return self._chosen or internals.session_for_files()


class _Writer(_OptionalSession, MLWriter):
    def __init__(self, save: Callable[[str, SparkSession | None, bool], None]) -> None:
        super().__init__()
        self._save = save

    def save(self, path: str | os.PathLike[str]) -> None:
        self._save(os.fspath(path), self._session_or_none(), self.shouldOverwrite)


class _Reader(_OptionalSession, MLReader[Any]):
    def __init__(self, load: Callable[[str, SparkSession | None], Any]) -> None:
        super().__init__()
        self._load = load

    def load(self, path: str | os.PathLike[str]) -> Any:
        return self._load(os.fspath(path), self._session_or_none())


def _refuse_foreign_bytecode(path: str, python: str, files: Mapping[str, Blob]) -> None:
    """From 3.11 on, Python unpickles another version's bytecode without an error, and may crash on it."""
    own = platform.python_version()
    pickles = (blob.read() for name, blob in files.items() if not _TENSOR_FILE.fullmatch(name))
    if python.split(".")[:2] != own.split(".")[:2] and any(_CODE in data for data in pickles):
        raise RuntimeError(
            f"The objects saved at {path} hold code from a script or notebook, which needs the Python that "
            f"saved it ({python}; this is {own}). Load them there, and carry the weights over."
        )


def _is_plain(value: Any) -> bool:
    """Whether the value comes back from JSON as it is, and is small."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return len(text) <= _MAX_JSON_CHARACTERS and repr(json.loads(text)) == repr(value)
