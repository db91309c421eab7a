"""Which files in a run's folder we wrote, so that no other is overwritten or deleted.

Callbacks and loggers choose their own names, so each file gets an empty mark before it is first written.
There is one for each file, since several processes write to a run and object stores cannot append.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from data_loaders.storage import urls
from horovod_spark_ext.stores import files

if TYPE_CHECKING:
    from horovod_spark_ext.stores.base import Store

FOLDER = ".written-1"  # The number is the format's version.
MARK_PATTERN = rf"\{FOLDER}/([0-9a-f]{{32}}|incomplete)"
RECORD = "run.json"
# A launch has a folder of its own with a random name, and its files are known by their names.
MESSAGE_NAME = re.compile(r"job|stop|stall|[a-z]+(\.(\d+|[0-9a-f]{16,}))+")
LAUNCH_FILE = re.compile(rf"rank-\d+\.log|mail-[0-9a-f]{{12}}/({MESSAGE_NAME.pattern})")

# Present in a run that began before there were marks.
_INCOMPLETE = "incomplete"


def is_recorded(store: Store, run_path: str) -> bool:
    """Whether a fit has begun to mark its files in this folder."""
    return _exists(store, _mark(run_path, RECORD))


def check_free(store: Store, run_path: str, name: str) -> None:
    """Raises if someone else's file is at this path, which is relative to the run."""
    if not _exists(store, urls.join(run_path, name)) or _exists(store, _mark(run_path, name)):
        return
    is_older = _exists(store, urls.join(run_path, RECORD)) and not is_recorded(store, run_path)
    if not is_older and not _exists(store, urls.join(run_path, FOLDER, _INCOMPLETE)):
        raise ValueError(
            f"The run would overwrite {urls.redact(urls.join(run_path, name))}, which it did not write. "
            "Move that file, or choose another run_id."
        )


def claim(store: Store, run_path: str, name: str) -> None:
    """Marks a file that is about to be written. Raises if someone else's is in the way."""
    if _exists(store, _mark(run_path, name)):
        return
    check_free(store, run_path, name)
    if name == RECORD and _exists(store, urls.join(run_path, RECORD)):
        store.write_bytes(urls.join(run_path, FOLDER, _INCOMPLETE), b"")
    store.write_bytes(_mark(run_path, name), b"")


def delete(store: Store, run_path: str, name: str) -> None:
    """Removes a file that the run wrote, and then its mark."""
    store.delete(urls.join(run_path, name))
    store.delete(_mark(run_path, name))


def marked(store: Store, run_path: str) -> Callable[[str], bool]:
    """Tells whether a path has a mark now."""
    marks = files.children(*store.locate(urls.join(run_path, FOLDER)))
    return lambda name: _digest(name) in marks


def is_complete(store: Store, run_path: str) -> bool:
    """False for a run that began before there were marks."""
    return is_recorded(store, run_path) and not _exists(store, urls.join(run_path, FOLDER, _INCOMPLETE))


def _mark(run_path: str, name: str) -> str:
    return urls.join(run_path, FOLDER, _digest(name))


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]


def _exists(store: Store, url: str) -> bool:
    # fsspec's exists() takes a failing store for a missing file.
    fs, path = store.locate(url)
    try:
        fs.info(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
