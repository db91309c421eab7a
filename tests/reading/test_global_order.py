"""The order of a global batch is part of the stored format, since a checkpoint holds only a count of rows.

These numbers were recorded from the reader. If they change, an interrupted run loses and repeats rows when a
later release resumes it. So do not record them again: keep this order for the runs that began with it.
"""

import zlib
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from data_loaders import GlobalBatchReader, open_dataset
from data_loaders.reading.pipeline import affordable_lanes, deferred_columns, held_row_bytes
from data_loaders.reading.readers import WINDOW_BYTES
from tests.reading.parquet import write

ROWS = 3000
# The size of a step, the reader's arguments, the first step's lowest rows, and a checksum of two passes.
ORDERS = {
    "held": (60, {}, [59, 210, 273, 285, 319], 468571451),
    "fewest lanes": (60, {"window_bytes": 16_000}, [31, 82, 123, 225, 245], 2514162645),
    "lanes by the batch": (600, {"window_bytes": 32_000}, [1, 3, 5, 7, 8], 3048539192),
    "most lanes": (1500, {"shuffle_buffer_size": 1500, "window_bytes": 1}, [0, 1, 2, 3, 4], 3981197350),
    "by length": (
        60,
        {"shuffle_buffer_size": 600, "window_bytes": 1, "group_by_length": ["text"]},
        [22, 26, 85, 131, 223],
        385102976,
    ),
}


def order_of(path, size, arguments):
    # The bytes of text are read from the footers, which depend on the version of pyarrow that wrote them.
    dataset = open_dataset(path, columns=["id", *arguments.get("group_by_length", ())])
    given = {"seed": 5, "reader_pool_type": "dummy", "disk_cache_share": 0} | arguments
    with GlobalBatchReader(dataset, global_batch_size=size, **given) as reader:
        steps = np.sort([batch.id for batch in islice(reader, 2 * ROWS // size)]).astype("<i8")
    return steps[0, :5].tolist(), zlib.crc32(steps.tobytes())


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    table = {"id": np.arange(ROWS), "text": ["x" * (row * 7 % 23) for row in range(ROWS)]}
    return write(tmp_path_factory.mktemp("order") / "rows", table, row_group_size=20)


@pytest.mark.parametrize("name", ORDERS)
def test_the_steps_have_the_rows_that_stored_runs_expect(path, name):
    size, arguments, *expected = ORDERS[name]
    assert list(order_of(path, size, arguments)) == expected


def test_the_sizes_that_the_order_of_large_data_follows_from_stay(path):
    dataset = open_dataset(path)

    def with_groups_of(size):
        groups = replace(dataset.groups, stored_bytes=np.full_like(dataset.groups.stored_bytes, size))
        return replace(dataset, groups=groups)

    assert WINDOW_BYTES == 32 << 20
    assert [affordable_lanes(with_groups_of(size << 20), 256) for size in (1, 4, 128)] == [256, 128, 85]
    assert affordable_lanes(dataset) == 16
    assert held_row_bytes(with_groups_of(20_000), deferred_columns(dataset, False)) == 1008
