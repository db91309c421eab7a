"""Reads and writes the files of ``torch.save``, and tells whether loading one could run code."""

from __future__ import annotations

import io
import pickle
import zipfile
from typing import IO, Any

import torch


def read_plain(file: IO[bytes], *, mmap: bool = False) -> Any:
    """Load a file of ``torch.save``. Raises ``pickle.UnpicklingError`` if that could run code."""
    # torch.load runs a TorchScript archive, and some releases run code in its format before zip.
    try:
        names = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        names = []
    file.seek(0)
    if not names or file.read(4) != b"PK\x03\x04" or any(name.endswith("constants.pkl") for name in names):
        raise pickle.UnpicklingError("It is not a file of torch.save.")
    file.seek(0)
    return load_file(file, weights_only=True, mmap=mmap)


def load_file(file: IO[bytes], *, weights_only: bool, mmap: bool) -> Any:
    # torch maps only a path, and a temporary file has no other.
    source = f"/dev/fd/{file.fileno()}" if mmap else file
    return torch.load(source, map_location="cpu", weights_only=weights_only, mmap=mmap)


def to_bytes(data: Any, **options: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(data, buffer, **options)
    return buffer.getvalue()
