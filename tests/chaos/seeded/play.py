"""Plays a plan, and holds the fit to one process that met no fault."""

import gc
import importlib
import json
import os
import pickle
from collections import Counter
from pathlib import Path

import numpy as np

from horovod_spark_ext.common.backend import LocalBackend, SparkBackend
from horovod_spark_ext.common.store import Store
from tests.chaos import remains
from tests.chaos.play import noting_retries
from tests.chaos.seeded import witness
from tests.chaos.seeded.plans import BATCH, CHECKPOINT_STEPS, EPOCHS, ROWS, STEPS, Plan
from tests.chaos.strikes import TroubledStore
from tests.contract.frameworks import write_rows
from tests.launch.jobs import InDriver

RUN_ID = "chaos"
_WARM_SECONDS = 600
_STALL_SECONDS = 8
# The last checkpoint may be the one that was torn, and those before it may still be on their way: one beside
# a sharded fit's training, and four to a remote store.
_MOST_REDONE = {
    "local": 3 * CHECKPOINT_STEPS,
    "spark": 3 * CHECKPOINT_STEPS,
    "troubled": 6 * CHECKPOINT_STEPS,
}


class _Watched:
    """A backend that looks, before each launch, at what the earlier ones have left."""

    folder: Path

    def run(self, fn, args=(), kwargs=None, env=None):
        assert not remains.strays(self.folder, 30), "a process has outlived its launch"
        remains.check_whole(self.folder / "store" / "runs" / RUN_ID)
        with (self.folder / "sizes").open("a") as sizes:
            print(self.num_processes(), file=sizes)
        (self.folder / "launch").write_text(str(len(_sizes(self.folder)) - 1))
        return super().run(fn, args, kwargs, env)


class _SharedHost(_Watched, LocalBackend):
    """A host whose slots come and go as the plan says."""

    def available_slots(self):
        return int((self.folder / "slots").read_text())


class _Cluster(_Watched, SparkBackend):
    pass


