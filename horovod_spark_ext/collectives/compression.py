"""How gradients travel between workers."""

from __future__ import annotations

from enum import Enum


class Compression(Enum):
    """Values of ``gradient_compression``. ``fp16`` sends 16-bit floats; the optimizer gets full ones."""

    none = "none"
    fp16 = "fp16"


# Horovod's are classes, matched by name so that Horovod need not be installed.
_HOROVOD_NAMES = {"NoneCompressor": Compression.none, "FP16Compressor": Compression.fp16}


def as_compression(value: object) -> Compression:
    """Our name for ``value``, which may be one of Horovod's compressors."""
    if value is None:
        return Compression.none
    if isinstance(value, Compression):
        return value
    known = _HOROVOD_NAMES.get(getattr(value, "__name__", type(value).__name__))
    if known is None:
        raise ValueError(
            f"gradient_compression must be Compression.none or Compression.fp16, but got {value!r}."
        )
    return known
