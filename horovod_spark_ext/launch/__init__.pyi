from .backend import Backend as Backend
from .backend import LocalBackend as LocalBackend
from .backend import SparkBackend as SparkBackend
from .failure import WorkerError as WorkerError
from .failure import WorkerLostError as WorkerLostError
