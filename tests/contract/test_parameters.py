"""No parameter is accepted and ignored: each changes the outcome, or warns that it cannot."""

import importlib
import multiprocessing
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from data_loaders import AsyncDataLoaderMixin, BatchReader
from horovod_spark_ext import Compression
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.spark_ml.declaration import option
from tests.contract import loaders
from tests.contract.frameworks import LR, MOMENTUM, Torch, numpy_sgd, squared_errors, write_rows
from tests.contract.with_text import with_text

IN_ORDER = np.arange(24).reshape(6, 4).tolist()


def fit(framework, regression, **params):
    model = framework.estimator(**{"shuffle": False, **params}).fit_on_parquet(**regression.paths)
    return framework.weights(model.getModel()), model.getEpochMetrics()


@pytest.mark.reader
def test_shuffle_off_trains_in_file_order_and_a_seed_picks_another(framework, regression):
    in_order, _ = fit(framework, regression)
    np.testing.assert_allclose(in_order, numpy_sgd(IN_ORDER, regression.x, regression.y), atol=1e-6)
    shuffled = [fit(framework, regression, shuffle=True, random_seed=seed)[0] for seed in (0, 1)]
    assert len({each.tobytes() for each in (in_order, *shuffled)}) == 3


@pytest.mark.reader
def test_steps_batch_sizes_and_accumulation_decide_the_rows_of_each_update(framework, regression):
    weights, epochs = fit(
        framework,
        regression,
        epochs=2,
        batch_size=2,
        train_steps_per_epoch=4,
        backward_passes_per_step=2,
        val_batch_size=3,
        validation_steps_per_epoch=1,
        inmemory_cache_all=True,
    )
    np.testing.assert_allclose(weights, numpy_sgd(IN_ORDER[:4], regression.x, regression.y), atol=1e-6)
    expected = squared_errors(weights, regression.val_x[:3], regression.val_y[:3]).mean()
    assert epochs[-1]["val_loss"] == pytest.approx(expected, rel=1e-5)


def test_sample_weights_scale_each_rows_loss(framework, regression):
    weights, _ = fit(framework, regression, sample_weight_col="weight")
    root = np.sqrt(regression.weight)
    design, expected, velocity = np.c_[regression.x, np.ones(24)] * root[:, None], np.zeros(4), 0
    for rows in IN_ORDER:
        errors = design[rows] @ expected - (regression.y * root)[rows]
        velocity = MOMENTUM * velocity + design[rows].T @ errors / 2
        expected = expected - LR * velocity
    np.testing.assert_allclose(weights, expected, atol=1e-6)


@pytest.mark.reader
def test_transformations_change_and_drop_rows_and_columns(framework, regression):
    def odd_rows_doubled(row):
        return {**row, "y": row["y"] * 2, "extra": 1.0} if round(row["x"][0] * 64) % 2 else None

    weights, _ = fit(
        framework,
        regression,
        train_steps_per_epoch=3,
        transformation_fn=odd_rows_doubled,
        batch_transformation_fn=lambda batch: {**batch, "y": batch["y"] + batch["extra"].astype("float64")},
        transformation_edit_fields=[("y", np.float32, (), False)],
        transformation_removed_fields=["extra"],
    )
    batches = np.arange(1, 24, 2).reshape(3, 4).tolist()
    np.testing.assert_allclose(weights, numpy_sgd(batches, regression.x, regression.y * 2 + 1), atol=1e-6)


@pytest.mark.native_reader
def test_nulls_are_filled_and_short_arrays_padded_when_asked(framework, tmp_path):
    path = write_rows(tmp_path, x=[[1.0, None, 2.0], [3.0], [1.0, 1.0]], y=[1.0, 2.0, None])
    estimator = framework.estimator(
        batch_size=3, on_null=0.5, pad_to={"x": 3}, column_dtypes={"x": "float32"}
    )
    weights = framework.weights(estimator.fit_on_parquet(train_path=path).getModel())
    x, y = np.array([[1, 0.5, 2], [3, 0, 0], [1, 1, 0]]), np.array([1, 2, 0.5])
    np.testing.assert_allclose(weights, numpy_sgd([[0, 1, 2]], x, y), atol=1e-6)


@pytest.mark.release_except("torch")
@pytest.mark.engine
def test_unscaled_rates_and_compressed_gradients_on_two_workers(framework, regression, tmp_path):
    loader, take = loaders.recording(tmp_path)
    weights, _ = fit(
        framework,
        regression,
        backend=LocalBackend(2),
        scale_lr=False,
        gradient_compression=Compression.fp16,
        data_loader_class=loader,
    )
    steps = [a + b for a, b in zip(take("train", 0)[:3], take("train", 1)[:3], strict=True)]
    error = np.abs(weights - numpy_sgd(steps, regression.x, regression.y)).max()
    assert 1e-6 < error < 1e-3, "16-bit floats are near the exact gradients, and not equal to them"


def test_a_data_module_gets_its_keywords_and_supplies_the_batches(framework, regression):
    module = importlib.import_module(f"horovod_spark_ext.{framework.name}.datamodule").PetastormDataModule

    class Halves(module):
        def __init__(self, **arguments):
            assert (arguments["continuous_cols"], arguments["categorical_cols"]) == (["x"], ["weight"])
            assert arguments["schema_fields"] == ["x", "y"]
            super().__init__(**arguments | {"train_batch_size": 2})

    weights, _ = fit(
        framework, regression, data_module=Halves, continuous_cols=["x"], categorical_cols=["weight"]
    )
    batches = np.arange(12).reshape(6, 2).tolist()
    np.testing.assert_allclose(weights, numpy_sgd(batches, regression.x, regression.y), atol=1e-6)


