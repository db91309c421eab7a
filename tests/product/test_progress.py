"""What a fit shows on the driver."""

import contextlib
import fcntl
import io
import logging
import os
import pty
import re
import struct
import sys
import termios
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from horovod_spark_ext import screen
from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.util import prepare_data
from horovod_spark_ext.launch.output import NOISE
from horovod_spark_ext.runtime import progress, worker_context
from horovod_spark_ext.staging.progress import _rows_in_sources
from horovod_spark_ext.training import throughput
from tests.contract.frameworks import Keras, Torch
from tests.contract.loaders import PlainLoader


@contextlib.contextmanager
def terminal():
    """A real one as standard output. Yields a function that gives what has been written to it."""
    controller, device = pty.openpty()
    fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
    written = bytearray()

    def read():
        with contextlib.suppress(OSError):  # The other end is closed.
            while data := os.read(controller, 1 << 16):
                written.extend(data)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        with open(device, "w", encoding="utf-8") as stream, contextlib.redirect_stdout(stream):
            yield lambda: written.decode(errors="replace")
    finally:
        reader.join()
        os.close(controller)


def left_on_screen(written):
    lines = []
    for line in written.split("\r\n"):
        shown = ""
        for part in line.split("\r"):
            text = part.removeprefix("\x1b[K")
            shown = text + (shown[len(text) :] if text == part else "")
        lines.append(shown.rstrip())
    return lines


def rank_log(store, model):
    [log] = Path(store.get_localized_path(store.get_run_path(model.getRunId()))).rglob("rank-0.log")
    return log.read_text()


def test_a_terminal_gets_a_bar_and_keeps_only_the_lines(framework, regression, monkeypatch):
    monkeypatch.setattr(throughput, "_BAR_SECONDS", 0)
    with terminal() as written:
        model = framework.estimator(verbose=1, epochs=2).fit_on_parquet(**regression.paths)
    bars = re.findall(
        r"\rEpoch (\d)/2 \|.{16}\| (\d)/6 steps  [\d,]+ rows/s  loss=([\d.e-]+)(.*?)\r", written() + "\r"
    )
    assert bars[0][:2] == ("1", "1") and re.match(r"  \d:\d\d left", bars[-1][3])
    opening, *epochs, summary, last = left_on_screen(written())
    assert opening == "Training on 1 worker with a batch of 4 rows and a learning rate of 0.02."
    val_loss = model.getEpochMetrics()[-1]["val_loss"]
    assert re.fullmatch(rf"Trained 2 epochs in 0:\d\d, to val_loss {val_loss:.4g}\.", summary) and not last
    for line, metrics in zip(epochs, model.getEpochMetrics(), strict=True):
        assert re.match(rf"Epoch {metrics['epoch'] + 1}/2  6 steps  [\d.]+s  [\d,]+ rows/s  ", line)
        assert f" loss={metrics['loss']:.4g}" in line and f"val_loss={metrics['val_loss']:.4g}" in line


@pytest.mark.release
def test_a_file_gets_plain_lines_from_two_workers_and_the_log_gets_the_noise(regression, store, capfd):
    backend = LocalBackend(2, env={"TF_CPP_MIN_LOG_LEVEL": "0"})
    notice = "cpu_feature_guard.cc:227] This TensorFlow binary is optimized"

    class Talking(PlainLoader):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            if self.name == "train" and worker_context.rank() == 0:
                print("no end of line", end="")
                # A warm worker has imported TensorFlow already, so it must repeat one of the notices.
                print(f"I0000 00:00:1798605732.188856    4281 {notice}", file=sys.stderr)

    estimator = Keras().estimator(
        backend=backend, store=store, verbose=1, epochs=2, data_loader_class=Talking
    )
    capfd.readouterr()
    model = estimator.fit_on_parquet(**regression.paths)
    shown = capfd.readouterr()
    starts = [
        "Training on 2 workers",
        "[0]<stdout>:no end of line",
        "Epoch 1/2  3 steps",
        "Epoch 2/2  3 steps",
        "Trained 2 epochs in ",
    ]
    lines = shown.out.removesuffix("\n").split("\n")
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
    assert "<stderr>" not in shown.err and not set(shown.out) & set("\r\x1b\x1e")
    log = rank_log(store, model)
    assert notice in log and lines[-2] in log and "2 workers, on " in log and "\x1e" not in log
    assert lines[-1].endswith(f"The run is {model.getRunId()!r}.")


