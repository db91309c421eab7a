"""The private names of torch that only a sharded fit uses. None of them has a public equivalent.

They are apart from ``torch/internals.py`` because older releases of torch lack some.
tests/sharding/test_internals.py checks each against the installed torch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch, _pytree

# torch's manual, in "Extending PyTorch", imports it from there.
DispatchMode = _python_dispatch.TorchDispatchMode
# The attribute in which a transformers model names the classes of its blocks.
UNSPLIT_CLASSES = "_no_split_modules"
# What autograd's errors call the inputs of a unit.
UNIT_INPUT = "RegisterPostBackwardFunction"
# The function of `torch` with which clip_grad_norm_ measures a list of gradients.
LIST_NORM = "_foreach_norm"


def innermost_mode() -> object:
    return _python_dispatch._get_current_dispatch_mode()


def leaves(tree: Any) -> list[Any]:
    """Flatten containers, including those that libraries have registered, such as transformers' outputs."""
    return _pytree.tree_leaves(tree)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, tree)


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor only stands for others, as a DTensor does, and so has no memory of its own."""
    return bool(_python_dispatch.is_traceable_wrapper_subclass(tensor))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes in order."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


def node_number(tensor: torch.Tensor) -> int:
    """Return the number of the node that made the tensor, or -1."""
    return -1 if tensor.grad_fn is None else tensor.grad_fn._sequence_nr()


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` at the end of the running backward pass, after those that were queued before it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enter_unit(unit: nn.Module, args: Any, kwargs: Any) -> Any:
    """Do what FSDP does before a unit's ``forward``. ``register_fsdp_forward_method`` can only wrap one."""
    return unit._get_fsdp_state()._pre_forward(unit, args, kwargs)  # type: ignore[operator]


def leave_unit(unit: nn.Module, output: Any) -> Any:
    """Do what FSDP does after a unit's ``forward``."""
    return unit._get_fsdp_state()._post_forward(unit, (), output)  # type: ignore[operator]


def gather_before(unit: nn.Module, tensors: list[torch.Tensor]) -> None:
    """Have FSDP gather the unit when a backward pass reaches one of the tensors, as for its output."""
    unit._get_fsdp_state()._register_pre_backward_hook(tensors)  # type: ignore[operator]


def cast_from(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the trainable weight of which this is a cast, or a view of one. Otherwise None."""
    node = base_of(tensor).grad_fn
    if node is None or node.name() != "ToCopyBackward0":
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def has_saving_hooks() -> bool:
    """Tell whether a ``saved_tensors_hooks`` block is open."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def version_of(tensor: torch.Tensor) -> int:
    """Count the tensor's changes in place."""
    return tensor._version


def gradient_hooks(weight: torch.Tensor) -> list[Callable[..., Any]]:
    """List what ``register_hook`` was given."""
    return list((weight._backward_hooks or {}).values())


def accumulation_hooks(weight: torch.Tensor) -> list[Callable[..., Any]]:
    """List what ``register_post_accumulate_grad_hook`` was given."""
    return list((weight._post_accumulate_grad_hooks or {}).values())
