"""What setup.py allows is what the stacks of the Makefile install."""

import os
import runpy
import subprocess
import sys
from unittest import mock

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.conftest import ROOT
from tests.contract.frameworks import FRAMEWORKS

# These extras serve the repository's own tools, and constraints.txt pins them.
FOR_DEVELOPERS = ("dev", "docs", "examples")


def declared():
    """Each requirement that a user can ask for."""
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(str(ROOT / "setup.py"))
    arguments = setup.call_args.kwargs
    extras = [
        each for name, each in arguments["extras_require"].items() if not name.startswith(FOR_DEVELOPERS)
    ]
    return [Requirement(line) for lines in (arguments["install_requires"], *extras) for line in lines]


def pins(stack):
    name = "constraints.txt" if stack == "current" else f"constraints-{stack}.txt"
    lines = (ROOT / name).read_text(encoding="utf-8").splitlines()
    pairs = (line.split("==") for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(name): Version(version) for name, version in pairs}


def test_every_floor_in_setup_py_is_a_pin_of_a_lowest_stack():
    pinned = {*pins("lowest").items(), *pins("lowest-extras").items()}
    # These run on no lowest stack's torch, so their floors are the versions that `make test` runs.
    recent = ("transformers", "peft", "onnx", "onnxruntime", "onnxscript", "tf2onnx")
    pinned |= {(name, pins("current")[name]) for name in recent}
    untested = []
    for each in declared():
        floor = next((Version(bound.version) for bound in each.specifier if bound.operator == ">="), None)
        if (canonicalize_name(each.name), floor) not in pinned:
            untested.append(str(each))
    assert untested == []


def test_setup_py_allows_every_pin_of_the_newest_stack():
    newest = pins("newest")
    versions = [(each, newest.get(canonicalize_name(each.name))) for each in declared()]
    assert [str(each) for each, version in versions if version and version not in each.specifier] == []
    assert newest["pandas"].major >= 3


@pytest.mark.parametrize("version", ["2.15.0", "3.9.2", "3.12.4"])
def test_an_old_keras_is_refused_with_the_remedy_for_this_python(tmp_path, version):
    (folder := tmp_path / f"keras-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: keras\nVersion: {version}\n")
    env = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-c", "import horovod_spark_ext.keras"]
    error = subprocess.run(command, env=env, capture_output=True, text=True).stderr.splitlines()[-1]
    assert f"needs Keras 3.16 or newer, and {sys.executable} has {version}." in error
    assert ("under Python 3.11 or newer" in error) == (sys.version_info < (3, 11))


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda each: each.name)
def test_a_save_of_another_python_loads_unless_it_holds_bytecode(framework, spark, tmp_path):
    with mock.patch("platform.python_version", lambda: "3.9.1"):
        framework.estimator(epochs=7).save(str(tmp_path / "plain"))
        framework.estimator(transformation_fn=lambda row: row).save(str(tmp_path / "code"))
    assert framework.estimator_class().load(str(tmp_path / "plain")).getEpochs() == 7
    with pytest.raises(RuntimeError, match=r"hold code from a script .* \(3\.9\.1; this is 3\.1"):
        framework.estimator_class().load(str(tmp_path / "code"))
