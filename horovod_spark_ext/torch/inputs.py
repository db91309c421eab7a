"""Turns a batch's columns into the arguments of a module's ``forward``, and explains why none fit.

A module declares neither types nor shapes, so they are found by trying them. An integer column may hold ids
for an embedding or numbers for a linear layer, and a scalar may be wanted as ``[batch]`` or as ``[batch,
1]``. Only rounding may change a value on the way.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from data_loaders import Dataset, Ragged
from data_loaders.decode.columns import RaggedError
from data_loaders.decode.sequences import mask_name
from data_loaders.parquet.dataset import decode, read_chunks
from data_loaders.tensors import to_tensors as to_tensors
from horovod_spark_ext.staging import rounding
from horovod_spark_ext.torch import internals
from horovod_spark_ext.training.gpu_errors import needs_gpu
from horovod_spark_ext.training.shapes import batch_shape, describe, row_shape, shape_of

Batch = Mapping[str, Any]

_FIRST_ROWS = 8
_MISMATCH_WORDS = re.compile(
    r"\b(shapes?|sizes?|dtype|dimensions?|scalar types?|channels|index out of range)\b", re.I
)
# Trying two batch sizes exposes a batch axis that is taken for a layer's width, or broadcast against itself.
_PROBE_ROWS = (3, 5)
_MAX_SUBSETS = 16
_TAKING_IDS = (functional.embedding, functional.embedding_bag, functional.one_hot)
_NONE: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Inputs:
    """Describes how a batch becomes the arguments of ``forward``.

    Saved models hold pickles of this class, so its fields must keep their names.
    """

    columns: tuple[str, ...]
    shapes: Sequence[Sequence[int] | None] | None = None  # The user's input_shapes.
    typed: frozenset[str] = frozenset()  # Columns in column_dtypes, in lower case, which are never cast.
    batch_size: int | None = None
    by_name: bool = False  # Use keywords, if forward has one for each column.
    ids: frozenset[str] = frozenset()  # Integer columns that stay integers.
    widened: frozenset[str] = frozenset()  # Scalar columns that become [batch, 1].
    matches_names: bool = True  # Use keywords where the columns name forward's parameters in another order.
    untyped: frozenset[str] = frozenset()  # Columns that differ only in case from one in column_dtypes.
    blurred: frozenset[str] = frozenset()  # Integer columns whose values float32 cannot tell apart.
    masks: tuple[str, ...] = ()  # The padding masks that a batch has.
    asked: tuple[str, ...] = ()  # Those that are no feature, and that forward names.
    keywords: tuple[str, ...] = ()  # The parameters of the features, if there is such a mask.

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A module saved before format version 3 was trained with its features in order, and must keep that.
        vars(self).update({"matches_names": False} | state)

    def is_typed(self, name: str) -> bool:
        return name in self.masks or (name.lower() in self.typed and name not in self.untyped)

    def tensors(self, batch: Batch, floats: torch.dtype) -> list[Any]:
        """Cast and reshape the features, and add the masks. ``floats`` is the module's floating type."""
        shapes = self.shapes or [None] * len(self.columns)
        tensors = []
        for name, shape in zip(self.columns, shapes, strict=True):
            if isinstance(column := batch[name], torch.Tensor):
                dtype = column.dtype if column.is_complex() else torch.int64 if name in self.ids else floats
                column = self.converted(name, column, dtype, shape, "input_shapes")
                column = column[:, None] if name in self.widened and shape is None else column
            elif isinstance(column, Ragged):
                dtype = torch.int64 if name in self.ids else floats
                column = column.with_values(self.converted(name, column.values, dtype, None, "input_shapes"))
            elif is_jagged(column) and torch.is_tensor(column[0]):
                dtype = torch.int64 if name in self.ids else floats
                column = [self.converted(name, row, dtype, None, "input_shapes") for row in column]
            tensors.append(column)
        return [*tensors, *(batch[name] for name in self.asked)]

    def for_module(self, module: nn.Module) -> Inputs:
        """Decide whether this module gets its features by keyword, and which masks it gets."""
        asked = tuple(name for name in asked_masks(module, self.columns) if name in self.masks)
        given = (*self.columns, *asked)
        is_named = self.matches_names and order_by_name(module, given) is not None
        by_name = is_named or (self.by_name and _takes_keywords(module, given))
        parameters = list(_parameters(internals.uncompiled(module))) if asked else []
        others = tuple(name for name in parameters if name not in asked)[: len(self.columns)]
        keywords = others if len(others) == len(self.columns) else ()
        return replace(self, by_name=by_name, asked=asked, keywords=keywords)

    def call(self, module: nn.Module, tensors: Sequence[Any]) -> Any:
        count = len(tensors) - len(self.asked)
        features, masks = tensors[:count], dict(zip(self.asked, tensors[count:], strict=True))
        try:
            if self.by_name or self.keywords:
                names = self.columns if self.by_name else self.keywords
                return module(**dict(zip(names, features, strict=True)), **masks)
            return module(*features, **masks)
        except (TypeError, AttributeError) as error:
            raise_if_jagged(error, dict(zip(self.columns, tensors, strict=False)))
            raise

    def predict(self, module: nn.Module, batch: Batch) -> Any:
        """Call the module on a batch's features, without gradients."""
        with torch.no_grad():
            return self.call(module, self.tensors(batch, float_type(module)))

    def converted(
        self, name: str, column: torch.Tensor, dtype: torch.dtype, shape: Sequence[int] | None, parameter: str
    ) -> torch.Tensor:
        """Cast a feature or label unless the user typed it, and give it its ``shape`` from ``parameter``."""
        if not self.is_typed(name):
            column = cast(name, column, dtype, may_round=name not in self.blurred)
        if shape is None:
            return column
        wanted = row_shape(parameter, name, stored := shape_of(column), shape, self.batch_size)
        return column if wanted == stored and column.ndim else column.reshape(-1, *wanted)


