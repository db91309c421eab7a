"""Each private name in lightning/internals.py still has its effect, on a Trainer of either package."""

import importlib
import signal

import pytest
import torch
from torch.utils.data import DataLoader

from horovod_spark_ext.lightning import internals

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def fit(pl, hooks=None, ckpt_path=None, **arguments):
    """Fit on four batches an epoch. Returns the Trainer and each step's (epoch, batch_idx, is_last_batch)."""
    steps = []

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, batch_idx):
            steps.append((self.current_epoch, batch_idx, self.trainer.is_last_batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    callbacks = [pl.callbacks.LambdaCallback(**hooks or {}), *arguments.pop("callbacks", ())]
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, **quiet, **{"max_epochs": 1} | arguments)
    trainer.fit(Module(), DataLoader(range(4)), ckpt_path=ckpt_path)
    return trainer, steps


def test_scale_weight_averaging_changes_the_rate_that_training_ends_with(pl):
    averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)
    internals.scale_weight_averaging(3, [averaging])
    trainer, _ = fit(pl, callbacks=[averaging], max_epochs=3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.03)


@pytest.mark.parametrize(("limits", "expected"), [((2, -1), 8), ((2, 5), 5)])
def test_set_limits_changes_the_length_of_a_running_fit(pl, limits, expected):
    _, steps = fit(pl, {"on_train_start": lambda trainer, module: internals.set_limits(trainer, *limits)})
    assert len(steps) == expected


def test_skip_batches_advances_the_batch_index(pl):
    # Lightning resets the index after an epoch's first hooks, so only a later skip counts.
    def skip(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            internals.skip_batches(trainer, 2)

    _, steps = fit(pl, {"on_train_batch_end": skip})
    assert [index for _, index, _ in steps] == [0, 3]


def test_skip_sigterm_broadcast_leaves_later_steps_without_that_message(pl, monkeypatch):
    messages = []

    def after_step(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 0:
            monkeypatch.setattr(pl.Trainer, "world_size", 2)
            monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
            monkeypatch.setattr(torch.distributed, "broadcast", lambda *_, src: messages.append(src))
        elif batch_idx == 1:
            internals.skip_sigterm_broadcast(trainer)
        elif batch_idx == 3:
            monkeypatch.undo()

    _, steps = fit(pl, {"on_train_batch_end": after_step})
    assert (len(steps), len(messages)) == (4, 1)


def test_replace_advance_takes_each_step_and_hears_that_no_validation_follows(pl):
    answers = []

    def replace(trainer, module):
        internals.replace_advance(trainer, lambda step: answers.append(step()))

    _, steps = fit(pl, {"on_train_start": replace})
    assert (len(steps), answers) == (4, [False] * 4)


def test_mark_last_batch_shows_in_the_trainer(pl):
    _, steps = fit(pl, {"on_train_batch_start": lambda trainer, *_: internals.mark_last_batch(trainer)})
    assert steps[0] == (0, 0, True)


@pytest.mark.parametrize("max_steps", [-1, 100])
def test_a_rewound_checkpoint_starts_its_epoch_anew_once_the_restart_has_ended(pl, tmp_path, max_steps):
    path, starts = tmp_path / "inside.ckpt", []

    def save(trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (1, 1):
            trainer.save_checkpoint(path)

    fit(pl, {"on_train_batch_end": save}, max_epochs=2)
    checkpoint = torch.load(path, weights_only=False)
    internals.rewind_to_epoch_start(checkpoint)
    torch.save(checkpoint, path)
    hooks = {
        "on_train_start": lambda trainer, module: internals.end_restart(trainer),
        "on_train_epoch_start": lambda trainer, module: starts.append(trainer.current_epoch),
    }
    _, steps = fit(pl, hooks, path, max_epochs=2, max_steps=max_steps)
    assert starts == [1]
    assert [(epoch, index) for epoch, index, _ in steps] == [(1, 0), (1, 1), (1, 2), (1, 3)]


def test_lightning_installs_its_sigterm_handler_just_before_the_named_barrier(pl):
    handlers = []

    class Strategy(pl.strategies.SingleDeviceStrategy):
        def barrier(self, name=None):
            handlers.append((name, signal.getsignal(signal.SIGTERM)))

    own = signal.signal(signal.SIGTERM, handler := lambda *_: None)
    try:
        fit(pl, strategy=Strategy())
    finally:
        signal.signal(signal.SIGTERM, own)
    assert handlers[0][1] is handler
    assert next(name for name, each in handlers if each is not handler) == internals.BARRIER_AFTER_SIGNALS


def test_a_modules_mesh_and_device_can_be_set(pl):
    outer, mesh = pl.LightningModule(), object()
    outer.inner = pl.LightningModule()
    internals.set_device_mesh(outer, mesh)
    internals.set_device(outer, torch.device("meta"))
    assert outer.device_mesh is mesh and outer.device == outer.inner.device == torch.device("meta")
