"""Train a LightningModule, or a plain module, on a Spark DataFrame with Lightning's own Trainer."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
