"""Train Keras, Lightning and PyTorch models on Spark DataFrames.

The estimators are in ``horovod_spark_ext.keras``, ``.lightning`` and ``.torch``.
"""

import lazy_loader

from horovod_spark_ext import extras, stored_paths

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

extras.refuse_shadowing()

# The check above explains why these may fail.
from data_loaders import __version__ as __version__  # noqa: E402
from data_loaders.stored_paths import MovedModules  # noqa: E402

MovedModules(stored_paths.MOVED).install()
