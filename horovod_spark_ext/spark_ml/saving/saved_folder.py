"""The folder of a saved stage, on Spark's own file system, so that it may be wherever a Pipeline's may.

Each of a stage's files is a subfolder of Parquet parts. They go through the JVM one at a time, because its
heap may be smaller than the network. Without a session, or Spark's connector, fsspec reaches the folder.
"""

from __future__ import annotations

import json
import posixpath
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import AnalysisException
from pyspark.ml.util import DefaultParamsReader

from data_loaders.storage import files, urls
from horovod_spark_ext import extras, internals
from horovod_spark_ext.runs.blobs import Blob, Folder, temporary_path

_METADATA = "metadata"
_PLAIN_TEXT = re.compile(r"part-[\w-]+(\.txt)?")
_CHUNK_BYTES = 8 << 20
# A Spark Connect server holds about ten copies of a part while it writes one.
_PART_BYTES = 2 * _CHUNK_BYTES
# It reads a file only whole. A part had up to 64 MB before version 4, and horovod.spark's has any size.
_MAX_FETCHED_BYTES = 72 << 20
_SCHEMA = pa.schema([("start", pa.int64()), ("data", pa.binary()), ("sha256", pa.string())])
# These move a folder in one step. An object store copies it file by file, but shows a file only when whole.
_RENAMING_SCHEMES = ("file", "hdfs", "viewfs")
# Hadoop's errors for a scheme that it does not know, and for one whose jar is missing.
_NO_CONNECTOR = re.compile(r"No FileSystem for scheme|Class \S+FileSystem\S* not found")

# What Spark's writers leave in a stage's folder: its data, markers, checksums and unfinished tasks' files.
_SAVED_FILE = re.compile(
    r"(.+/)?(_SUCCESS|_committed\w*|_started\w*|\.[^/]+\.crc|_temporary/.+)|.+/part-[^/]+"
)

# The folders of our stages, and of Spark's own stages, Pipelines and tuners.
_SAVED_FOLDER = re.compile(
    r"metadata|objects|params|(weights|tensors|optimizer)(-\d+)?|model\.keras|custom_objects|_temporary"
    r"|table-\d+-\d+|data|treesMetadata|stages|estimator|evaluator|bestModel|subModels|epm_.+"
)


