"""A sharded Lightning fit gives the weights of a plain loop in one process, and ordinary files."""

import re
import threading
import time
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from torch import nn

import horovod_spark_ext
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.lightning import LightningEstimator
from tests.recovery.loaders import preempted_after, take_steps
from tests.s3_server import s3  # noqa: F401
from tests.sharding import lightning_modules as modules
from tests.sharding.lightning_modules import Deep

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="sharding needs torch 2.13")

MAX_NORM = 0.5
CLIPPED = {"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": 2}


def estimator(workers=2, **params):
    defaults = {"feature_cols": ["x"], "label_cols": ["y"], "random_seed": 0, "verbose": 0, "logger": False}
    defaults |= {"batch_size": 2, "train_steps_per_epoch": 4, "epochs": 2, "scale_lr": False}
    return LightningEstimator(**defaults | params, sharding="full", backend=LocalBackend(workers))


def by_hand(module, rows, steps, loss=Deep.loss):
    """Two steps an update, with clipping."""
    optimizer = modules.adamw(module)
    for number, step in enumerate(steps):
        (loss(module, {"x": torch.tensor(rows.x[step]), "y": torch.tensor(rows.y[step])}) / 2).backward()
        if number % 2:
            assert nn.utils.clip_grad_norm_(module.parameters(), MAX_NORM) > MAX_NORM
            optimizer.step()
            optimizer.zero_grad()
    return module


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


def validation_loss(module, rows):
    return module.loss({"x": torch.tensor(rows.val_x), "y": torch.tensor(rows.val_y)}).item()


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.release)])
def any_store(request, store):
    if request.param == "local":
        return store
    bucket = request.getfixturevalue("s3")
    return Store.create(bucket.folder(), storage_options=bucket.storage_options)


@pytest.mark.release
def test_a_fit_that_is_checkpointed_on_two_workers_and_finished_on_three_equals_one_process(
    regression, any_store, tmp_path
):
    saver = callbacks.ModelCheckpoint(filename="kept")
    params = {"model_fn": Deep, "trainer_args": CLIPPED, "callbacks": [saver], "checkpoint_every_n_steps": 2}
    params |= {"store": any_store, "run_id": "run"}
    with pytest.raises(WorkerError, match="preempted"):
        estimator(2, data_loader_class=preempted_after(6, tmp_path), **params).fit_on_parquet(
            **regression.paths
        )
    steps = take_steps(tmp_path)
    model = estimator(3, data_loader_class=preempted_after(99, tmp_path), **params).fit_on_parquet(
        **regression.paths
    )
    steps += take_steps(tmp_path)
    assert list(map(len, steps)) == [4] * 6 + [6] * 2
    expected = by_hand(Deep(), regression, steps)
    assert type(model.getModel()) is Deep
    assert_same(model.getModel(), expected)
    assert model.getEpochMetrics()[-1]["val_loss"] == pytest.approx(validation_loss(expected, regression))
    for name in ("checkpoint.ckpt", "checkpoints/kept.ckpt"):
        file = tmp_path / "copy.ckpt"
        file.write_bytes(any_store.read(f"{any_store.get_run_path('run')}/{name}"))
        assert_same(Deep.load_from_checkpoint(file, weights_only=True), expected)
        [saved] = torch.load(file, weights_only=True)["optimizer_states"]
        assert saved["state"][1]["exp_avg"].shape == (modules.WIDTH, 3) and saved["state"][1]["step"] == 4


@pytest.mark.release
@pytest.mark.parametrize(
    ("workers", "params"),
    [
        (1, {"model_fn": Deep}),
        (8, {"model_fn": Deep}),
        (3, {"model": Deep()}),
        (2, {"model_fn": modules.Late}),
        (2, {"model_fn": lambda: torch.compile(Deep(), backend="eager")}),
    ],
    ids=["1", "8", "model", "configure_model", "compiled"],
)
def test_any_way_to_give_the_module_equals_one_process(workers, params, regression, tmp_path):
    loader = preempted_after(99, tmp_path)
    fit = estimator(workers, trainer_args=CLIPPED, data_loader_class=loader, **params)
    model = fit.fit_on_parquet(**regression.paths)
    assert_same(model.getModel(), by_hand(Deep(), regression, take_steps(tmp_path)))


