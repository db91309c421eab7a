"""Saves and loads estimators and models, and reads what ``horovod.spark`` saved."""
