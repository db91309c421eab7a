from .cli.cluster import check_cluster as check_cluster
from .collectives import Compression as Compression
from .elastic.driver import run_elastic as run_elastic
from .launch.backend import run as run
from .runtime.worker_context import local_rank as local_rank
from .runtime.worker_context import rank as rank
from .runtime.worker_context import size as size
from .spark_ml.saving.horovod_saves import load_horovod_pipeline as load_horovod_pipeline
from .training.columns import Columns as Columns
from .training.columns import ColumnSpec as ColumnSpec
from .training.fit_state import DivergedError as DivergedError

__version__: str
