"""A run: the fits that share a ``run_id``, and their files in the Store."""

from __future__ import annotations

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from horovod_spark_ext.stores import Store, urls

FORMAT_VERSION = 1
_RECORD = "run.json"


def check_version(what: str, version: object, known: int) -> None:
    """Refuse what a later release, or another program, wrote."""
    if not isinstance(version, int):
        raise ValueError(f"{what} has no format version, so horovod_spark_ext did not write it.")
    if version > known:
        raise ValueError(
            f"{what} has format version {version}, and this release of horovod_spark_ext reads up to "
            f"{known}. Upgrade the package."
        )


@dataclass(frozen=True)
class Run:
    """One fit's view of its run. A fit that never finished keeps its number when it is started again."""

    store: Store
    run_id: str
    framework: str
    suffix: str  # Of the checkpoint's file name.
    fit_number: int
    seed: int

    @classmethod
    def begin(cls, store: Store, run_id: str, framework: str, suffix: str, seed: int | None) -> Run:
        """Look the run up, writing nothing. With no ``seed`` it keeps the run's own, or draws one."""
        record = {"fit_number": 0, "finished": True, "seed": secrets.randbits(31)}
        path = urls.join(store.get_run_path(run_id), _RECORD)
        if store.saving_runs() and store.exists(path):
            stored = json.loads(store.read(path))
            check_version(f"Run {run_id!r}", stored.get("format_version"), FORMAT_VERSION)
            if stored["framework"] != framework:
                raise ValueError(
                    f"run_id {run_id!r} belongs to a {stored['framework']} estimator, and this is a "
                    f"{framework} one. Choose another run_id."
                )
            record = stored
        fit_number = record["fit_number"] + record["finished"]
        return cls(store, run_id, framework, suffix, fit_number, record["seed"] if seed is None else seed)

    def record(self, *, finished: bool) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "framework": self.framework,
            "fit_number": self.fit_number,
            "finished": finished,
            "seed": self.seed,
        }
        self.write(_RECORD, json.dumps(record).encode())

    @property
    def checkpoint_name(self) -> str:
        name = self.store.get_checkpoint_filename()
        return name if name.endswith(self.suffix) else name + self.suffix

    def path(self, name: str) -> str:
        return urls.join(self.store.get_run_path(self.run_id), name)

    def read(self, name: str) -> bytes | None:
        """A file of the run, or None if it is absent or the store keeps no runs."""
        found = self.store.saving_runs() and self.store.exists(self.path(name))
        return self.store.read(self.path(name)) if found else None

    def write(self, name: str, data: bytes) -> None:
        """Replace a file of the run, whole or not at all, if the store keeps runs."""
        if self.store.saving_runs():
            self.store.write_bytes(self.path(name), data)

    @contextmanager
    def local_folder(self) -> Iterator[tuple[Path, Callable[[], None]]]:
        """A temporary folder, and a function that copies what is in it into the run."""
        copy = self.store.sync_fn(self.run_id)
        with self.store.get_local_output_dir_fn(self.run_id)() as folder:
            yield Path(folder), lambda: copy(folder) if self.store.saving_runs() else None
