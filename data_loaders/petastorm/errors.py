"""The errors that callers may want to catch."""

from data_loaders.petastorm_format.errors import DecodeFieldError, PetastormMetadataError
from data_loaders.stored_paths import publish

__all__ = ["DecodeFieldError", "NoDataAvailableError", "PetastormMetadataError"]


class NoDataAvailableError(ValueError):
    """A shard would have no rows."""


publish(__name__)
