"""The import path that `horovod.spark` users know. The loaders live in the `data_loaders` package."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
