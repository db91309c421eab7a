"""Keras 3 models on Spark, with the TensorFlow or the torch back end."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
