"""Which layers are gathered apart, as the manual's table says."""

from torch import nn


def units_of(network):
    from horovod_spark_ext.torch.sharding.units import choose_units

    names = {layer: name for name, layer in network.named_modules()}
    return [names[each] for each in choose_units(network)]


def dense():
    return nn.Linear(256, 256)


def holding(**layers):
    network = nn.Module()
    for name, layer in layers.items():
        network.add_module(name, layer)
    return network


def test_blocks_are_units_and_an_embedding_beside_them_is_not():
    blocks = nn.ModuleList(nn.Sequential(dense(), dense()) for _ in range(3))
    network = holding(table=nn.Embedding(256, 256), body=holding(blocks=blocks), small=nn.Linear(2, 2))
    assert units_of(network) == [f"body.blocks.{index}" for index in range(3)]


def test_without_blocks_each_large_layer_is_one_and_attention_stays_whole():
    network = holding(first=dense(), attention=nn.MultiheadAttention(256, 2), last=dense())
    assert units_of(network) == ["first", "attention", "last"]


def test_an_entry_with_most_of_the_network_is_split_unless_it_is_kept_together():
    network = nn.Sequential(nn.Sequential(dense(), dense()), dense())
    assert units_of(network) == ["0.0", "0.1", "1"]
    network[0].keep_together = True
    assert units_of(network) == ["0", "1"]


def test_tied_layers_are_no_units_but_a_repeated_one_is():
    repeated = dense()
    network = nn.Sequential(dense(), repeated, repeated, dense())
    network[3].weight = network[0].weight
    assert units_of(network) == ["1"]
