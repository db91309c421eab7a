"""The errors that callers may want to catch."""

from data_loaders.petastorm_format.errors import DecodeFieldError, PetastormMetadataError

__all__ = ["DecodeFieldError", "NoDataAvailableError", "PetastormMetadataError"]


class NoDataAvailableError(ValueError):
    """A shard would have no rows."""
