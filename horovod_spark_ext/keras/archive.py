"""Stores a network as the bytes of a ``.keras`` file, and Keras's other objects as pickles.

Of a model with a ``compile`` of its own, Keras saves only what reaches Keras's ``compile``. Whatever the
method kept for itself, such as a loss's weight or a second optimizer, is found among the attributes of the
model and of the user's layers. That is the archive's "compile state".

Saved pickles name ``Archive``, its attributes, its ``load`` and ``_from_config``, so those names must stay.
"""

from __future__ import annotations

import functools
import inspect
import io
import json
import pickle
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from horovod_spark_ext.keras import configs, internals
from horovod_spark_ext.keras.configs import is_users, layers_in, named_parameters, overrides
from horovod_spark_ext.keras.optimizers import averaged_optimizers
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.runtime import pickling

_OMITTED = "horovod_spark_ext.layers.json"
_COMPILED = "horovod_spark_ext.compile.pkl"
_COMPILE_STATE_VERSION = 1
_BY_CONFIG = (keras.Optimizer, keras.Loss, keras.Metric)
_DATA = (str, bytes, int, float, type(None), np.ndarray, np.generic)
_SETTINGS = (*_DATA, keras.Optimizer, keras.Loss, keras.optimizers.schedules.LearningRateSchedule)
_TRACKED = (keras.Layer, keras.Variable, keras.random.SeedGenerator, keras.callbacks.Callback)

internals.mend_variables()  # Here, because every process that saves a model imports this module.