@pytest.mark.release
def test_verbose_0_is_silent(framework, spark, store, capfd):
    frame = spark.range(16).selectExpr("array(id / 16, 0D, 1D) as x", "id / 16 as y")
    estimator = framework.estimator(num_proc=2, store=store, verbose=0, validation=0.25)
    capfd.readouterr()
    model = estimator.fit(frame)
    assert capfd.readouterr() == ("", "")
    assert "Epoch 1/1" in rank_log(store, model)


def test_staging_counts_its_rows_while_it_runs(spark, store, tmp_path):
    gate = tmp_path / "gate"

    def last_partition_waits(batches):
        for batch in batches:
            deadline = time.monotonic() + 60
            while batch["id"][0].as_py() and not gate.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            yield batch

    frame = spark.range(3000, numPartitions=2).mapInArrow(last_partition_waits, "id long")
    with terminal() as written:

        def open_gate():
            deadline = time.monotonic() + 60
            while "Staging  1,500 rows" not in written() and time.monotonic() < deadline:
                time.sleep(0.05)
            gate.touch()

        threading.Thread(target=open_gate).start()
        with prepare_data(2, store, frame.selectExpr("id", "id as y"), ["y"], ["id"], verbose=1):
            assert not list(Path(store.get_localized_path(store.prefix_path)).rglob("_progress"))
    assert re.search(r"\rStaging  1,500 rows  [\d,]+ rows/s  0:\d\d", written())
    assert left_on_screen(written())[0].startswith("Staged 3,000 rows in ")


@pytest.mark.release
def test_a_fit_shows_staging_epochs_and_a_summary_and_only_verbose_2_adds_paths(framework, spark, capfd):
    rows = spark.sparkContext.parallelize(range(16), 2).map(lambda at: ([at / 16, 0.0, 1.0], at / 16))
    frame = rows.toDF("x array<double>, y double")
    capfd.readouterr()
    framework.estimator(num_proc=2, verbose=1, validation=0.25).fit(frame)
    shown = capfd.readouterr()
    assert [line.split()[0] for line in shown.out.splitlines()] == ["Staged", "Training", "Epoch", "Trained"]
    assert "file:" not in shown.out and not shown.err
    framework.estimator(verbose=2).fit(frame)
    shown = capfd.readouterr().out
    assert shown.count(" at file://") == 2 and "it reads an RDD" in shown and "1 worker, on " in shown


@pytest.mark.release
@pytest.mark.parametrize("is_filtered", [False, True])
def test_staging_estimates_its_time_left(spark, store, is_filtered):
    frame = spark.range(48, numPartitions=8)
    frame = frame.where("id % 6 != 0") if is_filtered else frame
    # Each of the two task slots spends about 6 s on its rows.
    slow = frame.selectExpr("id", "id + length(reflect('java.lang.Thread', 'sleep', 250L)) as y")
    with terminal() as written, prepare_data(2, store, slow, ["y"], ["id"], verbose=1):
        pass
    left = [int(each) for each in re.findall(r"\rStaging  \d+ rows  [\d,]+ rows/s  0:(\d\d) left", written())]
    assert left and max(left) <= 20


@pytest.mark.release
def test_the_rows_to_stage_are_estimated_from_footers_unless_a_filter_hides_them(spark, tmp_path):
    spark.range(40_000, numPartitions=20).write.parquet(str(tmp_path / "rows"))
    frame = spark.read.parquet(str(tmp_path / "rows")).selectExpr("id + 1 as x")
    assert _rows_in_sources(frame) == pytest.approx(40_000, rel=0.05)
    assert _rows_in_sources(frame.where("x > 5")) is None


