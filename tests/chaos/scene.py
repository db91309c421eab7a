"""One small fit with dropout, the fault that befalls it, and what it must leave behind."""

import os
import random
import time
from pathlib import Path

import pyarrow.parquet as pq

from horovod_spark_ext.common.backend import LocalBackend, SparkBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.staging.cache.catalog import list_cached_datasets
from tests.chaos import remains
from tests.chaos.strikes import Trap, TroubledStore
from tests.contract.frameworks import FRAMEWORKS, regression_rows, write_rows
from tests.launch.jobs import OwnProcesses

RUN_ID = "chaos"
EPOCHS, STEPS = 3, 6
ROWS = 64  # Of the frame.


class Scene:
    """``folder`` holds the store, and the marks by which the fault's processes talk."""

    first_batch = 3  # The earliest that a fault strikes at. The first checkpoint is whole by then.
    redone_batches = 4  # Two since the last checkpoint, the one under way, and one that was read ahead.

    def __init__(self, fault, seed, folder):
        self.fault, self.folder = fault, Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        dice = random.Random(f"{seed} {fault.name}")
        # Early enough that a retry can meet the same fate.
        batches = dice.randrange(self.first_batch, (EPOCHS * STEPS - 3) // fault.times)
        self.trap = Trap(
            self.folder,
            fault.strike,
            dice.randrange(2) if fault.rank is None else fault.rank,
            {"training": batches, "validation": dice.randrange(2 * EPOCHS), "start": 0}.get(fault.when, -1),
            fault.times,
            in_validation=fault.when == "validation",
        )
        self._framework = next(each for each in FRAMEWORKS if each.name == fault.framework)

    def fit(self, spark=None):
        """The trained weights."""
        (self.folder / "driver").write_text(str(os.getpid()))
        backend = {"local": LocalBackend(2), "own": OwnProcesses(), "spark": SparkBackend(2)}
        estimator = self._framework.estimator(
            dropout=0.3,
            backend=backend[self.fault.backend],
            store=(self.fault.store or Store.create)(str(self.folder / "store")),
            run_id=RUN_ID,
            epochs=EPOCHS,
            checkpoint_every_n_steps=2,
            data_loader_class=self.trap.loader_class(),
            **self.fault.params,
        )
        if self.fault.backend == "spark":
            model = estimator.setValidation(0.2).fit(self._frame(spark))
        else:
            model = estimator.fit_on_parquet(**self._parquet())
        return self._framework.weights(model.getModel())

    def _parquet(self):
        is_troubled = self.fault.store is TroubledStore  # Reading the rows then meets the trouble too.
        folder = self.folder / "store" if is_troubled else self.folder
        paths = {"train_path": folder / "train", "val_path": folder / "val"}
        for path, rows in zip(paths.values(), (8 * STEPS, 16), strict=True):
            if not path.exists():
                x, y = regression_rows(rows, seed=rows)
                write_rows(path, [[rows // 4] * 2] * 2, x=x, y=y)
        return {name: "troubled://" * is_troubled + str(path) for name, path in paths.items()}

    def _frame(self, spark):
        from pyspark.sql import functions as F

        trap, is_aimed = self.trap, self.fault.when == "staging"

        @F.udf("float", useArrow=False)
        def label(number):
            if is_aimed and number == ROWS - 1 and any((trap.folder / "store").rglob("*.parquet")):
                trap.spring()
            return number % 7 / 3

        x = F.array(*(F.sin(F.col("id") * factor).cast("float") for factor in (1, 2, 3)))
        return spark.range(ROWS, numPartitions=4).select(x.alias("x"), label("id").alias("y"))

    @property
    def strikes(self):
        return len(list(self.folder.glob("struck-*")))

    @property
    def batches(self):
        """Those that rank 0 has drawn for training, in all attempts."""
        return (self.folder / "drawn").stat().st_size

    @property
    def seconds_since_strike(self):
        return time.time() - (self.folder / "struck-0").stat().st_mtime

    def mend(self):
        """Do what a user would before the second fit."""
        for name in ("trouble", "store/ballast"):
            (self.folder / name).unlink(missing_ok=True)

    def strays(self, patience):
        return remains.strays(self.folder, patience)

    def close(self):
        """Stop the scene's own servers."""

    def check_weights(self, weights, undisturbed):
        assert weights.tobytes() == undisturbed.tobytes(), f"weights {weights}, but undisturbed {undisturbed}"

    def check_files(self):
        remains.check_finished_run(self.folder / "store" / "runs" / RUN_ID)
        if self.fault.backend == "spark":
            [dataset] = list_cached_datasets(Store.create(str(self.folder / "store")))
            parts = Path(dataset.path.removeprefix("file://")).rglob("*.parquet")
            assert sum(len(pq.read_table(part)) for part in parts) == ROWS, "a row is lost or repeated"
