from . import datamodule as datamodule
from . import estimator as estimator
from .checkpoints import load_checkpoint as load_checkpoint
from .columns import ColumnSpec as ColumnSpec
from .estimator import TorchEstimator as TorchEstimator
from .estimator import TorchModel as TorchModel
from .training.context import TrainContext as TrainContext
