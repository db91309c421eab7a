"""`model_fn`, and what a Lightning fit's checkpoints hold and cost."""

import io
import os
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.runs import inventory
from tests.contract.frameworks import LR, MOMENTUM, Lightning, numpy_sgd
from tests.lightning_api.modules import Regression
from tests.recovery.loaders import preempted_after, take_steps
from tests.recovery.test_checkpoints import folder_of
from tests.sharding.lightning_modules import Deep, frozen_base
from tests.torch_api.networks import zero_linear

IN_ORDER = np.arange(24).reshape(6, 4).tolist()


def fit(regression, **params):
    params = {"shuffle": False} | ({"model": None} if "model_fn" in params else {}) | params
    return Lightning().estimator(**params).fit_on_parquet(**regression.paths)


def assert_trained(model, regression, epochs):
    expected = numpy_sgd(IN_ORDER * epochs, regression.x, regression.y)
    np.testing.assert_allclose(Lightning().weights(model.getModel()), expected, atol=1e-6)


def assert_same(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def sgd(module):
    return torch.optim.SGD(module.parameters(), LR, MOMENTUM)


def plain_layer():
    return zero_linear(3, True, 0.0)


@pytest.mark.parametrize(
    "params",
    [
        {"model_fn": lambda columns: Regression(columns["x"].size)},
        {"model_fn": plain_layer, "optimizer_fn": sgd, "loss": nn.MSELoss()},
    ],
    ids=["lightning", "plain"],
)
def test_model_fn_trains_and_its_run_goes_on(params, regression, store):
    fit(regression, store=store, run_id="run", **params)
    assert_trained(fit(regression, store=store, run_id="run", **params), regression, 2)


@pytest.mark.release
def test_model_fn_may_use_the_other_package_and_only_workers_call_it(regression, tmp_path):
    driver = os.getpid()

    def build():
        from lightning.pytorch import LightningModule

        assert os.getpid() != driver
        methods = ("forward", "errors", "training_step", "validation_step", "configure_optimizers")
        module = type("Other", (LightningModule,), {name: vars(Regression)[name] for name in methods})()
        module.network, module.lr, module.momentum = plain_layer(), LR, MOMENTUM
        return module

    loader = preempted_after(99, tmp_path)
    model = fit(regression, model_fn=build, backend=LocalBackend(3), data_loader_class=loader)
    expected = numpy_sgd(take_steps(tmp_path), regression.x, regression.y, lr=3 * LR)
    np.testing.assert_allclose(Lightning().weights(model.getModel()), expected, atol=1e-6)


class Searching(Regression):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters())


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"model_fn": plain_layer}, "not a LightningModule. A plain module needs loss"),
        ({"model_fn": Regression, "loss": nn.MSELoss(), "optimizer_fn": sgd}, "optimizer_fn and loss cannot"),
        ({"model_fn": Searching, "backward_passes_per_step": 2}, "LBFGS computes an update's loss several"),
        pytest.param(
            {"model_fn": Searching, "backend": LocalBackend(2)}, "scale_lr=False", marks=pytest.mark.release
        ),
    ],
)
def test_a_worker_refuses_what_the_driver_would(params, text, regression):
    with pytest.raises(WorkerError, match=text):
        fit(regression, **params)


def test_a_run_is_refused_for_a_module_with_other_layers(regression, store):
    fit(regression, model_fn=Regression, store=store, run_id="run")

    def with_activation():
        module = Regression()
        module.network = nn.Sequential(module.network, nn.Tanh())
        return module

    with pytest.raises(WorkerError, match="another network"):
        fit(regression, model_fn=with_activation, store=store, run_id="run")


@pytest.mark.parametrize("given", ["model", "model_fn"])
def test_a_frozen_base_is_written_once_for_the_run(given, regression, store):
    params = {given: frozen_base(512) if given == "model" else partial(frozen_base, 512), "batch_size": 12}
    params |= {"store": store, "run_id": "run", "keep_checkpoints": 99, "checkpoint_every_n_steps": 1}
    for _ in range(2):
        trained = fit(regression, epochs=2, **params).getModel()
    sizes = dict.fromkeys(range(1, 9), 0)
    for path in (folder_of(store) / "recovery").rglob("*"):
        if path.is_file():
            name = path.relative_to(folder_of(store)).as_posix()
            sizes[int(re.search(r"/\d+-(\d+)", name)[1])] += path.stat().st_size
    first, *later = sizes.values()
    assert first > 4 << 20 and 0 < min(later) <= max(later) < 100_000
    loaded = Deep.load_from_checkpoint(folder_of(store) / "checkpoint.ckpt", weights_only=True)
    assert_same(loaded, trained)
    assert_same(trained.layers[1], Deep(512).layers[1])


