"""Repeats a storage operation while its error may be temporary.

Supervisors use this module, so it imports neither NumPy nor pyarrow.
"""

from __future__ import annotations

import errno
import math
import re
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

T = TypeVar("T")

_PERMANENT = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_PERMANENT_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENAMETOOLONG)
# The HTTP clients under object stores have network errors that are not OSError.
_NETWORK_ERROR = re.compile(r"(?i)connect|timeout")


def is_transient(error: BaseException) -> bool:
    """Whether the call that raised `error` could succeed a little later."""
    if isinstance(error, OSError):
        return not isinstance(error, _PERMANENT) and error.errno not in _PERMANENT_CODES
    return _NETWORK_ERROR.search(type(error).__name__) is not None


def retry(
    action: Callable[[], T],
    *,
    when: Callable[[BaseException], bool] = is_transient,
    attempts: float = math.inf,
    seconds: float = math.inf,
    first_pause: float = 0.1,
    longest_pause: float = 2.0,
    jitter: float = 0.0,
    before_pause: Callable[[BaseException], object] = lambda error: None,
    now: Callable[[], float] | None = None,
    sleep: Callable[[float], None] | None = None,
) -> T:
    """Call `action` until it succeeds, with pauses that double. Give `attempts`, `seconds` or both.

    Args:
        action: The operation. It must be safe to repeat.
        when: Whether an error is worth another attempt. It never sees a KeyboardInterrupt or SystemExit.
        attempts: The most calls to make.
        seconds: An error that comes later than this after the first call began is final.
        first_pause: Seconds between the first two calls.
        longest_pause: The limit on a pause, before jitter.
        jitter: Each pause is longer by a random time of up to this many seconds.
        before_pause: Called with each error that will be retried, for example to log it.
        now: Replaces `time.monotonic`.
        sleep: Replaces `time.sleep`.

    Returns:
        The result of the call that succeeded.

    Raises:
        Exception: The last call's error, unchanged.
    """
    clock = now or time.monotonic
    deadline = clock() + seconds

    def report(state: tenacity.RetryCallState) -> None:
        if state.outcome and (error := state.outcome.exception()):
            before_pause(error)

    wait: tenacity.wait.wait_base = tenacity.wait_exponential(first_pause, max=longest_pause)
    if jitter:
        wait += tenacity.wait_random(0, jitter)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and when(error)),
        stop=lambda state: state.attempt_number >= attempts or clock() > deadline,
        wait=wait,
        before_sleep=report,
        sleep=sleep or time.sleep,
        reraise=True,
    )(action)
