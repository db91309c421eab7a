"""Rides out a store's passing errors."""

from __future__ import annotations

import errno
import re
import time
from collections.abc import Callable
from typing import TypeVar

from horovod_spark_ext.runtime import progress

T = TypeVar("T")

# For a run's files. Waiting is cheap beside the training that an error would cost.
RUN_SECONDS = 60.0

_LASTING = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)
# The HTTP clients under object stores have network errors that are not OSError.
_NETWORK_ERROR = re.compile(r"(?i)connect|timeout")
_LONGEST_PAUSE_SECONDS = 2.0


def may_pass(error: Exception) -> bool:
    """Whether the same call could succeed a little later."""
    if isinstance(error, OSError):
        return not isinstance(error, _LASTING) and error.errno not in _LASTING_CODES
    return _NETWORK_ERROR.search(type(error).__name__) is not None


def persist(action: Callable[[], T], seconds: float = RUN_SECONDS) -> T:
    """The result of ``action``, which is repeated for up to ``seconds`` while its error may pass."""
    deadline, pause = time.monotonic() + seconds, 0.1
    while True:
        try:
            return action()
        except Exception as error:
            if not may_pass(error) or time.monotonic() > deadline:
                raise
        progress.beat()  # This wait has its own limit, and a better error than a stall's.
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