class SavedFolder(ABC):
    """Writes a stage's files whole or not at all, and reads them back."""

    def __init__(self, spark: Any, path: str) -> None:
        self._spark, self._path = spark, path

    @staticmethod
    def at(spark: Any, path: str) -> SavedFolder:
        if spark is None:
            return _FsspecFolder(spark, path)
        try:
            if not internals.is_connect(spark):
                return _HadoopFolder(spark, path)
            folder = _ConnectFolder(spark, path)
            if not urls.is_local(path):
                folder.files_in(_METADATA)  # Only a query shows which connectors the server has.
            return folder
        except Exception as error:  # Its class differs between classic Spark and Connect, and by version.
            if not _NO_CONNECTOR.search(str(error)):
                raise
        return _FsspecFolder(spark, path)

    def save(self, contents: Mapping[str, Blob], metadata: str, *, overwrite: bool) -> None:
        """Write each file, a part at a time. A failure leaves what was there before."""
        is_taken = self.is_taken()
        if is_taken and not overwrite:
            raise FileExistsError(
                f"Path {urls.redact(self._path)} already exists. Choose a new one, or replace an earlier "
                "save with write().overwrite().save(path)."
            )
        earlier = self.files_in("") if is_taken else None
        self._check_replaceable(earlier or [], contents)
        with self._replacing(earlier, [_METADATA, *contents]) as folder:
            for name, blob in contents.items():
                with blob.as_file() as file:
                    for part in _parts(file, blob):
                        folder.add_part(name, part)
            # The metadata comes last, so that a save that was cut off does not load.
            folder.add_text(_METADATA, metadata)

    def read_metadata(self) -> Any:
        """Read any stage's metadata. Spark would take the path for a glob, and hold the text in its heap."""
        for part in self.files_in(_METADATA):
            if _PLAIN_TEXT.fullmatch(part) and (text := self.fetch(f"{_METADATA}/{part}")):
                return json.loads(text)
        return self._metadata_from_spark()

    def _metadata_from_spark(self) -> Any:
        # Spark undoes a compression that its settings have applied, or says what is missing.
        return DefaultParamsReader.loadMetadata(self._path, internals.ml_context(self._spark))

    def read(self, name: str, digest: str, target: Folder) -> Blob:
        """Copy the file that has this SHA-256 to ``target``, a part at a time."""

        def write(path: Path) -> None:
            with path.open("wb") as file:
                # An overwrite that was cut off has left parts of another save. Before version 4, none had a
                # digest.
                if not self._copy_chunks(name, digest, file):
                    self._copy_chunks(name, None, file)

        if (blob := target.add(name, write)).sha256 != digest:
            raise ValueError(
                f"{urls.redact(self._path)}/{name} is not as it was saved: parts are missing or changed."
            )
        return blob

    def _copy_chunks(self, name: str, digest: str | None, file: BinaryIO) -> bool:
        """Write the chunks that have this digest at their places, and tell whether there were any."""
        is_found = False
        for part in (each for each in self.files_in(name) if each.startswith("part-")):
            content, rows = self.fetch(f"{name}/{part}"), []
            with suppress(pa.ArrowException, OSError):  # The digest shows whether a damaged part was needed.
                rows = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False).to_pylist()
            for row in (each for each in rows if each.get("sha256") == digest):
                file.seek(row["start"])
                file.write(row["data"])
                is_found = True
        return is_found

    def _check_replaceable(self, names: Collection[str], own_folders: Collection[str]) -> None:
        """Raise unless these files are a saved stage, or what is left of a save that was cut off."""
        is_stage = any(name.startswith(f"{_METADATA}/") for name in names)
        for name in names:
            folder, slash, _ = name.partition("/")
            is_known = not slash or folder in own_folders or (is_stage and _SAVED_FOLDER.fullmatch(folder))
            if not (is_known and _SAVED_FILE.fullmatch(name)):
                raise FileExistsError(
                    f"overwrite() would delete {urls.redact(self._inner(name))}, which is no part of a saved "
                    "model or estimator. Move it away, or save to another path."
                )

    @contextmanager
    def _replacing(self, earlier: list[str] | None, own_folders: Collection[str]) -> Iterator[SavedFolder]:
        """Yield where to write. ``earlier`` lists the files that are there, or is None for a new path.

        The new parts go beside the earlier ones, so whichever metadata is read, its parts are all there.
        """
        try:
            yield self
        except BaseException:
            with suppress(Exception):  # Spark may be gone, and the first error says why.
                if earlier is None:
                    self.delete("")
                else:
                    added = set(self.files_in("")).difference(earlier)
                    self._delete_files(added, {name.partition("/")[0] for name in earlier})
            raise
        self._delete_files(earlier or [], own_folders)

    def _delete_files(self, names: Collection[str], kept_folders: Collection[str]) -> None:
        """Delete the files, the metadata first, and with them each of their folders that is not kept."""
        doomed = {name if (top := name.partition("/")[0]) in kept_folders else top for name in names}
        for name in sorted(doomed, key=lambda name: not name.startswith(_METADATA)):
            self.delete(name)

    def _inner(self, name: str) -> str:
        return f"{self._path}/{name}" if name else self._path

    @abstractmethod
    def is_taken(self) -> bool:
        """Whether the path exists. If it does not, this may create it."""

    @abstractmethod
    def files_in(self, folder: str) -> list[str]:
        """The paths of the files, from a subfolder on. If that is itself a file, its name is empty."""

    @abstractmethod
    def fetch(self, name: str) -> bytes: ...

    @abstractmethod
    def add_part(self, folder: str, part: pa.Table) -> None: ...

    @abstractmethod
    def add_text(self, folder: str, line: str) -> None: ...

    @abstractmethod
    def delete(self, name: str) -> None:
        """Delete a file, or a folder with all that it holds."""


