import errno
from types import SimpleNamespace

import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.runtime import progress
from tests.launch import flaky, jobs


@pytest.fixture
def clock():
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    return clock


def failing(error, clock, until):
    def action():
        if clock.now < until:
            raise error
        return "done"

    return action


class EndpointConnectionError(Exception):
    """As botocore's, which is no OSError."""


@pytest.mark.parametrize("error", [OSError(errno.EIO, "io"), TimeoutError(), EndpointConnectionError()])
def test_a_passing_error_is_ridden_out_for_a_minute_and_no_longer(clock, error):
    assert progress.persist(failing(error, clock, until=55), clock=clock) == "done"
    clock.now = 0.0
    with pytest.raises(type(error)):
        progress.persist(failing(error, clock, until=1000), clock=clock)
    assert 60 <= clock.now < 65


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "full"), PermissionError(), FileNotFoundError(), ValueError()]
)
def test_a_lasting_error_is_raised_at_once(clock, error):
    with pytest.raises(type(error)):
        progress.persist(failing(error, clock, until=1), clock=clock)
    assert clock.now == 0


@pytest.mark.release
def test_a_result_survives_an_outage_that_begins_as_the_worker_returns(tmp_path, capsys):
    def job():
        flaky.go_down(tmp_path, 8.5)  # Longer than one poll of the store waits.
        print("last line")
        return "model"

    url = f"flaky://{tmp_path}/mail"
    assert jobs.launch(LocalBackend(), job, url, storage_options=flaky.OPTIONS) == ["model"]
    assert "[0]<stdout>:last line" in capsys.readouterr().out
    assert [file.name for file in (tmp_path / "mail").iterdir()] == ["rank-0.log"]
