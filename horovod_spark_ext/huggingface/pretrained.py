"""Fetches a pretrained model on the driver, and opens its files anywhere without the hub."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from data_loaders.storage import urls
from horovod_spark_ext.runs.blobs import Blob, LocalBlob, StoredBlob, checksum
from horovod_spark_ext.scoring.host_copies import on_this_host

_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja")
# In order of preference. A repository often has its weights in several formats.
_WEIGHT_FILES = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)


@dataclass(frozen=True)
class Pretrained:
    """All of a pretrained model but its weights. Saved models hold these fields as plain data.

    Attributes:
        name: Its name on the hub, or its folder's absolute path. An adapter names this as its base.
        revision: The commit that was fetched from the hub.
        files: The configuration, the tokenizer and any trusted code, in transformers' own formats.
    """

    name: str
    revision: str | None
    trust_remote_code: bool
    files: Mapping[str, bytes] = field(repr=False)

    def __hash__(self) -> int:
        return hash(tuple(self.files.values()))

    @contextmanager
    def folder(self, weights: Mapping[str, Blob] | None = None) -> Iterator[Path]:
        """Yield a local folder with the files and ``weights``, for ``from_pretrained``."""
        weights = weights or {}
        if any(isinstance(each, StoredBlob) and not urls.is_local(each.url) for each in weights.values()):
            weights = on_this_host(weights, digest_of(weights))
        with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as parent, ExitStack() as opened:
            # transformers keeps a copy of a model's code under the name of its folder.
            code = b"".join(data for name, data in self.files.items() if name.endswith(".py"))
            (folder := Path(parent, f"pretrained_{hashlib.sha256(code).hexdigest()[:16]}")).mkdir()
            for name, data in self.files.items():
                (folder / name).write_bytes(data)
            for name, blob in weights.items():
                (folder / name).symlink_to(opened.enter_context(blob.as_file()))
            yield folder

    def load(self, kind: Any) -> Any:
        """Load a new ``AutoConfig`` or ``AutoTokenizer``."""
        with self.folder() as folder:
            return kind.from_pretrained(folder, trust_remote_code=self.trust_remote_code)


@functools.lru_cache(maxsize=4)
def shared_tokenizer(pretrained: Pretrained) -> Any:
    """Return this process's tokenizer, since loading one can take longer than a task's rows do."""
    return pretrained.load(transformers.AutoTokenizer)


def fetch(name: str, revision: str | None, trust_remote_code: bool) -> tuple[Pretrained, dict[str, Blob]]:
    """Find a model in a folder or on the hub, and return it with the files of its weights.

    Raises:
        OSError: If it cannot be fetched, or lacks a configuration, a tokenizer or weights.
        ValueError: If it needs code that is not trusted, or is of a kind that cannot be trained.
    """
    if (folder := Path(name).expanduser()).is_dir():
        if revision is not None:
            raise ValueError(f"revision picks a version on the hub, but {name!r} is a folder. Leave it out.")
        name = os.path.abspath(folder)
    else:
        folder = _download(name, revision, trust_remote_code)
        revision = folder.name
    if not (weights := _weight_files(folder)) or not (folder / "config.json").exists():
        raise FileNotFoundError(
            f"model {name!r} lacks config.json or the weights (model.safetensors or pytorch_model.bin). Give "
            "a whole transformers model. To go on from an adapter, write it with save_pretrained(merge=True)."
        )
    pretrained = Pretrained(name, revision, trust_remote_code, _small_files(name, folder, trust_remote_code))
    return pretrained, {path.name: _blob(path.resolve()) for path in weights}


def digest_of(weights: Mapping[str, Blob]) -> str:
    listing = sorted((name, each.sha256) for name, each in weights.items())
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _download(name: str, revision: str | None, trust_remote_code: bool) -> Path:
    small = [*_SMALL_FILES, *(["*.py"] if trust_remote_code else [])]
    download = functools.partial(huggingface_hub.snapshot_download, revision=revision, ignore_patterns="*/*")
    try:
        for weights in _WEIGHT_FILES:
            if _weight_files(folder := Path(str(download(name, allow_patterns=[*small, *weights])))):
                break
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise OSError(
            f"model {name!r} is no folder on the driver, and could not be fetched from the Hugging Face hub: "
            f"{str(error).strip().partition(chr(10))[0]} Check the name, set HF_TOKEN for a private model, "
            "or pass a folder that save_pretrained wrote."
        ) from error
    return folder


def _weight_files(folder: Path) -> list[Path]:
    for weights, index in _WEIGHT_FILES:
        if found := sorted(folder.glob(weights)):
            return [*found, *folder.glob(index)]
    return []


def _small_files(name: str, folder: Path, trust_remote_code: bool) -> dict[str, bytes]:
    """Have transformers write what it needs, since a user's folder may hold data that must not travel."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(
            f"model {name!r} comes with Python code, which would run on the driver and every executor. Read "
            "it, and then pass trust_remote_code=True."
        ) from None
    # Without its files transformers makes a tokenizer that takes every word for unknown.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileNotFoundError(f"model {name!r} has no tokenizer. Add one with its save_pretrained.")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"model {name!r} is quantized, which is not supported. Give its unquantized base.")
    if trust_remote_code and "--" in str(getattr(config, "auto_map", "")):
        raise ValueError(
            f"model {name!r} takes its code from another repository, for which executors would need the hub. "
            "Load it once, and pass the folder that its save_pretrained writes."
        )
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    copied = ["config.json", "generation_config.json", *(["*.py"] if trust_remote_code else [])]
    with tempfile.TemporaryDirectory(prefix="horovod-spark-ext-") as written:
        tokenizer.save_pretrained(written)
        paths = [*Path(written).iterdir(), *(path for each in copied for path in folder.glob(each))]
        return {path.name: path.read_bytes() for path in sorted(paths) if path.is_file()}


def _blob(path: Path) -> LocalBlob:
    status = path.stat()
    return LocalBlob(_checksum(path, status.st_size, status.st_ctime_ns), status.st_size, path)


@functools.lru_cache(maxsize=256)
def _checksum(path: Path, *version: int) -> str:
    """Hash a file once for all of a tuner's fits."""
    return checksum(path)
