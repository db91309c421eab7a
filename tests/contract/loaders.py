"""Loaders that a user might write. Workers import this, so it imports no framework."""

import itertools
import json
import os
from pathlib import Path

import horovod_spark_ext
from data_loaders import AsyncDataLoaderMixin, BaseDataLoader


class PlainLoader(BaseDataLoader):
    def __init__(self, reader, batch_size, shuffling_queue_capacity, name, limit_step_per_epoch, verbose):
        self.reader, self.name, self.steps = reader, name, limit_step_per_epoch

    def __len__(self):
        return self.steps

    def _iterate(self):
        for batch in itertools.islice(self.reader, self.steps):
            yield batch._asdict()


def recording(folder):
    """An async loader that notes the rows of each batch that it hands out, and a reader of the notes."""

    class Recording(AsyncDataLoaderMixin, PlainLoader):
        def _process_batch(self, batch):
            with Path(folder, f"{self.name}-{horovod_spark_ext.rank()}").open("a") as notes:
                print(json.dumps([round(value * 64) for value in batch["x"][:, 0].tolist()]), file=notes)
            return batch

    def take(name, rank):
        path = Path(folder, f"{name}-{rank}")
        lines = path.read_text().splitlines()
        path.unlink()
        return [json.loads(line) for line in lines]

    return Recording, take


class RaisesOnRankOne(PlainLoader):
    def _iterate(self):
        print(f"rank {horovod_spark_ext.rank()} is process {os.getpid()}")
        for number, batch in enumerate(super()._iterate()):
            if horovod_spark_ext.rank() == 1 and number == 1:
                raise ZeroDivisionError("the second batch is cursed")
            yield batch


class DryOnRankOne(PlainLoader):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.reader = itertools.islice(self.reader, 3 if horovod_spark_ext.rank() == 1 else None)