def _parts(path: Path, blob: Blob) -> Iterator[pa.Table]:
    end = max(blob.size, 1)
    with path.open("rb") as file:
        for first in range(0, end, _PART_BYTES):
            starts = range(first, min(first + _PART_BYTES, end), _CHUNK_BYTES)
            chunks = [file.read(_CHUNK_BYTES) for _ in starts]
            yield pa.table([starts, chunks, [blob.sha256] * len(starts)], schema=_SCHEMA)


class _UploadedFolder(SavedFolder):
    """A folder to which this host sends each part, as a temporary file."""

    def add_part(self, folder: str, part: pa.Table) -> None:
        with temporary_path() as file:
            pq.write_table(part, file, compression="none", use_dictionary=False, write_statistics=False)
            self._upload(file, f"{folder}/part-{uuid.uuid4()}.parquet")

    def add_text(self, folder: str, line: str) -> None:
        with temporary_path() as file:
            file.write_text(f"{line}\n", encoding="utf-8")
            self._upload(file, f"{folder}/part-{uuid.uuid4()}.txt")

    @abstractmethod
    def _upload(self, file: Path, name: str) -> None: ...


class _HadoopFolder(_UploadedFolder):
    """Classic Spark's JVM is on this host, so Hadoop streams each part from or to a temporary file."""

    def __init__(self, spark: Any, path: str) -> None:
        super().__init__(spark, path)
        self._new_path = internals.jvm(spark).org.apache.hadoop.fs.Path
        self._fs = self._new_path(path).getFileSystem(internals.session_hadoop_configuration(spark))
        self.root = self._fs.makeQualified(self._new_path(path))

    @contextmanager
    def _replacing(self, earlier: list[str] | None, own_folders: Collection[str]) -> Iterator[SavedFolder]:
        """Write beside the path and then rename, so that even the death of the JVM leaves no half folder."""
        if self.root.toUri().getScheme() not in _RENAMING_SCHEMES:
            with super()._replacing(earlier, own_folders) as folder:
                yield folder
            return
        stem = f"{self.root.getParent().toString().rstrip('/')}/.{self.root.getName()}"
        new, old = (_HadoopFolder(self._spark, f"{stem}.{age}-{uuid.uuid4().hex}") for age in ("new", "old"))
        try:
            yield new
            if earlier is not None:
                self.move_to(old)
            new.move_to(self)
        except BaseException:
            with suppress(Exception):
                if old.is_taken():
                    old.move_to(self)
                new.delete("")
            raise
        old.delete("")

    def move_to(self, target: _HadoopFolder) -> None:
        # Hadoop would move it into a folder that exists.
        if target.is_taken() or not self._fs.rename(self.root, target.root):
            raise OSError(
                f"Could not rename {urls.redact(self._path)} to {urls.redact(target._path)}. Check that you "
                "may write there, and that no other program saves to the same path."
            )

    def is_taken(self) -> bool:
        return bool(self._fs.exists(self.root))

    def files_in(self, folder: str) -> list[str]:
        if not self._fs.exists(root := self._located(folder)):
            return []
        listed, prefix, names = self._fs.listFiles(root, True), root.toUri().getPath(), []
        while listed.hasNext():
            names.append(listed.next().getPath().toUri().getPath().removeprefix(prefix).lstrip("/"))
        return names

    def fetch(self, name: str) -> bytes:
        with temporary_path() as file:
            self._fs.copyToLocalFile(False, self._located(name), self._new_path(f"file:{file}"), True)
            return file.read_bytes()

    def _upload(self, file: Path, name: str) -> None:
        self._fs.copyFromLocalFile(False, self._new_path(f"file:{file}"), self._located(name))

    def delete(self, name: str) -> None:
        self._fs.delete(self._located(name), True)

    def _located(self, name: str) -> Any:
        return self._new_path(self.root, name) if name else self.root


