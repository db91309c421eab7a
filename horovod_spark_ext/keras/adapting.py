"""Adapts a network's preprocessing layers to the training rows, on the driver and on a copy.

A layer's input is found by running the network, in which each unadapted layer only notes what it gets. So any
kind of model will do. One pass over the rows adapts all the layers whose input depends on no unadapted one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import keras
import numpy as np
from keras import layers

from data_loaders.decode.ragged import is_mask
from data_loaders.decode.rows import Rows
from data_loaders.decode.sequences import mask_name
from horovod_spark_ext.keras import internals
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.configs import LOOKUPS, lacks_vocabulary, layers_in, parts
from horovod_spark_ext.keras.inputs import Inputs, as_array, as_tensors
from horovod_spark_ext.training.columns import seeded
from horovod_spark_ext.training.job import Job

# A layer, and what it was called with.
Call = tuple[Any, Any]

_ADAPTABLE = (layers.Normalization, layers.Discretization, layers.TextVectorization, *LOOKUPS)
_TRIAL_ROWS = 32
_MOST_ROWS, _BATCH_BYTES = 8192, 32 << 20


class _AllNoted(BaseException):
    """Ends a call of the network early. Keras would rewrite an ``Exception`` on its way out."""


def unadapted(model: Any) -> list[Any]:
    """List the layers that need ``adapt`` and have not had it."""
    # The weights of a frozen part were trained on what its Normalization gives now.
    frozen = {
        id(layer)
        for part in layers_in(model)
        if isinstance(part, keras.Model) and not part.trainable
        if any(map(internals.weights_created_trainable, layers_in(part)))
        for layer in _adaptable(part, layers.Normalization)
    }
    return [layer for layer in _adaptable(model) if id(layer) not in frozen and _lacks_state(layer)]


def adapted(model: Any, custom_objects: Mapping[str, Any], job: Job) -> Archive:
    """Save a copy of ``model`` with its layers adapted, or as they are in the run's checkpoint.

    Raises:
        ValueError: If one of the layers cannot be adapted.
    """
    for layer in unadapted(model):  # Keras cannot save every kind that is refused.
        _check_adaptable(layer, job)
    given = Archive.of(model, custom_objects)
    with given.scope(), seeded(job.run.seed):
        copy = given.load()
        if keras.config.backend() == "torch":
            copy.eval()  # For torch's own layers.
        if (checkpoint := job.run.latest_checkpoint()) is not None:
            _take_states(copy, Archive(checkpoint, given.objects).load(compile=False), job)
        else:
            done: list[Any] = []
            # Building the model may make further layers.
            while pending := [each for each in unadapted(copy) if not _is_among(each, done)]:
                done += _adapt_once(copy, pending, job)
        saved = Archive.of(copy, given.objects)
        # Keras silently drops the weights of the layers that it fails to build.
        if len(saved.load(compile=False).weights) != len(copy.weights):
            raise ValueError(
                f"Keras cannot build the model {model.name!r} again once it is saved. Give it a build method "
                "that builds each of its layers."
            )
        return saved


def refusal(layer: Any, reason: str, remedy: str = "") -> ValueError:
    remedy = f"{remedy}, or call" if remedy else "Call"
    return ValueError(
        f"The {type(layer).__name__} layer {layer.name!r} has not been adapted, and fit cannot adapt it: "
        f"{reason}. {remedy} its adapt first, or give it its state as arguments."
    )


def _adaptable(layer: Any, kinds: Any = _ADAPTABLE) -> list[Any]:
    # A FeatureSpace refuses to run until it is adapted, and so are its layers then.
    if isinstance(layer, (*_ADAPTABLE, keras.utils.FeatureSpace)):
        return [layer] if isinstance(layer, kinds) else []
    children = layer.layers if isinstance(layer, keras.Model) else internals.sublayers(layer)
    return list({id(each): each for child in children for each in _adaptable(child, kinds)}.values())


def _is_among(layer: Any, others: Sequence[Any]) -> bool:
    return any(layer is each for each in others)


def _table_of(layer: Any) -> Any:
    """Return the lookup layer that ``layer`` is or has inside it, or None."""
    return next((each for each in parts(layer) if isinstance(each, LOOKUPS)), None)


def _lacks_state(layer: Any) -> bool:
    if isinstance(layer, layers.Discretization):
        return layer.bin_boundaries is None
    if not isinstance(layer, layers.Normalization):
        return lacks_vocabulary(_table_of(layer))
    if layer.input_mean is not None or not layer.built:
        return layer.input_mean is None
    mean, variance, _ = layer.get_weights()  # Keras's adapt does not set the count.
    return not mean.any() and bool((variance == 1).all())


def _check_adaptable(layer: Any, job: Job) -> None:
    if job.has_custom_batches:
        raise refusal(layer, "your own loader or data module makes the batches")
    if getattr(layer, "invert", False):
        raise refusal(layer, "with invert=True it never gets the values that it should learn from")
    if not type(layer).adapt.__module__.startswith("keras."):
        raise refusal(layer, "its class has an adapt of its own")
    if (table := _table_of(layer)) and table.output_mode == "tf_idf":
        raise refusal(layer, "Keras cannot copy a layer that has no idf weights yet")
    if table and table.output_mode != "int" and not table.pad_to_max_tokens:
        reason = "the size of its vocabulary would decide the shapes of the layers after it"
        raise refusal(layer, reason, "Give it max_tokens and pad_to_max_tokens=True")


def _batches(job: Job, rows: int) -> Generator[Rows]:
    """Yield each training row once, as validation would give it."""
    options = job.reader_options
    options = replace(options, val=options.train, val_batch_size=rows, exact_validation=True, size=1)
    options = replace(options, engine="native", inmemory_cache_all=False, reader_pool_type="dummy")
    options = replace(options, group_by_length=None, disk_cache_share=0)
    with options.val_reader() as reader:
        for step, batch in enumerate(islice(reader, reader.steps)):
            if not reader.is_filler(step):
                yield batch._asdict()


def _argument_of(model: Any, job: Job) -> Callable[[Rows], Any]:
    """Return the function that makes the network's argument of a batch."""
    size = job.rows_at_once
    inputs = Inputs(model, job.feature_cols, job.input_shapes, size, by_position=job.by_position)
    return lambda batch: as_tensors(inputs(batch))


