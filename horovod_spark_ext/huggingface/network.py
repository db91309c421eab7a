"""Builds a transformers model for a task, and stores a trained one as its configuration and its weights."""

from __future__ import annotations

import copy
import json
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn

from horovod_spark_ext.huggingface.pretrained import Pretrained, shared_tokenizer
from horovod_spark_ext.huggingface.tokenizing import CAUSAL_LM, IDS, SEGMENTS
from horovod_spark_ext.runs.blobs import Blob

# The others change the base's weights or need data, so their adapter would not fit the base as it is.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal")
_patching = threading.RLock()


class TextNetwork(nn.Module):
    """A transformers or peft model with its tokenizer's files.

    Its pickle holds those files and the weights by name, and no object of either library, so it outlives
    changes to their classes.
    """

    def __init__(self, transformer: Any, pretrained: Pretrained, task: str) -> None:
        super().__init__()
        self.transformer: Any = transformer
        self.pretrained, self.task = pretrained, task

    def forward(self, batch: Mapping[str, Any]) -> torch.Tensor:
        """Return the logits for a batch of tokens."""
        without_cache = {"use_cache": False} if self.task == CAUSAL_LM else {}
        logits: torch.Tensor = self.transformer(**self.inputs(batch), **without_cache).logits
        return logits

    def inputs(self, batch: Mapping[str, Any], *, pads_left: bool = False) -> dict[str, torch.Tensor]:
        """Pad a batch to its longest row. Some models find a text's end by the padding token."""
        ids, mask = batch[IDS].padded()
        ids = ids.masked_fill(~mask, self.transformer.config.get_text_config().pad_token_id)
        segments = {SEGMENTS: batch[SEGMENTS].padded()[0]} if SEGMENTS in batch else {}
        inputs = {IDS: ids, "attention_mask": mask.long(), **segments}
        # XLNet classifies by the last column, whatever the mask says.
        if not pads_left and getattr(self.transformer.config, "summary_type", None) != "last":
            return inputs
        order = (torch.arange(ids.shape[1], device=ids.device) + mask.sum(1, keepdim=True)) % ids.shape[1]
        return {name: each.gather(1, order) for name, each in inputs.items()}

    def save_pretrained(self, folder: Path, *, merge: bool) -> None:
        """Write the model or its adapter, and the tokenizer. ``merge`` changes this network for good."""
        model = self.transformer
        model = _merged(model) if merge and isinstance(model, peft.PeftModel) else model
        is_adapter = isinstance(model, peft.PeftModel)
        if (other := folder / ("config.json" if is_adapter else "adapter_config.json")).exists():
            raise FileExistsError(f"{other} would be loaded with this model's files. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        with _in_transformers():
            if is_adapter:
                # By default peft asks the hub whether the vocabulary has grown.
                model.save_pretrained(str(folder), save_embedding_layers=False)
                # It names the labels. Beside the adapter, transformers would take it for a whole model's.
                model.config.save_pretrained(folder / "base")
            else:
                model.save_pretrained(folder)
        self.pretrained.load(transformers.AutoTokenizer).save_pretrained(folder)

    def __reduce__(self) -> Any:
        model = self.transformer
        files = {**self.pretrained.files, "config.json": model.config.to_json_string().encode()}
        if self.task == CAUSAL_LM:
            files["generation_config.json"] = model.generation_config.to_json_string().encode()
        lora = (
            plain_lora("peft_config", model.active_peft_config) if isinstance(model, peft.PeftModel) else None
        )
        weights = dict(model.state_dict(keep_vars=True))
        return rebuild, (asdict(replace(self.pretrained, files=files)), self.task, lora, weights)


# Saved models name this function, so it must keep its name and its module.
def rebuild(
    fields: dict[str, Any], task: str, lora: dict[str, Any] | None, weights: dict[str, torch.Tensor]
) -> TextNetwork:
    pretrained = Pretrained(**fields)
    model = _without_weights(pretrained, task, lora)
    model.load_state_dict(weights, assign=True)
    return TextNetwork(model, pretrained, task).eval()


def build(
    pretrained: Pretrained,
    weights: Mapping[str, Blob],
    task: str,
    classes: Sequence[Any] | None,
    lora: Mapping[str, Any] | None,
) -> TextNetwork:
    """Load the pretrained weights in float32, with a head for the task and any adapter."""
    tokenizer, trusted = shared_tokenizer(pretrained), {"trust_remote_code": pretrained.trust_remote_code}
    with pretrained.folder(weights) as folder, _in_transformers():
        config = transformers.AutoConfig.from_pretrained(folder, **trusted)
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        earlier = [str(name).casefold() for _, name in sorted(config.id2label.items())]
        if task != CAUSAL_LM:
            config.id2label = dict(enumerate(map(str, classes or ["prediction"])))
            config.label2id = {name: index for index, name in config.id2label.items()}
            config.problem_type = "single_label_classification" if classes else "regression"
        model, report = _auto_class(task).from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # A head for other classes is drawn anew.
            output_loading_info=True,
            **trusted,
        )
    drawn = sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})
    body = f"{model.base_model_prefix}."
    if lacking := [
        name for name in drawn if task == CAUSAL_LM or (name.startswith(body) and "pooler" not in name)
    ]:
        raise ValueError(
            f"model {pretrained.name!r} has no weights that fit {len(lacking)} tensors of a "
            f"{type(model).__name__}, such as {lacking[0]!r}. Give a model that was pretrained for this task."
        )
    if task == CAUSAL_LM:
        _configure_generation(model.generation_config, tokenizer)
    elif classes:
        _keep_meanings(model, earlier, [str(each).casefold() for each in classes])
    if lora is not None:
        # The adapter must bring the head and any new pooler. peft cannot load a kept layer inside another.
        kept = {name.rpartition(".")[0] for name in drawn if name.startswith(body)}
        kept |= {*(lora.get("modules_to_save") or ()), *(() if task == CAUSAL_LM else _head(model))}
        lora = {**lora, "task_type": _peft_task(task), "modules_to_save": sorted(kept) or None}
    return TextNetwork(_adapted(model, pretrained, lora), pretrained, task).train()


