"""Fine-tune a pretrained text model of Hugging Face's transformers on a Spark DataFrame."""

import lazy_loader

from horovod_spark_ext import extras

_get, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = extras.needing("huggingface")(_get)