def test_a_finished_run_has_two_copies_and_goes_on_from_either(regression, store):
    def on(run_id, epochs):
        params = {"batch_size": 12, "store": store, "run_id": run_id, "epochs": epochs}
        return fit(regression, model=frozen_base(512), callbacks=[ModelCheckpoint(save_last=True)], **params)

    on("run", 2)
    folder = folder_of(store)
    plain = folder / "checkpoint.ckpt"
    assert all(plain.samefile(folder / "checkpoints" / each) for each in ("last.ckpt", "epoch=1-step=4.ckpt"))
    assert inventory.find_run(store, "run").size_bytes == pytest.approx(2 * plain.stat().st_size, rel=0.03)
    max((each for each in (folder / "recovery").rglob("*") if each.is_file()), key=os.path.getsize).unlink()
    continued, whole = on("run", 2), on("whole", 4)
    assert continued.getEpochMetrics() == whole.getEpochMetrics()[2:]
    assert_same(continued.getModel(), whole.getModel())


def test_weights_that_change_after_a_model_checkpoint_get_their_own_file(regression, store):
    class Changing(ModelCheckpoint):
        def on_train_epoch_end(self, trainer, module):
            super().on_train_epoch_end(trainer, module)
            module.shift.data += 1

    model = fit(regression, model=frozen_base(512), callbacks=[Changing()], store=store, run_id="run")
    assert Deep.load_from_checkpoint(folder_of(store) / "checkpoint.ckpt").shift == model.getModel().shift


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (Trap.spring, (self.path,))

    @staticmethod
    def spring(path):
        if os.path.exists(f"{path}-armed"):
            os.mkdir(path)
        return Trap(path)


@dataclass
class Tally:
    steps: int = 0


class Counting(Callback):
    def __init__(self):
        self.tally, self.add = Tally(), lambda count: count + 1

    def on_train_batch_end(self, trainer, module, *_):
        self.tally.steps = self.add(self.tally.steps)
        module.log("steps", float(self.tally.steps))

    def state_dict(self):
        return {"tally": self.tally, "add": self.add}

    def load_state_dict(self, state):
        vars(self).update(state)


class BestAtSecond(Regression):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", abs(self.current_epoch - 1.0))


def test_a_resumed_fit_unpickles_nothing_and_the_users_files_keep_their_objects(regression, store, tmp_path):
    class Annotated(BestAtSecond):
        def setup(self, stage):
            self.hparams["trap"] = Trap(tmp_path / "sprung")

        def teardown(self, stage):
            self.hparams.clear()  # The fitted model is a pickle, which the driver loads.

        def on_save_checkpoint(self, checkpoint):
            checkpoint["note"] = Trap(tmp_path / "sprung")

    params = {"model": Annotated(), "epochs": 2, "store": store, "run_id": "run"}
    params["callbacks"] = [Counting(), ModelCheckpoint(filename="best", monitor="val_loss")]
    fit(regression, **params)
    (tmp_path / "sprung-armed").touch()
    model = fit(regression, **params)
    assert not (tmp_path / "sprung").exists() and model.getHistory()["steps"] == 24
    assert_trained(model, regression, 2)
    (tmp_path / "sprung-armed").unlink()
    for name in ("checkpoint.ckpt", "checkpoints/best.ckpt"):
        saved = torch.load(folder_of(store) / name, weights_only=False)
        assert type(saved["note"]) is type(saved["hyper_parameters"]["trap"]) is Trap


def test_a_hook_gets_back_its_own_objects_and_the_weights(regression, store):
    class Remembering(Regression):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["kept"] = Tally(self.global_step), np.arange(3)

        def on_load_checkpoint(self, checkpoint):
            self.seen = *checkpoint["kept"], checkpoint["state_dict"]["base"].sum().item()

    module = Remembering()
    module.register_buffer("base", torch.ones(100_000))  # The checkpoint is then a folder.
    fit(regression, model=module, store=store, run_id="run")
    tally, array, total = fit(regression, model=module, store=store, run_id="run").getModel().seen
    assert (tally, array.tolist(), total) == (Tally(6), [0, 1, 2], 100_000)


@pytest.mark.parametrize("owner", ["module", "callback"])
def test_a_state_that_only_code_could_load_is_named_at_once_and_must_be_the_programs_own(
    owner, regression, store
):
    class Holder:
        stream = None

        def keep(self, state):
            state["stream"] = self.stream

        def take(self, state):
            self.stream = state["stream"] and io.BytesIO(state["stream"].getvalue())

    class Saving(Holder, Regression):
        on_save_checkpoint, on_load_checkpoint = Holder.keep, Holder.take

    class Stateful(Holder, Callback):
        load_state_dict = Holder.take

        def state_dict(self):
            return {"stream": self.stream}

    holders = {"module": Saving(), "callback": Stateful()}
    params = {"model": holders["module"], "callbacks": [holders["callback"]], "store": store, "run_id": "run"}
    holders[owner].stream, named = io.BytesIO(b"one"), r"'stream'.* holds a _io.BytesIO.* Give it as tensors"
    with pytest.warns(UserWarning, match=named), pytest.raises(WorkerError, match="preempted"):
        fit(regression, data_loader_class=preempted_after(0), **params)
    with pytest.warns(UserWarning, match=named):
        fit(regression, **params)
        assert_trained(fit(regression, **params), regression, 2)
    holders[owner].stream = io.BytesIO(b"another")
    with pytest.raises(WorkerError, match=named):
        fit(regression, **params)
