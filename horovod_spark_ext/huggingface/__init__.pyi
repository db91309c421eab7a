from .estimator import HuggingFaceEstimator as HuggingFaceEstimator
from .estimator import HuggingFaceModel as HuggingFaceModel
