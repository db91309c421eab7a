"""Petastorm's format on disk: the stored schema and the encoded cells."""
