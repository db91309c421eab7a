"""Simulates a large launch on a slow store, and measures its heartbeats and its load on that store.

The driver is the real one. Each rank is a few threads that run the real rank assignment, exchange, monitor
and output sender around a worker that only prints a line a second. They all wait on one clock: by default a
virtual one that stands still while they compute, as if each had a core of its own.
"""

import argparse
import contextlib
import io
import itertools
import math
import os
import posixpath
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem, register_implementation

from horovod_spark_ext.launch.channel import CONTROL, ENDED, STATUS, Channel
from horovod_spark_ext.launch.driver import TICK_SECONDS, Launch
from horovod_spark_ext.launch.heartbeat import Member, WorkerMonitor
from horovod_spark_ext.launch.output import Console, OutputSender
from horovod_spark_ext.launch.spec import Options, Spec
from horovod_spark_ext.runtime.progress import Phase, Position
from horovod_spark_ext.runtime.timing import Clock, launch_clock
from horovod_spark_ext.runtime.worker_context import bound

DELAY_SECONDS = 0.03
PAGE_ENTRIES = 1000  # Of a listing, as on S3.
IDLE_SECONDS = 0.0003  # Of real time with no work, after which a virtual clock ticks.


class VirtualClock(Clock):
    """Within a ``with`` block, it moves on by one request's time whenever the process has gone idle."""

    def __init__(self) -> None:
        self._ticks = 0
        self._alarms: dict[int, threading.Event] = defaultdict(threading.Event)  # By their tick.
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def __enter__(self) -> Clock:
        threading.Thread(target=self._run, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def monotonic(self) -> float:
        return self._ticks * DELAY_SECONDS

    def sleep(self, seconds: float) -> None:
        with self._lock:
            alarm = self._alarms[self._ticks + max(1, math.ceil(seconds / DELAY_SECONDS))]
        alarm.wait()

    def wait(self, event: threading.Event, seconds: float) -> bool:
        self.sleep(seconds)
        return event.is_set()

    def _run(self) -> None:
        busy = 0.0
        while not self._stopped.wait(IDLE_SECONDS):
            before, busy = busy, time.process_time() - time.thread_time()
            if busy - before < IDLE_SECONDS / 5:
                with self._lock:
                    self._ticks += 1
                    self._alarms.pop(self._ticks, threading.Event()).set()


class PacedSender(OutputSender):
    """Looks at its pipes by the launch's clock, where the real sender waits on them in real time."""

    def _read(self, timeout: float) -> bool:
        if timeout:
            self._channel.clock.sleep(self._channel.interval)
        return super()._read(0)


class Bucket:
    """The simulated store's files, and what has been asked of it."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.files: dict[str, bytes] = {}
        self.requests = self.entries = 0
        self.heard: dict[object, list[float]] = defaultdict(list)  # When each side read a new heartbeat.
        self._controls: dict[int, bytes | None] = {}
        self._lock = threading.Lock()

    def request(self, count: int = 1, entries: int = 0) -> None:
        self.clock.sleep(DELAY_SECONDS * count)
        with self._lock:
            self.requests, self.entries = self.requests + count, self.entries + entries

    def note_read(self, name: str, data: bytes) -> None:
        thread = threading.current_thread()
        if name.startswith(STATUS):
            self.heard[name.rpartition(".")[0]].append(self.clock.monotonic())
        elif name == CONTROL and thread.name == "heartbeat" and data != self._controls.get(id(thread)):
            self._controls[id(thread)] = data
            self.heard[thread].append(self.clock.monotonic())


class _Upload(io.BytesIO):
    def __init__(self, bucket: Bucket, path: str) -> None:
        super().__init__()
        self._bucket, self._path = bucket, path

    def __exit__(self, *exception: object) -> None:
        self._bucket.request()
        self._bucket.files[self._path] = self.getvalue()


class SimulatedFileSystem(AbstractFileSystem):
    """An object store with no bulk delete, on which every request takes 30 ms."""

    protocol = "simulated"
    bucket: Bucket

    def ls(self, path: str, detail: bool = False, **kwargs: Any) -> list[str]:
        paths = [each for each in list(self.bucket.files) if each.startswith(f"{path}/")]
        self.bucket.request(max(1, math.ceil(len(paths) / PAGE_ENTRIES)), len(paths))
        return paths

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "size": len(self.cat_file(path)), "type": "file"}

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        self.bucket.request(entries=1)
        if (data := self.bucket.files.get(path)) is None:
            raise FileNotFoundError(path)
        self.bucket.note_read(posixpath.basename(path), data)
        return data

    def rm_file(self, path: str) -> None:
        self.bucket.request()
        self.bucket.files.pop(path, None)

    def _open(self, path: str, mode: str = "wb", **kwargs: Any) -> _Upload:
        return _Upload(self.bucket, path)


register_implementation("simulated", SimulatedFileSystem, clobber=True)


class SimulatedWorker:
    """It takes a step and prints the time once a second."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        source, self._sink = os.pipe()
        self.stdout = open(source, "rb")  # noqa: SIM115
        self.steps, self.gauge = 0, self

    def step(self) -> None:
        self.steps += 1
        os.write(self._sink, f"{self.clock.monotonic()}\n".encode())

    def position(self) -> Position:
        return Position(Phase.TRAINING, 1, self.steps)

    def is_frozen(self) -> bool:
        return False

    def dump_stacks(self) -> str:
        return ""

    def close(self) -> None:
        os.close(self._sink)
        self.stdout.close()


class Screen(io.StringIO):
    """Notes how long each line took to arrive."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self.clock = clock
        self.delays: list[float] = []

    def write(self, text: str) -> int:
        self.delays.append(self.clock.monotonic() - float(text.rpartition(":")[2]))
        return len(text)


@dataclass(frozen=True)
class Figures:
    ranks: int
    start_seconds: float  # Until all have their ranks and have made one exchange.
    latest_heartbeat: float  # The longest gap between two that one side read, less the interval.
    latest_line: float
    lost_lines: int
    requests: float  # A second, as are the entries that were read or listed.
    entries: float


def supervise(spec: Spec, worker: SimulatedWorker, met: threading.Barrier, done: threading.Event) -> None:
    """What a supervisor does, with no process under it."""
    channel, monitor = spec.channel.patient(), WorkerMonitor(spec)
    placement = monitor.wait_for_rank(Member("host"), done.is_set)
    assert placement is not None
    monitor.start(placement.rank, worker)
    channel.exchange("address", 1, "host:port", placement.rank, spec.size, spec.start_limit)
    met.wait()
    output = PacedSender(
        channel, placement.rank, {"stdout": worker.stdout}, lambda: monitor.control.holds_output
    )
    output.relay(until=lambda: done.is_set() or monitor.must_stop)
    output.finish()
    monitor.close()
    assert monitor.failure is None and monitor.error is None, (monitor.failure, monitor.error)
    channel.write(f"{ENDED}{placement.rank}")


def simulate(ranks: int, seconds: float, *, is_real_time: bool = False) -> Figures:
    with contextlib.nullcontext(Clock()) if is_real_time else VirtualClock() as clock:
        return _simulate(ranks, seconds, clock)


def _simulate(ranks: int, seconds: float, clock: Clock) -> Figures:
    bucket = SimulatedFileSystem.bucket = Bucket(clock)
    workers, screen = [SimulatedWorker(clock) for _ in range(ranks)], Screen(clock)
    met, trained, done = threading.Barrier(ranks + 1, timeout=120), threading.Event(), threading.Event()
    with bound(launch_clock, clock):
        spec = Options().spec(Channel("simulated://bucket/run"), ranks, {})

    def train() -> None:
        while not clock.wait(trained, 1 - (clock.monotonic() - began) % 1):
            for worker in workers:
                worker.step()

    with Launch(spec, b"", Console(stdout=screen)) as launch, ThreadPoolExecutor(ranks) as pool:
        submitted = clock.monotonic()
        supervisors = [pool.submit(supervise, launch.spec, worker, met, done) for worker in workers]
        met.wait()
        began, requests, entries = clock.monotonic(), bucket.requests, bucket.entries
        (training := threading.Thread(target=train)).start()
        try:
            while clock.monotonic() - began < seconds and not launch.monitor.control.stops:
                launch.show_output()
                clock.sleep(TICK_SECONDS)
            ended, requests, entries = clock.monotonic(), bucket.requests - requests, bucket.entries - entries
            heard = [[*times, ended] for times in list(bucket.heard.values())]
        finally:
            trained.set()
            training.join()  # No line may be printed after its sender has finished.
            done.set()
        for supervisor in supervisors:
            supervisor.result()
        launch.raise_failure()
    for worker in workers:
        worker.close()
    assert len(heard) == 2 * ranks, "a side never heard the other"
    longest_gap = max(later - earlier for times in heard for earlier, later in itertools.pairwise(times))
    return Figures(
        ranks,
        began - submitted,
        longest_gap - spec.heartbeat_interval,
        max(screen.delays),
        sum(worker.steps for worker in workers) - len(screen.delays),
        requests / (ended - began),
        entries / (ended - began),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launch", description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[64, 256], help="each runs in its own process")
    parser.add_argument("--seconds", type=float, default=600, help="on the launch's clock")
    parser.add_argument("--real-time", action="store_true", help="in place of the virtual clock")
    arguments = parser.parse_args()
    print(
        "| Ranks | Start, s | Latest heartbeat, s | Latest line, s | Lines lost | Requests a second ", end=""
    )
    print("| Entries read or listed a second |\n|---|---|---|---|---|---|---|")
    with ProcessPoolExecutor(len(arguments.ranks)) as pool:
        for each in pool.map(
            partial(simulate, seconds=arguments.seconds, is_real_time=arguments.real_time), arguments.ranks
        ):
            print(
                f"| {each.ranks} | {each.start_seconds:.1f} | {each.latest_heartbeat:.1f} "
                f"| {each.latest_line:.1f} | {each.lost_lines} | {each.requests:,.0f} | {each.entries:,.0f} |"
            )


if __name__ == "__main__":
    from benchmarks import launch  # A channel pickles its file system, whose class must have a module.

    launch.main()