class _FsspecFolder(_UploadedFolder):
    """A folder that is reached with no session, or is in a bucket for which Spark has no connector."""

    def __init__(self, spark: Any, path: str) -> None:
        super().__init__(spark, path)
        url = urls.normalize(path)
        with extras.needing("s3", "azure", "gcs"):
            self._fs = files.connect(url, None)
        self._root = urls.localize(url)

    def _metadata_from_spark(self) -> Any:
        raise FileNotFoundError(
            f"{urls.redact(self._path)} holds no saved model or estimator, or one with compressed metadata, "
            "which only a Spark session with Hadoop's connector for that file system can read."
        )

    def is_taken(self) -> bool:
        return files.exists(self._fs, self._root)

    def files_in(self, folder: str) -> list[str]:
        path = self._located(folder)
        names = [name for name, entry in files.tree(self._fs, path).items() if entry["type"] == "file"]
        return names or ([""] if files.is_file(self._fs, path) else [])

    def fetch(self, name: str) -> bytes:
        return files.read(self._fs, self._located(name))

    def _upload(self, file: Path, name: str) -> None:
        files.upload(self._fs, str(file), self._located(name))

    def delete(self, name: str) -> None:
        paths = [self._located(name, inner) for inner in self.files_in(name)]
        files.delete_many(self._fs, paths)
        # On a disk, the folders that a failed save left would make its path count as taken.
        for folder in [*sorted(set(map(posixpath.dirname, paths)), reverse=True), self._located(name)]:
            files.remove_if_empty(self._fs, folder)

    def _located(self, *names: str) -> str:
        return posixpath.join(self._root, *filter(None, names))


class _ConnectFolder(SavedFolder):
    """A Spark Connect client reaches the server's files only through queries, and cannot rename any."""

    def is_taken(self) -> bool:
        # With no rows there is no partition, so this leaves a folder with no file of data.
        nothing = self._spark.range(0).selectExpr("id", "id AS part").write.partitionBy("part")
        try:
            nothing.parquet(self._path, mode="error")
        except AnalysisException as error:
            if "already exists" not in str(error):
                raise
            return True
        return False

    def files_in(self, folder: str) -> list[str]:
        try:
            found = self._files(folder).inputFiles()
        except AnalysisException as error:
            if "PATH_NOT_FOUND" not in str(error):
                raise
            return []
        # Spark gives whole URLs, and only the server knows what a relative path is relative to.
        tail = posixpath.normpath("/" + urlsplit(self._inner(folder)).path.lstrip("/")).rstrip("/") + "/"
        return [f"{unquote(urlsplit(url).path)}/".partition(tail)[2].rstrip("/") for url in found]

    def fetch(self, name: str) -> bytes:
        file = self._files(name)
        # Spark applies this filter before it reads a file.
        rows = file.where(f"length <= {_MAX_FETCHED_BYTES}").select("content").collect()
        if not rows and (large := file.where("length > 0").select("length").first()):
            raise ValueError(
                f"{urls.redact(self._inner(name))} has {large.length >> 20} MB, which a Spark Connect server "
                "would have to hold whole in its heap. Load the model once in a classic Spark session, where "
                "a local one will do, and save it again. That save loads through Connect at any size."
            )
        return b"".join(row.content for row in rows)

    def _files(self, name: str) -> Any:
        literal = re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", self._inner(name))  # A reader takes a path as a glob.
        return self._spark.read.load(literal, "binaryFile", recursiveFileLookup=True)

    def add_part(self, folder: str, part: pa.Table) -> None:
        writer = internals.uncached_frame(self._spark, part).coalesce(1).write
        writer.option("parquet.enable.dictionary", False)
        writer.parquet(self._inner(folder), mode="append", compression="uncompressed")

    def add_text(self, folder: str, line: str) -> None:
        frame = self._spark.createDataFrame([(line,)], "value string")
        frame.coalesce(1).write.mode("append").text(self._inner(folder))

    def delete(self, name: str) -> None:
        internals.delete_on_server(self._spark, self._inner(name))