@pytest.mark.release
def test_a_module_may_shard_itself_in_configure_model(regression, store, tmp_path, spark):
    params = {"trainer_args": CLIPPED, "data_loader_class": preempted_after(99, tmp_path), "epochs": 1}
    fit = estimator(model_fn=modules.SelfSharding, store=store, run_id="run", **params)
    fit.fit_on_parquet(**regression.paths)
    model = fit.fit_on_parquet(**regression.paths)
    expected = by_hand(Deep(), regression, take_steps(tmp_path))
    assert_same(model.getModel(), expected)
    frame = spark.read.parquet(regression.paths["val_path"])
    assert model.evaluate(frame)["loss"] == pytest.approx(validation_loss(expected, regression))
    scored = [row["y__output"] for row in model.transform(frame).collect()]
    assert scored == pytest.approx(expected(torch.tensor(regression.val_x)).tolist(), abs=1e-5)


@pytest.mark.release
def test_a_manual_loop_resumes_between_the_batches_of_an_update(regression, store, tmp_path):
    params = {"model_fn": modules.Manual, "store": store, "run_id": "run", "checkpoint_every_n_steps": 1}
    with pytest.raises(WorkerError, match="preempted"):
        estimator(2, data_loader_class=preempted_after(5, tmp_path), **params).fit_on_parquet(
            **regression.paths
        )
    steps = take_steps(tmp_path)
    model = estimator(3, data_loader_class=preempted_after(99, tmp_path), **params).fit_on_parquet(
        **regression.paths
    )
    assert_same(model.getModel(), by_hand(Deep(), regression, steps + take_steps(tmp_path)))


@pytest.mark.release
def test_a_plain_module_is_sharded_too(regression, tmp_path):
    params = {"model_fn": modules.layers, "optimizer_fn": modules.adamw, "loss": nn.MSELoss()}
    fit = estimator(3, trainer_args=CLIPPED, data_loader_class=preempted_after(99, tmp_path), **params)
    model = fit.fit_on_parquet(**regression.paths)

    def loss(module, batch):
        return nn.functional.mse_loss(module(batch["x"])[:, 0], batch["y"])

    assert_same(model.getModel(), by_hand(modules.layers(), regression, take_steps(tmp_path), loss))


@pytest.mark.release
@pytest.mark.parametrize("has_dirpath", [False, True])
def test_the_model_has_the_best_weights_of_an_earlier_fit(has_dirpath, regression, any_store, tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path / "own" if has_dirpath else None, "best", "val_loss")
    params = {"trainer_args": CLIPPED, "data_loader_class": preempted_after(99, tmp_path), "epochs": 1}
    params |= {"model_fn": modules.BestAtFirst, "callbacks": [saver], "store": any_store, "run_id": "run"}
    first = estimator(2, **params).fit_on_parquet(**regression.paths)
    steps = take_steps(tmp_path)
    expected = by_hand(Deep(), regression, steps)
    assert_same(first.getModel(), expected)
    norm = by_hand(Deep(), regression, steps[:2]).layers[0].weight.norm()
    assert first.getHistory()["norm"].item() == pytest.approx(norm.item())
    if has_dirpath:
        assert_same(Deep.load_from_checkpoint(tmp_path / "own" / "best.ckpt"), expected)
        (tmp_path / "own" / "best.ckpt").unlink()
    assert_same(estimator(3, **params).fit_on_parquet(**regression.paths).getModel(), expected)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[:3])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[:3], optimizer)


class Normalised(Deep):
    def make_layers(self):
        super().make_layers()
        self.layers.insert(2, nn.BatchNorm1d(modules.WIDTH))
        self.error, self.example_input_array = torchmetrics.MeanAbsoluteError(), torch.ones(2, 3)

    def validation_step(self, batch, batch_idx):
        self.error(self(batch["x"]), batch["y"])
        self.log("val_error", self.error)

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", nn.utils.get_total_norm([each.grad for each in self.parameters()]))
        self.log("first", self.layers[0].weight.grad.norm())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-3, 0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


