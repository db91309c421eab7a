"""The Spark ML estimator of a Keras network."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from horovod_spark_ext import extras

with extras.needing("keras", "keras-torch"):
    import keras

from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.checkpoints import state_in
from horovod_spark_ext.keras.datamodule import NVTabularDataModule
from horovod_spark_ext.keras.evaluator import Evaluator
from horovod_spark_ext.keras.inputs import Inputs, float_dtype
from horovod_spark_ext.keras.layout import Layout, as_tensors
from horovod_spark_ext.keras.model import KerasModel
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.recipe import Recipe, overrides
from horovod_spark_ext.keras.saving import KerasSaveable
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.keras.trainer import Trainer
from horovod_spark_ext.keras.user_callbacks import sort_callbacks, start_schedules
from horovod_spark_ext.launch import payload
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.estimator import HorovodEstimator
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.stores.redaction import is_secret_variable
from horovod_spark_ext.training.job import Job, Outcome

__all__ = ["KerasEstimator", "KerasModel"]

_FOR_COMPILE = ("optimizer", "loss", "loss_weights", "metrics")


class KerasEstimator(KerasSaveable, HorovodEstimator[KerasModel]):
    """Trains a copy of a Keras 3 model on a DataFrame, with Keras's own ``fit`` on each worker.

    ``optimizer``, ``loss``, ``loss_weights`` and ``metrics`` are as in ``compile``. Where one is absent, a
    compiled model's own is used.
    """

    _framework = "keras"
    _run_stem = "keras"
    _checkpoint_suffix = ".keras"
    _round_steps = math.ceil
    _evaluation_floatx: str | None = None  # That of the fit, whatever the driver's is by now.

    checkpoint_callback: Option[Any] = option(
        "A `BestModelCheckpoint` or `ModelCheckpoint`. `fit` returns the model that it saved last. Its file "
        "goes in the run, whatever its `filepath`.",
        default=None,
    )
    backend_env: Option[Mapping[str, str]] = option(
        "Environment variables for the workers.",
        checks.dict_of(),
        default={"LIBHDFS_OPTS": "-Xms2048m -Xmx2048m"},
    )

    def get_model_class(self) -> type[KerasModel]:
        """The class that ``fit`` returns. A subclass may name its own."""
        return KerasModel

    def _saved_values(self) -> dict[str, Any]:
        values, env = super()._saved_values(), self.getBackendEnv()
        if secrets := sorted(filter(is_secret_variable, env)):
            warnings.warn(f"backend_env is saved without {secrets}. Set them again after load.", stacklevel=4)
            values["backend_env"] = {name: env[name] for name in env if name not in secrets}
        return values

    def _check_params(self) -> None:
        super()._check_params()
        model = self._network()
        Settings.current()
        sort_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        if issubclass(self.getDataModule() or object, NVTabularDataModule):
            raise NVTabularDataModule.refusal()
        optimizer = self.getOptimizer()
        if optimizer is None and not model.compiled:
            raise ValueError("KerasEstimator needs an optimizer. Pass optimizer=, or compile the model.")
        if not isinstance(optimizer, keras.Optimizer | str | None):
            checks.refuse("optimizer", "a Keras 3 optimizer or its name, such as 'adam'", optimizer)
        self._check_loss("KerasEstimator", "train_step")
        if self.getDataModule() is None:
            Inputs(model, self.getFeatureCols(), None)

    def _check_loss(self, caller: str, step: str) -> None:
        model = self._network()
        has_own_loss = model.compiled or overrides(model, step) or overrides(model, "compute_loss")
        if self.getLoss() is None and not has_own_loss:
            raise ValueError(f"{caller} needs a loss. Pass loss=, or compile the model.")

    def _without_effect(self) -> dict[str, str]:
        reasons = super()._without_effect()
        if keras.config.backend() != "tensorflow":
            reasons["tensorflow_dataset_prefetch_buffer_size"] = "only the TensorFlow back end uses tf.data"
        return reasons

    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        state: Mapping[str, Any] = state_in(checkpoint).get("course", {"format_version": None})
        return state

    def _float_dtype(self) -> str:
        return "float64" if self._evaluation_floatx == "float64" else float_dtype(self._network())

    def _tensor_library(self) -> str:
        return str(keras.config.backend())

    def _worker_env(self) -> dict[str, str]:
        return {**self.getBackendEnv(), "KERAS_BACKEND": keras.config.backend()}

    def _worker_modules(self) -> list[str]:
        return [Trainer.__module__, f"horovod_spark_ext.keras.{keras.config.backend()}_engine"]

    def _recipe(self, job: Job) -> Recipe:
        given = self._given(*_FOR_COMPILE)
        if "metrics" in given and not isinstance(given["metrics"], list | tuple | dict):
            given["metrics"] = [given["metrics"]]
        return Recipe.of(self._network(), given, self.getCustomObjects(), job.backward_passes_per_step)

    def _evaluator(self, job: Job, sample: Sample | None) -> Evaluator:
        self._check_loss("evaluate", "test_step")
        recipe, settings = payload.dumps(self._recipe(job)), Settings.current(self._evaluation_floatx)
        return Evaluator(settings, recipe, self.getInputShapes(), self.getLabelShapes())

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        model, recipe = self._network(), self._recipe(job)
        callbacks = archive.dumps(sort_callbacks(self.getCallbacks(), self.getCheckpointCallback()), model)

        # Whatever would fail on the workers, or when the first epoch is saved, fails here on a copy.
        copy = recipe.compiled()
        start_schedules(archive.loads(callbacks, copy)[0], copy, job.lr_scale, warn=True)
        if sample is not None:
            with keras.saving.custom_object_scope(dict(recipe.archive.objects)):
                x = Layout(copy, job, self.getInputShapes(), self.getLabelShapes())(sample)[0]
            if not model.built:
                Archive.of(copy, recipe.archive.objects).load(compile=False)
            if job.mixed_precision is not None:
                Precision(copy, job.mixed_precision, as_tensors(x))
        return Trainer(
            Settings.current(),
            payload.dumps(recipe),
            callbacks,
            self.getInputShapes(),
            self.getLabelShapes(),
            self.getTensorflowDatasetPrefetchBufferSize(),
        )

    def _model_params(self, outcome: Outcome) -> dict[str, Any]:
        trained: Archive = outcome.trained
        return {
            "model": trained.load(),
            "custom_objects": {**trained.objects, **self.getCustomObjects()},
            "_floatx": keras.config.floatx(),
        }
