"""Decides from Spark's plans whether two frames give the same rows."""
