"""Train a LightningModule, or a plain module, on a Spark DataFrame with Lightning's own Trainer."""

import lazy_loader

from horovod_spark_ext import extras

_get, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = extras.needing("lightning")(_get)
