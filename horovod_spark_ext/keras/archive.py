"""A network as the bytes of a ``.keras`` file, and Keras's other objects as pickles."""

from __future__ import annotations

import functools
import io
import json
import pickle
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

# Within it, a layer that a config names twice is made once. Keras has no public name for it.
from keras.src.saving.serialization_lib import ObjectSharingScope

from horovod_spark_ext.keras import compiling
from horovod_spark_ext.keras.compat import mend_variables
from horovod_spark_ext.keras.configs import (
    check_attributes,
    check_layers,
    completed_configs,
    freeze,
    freeze_weights,
    frozen_weights,
    is_subclassed,
    layers_in,
    named_objects,
    overrides,
)
from horovod_spark_ext.keras.optimizers import averaged_optimizers
from horovod_spark_ext.runs.record import check_version
from horovod_spark_ext.runtime import pickling

_OMITTED = "horovod_spark_ext.layers.json"
_COMPILED = "horovod_spark_ext.compile.pkl"
_BY_CONFIG = (keras.Optimizer, keras.Loss, keras.Metric)

mend_variables()  # Here, because every process that saves a model imports this module.


@dataclass(frozen=True)
class Archive:
    data: bytes = field(repr=False)
    objects: Mapping[str, Any]

    @classmethod
    def of(
        cls, model: Any, custom_objects: Mapping[str, Any] | None = None, *, check: bool = True
    ) -> Archive:
        """``custom_objects`` adds what cannot be found in ``model``, such as a loss given by its name.

        ``check`` loads the archive if there is a doubt that it gives the same model.
        """
        with _local_file() as path, saveable(model) as found:
            with _needing_config(f"the model {model.name!r}"), _unbuilt_allowed(model):
                keras.saving.save_model(model, path)
            data = path.read_bytes()
        config = read_member(data, "config.json") or b""
        used = {name: each for name, each in found.items() if json.dumps(name).encode() in config}
        # The model's own policy turns loss scaling on. A subclassed model's config has no word of its layers.
        omitted = {
            "dtype_policy": model.dtype_policy.name,
            "trainable": [layer.trainable for layer in layers_in(model)],
            "frozen_weights": frozen_weights(model),
        }
        members = {_OMITTED: json.dumps(omitted).encode()}
        if state := compiling.state_of(model, functools.partial(dumps, model=model, refers=True)):
            members[_COMPILED] = pickle.dumps(state)
        archive = cls(with_members(data, members), {**(custom_objects or {}), **used})
        if check and any(map(is_subclassed, layers_in(model))):
            with _needing_config(f"the model {model.name!r}", ValueError):
                rebuilt = archive.load(compile=False)
            check_layers(model, rebuilt)
        return archive

    def load(self, *, compile: bool = True) -> Any:
        omitted = json.loads(read_member(self.data, _OMITTED) or b"")
        with _local_file(self.data) as path, _dtype_policy(omitted["dtype_policy"]):
            # The archive comes with pickles, so there is nothing left for safe mode to guard.
            load = functools.partial(keras.saving.load_model, path, dict(self.objects), safe_mode=False)
            frozen, state = omitted.get("frozen_weights", []), self._compile_state()
            if all(omitted["trainable"]) and not frozen and state is None:
                return load(compile=compile)
            model = load(compile=False) if state is None else self._load_with_data(path, state)
            freeze(model, omitted["trainable"])
            freeze_weights(model, frozen)
            # Only now does the optimizer get the variables that the saved one had.
            if compile and self._compile_again(model) and model.built:
                model.load_weights(path)
            return model

    def _load_with_data(self, path: Path, state: Mapping[str, Any]) -> Any:
        """Building calls the model, which may read what its ``compile`` has set. So that comes first."""
        config = json.loads(read_member(self.data, "config.json") or b"")
        build_config = config.pop("build_config", None)
        with ObjectSharingScope():
            model = _from_config(config | {"compile_config": None}, self.objects)
        compiling.restore_data(model, state, functools.partial(loads, model=model))
        if build_config and not model.built:
            with keras.saving.custom_object_scope(dict(self.objects)):
                model.build_from_config(build_config)
            model.built = True
            # Building may have made more layers, and overwritten attributes.
            compiling.restore_data(model, state, functools.partial(loads, model=model))
        if model.built:
            model.load_weights(path)
        return model

    def compile(self, model: Any, inherited: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Compile a loaded ``model`` with ``given``, and otherwise as the saved one was."""
        unpickle = functools.partial(loads, model=model)
        compiling.compile_copy(model, inherited, given, self._compile_state(), unpickle)

    def _compile_again(self, model: Any) -> bool:
        """Returns whether the model can then take the saved optimizer's variables."""
        config = self._compile_config()
        with keras.saving.custom_object_scope(dict(self.objects)):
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
        check_version("The saved Keras model", state["format_version"], compiling.FORMAT_VERSION)
        return state

    def undated(self) -> Archive:
        """Without the times of saving, so that the same model gives the same bytes."""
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
        return dict(_from_config(self._compile_config(), self.objects))

    def _compile_config(self) -> dict[str, Any]:
        return json.loads(read_member(self.data, "config.json") or b"{}").get("compile_config") or {}


@contextmanager
def saveable(model: Any) -> Iterator[dict[str, Any]]:
    """Within the block Keras can save ``model`` faithfully. Yields the custom objects for loading it."""
    with named_objects(model) as objects, completed_configs(model):
        yield objects


def read_member(data: bytes, name: str) -> bytes | None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.read(name) if name in archive.namelist() else None


def read_members(data: bytes, prefix: str) -> list[bytes]:
    """Those whose names begin with ``prefix``, in the order in which they were added."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return [archive.read(name) for name in archive.namelist() if name.startswith(prefix)]


def pack_arrays(arrays: Mapping[str, Any]) -> bytes:
    """An ``.npz`` file. It has no bfloat16, which float32 holds exactly."""
    plain = {name: np.asarray(each) for name, each in arrays.items()}
    wide = {name: each.astype("float32") for name, each in plain.items() if each.dtype.name == "bfloat16"}
    buffer = io.BytesIO()
    members: dict[str, Any] = plain | wide
    np.savez(buffer, **members)
    return buffer.getvalue()


def unpack_arrays(data: bytes) -> dict[str, Any]:
    with np.load(io.BytesIO(data)) as arrays:
        return dict(arrays)


def with_members(data: bytes, members: Mapping[str, bytes]) -> bytes:
    """The ``.keras`` file with more members, which Keras passes over."""
    buffer = io.BytesIO(data)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def load_weights(model: Any, data: bytes) -> None:
    """Give ``model`` and its optimizer the variables in a ``.keras`` file."""
    with _local_file(data) as path:
        model.load_weights(path)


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
    """Keras's own pickling forgets custom objects."""

    def __init__(self, file: io.BytesIO, references: Mapping[int, Any]) -> None:
        super().__init__(file)
        self._references = references

    def persistent_id(self, obj: Any) -> Any:
        return None if obj is None or isinstance(obj, str) else self._references.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, keras.Model):
            return Archive.load, (Archive.of(obj),)
        if isinstance(obj, _BY_CONFIG):
            with named_objects(obj) as objects, _needing_config(type(obj).__name__):
                config = keras.saving.serialize_keras_object(obj)
                check_attributes(obj, _from_config(config, objects))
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
def _unbuilt_allowed(model: Any) -> Iterator[None]:
    with nullcontext() if model.built else warnings.catch_warnings():
        if not model.built:
            warnings.filterwarnings("ignore", "You are saving a model that has not yet been built")
        yield


@contextmanager
def _dtype_policy(name: str) -> Iterator[None]:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)  # For this thread only.
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


@contextmanager
def _local_file(data: bytes | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as folder:
        path = Path(folder, "model.keras")
        if data is not None:
            path.write_bytes(data)
        yield path
