"""What each worker of a Keras fit or evaluation runs."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from horovod_spark_ext.keras import archive, configs
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import UserCallbacks, may_set_rates, start_schedules
from horovod_spark_ext.keras.datamodule import Datasets, PetastormDataModule
from horovod_spark_ext.keras.inputs import Layout, Shapes
from horovod_spark_ext.keras.internals import replaced
from horovod_spark_ext.keras.optimizers import LearningRates
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.scorer import Settings
from horovod_spark_ext.keras.training.checkpoints import Checkpoints, CopiedFiles, Destination, SelectedModel
from horovod_spark_ext.keras.training.lockstep import Lockstep
from horovod_spark_ext.keras.training.replicas import Replicas, flattened
from horovod_spark_ext.keras.training.resume import SavedCheckpoint, global_generator_seeded
from horovod_spark_ext.keras.training.steps import Batches, Engine
from horovod_spark_ext.keras.training.validation import Validation
from horovod_spark_ext.runtime import pickling, worker_context
from horovod_spark_ext.training.data_module import open_feeds
from horovod_spark_ext.training.fit_state import FitState, process_settings
from horovod_spark_ext.training.job import Job, Outcome


def engine_module(backend: str) -> str:
    """The module with a back end's ``open_engine``. A worker imports only that one, and so one library."""
    return f"{__package__}.{backend}_engine"


@dataclass(frozen=True)
class _Worker:
    """The set-up that training and evaluation share.

    The user's objects stay pickled until the device is chosen, since TensorFlow must not run an op before.
    """

    settings: Settings
    recipe: bytes = field(repr=False)
    input_shapes: Shapes
    label_shapes: Shapes

    @contextmanager
    def _started(self, job: Job) -> Iterator[tuple[Engine, Recipe]]:
        context = worker_context.current()
        with (
            self.settings.applied(),
            process_settings(job, context),
            importlib.import_module(engine_module(self.settings.backend)).open_engine(job, context) as engine,
        ):
            recipe: Recipe = pickling.load_payload(self.recipe)
            if not context.in_driver:
                configs.register(recipe.archive.objects)
            with recipe.archive.scope():
                yield engine, recipe

    @contextmanager
    def _batches(
        self, job: Job, fit_state: FitState, model: Any, prefetch: int = 0
    ) -> Iterator[tuple[Batches, Batches | None]]:
        datasets = Datasets(Layout(model, job, self.input_shapes, self.label_shapes))
        # tf.data costs a step about a millisecond, and the loader prefetches without it.
        make_dataset = datasets if job.data_module is not None or prefetch else None
        extra = {"make_dataset": make_dataset, "tensorflow_dataset_prefetch_buffer_size": prefetch}
        with open_feeds(job, fit_state.reader_options, PetastormDataModule, **extra) as (
            train_feed,
            val_feed,
        ):
            train = Batches(train_feed, datasets, job.sample_weight_col)
            val = None if val_feed is None else Batches(val_feed, datasets, job.sample_weight_col)
            with closing(train), closing(val) if val else nullcontext():
                yield train, val


class Evaluator(_Worker):
    def __call__(self, job: Job) -> Outcome:
        with self._started(job) as (engine, recipe):
            model = recipe.compiled()
            engine.prepare(model)
            if self.settings.backend == "torch":
                model.eval()  # For torch's own layers.
            with self._batches(job, FitState(job, engine.collectives), model) as (_, val):
                assert val is not None
                val.require_weights()
                validation = Validation(Replicas(model, engine), val, averages_sums=job.averages_sums)
                metrics = flattened(validation.finish(validation.run()))
        return Outcome(None, {name: value.astype(float).tolist() for name, value in metrics.items()})


@dataclass(frozen=True)
class Trained:
    """The network, and the ``waiting`` files of ``SelectedModel`` and ``CopiedFiles``, for the driver."""

    archive: Archive
    waiting: Mapping[str, bytes | None] = field(default_factory=dict, repr=False)
    copies: Mapping[str, bytes | None] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Trainer(_Worker):
    callbacks: bytes = field(repr=False)  # What `split_callbacks` returned.
    prefetch: int
    destination: Destination | None
    other_destinations: Mapping[int, Destination]  # By the callback's index among the ordinary ones.
    batch_grows: bool  # Whether each worker takes the user's batch_size.

    def __call__(self, job: Job) -> Outcome | None:
        with self._started(job) as started, global_generator_seeded(job.run.seed), ExitStack() as opened:
            return self._train(job, *started, opened)

    def _train(self, job: Job, engine: Engine, recipe: Recipe, opened: ExitStack) -> Outcome | None:
        context, saved = worker_context.current(), SavedCheckpoint(job)
        fit_state = FitState(job, engine.collectives, saved.state.get("course"))
        model = recipe.compiled()
        engine.prepare(model)
        # Callbacks refer to layers by their index, which building the model may shift.
        others, selector = archive.loads(self.callbacks, model)
        # Even with no epoch to train, a data module must give the batch that builds the model.
        feeding = replace(job, epochs=job.epochs or 1)
        train, val = opened.enter_context(self._batches(feeding, fit_state, model, self.prefetch))
        train.require_weights()
        first = train.peek()
        if not model.built:
            model(first[0])
        recipe.build_optimizer(model)
        if not job.epochs:
            return Outcome(Trained(Archive.of(model, recipe.archive.objects, check=False)), {})

        start_schedules(others, model, job.lr_scale, context.size if self.batch_grows else job.lr_scale)
        rates = LearningRates(model, job.lr_scale, saved.state)
        if saved.needs_a_step(model):
            # A train_step that is a tf.function would keep this step's graph, which averages nothing.
            with replaced(model, "train_step", configs.untraced(model, "train_step")):
                model.train_on_batch(*first)  # Loading undoes it.
        # This calls the model, which changes a stateful layer, so it comes before loading.
        precision = Precision(model, job.mixed_precision, first[0])
        with precision.disabled():
            saved.load_into(model, rates)
        precision.load_state_dict(saved.state)
        has_logged_rate = not {"learning_rate", "lr"}.isdisjoint(saved.state.get("history", ()))
        rates.apply_changes(may_have_moved=has_logged_rate or may_set_rates(others))
        rates.scale()
        rates.load_state_dict(saved.state, is_same_factor=fit_state.lr_factor == 1)
        replicas = Replicas(model, engine)
        replicas.broadcast_weights()

        callbacks = UserCallbacks([*others, *filter(None, [selector])], replicas)
        selected, savers = None, []
        if context.rank == 0:
            folder = opened.enter_context(job.run.local_folder())[0]
            selected = selector and SelectedModel(job.run, selector, folder, self.destination)
            savers = [(others[index], each) for index, each in self.other_destinations.items()]
        copies = CopiedFiles(job.run, savers, saved.this_fit.get("waiting_copies", ()))
        checkpoints = Checkpoints(
            job.run, saved, model, rates, precision, callbacks.on_this_rank, selected, copies
        )
        Lockstep(job, replicas, rates, fit_state, checkpoints, callbacks, train, val).fit()
        if context.rank != 0:
            return None
        result = checkpoints.result(recipe.archive.objects)
        trained = Trained(result, selected.waiting if selected else {}, copies.waiting)
        return Outcome(trained, checkpoints.history, fit_state.epoch_metrics)