FEATURES = {
    "thawing": {"callbacks": [Thawing()]},
    "the best epoch": {"model_fn": modules.BestAtFirst, "monitor": "val_loss", "learning_rate": 2e-3},
    "batch norm, metrics and logs": {
        "model_fn": Normalised,
        "logger": True,
        "trainer_args": {"sync_batchnorm": True, "enable_model_summary": True, "num_sanity_val_steps": 1},
    },
    "float64 and clipped values": {
        "trainer_args": {"precision": "64-true", "gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    },
    "bfloat16": {"mixed_precision": "bfloat16"},
    "float16": {"mixed_precision": "float16", "trainer_args": CLIPPED},
    "a short last step": {"loader_num_epochs": 1, "batch_size": 7, "train_steps_per_epoch": 2},
}


@pytest.mark.release
@pytest.mark.parametrize("feature", FEATURES)
def test_a_trainers_features_and_a_continued_run_give_what_a_replicated_fit_does(feature, regression, store):
    def model(sharding):
        params = {"model_fn": Deep, "store": store, "run_id": str(sharding)} | FEATURES[feature]
        fit = estimator(**params).setParams(sharding=sharding)
        fit.fit_on_parquet(**regression.paths)
        return fit.fit_on_parquet({"epochs": 1}, **regression.paths)

    found, expected = model("full"), model(None)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-3 if "float16" in feature else 1e-6)
    close(found.getModel().state_dict(), expected.getModel().state_dict())
    close(found.getHistory(), expected.getHistory(), rtol=1e-2 if "float16" in feature else 1e-4)


@pytest.mark.release
def test_a_fit_without_a_run_has_the_best_weights_too(regression, tmp_path):
    store = Store.create(str(tmp_path / "store"), save_runs=False)
    params = {"trainer_args": CLIPPED, "data_loader_class": preempted_after(99, tmp_path), "store": store}
    saver = callbacks.ModelCheckpoint(monitor="val_loss")
    fit = estimator(model_fn=modules.BestAtFirst, callbacks=[saver], **params)
    model = fit.fit_on_parquet(**regression.paths)
    assert_same(model.getModel(), by_hand(Deep(), regression, take_steps(tmp_path)[:4]))


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"callbacks": [callbacks.StochasticWeightAveraging(0.1)]}, "StochasticWeightAveraging"),
        ({"callbacks": [callbacks.EMAWeightAveraging()]}, "EMAWeightAveraging"),
        ({"callbacks": [callbacks.ModelPruning("l1_unstructured")]}, "ModelPruning"),
        ({"callbacks": [callbacks.OnExceptionCheckpoint(".")]}, "OnExceptionCheckpoint"),
        ({"callbacks": [callbacks.ModelCheckpoint(save_on_exception=True)]}, "save_on_exception"),
        ({"trainer_args": {"stochastic_weight_avg": True}}, "stochastic_weight_avg"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_what_needs_the_whole_network_is_refused_on_the_driver(params, name, regression):
    with pytest.raises(ValueError, match=f'{name}.*cannot be used with sharding="full"'):
        estimator(model_fn=Deep, **params).fit_on_parquet(**regression.paths)


class Averaging(Deep):
    def configure_callbacks(self):
        return [callbacks.StochasticWeightAveraging(0.1)]


class HoldsItsLayers(Deep):
    def make_layers(self):
        super().make_layers()
        self.hparams["backbone"] = self.layers


class LogsNorms(Deep):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict(pl.utilities.grad_norm(self, 2))


class Searching(Deep):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.release
@pytest.mark.parametrize(
    ("model_fn", "text"),
    [
        (Averaging, "StochasticWeightAveraging keeps a whole copy"),
        (HoldsItsLayers, re.escape("save_hyperparameters(ignore=['backbone'])")),
        (LogsNorms, "Lightning's grad_norm cannot read"),
        (Searching, "LBFGS cannot update sharded weights"),
    ],
)
def test_what_only_a_worker_sees_is_refused_there(model_fn, text, regression):
    with pytest.raises(WorkerError, match=text):
        estimator(model_fn=model_fn).fit_on_parquet(**regression.paths)


def memory(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@pytest.mark.release
@pytest.mark.timeout(600)
def test_no_worker_holds_the_whole_network_to_build_save_resume_or_return_it(regression, store, tmp_path):
    width, blocks = 1024, 96
    size = blocks * width * width * 4

    def build():
        Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
        start, note = memory("VmRSS"), tmp_path / f"grown-{horovod_spark_ext.rank()}"

        def watch():
            while True:
                note.with_suffix(".new").write_text(str(memory("VmHWM") - start))
                note.with_suffix(".new").replace(note)
                time.sleep(0.02)

        threading.Thread(target=watch, daemon=True).start()
        module = modules.BestAtFirst(width, blocks)
        module.layers[:-1].requires_grad_(False)
        return module

    params = {"callbacks": [callbacks.ModelCheckpoint(monitor="val_loss")], "train_steps_per_epoch": 1}
    for _ in range(2):
        fit = estimator(4, model_fn=build, store=store, run_id="run", epochs=1, **params)
        fit.fit_on_parquet(**regression.paths)
        grown = [int((tmp_path / f"grown-{rank}").read_text()) for rank in range(4)]
        assert size / 4 < min(grown) <= max(grown) < 0.8 * size
