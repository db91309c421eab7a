"""Every private name of Horovod's elastic states that this package uses.

A state's ``save`` copies its values to attributes, and ``restore`` copies them back. Horovod has no public
way to reach those copies, since it never takes them out of the process. ``tests/engines/test_elastic.py``
restores each kind of state.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

# ObjectState's plain values, TensorFlowKerasState's two lists, and TensorFlowState's.
_SAVED = ("_saved_state", "_saved_model_state", "_saved_optimizer_state", "_values")


def check(state: Any) -> None:
    """Raise ``TypeError`` if there is no telling what ``state.save()`` keeps."""
    if _has_own_save(state) and not all(hasattr(type(state), n) for n in ("state_dict", "load_state_dict")):
        raise TypeError(
            f"{type(state).__name__} has a save() of its own, so run_elastic cannot tell what a commit "
            "holds. Give the class state_dict() and load_state_dict(state_dict), for all that it saves."
        )


def saved(state: Any) -> Any:
    """What ``state.save()`` has just kept, without the live objects that it belongs to."""
    if _has_own_save(state):
        return state.state_dict()
    own = {name: vars(state)[name] for name in _SAVED if name in vars(state)}
    handlers = {
        name: {key: _on_cpu(value) for key, value in vars(handler).items() if value is not handler.value}
        for name, handler in getattr(state, "_handlers", {}).items()
    }
    return own, handlers


def restore(state: Any, commit: Any) -> None:
    """Give a new state, in place, the values that ``saved`` returned in another process."""
    if _has_own_save(state):
        state.load_state_dict(commit)
        state.save()
        return
    own, handlers = commit
    if "_saved_optimizer_state" in own:
        _build_optimizer(state, len(own["_saved_optimizer_state"]))
    vars(state).update(own)
    for name, attributes in handlers.items():
        vars(state._handlers[name]).update(attributes)
    state.restore()


def _has_own_save(state: Any) -> bool:
    return not type(state).save.__module__.startswith("horovod.")


def _build_optimizer(state: Any, count: int) -> None:
    """A Keras optimizer makes its variables at its first step, and Horovod restores only those that exist."""
    optimizer = state.optimizer
    if len(optimizer.variables()) < count and hasattr(optimizer, "build"):
        optimizer.build(state.model.trainable_variables)
    if (found := len(optimizer.variables())) != count:
        raise ValueError(
            f"The last commit has {count} variables of the optimizer, which now has {found}. Train one step "
            "before you make the state, so that the optimizer has made them all."
        )


def _on_cpu(value: Any) -> Any:
    """A pickled tensor is loaded onto the device that it came from, which is rank 0's GPU."""
    if isinstance(value, dict):
        moved = copy.copy(value)  # A module's state dict has its layers' versions in an attribute.
        moved.update({key: _on_cpu(each) for key, each in value.items()})
        return moved
    torch = sys.modules.get("torch")
    return value.cpu() if torch is not None and isinstance(value, torch.Tensor) else value