def test_worker_settings_and_queue_sizes_reach_the_loader(framework, regression, tmp_path, capfd):
    class Reports(AsyncDataLoaderMixin, loaders.PlainLoader):
        def __init__(self, async_loader_queue_size, debug_data_loader, **arguments):
            seen = async_loader_queue_size, debug_data_loader, multiprocessing.get_start_method()
            (tmp_path / arguments["name"]).write_text(repr(seen))
            super().__init__(async_loader_queue_size, debug_data_loader, **arguments)

    fit(
        framework,
        regression,
        data_loader_class=Reports,
        train_async_data_loader_queue_size=0.5,
        val_async_data_loader_queue_size=7,
        debug_data_loader=True,
        mp_start_method="forkserver",
        verbose=1,
    )
    assert (tmp_path / "train").read_text() == "(3, True, 'forkserver')"
    assert (tmp_path / "validation").read_text() == "(7, True, 'forkserver')"
    assert multiprocessing.get_start_method(allow_none=True) != "forkserver"
    assert re.search(r"Epoch 1/1 .*val_loss=", capfd.readouterr().out)
    fit(framework, regression, verbose=0)
    assert "Epoch" not in capfd.readouterr().out


@pytest.mark.parametrize(
    "params",
    [
        {"continuous_cols": ["x"]},
        {"categorical_cols": ["x"]},
        {"max_categories": 5},
        {"min_category_count": 5},
        {"val_batch_size": 2},
        {"validation_steps_per_epoch": 2},
        {"val_reader_num_workers": 3},
        {"cache_key": "key"},
        {"compress_sparse_cols": True},
        {"partitions_per_process": 3},
        {"tensorflow_dataset_prefetch_buffer_size": 3},
    ],
    ids=lambda params: next(iter(params)),
)
def test_a_parameter_with_no_effect_in_a_fit_warns(regression, params):
    with pytest.warns(UserWarning, match=f"{next(iter(params))} has no effect"):
        Torch().estimator(**params).fit_on_parquet(train_path=regression.paths["train_path"])


# The reader is the same in every framework, so one stands for all in the tests below.


def note_caller(folder):
    def note(batch):
        Path(folder, f"{os.getpid()} {threading.get_ident()} {len(batch['y'])}").touch()
        threading.Event().wait(0.02)  # Long enough that a free worker takes the next batch.
        return batch

    return note


@pytest.mark.parametrize("pool", ["dummy", "thread", "process"])
def test_the_pool_type_and_sizes_decide_where_transformations_run(regression, tmp_path, pool):
    fit(
        Torch(),
        regression,
        reader_pool_type=pool,
        train_reader_num_workers=1,
        val_reader_num_workers=3,
        val_batch_size=1,
        train_async_data_loader_queue_size=0,
        val_async_data_loader_queue_size=0,
        batch_transformation_fn=note_caller(tmp_path),
    )
    calls = [tuple(map(int, path.name.split())) for path in tmp_path.iterdir()]
    train, val = ({call[:2] for call in calls if call[2] == rows} for rows in (4, 1))
    here = (os.getpid(), threading.get_ident())
    if pool == "dummy":
        assert train == val == {here}
    else:
        assert len(train) == 1 and here not in train | val
        assert all((pid == os.getpid()) == (pool == "thread") for pid, _ in train | val)
        assert pool == "process" or len(val) > 1


@pytest.mark.native_reader
def test_the_shuffle_window_and_the_memory_cache_change_how_rows_are_read(tmp_path, monkeypatch):
    x = np.c_[np.arange(400) / 64, np.zeros((400, 2))].astype(np.float32)
    path = write_rows(tmp_path / "rows", [[10] * 40], x=x, y=np.zeros(400, np.float32))
    loader, take = loaders.recording(tmp_path)

    def groups_in_first_rows(**params):
        Torch().estimator(data_loader_class=loader, batch_size=20, lr=0.0, **params).fit_on_parquet(
            train_path=path
        )
        return len({row // 10 for batch in take("train", 0)[:8] for row in batch})

    narrow = groups_in_first_rows(shuffle_buffer_size=40)
    assert narrow < groups_in_first_rows()
    # Rows that fit in one window are kept in memory anyway, so the window is made smaller than these.
    monkeypatch.setitem(BatchReader.__init__.__kwdefaults__, "window_bytes", 640)
    assert groups_in_first_rows() < groups_in_first_rows(inmemory_cache_all=True)


def test_use_gpu_decides_whether_a_worker_asks_for_its_gpu(regression, monkeypatch):
    import torch

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def refuse(device):
        raise RuntimeError(f"{device} was asked for")

    monkeypatch.setattr(torch.cuda, "get_rng_state", refuse)  # A worker's first use of its GPU.
    with pytest.raises(WorkerError, match="cuda:0 was asked for"):
        fit(Torch(), regression, use_gpu=True)
    assert fit(Torch(), regression, use_gpu=False)[0].all()


@with_text
def test_a_fit_reads_every_parameter(framework, regression, spark, store):
    """A parameter that no fit reads is accepted and ignored. `unused` shows that one would be found."""
    read = set()

    class Recording(framework.estimator_class()):
        unused = option("Nothing reads this.", default=None)

        def getOrDefault(self, param):
            read.add(getattr(param, "name", param))
            return super().getOrDefault(param)

        def isSet(self, param):
            read.add(getattr(param, "name", param))
            return super().isSet(param)

    given = framework.estimator(store=store, validation=0.25).extractParamMap()
    estimator = Recording(**{param.name: value for param, value in given.items()})
    read.clear()
    estimator.fit(spark.read.parquet(regression.paths["train_path"]))
    assert {param.name for param in estimator.params} - read == {"unused"}
