import pytest

from tests.contract.frameworks import FRAMEWORKS
from tests.s3_server import s3  # noqa: F401


@pytest.fixture(scope="module", params=FRAMEWORKS, ids=lambda framework: framework.name)
def framework(request):
    return request.param
