"""Small Parquet files, and what readers make of them."""

import tempfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from data_loaders import BatchReader, ColumnOptions, open_dataset

VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }.items()
)
# The default window holds any of these datasets whole. This one makes a reader stream them.
STREAMED = {"window_bytes": 100}
WAYS_TO_READ = {"held": {}, "streamed": STREAMED, "cached": {**STREAMED, "inmemory_cache_all": True}}


def dense(*values):
    return {"type": 1, "size": None, "indices": None, "values": list(values)}


def sparse(size, entries):
    return {"type": 0, "size": size, "indices": list(entries), "values": list(entries.values())}


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def write_ids(folder, *files):
    """A file for each list of row-group sizes. The column `id` numbers the rows from 0."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    start = 0
    for index, sizes in enumerate(files):
        with pq.ParquetWriter(folder / f"{index:03}.parquet", pa.schema({"id": pa.int64()})) as writer:
            for size in sizes:
                writer.write_table(pa.table({"id": np.arange(start, start + size)}))
                start += size
    return folder


def id_batches(reader, steps=None):
    with reader:
        return [batch.id.tolist() for batch in islice(reader, steps)]


def ranks(reader_class, dataset, world_size, steps=None, **arguments):
    """Each rank's batches of ids."""
    return [
        id_batches(reader_class(dataset, rank=rank, world_size=world_size, **arguments), steps)
        for rank in range(world_size)
    ]


def flat(nested):
    if not isinstance(nested, list | tuple):
        return [nested]
    return [item for part in nested for item in flat(part)]


def read_all(dataset, batch_size=1000, **arguments):
    """One pass in stored order, as one array for each column."""
    with BatchReader(dataset, batch_size=batch_size, num_epochs=1, shuffle=False, **arguments) as reader:
        batches = [batch._asdict() for batch in reader]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def read_path(path, columns=None, **options):
    return read_all(open_dataset(path, columns=columns, options=ColumnOptions(**options)))


def spoil(path, value):
    """Changes one bit of a stored value, which leaves the page as readable as it was."""
    content = bytearray(path.read_bytes())
    content[content.index(value.tobytes())] ^= 1
    path.write_bytes(content)
