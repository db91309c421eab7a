"""The build gives one process's values, and keeps them out of the worker's memory."""

import ctypes
import errno
import os
import sys
import tempfile
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional as F

from horovod_spark_ext.torch.sharding.spilling import spilling
from tests.sharding.networks import Net

MIB = 1 << 20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def deep(width=1024, depth=16):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))


def restart_peak():
    """Return the present memory, from which the peak is counted again."""
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    return psutil.Process().memory_info().rss


def peak():
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))


def unusual():
    network = Net()
    block = network.blocks[2]
    nn.init.orthogonal_(block.dense.weight)
    nn.init.trunc_normal_(network.blocks[3].dense.weight)
    view = block.dense.weight.detach()[3]
    network.extra = nn.Parameter(torch.randn(300, 300).t() * block.dense.weight.sum().item())
    view.add_(1)
    network.extra.detach().numpy()[5] = 7
    network.legacy = nn.Parameter(torch.Tensor(300, 300).uniform_())
    return network.double()


def test_any_initialisation_gives_the_values_and_the_random_state_of_a_plain_build():
    torch.manual_seed(0)
    expected, next_draw = unusual(), torch.rand(1)
    torch.manual_seed(0)
    with spilling():
        built = unusual()
    torch.testing.assert_close(built.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.rand(1) == next_draw and built.extra.stride() == expected.extra.stride()


@on_linux
@pytest.mark.parametrize(
    "load",
    [load_file, torch.load, partial(torch.load, map_location="cpu", mmap=True)],
    ids=["safetensors", "torch.load", "mapped"],
)
def test_loading_pretrained_weights_holds_a_layer_and_not_the_network(tmp_path, load):
    expected, path = deep().state_dict(), str(tmp_path / "weights")
    (save_file if load is load_file else torch.save)(expected, path)
    with spilling():
        nn.Linear(512, 512)  # The first operation imports torch's compiler.
        before = restart_peak()
        network = deep()
        network.load_state_dict(load(path))
    assert peak() - before < 32 * MIB, "half of the network"
    torch.testing.assert_close(network.state_dict(), expected, rtol=0, atol=0)


def test_a_change_to_a_privately_mapped_file_is_not_dropped_with_its_pages(tmp_path):
    save_file({"weight": torch.zeros(512, 512)}, tmp_path / "weights")
    with spilling():
        weight = load_file(tmp_path / "weights")["weight"]
        weight[100].add_(1)
        assert weight.sum() == weight.sum() == 512
    assert not load_file(tmp_path / "weights")["weight"].any()


def test_a_build_leaves_no_file_and_needs_no_descriptor_for_each_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = psutil.Process().num_fds()
    with spilling():
        network = deep(256, 64)
    assert psutil.Process().num_fds() < before + len(network) / 2
    assert not list(tmp_path.glob("*weights*"))


@on_linux
def test_a_full_temporary_disk_is_an_error_with_the_remedy(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(OSError, match=r"No space left.*Set TMPDIR"), spilling():
        deep(256, 1)


@on_linux
@pytest.mark.release
@pytest.mark.parametrize("cause", ["held 256 MiB", "is a tmpfs"])
def test_a_network_that_was_in_memory_after_all_gets_a_warning(sharded, paths, cause):
    def train(ctx):
        network, shape = nn.Linear(1, 1), (1 << 13, 1 << 13)
        if "tmpfs" in cause:
            tempfile.tempdir = "/dev/shm"
        values = torch.empty(shape) if "tmpfs" in cause else torch.from_numpy(np.ones(shape, np.float32))
        network.weight = nn.Parameter(values)
        with pytest.warns(UserWarning, match=cause):
            ctx.prepare(network)
        return nn.Linear(3, 1)

    sharded(1, train_fn=train).fit_on_parquet(**paths)


@on_linux
@pytest.mark.release
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_no_worker_holds_the_network_while_it_is_built_sharded_or_called(sharded, paths, precision):
    size = 128 * MIB

    def train(ctx):
        ctx.prepare(deep(256, 4))(torch.ones(1, 256))  # This loads FSDP's code.
        before = restart_peak()
        network = ctx.prepare(deep(depth=32))
        output = network(torch.ones(2, 1024))
        assert peak() - before < 0.8 * size, "half is this worker's share"
        F.mse_loss(output, torch.ones_like(output)).backward()
        assert peak() - before < 1.4 * size, "its gradients are the other half"
        network.zero_grad()
        ctx.track(network=network)
        for _ in ctx.epochs():
            for _ in ctx.train_batches():
                pass
        return network

    sharded(train_fn=train, mixed_precision=precision, backward_passes_per_step=1).fit_on_parquet(**paths)
