"""Runs a launch's workers in the tasks of a Spark stage."""
