"""Where a worker runs: its rank and host, its cores, and the address and ports on which it listens."""

from __future__ import annotations

import errno
import ipaddress
import os
import random
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from data_loaders.arguments import is_whole_number

LOOPBACK = "127.0.0.1"

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# Otherwise glibc hands each step's tensors back to the kernel, and the next step faults them in again.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
# The backend passes its `port_range` and `nics` to the workers in these variables.
_PORT_RANGE = "HOROVOD_SPARK_EXT_PORT_RANGE"
_NICS = "HOROVOD_SPARK_EXT_NICS"


@dataclass(frozen=True)
class Placement:
    """One rank's position. ``hosts`` names every rank's host, in rank order."""

    rank: int
    hosts: tuple[str, ...]
    cores: int | None = None  # None: an equal share of the host.
    gpus: tuple[str, ...] = ()

    @property
    def local_rank(self) -> int:
        return self.hosts[: self.rank].count(self.hosts[self.rank])

    @property
    def local_size(self) -> int:
        return self.hosts.count(self.hosts[self.rank])

    def threads(self, env: Mapping[str, str]) -> int:
        asked = env.get("OMP_NUM_THREADS", "")
        if asked.isdecimal() and int(asked) > 0:
            return int(asked)
        return self.cores or max(1, usable_cores() // self.local_size)

    def shared_variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """The variables that are the same for a host's workers, and are read at import.

        ``env`` may change the thread counts. It cannot change a rank, since ``rank_variables`` come last.
        """
        return {
            **{name: os.environ.get(name, value) for name, value in ALLOCATOR.items()},
            **dict.fromkeys(_THREAD_VARIABLES, str(self.threads(env))),
            **{name: value for name, value in env.items() if name != "PYTHONPATH"},
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8:backslashreplace",
        }

    def rank_variables(self) -> dict[str, str]:
        node = list(dict.fromkeys(self.hosts)).index(self.hosts[self.rank])
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(len(self.hosts)),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "NODE_RANK": str(node),
            "GROUP_RANK": str(node),
        }

    def address(self, nics: Sequence[str] = ()) -> str:
        """The address to bind and announce: loopback, unless some rank is on another host."""
        if self.local_size == len(self.hosts):
            return LOOPBACK
        if not nics:
            return self.hosts[self.rank]
        addresses = _addresses_by_interface()
        for nic in nics:
            if addresses.get(nic):
                return addresses[nic][0]
        raise ValueError(
            f"nics={list(nics)} names no interface with an address on {socket.gethostname()}, which has "
            f"{sorted(name for name in addresses if addresses[name])}. Name one of those, or leave nics out."
        )

    def reachable_address(self, nics: Sequence[str] = ()) -> str:
        """:meth:`address`, unless it is a name that leads other hosts nowhere."""
        own = self.address(nics)
        # Debian gives a host's own name to 127.0.1.1.
        is_on_several = self.local_size < len(self.hosts)
        if is_on_several and not nics and is_loopback(own) and not all(map(is_loopback, self.hosts)):
            raise ValueError(
                f"This host is known as {own!r}, which here means {resolve(own)}, and workers on other hosts "
                "cannot reach that. Name its interface, as in SparkBackend(nics='eth0'), or correct "
                "/etc/hosts."
            )
        return own


def is_loopback(host: str) -> bool:
    """Whether the name or address leads only to this host."""
    try:
        return ipaddress.ip_address(resolve(host)).is_loopback
    except OSError:
        return False


def usable_cores() -> int:
    """The cores that this process may keep busy, within its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, quota // period))


def interface_of(address: str) -> str | None:
    """The network interface that has this IP address."""
    return next((name for name, own in _addresses_by_interface().items() if address in own), None)


def _addresses_by_interface() -> dict[str, list[str]]:
    import psutil

    return {
        name: [
            entry.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family
        ]
        for name, entries in psutil.net_if_addrs().items()
    }


def listener_variables(nics: Sequence[str], port_range: Any) -> dict[str, str]:
    """The variables that hold a worker's listeners to these settings."""
    found = {_NICS: ",".join(nics)} if nics else {}
    if port_range is None:
        return found
    ends = list(port_range) if isinstance(port_range, tuple | list) else []
    if len(ends) != 2 or not all(map(is_whole_number, ends)) or not 1 <= ends[0] <= ends[1] <= 65535:
        raise ValueError(
            "port_range must be the first and the last port, from 1 to 65535, such as (40000, 40099), but "
            f"got {port_range!r}."
        )
    return found | {_PORT_RANGE: f"{ends[0]}-{ends[1]}"}


def interface_variables(address: str, names: Sequence[str], *, overrules: bool = False) -> dict[str, str]:
    """The variables among ``names`` that are to be set to the interface of this IP address.

    The user's own values win, unless ``overrules`` is true or the backend has ``nics``.
    """
    if (interface := interface_of(address)) is None:
        return {}
    return {name: interface for name in names if overrules or _NICS in os.environ or name not in os.environ}


def resolve(host: str) -> str:
    """The host's IP address: IPv4 if it has one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def listen_at(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def listen(host: str) -> socket.socket:
    """A listener on ``host`` alone, at a free port of the backend's ``port_range``."""
    address, ports = resolve(host), [0]
    if text := os.environ.get(_PORT_RANGE):
        first, last = map(int, text.split("-"))
        ports = list(range(first, last + 1))
        # Launches that share a host must not all try the same port, even if their users seed alike.
        random.SystemRandom().shuffle(ports)
    for port in ports:
        try:
            return listen_at(address, port)
        except OSError as error:
            if error.errno == errno.EADDRNOTAVAIL:
                raise OSError(
                    f"Spark knows {socket.gethostname()} as {host}, which is not one of that host's own "
                    "addresses. Name the interface at which other workers reach it, as in "
                    "SparkBackend(nics='eth0')."
                ) from None
            if not text or error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise OSError(
        f"No port in port_range {text} is free at {address} on {socket.gethostname()}. Widen it: a launch "
        "takes up to four ports on rank 0's host, or with TensorFlow one more than its workers."
    )
