"""Functions for workers to run."""

import os
import sys
from unittest import mock

from horovod_spark_ext.launch.rendezvous import rendezvous
from horovod_spark_ext.runtime import worker_context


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
