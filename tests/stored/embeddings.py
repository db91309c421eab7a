"""A shuffled fit of sharded tables with a global batch: an interrupted run, its rows and the model."""

import contextlib
import json
import shutil
from functools import partial

from horovod_spark_ext.common.backend import LocalBackend, WorkerError
from horovod_spark_ext.common.store import Store
from tests.contract.frameworks import write_rows
from tests.recovery.loaders import preempted_after, take_steps

STEPS, DONE = 8, 6


def estimator(**params):
    import torch

    from horovod_spark_ext.torch import TorchEstimator
    from tests.embeddings import networks

    return TorchEstimator(
        model_fn=networks.Recommender,
        optimizer_fn=partial(networks.optimizer_of, "adagrad"),
        loss=torch.nn.MSELoss(),
        feature_cols=networks.FEATURES,
        label_cols=["y"],
        global_batch_size=12,
        epochs=2,
        checkpoint_every_n_steps=2,
        keep_checkpoints=1,
        random_seed=0,
        verbose=0,
        **params,
    )


def write(spark, target, scratch):
    from tests.embeddings import networks

    (out := scratch / "out").mkdir()
    rows = write_rows(out / "rows", **networks.columns())
    whole = estimator(backend=LocalBackend(2), data_loader_class=preempted_after(None, scratch))
    whole.fit_on_parquet(train_path=rows).save(str(out / "model"))
    (out / "steps.json").write_text(json.dumps(take_steps(scratch)[:STEPS]))
    store = Store.create(scratch / "store")
    interrupted = {"store": store, "run_id": "tables", "data_loader_class": preempted_after(DONE + 1)}
    with contextlib.suppress(WorkerError):
        whole.fit_on_parquet(interrupted, train_path=rows)
    shutil.copytree(scratch / "store" / "runs", out / "runs")
    shutil.copytree(out, target, ignore=shutil.ignore_patterns("*.crc", "workers_*", "logs"))
