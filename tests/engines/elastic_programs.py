"""Functions as users of Elastic Horovod write them, for workers to run."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

ROWS, BATCH, EPOCHS = 48, 12, 3  # A batch is all workers' together.
STEPS = EPOCHS * ROWS // BATCH


def rows():
    x = np.random.default_rng(0).normal(size=(ROWS, 3)).astype(np.float32)
    return x, (x @ [1.0, -2.0, 0.5]).astype(np.float32)


def once(folder, name):
    try:
        Path(folder, name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die(folder, name, number=signal.SIGKILL):
    if once(folder, name):
        os.kill(os.getpid(), number)


def note(folder, *values):
    with Path(folder, "notes").open("a") as notes:
        print(*values, file=notes)


def train_torch(folder, deaths=(), number=signal.SIGKILL, pause=0.0):
    """Commits every second step. ``deaths`` are pairs of a rank and the step after which it gets a signal."""
    import horovod.torch as hvd
    import torch

    hvd.init()
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    adam = torch.optim.Adam(model.parameters(), 0.1)
    optimizer = hvd.DistributedOptimizer(adam, named_parameters=model.named_parameters())
    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, rows()))
    sampler = hvd.elastic.ElasticSampler(dataset)

    @hvd.elastic.run
    def train(state):
        while state.epoch < EPOCHS:
            loader = torch.utils.data.DataLoader(dataset, BATCH // hvd.size(), sampler=sampler)
            for index, (x, y) in enumerate(loader):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x)[:, 0], y).backward()
                optimizer.step()
                sampler.record_batch(index, len(x))
                state.steps.append(hvd.size())
                if hvd.rank() == 0:
                    note(folder, len(state.steps))
                hvd.barrier()
                if (hvd.rank(), len(state.steps)) in deaths:
                    die(folder, f"death-{len(state.steps)}", number)
                if len(state.steps) % 2 == 0:
                    state.commit()
                time.sleep(pause)
            state.epoch += 1
            sampler.set_epoch(state.epoch)

    state, resets = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, steps=[]), []
    state.register_reset_callbacks([lambda: resets.append(len(state.steps))])
    train(state)
    service = sys.modules["horovod.runner.elastic.worker"].WorkerNotificationService
    return {
        "weights": np.concatenate([each.detach().numpy().ravel() for each in model.parameters()]),
        "sizes": state.steps,
        "resets": resets,
        "servers": sum(type(each) is service for each in gc.get_objects())
        + ("horovod.runner.elastic.driver" in sys.modules),
    }


def count_twice(folder):
    """Two elastic calls, with an ``ObjectState`` and with a state of the user's own."""
    import horovod.torch as hvd
    from horovod.common.elastic import ObjectState, State

    hvd.init()

    class Counter(State):
        def __init__(self):
            super().__init__(hvd.broadcast_object, hvd.rank)
            self.count = self.kept = 0

        def save(self):
            self.kept = self.count

        def restore(self):
            self.count = self.kept

        def sync(self):
            self.count = hvd.broadcast_object(self.count)

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state_dict):
            self.count = state_dict["count"]

    @hvd.elastic.run
    def count(state, name):
        began = state.count
        while state.count < 5:
            state.count += 1
            state.commit()
            if (name, state.count) == ("second", 3):
                die(folder, name)
        return began

    return count(ObjectState(hvd.broadcast_object, hvd.rank, count=0), "first"), count(Counter(), "second")


def commit_and(folder, action):
    """Commits twice, and then calls ``action(folder)`` on rank 0. Returns the count that it began with."""
    import horovod.torch as hvd

    hvd.init()

    @hvd.elastic.run
    def count(state):
        began = state.count
        while state.count < 2:
            state.count += 1
            state.commit()
        if hvd.rank() == 0:
            action(folder)
        return began

    return count(hvd.elastic.TorchState(count=0))


def train_tensorflow(folder, kind):
    """Horovod's Keras state needs Keras 2, so the model and the optimizer here have that one's members."""
    import horovod.tensorflow as hvd
    import tensorflow as tf

    class Momentum:
        velocities = ()

        def variables(self):
            return list(self.velocities)

        def build(self, weights):
            self.velocities = self.velocities or [tf.Variable(tf.zeros_like(each)) for each in weights]

    hvd.init()
    model, optimizer = tf.Module(), Momentum()
    model.weight = tf.Variable(tf.zeros(3))
    x, y = (each[hvd.rank() :: hvd.size()] for each in rows())

    @hvd.elastic.run
    def train(state):
        began = state.step
        while state.step < 6:
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.linalg.matvec(x, model.weight) - y) ** 2)
            optimizer.build(model.variables)
            [velocity] = optimizer.velocities
            velocity.assign(0.5 * velocity + hvd.allreduce(tape.gradient(loss, model.weight)))
            model.weight.assign_sub(0.1 * velocity)
            state.step += 1
            state.commit()
            if hvd.rank() == 0 and state.step == 3:
                die(folder, "death")
        return began

    if kind == "TensorFlowState":
        optimizer.build(model.variables)
        state = hvd.elastic.TensorFlowState([model.weight, *optimizer.variables()], step=0)
    else:
        state = hvd.elastic.TensorFlowKerasState(model, optimizer, step=0)
    return train(state), model.weight.numpy()
