"""A run's files in the Store: its record, lock, checkpoints and uploads."""