def check_task(pretrained: Pretrained, task: str, lora: Mapping[str, Any] | None) -> None:
    """Raise ``ValueError`` unless the model can be built for the task, with any adapter."""
    config = pretrained.load(transformers.AutoConfig)
    if task == CAUSAL_LM:
        # An encoder has such a head too, but sees the very token that it should predict.
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_decoder = getattr(config, "is_decoder", False) or not (is_encoder or config.is_encoder_decoder)
        is_known = is_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    else:
        is_known = type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if not is_known and _auto_class(task).__name__ not in getattr(config, "auto_map", ()):
        raise ValueError(
            f"model {pretrained.name!r} is a {config.model_type} model, which cannot be trained for "
            f"task={task!r}. Choose another model or another task."
        )
    if not getattr(shared_tokenizer(pretrained), needed := "eos_token" if task == CAUSAL_LM else "pad_token"):
        raise ValueError(f"The tokenizer of {pretrained.name!r} has no {needed}. Set one, and save it again.")
    if lora is None:
        return
    if lora.get("task_type", _peft_task(task)) != _peft_task(task):
        raise ValueError(
            f"peft_config has task_type={lora['task_type']!r}, but task is {task!r}. Leave it out."
        )
    _without_weights(pretrained, task, lora)  # peft names the layers that it cannot find.


def plain_lora(name: str, value: Any) -> dict[str, Any]:
    """Check a ``LoraConfig`` or its keywords, and return those that are not defaults as plain data."""
    try:
        config = peft.LoraConfig(**value) if isinstance(value, Mapping) else value
    except TypeError as error:
        raise ValueError(f"{name} must hold keywords of peft.LoraConfig: {error}.") from None
    if type(config) is not peft.LoraConfig:
        raise ValueError(f"{name} must be a peft.LoraConfig or its keywords, but got {type(value).__name__}.")
    if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        raise ValueError(
            f"init_lora_weights={config.init_lora_weights!r} needs data or changes the pretrained weights. "
            f"Use one of {list(_PLAIN_INITIALISATIONS)}."
        )
    if config.trainable_token_indices is not None:
        raise ValueError(
            f"{name} cannot have trainable_token_indices. Name the embedding in modules_to_save."
        )
    defaults = peft.LoraConfig().to_dict()
    changed = {key: each for key, each in config.to_dict().items() if each != defaults[key]}
    for key in ("base_model_name_or_path", "revision", "inference_mode"):
        changed.pop(key, None)
    return dict(json.loads(json.dumps(changed, default=sorted, sort_keys=True)))


