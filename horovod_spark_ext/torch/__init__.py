"""Train a plain ``torch.nn.Module``, with an optimizer and a loss, on a Spark DataFrame."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
