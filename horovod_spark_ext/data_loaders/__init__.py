"""The import path that `horovod.spark` users know. The loaders live in the `data_loaders` package."""

import lazy_loader

from horovod_spark_ext import extras

_get, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = extras.needing("torch")(_get)
