"""The estimator and the model for a plain ``torch.nn.Module``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from horovod_spark_ext import extras

with extras.needing("torch"):
    from torch.optim.lr_scheduler import LRScheduler

from horovod_spark_ext.spark_ml import preprocessing
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.bundle import Bundle
from horovod_spark_ext.torch.datamodule import PetastormDataModule
from horovod_spark_ext.torch.inspection import layer_signature, unread_arguments
from horovod_spark_ext.torch.optimizers import check_unscheduled, learning_rate, schedulers_in
from horovod_spark_ext.torch.spark_ml import ModuleEstimator, ModuleModel
from horovod_spark_ext.torch.trainer import TorchEvaluator, TorchTrainer
from horovod_spark_ext.training.job import Job

__all__ = ["TorchEstimator", "TorchModel"]


class TorchModel(ModuleModel):
    """A trained module as a Spark ML model.

    ``getHistory()`` has an entry for each epoch: ``{"epoch": i, "train": S, "validation": S}``, where ``S``
    is ``{"loss": float, "all_metrics": [{"group_<g>_<label>": float}, ...]}``.
    """

    def _validation_batches(self, job: Job) -> preprocessing.Batches:
        return preprocessing.validation_batches(job, PetastormDataModule)

    def _estimator(self, values: dict[str, Any]) -> TorchEstimator:
        return TorchEstimator(**self._with_loss(values))


class TorchEstimator(ModuleEstimator[TorchModel]):
    """Trains a ``torch.nn.Module`` or a TorchScript module, given an optimizer and a loss.

    The module is called with one argument for each of ``feature_cols``, and returns one output for each of
    ``label_cols``. The loss is the sum of each label's loss times its weight, by default 1 / labels.
    """

    _framework = "torch"

    def get_model_class(self) -> type[TorchModel]:
        """Return the class of the model that ``fit`` builds."""
        return TorchModel

    def _check_params(self) -> None:
        super()._check_params()
        self._check_plain_module()
        self._metric_groups()
        if self.getCallbacks():
            raise ValueError(
                "TorchEstimator runs no callbacks. Give the same model, optimizer, loss and callbacks to "
                "horovod_spark_ext.lightning.LightningEstimator, or leave callbacks out."
            )
        if not self._schedulers():
            check_unscheduled(
                self.getOptimizer(),
                "Step it in a train_minibatch_fn, or return it from configure_optimizers of a "
                "LightningModule and use LightningEstimator.",
            )
        if self.getTrainMinibatchFn() is not None:
            self._check_own_step()

    def _check_own_step(self) -> None:
        """Refuse the settings that only the user's step could apply, if it does not."""
        if self.getMixedPrecision():
            raise ValueError(
                "mixed_precision cannot be applied to a train_minibatch_fn, which runs forward and backward "
                "itself. Use torch.autocast in the function, and leave mixed_precision out."
            )
        unread = unread_arguments(self.getTrainMinibatchFn())
        if self.getSampleWeightCol() is not None and "sample_weights" in unread:
            raise ValueError(
                "sample_weight_col would not weight the training, since train_minibatch_fn never reads its "
                "sample_weights. Call loss_fn(outputs, labels, sample_weights), or leave the column out."
            )
        if self.getBackwardPassesPerStep() > 1 and {"backward_passes_per_step", "batch_idx"} <= unread:
            raise ValueError(
                "backward_passes_per_step would have no effect, since train_minibatch_fn makes the updates "
                "and reads neither that argument nor batch_idx. Accumulate in the function, or leave it out."
            )

    def _schedulers(self) -> list[Any]:
        """Find the schedulers that the user's step holds, or finds on the module or the optimizer."""
        function, optimizer, module = self.getTrainMinibatchFn(), self.getOptimizer(), self._module()
        if function is None:
            return []
        attributes = (each for owner in (module, optimizer) for each in vars(owner).values())
        held = [each for each in attributes if isinstance(each, LRScheduler)]
        return schedulers_in([function, *held], optimizer, module)

    def _learning_rate(self) -> float | None:
        return learning_rate(self.getOptimizer())

    def _run_signature(self) -> dict[str, str]:
        return super()._run_signature() | {"loss": self._loss_signature()} | layer_signature(self._module())

    def _worker_modules(self) -> list[str]:
        return [TorchTrainer.__module__, internals.COMPILER_MODULE]

    def _trainer(self, job: Job, sample: Sample | None) -> TorchTrainer:
        step = self.getTrainMinibatchFn()
        bundle = Bundle.of(self._parts() | {"train_minibatch_fn": step, "schedulers": self._schedulers()})
        inputs = self._inputs_for(job)
        if sample is not None and step is None:
            self._try_plain_module(bundle.open(), inputs, sample)
        return TorchTrainer(bundle, inputs, replace(self._targets(), takes_extras=step is not None))

    def _evaluator(self, job: Job, sample: Sample | None) -> TorchEvaluator:
        self._check_losses()
        # The module may have been trained by a train_minibatch_fn, which can use more outputs than labels.
        targets = replace(self._targets(), takes_extras=True)
        return TorchEvaluator(Bundle.of(self._parts()), self._inputs_for(job), targets)
