"""Where staged data, checkpoints and logs are kept. Nothing here imports pyspark."""
