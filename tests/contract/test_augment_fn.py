"""`augment_fn` in a fit: only training rows get it, and a resumed fit draws what an unbroken one does."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.datamodule import DataModule
from tests.contract import loaders
from tests.contract.frameworks import Torch, numpy_sgd, write_rows
from tests.launch.jobs import InDriver

IMAGES = np.random.default_rng(0).random((40, 6, 6), np.float32)
BRIGHTNESS = IMAGES.mean(axis=(1, 2))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    parts = {"train_path": slice(32), "val_path": slice(32, None)}
    pixels = IMAGES.reshape(40, 36)
    return {
        name: write_rows(folder / name, x=pixels[rows], y=BRIGHTNESS[rows]) for name, rows in parts.items()
    }


def random_crops(batch, rng):
    padded = np.pad(batch["x"].reshape(-1, 6, 6), [(0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (6, 6), axis=(1, 2))
    top, left = rng.integers(3, size=(2, len(padded)))
    return {**batch, "x": windows[np.arange(len(padded)), top, left].reshape(-1, 36)}


def counted_crops(notes, most):
    """Random crops that add a byte to `notes` for each batch, and fail when it has `most`."""

    def augment(batch, rng):
        if len(batch["y"]) == 4:  # The driver's trial has more rows or fewer.
            with notes.open("a") as file:
                if file.tell() == most:
                    raise ConnectionError("preempted")
                file.write(".")
        return random_crops(batch, rng)

    return augment


def without_dark_rows(batch):
    return {name: values[batch["y"] > 0.47] for name, values in batch.items()}


SETTINGS = {
    "plain": {},
    "cached": {"inmemory_cache_all": True},
    "dropping": {"batch_transformation_fn": without_dark_rows},
    "loader": {"data_loader_class": loaders.PlainLoader},
}


@pytest.mark.release_except("torch-plain", "torch-dropping")
@pytest.mark.parametrize("setting", SETTINGS)
def test_random_crops_repeat_after_a_resume_inside_an_epoch_and_spare_validation(
    framework, paths, store, tmp_path, setting
):
    given = {"epochs": 3, "reader_pool_type": "dummy", "train_async_data_loader_queue_size": 0}
    given |= SETTINGS[setting]
    unbroken = framework.estimator(36, augment_fn=random_crops, **given).fit_on_parquet(**paths)
    weights = framework.weights(unbroken.getModel())

    given |= {"store": store, "run_id": "run", "checkpoint_every_n_steps": 3}
    first, second = counted_crops(tmp_path / "first", 13), counted_crops(tmp_path / "second", None)
    with pytest.raises(WorkerError, match="preempted"):
        framework.estimator(36, augment_fn=first, **given).fit_on_parquet(**paths)
    resumed = framework.estimator(36, augment_fn=second, **given).fit_on_parquet(**paths)
    np.testing.assert_array_equal(framework.weights(resumed.getModel()), weights)
    assert 13 <= (tmp_path / "second").stat().st_size < 16, "it went on from step 11 of 24, not from 8"

    kept = BRIGHTNESS[32:] > (0.47 if setting == "dropping" else 0)
    errors = IMAGES[32:].reshape(-1, 36) @ weights[:-1] + weights[-1] - BRIGHTNESS[32:]
    assert resumed.getEpochMetrics()[-1]["val_loss"] == pytest.approx((errors[kept] ** 2).mean(), rel=1e-4)


@pytest.mark.release
def test_two_workers_with_process_pools_repeat_a_fit_on_threads(paths):
    def fit(**params):
        model = Torch().estimator(36, backend=LocalBackend(2), epochs=2, **params).fit_on_parquet(**paths)
        return Torch().weights(model.getModel()).tolist()

    assert fit(augment_fn=random_crops) == fit(augment_fn=random_crops, reader_pool_type="process") != fit()


@pytest.mark.release_except("torch")
def test_the_network_trains_on_what_it_returns_and_scoring_needs_no_choice(framework, regression):
    def swap(batch, rng):
        return {"x": batch["x"][:, ::-1], "y": -batch["y"]}

    model = framework.estimator(augment_fn=swap, shuffle=False).fit_on_parquet(**regression.paths)
    weights = numpy_sgd(np.arange(24).reshape(6, 4), regression.x[:, ::-1], -regression.y)
    np.testing.assert_allclose(framework.weights(model.getModel()), weights, atol=1e-6)
    scored = model.predict(pa.table({"x": list(regression.x)}))["y__output"]
    np.testing.assert_allclose(scored, regression.x @ weights[:3] + weights[3], atol=1e-5)


def test_a_train_fn_gets_augmented_training_batches_and_plain_validation_ones(regression, tmp_path):
    def negate(batch, rng):
        return {**batch, "y": -batch["y"]}

    def train(ctx):
        network = torch.nn.Linear(3, 1)
        for _ in ctx.epochs():
            torch.save([batch["y"] for batch in ctx.train_batches()], tmp_path / "train")
            torch.save([batch["y"] for batch in ctx.val_batches()], tmp_path / "val")
        return network

    given = {"feature_cols": ["x"], "label_cols": ["y"], "batch_size": 4, "shuffle": False, "verbose": 0}
    estimator = Torch().estimator_class()(train_fn=train, augment_fn=negate, backend=InDriver(), **given)
    estimator.fit_on_parquet(**regression.paths)
    np.testing.assert_array_equal(torch.cat(torch.load(tmp_path / "train")), -regression.y)
    np.testing.assert_array_equal(torch.cat(torch.load(tmp_path / "val")), regression.val_y)


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_mixup_trains_on_probabilities_and_validates_on_classes(tmp_path, share):
    x, classes = IMAGES.reshape(40, 36)[:, :3], np.arange(40) % 3
    path = write_rows(tmp_path / "rows", x=x, y=classes)

    def mixup(batch, rng):
        if rng.random() > share:
            return batch
        one_hot = np.eye(3, dtype="f4")[batch["y"]]
        return {"x": 0.8 * batch["x"] + 0.2 * batch["x"][::-1], "y": 0.8 * one_hot + 0.2 * one_hot[::-1]}

    parts = {"model": torch.nn.Linear(3, 3), "optimizer": None, "loss": torch.nn.CrossEntropyLoss()}
    estimator = Torch().estimator(augment_fn=mixup, learning_rate=0.1, metrics=["accuracy"], **parts)
    model = estimator.fit_on_parquet(train_path=path, val_path=path)
    logits, [metrics] = model.getModel()(torch.tensor(x)).detach(), model.getEpochMetrics()
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(classes))
    assert metrics["val_loss"] == pytest.approx(float(expected), rel=1e-5)
    assert metrics["val_accuracy"] == pytest.approx((logits.argmax(1).numpy() == classes).mean())


def test_a_data_module_that_could_not_run_it_is_refused(regression):
    class Own(DataModule):
        train_data = val_data = list

    with pytest.raises(ValueError, match="Own reads the data its own way, so augment_fn would never run"):
        Torch().estimator(augment_fn=random_crops, data_module=Own).fit_on_parquet(**regression.paths)
