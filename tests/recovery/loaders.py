"""Loaders that interrupt a fit. Workers import this, so it imports no framework."""

import json
from pathlib import Path

import horovod_spark_ext
from tests.contract.loaders import PlainLoader


def preempted_after(steps, notes=None):
    """Fails when asked for more than `steps` training batches. The rows that it gave are added to `notes`."""

    class Preempted(PlainLoader):
        given = 0

        def _iterate(self):
            for batch in super()._iterate():
                if self.name == "train":
                    if self.given == steps:
                        raise ConnectionError("preempted")
                    self.given += 1
                    if notes is not None:
                        with Path(notes, f"rank-{horovod_spark_ext.rank()}").open("a") as file:
                            print(
                                json.dumps([round(each * 64) for each in batch["x"][:, 0].tolist()]),
                                file=file,
                            )
                yield batch

    return Preempted


def take_steps(notes):
    """The rows of each step, over all ranks. The notes then start afresh."""
    ranks = []
    for path in sorted(Path(notes).glob("rank-*")):
        ranks.append([json.loads(line) for line in path.read_text().splitlines()])
        path.unlink()
    return [[row for batch in step for row in batch] for step in zip(*ranks, strict=True)]
