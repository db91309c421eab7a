from . import datamodule as datamodule
from . import estimator as estimator
from .estimator import TorchEstimator as TorchEstimator
from .estimator import TorchModel as TorchModel
