"""The seeded faults prove something only if their checks fail on what they look for."""

import hashlib
import json
import subprocess
import time

import psutil
import pytest

from tests.chaos import remains, strikes
from tests.chaos.play import Hang, time_limit
from tests.chaos.seeded import play
from tests.chaos.seeded.plans import Fault

STEPS = [[0, 1], [2, 3], [4, 5], [6, 7]]


def check(folder, fault, *launches):
    (folder / "sizes").write_text("1\n" * len(launches))
    for number, steps in enumerate(launches):
        (folder / f"rows-{number}-0").write_text("".join(f"{json.dumps(each)}\n" for each in steps))
    play._check_steps(folder, {0: Fault(fault, 0, 0)}, STEPS, 1)


@pytest.mark.parametrize(
    ("fault", "rest", "message"),
    [
        ("sigterm", STEPS[1:], "began at 1, not 2"),
        ("kill", STEPS, "began at 0, not 2"),
        ("kill", STEPS[3:], "began at 3, not 2"),
        ("kill", [[4, 5], [6]], "lost or repeated a row"),
        ("kill", STEPS[2:3], "ended after step 3"),
    ],
)
def test_a_lost_row_and_a_step_too_many_are_noticed(tmp_path, fault, rest, message):
    check(tmp_path, "kill", STEPS[:2], STEPS[1:])
    with pytest.raises(AssertionError, match=message):
        check(tmp_path, fault, STEPS[:2], rest)


def test_a_torn_checkpoint_is_noticed(tmp_path):
    (tmp_path / "recovery").mkdir()
    (file := tmp_path / "recovery" / f"1-1-{hashlib.sha256(b'whole').hexdigest()}").write_bytes(b"whole")
    remains.check_whole(tmp_path)
    file.write_bytes(b"who")
    with pytest.raises(AssertionError, match="is torn"):
        remains.check_whole(tmp_path)


def test_a_stray_process_is_noticed(tmp_path):
    with subprocess.Popen(["sleep", "60"]) as child:
        strikes.mark(tmp_path, psutil.Process(child.pid))
        found = remains.strays(tmp_path, 0)
        child.kill()
    assert [each.pid for each in found] == [child.pid]
    assert not remains.strays(tmp_path, 0)


@pytest.mark.release
def test_a_hang_is_noticed_and_no_retry_can_swallow_it():
    assert not issubclass(Hang, Exception)
    with pytest.raises(Hang), time_limit(1):
        time.sleep(60)
