"""Train Keras, Lightning and PyTorch models on Spark DataFrames.

The estimators are in ``horovod_spark_ext.keras``, ``.lightning`` and ``.torch``.
"""

import lazy_loader

from horovod_spark_ext import extras, stored_paths

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

extras.refuse_shadowing()

from data_loaders.stored_paths import MovedModules  # noqa: E402  The check above explains why this may fail.

MovedModules(stored_paths.MOVED).install()
