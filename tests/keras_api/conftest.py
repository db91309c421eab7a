import pytest

from tests.keras_api.fitting import Fitter


@pytest.fixture
def fit(tmp_path):
    return Fitter(tmp_path)
