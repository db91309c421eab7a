from . import datamodule as datamodule
from . import estimator as estimator
from . import legacy as legacy
from .estimator import LightningEstimator as LightningEstimator
from .estimator import LightningModel as LightningModel
from .estimator import TorchEstimator as TorchEstimator
from .estimator import TorchModel as TorchModel
from .strategy import HorovodStrategy as HorovodStrategy
