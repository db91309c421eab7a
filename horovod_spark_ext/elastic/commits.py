"""The commits of one ``run_elastic`` call, as signed files in the store."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import re
from collections.abc import Iterator
from functools import partial

from data_loaders.storage import urls
from horovod_spark_ext.launch.channel import Channel
from horovod_spark_ext.runs import uploads
from horovod_spark_ext.runtime.signing import NO_SECRET
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.stores import access, leases, written
from horovod_spark_ext.stores.store import Store

logger = logging.getLogger(__name__)

_ROOT = "elastic_commits"
_LEASES = "_leases"
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}")
_COMMIT = "commit."
# The job lies in the store, so the key that signs the commits reaches a worker among its variables.
_SECRET_VARIABLE = "HOROVOD_SPARK_EXT_COMMIT_SECRET"


@contextlib.contextmanager
def temporary_folder(store: Store, name: str) -> Iterator[str]:
    """A leased folder that is deleted after the block. Those that killed drivers have left go first."""
    root = urls.join(store.prefix_path, _ROOT)
    present = set(filter(_FOLDER_NAME.fullmatch, access.children(store, root)))
    for abandoned in present - leases.held_names(store, urls.join(root, _LEASES)):
        _delete(store, urls.join(root, abandoned))
    with leases.lease(store, urls.join(root, _LEASES), name):
        try:
            yield urls.join(root, name)
        finally:
            _delete(store, urls.join(root, name))


def _delete(store: Store, folder: str) -> None:
    try:
        access.delete_own(store, folder, written.LAUNCH_FILE.fullmatch)
    except OSError as error:  # It must hide neither the results nor the function's own error.
        logger.warning("Could not remove %s, which the next run_elastic will: %s", urls.redact(folder), error)


class Commits:
    """Keeps the last commit of each call of an elastic function. Rank 0 writes, and every rank reads.

    A commit is deleted only when its successor is whole, and a channel takes a half-written file for absent.
    Files are named ``commit.<call>.<launch>.<number>``, so that a worker which has outlived its launch
    replaces nothing.

    Args:
        channel: A channel that outlives the launches, with a secret of its own.
        launch: How many launches came before.
    """

    def __init__(self, channel: Channel, launch: int) -> None:
        self._channel, self.launch = copy.copy(channel.patient()), launch
        self._channel.secret = NO_SECRET
        self._written = 0
        self._files: dict[int, list[str]] = {}  # By call.

    @staticmethod
    def variables(channel: Channel) -> dict[str, str]:
        """What a worker's environment must hold for ``open``."""
        return {_SECRET_VARIABLE: channel.secret.hex()}

    def open(self) -> None:
        """Take the secret out of this worker's environment, where its children would find it."""
        self._channel.secret = bytes.fromhex(os.environ.pop(_SECRET_VARIABLE))

    def write(self, call: int, data: bytes) -> None:
        """Make ``data`` the call's last commit."""
        name, self._written = f"{_COMMIT}{call}.{self.launch}.{self._written}", self._written + 1
        earlier, self._files[call] = self._files.get(call, []), [name]
        uploads.submit(partial(self._replace, earlier, name, data), len(data))

    def read(self, call: int, context: WorkerContext) -> bytes | None:
        """The last commit that an earlier launch made in this call. Every rank must ask.

        Raises:
            SignatureError: If someone else wrote or changed it.
        """
        if not self.launch:
            return None
        name, data = self._newest(call) if context.rank == 0 else ("", None)
        name = context.exchange("commit", name)[0]
        if name and data is None:
            data = self._channel.load(name)
        context.exchange("commit", "")  # Rank 0 may delete the file from here on.
        return data

    def _newest(self, call: int) -> tuple[str, bytes | None]:
        names = [name for name in self._channel.names() if name.startswith(f"{_COMMIT}{call}.")]
        self._files[call] = sorted(names, key=lambda name: list(map(int, name.split(".")[2:])), reverse=True)
        for name in self._files[call]:
            if (data := self._channel.read(name)) is not None:
                return name, data
        return "", None

    def _replace(self, earlier: list[str], name: str, data: bytes) -> None:
        self._channel.write(name, data)
        if earlier:
            self._channel.delete(earlier)
