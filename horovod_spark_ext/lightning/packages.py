"""Works with the classes and hooks of either Lightning package, without importing one too early.

``pytorch_lightning`` and ``lightning.pytorch`` have the same classes, but a Trainer accepts only those of its
own package. So our callbacks, strategies and modules are mixins, which ``derived`` joins to the base class
from the package that the user's module comes from.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from horovod_spark_ext import extras
from horovod_spark_ext.torch import internals

# Our mixins derive from these. Only the type checker sees Lightning here, so no package is imported yet.
if TYPE_CHECKING:
    import pytorch_lightning as pl
    from lightning_fabric.plugins.environments import lightning as environments

    CallbackBase = pl.Callback
    CheckpointIOBase = pl.plugins.CheckpointIO
    DataModuleBase = pl.LightningDataModule
    EnvironmentBase = environments.LightningEnvironment
    ModuleBase = pl.LightningModule
    StrategyBase = pl.strategies.ParallelStrategy
    TrainerBase = pl.Trainer
else:
    CallbackBase = CheckpointIOBase = DataModuleBase = EnvironmentBase = object
    ModuleBase = StrategyBase = TrainerBase = object

PACKAGES = ("pytorch_lightning", "lightning.pytorch")
# The arguments of a Trainer that writes no files and shows no progress.
SILENT: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_COMPILED = ("forward", "training_step", "validation_step")

T = TypeVar("T")


def package_of(obj: object) -> str | None:
    """Name the Lightning package from which the object's class derives, if any."""
    modules = [base.__module__ for base in type(obj).__mro__]
    return next((name for name in PACKAGES if any(each.startswith(f"{name}.") for each in modules)), None)


def is_users(hook: Any) -> bool:
    """Tell whether the hook exists and is not the default of a Lightning base class."""
    module = getattr(hook, "__module__", "")
    return hook is not None and not module.startswith(("pytorch_lightning.", "lightning."))


def has_hook(owner: Any, name: str) -> bool:
    """Tell whether a module or a callback, one of Lightning's included, replaces the base class's hook."""
    base = find(package_of(owner) or "", "LightningModule" if isinstance(owner, nn.Module) else "Callback")
    return name in vars(owner) or getattr(type(owner), name) is not getattr(base, name)


def default_package() -> str:
    """Name the package that the program has imported, or else one that is installed, or else the extra's."""
    imported = [name for name in PACKAGES if name in sys.modules]
    installed = [name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0])]
    return (imported or installed or PACKAGES)[0]


@extras.needing("lightning")
def find(package: str, path: str) -> Any:
    """Import a name below the package, such as ``"callbacks.ModelCheckpoint"``."""
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def derived(mixin: type[T], package: str, base: str) -> type[T]:
    """Return a subclass of ``mixin`` and of the package's class ``base``."""
    return _derived(mixin, find(package, base))  # type: ignore[arg-type]


@functools.cache
def _derived(mixin: type[Any], base: type[Any]) -> type[Any]:
    return type(mixin.__name__, (mixin, base), {"__module__": mixin.__module__})


def uncompiled(module: nn.Module) -> nn.Module:
    """Return the LightningModule that ``torch.compile`` wrapped, and any other module as it is."""
    inner = internals.uncompiled(module)
    return inner if package_of(inner) else module


def compiled_like(wrapper: Any, module: nn.Module) -> AbstractContextManager[None]:
    """Compile the module's steps with the wrapper's options, which Lightning does only for its strategies."""
    # Lightning tells by their code whether the module has these steps at all, so its defaults must stay.
    names = [name for name in _COMPILED if is_users(getattr(module, name))]
    compiled = {name: internals.compile_like(wrapper, getattr(module, name)) for name in names}
    return overriding(module, compiled)


@contextmanager
def overriding(owner: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    """Set attributes, such as hooks, on an instance until the block ends."""
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextmanager
def dry_run() -> Iterator[None]:
    """Let the driver try a module's hook with no Trainer: mute its warnings, and keep the random state."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        yield
