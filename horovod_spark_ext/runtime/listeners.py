"""The sockets on which a worker waits for its peers."""

from __future__ import annotations

import errno
import numbers
import os
import random
import socket
from collections.abc import Sequence
from typing import Any

# The backend tells its workers through these.
_PORT_RANGE = "HOROVOD_SPARK_EXT_PORT_RANGE"
_NICS = "HOROVOD_SPARK_EXT_NICS"


def variables(nics: Sequence[str], port_range: Any) -> dict[str, str]:
    """The environment that holds a worker to these settings."""
    found = {_NICS: ",".join(nics)} if nics else {}
    if port_range is not None:
        found[_PORT_RANGE] = "{}-{}".format(*_checked(port_range))
    return found


def has_chosen_interface() -> bool:
    """Whether the user named the interfaces that this worker may use."""
    return _NICS in os.environ


def resolve(host: str) -> str:
    """The host's IP address: IPv4 if it has one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen(host: str) -> socket.socket:
    """A listener on ``host`` alone, at a free port of the backend's ``port_range``."""
    address = resolve(host)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    ports = [0]
    if text := os.environ.get(_PORT_RANGE):
        first, last = map(int, text.split("-"))
        ports = list(range(first, last + 1))
        # Launches that share a host must not all try the same port, even if their users seed alike.
        random.SystemRandom().shuffle(ports)
    for port in ports:
        try:
            return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if not text or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise OSError(
        f"No port in port_range {text} is free at {address} on {socket.gethostname()}. Widen it: a launch "
        "takes up to three ports on rank 0's host, or with TensorFlow one for each worker."
    )


def _checked(port_range: Any) -> tuple[int, int]:
    ends = list(port_range) if isinstance(port_range, tuple | list) else []
    is_pair = len(ends) == 2 and all(
        isinstance(end, numbers.Integral) and not isinstance(end, bool) for end in ends
    )
    if not is_pair or not 1 <= ends[0] <= ends[1] <= 65535:
        raise ValueError(
            "port_range must be the first and the last port, from 1 to 65535, such as (40000, 40099), but "
            f"got {port_range!r}."
        )
    return int(ends[0]), int(ends[1])
