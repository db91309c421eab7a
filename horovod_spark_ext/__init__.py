"""Train Keras, Lightning and PyTorch models on Spark DataFrames.

The estimators are in ``horovod_spark_ext.keras``, ``.lightning`` and ``.torch``.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
