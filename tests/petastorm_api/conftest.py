import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """Ids 0 to 59 in six row groups of 10: two in each of the partitions `part` = 0, 1 and 2."""
    folder = tmp_path_factory.mktemp("plain")
    for part, ids in enumerate(np.split(np.arange(60), 3)):
        table = pa.table({"id": ids, "pair": [[n, -n] for n in ids.tolist()], "text": [f"t{n}" for n in ids]})
        (folder / f"part={part}").mkdir()
        pq.write_table(table, folder / f"part={part}" / "data.parquet", row_group_size=10)
    return folder.as_uri()


@pytest.fixture
def written(tmp_path):
    def write(row_group_size=None, **columns):
        pq.write_table(pa.table(columns), tmp_path / "data.parquet", row_group_size=row_group_size)
        return tmp_path

    return write


@pytest.fixture
def no_reader_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert not [t for t in set(threading.enumerate()) - before if t.name.startswith("reader-")]