def float_type(module: nn.Module) -> torch.dtype:
    """Return the type of the module's first floating parameter, or float32 if it has none."""
    return next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)


def as_list(outputs: Any, labels: Sequence[str] = ()) -> list[Any]:
    """Return a module's outputs as a list, in the order of the labels if they are a dict by label."""
    if isinstance(outputs, list) and outputs and isinstance(outputs[0], str | bytes):
        return [outputs]  # It has a text for each row.
    if isinstance(outputs, Mapping):
        by_label = labels and all(label in outputs for label in labels)
        return [outputs[label] for label in labels] if by_label else list(outputs.values())
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


def infer_inputs(module: nn.Module, given: Inputs, batch: Batch) -> Inputs:
    """Complete ``given`` with types and shapes in which the module accepts ``batch``.

    Raises:
        ValueError: The batch lacks a feature, or the module runs with none of the candidates.
    """
    if missing := [name for name in (*given.columns, *given.for_module(module).asked) if name not in batch]:
        raise ValueError(f"The batch has the columns {list(batch)}, and lacks the features {missing}.")
    _check_masks(module, given)
    # A jagged column keeps its stored type, also in a batch whose rows happen to make one tensor.
    jagged = {name for name in given.columns if is_jagged(batch[name])}
    typed = given.typed.union(map(str.lower, jagged))
    given = replace(given.for_module(module), typed=typed, untyped=given.untyped - jagged)
    own_rows = len(batch[given.columns[0]])
    with evaluating(module):
        probe = _Probe(module, given, batch, _PROBE_ROWS)
        # A module may have its batch size built in.
        found = probe.search() or _Probe(module, given, batch, (given.batch_size or own_rows,)).search()
    if found is None:
        # A candidate that got as far as the GPU's code may be the right one.
        for error in probe.errors if _is_on_cpu(batch) else ():
            if needs_gpu(error):
                raise ValueError(
                    f"The model needs a GPU, and was run on a CPU. It raised {type(error).__name__}: "
                    f"{str(error).rstrip('.')}. Give the executors GPUs, and set use_gpu=True."
                ) from error
        first = probe.errors[0]
        if isinstance(first, RaggedError):
            raise first
        raise _mismatch_error(first, batch, given.columns) from first
    return found


def asked_masks(module: nn.Module, features: Sequence[str]) -> list[str]:
    """List the features' masks that ``forward`` names, unless it needs those parameters for the features."""
    module = internals.uncompiled(module)
    parameters = _parameters(module)
    masks = [name for name in map(mask_name, features) if name in parameters and name not in features]
    return masks if len(parameters) - len(masks) >= len(features) else []


