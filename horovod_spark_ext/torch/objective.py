"""Computes a plain module's loss on a batch, weighted so that N ranks take the step of one process.

The weighting depends on what a loss averages over, which is read from its settings. A loss whose settings do
not show that counts as a mean over rows.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from data_loaders import Ragged
from data_loaders.decode.sequences import mask_name
from data_loaders.tensors import to_tensor
from horovod_spark_ext.torch.activations import tracing
from horovod_spark_ext.torch.classification import likeliest_class, settle_output
from horovod_spark_ext.torch.inputs import (
    Batch,
    Inputs,
    as_list,
    cast,
    evaluating,
    float_type,
    infer_inputs,
    is_jagged,
    jagged_error,
    resized,
)
from horovod_spark_ext.torch.padded_labels import ELEMENTWISE, spread, with_mask, without_padded_scores
from horovod_spark_ext.training.classes import Classes, weight_parameter
from horovod_spark_ext.training.shapes import batch_shape, describe, shape_of
from horovod_spark_ext.training.torch_worker import to_device
from horovod_spark_ext.training.weighting import Term, Weighting

Loss = Callable[..., torch.Tensor]
Masks = Mapping[int, torch.Tensor]

_CROSS_ENTROPY = (nn.CrossEntropyLoss.forward, functional.cross_entropy)
# These divide by the class weights of the labels that are not ignored. A subclass's own forward may not.
_COUNTING = (*_CROSS_ENTROPY, nn.NLLLoss.forward, functional.nll_loss)
_LOSS_DEFAULTS = {"reduction": "mean", "ignore_index": -100, "weight": None, "label_smoothing": 0}


@dataclass(frozen=True)
class Targets:
    """The label columns, and how their losses add up. Saved models hold pickles of this class."""

    columns: tuple[str, ...]
    weights: Sequence[float] | None = None
    shapes: Sequence[Sequence[int] | None] | None = None
    weight_column: str | None = None
    takes_extras: bool = False  # Whether the user's step may have a use for outputs beyond the labels.
    classes: Classes | None = None  # Those of the only label, which a batch has as their indices.
    output_kind: str | None = None
    masked: tuple[str, ...] = ()  # The labels that are padded and have a mask.


class Evaluation(NamedTuple):
    """What a batch gave.

    Attributes:
        loss: What to call ``backward`` on. With a weighting, its mean over ranks is the step's loss.
        terms: The parts of this rank's own loss.
        weights: The sample weights.
        masks: The mask of each padded label, by its index.
    """

    outputs: list[torch.Tensor]
    labels: list[torch.Tensor]
    loss: torch.Tensor
    terms: list[Term]
    weights: torch.Tensor | None
    masks: Masks


class Objective:
    """Runs a module and its losses on batches. Call ``settle`` with a first batch before ``evaluate``.

    Saved models hold pickles of this class, so its attributes must keep their names.
    """

    # For a label of cross-entropy, the number of classes. The default is for pickles that lack it.
    _class_counts: Mapping[str, int] = {}

    _width = 0  # A classifier's values a row, once they are known.

    autocast: torch.dtype | None = None  # What ``evaluate`` uses where it is given none.

    def __init__(self, module: nn.Module, inputs: Inputs, targets: Targets, losses: Any) -> None:
        self.module, self.inputs, self.targets = module, inputs, targets
        self.is_settled = False
        labels = targets.columns
        self._losses: list[Loss] = per_label("loss", losses, labels)
        self._weights = per_label("loss_weights", targets.weights or 1 / len(self._losses), labels)
        self._row_losses = [_unreduced(loss) for loss in self._losses] if targets.weight_column else []
        self._floats = float_type(module)
        self._classes: set[str] = set()  # Labels that their loss takes as integers.

    @staticmethod
    def of(parts: Mapping[str, Any], inputs: Inputs, targets: Targets, device: torch.device) -> Objective:
        """Build the objective from the module and the losses in an opened ``Bundle``."""
        module, losses = parts["model"], parts["loss"]
        if losses is None:
            offered = {
                "model": module,
                "optimizer": parts["optimizer"],
                "device": device,
                "feature_columns": list(inputs.columns),
                "label_columns": list(targets.columns),
                "batch_size": inputs.batch_size,
            }
            losses = [_constructed(each, offered) for each in parts["loss_constructors"]]
        return (Objective if targets.columns else UnlabelledObjective)(module, inputs, targets, losses)

    @property
    def losses(self) -> list[Loss]:
        return self._losses

    def move_to(self, device: torch.device) -> None:
        """Move the module and the losses, which may hold tensors such as class weights."""
        for each in (self.module, *self._losses, *self._row_losses):
            if isinstance(each, nn.Module):
                each.to(device)

    def columns(self, batch: Any, device: torch.device) -> dict[str, Any]:
        """Turn a loader's item, a dict or ``(features, labels)``, into tensors by column."""
        batch = by_name(batch, self.targets.columns)
        wanted = [*self.inputs.columns, *self.targets.columns, *filter(None, [self.targets.weight_column])]
        wanted += [*map(mask_name, self.targets.masked), *filter(batch.__contains__, self.inputs.masks)]
        if missing := [name for name in wanted if name not in batch]:
            raise ValueError(f"The batch has the columns {list(batch)}, and lacks {missing}.")
        tensors = {name: to_tensor(name, batch[name]) for name in wanted}
        for name in wanted[len(self.inputs.columns) :]:
            if isinstance(tensors[name], Ragged):
                raise ValueError(
                    f"A label or a weight must be one tensor. Move {name!r} from ragged_cols to pad_to."
                )
            if is_jagged(tensors[name]):
                raise jagged_error(name, "a label or a weight must be one tensor")
        return dict(to_device(tensors, device))

    def masks(self, batch: Batch) -> Masks:
        labels = enumerate(self.targets.columns)
        return {index: batch[mask_name(name)] for index, name in labels if name in self.targets.masked}

    def rows_in(self, batch: Batch) -> int:
        return len(batch[self.targets.columns[0]])

    def settle(self, batch: Batch) -> None:
        """Choose the types and shapes in which the module and the losses take the columns."""
        self._floats = float_type(self.module)
        self.inputs = infer_inputs(self.module, self.inputs, batch)
        # A module may have its batch size built in.
        batch = resized(batch, self.inputs.batch_size or max(self.rows_in(batch), 2))
        with evaluating(self.module), torch.no_grad():
            with tracing() if self.targets.classes else nullcontext() as trace:
                outputs = self.inputs.call(self.module, self.inputs.tensors(batch, self._floats))
            outputs = self._outputs(outputs)
            if trace is not None:
                self._settle_classes(outputs[0], trace.kind_of(outputs[0]))
            for index, output in enumerate(outputs[: len(self.targets.columns)]):
                self._settle_label(index, output, batch)
            if self.targets.weight_column and self.targets.columns:
                _, labels, weights = self.prepare(batch)
                self.loss(*self.align(outputs, labels), weights, masks=self.masks(batch))
        self.is_settled = True

    def prepare(self, batch: Batch) -> tuple[list[Any], list[Any], torch.Tensor | None]:
        """Return the module's inputs, the labels and the sample weights of a batch."""
        labels = [self._label(index, batch) for index in range(len(self.targets.columns))]
        name, weights = self.targets.weight_column, None
        if name is not None:
            if batch[name].numel() != len(batch[name]):
                raise ValueError(
                    f"sample_weight_col must hold one number a row, not {describe(batch, [name])}."
                )
            weights = cast(name, batch[name], self._floats).reshape(-1)
        return self.inputs.tensors(batch, self._floats), labels, weights

    def align(self, outputs: Any, labels: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return both as lists, with each label in its output's shape if they hold as many values."""
        outputs = self._outputs(outputs)
        shapes = self.targets.shapes or [None] * len(self.targets.columns)
        return outputs, [
            _like(label, output) if shape is None else label
            for label, output, shape in zip(as_list(labels), outputs[: len(shapes)], shapes, strict=True)
        ]

    @property
    def counts_labels(self) -> bool:
        """Whether a loss may be a mean over something other than the rows."""
        return bool(self.targets.masked) or any(map(_counts_labels, self._losses))

    def counts(self, batch: Batch, labels: Sequence[Any] = ()) -> torch.Tensor:
        """Count what each loss averages over, and lastly the rows. ``labels`` are those of ``prepare``."""
        labels = labels or [self._label(index, batch) for index in range(len(self.targets.columns))] or [None]
        masks = self.masks(batch)
        rows = torch.full((), self.rows_in(batch), dtype=torch.float64, device=self._device(batch))
        counts = [_label_count(loss, labels[at], masks.get(at)) for at, loss in enumerate(self._losses)]
        return torch.stack([*(rows if count is None else count for count in counts), rows])

    def factors(self, batch: Batch, labels: Sequence[Any], weighting: Weighting) -> list[Any]:
        """Compute this rank's factor for each label's loss in a step, and lastly that for a mean over rows.

        All ranks must call it, since it may communicate.
        """
        factors: list[Any] = [1] * (len(self._losses) + 1)
        if weighting.rows_may_differ or (weighting.collectives.size > 1 and self.counts_labels):
            factors = list(weighting.factors(self.counts(batch, labels)))
        for index, loss in enumerate(self._losses):
            if is_sum(loss):
                # Older runs, which average sums over ranks, also treated a sample-weighted sum as a mean.
                is_mean = weighting.averages_sums and self.targets.weight_column
                factors[index] = 1 / labels[index].numel() if is_mean else weighting.sum_factor
        return factors

    def loss(
        self,
        outputs: Sequence[Any],
        labels: Sequence[Any],
        weights: torch.Tensor | None = None,
        *,
        factors: Sequence[Any] | None = None,
        masks: Masks | None = None,
    ) -> Any:
        return _total(self._terms(outputs, labels, weights, 1, masks or {}), factors)

    def evaluate(
        self, batch: Batch, autocast: torch.dtype | None = None, weighting: Weighting | None = None
    ) -> Evaluation:
        """Run a batch, with the module alone under ``autocast``. Only training passes a ``weighting``."""
        inputs, labels, weights = self.prepare(batch)
        factors = None if weighting is None else self.factors(batch, labels, weighting)[:-1]
        if (autocast := autocast or self.autocast) is None:
            outputs = self.inputs.call(self.module, inputs)
        else:
            with torch.autocast(self._device(batch).type, autocast):
                outputs = widened(self.inputs.call(self.module, inputs), autocast)
        outputs, labels = self.align(outputs, labels)
        terms = self._terms(outputs, labels, weights, self.rows_in(batch), masks := self.masks(batch))
        if self._width:
            labels = [likeliest_class(labels[0], outputs[0], self._width)]
        return Evaluation(outputs, labels, _total(terms, factors), terms, weights, masks)

    def _device(self, batch: Batch) -> torch.device:
        values = itertools.chain(batch.values(), self.module.parameters())
        return next((each.device for each in values if torch.is_tensor(each)), torch.device("cpu"))

    def _terms(
        self,
        outputs: Sequence[Any],
        labels: Sequence[Any],
        weights: torch.Tensor | None,
        rows: int,
        masks: Masks,
    ) -> list[Term]:
        terms = []
        for index, loss in enumerate(self._losses):
            output, count = outputs[index], _label_count(loss, labels[index], masks.get(index))
            try:
                value = self._one_loss(index, output, labels[index], weights, count, masks.get(index))
            except RuntimeError:
                # BCELoss raises on NaN, which is divergence and must be reported as that.
                if not torch.is_tensor(output) or not output.isnan().any():
                    raise
                value = output.sum()
            counted = None if is_sum(loss) else rows if count is None else count
            terms.append(Term(scaled(value, self._weights[index]), counted))
        return terms

    def _one_loss(
        self,
        index: int,
        output: Any,
        label: Any,
        weights: torch.Tensor | None,
        count: torch.Tensor | None,
        mask: torch.Tensor | None,
    ) -> torch.Tensor:
        loss = self._losses[index]
        values: torch.Tensor
        if mask is not None and _function_of(loss) in _CROSS_ENTROPY and label.is_floating_point():
            output = without_padded_scores(output, mask, _setting(loss, "label_smoothing"))
        if mask is not None and _function_of(loss) in ELEMENTWISE:
            # What the network gives for padding, such as minus infinity, must not reach the gradient.
            is_padding = ~spread(mask, label)
            values = _unreduced(loss)(output.masked_fill(is_padding, 0.5), label).masked_fill(is_padding, 0)
            values = values if weights is None else values.reshape(len(weights), -1) * weights[:, None]
        elif weights is not None:
            values = with_mask(self._row_losses[index], mask)(output, label)
            if values.numel() % len(weights):
                raise ValueError(
                    f"With {weight_parameter(self.targets.weight_column)} a loss must give a value for each "
                    f"row, and {loss!r} gave {values.numel()} for {len(weights)} rows. Let it take "
                    "reduction='none'."
                )
            values = values.reshape(len(weights), -1) * weights[:, None]
        elif count is not None:
            # The loss's own mean is NaN where nothing counts, as can happen in one rank's share of a batch.
            # If class weights of 0 are the cause, its gradient is NaN too, so masking is not enough.
            if _setting(loss, "weight") is None:
                return loss(output, label).masked_fill(count == 0, 0)
            values = _unreduced(loss)(output, label)
        else:
            values = with_mask(loss, mask)(output, label)
            return values.mean() if values.ndim else values
        total = values.sum(dtype=torch.promote_types(values.dtype, torch.float32))
        if count is not None:
            return total / count.masked_fill(count == 0, 1).to(total.dtype)
        divisors = {"sum": 1, "batchmean": len(values)}
        return total / divisors.get(_setting(loss, "reduction"), values.numel())

    def _outputs(self, outputs: Any) -> list[torch.Tensor]:
        found = as_list(outputs, self.targets.columns)
        extras = len(found) - len(self.targets.columns)
        if extras < 0 or (extras and not self.targets.takes_extras):
            shapes = (
                batch_shape(shape_of(each)) if torch.is_tensor(each) else type(each).__name__
                for each in found
            )
            other_way = (
                ", or return a dict by label, whose other entries are left alone" if extras > 0 else ""
            )
            raise ValueError(
                f"The model has {len(found)} outputs, of shapes {', '.join(shapes)}, but label_cols has "
                f"{len(self.targets.columns)} columns: {list(self.targets.columns)}. Give one for each"
                f"{other_way}."
            )
        return found

    def _label(self, index: int, batch: Batch) -> Any:
        name = self.targets.columns[index]
        label = batch[name]
        if not isinstance(label, torch.Tensor):
            return label
        shape = self.targets.shapes[index] if self.targets.shapes else None
        # A training batch may have soft labels where a validation batch has indices.
        is_class = not label.is_floating_point() if self._width > 1 else name in self._classes
        if name in self._class_counts:  # augment_fn may turn the classes of any batch into probabilities.
            is_class = label.shape[1:].numel() != self._class_counts[name]
        dtype = torch.int64 if is_class else self._floats
        label = self.inputs.converted(name, label, dtype, shape, "label_shapes")
        if name in self.targets.masked:
            loss = self._losses[index]
            is_ignored = is_class and takes_classes(loss)
            return (
                label.masked_fill(~spread(batch[mask_name(name)], label), ignored_label(loss))
                if is_ignored
                else label
            )
        return label.reshape(-1) if is_class and shape is None and label.shape[1:] == (1,) else label

    def _settle_classes(self, output: torch.Tensor, by_network: str | None) -> None:
        targets, [loss] = self.targets, self._losses
        assert targets.classes is not None
        self._width = settle_output(output, targets.classes, loss, by_network, targets.output_kind)
        self._row_losses = [_unreduced(loss)] if targets.weight_column else []

    def _settle_label(self, index: int, output: torch.Tensor, batch: Batch) -> None:
        """Try a label as floats, as ``horovod.spark`` passes it, and then as integers."""
        name, errors = self.targets.columns[index], []
        self._label(index, batch)  # Raise the specific error for a wrong label_shapes first.
        is_shaped = bool(self.targets.shapes and self.targets.shapes[index] is not None)
        for _ in ("floats", "integers"):
            try:
                with warnings.catch_warnings():
                    label = self._label(index, batch)
                    # torch only warns when a loss broadcasts, which nobody means unless they gave a shape.
                    # Even then, with another number of axes it would pair each row with every other.
                    is_meant = is_shaped and getattr(label, "ndim", None) == getattr(output, "ndim", None)
                    warnings.filterwarnings("ignore" if is_meant else "error", "Using a target size")
                    loss = with_mask(self._losses[index], self.masks(batch).get(index))
                    loss(output, label if is_shaped else _like(label, output))
                is_plain = not is_shaped and getattr(output, "ndim", None) == 2 and output.shape[1] > 1
                if (
                    is_plain
                    and name not in self.targets.masked
                    and _function_of(self._losses[index]) in _CROSS_ENTROPY
                ):
                    self._class_counts = {**self._class_counts, name: output.shape[1]}
                return
            except Exception as error:
                errors.append(error)
                self._classes.add(name)
        self._classes.discard(name)
        reasons = "; and as integers: ".join(dict.fromkeys(str(error).rstrip(".") for error in errors))
        raise ValueError(
            f"The label {describe(batch, [name])} does not fit the model's output of shape "
            f"{batch_shape(shape_of(output))}. The loss raised: {reasons}. Check label_cols, label_shapes "
            "and the loss."
        ) from errors[0]


class UnlabelledObjective(Objective):
    """Calls the one loss on what the module returns, and on nothing else. Saved models may hold pickles."""

    def rows_in(self, batch: Batch) -> int:
        return len(batch[self.inputs.columns[0]])

    def settle(self, batch: Batch) -> None:
        super().settle(batch)
        with evaluating(self.module), torch.no_grad():
            self.evaluate(resized(batch, self.inputs.batch_size or max(self.rows_in(batch), 2)))

    def factors(self, batch: Batch, labels: Sequence[Any], weighting: Weighting) -> list[Any]:
        return super().factors(batch, [None], weighting)

    def _outputs(self, outputs: Any) -> list[torch.Tensor]:
        return [outputs]

    def _terms(
        self,
        outputs: Sequence[Any],
        labels: Sequence[Any],
        weights: torch.Tensor | None,
        rows: int,
        masks: Masks,
    ) -> list[Term]:
        (loss,) = self._losses
        values = loss(outputs[0])
        if not torch.is_tensor(values):
            raise ValueError(
                f"With no label_cols, loss must return a tensor, but gave {type(values).__name__}."
            )
        if weights is not None:
            if values.shape[:1] != weights.shape:
                raise ValueError(
                    f"With sample_weight_col a loss must give a value for each row, and {loss!r} gave the "
                    f"shape {tuple(values.shape)} for {len(weights)} rows. Do not average over the rows."
                )
            values = values.reshape(len(weights), -1) * weights[:, None]
        return [Term(scaled(values.mean(), self._weights[0]), None if is_sum(loss) else rows)]


def takes_no_label(loss: Loss) -> bool:
    """Tell whether the loss can be called with an output alone."""
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None)
    except TypeError:
        return False
    except ValueError:  # A built-in function, such as torch.mean, has no signature.
        pass
    return True


