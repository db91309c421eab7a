"""The workloads. Every contender imports this, so it needs neither this project nor a framework."""

from dataclasses import dataclass
from pathlib import Path

EPOCHS = 3
VALIDATION = 0.1
WORKERS = 2
HIDDEN = 64
LEARNING_RATE = 0.001
SAMPLE_ROWS = 100
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TF_NUM_INTRAOP_THREADS": "1"}


@dataclass(frozen=True)
class Workload:
    rows: int
    width: int
    batch_size: int
    layout: str = "dense"  # Or "sparse", or "scalars".

    @property
    def columns(self) -> list[str]:
        return [f"c{index}" for index in range(self.width)] if self.layout == "scalars" else ["features"]

    @property
    def steps(self) -> int:
        return max(1, int(self.rows * (1 - VALIDATION)) // (self.batch_size * WORKERS))


WORKLOADS = {
    "wide": Workload(100_000, 846, 256),
    "clicks": Workload(1_000_000, 39, 1024),
    "tiny": Workload(1024, 2, 32),
    "scalars": Workload(200_000, 40, 256, "scalars"),
    "sparse": Workload(50_000, 2000, 256, "sparse"),
}


def peak_mebibytes(process: str = "self") -> float:
    """Of one process alone: Linux starts a child's ru_maxrss at its parent's size."""
    return int(Path(f"/proc/{process}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
