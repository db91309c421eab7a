"""The two errors that reading Petastorm's format can end in."""


class PetastormMetadataError(ValueError):
    """A dataset's stored schema is missing, damaged, over a limit, or names something not allowed."""


class DecodeFieldError(ValueError, RuntimeError):
    """A cell is damaged or over a limit. Also a `RuntimeError`, because Petastorm's is."""
