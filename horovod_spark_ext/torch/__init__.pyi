from . import datamodule as datamodule
from . import estimator as estimator
from .building import ColumnSpec as ColumnSpec
from .checkpoints import load_checkpoint as load_checkpoint
from .estimator import TorchEstimator as TorchEstimator
from .estimator import TorchModel as TorchModel
from .tabular import tabular_network as tabular_network
from .training.context import TrainContext as TrainContext
