"""The Spark ML estimator of a Keras network."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from horovod_spark_ext import extras

with extras.needing("keras", "keras-torch"):
    import keras

from data_loaders.stored_paths import publish
from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import check_monitors, check_schedules, split_callbacks
from horovod_spark_ext.keras.checks import (
    check_metrics_add_up,
    check_no_synchronized_layer,
    check_weights_are_used,
)
from horovod_spark_ext.keras.configs import overrides
from horovod_spark_ext.keras.datamodule import NO_NVTABULAR, NVTabularDataModule
from horovod_spark_ext.keras.inputs import Inputs, Layout, as_tensors, float_dtype
from horovod_spark_ext.keras.model import KerasModel, KerasSaveable
from horovod_spark_ext.keras.optimizers import inner_optimizers, rate_of
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.scorer import Settings
from horovod_spark_ext.keras.training.checkpoints import Destination
from horovod_spark_ext.keras.training.compatibility import layer_kinds, loss_kinds
from horovod_spark_ext.keras.training.replicas import sums_loss
from horovod_spark_ext.keras.training.resume import state_in
from horovod_spark_ext.keras.training.trainer import Evaluator, Trained, Trainer, engine_module
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.batching import WorkerBatches
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.estimator import HorovodEstimator
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.staging.request import PreparedData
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
    _round_steps = staticmethod(math.ceil)
    _evaluation_floatx: str | None = None  # The fit's floatx, which the driver may have changed since.

    checkpoint_callback: Option[Any] = option(
        "A `BestModelCheckpoint` or `ModelCheckpoint`. `fit` returns the model that it saved last. That goes "
        "in the run, and its files also go to its `filepath`, as the driver sees it.",
        default=None,
    )
    backend_env: Option[Mapping[str, str]] = option(
        "Environment variables for the workers. Never saved.",
        checks.dict_of(),
        default={"LIBHDFS_OPTS": "-Xms2048m -Xmx2048m"},
    )

    def get_model_class(self) -> type[KerasModel]:
        """The class that ``fit`` returns. A subclass may name its own."""
        return KerasModel

    def _check_params(self) -> None:
        super()._check_params()
        model = self._network()
        Settings.current()
        split_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        if issubclass(self.getDataModule() or object, NVTabularDataModule):
            raise ValueError(NO_NVTABULAR)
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
        if self.getLossWeights() is not None and self._loss() is None and not overrides(model, "compile"):
            raise ValueError(
                "loss_weights would have no effect, since there is no loss to weight. Pass loss=, or apply "
                "the weights in the model's own code."
            )

    def _loss(self) -> Any:
        return getattr(self._network(), "loss", None) if self.getLoss() is None else self.getLoss()

    def _sums_loss(self) -> bool:
        return sums_loss(self._loss())

    def _learning_rate(self) -> float | None:
        optimizer = self.getOptimizer() or getattr(self._network(), "optimizer", None)
        if isinstance(optimizer, str):
            with keras.saving.custom_object_scope(self.getCustomObjects()):
                optimizer = keras.optimizers.get(optimizer)
        inner = inner_optimizers(optimizer)
        return rate_of(inner[0]) if len(inner) == 1 else None

    def _run_signature(self) -> dict[str, str]:
        kinds = {"loss": loss_kinds(self._loss()), "layers": layer_kinds(self._network())}
        return super()._run_signature() | kinds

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
        return [Trainer.__module__, engine_module(keras.config.backend())]

    def _recipe(self, job: Job) -> Recipe:
        given = self._given(*_FOR_COMPILE)
        if "metrics" in given and not isinstance(given["metrics"], list | tuple | dict):
            given["metrics"] = [given["metrics"]]
        return Recipe.of(self._network(), given, self.getCustomObjects(), job.backward_passes_per_step)

    def _evaluator(self, job: Job, sample: Sample | None) -> Evaluator:
        self._check_loss("evaluate", "test_step")
        recipe = self._recipe(job)
        if sample is not None and job.reader_options.size > 1:
            with recipe.archive.scope():
                copy = recipe.compiled()
                check_metrics_add_up(copy, self._layout(copy, job)(sample))
        settings = Settings.current(self._evaluation_floatx)
        return Evaluator(
            settings, pickling.dump_payload(recipe), self.getInputShapes(), self.getLabelShapes()
        )

    def _layout(self, model: Any, job: Job) -> Layout:
        return Layout(model, job, self.getInputShapes(), self.getLabelShapes())

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        model, recipe = self._network(), self._recipe(job)
        others, selector = split_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        validates = job.reader_options.val is not None
        check_monitors([*others, *filter(None, [selector])], None, validates=validates)
        callbacks = archive.dumps((others, selector), model, refers=True, optimizer=self.getOptimizer())

        # Whatever would fail on the workers, or when the first epoch is saved, fails here on a copy.
        copy = recipe.compiled()
        # A summed loss steps as a scaled rate would, and Horovod's programs pass that rate as initial_lr.
        factors = 1, job.lr_scale, job.reader_options.size if self._sums_loss() else 1
        check_schedules(archive.loads(callbacks, copy)[0], copy, factors)
        if job.reader_options.size > 1:
            check_no_synchronized_layer(model)
        if sample is not None:
            self._try_on(sample, copy, job, recipe)
        return Trainer(
            Settings.current(),
            pickling.dump_payload(recipe),
            self.getInputShapes(),
            self.getLabelShapes(),
            callbacks,
            self.getTensorflowDatasetPrefetchBufferSize(),
            Destination.of(selector),
            _destinations(others),
            isinstance(self._batching(job.run), WorkerBatches),
        )

    def _try_on(self, sample: Sample, copy: Any, job: Job, recipe: Recipe) -> None:
        with recipe.archive.scope():
            batch = self._layout(copy, job)(sample)
            if job.reader_options.size > 1:
                check_metrics_add_up(copy, batch)
            if job.sample_weight_col is not None:
                check_weights_are_used(copy, batch, job.sample_weight_col)
        if not self._network().built:
            Archive.of(copy, recipe.archive.objects).load(compile=False)
        if job.mixed_precision is not None:
            Precision(copy, job.mixed_precision, as_tensors(batch[0]))

    def _fitted(self, job: Job, data: PreparedData, outcome: Outcome, sample: Sample | None) -> KerasModel:
        others, selector = split_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        for each in _destinations(others).values():
            each.fetch_copies(job.run, outcome.trained.copies)
        if (destination := Destination.of(selector)) is not None:
            destination.fetch(job.run, outcome.trained.waiting)
        return super()._fitted(job, data, outcome, sample)

    def _model_params(self, outcome: Outcome) -> dict[str, Any]:
        trained: Trained = outcome.trained
        return {
            "model": trained.archive.load(),
            "custom_objects": {**trained.archive.objects, **self.getCustomObjects()},
            "_floatx": keras.config.floatx(),
        }


def _destinations(callbacks: Sequence[Any]) -> dict[int, Destination]:
    return {
        index: destination
        for index, each in enumerate(callbacks)
        if isinstance(each, keras.callbacks.ModelCheckpoint) and (destination := Destination.of(each))
    }


publish(__name__)
