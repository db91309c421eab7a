"""From a DataFrame to Parquet in a store, and the cache of what has been staged."""
