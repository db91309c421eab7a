"""A Lightning fit acts on its settings or refuses them, and a diverged one harms no checkpoint."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import TrainValidationSplit
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from horovod_spark_ext import DivergedError
from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.lightning.legacy import to_lightning_module
from tests.contract.frameworks import Lightning, numpy_sgd
from tests.lightning_api.modules import Regression
from tests.lightning_api.test_estimator import IN_ORDER, fit, weights


class Unweighted(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Regression().network

    def forward(self, x):
        return self.network(x)

    def training_step(self, batch, batch_idx):
        return (self(batch["x"])[:, 0] - batch["y"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02, 0.5)


@pytest.mark.parametrize("name", ["train_minibatch_fn", "loss_constructors"])
def test_what_would_change_the_model_and_cannot_is_refused(regression, name):
    with pytest.raises(ValueError, match=f"{name}.*training_step"):
        fit(regression, **{name: max})


def test_sample_weights_that_the_module_never_reads_are_refused(regression, store):
    class Prepared(Unweighted):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch["x"] = 2 * batch["x"]
            return batch

    class NamesThem(Unweighted):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (batch["weight"].mean() if self.hparams else 1)

    words = r"sample_weight_col is 'weight', but \w+ never reads"
    with pytest.raises(ValueError, match=words):
        fit(regression, model=Unweighted(), sample_weight_col="weight")
    for module in (Prepared(), NamesThem()):
        with pytest.raises(WorkerError, match=words):
            fit(regression, model=module, sample_weight_col="weight", store=store, run_id="run")
    assert not store.get_checkpoints("run")

    network = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(network.parameters(), 0.1)
    wrapped = to_lightning_module(network, optimizer, nn.MSELoss(), None, ["x"], ["y"])
    with pytest.raises(ValueError, match="Pass sample_weights_col='weight'"):
        fit(regression, model=wrapped, sample_weight_col="weight")


def test_a_module_may_read_its_sample_weights_in_any_way(regression):
    def loss(module, x, y, weight):
        return ((module(x)[:, 0] - y).square() * weight).mean()

    class Unpacks(Unweighted):
        def training_step(self, batch, batch_idx):
            return loss(self, **batch)

    class InAHook(Unweighted):
        def on_train_batch_start(self, batch, batch_idx):
            batch["factor"] = batch["weight"]

        def training_step(self, batch, batch_idx):
            return loss(self, batch["x"], batch["y"], batch["factor"])

    class Later(Unweighted):
        def training_step(self, batch, batch_idx):
            return loss(self, batch["x"], batch["y"], batch["weight"] if self.current_epoch else 1)

    expected = weights(fit(regression, sample_weight_col="weight"))
    assert not np.allclose(expected, numpy_sgd(IN_ORDER, regression.x, regression.y))
    for module in (Unpacks(), InAHook()):
        np.testing.assert_allclose(
            weights(fit(regression, model=module, sample_weight_col="weight")), expected
        )
    assert len(fit(regression, model=Later(), sample_weight_col="weight", epochs=2).getEpochMetrics()) == 2


@pytest.mark.parametrize(("factor", "words"), [(0, "was 0 in every row"), (-1, "negative weight")])
def test_sample_weights_that_a_transformation_spoils_are_refused(regression, factor, words):
    with pytest.raises((ValueError, WorkerError), match=words):
        fit(
            regression,
            sample_weight_col="weight",
            batch_transformation_fn=lambda batch: batch | {"weight": factor * batch["weight"]},
        )


def test_callbacks_and_folders_in_trainer_args_take_effect_beside_the_estimators(regression, tmp_path):
    arguments = {
        "callbacks": [EarlyStopping("val_loss", min_delta=1e9, patience=1)],
        "checkpoint_callback": ModelCheckpoint(filename="old"),
        "default_root_dir": str(tmp_path),
    }
    callbacks = [ModelCheckpoint(filename="new", monitor="val_loss")]
    model = fit(regression, epochs=9, callbacks=callbacks, trainer_args=arguments)
    assert len(model.getEpochMetrics()) == 2
    assert sorted(each.name for each in (tmp_path / "checkpoints").iterdir()) == ["new.ckpt", "old.ckpt"]


def test_counts_of_steps_and_epochs_are_reached_unless_epochs_is_given(regression):
    model = fit(regression, trainer_args={"max_steps": 15})
    expected = numpy_sgd((IN_ORDER * 3)[:15], regression.x, regression.y)
    np.testing.assert_allclose(weights(model), expected, atol=1e-6)
    assert len(fit(regression, trainer_args={"min_epochs": 2}).getEpochMetrics()) == 2
    assert len(fit(regression, epochs=1, trainer_args={"max_steps": 15}).getEpochMetrics()) == 1


def test_a_continued_run_takes_a_new_patience(regression, store):
    def epochs(patience, most):
        stopper = EarlyStopping("val_loss", min_delta=1e9, patience=patience)
        return fit(regression, epochs=most, store=store, run_id="run", callbacks=[stopper]).getEpochMetrics()

    assert (len(epochs(9, 2)), len(epochs(3, 9))) == (2, 2)


@pytest.mark.release
def test_a_compiled_module_may_read_its_sample_weights(regression):
    plain, compiled = (
        weights(fit(regression, model=module, sample_weight_col="weight"))
        for module in (Regression(), torch.compile(Regression(), backend="eager"))
    )
    np.testing.assert_allclose(compiled, plain, atol=1e-6)


def test_the_best_weights_outlive_the_folder_of_their_checkpoint(regression, store, tmp_path):
    class BestAtFirst(Regression):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", abs(self.current_epoch - 1.0))

    saver = ModelCheckpoint(tmp_path / "host", monitor="val_loss")
    params = {"model": BestAtFirst(), "epochs": 2, "store": store, "run_id": "run", "callbacks": [saver]}
    fit(regression, **params)
    shutil.rmtree(tmp_path / "host")
    expected = numpy_sgd(IN_ORDER * 2, regression.x, regression.y)
    np.testing.assert_allclose(weights(fit(regression, **params)), expected, atol=1e-6)
    assert len(list(Path(store.get_localized_path(store.get_run_path("run"))).glob("best-weights-*"))) == 1


class Spoils(Regression):
    """Its last rank's loss turns to NaN in the third step of the second epoch."""

    def training_step(self, batch, batch_idx):
        is_spoilt = (self.current_epoch, batch_idx, self.global_rank) == (1, 2, self.trainer.world_size - 1)
        return self.errors(batch).mean() * (torch.nan if is_spoilt else 1)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=[pytest.mark.release, pytest.mark.engine])])
