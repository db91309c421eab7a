"""Train Keras, Lightning and PyTorch models on Spark DataFrames.

The estimators are in ``horovod_spark_ext.keras``, ``.lightning`` and ``.torch``.
"""

import warnings

import lazy_loader

from horovod_spark_ext import stored_paths
from horovod_spark_ext.extras import shadowing

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if (_problem := shadowing()) is not None:
    warnings.warn(_problem, stacklevel=2)
else:
    from data_loaders.stored_paths import MovedModules

    MovedModules(stored_paths.MOVED).install()
