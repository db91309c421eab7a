import pytest

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.torch import TorchEstimator
from tests.contract.frameworks import write_rows
from tests.sharding.networks import rows


@pytest.fixture(autouse=True)
def _needs_fsdp():
    pytest.importorskip("torch", minversion="2.13")


@pytest.fixture(scope="package")
def paths(tmp_path_factory):
    """Five validation rows leave some ranks a short batch, and others none."""
    folder = tmp_path_factory.mktemp("rows")
    (x, y), (val_x, val_y) = rows(), rows(5)
    return {
        "train_path": write_rows(folder / "train", x=x, y=y),
        "val_path": write_rows(folder / "val", x=val_x, y=val_y),
    }


@pytest.fixture
def sharded(store):
    """Makes an estimator whose epoch is one update on all 24 rows, accumulated from two steps."""

    def estimator(workers=2, **params):
        defaults = {
            "sharding": "full",
            "feature_cols": ["x"],
            "label_cols": ["y"],
            "backend": LocalBackend(workers),
            "batch_size": 12 // workers,
            "backward_passes_per_step": 2,
            "store": store,
            "random_seed": 0,
            "verbose": 0,
        }
        return TorchEstimator(**defaults | params)

    return estimator