class Player:
    """``session`` returns a Spark session with two executors, and is called only if a plan needs one."""

    def __init__(self, folder, session):
        self._folder, self._session, self._references = Path(folder), session, {}
        dice, self._paths = np.random.default_rng(0), {}
        for name, rows in (("train", ROWS), ("val", 24)):
            x = dice.normal(size=(rows, 3)).astype(np.float32)
            x[:, 0] = np.arange(rows) / witness.SCALE
            y = (x.sum(1) / 4 + dice.normal(size=rows) / 2).astype(np.float32)
            self._paths[f"{name}_path"] = write_rows(self._folder / name, [[rows // 8] * 4] * 2, x=x, y=y)

    def play(self, plan, folder):
        """Raises unless all ends well. Returns the faults that struck, and each launch's workers."""
        expected_weights, expected_steps = self._reference(plan.fit)
        if plan.place == "spark":
            self._session()
        try:
            with noting_retries() as retries:
                weights = self._finish(plan, folder)
            assert not remains.strays(folder, 30), "a process is left"
        finally:
            remains.kill(remains.strays(folder, 0))
        launches, sizes = witness.struck(folder), _sizes(folder)
        assert len(launches) == len(plan.faults), f"only {len(launches)} faults had their turn"
        struck = [(fault, at) for fault, at in zip(plan.faults, launches, strict=True) if at is not None]
        endings = {at: fault for fault, at in struck if fault.kind.outcome != "nothing"}
        _check_launches(endings, sizes, len(retries))
        _check_steps(folder, endings, expected_steps, _MOST_REDONE[plan.place])
        np.testing.assert_allclose(weights, expected_weights, atol=1e-6, rtol=0)
        # The returned model has a lease on its weights, which a thread ends once the model is collected.
        run = folder / "store" / "runs" / RUN_ID
        gc.collect()
        remains.lasting(lambda: list(run.glob("weights_*/lease.*")), 30)
        remains.check_finished_run(run)
        if any(each.is_dir() for each in (run / "recovery").iterdir()):
            remains.check_parts(run)
        return [fault.name for fault, _ in struck], sizes

    def _reference(self, fit):
        """The weights, and the rows of each step. A sharded fit is held to one that is not."""
        fit = fit.removeprefix("sharded-")
        if fit not in self._references:
            folder = _prepared(self._folder / f"undisturbed-{fit}", Plan(fit, "local"))
            weights = self._fit(fit, folder, backend=InDriver(), store=Store.create(str(folder / "store")))
            steps = _steps(folder, 0, 1)
            counts = Counter(row for step in steps for row in step)
            assert [len(step) for step in steps] == [BATCH] * EPOCHS * STEPS
            assert sorted(counts) == list(range(ROWS)) and max(counts.values()) - min(counts.values()) <= 1
            self._references[fit] = weights, steps
        return self._references[fit]

    def _finish(self, plan, folder):
        """Fit, and fit again after each fault that is meant to stop a fit."""
        _prepared(folder, plan)
        backend = (_Cluster if plan.place == "spark" else _SharedHost)(plan.workers, keep_warm=_WARM_SECONDS)
        backend.folder = folder
        stops = [fault.kind.error for fault in plan.faults if fault.kind.outcome == "stop"]
        params = {
            "backend": backend,
            "store": (TroubledStore if plan.place == "troubled" else Store.create)(str(folder / "store")),
            "min_num_proc": 1,
            "max_retries": len(plan.faults),
            "checkpoint_every_n_steps": CHECKPOINT_STEPS,
            "stall_timeout": _STALL_SECONDS if any("freeze" in each.name for each in plan.faults) else None,
        }
        for expected in stops:
            try:
                self._fit(plan.fit, folder, **params)
            except expected as error:
                if expected is not KeyboardInterrupt and "the user's bug" not in str(error):
                    raise
            else:
                raise AssertionError(f"the fit raised no {expected.__name__}")
        return self._fit(plan.fit, folder, **params)

    def _fit(self, fit, folder, **params):
        fits = importlib.import_module(f"tests.chaos.seeded.{'keras' if fit == 'keras' else 'torch'}_fits")
        estimator = fits.estimator(
            fit,
            str(folder),
            feature_cols=["x"],
            label_cols=["y"],
            global_batch_size=BATCH,
            epochs=EPOCHS,
            train_steps_per_epoch=STEPS,
            run_id=RUN_ID,
            random_seed=0,
            verbose=0,
            **params,
        )
        return fits.weights(estimator.fit_on_parquet(**self._paths).getModel())


def _prepared(folder, plan):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plan").write_bytes(pickle.dumps(plan))
    for name, value in (("launch", 0), ("slots", plan.workers), ("driver", os.getpid())):
        (folder / name).write_text(str(value))
    return folder


def _sizes(folder):
    return list(map(int, (folder / "sizes").read_text().split()))


def _steps(folder, launch, size):
    """The rows of each step that every rank of the launch has begun."""
    notes = [folder / f"rows-{launch}-{rank}" for rank in range(size)]
    shares = [each.read_text().splitlines() if each.exists() else [] for each in notes]
    return [sorted(row for share in step for row in json.loads(share)) for step in zip(*shares, strict=False)]


def _check_launches(endings, sizes, retries):
    """Each fault has ended its launch, at the price of a retry only if it came unannounced."""
    for launch, fault in endings.items():
        assert launch + 1 < len(sizes), f"the fit took no notice of {fault}"
        before, after = sizes[launch : launch + 2]
        assert fault.slots in (None, after), f"{after} workers after {fault}"
        assert fault.name != "growth" or after > before, f"no growth after {fault}"
    for launch in set(range(len(sizes) - 1)) - endings.keys():
        assert sizes[launch + 1] > sizes[launch], f"launch {launch} ended with no fault, and not to grow"
    losses = sum(fault.kind.outcome == "loss" for fault in endings.values())
    assert retries == losses, f"{retries} retries for {losses} losses"


def _check_steps(folder, endings, expected, most_redone):
    """Each launch has trained a stretch of the undisturbed steps, and together they leave no gap."""
    reached = may_redo = 0
    for launch, size in enumerate(_sizes(folder)):
        if steps := _steps(folder, launch, size):
            assert steps[0] in expected, f"launch {launch} began with the rows of no step: {steps[0]}"
            first = expected.index(steps[0])
            assert steps == expected[first : first + len(steps)], f"launch {launch} lost or repeated a row"
            assert reached - may_redo <= first <= reached, f"launch {launch} began at {first}, not {reached}"
            reached, may_redo = first + len(steps), 0
        fault = endings.get(launch)
        if fault is not None and (fault.kind.outcome == "loss" or fault.name == "exception"):
            may_redo = most_redone
    assert reached == len(expected), f"the fit ended after step {reached}"
