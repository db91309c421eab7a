"""Callbacks and metrics of a Lightning fit on two real workers."""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from tests.contract import loaders
from tests.contract.frameworks import Lightning, write_rows
from tests.lightning_api.modules import Regression, Witness


@pytest.mark.parametrize("sync_dist", [False, True])
@pytest.mark.release_except("True")
def test_on_skewed_partitions_both_ranks_keep_the_same_checkpoint_and_stop_together(
    spark, store, tmp_path, sync_dist
):
    class Drifts(pl.LightningModule):
        """Its weight grows by 1 each epoch. Validation loss falls on one rank and rises on the other."""

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.log("loss", batch["y"].mean(), sync_dist=sync_dist)
            return -self.weight

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", ((self.weight - batch["y"]) ** 2).mean(), sync_dist=sync_dist)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1 / 50)

    targets = [9.0, 9.0, -3.0, -3.0, -2.0]  # Their mean is 2.
    train = [(0.0, float(row), False) for row in range(1000)]
    parts = [train[:900], [], train[900:] + [(0.0, target, True) for target in targets], []]
    df = spark.sparkContext.parallelize(parts, 4).flatMap(iter).toDF(["x", "y", "held"])
    witness = Witness(tmp_path)
    callbacks = [witness, ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss", patience=1)]
    estimator = Lightning().estimator(
        model=Drifts(),
        num_proc=2,
        store=store,
        validation="held",
        batch_size=20,
        epochs=9,
        callbacks=callbacks,
    )
    model = estimator.fit(df)

    assert witness.of(0) == witness.of(1)
    expected = [np.mean((weight - np.array(targets)) ** 2) for weight in (1, 2, 3)]
    assert [epoch["val_loss"] for epoch in witness.of(0)["epochs"]] == pytest.approx(expected, rel=1e-5)
    assert (witness.of(0)["best"], witness.of(0)["steps"]) == ("epoch=1-step=50.ckpt", 75)
    assert model.getModel().weight.item() == pytest.approx(2, abs=1e-4)
    kept = [path.rpartition("/")[2] for path in store.get_checkpoints(model.getRunId())]
    assert kept == ["checkpoint.ckpt", "epoch=1-step=50.ckpt"]


@pytest.mark.release
def test_ranks_that_log_and_stop_differently_stay_together(store, tmp_path, regression):
    class Unruly(Regression):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(3)
            self.total = torchmetrics.SumMetric()

        def training_step(self, batch, batch_idx):
            self.norm(batch["x"])
            self.log("rank", float(self.global_rank), on_epoch=True)
            if self.global_rank == 1:
                self.log("only_one", 5.0, sync_dist=True)
                self.trainer.should_stop |= self.global_step == 4
            return self.errors(batch).mean()

        def validation_step(self, batch, batch_idx):
            self.total.update(batch["y"])
            self.log("total", self.total)
            self.log("rows", float(len(batch["y"])), reduce_fx="sum")
            self.log("least", batch["y"].min(), reduce_fx=torch.min)
            self.log("mean", batch["y"].mean(), on_step=True, on_epoch=True)

        def on_train_epoch_end(self):
            self.log("late", 10.0 * self.global_rank)

    witness = Witness(tmp_path)
    estimator = Lightning().estimator(
        model=Unruly(), backend=LocalBackend(2), store=store, epochs=9, val_batch_size=1, callbacks=[witness]
    )
    model = estimator.fit_on_parquet(**regression.paths)

    assert witness.of(0) == witness.of(1)
    assert witness.of(0)["steps"] == 5
    y = regression.val_y
    expected = {"total": y.sum(), "rows": 5, "least": y.min(), "mean": y.mean(), "mean_epoch": y.mean()}
    expected |= {"rank": 0.5, "rank_step": 0.5, "rank_epoch": 0.5, "only_one": 5, "late": 5, "epoch": 1}
    assert model.getEpochMetrics()[-1] == pytest.approx(expected, rel=1e-5)


def test_a_callback_sees_each_steps_mean_and_may_stop_one_rank_with_clipping_and_a_scheduler(
    store, tmp_path, regression
):
    class Scheduled(Regression):
        def training_step(self, batch, batch_idx):
            loss = self.errors(batch).mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.5**epoch)]

    class StopsRankOne(Witness):
        def on_train_batch_end(self, trainer, module, *_):
            self.epochs.append(trainer.callback_metrics["loss"].item())
            trainer.should_stop = (trainer.global_rank, trainer.global_step) == (1, 5)

    witness = StopsRankOne(tmp_path)
    loader, take = loaders.recording(tmp_path)
    model = (
        Lightning()
        .estimator(
            model=Scheduled(),
            backend=LocalBackend(2),
            store=store,
            epochs=9,
            data_loader_class=loader,
            callbacks=[witness, pl.callbacks.LearningRateMonitor("epoch")],
            logger=True,
            trainer_args={"gradient_clip_val": 1.0},
        )
        .fit_on_parquet(train_path=regression.paths["train_path"])
    )

    design, expected, losses = np.c_[regression.x, np.ones(24)], np.zeros(4), []
    for step, rows in enumerate(np.c_[take("train", 0), take("train", 1)]):
        errors = design[rows] @ expected - regression.y[rows]
        gradient = design[rows].T @ errors / 4
        expected -= 0.1 * 0.5 ** (step // 3) * gradient * min(1, 1 / np.linalg.norm(gradient))
        losses.append(np.mean(errors**2))
    np.testing.assert_allclose(Lightning().weights(model.getModel()), expected, atol=1e-5)
    assert witness.of(0) == witness.of(1)
    assert [each for each in witness.of(0)["epochs"] if isinstance(each, float)] == pytest.approx(
        losses, rel=1e-5
    )
    assert len(losses) == 5
    assert [epoch["lr-SGD"] for epoch in model.getEpochMetrics()] == pytest.approx([0.1, 0.05])


@pytest.mark.release
def test_a_script_with_lightning_pytorch_manual_optimization_and_fewer_validation_rows_than_ranks(
    store, tmp_path, regression
):
    import lightning.pytorch as other

    class Manual(other.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.precision = torchmetrics.AveragePrecision("binary")  # Its state is lists of rows.
            self.slope, self.offset = torch.nn.Parameter(torch.zeros(3)), torch.nn.Parameter(torch.zeros(()))

        def loss(self, batch):
            return ((batch["x"] @ self.slope + self.offset - batch["y"]) ** 2).mean()

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                with self.toggled_optimizer(optimizer):
                    optimizer.zero_grad()
                    self.manual_backward(self.loss(batch))
                    optimizer.step()

        def validation_step(self, batch, batch_idx):
            self.precision.update(batch["y"].sigmoid(), torch.tensor([1 - self.global_rank]))
            self.log("precision", self.precision)
            return {"val_loss": self.loss(batch)}

        def validation_epoch_end(self, outputs):
            self.log("val_loss", torch.stack([each["val_loss"] for each in outputs]).mean())

        def configure_optimizers(self):
            # As scripts written for horovod.spark do, it names the instance and not self.
            return [torch.optim.SGD([module.slope], 0.02), torch.optim.SGD([module.offset], 0.05)]

    module = Manual()
    loader, take = loaders.recording(tmp_path)
    estimator = Lightning().estimator(
        model=module, backend=LocalBackend(2), store=store, data_loader_class=loader
    )
    x, y = regression.x, regression.y
    with pytest.warns(FutureWarning, match="validation_epoch_end is from Lightning 1"):
        model = estimator.fit_on_parquet(
            train_path=regression.paths["train_path"], val_path=write_rows(tmp_path / "val", x=x[:1], y=y[:1])
        )
    slope, offset = np.zeros(3), 0.0
    for rows in np.c_[take("train", 0), take("train", 1)]:
        slope -= 0.04 * x[rows].T @ (x[rows] @ slope + offset - y[rows]) / 4
        offset -= 0.1 * 2 * np.mean(x[rows] @ slope + offset - y[rows])
    assert type(model.getModel()) is Manual
    assert model.getHistory()["precision"] == 1
    np.testing.assert_allclose(Lightning().weights(model.getModel()), [*slope, offset], atol=1e-5)
    assert model.getHistory()["val_loss"].item() == pytest.approx(
        (x[0] @ slope + offset - y[0]) ** 2, rel=1e-4
    )


def test_a_line_search_and_an_epoch_that_one_rank_cuts_short_keep_ranks_together_until_one_fails(
    store, tmp_path, regression
):
    class Searches(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.global_rank, self.current_epoch, batch_idx) == (1, 0, 1) else None

        def training_step(self, batch, batch_idx):
            if self.current_epoch == 2 and self.global_rank == 1:
                raise ZeroDivisionError("in the third epoch")
            return self.errors(batch).mean()

        def on_validation_epoch_end(self):
            with pytest.raises(ValueError, match=r"one shape on every worker, but got \[\[0\], \[1\]\]"):
                self.all_gather(torch.zeros(self.global_rank))
            self.log("ranks", self.all_gather(torch.tensor(1.0)).sum())

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), max_iter=2, line_search_fn="strong_wolfe")

    class Counts(Witness):
        def __init__(self, folder):
            super().__init__(folder)
            self.total = torchmetrics.SumMetric()

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total.update(batch["y"])

        def on_validation_epoch_end(self, trainer, module):
            self.log("total", self.total.compute())

        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            self.on_train_end(trainer, module)

    witness = Counts(tmp_path)
    loader, take = loaders.recording(tmp_path)
    estimator = Lightning().estimator(
        model=Searches(),
        backend=LocalBackend(2),
        store=store,
        epochs=3,
        val_batch_size=1,
        scale_lr=False,
        data_loader_class=loader,
        callbacks=[witness, ModelCheckpoint(save_on_exception=True, save_top_k=0)],
    )
    with pytest.raises(WorkerError, match=r"rank 1.*in the third epoch"):
        estimator.fit_on_parquet(**regression.paths)

    alone = Searches()
    optimizer = alone.configure_optimizers()
    for rows in np.c_[take("train", 0)[:5], take("train", 1)[:5]][[0, 2, 3, 4]]:
        batch = {"x": torch.tensor(regression.x[rows]), "y": torch.tensor(regression.y[rows])}

        def closure(batch=batch):
            optimizer.zero_grad()
            (loss := alone.errors(batch).mean()).backward()
            return loss

        optimizer.step(closure)
    seen = witness.of(0)
    assert seen == witness.of(1)
    trained = np.concatenate([np.ravel(each) for each in seen["state"].values()])
    np.testing.assert_allclose(trained, Lightning().weights(alone), atol=1e-3)
    assert (seen["steps"], seen["epochs"][-1]["ranks"]) == (4, 2)
    assert seen["epochs"][-1]["total"] == pytest.approx(regression.val_y.sum())
