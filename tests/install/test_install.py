"""Each way to install, with each framework's extra alone, into an empty environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.timeout(1800)

SOURCES = ("wheel", "sdist", "git")
# With the extras that it does not bring.
EXTRAS = {
    "lightning": ["keras"],
    "torch": ["lightning", "keras"],
    "keras": ["torch", "lightning"],
    "huggingface": ["lightning", "keras"],
}
CASES = [
    pytest.param(
        source, extra, marks=[pytest.mark.quick] if (source, extra) == ("wheel", "lightning") else []
    )
    for source in SOURCES
    for extra in EXTRAS
]


@pytest.fixture(scope="session")
def urls(tmp_path_factory):
    # From a copy, since a build leaves files in its tree, and would pick up those of an earlier one.
    tree = tmp_path_factory.mktemp("tree")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tree / name)
    subprocess.run([sys.executable, "-m", "build", "--sdist", "--wheel"], cwd=tree, check=True)
    [wheel], [sdist] = tree.glob("dist/*.whl"), tree.glob("dist/*.tar.gz")
    # The pip that Python 3.11 brings refuses a git URL without a host.
    repository = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": repository}


@pytest.fixture
def shell(tmp_path):
    """Runs commands in an empty folder, with an empty environment activated. Gives all that they printed."""
    home = tmp_path / "environment"
    venv.create(home, with_pip=True)
    own = ("PYTHONPATH", "PYSPARK_PYTHON", "PYTHONDONTWRITEBYTECODE", "TF_CPP_MIN_LOG_LEVEL")
    env = {name: value for name, value in os.environ.items() if name not in own}
    env["PATH"] = f"{home / 'bin'}{os.pathsep}{env['PATH']}"

    def run(*command, fails=False):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        ended = subprocess.run(command, cwd=tmp_path, env=env, **pipes)
        assert bool(ended.returncode) == fails, ended.stdout
        return ended.stdout

    yield run
    shutil.rmtree(home)  # Gigabytes each.


@pytest.mark.parametrize(("source", "extra"), CASES)
def test_an_installation_runs_the_main_job_and_names_what_it_lacks(urls, shell, tmp_path, source, extra):
    requirement = f"horovod-spark-ext[{extra}] @ {urls[source]}"
    shell("pip", "install", "--no-compile", "-c", str(ROOT / "constraints.txt"), requirement)
    assert "No broken requirements" in shell("pip", "check")
    found = shell("python", "-c", "import data_loaders as a, horovod_spark_ext as b; print(a, b)")
    assert found.count(str(tmp_path / "environment")) == 2

    shutil.copy(Path(__file__).with_name("job.py"), tmp_path)
    printed = shell("python", "job.py", extra)
    assert float(re.search(r"Mean error: (\S+)", printed)[1]) < 0.05
    assert "Epoch 8/8" in printed and "Could not write" not in printed
    assert 'Run: pip install "horovod-spark-ext[plot]"' in printed
    assert list(tmp_path.glob("store/runs/first/logs/epochs/events.out.tfevents.*"))
    framework = "torch" if extra == "huggingface" else extra
    assert re.search(rf"first +{framework} +finished", shell("horovod-spark-ext", "list", "store"))

    report = shell("horovod-spark-ext", "check")
    assert "2 Spark workers added" in report and report.endswith("All is well.\n")
    for other in EXTRAS[extra]:
        advice = f'Run: pip install "horovod-spark-ext[{other}]"'
        line = f"from horovod_spark_ext.{other} import {other.title()}Estimator"
        assert advice in report and shell("python", "-c", line, fails=True).strip().endswith(advice)
    if extra != "huggingface":
        line = "from horovod_spark_ext.huggingface import HuggingFaceEstimator"
        advice = 'Run: pip install "horovod-spark-ext[huggingface]"'
        assert shell("python", "-c", line, fails=True).strip().endswith(advice)

    (tmp_path / "data_loaders.py").write_text("BATCH = 1")
    shadowed = shell("python", "job.py", extra, fails=True).splitlines()[-1]
    assert f"{tmp_path / 'data_loaders.py'} shadows the data_loaders package" in shadowed
