"""Turns a batch of columns into a network's inputs and labels, and checks that the network fits them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from data_loaders.decode.ragged import is_mask
from data_loaders.decode.sequences import mask_name
from horovod_spark_ext.keras.classification import as_probabilities
from horovod_spark_ext.keras.configs import overrides
from horovod_spark_ext.keras.internals import sublayers
from horovod_spark_ext.keras.padded_labels import PADDING, PaddedLabels
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shapes import Shape, batch_shape, describe, row_shape

OpenShape = tuple[int | None, ...]
Shapes = Sequence[Sequence[int] | None] | None
# Keras's losses whose label is a class or a sequence of them, not something of the output's shape.
_BY_CLASS = ("sparse", "ctc", "circle", "crossentropy", "ce")


@dataclass(frozen=True)
class _Leaf:
    """Describes one of a model's inputs or outputs. Its shape is that of a row."""

    shape: OpenShape | None = None
    dtype: str | None = None  # Only `keras.Input` declares one. Without it, an input's shape is just a hint.
    name: str | None = None


class Slots:
    """Matches columns to the leaves of a model's inputs or outputs.

    It goes by a dict's keys or else the leaves' ``names`` if those are the columns, and otherwise by order.
    """

    def __init__(
        self, structure: Any, columns: Sequence[str], role: str, side: str, names: Sequence[str | None] = ()
    ) -> None:
        self._structure = keras.tree.lists_to_tuples(structure)
        paths = [path for path, _ in keras.tree.flatten_with_path(structure)]
        if len(paths) != len(columns):
            shapes = ", ".join(batch_shape(each.shape or ()) for each in keras.tree.flatten(structure))
            raise ValueError(
                f"The model has {len(paths)} {side}, of shapes {shapes}, but there are {len(columns)} {role} "
                f"columns: {list(columns)}. Give one column for each, in the model's order."
            )
        # Keras flattens a dict in the order of its sorted keys.
        self.order = list(range(len(paths)))
        is_keyed = isinstance(structure, dict) and set(structure) == set(columns)
        if not is_keyed and len(names) == len(set(columns)) == len(columns) and set(names) == set(columns):
            self.order = [names.index(column) for column in columns]
        elif isinstance(structure, dict):
            keys = list(columns if is_keyed else structure)
            self.order.sort(key=lambda index: keys.index(paths[index][0]))
        self.leaves = self.unpack(structure)

    @property
    def row_shapes(self) -> list[Any]:
        return [each.shape for each in self.leaves]

    def unpack(self, structure: Any) -> list[Any]:
        """List the leaves of a structure like the model's, in the order of the columns."""
        flat = keras.tree.flatten(structure)
        return [flat[index] for index in self.order]

    def pack(self, values: Sequence[Any]) -> Any:
        if not keras.tree.is_nested(self._structure):
            return values[0]
        flat = [values[self.order.index(index)] for index in range(len(values))]
        return keras.tree.pack_sequence_as(self._structure, flat)


class Inputs:
    """Turns a batch of columns into the network's argument, as arrays.

    ``batch_size`` is the batch axis that ``input_shapes`` may spell out; None accepts any. With
    ``by_position``, the names of the model's ``keras.Input`` layers are ignored. An input named
    ``<column>_mask`` that no feature is left for gets that column's mask.
    """

    def __init__(
        self,
        model: Any,
        columns: Sequence[str],
        input_shapes: Shapes,
        batch_size: int | None = None,
        *,
        by_position: bool = False,
    ) -> None:
        shapes = dict(zip(columns, input_shapes or (), strict=False))
        self.columns = columns = with_masks(model, columns)
        self._given = [shapes.get(name) for name in columns]
        self._batch_size = batch_size
        self._float = float_dtype(model)
        self._wide_integers = keras.config.x64_mode() != "off"
        structure = _declared(model)
        if structure is None:
            structure = _Leaf() if len(columns) == 1 else tuple(_Leaf() for _ in columns)
        names = () if by_position else [each.name for each in keras.tree.flatten(structure)]
        self.slots = Slots(structure, columns, "feature", "inputs", names)

    def columns_of(self, argument: Any) -> dict[str, Any]:
        """Split a network's argument into the columns that its parts stand for."""
        return dict(zip(self.columns, self.slots.unpack(argument), strict=True))

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        arrays = []
        for name, wanted, given in zip(self.columns, self.slots.leaves, self._given, strict=True):
            values = _column_of(batch, name)
            shape = values.shape[1:]
            if given is not None:
                size = self._batch_size or next(iter(given), None)
                shape = row_shape("input_shapes", name, shape, given, size)
            elif wanted.shape is None:
                shape = shape or (1,)
            shape = _input_shape(name, shape, wanted, is_given=given is not None)
            arrays.append(self._cast(name, values, wanted.dtype).reshape(len(values), *shape))
        return self.slots.pack(arrays)

    def _cast(self, name: str, values: Any, dtype: str | None) -> Any:
        is_text = values.dtype.kind in "OSU"
        if is_text and keras.config.backend() != "tensorflow":
            raise ValueError(
                f"Column {describe({name: values}, [name])} holds text, which Keras takes only on the "
                "TensorFlow back end. Turn it into numbers first, with StringIndexer or a transformation."
            )
        if dtype is not None and is_text != (dtype == "string"):
            raise ValueError(
                f"Column {name!r} holds {'text' if is_text else values.dtype.name}, of shape "
                f"{batch_shape(values.shape[1:])}, but the model's input takes {dtype}. Convert the column, "
                "or give the model a keras.Input of its type (dtype='string' and a lookup layer for text)."
            )
        if is_text:
            return values.astype(object, copy=False)
        target = dtype or (values.dtype.name if values.dtype.kind in "iu" or is_mask(values) else self._float)
        if target == "int64" and not self._wide_integers:
            _check_exact(name, values, "int32", "Call keras.config.set_x64_mode('explicit_x64').")
        if values.dtype.kind in "iu" or not keras.backend.is_float_dtype(target):
            fix = (
                "For an id, use keras.Input(..., dtype='int64') and "
                f"column_dtypes={{{name!r}: 'int64'}}. If rounding is harmless, give both a floating type."
            )
            _check_exact(name, values, target, fix)
        return values.astype(target, copy=False)


