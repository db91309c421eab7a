from tests.contract.conftest import framework, s3  # noqa: F401
