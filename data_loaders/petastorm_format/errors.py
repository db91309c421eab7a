"""The limits on Petastorm's format, and the two errors that reading it can end in.

The limits keep a small damaged or hostile file from using up a worker's memory or time.
"""

MAX_SCHEMA_BYTES = 8 * 2**20
MAX_SCHEMA_OPCODES = 1_000_000  # some 25,000 fields
MAX_SCHEMA_DEPTH = 64
MAX_DIMENSIONS = 31  # NumPy 1 allows 32, and a batch adds one
MAX_IMAGE_PIXELS = 8192 * 8192
MAX_CELL_BYTES = 2**30
MAX_COLUMN_BYTES = 4 * 2**30  # of the cells that are decoded together


class PetastormMetadataError(ValueError):
    """A dataset's stored schema is missing, damaged, over a limit, or names something not allowed."""


class DecodeFieldError(ValueError, RuntimeError):
    """A cell is damaged or over a limit. Also a `RuntimeError`, because Petastorm's is."""
