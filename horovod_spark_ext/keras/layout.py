"""From a batch of columns to what ``train_step`` takes, and the check that the model fits them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras

from horovod_spark_ext.keras.inputs import Inputs, column_of, float_dtype, output_slots
from horovod_spark_ext.keras.recipe import overrides
from horovod_spark_ext.training.job import Job
from horovod_spark_ext.training.shapes import Shape, batch_shape, describe, row_shape

Shapes = Sequence[Sequence[int] | None] | None

# Keras's losses whose label is a class or a sequence of them, not something of the output's shape.
_BY_CLASS = ("sparse", "ctc", "circle", "crossentropy", "ce")


@dataclass(frozen=True)
class _Output:
    shape: Shape
    name: str | None


class Layout:
    """Call it with a batch of columns to get ``(x, y)`` or ``(x, y, sample_weight)``, as arrays.

    The first call builds the model if need be, and raises unless the model, its losses and its metrics can
    take that batch.
    """

    def __init__(self, model: Any, job: Job, input_shapes: Shapes, label_shapes: Shapes) -> None:
        self._model, self._job = model, job
        self._input_shapes = input_shapes
        self._label_shapes = label_shapes or [None] * len(job.label_cols)
        self._float = float_dtype(model)
        self._is_checked = False

    def __call__(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        if not self._is_checked:
            self._check(batch)
            self._is_checked = True
        return self._arrange(batch)

    def _arrange(self, batch: Mapping[str, Any]) -> tuple[Any, ...]:
        columns = zip(self._job.label_cols, self._outputs.leaves, self._label_shapes, strict=True)
        labels = [self._label(name, column_of(batch, name), output, given) for name, output, given in columns]
        data = self._inputs(batch), self._outputs.pack(labels)
        if self._job.sample_weight_col is None:
            return data
        weights = column_of(batch, self._job.sample_weight_col).astype(self._float, copy=False)
        return *data, weights.reshape(-1) if weights.size == len(weights) else weights

    def _label(self, name: str, values: Any, output: _Output, given: Sequence[int] | None) -> Any:
        shape = values.shape[1:]
        if given is not None:
            shape = row_shape("label_shapes", name, shape, given, self._job.reader_options.batch_size)
        elif math.prod(shape) == math.prod(output.shape):
            shape = output.shape
        elif math.prod(shape) == math.prod(output.shape[:-1]):  # A class for each position.
            shape = output.shape[:-1] or (1,)
        if values.dtype.kind in "bf":
            values = values.astype(self._float, copy=False)
        return values.reshape(len(values), *shape)

    def _check(self, batch: Mapping[str, Any]) -> None:
        model, job = self._model, self._job
        batch = {name: column_of(batch, name) for name in self._columns}
        for _ in range(1 if model.built else 2):  # Being built gives a Sequential model a keras.Input.
            self._inputs = Inputs(
                model,
                job.feature_cols,
                self._input_shapes,
                job.reader_options.batch_size,
                by_position=job.by_position,
            )
            x = as_tensors(self._inputs(batch))
            with _explained(f"The model cannot take the features {describe(batch, job.feature_cols)}"):
                predicted = model(x)
        names = iter(getattr(model, "output_names", None) or ())
        outputs = keras.tree.map_structure(
            lambda y: _Output(tuple(y.shape[1:]), next(names, None)), predicted
        )
        self._outputs = output_slots(model, outputs, job.label_cols, by_position=job.by_position)
        if overrides(model, "train_step"):
            return  # Only the user knows what it does with the labels.
        if not overrides(model, "compute_loss"):
            self._check_labels(batch, outputs)
        _, y, weights = keras.utils.unpack_x_y_sample_weight(as_tensors(self._arrange(batch)))
        shapes = ", ".join(batch_shape(output.shape) for output in self._outputs.leaves)
        labels = describe(batch, self._columns[len(job.feature_cols) :])
        with _explained(f"The loss or a metric cannot compare {labels} with the model's outputs {shapes}"):
            model.compute_loss(x, y, predicted, weights)
            model.compute_metrics(x, y, predicted, weights)
        model.reset_metrics()

    def _check_labels(self, batch: Mapping[str, Any], outputs: Any) -> None:
        """Keras's losses broadcast, so most would train on a label of the wrong size without a word."""
        slots = self._outputs
        keys = slots.unpack({key: key for key in outputs}) if _is_flat_dict(outputs) else None
        for index, (name, output) in enumerate(zip(self._job.label_cols, slots.leaves, strict=True)):
            loss, shape = self._model.loss, batch[name].shape[1:]
            if isinstance(loss, dict):
                loss = loss.get(keys[index] if keys else output.name)
            elif isinstance(loss, list | tuple):
                loss = loss[slots.order[index]] if len(loss) == len(slots.order) else None
            fits = math.prod(shape) == math.prod(output.shape) or self._label_shapes[index] is not None
            if not fits and _needs_output_shape(loss):
                raise ValueError(
                    f"Column {name!r} has shape {batch_shape(shape)}, but the model's output has shape "
                    f"{batch_shape(output.shape)}, and its loss compares them value by value. Change one of "
                    "them, or use a sparse loss if the label is a class."
                )

    @property
    def _columns(self) -> list[str]:
        job = self._job
        return [*job.feature_cols, *job.label_cols, *filter(None, [job.sample_weight_col])]


def as_tensors(structure: Any) -> Any:
    """The back end's tensors, in the arrays' own types. Tensors and None stay as they are."""

    def convert(values: Any) -> Any:
        if values is None or keras.ops.is_tensor(values):
            return values
        values = column_of({"": values}, "")
        is_text = values.dtype.kind in "OSU"
        return keras.ops.convert_to_tensor(values, "string" if is_text else values.dtype.name)

    return keras.tree.map_structure(convert, structure)


def _is_flat_dict(structure: Any) -> bool:
    return isinstance(structure, dict) and not any(map(keras.tree.is_nested, structure.values()))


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