@dataclass(frozen=True)
class Archive:
    """The bytes of a ``.keras`` file, and the custom objects that loading it needs."""

    data: bytes = field(repr=False)
    objects: Mapping[str, Any]

    @classmethod
    def of(
        cls, model: Any, custom_objects: Mapping[str, Any] | None = None, *, check: bool = True
    ) -> Archive:
        """Save ``model``. ``custom_objects`` adds what it does not hold, such as a loss given by name.

        With ``check``, a subclassed model is loaded again, and refused if it comes back with other layers.
        """
        with local_file() as path, configs.saveable(model) as found, ExitStack() as undo:
            if not model.built:
                undo.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
            with _needing_config(f"the model {model.name!r}"):
                keras.saving.save_model(model, path)
            data = path.read_bytes()
        config = read_member(data, "config.json") or b""
        used = {name: each for name, each in found.items() if json.dumps(name).encode() in config}
        # Keras saves neither the model's policy, which turns loss scaling on, nor all that is frozen.
        omitted = {
            "dtype_policy": model.dtype_policy.name,
            "trainable": [layer.trainable for layer in layers_in(model)],
            "frozen_weights": configs.frozen_weights(model),
        }
        members = {_OMITTED: json.dumps(omitted).encode()}
        if state := _compile_state_of(model):
            members[_COMPILED] = pickle.dumps(state)
        archive = cls(with_members(data, members), {**(custom_objects or {}), **used})
        if check and any(map(configs.is_subclassed, layers_in(model))):
            with _needing_config(f"the model {model.name!r}", ValueError):
                rebuilt = archive.load(compile=False)
            configs.check_layers(model, rebuilt)
        return archive

    def load(self, *, compile: bool = True) -> Any:
        """Make a new model. With ``compile`` it has the saved optimizer, losses and metrics too."""
        omitted = json.loads(read_member(self.data, _OMITTED) or b"")
        with local_file(self.data) as path, ExitStack() as undo:
            undo.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
            keras.config.set_dtype_policy(omitted["dtype_policy"])  # For this thread only.
            # The archive comes with pickles, so there is nothing left for safe mode to guard.
            load = functools.partial(keras.saving.load_model, path, dict(self.objects), safe_mode=False)
            frozen, state = omitted.get("frozen_weights", []), self._compile_state()
            if all(omitted["trainable"]) and not frozen and state is None:
                return load(compile=compile)
            model = load(compile=False) if state is None else self._load_with_data(path, state)
            configs.freeze(model, omitted["trainable"], frozen)
            # The optimizer is built for the trainable weights, so its state is loaded after freezing.
            if compile and self._compile_again(model) and model.built:
                model.load_weights(path)
            return model

    def scope(self) -> Any:
        """A context in which Keras finds this archive's custom objects by name."""
        return keras.saving.custom_object_scope(dict(self.objects))

    def _load_with_data(self, path: Path, state: Mapping[str, Any]) -> Any:
        """Load a model whose ``call``, which building runs, may read what its ``compile`` has set."""
        config = self._config()
        build_config = config.pop("build_config", None)
        with internals.sharing_objects():
            model = _from_config(config | {"compile_config": None}, self.objects)
        _restore_data(model, state)
        if build_config and not model.built:
            with self.scope():
                model.build_from_config(build_config)
            model.built = True
            # Building may have made more layers, and overwritten attributes.
            _restore_data(model, state)
        if model.built:
            model.load_weights(path)
        return model

    def compile(self, model: Any, inherited: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Compile a loaded ``model`` with ``given``, and otherwise as the saved one was.

        ``inherited`` is what reached Keras's ``compile`` in the saved model.
        """
        if not overrides(model, "compile"):
            model.compile(**{**inherited, **given})
            return
        state = self._compile_state()
        signature, parameters = inspect.signature(model.compile), named_parameters(model.compile)
        takes_more = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        kept = {}
        if state is not None:
            inherited = {**inherited, "optimizer": loads(state["optimizer"], model)}
            model.optimizer = inherited["optimizer"]  # An attribute may refer to it.
            kept = {name.lstrip("_"): data for index, name, data, *_ in state["attributes"] if not index}
            kept.pop("optimizer", None)
        arguments = {name: value for name, value in inherited.items() if takes_more or name in parameters}
        arguments |= {name: loads(kept[name], model) for name in parameters if name in kept}
        arguments |= given
        is_known = state is None or all(name in arguments for name in parameters)
        with internals.unlocked(model):  # The original may have been compiled before it was built.
            try:
                signature.bind(**arguments)
            except TypeError as error:
                if given or state is None:
                    raise ValueError(
                        f"{type(model).__name__}.compile cannot be called with {sorted(arguments)}: {error}. "
                        "Compile the model yourself, and leave optimizer, loss, loss_weights and metrics out "
                        "of the estimator."
                    ) from error
            else:
                restore_weights = configs.snapshot([] if state is None else model.weights)
                model.compile(**arguments)
                restore_weights()  # The method may have set one from an argument's default.
            if state is not None:
                prefers_saved = not (given and is_known)
                _restore_attributes(model, {**inherited, **given}, given, state, prefers_saved=prefers_saved)

    def _compile_again(self, model: Any) -> bool:
        """Compile a loaded model, and return whether it can take the saved optimizer's variables."""
        config = self._config().get("compile_config")
        with self.scope():
            if self._compile_state() is None or overrides(model, "compile_from_config"):
                if config:
                    model.compile_from_config(config)
                return bool(config)
            self.compile(model, self.compile_arguments(), {})
        # Only a custom train_step knows whose variables each of several optimizers has.
        if is_single := model.built and averaged_optimizers(model) == [model.optimizer]:
            model.optimizer.build(model.trainable_variables)
        return bool(is_single)

    def _compile_state(self) -> dict[str, Any] | None:
        if (data := read_member(self.data, _COMPILED)) is None:
            return None
        state: dict[str, Any] = pickle.loads(data)
        check_version("The saved Keras model", state["format_version"], _COMPILE_STATE_VERSION)
        return state

    def undated(self) -> Archive:
        """A copy without the times of saving, so that the same model gives the same bytes."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(io.BytesIO(self.data)) as dated, zipfile.ZipFile(buffer, "w") as undated:
            for name in dated.namelist():
                content = dated.read(name)
                if name == "metadata.json":
                    content = json.dumps(json.loads(content) | {"date_saved": ""}).encode()
                undated.writestr(zipfile.ZipInfo(name), content)
        return Archive(buffer.getvalue(), self.objects)

    def compile_arguments(self) -> dict[str, Any]:
        """New objects for what the model was compiled with. Empty if it was not."""
        return dict(_from_config(self._config().get("compile_config") or {}, self.objects))

    def _config(self) -> Any:
        return json.loads(read_member(self.data, "config.json") or b"{}")


def _compile_state_of(model: Any) -> dict[str, Any] | None:
    """What a model's own ``compile`` has set, as plain data and pickles. None if it has no such method."""
    if not model.compiled or not overrides(model, "compile"):
        return None
    attributes, layers = [], layers_in(model)
    for index, layer in enumerate(layers):
        for name, tracked in internals.user_attributes(layer) if is_users(type(layer)) else ():
            value = _untracked(tracked)
            leaves = keras.tree.flatten(value)
            if not leaves or any(isinstance(each, _TRACKED) for each in leaves):
                continue
            is_argument = layer is model and name.lstrip("_") in named_parameters(model.compile)
            try:
                pickled = dumps(value, model, refers=True)
            except Exception:
                if is_argument:
                    raise
                continue  # Such as a lock or an open file, which the copy's constructor makes again.
            # Data is restored before the copy is built. A setting may replace what its `compile` makes.
            is_data = all(isinstance(each, _DATA) for each in leaves) or bool(keras.ops.is_tensor(value))
            is_setting = is_data or is_argument or all(isinstance(each, _SETTINGS) for each in leaves)
            attributes.append((index, name, pickled, is_data, is_setting))
    # These two are pickled whole, since the attributes refer to the model's optimizer and not to a copy.
    inner = {
        index: dumps(internals.compile_arguments(each), model)
        for index, each in enumerate(layers)
        if index and getattr(each, "compiled", False)
    }
    optimizer = dumps(model.optimizer, model)  # The method may have set it after Keras's compile.
    return {
        "format_version": _COMPILE_STATE_VERSION,
        "layers": len(layers),
        "attributes": attributes,
        "optimizer": optimizer,
        "inner": inner,
    }


def _restore_data(model: Any, state: Mapping[str, Any]) -> None:
    """Give a copy the numbers and texts in ``state``, since its ``call`` may read them."""
    layers = layers_in(model)
    for index, name, pickled, is_data, _ in state["attributes"]:
        # Until it is built, the copy may lack layers, and the places of the others are then not known.
        if is_data and (not index or len(layers) == state["layers"]):
            setattr(layers[index], name, loads(pickled, model))


def _restore_attributes(
    model: Any,
    arguments: Mapping[str, Any],
    given: Mapping[str, Any],
    state: Mapping[str, Any],
    *,
    prefers_saved: bool,
) -> None:
    """Set the original's attributes. With ``prefers_saved`` they replace what ``compile`` just made."""
    layers, given_ids = layers_in(model), {id(each) for each in keras.tree.flatten(dict(given))}
    if prefers_saved:
        # A model's own get_compile_config may add arguments that Keras does not know.
        accepted = inspect.signature(keras.Model.compile).parameters
        keras.Model.compile(model, **{name: each for name, each in arguments.items() if name in accepted})
        for index, pickled in state["inner"].items():
            if not (given and layers[index].compiled):
                keras.Model.compile(layers[index], **loads(pickled, model))
    for index, name, pickled, _, is_setting in state["attributes"]:
        present = getattr(layers[index], name, None)
        is_given = name.lstrip("_") in given or any(id(x) in given_ids for x in keras.tree.flatten(present))
        is_argument = not index and name.lstrip("_") in named_parameters(model.compile)
        has_metric = any(isinstance(each, keras.Metric) for each in keras.tree.flatten(present))
        if present is None or (
            is_setting and (prefers_saved or is_argument) and not is_given and not has_metric
        ):
            setattr(layers[index], name, loads(pickled, model))


def _untracked(value: Any) -> Any:
    """``value`` in plain containers. Keras wraps them in classes that refer to the whole model."""
    if isinstance(value, dict) and type(value).__module__.startswith(("keras.", "tensorflow.")):
        return {key: _untracked(each) for key, each in value.items()}
    for kind in (list, set, tuple):
        if isinstance(value, kind) and not hasattr(value, "_fields"):
            return kind(map(_untracked, value))
    return value


def read_member(data: bytes, name: str) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.read(name) if name in archive.namelist() else None


def read_members(data: bytes, prefix: str) -> list[bytes]:
    """The members whose names begin with ``prefix``, in the order in which they were added."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [archive.read(name) for name in archive.namelist() if name.startswith(prefix)]


def pack_arrays(arrays: Mapping[str, Any]) -> bytes:
    """The bytes of an ``.npz`` file. That format has no bfloat16, which float32 holds exactly."""
    plain: dict[str, Any] = {name: np.asarray(each) for name, each in arrays.items()}
    wide = {name: each.astype("float32") for name, each in plain.items() if each.dtype.name == "bfloat16"}
    buffer = io.BytesIO()
    np.savez(buffer, **(plain | wide))
    return buffer.getvalue()


def unpack_arrays(data: bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)


def with_members(data: bytes, members: Mapping[str, bytes]) -> bytes:
    """The ``.keras`` file with more members, which Keras ignores."""
    buffer = io.BytesIO(data)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def dumps(value: Any, model: Any, *, refers: bool = False, optimizer: Any = None) -> bytes:
    """Pickle ``value``. Where it refers to ``model``, ``loads`` puts the model that it is given.

    With ``refers`` that also holds for the model's layers and weights, and for its optimizer, for which
    ``optimizer`` may stand. A change to a copy of one of those would have no effect on training.
    """
    references: dict[int, Any] = {}
    if refers:
        references = {id(each): ("weight", index) for index, each in enumerate(model.weights)}
        references |= {id(each): ("layer", index) for index, each in enumerate(layers_in(model))}
        references |= {id(each): "optimizer" for each in (getattr(model, "optimizer", None), optimizer)}
    buffer = io.BytesIO()
    _Pickler(buffer, references | {id(model): "model"}).dump(value)
    return buffer.getvalue()


def loads(data: bytes, model: Any) -> Any:
    return _Unpickler(io.BytesIO(data), model).load()


class _Pickler(pickling.Pickler):
    """Pickles Keras's objects with their custom objects, which Keras's own pickling leaves out."""

    def __init__(self, file: io.BytesIO, references: Mapping[int, Any]) -> None:
        super().__init__(file)
        self._references = references

    def persistent_id(self, obj: Any) -> Any:
        return None if obj is None or isinstance(obj, str) else self._references.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, keras.Model):
            return Archive.load, (Archive.of(obj),)
        if isinstance(obj, _BY_CONFIG):
            with configs.named_objects(obj) as objects, _needing_config(type(obj).__name__):
                config = keras.saving.serialize_keras_object(obj)
                configs.check_attributes(obj, _from_config(config, objects))
            return _from_config, (config, objects)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, model: Any) -> None:
        super().__init__(file)
        self._model = model

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, str):
            return self._model.optimizer if pid == "optimizer" else self._model
        kind, index = pid
        return (self._model.weights if kind == "weight" else layers_in(self._model))[index]


def _from_config(config: Any, objects: Mapping[str, Any]) -> Any:
    return keras.saving.deserialize_keras_object(config, dict(objects), safe_mode=False)


@contextmanager
def _needing_config(what: str, *more: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (NotImplementedError, TypeError, *more)
    try:
        yield
    except kinds as error:
        raise ValueError(
            f"Keras objects travel in the .keras format, and Keras cannot rebuild {what} from it. Give each "
            f"custom class a get_config() that returns the arguments of its constructor. The cause: {error}"
        ) from error


@contextmanager
def local_file(data: bytes | None = None) -> Iterator[Path]:
    """A temporary ``.keras`` path that holds ``data``, if any. Keras saves and loads only by path."""
    with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as folder:
        path = Path(folder, "model.keras")
        if data is not None:
            path.write_bytes(data)
        yield path
