"""Writing Petastorm datasets."""

from data_loaders.petastorm.etl import dataset_metadata

__all__ = ["dataset_metadata"]
