"""No process holds, or maps, a whole table on its way from a fit to scoring."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.cluster.table_peaks import ROWS, WIDTH


@pytest.mark.release
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_a_table_of_1_gib_costs_each_process_a_part_of_that(tmp_path):
    try:
        printed = subprocess.check_output([sys.executable, "-m", "tests.cluster.table_peaks", tmp_path])
    finally:
        shutil.rmtree(tmp_path)  # It holds gigabytes.
    growth, table = json.loads(printed.splitlines()[-1]), ROWS * WIDTH * 4
    print({name: [each >> 20 for each in peaks] for name, peaks in growth.items()})
    for name, (resident, address_space) in growth.items():
        # Each of four workers holds a quarter.
        assert resident < (0.45 if "workers" in name else 0.2) * table, name
        assert address_space < 0.6 * table, name
    assert growth["workers"][0] > 0.2 * table, "the measurement sees a worker's share"
