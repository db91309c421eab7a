"""One rank of a framework's own training on arrays in memory. It prints its seconds and its loss."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workloads import LEARNING_RATE, ONE_THREAD, WORKERS, WORKLOADS, Workload

Result = tuple[float, float]


def mean_of_gradients(network: Any) -> Callable[..., None]:
    """One allreduce a step, which is how our workers average a small network. DDP is slower."""
    import torch

    parameters = list(network.parameters())
    flat = torch.zeros(sum(each.numel() for each in parameters))
    parts = flat.split([each.numel() for each in parameters])
    places = [part.view_as(each) for part, each in zip(parts, parameters, strict=True)]
    for each in parameters:
        torch.distributed.broadcast(each.data, 0)

    def average(*_: Any) -> None:
        for each, place in zip(parameters, places, strict=True):
            each.grad = torch.div(each.grad, WORKERS, out=place)
        torch.distributed.all_reduce(flat)

    return average


def plain_loop(workload: Workload, epochs: int, rank: int, meeting_file: str, x: Any, y: Any) -> Result:
    import torch
    from torch import distributed, nn

    from benchmarks.networks import Network

    distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=WORKERS)
    average = mean_of_gradients(network := Network(workload.width))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE * WORKERS)
    x, y, trained = torch.from_numpy(x), torch.from_numpy(y)[:, None], workload.steps * workload.batch_size
    began = time.perf_counter()
    for _ in range(epochs):
        for rows in torch.randperm(trained).split(workload.batch_size):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(x.index_select(0, rows)), y[rows]).backward()
            average()
            optimizer.step()
        with torch.no_grad():
            outputs = torch.cat([network(rows) for rows in x[trained:].split(workload.batch_size)])
            loss = nn.functional.mse_loss(outputs, y[trained:])
    return time.perf_counter() - began, float(loss)


def lightning(workload: Workload, epochs: int, rank: int, meeting_file: str, x: Any, y: Any) -> Result:
    import pytorch_lightning as pl
    import torch
    from torch.utils.data import DataLoader

    from benchmarks.lightning_module import Regression

    torch.distributed.init_process_group("gloo", f"file://{meeting_file}", rank=rank, world_size=WORKERS)
    x, y, trained = torch.from_numpy(x), torch.from_numpy(y), workload.steps * workload.batch_size
    train, val = (
        DataLoader(
            rows.split(workload.batch_size),
            None,
            collate_fn=lambda some: {"features": x.index_select(0, some), "label": y[some]},
        )
        for rows in (torch.randperm(trained), torch.arange(trained, len(x)))
    )
    bare = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "use_distributed_sampler"), False
    )
    trainer = pl.Trainer(accelerator="cpu", devices=1, max_epochs=epochs, num_sanity_val_steps=0, **bare)
    module = Regression(workload.width)
    module.on_after_backward = mean_of_gradients(module)
    starts = []
    module.on_train_start = lambda: starts.append(time.perf_counter())
    trainer.fit(module, train, val)
    return time.perf_counter() - starts[0], float(trainer.callback_metrics["val_loss"])


def keras_fit(workload: Workload, epochs: int, rank: int, meeting_file: str, x: Any, y: Any) -> Result:
    """Gradients go round our ring of sockets, so this runs only in one of our workers."""
    import keras
    import tensorflow as tf

    from benchmarks.estimators import keras_network
    from horovod_spark_ext.collectives.tensorflow_engines import open_tensorflow_collectives
    from horovod_spark_ext.runtime import worker_context

    model, optimizer = keras_network(keras, workload.width)
    optimizer.learning_rate, apply = LEARNING_RATE * WORKERS, optimizer.apply
    with open_tensorflow_collectives("native", worker_context.current()) as ring:

        def apply_mean(gradients: Any, variables: Any) -> Any:
            flat = [tf.reshape(each, [-1]) for each in gradients]
            means = tf.split(ring.allreduce(tf.concat(flat, 0) / WORKERS), [each.shape[0] for each in flat])
            return apply([tf.reshape(m, v.shape) for m, v in zip(means, variables, strict=True)], variables)

        optimizer.apply = apply_mean
        model.compile(optimizer, "mse", jit_compile=False)
        began, trained = time.perf_counter(), workload.steps * workload.batch_size
        val = x[trained:], y[trained:]
        fitted = model.fit(x[:trained], y[:trained], workload.batch_size, epochs, 0, validation_data=val)
        return time.perf_counter() - began, fitted.history["val_loss"][-1]


def train(framework: str, name: str, epochs: int, meeting_file: str, rank: int | None = None) -> Result:
    """Without `rank`, it is that of the worker in which this runs."""
    os.environ.update(ONE_THREAD)
    workload, rank = WORKLOADS[name], int(os.environ["RANK"]) if rank is None else rank
    x = np.random.default_rng(rank).standard_normal((workload.rows // WORKERS, workload.width), np.float32)
    fit = {"torch": plain_loop, "lightning": lightning, "keras": keras_fit}[framework]
    return fit(workload, epochs, rank, meeting_file, x, x[:, 0] - x[:, 1])


if __name__ == "__main__":
    framework, name, epochs, meeting_file, rank = sys.argv[1:]
    print(*train(framework, name, int(epochs), meeting_file, int(rank)), flush=True)
    os._exit(0)  # As our workers do, since unloading a framework takes a second.
