"""A run's numbered checkpoints. A file is in its framework's own format, and its name holds the checksum."""

from __future__ import annotations

import contextlib
import hashlib
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from data_loaders.storage import urls
from horovod_spark_ext.runtime.progress import persist
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

FOLDER = "recovery"

_NAME = re.compile(r"(\d+)-(\d+)-([0-9a-f]{64})")


class Checkpoint(NamedTuple):
    """A checkpoint's name. They sort by attempt first, so what a straggler writes is never the newest."""

    attempt: int
    number: int
    sha256: str

    @property
    def name(self) -> str:
        return f"{self.attempt:04d}-{self.number:06d}-{self.sha256}"


@dataclass(frozen=True)
class CheckpointFolder:
    """Lists, reads and adds the numbered checkpoints in ``folder``."""

    store: Store
    folder: str

    def newest_first(self) -> list[Checkpoint]:
        matches = map(_NAME.fullmatch, persist(lambda: access.children(self.store, self.folder)))
        found = (Checkpoint(int(each[1]), int(each[2]), each[3]) for each in matches if each)
        return sorted(found, reverse=True)

    def path(self, checkpoint: Checkpoint) -> str:
        return urls.join(self.folder, checkpoint.name)

    def read(self, checkpoint: Checkpoint) -> bytes | None:
        """The checkpoint's bytes, or None if the file is gone or does not match its checksum."""
        try:
            data = persist(lambda: self.store.read(self.path(checkpoint)))
        except FileNotFoundError:
            return None
        return data if hashlib.sha256(data).hexdigest() == checkpoint.sha256 else None

    def first_whole(self, checkpoints: Sequence[Checkpoint]) -> Checkpoint | None:
        """Skips torn ones with a warning, and removes them so that they do not count as kept."""
        for checkpoint in checkpoints:
            if self.read(checkpoint) is not None:
                return checkpoint
            warnings.warn(
                f"The checkpoint {urls.redact(self.path(checkpoint))} is torn: it does not match its "
                "checksum. Training goes on from the one before it, or from the start if there is none.",
                stacklevel=2,
            )
            persist(partial(access.delete, self.store, self.path(checkpoint)))
        return None

    def add(self, data: bytes, attempt: int, keep: int) -> None:
        """Write the next checkpoint of ``attempt``, and then remove all but the newest ``keep``."""
        earlier = [each for each in self.newest_first() if each.attempt <= attempt]
        number = earlier[0].number + 1 if earlier else 1
        path = self.path(Checkpoint(attempt, number, hashlib.sha256(data).hexdigest()))
        persist(lambda: access.write_bytes(self.store, path, data))
        for checkpoint in earlier[keep - 1 :]:
            with contextlib.suppress(OSError):  # The next checkpoint tries again.
                access.delete(self.store, self.path(checkpoint))
