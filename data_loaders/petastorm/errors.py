"""The errors that callers may want to catch."""

from data_loaders.petastorm_format.schema import DecodeFieldError
from data_loaders.petastorm_format.stored_schema import PetastormMetadataError
from data_loaders.stored_paths import publish

__all__ = ["DecodeFieldError", "NoDataAvailableError", "PetastormMetadataError"]


class NoDataAvailableError(ValueError):
    """A shard would have no rows."""


publish(__name__)