def _first_batch(job: Job) -> Rows:
    with closing(_batches(job, _TRIAL_ROWS)) as batches:
        for each in batches:
            return each
    raise ValueError("The transformation drops every training row, so there is nothing to adapt layers to.")


def _adapt_once(model: Any, pending: Sequence[Any], job: Job) -> list[Any]:
    """Adapt the layers that can be adapted in one pass, and return them."""
    for layer in pending:
        _check_adaptable(layer, job)
    rng, sizes = np.random.default_rng(0), [0]

    def noise(shape: Sequence[int], dtype: str) -> Any:
        sizes.append(4 * math.prod(shape))
        values = (
            rng.normal(size=shape) if keras.backend.is_float_dtype(dtype) else rng.integers(2, size=shape)
        )
        return keras.ops.cast(as_tensors(values.astype("float32")), dtype)

    first, argument = _first_batch(job), _argument_of(model, job)

    def trial(batch: Rows) -> list[Call]:
        return _trial_calls(model, argument(batch), pending, keras.ops.zeros)

    if not model.built:  # Building may trace it, with tensors that have no values.
        trial(first)
    plain, noisy = trial(first), _trial_calls(model, argument(first), pending, noise)
    masks = _masks_of_calls(plain, trial, first, job.feature_cols)
    # A call whose input follows the stand-in outputs must wait. Nothing comes before the first.
    waiting = [
        layer
        for at, (layer, given) in enumerate(plain)
        if at and not (at < len(noisy) and _is_same(given, noisy[at][1]))
    ]
    ready = [each for each, _ in plain if not _is_among(each, waiting)]
    if not ready:
        raise refusal(plain[0][0], "it is called more than once, on values that need other unadapted layers")
    learners = {
        id(each): _Moments(each) if isinstance(each, layers.Normalization) else each for each in ready
    }
    needed = max(at for at, (layer, _) in enumerate(plain) if id(layer) in learners) + 1

    sizes += [4 * math.prod(as_array(given).shape) for _, given in plain]
    row_bytes = max(job.reader_options.train.row_bytes, sum(sizes) // _TRIAL_ROWS, 1)
    for batch in _batches(job, max(1, min(_MOST_ROWS, _BATCH_BYTES // row_bytes))):
        calls: list[Call] = []
        _note_calls(model, argument(batch), pending, keras.ops.zeros, calls, needed)
        for at, (layer, given) in enumerate(calls):
            if id(layer) in learners:
                values = given if _takes_tensors(layer) else as_array(given)
                if at in masks and values.shape[:2] == batch[masks[at]].shape:
                    values = values[batch[masks[at]]][:, None]
                learners[id(layer)].update_state(values)
    for learner in learners.values():
        learner.finalize_state()
    return ready


def _masks_of_calls(
    plain: Sequence[Call], trial: Callable[[Rows], list[Call]], batch: Rows, features: Sequence[str]
) -> dict[int, str]:
    """Name the mask for each call that gets a padded feature's numbers, of which padding is not to count.

    A change to each row's first item reaches such a call in that place alone.
    """
    masks = {}
    for name in features:
        if not is_mask(batch.get(mask_name(name))) or batch[name].dtype.kind == "O":
            continue
        changed = batch[name].copy()
        changed[:, 0] = changed[:, 0] == 0
        for at, ((layer, old), (_, new)) in enumerate(
            zip(plain, trial(batch | {name: changed}), strict=False)
        ):
            if _takes_tensors(layer) or tuple(old.shape[:2]) != changed.shape[:2]:
                continue
            is_by_place = 1 in {axis % len(old.shape) for axis in getattr(layer, "axis", ())}
            if not is_by_place and _is_same(old[:, 1:], new[:, 1:]) and not _is_same(old, new):
                masks[at] = mask_name(name)
    return masks


def _trial_calls(model: Any, x: Any, pending: Sequence[Any], output: Callable[..., Any]) -> list[Call]:
    """List the calls of the unadapted layers, as far as the network runs on their stand-in outputs."""
    calls: list[Call] = []
    try:
        _note_calls(model, x, pending, output, calls)
    except Exception as error:
        if not calls:
            raise ValueError(f"The model cannot take the features. Keras said: {error}") from error
    if not calls:
        raise refusal(pending[0], "the model does not call it outside training")
    return calls


def _note_calls(
    model: Any, x: Any, pending: Sequence[Any], output: Callable[..., Any], calls: list[Call], most: int = 0
) -> None:
    """Run the network until it has made ``most`` calls, if that is given. ``output`` makes up each result."""

    def note(layer: Any, inputs: Any) -> Any:
        calls.append((layer, inputs))
        if len(calls) == most:
            raise _AllNoted
        spec = layer.compute_output_spec(keras.KerasTensor(tuple(inputs.shape), inputs.dtype))
        return output([1 if length is None else length for length in spec.shape], spec.dtype)

    with ExitStack() as hooks, suppress(_AllNoted):
        for layer in pending:
            hooks.enter_context(internals.replaced(layer, "call", partial(note, layer)))
        model(x, training=False)


def _is_same(first: Any, second: Any) -> bool:
    first, second = as_array(first), as_array(second)
    return np.array_equal(first, second, equal_nan=first.dtype.kind == "f")


def _takes_tensors(layer: Any) -> bool:
    """A lookup counts with TensorFlow, whose tensors may be ragged or sparse."""
    is_numeric = isinstance(layer, layers.Normalization | layers.Discretization)
    return not is_numeric and keras.config.backend() == "tensorflow"


class _Moments:
    """A Normalization's statistics over batches, in float64. Keras's adapt needs a pass for each layer."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._count = layer, 0
        self._mean: Any = 0.0
        self._squares: Any = 0.0  # The sum of the squared distances from the mean.

    def update_state(self, values: Any) -> None:
        kept = {axis % values.ndim for axis in self._layer.axis}
        if 0 in kept:
            raise refusal(self._layer, "its axis is the batch's", "Give it axis=None")
        if not values.size:
            return
        axes = tuple(axis for axis in range(values.ndim) if axis not in kept)
        values, count = values.astype(np.float64), math.prod(values.shape[axis] for axis in axes)
        if not np.isfinite(values).all():
            raise refusal(self._layer, "its input holds NaN or infinity", "Replace those values")
        shift, share = values.mean(axes) - self._mean, count / (self._count + count)
        self._squares += values.var(axes) * count + shift**2 * self._count * share
        self._mean, self._count = self._mean + shift * share, self._count + count

    def finalize_state(self) -> None:
        moments = map(np.asarray, (self._mean, self._squares / self._count))
        self._layer.set_weights([*moments, self._layer.get_weights()[2]])
        self._layer.finalize_state()


def _take_states(model: Any, trained: Any, job: Job) -> None:
    """Give the unadapted layers the states with which the run has been trained."""

    def pairs(kinds: Any) -> list[tuple[Any, Any]]:
        own, theirs = _adaptable(model, kinds), _adaptable(trained, kinds)
        if [type(each).__name__ for each in own] != [type(each).__name__ for each in theirs]:
            raise ValueError(
                f"run_id {job.run.run_id!r} holds the checkpoint of a network with other preprocessing "
                "layers. Choose another run_id."
            )
        return [pair for pair in zip(own, theirs, strict=True) if _is_among(pair[0], unadapted(model))]

    for layer, source in pairs(layers.Discretization):
        layer.bin_boundaries = source.bin_boundaries
    for layer, source in pairs((layers.TextVectorization, *LOOKUPS)):
        layer.set_vocabulary(source.get_vocabulary())
    # A Normalization's state is among the weights, which the workers load from the checkpoint. It cannot run
    # on TensorFlow between being built in a trace and being loaded, so the model is built here.
    if not model.built and (pending := unadapted(model)):
        _trial_calls(model, _argument_of(model, job)(_first_batch(job)), pending, keras.ops.zeros)
