"""Runs a trained network on Arrow batches. Nothing here needs a Spark session."""
