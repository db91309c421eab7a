"""Lightning comes as two packages with the same classes, and a Trainer accepts only its own package's."""

# MERGED A LightningModule inside ``torch.compile``, which Lightning takes only with its own strategies.

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from horovod_spark_ext.extras import install_command

PACKAGES = ("pytorch_lightning", "lightning.pytorch")

T = TypeVar("T")


def package_of(obj: object) -> str | None:
    """The package from which the object's class derives."""
    modules = [base.__module__ for base in type(obj).__mro__]
    return next((name for name in PACKAGES if any(each.startswith(f"{name}.") for each in modules)), None)


def is_users(hook: Any) -> bool:
    """Whether the hook is there, and is not the default of a Lightning base class."""
    module = getattr(hook, "__module__", "")
    return hook is not None and not module.startswith(("pytorch_lightning.", "lightning."))


def default_package() -> str:
    """The one that the program has imported, else one that is installed."""
    imported = [name for name in PACKAGES if name in sys.modules]
    installed = [name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    if not installed:
        raise ModuleNotFoundError(
            f"LightningEstimator needs Lightning. Run: {install_command('lightning')}",
            name=PACKAGES[0],
        )
    return (imported or installed)[0]


def find(package: str, path: str) -> Any:
    """A name below the package, such as ``"callbacks.ModelCheckpoint"``."""
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def derived(mixin: type[T], package: str, base: str) -> type[T]:
    """``mixin`` as a subclass of the package's ``base``."""
    return _derived(mixin, find(package, base))  # type: ignore[arg-type]


@functools.cache
def _derived(mixin: type[Any], base: type[Any]) -> type[Any]:
    return types.new_class(
        mixin.__name__, (mixin, base), exec_body=lambda body: body.update(__module__=mixin.__module__)
    )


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