def _check_masks(module: nn.Module, given: Inputs) -> None:
    is_optional = _parameters(internals.uncompiled(module))
    for name in asked_masks(module, given.columns):
        if name not in given.masks and not is_optional[name]:
            raise ValueError(
                f"forward takes {name}, but the batch has no such mask. Pad the column with pad_to, and "
                "name it in mask_cols if the length is fixed."
            )


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put the module in eval mode, and afterwards give each layer its earlier mode back."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def resized(batch: Batch, rows: int) -> dict[str, Any]:
    """Copy a batch to exactly ``rows`` rows, repeating some if necessary."""
    picked = {}
    for name, column in batch.items():
        positions = [row % len(column) for row in range(rows)]
        picked[name] = (
            column[positions]
            if isinstance(column, torch.Tensor | Ragged)
            else [column[at] for at in positions]
        )
    return picked


class _Probe:
    """Runs a module on candidate ``Inputs``, the most likely first, at each of the batch ``sizes``."""

    def __init__(self, module: nn.Module, given: Inputs, batch: Batch, sizes: Sequence[int]) -> None:
        self.errors: list[Exception] = []
        self._module, self._given, self._sizes = module, given, sizes
        self._batch = {name: batch[name] for name in (*given.columns, *given.asked)}
        self._floats = float_type(module)
        self._integers = [
            name for name in self._batch if _is_integer(_items(batch[name])) and not given.is_typed(name)
        ]
        shapes = given.shapes or [None] * len(given.columns)
        self._scalars = [
            name
            for name, shape in zip(given.columns, shapes, strict=True)
            if shape is None and getattr(batch[name], "ndim", None) == 1
        ]
        # Raise the specific error for a wrong input_shapes now, since the search would swallow it.
        replace(given, ids=frozenset(self._integers)).tensors(self._batch, self._floats)

    def search(self) -> Inputs | None:
        for ids, widened in dict.fromkeys(self._candidates()):
            candidate = replace(self._given, ids=ids, widened=widened)
            if (outputs := self._try(candidate)) is not None:
                return self._keep_integers(candidate, outputs)
        return None

    def _candidates(self) -> list[tuple[frozenset[str], frozenset[str]]]:
        scalars = frozenset(self._scalars)
        numbers = scalars.difference(self._integers)
        traced = frozenset(name for wide in {_NONE, numbers, scalars} for name in self._embedded(wide))
        ids = [traced, *_subsets(self._integers)]
        likely = [(each, wide) for each in ids for wide in (_NONE, scalars - each, scalars)]
        return [*likely, *((traced, wide) for wide in _subsets(self._scalars))]

    def _keep_integers(self, inputs: Inputs, outputs: list[torch.Tensor]) -> Inputs:
        """Prefer integers where the module takes either type, because floats would round large ids."""
        for name in self._integers:
            if name not in inputs.ids and self._batch[name].dtype in (torch.int32, torch.int64):
                exact = replace(inputs, ids=inputs.ids | {name})
                found = self._try(exact)
                if found is not None and (
                    _would_round(_items(self._batch[name]), self._floats) or _alike(found, outputs)
                ):
                    inputs, outputs = exact, found
        return inputs

    def _try(self, inputs: Inputs) -> list[torch.Tensor] | None:
        module, row_shapes = self._fresh(), set()
        try:
            for rows in self._sizes:
                with torch.no_grad(), torch.random.fork_rng(devices=[]):
                    outputs = as_list(inputs.call(module, self._arguments(inputs, rows)))
                outputs = [each for each in outputs if isinstance(each, torch.Tensor)]
                row_shapes.add(tuple(tuple(each.shape[1:]) for each in outputs[:1]))
            if len(row_shapes) > 1:
                raise ValueError(f"the shape of its output, {list(outputs[0].shape)}, has two batch axes")
        except Exception as error:
            # Each traceback holds its tensors, so only the errors that may be reported are kept.
            if not self.errors or (len(self.errors) == 1 and needs_gpu(error)):
                self.errors.append(error)
            return None
        return outputs

    def _arguments(self, inputs: Inputs, rows: int) -> list[Any]:
        batch = resized(self._batch, rows)
        # Cast here, because Inputs would refuse lossy rounding, which must not rule a candidate out.
        floats = {name: batch[name].to(self._floats) for name in self._integers if name not in inputs.ids}
        return inputs.tensors(batch | floats, self._floats)

    def _fresh(self) -> nn.Module:
        """Copy the module if it has lazy layers, which would keep the shape of a failed candidate."""
        # torch cannot copy a lazy buffer.
        buffers = {
            id(each): nn.UninitializedBuffer(each.requires_grad, each.device, each.dtype)  # type: ignore[arg-type]
            for each in filter(is_lazy, self._module.buffers())
        }
        has_lazy = buffers or any(map(is_lazy, self._module.parameters()))
        return copy.deepcopy(self._module, buffers) if has_lazy else self._module

    def _embedded(self, widened: frozenset[str]) -> set[str]:
        """Find the integer columns that reach an embedding, in one call for any number of columns."""
        if not self._integers:
            return set()
        inputs = replace(self._given, widened=widened)
        with torch.inference_mode(False), torch.enable_grad():
            arguments = self._arguments(inputs, self._sizes[0])
            named = zip(inputs.columns, arguments, strict=False)
            tracer = _IdTracer(
                {name: _items(each).requires_grad_() for name, each in named if name in self._integers}
            )
            with suppress(Exception), tracer:
                inputs.call(self._fresh(), arguments)
        return tracer.ids


