"""Where each worker was when a launch stalled, and which of them held up the rest."""

from __future__ import annotations

import re
import socket
import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from horovod_spark_ext.launch.failure import WorkerError
from horovod_spark_ext.launch.spec import Spec
from horovod_spark_ext.runtime.progress import Phase, Position

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# Where a rank waits for the others. TensorFlow's collectives are inside a compiled step.
_WAITING = re.compile(
    r"horovod_spark_ext/(collectives/(?!gradients)|runtime/worker_context)|/torch/distributed/"
    r"|/horovod/\w+/mpi_ops|/tensorflow/python/eager/execute"
)


@dataclass(frozen=True)
class StallReport:
    """One worker's position and the stacks of its threads."""

    rank: int
    host: str
    position: Position
    stacks: tuple[str, ...]  # The main thread's is the first.

    @classmethod
    def of(cls, rank: int, position: Position, dump: str) -> StallReport:
        """``dump`` is faulthandler's, which has the newest thread first, and in each the newest call."""
        threads = [_FRAME.findall(text)[::-1] for text in reversed(dump.split("\n\n"))]
        stacks = (
            "".join(traceback.format_list([(file, int(line), name, None) for file, line, name in frames]))
            for frames in threads
            if frames
        )
        return cls(rank, socket.gethostname(), position, tuple(dict.fromkeys(stacks)))

    @property
    def is_waiting(self) -> bool:
        return bool(self.stacks and _WAITING.search(self.stacks[0]))

    @property
    def place(self) -> str:
        epoch, step = self.position.epoch, self.position.step
        if not epoch:
            return "before its first step"
        return f"after step {step} of epoch {epoch}" if step else f"before step 1 of epoch {epoch}"


def stall_error(reports: Sequence[StallReport], spec: Spec) -> WorkerError:
    """Names the rank that is not waiting for others or, where that does not tell, is furthest behind."""
    stuck, *others = sorted(reports, key=lambda each: (each.is_waiting, each.position[:4], each.rank))
    phase = stuck.position.phase
    if phase == Phase.MEETING:
        what = f"did not meet the others within start_timeout={spec.start_timeout:g} s"
        advice = "If it is only slow, raise start_timeout. Otherwise check that the hosts reach each other."
    else:
        what = f"is stuck {stuck.place}: no worker has made progress for {spec.idle_limit(phase):g} s"
        parameter = "stall_timeout" if spec.idle_limit(phase) == spec.stall_limit else "start_timeout"
        advice = f"If it is only slow, raise {parameter}."
    lines = [f"Worker rank {stuck.rank} on {stuck.host} {what}. {advice}"]
    lines += [
        f"Rank {each.rank} is {'waiting' if each.is_waiting else 'also stuck'} {each.place}."
        for each in others[:3]
    ]
    stacks = "".join(
        f"{'Another' if number else 'Its main'} thread (most recent call last):\n{stack}"
        for number, stack in enumerate(stuck.stacks)
    )
    message = "\n".join([*lines, "", stacks or "It did not answer the request for its stack."])
    return WorkerError(message.rstrip(), stuck.rank, stacks)