def test_rates_and_the_time_left_follow_the_clock(monkeypatch):
    clock, sent = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(throughput, "send", sent.append)
    meter = throughput.ThroughputMeter(verbose=2, step_rows=5000, steps=10, last_epoch=200)
    meter.begin_epoch(0, 0)
    for step in range(1, 11):
        clock.now += 22 if step == 1 else 2  # The first step compiles.
        meter.step(step, 10, lambda: 0.25)
    meter.end_epoch(10, 50_000, {"val_loss": 0.5}, is_last=False)
    # 1,995 steps of 2 s are 66.5 minutes.
    assert sent[4].line == "Epoch 1/200  step 5/10  833 rows/s  loss=0.25  1:06:30 left"
    assert (
        sent[-1].line == "Epoch 1/200  10 steps  40.0s  1,250 rows/s  loss=0.25  val_loss=0.5  1:06:20 left"
    )


def test_a_long_epoch_gets_a_plain_line_now_and_then(monkeypatch):
    clock, stream = SimpleNamespace(now=0), io.StringIO()
    monkeypatch.setattr(screen, "time", SimpleNamespace(monotonic=lambda: clock.now))
    shown = screen.Screen(logging.getLogger("horovod_spark_ext.test"), 1, stream)
    for clock.now in range(1, 70):
        shown.update("Epoch 1/1", "steps", clock.now, 100)
    assert stream.getvalue() == "Epoch 1/1  30/100 steps\nEpoch 1/1  60/100 steps\n"


def test_a_program_that_logs_to_the_screen_gets_each_line_once(regression, capsys, caplog, monkeypatch):
    logger = logging.getLogger("horovod_spark_ext")
    caplog.set_level(logging.INFO, logger.name)
    Torch().estimator(verbose=1).fit_on_parquet(**regression.paths)
    assert "Epoch 1/1" in caplog.text and "Epoch 1/1" in capsys.readouterr().out
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
    Torch().estimator(verbose=1).fit_on_parquet(**regression.paths)
    shown = capsys.readouterr()
    assert not shown.out and shown.err.count("Epoch 1/1") == 1


def test_a_backends_file_gets_stamped_lines_whatever_the_program_logs(regression, caplog, monkeypatch):
    logger, file = logging.getLogger("horovod_spark_ext"), io.StringIO()
    caplog.set_level(logging.INFO, logger.name)
    monkeypatch.setattr(logger, "handlers", [logging.StreamHandler()])
    backend = LocalBackend(1, stdout=file, prefix_output_with_timestamp=True)
    Torch().estimator(backend=backend, verbose=1).fit_on_parquet(**regression.paths)
    [stamp] = re.findall(r"(.*)  Epoch 1/1  6 steps", file.getvalue())
    assert abs(time.mktime(time.strptime(stamp)) - time.time()) < 600


def test_a_closed_screen_does_not_end_a_fit(regression):
    closed = io.StringIO()
    closed.close()
    with contextlib.redirect_stdout(closed):
        assert Torch().estimator(verbose=2).fit_on_parquet(**regression.paths).getEpochMetrics()


@pytest.mark.parametrize(
    ("line", "is_hidden"),
    [
        ("I0000 00:00:1798303200.622203    3090 grpc_server_lib.cc:469] Started server\n", True),
        ("2025-01-02 03:04:05.678: I tensorflow/core/util/port.cc:153] oneDNN custom operations\n", True),
        ("E0000 00:00:1798303200.1 30 cuda_dnn.cc:8310] Unable to register cuDNN factory\n", True),
        (
            "[Gloo] Rank 0 is connected to 1 peer ranks. Expected number of connected peer ranks is : 1\n",
            True,
        ),
        ("W0000 00:00:1798303200.1 30 bfc_allocator.cc:501] Allocator ran out of memory\n", False),
        ("F0000 00:00:1798303200.1 30 cuda_dnn.cc:1] Check failed\n", False),
        ("I1226 19:56:11.622203 1402 train.py:12] mine, through absl\n", False),
        ("I am the user's own line\n", False),
    ],
)
def test_only_routine_notices_are_noise(line, is_hidden):
    assert bool(NOISE.match(line)) == is_hidden


def test_a_garbled_report_is_dropped_and_the_text_before_it_is_kept():
    assert progress.split_report('mine\x1ehorovod_spark_ext {"line": "Epo') == ("mine\n", None)
