"""Builds a network on a worker from ``model_fn``, with the checks that the driver makes of ``model``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from data_loaders.decode.sequences import mask_name
from data_loaders.tensors import to_tensor
from data_loaders.user_warnings import warn
from horovod_spark_ext.runs.signature import record_built
from horovod_spark_ext.torch.inputs import Inputs, asked_masks, float_type, order_by_name
from horovod_spark_ext.training.columns import Columns, columns_of, wants_columns
from horovod_spark_ext.training.columns import ColumnSpec as ColumnSpec
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.torch_worker import Worker
from horovod_spark_ext.training.weight_digests import check_not_foreign


def takes_columns(model_fn: Callable[..., Any]) -> bool:
    """Tell whether the function wants ``columns``. Raises ``ValueError`` if it needs anything else."""
    if isinstance(model_fn, nn.Module):
        raise ValueError(
            f"model_fn must be a function that builds the network, but got a {type(model_fn).__name__} that "
            "is already built. Pass it as model, or pass its class."
        )
    return wants_columns(model_fn)


def torch_columns(job: Job) -> Columns:
    """Describe the job's columns, with the types of their tensors."""
    return columns_of(job, lambda name, values: getattr(to_tensor(name, values), "dtype", None))


def builder(model_fn: Callable[..., Any], job: Job) -> Callable[[], nn.Module]:
    """Return a function of no arguments that calls ``model_fn``, and checks what that returns."""
    keywords = {"columns": torch_columns(job)} if takes_columns(model_fn) else {}

    def build() -> nn.Module:
        module = model_fn(**keywords)
        if not isinstance(module, nn.Module):
            raise ValueError(f"model_fn must return a torch.nn.Module, but gave {type(module).__name__}.")
        return module

    return build


def check_built(worker: Worker, module: nn.Module, inputs: Inputs, signature: Mapping[str, str]) -> None:
    """Refuse a network from ``model_fn`` that the driver would refuse as ``model``.

    ``signature`` describes its layers, which must be those of the run's checkpoint.
    """
    job = worker.job
    check_masks_made(module, job)
    check_not_foreign(module, job.foreign_weights)
    if job.mixed_precision:
        check_full_precision(module)
    if worker.context.rank != 0:
        return
    record_built(job.run, signature)
    columns = job.reader_options.train.columns
    rounded = [
        name
        for name in (*job.feature_cols, *job.label_cols)
        if name in columns and columns[name].dtype == "float32" and not inputs.is_typed(name)
    ]
    if rounded and float_type(module) == torch.float64:
        warn(
            f"model_fn built a network in float64, but the columns {rounded} were rounded to float32 before "
            f"that was known. To avoid that, pass column_dtypes={dict.fromkeys(rounded, 'float64')}."
        )


def check_masks_made(module: nn.Module, job: Job) -> None:
    """Refuse a network that names a padded feature's mask, but was built too late for batches to have it."""
    stored, step = job.reader_options.train.columns, job.reader_options.transformation.sequences
    forms = {name: each.form for name, each in stored.items() if each.form} | dict(step.forms)
    padded = [name for name, each in stored.items() if each.pad_to]
    padded += [name for name, form in forms.items() if form.length]
    asked = set(asked_masks(module, job.feature_cols)).difference(step.masks)
    if unmasked := [name for name in dict.fromkeys(padded) if mask_name(name) in asked]:
        raise ValueError(
            f"forward takes {mask_name(unmasked[0])}, but a column of a fixed length has a mask only if you "
            f"name it in mask_cols, or give the network as model. Pass mask_cols={unmasked}."
        )


def check_full_precision(module: nn.Module) -> None:
    """Refuse weights that mixed precision cannot train."""
    # Autocast passes over float64, and gradients in 16 bits cannot be unscaled.
    for name, weight in module.named_parameters():
        if weight.requires_grad and weight.is_floating_point() and weight.dtype != torch.float32:
            raise ValueError(
                f"mixed_precision needs weights in float32, but {name!r} is {weight.dtype}. Call "
                "model.float(), or leave mixed_precision out."
            )


def check_feature_order(module: nn.Module, inputs: Inputs) -> None:
    """Refuse a module that a ``train_minibatch_fn`` would call in another order than ``transform`` does."""
    order = order_by_name(module, inputs.columns) if inputs.matches_names else None
    if order not in (None, list(inputs.columns)):
        raise ValueError(
            f"train_minibatch_fn gets the features in the order of feature_cols, {list(inputs.columns)}, "
            f"but forward has those names in the order {order}, in which validation and transform pass "
            "them. List feature_cols in that order."
        )
