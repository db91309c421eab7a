"""Petastorm's format on disk: the stored schema and the encoded cells. Internal to `data_loaders`."""

from data_loaders.petastorm_format.cells import decode_cells
from data_loaders.petastorm_format.errors import DecodeFieldError, PetastormMetadataError
from data_loaders.petastorm_format.schema_reading import UNISCHEMA_KEY, load_unischema
from data_loaders.petastorm_format.unischema import Unischema, UnischemaField

__all__ = [
    "UNISCHEMA_KEY",
    "DecodeFieldError",
    "PetastormMetadataError",
    "Unischema",
    "UnischemaField",
    "decode_cells",
    "load_unischema",
]
