import gc
import os
import random
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

ROOT = Path(__file__).resolve().parent.parent
NO_SAMPLES = "no third-party sample files"

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    DO_NOT_TRACK="true",
    # gcsfs would otherwise ask Google, over gRPC, what kind of bucket an emulator's is.
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    MPLBACKEND="agg",
    NO_GCE_CHECK="true",
    PYSPARK_PYTHON=sys.executable,
    SPARK_LOCAL_IP="127.0.0.1",
    TF_CPP_MIN_LOG_LEVEL="2",
    # Spark's Python workers unpickle functions that the tests define.
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# These need the real libraries, so `make test-horovod` and `make test-classic` name them.
collect_ignore = ["engines/test_elastic.py", "engines/test_horovod.py", "engines/test_petastorm.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail if a test is skipped, unless for lack of sample files"
    )


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if (marker := item.get_closest_marker("release_except")) and not any(
            f"-{name}-" in f"-{item.callspec.id}-" for name in marker.args
        ):
            item.add_marker(pytest.mark.release)


def pytest_collection_finish():
    # The frameworks are imported by now, and every collection would walk their objects.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup():
    # It changes with every test, and workers start warm only in the environment of an earlier fit.
    os.environ["PYTEST_CURRENT_TEST"] = "pytest"


pytest_pyfunc_call = pytest_fixture_setup


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped", [])
    if any(NO_SAMPLES not in str(each.longrepr) for each in skipped) and session.config.getoption(
        "--no-skips"
    ):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def seed_everything():
    """Weights that a test draws, and the seed that a fit or a reader draws when it is given none."""
    import torch

    random.seed(0)  # Keras draws its seeds from this.
    np.random.seed(0)
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(secrets, "randbits", random.Random(0).getrandbits)
        yield


# A module's own fixtures are made before any of a test's, and must not depend on which tests ran before.
seeded_module = pytest.fixture(seed_everything, autouse=True, scope="module", name="seeded_module")
seeded = pytest.fixture(seed_everything, autouse=True, name="seeded")


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """A fit with a `run_id` and no `store` keeps its run there, and must not find an earlier session's."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session", autouse=True)
def warm_for_the_session():
    """Minutes may pass between two fits of one framework, and each cold start costs ten seconds."""
    from horovod_spark_ext.launch import fork_server

    fork_server.DEFAULT_SECONDS = 3600.0


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    from pyspark.sql import SparkSession

    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.driver.memory", "2g")
        .config("spark.driver.extraJavaOptions", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")
        .config("spark.sql.session.timeZone", "UTC")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .getOrCreate()
    )
    session.sparkContext.setLogLevel("ERROR")
    yield session
    session.stop()


@pytest.fixture(scope="session")
def shared_data():
    """Files written by other projects, which are kept outside this repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"{NO_SAMPLES} at {folder}")
    return folder


@pytest.fixture
def store(tmp_path):
    from horovod_spark_ext.common.store import Store

    return Store.create(str(tmp_path / "store"))


@pytest.fixture(scope="session")
def regression(tmp_path_factory):
    """24 training and 5 validation rows as Parquet. `paths` are keywords for `fit_on_parquet`."""
    from tests.contract.frameworks import regression_rows, write_rows

    folder = tmp_path_factory.mktemp("regression")
    (x, y), (val_x, val_y) = regression_rows(24), regression_rows(5, seed=1)
    val_y[3] = 100  # One huge loss, so that a row counted twice or never shows.
    weight = 1 + x[:, 0]
    paths = {
        "train_path": write_rows(folder / "train", [[], [12], [5, 1, 6]], x=x, y=y, weight=weight),
        "val_path": write_rows(folder / "val", x=val_x, y=val_y, weight=weight[:5]),
    }
    return SimpleNamespace(x=x, y=y, weight=weight, val_x=val_x, val_y=val_y, paths=paths)
