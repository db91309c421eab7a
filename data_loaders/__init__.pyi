from .async_mixin import AsyncDataLoaderMixin as AsyncDataLoaderMixin
from .base import BaseDataLoader as BaseDataLoader
from .decode.columns import Column as Column
from .decode.columns import ColumnOptions as ColumnOptions
from .decode.ragged import Ragged as Ragged
from .decode.structs import Struct as Struct
from .parquet.dataset import Dataset as Dataset
from .parquet.opening import open_dataset as open_dataset
from .preprocessing.encoding import Preprocessing as Preprocessing
from .reading.global_readers import GlobalBatchReader as GlobalBatchReader
from .reading.readers import BatchReader as BatchReader
from .reading.readers import ValidationReader as ValidationReader
from .reading.transformation import Transformation as Transformation

__version__: str
