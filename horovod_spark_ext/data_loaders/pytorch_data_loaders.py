"""Re-exports `data_loaders.pytorch_data_loaders`."""

from data_loaders.pytorch_data_loaders import *  # noqa: F403
from data_loaders.pytorch_data_loaders import __all__ as __all__
