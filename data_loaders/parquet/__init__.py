"""Finds Parquet files, and reads their footers and row groups."""
