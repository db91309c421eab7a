from .estimator import TorchEstimator as TorchEstimator
from .estimator import TorchModel as TorchModel
