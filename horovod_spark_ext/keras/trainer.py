"""What each worker of a Keras fit runs."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.checkpoints import Checkpoints, Saved
from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.keras.layout import Layout, Shapes
from horovod_spark_ext.keras.lockstep import Lockstep
from horovod_spark_ext.keras.optimizers import LearningRates, applied_optimizers
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.rank_state import global_generator_seeded, lacks_metrics
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.replicas import Replicas
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.keras.user_callbacks import UserCallbacks, start_schedules
from horovod_spark_ext.keras.worker import keras_worker, open_batches
from horovod_spark_ext.launch import worker_context
from horovod_spark_ext.launch.worker_context import WorkerContext
from horovod_spark_ext.training.course import Course
from horovod_spark_ext.training.job import Job, Outcome


@dataclass(frozen=True)
class Trainer:
    """The user's objects stay pickled until the workers have met: TensorFlow must not run an op before."""

    settings: Settings
    recipe: bytes = field(repr=False)
    callbacks: bytes = field(repr=False)
    input_shapes: Shapes
    label_shapes: Shapes
    prefetch: int

    def __call__(self, job: Job) -> Outcome | None:
        with keras_worker(job, self.settings, self.recipe) as (engine, recipe), ExitStack() as opened:
            return self._train(job, worker_context.current(), engine, recipe, opened)

    def _train(
        self, job: Job, context: WorkerContext, engine: Engine, recipe: Recipe, opened: ExitStack
    ) -> Outcome | None:
        opened.enter_context(global_generator_seeded(job.run.seed))
        saved = Saved(job)
        course = Course(job, context, saved.state.get("course"))
        model = recipe.compiled()
        engine.adopt(model)
        layout = Layout(model, job, self.input_shapes, self.label_shapes)
        train, val = opened.enter_context(open_batches(job, course.reading, layout, self.prefetch))
        first = train.peek()
        if not model.built:
            model(first[0])
        recipe.build_optimizer(model)

        plain, chooser = archive.loads(self.callbacks, model)
        start_schedules(plain, model, job.lr_scale, warn=False)
        if saved.data is not None and _needs_a_step(model, saved):
            model.train_on_batch(*first)  # Loading undoes it.
        # Before loading, since it calls the model, which changes a stateful layer.
        precision = Precision(model, job.mixed_precision, first[0])
        with precision.undone():
            saved.load_into(model)
        precision.restore(saved.state.get("loss_scale"))
        rates = LearningRates(model, job.lr_scale)
        if course.lr_factor == 1:
            rates.restore(saved.state.get("rates", ()))
        replicas = Replicas(model, engine)
        replicas.broadcast_weights()
        replicas.average_gradients()

        callbacks = UserCallbacks([*plain, *filter(None, [chooser])], replicas)
        folder = opened.enter_context(job.run.local_folder())[0] if context.rank == 0 else None
        checkpoints = Checkpoints(
            job, saved, model, rates, precision, callbacks.on_this_rank, chooser, folder
        )
        Lockstep(engine, replicas, course, checkpoints, callbacks, train, val).fit(model)
        if context.rank != 0:
            return None
        return Outcome(checkpoints.result(recipe.archive.objects), checkpoints.history, course.epoch_metrics)


def _needs_a_step(model: Any, saved: Saved) -> bool:
    """Only a custom ``train_step`` knows whose variables each optimizer has, and which metrics it counts."""
    if not all(each.built for each in applied_optimizers(model)):
        return True
    return bool(saved.parts) and lacks_metrics(model, archive.unpack_arrays(saved.parts[0]))