class _IdTracer(TorchFunctionMode):
    """Lets floats into embeddings, and asks autograd which columns they came from."""

    def __init__(self, columns: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._columns = columns
        self.ids: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TAKING_IDS and (ids := _items(args[0])).requires_grad:
            sources = list(self._columns.values())
            gradients = torch.autograd.grad(ids.sum(), sources, retain_graph=True, allow_unused=True)
            named = zip(self._columns, gradients, strict=True)
            self.ids.update(name for name, gradient in named if gradient is not None and gradient.any())
            zeros = torch.zeros_like(ids, dtype=torch.int64)
            args = (args[0].with_values(zeros) if isinstance(args[0], Ragged) else zeros, *args[1:])
        return func(*args, **(kwargs or {}))


def _subsets(names: Sequence[str]) -> list[frozenset[str]]:
    """List the empty set, the full set, and at most ``_MAX_SUBSETS`` of the sets between them."""
    between = (each for size in range(1, len(names)) for each in itertools.combinations(names, size))
    return [frozenset(each) for each in ((), names, *itertools.islice(between, _MAX_SUBSETS))]


def _alike(these: Sequence[torch.Tensor], those: Sequence[torch.Tensor]) -> bool:
    return all(
        (one.dtype, one.shape) == (other.dtype, other.shape) and torch.allclose(one, other, equal_nan=True)
        for one, other in zip(these, those, strict=True)
    )


def order_by_name(module: nn.Module, columns: Sequence[str]) -> list[str] | None:
    """Return the columns in the order of the parameters of ``forward`` that they name.

    The result is None if they do not all name one, or if passing them by position gives the same call.
    """
    parameters = _parameters(internals.uncompiled(module))  # torch.compile hides the signature.
    is_named = set(columns) <= set(parameters) and len(set(columns)) == len(columns)
    is_complete = all(name in columns for name, is_optional in parameters.items() if not is_optional)
    if not (is_named and is_complete) or list(parameters)[: len(columns)] == list(columns):
        return None
    return [name for name in parameters if name in columns]


def _parameters(module: nn.Module) -> dict[str, bool]:
    """Map the keywords of ``forward``, in order, to whether they have a default."""
    if (schema := getattr(module.forward, "schema", None)) is not None:  # It is TorchScript.
        return {each.name: each.has_default_value() for each in schema.arguments[1:]}
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return {}
    if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        return {}
    named = (each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return {each.name: each.default is not each.empty for each in named}


def _takes_keywords(module: nn.Module, columns: Sequence[str]) -> bool:
    try:
        # A wrapper's (*args, **kwargs) takes any names, and the module inside it may not.
        signature = inspect.signature(module.forward)
        signature.bind(**dict.fromkeys(columns))
    except (TypeError, ValueError):
        return False
    return all(each.kind is not each.VAR_POSITIONAL for each in signature.parameters.values())


def cast(name: str, column: torch.Tensor, dtype: torch.dtype, *, may_round: bool = True) -> torch.Tensor:
    """Cast a column, and raise ``ValueError`` if that would lose information.

    ``may_round`` is false for integers that lie so close together that rounding would merge them.
    """
    if column.dtype == dtype:
        return column
    if not dtype.is_floating_point and column.is_floating_point() and _would_round(column, dtype):
        raise ValueError(f"Column {name!r} is used as whole numbers, such as classes, but holds fractions.")
    if not may_round and _is_integer(column) and _would_round(column, dtype):
        raise ValueError(
            f"Column {name!r} holds integers too large for {dtype}, in which the model takes it: rounding "
            "moves them by over a thousandth of their spread. If they are amounts, subtract an offset. If "
            f"they are ids, let the model take them as they are, with column_dtypes={{{name!r}: 'int64'}}."
        )
    return column.to(dtype)


def _would_round(column: torch.Tensor, dtype: torch.dtype) -> bool:
    return not torch.equal(column.to(dtype).to(column.dtype), column)


def _is_integer(column: Any) -> bool:
    return isinstance(column, torch.Tensor) and not (column.is_floating_point() or column.is_complex())


def blurred_by_float32(dataset: Dataset, names: Iterable[str]) -> frozenset[str]:
    """Find the integer columns that float32 rounds by over a thousandth of their spread."""
    read = (dataset.columns[name] for name in names if name in dataset.columns)  # The others are made.
    wide = [column.name for column in read if column.dtype.kind in "iu" and not column.undecoded]
    first = {name: _items(each) for name, each in dataset.head(_FIRST_ROWS).items()} if wide else {}
    large = [name for name in wide if first[name].dtype.kind != "O" and (abs(first[name]) >= 2**24).any()]
    return frozenset(name for name in large if _is_blurred(dataset, name))


def _is_blurred(dataset: Dataset, name: str) -> bool:
    ranges = None
    for group in range(len(dataset.row_group_rows)):
        for chunk in read_chunks(dataset, group, [name]):
            values = _items(decode(dataset.columns[name], chunk[name], lenient=True))
            if values.dtype.kind != "O":
                ranges = rounding.follow(ranges, pa.array(values.ravel()))
            if ranges == {}:  # The spread is already so large that no later row can matter.
                return False
    return rounding.first_loss(ranges) is not None


def _items(column: Any) -> Any:
    return column.values if isinstance(column, Ragged) else column


def _is_on_cpu(batch: Batch) -> bool:
    return all(column.device.type == "cpu" for column in batch.values() if torch.is_tensor(column))


def is_jagged(column: Any) -> bool:
    """Whether a batch has this column as a list of tensors, because its rows differ in shape."""
    while isinstance(column, list) and column and isinstance(column[0], list):
        column = column[0]
    return isinstance(column, list) and bool(column) and torch.is_tensor(column[0])


def jagged_error(name: str, problem: str) -> RaggedError:
    return RaggedError(
        f"The rows of column {name!r} differ in length, so a batch has them as a list of tensors, and "
        f"{problem}. Pad them with pad_to, or name the column in ragged_cols."
    )


def raise_if_jagged(error: Exception, batch: Batch) -> None:
    """Explain an error of code that took a jagged column for a tensor."""
    if isinstance(error, TypeError | AttributeError) and "list" in str(error):
        for name in (name for name, column in batch.items() if is_jagged(column)):
            raise jagged_error(name, f"the model raised {type(error).__name__}: {error}") from error


def raise_if_mismatch(error: Exception, batch: Batch) -> None:
    """Explain an error about a shape or a type. torch has no class for those, so their text tells."""
    raise_if_jagged(error, batch)
    if not isinstance(error, RuntimeError | ValueError | IndexError) or "does not fit" in str(error):
        return  # The second is `_mismatch_error`'s text, so that error has been explained already.
    if _MISMATCH_WORDS.search(str(error)):
        raise _mismatch_error(error, batch, list(batch)) from error


def _mismatch_error(error: Exception, batch: Batch, columns: Sequence[str]) -> ValueError:
    """Build an error that names the columns, their shapes and the layer that refused them."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [caller for caller in callers if isinstance(caller, nn.Module)]
    where = "It raised"
    if modules and not list(modules[-1].children()):
        layer, width = modules[-1], getattr(modules[-1], "in_features", None)
        where = f"Its layer {layer!r}{f', which takes {batch_shape([width])},' if width else ''} raised"
    return ValueError(
        f"The model does not fit the columns {describe(batch, columns)}. {where} {type(error).__name__}: "
        f"{str(error).rstrip('.')}. Check the columns and their order, input_shapes and column_dtypes."
    )
