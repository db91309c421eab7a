"""A network that notes the rows that it trains on, for fits whose loaders are the built-in ones."""

import json
import os
import time
from pathlib import Path

import psutil
import torch
from torch import nn

import horovod_spark_ext
from tests.torch_api.networks import zero_linear


class Noting(nn.Module):
    """The contract's regression on the first three features. Its steps are slow while `folder` has "slow"."""

    def __init__(self, folder):
        super().__init__()
        self.linear, self.folder = zero_linear(), str(folder)

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and "RANK" in os.environ:
            rank, size = horovod_spark_ext.rank(), horovod_spark_ext.size()
            jvm = next((each.pid for each in psutil.Process().parents() if each.name() == "java"), None)
            if not Path(self.folder, f"executor-{os.getpid()}").exists():
                Path(self.folder, f"executor-{os.getpid()}").write_text(str(jvm))
            with Path(self.folder, f"rows-{rank}").open("a") as notes:
                print(json.dumps([os.getpid(), size, x[:, 3].long().tolist()]), file=notes)
            time.sleep(0.5 * Path(self.folder, "slow").exists())
        return self.linear(x[:, :3])
