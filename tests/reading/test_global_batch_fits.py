"""What changes the rows of a fit changes them alike on any number of workers."""

import numpy as np
import pytest

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract.frameworks import Torch, regression_rows, write_rows
from tests.launch.jobs import InDriver

pytestmark = [pytest.mark.release, pytest.mark.timeout(300)]


@pytest.fixture
def path(tmp_path):
    x, y = regression_rows(400)
    text = np.array(["a" * (row * 7 % 23) for row in range(400)])
    return write_rows(tmp_path / "table", [[70, 30], [20] * 15], x=x, y=y, text=text)


def fit(path, workers, **params):
    given = {"global_batch_size": 20, "batch_size": 20, "lr": 0.002, "epochs": 2, **params}
    estimator = Torch().estimator(backend=LocalBackend(workers) if workers > 1 else InDriver(), **given)
    return estimator.fit_on_parquet(train_path=path)


def assert_same_weights(first, second):
    np.testing.assert_allclose(*(Torch().weights(each.getModel()) for each in (first, second)), 0, 1e-6)


def test_dropped_grouped_and_augmented_rows_and_fixed_validation_steps_give_one_result(path):
    params = {
        "source_cols": ["x", "y", "text"],
        "transformation_fn": lambda row: {"x": row["x"], "y": row["y"]} if len(row["text"]) % 4 else None,
        "augment_fn": lambda batch, rng: batch | {"x": batch["x"] + rng.random(batch["x"].shape, np.float32)},
        "group_by_length": ["text"],
        "shuffle_buffer_size": 100,
        "validation": 0.25,
        "validation_steps_per_epoch": 2,
    }
    alone, apart = fit(path, 1, **params), fit(path, 3, inmemory_cache_all=True, **params)
    assert_same_weights(alone, apart)
    losses = [[epoch["val_loss"] for epoch in model.getEpochMetrics()] for model in (alone, apart)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


def test_an_in_memory_loader_goes_on_alike_with_fewer_workers(path, store):
    def stopping_at(limit):
        from data_loaders.pytorch_data_loaders import PytorchInmemDataLoader

        class Stopping(PytorchInmemDataLoader):
            given = 0

            def _process_batch(self, batch):
                self.given += 1
                if self.given == limit:
                    raise ConnectionError("preempted")
                return batch

        return Stopping

    params = {"train_steps_per_epoch": 6, "checkpoint_every_n_steps": 1}
    whole = fit(path, 1, data_loader_class=stopping_at(None), **params)
    params |= {"store": store, "run_id": "resized"}
    with pytest.raises(WorkerError, match="preempted"):
        fit(path, 3, data_loader_class=stopping_at(10), **params)
    assert_same_weights(whole, fit(path, 2, data_loader_class=stopping_at(None), **params))
