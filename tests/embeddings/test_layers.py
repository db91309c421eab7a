"""Outside a fit the sharded layers give the results and the gradients of torch's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from data_loaders import Ragged
from horovod_spark_ext.torch import ShardedEmbedding, ShardedEmbeddingBag
from horovod_spark_ext.torch.embeddings.exchange import Fetched

IDS = torch.tensor([[1, 2, 2], [0, 9, 4]])
FLAT, OFFSETS = IDS.flatten(), torch.tensor([0, 0, 4])
FACTORS = torch.linspace(-1, 1, 6)
CALLS = {
    "matrix": ({}, (IDS,)),
    "int32": ({}, (IDS.int(),)),
    "none": ({}, (IDS[:0],)),
    "padding": ({"padding_idx": -8}, (IDS,)),
    "unused padding": ({"padding_idx": 3}, (IDS,)),
    "ragged": ({}, (Ragged(FLAT, OFFSETS),)),
}
BAG_CALLS = CALLS | {
    "offsets": ({"mode": "sum"}, (FLAT, OFFSETS)),
    "empty bags": ({}, (FLAT[:0], OFFSETS[:2])),
    "last offset": ({"include_last_offset": True}, (FLAT, torch.tensor([0, 2, 6]))),
    "weights": ({"mode": "sum"}, (FLAT, OFFSETS, FACTORS)),
    "max": ({"mode": "max", "padding_idx": 2}, (IDS,)),
}


def fetch_as_in_a_fit(table, ids):
    return Fetched.apply(table.weight, table.held_rows()[ids], ids, table.padding_idx, lambda: 1)


def assert_alike(ours, found, theirs, expected):
    found, expected = (each.values if isinstance(each, Ragged) else each for each in (found, expected))
    torch.testing.assert_close(found, expected)
    for result in (found, expected):
        result.square().sum().backward()
    torch.testing.assert_close(ours.weight.grad.to_dense(), theirs.weight.grad.to_dense())


@pytest.mark.parametrize("fetch", [None, fetch_as_in_a_fit])
@pytest.mark.parametrize(
    ("is_bag", "call"), [*((False, each) for each in CALLS), *((True, each) for each in BAG_CALLS)]
)
def test_a_call_equals_torchs(is_bag, call, fetch):
    options, arguments = BAG_CALLS[call]
    theirs = (nn.EmbeddingBag if is_bag else nn.Embedding)(10, 3, **options)
    ours = (ShardedEmbeddingBag if is_bag else ShardedEmbedding)(10, 3, **options)
    ours.load_state_dict(theirs.state_dict())
    ours.fetch = fetch
    assert_alike(ours, ours(*arguments), theirs, theirs(*arguments))
    assert ours.weight.grad.is_sparse or call == "max"


def test_a_mask_leaves_ids_out_of_their_bags():
    theirs = nn.EmbeddingBag(10, 3)
    ours = ShardedEmbeddingBag.from_pretrained(theirs.weight.detach().clone(), freeze=False)
    padded = torch.tensor([[1, 2, -1], [-1, -1, -1], [4, -1, -1]])
    expected = theirs(torch.tensor([1, 2, 4]), torch.tensor([0, 2, 2]))
    assert_alike(ours, ours(padded, mask=padded >= 0), theirs, expected)


def test_a_rows_first_values_follow_from_the_seed_and_survive_a_copy():
    def built(seed, rows):
        torch.manual_seed(seed)
        return ShardedEmbedding(rows, 8, padding_idx=1)

    short, long = built(0, 100), built(0, 20_000)
    assert torch.equal(short.weight, long.weight[:100]) and not short.weight[1].any()
    assert not torch.equal(short.weight, built(1, 100).weight)
    for copied in (copy.deepcopy(short), pickle.loads(pickle.dumps(short))):
        assert torch.equal(copied(IDS), short(IDS))


def test_first_values_come_from_either_kind_of_file(tmp_path):
    vectors = torch.randn(7, 3)
    np.save(tmp_path / "a.npy", vectors.double().numpy())
    save_file({"first": torch.ones(2, 2), "second": vectors.bfloat16()}, tmp_path / "b.safetensors")
    assert torch.equal(ShardedEmbedding.from_file(tmp_path / "a.npy").weight, vectors)
    bag = ShardedEmbeddingBag.from_file(tmp_path / "b.safetensors", freeze=False, key="second", mode="sum")
    assert torch.equal(bag.weight, vectors.bfloat16().float()) and bag.weight.requires_grad
    with pytest.raises(ValueError, match=r"key must be one of \['first', 'second'\]"):
        ShardedEmbedding.from_file(tmp_path / "b.safetensors")
    (tmp_path / "short.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-8])
    with pytest.raises(ValueError, match="ends before its last row"):
        ShardedEmbedding.from_file(tmp_path / "short.npy")


@pytest.mark.parametrize("wrong", [-1, 10])
def test_an_id_out_of_range_names_the_table(wrong):
    with pytest.raises(
        IndexError, match=rf"ShardedEmbeddingBag\(10, 3\) got the id {wrong}, and has rows for 0 to 9"
    ):
        ShardedEmbeddingBag(10, 3)(torch.tensor([[1, wrong]]))


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}, {"sparse": False}])
def test_an_argument_that_cannot_work_is_refused(option):
    with pytest.raises(ValueError, match=f"cannot take {next(iter(option))}"):
        ShardedEmbedding(10, 3, **option)