def by_name(item: Any, labels: Sequence[str]) -> Mapping[str, Any]:
    """Return the columns of a loader's item: a dict, a named tuple, or a pair of a dict and the labels."""
    if isinstance(item, Mapping):
        return item
    if hasattr(item, "_asdict"):
        return dict(item._asdict())
    if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], Mapping):
        return {**item[0], **dict(zip(labels, as_list(item[1], labels), strict=False))}
    raise ValueError(
        f"A batch must be a dict of columns, or a pair of that and the labels, but got {type(item).__name__}."
    )


def per_label(parameter: str, value: Any, labels: Sequence[str]) -> list[Any]:
    """Expand one value for all labels, a list, or a dict by label into a list with one item a label.

    With no labels there is one item, for the network's output.
    """
    if isinstance(value, Mapping) and set(value) == set(labels):
        return [value[label] for label in labels]
    items = list(value) if isinstance(value, list | tuple | Mapping) else [value]
    if isinstance(value, Mapping) or len(items) not in (1, len(labels) or 1):
        raise ValueError(
            f"{parameter} has {len(items)} entries, but label_cols has {len(labels)} columns: "
            f"{list(labels)}. Give one for all labels, or one for each."
        )
    return items * max(len(labels), 1) if len(items) == 1 else items


def _constructed(constructor: Callable[..., Any], offered: Mapping[str, Any]) -> Any:
    """Call one of the ``loss_constructors`` with those of the ``offered`` keywords that it takes."""
    parameters = inspect.signature(constructor).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return constructor(**{key: offered[key] for key in offered if takes_all or key in parameters})


