from .launch.run import run as run
from .launch.worker_context import local_rank as local_rank
from .launch.worker_context import rank as rank
from .launch.worker_context import size as size
from .training.compression import Compression as Compression
from .training.divergence import DivergedError as DivergedError
