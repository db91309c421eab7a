"""What a seed stands for: a kind of fit, where it runs, and the faults that it meets in turn."""

import errno
import random
from dataclasses import dataclass

from tests.chaos import strikes

ROWS, BATCH, EPOCHS, STEPS, CHECKPOINT_STEPS = 200, 12, 12, 14, 3

# Seeds take these in turn, so that a short run meets them all. Their number is prime to `_CLUSTER_EVERY`.
FITS = (
    "torch",
    "lightning",
    "keras",
    "train_fn",
    "sharded-torch",
    "sharded-lightning",
    "sharded-train_fn",
    "embedding-torch",
    "embedding-lightning",
    "embedding-train_fn",
    "sharded-embedding-torch",
)
_CLUSTER_EVERY = 4
_MOST_FAULTS = {"local": 12, "troubled": 8, "spark": 6}


@dataclass(frozen=True)
class Kind:
    """``outcome`` is a loss, which spends a retry; a notice, which spends none; a stop, which ends the fit
    with ``error``, so that another has to finish the run; or nothing that the user sees.
    """

    strike: object
    outcome: str
    weight: float = 1.0
    places: tuple[str, ...] = ("local", "troubled", "spark")
    error: type | None = None
    patience: int = 0  # The steps that it may have to wait for its moment, or to take effect.


_ON_SPARK, _ON_TROUBLED = ("spark",), ("troubled",)
KINDS = {
    "kill": Kind(strikes.kill_worker, "loss", 3),
    "kill-in-validation": Kind(strikes.kill_worker, "loss", patience=STEPS),
    "kill-in-checkpoint": Kind(strikes.kill_worker, "loss", 3, patience=3 * CHECKPOINT_STEPS),
    "kill-supervisor": Kind(strikes.kill_supervisor, "loss"),
    "kill-task": Kind(strikes.kill_task, "loss", 2, _ON_SPARK, patience=4),
    "kill-executor": Kind(strikes.kill_executor, "loss", 4, _ON_SPARK, patience=4),
    "freeze-worker": Kind(strikes.freeze_worker, "loss", 0.4, ("local",)),
    "freeze-host": Kind(strikes.freeze_host, "loss", 0.2, ("local",)),
    "sigterm": Kind(strikes.terminate_worker, "notice", 3, patience=6),
    "sigterm-group": Kind(strikes.terminate_group, "notice", patience=6),
    "sigterm-executor": Kind(strikes.terminate_executor, "notice", 3, _ON_SPARK, patience=10),
    "decommission": Kind(strikes.decommission_executor, "notice", 3, _ON_SPARK, patience=10),
    "growth": Kind(None, "notice", 0, patience=20),  # It is drawn only while slots are missing.
    "ctrl-c": Kind(strikes.interrupt_driver, "stop", error=KeyboardInterrupt, patience=10),
    "exception": Kind(strikes.raise_error, "stop", 0.7, error=RuntimeError),
    "store-outage": Kind(strikes.trouble(errno.EIO, seconds=2), "nothing", 3, _ON_TROUBLED, patience=6),
    "store-flaky": Kind(
        strikes.trouble(errno.ECONNRESET, seconds=3, share=0.3), "nothing", 3, _ON_TROUBLED, patience=6
    ),
}


@dataclass(frozen=True)
class Fault:
    """It is due ``after`` steps of a launch that no earlier fault has ended, on ``rank`` modulo the size."""

    name: str
    after: int
    rank: int
    slots: int | None = None  # What a local host has from then on.

    @property
    def kind(self):
        return KINDS[self.name]


@dataclass(frozen=True)
class Plan:
    fit: str
    place: str  # "local", "troubled" (local, with a remote store that fails) or "spark".
    faults: tuple[Fault, ...] = ()

    @property
    def workers(self):
        return 2 if self.place == "spark" else 3


def draw(seed):
    dice = random.Random(seed)
    place = "spark" if seed % _CLUSTER_EVERY == 3 else dice.choice(["local", "local", "troubled"])
    kinds = {name: kind.weight for name, kind in KINDS.items() if place in kind.places}
    workers = slots = Plan("", place).workers
    faults, steps_left = [], (EPOCHS - 1) * STEPS
    while len(faults) < _MOST_FAULTS[place]:
        [name] = dice.choices(list(kinds), list(kinds.values()))
        # Spark replaces an executor by itself.
        if slots < workers and (place == "spark" or dice.random() < 0.4):
            name, slots = "growth", dice.randint(slots + 1, workers)
        elif name in ("kill-executor", "sigterm-executor", "decommission"):
            slots -= 1
        elif place != "spark" and KINDS[name].outcome in ("loss", "notice") and dice.random() < 0.3:
            slots = dice.randint(1, slots)
        rank = 0 if name == "kill-in-checkpoint" else dice.randrange(6)
        fault = Fault(name, dice.randrange(8), rank, None if place == "spark" else slots)
        if (steps_left := steps_left - fault.after - fault.kind.patience) < 0:
            break
        faults.append(fault)
    return Plan(FITS[seed % len(FITS)], place, tuple(faults))
