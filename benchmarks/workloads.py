"""The workloads. Every contender imports this, so it needs neither this project nor a framework."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
    layout: str = "dense"  # Or "sparse", "scalars", or "derived", which is assembled from scalars.

    @property
    def columns(self) -> list[str]:
        return [f"c{index}" for index in range(self.width)] if self.layout == "scalars" else ["features"]

    @property
    def steps(self) -> int:
        return max(1, int(self.rows * (1 - VALIDATION)) // (self.batch_size * WORKERS))


WORKLOADS = {
    "wide": Workload(100_000, 846, 256),
    "clicks": Workload(1_000_000, 39, 1024),
    "derived": Workload(900_000, 39, 1024, "derived"),
    "tiny": Workload(1024, 2, 32),
    "scalars": Workload(200_000, 40, 256, "scalars"),
    "sparse": Workload(50_000, 2000, 256, "sparse"),
}


def frame_of(spark: Any, path: str, workload: Workload) -> Any:
    """The frame that a fit gets: a scan, or for "derived" a join, a filter and `VectorAssembler`."""
    if workload.layout != "derived":
        return spark.read.parquet(path)
    from pyspark.ml.feature import VectorAssembler

    events, shops = (spark.read.parquet(f"{path}/{table}") for table in ("events", "shops"))
    assembler = VectorAssembler(inputCols=[f"c{n}" for n in range(workload.width)], outputCol="features")
    return assembler.transform(events.join(shops, "shop").where("is_open")).select("features", "label")


def peak_mebibytes(process: str = "self") -> float:
    """Of one process alone: Linux starts a child's ru_maxrss at its parent's size."""
    return status_mebibytes(process, "VmHWM")


def status_mebibytes(process: str | int, field: str) -> float:
    return int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
