"""Reads some rows of a matrix in a ``.npy`` or safetensors file, a piece at a time."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import torch

from data_loaders.storage import files, urls
from horovod_spark_ext.runtime.progress import beat

_PIECE_BYTES = 8 << 20
_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_NUMPY_TYPES = {"<f2": "F16", "<f4": "F32", "<f8": "F64"}


class VectorFile:
    """A matrix in a file. safetensors' own reader needs a local path, and keeps what it has read mapped.

    Attributes:
        shape: Its rows and columns.

    Raises:
        ValueError: If the file holds no such matrix.
    """

    def __init__(
        self, path: str | os.PathLike[str], key: str | None, storage_options: Mapping[str, Any] | None
    ) -> None:
        self._name = urls.redact(os.fspath(path))
        self._fs, self._path = files.url_to_fs(os.fspath(path), storage_options)
        with self._fs.open(self._path, "rb") as file:
            if self._path.endswith(".safetensors"):
                self.shape, kind, self._start = self._safetensors_header(file, key)
            elif self._path.endswith(".npy") and key is None:
                self.shape, kind, self._start = self._numpy_header(file)
            else:
                raise ValueError(
                    f"A table is read from a .npy file, or by its key from a .safetensors file, but got "
                    f"{self._name} and key={key!r}."
                )
        if len(self.shape) != 2 or kind not in _TYPES:
            raise ValueError(f"A table is a matrix of floats, but {self._name} has {kind} of {self.shape}.")
        self._dtype = _TYPES[kind]

    def _numpy_header(self, file: IO[bytes]) -> tuple[tuple[int, ...], str, int]:
        formats = np.lib.format
        read = (
            formats.read_array_header_1_0
            if formats.read_magic(file)[0] == 1
            else formats.read_array_header_2_0
        )
        shape, is_by_column, dtype = read(file)
        if is_by_column:
            raise ValueError(f"{self._name} is stored by column. Save np.ascontiguousarray of the matrix.")
        return shape, _NUMPY_TYPES.get(dtype.str, dtype.str), file.tell()

    def _safetensors_header(self, file: IO[bytes], key: str | None) -> tuple[tuple[int, ...], str, int]:
        length = int.from_bytes(file.read(8), "little")
        if length > self._fs.size(self._path):
            raise ValueError(f"{self._name} is not a whole safetensors file.")
        entries = json.loads(file.read(length))
        entries.pop("__metadata__", None)
        key = next(iter(entries)) if key is None and len(entries) == 1 else key
        if key not in entries:
            raise ValueError(f"key must be one of {list(entries)} in {self._name}, but got {key!r}.")
        entry = entries[key]
        return tuple(entry["shape"]), entry["dtype"], 8 + length + entry["data_offsets"][0]

    @torch.no_grad()
    def read_into(self, rows: torch.Tensor, held: range) -> None:
        row_bytes = self.shape[1] * self._dtype.itemsize
        with self._fs.open(self._path, "rb") as file:
            file.seek(self._start + held.start * row_bytes)
            for piece in rows.split(max(1, _PIECE_BYTES // row_bytes)) if held else ():
                data = bytearray(file.read(len(piece) * row_bytes))
                if len(data) != len(piece) * row_bytes:
                    raise ValueError(f"{self._name} ends before its last row. Write it again.")
                piece.copy_(torch.frombuffer(data, dtype=self._dtype).view(piece.shape))
                beat()
