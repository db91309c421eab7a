from . import callbacks as callbacks
from . import datamodule as datamodule
from .callbacks import BestModelCheckpoint as BestModelCheckpoint
from .class_metrics import ClassMetric as ClassMetric
from .estimator import KerasEstimator as KerasEstimator
from .estimator import KerasModel as KerasModel
