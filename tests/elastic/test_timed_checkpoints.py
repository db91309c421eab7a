"""`checkpoint_every_seconds`, and its default."""

import itertools
import os
import signal
from types import SimpleNamespace

import pytest

from horovod_spark_ext.runtime import pauses
from horovod_spark_ext.training import checkpoint_timer
from tests.contract.frameworks import Torch
from tests.elastic import strikes
from tests.launch.jobs import InDriver

TORCH = Torch()


@pytest.mark.release
def test_timed_checkpoints_save_a_long_epoch_and_change_nothing_that_is_learnt(
    framework, fit, check_undisturbed
):
    params = {"checkpoint_every_seconds": 0.05, "grace_period": 0.1, "loader": {"pause": 0.1}}
    check_undisturbed(framework, *fit(framework, "timed", **params))
    _, folder = fit(
        framework, "killed", lambda: os.kill(os.getpid(), signal.SIGKILL), 10, max_retries=1, **params
    )
    assert strikes.launches_in(folder)[1][1] <= 24 - 7


class Slow:
    """A tracked object whose state takes time to save."""

    def state_dict(self):
        clock, saves, cost = self.shared
        if clock.now > (saves[-1] + cost if saves else 1):  # A checkpoint asks more than once.
            saves.append(clock.now)
            clock.now += cost
        return {}

    def load_state_dict(self, state):
        pass


def slow_train_fn(ctx):
    network = ctx.prepare(TORCH.plain_parts()["model"])
    ctx.track(model=network, slow=Slow())
    for _ in ctx.epochs():
        for batch in ctx.train_batches():
            network(batch["x"]).sum().backward()
            Slow.shared[0].now += 100
    return network


@pytest.mark.parametrize(
    ("seconds", "cost", "gap"), [(None, 1, 300), (None, 60, 6000), (1000, 60, 1000), (0, 1, None)]
)
def test_the_default_waits_five_minutes_or_a_hundred_times_a_checkpoints_cost(
    regression, store, monkeypatch, seconds, cost, gap
):
    """On a clock on which a step takes 100 s, and a checkpoint `cost`."""
    clock, saves = SimpleNamespace(now=1.0, monotonic=lambda: clock.now), []
    for module in (pauses, checkpoint_timer):
        monkeypatch.setattr(module, "time", clock)

    monkeypatch.setattr(Slow, "shared", (clock, saves, cost), raising=False)
    TORCH.estimator_class()(
        train_fn=slow_train_fn,
        feature_cols=["x"],
        label_cols=["y"],
        backend=InDriver(),
        store=store,
        verbose=0,
        train_steps_per_epoch=200,
        checkpoint_every_seconds=seconds,
    ).fit_on_parquet(train_path=regression.paths["train_path"])
    *timed, _ = saves
    assert {later - earlier - cost for earlier, later in itertools.pairwise(timed)} == (
        {gap} if gap else set()
    )
    assert seconds is not None or len(timed) * cost < 0.02 * clock.now
