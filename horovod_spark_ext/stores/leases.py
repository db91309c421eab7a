"""Leases: files that say that something is in use. Their holder renews them, so a killed driver's expire."""

from __future__ import annotations

import contextlib
import json
import logging
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from data_loaders.storage import urls
from horovod_spark_ext.stores import access
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
# A lease lasts for several renewals, which also covers clocks that differ between drivers by a minute.
LIFETIME_SECONDS = 120.0
RENEWAL_SECONDS = 20.0

_NAME = re.compile(r".+\.[0-9a-f]{32}")


@contextlib.contextmanager
def lease(store: Store, folder: str, name: str) -> Iterator[None]:
    """Hold `name` while the block is open. Any number of holders may share a name, and none ever waits."""
    with renewed(store, urls.join(folder, f"{name}.{uuid.uuid4().hex}"), RENEWAL_SECONDS, {}):
        yield


@contextlib.contextmanager
def renewed(store: Store, path: str, seconds: float, details: Mapping[str, Any]) -> Iterator[None]:
    """Write a lease with `details` in it every `seconds` while the block is open, and then remove it."""
    released = threading.Event()
    shown = urls.redact(path)

    def write() -> None:
        content = {"format_version": FORMAT_VERSION, "expires": time.time() + LIFETIME_SECONDS, **details}
        store.write_text(path, json.dumps(content))

    def renew() -> None:
        while not released.wait(seconds):
            try:
                write()
            except Exception as error:
                logger.warning("Could not renew the lease %s, and will try again: %s", shown, error)

    write()
    renewer = threading.Thread(target=renew, name="horovod-spark-lease", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join(RENEWAL_SECONDS)
        try:
            access.delete(store, path)
        except Exception as error:
            logger.warning("Could not release the lease %s, so it will expire instead: %s", shown, error)


def held_names(store: Store, folder: str) -> set[str]:
    """Return the names that have a live holder. Expired leases are removed."""
    held = set()
    for entry in access.children(store, folder):
        if _NAME.fullmatch(entry) and _is_live(store, urls.join(folder, entry)):
            held.add(entry.rpartition(".")[0])
    return held


def _is_live(store: Store, path: str) -> bool:
    try:
        content = json.loads(store.read(path))
        if content["format_version"] > FORMAT_VERSION or content["expires"] > time.time():
            return True
    except FileNotFoundError:
        return False
    except (ValueError, KeyError, TypeError):
        return True  # What cannot be understood may still be in use.
    with contextlib.suppress(OSError):
        access.delete(store, path)
    return False
