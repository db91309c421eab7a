"""The check of a cluster, on executor processes, under spark-submit and through Spark Connect."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning

from horovod_spark_ext import check_cluster
from tests.cluster import pythons, sessions
from tests.launch.jobs import wait_for
from tests.manual import blocks, run_page, runs
from tests.product.test_check import contents, parts_of

pytestmark = pytest.mark.timeout(900)

TOKEN = "open-sesame-0123"


def run(folder, *command, status):
    env = os.environ | {"SPARK_HOME": str(sessions.spark_home(folder / "spark"))}
    ended = subprocess.run(
        list(map(str, command)), cwd=folder / "spark", env=env, capture_output=True, text=True
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    assert TOKEN not in ended.stdout + ended.stderr
    return parts_of(ended.stdout)


def check(folder, *options, status):
    command = [sys.executable, "-m", "horovod_spark_ext", "check", "--framework", "torch"]
    return run(folder, *command, *options, status=status)


def failures(parts):
    return {name for name, text in parts.items() if text.startswith("FAILED")}


@pytest.mark.quick
def test_the_command_fits_on_executors_that_lack_the_package_and_leaves_no_folder(tmp_path):
    conf = {
        "spark.pyspark.python": pythons.python_without(tmp_path / "bare"),
        "spark.driver.extraJavaOptions": sessions.SMALL_JVM,
        "spark.executor.extraJavaOptions": sessions.SMALL_JVM,
        "spark.ui.enabled": "false",
    }
    options = [f"--conf={name}={value}" for name, value in conf.items()]
    store = tmp_path / "new" / "store"
    parts = check(tmp_path, "--master", "local-cluster[2,1,1024]", "--store", store, *options, status=0)
    assert parts["Slots"] == "ok 2 on 2 executors" and parts["Fit"].startswith("ok PyTorch learnt")
    assert not store.parent.exists()


def test_faults_that_do_not_depend_on_each_other_are_all_found_at_once(tmp_path, capsys):
    python = pythons.python_without(tmp_path / "other", "keras", "pytorch_lightning")
    older = pythons.site_packages(tmp_path / "other") / "pytorch_lightning"
    shutil.copytree(Path(pytorch_lightning.__file__).parent, older)
    with (older / "__init__.py").open("a") as source:
        source.write("__version__ = '2.0.9'\n")
    # On one machine a worker would find the driver's Keras, so this one is broken and not absent.
    (older.parent / "keras.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    script = tmp_path / "find-gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0"]}'\n""")
    script.chmod(0o755)
    conf = {
        "spark.master": "local-cluster[1,1,1024]",
        "spark.pyspark.python": python,
        "spark.worker.resource.gpu.discoveryScript": script,
        **{f"spark.{each}.resource.gpu.amount": "1" for each in ("worker", "executor", "task")},
    }
    (tmp_path / "file").touch()
    with sessions.local_cluster(tmp_path, **conf) as spark:
        assert not check_cluster(spark, tmp_path / "file" / "store")
        assert spark.range(3).count() == 3
    parts = parts_of(capsys.readouterr().out)
    assert failures(parts) == {"Store", "Lightning", "Keras", "GPUs"}, parts
    assert re.search(r"cannot write to \S+/file/store .* Check the path", parts["Store"])
    assert re.search(r"has 2\.0\.9\. Give the driver and the executors the same", parts["Lightning"])
    assert 'libcudnn.so.9 is missing. Run `pip install "horovod-spark-ext[keras]"`' in parts["Keras"]
    assert "build for the CPU. Install a CUDA build" in parts["GPUs"]
    assert parts["Fit"].startswith("skipped")


@pytest.mark.parametrize("limit", ["100m", "1g"])
def test_a_limit_on_pythons_memory_is_named_whatever_it_breaks(tmp_path, capsys, limit):
    conf = {"spark.master": "local-cluster[1,1,1024]", "spark.executor.pyspark.memory": limit}
    with sessions.local_cluster(tmp_path, **conf) as spark:
        assert not check_cluster(spark, tmp_path / "store", frameworks=["keras"])
    said = parts_of(capsys.readouterr().out)["Memory"]
    assert re.match(r"FAILED .* by spark\.executor\.pyspark\.memory.* Remove that limit", said)
    assert not (tmp_path / "store").exists()


def test_executors_whose_python_does_not_start_get_the_remedy(tmp_path, capsys):
    with sessions.local_cluster(tmp_path, **{"spark.pyspark.python": "/no/such/python"}) as spark:
        assert not check_cluster(spark, tmp_path / "store", frameworks=["torch"])
    assert re.match(
        r"FAILED .*/no/such/python.* PYSPARK_PYTHON", parts_of(capsys.readouterr().out)["Executors"]
    )


def test_ctrl_c_leaves_nothing_in_the_store(tmp_path):
    command = [sys.executable, "-m", "horovod_spark_ext", "check", "--framework=torch", "--master=local[2]"]
    with subprocess.Popen(
        [*command, "--store", tmp_path],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        wait_for(lambda: list(tmp_path.glob("_check-*/mail-*/status*")), 600)
        process.send_signal(signal.SIGINT)
        assert "Fit" not in process.communicate()[0] and process.returncode
    assert not contents(tmp_path)


@runs("reference/command-line")
def test_the_manuals_program_checks_a_session_and_runs_under_spark_submit(tmp_path):
    here = [("s3://bucket", tmp_path), ("(8,", "(2,"), ("eth1", "lo")]
    with (
        sessions.local_cluster(tmp_path, **{"spark.dynamicAllocation.enabled": "true"}),
        pytest.raises(SystemExit, match="0"),
    ):
        run_page("reference/command-line", {}, here)
    assert not (tmp_path / "training").exists()

    [program] = blocks("docs/reference/command-line.md")
    (tmp_path / "check.py").write_text(program.replace("s3://bucket", str(tmp_path)))
    submit = sessions.spark_home(tmp_path / "spark") / "bin" / "spark-submit"
    parts = run(tmp_path, submit, "--master", "local[2]", tmp_path / "check.py", status=1)
    assert parts["Driver"].startswith("ok") and "num_proc=8 needs 8 task slots" in parts["Slots"]


def test_through_spark_connect_the_command_fits_or_names_what_is_missing(tmp_path):
    command = [sys.executable, "-m", "tests.cluster.connect_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    (store := tmp_path / "store").mkdir()
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server:
        url = next(line for line in server.stdout if line.startswith("sc://")).strip()
        remote = ["--remote", f"{url}/;x-api-key={TOKEN}"]
        parts = check(tmp_path, *remote, "--store", store, status=0)
        assert "through Spark Connect" in parts["Spark"] and parts["Fit"].startswith("ok PyTorch learnt")
        assert "Java" not in parts and not contents(store)
        parts = check(tmp_path, *remote, status=1)
        assert failures(parts) == {"Store"} and "a fit on a cluster needs one" in parts["Store"]


@pytest.mark.parametrize("url", [f"sc://127.0.0.1:{{}}/;token={TOKEN}", "spark://127.0.0.1:{}"])
def test_a_cluster_that_does_not_answer_fails_within_the_timeout_and_no_token_is_shown(tmp_path, url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        master = url.format(deaf.getsockname()[1])
        parts = check(
            tmp_path, "--master", master, "--timeout", 5, f"--conf=spark.a.secret={TOKEN}", status=1
        )
    assert re.match(
        r"FAILED There is no session with \w+://127\.0\.0\.1:\d+\. .* Check the URL", parts["Spark"]
    )
