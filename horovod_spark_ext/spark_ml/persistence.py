"""``save`` and ``load``, through Spark's own file system, so that they work wherever a Pipeline's do."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import posixpath
import re
import reprlib
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from pyspark.errors import AnalysisException
from pyspark.ml.util import (
    DefaultParamsReader,
    DefaultParamsWriter,
    MLReadable,
    MLReader,
    MLWritable,
    MLWriter,
)
from pyspark.sql import SparkSession
from typing_extensions import Self

from data_loaders.storage import urls
from horovod_spark_ext import internals
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.spark_ml.declaration import Declared
from horovod_spark_ext.stored_paths import MOVED

# Version 2 added the model's `_validation`.
# Version 3 changed the default of `raw_outputs`, matches inputs by name, and records what they held.
FORMAT_VERSION = 3
OBJECTS = "objects"
# These parameters belong to one cluster and may hold credentials, so they are neither saved nor tracked.
CONFIDENTIAL = ("store", "backend", "backend_env")

_KEY = "horovod_spark_ext"
_CHUNK_BYTES = 8 << 20
_MAX_JSON_CHARACTERS = 20_000
# What Spark's writers leave in a stage's folder: its data, markers, checksums and unfinished tasks' files.
_SAVED_FILE = re.compile(
    r"(.+/)?(_SUCCESS|_committed\w*|_started\w*|\.[^/]+\.crc|_temporary/.+)|.+/part-[^/]+"
)

# The folders of our stages, and of Spark's own stages, Pipelines and tuners.
_SAVED_FOLDER = re.compile(
    r"metadata|objects|weights|model\.keras|custom_objects|_temporary"
    r"|data|treesMetadata|stages|estimator|evaluator|bestModel|subModels|epm_.+"
)


class Saveable(Declared, MLWritable, MLReadable[Any]):
    """Plain parameters go in Spark's metadata, and the rest in files of their own."""

    @abstractmethod
    def _pack(self, objects: dict[str, Any]) -> dict[str, bytes]:
        """The parameters that JSON cannot hold, by name, as the contents of files."""

    @classmethod
    @abstractmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        """Undo ``_pack``."""

    def _saved_values(self) -> dict[str, Any]:
        return self._given(*(param.name for param in self.params if param.name not in CONFIDENTIAL))

    @classmethod
    def _from_version_2(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The parameters with which an object of format version 1 or 2 behaves as it did then."""
        return values

    def write(self) -> MLWriter:
        """Make a writer for this object. ``store``, ``backend`` and ``backend_env`` are left out.

        Returns:
            A writer whose ``save(path)`` raises FileExistsError if the path exists. After ``overwrite()`` it
            raises that only if the path holds something other than a saved stage.
        """
        return _Writer(self._save)

    @classmethod
    def read(cls) -> MLReader[Self]:
        """Make a reader for this class. Loading runs code from the saved files, so load only what you trust.

        Returns:
            A reader whose ``load(path)`` raises ValueError for another class, a newer format or changed
            files, and RuntimeError if the saved objects cannot be rebuilt here.
        """
        return _Reader(cls._load)

    def _save(self, path: str, spark: SparkSession, overwrite: bool) -> None:
        # Only pyspark's JVM writers check this, and its Python ones write into whatever is there.
        if not overwrite and _is_taken(spark, path):
            raise FileExistsError(
                f"Path {urls.redact(path)} already exists. Choose a new one, or replace an earlier save "
                "with write().overwrite().save(path)."
            )
        # Packing comes first, so that an object that cannot be saved does not destroy the earlier save.
        values = self._saved_values()
        plain = {name: value for name, value in values.items() if _is_plain(value)}
        files = self._pack({name: values[name] for name in values if name not in plain})
        if overwrite:
            _delete_save(spark, path, set(files))
        for name, data in files.items():
            _write_file(spark, f"{path}/{name}", data)
        digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        ours = {"format_version": FORMAT_VERSION, "python": platform.python_version(), "files": digests}
        # The metadata comes last, so that a save that was cut off does not load.
        DefaultParamsWriter.saveMetadata(self, path, internals.ml_context(spark), {_KEY: ours}, plain)

    @classmethod
    def _load(cls, path: str, spark: SparkSession) -> Self:
        metadata = DefaultParamsReader.loadMetadata(path, internals.ml_context(spark))
        saved, ours = metadata["class"], metadata.get(_KEY, {})
        check_version(f"The {saved} at {path}", ours.get("format_version"), FORMAT_VERSION)
        known = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
        module, _, name = saved.rpartition(".")
        # A user's subclass may have been saved from a script, under a name that means nothing here.
        if saved.startswith(f"{_KEY}.") and f"{MOVED.get(module, module)}.{name}" not in known:
            raise ValueError(f"{path} holds a {saved}, and {cls.__name__}.load cannot read that.")
        files = {name: _read_file(spark, f"{path}/{name}", digest) for name, digest in ours["files"].items()}
        try:
            objects = cls._unpack(files)
        except Exception as error:
            raise RuntimeError(
                f"The objects saved at {path} could not be rebuilt: {reprlib.repr(error)}. A class from a "
                "module must be importable here, and one from a script or notebook needs the Python that "
                f"saved it ({ours['python']}; this is {platform.python_version()})."
            ) from error
        instance = cls()
        internals.reset_uid(instance, metadata["uid"])
        values = {**metadata["paramMap"], **objects}
        if ours["format_version"] < 3:
            values = cls._from_version_2(values)
        return instance.setParams(**values)


class _Writer(MLWriter):
    def __init__(self, save: Callable[[str, SparkSession, bool], None]) -> None:
        super().__init__()
        self._save = save

    def save(self, path: str | os.PathLike[str]) -> None:
        self._save(os.fspath(path), self.sparkSession, self.shouldOverwrite)


class _Reader(MLReader[Any]):
    def __init__(self, load: Callable[[str, SparkSession], Any]) -> None:
        super().__init__()
        self._load = load

    def load(self, path: str | os.PathLike[str]) -> Any:
        return self._load(os.fspath(path), self.sparkSession)


def _is_plain(value: Any) -> bool:
    """Whether the value comes back from JSON as it is, and is small."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return False
    return len(text) <= _MAX_JSON_CHARACTERS and repr(json.loads(text)) == repr(value)


def _is_taken(spark: Any, path: str) -> bool:
    if not internals.is_connect(spark):
        fs, location = _locate(spark, path)
        return bool(fs.exists(location))
    # A Spark Connect client can learn that only by trying to write there.
    try:
        _write_nothing(spark, path, "error")
    except AnalysisException as error:
        if "already exists" not in str(error):
            raise
        return True
    return False


def _delete_save(spark: SparkSession, path: str, own_folders: set[str]) -> None:
    """Delete a saved stage, or what is left of a save that was cut off. Raise if ``path`` holds more."""
    names = _files_under(spark, path)
    is_stage = any(name.startswith("metadata/") for name in names)
    for name in names:
        folder, slash, _ = name.partition("/")
        is_known = not slash or folder in own_folders or (is_stage and _SAVED_FOLDER.fullmatch(folder))
        if not (is_known and _SAVED_FILE.fullmatch(name)):
            raise FileExistsError(
                f"overwrite() would delete {urls.redact(f'{path}/{name}' if name else path)}, which is no "
                "part of a saved model or estimator. Move it away, or save to another path."
            )
    # pyspark's own way needs the JVM, which a Spark Connect client does not have.
    if internals.is_connect(spark):
        _write_nothing(spark, path, "overwrite")
    else:
        fs, location = _locate(spark, path)
        fs.delete(location, True)


def _files_under(spark: Any, path: str) -> list[str]:
    """The paths of the files, from ``path`` on. If that is itself a file, its name is empty."""
    if internals.is_connect(spark):
        try:
            found = spark.read.load(path, "binaryFile", recursiveFileLookup=True).inputFiles()
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return []
        # Spark gives whole URLs, and only the server knows what a relative path is relative to.
        tail = posixpath.normpath("/" + urlsplit(path).path.lstrip("/")).rstrip("/") + "/"
        return [f"{unquote(urlsplit(url).path)}/".partition(tail)[2].rstrip("/") for url in found]
    fs, root = _locate(spark, path)
    if not fs.exists(root):
        return []
    listed, names = fs.listFiles(root, True), []
    while listed.hasNext():
        names.append(
            listed.next().getPath().toUri().getPath().removeprefix(root.toUri().getPath()).lstrip("/")
        )
    return names


def _locate(spark: Any, path: str) -> tuple[Any, Any]:
    """Hadoop's file system for a path, and the path in full."""
    location = internals.jvm(spark).org.apache.hadoop.fs.Path(path)
    fs = location.getFileSystem(internals.session_hadoop_configuration(spark))
    return fs, fs.makeQualified(location)


def _write_nothing(spark: SparkSession, path: str, mode: str) -> None:
    """With no rows there is no partition, so this leaves a folder with no file of data."""
    nothing = spark.range(0).selectExpr("id", "id AS part").write.partitionBy("part")
    nothing.option("partitionOverwriteMode", "static").parquet(path, mode=mode)


def _write_file(spark: SparkSession, path: str, data: bytes) -> None:
    starts = range(0, max(len(data), 1), _CHUNK_BYTES)
    chunks = [(start, bytearray(data[start : start + _CHUNK_BYTES])) for start in starts]
    # A task's rows travel in one message, whose size Spark limits.
    for first in range(0, len(chunks), 8):
        frame = spark.createDataFrame(chunks[first : first + 8], "start long, data binary")
        frame.write.parquet(path, mode="append" if first else "error", compression="uncompressed")


def _read_file(spark: SparkSession, path: str, digest: str) -> bytes:
    rows = spark.read.schema("start long, data binary").parquet(path).toLocalIterator()
    data = b"".join(chunk for _, chunk in sorted((row.start, bytes(row.data)) for row in rows))
    if hashlib.sha256(data).hexdigest() != digest:
        raise ValueError(f"{path} is not as it was saved: files in it are missing or changed.")
    return data
