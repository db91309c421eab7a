"""The model that ``LightningEstimator`` returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyspark.sql import DataFrame, Row

from horovod_spark_ext.spark_ml.scorer import Array, PackedScorer
from horovod_spark_ext.spark_ml.transform import score_rows
from horovod_spark_ext.spark_ml.upload import for_tasks
from horovod_spark_ext.torch_shared.casts import float_type
from horovod_spark_ext.torch_shared.inputs import infer_inputs
from horovod_spark_ext.torch_shared.scorer import TorchScorer
from horovod_spark_ext.torch_shared.spark_ml import ModuleModel

PredictionFn = Callable[[torch.nn.Module, Row], Any]


class TorchModel(ModuleModel):
    """A trained module as a Spark ML model. ``transform`` calls its ``forward`` with the features.

    ``getHistory()`` is the Trainer's final ``logged_metrics``: a tensor for each name, over all workers.
    """

    _calls_by_name = True

    def _estimator(self, values: dict[str, Any]) -> Any:
        from horovod_spark_ext.lightning.estimator import TorchEstimator

        return TorchEstimator(**self._with_loss(values))

    def get_prediction_fn(self) -> PredictionFn:
        """A function from the module and a Row to its outputs.

        A subclass may give its own, which ``transform`` then calls for each row, far slower than by batches.
        """
        features, inputs = self.getFeatureColumns(), self._inputs(self.getFeatureColumns(), None)

        def predict(model: torch.nn.Module, row: Row) -> Any:
            device = next((each.device for each in (*model.parameters(), *model.buffers())), None)
            batch = {name: torch.as_tensor(_as_array(row[name]), device=device)[None] for name in features}
            found = infer_inputs(model, inputs, batch)
            with torch.no_grad():
                return found.call(model, found.tensors(batch, float_type(model)))

        return predict

    def _transform(self, dataset: DataFrame) -> DataFrame:
        if type(self).get_prediction_fn is TorchModel.get_prediction_fn:
            return super()._transform(dataset)
        fields = self._feature_fields(dataset)
        scorer = self._packed_scorer()
        sizes = self.getOrDefault("_output_sizes") or self._sizes_from_schema(scorer, fields)
        # The function is the user's, so with nothing to go by, its outputs are taken to be like the labels.
        names = self.getOutputCols()
        outputs = self._outputs(sizes if sizes and len(sizes) == len(names) else [1] * len(names))
        scoring = _RowScoring(for_tasks(scorer, dataset.sparkSession), self.get_prediction_fn())
        return score_rows(dataset, scoring, outputs)


@dataclass(frozen=True)
class _RowScoring:
    scorer: PackedScorer
    function: PredictionFn

    def __call__(self, row: Row) -> Sequence[Array]:
        scorer = self.scorer.shared()
        assert isinstance(scorer, TorchScorer)
        with torch.no_grad():
            return scorer.arrays(self.function(scorer.module, row))


def _as_array(cell: Any) -> Array:
    return np.array(cell.toArray() if hasattr(cell, "toArray") else cell)
