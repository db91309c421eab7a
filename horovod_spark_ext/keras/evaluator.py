"""What each worker of ``KerasModel.evaluate`` runs."""

from __future__ import annotations

from dataclasses import dataclass, field

import keras

from horovod_spark_ext.keras.layout import Layout, Shapes
from horovod_spark_ext.keras.replicas import Replicas, flattened
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.keras.validation import Validation
from horovod_spark_ext.keras.worker import keras_worker, open_batches
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome


@dataclass(frozen=True)
class Evaluator:
    settings: Settings
    recipe: bytes = field(repr=False)
    input_shapes: Shapes
    label_shapes: Shapes

    def __call__(self, job: Job) -> Outcome:
        with keras_worker(job, self.settings, self.recipe) as (engine, recipe):
            model = recipe.compiled()
            engine.adopt(model)
            if keras.config.backend() == "torch":
                model.eval()  # For torch's own layers.
            reader_options = FitState(job, worker_context.current(), None).reader_options
            layout = Layout(model, job, self.input_shapes, self.label_shapes)
            with open_batches(job, reader_options, layout) as (_, val):
                assert val is not None
                val.require_weights()
                replicas = Replicas(model, engine)
                validation = Validation(model, engine, replicas, val, averages_sums=job.averages_sums)
                while not validation.is_done:
                    validation.step()
                metrics = flattened(validation.finish(replicas.reduce_metrics(validation.logs)))
        return Outcome(None, {name: value.astype(float).tolist() for name, value in metrics.items()})
