"""The scene of a sharded fit, whose checkpoints are folders and whose weights one process can check."""

import shutil
from contextlib import ExitStack

import numpy as np
import torch

from horovod_spark_ext.common.backend import LocalBackend
from horovod_spark_ext.common.store import Store
from horovod_spark_ext.torch import TorchEstimator
from tests import s3_server
from tests.chaos import remains
from tests.chaos.scene import EPOCHS, RUN_ID, STEPS, Scene
from tests.contract.frameworks import write_rows
from tests.sharding import networks

PASSES = 2  # An update accumulates two steps, which hold every row, on any number of workers.


class ShardedScene(Scene):
    # A folder is written beside training, and is sure to be whole only when the next one begins.
    first_batch, redone_batches = 5, 6

    def __init__(self, fault, seed, folder):
        super().__init__(fault, seed, folder)
        self._servers, self._store = ExitStack(), None
        self._workers, self._earlier_batches = 2, 0

    def fit(self, spark=None):
        if self._store is None:
            self._store = self._new_store()
        paths = {"train_path": self.folder / "train", "val_path": self.folder / "val"}
        for path, (x, y) in zip(paths.values(), (networks.rows(), networks.rows(5)), strict=True):
            if not path.exists():
                write_rows(path, x=x, y=y)
        estimator = TorchEstimator(
            **networks.LOOPS[self.fault.sharded],
            sharding="full",
            feature_cols=["x"],
            label_cols=["y"],
            backend=LocalBackend(self._workers),
            batch_size=networks.ROWS // PASSES // self._workers,
            backward_passes_per_step=PASSES,
            train_steps_per_epoch=STEPS,
            store=self._store,
            run_id=RUN_ID,
            epochs=EPOCHS,
            checkpoint_every_n_steps=2,
            data_loader_class=self.trap.loader_class(),
            random_seed=0,
            verbose=0,
            **self.fault.params,
        )
        return networks.tensors_of(estimator.fit_on_parquet(**paths).getModel())

    def _new_store(self):
        if not self.fault.is_on_s3:
            return Store.create(str(self.folder / "store"))
        bucket = self._servers.enter_context(s3_server.serving())
        return Store.create(bucket.folder(), storage_options=bucket.storage_options)

    def mend(self):
        self._workers, self._earlier_batches = self.fault.finishes_on or self._workers, self.batches

    def check_weights(self, weights, undisturbed):
        if self.fault.finishes_on is None:
            super().check_weights(weights, undisturbed)
        else:
            assert self.batches - self._earlier_batches < EPOCHS * STEPS, "the second fit began again"
        expected = networks.tensors_of(networks.one_process(EPOCHS * STEPS // PASSES))
        np.testing.assert_allclose(weights, expected, atol=1e-6, rtol=0)

    def check_files(self):
        if self.fault.is_on_s3:
            shutil.rmtree(self.folder / "store", ignore_errors=True)
            self._store.fs.get(self._store.prefix_path, str(self.folder / "store"), recursive=True)
        super().check_files()
        run = self.folder / "store" / "runs" / RUN_ID
        remains.check_parts(run)
        [plain] = run.glob("checkpoint*")
        assert torch.load(plain, weights_only=True)

    def close(self):
        self._servers.close()
