"""The model that ``LightningEstimator`` returns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from pyspark.sql import DataFrame, Row, types

from data_loaders.decode.columns import setting
from data_loaders.tensors import to_tensor
from horovod_spark_ext.lightning.packages import package_of, uncompiled
from horovod_spark_ext.lightning.scorer import (
    HookedScorer,
    call_step,
    has_hooks,
    idle_trainer,
    overrides,
    predict_batch,
)
from horovod_spark_ext.runtime import edited_code, pickling
from horovod_spark_ext.scoring.scorer import Array, PackedScorer, carried
from horovod_spark_ext.scoring.task import predict
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.model import MADE_UP_ROWS
from horovod_spark_ext.spark_ml.transform import for_tasks, score_rows
from horovod_spark_ext.torch.inputs import Batch, float_type, infer_inputs
from horovod_spark_ext.torch.scorer import TorchScorer
from horovod_spark_ext.torch.spark_ml import ModuleModel
from horovod_spark_ext.training.feed import close_loader
from horovod_spark_ext.training.job import Job

PredictionFn = Callable[[torch.nn.Module, Row], Any]


class TorchModel(ModuleModel):
    """A trained module as a Spark ML model.

    ``transform`` runs a LightningModule's batch hooks and ``predict_step`` on ``{column: tensor}``. Without a
    ``predict_step`` it calls ``forward`` with the features.

    ``getHistory()`` is the Trainer's final ``logged_metrics``: a tensor for each name, over all workers.
    """

    _calls_by_name = True

    _skips_predict_step: Option[bool] = option(
        "Whether the outputs are `forward`'s in any case, as they were before format version 3.",
        default=False,
    )

    @classmethod
    def _from_version_2(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"_skips_predict_step": True, **super()._from_version_2(values)}

    def _takes_other_columns(self) -> bool:
        return has_hooks(uncompiled(self._module()))

    def _runs_step(self) -> bool:
        is_skipped = self.getOrDefault("_skips_predict_step")
        return not is_skipped and overrides(uncompiled(self._module()), "predict_step")

    def _scorer(self) -> TorchScorer:
        if not self._takes_other_columns():
            return super()._scorer()
        return HookedScorer(
            uncompiled(self._module()),
            self._feature_inputs(),
            self.getLabelColumns() or (),
            drops_extras=self.getRunId() is not None,
            runs_step=self._runs_step(),
        )

    @contextmanager
    def _validation_batches(self, job: Job) -> Iterator[Iterable[Any]]:
        from horovod_spark_ext.lightning.datamodule import build_data_module

        data = build_data_module(job, job.reader_options)
        data.trainer = idle_trainer(data)
        data.trainer.validating = True
        data.setup("fit")
        try:
            loader = data.val_dataloader()
            try:
                yield (_after_hooks(data, batch) for batch in loader)
            finally:
                close_loader(loader)
        finally:
            data.teardown("fit")

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        if package_of(uncompiled(self._module())) is None:
            return super()._loss_at(index, batch, output, label)
        if batch is None:
            raise NotImplementedError("The module cannot be run without rows.")
        columns = {**batch, **self._made_up_labels(index, label)}
        if transformation := self._applied_transformation():
            columns = transformation(copy.deepcopy(columns))
        scorer = PackedScorer.of(self._scorer()).copy()
        assert isinstance(scorer, TorchScorer)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            scored = predict(scorer, copy.deepcopy(columns), self.getFeatureColumns())[index]
            # The loss is inside training_step, which need not call forward. So the value takes the place of
            # the scored output in whichever layer makes that.
            module: Any = scorer.module
            for layer in module.modules():
                if hasattr(layer, "forward"):  # A container in TorchScript has none.
                    vars(layer)["forward"] = partial(_replacing, layer.forward, torch.tensor(scored), output)
            module.log = module.log_dict = lambda *args, **kwargs: None  # No loop is running.
            tensors = {name: to_tensor(name, values.copy()) for name, values in columns.items()}
            result = call_step(module, "training_step", _after_hooks(module, tensors), 0)
        return float(result["loss"] if isinstance(result, Mapping) else result)

    def _made_up_labels(self, index: int, label: int) -> dict[str, Array]:
        """What ``training_step`` gets beside the features: ``label`` in one label, and weights of 1."""
        metadata, columns = self.getOrDefault("_metadata") or {}, {}
        for position, name in enumerate(self.getLabelColumns()):
            kind = metadata.get(name, {}).get("spark_data_type") or types.DoubleType
            natural = "int64" if issubclass(kind, types.IntegralType) else self._float_dtype()
            natural = "bool" if kind is types.BooleanType else natural
            dtype = setting(self.getColumnDtypes() or {}, name) or natural
            shape = MADE_UP_ROWS, *self._shapes().get(name, ())
            columns[name] = np.full(shape, label * (position == index), dtype)
        if weight := (self.getOrDefault("_validation") or {}).get("sample_weight_col"):
            columns[weight] = np.ones(MADE_UP_ROWS, self._float_dtype())
        return columns

    def _estimator(self, values: dict[str, Any]) -> Any:
        from horovod_spark_ext.lightning.estimator import TorchEstimator

        return TorchEstimator(**self._with_loss(values))

    def get_prediction_fn(self) -> PredictionFn:
        """A function from the module and a Row to its outputs.

        A subclass may give its own, which ``transform`` then calls for each row, far slower than by batches.
        """
        features, inputs, runs_step = self.getFeatureColumns(), self._feature_inputs(), self._runs_step()
        labels = self.getLabelColumns() or ()

        def predict_row(model: torch.nn.Module, row: Row) -> Any:
            def forward(batch: Batch) -> Any:
                found = infer_inputs(model, inputs, batch)
                with torch.no_grad():
                    return found.call(model, found.tensors(batch, float_type(model)))

            if has_hooks(model):
                names = [*features, *(name for name in labels if row.asDict().get(name) is not None)]
                batch = {name: torch.as_tensor(_as_array(row[name]))[None] for name in names}
                floats = {name: each for name, each in batch.items() if each.is_floating_point()}
                batch |= {name: each.to(float_type(model)) for name, each in floats.items()}
                return predict_batch(model, batch, 0, features, None if runs_step else forward)
            device = next((each.device for each in (*model.parameters(), *model.buffers())), None)
            return forward(
                {name: torch.as_tensor(_as_array(row[name]), device=device)[None] for name in features}
            )

        return predict_row

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if type(self).get_prediction_fn is TorchModel.get_prediction_fn:
            return super()._transform(dataset)
        self._check_frame(dataset)
        if self._applied_transformation() is not None:
            raise ValueError(
                "The function from get_prediction_fn gets each Row as it is, so no transformation can run "
                "first. Transform the row in that function, and call setApplyTransformations(False)."
            )
        with pickling.noting_modules() as modules:
            scorer, function = self._packed_scorer(), carried(self.get_prediction_fn())
        features = self.getFeatureColumns()
        sizes = self.getOrDefault("_output_sizes") or self._sizes_from_schema(scorer, dataset, features)
        # The function is the user's, so with nothing to go by, its outputs are taken to be like the labels.
        names = self.getOutputCols()
        sizes = sizes if sizes and len(sizes) == len(names) else [1] * len(names)
        # It may also turn a logit into a probability, so the loss says nothing of how to round.
        outputs = [replace(each, is_logit=False) for each in self._outputs(sizes, lambda: None)]
        scoring = _RowScoring(for_tasks(scorer, dataset.sparkSession), function, modules)
        return score_rows(dataset, scoring, outputs)


@dataclass(frozen=True)
class _RowScoring:
    scorer: PackedScorer
    function: PredictionFn
    modules: dict[str, str]  # The digests of the user's modules on the driver, until they have been checked.

    def __call__(self, row: Row) -> Sequence[Array]:
        scorer = self.scorer.shared()
        assert isinstance(scorer, TorchScorer)
        with torch.no_grad():
            outputs = scorer.arrays(self.function(scorer.module, row))
        edited_code.check_same(self.modules)
        self.modules.clear()
        return outputs


def _replacing(
    forward: Callable[..., Any], scored: torch.Tensor, value: float, /, *args: Any, **kwargs: Any
) -> Any:
    """What ``forward`` gives, with ``value`` in every row if that is the ``scored`` output."""
    output = forward(*args, **kwargs)
    if not isinstance(output, torch.Tensor) or output.numel() != scored.numel():
        return output
    is_scored = torch.allclose(output.double().flatten(), scored.double().flatten(), atol=0)
    return torch.full_like(output, value) if is_scored else output


def _after_hooks(data: Any, batch: Any) -> Any:
    batch = data.on_before_batch_transfer(batch, 0)
    batch = data.transfer_batch_to_device(batch, torch.device("cpu"), 0)
    return data.on_after_batch_transfer(batch, 0)


def _as_array(cell: Any) -> Array:
    return np.array(cell.toArray() if hasattr(cell, "toArray") else cell)