def test_a_diverged_fit_leaves_the_runs_and_the_users_last_good_checkpoints(
    regression, store, tmp_path, workers
):
    saver = ModelCheckpoint(
        tmp_path / "own",
        every_n_train_steps=1,
        save_last=True,
        save_weights_only=True,
        save_on_exception=True,
    )
    params = {"backend": LocalBackend(workers)} if workers > 1 else {}
    with pytest.raises(DivergedError, match="not finite at step 3 of epoch 2"):
        fit(regression, model=Spoils(), epochs=3, store=store, run_id="run", callbacks=[saver], **params)
    files = [*(tmp_path / "own").iterdir(), *map(store.get_localized_path, store.get_checkpoints("run"))]
    states = [torch.load(each, weights_only=False)["state_dict"] for each in files]
    assert len(states) == 3 and all(each.isfinite().all() for state in states for each in state.values())


def test_manual_optimization_that_returns_no_loss_diverges_by_its_growth(regression):
    class Climbs(Regression):
        def __init__(self):
            super().__init__(lr=3)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(self.errors(batch).mean())
            self.optimizers().step()

    with pytest.raises(DivergedError, match="has grown"):
        fit(regression, model=Climbs())


@pytest.mark.release
def test_a_tuners_diverged_trial_scores_as_the_untrained_module(spark, regression):
    class Late(Regression):
        def __init__(self, lr):
            super().__init__(lr=lr)
            del self.network

        def setup(self, stage):
            self.network = Regression().network

        def configure_optimizers(self):
            optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
            return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)]

    estimator = Lightning().estimator(model=Late(0.1), trainer_args={"max_epochs": 2})
    tuner = TrainValidationSplit(
        estimator=estimator,
        estimatorParamMaps=[{estimator.model: Late(rate)} for rate in (1e30, 0.1)],
        evaluator=RegressionEvaluator(labelCol="y", predictionCol="y__output"),
        collectSubModels=True,
        seed=0,
    )
    with pytest.warns(UserWarning, match="scored as the untrained network"):
        tuned = tuner.fit(spark.read.parquet(regression.paths["train_path"]))
    assert weights(tuned.subModels[0]).tolist() == [0] * 4
    assert tuned.bestModel.getModel().lr == 0.1
