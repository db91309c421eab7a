"""Each private name in sharding/internals.py still means what that module says.

Entering and leaving a unit needs workers, and is what a loop that calls single layers does in test_fits.py.
"""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from horovod_spark_ext.torch.sharding import internals
from horovod_spark_ext.torch.sharding.casts import recasting
from horovod_spark_ext.torch.sharding.spilling import spilling


def test_containers_are_flattened_and_mapped():
    tree = {"a": [torch.ones(1), None]}
    assert internals.leaves(internals.map_tensors(lambda each: each.item() + 1, tree)) == [2, None]


def test_a_build_that_ends_inside_the_users_dispatch_mode_leaves_that_on():
    with spilling() as stop:
        with FlopCounterMode(display=False) as counter:
            stop()
            torch.ones(2, 2) @ torch.ones(2, 2)
        assert counter.get_total_flops() == 16
        stop()
        assert internals.innermost_mode() is None


def test_clipping_measures_a_list_of_gradients_with_one_function(monkeypatch):
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    monkeypatch.setattr(torch, internals.LIST_NORM, lambda gradients, order: [torch.tensor(7.0)])
    assert nn.utils.clip_grad_norm_([weight], 1.0) == 7


def test_views_and_wrappers_are_told_from_plain_tensors():
    plain = torch.ones(2)
    assert internals.is_view(plain[0]) and not internals.is_view(plain)
    assert internals.is_wrapper(torch.nested.nested_tensor([plain], layout=torch.jagged))
    assert not internals.is_wrapper(plain)


def test_a_callback_that_another_queues_runs_last():
    weight, order = torch.ones(1, requires_grad=True), []

    def hook(gradient):
        internals.after_backward(lambda: internals.after_backward(lambda: order.append("last")))
        internals.after_backward(lambda: order.append(weight.grad.item()))

    weight.register_hook(hook)
    weight.register_post_accumulate_grad_hook(print)
    weight.sum().backward()
    assert order == [1, "last"]
    assert (internals.gradient_hooks(weight), internals.accumulation_hooks(weight)) == ([hook], [print])


def test_a_cast_and_its_views_lead_back_to_the_weight():
    weight = nn.Parameter(torch.ones(2, 2))
    assert internals.cast_from(weight.bfloat16().t()) is weight
    assert internals.cast_from((weight * 2).bfloat16()) is None and internals.cast_from(weight) is None


def test_saving_hooks_are_seen_and_still_catch_a_change_in_place():
    layer = nn.Linear(2, 2)
    assert not internals.has_saving_hooks()
    with recasting(layer):
        assert internals.has_saving_hooks()
        output = layer(torch.ones(2)).tanh()
    with pytest.raises(RuntimeError, match="modified by an in-place operation"):
        output.add_(1).sum().backward()


def test_nodes_are_numbered_in_order_and_a_view_has_its_base():
    weight = torch.ones(2, requires_grad=True)
    old, began, new = weight * 2, internals.next_node_number(), weight * 3
    assert internals.node_number(weight) < internals.node_number(old) < began <= internals.node_number(new)
    assert internals.base_of(new[0]) is new and internals.base_of(new) is new
