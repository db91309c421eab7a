"""Carries out a read plan: shuffle windows, pools, transformations and batches."""