def _auto_class(task: str) -> Any:
    is_causal = task == CAUSAL_LM
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForSequenceClassification


def _peft_task(task: str) -> str:
    return "CAUSAL_LM" if task == CAUSAL_LM else "SEQ_CLS"


def _without_weights(pretrained: Pretrained, task: str, lora: Mapping[str, Any] | None) -> Any:
    """Build the model with its weights on the meta device, and with the buffers that no file holds."""
    trusted = {"trust_remote_code": pretrained.trust_remote_code}
    with pretrained.folder() as folder, _in_transformers():
        config = transformers.AutoConfig.from_pretrained(folder, **trusted)
        with torch.device("meta"):
            model = _auto_class(task).from_config(config, **trusted)
        for layer in model.modules():
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, torch.empty_like(buffer, device="cpu"))
        model.initialize_weights()
        if task == CAUSAL_LM and "generation_config.json" in pretrained.files:
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        with torch.device("meta"):
            return _adapted(model, pretrained, lora)


def _adapted(model: Any, pretrained: Pretrained, lora: Mapping[str, Any] | None) -> Any:
    """Give the model its real name in place of a temporary folder's, and add the adapter."""
    model.name_or_path = model.config.name_or_path = pretrained.name
    if lora is None:
        return model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out is set to")  # peft corrects it for GPT-2's layers.
        config = peft.LoraConfig(**copy.deepcopy(dict(lora)))  # peft adds to its lists.
        return peft.get_peft_model(model, config, revision=pretrained.revision)


def _merged(model: Any) -> Any:
    """Add the adapter to the weights. Of two layers with tied weights, it must change only its own."""
    first, last = model.get_input_embeddings(), model.get_output_embeddings()
    adapted = [each for each in (first, last) if isinstance(each, peft.tuners.lora.LoraLayer)]
    if adapted and last is not None and first.weight is last.weight:
        layer: Any = adapted[0].get_base_layer()
        layer.weight = nn.Parameter(layer.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model.merge_and_unload()


def _head(model: Any) -> dict[str, nn.Module]:
    """Find a classifier's parts that have weights and follow its body."""
    parts = model.named_children()
    return {name: each for name, each in parts if each is not model.base_model and list(each.parameters())}


def _keep_meanings(model: Any, earlier: list[str], classes: list[str]) -> None:
    """Put the outputs of a head that already knows these classes in their new order."""
    if len(earlier) != len(classes) or sorted(set(earlier)) != sorted(classes):
        return
    layers = [
        each for part in _head(model).values() for each in part.modules() if isinstance(each, nn.Linear)
    ]
    for last in [each for each in layers if each.out_features == len(classes)][-1:]:
        for each in last.parameters():
            each.data = each.data[[earlier.index(name) for name in classes]]


def _configure_generation(config: Any, tokenizer: Any) -> None:
    """Stop at the token that ends each training text, besides any that the model stopped at before."""
    ends = [config.eos_token_id] if isinstance(config.eos_token_id, int) else config.eos_token_id or []
    if tokenizer.eos_token_id not in ends:
        config.eos_token_id = [*ends, tokenizer.eos_token_id]
    config.pad_token_id = tokenizer.pad_token_id


@contextmanager
def _in_transformers() -> Iterator[None]:
    """Let one thread at a time build or save a model, quietly.

    transformers patches torch meanwhile, and two threads of a tuner would leave it patched. Every rank would
    also draw a bar, and report the new head as missing.
    """
    logging: Any = transformers.logging
    with _patching:
        level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(level)
            if has_bars:
                logging.enable_progress_bar()
