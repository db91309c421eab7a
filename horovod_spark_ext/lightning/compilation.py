"""A LightningModule inside ``torch.compile``, which Lightning takes only with its own strategies."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from horovod_spark_ext.lightning.packages import PACKAGES, package_of

_COMPILED = ("forward", "training_step", "validation_step")


def uncompiled(module: nn.Module) -> nn.Module:
    """The LightningModule that ``torch.compile`` wrapped, or else ``module``."""
    inner: nn.Module = getattr(module, "_orig_mod", module)
    return inner if package_of(inner) else module


@contextmanager
def compiled_like(wrapper: Any, module: nn.Module) -> Iterator[None]:
    """Compile the module's steps with the wrapper's options, as Lightning would."""
    before = {name: vars(module)[name] for name in _COMPILED if name in vars(module)}
    # Lightning tells by their code whether the module has these steps at all.
    names = [name for name in _COMPILED if not getattr(module, name).__module__.startswith(PACKAGES)]
    vars(module).update({name: wrapper.dynamo_ctx(getattr(module, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            delattr(module, name)
        vars(module).update(before)
