"""The estimator that fine-tunes a pretrained text model, and the model that it makes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import transformers
from pyspark.sql import DataFrame

from data_loaders.reading.transformation import Step
from horovod_spark_ext.huggingface import loop, network, tokenizing
from horovod_spark_ext.huggingface.network import TextNetwork
from horovod_spark_ext.huggingface.params import TextParams
from horovod_spark_ext.huggingface.pretrained import Pretrained, digest_of, fetch
from horovod_spark_ext.huggingface.scorer import TextScorer
from horovod_spark_ext.runs.blobs import Blob
from horovod_spark_ext.runs.record import Run
from horovod_spark_ext.scoring.layouts import Layout
from horovod_spark_ext.scoring.outputs import STRING
from horovod_spark_ext.spark_ml import checks
from horovod_spark_ext.spark_ml.batching import Batching
from horovod_spark_ext.spark_ml.declaration import Option, option
from horovod_spark_ext.spark_ml.planning import Sample
from horovod_spark_ext.staging.request import PreparedData
from horovod_spark_ext.staging.validation_frame import OpenData
from horovod_spark_ext.torch import internals
from horovod_spark_ext.torch.estimator import ModuleEstimator, TorchModel
from horovod_spark_ext.torch.saving.bundle import Bundle
from horovod_spark_ext.torch.sharding import WORKER_MODULES
from horovod_spark_ext.torch.training.trainer import TorchTask
from horovod_spark_ext.training.job import Job, Outcome, Trainer

__all__ = ["HuggingFaceEstimator", "HuggingFaceModel"]

_RATE, _LORA_RATE = 5e-5, 2e-4
_GENERATED = "generated_text"
# A model's own settings may sample, and a task that Spark runs again must give the same rows.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
}
_FOR_GENERATION = ("max_new_tokens", "generation_args")
# The shared parameters that have no place here, by what the user can do instead.
_REFUSED = {
    "Name the texts in text_cols. max_length cuts them, and each batch is padded to its longest": (
        *("feature_cols", "categorical_cols", "continuous_cols", "hash_cols", "input_shapes", "label_shapes"),
        *("pad_to", "truncate_to", "mask_cols", "shared_vocabularies", "preprocessing"),
    ),
    "The task decides the network, the loss and the metrics. For others, give TorchEstimator a train_fn": (
        *("model_fn", "optimizer", "optimizer_fn", "train_minibatch_fn", "callbacks", "metrics"),
        *("loss", "loss_constructors", "loss_weights", "output_kind"),
    ),
    "The built-in reader tokenizes the rows. Change them in a transformation": (
        "data_module",
        "reader_engine",
    ),
}


class HuggingFaceModel(TextParams, TorchModel):
    """A fine-tuned text model. ``transform`` adds the task's columns, or else ``generated_text``."""

    batch_size: Option[int] = option(
        "The most rows that `transform` gives the network at once.", checks.positive, default=32
    )

    def getModel(self) -> Any:
        """Get the transformers model, or with LoRA the peft model. One that is only in files is loaded."""
        return None if (trained := self.getOrDefault("model")) is None else trained.transformer

    def getTokenizer(self) -> Any:
        """Get a new copy of the model's tokenizer."""
        return self._module().pretrained.load(transformers.AutoTokenizer)

    def getOutputCols(self) -> list[str]:
        """Get ``outputCols``: the columns that ``transform`` adds."""
        return (
            self.getOrDefault("outputCols") or [_GENERATED] if self._is_causal() else super().getOutputCols()
        )

    def save_pretrained(self, path: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Write the model and its tokenizer for plain transformers, or with LoRA the adapter for plain peft.

        Args:
            path: A folder on this machine.
            merge: With LoRA, write one whole model with the adapter added to its weights.

        Raises:
            ValueError: If ``path`` is a URL.
            FileExistsError: If it holds an adapter and this is a whole model, or the reverse.
        """
        if "://" in os.fspath(path):
            raise ValueError("save_pretrained writes a local folder. Copy that to the store, or use save.")
        self._bundle().open("mapped")["model"].save_pretrained(Path(path), merge=merge)

    def _module(self) -> TextNetwork:
        module = self.getOrDefault("model") if (deferred := self._deferred()) is None else deferred.outline
        if not isinstance(module, TextNetwork):
            checks.refuse("model", "the network of a HuggingFaceEstimator's fit", module)
        return module

    def _bundle(self) -> Bundle:
        return sent if isinstance(sent := self._network(), Bundle) else Bundle.of({"model": sent})

    def _encoding(self) -> Step:
        pretrained, texts = self._module().pretrained, self._texts()
        length = tokenizing.checked_length(pretrained, self.getMaxLength(), len(texts))
        if not self._is_causal():
            return tokenizing.EncodeTexts(pretrained, texts, length)
        room, _ = tokenizing.generation_lengths(pretrained, self.getMaxNewTokens())
        return tokenizing.EncodePrompts(pretrained, texts[0], min(length, room))

    def _scorer(self) -> TextScorer:
        if not self._is_causal():
            return TextScorer(self._network(), None)
        given = {**_GREEDY, **(self.getGenerationArgs() or {})}
        _, new = tokenizing.generation_lengths(self._module().pretrained, self.getMaxNewTokens())
        return TextScorer(self._network(), given | {"max_new_tokens": new})

    def _record_fit(
        self,
        surroundings: Mapping[str, Any],
        job: Job,
        data: PreparedData,
        sample: Sample | None,
        launch: Callable[[Trainer], Outcome],
    ) -> None:
        # The task says what the outputs are, so the network need not be tried on a sample.
        super()._record_fit(surroundings, job, data, None, launch)

    def _estimator(self, values: dict[str, Any]) -> Any:
        pretrained = self._module().pretrained
        own: dict[str, Any] = {"model": pretrained.name, "feature_cols": None, "text_cols": self._texts()}
        own |= {"_start": _Start(pretrained, self._bundle().files), **self._given("max_length")}
        return HuggingFaceEstimator(**values | own)


@dataclass(frozen=True)
class _Start:
    pretrained: Pretrained
    files: Mapping[str, Blob] = field(repr=False)  # The pretrained weights, or the network to evaluate.


def _model_name(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        checks.refuse(name, "a name on the Hugging Face hub, or a folder that save_pretrained wrote", value)
    return os.fspath(value)


def _below(most: float) -> Callable[[str, Any], float]:
    def check(name: str, value: Any) -> float:
        if not 0 <= (number := checks.number(name, value)) < most:
            checks.refuse(name, f"a number from 0 up to but not including {most:g}", value)
        return float(number)

    return check


class HuggingFaceEstimator(TextParams, ModuleEstimator[HuggingFaceModel]):
    """Fine-tunes a pretrained transformers model on text columns, whole or with LoRA.

    The driver fetches the model and sends it through the store, so executors need no access to the hub. The
    loop is a ``train_fn``: AdamW with a linear warm-up and decay, and clipping.

    A head with the right number of outputs is trained further, and any other is replaced. If its labels have
    the classes' names, each class starts from its own output. In ``"causal-lm"`` every token of an update has
    the same weight, and a start or end token that a template wrote is not added again. An empty text is an
    ordinary row, and an empty completion teaches the model to stop. Rows of like length share a batch unless
    ``group_by_length=[]``. A later fit of a run spreads the schedule over all its steps, and is refused with
    other pretrained weights. ``feature_cols``, ``data_module`` and Petastorm as the reader are refused.
    """

    _framework = "torch"
    _run_stem = "huggingface"

    model: Option[Any] = option("A name on the Hugging Face hub, or a folder on the driver.", _model_name)
    revision: Option[str] = option("The branch, tag or commit to fetch from the hub.", checks.text)
    trust_remote_code: Option[bool] = option(
        "Whether Python code that comes with the model may run.", checks.flag, default=False
    )
    text_cols: Option[Sequence[str]] = option(
        "One text column, or a pair. In `'causal-lm'` it is the prompt if `label_cols` names a completion.",
        checks.names,
    )
    peft_config: Option[Any] = option(
        "A `peft.LoraConfig`, or a dict of its keywords. Only the adapter and the head are then trained.",
        network.plain_lora,
    )
    learning_rate: Option[float] = option(
        "AdamW's highest rate. By default 5e-5, and 2e-4 with LoRA. It is never scaled.", checks.rate
    )
    weight_decay: Option[float] = option(
        "AdamW's decay of all weights but biases and norms.", _below(float("inf")), default=0.01
    )
    warmup_ratio: Option[float] = option(
        "The share of the steps in which the rate rises from 0. It then falls to 0.", _below(1), default=0.1
    )
    max_grad_norm: Option[float] = option(
        "Before each update, the averaged gradients are scaled down together to at most this norm.",
        checks.rate,
        default=1.0,
    )

    _start: Option[_Start] = option("What one fit or evaluation starts from. Only its own copy has this.")

    def get_model_class(self) -> type[HuggingFaceModel]:
        """Return the class of the model that ``fit`` builds."""
        return HuggingFaceModel

    @property
    def _pretrained(self) -> Pretrained:
        return cast(_Start, self.getOrDefault("_start")).pretrained

    @property
    def _files(self) -> Mapping[str, Blob]:
        return cast(_Start, self.getOrDefault("_start")).files

    def _fit_on(self, open_data: OpenData, dataset: DataFrame | None) -> HuggingFaceModel:
        self._check_shared_params()
        start = _Start(*fetch(self.getModel(), self.getRevision(), self.getTrustRemoteCode()))
        return super(HuggingFaceEstimator, self.copy({"_start": start}))._fit_on(open_data, dataset)

    def _check_shared_params(self) -> None:
        for remedy, names in _REFUSED.items():
            for name in filter(self._is_given, filter(self.hasParam, names)):
                raise ValueError(f"HuggingFaceEstimator takes no {name}. {remedy}.")
        for name in ("model", "task", "text_cols"):
            if not self.getOrDefault(name):
                raise ValueError(f"HuggingFaceEstimator needs {name}, and it is not set.")
        counts = len(self._named_features()), len(self._network_labels())
        if counts not in (((1, 0), (1, 1)) if self._is_causal() else ((1, 1), (2, 1))):
            wanted = "one text column or a pair, and one label column"
            if self._is_causal():
                wanted = "one text column. For a prompt and a completion, name the completion in label_cols"
            raise ValueError(
                f"text_cols is {self.getTextCols()} and label_cols is {self.getLabelCols()}, but "
                f"task={self.getTask()!r} takes {wanted}."
            )
        super()._check_shared_params()

    def _check_params(self) -> None:
        super()._check_params()
        network.check_task(self._pretrained, self.getTask(), self.getPeftConfig())
        self._encoding()
        if self._is_causal():
            tokenizing.generation_lengths(self._pretrained, self.getMaxNewTokens())

    def _without_effect(self) -> dict[str, str]:
        unused = () if self._is_causal() else _FOR_GENERATION
        return super()._without_effect() | dict.fromkeys(unused, "only task='causal-lm' generates")

    def _named_features(self) -> list[str]:
        return list(self.getTextCols() or ())

    def _texts(self) -> list[str]:
        return [*self._named_features(), *(self._network_labels() if self._is_causal() else ())]

    def _encoding(self) -> Step:
        texts = self._texts()
        length = tokenizing.checked_length(self._pretrained, self.getMaxLength(), len(self._named_features()))
        if not self._is_causal():
            return tokenizing.EncodeTexts(self._pretrained, texts, length)
        return tokenizing.EncodeExamples(self._pretrained, texts[0] if texts[1:] else None, texts[-1], length)

    def _builds_network(self) -> bool:
        return True

    def _unscaled_by(self) -> str:
        return "learning_rate"

    def _learning_rate(self) -> float:
        return self.getLearningRate() or (_RATE if self.getPeftConfig() is None else _LORA_RATE)

    def _metric_names(self) -> list[str]:
        names = ["loss", *(["accuracy"] if self._task() == "classification" else [])]
        return [*names, *(f"val_{name}" for name in names)]

    def _run_signature(self) -> dict[str, str]:
        return super()._run_signature() | {
            "loss": f"that of HuggingFaceEstimator for {self.getTask()}",
            "the checksum of the pretrained weights": digest_of(self._files),
            "peft_config": json.dumps(self.getPeftConfig(), sort_keys=True),
        }

    def _worker_modules(self) -> list[str]:
        own = [TorchTask.__module__, loop.__name__, internals.COMPILER_MODULE]
        return [*own, *(WORKER_MODULES if self._shards() else ())]

    def _job(self, run: Run, workers: int, data: PreparedData, batching: Batching) -> Job:
        stored = {} if self._user_transformation().has_user_steps else data.train.columns
        for name in self._texts():
            if name in stored and stored[name].dtype.kind != "O":
                raise tokenizing.not_text_error(name, stored[name].stored_type)
        job = super()._job(run, workers, data, batching)
        if (augment_fn := job.reader_options.augment_fn) is None:
            return job
        augment_fn = tokenizing.AugmentTexts(augment_fn, self._texts(), self._encoding())
        return replace(job, reader_options=replace(job.reader_options, augment_fn=augment_fn))

    def _objective(self, job: Job) -> loop.Objective:
        return loop.Objective(self.getTask(), next(iter(job.label_cols), None), job.sample_weight_col)

    def _trainer(self, job: Job, sample: Sample | None) -> Trainer:
        rates = self._learning_rate(), self.getWeightDecay(), self.getWarmupRatio(), self.getMaxGradNorm()
        classes = None if (known := self._classes()) is None else list(known.labels)
        build = partial(
            network.build, self._pretrained, self._files, self.getTask(), classes, self.getPeftConfig()
        )
        function = loop.FineTuning(self._objective(job), *rates, job.backward_passes_per_step)
        return TorchTask(Bundle.of({"train_fn": function}), arguments=(build,), cuts_batches=True).fit

    def _evaluator(self, job: Job, sample: Sample | None) -> Trainer:
        arguments = self._objective(job), Bundle(self._files)
        return TorchTask(Bundle.of({"train_fn": loop.evaluate}), arguments=arguments).measure

    def _model_params(self, job: Job, outcome: Outcome) -> dict[str, Any]:
        size = len(self._classes() or [None])
        layout = Layout(element=STRING if self._is_causal() else "float64", shape=[size])
        outputs = {"_output_sizes": [size], "_output_layouts": [layout]}
        return {**outcome.trained, **self._given("max_length", *_FOR_GENERATION), **outputs}
