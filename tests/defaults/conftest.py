from tests.contract.conftest import framework  # noqa: F401
from tests.s3_server import s3  # noqa: F401
