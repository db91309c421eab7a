"""Plain pickle takes estimators and models, as multiprocessing and joblib need."""

import pickle

import numpy as np
import pandas as pd
import pytest


@pytest.mark.release_except("torch")
def test_an_unpickled_estimator_fits_and_an_unpickled_model_predicts(framework, regression):
    estimator = pickle.loads(pickle.dumps(framework.estimator(epochs=2)))
    with pytest.raises(ValueError, match="epochs must be a whole number"):
        estimator.setEpochs(-1)
    fitted = estimator.fit_on_parquet(**regression.paths)
    model, weights = pickle.loads(pickle.dumps(fitted)), framework.weights(fitted.getModel())
    assert len(model.getEpochMetrics()) == 2
    scored = model.predict(pd.DataFrame({"x": list(regression.x)}))
    np.testing.assert_allclose(scored.y__output, regression.x @ weights[:-1] + weights[-1], atol=1e-5)
