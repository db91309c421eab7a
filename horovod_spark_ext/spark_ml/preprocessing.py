"""Decides what ``transform`` does about the preprocessing that a fit had: run it, skip it, or refuse."""

from __future__ import annotations

from data_loaders import Transformation
from horovod_spark_ext.spark_ml import evaluation, own_loaders
from horovod_spark_ext.spark_ml.model_params import ModelParams
from horovod_spark_ext.training.job import Job


class Preprocessing(ModelParams):
    _untried = evaluation.Surroundings()  # The job of a fit whose own loader has not been tried yet.

    def _validation_batches(self, job: Job) -> own_loaders.Batches:
        """The job's validation batches as the user's loader hands them out, each with features by name."""
        raise NotImplementedError(f"{type(self).__name__} cannot run a loader on the driver.")

    def _try_loader(self) -> None:
        if (job := self._untried.get("job")) is not None:
            self._untried = evaluation.Surroundings()
            self._set(_loader_changes=own_loaders.changes_features(job, self._validation_batches))

    def _preprocessing(self) -> str | None:
        """What stood between the frame's features and the network in the fit, in words, if anything did."""
        self._try_loader()
        changes, loaders = self.getOrDefault("_loader_changes"), evaluation.own_loaders(self)
        if changes:
            return f"a {loaders[0]} that changes the features"
        given = self._transformation() or Transformation()
        edited = {edit[0] for edit in given.edit_fields or ()}
        if given.row_fn or given.batch_fn or edited.intersection(self.getFeatureColumns()):
            return "a transformation"
        return f"a {loaders[0]} that may change the features" if loaders and changes is None else None

    def _applied_transformation(self) -> Transformation | None:
        """What ``transform`` runs first. Raises if the network would get other features than in the fit."""
        choice, preprocessing = self.getApplyTransformations(), self._preprocessing()
        as_they_are = "setApplyTransformations(False) if the frame's features are ready for the network"
        if choice is not False and self.getOrDefault("_loader_changes"):
            raise ValueError(
                f"The model was trained with {preprocessing}, which transform cannot run. Make that change "
                "in the estimator's batch_transformation_fn and pass apply_transformations=True, or call "
                f"{as_they_are}."
            )
        if choice is None and preprocessing is not None:
            to_run = "setApplyTransformations(True) to run it first, or " if self._transformation() else ""
            raise ValueError(
                f"The model was trained with {preprocessing}, so transform needs a choice. Call {to_run}"
                f"{as_they_are}. An estimator takes apply_transformations too."
            )
        return self._transformation() if choice else None
