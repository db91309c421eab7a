"""The command line, on stores that real fits have filled."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from horovod_spark_ext.cli.main import main
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.staging.cache import catalog
from horovod_spark_ext.stores import access, leases
from tests.contract.frameworks import Torch
from tests.recovery.loaders import preempted_after

ODD = "../a b/*%41"
DAY = 24 * 3600


@pytest.fixture(scope="module")
def filled(spark, tmp_path_factory):
    """A finished run on 24 rows, and an interrupted one that keeps its 32."""
    folder = tmp_path_factory.mktemp("filled")
    frame = spark.range(32).selectExpr("array(id / 32, 0D, 1D) as x", "id / 32 as y")
    estimator = Torch().estimator(store=Store.create(folder), epochs=2)
    estimator.fit(frame.limit(24), {"run_id": "done", "backend": LocalBackend(1)})
    with pytest.raises(WorkerError, match="preempted"):
        estimator.fit(frame, {"run_id": ODD, "data_loader_class": preempted_after(10)})
    return folder


@pytest.fixture
def folder(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "store")


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


def contents(command, *store):
    listed = json.loads(command("list", *store, "--json"))
    runs = {each["run_id"]: each["state"] for each in listed["runs"]}
    return runs, {each["train_rows"]: each["name"] for each in listed["datasets"]}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def age(folder, days):
    then = time.time() - days * DAY
    for path in files_in(folder):
        os.utime(path, (then, then))
    for manifest in folder.rglob("_manifest.json"):
        manifest.with_name("_last_used").write_text(repr(then))


def test_list_and_show_tell_what_was_fitted(folder, command):
    runs, datasets = contents(command, folder)
    assert runs == {"done": "finished", ODD: "interrupted"} and set(datasets) == {24, 32}
    table = [line.split() for line in command("list", folder).splitlines()]
    assert [datasets[24], "24", "0"] in [row[:3] for row in table]
    assert ["done", "torch", "finished"] in [row[:3] for row in table]

    run = json.loads(command("show", folder, "done", "--json"))
    assert run["size_bytes"] == sum(map(len, files_in(folder / "runs" / "done").values()))
    assert (run["dataset"], run["checkpoints"]) == (datasets[24], 2)
    assert "Epoch 2/2  6 steps" in command("show", folder, "done")
    dataset = json.loads(command("show", folder, datasets[32][:10], "--json"))
    assert (dataset["columns"], dataset["kept_for_runs"]) == (["x", "y"], [ODD])


def test_a_dry_run_deletes_nothing_and_says_what_the_real_one_does(folder, command):
    (folder / "runs" / "not ours").mkdir()
    (folder / "runs" / "not ours" / "notes").write_text("mine")
    age(folder, 40)
    before = files_in(folder)
    assert command("delete", folder, "--older-than", "6w") == "Nothing to delete.\n"
    planned = command("delete", folder, "--older-than", "30d", "--dry-run")
    assert files_in(folder) == before and planned.count("Would delete") == 5
    assert command("delete", folder, "--older-than", "30d") == planned.replace("Would delete", "Deleted")
    assert list(files_in(folder).values()) == [b"mine"]
    assert [path.name for path in (folder / "runs").iterdir()] == ["not ours"]


def test_what_is_recent_in_use_or_needed_to_resume_stays(folder, command):
    store, (_, datasets) = Store.create(folder), contents(command, folder)
    age(folder / "staged_datasets", 40)
    age(folder / "runs" / "done", 40)
    with leases.run_lock(store, "done"), catalog.lease(store, datasets[24]):
        said = command("delete", folder, "--older-than", "30d")
        assert "Kept run done: a fit is using it" in command("delete", folder, "done", status=1)
        assert contents(command, folder) == ({"done": "running", ODD: "interrupted"}, datasets)
    assert said.count("a fit is using it") == 2 and f"the unfinished run {ODD!r} needs it" in said
    command("delete", folder, "--older-than", "30d", "--only", "datasets")
    assert contents(command, folder) == ({"done": "finished", ODD: "interrupted"}, {32: datasets[32]})
    assert "Would delete run done" in command("delete", folder, "--dry-run", "--", "done")
    command("delete", folder, "--only", "runs", ODD)
    assert contents(command, folder) == ({"done": "finished"}, {32: datasets[32]})


def test_a_store_on_s3_takes_its_options(folder, command, s3, monkeypatch):
    url = s3.folder()
    store = Store.create(url, storage_options=s3.storage_options)
    for path, data in files_in(folder).items():
        access.write_bytes(store, f"{url}/{path.relative_to(folder)}", data)
    options = [
        f"--option={key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in s3.storage_options.items()
    ]
    runs, datasets = contents(command, url, *options)
    assert runs == {"done": "finished", ODD: "interrupted"}
    command("delete", url, ODD, datasets[24], *options)
    assert contents(command, url, *options) == ({"done": "finished"}, {32: datasets[32]})
    assert command("delete", url, "--older-than", "1h", *options) == "Nothing to delete.\n"


def test_mistakes_get_one_line_and_delete_nothing(folder, command, capsys, caplog):
    before = files_in(folder)
    assert "There is no store at" in command("list", folder / "typo", status=1)
    assert "no run or dataset named 'typo'" in command("show", folder, "typo", status=1)
    assert "no 'typo' among" in command("delete", folder, "done", "typo", status=1)
    ages = ["--older-than", "30"], ["--older-than=-1d"], ["done", "--older-than", "1d"]
    for wrong in ([], ["done", "--dryrun"], *ages):
        with pytest.raises(SystemExit, match="2"):
            main(["delete", str(folder), *wrong])
    assert files_in(folder) == before
    (folder / "runs" / "done" / "run.json").write_text('{"format_version": 99}')
    assert list(contents(command, folder)[0]) == [ODD] and "format version 99" in caplog.text
    (folder / "runs" / "done" / "run.json").write_text('{"format_version": 2}')
    assert list(contents(command, folder)[0]) == [ODD] and "run.json is damaged" in caplog.text


def test_check_names_a_missing_java_and_a_broken_framework(tmp_path):
    """tests/install runs it where all is well."""
    for name in ("torch", "tensorflow"):
        (tmp_path / f"{name}.py").write_text("raise OSError('libbroken.so: cannot open shared object file')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    env = os.environ | {"JAVA_HOME": str(tmp_path), "PYTHONPATH": path}
    ended = subprocess.run(
        [sys.executable, "-m", "horovod_spark_ext", "check"], env=env, capture_output=True, text=True
    )
    said = " ".join(ended.stdout.split())
    assert ended.returncode == 1
    assert f"FAILED Java There is no {Path(tmp_path, 'bin', 'java')}. Spark needs Java 17" in said
    assert "FAILED PyTorch OSError: libbroken.so" in said and "FAILED Allreduce" in said
