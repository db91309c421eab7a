"""A prefetching loader and a data module of the user's, which clip the column `x`."""

from itertools import islice

import numpy as np
import pytest

from data_loaders import AsyncDataLoaderMixin, BaseDataLoader
from tests.contract.frameworks import FRAMEWORKS, numpy_sgd
from tests.docs.conftest import IN_ORDER


class Clipping(BaseDataLoader):
    def __init__(self, reader, name, limit_step_per_epoch, **others):
        self.reader, self.name, self.steps = reader, name, limit_step_per_epoch

    def __len__(self):
        return self.steps

    def _iterate(self):
        for batch in islice(self.reader, self.steps):
            yield batch._asdict()

    def _process_batch(self, batch):
        return {**batch, "x": batch["x"].clip(-1, 1)}


class AsyncClipping(AsyncDataLoaderMixin, Clipping):
    pass


def torch_module():
    from horovod_spark_ext.torch.datamodule import MapIterable, PetastormDataModule

    class Clipped(PetastormDataModule):
        def train_data(self):
            return MapIterable(
                super().train_data(), map_fn=lambda batch: {**batch, "x": batch["x"].clamp(-1, 1)}
            )

    return Clipped


def lightning_module():
    from horovod_spark_ext.lightning.datamodule import PetastormDataModule

    class Clipped(PetastormDataModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return {**batch, "x": batch["x"].clamp(-1, 1)} if self.trainer.training else batch

    return Clipped


def keras_module():
    from data_loaders.numpy_data_loaders import NumpyDataLoader
    from data_loaders.petastorm import make_batch_reader
    from horovod_spark_ext.common.datamodule import DataModule

    class Clipped(DataModule):
        def batches(self, url, batch_size):
            shard = {"cur_shard": self.cur_shard, "shard_count": self.shard_count}
            with make_batch_reader(
                url,
                num_epochs=None,
                shuffle_row_groups=self.shuffle,
                storage_options=self.storage_options,
                **shard,
            ) as reader:
                for batch in NumpyDataLoader(reader, batch_size, shuffling_queue_capacity=0):
                    yield {**batch, "x": batch["x"].clip(-1, 1)}

        def train_data(self):
            return self.batches(self.train_dir, self.train_batch_size)

        def val_data(self):
            return self.batches(self.val_dir, self.val_batch_size)

    return Clipped


@pytest.mark.parametrize("framework", FRAMEWORKS, ids=lambda framework: framework.name)
def test_either_trains_on_the_clipped_rows(framework, regression):
    module = {"torch": torch_module, "lightning": lightning_module, "keras": keras_module}[framework.name]()
    expected = numpy_sgd(IN_ORDER, np.clip(regression.x, -1, 1), regression.y)
    for params in ({"data_loader_class": AsyncClipping}, {"data_module": module}):
        model = framework.estimator(shuffle=False, **params).fit_on_parquet(**regression.paths)
        np.testing.assert_allclose(framework.weights(model.getModel()), expected, atol=1e-6)
