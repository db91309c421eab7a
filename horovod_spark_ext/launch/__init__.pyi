from .backend import Backend as Backend
from .failure import WorkerError as WorkerError
from .failure import WorkerLostError as WorkerLostError
from .local_backend import LocalBackend as LocalBackend
from .spark_backend import SparkBackend as SparkBackend