class Layout:
    """Turns a batch of columns into ``(x,)``, ``(x, y)`` or ``(x, y, sample_weight)``, as arrays.

    The first call builds the model if need be, and raises unless the model, its losses and its metrics can
    take that batch.
    """

    def __init__(self, model: Any, job: Job) -> None:
        self._model, self._job = model, job
        self._label_shapes = job.label_shapes or [None] * len(job.label_cols)
        self._float = float_dtype(model)
        self._is_checked = False
        self._by_item: set[str] = set()  # The labels with a mask whose outputs have a value for each item.
        self._marks_padding = False
        self._class_width = 0  # A classifier's outputs, if its loss wants a label with a value for each.

    def __call__(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self._is_checked:
            self._check(batch)
            self._is_checked = True
        return self._arrange(batch)

    def _arrange(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        data = self._inputs(batch), self._labels(batch) if self._job.label_cols else None
        if self._job.sample_weight_col is None:
            return data if self._job.label_cols else data[:1]
        weights = _column_of(batch, self._job.sample_weight_col).astype(self._float, copy=False)
        return *data, weights.reshape(-1) if weights.size == len(weights) else weights

    def _labels(self, batch: Mapping[str, Any]) -> Any:
        columns = zip(self._job.label_cols, self._outputs.row_shapes, self._label_shapes, strict=True)
        labels = []
        for name, shape, given in columns:
            values = _column_of(batch, name)
            if self._class_width:
                values = as_probabilities(values, self._class_width)
            if name in self._by_item:
                shape = (values.shape[1], *shape[1:])
            if name in self._by_item and self._marks_padding:
                values = values.astype(self._float)
                values[~_column_of(batch, mask_name(name)).astype(bool)] = PADDING
            labels.append(self._label(name, values, shape, given))
        return self._outputs.pack(labels)

    def _label(self, name: str, values: Any, output: Shape, given: Sequence[int] | None) -> Any:
        shape = values.shape[1:]
        if given is not None:
            shape = row_shape("label_shapes", name, shape, given, self._job.reader_options.batch_size)
        elif math.prod(shape) == math.prod(output):
            shape = output
        elif math.prod(shape) == math.prod(output[:-1]):  # A class for each position.
            shape = output[:-1] or (1,)
        if values.dtype.kind in "bf":
            values = values.astype(self._float, copy=False)
        return values.reshape(len(values), *shape)

    def _check(self, batch: Mapping[str, Any]) -> None:
        model, job = self._model, self._job
        targets = [*job.label_cols, *filter(None, [job.sample_weight_col])]
        masks = job.reader_options.transformation.sequences.masks
        wanted = [*job.feature_cols, *targets, *(name for name in masks if name in batch)]
        batch = {name: _column_of(batch, name) for name in wanted}
        batch_size = job.reader_options.batch_size
        for _ in range(1 if model.built else 2):  # Being built gives a Sequential model a keras.Input.
            self._inputs = Inputs(
                model, job.feature_cols, self._job.input_shapes, batch_size, by_position=job.by_position
            )
            x = as_tensors(self._inputs(batch))
            with _explained(f"The model cannot take the features {describe(batch, job.feature_cols)}"):
                predicted = model(x)
        if not job.label_cols:
            self._check_unlabelled(batch, predicted)
            return
        names = iter(getattr(model, "output_names", None) or ())
        outputs = keras.tree.map_structure(
            lambda y: _Leaf(tuple(y.shape[1:]), name=next(names, None)), predicted
        )
        self._outputs = output_slots(model, outputs, job.label_cols, by_position=job.by_position)
        self._find_padded_labels(batch, outputs)
        if "classes" in job.column_facts.get(job.label_cols[0], {}):
            width = math.prod(self._outputs.row_shapes[0])
            self._class_width = width if width == 1 or _needs_output_shape(self._loss_of(0, outputs)) else 0
        if overrides(model, "train_step"):
            return  # Only the user knows what it does with the labels.
        if not overrides(model, "compute_loss") and not self._class_width:
            self._check_labels(batch, outputs)
        _, y, weights = keras.utils.unpack_x_y_sample_weight(as_tensors(self._arrange(batch)))
        shapes = ", ".join(map(batch_shape, self._outputs.row_shapes))
        labels = describe(batch, targets)
        with _explained(f"The loss or a metric cannot compare {labels} with the model's outputs {shapes}"):
            model.compute_loss(x, y, predicted, weights)
            model.compute_metrics(x, y, predicted, weights)
        model.reset_metrics()

    def _check_unlabelled(self, batch: Mapping[str, Any], predicted: Any) -> None:
        if overrides(self._model, "train_step"):
            return
        x, _, weights = keras.utils.unpack_x_y_sample_weight(as_tensors(self._arrange(batch)))
        with _explained(
            "label_cols is not set, and the model cannot compute its loss and metrics without labels"
        ):
            self._model.compute_loss(x, None, predicted, weights)
            self._model.compute_metrics(x, None, predicted, weights)
        self._model.reset_metrics()

    def _find_padded_labels(self, batch: Mapping[str, Any], outputs: Any) -> None:
        model, slots, losses = self._model, self._outputs, {}
        for index, (name, output) in enumerate(zip(self._job.label_cols, slots.leaves, strict=True)):
            if mask_name(name) in batch and output.shape[:1] == batch[name].shape[1:2]:
                self._by_item.add(name)
                losses[slots.order[index]] = self._loss_of(index, outputs)
        # The user's own step would meet the marks. It can have the label's mask among the features instead.
        if losses and not overrides(model, "train_step") and not overrides(model, "test_step"):
            self._marks_padding = True
            PaddedLabels(model, losses)

    def _loss_of(self, index: int, outputs: Any) -> Any:
        """Find a label's loss, as ``compile`` got it."""
        slots, loss = self._outputs, self._model.loss
        if isinstance(loss, dict):
            is_flat_dict = isinstance(outputs, dict) and not any(map(keras.tree.is_nested, outputs.values()))
            keys = slots.unpack({key: key for key in outputs}) if is_flat_dict else None
            return loss.get(keys[index] if keys else slots.leaves[index].name)
        if isinstance(loss, list | tuple):
            return loss[slots.order[index]] if len(loss) == len(slots.order) else None
        return loss

    def _check_labels(self, batch: Mapping[str, Any], outputs: Any) -> None:
        """Refuse a label of the wrong size, which most of Keras's losses would silently broadcast."""
        for index, (name, output) in enumerate(zip(self._job.label_cols, self._outputs.leaves, strict=True)):
            loss, shape = self._loss_of(index, outputs), batch[name].shape[1:]
            fits = math.prod(shape) == math.prod(output.shape) or self._label_shapes[index] is not None
            if not fits and _needs_output_shape(loss):
                raise ValueError(
                    f"Column {name!r} has shape {batch_shape(shape)}, but the model's output has shape "
                    f"{batch_shape(output.shape)}, and its loss compares them value by value. Change one of "
                    "them, or use a sparse loss if the label is a class."
                )


def with_masks(model: Any, features: Sequence[str]) -> list[str]:
    """List the features, with each mask that one of the model's inputs names in that input's place."""
    structure = _declared(model)
    leaves = [] if structure is None else keras.tree.flatten(structure)
    names = list(structure) if isinstance(structure, dict) else [each.name for each in leaves]
    masks = {mask_name(name) for name in features}.difference(features).intersection(names)
    if not masks or len(names) != len(features) + len(masks):
        return list(features)
    remaining = iter(features)
    return [name if name in masks else next(remaining) for name in names]


def masks_zeros(layer: Any) -> bool:
    """Whether the layer, or one inside it, takes zeros for padding."""
    is_masking = isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
    return is_masking or any(map(masks_zeros, sublayers(layer)))


def output_slots(model: Any, outputs: Any, labels: Sequence[str], *, by_position: bool) -> Slots:
    """Match the labels to ``outputs``, which has the structure of what ``model`` returns."""
    names = () if by_position else list(getattr(model, "output_names", None) or ())
    return Slots(outputs, labels, "label", "outputs", names)


def float_dtype(model: Any) -> str:
    """Name the type in which floating columns are read. Keras narrows it further for 16-bit layers."""
    declared = [each.dtype for each in getattr(model, "inputs", None) or ()]
    return "float64" if "float64" in (*declared, model.variable_dtype) else "float32"


def as_tensors(structure: Any) -> Any:
    """Convert arrays to the back end's tensors of the same types. Tensors and None stay as they are."""

    def convert(values: Any) -> Any:
        if values is None or keras.ops.is_tensor(values):
            return values
        values = _column_of({"": values}, "")
        is_text = values.dtype.kind in "OSU"
        return keras.ops.convert_to_tensor(values, "string" if is_text else values.dtype.name)

    return keras.tree.map_structure(convert, structure)


def as_array(value: Any) -> Any:
    return keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else np.asarray(value)


def _column_of(batch: Mapping[str, Any], name: str) -> Any:
    """Return a column as an array, whichever library's tensor a loader made of it."""
    if name not in batch:
        raise ValueError(
            f"A batch has the columns {list(batch)}, and lacks {name!r}. The transformation, loader or data "
            "module must hand on every feature, label and weight."
            + " A padded column has a mask if mask_cols names it."
            * name.endswith(mask_name(""))
        )
    values = batch[name]
    values = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if values.dtype == object and values.size and not isinstance(values.flat[0], str | bytes):
        raise ValueError(
            f"The rows of column {name!r} differ in length, or are not numbers or text. Pad them with "
            "pad_to, or in a transformation."
        )
    return values


def _reshaped(stored: Shape, wanted: OpenShape) -> Shape | None:
    """Find the shape of ``wanted``'s form that holds a ``stored`` row, if there is one."""
    if len(stored) == len(wanted) and all(to in (None, of) for of, to in zip(stored, wanted, strict=True)):
        return stored
    size, known = math.prod(stored), math.prod(length for length in wanted if length is not None)
    if wanted.count(None) > 1 or size % known or (None not in wanted and size != known):
        return None
    return tuple(size // known if length is None else length for length in wanted)


def _input_shape(name: str, stored: Shape, wanted: _Leaf, *, is_given: bool) -> Shape:
    if wanted.shape is None or (is_given and wanted.dtype is None):
        return stored
    shape = _reshaped(stored, wanted.shape)
    axes = [[length for length in each if length != 1] for each in (stored, shape or ())]
    # Reshaping channels-first to channels-last would fit, and scramble the values.
    if shape is not None and (min(map(len, axes)) <= 1 or axes[0] == axes[1]):
        return shape
    if wanted.dtype is None:
        return stored or (1,)
    raise ValueError(
        f"Column {name!r} has shape {batch_shape(stored)}{' after input_shapes' if is_given else ''}, but "
        f"the model's input has shape {batch_shape(wanted.shape)}. Change the column, input_shapes or the "
        "model's keras.Input."
    )


def _check_exact(name: str, values: Any, target: str, fix: str) -> None:
    if values.dtype == target:
        return
    with np.errstate(invalid="ignore", over="ignore"):
        changed = values.astype(target).astype(values.dtype) != values
    if values.dtype.kind == "f":
        # From here on a float skips whole numbers, so the id was rounded when it was read.
        changed |= np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1)
    if changed.any():
        raise ValueError(
            f"Column {describe({name: values}, [name])} has the value {values[changed][0]}, which cannot "
            f"reach the model's {target} input unchanged. {fix}"
        )


def _declared(model: Any) -> Any:
    """Return the structure of the model's inputs, as far as it is known before the first call."""
    if inputs := getattr(model, "inputs", None):
        structure = model.input if isinstance(model, keras.Function) else inputs
        if isinstance(structure, list | tuple) and len(inputs) == 1:
            structure = inputs[0]
        return keras.tree.map_structure(lambda x: _Leaf(tuple(x.shape[1:]), x.dtype, x.name), structure)
    shapes = (model.get_build_config() or {}).get("input_shape") if model.built else None
    return None if shapes is None else _inputs_from_shapes(shapes)


def _inputs_from_shapes(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _inputs_from_shapes(each) for key, each in shapes.items()}
    if any(isinstance(each, dict | list | tuple) for each in shapes):
        return tuple(map(_inputs_from_shapes, shapes))
    return _Leaf(tuple(shapes[1:]))


def _needs_output_shape(loss: Any) -> bool:
    if loss is None or loss in _BY_CLASS:
        return False
    if isinstance(loss, str):
        loss = keras.losses.get(loss)
    code = loss if hasattr(loss, "__name__") else type(loss)
    return code.__module__.startswith("keras.") and not code.__name__.lower().startswith(_BY_CLASS)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{what}. Keras said: {error}") from error
