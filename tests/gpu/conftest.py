"""These tests run with neither tests/conftest.py nor Java. `TEST_DEVICE=cpu` runs them without a GPU."""

import os
import sys

import pytest
import torch

from tests.gpu.networks import DEVICE


def pytest_configure():
    if DEVICE == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError(
            f"These tests need a GPU, and torch {torch.__version__} in {sys.executable} sees none. Name a "
            "Python with a CUDA build of torch: make test-gpu GPU_PYTHON=/path/to/python"
        )


@pytest.fixture(scope="session", autouse=True)
def without_java(tmp_path_factory):
    """Any attempt to start a JVM fails, as on a machine that has none."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JAVA_HOME", "SPARK_HOME"):
            patch.setenv(name, str(tmp_path_factory.mktemp("empty")))
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    # It changes with every test, and workers start warm only in the environment of an earlier fit.
    os.environ["PYTEST_CURRENT_TEST"] = "pytest"
