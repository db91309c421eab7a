"""Checks a module against the settings of its fit: on the driver, or on the workers if they build it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from horovod_spark_ext.lightning.hooks import warn_of_old_hooks
from horovod_spark_ext.lightning.legacy import PlainModule
from horovod_spark_ext.lightning.packages import dry_run, is_users, package_of
from horovod_spark_ext.lightning.scorer import has_hooks
from horovod_spark_ext.torch.batch_norm import check_synchronizable
from horovod_spark_ext.torch.classification import try_width
from horovod_spark_ext.torch.inputs import Inputs
from horovod_spark_ext.torch.inspection import layer_signature, losses_in
from horovod_spark_ext.torch.optimizers import check_unscaled_loss, needs_closure
from horovod_spark_ext.training.classes import weight_parameter
from horovod_spark_ext.training.job import Job

FOR_PLAIN_MODULES = ("optimizer", "optimizer_fn", "loss", "loss_weights", "loss_constructors")

_AVERAGES = "keeps a whole copy of the network on each worker"
# By the name of a class or of any of its bases, why it cannot work on shards.
_NOT_SHARDABLE = {
    "StochasticWeightAveraging": _AVERAGES,
    "WeightAveraging": _AVERAGES,
    "ModelPruning": "ranks and replaces whole weights",
    "OnExceptionCheckpoint": "saves from the worker that failed, which has only its own shards",
    "BitsandbytesPrecision": "replaces the layers with quantized ones",
    "TransformerEnginePrecision": "replaces the layers with its own",
    "FSDPPrecision": "is for the first version of FSDP",
    "DeepSpeedPrecision": "is for DeepSpeed",
}


def one_package(objects: Iterable[Any]) -> str | None:
    """Name the Lightning package that the module, the callbacks and the loggers come from, if any does."""
    found = dict.fromkeys(filter(None, map(package_of, objects)))
    if len(found) > 1:
        raise ValueError(
            "The module, the callbacks and the logger mix pytorch_lightning with lightning.pytorch, and "
            "a Trainer takes only one's classes. Import them all from the same package."
        )
    return next(iter(found), None)


def check_not_given(names: Sequence[str]) -> None:
    """Refuse the parameters that are for a plain module, beside a LightningModule."""
    if names:
        raise ValueError(
            f"A LightningModule has its own optimizer and loss, so {' and '.join(names)} cannot be given "
            "with one. Use configure_optimizers and training_step."
        )


def check_module(module: nn.Module, arguments: Mapping[str, Any], weight_column: str | None) -> None:
    """Refuse a module that cannot have the Trainer's ``arguments``, or the sample weights."""
    if arguments["sync_batchnorm"]:
        check_synchronizable(module)
    if isinstance(module, PlainModule) and weight_column not in (
        None,
        module.objective.targets.weight_column,
    ):
        raise ValueError(
            f"{weight_parameter(weight_column)} is {weight_column!r}, but the module from "
            f"to_lightning_module does not weight its loss by it. Pass "
            f"sample_weights_col={weight_column!r} to that function."
        )
    warn_of_old_hooks(module, arguments["callbacks"])


def check_outputs(module: nn.Module, inputs: Inputs, job: Job) -> None:
    """Refuse a LightningModule that does not suit the classes, if ``forward`` is what scoring would call."""
    if package_of(module) is not None and not (has_hooks(module) or makes_layers(module)):
        try_width(module, inputs, job)


def check_closure(optimizer: Any, precision: Any, passes: int) -> None:
    """Refuse the settings under which Lightning cannot run an optimizer such as L-BFGS."""
    if str(precision) in ("16", "16-mixed"):
        check_unscaled_loss(optimizer)
    if passes > 1 and needs_closure(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} computes an update's loss several times, and Lightning would "
            f"repeat only the last batch of the {passes}. Raise batch_size instead of accumulating."
        )


def check_built_kind(module: nn.Module, given: Sequence[str], *, has_task: bool) -> None:
    """Refuse a module from ``model_fn`` whose kind does not suit the ``given`` of ``FOR_PLAIN_MODULES``."""
    if package_of(module) is not None:
        check_not_given(given)
    elif not given and not has_task:
        raise ValueError(
            f"model_fn returned a {type(module).__name__}, which is not a LightningModule. A plain module "
            "needs loss, and optimizer_fn or learning_rate. Or pass a task, which brings both."
        )


def check_unscaled_step(optimizer: Any, lr_scale: int) -> None:
    """Refuse to scale the rate of an optimizer such as L-BFGS, where the driver could not know of it."""
    if lr_scale != 1 and needs_closure(optimizer):
        raise ValueError(
            f"{type(optimizer).__name__} sizes its own steps, and would overshoot at {lr_scale} times its "
            "rate. Pass scale_lr=False: with model_fn, the rate is chosen before the optimizer is known."
        )


def makes_layers(module: nn.Module) -> bool:
    """Tell whether the module has a hook in which it may build or replace its layers."""
    return any(is_users(getattr(module, name, None)) for name in ("setup", "configure_model"))


def signature_of(module: nn.Module, *, with_loss: bool) -> dict[str, str]:
    """Describe the layers, and the losses of ``training_step``, which a run's later fits must share."""
    signature = layer_signature(module, is_whole=not makes_layers(module))
    if with_loss:
        signature["loss"] = ", ".join(losses_in(module, "training_step")) or "none of torch's"
    return signature


def check_sharded_arguments(arguments: Mapping[str, Any]) -> None:
    """Refuse the Trainer's arguments that cannot work with ``sharding="full"``."""
    if arguments.get("stochastic_weight_avg"):
        _refuse_sharded("trainer_args['stochastic_weight_avg']", _AVERAGES)
    check_sharded_callbacks([*arguments["callbacks"], *arguments.get("plugins", ())])


def check_sharded_callbacks(callbacks: Iterable[Any]) -> None:
    """Refuse the callbacks and plugins that cannot work with ``sharding="full"``."""
    for callback in callbacks:
        name = type(callback).__name__
        for base in type(callback).__mro__:
            if base.__name__ in _NOT_SHARDABLE:
                _refuse_sharded(name, _NOT_SHARDABLE[base.__name__])
        if getattr(callback, "save_on_exception", False):
            _refuse_sharded(f"{name}(save_on_exception=True)", _NOT_SHARDABLE["OnExceptionCheckpoint"])


def _refuse_sharded(what: str, cause: str) -> None:
    raise ValueError(f'{what} {cause}, so it cannot be used with sharding="full". Leave one of them out.')


def check_needs_no_label(module: Any, batch: Mapping[str, Any]) -> None:
    """Refuse a fit with no ``label_cols`` if a copy of its module asks the batch for another column."""
    try:
        with dry_run():
            module.training_step(_Unlabelled(batch), 0)
    except _AbsentColumn as error:
        raise ValueError(
            f"LightningEstimator needs label_cols: training_step reads batch[{error.args[0]!r}], and a batch "
            f"has only {list(batch)}."
        ) from None
    except Exception:  # It may need a Trainer. If not, a worker will raise the same error.
        return


class _AbsentColumn(KeyError):
    """Tells a key that the batch lacks from any other ``KeyError`` of the user's code."""


class _Unlabelled(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise _AbsentColumn(name)