def is_sum(loss: Loss) -> bool:
    return bool(_setting(loss, "reduction") == "sum")


def ignored_label(loss: Loss) -> int:
    """Return the class number that marks a label as absent."""
    index = _setting(loss, "ignore_index")
    return int(_setting(functional.nll_loss, "ignore_index") if index is None else index)


def takes_classes(loss: Loss) -> bool:
    """Whether the loss is torch's cross-entropy or negative log-likelihood."""
    return _function_of(loss) in _COUNTING


def _counts_labels(loss: Loss) -> bool:
    """Whether the loss is a mean that leaves out ignored labels, and weights the others by their class."""
    return takes_classes(loss) and _setting(loss, "reduction") == "mean"


def _function_of(loss: Loss) -> Any:
    function = loss.func if isinstance(loss, partial) else loss
    return getattr(type(function), "forward", function)


def _label_count(loss: Loss, label: Any, mask: torch.Tensor | None) -> torch.Tensor | None:
    """Return the loss's divisor for these labels in float64, or None if it follows the row count."""
    if mask is not None and _function_of(loss) in ELEMENTWISE and not is_sum(loss):
        return mask.sum(dtype=torch.float64) * int(label.numel() // mask.numel())
    # With probabilities for labels, the divisor is the number of rows whatever the class weights are.
    if not _counts_labels(loss) or not torch.is_tensor(label) or label.is_floating_point():
        return None
    classes: torch.Tensor = label.long()
    is_kept: torch.Tensor = classes != _setting(loss, "ignore_index")
    weight: torch.Tensor | None = _setting(loss, "weight")
    if weight is None:
        return is_kept.sum(dtype=torch.float64)
    # The loss itself refuses a class that is out of range, with a better message than indexing has.
    return (weight.detach()[classes.clamp(0, len(weight) - 1)] * is_kept).sum(dtype=torch.float64)


def _unreduced(loss: Loss) -> Loss:
    """Return a version of the loss that gives a value for each element, if it can be told to."""
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        twin: Any = copy.copy(loss)
        twin.reduction = "none"
        return twin  # type: ignore[no-any-return]
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(None, None, reduction="none")
    except (TypeError, ValueError):
        return loss
    return partial(loss, reduction="none")


def _setting(loss: Loss, name: str) -> Any:
    """Read a setting of a loss object or a ``functools.partial``, or else return torch's default."""
    keywords: Mapping[str, Any] = loss.keywords if isinstance(loss, partial) else {}
    return keywords.get(name, getattr(loss, name, _LOSS_DEFAULTS[name]))


@contextmanager
def autocast_suspended(device: torch.device) -> Iterator[torch.dtype | None]:
    """Suspend the caller's autocast, and yield its type for ``Objective.evaluate``, or None if it is off."""
    kind = device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    dtype = torch.get_autocast_dtype(kind) if is_on else None
    with torch.autocast(kind, enabled=False) if is_on else nullcontext():
        yield dtype


def widened(outputs: Any, narrow: torch.dtype) -> Any:
    """Convert the outputs of autocast to float32. Their containers keep their classes where they can."""
    if isinstance(outputs, Mapping):
        twin = copy.copy(outputs) if isinstance(outputs, MutableMapping) else {}
        for name, each in outputs.items():
            twin[name] = widened(each, narrow)
        return twin
    if type(outputs) in (list, tuple) or hasattr(outputs, "_make"):
        return getattr(outputs, "_make", type(outputs))(widened(each, narrow) for each in outputs)
    return outputs.float() if isinstance(outputs, torch.Tensor) and outputs.dtype == narrow else outputs


def scaled(loss: torch.Tensor, factor: Any) -> torch.Tensor:
    """Multiply a loss by a number or a tensor, and keep the loss's type."""
    if isinstance(factor, torch.Tensor):
        return loss * factor.to(loss.dtype)
    return loss if factor == 1 else loss * factor


def _like(label: Any, output: Any) -> Any:
    is_alike = torch.is_tensor(label) and torch.is_tensor(output) and label.numel() == output.numel()
    return label.reshape(output.shape) if is_alike else label


def _total(terms: Sequence[Term], factors: Sequence[Any] | None) -> torch.Tensor:
    factors = factors or [1] * len(terms)
    values = [scaled(term.value, factor) for term, factor in zip(terms, factors, strict=True)]
    return sum(values[1:], values[0])
