import ctypes
import hashlib
import io
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.runtime import worker_context
from tests.launch import jobs


def test_workers_are_fresh_processes_that_know_their_place():
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "OMP_NUM_THREADS", "A", "B")
    backend = LocalBackend(3, env={"A": "backend", "B": "backend", "OMP_NUM_THREADS": "5", "RANK": "9"})
    results = backend.run(jobs.describe, names, env={"B": "call"})

    assert len({result["pid"] for result in results} - {os.getpid()}) == 3
    for rank, result in enumerate(results):
        assert (result["rank"], result["size"], result["local_rank"]) == (rank, 3, rank)
        assert (result["host"], result["threads"], result["in_driver"]) == ("127.0.0.1", 5, False)
        assert result["peers"] == ["rank 0", "rank 1", "rank 2"]
        assert list(result["env"].values()) == [str(rank), "3", str(rank), "5", "backend", "call"]
        assert result["heavy_modules"] == []


def test_a_large_job_and_a_large_result_arrive_whole():
    data = os.urandom(1 << 20) * 40
    [(digest, echo)] = LocalBackend().run(
        lambda *, blob: (hashlib.md5(blob).digest(), blob), (), {"blob": data}
    )
    assert digest == hashlib.md5(data).digest()
    assert echo == data


def test_output_arrives_while_the_job_runs_with_its_rank_and_stream(tmp_path):
    seen = tmp_path / "seen"

    class Screen(io.StringIO):
        def write(self, text):
            if "50%" in text:
                seen.touch()
            return super().write(text)

    def job():
        print("python é")
        ctypes.CDLL(None).puts(b"native")
        os.write(2, b"bad byte \xff\n\r10%\r50%")
        jobs.wait_for(seen.exists)
        print("no line end", end="")

    out, err = Screen(), Screen()
    LocalBackend(2, stdout=out, stderr=err).run(job)
    for rank in (0, 1):
        own = [line for line in out.getvalue().splitlines() if line.startswith(f"[{rank}]")]
        assert own == [f"[{rank}]<stdout>:{text}" for text in ("python é", "native", "no line end")]
        assert f"[{rank}]<stderr>:bad byte \\xff\n" in err.getvalue()
        assert f"[{rank}]<stderr>:10%\r" in err.getvalue()


def test_a_flood_of_output_loses_no_line_and_can_carry_timestamps():
    out = io.StringIO()
    backend = LocalBackend(stdout=out, prefix_output_with_timestamp=True)
    backend.run(lambda: print("\n".join(f"{number:0100}" for number in range(30_000))))
    numbers = re.findall(r"^\w{3} \w{3} .* \d{4}\[0\]<stdout>:(\d+)$", out.getvalue(), re.MULTILINE)
    assert list(map(int, numbers)) == list(range(30_000))


def test_an_exception_arrives_with_rank_traceback_and_output_and_leaves_no_process(tmp_path, capsys):
    with pytest.raises(WorkerError, match=r"rank 1 on .* raised KeyError: 'second batch'") as caught:
        LocalBackend(2).run(jobs.misbehave, (tmp_path, jobs.raise_key_error))
    assert caught.value.rank == 1
    assert "in raise_key_error" in caught.value.traceback
    assert caught.value.traceback.strip() in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)
    assert "[1]<stdout>:last words" in capsys.readouterr().out
    assert jobs.survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with code 0 before it returned a result"),
        (lambda: sys.exit(3), "raised SystemExit: 3"),
    ],
    ids=["killed", "silent exit", "sys.exit"],
)
def test_a_worker_that_dies_is_named_and_leaves_no_process(tmp_path, capsys, action, message):
    with pytest.raises(WorkerError, match=f"rank 1 on .* {message}"):
        LocalBackend(2).run(jobs.misbehave, (tmp_path, action))
    assert "[1]<stdout>:last words" in capsys.readouterr().out
    assert jobs.survivors(tmp_path) == []


def test_a_killed_supervisor_fails_its_rank_and_stops_the_others():
    def job():
        worker_context.current().exchange("up", "")
        if worker_context.rank() == 1:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(WorkerError, match=r"rank 1 on .* was killed by SIGKILL"):
        LocalBackend(2).run(job)


def test_an_exception_that_cannot_be_unpickled_still_arrives_as_text():
    class NeedsTwoError(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def job():
        raise NeedsTwoError("this", "that")

    with pytest.raises(WorkerError, match="NeedsTwoError: this and that") as caught:
        LocalBackend().run(job)
    assert caught.value.__cause__ is None


def test_a_traceback_shows_the_file_and_line_of_a_function_sent_by_value():
    with pytest.raises(WorkerError) as caught:
        LocalBackend().run(lambda: [1 / zero for zero in [0]])
    assert __file__ in caught.value.traceback
    assert "1 / zero" in caught.value.traceback


def test_a_result_that_cannot_be_pickled_is_an_error():
    with pytest.raises(WorkerError, match="cannot pickle"):
        LocalBackend().run(threading.Lock)


def test_a_thread_that_never_ends_does_not_hold_the_worker():
    def job():
        threading.Thread(target=time.sleep, args=(600,)).start()
        return "done"

    assert LocalBackend().run(job) == ["done"]


def test_an_exchange_that_a_rank_never_joins_ends_at_the_timeout():
    def job():
        return time.sleep(600) if worker_context.rank() else worker_context.current().exchange("port", "")

    with pytest.raises(WorkerError, match=r"Ranks \[1\] did not exchange 'port' within 0.3 s"):
        LocalBackend(2, timeout=0.3).run(job)


def test_an_exchange_key_can_be_reused_and_a_rank_that_left_is_noticed():
    def job():
        context = worker_context.current()
        for word in ("a", "b"):
            assert context.exchange("x/../y", f"{word}{context.rank}") == [f"{word}0", f"{word}1"]
        if context.rank == 0:
            context.exchange("x/../y", "c")

    with pytest.raises(WorkerError, match=r"Ranks \[1\] ended without exchanging"):
        LocalBackend(2).run(job)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_workers_and_their_children_end_with_the_driver(tmp_path, signal_number):
    # The workers hold the GIL in native code, where no thread of their own could notice anything.
    script = (
        "import ctypes, signal, sys\n"
        "from horovod_spark_ext.common.backend import LocalBackend\n"
        "from tests.launch import jobs\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "job = lambda folder: (jobs.start_family(folder), ctypes.PyDLL(None).sleep(600))\n"
        "LocalBackend(2).run(job, sys.argv[1:])"
    )
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", script, tmp_path], env=env, stderr=subprocess.PIPE
    ) as driver:
        try:
            jobs.wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        finally:
            driver.send_signal(signal_number)
        errors = driver.communicate(timeout=60)[1]
    if signal_number == signal.SIGINT:
        assert errors.endswith(b"KeyboardInterrupt\n")
        assert jobs.survivors(tmp_path) == []
        assert list(tmp_path.glob("horovod-*")) == []
    jobs.wait_for(lambda: not jobs.survivors(tmp_path), 30)


def test_the_executable_given_runs_the_workers_and_a_missing_one_is_named(tmp_path):
    wrapper = tmp_path / "my python"
    wrapper.write_text(f'#!/bin/sh\nWRAPPED=yes exec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    assert LocalBackend(executable=wrapper).run(os.getenv, ("WRAPPED",)) == ["yes"]
    with pytest.raises(RuntimeError, match=r"cannot start a worker.*absent"):
        LocalBackend(executable=tmp_path / "absent").run(print)
