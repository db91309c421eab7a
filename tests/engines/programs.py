"""Functions for workers to run."""

import os
import pickle
import sys
from functools import partial
from unittest import mock

from horovod_spark_ext.launch.rendezvous import rendezvous
from horovod_spark_ext.runtime import signing, worker_context


def sum_on_horovod(base):
    import horovod.torch as hvd
    import torch

    hvd.init()
    launchers = ("horovod.runner.launch", "horovod.runner.elastic.driver", "horovod.spark")
    return {
        "rank": hvd.rank(),
        "local_rank": hvd.local_rank(),
        "cross": (hvd.cross_rank(), hvd.cross_size()),
        "total": hvd.allreduce(torch.tensor(base + hvd.rank()), op=hvd.Sum).item(),
        "modules": [name for name in launchers if name in sys.modules],
    }


def sum_on_torch(base, scale):
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    total = torch.tensor(base + distributed.get_rank())
    distributed.all_reduce(total)
    distributed.barrier()
    return distributed.get_rank(), scale * total.item(), os.environ["GIVEN"]


def ranks_on_hosts(hosts):
    import horovod.torch as hvd
    import torch

    context = worker_context.current()
    with mock.patch.dict(os.environ, NODE_RANK=hosts[context.rank]), rendezvous(context) as variables:
        os.environ.update(variables)
        hvd.init()
        count = hvd.allreduce(torch.ones(()), op=hvd.Sum).item()
        return hvd.rank(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size(), count


def compressed_means(gradient):
    """Three updates in which each rank has this gradient."""
    import horovod.torch as hvd
    import torch

    from horovod_spark_ext.collectives.gradients import GradientAverager
    from horovod_spark_ext.collectives.torch_engines import HorovodCollectives

    hvd.init()
    weight, means = torch.nn.Parameter(torch.zeros(len(gradient))), []
    averager = GradientAverager(HorovodCollectives(hvd, 60), half=True)
    for _ in range(3):
        weight.grad = None
        (weight @ torch.tensor(gradient)).backward()
        averager.average([weight])
        means.append(weight.grad.tolist())
    return means


class MakesFolder:
    """Unpickling it creates a folder, which shows that code from the message ran."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o700, True)


def receive_changed_messages(engine, library, folder):
    """Rank 1 sends a proper message, and then ones that lack the launch's signature. Returns the errors."""
    context = worker_context.current()
    if library == "torch":
        import torch

        from horovod_spark_ext.collectives.torch_engines import open_collectives

        opened = open_collectives(engine, context, torch.device("cpu"))
    else:
        from horovod_spark_ext.collectives.tensorflow_engines import open_tensorflow_collectives

        opened = open_tensorflow_collectives(engine, context)
    sign, changed = signing.sign, pickle.dumps(MakesFolder(folder / "changed"))
    replacements = [
        lambda data: sign(data)[: signing.SIGNATURE_BYTES] + changed,
        lambda data: sign(changed, b"?" * signing.SECRET_BYTES),
    ]
    errors = []
    with opened as collectives:
        collectives.broadcast_object(MakesFolder(folder / "proper"), root=1)
        for replacement in replacements:
            with mock.patch.object(signing, "sign", replacement if context.rank == 1 else sign):
                for operation in (
                    collectives.allgather_object,
                    partial(collectives.broadcast_object, root=1),
                ):
                    try:
                        operation("harmless")
                    except signing.SignatureError as error:
                        errors.append(str(error))
    return errors


def assert_refused(found, folder):
    """Check the results of ``receive_changed_messages``."""
    assert [path.name for path in folder.iterdir()] == ["proper"]
    assert len(found[0]) == 4
    assert all("does not carry this launch's signature" in error for error in found[0])
