"""Parquet to batches: datasets, readers and loaders. Nothing here needs Spark."""

import lazy_loader

from data_loaders import stored_paths

# The one source of the version: setup.py reads this line.
__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

stored_paths.MovedModules(stored_paths.MOVED).install()
