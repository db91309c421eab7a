"""A network that travels as its structure and safetensors files is the same network afterwards."""

import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

from horovod_spark_ext.torch.saving import tensor_files
from horovod_spark_ext.torch.saving.bundle import Bundle


class Unusual(nn.Module):
    """Has each kind of tensor that safetensors cannot hold as it is."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.same_memory, self.transposed = (nn.Linear(4, 4) for _ in range(4))
        self.tied.weight = self.first.weight
        self.same_memory.weight.data = self.first.weight.data
        self.transposed.weight = nn.Parameter(self.first.weight.data.t(), requires_grad=False)
        self.normed = parametrizations.weight_norm(nn.Linear(4, 4))
        self.convolution = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
        self.narrow = nn.Linear(4, 4).bfloat16()
        self.recurrent, self.lazy = nn.LSTM(2, 2), nn.LazyLinear(2)
        flat = torch.randn(12)
        self.left, self.right = nn.Parameter(flat[1:8]), nn.Parameter(flat[5:])
        self.register_buffer("cache", torch.randn(3), persistent=False)
        self.register_buffer("expanded", torch.arange(3).expand(1000, 3))
        self.register_buffer("gaps", torch.randn(4, 4)[:, ::2])
        self.register_buffer("nothing", torch.empty(0, 3))
        self.register_buffer("waves", torch.randn(3, dtype=torch.complex128).conj())
        self.register_buffer("sparse", torch.eye(3).to_sparse())
        self.register_buffer("count", torch.tensor(7))
        self.plain = {"mask": torch.tensor([True, False])}
        self.left.owner = self.first


@pytest.fixture(params=["in memory", "on disk"])
def place(request, monkeypatch):
    if request.param == "on disk":
        monkeypatch.setattr(tensor_files, "SMALL_BYTES", 64)
        monkeypatch.setattr(tensor_files, "_FILE_BYTES", 32)


def tensors_of(module):
    named = dict([*module.named_parameters(), *module.named_buffers()])
    return {name: each for name, each in named.items() if not name.startswith("lazy")}


@pytest.mark.parametrize("mode", ["copied", "mapped"])
def test_values_types_strides_and_shared_memory_come_back(place, mode):
    original = Unusual()
    copy = pickle.loads(pickle.dumps(Bundle.of({"model": original}))).open(mode)["model"]

    torch.testing.assert_close(tensors_of(copy), tensors_of(original), rtol=0, atol=0)
    for name, tensor in tensors_of(original).items():
        other = tensors_of(copy)[name]
        assert (type(other), other.requires_grad) == (type(tensor), tensor.requires_grad), name
    assert list(copy.state_dict()) == list(original.state_dict()) and "cache" not in copy.state_dict()
    assert copy.tied.weight is copy.first.weight and copy.left.owner is copy.first
    assert copy.convolution.weight.is_contiguous(memory_format=torch.channels_last)
    assert copy.expanded.stride() == (0, 1) and copy.plain["mask"].tolist() == [True, False]
    assert copy.lazy(torch.ones(1, 5)).shape == (1, 2)
    for layer, x in (("normed", torch.ones(1, 4)), ("recurrent", torch.ones(1, 1, 2))):
        torch.testing.assert_close(getattr(copy, layer)(x), getattr(original, layer)(x))
    with torch.no_grad():
        copy.first.weight[0, 1], copy.left[4] = 42, 43
    assert copy.same_memory.weight[0, 1] == copy.transposed.weight[1, 0] == 42 and copy.right[0] == 43
    assert original.first.weight[0, 1] != 42


def test_the_weights_files_are_safetensors_with_the_modules_own_names(place):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    files = Bundle.of({"model": module, "loss": nn.BCEWithLogitsLoss(torch.ones(8))}).files
    stored = {}
    for name in (name for name in files if name.startswith("weights")):
        stored |= safetensors.torch.load(files[name].read())
    torch.testing.assert_close(stored, dict(module.state_dict()), rtol=0, atol=0)


def test_an_optimizer_that_is_loaded_later_holds_the_loaded_parameters(place):
    module = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(module.parameters())
    module(torch.ones(4)).sum().backward()
    optimizer.step()

    parts, load = Bundle.of({"model": module}, optimizer).open_in_turn()
    assert list(parts) == ["model"]
    loaded = load()["optimizer"]
    assert loaded.param_groups[0]["params"][0] is parts["model"].weight
    torch.testing.assert_close(loaded.state_dict()["state"], optimizer.state_dict()["state"], rtol=0, atol=0)
