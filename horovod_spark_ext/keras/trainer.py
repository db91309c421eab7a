"""What each worker of a Keras fit runs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from horovod_spark_ext.keras import archive
from horovod_spark_ext.keras.accumulation import Accumulation
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.checkpoints import Checkpoints, Saved
from horovod_spark_ext.keras.chosen import Chosen, Copies, Destination
from horovod_spark_ext.keras.engine import Engine
from horovod_spark_ext.keras.layout import Layout, Shapes
from horovod_spark_ext.keras.lockstep import Lockstep
from horovod_spark_ext.keras.optimizers import GivenRates, LearningRates, averaged_optimizers
from horovod_spark_ext.keras.patching import replaced
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.rank_state import global_generator_seeded, lacks_metrics
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.replicas import Replicas
from horovod_spark_ext.keras.settings import Settings
from horovod_spark_ext.keras.steps import untraced
from horovod_spark_ext.keras.user_callbacks import UserCallbacks, may_set_rates, start_schedules
from horovod_spark_ext.keras.weighting import WeightedSteps
from horovod_spark_ext.keras.worker import keras_worker, open_batches
from horovod_spark_ext.runtime import worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.fit_state import FitState
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.weighting import Weighting


@dataclass(frozen=True)
class Trained:
    """The network, and the ``waiting`` files of ``Chosen`` and ``Copies``, which the driver must write."""

    archive: Archive
    waiting: Mapping[str, bytes | None] = field(default_factory=dict, repr=False)
    copies: Mapping[str, bytes | None] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Trainer:
    """The user's objects stay pickled until the device is chosen: TensorFlow must not run an op before."""

    settings: Settings
    recipe: bytes = field(repr=False)
    callbacks: bytes = field(repr=False)
    input_shapes: Shapes
    label_shapes: Shapes
    prefetch: int
    destination: Destination | None
    other_destinations: Mapping[int, Destination]  # By the callback's place among the plain ones.
    batch_grows: bool  # Whether each worker takes the user's batch_size.

    def __call__(self, job: Job) -> Outcome | None:
        with keras_worker(job, self.settings, self.recipe) as (engine, recipe), ExitStack() as opened:
            return self._train(job, worker_context.current(), engine, recipe, opened)

    def _train(
        self, job: Job, context: WorkerContext, engine: Engine, recipe: Recipe, opened: ExitStack
    ) -> Outcome | None:
        opened.enter_context(global_generator_seeded(job.run.seed))
        saved = Saved(job)
        fit_state = FitState(job, context, saved.state.get("course"))
        fit_state.connect(engine.collectives.allgather_object)
        model = recipe.compiled()
        engine.adopt(model)
        # They refer to layers by their places, which building the model may shift.
        plain, chooser = archive.loads(self.callbacks, model)
        layout = Layout(model, job, self.input_shapes, self.label_shapes)
        # Even with no epoch to train, a data module must give the batch that builds the model.
        feeding = replace(job, epochs=job.epochs or 1)
        train, val = opened.enter_context(
            open_batches(feeding, fit_state.reader_options, layout, self.prefetch)
        )
        train.require_weights()
        first = train.peek()
        if not model.built:
            model(first[0])
        recipe.build_optimizer(model)
        if not job.epochs:
            return Outcome(Trained(Archive.of(model, recipe.archive.objects, check=False)), {})

        start_schedules(plain, model, job.lr_scale, context.size if self.batch_grows else job.lr_scale)
        given = GivenRates(model, saved.state.get("given_rates"))
        if saved.data is not None and _needs_a_step(model, saved):
            _take_a_step(model, first)  # Loading undoes it.
        # Before loading, since it calls the model, which changes a stateful layer.
        precision = Precision(model, job.mixed_precision, first[0])
        with precision.undone():
            saved.load_into(model, given)
        precision.restore(saved.state.get("loss_scale"))
        has_logged_rate = not {"learning_rate", "lr"}.isdisjoint(saved.state.get("history", ()))
        changes = given.apply_changes(may_have_moved=has_logged_rate or may_set_rates(plain))
        rates = LearningRates(model, job.lr_scale)
        rates.restore_skipped(saved.state.get("skipped_steps", ()))
        if fit_state.lr_factor == 1:
            rates.restore(saved.state.get("rates", ()), changes)
        accumulation = Accumulation(model, rates, job.backward_passes_per_step)
        weighted = WeightedSteps(model, Weighting.of(job, engine.collectives))
        replicas = Replicas(model, engine)
        replicas.broadcast_weights()
        replicas.average_gradients(weighted.gradient_factor)

        callbacks = UserCallbacks([*plain, *filter(None, [chooser])], replicas)
        chosen, savers = None, []
        if context.rank == 0:
            folder = opened.enter_context(job.run.local_folder())[0]
            chosen = chooser and Chosen(job.run, chooser, folder, self.destination)
            savers = [(plain[index], each) for index, each in self.other_destinations.items()]
        copies = Copies(job.run, savers, saved.state.get("waiting_copies", ()) if saved.is_this_fit else ())
        checkpoints = Checkpoints(
            job,
            saved,
            model,
            given,
            rates,
            precision,
            callbacks.on_this_rank,
            chosen,
            copies,
            writes=not context.rank,
        )
        steps = job, engine, replicas, weighted, accumulation
        Lockstep(*steps, fit_state, checkpoints, callbacks, train, val).fit(model)
        if context.rank != 0:
            return None
        result = checkpoints.result(recipe.archive.objects)
        trained = Trained(result, chosen.waiting if chosen else {}, copies.waiting)
        return Outcome(trained, checkpoints.history, fit_state.epoch_metrics)


def _take_a_step(model: Any, batch: Any) -> None:
    # A train_step that is a tf.function of its own would keep this step's graph, which averages nothing.
    with replaced(model, "train_step", untraced(model, "train_step")):
        model.train_on_batch(*batch)


def _needs_a_step(model: Any, saved: Saved) -> bool:
    """Only a custom ``train_step`` knows whose variables each optimizer has, and which metrics it counts."""
    if not all(each.built for each in averaged_optimizers(model)):
        return True
    return bool(saved.parts) and lacks_metrics(model, archive.unpack_arrays(saved.parts[0]))
