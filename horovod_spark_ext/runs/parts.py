"""The files of a checkpoint that is a folder: their names, their checksums and their removal.

Every rank writes parts of its own. A part's name is a stem, on which the ranks agree beforehand, and then its
checksum. A part never changes, so a later checkpoint may name an earlier one's, as it does for frozen
weights. A checkpoint exists once its manifest does, which lists every part that it needs.
"""

from __future__ import annotations

import hashlib
import posixpath
import re
import tempfile
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import partial
from typing import IO, NamedTuple

from data_loaders.storage import files, urls
from horovod_spark_ext.runtime.progress import beat, persist
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

RECOVERY = "recovery"
_FROZEN = f"{RECOVERY}/frozen"
PART = re.compile(
    rf"(?P<stem>{RECOVERY}/(?:frozen/)?(?P<attempt>\d+)-(?P<number>\d+)[/-]rank-\d+-\d+)-[0-9a-f]{{64}}"
)
# A part is held in memory while it is sent or fetched, and a failed request costs no more than one.
PART_BYTES = 32 << 20
# A process may have only so many open files.
_MOST_OPEN = 256


class Part(NamedTuple):
    name: str  # Its path within the run.
    size: int


def stem_of(attempt: int, number: int, rank: int, index: int, *, is_frozen: bool) -> str:
    """Name a part, but for its checksum. ``number`` is that of the first checkpoint that needs it."""
    checkpoint = f"{attempt:04d}-{number:06d}"
    folder = f"{_FROZEN}/{checkpoint}-" if is_frozen else f"{RECOVERY}/{checkpoint}/"
    return f"{folder}rank-{rank}-{index}"


def is_frozen(stem: str) -> bool:
    return stem.startswith(f"{_FROZEN}/")


def by_stem(parts: Iterable[Part]) -> dict[str, Part]:
    return {match["stem"]: part for part in parts if (match := PART.fullmatch(part.name))}


def list_files(store: Store, run_path: str) -> list[Part]:
    """List every file below the run's ``recovery``."""
    entries = persist(partial(files.tree, *access.locate(store, urls.join(run_path, RECOVERY))))
    return [
        Part(f"{RECOVERY}/{name}", entry["size"] or 0)
        for name, entry in entries.items()
        if entry["type"] != "directory"
    ]


def write(store: Store, run_path: str, stem: str, data: bytes) -> None:
    name = f"{stem}-{hashlib.sha256(data).hexdigest()}"
    persist(partial(access.write_bytes, store, urls.join(run_path, name), data))
    beat()


def remove(store: Store, run_path: str, names: Collection[str]) -> None:
    """Delete parts, and the checkpoints' folders that this leaves empty."""
    fs, root = access.locate(store, run_path)
    files.delete_many(fs, [posixpath.join(root, name) for name in sorted(names)])
    # Another rank may be about to write to the folder of frozen weights.
    for folder in {posixpath.dirname(name) for name in names} - {_FROZEN}:
        files.remove_if_empty(fs, posixpath.join(root, folder))


def copy_to(store: Store, url: str, sink: IO[bytes] | None = None) -> str:
    """Stream a file into ``sink``, if there is one, and return its SHA-256."""
    digest = hashlib.sha256()
    for block in files.read_blocks(*access.locate(store, url)):
        digest.update(block)
        if sink is not None:
            sink.write(block)
        beat()
    return digest.hexdigest()


def is_whole(store: Store, url: str) -> bool:
    """Whether the file exists and matches the checksum in its name. It is never in memory at once."""
    try:
        return url.endswith(persist(partial(copy_to, store, url)))
    except (FileNotFoundError, NotADirectoryError):
        return False


def open_copy(store: Store, url: str, *, is_checked: bool) -> IO[bytes]:
    """Open a local file with this one's content: itself on a file path, and otherwise a temporary copy.

    Raises:
        OSError: If it is absent, or ``is_checked`` and does not match the checksum in its name.
    """

    def fetch() -> str:
        file.seek(0)
        file.truncate()
        return copy_to(store, url, file)

    is_local = urls.is_local(url)
    file: IO[bytes] = open(urls.localize(url), "rb") if is_local else tempfile.TemporaryFile()  # noqa: SIM115
    try:
        if is_local:
            is_torn = is_checked and not is_whole(store, url)
        else:
            is_torn = not url.endswith(persist(fetch)) and is_checked
        if is_torn:
            raise OSError(f"{urls.redact(url)} does not match its checksum.")
        file.seek(0)
    except BaseException:
        file.close()
        raise
    return file


class PartReader:
    """Reads ranges of parts. Each part is checked against its checksum before any of it is used."""

    def __init__(self, store: Store, run_path: str, parts: Iterable[Part]) -> None:
        self._store, self._run_path, self._parts = store, run_path, by_stem(parts)
        self._open: OrderedDict[str, IO[bytes]] = OrderedDict()
        self._local: dict[str, IO[bytes]] = {}
        # A tensor's chunks alternate between the ranks that wrote them, and frozen tensors with the others.
        writers = {stem.rpartition("rank-")[2].partition("-")[0] for stem in self._parts}
        self._most_open = min(3 * len(writers) + 1, _MOST_OPEN)

    def add_local(self, stem: str, file: IO[bytes]) -> None:
        """Let a file of this process stand for a part, until ``drop_local``."""
        self.drop_local(stem)
        self._local[stem] = file

    def drop_local(self, stem: str) -> None:
        if stem in self._local:
            self._local.pop(stem).close()

    def has(self, stems: Iterable[str]) -> bool:
        return all(stem in self._parts or stem in self._local for stem in stems)

    def read(self, stem: str, offset: int, size: int) -> bytearray:
        """Read ``size`` bytes of a part. Raises ``OSError`` if it is missing or damaged."""
        file, data = self._local.get(stem) or self._opened(stem), bytearray(size)
        file.seek(offset)
        if file.readinto(data) != size:  # type: ignore[attr-defined]
            raise OSError(f"{urls.redact(urls.join(self._run_path, stem))} is shorter than it should be.")
        return data

    def _opened(self, stem: str) -> IO[bytes]:
        if stem not in self._open:
            if stem not in self._parts:
                raise OSError(f"{urls.redact(urls.join(self._run_path, stem))} is missing.")
            if len(self._open) >= self._most_open:
                self._open.popitem(last=False)[1].close()
            url = urls.join(self._run_path, self._parts[stem].name)
            self._open[stem] = open_copy(self._store, url, is_checked=True)
        self._open.move_to_end(stem)
        return self._open[stem]

    def close(self) -> None:
        """Give up the open files and their disk space. Reading may go on afterwards."""
        while self._open:
            self._open.popitem()[1].close()
