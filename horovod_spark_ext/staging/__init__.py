"""From a DataFrame to Parquet in a store, and the cache of what has been staged."""

import lazy_loader

# Lazy, so that a worker can unpickle a request without importing pyspark.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
