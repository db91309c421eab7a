"""What each worker of a Keras fit runs."""

# MERGED What training and evaluation both set up on a worker.
# MERGED What each worker of ``KerasModel.evaluate`` runs.

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from horovod_spark_ext.keras import archive, configs
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import UserCallbacks, may_set_rates, start_schedules
from horovod_spark_ext.keras.datamodule import PetastormDataModule
from horovod_spark_ext.keras.inputs import Layout, Shapes
from horovod_spark_ext.keras.internals import replaced
from horovod_spark_ext.keras.optimizers import Accumulation, GivenRates, LearningRates, averaged_optimizers
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.scorer import Settings
from horovod_spark_ext.keras.training.checkpoints import Checkpoints, Chosen, Copies, Destination, Saved
from horovod_spark_ext.keras.training.lockstep import Lockstep
from horovod_spark_ext.keras.training.replicas import Replicas, WeightedSteps, flattened
from horovod_spark_ext.keras.training.resume import global_generator_seeded, lacks_metrics
from horovod_spark_ext.keras.training.steps import Batches, Datasets, Engine, open_engine, untraced
from horovod_spark_ext.keras.training.validation import Validation
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.runtime.worker_context import WorkerContext
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import FitState, process_settings
from horovod_spark_ext.training.job import Job, Outcome
from horovod_spark_ext.training.reader_options import ReaderOptions
from horovod_spark_ext.training.weighting import Weighting


@contextmanager
def keras_worker(job: Job, settings: Settings, pickled_recipe: bytes) -> Iterator[tuple[Engine, Recipe]]:
    """The recipe stays pickled until the device is chosen: TensorFlow must not run an op before."""
    context = worker_context.current()
    with (
        settings.applied(),
        process_settings(job, context),
        open_engine(settings.backend, job, context) as engine,
    ):
        recipe: Recipe = pickling.load_payload(pickled_recipe)
        if not context.in_driver:
            configs.register(recipe.archive.objects)
        with keras.saving.custom_object_scope(dict(recipe.archive.objects)):
            yield engine, recipe


@contextmanager
def open_batches(
    job: Job, reader_options: ReaderOptions, layout: Layout, prefetch: int = 0
) -> Iterator[tuple[Batches, Batches | None]]:
    """Those for training and for validation."""
    datasets = Datasets(layout)
    # tf.data costs a step about a millisecond, and the loader prefetches without it.
    is_wanted = job.data_module is not None or prefetch
    extra: dict[str, Any] = {
        "make_dataset": datasets if is_wanted else None,
        "tensorflow_dataset_prefetch_buffer_size": prefetch,
    }
    with (
        open_feeds(job, reader_options, PetastormDataModule, **extra) as (train_feed, val_feed),
        ExitStack() as opened,
    ):
        train = Batches(train_feed, datasets, job.sample_weight_col)
        val = None if val_feed is None else Batches(val_feed, datasets, job.sample_weight_col)
        for batches in filter(None, (train, val)):
            opened.callback(batches.close)
        yield train, val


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
