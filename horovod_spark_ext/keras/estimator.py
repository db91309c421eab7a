"""The Spark ML estimator and model of a Keras network, and the checks that the driver runs on a copy."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from operator import itemgetter
from typing import Any

from horovod_spark_ext import extras

with extras.needing("keras", "keras-torch"):
    import keras

import numpy as np

from data_loaders.decode.sequences import LONGEST, mask_name, sequence_forms
from data_loaders.numpy_data_loaders import NumpyDataLoader
from horovod_spark_ext.keras import adapting, archive, building, configs, tasks
from horovod_spark_ext.keras.archive import Archive
from horovod_spark_ext.keras.callbacks import (
    check_best_epoch,
    check_monitors,
    check_rate_is_used,
    check_schedules,
    may_add_logs,
    modes_of,
    split_callbacks,
)
from horovod_spark_ext.keras.configs import is_users, layers_in, overrides, snapshot, untraced
from horovod_spark_ext.keras.datamodule import NO_NVTABULAR, NVTabularDataModule, PetastormDataModule
from horovod_spark_ext.keras.inputs import (
    Inputs,
    Layout,
    as_tensors,
    float_dtype,
    masks_zeros,
    output_slots,
    with_masks,
)
from horovod_spark_ext.keras.internals import compiled_metrics, replaced
from horovod_spark_ext.keras.optimizers import averaged_optimizers, inner_optimizers, rate_of
from horovod_spark_ext.keras.padded_labels import takes_mask
from horovod_spark_ext.keras.precision import Precision
from horovod_spark_ext.keras.recipe import Recipe
from horovod_spark_ext.keras.scorer import KerasScorer, Settings
from horovod_spark_ext.keras.training.checkpoints import layer_kinds, loss_kinds, saved_files, state_in
from horovod_spark_ext.keras.training.replicas import flattened
from horovod_spark_ext.keras.training.steps import sums_loss
from horovod_spark_ext.keras.training.trainer import Evaluator, Trainer, engine_module
from horovod_spark_ext.runtime import pickling
from horovod_spark_ext.scoring.outputs import Output
from horovod_spark_ext.scoring.scorer import Array, Scorer
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.estimator import HorovodEstimator
from horovod_spark_ext.spark_ml.model import MADE_UP_ROWS, HorovodModel
from horovod_spark_ext.spark_ml.params import ColumnParams
from horovod_spark_ext.spark_ml.params.preprocessing import TRAINED_WITH
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.spark_ml.saving.persistence import OBJECTS, Saveable
from horovod_spark_ext.training.classes import weight_parameter, weight_source
from horovod_spark_ext.training.data_module import validation_loader
from horovod_spark_ext.training.gpu_errors import trial_on_cpu
from horovod_spark_ext.training.job import Job, Outcome

__all__ = ["KerasEstimator", "KerasModel"]

logger = logging.getLogger(__name__)

_FOR_COMPILE = ("optimizer", "loss", "loss_weights", "metrics")
_NETWORK = "model.keras"
_CUSTOM_OBJECTS = "custom_objects"
_ENCODING = "encoding"


class _HoldsNetwork(ColumnParams, Saveable):
    """The base of the estimator and the model. It saves the network in the ``.keras`` format."""

    custom_objects: Option[Mapping[str, Any]] = option(
        "Classes and functions by name, as for `keras.models.load_model`. Those in the model are found "
        "without it.",
        checks.dict_of(),
    )

    def getCustomObjects(self) -> dict[str, Any]:
        """Get ``custom_objects``: classes and functions by name. It is an empty dict if there are none."""
        return self.getOrDefault("custom_objects") or {}

    def _network(self) -> Any:
        model = self.getModel()
        if not isinstance(model, keras.Model):
            raise ValueError(
                f"model must be a Keras 3 model, but got {type(model).__module__}.{type(model).__name__}. "
                "Build it with `import keras`, not tf_keras."
            )
        return model

    def _sequence_options(self) -> dict[str, Any]:
        # Keras has no ragged tensor that both back ends take, so such a column is padded and has a mask.
        options = super()._sequence_options()
        sequence_forms(**options)  # It refuses a column that is in both.
        pads = dict.fromkeys(options["ragged_cols"], LONGEST)
        return options | {"pad_to": {**options["pad_to"], **pads}, "ragged_cols": ()}

    def _pack(self, objects: dict[str, Any]) -> dict[str, bytes]:
        files, model = {}, None
        if "model" in objects:
            model = self._network()
            packed = Archive.of(model, self.getCustomObjects())
            files = {_NETWORK: packed.data, _CUSTOM_OBJECTS: pickling.dumps(packed.objects)}
            # Keras saves no attributes. A fitted model has its encoding among its parameters.
            if isinstance(self, HorovodEstimator) and TRAINED_WITH in vars(model):
                files[_ENCODING] = vars(model)[TRAINED_WITH].encode()
        return {**files, OBJECTS: archive.dumps(objects, model)}

    @classmethod
    def _unpack(cls, files: Mapping[str, bytes]) -> dict[str, Any]:
        model = None
        if _NETWORK in files:
            model = Archive(files[_NETWORK], pickle.loads(files[_CUSTOM_OBJECTS])).load()
            if _ENCODING in files:
                vars(model)[TRAINED_WITH] = files[_ENCODING].decode()
        objects: dict[str, Any] = archive.loads(files[OBJECTS], model)
        return objects


class KerasModel(_HoldsNetwork, HorovodModel):
    """A trained Keras network and its columns. ``transform`` adds a column for each output.

    ``getHistory()`` is a dict from each metric's name to its value in each epoch of the fit.
    """

    _floatx: Option[str] = option(
        "Keras's `floatx` during `transform`. The driver's if absent.",
        checks.one_of("bfloat16", "float16", "float32", "float64"),
    )

    def _estimator(self, values: dict[str, Any]) -> KerasEstimator:
        estimator = KerasEstimator(**values, custom_objects=self.getCustomObjects())
        estimator.fitted_floatx = self.getOrDefault("_floatx")
        return estimator

    def _network_state(self) -> Any:
        return Settings.current(self.getOrDefault("_floatx")), configs.state_of(self._network())

    def _scorer(self) -> Scorer:
        settings = Settings.current(self.getOrDefault("_floatx"))
        network = self._network()
        if not network.built:
            raise ValueError(f"The model {network.name!r} has no weights yet. Build or train it first.")
        # Executors recognise a network that they already have by its bytes, so those hold no time.
        saved = Archive.of(network, self.getCustomObjects()).undated()
        labels = self.getLabelColumns()
        columns = self._network_features(), self.getOutputCols() if labels is None else labels
        by_position = self.getOrDefault("_by_position")
        return KerasScorer(
            settings, pickling.dump_payload(saved), *columns, self.getInputShapes(), by_position
        )

    def _outputs(
        self, sizes: Sequence[int] | None, features: Callable[[], Mapping[str, Array] | None]
    ) -> tuple[Output, ...]:
        # With several outputs, horovod.spark failed on one that had more values than its scalar label.
        if self.getOrDefault("_from_horovod") and not self.getRawOutputs() and len(self.getOutputCols()) == 1:
            return tuple(replace(each, keeps_first=True) for each in super()._outputs([1], features))
        return super()._outputs(sizes, features)

    def _validation_batches(self, job: Job, opened: ExitStack) -> Iterable[Any]:
        inputs = Inputs(self._network(), job.feature_cols, None, by_position=job.by_position)

        def make_dataset(reader: Any, batch_size: int, *args: Any, **kwargs: Any) -> Iterable[Any]:
            return NumpyDataLoader(reader, batch_size, 0)

        # Without this keyword the default module hands out its loader's batches as they are.
        is_default = issubclass(job.data_module or PetastormDataModule, PetastormDataModule)
        extra = {} if is_default else {"make_dataset": make_dataset}
        batches = validation_loader(job, PetastormDataModule, opened, **extra)
        return (inputs.columns_of(each[0]) if type(each) in (tuple, list) else each for each in batches)

    def _loss_at(self, index: int, batch: Mapping[str, Array] | None, output: float, label: int) -> float:
        network, labels = self._network(), self.getLabelColumns()
        loss, position, key = network.loss, 0, None
        if len(labels) > 1:
            by_position = self.getOrDefault("_by_position")
            position = output_slots(network, network.output, labels, by_position=by_position).order[index]
            key = sorted(network.output)[position] if isinstance(network.output, dict) else None
        names = getattr(network, "output_names", None)
        layer = network.get_layer(names[position]) if names else network.layers[-1]
        if getattr(layer, "activation", None) is keras.activations.sigmoid:
            raise NotImplementedError("Keras gives such a loss the logit from before the sigmoid.")
        if isinstance(loss, dict):
            loss = loss[key or layer.name] if len(loss) > 1 else next(iter(loss.values()))
        elif isinstance(loss, list | tuple):
            loss = loss[position]
        pair = as_tensors([np.full((MADE_UP_ROWS, 1), each, "float32") for each in (label, output)])
        return float(keras.ops.mean(keras.losses.get(loss)(*pair)))

    def _float_dtype(self) -> str:
        return "float64" if self.getOrDefault("_floatx") == "float64" else float_dtype(self._network())


class KerasEstimator(_HoldsNetwork, HorovodEstimator[KerasModel]):
    """Trains a copy of a Keras 3 model on a DataFrame, with Keras's own ``fit`` on each worker.

    ``optimizer``, ``loss``, ``loss_weights`` and ``metrics`` are as in ``compile``. Where one is absent, a
    compiled model's own is used. With ``learning_rate`` and no optimizer at all, that is Adam.

    **The model**

    - Text reaches lookup layers on TensorFlow only. A subclassed model gets one tensor, or a tuple of them.
    - A preprocessing layer with no state is adapted on the training rows, after the transformations and
      without ``augment_fn``. For a ``Normalization`` that should change nothing, pass ``mean=0, variance=1``.
      Adapt a ``FeatureSpace`` or ``tf_idf`` yourself, and any layer under a loader of your own.
    - Compile a model with a ``compile`` of its own yourself. A subclassed model needs no ``get_config`` if it
      keeps each constructor argument in an attribute of the same name.
    - Gradients are averaged before the optimizer clips them, also in a custom ``train_step``. BatchNorm's
      moving statistics are averaged before validating and saving.
    - Metric variables are summed over the workers, unless ``add_variable`` names another ``aggregation``.

    **Callbacks**

    - They see and set the scaled rate. The returned model and all files hold the unscaled one.
    - When one stops a worker, all stop at that step. Batch hooks cost two small messages a step.
    - ``ModelCheckpoint``, ``CSVLogger`` and ``TensorBoard`` write on rank 0's host. Use ``run_id`` in place
      of ``BackupAndRestore``. ``keras.models.load_model`` reads the run's ``checkpoint.keras``.
    - In a resumed fit Keras's own keep their state. Yours keeps what its ``state_dict()`` returns, as JSON,
      if it has ``load_state_dict(state)``. ``on_train_begin`` is called again, and what it changes is undone.

    **Limits**

    - A resume is not exact with ``tf.random``'s ops, whose state cannot be saved. Use ``keras.random``.
    - With several workers, XLA and ``torch.compile`` are off. ``steps_per_execution`` is always 1.
    - On torch, an embedding's gradient travels as the whole table.
    - On TensorFlow with a GPU, a module that defines a transformation or a loader must not make tensors when
      it is imported.
    - To score with both back ends in one session, set ``spark.python.worker.reuse=false``.
    """

    _framework = "keras"
    _run_stem = "keras"
    _checkpoint_suffix = ".keras"
    _rounds_steps_up = True
    # For an evaluation, the model sets this to its fit's floatx, which the driver may have changed since.
    fitted_floatx: str | None = None

    model_fn: Option[Callable[..., Any]] = option(
        "In place of `model`: a function that builds the network once the rows are known. It may take "
        "`columns`. The driver calls it.\n\n"
        "Before that, columns are read as float32 unless `floatx` is float64, and the rate is scaled as "
        "for a mean unless `loss` is the estimator's. A network that needs something else is refused.",
        building.check_model_fn,
    )
    checkpoint_callback: Option[Any] = option(
        "A `BestModelCheckpoint` or `ModelCheckpoint`. `fit` returns the model that it saved last. That goes "
        "in the run, and its files also go to its `filepath`, as the driver sees it."
    )
    backend_env: Option[Mapping[str, str]] = option(
        "Environment variables for the workers. Never saved.",
        checks.dict_of(),
        default={"LIBHDFS_OPTS": "-Xms2048m -Xmx2048m"},
    )

    def get_model_class(self) -> type[KerasModel]:
        """Return the class of the model that ``fit`` builds."""
        return KerasModel

    def _builds_network(self) -> bool:
        return self.isSet("model_fn") and not self.isSet("model")

    def _known_network(self) -> Any:
        """Return the network, or None if ``model_fn`` has yet to build it."""
        return None if self._builds_network() else self._network()

    def _check_params(self) -> None:
        if self.isSet("model_fn") and self.isSet("model"):
            raise ValueError("Give model or model_fn, not both.")
        model = self._known_network()
        Settings.current()
        split_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        if issubclass(self.getDataModule() or object, NVTabularDataModule):
            raise ValueError(NO_NVTABULAR)
        if model is None:
            return  # The rest is checked once it is built.
        optimizer = self.getOptimizer()
        if optimizer is None and not (model.compiled or self.getLearningRate() or self._task()):
            raise ValueError(
                "KerasEstimator needs an optimizer. Pass optimizer= or learning_rate=, or compile the model."
            )
        if not isinstance(optimizer, keras.Optimizer | str | None):
            checks.refuse("optimizer", "a Keras 3 optimizer or its name, such as 'adam'", optimizer)
        self._check_loss("KerasEstimator", "train_step")
        if self.getDataModule() is None:
            self._check_ragged(model, Inputs(model, self._network_features(), None).columns)

    def _check_ragged(self, model: Any, inputs: Sequence[str]) -> None:
        """Refuse a network that would take the padding of a ragged column for items."""
        unmasked = [
            name for name in self.getRaggedCols() or () if name in inputs and mask_name(name) not in inputs
        ]
        if unmasked and not masks_zeros(model):
            raise ValueError(
                f"Keras gets the ragged column {unmasked[0]!r} padded with zeros, and the model cannot "
                "tell those from items. Give it keras.Input((None,), dtype='bool', "
                f"name={mask_name(unmasked[0])!r}), or name that mask in feature_cols. If no item is 0, "
                "Embedding(mask_zero=True) will do."
            )

    def _asks_for_mask(self, column: str) -> bool:
        if (model := self._known_network()) is not None and mask_name(column) in with_masks(
            model, self._network_features()
        ):
            return True
        return column in self._network_labels() and any(map(takes_mask, keras.tree.flatten(self._loss())))

    def _check_loss(self, caller: str, step: str) -> None:
        model = self._network()
        has_own_loss = model.compiled or overrides(model, step) or overrides(model, "compute_loss")
        if not self._network_labels():
            self._check_unlabelled(caller, step)
        elif self.getLoss() is None and not has_own_loss and not self._task():
            raise ValueError(f"{caller} needs a loss. Pass loss=, or compile the model.")
        has_loss = self._loss() is not None or self._has_default_loss() or overrides(model, "compile")
        if self.getLossWeights() is not None and not has_loss:
            raise ValueError(
                "loss_weights would have no effect, since there is no loss to weight. Pass loss=, or apply "
                "the weights in the model's own code."
            )

    def _check_unlabelled(self, caller: str, step: str) -> None:
        """Refuse what Keras's own step would ignore or fail on, where the only loss is from ``add_loss``."""
        if overrides(self._network(), step) or overrides(self._network(), "compute_loss"):
            return
        if self._loss() is not None:
            raise ValueError(
                f"{caller} needs label_cols, since the loss takes a label. To train without labels, leave "
                "the loss out, and call add_loss or override compute_loss in the model."
            )
        if self.getSampleWeightCol() is not None:
            raise ValueError(
                "sample_weight_col would have no effect, since Keras does not weight what add_loss is given. "
                "Apply sample_weight in the model's compute_loss, or leave sample_weight_col out."
            )

    def _loss(self) -> Any:
        return getattr(self._known_network(), "loss", None) if self.getLoss() is None else self.getLoss()

    def _has_default_loss(self) -> bool:
        if self._task() is None or self._builds_network() or self._loss() is not None:
            return False
        return not overrides(self._network(), "compile")

    def _has_default_optimizer(self) -> bool:
        is_compiled = getattr(self._known_network(), "compiled", False)
        return self._task() is not None and not self.isSet("optimizer") and not is_compiled

    def _sums_loss(self) -> bool:
        return sums_loss(self._loss())

    def _learning_rate(self) -> float | None:
        optimizer = self.getOptimizer() or getattr(self._known_network(), "optimizer", None)
        if isinstance(optimizer, str):
            with keras.saving.custom_object_scope(self.getCustomObjects()):
                optimizer = keras.optimizers.get(optimizer)
        inner = inner_optimizers(optimizer)
        return rate_of(inner[0]) if len(inner) == 1 else None

    def _run_signature(self) -> dict[str, str]:
        return super()._run_signature() | ({} if self._builds_network() else self._network_signature())

    def _network_signature(self) -> dict[str, str]:
        return {"loss": loss_kinds(self._loss()), "layers": layer_kinds(self._network())}

    def _saved_state(self, checkpoint: bytes) -> Mapping[str, Any]:
        return dict(state_in(checkpoint).get("course", {}))

    def _float_dtype(self) -> str:
        if self._builds_network():
            return "float64" if keras.config.floatx() == "float64" else "float32"
        return "float64" if self.fitted_floatx == "float64" else float_dtype(self._network())

    def _tensor_library(self) -> str:
        return str(keras.config.backend())

    def _worker_env(self) -> dict[str, str]:
        return {**self.getBackendEnv(), "KERAS_BACKEND": keras.config.backend()}

    def _worker_modules(self) -> list[str]:
        return [Trainer.__module__, engine_module(keras.config.backend())]

    def _scoring_modules(self) -> list[str]:
        # Keras itself must wait for `transform`, because its import fixes the back end of a process.
        library = (
            "torch" if keras.config.backend() == "torch" else "horovod_spark_ext.scoring.tensorflow_alone"
        )
        return [library, Settings.__module__]

    def _recipe(self, job: Job, saved: Archive | None = None) -> Recipe:
        """Describe the compiled network. ``saved`` takes the place of the estimator's own."""
        given = self._given(*_FOR_COMPILE)
        if "metrics" in given and not isinstance(given["metrics"], list | tuple | dict):
            given["metrics"] = [given["metrics"]]
        model, rate = self._network(), job.learning_rate
        if (rate is not None or self._task()) and not (model.compiled and averaged_optimizers(model)):
            given.setdefault("optimizer", "adam")
        saved = saved or Archive.of(model, self.getCustomObjects())
        return Recipe.of(model, saved, self._with_task(given, saved, job), job.backward_passes_per_step, rate)

    def _with_task(self, given: dict[str, Any], saved: Archive, job: Job) -> dict[str, Any]:
        needs_loss = self._has_default_loss()
        if (classes := self._classes()) is None:
            return tasks.for_regression(given, needs_loss=needs_loss) if self._task() else given
        return tasks.for_classification(
            given,
            saved,
            job,
            classes,
            loss=self._loss(),
            needs_loss=needs_loss,
            given_kind=self._output_kind(),
            may_be_soft=self.getAugmentFn() is not None,
        )

    def _evaluator(self, job: Job, sample: Sample | None) -> Evaluator:
        self._check_loss("evaluate", "test_step")
        recipe = self._recipe(job)
        if sample is not None and job.reader_options.size > 1:
            with recipe.archive.scope():
                copy = recipe.compiled()
                _check_metrics_add_up(copy, Layout(copy, job)(sample))
        return Evaluator(Settings.current(self.fitted_floatx), pickling.dump_payload(recipe))

    def _check_built(self, job: Job, read_as: str) -> None:
        """Check the result of ``model_fn``, which is now ``model``, also against what was decided before."""
        self._check_params()
        if job.lr_scale != 1 and self._sums_loss():
            raise ValueError(
                "model_fn compiled the network with a summed loss, whose rate must not be scaled by the "
                "number of workers. Pass scale_lr=False, or give the loss to the estimator."
            )
        if self._float_dtype() == "float64" != read_as:
            raise ValueError(
                "model_fn built a network in float64, but the columns were rounded to float32 before that "
                "was known. Call keras.config.set_floatx('float64') before fit, or pass model."
            )

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        if self._builds_network():
            read_as = self._float_dtype()
            self = self.copy({"model": building.build(self.getModelFn(), job), "model_fn": None})
            self._check_built(job, read_as)
        model = self._network()
        adapted = adapting.adapted(model, self.getCustomObjects(), job) if adapting.unadapted(model) else None
        recipe = self._recipe(job, adapted)
        others, selector = split_callbacks(self.getCallbacks(), self.getCheckpointCallback())
        validates = job.reader_options.val is not None
        check_monitors([*others, *filter(None, [selector])], None, validates=validates)
        callbacks = archive.dumps((others, selector), model, refers=True, optimizer=self.getOptimizer())

        # Whatever would fail on the workers, or when the first epoch is saved, fails here on a copy.
        copy = recipe.compiled()
        # A summed loss steps as a scaled rate would, and Horovod's programs pass that rate as initial_lr.
        factors = 1, job.lr_scale, job.reader_options.size if self._sums_loss() else 1
        check_schedules(copies := archive.loads(callbacks, copy)[0], copy, factors)
        if job.learning_rate is not None:
            check_rate_is_used(copies, job.learning_rate)
        if job.early_stopping is not None:
            check_best_epoch(others, selector, copy)
        with recipe.archive.scope():
            modes_of([*others, *filter(None, [selector])], copy)
        if job.reader_options.size > 1:
            _check_no_synchronized_layer(model)
        if sample is not None:
            with trial_on_cpu(self.getUseGpu()):
                self._try_on(sample, copy, job, recipe)
        return Trainer(
            Settings.current(),
            pickling.dump_payload(recipe),
            callbacks,
            self.getTensorflowDatasetPrefetchBufferSize(),
            saved_files(others, selector),
            self._network_signature() if job.builds_network else None,
        )

    def _try_on(self, sample: Sample, copy: Any, job: Job, recipe: Recipe) -> None:
        with recipe.archive.scope():
            batch = Layout(copy, job)(sample)
            if job.reader_options.size > 1:
                _check_metrics_add_up(copy, batch)
            if job.sample_weight_col is not None:
                _check_weights_are_used(copy, batch, job.sample_weight_col)
            if job.early_stopping is not None and not may_add_logs(self.getCallbacks()):
                self._check_monitor(
                    validates=job.reader_options.val is not None, names=_log_names(copy, batch)
                )
        if not self._network().built:
            if not adapting.unadapted(self._network()) and (late := adapting.unadapted(copy)):
                raise adapting.refusal(late[0], "only building makes it", "Build the model before fit")
            Archive.of(copy, recipe.archive.objects).load(compile=False)
        if job.mixed_precision is not None:
            Precision(copy, job.mixed_precision, as_tensors(batch[0]))

    def _model_params(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        trained, files = outcome.trained
        for each in files:
            each.fetch(job.run)
        return {
            "model": trained.load(),
            "custom_objects": {**trained.objects, **self.getCustomObjects()},
            "_floatx": keras.config.floatx(),
        }


def _log_names(model: Any, batch: tuple[Any, ...]) -> list[str] | None:
    """The names in an epoch's logs, with validation. None if only a worker's steps can show them."""
    if overrides(model, "train_step") or overrides(model, "test_step"):
        return None
    x, y, weights = keras.utils.unpack_x_y_sample_weight(as_tensors(batch))
    try:
        outputs = model(x)
        model.compute_loss(x, y, outputs, weights)  # It makes a metric for each output's loss.
        names = list(flattened(model.compute_metrics(x, y, outputs, weights)))
    except Exception:  # It may need a whole batch, or what only a worker has.
        logger.debug("The model's metrics do not run on the driver.", exc_info=True)
        return None
    return [*names, *(f"val_{name}" for name in names)]


def _check_weights_are_used(model: Any, batch: tuple[Any, ...], column: str) -> None:
    """Refuse a ``train_step`` or ``compute_loss`` whose gradients do not depend on the sample weights."""
    methods = [name for name in ("train_step", "compute_loss") if overrides(model, name)]
    if not methods:
        return
    x, y, weights = batch
    uneven = np.arange(weights.size, dtype=weights.dtype).reshape(weights.shape)
    try:
        first, second = (_gradients(model, (x, y, each)) for each in (np.ones_like(weights), uneven))
    except Exception:  # It may need what only a worker has. If not, a worker will raise the same error.
        logger.debug("The model's train_step does not run on the driver.", exc_info=True)
        return
    is_alike = len(first) == len(second) and all(map(np.array_equal, first, second))
    if is_alike and any(each.any() for each in first):
        raise ValueError(
            f"{weight_source(column)} would have no effect: the {' and '.join(methods)} of "
            f"{type(model).__name__} gives the same gradients for any weights. Pass the third entry of a "
            f"batch to the loss as sample_weight, or leave {weight_parameter(column)} out."
        )


def _gradients(model: Any, batch: tuple[Any, ...]) -> list[Any]:
    """The gradients of one step. The model's variables, its random state among them, do not change."""
    found: list[Any] = []
    restore = snapshot(model.variables)

    def record(grads: Any, trainable_variables: Any = None) -> None:
        dense = (keras.ops.convert_to_tensor(each) for each in grads if each is not None)
        found.extend(np.array(keras.ops.convert_to_numpy(each)) for each in dense)

    with ExitStack() as hooks:
        if keras.config.backend() == "torch":  # Dropout draws from torch's own generator there.
            import torch

            hooks.enter_context(torch.random.fork_rng())
        for optimizer in averaged_optimizers(model):
            hooks.enter_context(replaced(optimizer, "apply", record))
        untraced(model, "train_step")(as_tensors(batch))
    restore()
    return found


def _check_no_synchronized_layer(model: Any) -> None:
    """Refuse synchronized BatchNorm, which needs ``tf.distribute``. The workers do not use that."""
    for layer in layers_in(model):
        if isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized and layer.trainable:
            raise ValueError(
                f"synchronized=True would have no effect on the layer {layer.name!r}: each worker normalizes "
                "its own share of a batch. Leave it out, or pass num_proc=1."
            )


def _check_metrics_add_up(model: Any, batch: tuple[Any, ...]) -> None:
    """Refuse a user's metric whose variables, summed over two workers, are not those of one process."""
    compiled = compiled_metrics(model)
    metrics = [
        each
        for each in ([] if compiled is None else compiled.metrics)
        if is_users(type(each)) and all(variable.aggregation == "sum" for variable in each.variables)
    ]
    if not metrics or len(keras.tree.flatten(batch)[0]) < 2:
        return
    halves = []
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        half = as_tensors(keras.tree.map_structure(itemgetter(rows), batch))
        x, y, weights = keras.utils.unpack_x_y_sample_weight(half)
        halves.append((x, y, model(x), weights))

    def states(*parts: Any) -> list[list[Any]]:
        model.reset_metrics()
        for part in parts:
            model.compute_metrics(*part)
        return [[np.array(variable.numpy()) for variable in each.variables] for each in metrics]

    for metric, first, second, whole in zip(metrics, *map(states, halves), states(*halves), strict=True):
        expected = _result(metric, whole)
        if not np.allclose(_result(metric, map(np.add, first, second)), expected, 1e-3, 1e-6, equal_nan=True):
            raise ValueError(
                f"The variables of the metric {metric.name!r} do not add up over workers, so its value would "
                "depend on their number. Keep sums and counts in it, name another aggregation in "
                "add_variable, pass a plain function, which gets the whole validation set, or use num_proc=1."
            )


def _result(metric: Any, state: Any) -> Any:
    for variable, value in zip(metric.variables, state, strict=True):
        variable.assign(value)
    values = keras.tree.flatten(metric.result())
    return np.concatenate([np.ravel(keras.ops.convert_to_numpy(each)) for each in values]).astype(float)
