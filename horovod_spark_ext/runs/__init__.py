"""A run's files in the Store: its record, checkpoints and uploads."""
